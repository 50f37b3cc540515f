"""The one place that sets numba's options, and that keeps its disk cache safe."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import locket
import numba
from numba.core.compiler_lock import global_compiler_lock

Function = TypeVar("Function", bound=Callable[..., Any])

# Serial and without the GIL, so that Dask owns the parallelism. No fastmath: it lets the
# compiler reorder sums, and results would then differ between CPUs.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_KERNEL_IMPORT = re.compile(r"^from distlbp\.kernels(?:\.| import )(\w+)", re.MULTILINE)


def inline(function: Function) -> Function:
    """Compile a step that only kernels call."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compile a function on its first call, once for each machine and version of its source."""
    folder = _cache_folder(Path(function.__code__.co_filename))
    if folder is None:
        return cast(Function, numba.njit(**_OPTIONS)(function))
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    compile_signature = dispatcher.compile

    def compile_alone(signature: Any) -> Any:
        # Numba's cache index is not safe for two writers. Waiting also spares the second
        # worker the compilation.
        with global_compiler_lock, locket.lock_file(folder / f"{function.__name__}.lock"):
            return compile_signature(signature)

    dispatcher.compile = compile_alone
    return cast(Function, dispatcher)


@cache
def _cache_folder(source: Path) -> Path | None:
    """A folder named after the source and all that it imports; numba checks only the former."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or user_cache, "distlbp")
    folder = root / f"{source.stem}-{_source_digest(source)}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # Compute nodes and containers may have a read-only home.
        return None
    return folder if os.access(folder, os.W_OK) else None


@cache
def _source_digest(source: Path) -> str:
    text = source.read_text(encoding="utf-8")
    imported = [Path(__file__).with_name(f"{name}.py") for name in _KERNEL_IMPORT.findall(text)]
    parts = [text, *map(_source_digest, imported)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
