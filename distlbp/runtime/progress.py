"""Progress events and notes, which stages report and the command line or a notebook shows."""

import logging
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from html import escape
from importlib import import_module
from typing import Any

from distlbp.errors import without_passwords

#: Choices made for the user, such as a seeded split, are logged here at INFO level.
log = logging.getLogger("distlbp")

#: The step between the start of a cluster and its first work.
WAITING_FOR_WORKERS = "waiting for workers"

#: How long to wait for the other jobs to end their tasks, once one has failed.
_SECONDS_TO_STOP = 20
#: A count's first units include its start-up, such as compiling. So its pace is trusted after this
#: share, once the start-up is at most half of its time; or in any case after these seconds.
_SHARE_FOR_PACE = 0.05
_SECONDS_FOR_PACE = 60
_SECONDS_BETWEEN_REDRAWS = 0.25
_MAX_BARS = 8
_MAX_NOTES = 20
_DASHBOARD_URL = re.compile(r"(?<=\ADashboard: )https?://[\w.:/\[\]-]+")


@dataclass(frozen=True)
class Progress:
    """An event: a stage has finished `done` of its `total` units of work.

    Attributes
    ----------
    part : which part of a longer job this belongs to, such as a fold
    step : the name of the enclosing `as_step`, if there is one
    substep : what this counts, if that is only a part of the step's work
    """

    stage: str
    done: int
    total: int
    part: str = ""
    step: str = ""
    substep: str = ""

    @property
    def step_name(self) -> str:
        """Outside `as_step`, each stage is a step."""
        return self.step or self.stage

    @property
    def step_title(self) -> str:
        return f"{self.step_name}, {self.part}" if self.part else self.step_name

    @property
    def title(self) -> str:
        return f"{self.step_title} ({self.substep})" if self.substep else self.step_title

    @property
    def ends_step(self) -> bool:
        return self.done >= self.total and not self.substep


Listener = Callable[[Progress], None]


def format_count(done: int, total: int) -> str:
    """How far a step is. One that has no count of its own ends with a total of 0."""
    return f"{done:,}/{total:,}" if total else "done"


class Step:
    """The course of one step, which may count several things in turn.

    Attributes
    ----------
    event : the latest of the current count
    resumed_at : what was done already when that count began
    started : when the step began, by `time.monotonic`
    """

    event: Progress
    resumed_at: int
    _counted_since: float

    def __init__(self, event: Progress) -> None:
        self.started = time.monotonic()
        self._begin_count(event)

    def update(self, event: Progress) -> None:
        current = self.event
        if event.substep == current.substep and event.done >= current.done:
            self.event = event
            self._updated = time.monotonic()
            if current.done == self.resumed_at:
                self._start_up_seconds = self._updated - self._counted_since
            return
        is_nested = bool(event.substep) and event.substep != current.substep
        if not is_nested or current.done >= current.total:
            self._begin_count(event)

    def _begin_count(self, event: Progress) -> None:
        self.event = event
        self.resumed_at = event.done
        self._counted_since = self._updated = time.monotonic()
        self._start_up_seconds = 0.0

    @property
    def is_finished(self) -> bool:
        return self.event.ends_step

    @property
    def seconds_left(self) -> float | None:
        """Of the current count, at its pace so far; None until that pace can be trusted."""
        gained = self.event.done - self.resumed_at
        seconds = self._updated - self._counted_since
        is_early = (
            gained < _SHARE_FOR_PACE * self.event.total or seconds < 2 * self._start_up_seconds
        )
        if not gained or (is_early and seconds < _SECONDS_FOR_PACE):
            return None
        ends_at = self._updated + seconds / gained * (self.event.total - self.event.done)
        return max(0.0, ends_at - time.monotonic())


class StepTracker:
    """A listener that keeps the latest step of each title. Any thread may use it."""

    def __init__(self) -> None:
        self._steps: dict[str, Step] = {}
        self._lock = threading.Lock()

    def __call__(self, event: Progress) -> None:
        self.track(event)

    def track(self, event: Progress) -> Step:
        """The step that this event begins or goes on with."""
        with self._lock:
            step = self._steps.pop(event.step_title, None)  # The latest goes last.
            if step is None or step.is_finished:
                step = Step(event)
            else:
                step.update(event)
            self._steps[event.step_title] = step
        return step

    def unfinished(self) -> list[Step]:
        with self._lock:
            return [step for step in self._steps.values() if not step.is_finished]

    def current(self) -> Step | None:
        """Of the unfinished steps the one that began first, which may hold others; or the last."""
        with self._lock:
            last = next(reversed(self._steps.values()), None)
        return min(self.unfinished(), key=lambda step: step.started, default=last)


class _NotebookDisplay(logging.Handler):
    """Shows progress bars and notes in Jupyter, as one output for each cell, updated in place.

    It is both a listener and a handler of `log`. A level above INFO on `log` hides the bars too.
    """

    def __init__(self, shell: Any) -> None:
        super().__init__()
        self._steps = StepTracker()
        self._latest_events: dict[str, Progress] = {}
        self._notes: list[str] = []
        self._output: Any = None
        self._drawn_at = 0.0
        self._needs_redraw = False
        shell.events.register("post_run_cell", self._end_cell)

    def __call__(self, event: Progress) -> None:
        # Tasks on threads report their own small steps, and their caller reports the whole.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or not log.isEnabledFor(logging.INFO):
            return
        previous = self._latest_events.pop(event.step_name, None)  # The active step goes last.
        self._latest_events[event.step_name] = self._steps.track(event).event
        self._needs_redraw = True
        is_due = time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_REDRAWS
        if is_due or previous is None:
            self._draw()

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:  # The user's own logging shows it.
            return
        note = without_passwords(record.getMessage())
        if record.levelno <= logging.INFO and note in self._notes:
            return  # Such as that of a manifest which two stages read.
        self._notes.append(note)
        self._draw()

    def _end_cell(self, result: Any) -> None:
        if self._needs_redraw:
            self._draw()
        self._steps = StepTracker()
        self._latest_events = {}
        self._notes = []
        self._output = None

    def _draw(self) -> None:
        events = list(self._latest_events.values())
        notes = self._notes[-_MAX_NOTES:]
        lines = [*notes, *(_bar_label(event) for event in events[-_MAX_BARS:])]
        data = {"text/html": _to_html(notes, events), "text/plain": "\n".join(lines)}
        if self._output is None:
            self._output = import_module("IPython.display").display(data, raw=True, display_id=True)
        else:
            self._output.update(data, raw=True)
        self._drawn_at = time.monotonic()
        self._needs_redraw = False


def _bar_label(event: Progress) -> str:
    return f"{event.title}: {format_count(event.done, event.total)}"


def _to_html(notes: list[str], events: list[Progress]) -> str:
    link = r'<a href="\g<0>" target="_blank">\g<0></a>'
    lines = [_DASHBOARD_URL.sub(link, escape(note)) for note in notes]
    if len(events) > _MAX_BARS:
        lines.append(f"Earlier steps: {len(events) - _MAX_BARS:,}")
    for event in events[-_MAX_BARS:]:
        # A step without a count gets a full bar.
        extent = f'value="{event.done}" max="{event.total}"' if event.total else 'value="1" max="1"'
        lines.append(f"<progress {extent}></progress> {escape(_bar_label(event))}")
    # The classes keep MathJax from typesetting a name such as $x$.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
        f"{'<br>'.join(lines)}</div>"
    )


def _default_listeners() -> tuple[Listener, ...]:
    """In a Jupyter kernel, a display that also shows the notes of `log`. Elsewhere none."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return ()
    display = _NotebookDisplay(shell)
    log.addHandler(display)
    log.setLevel(log.level or logging.INFO)
    return (display,)


@dataclass
class _OpenStep:
    """A block of `as_step`. It `needs_end` if the last event in it did not end the step."""

    name: str
    counted_by: str
    needs_end: bool = False


_DEFAULT_LISTENERS = _default_listeners()
_listeners = ContextVar("distlbp_listeners", default=_DEFAULT_LISTENERS)
_stage = ContextVar("distlbp_stage", default="")
_part = ContextVar("distlbp_part", default="")
_step: ContextVar[_OpenStep | None] = ContextVar("distlbp_step", default=None)


@contextmanager
def set_context(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable this value within the enclosed code."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def listening(listener: Listener) -> AbstractContextManager[None]:
    """Call `listener` with every event that the enclosed code reports."""
    return set_context(_listeners, (*_listeners.get(), listener))


@contextmanager
def hide_progress() -> Iterator[None]:
    """Drop the enclosed code's events, for small steps whose caller reports on the whole."""
    with set_context(_listeners, ()), set_context(_step, None):
        yield


def as_stage(name: str) -> AbstractContextManager[None]:
    """Put `name` before the names of the enclosed code's tasks and events."""
    return set_context(_stage, full_stage_name(name))


def full_stage_name(name: str) -> str:
    """`name` after the names of the enclosing stages, as in "train cbp-lpp histograms"."""
    return f"{_stage.get()} {name}".strip()


def as_part(name: str) -> AbstractContextManager[None]:
    """Mark the enclosed code's events as those of one part of a job, such as "fold 2"."""
    return set_context(_part, name)


@contextmanager
def as_step(name: str, counted_by: str = "") -> Iterator[None]:
    """Show the enclosed code as one step, with one bar or one line in a log.

    The events of the stage `counted_by`, which by default is `name`, say how far the step is.
    Those of any other stage are substeps, which a log names only while the step is slow. Within
    another step, this one is part of that.
    """
    if _step.get():
        yield
        return
    step = _OpenStep(name, counted_by or name)
    with set_context(_step, step):
        yield
    if step.needs_end:
        _notify(Progress(name, 0, 0, _part.get()))


def report(stage: str, done: int, total: int) -> None:
    """Tell the listeners that a stage has finished `done` of its `total` units of work."""
    event = Progress(full_stage_name(stage), done, total, _part.get())
    step = _step.get()
    if step:
        substep = event.stage.replace(step.counted_by, "", 1).strip()
        event = replace(event, step=step.name, substep=substep)
        step.needs_end = not event.ends_step
    _notify(event)


def _notify(event: Progress) -> None:
    for listener in _listeners.get():
        listener(event)


def run_concurrently(jobs: Sequence[Callable[[], None]], at_once: int) -> None:
    """Run jobs in up to `at_once` threads, and pass their events to this thread's listeners.

    If a job fails, the others are stopped at their next event.
    """
    if min(at_once, len(jobs)) <= 1:
        for job in jobs:
            job()
        return
    messages: queue.SimpleQueue[Progress | Future[None]] = queue.SimpleQueue()
    stopped = threading.Event()

    def forward(event: Progress) -> None:
        if stopped.is_set():
            raise CancelledError
        messages.put(event)

    pool = ThreadPoolExecutor(at_once)
    with set_context(_listeners, (forward,)):
        running = {pool.submit(copy_context().run, job) for job in jobs}
    try:
        for future in running:
            future.add_done_callback(messages.put)
        while running:
            message = messages.get()
            if isinstance(message, Future):
                running.remove(message)
                message.result()
            else:
                _notify(message)
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
        wait([future for future in running if not future.cancelled()], _SECONDS_TO_STOP)
