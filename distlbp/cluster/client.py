"""The client that `connect` returns."""

import atexit
from contextlib import ExitStack
from typing import Any, Self

from distributed import Client
from distributed.scheduler import NoValidWorkerError, NoWorkerError

from distlbp.cluster.signals import uninterrupted
from distlbp.errors import DistlbpError


class Connection(Client):
    """A Dask client that, when it closes or Python ends, stops all that is on `started`."""

    _to_stop: ExitStack | None = None

    def __init__(self, address: Any, started: ExitStack, **options: Any) -> None:
        try:
            super().__init__(address, **options)  # type: ignore[no-untyped-call]
        except Exception:
            # Left to the garbage collector, the client may stop its event loop while another is
            # starting, which deadlocks.
            super().close()  # type: ignore[no-untyped-call]
            raise
        self._to_stop = started
        started.callback(super().close)
        started.callback(setattr, self, "_to_stop", None)
        started.callback(atexit.unregister, atexit.register(started.close))

    def close(self, timeout: Any = None) -> None:
        if self._to_stop:
            uninterrupted(self._to_stop.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, NoWorkerError | NoValidWorkerError):
            raise DistlbpError(
                f"The workers were lost, and none came within {error.timeout:g} seconds. "
                "Run the same command again; finished work is kept."
            ) from error
