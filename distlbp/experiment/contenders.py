"""A label and a way to get features: a method, a model, embeddings or a fusion."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import isinf, prod
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_label, some_of
from distlbp.experiment.protocols import Fold
from distlbp.experiment.settings import Experiment, as_text
from distlbp.fingerprints import fingerprint
from distlbp.formats.vectors import read_vectors
from distlbp.kernels.normalized import Normalization
from distlbp.kernels.real_rows import RealRows
from distlbp.locations import Location
from distlbp.methods import Method, make_method
from distlbp.methods.base import cohort_rows
from distlbp.plugins import load_plugin, plain_name
from distlbp.stages.embeddings import Embeddings
from distlbp.stages.encode import encode_store
from distlbp.stages.held_out import is_unseen
from distlbp.stages.model import Model
from distlbp.stages.normalize import normalize
from distlbp.stages.pooling import has_pooled_rows
from distlbp.stages.train import trained_model
from distlbp.stores.building import retire
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.faces import INSPECTION_COLUMNS
from distlbp.stores.features import METRICS, Features, feature_layout
from distlbp.stores.runs import IMPORTED
from distlbp.stores.samples import Samples, Stored
from distlbp.variables import SEEN_COLUMNS

DEFAULT_METHODS = ("mblbp-boost", "lbp-chi2")
MOST_VARIANTS = 1000
_NOT_CARRIED = [*INSPECTION_COLUMNS, *SEEN_COLUMNS]


@dataclass(frozen=True, eq=False)
class Contender(ABC):
    label: str
    needs_images: ClassVar[bool] = True

    @property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What the results say of it."""

    @property
    def learns(self) -> bool:
        """Whether its features depend on the training faces and the seed."""
        return False

    @property
    @abstractmethod
    def pools_features(self) -> bool:
        """Whether a mean of its features means anything."""

    def learns_like(self, other: "Contender") -> bool:
        """Whether the other's model spares it most of its training."""
        return other is self

    def check(self, tested: Samples, experiment: Experiment) -> None:  # noqa: B027
        """Refuse faces that it cannot be tested on, before anything is trained."""

    def is_unseen(self, table: pd.DataFrame) -> Array:
        """The faces that it was not trained on before this run."""
        return np.ones(len(table), bool)

    def model(self, faces: Samples, place: Location, seed: int, like: Model | None) -> Model | None:
        return None

    def model_path(self, place: Location) -> Location:
        return place

    def features(
        self, model: Model | None, faces: Samples, fold: Fold, place: Location, pooling: str
    ) -> "Stored | Features":
        """Those of the fold's tested faces."""
        assert model is not None
        return encode_store(model, faces.take(fold.tested), place, assume_aligned=True)


@dataclass(frozen=True, eq=False)
class ToTrain(Contender):
    method: Method
    sweep: dict[str, Any] = field(default_factory=dict)

    @property
    def facts(self) -> dict[str, Any]:
        facts = {"method": self.method.name, "parameters": self.method.parameters}
        return facts | ({"sweep": self.sweep} if self.sweep else {})

    @property
    def learns(self) -> bool:
        return self.method.learns

    @property
    def pools_features(self) -> bool:
        scoring, normalize = self.method.scoring, self.method.normalize
        is_plain = normalize == "none" or (normalize == "auto" and isinf(scoring.normalizes_from))
        return is_plain and scoring.name in ("cosine", "lpp", "joint-bayes")

    def learns_like(self, other: Contender) -> bool:
        is_alike = isinstance(other, ToTrain) and self.method.learns_like(other.method)
        return is_alike and self.learns == other.learns

    def model(self, faces: Samples, place: Location, seed: int, like: Model | None) -> Model:
        return trained_model(faces, place, self.method, seed, like)


@dataclass(frozen=True, eq=False)
class Trained(Contender):
    given: Model
    path: Location

    @property
    def facts(self) -> dict[str, Any]:
        method = self.given.method
        parameters = self.given.dataset.attrs["parameters"] | method.parameters
        return {"method": method.name, "parameters": parameters}

    def is_unseen(self, table: pd.DataFrame) -> Array:
        return is_unseen(self.given, table)

    @property
    def pools_features(self) -> bool:
        return has_pooled_rows(self.given.comparator, "features")

    def check(self, tested: Samples, experiment: Experiment) -> None:
        if not experiment.assume_aligned:
            self.given.check_alignment(tested.attrs["alignment"])
        _check_unseen(self.label, self.given.mark_seen(tested.table), experiment)

    def model(self, faces: Samples, place: Location, seed: int, like: Model | None) -> Model:
        return self.given

    def model_path(self, place: Location) -> Location:
        return self.path


@dataclass(frozen=True, eq=False)
class Imported(Contender):
    embeddings: Embeddings
    normalize: Normalization | None = None
    needs_images = False

    @property
    def pools_features(self) -> bool:
        return self.normalize is None

    @property
    def learns(self) -> bool:
        return self.normalize is not None

    @property
    def facts(self) -> dict[str, Any]:
        normalization = {"normalize": self.normalize} if self.normalize else {}
        return {"method": "embeddings", "parameters": self.embeddings.parameters | normalization}

    def check(self, tested: Samples, experiment: Experiment) -> None:
        self.embeddings.check_count(len(tested.array))
        if tested.attrs:  # Without a store there is no training to wait for, and reading checks.
            self.embeddings.survey(tested.rows, tested.table["path"])

    def features(
        self, model: Model | None, faces: Samples, fold: Fold, place: Location, pooling: str
    ) -> "Stored | Features":
        if pooling == "features" and fold.pairs is not None:
            retire(place)  # Only the templates' rows are needed, so the images' are not copied.
            return self._in_place(faces.take(fold.tested))
        if self.normalize is None:
            return self._stored(faces.take(fold.tested), place)
        cohort = fold.train[cohort_rows(faces.table["subject"].to_numpy()[fold.train])]
        rows = np.r_[fold.tested, cohort]
        both = Features.open(self._stored(faces.take(rows), place.parent / IMPORTED))
        tested, others = map(both.take, np.split(np.arange(len(rows)), [len(fold.tested)]))
        return normalize(tested, others, place, self.normalize)

    def _stored(self, faces: Samples, place: Location) -> Stored:
        table = faces.table.drop(columns=_NOT_CARRIED, errors="ignore")
        return self.embeddings.store(faces.rows, table, place)

    def _in_place(self, faces: Samples) -> Features:
        source, vectors = self.embeddings, read_vectors(self.embeddings.location)
        vectors.check_paths(faces.rows, faces.table["path"])
        vectors.check_subjects(faces.rows, faces.table)
        array = vectors.array
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        layout = feature_layout(array.shape[0], array.shape[1], dtype)
        rows = _FileRows(source.location / "rows", layout, source)
        table = faces.table.drop(columns=_NOT_CARRIED, errors="ignore")
        attrs = {"method": self.label, "model": fingerprint(self.label, source.metric)}
        comparator = RealRows(METRICS.index(source.metric))
        return Features(Samples(rows, faces.rows, table, attrs), comparator)


@dataclass(frozen=True)
class _FileRows(ChunkedArray):
    embeddings: Embeddings

    def take(self, rows: Array) -> Array:
        vectors = self.embeddings.read(rows, self.layout.dtype)
        with np.errstate(all="ignore"):  # One fast pass clears all usual rows.
            squares = np.vecdot(vectors, vectors)
        is_odd = ~((squares > 0) & (squares < np.inf))
        rows, largest = rows[is_odd], abs(vectors[is_odd]).max(axis=1)
        if (is_bad := ~np.isfinite(largest) | (largest == 0)).any():
            raise DistlbpError(
                f"{self.embeddings.location}: the rows {some_of(rows[is_bad])} (counted from 0) "
                "hold NaN or infinity, or are all zeros, as missing ones are. Compute them again."
            )
        return vectors


@dataclass(frozen=True, eq=False)
class Encoded(Contender):
    """The features store that is the experiment's source."""

    given: Features
    needs_images = False

    @property
    def facts(self) -> dict[str, Any]:
        return {"method": self.label, "parameters": {"file": str(self.given.samples.location)}}

    @property
    def pools_features(self) -> bool:
        return has_pooled_rows(self.given.comparator, "features")

    def check(self, tested: Samples, experiment: Experiment) -> None:
        _check_unseen(self.label, tested.table, experiment)

    def is_unseen(self, table: pd.DataFrame) -> Array:
        return ~table.filter(SEEN_COLUMNS).any(axis=1).to_numpy()

    def features(
        self, model: Model | None, faces: Samples, fold: Fold, place: Location, pooling: str
    ) -> Features:
        return replace(self.given, samples=faces.take(fold.tested))


@dataclass(frozen=True, eq=False)
class Fusion(Contender):
    """A weighted sum of other contenders' scores. A `FusionJob` does its work."""

    members: tuple[Contender, ...]

    needs_images = False

    @property
    def facts(self) -> dict[str, Any]:
        return {"method": "fusion", "parameters": {"members": [m.label for m in self.members]}}

    @property
    def learns(self) -> bool:
        return True

    @property
    def pools_features(self) -> bool:
        return False


def _fusion(label: str, text: str, contenders: list[Contender]) -> Fusion:
    """A label may hold a plus itself, so the longest that fits is taken."""
    known = {plain_name(each.label): each for each in contenders}
    words, members = text.split("+"), []
    while words:
        names = [plain_name("+".join(words[:count])) for count in range(1, len(words) + 1)]
        if not (fitting := [count for count, name in enumerate(names, 1) if name in known]):
            raise DistlbpError(
                f"{label} fuses {words[0].strip()!r}, but the contenders are {some_of(known, 30)}. "
                "Add it to `methods`, `models` or `embeddings`."
            )
        members.append(known[names[fitting[-1] - 1]])
        del words[: fitting[-1]]
    if len(members) < 2 or len(set(members)) < len(members):
        raise DistlbpError(f"`fuse` takes two or more different labels, as in A+B; got {text!r}.")
    return Fusion(label, tuple(members))


def _check_unseen(label: str, marked: pd.DataFrame, experiment: Experiment) -> None:
    seen = marked["subject"][marked.filter(SEEN_COLUMNS).any(axis=1)].unique()
    if len(seen) and not experiment.allow_overlap:
        raise DistlbpError(
            f"{label} was trained on the names or images of {len(seen):,} test subjects "
            f"({some_of(seen)}), so its figures would be too good. If they are other people "
            "with the same names, pass `allow_overlap`."
        )


def contenders_of(
    experiment: Experiment,
    defaults: tuple[str, ...] = DEFAULT_METHODS,
    source: Features | None = None,
) -> list[Contender]:
    for plugin in experiment.plugins:
        load_plugin(plugin)
    models, names = experiment.models or {}, experiment.methods
    if names is None:
        names = () if models else defaults
    encoded = [Encoded(source.samples.attrs["method"], source)] if source else []
    labelled = list(dict.fromkeys(map(_labelled, names)))
    labels = [*(label for label, _ in labelled), *models, *(experiment.embeddings or {})]
    labels += [each.label for each in encoded]
    if not labels:
        raise DistlbpError("Name at least one method.")
    labels += experiment.fuse or {}
    for label in labels:
        check_label(label)
    embeddings, given = experiment.embeddings or {}, dict(experiment.settings or {})
    imported = [_imported(label, path, given) for label, path in embeddings.items()]
    if imported and not labelled:
        given.pop("normalize", None)
    settings, sweeps = (
        by_label([label for label, _ in labelled], each)
        for each in (given, experiment.sweeps or {})
    )
    contenders: list[Contender] = [
        *(
            v
            for label, name in labelled
            for v in _variants(label, name, settings[label], sweeps[label])
        ),
        *(Trained(label, Model.open(path), path) for label, path in models.items()),
        *encoded,
        *imported,
    ]
    contenders += [_fusion(*each, contenders) for each in (experiment.fuse or {}).items()]
    # Labels name folders, and some disks ignore letter case.
    for group in (labels, [each.label for each in contenders]):
        if twice := [label for label, n in Counter(map(plain_name, group)).items() if n > 1]:
            raise DistlbpError(f"Two contenders are labelled {twice[0]}. Give each its own label.")
    return contenders


def by_label(labels: list[str], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Deal out ``LABEL.KEY`` to its method, and a bare ``KEY`` to every method."""
    dealt: dict[str, dict[str, Any]] = {label: {} for label in labels}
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
            dealt[label][plain_name(parameter).replace("-", "_")] = settings[key]
    return dealt


def _imported(label: str, path: Location, settings: dict[str, Any]) -> Imported:
    """Takes its one parameter out of `settings`."""
    kind: Any = plain_name(settings.pop(f"{label}.normalize", settings.get("normalize", "none")))
    if kind not in (choices := ("auto", "none", *get_args(Normalization))):
        raise DistlbpError(f"{label}.normalize must be one of {', '.join(choices)}; got {kind!r}.")
    return Imported(label, Embeddings(path, label), None if kind in choices[:2] else kind)


def _labelled(text: str) -> tuple[str, str]:
    label, _, name = text.rpartition("=")
    return label.strip() or plain_name(name), plain_name(name)


def _variants(
    label: str, name: str, settings: dict[str, Any], sweep: dict[str, list[Any]]
) -> Iterator[ToTrain]:
    if (count := prod(map(len, sweep.values()))) > MOST_VARIANTS:
        raise DistlbpError(
            f"A sweep has at most {MOST_VARIANTS:,} variants; {label} has {count:,}."
        )
    for values in product(*sweep.values()):
        chosen = dict(zip(sweep, values, strict=True))
        method = make_method(name, settings | chosen)
        suffix = ",".join(f"{key}={as_text(value)}" for key, value in chosen.items())
        typed = {key: method.parameters.get(key, value) for key, value in chosen.items()}
        if len(suffix := re.sub(r"[^\w.,=+-]", "_", suffix)) > 128:  # It names a folder.
            suffix = f"{suffix[:119]}-{fingerprint(suffix)[:8]}"
        sweep_facts = {"label": label, "values": typed} if sweep else {}
        yield ToTrain(f"{label}@{suffix}" if sweep else label, method, sweep_facts)
