"""Workers that a command starts only once its work pays for them. Until then it uses threads."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from distlbp.runtime.progress import setting

#: Workers take some five seconds to start, and a task takes about a fifth of one.
_MANY_TASKS = 128
#: A job of many small stages is then slowed by under a tenth, and gains its dashboard.
_LONG_SECONDS = 60


class _Reserve:
    def __init__(self, start: Callable[[], object]) -> None:
        self._start: Callable[[], object] | None = start
        self._lock = threading.Lock()
        self.since = time.monotonic()

    def call_up(self) -> None:
        with self._lock:
            start, self._start = self._start, None
            if start:
                start()

    def dismiss(self) -> None:
        with self._lock:
            self._start = None


_reserve: ContextVar[_Reserve | None] = ContextVar("distlbp_reserve", default=None)
_is_pinned: ContextVar[bool] = ContextVar("distlbp_on_threads", default=False)


@contextmanager
def workers_in_reserve(start: Callable[[], object]) -> Iterator[None]:
    """`start` makes a client the current one. It is called once at most, from any thread."""
    reserve = _Reserve(start)
    try:
        with setting(_reserve, reserve):
            yield
    finally:
        reserve.dismiss()


def call_up_workers() -> None:
    """Start the workers that are in reserve, if any are."""
    if (reserve := _reserve.get()) and not is_on_threads():
        reserve.call_up()


def before_tasks(count: int) -> None:
    reserve = _reserve.get()
    if reserve and (count >= _MANY_TASKS or time.monotonic() - reserve.since > _LONG_SECONDS):
        call_up_workers()


def on_threads() -> AbstractContextManager[None]:
    """Keep the enclosed code's tasks in this process, whatever workers start meanwhile."""
    return setting(_is_pinned, True)


def is_on_threads() -> bool:
    return _is_pinned.get()
