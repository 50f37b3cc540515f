"""What both the tests and the examples in the package's docstrings use."""

import numpy as np
import pytest
import xarray as xr

import distlbp


@pytest.fixture
def registries(monkeypatch):
    """Forget the parts that a test registers."""
    from distlbp.comparators import COMPARATORS
    from distlbp.methods import CODES, METHODS, SCORINGS

    for registry in (CODES, COMPARATORS, METHODS, SCORINGS):
        monkeypatch.setattr(registry, "parts", dict(registry.parts))


@pytest.fixture(autouse=True)
def _doctest_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("registries")
        names = {"np": np, "xr": xr, "distlbp": distlbp}
        names["tmp_path"] = request.getfixturevalue("tmp_path")
        request.getfixturevalue("doctest_namespace").update(names)
