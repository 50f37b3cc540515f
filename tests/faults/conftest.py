import sys
from contextlib import closing
from pathlib import Path

import pytest
from faults.jobs import Job
from helpers import read_manifest
from hosts import site
from servers import s3, slurm

import distlbp

__all__ = ["s3", "site", "slurm"]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A manifest with just enough faces for three tasks in each of ingest, encode and match."""
    if sys.platform != "linux":
        pytest.skip("needs Linux, to limit the cores and the file size of processes")
    folder = tmp_path_factory.mktemp("source")
    manifest = Path(distlbp.write_drawn_faces(folder, subjects=96, images=6).url)
    table = read_manifest(manifest)
    table["split"] = ["train"] * 60 + ["test"] * 516
    table["path"] = [Path(path).relative_to(folder) for path in table["path"]]
    table.to_csv(manifest, index=False)
    return manifest


@pytest.fixture(scope="session")
def reference(source, tmp_path_factory):
    """The output of an undisturbed local run, which tests must leave as it is."""
    with closing(Job(source, tmp_path_factory.mktemp("reference"))) as job:
        job.run("--workers", 1).expect(0)
    return job.out


@pytest.fixture
def job(source, tmp_path):
    with closing(Job(source, tmp_path)) as job:
        yield job
