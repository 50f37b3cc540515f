"""What a method is, and how it hands its rows to a scoring."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock, Preprocessing
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import InnerProduct, cosine, unit_rows
from distlbp.kernels.normalized import Normalization, Normalized, with_statistics
from distlbp.methods.training import Training
from distlbp.parts import Part
from distlbp.plugins import revision_of

#: Vectors are rounded to integers of norm 4,096. Up to this length a typical element is still 7.
MOST_VECTOR_LENGTH = 2**18
_LEAST_COHORT, _MOST_COHORT, _COHORT_BYTES = 5, 4096, 2**26


def cohort_rows(subjects: Array, row_bytes: int = 1) -> Array:
    """The first image of each subject, or of as many as a model should carry, evenly spread."""
    firsts = np.sort(np.unique(subjects, return_index=True)[1])
    if len(firsts) < _LEAST_COHORT:
        raise DistlbpError(
            f"Normalising needs a cohort of at least {_LEAST_COHORT} training subjects, and "
            f"should have hundreds; got {len(firsts)}."
        )
    kept = min(len(firsts), _MOST_COHORT, max(_LEAST_COHORT, _COHORT_BYTES // row_bytes))
    chosen: Array = firsts[np.arange(kept) * len(firsts) // kept]
    return chosen


class Scoring(Part):
    """Turns the rows that a method extracts into features, and names their comparator."""

    #: Whether `fit` looks at the training faces.
    learns: ClassVar[bool] = False
    #: From so many training subjects on, ``normalize=auto`` is adaptive S-norm.
    normalizes_from: ClassVar[float] = np.inf

    def check(self, method: "Method", subjects: Array) -> None:
        """Refuse training subjects from which nothing could be learnt, before any work."""

    def fit(self, method: "Method", learnt: xr.Dataset, training: Training) -> xr.Dataset:
        """Return what the scoring adds to what the method has learnt."""
        return xr.Dataset()

    def encode(self, method: "Method", learnt: xr.Dataset, rows: Array) -> Array:
        return rows

    @abstractmethod
    def comparator(self, method: "Method", learnt: xr.Dataset) -> Comparator: ...


class Cosine(Scoring):
    name = "cosine"

    def encode(self, method: "Method", learnt: xr.Dataset, rows: Array) -> Array:
        return unit_rows(method.vector_rows(learnt, rows))

    def comparator(self, method: "Method", learnt: xr.Dataset) -> InnerProduct:
        return cosine(method.row_length(learnt))


class Method(Part):
    """A recognition method. A subclass needs `extract`, and gives each field a default."""

    #: Named groups of parameters, chosen with ``preset=NAME``.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    #: By name, the parameters that other parts start from in this method.
    part_defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    unfit_scorings: ClassVar[tuple[str, ...]] = ("stumps",)

    preprocess: Preprocessing = "none"
    scoring: Scoring = Cosine()
    normalize: Literal["auto", "none", "z", "t", "s", "adaptive-s"] = "auto"

    def model_post_init(self, _: Any) -> None:
        if self.scoring.name in self.unfit_scorings:
            raise ValueError(f"scoring cannot be {self.scoring.name}, which needs other features")

    @abstractmethod
    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """One row for each face, which depends on that face alone. Unsigned rows are counts."""

    def learn(self, training: Training) -> xr.Dataset:
        """Return what `extract` needs, as numeric arrays and JSON attributes."""
        return xr.Dataset()

    @property
    def learns(self) -> bool:
        """Whether the training faces matter at all."""
        return self.learns_rows or self.scoring.learns or self.normalize not in ("auto", "none")

    @property
    def learns_rows(self) -> bool:
        """Whether `learn` looks at them."""
        return type(self).learn is not Method.learn

    def training_set(self, training: Training) -> Training:
        """The faces to learn from, where those are not just the training faces."""
        return training

    def row_weights(self, learnt: xr.Dataset) -> Array:
        """How much each element of a row counts; one number for all."""
        return np.ones(1)

    def vectors(self, learnt: xr.Dataset, rows: Array) -> Array:
        """Rows for inner products, in which the roots of counts do best."""
        if rows.dtype.kind != "u":
            return rows
        roots: Array = np.sqrt(rows * self.row_weights(learnt).astype(np.float32), dtype=np.float32)
        return roots

    def rows(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """`extract`, checked."""
        rows = np.asarray(self.extract(learnt, faces))
        is_table = rows.ndim == 2 and len(rows) == len(faces) and rows.dtype.kind in "iuf"
        if not (is_table and rows.size and (rows.dtype.kind != "f" or np.isfinite(rows).all())):
            raise DistlbpError(
                f"{self.name} gave {rows.dtype} of shape {rows.shape} for {len(faces)} face(s). "
                "It must give one row of finite numbers for each."
            )
        return rows

    def vector_rows(self, learnt: xr.Dataset, rows: Array) -> Array:
        """`vectors`, checked."""
        if rows.shape[1] > MOST_VECTOR_LENGTH:
            raise DistlbpError(
                f"{self.name} gives rows of {rows.shape[1]:,} numbers, and {self.scoring.name} "
                f"takes at most {MOST_VECTOR_LENGTH:,}. Use fewer regions or bins."
            )
        return self.vectors(learnt, rows)

    def row_length(self, learnt: xr.Dataset) -> int:
        return int(self.rows(learnt, FaceBlock.blank()).shape[1])

    def fit(self, training: Training, learnt: xr.Dataset | None = None) -> xr.Dataset:
        """Learn, unless `learnt` is given; then fit the scoring, and take any cohort."""
        self.scoring.check(self, training.subjects)
        is_wanted = (
            self.normalize != "auto" or len(set(training.subjects)) >= self.scoring.normalizes_from
        )
        if has_cohort := is_wanted and self.normalize != "none":
            cohort_rows(training.subjects)  # Refuse too few now.
        faces = self.training_set(training)
        # Threaded BLAS adds in another order, and workers have one thread each.
        with threadpool_limits(1, "blas"):
            learnt = self.learn(faces) if learnt is None else learnt
            added = self.scoring.fit(self, learnt, faces)
        if has_cohort:
            encode = partial(self.encode, learnt.merge(added))
            members = training.take(
                cohort_rows(training.subjects, encode(FaceBlock.blank()).nbytes)
            )
            rows = members.compute("cohort", members.map_blocks(encode))
            added = added.assign(cohort=(("cohort_face", "cohort_element"), rows))
        return learnt.merge(added).assign_attrs(scoring_variables=list(added))

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        rows = self.scoring.encode(self, learnt, self.rows(learnt, faces))
        if "cohort" not in learnt:
            return rows
        inner = self.scoring.comparator(self, learnt)
        return with_statistics(rows, learnt["cohort"].to_numpy(), inner, self.normalization)

    def comparator(self, learnt: xr.Dataset) -> Comparator:
        inner = self.scoring.comparator(self, learnt)
        return Normalized.of(inner, self.normalization) if "cohort" in learnt else inner

    @property
    def normalization(self) -> Normalization:
        """That of a model which has a cohort."""
        return (
            "adaptive-s" if self.normalize == "auto" or self.normalize == "none" else self.normalize
        )

    @property
    def parts(self) -> dict[str, Part]:
        return {slot: part for slot, part in self if isinstance(part, Part)}

    @property
    def parameters(self) -> dict[str, Any]:
        """Its own and its parts'. Parts and `normalize` are named only where unusual."""
        parameters = self.model_dump(
            exclude={*self.parts, *["normalize"] * (self.normalize == "auto")}
        )
        for slot, part in self.parts.items():
            if part.name != type(self).model_fields[slot].default.name:
                parameters[slot] = part.name
            parameters |= part.model_dump()
        return parameters

    def learns_like(self, other: "Method") -> bool:
        """Whether the two differ at most in their scoring and its normalisation."""
        return self == other.model_copy(
            update={"scoring": self.scoring, "normalize": self.normalize}
        )

    @property
    def spec(self) -> dict[str, Any]:
        """What a model stores of its method. A part that is not listed has revision 1."""
        spec = {
            "method": self.name,
            "revision": revision_of(type(self)),
            "parameters": self.parameters,
        }
        revisions = {slot: revision_of(type(part)) for slot, part in self.parts.items()}
        later = {slot: revision for slot, revision in revisions.items() if revision != 1}
        return spec | ({"part_revisions": later} if later else {})
