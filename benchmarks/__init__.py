"""Speed, memory and accuracy, measured against peers. See docs/performance.md."""
