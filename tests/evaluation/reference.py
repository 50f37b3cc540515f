"""Small score matrices, and their metrics by the plainest means."""

import json
from fractions import Fraction

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from distlbp.evaluation import ArrayTiles, ScoreMatrix, Tiles, evaluate_matrix

FARS = ["0.1", "0.01", "0.001", "0.0001", "1e-05", "1e-06"]


def table(subjects, prefix="", **columns):
    paths = [f"{prefix}{subject}/{index}.png" for index, subject in enumerate(subjects)]
    return pd.DataFrame({"path": paths, "subject": [str(s) for s in subjects], **columns})


def same_subject(query, target):
    return query["subject"].to_numpy()[:, None] == target["subject"].to_numpy()


def draw_scores(rng, query, target, symmetric=False, gap=2.0):
    noise = rng.normal(size=(len(query), len(target)))
    if symmetric:
        noise = np.triu(noise) + np.triu(noise, 1).T
    return (noise + gap * same_subject(query, target)).astype(np.float32)


def watched_tiles(scores, side, symmetric, read):
    """Lazy tiles, each of which passes through ``read(index, block)`` whenever it is computed."""
    lazy = ArrayTiles(scores, (side, side)).scores
    watched = lazy.map_blocks(lambda block, block_id: read(block_id, block), meta=scores[:0, :0])
    return Tiles(watched, symmetric)


def evaluation(scores, query, target, masks=None, tile=(64, 64), **options):
    tiles = ArrayTiles(scores, tile, options.pop("symmetric", False))
    matrix = ScoreMatrix(tiles, query, target, options.pop("identification", False))
    return evaluate_matrix(matrix, masks or {}, **options)


def evaluate(*arguments, **options):
    """Each mask's object, after a trip through strict JSON."""
    described = evaluation(*arguments, **options).to_json()
    assert json.loads(json.dumps(described, allow_nan=False)) == described
    return described["masks"]


def assert_equals_scikit_learn(found, scores, genuine, repeats=1):
    positives, negatives = int(genuine.sum()), int((~genuine).sum())
    assert (found["genuine"], found["impostor"]) == (positives, negatives)
    # Ranks keep the order and the ties, and scikit-learn refuses infinities.
    ranks = np.unique(scores, return_inverse=True)[1]
    far, vr, _ = roc_curve(genuine, ranks, drop_intermediate=False)
    for name in FARS:
        expected = vr[far <= float(name)].max() if negatives * Fraction(name) >= repeats else None
        assert found["vr_at_far"][name] == expected
        assert (name in found["reasons"]) == (expected is None)
        if (threshold := found["thresholds"]["vr_at_far"][name]) is not None:
            assert np.mean(scores[genuine] >= threshold) == expected
            assert np.mean(scores[~genuine] >= threshold) <= float(name)
    accepts, rejects = np.rint(far * negatives), np.rint((1 - vr) * positives)
    closest = np.argmin(np.abs(accepts * positives - rejects * negatives))
    assert abs(found["eer"] - (far[closest] + 1 - vr[closest]) / 2) < 1e-12
    if (threshold := found["thresholds"]["eer"]) is not None:
        assert np.mean(scores[~genuine] >= threshold) == far[closest]
        assert np.mean(scores[genuine] >= threshold) == vr[closest]
    assert_curves_are_exact(found, scores, genuine)


def assert_curves_are_exact(found, scores, genuine):
    roc, histogram = found["roc"], found["histogram"]
    assert (roc["far"][0], roc["vr"][0], roc["far"][-1], roc["vr"][-1]) == (0, 0, 1, 1)
    known = [k for k, threshold in enumerate(roc["threshold"]) if threshold is not None]
    for kind, rate, side in (("genuine", "vr", genuine), ("impostor", "far", ~genuine)):
        ordered = np.sort(scores[side].astype(np.float64))
        below = np.searchsorted(ordered, [roc["threshold"][k] for k in known])
        assert [roc[rate][k] for k in known] == ((len(ordered) - below) / len(ordered)).tolist()
        if histogram:
            assert histogram[kind] == np.diff(np.searchsorted(ordered, histogram["edges"])).tolist()
