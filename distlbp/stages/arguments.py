"""Checks the types of users' arguments. A name means the same in every function that takes it."""

import os
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.stages.model import Model
from distlbp.stores.samples import Samples
from distlbp.stores.store import Store

_NONE = type(None)
_PATH = (str, os.PathLike, Location)
_STORED = (*_PATH, xr.Dataset, Store)
_IMAGES = "a path, a table of paths, or a Dataset of faces or features"
_FLAG = (Integral, np.bool_, _NONE), "True or False"

#: For each argument, its types and how a message describes them.
_EXPECTED: dict[str, tuple[tuple[type, ...], str]] = {
    "path": (_PATH, "a path or a URL"),
    "first": (_PATH, "the path of a photo"),
    "second": (_PATH, "the path of a photo"),
    "model": ((*_STORED, Model), "a model's path, or the Dataset that `train` returned"),
    "faces": ((*_STORED, Samples), "a faces store's path, or the Dataset that `ingest` returned"),
    "source": ((*_STORED, pd.DataFrame), _IMAGES),
    "strangers": ((*_STORED, pd.DataFrame, _NONE), _IMAGES),
    "detector": ((*_PATH, _NONE), "the path of a detector's weights"),
    "subject": ((str, _NONE), "a name, as text"),
    "pattern": ((str, _NONE), "text, such as '{subject}/*'"),
    "where": ((str, _NONE), "a rule, as text, such as \"split == 'test'\""),
    "top": ((Integral,), "a whole number"),
    "fpir": ((Real,), "a number, such as 0.01"),
    "detect": _FLAG,
    "assume_aligned": _FLAG,
    "skip_unreadable": _FLAG,
    "all_faces": _FLAG,
}


def check_types(**arguments: Any) -> None:
    """Refuse an argument of the wrong type, with a message that names it and the right type."""
    for name, value in arguments.items():
        types, description = _EXPECTED[name]
        if not isinstance(value, types):
            raise DistlbpError(f"`{name}` is {description}; got {type(value).__name__}.")
