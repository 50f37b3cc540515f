from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of real faces and sample files beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "format-samples").is_dir():
        pytest.skip("needs the real faces and sample files in ../shared")
    return folder
