"""The terminal: tables on standard output, and progress on standard error as bars or lines."""

import logging
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from distlbp.errors import without_passwords
from distlbp.runtime.progress import (
    Listener,
    Progress,
    Step,
    StepTracker,
    format_count,
    listening,
    log,
)

if TYPE_CHECKING:
    from distlbp.experiment.estimate import Estimate, StageEstimate
    from distlbp.experiment.status import Status
    from distlbp.results import Results

#: A step that lasts this long gets a line before its end.
_SECONDS_UNTIL_SLOW = 5
#: Further lines come at least so far apart, and at most so many to a doubling of the step's time.
_SECONDS_BETWEEN_LINES = 10
_LINES_PER_DOUBLING = 10
#: Columns and lines, where the output is no terminal.
_SIZE_OF_A_LOG = (120, 24)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Hide passwords, and spell out control characters, which could command the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], without_passwords(text))


class _StderrHandler(logging.Handler):
    """Prints each note once, such as that of a manifest which two stages read."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno <= logging.INFO and message in self._printed:
            return
        self._printed.add(message)
        # Looked up each time: while bars are shown, Rich stands in for the stream.
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show the library's messages, unless an enclosing block does."""
    with ExitStack() as stack:
        if not any(isinstance(handler, _StderrHandler) for handler in log.handlers):
            handler = _StderrHandler()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
        yield


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the library's messages and progress: as bars on a terminal, and otherwise as lines."""
    with showing_messages(), ExitStack() as stack:
        listener = _show_bars(stack) if sys.stderr.isatty() else _show_lines(stack)
        stack.enter_context(listening(listener))
        yield


class _ProgressLines:
    """Prints a line as a step ends, and some while it is slow. A quick repeat of it gets none."""

    def __init__(self) -> None:
        self._steps = StepTracker()
        #: By title: the step and the event that its last line showed, and when.
        self._shown: dict[str, tuple[Step, Progress, float]] = {}
        self._lock = threading.Lock()
        self.stopped = threading.Event()

    def __call__(self, event: Progress) -> None:
        step = self._steps.track(event)
        last_shown, *_ = self._shown.get(event.step_title, (step,))
        is_quick_repeat = last_shown is not step and not self._is_slow(step)
        if step.is_finished and not is_quick_repeat:
            self._show(step)

    def show_slow_steps(self) -> None:
        """Runs in a thread, since a step may report nothing for as long as one task takes."""
        while not self.stopped.wait(1):
            for step in filter(self._is_slow, self._steps.unfinished()):
                if self._is_due(step):
                    self._show(step)

    def show_unfinished_steps(self) -> None:
        for step in self._steps.unfinished():
            self._show(step)

    def _is_slow(self, step: Step) -> bool:
        return time.monotonic() - step.started >= _SECONDS_UNTIL_SLOW

    def _is_due(self, step: Step) -> bool:
        shown_step, _, shown_at = self._shown.get(step.event.step_title, (None, None, 0.0))
        pause = max(_SECONDS_BETWEEN_LINES, (shown_at - step.started) / _LINES_PER_DOUBLING)
        return shown_step is not step or time.monotonic() - shown_at >= pause

    def _show(self, step: Step) -> None:
        with self._lock:
            event = step.event
            if self._shown.get(event.step_title, ())[:2] == (step, event):
                return
            self._shown[event.step_title] = step, event, time.monotonic()
            count = format_count(event.done, event.total)
            line = f"{time.strftime('%H:%M:%S')} {event.title}: {count}"
            if 0 < step.resumed_at < event.total:
                line += f" (from {step.resumed_at:,})"
            if step.seconds_left:
                line += f", {format_seconds(step.seconds_left)} left"
            print(printable(line), file=sys.stderr, flush=True)


def _show_lines(stack: ExitStack) -> Listener:
    lines = _ProgressLines()
    stack.callback(lines.show_unfinished_steps)  # After a failure, they say where it happened.
    stack.callback(lines.stopped.set)
    threading.Thread(target=lines.show_slow_steps, daemon=True).start()
    return lines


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
    steps = StepTracker()
    shown: dict[str, progress.TaskID] = {}

    def show(reported: Progress) -> None:
        event = steps.track(reported).event
        if event.step_name not in shown:
            shown[event.step_name] = bars.add_task("")
        bar = shown[event.step_name]
        if reported is event and event.done == 0 < event.total:
            bars.reset(bar)
        # A step without a count of its own ends with a full bar.
        done, total = (event.done, event.total) if event.total else (1, 1)
        bars.update(bar, description=printable(event.title), completed=done, total=total)

    return show


def format_seconds(seconds: float) -> str:
    """A duration, as exactly as anybody plans with it.

    >>> [format_seconds(seconds) for seconds in (0.26, 45, 150, 9000)]
    ['0.3 s', '45 s', '2.5 min', '2.5 h']
    """
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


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
    from distlbp.results import TEXT_TITLES
    from distlbp.stores.runs import REPORT

    for header, *rows in results.table_parts(shutil.get_terminal_size(_SIZE_OF_A_LOG).columns):
        print_table(header, rows, names=sum(title in TEXT_TITLES for title in header))
    print(*map(printable, results.notes()), sep="\n")
    if out:
        print(f"Report: {printable(str(Location.of(out) / REPORT))}")


def print_estimate(estimate: "Estimate") -> None:
    from distlbp.stores.write import format_bytes

    def needs(figures: "Estimate | StageEstimate") -> list[str]:
        sizes = figures["memory_bytes"], figures["disk_bytes"]
        return [format_seconds(figures["seconds"]), *map(format_bytes, sizes)]

    rows = []
    for stage in estimate["stages"]:
        rest = ["-"] * 3 if stage["done"] == 1 else needs(stage)
        rows.append([stage["stage"], stage["label"], f"{int(100 * stage['done'])}%", *rest])
    rows.append(["whole run", "", "", *needs(estimate)])
    print_table(["Stage", "Method", "Done", "Time", "Memory", "Disk"], rows, names=2)
    holder = f"each of {estimate['workers']:,} workers" if estimate["workers"] else "the process"
    cores = "1 core" if estimate["cores"] == 1 else f"{estimate['cores']:,} cores"
    print(f"Times are for {cores} like this machine's, and may be off by a factor of two.")
    print(f"Memory is that of {holder}. Memory and disk are upper estimates.")
    print("The checks passed, and nothing was written.")


def print_status(status: "Status") -> None:
    """One line for each thing that is known."""
    lines = {"State": status["state"], "Reason": status["reason"]}
    if status["stage"]:
        count = format_count(status["done"] or 0, status["total"] or 0)
        lines["Stage"] = f"{status['stage']}: {count}"
    times = {"in all": status["seconds_left"], "in this stage": status["stage_seconds_left"]}
    known = [f"about {format_seconds(left)} {scope}" for scope, left in times.items() if left]
    lines["Time left"] = ", ".join(known)
    lines["Machine"] = status["machine"]
    lines["Job"] = status["job"]
    cost = status["cost"]
    if cost["attempts"]:
        attempts = "1 attempt" if cost["attempts"] == 1 else f"{cost['attempts']:,} attempts"
        lines["Cost"] = (
            f"{format_seconds(cost['seconds'])} in {attempts}; "
            f"{format_seconds(cost['core_seconds'])} of all cores together"
        )
    for title, text in lines.items():
        if text:
            print(printable(f"{title + ':':<11}{text}"))
