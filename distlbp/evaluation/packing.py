"""Keep the arrays that all tasks of a pass share, a few for each sample, out of its graph."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.fingerprints import digest
from distlbp.stores.scratch import Scratch

_MOST_IN_GRAPH = 1 << 19


@dataclass(frozen=True)
class Travelling:
    """A function that is called as it is on threads, and packed when it is sent to a cluster."""

    function: Callable[[Any], Any]
    scratch: Scratch | None

    def __call__(self, argument: Any) -> Any:
        return self.function(argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, self._parts

    def __dask_tokenize__(self) -> int:
        return id(self)

    @cached_property
    def _parts(self) -> tuple[Any, ...]:
        return tuple(vars(_Packed.of(self.function, self.scratch)).values())


@dataclass(frozen=True)
class _Packed:
    """A function without its arrays, which are compressed and, if still large, in a scratch folder.

    Only numbers are stored. The pickle itself travels in the graph, as any other does.
    """

    pickled: bytes
    #: The digest of each of the pickle's buffers. Equal arrays are kept once.
    names: list[str]
    carried: dict[str, bytes]
    scratch: Scratch | None

    @classmethod
    def of(cls, value: Any, scratch: Scratch | None) -> "_Packed":
        import cloudpickle  # type: ignore[import-untyped]
        from numcodecs import Blosc

        buffers: list[pickle.PickleBuffer] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= 4096:
                buffers.append(buffer)
            return buffer.raw().nbytes < 4096

        pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=is_in_band)
        names, carried = [digest(buffer.raw()) for buffer in buffers], {}
        for name, buffer in dict(zip(names, buffers, strict=True)).items():
            # Shuffled by the width of its elements, a column of codes is mostly runs.
            elements = np.frombuffer(buffer.raw(), f"u{min(8, _width(buffer))}")
            carried[name] = bytes(Blosc("zstd", 1, Blosc.SHUFFLE).encode(elements))
        if scratch is None or sum(map(len, carried.values())) <= _MOST_IN_GRAPH:
            return cls(pickled, names, carried, None)
        for name, data in carried.items():
            scratch.save(f"input-{name}", {"packed": np.frombuffer(data, np.uint8)})
        return cls(pickled, names, {}, scratch)

    def __call__(self, argument: Any) -> Any:
        return self._function(argument)

    @cached_property
    def _function(self) -> Any:
        """Unpacked once in each worker, which holds this object for all of its tasks."""
        from numcodecs import Blosc

        buffers = {name: bytearray(Blosc().decode(self._packed(name))) for name in set(self.names)}
        return pickle.loads(self.pickled, buffers=[buffers[name] for name in self.names])

    def _packed(self, name: str) -> Any:
        if self.scratch is None:
            return self.carried[name]
        if (saved := self.scratch.load(f"input-{name}")) is None:
            raise DistlbpError(
                f"{self.scratch.location} lost a file during the evaluation, or the workers "
                "cannot see it. Run the same command again."
            )
        return saved["packed"]


def _width(buffer: pickle.PickleBuffer) -> int:
    size = memoryview(buffer).itemsize
    return size & -size
