"""The base classes of methods and scorings.

A method *extracts* one row of numbers from each face. Its scoring *encodes* those rows as the
features that are stored, and names the comparator that turns two features into a score.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import xarray as xr
from pydantic import Field
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.codes import Code
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock, Preprocessing
from distlbp.kernels.comparator import Comparator, Normalization, Normalized, with_statistics
from distlbp.kernels.inner_product import InnerProduct, cosine, unit_rows
from distlbp.kernels.patterns import semb_table
from distlbp.methods import spot_check
from distlbp.methods.training import Training
from distlbp.parts import Part, Side
from distlbp.plugins import revision_of, source_fingerprints, unnumbered_plugins
from distlbp.stores.chunks import ChunkedArray

#: Vectors are rounded to integers of norm 4,096. Up to this length a typical element is still 7.
MOST_VECTOR_LENGTH = 2**18
#: The limits of the cohort that a model carries for normalising scores.
_LEAST_COHORT = 5
MOST_COHORT = 4096
_MOST_COHORT_BYTES = 2**26

Scale = Side
Scales = Annotated[tuple[Scale, ...], Field(min_length=1, max_length=16)]
Loaded = TypeVar("Loaded")

#: What this process has loaded, by key, with the most recently used last.
_loaded: dict[Hashable, Any] = {}
_loading = threading.RLock()
#: Limits the memory that a long session's networks take.
_MOST_LOADED = 16


def load_once(key: Hashable, load: Callable[[], Loaded]) -> Loaded:
    """What `load` returned the first time that any thread of this process gave this key."""
    with _loading:
        result: Loaded = _loaded.pop(key) if key in _loaded else load()
        _loaded[key] = result
        if len(_loaded) > _MOST_LOADED:
            del _loaded[next(iter(_loaded))]
        return result


def cohort_rows(subjects: Array, row_bytes: int = 1, most: int = MOST_COHORT) -> Array:
    """The positions of a cohort's images: the first of each subject.

    Of more subjects than a model should carry, with `row_bytes` for each, an even spread is taken.
    """
    chosen = _first_of_subjects(subjects, row_bytes, most)
    if len(chosen) < _LEAST_COHORT:
        raise DistlbpError(
            f"Normalising needs a cohort of at least {_LEAST_COHORT} training subjects, and "
            f"should have hundreds; got {len(chosen)}."
        )
    return chosen


def _first_of_subjects(subjects: Array, row_bytes: int, most: int) -> Array:
    firsts = np.sort(np.unique(subjects, return_index=True)[1])
    fitting = max(_LEAST_COHORT, _MOST_COHORT_BYTES // row_bytes)
    kept = min(len(firsts), most, fitting)
    chosen: Array = firsts[np.arange(kept) * len(firsts) // kept]
    return chosen


class Scoring(Part):
    """Turns the rows that a method extracts into features, and names their comparator."""

    #: Whether `fit` looks at the training faces.
    learns: ClassVar[bool] = False
    #: From this many training subjects on, ``normalize=auto`` is adaptive S-norm.
    normalizes_from: ClassVar[float] = np.inf
    #: The most training subjects in the cohort.
    most_cohort: ClassVar[int] = MOST_COHORT

    def check(self, method: "Method", subjects: Array) -> None:
        """Refuse training subjects from which nothing could be learnt, before any work."""

    def degraded_copies(self, faces: int) -> int:
        """How many of so many training faces get a degraded copy, for `fit` and for the cohort."""
        return 0

    def fit(self, method: "Method", learnt: xr.Dataset, training: Training) -> xr.Dataset:
        """Return the variables that the scoring adds to what the method has learnt."""
        return xr.Dataset()

    def encode(self, method: "Method", learnt: xr.Dataset, rows: Array) -> Array:
        """The features (faces, length) of the rows that the method extracted."""
        return rows

    @abstractmethod
    def comparator(self, method: "Method", learnt: xr.Dataset) -> Comparator:
        """What scores two blocks of those features."""


class Cosine(Scoring):
    """The cosine of the angle between two rows."""

    name = "cosine"

    def encode(self, method: "Method", learnt: xr.Dataset, rows: Array) -> Array:
        return unit_rows(method.vector_rows(learnt, rows))

    def comparator(self, method: "Method", learnt: xr.Dataset) -> InnerProduct:
        return cosine(method.row_length(learnt))


def _has_colour_part(method: "Method") -> bool:
    return any(isinstance(part, Code) and part.colour for part in method.parts.values())


class Method(Part):
    """A recognition method. A subclass needs `extract`, and gives each field a default."""

    #: Named groups of parameters, chosen with ``preset=NAME``.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    #: By a part's name, the defaults that its parameters have in this method.
    part_defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    #: The names of the scorings that cannot use this method's rows.
    unfit_scorings: ClassVar[tuple[str, ...]] = ("stumps",)
    #: Whether an instance gets RGB faces. Unless a subclass sets it, it follows the method's code.
    colour: ClassVar[bool] = cast(bool, property(_has_colour_part))
    #: False for a method that must see faces as they are, even with `frontalize`.
    frontalizes: ClassVar[bool] = True

    preprocess: Preprocessing = "none"
    scoring: Scoring = Cosine()
    normalize: Literal["auto", "none", "z", "t", "s", "adaptive-s"] = "auto"

    def model_post_init(self, _: Any) -> None:
        if self.scoring.name in self.unfit_scorings:
            raise ValueError(f"scoring cannot be {self.scoring.name}, which needs other features")

    # What a subclass overrides.

    @abstractmethod
    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """One row for each face, which depends on that face alone. Unsigned rows are counts."""

    def load(self) -> Any:
        """Return anything that `extract` needs as `self.loaded`, such as a network.

        It runs once in each process, and its result is never pickled. Threads share that result.
        """
        return None

    def learn(self, training: Training) -> xr.Dataset:
        """Return what `extract` needs, as numeric arrays and JSON attributes."""
        return xr.Dataset()

    @property
    def learns_rows(self) -> bool:
        """Whether `learn` looks at the training faces."""
        return type(self).learn is not Method.learn

    def training_set(self, training: Training) -> Training:
        """The faces to learn from. A method may add to the training faces here."""
        return training

    def training_size(self, faces: int) -> int:
        """How many images `learn` sees, given so many faces: those, and any jittered copies."""
        return faces

    def row_weights(self, learnt: xr.Dataset) -> Array:
        """The weight of each element of a row, or one weight for all."""
        return np.ones(1)

    def vectors(self, learnt: xr.Dataset, rows: Array) -> Array:
        """The rows as vectors for inner products. Counts become their weighted square roots."""
        if rows.dtype.kind != "u":
            return rows
        roots: Array = np.sqrt(rows * self.row_weights(learnt).astype(np.float32), dtype=np.float32)
        return roots

    def row_length(self, learnt: xr.Dataset) -> int:
        """The length of the rows that `extract` gives."""
        return int(self.rows(learnt, FaceBlock.blank()).shape[1])

    @property
    def loaded(self) -> Any:
        """The result of `load`. Methods share it if they differ at most in their scoring."""
        parameters = [pair for pair in self if pair[0] not in ("scoring", "normalize")]
        try:
            return load_once((type(self), repr(parameters)), self.load)
        except AttributeError as error:  # Pydantic would report that `loaded` does not exist.
            raise DistlbpError(f"{self.name} failed to load: {error}") from error

    # What scorings call.

    def rows(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """The result of `extract`, checked to be one row of finite numbers for each face."""
        if self.colour:
            faces = faces.in_colour()
        rows = np.asarray(self.extract(learnt, faces))
        is_table = rows.ndim == 2 and len(rows) == len(faces) and rows.size > 0
        is_finite = rows.dtype.kind in "iu" or (rows.dtype.kind == "f" and np.isfinite(rows).all())
        if not (is_table and is_finite):
            raise DistlbpError(
                f"{self.name} gave {rows.dtype} of shape {rows.shape} for {len(faces)} face(s). "
                "It must give one row of finite numbers for each."
            )
        return rows

    def vector_rows(self, learnt: xr.Dataset, rows: Array) -> Array:
        """The result of `vectors`, for rows that are short enough to round to integers."""
        if rows.shape[1] > MOST_VECTOR_LENGTH:
            raise DistlbpError(
                f"{self.name} gives rows of {rows.shape[1]:,} numbers, and {self.scoring.name} "
                f"takes at most {MOST_VECTOR_LENGTH:,}. Use fewer regions or bins."
            )
        return self.vectors(learnt, rows)

    def degraded_rows(self, learnt: xr.Dataset, training: Training) -> tuple[Array, ChunkedArray]:
        """The positions of some training faces, and the rows of a degraded copy of each.

        The rows are extracted once, however often they are asked for.
        """
        positions = training.sample_rows(self.scoring.degraded_copies(len(training.subjects)))
        copies = training.take(positions).degraded()
        return positions, training.store("degrade", copies.map_blocks(partial(self.rows, learnt)))

    # What the stages call.

    @property
    def learns(self) -> bool:
        """Whether the training faces matter to the method, its scoring or its normalisation."""
        return self.learns_rows or self.scoring.learns or self.normalize not in ("auto", "none")

    def fit(self, training: Training, learnt: xr.Dataset | None = None) -> xr.Dataset:
        """Learn all that `encode` and `comparator` need.

        `learnt` is the result of `learn`, if a method that differs only in its scoring has it
        already. The attribute `scoring_variables` of the result lists what was added to it.
        """
        self.scoring.check(self, training.subjects)
        needs_cohort = self._needs_cohort(training.subjects)
        if needs_cohort:
            cohort_rows(training.subjects)  # Refuses too few subjects before any work.
        faces = self.training_set(training)
        # Threaded BLAS adds in another order, and workers have one thread each.
        with threadpool_limits(1, "blas"):
            if learnt is None:
                learnt = self.learn(faces)
            added = self.scoring.fit(self, learnt, faces)
        fitted = learnt.merge(added)
        if needs_cohort:
            cohort = self._encode_cohort(fitted, training)
            # Only adaptive S-norm picks, for each face, the part of the cohort that is like it.
            is_adaptive = self.normalization == "adaptive-s"
            if is_adaptive and self.scoring.degraded_copies(len(faces.subjects)):
                degraded = self._encode_degraded_cohort(fitted, faces, cohort[0].nbytes)
                cohort = np.vstack([cohort, degraded])
            added = added.assign(cohort=(("cohort_face", "cohort_element"), cohort))
        if unnumbered_plugins(self):
            images = spot_check.draw_images(training.images.shape[1:3])
            results = self._spot_check_results(fitted, images)
            added = added.merge(spot_check.to_dataset(images, results))
        result = learnt.merge(added).assign_attrs(scoring_variables=list(added))
        result.attrs.pop("sources", None)  # Those of the model that `learnt` came from.
        return result

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """The features (faces, length). With a cohort, each row ends with its statistics there."""
        features = self.scoring.encode(self, learnt, self.rows(learnt, faces))
        if "cohort" not in learnt:
            return features
        inner = self.scoring.comparator(self, learnt)
        return with_statistics(features, learnt["cohort"].to_numpy(), inner, self.normalization)

    def comparator(self, learnt: xr.Dataset) -> Comparator:
        """What scores the features that `encode` gives."""
        inner = spot_check.attach(self.scoring.comparator(self, learnt), learnt)
        return Normalized.of(inner, self.normalization) if "cohort" in learnt else inner

    def reproduces(self, model: xr.Dataset) -> bool:
        """Whether the method passes a model's spot check. True if the model has none."""
        return self.spot_check_failure(model) is None

    def spot_check_failure(self, model: xr.Dataset) -> str | None:
        """How the method fails a model's spot check, in words, or None if it does not."""
        if spot_check.IMAGES not in model:
            return None
        images = model[spot_check.IMAGES].to_numpy()
        try:
            results = self._spot_check_results(model.drop_vars("cohort", errors="ignore"), images)
        except Exception as error:  # Edited code can fail on an earlier model in any way.
            return f"fails on a few drawn faces ({type(error).__name__}: {error})"
        changed = spot_check.changed_results(model, results)
        if not changed:
            return None
        return f"gives other {'scores' if changed == ['scores'] else 'features'} for drawn faces"

    def learns_like(self, other: "Method") -> bool:
        """Whether the two differ at most in their scoring and its normalisation."""
        own = {"scoring": self.scoring, "normalize": self.normalize}
        return self == other.model_copy(update=own)

    @property
    def normalizes_from(self) -> float:
        """From this many training subjects on, ``normalize=auto`` is adaptive S-norm."""
        return self.scoring.normalizes_from

    @property
    def normalization(self) -> Normalization:
        """How scores are normalised if the model has a cohort."""
        if self.normalize == "auto" or self.normalize == "none":
            return "adaptive-s"
        return self.normalize

    @property
    def parts(self) -> dict[str, Part]:
        """The scoring and any code, by the names of their fields."""
        return {field: part for field, part in self if isinstance(part, Part)}

    @property
    def parameters(self) -> dict[str, Any]:
        """Its own parameters and its parts'. Default parts and `normalize` are left out."""
        parameters = self.model_dump(exclude=set(self.parts))
        if self.normalize == "auto":
            del parameters["normalize"]
        for field, part in self.parts.items():
            if part.name != type(self).model_fields[field].default.name:
                parameters[field] = part.name
            parameters |= part.model_dump()
        return parameters

    @property
    def spec(self) -> dict[str, Any]:
        """The attributes that a model stores of its method, and that decide on training again.

        A part that `part_revisions` does not list has revision 1. `sources` holds the fingerprints
        of any unnumbered plug-ins.
        """
        spec: dict[str, Any] = {
            "method": self.name,
            "revision": revision_of(type(self)),
            "parameters": self.parameters,
        }
        revisions = {field: revision_of(type(part)) for field, part in self.parts.items()}
        later = {field: revision for field, revision in revisions.items() if revision != 1}
        if later:
            spec["part_revisions"] = later
        if sources := source_fingerprints(self):
            spec["sources"] = sources
        return spec

    def _needs_cohort(self, subjects: Array) -> bool:
        if self.normalize == "auto":
            return len(np.unique(subjects)) >= self.normalizes_from
        return self.normalize != "none"

    def _encode_cohort(self, learnt: xr.Dataset, training: Training) -> Array:
        encode = partial(self.encode, learnt)
        row_bytes = encode(FaceBlock.blank()).nbytes
        members = training.take(cohort_rows(training.subjects, row_bytes, self.scoring.most_cohort))
        return members.compute("cohort", members.map_blocks(encode))

    def _encode_degraded_cohort(
        self, learnt: xr.Dataset, training: Training, row_bytes: int
    ) -> Array:
        positions, rows = self.degraded_rows(learnt, training)
        members = _first_of_subjects(
            training.subjects[positions], row_bytes, self.scoring.most_cohort
        )
        encode = partial(self.scoring.encode, self, learnt)
        return training.compute("degraded cohort", training.map_rows(encode, rows, members))

    def _spot_check_results(self, learnt: xr.Dataset, images: Array) -> dict[str, Array]:
        """The faces' rows, and their scores with each other. `learnt` has no cohort."""
        results = {"rows": self.rows(learnt, spot_check.as_faces(images))}
        features = self.encode(learnt, spot_check.as_faces(images))
        # A built-in scoring rounds to integers, which another processor may round otherwise.
        if unnumbered_plugins(self.scoring):
            results["features"] = features
        comparator = self.scoring.comparator(self, learnt)
        results["scores"] = comparator.compare(features, comparator.prepare(features))
        return results


class CodeMethod(Method):
    """A method that counts the values of a code, such as LBP, at one or more scales."""

    code: Code
    #: How many pixels the code spans at each scale.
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
        """The values that the code gets as its `scale`."""

    @property
    def view_size(self) -> tuple[int, int]:
        """The height and width of the images that are coded; by default the field `size`."""
        size: tuple[int, int] = vars(self)["size"]
        return size

    def learn_labels(
        self, training: Training, view: Callable[[FaceBlock], Array], kept: int
    ) -> xr.Dataset:
        """At each scale, give the `kept` commonest codes a label each, and the rest one together.

        This is the statistically effective MB-LBP of Liao et al. (2007), for any code. The result
        has `code_count` and `code_label` (scale, code), or nothing if the code has so few bins.
        """
        if self.code.bins <= kept + 1:
            return xr.Dataset()
        by_face = training.map_blocks(partial(self._count_codes, view))
        by_block = by_face.map_blocks(np.sum, 0, keepdims=True, meta=by_face)
        counts = training.compute("codes", by_block).sum(axis=0)
        tables = np.stack([semb_table(row, kept) for row in counts])
        dims = ("scale", "code")
        return xr.Dataset({"code_count": (dims, counts), "code_label": (dims, tables)})

    def label_tables(self, learnt: xr.Dataset) -> list[Array]:
        """For each scale, the label of each code."""
        if "code_label" in learnt:
            return list(learnt["code_label"].to_numpy())
        return [self.code.table] * len(self.code_scales)

    def _count_codes(self, view: Callable[[FaceBlock], Array], faces: FaceBlock) -> Array:
        return self.code.counts(view(faces), self.code_scales)
