"""Progress events. Library code reports them; the command line and notebooks show them."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

from distlbp.runtime.notebook import notebook_listeners

#: Choices made for the user, such as a seeded split, are logged here at INFO level.
log = logging.getLogger("distlbp")
#: How long to wait for the other jobs to end their tasks, once one has failed.
_SECONDS_TO_STOP = 20


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int
    total: int
    #: Which part of a longer job this belongs to, such as a fold.
    part: str = ""

    @property
    def title(self) -> str:
        return f"{self.stage}, {self.part}" if self.part else self.stage


Listener = Callable[[Progress], None]

_IN_NOTEBOOK = notebook_listeners(log)
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("distlbp_listeners", default=_IN_NOTEBOOK)
_stage: ContextVar[str] = ContextVar("distlbp_stage", default="")
_part: ContextVar[str] = ContextVar("distlbp_part", default="")


def listening(listener: Listener) -> AbstractContextManager[None]:
    """Call `listener` with every event that the enclosed code reports."""
    return setting(_listeners, (*_listeners.get(), listener))


def unreported() -> AbstractContextManager[None]:
    """Hide the events of small steps whose caller reports on the whole."""
    return setting(_listeners, ())


def as_stage(name: str) -> AbstractContextManager[None]:
    """Put `name` before the names of the enclosed code's tasks and events."""
    return setting(_stage, staged(name))


def staged(name: str) -> str:
    return f"{_stage.get()} {name}".strip()


def as_part(name: str) -> AbstractContextManager[None]:
    return setting(_part, name)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def report(stage: str, done: int, total: int) -> None:
    for listener in _listeners.get():
        listener(Progress(staged(stage), done, total, _part.get()))


def side_by_side(jobs: Sequence[Callable[[], None]], at_once: int) -> None:
    """Run jobs in threads, whose events reach the listeners on this one. A failure stops all."""
    if min(at_once, len(jobs)) <= 1:
        for job in jobs:
            job()
        return
    news: queue.SimpleQueue[Progress | Future[None]] = queue.SimpleQueue()
    stopped = threading.Event()

    def pass_on(event: Progress) -> None:
        if stopped.is_set():
            raise CancelledError
        news.put(event)

    pool = ThreadPoolExecutor(at_once)
    with setting(_listeners, (pass_on,)):
        running = {pool.submit(copy_context().run, job) for job in jobs}
    try:
        for future in running:
            future.add_done_callback(news.put)
        while running:
            if isinstance(item := news.get(), Future):
                running.remove(item)
                item.result()
            else:
                for listener in _listeners.get():
                    listener(item)
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
        wait([future for future in running if not future.cancelled()], _SECONDS_TO_STOP)
