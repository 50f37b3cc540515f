"""What every comparator offers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError


class Comparator(ABC):
    """Turns two blocks of feature rows into similarities. Its dataclass fields are stored.

    A score depends on its two rows alone, bit for bit: not on the rest of the block, or the CPU.
    """

    name: ClassVar[str]
    revision: ClassVar[int | None] = 1

    @property
    def is_symmetric(self) -> bool:
        """Whether two rows score the same in either order."""
        return True

    def prepare(self, targets: Array) -> Any:
        """Lay out target rows for `compare`; worth keeping when they are used again."""
        return targets

    @abstractmethod
    def compare(self, queries: Array, prepared: Any) -> Array:
        """Return float32 (queries, targets), higher meaning more alike."""

    def pairs(self, queries: Array, targets: Array) -> Array:
        """float32 (pairs,): each query with the target in its place, as `compare` scores them."""
        rows = zip(queries[:, None], targets[:, None], strict=True)
        return np.array([self.compare(a, self.prepare(b))[0, 0] for a, b in rows], np.float32)

    def counts(self, rows: Array, length: int) -> Array:
        """Rows as uint16, since kernels check neither types nor bounds."""
        is_whole = rows.dtype.kind in "iu" and rows.shape[1:] == (length,)
        if not is_whole or (rows.dtype != np.uint16 and (rows != rows.astype(np.uint16)).any()):
            raise DistlbpError(
                f"{self.name} compares rows of {length:,} whole counts from 0 to 65,535; got "
                f"{rows.dtype} of shape {rows.shape}."
            )
        return rows.astype(np.uint16, copy=False)
