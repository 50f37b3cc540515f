"""Compile kernels with numba: its options, and a disk cache that is never stale.

Numba takes half a second to import, so it is imported only when a kernel is first called.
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
#: Numba's cache folder is one setting for all threads, so they compile one at a time.
_COMPILE_LOCK = threading.Lock()
_KERNEL_IMPORT = re.compile(r"^ *from distlbp\.kernels(?:\.| import )(\w+)", re.MULTILINE)


class Deferred:
    """A module-level placeholder for a numba object, which is made when a kernel needs it."""

    def __init__(self, make: Callable[[], Any], namespace: dict[str, Any] | None = None) -> None:
        self.make = cache(make)
        #: The globals that the object refers to, which may hold placeholders of their own.
        self.namespace = namespace or {}


def _resolve_deferred(namespace: dict[str, Any]) -> None:
    """Replace every `Deferred` in a module's globals by the numba object that it stands for."""
    for name, value in list(namespace.items()):
        if isinstance(value, Deferred):
            namespace[name] = value.make()
            if value.namespace is not namespace:
                _resolve_deferred(value.namespace)


def inline(function: Function) -> Function:
    """Mark a helper that only kernels call. It is compiled into each of its callers."""

    def make() -> Any:
        return _numba().njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)

    return cast(Function, Deferred(make, function.__globals__))


def kernel(function: Function) -> Function:
    """Compile a function on its first call, once for each machine and version of its source.

    A kernel takes positional arguments only. Python calls it, and other kernels cannot: code that
    they share is marked `inline`. Its attribute ``compiled`` holds numba's function for each
    combination of argument types.
    """
    compiled: dict[tuple[Any, ...], Any] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        key = tuple(map(_type_key, arguments))
        if key not in compiled:
            types = tuple(map(_numba().typeof, arguments))
            compiled[key] = _compile(function, types)
        return compiled[key](*arguments)

    vars(call)["compiled"] = compiled
    return cast(Function, call)


def _type_key(argument: Any) -> Any:
    """A key that determines an argument's numba type, sooner than `numba.typeof` finds it."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim, argument.flags.num
    if isinstance(argument, bool | float | np.generic):
        return type(argument)
    return _numba().typeof(argument)


@cache
def _numba() -> Any:
    return import_module("numba")


@cache
def _compile(function: Callable[..., Any], types: tuple[Any, ...]) -> Any:
    """Compile a function for these numba types, or load it from the disk cache."""
    numba = _numba()
    with _COMPILE_LOCK:
        _resolve_deferred(function.__globals__)
        users_folder = numba.config.CACHE_DIR
        folder = _cache_folder(function, types)
        numba.config.CACHE_DIR = folder or users_folder
        try:
            return numba.njit(types, cache=bool(folder), **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = users_folder


def _cache_folder(function: Callable[..., Any], types: tuple[Any, ...]) -> str | None:
    """A writable folder named after everything that determines the machine code, or None.

    Numba does not notice a change in an imported file, and mixes up the entries of two processes
    that write different code to one folder. Not every file system has locks to prevent that.
    """
    import llvmlite.binding as llvm

    source = Path(function.__code__.co_filename)
    numba = _numba()
    target = [numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES]
    target.append(llvm.get_host_cpu_name())
    with suppress(RuntimeError):  # LLVM cannot list the features of every processor.
        target.append(llvm.get_host_cpu_features().flatten())
    facts = [_source_digest(source), *target, *map(str, types)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or user_cache, "distlbp")
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    folder = root / f"{source.stem}-{digest}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # Compute nodes and containers may have a read-only home.
        return None
    return str(folder) if os.access(folder, os.W_OK) else None


@cache
def _source_digest(source: Path) -> str:
    """A hash of a source file and of the kernel files that it imports, however indirectly."""
    texts = {}
    waiting = [source]
    while waiting:
        path = waiting.pop()
        if path not in texts:
            texts[path] = path.read_text(encoding="utf-8")
            names = _KERNEL_IMPORT.findall(texts[path])
            waiting += [Path(__file__).with_name(f"{name}.py") for name in names]
    return hashlib.sha256("".join(texts.values()).encode()).hexdigest()[:16]
