"""The array type used in annotations. Docstrings give shapes and dtypes."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
