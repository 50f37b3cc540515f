"""Making sure that workers run this distlbp and see the driver's files."""

import atexit
import importlib.metadata
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Client

from distlbp.cluster.dask_internals import admit, hold_newcomers
from distlbp.errors import DistlbpError, some_of
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import worker_descriptions

#: A file with its size, or a folder or an entry of one with None.
_Landmarks = list[tuple[Location, int | None]]

_SHARE = "Use a file system or bucket that every worker reaches under the same name."
_SECONDS_TO_FINISH_A_CHECK = 10


def check_workers(
    client: Client, readable: Sequence[Location], writable: Sequence[Location]
) -> None:
    """Check that every worker has this version of distlbp and shares the driver's files.

    For as long as `client` is open, a worker that joins later gets no task until it has passed
    the same check. If it fails, it is shut down with a warning and the work goes on.

    Parameters
    ----------
    readable
        Files and folders that tasks will read. Those that the driver cannot read are left
        for their reader to report.
    writable
        Folders that tasks will write. They need not exist, and are not created.

    Raises
    ------
    DistlbpError
        Naming the workers that fail, and why.
    """
    landmarks = [landmark for location in readable for landmark in _landmarks(location)]

    def check_newcomer(address: str) -> None:
        try:
            if not (faults := _lasting_faults(client, [address], landmarks, writable)):
                admit(client, address)
                return
        except Exception as error:
            faults = {address: f"could not be checked: {error!r}."}
        # The run may have ended meanwhile, and there is nobody to raise an error to.
        with suppress(Exception):
            if client.status == "running" and address in worker_descriptions(client):
                log.warning("%s It was shut down, and the work goes on.", _explain(client, faults))
                client.retire_workers([address], close_workers=True)

    present = list(worker_descriptions(client))
    if faults := _lasting_faults(client, present, landmarks, writable):
        raise DistlbpError(_explain(client, faults))
    hold_newcomers(client, present, lambda address: _in_background(check_newcomer, address))


def _in_background(check: Callable[[str], None], address: str) -> None:
    """A call that meets the closing of its client never returns, and must not keep Python alive."""

    def run() -> None:
        try:
            check(address)
        finally:
            atexit.unregister(thread.join)

    thread = threading.Thread(target=run, daemon=True)
    # Time to remove its token from the output.
    atexit.register(thread.join, _SECONDS_TO_FINISH_A_CHECK)
    thread.start()


def _landmarks(location: Location) -> _Landmarks:
    """What a worker must find there: a file with its size, or a folder and an entry of it."""
    try:
        if location.is_folder():
            return [(location, None), *((location / name, None) for name in location.names()[-1:])]
        return [(location, location.size())]
    except OSError:
        return []


def _lasting_faults(
    client: Client, workers: list[str], landmarks: _Landmarks, writable: Sequence[Location]
) -> dict[str, str]:
    """Checked twice: the first time, a worker may have been dying, or a stage moving a folder."""
    faults = _faults(client, workers, landmarks, writable)
    return _faults(client, list(faults), landmarks, writable)


def _faults(
    client: Client, workers: list[str], landmarks: _Landmarks, writable: Sequence[Location]
) -> dict[str, str]:
    """What is wrong with each of `workers` that is unfit."""
    if not workers:
        return {}

    def installed() -> str | None:  # Nested, so that it travels as code and needs no distlbp.
        try:
            importlib.import_module("distlbp")
            return importlib.metadata.version("distlbp")
        except ImportError:
            return None

    faults, version = {}, installed()
    for address, found in client.run(installed, workers=workers, on_error="return").items():
        if isinstance(found, OSError):
            faults[address] = _unreachable(found)
        elif found != version:
            has = f"distlbp {found}" if isinstance(found, str) else "no distlbp"
            faults[address] = f"has {has}, but the driver has {version}. Install that there."
    if others := [address for address in workers if address not in faults]:
        faults |= _file_faults(client, others, landmarks, writable)
    alive = worker_descriptions(client)
    return {address: fault for address, fault in faults.items() if address in alive}


def _unreachable(error: OSError) -> str:
    return (
        f"does not answer the scheduler: {error}. Open the workers' ports in the firewall, or "
        "give them another network interface."
    )


def _file_faults(
    client: Client, workers: list[str], landmarks: _Landmarks, writable: Sequence[Location]
) -> dict[str, str]:
    with ExitStack() as stack:
        tokens = {}
        for location in writable:
            # The suffix keeps the token out of listings.
            token = _nearest_folder(location) / f".check-{uuid.uuid4().hex}.partial"
            token.write(token.name.encode())
            stack.callback(token.remove)
            tokens[location] = token
        # Stages replace stores, so a landmark may be gone by the time a worker joins.
        standing = [(place, size) for place, size in landmarks if _stands(place, size)]
        answers: dict[str, Any] = client.run(
            _look, standing, tokens, workers=workers, on_error="return"
        )
    faults = {}
    for address, answer in answers.items():
        if isinstance(answer, OSError):
            faults[address] = _unreachable(answer)
        elif answer is not None:
            faults[address] = (
                answer if isinstance(answer, str) else f"cannot run distlbp: {answer}."
            )
    return faults


def _nearest_folder(location: Location) -> Location:
    while location.is_local and not location.is_folder():
        location = location.parent
    return location


def _stands(place: Location, size: int | None) -> bool:
    return place.exists() and size in (None, place.size())


def _look(landmarks: _Landmarks, tokens: dict[Location, Location]) -> str | None:
    """On a worker: say what it sees differently from the driver, if anything."""
    try:
        for place, size in landmarks:
            if not _stands(place, size):
                return f"does not see {place} as the driver does. {_SHARE}"
        for place, token in tokens.items():
            if not token.exists() or token.read() != token.name.encode():
                return f"does not see what the driver writes to {place}. {_SHARE}"
            reply = token.parent / f".check-{uuid.uuid4().hex}.partial"
            reply.write(b"")
            reply.remove()
    except Exception as error:
        return f"cannot use {place}. {error}"
    return None


def _explain(client: Client, faults: dict[str, str]) -> str:
    first, *others = sorted(faults)
    name = worker_descriptions(client).get(first, {}).get("name", first)
    worker = first if name == first else f"{name} ({first})"
    also = f" Also unfit: {some_of(others)}." if others else ""
    return f"Worker {worker} {faults[first]}{also}"
