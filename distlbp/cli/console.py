"""The terminal: tables on standard output, and progress on standard error as bars or lines."""

import logging
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from distlbp.errors import without_passwords
from distlbp.runtime.progress import Listener, Progress, listening, log

if TYPE_CHECKING:
    from distlbp.results import Results

_SECONDS_BETWEEN_LINES = 10
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Hide passwords, and spell out control characters, which could command the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], without_passwords(text))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: while bars are shown, Rich stands in for the stream.
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the library's messages and progress: as bars on a terminal, and otherwise as lines."""
    with ExitStack() as stack:
        handler = _StderrHandler()
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        listener = _show_bars(stack) if sys.stderr.isatty() else _show_lines()
        stack.enter_context(listening(listener))
        yield


def _show_lines() -> Listener:
    last_shown: dict[str, float] = {}

    def show(event: Progress) -> None:
        now = time.monotonic()
        is_due = now - last_shown.get(event.stage, -math.inf) >= _SECONDS_BETWEEN_LINES
        if is_due or event.done in (0, event.total):
            last_shown[event.stage] = now
            line = f"{time.strftime('%H:%M:%S')} {event.title}: {event.done:,}/{event.total:,}"
            print(line, file=sys.stderr, flush=True)

    return show


def _show_bars(stack: ExitStack) -> Listener:
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    stack.enter_context(bars)
    shown: dict[str, progress.TaskID] = {}

    def show(event: Progress) -> None:
        if event.stage not in shown:
            shown[event.stage] = bars.add_task(event.title)
        elif event.done == 0:
            bars.reset(shown[event.stage])
        bars.update(
            shown[event.stage], description=event.title, completed=event.done, total=event.total
        )

    return show


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are text, and the others numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="left" if position < names else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Never narrowed to the terminal, which would cut figures short.
    Console(width=10_000).print(table)


def print_results(results: "Results", out: str | None = None) -> None:
    from distlbp.locations import Location
    from distlbp.stores.runs import REPORT

    header, *rows = results.table()
    print_table(header, rows, names=2 if "Method" in header else 1)
    print(*map(printable, results.notes()), sep="\n")
    if out:
        print(f"Report: {printable(str(Location.of(out) / REPORT))}")
