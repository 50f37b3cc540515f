"""A command imports only what it uses, and a small one starts no worker."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_RUN

import distlbp
from distlbp.cli.session import Cluster
from distlbp.runtime.deferred import deferred_cluster, start_deferred_cluster
from distlbp.runtime.progress import listening
from distlbp.runtime.tasks import current_client

WATCHED = """
import atexit, sys
from distlbp.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def imported(*arguments, status=0):
    command = [sys.executable, "-c", WATCHED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_a_mistake_is_found_without_the_libraries_that_compute(drawn, tmp_path):
    modules = imported("run", drawn, "--out", tmp_path, "--set", "lbp-chi2.grid=tall", status=2)
    assert "pandas" in modules
    assert not modules & {"cv2", "dask", "distributed", "matplotlib", "numba", "scipy", "zarr"}


def test_an_import_of_many_small_chunks_starts_no_worker(monkeypatch, tmp_path):
    monkeypatch.setattr("dask.system.CPU_COUNT", 2)  # The number of tasks follows the cores.
    count = 140_000
    np.save(tmp_path / "rows.npy", np.ones((count, 2), np.float32))
    images = pd.DataFrame({"path": np.arange(count).astype(str)})
    starts = []
    with deferred_cluster(lambda: starts.append(1)):
        features = distlbp.import_embeddings(tmp_path / "rows.npy", images, tmp_path / "f.zarr")
    assert features["feature"].data.numblocks[0] > 128
    assert not starts


@pytest.mark.slow
def test_a_small_run_stays_in_its_process_and_draws_its_report_once(drawn, tmp_path):
    run = "run", drawn, "--out", tmp_path, "--method", "lbp-chi2"
    first, again = imported(*run), imported(*run)
    assert "matplotlib" in first - again
    assert not first & {"cv2", "distributed", "sklearn"}


@pytest.mark.slow
def test_workers_that_start_in_the_middle_of_a_run_change_nothing(drawn, tmp_path):
    def run(out):
        methods = distlbp.run(drawn, tmp_path / out, settings=QUICK_RUN)["methods"]
        return {label: (method["models"], method["masks"]) for label, method in methods.items()}

    def call_up(event):
        if event.stage == "train mblbp-boost" and event.done:
            start_deferred_cluster()

    expected = run("threads")
    with Cluster({}).session([str(drawn)], [str(tmp_path / "both")]), listening(call_up):
        assert current_client() is None
        assert run("both") == expected
        assert current_client() is not None
    assert current_client() is None
