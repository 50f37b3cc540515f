"""Keeps Dask from blaming a task for workers that die together.

Dask gives up on a task once four workers have died while it was theirs. When jobs end together,
as at their walltime, it hands a task from one dying worker to the next within moments.
"""

import math
import time
from typing import Any

from distributed import Scheduler, SchedulerPlugin

#: SLURM's default time from SIGTERM to SIGKILL.
_SECONDS_IN_A_WAVE = 30


class CountWaves(SchedulerPlugin):
    """Counts at most one death against a task in each wave of deaths."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._wave_ends = -math.inf
        self._blamed: set[Any] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != "all" or msg.get("action") != "remove-worker" or msg["expected"]:
            return
        if time.monotonic() > self._wave_ends:
            self._wave_ends, self._blamed = time.monotonic() + _SECONDS_IN_A_WAVE, set()
        for key in msg["processing-tasks"] & self._blamed & self._scheduler.tasks.keys():
            self._scheduler.tasks[key].suspicious -= 1
        self._blamed |= msg["processing-tasks"]
