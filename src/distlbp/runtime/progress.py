"""Progress events. Library code reports them; the command line and notebooks show them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

#: Choices made for the user, such as a seeded split, are logged here at INFO level.
log = logging.getLogger("distlbp")


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int
    total: int


Listener = Callable[[Progress], None]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("distlbp_listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` with every event that the enclosed code reports."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def unreported() -> Iterator[None]:
    """Hide the events of small steps whose caller reports on the whole."""
    token = _listeners.set(())
    try:
        yield
    finally:
        _listeners.reset(token)


def report(stage: str, done: int, total: int) -> None:
    for listener in _listeners.get():
        listener(Progress(stage, done, total))
