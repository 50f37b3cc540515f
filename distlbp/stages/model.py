"""A trained model, as the stages after training use it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, is_among
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.frontal import framed_alike, frontalized
from distlbp.images import mesh
from distlbp.images.hashes import is_copy_of_any
from distlbp.kernels.comparator import Comparator, join_rows
from distlbp.learning.refiner import Refiner
from distlbp.locations import Location
from distlbp.methods import FusedMethod, is_fusion, stored_method
from distlbp.methods.base import Method
from distlbp.parts import Exhibit
from distlbp.plugins import source_fingerprints
from distlbp.stores.features import stored_comparator
from distlbp.stores.read import Store, check_unchanged, for_user
from distlbp.stores.samples import PathOrDataset, stored_at
from distlbp.variables import ONE_OF_SEVERAL

#: Hashes of the training subjects' names, of their pixels, and of how those pictures look.
PROVENANCE = ["training_subject", "training_image", "training_picture"]
_ALIGNMENTS = {
    "eyes": "aligned by given eyes",
    "detected": "aligned by detected eyes",
    "none": "taken as already cropped",
}


@dataclass(frozen=True)
class Model:
    """The contents of a model store, and what follows from them."""

    dataset: xr.Dataset
    location: Location | None = None

    @classmethod
    def open(cls, given: "PathOrDataset | Model") -> "Model":
        """From the path of a model store, or from the Dataset that `train` returned for one."""
        if isinstance(given, Model):
            return given
        if not isinstance(given, xr.Dataset):
            return cls.of(Store.open(given, "model"))
        location = stored_at(given)
        if location is None:
            raise DistlbpError(
                "This Dataset is not tied to a model store. Pass the store's path, or what "
                "`train` returned."
            )
        check_unchanged(location, given.attrs["fingerprint"])
        return cls.of(Store.open(location, "model"))

    @staticmethod
    def of(store: Store) -> "Model":
        return _model(for_user(store.to_dataset()), store.location)

    @cached_property
    def method(self) -> Method:
        return stored_method(self.dataset)

    @property
    def source_fingerprints(self) -> list[str]:
        """Of the code of its plug-ins, on which its features depend too. Built-ins have none."""
        return list(source_fingerprints(self.method))

    def __getstate__(self) -> dict[str, Any]:
        """The method travels as an object, since workers could not look up a plug-in by name."""
        return {"dataset": self.dataset, "method": self.method}

    @cached_property
    def learnt(self) -> xr.Dataset:
        """The arrays that training found, without the record of its faces."""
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
    def colour(self) -> bool:
        """Whether it needs RGB faces."""
        return self.method.colour

    @property
    def is_frontal(self) -> bool:
        """Whether it warps faces to a frontal view, and so can use their meshes."""
        return "mesh_revision" in self.dataset.attrs

    @property
    def mesher(self) -> mesh.Mesher | None:
        """The network that frontalises the model's faces, if they are frontalised."""
        revision = self.dataset.attrs.get("mesh_revision")
        if revision is None:
            return None
        if revision != mesh.REVISION:
            raise DistlbpError(
                f"This model was made by revision {revision} of the frontal view, which has "
                "changed since. Go back to that version, or train again."
            )
        return mesh.Mesher(self.dataset["mesh_weights"].to_numpy().tobytes())

    def describe(self) -> Iterator[str | Exhibit]:
        """Sentences, figures and tables for the report, from each part."""
        subjects = self.dataset["training_subject"].size
        images = self.dataset["training_image"].size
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
        """Refuse faces that were aligned otherwise than the training faces."""
        trained = self.alignment
        if alignment != trained:
            raise DistlbpError(
                f"The model's faces were {_ALIGNMENTS[trained]}, but these were "
                f"{_ALIGNMENTS[alignment]}. Prepare them the same way, or pass `assume_aligned` "
                "if they do show the same part of the face."
            )

    def provenance(self, name: str) -> list[str]:
        """The hashes in one of the `PROVENANCE` arrays. A model need not have all of those."""
        return list(self.dataset[name].to_numpy().tolist()) if name in self.dataset else []

    def mark_seen(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `seen_subject` and `seen_image`: whether training met each sample's."""
        subjects = set(self.provenance("training_subject"))
        codes, names = pd.factorize(table["subject"])
        is_known_name = np.array([each in subjects for each in text_digests(names)], bool)

        images = self.provenance("training_image")
        originals = table.get("original", table["digest"]).astype(str)
        # The faces of one photo share its digest.
        digests = table["digest"].mask(originals.str.startswith(ONE_OF_SEVERAL))
        is_known_image = is_among(digests, images) | is_among(originals, images)
        pictures = self.provenance("training_picture")
        if pictures and "perceptual_hash" in table:
            is_known_image = is_known_image | is_copy_of_any(table["perceptual_hash"], pictures)
        return table.assign(seen_subject=is_known_name[codes], seen_image=is_known_image)


def provenance_arrays(hashes: Mapping[str, Iterable[str]]) -> dict[str, Any]:
    """The variables of a model for these hashes, which are keyed by the names in `PROVENANCE`."""
    return {
        name: (f"{name}_index", np.array(sorted(set(values) - {""}), "T"))
        for name, values in hashes.items()
    }


class FusedModel(Model):
    """Whole models in one store, each under a prefix, with a comparator that sums their scores."""

    @staticmethod
    def packed(members: Sequence[Model]) -> xr.Dataset:
        """The dataset of a fusion of these models, as yet without its comparator."""
        parts = []
        for number, member in enumerate(members):
            names = {*member.learnt.variables, *member.learnt.dims}
            parts.append(member.learnt.rename({name: f"member{number}_{name}" for name in names}))
        provenance = provenance_arrays(
            {
                name: [each for member in members for each in member.provenance(name)]
                for name in PROVENANCE
            }
        )
        attrs = {
            "method": FusedMethod.name,
            "members": [member.dataset.attrs for member in members],
        }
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

    @cached_property
    def method(self) -> Method:
        for member in self.members:
            _ = member.method  # Raises an error if the member's plug-in is missing or has changed.
        return stored_method(self.dataset)

    @property
    def source_fingerprints(self) -> list[str]:
        return [each for member in self.members for each in member.source_fingerprints]

    @property
    def colour(self) -> bool:
        return any(member.colour for member in self.members)

    @property
    def is_frontal(self) -> bool:
        return any(member.is_frontal for member in self.members)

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
        parameters = self.dataset.attrs["parameters"]
        terms = zip(parameters["shares"], parameters["members"], strict=True)
        yield f"It sums z-scores: {' + '.join(f'{share:g} × {name}' for share, name in terms)}."


def _model(dataset: xr.Dataset, location: Location | None = None) -> Model:
    return (FusedModel if is_fusion(dataset.attrs) else Model)(dataset, location)


def _encode_each(encoders: list[Callable[[FaceBlock], Array]], faces: FaceBlock) -> Array:
    return join_rows(*(encode(faces) for encode in encoders))


def _encode(
    method: Method,
    learnt: xr.Dataset,
    refiner: Refiner | None,
    mesher: mesh.Mesher | None,
    faces: FaceBlock,
) -> Array:
    """Frontalise the faces or refine their landmarks, as in training, and then encode them.

    A frontal model uses a mesh that comes with the faces, and places one otherwise.
    """
    if mesher:
        points = mesher.meshes(faces.images) if faces.mesh is None else faces.mesh
        if "mesh_usual" in learnt and not faces.margin:
            points = framed_alike(points, learnt["mesh_usual"].to_numpy())
        faces = frontalized(replace(faces, mesh=points))
    else:
        landmarks = refiner.landmarks(faces) if refiner else faces.landmarks
        faces = replace(faces, landmarks=landmarks, mesh=None)
    return method.encode(learnt, faces)
