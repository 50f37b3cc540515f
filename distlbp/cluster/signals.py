"""Ctrl-C and SIGTERM, turned into an orderly stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import TypeVar

Result = TypeVar("Result")

_SECONDS_TO_CLEAN_UP = 15


class Interrupted(KeyboardInterrupt):
    """A signal asked the program to stop. `exit_status` is what shells expect after it."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Raise `Interrupted` on Ctrl-C, SIGTERM and hang-up, so that enclosed blocks clean up.

    Repeats are ignored for 15 seconds, so that they do not cut the clean-up short. A signal that
    the process was told to ignore, as by ``nohup``, stays ignored.
    """
    raised_at = -math.inf

    def interrupt(number: int, _frame: object) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at > _SECONDS_TO_CLEAN_UP:
            raised_at = time.monotonic()
            raise Interrupted(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) != signal.SIG_IGN:
                    previous_handler = signal.signal(number, interrupt)
                    stack.callback(signal.signal, number, previous_handler)
        yield


def call_uninterrupted(function: Callable[[], Result]) -> Result:
    """Call `function` to its end; an interruption that arrives meanwhile is raised afterwards.

    Processes that it starts never see the terminal's Ctrl-C, which goes to the whole process
    group: the driver alone reacts, and stops them in order.
    """
    with ThreadPoolExecutor(1, initializer=_block_ctrl_c) as pool:
        return pool.submit(function).result()


def _block_ctrl_c() -> None:
    if hasattr(signal, "pthread_sigmask"):
        # Starting multiprocessing's resource tracker unblocks the signal, so start it first.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
