"""Codes label each pixel by the pattern around it. Code a stack, or register your own.

A stack is a NumPy array, a Dask array or an xarray `DataArray` of grey images (..., y, x): integers
from 0 to 255, or floats from 0 to 1. The codes come in the same kind of array, lazy if it is, and
only for the positions where the operator fits.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import xarray as xr
from pydantic import Field, create_model

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import grey_levels
from distlbp.kernels.cbp import MOST_THRESHOLD, cbp_bins, cbp_codes
from distlbp.kernels.circular import lbp_codes, uniform_table
from distlbp.kernels.histograms import code_counts, region_histograms
from distlbp.kernels.mblbp import mblbp_codes
from distlbp.parts import Part, validated
from distlbp.plugins import Registry

if TYPE_CHECKING:
    import dask.array as da

__all__ = ["apply", "cbp", "lbp", "mblbp", "register"]

Stack = TypeVar("Stack", Array, "da.Array", xr.DataArray)
Function = TypeVar("Function", bound=Callable[..., Any])

#: Enough for ternary patterns of eight neighbours, and for filter banks of 14 bits.
MOST_BINS = 2**14


class Code(Part):
    #: Whether a code depends on nothing but the pixels under the operator.
    is_local: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, images: Array, scale: int) -> Array:
        """Unsigned codes (images, rows, columns) of uint8 images, each under ``len(table)``."""

    @property
    @abstractmethod
    def table(self) -> Array:
        """The histogram bin of each code."""

    @property
    def bins(self) -> int:
        return int(self.table.max()) + 1

    def side(self, scale: int, shape: tuple[int, ...]) -> int:
        """The pixels that the operator spans. Refuses a scale that cannot code such images."""
        # A built-in code knows its shape without an image, and then loads no kernel.
        images = np.zeros((int(self.name not in CODES.built_in), *shape), np.uint8)
        return shape[0] - int(self(images, scale).shape[1]) + 1

    def counts(self, images: Array, scales: tuple[int, ...]) -> Array:
        """How often each code occurs in each image: int64 (images, scales, codes)."""
        return np.stack([code_counts(self(images, s), len(self.table)) for s in scales], axis=1)

    def histograms(self, images: Array, scale: int, grid: tuple[int, int]) -> Array:
        """uint16 (images, *grid, bins), in regions that divide the coded pixels."""
        return region_histograms(self(images, scale), grid, self.table)

    def summed_histograms(
        self, images: Array, scales: tuple[int, ...], grid: tuple[int, int]
    ) -> Array:
        """uint32 (images, *grid, bins), summed over the scales (Fu and Wei 2009, equation 4).

        The regions divide the image, so a pixel lies in the same one at every scale.
        """
        if not len(scales):
            raise DistlbpError("Summed histograms need at least one radius; got none.")
        uncoded, table = len(self.table), np.append(self.table, self.bins)
        summed = np.zeros((len(images), *grid, self.bins), np.uint32)
        for scale in scales:
            codes = self(images, scale)
            in_place = np.full(images.shape, uncoded, np.min_scalar_type(uncoded))
            in_place[:, *map(_centred, images.shape[1:], codes.shape[1:])] = codes
            summed += region_histograms(in_place, grid, table)[..., :-1]
        return summed


class Lbp(Code):
    name = "lbp"

    def __call__(self, images: Array, scale: int) -> Array:
        return lbp_codes(images, scale)

    @property
    def table(self) -> Array:
        return uniform_table()


class Mblbp(Code):
    name = "mblbp"

    def __call__(self, images: Array, scale: int) -> Array:
        return mblbp_codes(images, [scale])[0]

    @property
    def table(self) -> Array:
        return np.arange(256)


class Cbp(Code):
    """`points` is M of equation 3, and `threshold` C of equation 2."""

    name = "cbp"

    points: Literal[4, 6, 8, 10, 12] = 8
    threshold: Annotated[int, Field(ge=0, le=MOST_THRESHOLD)] = 4
    signed: bool = False

    def model_post_init(self, _: Any) -> None:
        # Every difference passes |x| ≥ 0, so all faces would look the same.
        self.require("threshold", self.threshold or self.signed, "above 0 unless signed")

    def __call__(self, images: Array, scale: int) -> Array:
        return cbp_codes(images, scale, **dict(self))

    @property
    def table(self) -> Array:
        return np.arange(cbp_bins(self.points))


class _Registered(Code):
    """A user's function, whose output is checked since the kernels check no bounds."""

    is_local = False
    function: ClassVar[Any]
    labels: ClassVar[int]

    def __call__(self, images: Array, scale: int) -> Array:
        codes = np.asarray(self.function(images.copy(), scale, **dict(self)))
        lost = np.subtract(images.shape, codes.shape) if codes.ndim == 3 else (1, 0, 0)
        if (
            codes.dtype.kind not in "iub"
            or lost[0]
            or not 0 <= lost[1] == lost[2]
            or not codes.size
        ):
            raise DistlbpError(
                f"The code {self.name} gave {codes.dtype} of shape {codes.shape} for images of "
                f"shape {images.shape} at scale {scale}. It must give integers for each image, "
                "and leave out as many rows as columns, but not all."
            )
        if codes.min() < 0 or codes.max() >= self.labels:
            raise DistlbpError(
                f"The code {self.name} gave values from {codes.min()} to {codes.max()}, but its "
                f"{self.labels:,} bins hold 0 to {self.labels - 1:,}."
            )
        return codes.astype(np.min_scalar_type(self.labels - 1), copy=False)

    @property
    def table(self) -> Array:
        return np.arange(self.labels)


CODES: Registry[Code] = Registry("code", Lbp, Mblbp, Cbp)


def register(
    name: str, *, bins: int, revision: int | None = None
) -> Callable[[Function], Function]:
    """Make ``function(images, scale)`` a code that every method can use, as ``code=name``.

    It takes uint8 (n, h, w), and gives integers (n, h - 2m, w - 2m) from 0 to ``bins - 1``. `scale`
    is the method's radius, or each of its scales. Further arguments need defaults, and become
    parameters of the method. Editing the function, or what it uses, recomputes what it made,
    unless you number its `revision` yourself.

    Examples
    --------
    >>> @register("rising", bins=2)
    ... def rising(images, scale, step=1):
    ...     return images[:, scale:, scale:] >= images[:, :-scale, :-scale].astype(int) + step
    >>> apply("rising", np.array([[0, 0, 0], [0, 5, 1]]), 1, step=2)
    array([[1, 0]], dtype=uint8)
    """
    if not 2 <= bins <= MOST_BINS:
        raise DistlbpError(f"A code has 2 to {MOST_BINS:,} bins; got {bins}.")

    def add(function: Function) -> Function:
        further = list(inspect.signature(function).parameters.values())[2:]
        if lacking := [each.name for each in further if each.default is each.empty]:
            raise DistlbpError(f"The code {name} needs a default for {lacking[0]}.")
        fields: dict[str, Any] = {each.name: (_hint(each), each.default) for each in further}
        code = create_model(name, __base__=_Registered, __module__=function.__module__, **fields)
        code.function, code.labels = staticmethod(function), bins
        CODES.add(name, code, revision)
        return function

    return add


def apply(code: str, images: Stack, scale: int, **parameters: Any) -> Stack:
    """Code a stack with any registered code."""
    return cast(Stack, _coded(images, validated(CODES[code], parameters, f"{code}."), scale))


def mblbp(images: Stack, scale: int = 3) -> Stack:
    """Multi-scale block LBP (Liao et al. 2007): uint8, with ``scale - 1`` fewer rows and columns.

    `scale` is the side of the whole filter, a multiple of 3. A block whose sum is at least the
    centre's gives 1. North-west is 128, then clockwise.

    Examples
    --------
    >>> mblbp(np.array([[9, 0, 0], [7, 5, 0], [0, 0, 0]]))
    array([[129]], dtype=uint8)
    >>> import dask.array as da
    >>> mblbp(da.zeros((1000, 64, 64), dtype="uint8", chunks=(100, 64, 64)), scale=9).chunksize
    (100, 56, 56)
    """
    return cast(Stack, _coded(images, Mblbp(), scale))


def lbp(images: Stack, scale: int = 1, *, uniform: bool = False) -> Stack:
    """LBP of eight neighbours at the radius `scale`: uint8, with ``2 * scale`` fewer of each.

    A neighbour at least as bright as the centre gives 1. East is 1, then anticlockwise. `uniform`
    numbers the 58 uniform codes in rising order, and gives all others 58.

    Examples
    --------
    >>> lbp(np.array([[0, 0, 0], [0, 5, 9], [0, 0, 0]]))
    array([[1]], dtype=uint8)
    """
    return cast(Stack, _coded(images, Lbp(), scale, uniform_table() if uniform else None))


def cbp(
    images: Stack, scale: int = 1, *, points: int = 8, threshold: int = 4, signed: bool = False
) -> Stack:
    """Centralized binary patterns (Fu and Wei 2009) at the radius `scale`, shaped as `lbp`'s.

    Bit m tests neighbour m minus the one opposite, and the highest bit the centre minus the mean.
    A difference x gives 1 if ``|x| >= threshold``, or with `signed` if ``x >= threshold``.

    Examples
    --------
    >>> cbp(np.array([[0, 0, 0], [9, 0, 0], [0, 0, 0]]), threshold=5)
    array([[1]], dtype=uint8)
    """
    return apply("cbp", images, scale, points=points, threshold=threshold, signed=signed)


def _coded(images: Any, code: Code, scale: int, table: Array | None = None) -> Any:
    if isinstance(images, xr.DataArray):
        images = images.transpose(..., "y", "x") if {"y", "x"} <= set(images.dims) else images
        codes = _coded(images.data, code, scale, table)
        kept = images[..., *map(_centred, images.shape[-2:], codes.shape[-2:])]
        return xr.DataArray(codes, kept.coords, kept.dims, name=code.name)
    is_lazy = hasattr(images, "__dask_graph__")
    images = images if is_lazy else np.asarray(images)
    if images.ndim < 2 or (images.ndim > 3 and images.shape[-1] <= 4):
        raise DistlbpError(f"Codes take grey images (..., y, x); got the shape {images.shape}.")
    example = code(np.zeros((1, *images.shape[-2:]), np.uint8), scale)

    def code_block(block: Array) -> Array:
        flat = grey_levels(block).reshape(-1, *block.shape[-2:])
        codes = code(flat, scale) if len(flat) else example[:0]
        shaped = codes.reshape(*block.shape[:-2], *example.shape[1:])
        return shaped if table is None else table[shaped]

    if not is_lazy:
        return code_block(images)
    whole = images.rechunk({-2: -1, -1: -1})
    chunks, meta = (
        (*whole.chunks[:-2], *example.shape[1:]),
        np.empty([0] * whole.ndim, example.dtype),
    )
    return whole.map_blocks(code_block, chunks=chunks, meta=meta, token=code.name)


def _centred(length: int, kept: int) -> slice:
    return slice((length - kept) // 2, (length + kept) // 2)


def _hint(parameter: inspect.Parameter) -> Any:
    """An unannotated parameter takes values of its default's type."""
    is_annotated = (
        not isinstance(parameter.annotation, str) and parameter.annotation is not parameter.empty
    )
    return parameter.annotation if is_annotated else type(parameter.default)
