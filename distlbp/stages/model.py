"""A trained model, as the stages after training use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.frontal import framed_alike, frontalized
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.fused import joined
from distlbp.learning.refiner import Refiner
from distlbp.locations import Location
from distlbp.methods import Fusion, is_fusion, stored_method
from distlbp.methods.base import Method
from distlbp.parts import Exhibit
from distlbp.stages import mesh
from distlbp.stores.features import stored_comparator
from distlbp.stores.samples import Stored, open_store
from distlbp.stores.store import Store
from distlbp.variables import ONE_OF_SEVERAL

#: Hashes of whom and what the model was trained on.
PROVENANCE = ["training_subject", "training_image"]
_ALIGNMENTS = {
    "eyes": "aligned by given eyes",
    "detected": "aligned by detected eyes",
    "none": "taken as already cropped",
}


@dataclass(frozen=True)
class Model:
    dataset: xr.Dataset
    location: Location | None = None

    @classmethod
    def open(cls, stored: "Stored | Model") -> "Model":
        return stored if isinstance(stored, Model) else cls.of(open_store(stored, "model"))

    @staticmethod
    def of(store: Store) -> "Model":
        return _model(store.to_xarray(), store.location)

    @cached_property
    def method(self) -> Method:
        return stored_method(self.dataset.attrs)

    def __getstate__(self) -> dict[str, Any]:
        """Workers could not look up a plug-in's parts."""
        return {"dataset": self.dataset, "method": self.method}

    @cached_property
    def learnt(self) -> xr.Dataset:
        return self.dataset.drop_vars(PROVENANCE, errors="ignore")

    @property
    def has_learnt(self) -> bool:
        """Whether any face took part in its training."""
        return bool(self.dataset["training_image"].size)

    def without_scoring(self) -> xr.Dataset | None:
        """What the method learnt before its scoring did, if the model says which that is."""
        added = self.dataset.attrs.get("scoring_variables")
        if added is None:
            return None
        shared = self.learnt.drop_vars(added)
        shared.attrs = {k: v for k, v in shared.attrs.items() if k != "part_revisions"}
        return shared

    @cached_property
    def identity(self) -> str:
        """Equal for two models just when their features may be compared. It never changes."""
        arrays = {name: array.to_numpy() for name, array in self.learnt.variables.items()}
        keys = "method", "revision", "parameters", "part_revisions", "alignment", "mesh_revision"
        return fingerprint(
            *(self.dataset.attrs[k] for k in keys if k in self.dataset.attrs), arrays
        )

    @cached_property
    def comparator(self) -> Comparator:
        return self.method.comparator(self.learnt)

    @cached_property
    def encode(self) -> Callable[[FaceBlock], Array]:
        """From faces to their rows. It travels to workers without the model's provenance."""
        learnt = self.learnt.drop_vars("mesh_weights", errors="ignore")
        return partial(_encode, self.method, learnt, Refiner.from_dataset(learnt), self.mesher)

    @property
    def mesher(self) -> mesh.Mesher | None:
        """The network that frontalises the model's faces, if they are frontalised."""
        if (revision := self.dataset.attrs.get("mesh_revision")) is None:
            return None
        if revision != mesh.REVISION:
            raise DistlbpError(
                f"This model was made by revision {revision} of the frontal view, which has "
                "changed since. Go back to that version, or train again."
            )
        return mesh.Mesher(self.dataset["mesh_weights"].to_numpy().tobytes())

    def describe(self) -> Iterator[str | Exhibit]:
        """Sentences, figures and tables for the report, from each part."""
        subjects, images = (self.dataset[name].size for name in PROVENANCE)
        if images:
            yield f"The model was trained on {images:,} images of {subjects:,} subjects."
        else:
            yield "This method learns nothing from the training faces."
        if self.mesher:
            yield "It frontalises faces with a mesh, a neural model trained on other data."
        if Refiner.from_dataset(self.learnt):
            yield "It refines the detector's landmarks, as learnt from those images."
        for part in (self.method, *self.method.parts.values()):
            yield from part.describe(self.dataset)

    @property
    def alignment(self) -> str:
        return str(self.dataset.attrs["alignment"])

    def check_alignment(self, alignment: str) -> None:
        if alignment != (trained := self.alignment):
            raise DistlbpError(
                f"The model's faces were {_ALIGNMENTS[trained]}, but these were "
                f"{_ALIGNMENTS[alignment]}. Prepare them the same way, or pass `assume_aligned` "
                "if they do show the same part of the face."
            )

    def mark_seen(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `seen_subject` and `seen_image`: whether training met each sample's."""
        subjects, images = (set(self.dataset[name].to_numpy().tolist()) for name in PROVENANCE)
        originals = table.get("original", table["digest"]).astype(str)
        codes, names = pd.factorize(table["subject"])
        # The faces of one photo share its digest.
        digests = table["digest"].mask(originals.str.startswith(ONE_OF_SEVERAL))
        return table.assign(
            seen_subject=np.array([each in subjects for each in text_digests(names)], bool)[codes],
            seen_image=digests.isin(images) | originals.isin(images),
        )


class FusedModel(Model):
    """Whole models in one store, each under a prefix, with a comparator that sums their scores."""

    @staticmethod
    def packed(members: Sequence[Model]) -> xr.Dataset:
        parts = [
            member.learnt.rename(
                {
                    name: f"member{k}_{name}"
                    for name in {*member.learnt.variables, *member.learnt.dims}
                }
            )
            for k, member in enumerate(members)
        ]
        provenance = {
            name: (f"{name}_index", np.array(sorted(set(chain(*hashes))), "T"))
            for name in PROVENANCE
            for hashes in [[member.dataset[name].to_numpy().tolist() for member in members]]
        }
        attrs = {"method": Fusion.name, "members": [member.dataset.attrs for member in members]}
        return xr.merge(parts, combine_attrs="drop").assign(provenance).assign_attrs(attrs)

    @cached_property
    def members(self) -> list[Model]:
        members = []
        for k, attrs in enumerate(self.dataset.attrs["members"]):
            prefix = f"member{k}_"
            own = self.dataset[[n for n in self.dataset.variables if str(n).startswith(prefix)]]
            own = own.rename({n: str(n).removeprefix(prefix) for n in {*own.variables, *own.dims}})
            members.append(_model(own.drop_attrs(deep=False).assign_attrs(attrs)))
        return members

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": self.members, "comparator": self.comparator}

    @cached_property
    def identity(self) -> str:
        return str(self.dataset.attrs["identity"])

    @cached_property
    def comparator(self) -> Comparator:
        return stored_comparator(self.dataset)

    @cached_property
    def encode(self) -> Callable[[FaceBlock], Array]:
        return partial(_encode_each, [member.encode for member in self.members])

    def describe(self) -> Iterator[str | Exhibit]:
        terms = zip(*map(self.dataset.attrs["parameters"].get, ("shares", "members")), strict=True)
        yield f"It sums z-scores: {' + '.join(f'{share:g} × {name}' for share, name in terms)}."


def _model(dataset: xr.Dataset, location: Location | None = None) -> Model:
    return (FusedModel if is_fusion(dataset.attrs) else Model)(dataset, location)


def _encode_each(encoders: list[Callable[[FaceBlock], Array]], faces: FaceBlock) -> Array:
    return joined(*(encode(faces) for encode in encoders))


def _encode(
    method: Method,
    learnt: xr.Dataset,
    refiner: Refiner | None,
    mesher: mesh.Mesher | None,
    faces: FaceBlock,
) -> Array:
    """A mesh that comes with the faces spares a frontal model its work, and no other sees it."""
    if mesher:
        points = mesher.meshes(faces.images) if faces.mesh is None else faces.mesh
        if "mesh_usual" in learnt and not faces.margin:
            points = framed_alike(points, learnt["mesh_usual"].to_numpy())
        faces = frontalized(replace(faces, mesh=points))
    else:
        faces = FaceBlock(faces.images, refiner.landmarks(faces) if refiner else faces.landmarks)
    return method.encode(learnt, faces)
