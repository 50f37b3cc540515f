"""Boosting's kernels against NumPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from distlbp.kernels.stump_search import (
    MAX_SCREEN_THRESHOLD,
    SCREEN_THRESHOLDS,
    add_answers,
    best_splits,
    bin_differences,
    choose_thresholds,
    count_near,
    run_rounds,
    running_histograms,
)


@pytest.mark.parametrize(("stride", "height"), [(1, 30), (4, 30), (5, 30), (8, 300)])
def test_strip_screening_equals_slices(stride, height, rng):
    labels = np.minimum(rng.exponential(rng.uniform(0.1, 30, (9, 1, 1)), (9, height + 7, 43)), 63)
    labels = labels.astype(np.uint8)
    pairs, edges = rng.integers(0, 9, (603, 2)), np.array([[0, 1], [2, 5], [0, 43 // stride]])
    strips = labels[:, 3 : 3 + height]
    histograms = np.array(
        [[np.bincount(s[:, a:b].ravel(), minlength=64) for a, b in edges * stride] for s in strips]
    )
    running = running_histograms(
        labels, 3, height, stride, running_histograms(labels, 0, 2, stride)
    )
    np.testing.assert_array_equal(running[:, edges[:, 1]] - running[:, edges[:, 0]], histograms)

    gaps = abs(histograms[pairs[:, 0]] - histograms[pairs[:, 1]])
    chosen = choose_thresholds(running, pairs, edges)
    assert ((np.diff(chosen, axis=1) > 0) | (chosen[:, 1:] == MAX_SCREEN_THRESHOLD)).all()
    for rungs in (chosen, rng.integers(0, MAX_SCREEN_THRESHOLD + 1, (3, SCREEN_THRESHOLDS, 64))):
        expected = (gaps[:, :, None] <= rungs).sum(axis=0)
        np.testing.assert_array_equal(count_near(running, pairs, edges, rungs), expected)


def problem(rng, candidates=7):
    labels = np.r_[np.ones(81), -np.ones(222)]
    distances = rng.poisson(4 - labels * rng.uniform(-1, 2, (candidates, 1))).astype(np.uint16)
    return distances, labels, rng.random(len(labels))


def test_splits_equal_scikit_learn_stumps(rng):
    distances, labels, weights = problem(rng)
    splits = best_splits(distances, weights, 81)
    for row, gain, threshold, near, far in zip(distances, *splits, strict=True):
        tree = DecisionTreeRegressor(max_depth=1).fit(row[:, None], labels, weights)
        answers = tree.predict(row[:, None])
        np.testing.assert_allclose(np.where(row <= threshold, near, far), answers)
        assert gain == pytest.approx(1 - np.average((labels - answers) ** 2, weights=weights))


@given(st.integers(0, 999), st.integers(1, 12))
def test_each_round_takes_the_best_stump_of_those_it_refits(seed, looks):
    distances, labels, weights = problem(np.random.default_rng(seed), 9)
    rounds = zip(*run_rounds(distances, weights, 81, 6, 0.5, looks), strict=True)
    known, refitted = best_splits(distances, weights, 81).gain, set(range(9))
    for row, threshold, answers in rounds:
        splits = best_splits(distances, weights, 81)
        known[list(refitted)] = splits.gain[list(refitted)]
        while len(refitted) < looks and (best := known.argmax()) not in refitted:
            refitted.add(best)
            known[best] = splits.gain[best]
        assert row == max(refitted, key=known.__getitem__)
        assert threshold == splits.threshold[row]
        np.testing.assert_allclose(answers, [splits.near[row] / 2, splits.far[row] / 2])
        weights = weights * np.exp(-labels * np.where(distances[row] <= threshold, *answers))
        refitted = {row}


@pytest.mark.parametrize("stumps", [1, 16, 37, 700])
def test_answers_are_added_for_every_pair(stumps, rng):
    counts = rng.choice([0, 3, 9, 300, 2**15 - 1], (stumps, 20)).astype(np.uint16)
    pairs, thresholds = rng.integers(0, 20, (90, 2)), rng.choice([0, 6, 299, 32_000], stumps)
    answers = np.c_[rng.uniform(0.9, 1, stumps), rng.uniform(-1, -0.9, stumps)]
    gaps = abs(counts[:, pairs[:, 0]].astype(int) - counts[:, pairs[:, 1]])
    np.testing.assert_array_equal(bin_differences(counts, pairs), gaps)
    sums = np.ones(90, np.float32)
    add_answers(sums, counts, pairs, thresholds, answers)
    expected = 1 + np.where(thresholds >= gaps.T, *answers.T).sum(axis=1)
    np.testing.assert_allclose(sums, expected, atol=1e-3)
