"""What every comparator offers."""

from typing import Any, Protocol

from distlbp.arrays import Array


class Comparator(Protocol):
    """Turns two blocks of feature rows into a tile of similarities.

    A score depends on its two rows alone, bit for bit: not on their order, the rest of the
    block or the CPU.
    """

    def prepare(self, targets: Array) -> Any:
        """Lay out target rows for `compare`; worth keeping when they are used again."""

    def compare(self, queries: Array, prepared: Any) -> Array:
        """Return float32 (queries, targets), higher meaning more alike."""
