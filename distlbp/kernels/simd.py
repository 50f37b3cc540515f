"""SIMD vectors as numba values, for loops that the compiler does not vectorise well.

They are LLVM's portable vectors: any lane count compiles for any CPU, with the same results.
Unlike numba's scalars they never widen, so integers wrap at their own width. `load`, `store`,
`item` and `put` take an element offset from the start of a C-contiguous array and check no bounds.

`intrinsics` defines and documents the operations. It needs numba, so the names here are
placeholders until the first kernel is called.
"""

import os
from typing import Any

from llvmlite import binding

from distlbp.kernels.jit import Deferred


def _cpu_features() -> str:
    """The CPU features that numba compiles for, which its environment variables may override."""
    if "NUMBA_CPU_FEATURES" in os.environ or os.environ.get("NUMBA_CPU_NAME") == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    return str(binding.get_host_cpu_features().flatten())


CPU_FEATURES = _cpu_features().split(",")
#: The width of the CPU's vector registers. It shapes loops, never results.
REGISTER_BYTES = 64 if "+avx512bw" in CPU_FEATURES else 32 if "+avx2" in CPU_FEATURES else 16


def _deferred(name: str) -> Any:
    """A placeholder for the operation of this name in `intrinsics`."""

    def definition() -> Any:
        # Keep this form of import: `jit` looks for it to find the sources of a cached kernel.
        from distlbp.kernels import intrinsics

        return getattr(intrinsics, name)

    return Deferred(definition)


item = _deferred("item")
put = _deferred("put")
load = _deferred("load")
store = _deferred("store")
splat = _deferred("splat")
convert = _deferred("convert")
reinterpret = _deferred("reinterpret")
where = _deferred("where")
running_sum = _deferred("running_sum")
total = _deferred("total")
last = _deferred("last")
square_root = _deferred("square_root")
all_lanes = _deferred("all_lanes")
paired_products = _deferred("paired_products")
add_byte_products = _deferred("add_byte_products")
finish_byte_products = _deferred("finish_byte_products")
prefetch = _deferred("prefetch")
