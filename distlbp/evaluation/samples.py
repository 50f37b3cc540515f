"""Which cells of a matrix are genuine, compare an image with itself, or repeat a pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.curve import FARS
from distlbp.kernels.counting import IMPOSTOR, ignore_cells, label_by_subject
from distlbp.variables import ONE_OF_SEVERAL

#: More distinct impostor pairs than these support no further figure.
_ENOUGH = max(FARS.values())


@dataclass(frozen=True, eq=False)
class Subjects:
    """int32 codes of the rows' and the columns' subjects, in the order of their names."""

    query: Array
    target: Array
    count: int

    @staticmethod
    def names(query: pd.DataFrame, target: pd.DataFrame) -> "pd.Series[str]":
        """The subject of each query and then of each target, as text."""
        for side, table in (("query", query), ("target", target)):
            if "subject" not in table:
                raise DistlbpError(f"Evaluation needs subjects, but the {side} samples have none.")
            blank = (table["subject"].isna() | (table["subject"] == "")).to_numpy()
            if blank.any():
                which = table["path"][blank] if "path" in table else np.flatnonzero(blank)
                raise DistlbpError(
                    f"Evaluation needs the subject of every {side} sample. "
                    f"Give one for {some_of(which)}."
                )
        return pd.concat([query["subject"].astype(str), target["subject"].astype(str)])

    @classmethod
    def of(cls, query: pd.DataFrame, target: pd.DataFrame) -> "Subjects":
        codes, names = pd.factorize(cls.names(query, target), sort=True)
        codes = codes.astype(np.int32)
        return cls(codes[: len(query)], codes[len(query) :], len(names))


@dataclass(frozen=True, eq=False)
class _Images:
    """Image ``image[k]`` belongs to sample ``sample[k]``; int64, by ascending sample."""

    sample: Array
    image: Array

    def within(self, samples: slice) -> tuple[Array, Array]:
        start, stop = np.searchsorted(self.sample, [samples.start, samples.stop])
        return self.sample[start:stop] - samples.start, self.image[start:stop]


@dataclass(frozen=True, eq=False)
class Samples:
    """What the labels of any tile follow from, in a few bytes per row and column."""

    subjects: Subjects
    query_images: _Images
    target_images: _Images

    @classmethod
    def of(cls, query: pd.DataFrame, target: pd.DataFrame) -> "Samples":
        subjects = Subjects.of(query, target)
        by_content = "digest" in query and "digest" in target
        names = [_image_names(table, by_content) for table in (query, target)]
        # The faces of one photo share its digest, so only `original` tells them apart.
        if by_content and (photos := _group_photos(query) & _group_photos(target)):
            names = [side[~side.isin(photos)] for side in names]
        codes, distinct = pd.factorize(pd.concat(names))
        sides = np.split(codes.astype(np.int64), [len(names[0])])
        is_shared = np.logical_and(*(np.bincount(side, minlength=len(distinct)) for side in sides))
        images = [
            _Images(side.index.to_numpy(np.int64)[kept], image[kept])
            for side, image in zip(names, sides, strict=True)
            for kept in [is_shared[image]]
        ]
        return cls(subjects, *images)

    def labels(self, rows: slice, columns: slice) -> Array:
        """uint8 (rows, columns): genuine or impostor, but ignored where an image is shared."""
        query, target = self.subjects.query[rows], self.subjects.target[columns]
        labels = np.empty((len(query), len(target)), np.uint8)
        label_by_subject(query, target, labels)
        row, row_image = self.query_images.within(rows)
        column, column_image = self.target_images.within(columns)
        order = np.argsort(column_image)
        starts = np.searchsorted(column_image[order], row_image, "left")
        stops = np.searchsorted(column_image[order], row_image, "right")
        ignore_cells(row, starts, stops, column[order], labels)
        return labels


def sample_codes(query: pd.DataFrame, target: pd.DataFrame) -> tuple[Array, Array]:
    """A code for each query and each target: equal for the same images, or copies of them."""
    by_content = "digest" in query and "digest" in target
    codes, _ = pd.factorize(pd.concat([_sample_names(t, by_content) for t in (query, target)]))
    return codes[: len(query)], codes[len(query) :]


def _sample_names(table: pd.DataFrame, by_content: bool) -> "pd.Series[str]":
    paths = table["path"].astype(str).fillna("nan").reset_index(drop=True)
    if not by_content:
        return paths
    names = _contents(table)[1].reset_index(drop=True)
    if (are_several := names.str.contains(" ", regex=False)).any():
        names[are_several] = names[are_several].map(lambda each: " ".join(sorted(each.split())))
    return names.where(names != "", paths)


def _contents(table: pd.DataFrame) -> tuple["pd.Series[str]", "pd.Series[str]"]:
    """Each sample's digests, and those of the images that its own are copies of."""
    digests = table["digest"].fillna("").astype(str)
    originals = table.get("original", digests).fillna("").astype(str)
    # A store from before copies were looked for may have a user's own column of this name.
    return digests, originals.where(originals.str.len() == digests.str.len(), digests)


def _group_photos(table: pd.DataFrame) -> set[str]:
    """The digests of the photos from which several faces were taken."""
    contents = _contents(table)
    has_any = contents[1].str.contains(ONE_OF_SEVERAL, regex=False).to_numpy()
    digests, originals = (" ".join(each[has_any]).split() for each in contents)
    return {d for d, o in zip(digests, originals, strict=False) if o.startswith(ONE_OF_SEVERAL)}


def _image_names(table: pd.DataFrame, by_content: bool) -> "pd.Series[str]":
    """The names of each sample's images, indexed by the sample's position."""
    table = table.reset_index(drop=True)
    paths = table["path"].astype(str)
    if not by_content:
        return paths
    digests, originals = _contents(table)
    names = digests.where(digests == originals, digests + " " + originals)
    if (are_several := names.str.contains(" ", regex=False)).any():
        each = names[are_several].str.split().explode().astype(str)
        names = pd.concat([names[~are_several], each]).sort_index(kind="stable")
    return names.mask(names == "").fillna(paths)


@dataclass(frozen=True, eq=False)
class Pairs:
    """Which cells compare the same two samples: those with the same two codes, in either order.

    Attributes
    ----------
    first, second
        Integers from 0 to 2**31, which broadcast to the matrix.
    most_repeats
        No pair has more cells than this.
    """

    first: Array
    second: Array
    most_repeats: int

    @classmethod
    def of_samples(cls, rows: Array, columns: Array) -> "Pairs":
        """From a code for each row and each column."""
        orders = 2 if np.isin(rows, columns).any() else 1
        copies = int(np.bincount(rows).max()) * int(np.bincount(columns).max())
        return cls(rows[:, None], columns[None], orders * copies)

    @classmethod
    def of_cells(cls, numbers: Array) -> "Pairs":
        """From a number for each cell's pair."""
        return cls(numbers, numbers, int(np.bincount(numbers.ravel()).max()))

    def need_counting(self, impostors: int) -> bool:
        return self.most_repeats > 1 and impostors < _ENOUGH * self.most_repeats


def pair_numbers(first: Array, second: Array) -> Array:
    """An int64 for each two codes, whichever comes first."""
    return np.asarray(np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))


def distinct_impostors(first: Array, second: Array, rows: Sequence[Array], genuine: Array) -> int:
    """How many different impostor pairs a list has, or at least enough, given each row's code."""
    numbers = np.empty(0, np.int64)
    for start in range(0, len(genuine), _ENOUGH):
        part = slice(start, start + _ENOUGH)
        query, target = (each[part][~genuine[part]] for each in rows)
        numbers = sorted_distinct(np.r_[numbers, pair_numbers(first[query], second[target])])
        if len(numbers) >= _ENOUGH:
            break
    return len(numbers)


@dataclass(frozen=True, eq=False)
class DistinctImpostors(Collector):
    """Collects the ascending numbers of the impostor pairs, until there are enough."""

    pairs: Pairs

    def start(self) -> list[Array]:
        return [np.empty(0, np.int64)]

    def add(self, state: list[Array], block: Block) -> None:
        codes = np.broadcast_arrays(self.pairs.first, self.pairs.second)
        first, second = (each[block.rows, block.columns] for each in codes)
        height = max(1, _ENOUGH // first.shape[1])
        for band in (slice(top, top + height) for top in range(0, len(first), height)):
            if len(state[0]) < _ENOUGH and (kept := block.labels[band] == IMPOSTOR).any():
                numbers = pair_numbers(first[band][kept], second[band][kept])
                state[:] = self.merge([state, [numbers]])

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [sorted_distinct(np.hstack(results)[0])[:_ENOUGH]]
