"""Dask's settings for the clusters that distlbp starts."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import dask

#: Dask's default, ":8787", listens on every interface whatever the scheduler's host is.
LOOPBACK_HTTP = "127.0.0.1:0"
#: A worker's libraries alone take about this much.
LEAST_MEMORY = 250 * 10**6

_SETTINGS = {
    # Dask's self-observation costs each idle process several percent of a core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.diagnostics.nvml": False,
    # A single-threaded worker that pauses for memory may never go on. Failing is plainer.
    "distributed.worker.memory.pause": False,
    # This would drop the copies of a stage's shared inputs, only for them to be sent again.
    "distributed.scheduler.active-memory-manager.start": False,
    # The dashboard asks for no credentials, so it must not show errors and logs: they name files.
    "distributed.scheduler.http.routes": ["distributed.http.health", "distributed.http.statics"],
    "distributed.diagnostics.erred-tasks.max-history": 0,
    # Setting this makes glibc map and zero fresh pages for every array over 128 kB.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextmanager
def dask_settings() -> Iterator[None]:
    """Apply the settings here, and so in every worker that is started inside the block."""
    with dask.config.set(_SETTINGS):
        yield


@contextmanager
def environment_kept() -> Iterator[None]:
    """Undo what Dask's nannies put into this process's environment for their workers."""
    leaked = ["PYTHONHASHSEED", "__DASK_PARENT_PID"]
    leaked += dask.config.get("distributed.nanny.pre-spawn-environ")
    before = {name: os.environ.get(name) for name in leaked}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def quiet_logs() -> Iterator[None]:
    """Silence Dask in this process. What matters reaches the caller as an exception."""
    loggers = [logging.getLogger(name) for name in ("distributed", "tornado", "bokeh")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
