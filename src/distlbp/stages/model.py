"""A trained model, as the stages after training use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.kernels.comparator import Comparator
from distlbp.learning.refiner import Refiner
from distlbp.methods import make_method
from distlbp.methods.base import Method
from distlbp.stores.fingerprints import fingerprint, text_digests
from distlbp.stores.samples import Stored, open_store

#: Hashes of whom and what the model was trained on.
PROVENANCE = ["training_subject", "training_image"]
_ALIGNMENTS = {
    "eyes": "aligned by given eyes",
    "detected": "aligned by detected eyes",
    "none": "taken as already cropped",
}


@dataclass(frozen=True)
class Model:
    method: Method
    dataset: xr.Dataset

    @classmethod
    def open(cls, stored: "Stored | Model") -> "Model":
        if isinstance(stored, Model):
            return stored
        store = open_store(stored, "model")
        method = make_method(store.attrs["method"], store.attrs["parameters"])
        if store.attrs["revision"] != method.revision:
            raise DistlbpError(
                f"{store.location} holds revision {store.attrs['revision']} of {method.name}, "
                f"and this distlbp has revision {method.revision}."
            )
        return cls(method, store.small)

    @cached_property
    def learnt(self) -> xr.Dataset:
        return self.dataset.drop_vars(PROVENANCE)

    @cached_property
    def identity(self) -> str:
        """Equal for two models just when their features may be compared."""
        arrays = {name: array.to_numpy() for name, array in self.learnt.variables.items()}
        method, alignment = self.method, self.dataset.attrs["alignment"]
        return fingerprint(method.name, method.revision, method.parameters, alignment, arrays)

    @property
    def comparator(self) -> Comparator:
        return self.method.comparator(self.learnt)

    @cached_property
    def encode(self) -> Callable[[FaceBlock], Array]:
        """From faces to their rows. It travels to workers without the model's provenance."""
        return partial(_encode, self.method, self.learnt, Refiner.from_dataset(self.learnt))

    def check_alignment(self, alignment: str) -> None:
        trained = self.dataset.attrs["alignment"]
        if alignment != trained:
            raise DistlbpError(
                f"The model's faces were {_ALIGNMENTS[trained]}, but these were "
                f"{_ALIGNMENTS[alignment]}. Prepare them the same way, or pass --assume-aligned "
                "if they do show the same part of the face."
            )

    def mark_seen(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `seen_subject` and `seen_image`: whether training met each sample's."""
        subjects, images = (set(self.dataset[name].to_numpy().tolist()) for name in PROVENANCE)
        return table.assign(
            seen_subject=[each in subjects for each in text_digests(table["subject"])],
            seen_image=[each in images for each in table["digest"]],
        )


def _encode(method: Method, learnt: xr.Dataset, refiner: Refiner | None, faces: FaceBlock) -> Array:
    if refiner:
        faces = FaceBlock(faces.images, refiner.landmarks(faces))
    return method.encode(learnt, faces)
