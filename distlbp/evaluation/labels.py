"""Which cells of a matrix are genuine, and which compare an image with itself."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.kernels.counting import ignore_cells, label_by_subject
from distlbp.variables import ONE_OF_SEVERAL


@dataclass(frozen=True, eq=False)
class Subjects:
    """int32 codes of the queries' and the targets' subjects, in the order of their names."""

    query: Array
    target: Array
    count: int

    @staticmethod
    def names(query: pd.DataFrame, target: pd.DataFrame) -> "pd.Series[str]":
        """The subject of each query and then of each target, as text."""
        for side, table in (("query", query), ("target", target)):
            if "subject" not in table:
                raise DistlbpError(f"Evaluation needs subjects, but the {side} samples have none.")
            is_blank = (table["subject"].isna() | (table["subject"] == "")).to_numpy()
            if is_blank.any():
                which = table["path"][is_blank] if "path" in table else np.flatnonzero(is_blank)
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

    @property
    def of_both(self) -> Array:
        """The codes of the queries, and then those of the targets."""
        return np.concatenate([self.query, self.target])

    def draw_genuine_cells(self, count: int, random: np.random.Generator) -> list[tuple[int, int]]:
        """The rows and columns of cells with one subject, each as likely as any other."""
        mates = np.bincount(self.target, minlength=self.count)[self.query]
        if not mates.any():
            return []
        rows = random.choice(len(mates), count, p=mates / mates.sum()).tolist()
        return [
            (row, random.choice(np.flatnonzero(self.target == self.query[row]))) for row in rows
        ]


@dataclass(frozen=True, eq=False)
class _SharedImages:
    """One side's images that the other has too: ``image[k]`` is of sample ``sample[k]``.

    Both are int64, by ascending sample.
    """

    sample: Array
    image: Array

    def within(self, samples: slice) -> tuple[Array, Array]:
        """Those of a run of samples, which are counted from its start."""
        start, stop = np.searchsorted(self.sample, [samples.start, samples.stop])
        return self.sample[start:stop] - samples.start, self.image[start:stop]


@dataclass(frozen=True, eq=False)
class CellLabels:
    """Labels the cells of any tile, from a few bytes for each row and column."""

    subjects: Subjects
    query_images: _SharedImages
    target_images: _SharedImages

    @classmethod
    def of(cls, query: pd.DataFrame, target: pd.DataFrame) -> "CellLabels":
        subjects = Subjects.of(query, target)
        by_content = _have_digests(query, target)
        query_names = _image_names(query, by_content)
        target_names = _image_names(target, by_content)
        # The faces of one photo share its digest, so only `original` tells them apart.
        photos = _group_photos(query) & _group_photos(target) if by_content else set()
        if photos:
            query_names = query_names[~query_names.isin(photos)]
            target_names = target_names[~target_names.isin(photos)]

        codes, distinct = pd.factorize(pd.concat([query_names, target_names]))
        query_codes, target_codes = np.split(codes.astype(np.int64), [len(query_names)])
        is_query = np.bincount(query_codes, minlength=len(distinct)) > 0
        is_target = np.bincount(target_codes, minlength=len(distinct)) > 0
        is_shared = is_query & is_target

        def shared(names: "pd.Series[str]", images: Array) -> _SharedImages:
            kept = is_shared[images]
            return _SharedImages(names.index.to_numpy(np.int64)[kept], images[kept])

        return cls(subjects, shared(query_names, query_codes), shared(target_names, target_codes))

    def labels(self, rows: slice, columns: slice) -> Array:
        """uint8 (rows, columns): genuine or impostor, but ignored where an image is shared."""
        query = self.subjects.query[rows]
        target = self.subjects.target[columns]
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
    by_content = _have_digests(query, target)
    names = [_sample_names(table, by_content) for table in (query, target)]
    codes, _ = pd.factorize(pd.concat(names))
    return codes[: len(query)], codes[len(query) :]


def _have_digests(query: pd.DataFrame, target: pd.DataFrame) -> bool:
    return "digest" in query and "digest" in target


def _sample_names(table: pd.DataFrame, by_content: bool) -> "pd.Series[str]":
    """One name for each sample, whatever the order of a template's images."""
    table = table.reset_index(drop=True)
    paths = _paths(table).fillna("nan")
    if not by_content:
        return paths
    _, names = _digests_and_originals(table)
    is_template = names.str.contains(" ", regex=False)
    if is_template.any():
        names[is_template] = names[is_template].map(lambda each: " ".join(sorted(each.split())))
    return names.where(names != "", paths)


def _image_names(table: pd.DataFrame, by_content: bool) -> "pd.Series[str]":
    """The names of each sample's images, indexed by the sample's position."""
    table = table.reset_index(drop=True)
    paths = _paths(table)
    if not by_content:
        return paths
    digests, originals = _digests_and_originals(table)
    names = digests.where(digests == originals, digests + " " + originals)
    has_several = names.str.contains(" ", regex=False)
    if has_several.any():
        one_each = names[has_several].str.split().explode().astype(str)
        names = pd.concat([names[~has_several], one_each]).sort_index(kind="stable")
    return names.mask(names == "").fillna(paths)


def _paths(table: pd.DataFrame) -> "pd.Series[str]":
    if "path" not in table:
        raise DistlbpError(
            "The tables of the queries and the targets need the column path: a name for each "
            "image, by which an image on both sides is known."
        )
    return table["path"].astype(str)


def _digests_and_originals(table: pd.DataFrame) -> tuple["pd.Series[str]", "pd.Series[str]"]:
    """Each sample's digests, and those of the images that its own are copies of."""
    digests = table["digest"].fillna("").astype(str)
    originals = table.get("original", digests).fillna("").astype(str)
    # A store of format 1 may have a user's own column of this name.
    return digests, originals.where(originals.str.len() == digests.str.len(), digests)


def _group_photos(table: pd.DataFrame) -> set[str]:
    """The digests of the photos from which several faces were taken."""
    digests, originals = _digests_and_originals(table)
    has_any = originals.str.contains(ONE_OF_SEVERAL, regex=False).to_numpy()
    images = zip(
        " ".join(digests[has_any]).split(), " ".join(originals[has_any]).split(), strict=False
    )
    return {digest for digest, original in images if original.startswith(ONE_OF_SEVERAL)}
