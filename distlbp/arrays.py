"""The array type used in annotations, and what NumPy lacks. Docstrings give shapes and dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def sorted_distinct(values: Array) -> Array:
    """As `numpy.unique`, which is many times slower for integers."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
