"""Contenders: what a run compares. Each is a label and a way to get features."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import isinf, prod
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_contender_label, some_of
from distlbp.experiment.settings import RunOptions, as_text
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Normalization
from distlbp.locations import Location
from distlbp.methods import Method, make_method
from distlbp.methods.base import cohort_rows
from distlbp.plugins import load_plugin, plain_name
from distlbp.stages.calibrate import is_unseen
from distlbp.stages.embeddings import Embeddings
from distlbp.stages.encode import encode_faces
from distlbp.stages.model import FusedModel, Model
from distlbp.stages.normalize import normalize_features
from distlbp.stages.templates import has_pooled_rows
from distlbp.stages.train import train_model
from distlbp.stores.features import stored_comparator
from distlbp.stores.runs import FEATURES, IMPORTED, MODEL
from distlbp.stores.samples import describe, select, table_of, with_table
from distlbp.stores.write import retire
from distlbp.variables import HASH_COLUMNS, INSPECTION_COLUMNS, SEEN_COLUMNS

DEFAULT_METHODS = ("mblbp-boost", "lbp-chi2")
_MOST_VARIANTS = 1000
#: A variant's label names a folder, so the part that lists its values is cut to this length.
_LONGEST_SUFFIX = 128
_COLUMNS_OF_IMAGES_ONLY = [*INSPECTION_COLUMNS, *HASH_COLUMNS, *SEEN_COLUMNS]


@dataclass(frozen=True, eq=False)
class Contender(ABC):
    """One of the things that a run compares. Its label names its row in the results."""

    label: str
    needs_images: ClassVar[bool] = True
    #: The stores that its `train` and `encode` may write in a folder.
    written_stores: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """Its `method` and `parameters`, for the results."""

    @property
    def method_name(self) -> str:
        """The name under which the stages report its work."""
        return self.description["method"] if self.needs_images else self.label

    @property
    def learns(self) -> bool:
        """Whether its features depend on the run's training faces and seed."""
        return False

    @property
    def needs_colour(self) -> bool:
        return False

    @property
    def encodes_images(self) -> bool:
        """Whether all its features are computed from the images, so that `degrade` affects them."""
        return self.needs_images

    @property
    def mesh_weights(self) -> bytes | None:
        """The weights of the face mesh, if it brings a model that frontalises faces."""
        return None

    @property
    @abstractmethod
    def pools_features(self) -> bool:
        """Whether a mean of its features is a valid feature."""

    def learns_like(self, other: "Contender") -> bool:
        """Whether the other's model spares it most of its training."""
        return other is self

    def check_test_faces(self, faces: xr.Dataset, options: RunOptions) -> None:  # noqa: B027
        """Refuse faces that it cannot be tested on, before anything is trained."""

    def is_unseen(self, table: pd.DataFrame) -> Array:
        """For each face, whether it took no part in any training before this run."""
        return np.ones(len(table), bool)

    def train(
        self, faces: xr.Dataset, place: Location, seed: int, similar_model: Model | None
    ) -> Model | None:
        """Its model for these training faces, or None if it has no model."""
        return None

    def model_path(self, place: Location) -> Location:
        """Where the model lies that `train` gave for this place."""
        return place

    def encode(
        self,
        model: Model | None,
        faces: xr.Dataset,
        rows: Array,
        training_rows: Array,
        place: Location,
        is_transient: bool = False,
    ) -> xr.Dataset:
        """The features of some rows of `faces`, stored at `place`.

        With `is_transient` they are read only once, so features that exist need not be copied.
        """
        assert model is not None
        return encode_faces(model, select(faces, rows), place)


@dataclass(frozen=True, eq=False)
class MethodContender(Contender):
    """A method that the run trains. `sweep` says which variant of a sweep it is, if any."""

    method: Method
    sweep: dict[str, Any] = field(default_factory=dict)
    written_stores = (MODEL, FEATURES)

    def __post_init__(self) -> None:
        _ = self.method.spec  # Refuses a method that lacks a parameter, before images are read.

    @property
    def description(self) -> dict[str, Any]:
        described = {"method": self.method.name, "parameters": self.method.parameters}
        return described | {"sweep": self.sweep} if self.sweep else described

    @property
    def learns(self) -> bool:
        return self.method.learns

    @property
    def needs_colour(self) -> bool:
        return self.method.colour

    @property
    def pools_features(self) -> bool:
        scoring = self.method.scoring
        never_normalizes = self.method.normalize == "none" or (
            self.method.normalize == "auto" and isinf(scoring.normalizes_from)
        )
        return never_normalizes and scoring.name in ("cosine", "lpp", "joint-bayes")

    def learns_like(self, other: Contender) -> bool:
        is_alike = isinstance(other, MethodContender) and self.method.learns_like(other.method)
        return is_alike and self.learns == other.learns

    def train(
        self, faces: xr.Dataset, place: Location, seed: int, similar_model: Model | None
    ) -> Model:
        return train_model(faces, place, self.method, seed, similar_model)


@dataclass(frozen=True, eq=False)
class ModelContender(Contender):
    """A model that was trained elsewhere."""

    model: Model
    path: Location
    written_stores = (FEATURES,)

    @property
    def description(self) -> dict[str, Any]:
        method = self.model.method
        parameters = self.model.dataset.attrs["parameters"] | method.parameters
        return {"method": method.name, "parameters": parameters}

    @property
    def pools_features(self) -> bool:
        return has_pooled_rows(self.model.comparator, "features")

    @property
    def needs_colour(self) -> bool:
        return self.model.colour

    @property
    def mesh_weights(self) -> bytes | None:
        models = self.model.members if isinstance(self.model, FusedModel) else [self.model]
        return next((model.mesher.weights for model in models if model.mesher), None)

    def check_test_faces(self, faces: xr.Dataset, options: RunOptions) -> None:
        if not options.assume_aligned:
            self.model.check_alignment(faces.attrs["alignment"])
        _refuse_seen(self.label, self.model.mark_seen(table_of(faces)), options)

    def is_unseen(self, table: pd.DataFrame) -> Array:
        return is_unseen(self.model, table)

    def train(
        self, faces: xr.Dataset, place: Location, seed: int, similar_model: Model | None
    ) -> Model:
        return self.model

    def model_path(self, place: Location) -> Location:
        return self.path


@dataclass(frozen=True, eq=False)
class EmbeddingsContender(Contender):
    """Another model's rows, one for each image of the source, perhaps normalised by a cohort."""

    embeddings: Embeddings
    normalize: Normalization | None = None
    needs_images = False
    written_stores = (IMPORTED, FEATURES)

    @property
    def description(self) -> dict[str, Any]:
        normalization = {"normalize": self.normalize} if self.normalize else {}
        return {"method": "embeddings", "parameters": self.embeddings.parameters | normalization}

    @property
    def learns(self) -> bool:
        return self.normalize is not None

    @property
    def pools_features(self) -> bool:
        return self.normalize is None and has_pooled_rows(self.embeddings.comparator, "features")

    def check_test_faces(self, faces: xr.Dataset, options: RunOptions) -> None:
        if "image" in faces:  # Otherwise there is no training to wait for, and importing checks.
            self.embeddings.check_rows(faces["row"].to_numpy(), table_of(faces))

    def encode(
        self,
        model: Model | None,
        faces: xr.Dataset,
        rows: Array,
        training_rows: Array,
        place: Location,
        is_transient: bool = False,
    ) -> xr.Dataset:
        if is_transient:
            retire(place)
            return self.embeddings.features_in_place(*_rows_and_table(faces, rows))
        if self.normalize is None:
            return self.embeddings.features(*_rows_and_table(faces, rows), place)
        subjects = table_of(faces)["subject"].to_numpy()
        cohort = training_rows[cohort_rows(subjects[training_rows])]
        both = np.r_[rows, cohort]
        imported = self.embeddings.features(*_rows_and_table(faces, both), place.parent / IMPORTED)
        is_cohort = np.arange(len(both)) >= len(rows)
        return normalize_features(
            select(imported, ~is_cohort), select(imported, is_cohort), self.normalize, place
        )


def _rows_and_table(faces: xr.Dataset, rows: Array) -> tuple[Array, pd.DataFrame]:
    """Some faces' positions in the source, and the metadata that their embeddings take over."""
    table = table_of(faces).drop(columns=_COLUMNS_OF_IMAGES_ONLY, errors="ignore")
    return faces["row"].to_numpy()[rows], table.iloc[rows].reset_index(drop=True)


@dataclass(frozen=True, eq=False)
class FeaturesContender(Contender):
    """The features that are the run's source."""

    features: xr.Dataset
    needs_images = False

    @property
    def description(self) -> dict[str, Any]:
        return {"method": self.label, "parameters": {"file": describe(self.features)}}

    @property
    def pools_features(self) -> bool:
        return has_pooled_rows(stored_comparator(self.features), "features")

    def check_test_faces(self, faces: xr.Dataset, options: RunOptions) -> None:
        _refuse_seen(self.label, table_of(faces), options)

    def is_unseen(self, table: pd.DataFrame) -> Array:
        return ~table.filter(SEEN_COLUMNS).any(axis=1).to_numpy()

    def encode(
        self,
        model: Model | None,
        faces: xr.Dataset,
        rows: Array,
        training_rows: Array,
        place: Location,
        is_transient: bool = False,
    ) -> xr.Dataset:
        features = select(faces, rows)
        return with_table(features, table_of(features).drop(columns="failure", errors="ignore"))


@dataclass(frozen=True, eq=False)
class FusionContender(Contender):
    """A weighted sum of other contenders' scores. A `FusionJob` trains and encodes for it."""

    members: tuple[Contender, ...]
    needs_images = False
    written_stores = (MODEL, IMPORTED, FEATURES)

    @property
    def description(self) -> dict[str, Any]:
        return {"method": "fusion", "parameters": {"members": [m.label for m in self.members]}}

    @property
    def learns(self) -> bool:
        return True

    @property
    def encodes_images(self) -> bool:
        return all(member.encodes_images for member in self.members)

    @property
    def pools_features(self) -> bool:
        return False


def _refuse_seen(label: str, table: pd.DataFrame, options: RunOptions) -> None:
    seen = table["subject"][table.filter(SEEN_COLUMNS).any(axis=1)].unique()
    if len(seen) and not options.allow_overlap:
        raise DistlbpError(
            f"{label} was trained on the names or images of {len(seen):,} test subjects "
            f"({some_of(seen)}), so its figures would be too good. If they are other people "
            "with the same names, pass `allow_overlap`."
        )


def make_contenders(
    options: RunOptions,
    default_methods: tuple[str, ...] = DEFAULT_METHODS,
    features: xr.Dataset | None = None,
) -> list[Contender]:
    """The contenders that the options name, and `features` if those are the run's source."""
    for plugin in options.plugins:
        load_plugin(plugin)
    models = options.models or {}
    embeddings = options.embeddings or {}
    fusions = options.fuse or {}
    names = options.methods
    if names is None:
        names = () if models else default_methods
    methods = list(dict.fromkeys(map(_split_label, names)))
    method_labels = [label for label, _ in methods]
    labels = [*method_labels, *models, *embeddings]
    if features is not None:
        labels.append(features.attrs["method"])
    if not labels:
        raise DistlbpError("Name at least one method.")
    for label in [*labels, *fusions]:
        check_contender_label(label)
    _refuse_repeated_labels([*labels, *fusions])

    settings = dict(options.settings or {})
    imported = [_make_embeddings(label, rows, settings) for label, rows in embeddings.items()]
    settings = {key: settings[key] for key in settings if not _is_setting_of(key, embeddings)}
    if imported and not methods:
        settings.pop("normalize", None)
    own_settings = settings_by_label(method_labels, settings)
    own_sweeps = settings_by_label(method_labels, options.sweeps or {})

    contenders: list[Contender] = []
    for label, name in methods:
        contenders += _make_variants(label, name, own_settings[label], own_sweeps[label])
    contenders += [ModelContender(label, Model.open(path), path) for label, path in models.items()]
    if features is not None:
        contenders.append(FeaturesContender(features.attrs["method"], features))
    contenders += imported
    contenders += [_make_fusion(label, text, contenders) for label, text in fusions.items()]
    _refuse_repeated_labels([each.label for each in contenders])
    if options.degrade and not any(each.encodes_images for each in contenders):
        raise DistlbpError(
            "`degrade` changes images, and no contender reads any. Give the images, and a method "
            "or a model."
        )
    return contenders


def settings_by_label(labels: list[str], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Give ``LABEL.KEY`` to the method with that label, and a bare ``KEY`` to every method."""
    by_label: dict[str, dict[str, Any]] = {label: {} for label in labels}
    # A setting for one method overrides a bare one, in whatever order they came.
    for key in sorted(settings, key=lambda key: "." in key):
        named, _, parameter = key.rpartition(".")
        owners = [label for label in labels if plain_name(named) in ("", plain_name(label))]
        if not owners:
            raise DistlbpError(
                f"{key} is set, but the methods to train are {some_of(labels) or 'none'}. "
                f"Add {named or 'one'} to `methods`."
            )
        for label in owners:
            by_label[label][plain_name(parameter).replace("-", "_")] = settings[key]
    return by_label


def _split_label(text: str) -> tuple[str, str]:
    """The label and the method of ``[LABEL=]METHOD``."""
    label, _, name = text.rpartition("=")
    return label.strip() or plain_name(name), plain_name(name)


def _refuse_repeated_labels(labels: list[str]) -> None:
    # Labels name folders, and some disks ignore letter case.
    for label, count in Counter(map(plain_name, labels)).items():
        if count > 1:
            raise DistlbpError(f"Two contenders are labelled {label}. Give each its own label.")


def find_contender(label: str, contenders: list[Contender], argument: str) -> Contender:
    """The contender with this label, in any letter case. `argument` is the option that names it."""
    for each in contenders:
        if plain_name(each.label) == plain_name(label):
            return each
    labels = some_of((each.label for each in contenders), 30)
    raise DistlbpError(f"`{argument}` is {label!r}, but the contenders are {labels}.")


def _make_embeddings(label: str, rows: Any, settings: dict[str, Any]) -> EmbeddingsContender:
    """From a file or an array. Of the run's settings, its own apply, and a bare `normalize`."""
    named = {key: value for key, value in settings.items() if _is_setting_of(key, [label])}
    own = settings_by_label([label], named)[label]
    unknown = sorted(own.keys() - {"metric", "normalize"})
    if unknown:
        raise DistlbpError(
            f"{label}.{unknown[0]} is set, but embeddings take only metric and normalize."
        )
    embeddings = Embeddings.of(rows, label, plain_name(own.get("metric", "cosine")))
    kind = own.get("normalize", settings.get("normalize", "none"))
    return EmbeddingsContender(label, embeddings, _normalization(label, kind))


def _is_setting_of(key: str, labels: Iterable[str]) -> bool:
    """Whether a key is ``LABEL.KEY`` for one of these labels."""
    return plain_name(key.rpartition(".")[0]) in map(plain_name, labels)


def _normalization(label: str, given: object) -> Normalization | None:
    kind: Any = plain_name(str(given))
    choices = ("auto", "none", *get_args(Normalization))
    if kind not in choices:
        raise DistlbpError(f"{label}.normalize must be one of {', '.join(choices)}; got {kind!r}.")
    return None if kind in ("auto", "none") else kind


def _make_variants(
    label: str, name: str, settings: dict[str, Any], sweep: dict[str, list[Any]]
) -> Iterator[MethodContender]:
    """The method with each combination of the swept values."""
    if not sweep:
        yield MethodContender(label, make_method(name, settings))
        return
    count = prod(map(len, sweep.values()))
    if count > _MOST_VARIANTS:
        raise DistlbpError(
            f"A sweep has at most {_MOST_VARIANTS:,} variants; {label} has {count:,}."
        )
    for values in product(*sweep.values()):
        chosen = dict(zip(sweep, values, strict=True))
        method = make_method(name, settings | chosen)
        suffix = ",".join(f"{key}={as_text(value)}" for key, value in chosen.items())
        suffix = re.sub(r"[^\w.,=+-]", "_", suffix)
        if len(suffix) > _LONGEST_SUFFIX:
            suffix = f"{suffix[: _LONGEST_SUFFIX - 9]}-{fingerprint(suffix)[:8]}"
        parsed = {key: method.parameters.get(key, value) for key, value in chosen.items()}
        yield MethodContender(f"{label}@{suffix}", method, {"label": label, "values": parsed})


def _make_fusion(label: str, text: str, contenders: list[Contender]) -> FusionContender:
    """From ``A+B``. A label may hold a plus itself, so the longest that fits is taken."""
    known = {plain_name(each.label): each for each in contenders}
    words = text.split("+")
    members = []
    while words:
        names = {count: plain_name("+".join(words[:count])) for count in range(1, len(words) + 1)}
        longest = max((count for count, name in names.items() if name in known), default=0)
        if not longest:
            raise DistlbpError(
                f"{label} fuses {words[0].strip()!r}, but the contenders are {some_of(known, 30)}. "
                "Add it to `methods`, `models` or `embeddings`."
            )
        members.append(known[names[longest]])
        del words[:longest]
    if len(members) < 2 or len(set(members)) < len(members):
        raise DistlbpError(f"`fuse` takes two or more different labels, as in A+B; got {text!r}.")
    return FusionContender(label, tuple(members))
