"""Progress events. Library code reports them; the command line and notebooks show them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from distlbp.runtime.notebook import notebook_listeners

#: Choices made for the user, such as a seeded split, are logged here at INFO level.
log = logging.getLogger("distlbp")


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
    return _setting(_listeners, (*_listeners.get(), listener))


def unreported() -> AbstractContextManager[None]:
    """Hide the events of small steps whose caller reports on the whole."""
    return _setting(_listeners, ())


def as_stage(name: str) -> AbstractContextManager[None]:
    """Put `name` before the names of the enclosed code's tasks and events."""
    return _setting(_stage, staged(name))


def staged(name: str) -> str:
    return f"{_stage.get()} {name}".strip()


def as_part(name: str) -> AbstractContextManager[None]:
    return _setting(_part, name)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def report(stage: str, done: int, total: int) -> None:
    for listener in _listeners.get():
        listener(Progress(staged(stage), done, total, _part.get()))
