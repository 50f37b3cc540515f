"""A learnt linear map that gives a row the same bits alone, in any batch and on any CPU.

BLAS rounds a float product differently for each batch shape and CPU. Here rows and columns are
first rounded to integers of norm under 4,096, as in `kernels.inner_product`, so float32 BLAS is
exact. That moves an output by about 1e-4 of the centred row's norm times the column's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.kernels.inner_product import gain_for


@dataclass(frozen=True)
class Projection:
    """``(rows - mean) @ (weights * steps)``.

    Attributes
    ----------
    mean : float32 (inputs,)
    weights : int16 (inputs, outputs)
    steps : float64 (outputs,), what a weight of 1 stands for in each column
    """

    mean: Array
    weights: Array
    steps: Array

    @classmethod
    def from_matrix(cls, mean: Array, matrix: Array) -> "Projection":
        """Round ``(rows - mean) @ matrix``, for a float matrix (inputs, outputs)."""
        columns, steps = _round_rows(np.array(matrix.T, np.float64, order="C"))
        return cls(mean.astype(np.float32), np.ascontiguousarray(columns.T, np.int16), steps)

    @classmethod
    def from_dataset(cls, learnt: xr.Dataset, name: str) -> "Projection":
        """The projection that `to_dataset` stored under `name`."""
        return cls(*(learnt[f"{name}_{part}"].to_numpy() for part in ("mean", "weight", "step")))

    def to_dataset(self, name: str) -> xr.Dataset:
        """Variables for a model, whose names and dimensions all start with `name`."""
        inputs = f"{name}_input"
        outputs = f"{name}_output"
        return xr.Dataset(
            {
                f"{name}_mean": (inputs, self.mean),
                f"{name}_weight": ((inputs, outputs), self.weights),
                f"{name}_step": (outputs, self.steps),
            }
        )

    def __call__(self, rows: Array) -> Array:
        """Project numbers (rows, inputs) to float64 (rows, outputs)."""
        centred = np.subtract(rows, self.mean, dtype=np.float32, order="C")
        rounded, row_steps = _round_rows(centred)
        exact = rounded @ self.weights.astype(np.float32)
        # Adding zero turns -0, whose sign depends on the order of the sum, into 0.
        projected: Array = exact * (row_steps[:, None] * self.steps) + 0.0
        return projected


def stack_projections(grid: Sequence[Sequence[Projection]]) -> dict[str, Array]:
    """The `mean`, `weights` and `steps` of a table of projections, with its two axes in front."""
    return {
        field.name: np.array([[getattr(each, field.name) for each in row] for row in grid])
        for field in fields(Projection)
    }


def unstack_projections(mean: Array, weights: Array, steps: Array) -> list[list[Projection]]:
    """The table of projections that `stack_projections` was given."""
    rows, columns = mean.shape[:2]
    return [
        [Projection(mean[i, j], weights[i, j], steps[i, j]) for j in range(columns)]
        for i in range(rows)
    ]


def row_norms(rows: Array) -> Array:
    """Euclidean norms (rows,), summed in an order that depends on the row's length alone."""
    norms: Array = np.sqrt(np.square(rows, order="C").sum(axis=1))
    return norms


def _round_rows(rows: Array) -> tuple[Array, Array]:
    """Scale each row and round it to integers, in place. Also gives what 1 stands for in each."""
    norms = row_norms(rows)
    gains = gain_for(1, rows.shape[1]) / np.where(norms > 0, norms, 1)
    rows *= gains[:, None]
    return np.rint(rows, out=rows), 1 / gains.astype(np.float64)
