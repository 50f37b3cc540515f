"""Codes label each pixel by the pattern around it. Code a stack, or register your own.

A stack is a NumPy array, a Dask array or an xarray `DataArray` of grey images (..., y, x): integers
from 0 to 255, or floats from 0 to 1. The codes come in the same kind of array, lazy if it is, and
only for the positions where the operator fits.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import xarray as xr
from pydantic import Field, create_model

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.faces import as_rgb, grey_levels
from distlbp.kernels.histograms import code_counts, region_histograms
from distlbp.kernels.patterns import (
    MAX_CBP_THRESHOLD,
    cbp_bins,
    cbp_codes,
    lbp_codes,
    mblbp_codes,
    uniform_table,
)
from distlbp.parts import Part, validated
from distlbp.plugins import Registry, check_registration

if TYPE_CHECKING:
    import dask.array as da

__all__ = ["apply", "cbp", "lbp", "mblbp", "register"]

Stack = TypeVar("Stack", Array, "da.Array", xr.DataArray)
Function = TypeVar("Function", bound=Callable[..., Any])

#: Enough for ternary patterns of eight neighbours, and for filter banks of 14 bits.
MOST_BINS = 2**14


class Code(Part):
    """An operator that labels each pixel, and the histogram bin of each label."""

    #: Whether a code depends on nothing but the pixels under the operator.
    is_local: ClassVar[bool] = True
    #: Whether it takes RGB images, (images, height, width, 3), instead of grey ones.
    colour: ClassVar[bool] = False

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
        """How many pixels the operator spans. Refuses a scale too large for such images."""
        # A built-in code gives its shape for an empty stack, and then loads no kernel.
        count = 0 if self.name in CODES.built_in else 1
        images = np.zeros((count, *shape), np.uint8)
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
        # The border that a scale leaves uncoded is counted in an extra bin, which is dropped.
        uncoded = len(self.table)
        table = np.append(self.table, self.bins)
        summed = np.zeros((len(images), *grid, self.bins), np.uint32)
        for scale in scales:
            codes = self(images, scale)
            padded = np.full(images.shape[:3], uncoded, np.min_scalar_type(uncoded))
            rows, columns = _coded_region(padded.shape, codes.shape)
            padded[:, rows, columns] = codes
            summed += region_histograms(padded, grid, table)[..., :-1]
        return summed


class Lbp(Code):
    """Circular LBP of eight neighbours, with a bin for each uniform pattern and one for others."""

    name = "lbp"

    def __call__(self, images: Array, scale: int) -> Array:
        return lbp_codes(images, scale)

    @property
    def table(self) -> Array:
        return uniform_table()


class Mblbp(Code):
    """Multi-scale block LBP (Liao et al. 2007), with a bin for each of its 256 codes."""

    name = "mblbp"

    def __call__(self, images: Array, scale: int) -> Array:
        return mblbp_codes(images, [scale])[0]

    @property
    def table(self) -> Array:
        return np.arange(256)


class Cbp(Code):
    """Centralized binary patterns (Fu and Wei 2009).

    `points` is M of their equation 3, and `threshold` is C of equation 2.
    """

    name = "cbp"

    points: Literal[4, 6, 8, 10, 12] = 8
    threshold: Annotated[int, Field(ge=0, le=MAX_CBP_THRESHOLD)] = 4
    signed: bool = False

    def model_post_init(self, _: Any) -> None:
        # Every difference passes |x| ≥ 0, so all faces would look the same.
        self.require("threshold", self.threshold or self.signed, "above 0 unless signed")

    def __call__(self, images: Array, scale: int) -> Array:
        return cbp_codes(images, scale, **dict(self))

    @property
    def table(self) -> Array:
        return np.arange(cbp_bins(self.points))


class _FunctionCode(Code):
    """A user's function, whose output is checked since the kernels check no bounds."""

    is_local = False
    function: ClassVar[Any]
    labels: ClassVar[int]

    def __call__(self, images: Array, scale: int) -> Array:
        if self.colour:
            images = as_rgb(images)
        codes = np.asarray(self.function(images.copy(), scale, **dict(self)))
        if codes.dtype.kind not in "iub" or not _is_inner_part(images.shape, codes.shape):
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
    name: str, *, bins: int, colour: bool = False, revision: int | None = None
) -> Callable[[Function], Function]:
    """Make ``function(images, scale)`` a code that every method can use, as ``code=name``.

    It takes uint8 (n, h, w), and gives integers (n, h - 2m, w - 2m) from 0 to ``bins - 1``. `scale`
    is the method's radius, or each of its scales. Further arguments need defaults, and become
    parameters of the method. Editing the file or cell that registers it recomputes what it made,
    unless you number its `revision` yourself. With `colour`, the images are RGB, (n, h, w, 3).

    Examples
    --------
    >>> @register("rising", bins=2)
    ... def rising(images, scale, step=1):
    ...     return images[:, scale:, scale:] >= images[:, :-scale, :-scale].astype(int) + step
    >>> apply("rising", np.array([[0, 0, 0], [0, 5, 1]]), 1, step=2)
    array([[1, 0]], dtype=uint8)
    """
    check_registration(name, revision)
    check_type("bins", bins, Integral, "a whole number")
    check_type("colour", colour, bool, "True or False")
    if not 2 <= bins <= MOST_BINS:
        raise DistlbpError(f"A code has 2 to {MOST_BINS:,} bins; got {bins}.")

    def add(function: Function) -> Function:
        check_type("function", function, Callable, "callable")
        fields: dict[str, Any] = {}
        for parameter in list(inspect.signature(function).parameters.values())[2:]:
            if parameter.default is parameter.empty:
                raise DistlbpError(f"The code {name} needs a default for {parameter.name}.")
            fields[parameter.name] = (_parameter_type(parameter), parameter.default)
        code = create_model(name, __base__=_FunctionCode, __module__=function.__module__, **fields)
        code.function = staticmethod(function)
        code.labels = int(bins)
        code.colour = colour
        CODES.add(name, code, revision)
        return function

    return add


def apply(code: str, images: Stack, scale: int, **parameters: Any) -> Stack:
    """Apply the registered code of this name to images (..., y, x).

    A colour code takes (..., y, x, 3). `parameters` are the code's own, such as `threshold`.
    """
    return cast(Stack, _code_stack(images, validated(CODES[code], parameters, f"{code}."), scale))


def mblbp(images: Stack, scale: int = 3) -> Stack:
    """The multi-scale block LBP codes (Liao et al. 2007) of images (..., y, x).

    The result is uint8, and has ``scale - 1`` fewer rows and columns.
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
    return cast(Stack, _code_stack(images, Mblbp(), scale))


def lbp(images: Stack, scale: int = 1, *, uniform: bool = False) -> Stack:
    """The LBP codes of images (..., y, x), from eight neighbours at the radius `scale`.

    The result is uint8, and has ``2 * scale`` fewer rows and columns.
    A neighbour at least as bright as the centre gives 1. East is 1, then anticlockwise. `uniform`
    numbers the 58 uniform codes in rising order, and gives all others 58.

    Examples
    --------
    >>> lbp(np.array([[0, 0, 0], [0, 5, 9], [0, 0, 0]]))
    array([[1]], dtype=uint8)
    """
    return cast(Stack, _code_stack(images, Lbp(), scale, uniform_table() if uniform else None))


def cbp(
    images: Stack, scale: int = 1, *, points: int = 8, threshold: int = 4, signed: bool = False
) -> Stack:
    """The centralized binary patterns (Fu and Wei 2009) of images (..., y, x).

    `scale` is the radius, and the result has ``2 * scale`` fewer rows and columns.
    Bit m tests neighbour m minus the one opposite, and the highest bit the centre minus the mean.
    A difference x gives 1 if ``|x| >= threshold``, or with `signed` if ``x >= threshold``.

    Examples
    --------
    >>> cbp(np.array([[0, 0, 0], [9, 0, 0], [0, 0, 0]]), threshold=5)
    array([[1]], dtype=uint8)
    """
    return apply("cbp", images, scale, points=points, threshold=threshold, signed=signed)


def _code_stack(images: Any, code: Code, scale: int, table: Array | None = None) -> Any:
    """The codes of any kind of stack, in that kind of array, looked up in `table` if given."""
    check_type("scale", scale, Integral, "a whole number")
    if isinstance(images, xr.Dataset):
        raise DistlbpError('`images` must be an array, such as faces["image"]; got Dataset.')
    if isinstance(images, xr.DataArray):
        if {"y", "x"} <= set(images.dims) and not code.colour:
            images = images.transpose(..., "y", "x")
        codes = _code_stack(images.data, code, scale, table)
        if code.colour:
            images = images.isel({images.dims[-1]: 0}, drop=True)
        coded = images[..., *_coded_region(images.shape, codes.shape)]
        return xr.DataArray(codes, coded.coords, coded.dims, name=code.name)

    is_lazy = hasattr(images, "__dask_graph__")
    if not is_lazy:
        images = _as_pixels(images)
    _check_channels(code, images.shape)
    image_axes = 3 if code.colour else 2
    image_shape = images.shape[-image_axes:]
    example = code(np.zeros((1, *image_shape), np.uint8), scale)

    def code_block(block: Array) -> Array:
        flat = grey_levels(block).reshape(-1, *image_shape)
        codes = code(flat, scale) if len(flat) else example[:0]
        shaped = codes.reshape(*block.shape[:-image_axes], *example.shape[1:])
        return shaped if table is None else table[shaped]

    if not is_lazy:
        return code_block(images)
    whole = images.rechunk(dict.fromkeys(range(-image_axes, 0), -1))
    chunks = (*whole.chunks[:-image_axes], *example.shape[1:])
    meta = np.empty([0] * len(chunks), example.dtype)
    channel_axis = [whole.ndim - 1] if code.colour else []
    return whole.map_blocks(
        code_block, chunks=chunks, drop_axis=channel_axis, meta=meta, token=code.name
    )


def _check_channels(code: Code, shape: tuple[int, ...]) -> None:
    if code.colour:
        if len(shape) < 3 or shape[-1] != 3:
            raise DistlbpError(
                f"The code {code.name} takes RGB images (..., y, x, 3); got the shape {shape}."
            )
    elif len(shape) < 2 or (len(shape) > 3 and shape[-1] <= 4):
        raise DistlbpError(f"Codes take grey images (..., y, x); got the shape {shape}.")


def _as_pixels(images: Any) -> Array:
    needed = "`images` must be an array of numbers, with images of one size"
    try:
        pixels = np.asarray(images)
    except ValueError as error:
        raise DistlbpError(f"{needed}; got a ragged {type(images).__name__}.") from error
    if pixels.dtype.kind not in "biuf":
        raise DistlbpError(f"{needed}; got {type(images).__name__} of {pixels.dtype}.")
    return pixels


def _coded_region(images: tuple[int, ...], codes: tuple[int, ...]) -> list[slice]:
    """From the two shapes, the rows and the columns of the images that have codes."""
    sizes = zip(images[-2:], codes[-2:], strict=True)
    return [slice((whole - coded) // 2, (whole + coded) // 2) for whole, coded in sizes]


def _is_inner_part(images: tuple[int, ...], codes: tuple[int, ...]) -> bool:
    """Whether codes of this shape cover every image, less as many rows as columns."""
    if len(codes) != 3 or codes[0] != images[0] or 0 in codes:
        return False
    return 0 <= images[1] - codes[1] == images[2] - codes[2]


def _parameter_type(parameter: inspect.Parameter) -> Any:
    """Its annotation, or without a usable one the type of its default."""
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return type(parameter.default)
    return parameter.annotation
