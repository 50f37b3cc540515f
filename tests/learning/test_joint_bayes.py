import numpy as np
import pytest
from scipy.stats import multivariate_normal

from distlbp.errors import DistlbpError
from distlbp.kernels.inner_product import InnerProduct
from distlbp.learning.joint_bayes import (
    joint_axes,
    joint_gain,
    joint_rows,
)
from distlbp.learning.row_blocks import TASK_ROWS
from distlbp.learning.subject_statistics import (
    MOST_SUBJECT_WEIGHT,
    Covariances,
    subject_covariances,
)


def test_covariances_of_subjects_scattered_over_tasks(rng):
    sizes = np.array([1, 1, 2, 3, 60, 1, 7, 12, 2, 2 * TASK_ROWS])
    subjects = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = rng.normal(size=(len(sizes), 6))[subjects] + rng.normal(size=(len(subjects), 6))
    found = subject_covariances(rows, subjects)

    groups = [rows[subjects == subject] for subject in range(len(sizes))]
    means = np.array([group.mean(axis=0) for group in groups])
    several = sizes[sizes > 1]
    within = np.average(
        [np.cov(group.T) for group in groups if len(group) > 1],
        axis=0,
        weights=(several - 1) / several * np.minimum(several, MOST_SUBJECT_WEIGHT),
    )
    np.testing.assert_allclose(found.mean, means.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(found.between, np.cov(means.T, bias=True), atol=1e-6)
    np.testing.assert_allclose(found.within, within, atol=1e-6)


def test_copies_of_one_picture_are_refused(rng):
    subjects = np.arange(33) % 5
    with pytest.raises(DistlbpError, match="copies of one picture"):
        subject_covariances(rng.normal(size=(5, 6))[subjects], subjects)


def test_scores_are_the_log_likelihood_ratio_plus_a_constant(rng):
    length = 8
    between, within = (np.cov(rng.normal(size=(length, 30))) for _ in range(2))
    total = between + within
    rows = rng.normal(size=(12, length))
    rows /= np.sqrt(np.einsum("ij,jk,ik->i", rows, np.linalg.inv(total), rows) / length)[:, None]
    same = multivariate_normal(cov=np.block([[total, between], [between, total]]))
    alone = multivariate_normal(cov=total).logpdf(rows)
    ratios = [[same.logpdf(np.r_[a, b]) for b in rows] for a in rows] - alone - alone[:, None]

    axes, variances = joint_axes(Covariances(np.zeros(length), between, within), ridge=0)
    # Any length gives the same score.
    encoded = joint_rows(rows @ axes * rng.uniform(0.1, 10, (12, 1)), variances)
    comparator = InnerProduct(joint_gain(variances))
    scores = comparator.compare(encoded, comparator.prepare(encoded))
    assert np.ptp(scores - ratios) < 2e-3 * np.ptp(ratios)


def test_a_ridge_whitens_a_singular_covariance():
    within = np.diag([4.0, 0])
    axes, variances = joint_axes(Covariances(np.zeros(2), np.eye(2), within), ridge=0.5)
    np.testing.assert_allclose(axes.T @ (within + np.eye(2)) @ axes, np.eye(2), atol=1e-12)
    np.testing.assert_allclose(variances, [1, 1 / 5])


def test_the_longest_vector_just_fits_and_the_mean_is_zero():
    rows = joint_rows(np.array([[1.0, 0, 0], [0, 0, 0], [1, 0.1, 0]]), np.array([50, 1, 0.0]))
    assert 4090 < rows[0, 0] < 4096
    assert not rows[1].any()
    assert rows[2, 0] < rows[0, 0]
