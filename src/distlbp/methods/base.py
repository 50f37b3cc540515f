"""What a method is: `fit`, `encode` and a comparator."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock, Preprocessing
from distlbp.kernels.comparator import Comparator
from distlbp.methods.training import Training

#: Views are cut from crops about 200 pixels high, so larger ones only cost memory.
MOST_IMAGE_SIDE = 512


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A recognition method. Its fields are the parameters that `--set` reaches."""

    name: ClassVar[str]
    #: Raise this when the same parameters would give other results, so that stores recompute.
    revision: ClassVar[int]
    #: Earlier revisions whose models still open, each with the parameters that make this class
    #: encode as that revision did.
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {}
    #: Named groups of parameters, chosen with ``preset=NAME``.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    preprocess: Preprocessing = "none"

    @property
    def learns(self) -> bool:
        """Whether `fit` looks at the training faces at all."""
        return True

    @abstractmethod
    def fit(self, training: Training) -> xr.Dataset:
        """Return all that was learnt, as numeric arrays and JSON attributes."""

    @abstractmethod
    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """Return one fixed-length row for each face, which depends on that face alone."""

    @abstractmethod
    def comparator(self, learnt: xr.Dataset) -> Comparator: ...

    @property
    def parameters(self) -> dict[str, Any]:
        return asdict(self)

    def require(self, parameter: str, holds: bool, needed: str) -> None:
        """Refuse an impossible parameter by name; for `__post_init__`."""
        if not holds:
            raise DistlbpError(
                f"{self.name}.{parameter} must be {needed}; got {getattr(self, parameter)!r}."
            )

    def require_range(self, parameter: str, least: float, most: float) -> None:
        """Refuse a number, or any number of a tuple, outside the range. So is an empty tuple."""
        value = getattr(self, parameter)
        values = value if isinstance(value, tuple) else (value,)
        holds = bool(values) and all(least <= each <= most for each in values)
        self.require(parameter, holds, f"from {least:,} to {most:,}")
