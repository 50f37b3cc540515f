"""SIMD vectors as numba values, for loops that the compiler does not vectorise well.

They are LLVM's portable vectors: any lane count compiles for any CPU, with the same results.
Unlike numba's scalars they never widen, so integers wrap at their own width. `load`, `store`,
`item` and `put` take an element offset from the start of a C-contiguous array and check no bounds.

The operations are those of `intrinsics`, which is imported when the first kernel is called.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from llvmlite import binding

from distlbp.kernels.jit import Deferred

if TYPE_CHECKING:
    # Also tells the cache of compiled kernels that they depend on that file.
    from distlbp.kernels import intrinsics  # noqa: F401


def _cpu_features() -> str:
    """What numba compiles for, by the rules of its environment variables."""
    if "NUMBA_CPU_FEATURES" in os.environ or os.environ.get("NUMBA_CPU_NAME") == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    return str(binding.get_host_cpu_features().flatten())


CPU_FEATURES = _cpu_features().split(",")
#: The width of the CPU's vector registers. It shapes loops, never results.
REGISTER_BYTES = 64 if "+avx512bw" in CPU_FEATURES else 32 if "+avx2" in CPU_FEATURES else 16


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return Deferred(lambda: getattr(import_module("distlbp.kernels.intrinsics"), name))
