"""Samples of one image or several, as the rows or columns of a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from distlbp.arrays import Array

PATH_JOINER = " + "
_INDICES_AT_ONCE = 2**15


@dataclass(frozen=True)
class Templates:
    """Sample `i` is made of the images ``members[starts[i]:starts[i + 1]]``."""

    members: Array
    starts: Array

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Templates":
        """Images with one split, subject and template are one sample; a blank is one image.

        Samples are in the order of their first images.
        """
        positions = np.arange(len(table))
        if "template" not in table:
            return cls(positions, np.arange(len(table) + 1))
        keys = table[[name for name in ("split", "subject", "template") if name in table]]
        keys = keys.assign(alone=np.where(table["template"] == "", positions, -1))
        samples = keys.groupby(list(keys.columns), sort=False, dropna=False).ngroup().to_numpy()
        return cls(np.argsort(samples, kind="stable"), np.r_[0, np.bincount(samples).cumsum()])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def are_single_images(self) -> bool:
        return len(self) == len(self.members)

    @cached_property
    def owners(self) -> Array:
        """The sample of each image, if the members are all rows of a table."""
        owners = np.empty(len(self.members), np.int64)
        owners[self.members] = np.repeat(np.arange(len(self)), np.diff(self.starts))
        return owners

    def take(self, samples: Array) -> "Templates":
        sizes = self.starts[samples + 1] - self.starts[samples]
        starts = np.r_[0, sizes.cumsum()]
        places = np.arange(starts[-1]) + np.repeat(self.starts[samples] - starts[:-1], sizes)
        return Templates(self.members[places], starts)

    def containing(self, rows: Array) -> tuple[Array, Array]:
        """All images of the samples that hold these rows, and each row's place among those."""
        is_kept = np.bincount(self.owners, _marked(rows, len(self.members))) > 0
        places = (is_kept.cumsum() - 1).astype(_index_type(int(is_kept.sum())))
        return np.flatnonzero(is_kept[self.owners]), _taken(places[self.owners], rows)

    def sample_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each sample. Metadata on which its images disagree is left blank."""
        if self.are_single_images:
            return table
        starts = self.starts[:-1]
        merged = table.iloc[self.members[starts]].reset_index(drop=True)
        for name in table.columns:
            if name in ("path", "digest", "original"):
                join = (PATH_JOINER if name == "path" else " ").join
                texts = table[name].iloc[self.members].tolist()
                merged[name] = [join(texts[a:b]) for a, b in pairwise(self.starts.tolist())]
            elif merged[name].dtype.kind == "b":
                merged[name] = np.logical_or.reduceat(table[name].to_numpy()[self.members], starts)
            else:
                codes = pd.factorize(table[name])[0][self.members]
                mixed = np.minimum.reduceat(codes, starts) < np.maximum.reduceat(codes, starts)
                blank = () if merged[name].dtype.kind in "iufM" else ("",)
                merged[name] = merged[name].mask(mixed, *blank)
        return merged


def renumbered(positions: Array) -> tuple[Array, Array]:
    """The distinct positions, and each one's place among them: `numpy.unique` in linear time."""
    is_used = _marked(positions, int(positions.max()) + 1)
    distinct = np.flatnonzero(is_used)
    return distinct, _taken((is_used.cumsum() - 1).astype(_index_type(len(distinct))), positions)


def in_parts(count: int) -> Iterator[slice]:
    """NumPy widens indices to 64 bits, which is several times faster while they fit the cache."""
    return (slice(start, start + _INDICES_AT_ONCE) for start in range(0, count, _INDICES_AT_ONCE))


def _marked(positions: Array, count: int) -> Array:
    is_used = np.zeros(count, bool)
    for part in in_parts(len(positions)):
        is_used[positions[part].astype(np.intp)] = True
    return is_used


def _taken(values: Array, positions: Array) -> Array:
    taken = np.empty(len(positions), values.dtype)
    for part in in_parts(len(positions)):
        taken[part] = values.take(positions[part])
    return taken


def _index_type(count: int) -> type:
    """Lists have millions of pairs, and few samples."""
    return np.int16 if count < 2**15 else np.int32
