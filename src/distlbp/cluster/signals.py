"""Ctrl-C and SIGTERM, turned into an orderly stop."""

import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def uninterrupted(function: Callable[[], Result]) -> Result:
    """Call `function` to its end; an interruption that arrives meanwhile is raised afterwards.

    Processes that it starts never see the terminal's Ctrl-C, which goes to the whole process
    group: the driver alone reacts, and stops them in order.
    """
    with ThreadPoolExecutor(1, initializer=_block_ctrl_c) as pool:
        return pool.submit(function).result()


def _block_ctrl_c() -> None:
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        # Starting the tracker unblocks the signal, so get that over with.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
