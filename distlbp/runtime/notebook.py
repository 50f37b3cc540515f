"""Progress bars and logged notes in Jupyter: one output for each cell, updated in place."""

import logging
import re
import sys
import threading
import time
from html import escape
from importlib import import_module
from typing import Any, NamedTuple

from distlbp.errors import without_passwords

_SECONDS_BETWEEN_UPDATES = 0.25
_MOST_BARS, _MOST_NOTES = 8, 20
_DASHBOARD = re.compile(r"(?<=\ADashboard: )https?://[\w.:/\[\]-]+")


class _Bar(NamedTuple):
    title: str
    done: int
    total: int


class CellDisplay(logging.Handler):
    """A progress listener and a log handler. A level above INFO on `log` hides the bars too."""

    def __init__(self, shell: Any, log: logging.Logger) -> None:
        super().__init__()
        self._log = log
        self._stages: dict[str, _Bar] = {}
        self._notes: list[str] = []
        self._output: Any = None
        self._shown_at = 0.0
        self._pending = False
        shell.events.register("post_run_cell", self._end_cell)

    def __call__(self, event: Any) -> None:
        # Tasks on threads report their own small steps, and their caller reports the whole.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or not self._log.isEnabledFor(logging.INFO):
            return
        earlier = self._stages.pop(event.stage, None)
        self._stages[event.stage] = _Bar(event.title, event.done, event.total)
        self._pending = True
        is_due = time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES
        if is_due or earlier is None:
            self._show()

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:  # Otherwise the user's own logging shows it.
            self._notes.append(without_passwords(record.getMessage()))
            self._show()

    def _end_cell(self, result: Any) -> None:
        if self._pending:
            self._show()
        self._stages, self._notes, self._output = {}, [], None

    def _show(self) -> None:
        stages, notes = list(self._stages.values()), self._notes[-_MOST_NOTES:]
        lines = [f"{each.title}: {each.done:,}/{each.total:,}" for each in stages[-_MOST_BARS:]]
        data = {"text/html": _html(notes, stages), "text/plain": "\n".join([*notes, *lines])}
        if self._output is None:
            self._output = import_module("IPython.display").display(data, raw=True, display_id=True)
        else:
            self._output.update(data, raw=True)
        self._shown_at, self._pending = time.monotonic(), False


def notebook_listeners(log: logging.Logger) -> tuple[CellDisplay, ...]:
    """In a Jupyter kernel, a display that `log` now writes to. Elsewhere none."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return ()
    display = CellDisplay(shell, log)
    log.addHandler(display)
    log.setLevel(log.level or logging.INFO)
    return (display,)


def _html(notes: list[str], stages: list[_Bar]) -> str:
    lines = [
        _DASHBOARD.sub(r'<a href="\g<0>" target="_blank">\g<0></a>', escape(note)) for note in notes
    ]
    if earlier := len(stages[:-_MOST_BARS]):
        lines.append(f"Earlier steps: {earlier:,}")
    lines += [
        f'<progress value="{each.done if each.total else 1}" max="{each.total or 1}"></progress> '
        f"{escape(each.title)}: {each.done:,}/{each.total:,}"
        for each in stages[-_MOST_BARS:]
    ]
    # The classes keep MathJax from typesetting a name such as $x$.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
        f"{'<br>'.join(lines)}</div>"
    )
