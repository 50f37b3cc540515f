"""Faces that a model has not been trained on, from which its scale of scores is learnt."""

from dataclasses import replace

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import LANDMARK_COLUMNS
from distlbp.fingerprints import fingerprint
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.encode import Encoder, pieces
from distlbp.stages.model import Model
from distlbp.stages.pooling import HeldRows
from distlbp.stores.faces import content_fingerprint
from distlbp.stores.features import Features, feature_layout
from distlbp.stores.samples import Samples
from distlbp.variables import SEEN_COLUMNS

#: With fewer subjects who have a genuine pair, a scale says more of them than of the model.
FEWEST_SUBJECTS = 3
CALIBRATION_ONE_IN = 5
_BLOCK_FACES = 128


def held_out(subjects: "pd.Series[str]", one_in: int, seed: int) -> Array:
    """For each face, whether its subject is among the one in so many that are held out.

    Subjects with one image and with several are drawn apart, so both sides get genuine pairs.
    """
    codes = pd.factorize(subjects, sort=True)[0]
    has_mate = np.bincount(codes) > 1
    if (count := int(has_mate.sum())) < 2 * FEWEST_SUBJECTS:
        raise DistlbpError(
            f"Holding subjects out takes {2 * FEWEST_SUBJECTS} training subjects with two or more "
            f"images; there are {count}. Give other people's faces the split dev."
        )
    order = np.random.default_rng([seed, 3]).permutation(len(has_mate))
    mated, alone = order[has_mate[order]], order[~has_mate[order]]
    chosen = np.r_[mated[: max(FEWEST_SUBJECTS, count // one_in)], alone[: len(alone) // one_in]]
    return np.isin(codes, chosen)


def spread_sample(subjects: "pd.Series[str]", most: int, most_each: int) -> Array:
    """Ascending positions of some faces of each subject, those with several images first."""
    codes, rng = pd.factorize(subjects, sort=True)[0], np.random.default_rng(0)
    sizes = np.bincount(codes)
    turns = pd.Series(rng.random(len(codes))).groupby(codes).rank().to_numpy()
    order = np.lexsort((turns, rng.permutation(len(sizes))[codes], sizes[codes] < 2))
    return np.sort(order[turns[order] <= most_each][:most])


def mated_subjects(table: pd.DataFrame) -> int:
    """How many subjects have two pictures that are not copies of each other."""
    pictures = table[next(name for name in ("original", "digest", "path") if name in table)]
    return int((pictures.groupby(table["subject"]).nunique() > 1).sum())


def is_unseen(model: Model, table: pd.DataFrame) -> Array:
    """The named faces whose subjects and pictures took no part in the model's training."""
    is_seen = model.mark_seen(table)[list(SEEN_COLUMNS)].any(axis=1)
    return (~is_seen & (table["subject"] != "")).to_numpy()


def held_features(model: Model, faces: Samples) -> Features:
    """The features of single images, in memory."""
    marked = replace(faces, table=faces.table.filter(LANDMARK_COLUMNS))
    marked = replace(marked, meshes=faces.meshes and replace(faces.meshes, weights=b""))
    stage, blocks = f"encode held-out {model.method.name}", pieces(marked, _BLOCK_FACES)
    rows = np.concatenate([each for each, _ in map_tasks(stage, Encoder(model).block, blocks)])
    stamp = fingerprint(model.identity, content_fingerprint(faces))
    layout = feature_layout(len(rows), rows.shape[1], rows.dtype)
    array = HeldRows(faces.location / f"held-{stamp}", layout, rows)
    attrs = {"method": model.method.name, "model": model.identity, "fingerprint": stamp}
    table = faces.table.filter(["path", "subject", "digest", "original"])
    return Features(Samples(array, np.arange(len(rows)), table, attrs), model.comparator)
