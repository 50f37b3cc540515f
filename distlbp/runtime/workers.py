"""Checks that a cluster can run distlbp's tasks, with errors that name the worker and the cause.

The scheduler and every worker need the driver's version of distlbp and the modules that the tasks
refer to. Every worker must also see the tasks' files as the driver does.
"""

import importlib.metadata
import io
import sys
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import cloudpickle

from distlbp.errors import DistlbpError, some_of
from distlbp.locations import Location

if TYPE_CHECKING:
    from distributed import Client

#: A file with its size, or with None a folder or one of a folder's entries.
_ExpectedPath = tuple[Location, int | None]

#: A graph may name thousands of files, and a few of them show whether their storage is shared.
_MAX_CHECKED_PATHS = 64
_SHARING_ADVICE = "Use a file system or bucket that every worker reaches under the same name."


@dataclass(frozen=True)
class Requirements:
    """What tasks need of a worker, besides the driver's version of distlbp.

    Attributes
    ----------
    modules : names to import
    readable : files and folders. Those that the driver cannot read are left to their reader.
    writable : folders. They need not exist, and are not created.
    """

    modules: Collection[str] = ()
    readable: Collection[Location] = ()
    writable: Collection[Location] = ()


@dataclass
class _CheckHistory:
    """The checks that one client's cluster has passed, which are not repeated."""

    #: By a worker's address, the modules that it has imported and the paths that it has seen.
    passed: dict[str, set[str | Location]] = field(default_factory=dict)
    scheduler_modules: set[str] = field(default_factory=set)
    has_checked_storage: bool = False


_histories: "WeakKeyDictionary[Client, _CheckHistory]" = WeakKeyDictionary()


def worker_descriptions(client: "Client") -> dict[str, dict[str, Any]]:
    """The scheduler's description of every worker, by address. By default it lists only five."""
    return dict(client.scheduler_info(n_workers=-1)["workers"])


def active_workers(client: "Client") -> dict[str, dict[str, Any]]:
    """The descriptions of the workers that take tasks: not those that are starting or leaving.

    A worker that has paused to spill its memory counts, since it soon goes on.
    """
    return {
        address: worker
        for address, worker in worker_descriptions(client).items()
        if worker["status"] in ("running", "paused")
    }


@contextmanager
def checked_workers(client: "Client", tasks: object) -> Iterator[None]:
    """Check the cluster before the enclosed code runs `tasks`, and again if that fails.

    `tasks` is a graph, or anything else that will be sent to the workers. The second check finds a
    worker that joined or lost its storage midway, whose own error would blame the files.
    """
    requirements = _find_requirements(tasks)
    _check_new_requirements(client, requirements)
    try:
        yield
    except Exception as error:
        faults = {}
        if client.status == "running":
            with suppress(OSError):  # If the scheduler is gone, the first error says more.
                faults = find_faults(client, list(active_workers(client)), requirements)
        if faults:
            raise DistlbpError(describe_faults(client, faults)) from error
        raise


def check_cluster(client: "Client", requirements: Requirements) -> list[str]:
    """Check a whole command's requirements at its start, and return the workers that were checked.

    The paths in its graphs then need no check of their own.
    """
    _check_scheduler(client, requirements.modules)
    addresses = list(worker_descriptions(client))
    _check_workers(client, addresses, requirements)
    _histories.setdefault(client, _CheckHistory()).has_checked_storage = True
    return addresses


def check_versions(client: "Client") -> None:
    """Check that the scheduler and the workers have the driver's version of distlbp."""
    _check_new_requirements(client, Requirements())


def find_faults(
    client: "Client", addresses: Sequence[str], requirements: Requirements
) -> dict[str, str]:
    """What is wrong with each of these workers that fails the check, by address.

    A worker must fail twice: the first time it may have been dying, or a stage moving a folder.
    """
    suspects = _find_faults_once(client, addresses, requirements)
    return _find_faults_once(client, list(suspects), requirements)


def describe_faults(client: "Client", faults: dict[str, str]) -> str:
    """A message with the first worker's name and fault, and the others' addresses."""
    first, *others = sorted(faults)
    name = worker_descriptions(client).get(first, {}).get("name", first)
    worker = first if name == first else f"{name} ({first})"
    message = f"Worker {worker} {faults[first]}"
    if others:
        message += f" These fail the check too: {some_of(others)}."
    return message


class _RequirementFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that notes the modules to import, and the paths named, in what it pickles."""

    def __init__(self) -> None:
        # With a callback, the contents of arrays are not copied.
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda buffer: None)
        self.modules: set[str] = set()
        self.urls: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, Location):
            self.urls.add(value.url)
        elif isinstance(value, ModuleType):
            self._note_module(value.__name__)
        elif isinstance(value, FunctionType | type) and reduced is NotImplemented:
            self._note_module(value.__module__)  # It is pickled by name, not with its code.
        return reduced

    def _note_module(self, name: str) -> None:
        package = name.partition(".")[0]
        if package in ("distlbp", "__main__") or package in sys.stdlib_module_names:
            return
        if name in sys.modules and package not in cloudpickle.list_registry_pickle_by_value():
            self.modules.add(name)


def _find_requirements(tasks: object) -> Requirements:
    finder = _RequirementFinder()
    # Workers within the driver's process need no pickles, and for others Dask reports the failure.
    with suppress(Exception):
        finder.dump(tasks)
    shallowest_first = sorted(finder.urls, key=lambda url: (url.count("/"), url))
    paths = [Location(url) for url in shallowest_first[:_MAX_CHECKED_PATHS]]
    return Requirements(finder.modules, paths)


def _check_new_requirements(client: "Client", requirements: Requirements) -> None:
    """Check what has not passed on this client yet, which for most graphs is little or nothing."""
    history = _histories.setdefault(client, _CheckHistory())
    modules = {"distlbp", *requirements.modules}
    if not modules <= history.scheduler_modules:
        _check_scheduler(client, modules)
        history.scheduler_modules |= modules

    needed: set[str | Location] = set(modules)
    if not history.has_checked_storage:
        needed.update(requirements.readable)
    unchecked = {
        address: needed - history.passed.get(address, set()) for address in active_workers(client)
    }
    addresses = [address for address, missing in unchecked.items() if missing]
    new = set().union(*unchecked.values())
    new_paths = [path for path in requirements.readable if path in new]
    _check_workers(client, addresses, Requirements(modules & new, new_paths))
    for address in addresses:
        history.passed.setdefault(address, set()).update(needed)


def _check_scheduler(client: "Client", modules: Collection[str]) -> None:
    """The scheduler unpickles every graph, so it needs the same modules as a worker."""
    fault = client.run_on_scheduler(_make_import_check(modules))
    if fault:
        raise DistlbpError(f"The scheduler {fault}")


def _check_workers(client: "Client", addresses: Sequence[str], requirements: Requirements) -> None:
    faults = find_faults(client, addresses, requirements)
    if faults:
        raise DistlbpError(describe_faults(client, faults))


def _find_faults_once(
    client: "Client", addresses: Sequence[str], requirements: Requirements
) -> dict[str, str]:
    if not addresses:
        return {}
    faults = _run_check(client, addresses, _make_import_check(requirements.modules))
    installed = [address for address in addresses if address not in faults]
    if installed and (requirements.readable or requirements.writable):
        faults |= _find_storage_faults(client, installed, requirements)
    alive = worker_descriptions(client)
    return {address: fault for address, fault in faults.items() if address in alive}


def _run_check(
    client: "Client", addresses: Sequence[str], check: Any, *arguments: Any
) -> dict[str, str]:
    """Call `check`, which returns a fault or None, on each of these workers."""
    answers = client.run(check, *arguments, workers=list(addresses), on_error="return")
    faults = {}
    for address, answer in answers.items():
        if isinstance(answer, OSError):
            faults[address] = (
                f"does not answer the scheduler: {answer}. Open the workers' ports in the "
                "firewall, or give them another network interface."
            )
        elif isinstance(answer, BaseException):
            faults[address] = f"cannot run distlbp: {answer}."
        elif answer is not None:
            faults[address] = answer
    return faults


def _make_import_check(modules: Collection[str]) -> Any:
    """A nested function is pickled with its code, so it also runs where distlbp is missing."""
    expected = importlib.metadata.version("distlbp")
    names = sorted(modules)

    def check_imports() -> str | None:
        try:
            importlib.import_module("distlbp")
            found = importlib.metadata.version("distlbp")
        except ImportError:
            return f"has no distlbp, but the driver has {expected}. Install that there."
        if found != expected:
            return f"has distlbp {found}, but the driver has {expected}. Install that there."
        for name in names:
            try:
                importlib.import_module(name)
            except Exception as error:  # Importing runs a user's code, which may raise anything.
                return (
                    f"cannot import {name}, which the tasks use ({error}). Install it there. A "
                    "plug-in can instead be loaded from its file, and then travels with the tasks."
                )
        return None

    return check_imports


def _find_storage_faults(
    client: "Client", addresses: Sequence[str], requirements: Requirements
) -> dict[str, str]:
    expected = [path for location in requirements.readable for path in _expected_paths(location)]
    with ExitStack() as cleanup:
        tokens = {}
        for location in requirements.writable:
            token = _token_in(location.nearest_folder())
            token.write(token.name.encode())
            cleanup.callback(token.remove)
            tokens[location] = token
        return _run_check(client, addresses, _check_storage, expected, tokens)


def _expected_paths(location: Location) -> list[_ExpectedPath]:
    """What a worker must find there: a file with its size, or a folder and an entry of it."""
    try:
        if not location.is_folder():
            return [(location, location.size())]
        last_entry = [(location / name, None) for name in location.names()[-1:]]
        return [(location, None), *last_entry]
    except (OSError, DistlbpError):
        return []


def _token_in(folder: Location) -> Location:
    """A new name for a test file. Its suffix keeps it out of listings."""
    return folder / f".check-{uuid.uuid4().hex}.partial"


def _check_storage(expected: list[_ExpectedPath], tokens: dict[Location, Location]) -> str | None:
    """On a worker: say what it sees differently from the driver, if anything."""
    try:
        for location, size in expected:
            if not location.exists() or (size is not None and location.size() != size):
                return f"does not see {location} as the driver does. {_SHARING_ADVICE}"
        for location, token in tokens.items():
            if not token.exists() or token.read() != token.name.encode():
                return f"does not see what the driver writes to {location}. {_SHARING_ADVICE}"
            reply = _token_in(token.parent)
            reply.write(b"")
            reply.remove()
    except Exception as error:
        return f"cannot use {location}. {error}"
    return None
