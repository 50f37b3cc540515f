"""The faces that set thresholds and calibrations, which are neither trained on nor tested."""

from dataclasses import replace

import numpy as np
import pandas as pd

from distlbp.experiment.protocols import Fold, Protocol, originals
from distlbp.stages.held_out import CALIBRATION_ONE_IN, held_out, mated_subjects
from distlbp.stages.templates import Templates

_TOO_FEW = "The dev faces lack genuine or impostor pairs, so they set no threshold."
_SHARED = "{:,} dev images are left out, as their subjects or pictures are in training or test."
_HELD_OUT = "A fifth of the training subjects is held out, to set thresholds and calibrate."


def with_development(protocol: Protocol, seed: int, hold_out: bool, allowed: bool) -> Protocol:
    """Keep each fold's dev faces apart from all others. With `hold_out`, find some if need be.

    With `allowed`, dev subjects may be in training or test too.
    """
    table, folds, notes = protocol.table, [], []
    pictures, subjects = originals(table), table["subject"]
    for given in protocol.folds:
        fold = given
        if len(fold.dev):
            others = np.r_[fold.train, fold.tested]
            shared = pictures.iloc[fold.dev].isin(pictures.iloc[others]).to_numpy()
            if not allowed:
                shared = shared | subjects.iloc[fold.dev].isin(subjects.iloc[others]).to_numpy()
            notes += [_SHARED.format(int(shared.sum()))] * bool(shared.any())
            fold = replace(fold, dev=fold.dev[~shared])
            if not _has_pairs(table.iloc[fold.dev]):
                fold = replace(fold, dev=fold.dev[:0])
                notes.append(_TOO_FEW)
        if hold_out and not len(fold.dev):
            if fold.pairs is not None and "is_test" in fold.pairs and "template" not in table:
                fold = _with_threshold_pairs(fold, fold.pairs[~fold.pairs["is_test"]])
            else:
                is_held = held_out(subjects.iloc[fold.train], CALIBRATION_ONE_IN, seed)
                dev, train = fold.train[is_held], fold.train[~is_held]
                train = train[~pictures.iloc[train].isin(pictures.iloc[dev]).to_numpy()]
                fold = replace(fold, train=train, dev=dev)
                notes.append(_HELD_OUT)
        folds.append(fold)
    if not all(len(fold.dev) for fold in folds):  # A mean over folds needs them all.
        folds = [replace(fold, dev=fold.dev[:0]) if len(fold.dev) else fold for fold in folds]
    return replace(protocol, folds=folds, notes=(*protocol.notes, *dict.fromkeys(notes)))


def _has_pairs(table: pd.DataFrame) -> bool:
    samples = Templates.of(table).sample_table(table.reset_index(drop=True))
    return samples["subject"].nunique() > 1 and mated_subjects(samples) > 0


def _with_threshold_pairs(fold: Fold, pairs: pd.DataFrame) -> Fold:
    """The images of the pairs that set the accuracy's threshold are held out already."""
    return replace(fold, dev=np.union1d(fold.query[pairs["query"]], fold.target[pairs["target"]]))
