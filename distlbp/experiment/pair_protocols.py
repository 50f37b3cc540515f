"""Protocols that score listed pairs alone, of images or of templates."""

from dataclasses import replace

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.experiment.protocols import Fold, Protocol, originals
from distlbp.formats.ijb import TemplateLists
from distlbp.formats.pairs import PairList
from distlbp.learning.pairs import genuine_pairs, impostor_pairs
from distlbp.stages.match_pairs import SIDES
from distlbp.stages.templates import Templates, renumbered

_CALIBRATION_PAIRS = 500
_NO_ROWS = np.empty(0, np.int64)
_NO_THRESHOLD = "The list has no folds and nobody sets a threshold, so there is no accuracy."


def pairs_protocol(
    every: pd.DataFrame, usable: Array, listed: PairList, seed: int, learners: list[str]
) -> Protocol:
    """Each fold's model and threshold come from other people.

    A model's scores for its own training people are too good to set a threshold by. So the next
    fold's pairs set it, and the people of the remaining folds train.
    """
    ignored = ["split", *["template"] * (not listed.of_templates)]
    pairs, every = listed.rows(every), every.drop(columns=ignored, errors="ignore")
    table, pairs, notes = _usable(every, usable, pairs)
    subjects, templates = table["subject"], Templates.of(table)
    codes = pd.factorize(subjects)[0].astype(np.int32)
    if "genuine" not in pairs:
        pairs["genuine"] = codes[pairs["query"]] == codes[pairs["target"]]

    def people(part: pd.DataFrame) -> Array:
        rows = np.concatenate([renumbered(part[side].to_numpy())[0] for side in SIDES])
        return np.isin(codes, codes[rows])

    fold = pairs.pop("fold")
    parts = [pairs] if fold.min() == fold.max() else [part for _, part in pairs.groupby(fold)]
    if shared := sorted(set(subjects[np.sum([people(part) for part in parts], axis=0) > 1])):
        if learners:
            raise DistlbpError(
                f"Folds must not share people when {some_of(learners)} learns from them, but these "
                f"do: {some_of(shared)}. Use a method that learns nothing, or give `models`."
            )
        notes += (f"The folds share {len(shared):,} of their people. No model learns from them.",)
    # With one or two folds, the people who train and set the threshold come from outside the list.
    eligible = people(pairs) if len(parts) > 2 else np.ones(len(table), bool)
    folds = []
    for number, test in enumerate(parts):
        others, calibration = eligible & ~people(test), None
        if len(parts) > 1:
            calibration = parts[(number + 1) % len(parts)]
        elif not listed.of_templates:
            distinct = others & ~originals(table).duplicated().to_numpy()
            calibration = _drawn_pairs(subjects, np.flatnonzero(distinct), seed)
        if calibration is None:
            folds.append(_fold(templates, np.flatnonzero(others), test))
            notes += (_NO_THRESHOLD,)
        else:
            scored = pd.concat([test.assign(is_test=True), calibration.assign(is_test=False)])
            folds.append(_fold(templates, np.flatnonzero(others & ~people(calibration)), scored))
    copies = () if listed.of_templates else _listed_copies(table, pairs)
    return Protocol("pairs", table, folds, notes=(*notes, *copies))


def templates_protocol(
    name: str, every: pd.DataFrame, usable: Array, lists: TemplateLists
) -> Protocol:
    """A data set's own pairs and searches."""
    table, pairs, notes = _usable(every, usable, lists.pairs)
    searches = tuple(
        (np.flatnonzero(np.isin(usable, probes)), np.flatnonzero(np.isin(usable, gallery)))
        for probes, gallery in lists.searches
    )
    fold = replace(_fold(Templates.of(table), _NO_ROWS, pairs), searches=searches)
    return Protocol(name, table, [fold], notes=(*lists.notes, *notes), pooling="features")


def _usable(
    every: pd.DataFrame, usable: Array, pairs: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, tuple[str, ...]]:
    """The usable faces and the pairs among them. A template goes on without its other images."""
    if len(usable) == len(every):
        return every, pairs, ()
    owners = Templates.of(every).owners
    member = np.full(len(every), -1, np.int32)
    member[owners[usable]] = np.arange(len(usable))
    moved = pairs.assign(**{side: member[owners][pairs[side]] for side in SIDES})
    kept = moved[(moved["query"] >= 0) & (moved["target"] >= 0)]
    if kept.empty:
        raise DistlbpError("Every listed pair has an image that cannot be used.")
    note = f"{len(pairs) - len(kept):,} pairs are left out, as an image of theirs cannot be used."
    return every.iloc[usable].reset_index(drop=True), kept, (note,) * (len(kept) < len(pairs))


def _fold(templates: Templates, train: Array, pairs: pd.DataFrame) -> Fold:
    """From pairs of rows, each of which stands for its template."""
    (query, first), (target, second) = (templates.containing(pairs[s].to_numpy()) for s in SIDES)
    return Fold(train, query, target, pairs.assign(query=first, target=second))


def _listed_copies(table: pd.DataFrame, pairs: pd.DataFrame) -> tuple[str, ...]:
    pictures, paths = pd.factorize(originals(table))[0], table["path"].to_numpy()
    same = pairs[pictures[pairs["query"]] == pictures[pairs["target"]]]
    copies = paths[same["query"]] + " with " + paths[same["target"]]
    note = (
        f"{len(copies):,} of the {len(pairs):,} listed pairs compare an image with a copy of "
        f"itself, and count as listed: {some_of(copies)}."
    )
    return (note,) if len(copies) else ()


def _drawn_pairs(subjects: "pd.Series[str]", rows: Array, seed: int) -> pd.DataFrame | None:
    """As many genuine as impostor pairs, among a fifth of these rows' people, if those suffice."""
    rng = np.random.default_rng(seed)
    codes = pd.factorize(subjects.iloc[rows], sort=True)[0]
    rows = rows[(rng.permutation(codes.max(initial=0) + 1) % 5 == 0)[codes]]
    codes = pd.factorize(subjects.iloc[rows])[0]
    if not 1 < len(set(codes)) < len(rows):
        return None
    genuine = genuine_pairs(codes, 1, _CALIBRATION_PAIRS, rng)
    drawn = np.concatenate([genuine, impostor_pairs(codes, 1, len(genuine), rng)])
    pairs = pd.DataFrame(rows[drawn], columns=list(SIDES))
    return pairs.assign(genuine=np.arange(len(drawn)) < len(genuine))
