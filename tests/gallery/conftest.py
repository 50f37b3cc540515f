import itertools
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from servers import s3  # noqa: F401

import distlbp
from distlbp.runtime import tasks


@pytest.fixture
def imported(tmp_path):
    """Makes a features store of vectors. Paths are ``SUBJECT/NUMBER``, and never repeat."""
    numbers = itertools.count()

    def make(vectors, subjects, name="net", **columns):
        stem = tmp_path / f"import-{next(numbers)}"
        paths = [f"{subject}/{next(numbers)}" for subject in subjects]
        pd.DataFrame({"path": paths, "subject": subjects, **columns}).to_csv(stem, index=False)
        np.save(f"{stem}.npy", vectors)
        return distlbp.import_embeddings(f"{stem}.npy", stem, f"{stem}.zarr", name=name)

    return make


@pytest.fixture
def people(imported, rng):
    """Makes features of `images` noisy pictures each of the people with these numbers."""
    centres = rng.normal(size=(5000, 24))

    def make(numbers, images=1, **options):
        numbers = np.repeat(numbers, images)
        vectors = centres[numbers] + 0.15 * rng.normal(size=(len(numbers), 24))
        return imported(vectors, [f"person-{number:04}" for number in numbers], **options)

    return make


@pytest.fixture
def gallery(tmp_path):
    with distlbp.Gallery(tmp_path / "place" / "gallery.zarr") as opened:
        yield opened


@pytest.fixture
def small_machine(monkeypatch):
    """Inside it, memory suffices for shards of 20 rows of this length, and for keeping none."""

    @contextmanager
    def for_rows_of(length):
        with monkeypatch.context() as patch:
            memory = tasks.thread_count() * 8 * 20 * length * 8
            patch.setattr(tasks, "usable_memory", lambda: memory)
            yield

    return for_rows_of


@pytest.fixture(scope="session")
def model(faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.zarr"
    distlbp.train(faces, path, "lbp-chi2")
    return path
