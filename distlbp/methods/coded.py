"""What the methods that count codes share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import Field

from distlbp.arrays import Array
from distlbp.codes import Code
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.kernels.mblbp import semb_table
from distlbp.methods.base import Method
from distlbp.methods.training import Training
from distlbp.parts import Side
from distlbp.runtime.tasks import compute_blocks

Scale = Side
Scales = Annotated[tuple[Scale, ...], Field(min_length=1, max_length=16)]


class Coded(Method):
    code: Code
    #: The pixels that the code spans at each scale.
    _sides: list[int]

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        try:
            self._sides = [self.code.side(scale, self.view_size) for scale in self.code_scales]
        except DistlbpError as error:
            raise DistlbpError(f"{self.name}: {error}") from None

    @property
    @abstractmethod
    def code_scales(self) -> tuple[int, ...]:
        """What the code gets as its `scale`."""

    @property
    def view_size(self) -> tuple[int, int]:
        size: tuple[int, int] = vars(self)["size"]
        return size

    def learn_labels(
        self, training: Training, view: Callable[[FaceBlock], Array], kept: int
    ) -> xr.Dataset:
        """If the code has more bins, label its `kept` commonest values and pool the rest (SEMB)."""
        if self.code.bins <= kept + 1:
            return xr.Dataset()
        by_face = training.map_blocks(partial(self._count_codes, view))
        by_block = by_face.map_blocks(np.sum, 0, keepdims=True, meta=by_face)
        counts = np.concatenate(compute_blocks("codes", by_block)).sum(axis=0)
        tables, dims = np.stack([semb_table(row, kept) for row in counts]), ("scale", "code")
        return xr.Dataset({"code_count": (dims, counts), "code_label": (dims, tables)})

    def label_tables(self, learnt: xr.Dataset) -> list[Array]:
        """For each scale, the label of each code."""
        if "code_label" in learnt:
            return list(learnt["code_label"].to_numpy())
        return [self.code.table] * len(self.code_scales)

    def _count_codes(self, view: Callable[[FaceBlock], Array], faces: FaceBlock) -> Array:
        return self.code.counts(view(faces), self.code_scales)
