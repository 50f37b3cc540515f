"""What the estimators share: reading images, errors and seeds."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import grey_levels
from distlbp.learning.shares import BLOCK_ROWS, row_blocks
from distlbp.runtime.progress import unreported
from distlbp.runtime.reserve import on_threads
from distlbp.runtime.tasks import map_tasks, thread_count

Result = TypeVar("Result")

#: Fewer take less time than handing them to a thread does.
_FEWEST_IMAGES = 32


class EstimatorError(DistlbpError, ValueError):
    """Bad input or parameters, which scikit-learn expects to be a ValueError."""


@contextmanager
def value_errors() -> Iterator[None]:
    try:
        yield
    except DistlbpError as error:
        raise EstimatorError(str(error)) from error


def seed_from(random_state: Any) -> int:
    """A whole number is the seed itself, as on the command line."""
    generator = check_random_state(random_state)
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(generator.randint(2**31))


def blocks(array: Array) -> list[Array]:
    return [array[block] for block in row_blocks(len(array))]


def on_all_cores(function: Callable[[Array], Result], images: Array) -> list[Result]:
    """`function` of consecutive blocks. The images are in memory, so they stay off any cluster."""
    with on_threads(), unreported():
        size = min(BLOCK_ROWS, max(_FEWEST_IMAGES, -(-len(images) // thread_count())))
        if len(images) <= size:
            return [function(images)]
        return map_tasks("estimate", function, np.split(images, range(size, len(images), size)))


class ImageEstimator(BaseEstimator):  # type: ignore[misc]
    """Takes grey images (images, height, width), or one image in each row with `image_shape`."""

    image_shape: tuple[int, int] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _read_images(self, X: Any, *, reset: bool) -> Array:
        """Validate, and return uint8 (images, height, width). `reset` is true when fitting."""
        shape = self.image_shape if reset else self.image_shape_
        if not hasattr(X, "shape"):
            X = np.asarray(X)
        if len(X.shape) > 3:
            raise EstimatorError(
                f"Images must be grey, of shape (images, height, width); got {X.shape}. "
                "Convert colour to grey first."
            )
        if len(X.shape) == 3:
            if shape is not None and tuple(shape) != X.shape[1:]:
                raise EstimatorError(f"Expected images of shape {shape}; got {X.shape[1:]}.")
            shape, X = X.shape[1:], np.reshape(X, (len(X), math.prod(X.shape[1:])))
        images = as_images(validate_data(self, X, reset=reset), shape)
        if reset:
            self.image_shape_: tuple[int, ...] = images.shape[1:]
        return images


def as_images(rows: Array, shape: tuple[int, ...] | None) -> Array:
    """Turn rows of pixels into a uint8 stack. The dtype alone sets the scale, never the batch."""
    if shape is None or np.shape(shape) != (2,) or math.prod(shape) != rows.shape[1]:
        raise EstimatorError(
            f"Rows of {rows.shape[1]:,} pixels need a matching image_shape=(height, width); got "
            f"{shape}. Or pass an array of shape (images, height, width)."
        )
    with value_errors():
        return np.concatenate([grey_levels(part) for part in blocks(rows)]).reshape(-1, *shape)
