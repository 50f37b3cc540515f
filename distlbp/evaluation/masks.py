"""Masks: which cells count, from rules and BEE mask files."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from pandas import DataFrame, factorize

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.evaluation.labels import CellLabels
from distlbp.formats import bee
from distlbp.formats.columns import metadata_name
from distlbp.formats.rules import BoundRule, Rule
from distlbp.kernels.counting import GENUINE, IMPOSTOR

ALL = "all"

_URL = re.compile(r"[\w+]+://")
#: Every rule has a comparison or a space, or else is one true-or-false column.
_RULE = re.compile(r".*[=<>\s(].*|(query|target)\.\w+", re.DOTALL)
_MASK_SUFFIXES = (".mtx", ".mask")
_CELLS_CHECKED_EARLY = 1 << 26
_CELLS_PER_BAND = 1 << 22
#: Every column that a rule names is among these matches.
_WORD = re.compile(r"(?=`([^`]+)`)|(\w+)")
#: A rule is tested for symmetry if it tells no more kinds of samples apart than these.
_MOST_KINDS = 1024


@dataclass(frozen=True, eq=False)
class Masks:
    """The masks of one matrix. Small and picklable.

    Attributes
    ----------
    cells
        The labels of the mask ``all``. None if the subjects are unknown, so that files give them.
    named
        The other masks.
    one_way_cells
        For some masks of a set against itself: how many cells they keep without the mirror image,
        whatever their labels. A mask with none is symmetric.
    """

    cells: CellLabels | None
    named: dict[str, BoundRule | bee.BeeMatrix]
    one_way_cells: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        masks: Mapping[str, str],
        shape: tuple[int, int],
        query: DataFrame | None,
        target: DataFrame | None,
    ) -> "Masks":
        named: dict[str, BoundRule | bee.BeeMatrix] = {}
        texts = mask_texts(masks)
        for name, text in texts.items():
            try:
                named[name] = _open_mask(text, shape, query, target)
            except DistlbpError as error:
                raise DistlbpError(f"Mask '{name}': {error}") from error
        if query is not None and target is not None:
            one_way_cells = {}
            if query is target or query.equals(target):
                one_way_cells[ALL] = 0
                for name, mask in named.items():
                    if isinstance(mask, BoundRule):
                        count = _count_one_way_cells(mask, texts[name], query)
                        if count is not None:
                            one_way_cells[name] = count
            return cls(CellLabels.of(query, target), named, one_way_cells)
        if not named:
            raise DistlbpError(
                "These scores come without subjects, so nothing says which of them are genuine. "
                "Give a BEE mask file in `masks`."
            )
        return cls(None, named)

    @property
    def names(self) -> list[str]:
        return [ALL, *self.named]

    @property
    def symmetric(self) -> set[str]:
        """The masks that are known to label each cell as its mirror image."""
        return {name for name, count in self.one_way_cells.items() if not count}

    @property
    def same_subject_cells(self) -> int:
        """How many cells have one subject on both sides; 0 if the subjects are unknown."""
        if not self.cells:
            return 0
        subjects = self.cells.subjects
        return int(np.bincount(subjects.target, minlength=subjects.count)[subjects.query].sum())

    def labels(self, rows: slice, columns: slice, names: Collection[str]) -> dict[str, Array]:
        """These masks' labels for a tile: uint8 (rows, columns), as the counting kernels take."""
        files = {name: mask for name, mask in self.named.items() if isinstance(mask, bee.BeeMatrix)}
        from_files = {
            name: _file_labels(mask.read(rows, columns))
            for name, mask in files.items()
            if name in names
        }
        if self.cells:
            whole = self.cells.labels(rows, columns)
        else:
            of_each_file = (
                from_files[name] if name in names else _file_labels(mask.read(rows, columns))
                for name, mask in files.items()
            )
            whole = reduce(np.maximum, of_each_file)

        labels = {ALL: whole} if ALL in names else {}
        for name, mask in self.named.items():
            if name not in names:
                continue
            if isinstance(mask, BoundRule):
                is_kept = mask.tile(rows, columns)
                labels[name] = np.multiply(whole, is_kept.view(np.uint8), order="C")
                continue
            labels[name] = from_files[name]
            is_contradicted = (labels[name] ^ whole) == GENUINE ^ IMPOSTOR
            if is_contradicted.any():
                row, column = np.argwhere(is_contradicted)[0]
                cell = (rows.start + row, columns.start + column)
                raise self._contradiction(name, mask, cell, labels[name][row, column])
            labels[name] &= whole
        return labels

    def _contradiction(
        self, name: str, mask: bee.BeeMatrix, cell: tuple[int, int], label: int
    ) -> DistlbpError:
        said = "genuine" if label == GENUINE else "impostor"
        if not self.cells:
            against = "another mask calls it genuine"
        elif label == GENUINE:
            against = "their subjects differ"
        else:
            against = "their subjects are the same"
        return DistlbpError(
            f"Mask '{name}' ({mask.location}) calls the pair of query {cell[0]:,} and target "
            f"{cell[1]:,} (counted from 0) {said}, but {against}. Give masks that were made for "
            "these queries and targets, in this order."
        )


def _count_one_way_cells(rule: BoundRule, text: str, table: DataFrame) -> int | None:
    """The cells that a rule keeps without their mirror image; None if that is costly to tell.

    Samples that agree in the rule's columns are alike to it, so it is tried on one of each kind.
    """
    words = {quoted or plain for quoted, plain in _WORD.findall(text)}
    names = words | {metadata_name(word) for word in words}
    kinds = np.zeros(len(table), np.int64)
    for column in names.intersection(table.columns):
        codes, values = factorize(table[column], use_na_sentinel=False)
        kinds, _ = factorize(kinds * len(values) + codes)
    _, examples, sizes = np.unique(kinds, return_index=True, return_counts=True)
    count = len(examples)
    if count > _MOST_KINDS:
        return None
    is_kept = rule.pairs(examples.repeat(count), np.tile(examples, count)).reshape(count, count)
    return int(sizes @ (is_kept & ~is_kept.T) @ sizes)


def check_masks(masks: Mapping[str, str], query: DataFrame, target: DataFrame) -> None:
    """Refuse a bad rule or mask file before there are any scores.

    Of a very large file only the first rows are checked against the subjects; evaluation checks
    the rest.
    """
    checked = Masks.of(masks, (len(query), len(target)), query, target)
    for name, mask in checked.named.items():
        if isinstance(mask, bee.BeeMatrix) and len(target):
            height = max(1, _CELLS_PER_BAND // len(target))
            stop = min(len(query), max(1, _CELLS_CHECKED_EARLY // len(target)))
            for top in range(0, stop, height):
                checked.labels(slice(top, min(top + height, stop)), slice(0, len(target)), [name])


def check_mask_forms(masks: Mapping[str, str]) -> None:
    """Refuse what is neither a rule nor a BEE file, before there are any samples."""
    check_mask_names(masks)
    for name, text in masks.items():
        try:
            if names_a_file(text):
                bee.BeeMatrix.open(text)
            else:
                Rule.parse(text)
        except DistlbpError as error:
            raise DistlbpError(f"Mask '{name}': {error}") from error


def mask_texts(masks: Mapping[str, str | os.PathLike[str]]) -> dict[str, str]:
    """Each mask as the text of its rule or its path."""
    check_mask_names(masks)
    for mask in masks.values():
        check_type("masks", mask, str | os.PathLike, "rules or paths of mask files, by name")
    return {name: os.fspath(mask) for name, mask in masks.items()}


def check_mask_names(masks: Mapping[str, object]) -> None:
    """Refuse masks that have no names, or the reserved one."""
    check_type("masks", masks, Mapping, "a dictionary of masks by name")
    if ALL in masks:
        raise DistlbpError(f"The mask '{ALL}' is always there. Give your own mask another name.")


def _open_mask(
    text: str, shape: tuple[int, int], query: DataFrame | None, target: DataFrame | None
) -> BoundRule | bee.BeeMatrix:
    if not names_a_file(text):
        rule = Rule.parse(text)
        if query is None or target is None:
            raise DistlbpError(
                "a rule needs metadata, which these scores lack. Give a BEE mask file instead."
            )
        return rule.bind(query, target)
    mask = bee.BeeMatrix.open(text)
    if not mask.is_mask:
        raise DistlbpError(f"{mask.location} holds scores. Give a BEE mask (type MB).")
    if mask.shape != shape:
        raise DistlbpError(
            f"{mask.location} has {mask.shape[0]:,} queries × {mask.shape[1]:,} targets, but the "
            f"scores have {shape[0]:,} × {shape[1]:,}. Give the mask of this experiment."
        )
    return mask


def names_a_file(text: str) -> bool:
    """Whether a mask is given as a file, which may be missing, rather than as a rule."""
    if _URL.match(text) or os.path.isfile(os.path.expanduser(text)):
        return True
    # What is left is a rule or a file that is missing, and the error should say which.
    looks_like_a_path = text.lower().endswith(_MASK_SUFFIXES) and "/" in text
    return looks_like_a_path or bool(text and not _RULE.fullmatch(text))


def _file_labels(codes: Array) -> Array:
    """The labels are 0, 1 and 2, so two tests add up to them faster than a look-up."""
    return np.asarray((codes != bee.IGNORED).view(np.uint8) + (codes == bee.GENUINE).view(np.uint8))
