"""The one place that sets numba's options, and that keeps its disk cache safe.

Numba takes half a second to import, so that waits for the first call of a kernel.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Serial and without the GIL, so that Dask owns the parallelism. No fastmath: it lets the
# compiler reorder sums, and results would then differ between CPUs. Nothing calls a kernel from C.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
#: Numba's cache folder is one setting for all threads.
_COMPILING = threading.Lock()
_KERNEL_IMPORT = re.compile(r"^ *from distlbp\.kernels(?:\.| import )(\w+)", re.MULTILINE)


class Deferred:
    """Stands in for an object of numba's among a module's globals, until a kernel needs it."""

    def __init__(self, make: Callable[[], Any], names: dict[str, Any] | None = None) -> None:
        self.make = cache(make)
        #: The globals that the object uses in turn.
        self.names = names or {}


def _put_in_place(names: dict[str, Any]) -> None:
    for name, value in list(names.items()):
        if isinstance(value, Deferred):
            names[name] = value.make()
            if value.names is not names:
                _put_in_place(value.names)


def inline(function: Function) -> Function:
    """Compile a module's step that only kernels call."""

    def make() -> Any:
        return _numba().njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)

    return cast(Function, Deferred(make, function.__globals__))


def kernel(function: Function) -> Function:
    """Compile a function on its first call, once for each machine and version of its source.

    Python calls it, and other kernels cannot: what they share is `inline`. Its attribute
    ``compiled`` holds numba's function for each kind of arguments.
    """
    compiled: dict[tuple[Any, ...], Any] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        kinds = tuple(map(_kind, arguments))
        if kinds not in compiled:
            compiled[kinds] = _compile(function, tuple(map(_numba().typeof, arguments)))
        return compiled[kinds](*arguments)

    vars(call)["compiled"] = compiled
    return cast(Function, call)


def _kind(argument: Any) -> Any:
    """What decides an argument's numba type, which is slow to find for an array."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim, argument.flags.num
    return _numba().typeof(argument)


@cache
def _numba() -> Any:
    return import_module("numba")


@cache
def _compile(function: Callable[..., Any], types: tuple[Any, ...]) -> Any:
    numba = _numba()
    with _COMPILING:
        _put_in_place(function.__globals__)
        users_folder, folder = numba.config.CACHE_DIR, _cache_folder(function, types)
        numba.config.CACHE_DIR = folder or users_folder
        try:
            return numba.njit(types, cache=bool(folder), **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = users_folder


def _cache_folder(function: Callable[..., Any], types: tuple[Any, ...]) -> str | None:
    """A folder that is named after all that decides the machine code.

    Numba does not notice a change in an imported file, and mixes up the entries of two processes
    that write different code to one folder. Not every file system has locks to prevent that.
    """
    import llvmlite.binding as llvm

    source, numba = Path(function.__code__.co_filename), _numba()
    target = [numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES]
    target.append(llvm.get_host_cpu_name())
    with suppress(RuntimeError):  # LLVM cannot list the features of every processor.
        target.append(llvm.get_host_cpu_features().flatten())
    facts = [_source_digest(source), *target, *map(str, types)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or user_cache, "distlbp")
    folder = root / f"{source.stem}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # Compute nodes and containers may have a read-only home.
        return None
    return str(folder) if os.access(folder, os.W_OK) else None


@cache
def _source_digest(source: Path) -> str:
    """Of a file and of the kernel files that it imports, however indirectly."""
    texts, waiting = {}, [source]
    while waiting:
        if (path := waiting.pop()) not in texts:
            texts[path] = path.read_text(encoding="utf-8")
            names = _KERNEL_IMPORT.findall(texts[path])
            waiting += [Path(__file__).with_name(f"{name}.py") for name in names]
    return hashlib.sha256("".join(texts.values()).encode()).hexdigest()[:16]
