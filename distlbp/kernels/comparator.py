"""What every comparator offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError


class Strips(NamedTuple):
    """Parts of the rows of a tile. A probe's come from left to right.

    Attributes
    ----------
    probes, firsts : int64 (strips,), each strip's row and its first column
    scores : float32 (strips, width)
    columns : the width of the tile; what a strip holds beyond it means nothing
    """

    probes: Array
    firsts: Array
    scores: Array
    columns: int

    @classmethod
    def whole(cls, tile: Array) -> "Strips":
        return cls(np.arange(len(tile)), np.zeros(len(tile), np.int64), tile, tile.shape[1])


#: From prepared targets and a float32 floor for each probe, at least the scores above the floors.
Searcher = Callable[[Any, Array], Strips]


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

    def prepared_bytes(self, length: int, stored_bytes: int) -> int:
        """About how much memory a row takes after `prepare`."""
        return stored_bytes

    @abstractmethod
    def compare(self, queries: Array, prepared: Any) -> Array:
        """Return float32 (queries, targets), higher meaning more alike."""

    def scorer(self, queries: Array) -> Callable[[Any], Array]:
        """`compare` for these queries and any number of blocks of targets."""
        return partial(self.compare, queries)

    def searcher(self, queries: Array) -> Searcher:
        """`scorer` for a search, which may leave out the scores that cannot make its lists."""
        score = self.scorer(queries)
        return lambda prepared, _: Strips.whole(score(prepared))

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
