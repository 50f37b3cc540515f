"""Protocols: which faces train a model, and which it is tested on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint
from distlbp.formats.columns import FOLD_COLUMN
from distlbp.formats.distribution import Distribution
from distlbp.stages.pooling import Pooling

#: So that a few held-out people do not supply most of the genuine pairs.
_MOST_HELD_OUT_IMAGES = 20


@dataclass(frozen=True)
class Fold:
    """Positions in the table of usable faces. Everything learnt is refitted for each fold.

    Attributes
    ----------
    pairs : if only some pairs are scored, their positions among the samples of `query` and of
        `target`, and `genuine`. If some pairs set a threshold, `is_test` is false for them.
    searches : probes and a gallery, whose ranks and open-set rates join the figures; of several,
        the means
    dev : the faces whose pairs set thresholds and the calibration
    """

    train: Array
    query: Array
    target: Array
    pairs: pd.DataFrame | None = None
    searches: tuple[tuple[Array, Array], ...] = ()
    dev: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @cached_property
    def development(self) -> "Fold":
        """The dev faces, as if they were the test."""
        return Fold(self.train, self.dev, self.dev)

    @cached_property
    def tested(self) -> Array:
        return sorted_distinct(np.concatenate([self.query, self.target, *chain(*self.searches)]))


@dataclass(frozen=True)
class Protocol:
    """
    Attributes
    ----------
    table : the usable faces, with any column that the protocol adds or drops
    shares_subjects : training subjects are meant to recur in the test
    shares_images : so are training images, which are otherwise left out of training
    searches_training : the training faces are the gallery, and the figure is the rank-1 rate
    pooling : how it scores templates, unless told otherwise
    """

    name: str
    table: pd.DataFrame
    folds: list[Fold]
    masks: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    shares_subjects: bool = False
    shares_images: bool = False
    searches_training: bool = False
    pooling: Pooling = "scores"

    @property
    def fingerprint(self) -> str:
        """Equal for two seeds that test the same faces against each other."""
        return fingerprint([[fold.query, fold.target, fold.dev] for fold in self.folds])


def originals(table: pd.DataFrame) -> "pd.Series[str]":
    """Equal for copies of one image, as far as is known."""
    return table[next(name for name in ("original", "digest", "path") if name in table)]


def split_protocol(table: pd.DataFrame, seed: int, trains: bool = True) -> Protocol:
    columns = sorted(filter(FOLD_COLUMN.fullmatch, table.columns), key=lambda n: (len(n), n))
    if columns and "split" not in table:
        return Protocol("split", table, [_fold_of_column(table, name) for name in columns])
    unused = f"The column split is used, and not {some_of(columns)}. Remove it to get those folds."
    notes: tuple[str, ...] = (unused,) if columns else ()
    if "split" not in table and not trains:
        table = table.assign(split="test")
    elif "split" not in table:
        subjects = np.random.default_rng(seed).permutation(sorted(set(table["subject"])))
        trained = subjects[: len(subjects) // 2]
        table = table.assign(split=np.where(table["subject"].isin(trained), "train", "test"))
        notes = (
            f"There is no split column, so {len(trained):,} of the {len(subjects):,} subjects, "
            f"drawn with seed {seed}, train and the others are tested.",
        )
    return Protocol("split", table, [_marked(table, "split")], notes=notes)


def _marked(table: pd.DataFrame, column: str) -> Fold:
    train, dev, test, gallery, probe = (
        np.flatnonzero(table[column] == name)
        for name in ("train", "dev", "test", "gallery", "probe")
    )
    if len(test) and not len(gallery) and not len(probe):
        return Fold(train, test, test, dev=dev)
    if len(gallery) and len(probe) and not len(test):
        return Fold(train, probe, gallery, dev=dev)
    raise DistlbpError(
        f"The {column} column must mark either test faces, or gallery and probe faces; it has "
        f"{len(test):,} test, {len(gallery):,} gallery and {len(probe):,} probe."
    )


def _fold_of_column(table: pd.DataFrame, column: str) -> Fold:
    """As BLUFR defines it: gallery and probes are verified as one set, and searched too."""
    if "template" in table:
        roles = table[table["template"] != ""].groupby(["subject", "template"])[column].nunique()
        if mixed := [f"{name} of {subject}" for subject, name in roles.index[roles > 1]]:
            raise DistlbpError(
                f"{column} gives several roles to the images of the templates {some_of(mixed)}. "
                "Give each role its own template."
            )
    fold = _marked(table, column)
    searches = () if fold.query is fold.target else ((fold.query, fold.target),)
    return Fold(fold.train, fold.tested, fold.tested, searches=searches, dev=fold.dev)


def with_templates(protocol: Protocol, size: int) -> Protocol:
    """Group each tested subject's images `size` at a time, in order, and drop those left over."""
    fold, table = protocol.folds[0], protocol.table
    if "split" not in table:
        raise DistlbpError("`template_size` needs one split column, and not split_1, split_2, ….")
    if "template" in table:
        raise DistlbpError("The source has a template column, so `template_size` does not apply.")
    groups = table.groupby(["split", "subject"])
    number = groups.cumcount().to_numpy() // size
    is_whole = (number + 1) * size <= groups["path"].transform("size").to_numpy()
    query, target = fold.query[is_whole[fold.query]], fold.target[is_whole[fold.target]]
    if not len(query) or not len(target):
        raise DistlbpError(f"No test subject has the {size} images that a template needs.")
    note = f"A sample is a template of {size} images, and two score the mean of their images."
    return replace(
        protocol,
        table=table.assign(template=number.astype(str)),
        folds=[Fold(fold.train, query, target, dev=fold.dev[is_whole[fold.dev]])],
        notes=(*protocol.notes, note),
    )


def holdout_protocol(table: pd.DataFrame, seed: int) -> Protocol:
    """For choosing parameters: test on a third of the training subjects, and train on the rest."""
    split, rng = split_protocol(table, seed), np.random.default_rng(seed)
    rows = split.folds[0].train
    subjects = pd.factorize(table["subject"].iloc[rows], sort=True)[0]
    if len(set(subjects)) < 4:
        raise DistlbpError(f"Holding out needs 4 training subjects; got {len(set(subjects))}.")
    is_held = (rng.permutation(subjects.max() + 1) % 3 == 0)[subjects]
    turn = pd.Series(rng.random(len(rows))).groupby(subjects).rank().to_numpy()
    held = rows[is_held & (turn <= _MOST_HELD_OUT_IMAGES)]
    note = "These figures are for held-out training subjects. The test faces take no part."
    return Protocol("holdout", split.table, [Fold(rows[~is_held], held, held)], notes=(note,))


def kfold_protocol(table: pd.DataFrame, folds: int, seed: int) -> Protocol:
    """Identification by image: each fold's probes are searched among all the other images."""
    table = table.drop(columns=["split", "template"], errors="ignore")
    subjects = pd.factorize(table["subject"], sort=True)[0]
    rng = np.random.default_rng(seed)
    # Dealing the images out subject by subject stratifies the folds and evens their sizes.
    order = np.lexsort((rng.permutation(len(table)), subjects))
    # Copies are dealt as one, so that none is in the gallery while another is a probe.
    pictures = pd.factorize(originals(table))[0]
    has_mate = pd.Series(pictures).groupby(subjects).transform("nunique").to_numpy() > 1
    dealt = pd.unique(pictures[order[has_mate[order]]])
    if len(dealt) < folds:
        raise DistlbpError(
            f"{folds} folds need at least {folds} images of subjects who have two or more; "
            f"there are {len(dealt)}."
        )
    made = []
    for number in range(folds):
        is_held = np.isin(pictures, dealt[number::folds])
        probes, others = np.flatnonzero(is_held & has_mate), np.flatnonzero(~is_held)
        made.append(Fold(others, probes, others))
    alone = np.count_nonzero(~has_mate)
    notes = (f"{alone:,} images have no mate, and are in every gallery but are never probes.",)
    return Protocol(
        "kfold",
        table,
        made,
        notes=notes if alone else (),
        shares_subjects=True,
        searches_training=True,
    )


def distribution_protocol(
    name: str, table: pd.DataFrame, rows: Array, lists: Distribution
) -> Protocol:
    """A data set's own protocol; `rows` says which row of its lists each usable face is."""
    train, query, target = (
        rows.searchsorted(listed[np.isin(listed, rows)])
        for listed in (lists.train, lists.query, lists.target)
    )
    fold = Fold(train, query, target)
    defined = lists.overlap_is_defined
    return Protocol(
        name,
        table,
        [fold],
        lists.masks,
        lists.notes,
        shares_subjects=defined,
        shares_images=defined,
    )
