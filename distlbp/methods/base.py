"""What a method is, and how it hands its rows to a scoring."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock, Preprocessing
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import InnerProduct, cosine, unit_rows
from distlbp.methods.training import Training
from distlbp.parts import Part
from distlbp.plugins import revision_of

#: Vectors are rounded to integers of norm 4,096. Up to this length a typical element is still 7.
MOST_VECTOR_LENGTH = 2**18


class Scoring(Part):
    """Turns the rows that a method extracts into features, and names their comparator."""

    #: Whether `fit` looks at the training faces.
    learns: ClassVar[bool] = False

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
        return type(self).learn is not Method.learn or self.scoring.learns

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
        """Learn, unless `learnt` is given, and then fit the scoring."""
        self.scoring.check(self, training.subjects)
        training = self.training_set(training)
        # Threaded BLAS adds in another order, and workers have one thread each.
        with threadpool_limits(1, "blas"):
            learnt = self.learn(training) if learnt is None else learnt
            added = self.scoring.fit(self, learnt, training)
        return learnt.merge(added).assign_attrs(scoring_variables=list(added))

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        return self.scoring.encode(self, learnt, self.rows(learnt, faces))

    def comparator(self, learnt: xr.Dataset) -> Comparator:
        return self.scoring.comparator(self, learnt)

    @property
    def parts(self) -> dict[str, Part]:
        return {slot: part for slot, part in self if isinstance(part, Part)}

    @property
    def parameters(self) -> dict[str, Any]:
        """Its own and its parts'. A part is named only if it is not the method's usual one."""
        parameters = self.model_dump(exclude=set(self.parts))
        for slot, part in self.parts.items():
            if part.name != type(self).model_fields[slot].default.name:
                parameters[slot] = part.name
            parameters |= part.model_dump()
        return parameters

    def learns_like(self, other: "Method") -> bool:
        """Whether the two differ at most in their scoring."""
        return self == other.model_copy(update={"scoring": self.scoring})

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
