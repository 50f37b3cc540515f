"""Restoring the coordinates of a poor photo, as learnt from degraded copies of training faces.

Damage moves all faces the same way, so that strangers match, and it drowns some directions in
noise. The copies are clustered into *conditions*, such as noisy or blurred, by how they moved. In
each condition a copy y of a face x is modelled as ``y = x A + c + e``, with Gaussian x and e. A
linear discriminant tells the condition of a new face, and that condition's Wiener filter estimates
x from y. Condition 0 is a good photo, which stays as it is.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.learning.pca import leading_eigenvectors
from distlbp.learning.projection import Projection

_MOST_POOR_CONDITIONS = 5
#: Fewer copies than this for each condition give fewer conditions.
_COPIES_PER_CONDITION = 300
#: A smaller cluster counts as good photos.
_LEAST_COPIES = 32
#: The copies are clustered by their moves along this many principal axes.
_CLUSTER_AXES = 8
#: The filter allows for this share of e's covariance. With all of it, it removed too much of what
#: tells held-out subjects apart.
_NOISE_SHARE = 0.4
#: Each of these priors weighs as much as so many rows for each axis.
_COVARIANCE_PRIOR = 0.5
_TRANSFER_PRIOR = 4.0
#: Keeps the filter finite for damage that makes all faces the same.
_LEAST_NOISE = 1e-9


@dataclass(frozen=True)
class Restoration:
    """Maps coordinates (faces, axes) to what they would be in a good photo.

    A face gets the same bits alone, in any batch and on any CPU.

    Attributes
    ----------
    discriminant, biases : their sum is largest for the face's condition
    filters : one for each condition from 1 on
    """

    discriminant: Projection
    biases: Array
    filters: list[Projection]

    @classmethod
    def fit(
        cls, clean: Array, degraded: Array, seed: int, strength: float = 1
    ) -> "Restoration | None":
        """Learn from faces' coordinates and those of their copies, row by row.

        `strength` goes from 0, for filters that only subtract c, to 1, for Wiener filters. The
        result is None if damage hardly moves any face.
        """
        clean = clean.astype(np.float32)  # Halves the time and the memory.
        degraded = degraded.astype(np.float32)
        conditions = _cluster_moves(degraded - clean, seed)
        if not conditions.any():
            return None
        labels = np.r_[np.zeros(len(clean), int), conditions]
        weights, biases = _fit_discriminant(np.vstack([clean, degraded]), labels)
        # A filter must suit the faces that the discriminant will send to it.
        found = (degraded @ weights + biases).argmax(axis=1)
        counts = np.bincount(found, minlength=len(biases))
        poor = [number for number in range(1, len(biases)) if counts[number] >= _LEAST_COPIES]
        if not poor:
            return None
        prior = _covariance(clean)
        filters = [
            _fit_filter(clean[found == k], degraded[found == k], prior, strength) for k in poor
        ]
        kept = [0, *poor]
        discriminant = Projection.from_matrix(np.zeros(len(weights)), weights[:, kept])
        return cls(discriminant, biases[kept], filters)

    @classmethod
    def from_dataset(cls, learnt: xr.Dataset) -> "Restoration | None":
        """The restoration that `to_dataset` stored, if the model has one."""
        if "condition_bias" not in learnt:
            return None
        biases = learnt["condition_bias"].to_numpy()
        filters = [Projection.from_dataset(learnt, f"filter{k}") for k in range(1, len(biases))]
        return cls(Projection.from_dataset(learnt, "condition"), biases, filters)

    def to_dataset(self) -> xr.Dataset:
        parts = [each.to_dataset(f"filter{k}") for k, each in enumerate(self.filters, start=1)]
        stored = xr.merge([self.discriminant.to_dataset("condition"), *parts])
        return stored.assign(condition_bias=("condition_output", self.biases))

    def __call__(self, coordinates: Array) -> Array:
        conditions = (self.discriminant(coordinates) + self.biases).argmax(axis=1)
        restored = coordinates.copy()
        for condition in np.unique(conditions[conditions > 0]):
            chosen = conditions == condition
            restored[chosen] = self.filters[condition - 1](coordinates[chosen])
        return restored


def _cluster_moves(moves: Array, seed: int) -> Array:
    """Each copy's condition, by k-means. The cluster around no move at all is condition 0."""
    from scipy.cluster.vq import kmeans, vq

    axes = leading_eigenvectors(moves.T @ moves, _CLUSTER_AXES)[1]
    if not axes.size:
        return np.zeros(len(moves), int)
    points = moves @ axes
    # Good photos take part too, so that a cluster forms around them.
    unmoved = np.zeros((len(points) // 2, points.shape[1]))
    clusters = 1 + min(_MOST_POOR_CONDITIONS, len(points) // _COPIES_PER_CONDITION)
    centres = kmeans(np.vstack([points, unmoved]), clusters, seed=np.random.default_rng(seed))[0]
    nearest_first = centres[np.argsort(np.linalg.norm(centres, axis=1))]
    conditions: Array = vq(points, nearest_first)[0]
    return conditions


def _fit_discriminant(rows: Array, labels: Array) -> tuple[Array, Array]:
    """The weights (axes, labels) and the biases of linear discriminant analysis."""
    labels = np.unique(labels, return_inverse=True)[1]
    counts = np.bincount(labels)
    means = np.array([rows[labels == label].mean(axis=0) for label in range(len(counts))])
    weights = np.linalg.solve(_shrunk_covariance(rows - means[labels]), means.T)
    return weights, np.log(counts) - (means.T * weights).sum(axis=0) / 2


def _fit_filter(clean: Array, degraded: Array, prior: Array, strength: float) -> Projection:
    """The Wiener filter of one condition. `prior` is the covariance of all clean faces.

    A is a multiple of the identity, corrected by ridge regression.
    """
    x = clean - clean.mean(axis=0)
    y = degraded - degraded.mean(axis=0)
    identity = np.eye(len(prior))
    gain = (x * y).sum() / (x * x).sum()
    ridge = _TRANSFER_PRIOR * np.trace(prior) * identity
    transfer = gain * identity + np.linalg.solve(x.T @ x + ridge, x.T @ (y - gain * x))
    offset = degraded.mean(axis=0) - clean.mean(axis=0) @ transfer
    noise = _shrunk_covariance(y - x @ transfer) + _LEAST_NOISE * ridge
    cross = transfer.T @ prior
    wiener = np.linalg.solve(cross @ transfer + _NOISE_SHARE * noise, cross)
    return Projection.from_matrix(offset, strength * wiener + (1 - strength) * identity)


def _covariance(rows: Array) -> Array:
    centred = rows - rows.mean(axis=0)
    return np.asarray(centred.T @ centred, np.float64) / len(rows)


def _shrunk_covariance(rows: Array) -> Array:
    """The covariance plus a multiple of the identity, which is larger for fewer rows."""
    covariance = _covariance(rows)
    ridge = _COVARIANCE_PRIOR * np.trace(covariance) / len(rows)
    shrunk: Array = covariance + ridge * np.eye(len(covariance))
    return shrunk
