"""The one place that sets numba's options, and that keeps its disk cache safe."""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Serial and without the GIL, so that Dask owns the parallelism. No fastmath: it lets the
# compiler reorder sums, and results would then differ between CPUs.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
#: Numba's cache folder is one setting for all threads.
_COMPILING = threading.Lock()
_KERNEL_IMPORT = re.compile(r"^from distlbp\.kernels(?:\.| import )(\w+)", re.MULTILINE)


def inline(function: Function) -> Function:
    """Compile a step that only kernels call."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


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
            compiled[kinds] = _compile(function, tuple(map(numba.typeof, arguments)))
        return compiled[kinds](*arguments)

    vars(call)["compiled"] = compiled
    return cast(Function, call)


def _kind(argument: Any) -> Any:
    """What decides an argument's numba type, which is slow to find for an array."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim, argument.flags.num
    return numba.typeof(argument)


@cache
def _compile(function: Callable[..., Any], types: tuple[Any, ...]) -> Any:
    with _COMPILING:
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
    source = Path(function.__code__.co_filename)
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
    text = source.read_text(encoding="utf-8")
    imported = [Path(__file__).with_name(f"{name}.py") for name in _KERNEL_IMPORT.findall(text)]
    parts = [text, *map(_source_digest, imported)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
