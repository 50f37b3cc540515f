"""What `run`, `evaluate` and `clean` may move or delete."""

import shutil

import numpy as np
import pandas as pd
import pytest

import distlbp
from distlbp import DistlbpError
from distlbp.experiment.status import STATUS


def files(folder):
    """All but the records of attempts, to which a refused run adds one."""
    paths = [path for path in folder.rglob("*") if path.is_file() and STATUS not in path.parts]
    return {path: path.read_bytes() for path in paths}


def run(source, out, label="a", **options):
    settings = {"grid": 2} | options
    return distlbp.run(source, out, methods=f"{label}=lbp-chi2", settings=settings, intervals=False)


@pytest.fixture(scope="module")
def finished(faces, tmp_path_factory):
    """The folder of a run whose faces lie elsewhere."""
    folder = tmp_path_factory.mktemp("finished")
    run(faces, folder)
    return folder


@pytest.fixture(params=["recorded", "of a release that kept no record"])
def out(request, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "out")
    if request.param != "recorded":
        (folder / ".distlbp-stores").unlink(missing_ok=True)
    return folder


def test_evaluate_leaves_a_runs_folder_alone(out):
    before = files(out)
    with pytest.raises(DistlbpError, match="holds the results of a run"):
        distlbp.evaluate(out / "a/scores.zarr", out=out)
    assert distlbp.clean(out) == []
    assert files(out) == before


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_a_users_results_beside_a_faces_store_stay(name, faces, tmp_path):
    shutil.copytree(faces, tmp_path / "faces.zarr")
    (tmp_path / name).write_text('"mine"')
    before = files(tmp_path)
    with pytest.raises(DistlbpError, match=f"{name} was not written by distlbp"):
        run(tmp_path / "faces.zarr", tmp_path)
    assert files(tmp_path) == before


def test_clean_deletes_only_what_runs_wrote(out, faces):
    dated = "previous/20200101T000000.000000Z"
    shutil.copytree(faces, out / "faces.zarr")
    shutil.copytree(out / "a/model.zarr", out / f"{dated}-model.zarr")
    shutil.copytree(out / "a/model.zarr", out / "a/fold-1/model.zarr")
    (out / f"{dated}-results.json").write_text('{"mine": 1}')
    (out / f"{dated}-report.html").write_text("mine")
    mine = files(out / "faces.zarr") | files(out / "previous") | files(out / "a/fold-1")
    run(faces, out, "b")
    deleted = distlbp.clean(out)
    assert str(out / "a/model.zarr") in deleted
    assert len(deleted) == 5
    assert mine.items() <= files(out).items()


def test_a_store_that_a_user_wrote_over_a_runs_is_the_users(finished, faces, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    run(faces, out, "b")
    distlbp.train(faces, out / "a/model.zarr", "lbp-chi2", {"grid": 3})
    before = files(out / "a/model.zarr")
    distlbp.clean(out)
    with pytest.raises(DistlbpError, match=r"model.zarr was not written by a run"):
        run(faces, out)
    assert files(out / "a/model.zarr") == before


def test_a_users_other_faces_are_not_replaced(faces, drawn, tmp_path):
    before = files(shutil.copytree(faces, tmp_path / "faces.zarr"))
    with pytest.raises(DistlbpError, match=r"faces.zarr was not written by a run"):
        run(drawn.parent / "images", tmp_path)
    with pytest.raises(DistlbpError, match=r"faces.zarr was not written by a run"):
        distlbp.run(drawn, tmp_path, methods="lbp-chi2", noise=3)
    assert files(tmp_path) == before
    run(drawn, tmp_path)  # The same images: the store is used, and stays the user's.
    run(faces, tmp_path)
    assert distlbp.clean(tmp_path) == []


def test_damaged_results_are_written_again(out, faces):
    (out / "results.json").write_bytes((out / "results.json").read_bytes()[:100])
    if (out / ".distlbp-stores").exists():
        assert "a" in run(faces, out)["methods"]
    else:  # Nothing says any longer whose the stores are.
        assert "b" in run(faces, out, "b")["methods"]
        assert (out / "a/model.zarr").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: distlbp.run(np.zeros((2, 20, 20)), 3), "`out` must be a path"),
        (lambda out: distlbp.run(pd.DataFrame(), out, models=["a"]), "models must be"),
        (lambda out: distlbp.run(out, out, method="gabor"), "method is unknown"),
        (lambda out: distlbp.run(out, out, far=[0.1]), "`far` must be"),
        (lambda out: distlbp.clean(None), "`folder` must be a path"),
        (lambda out: distlbp.clean(out, dry_run="no"), "`dry_run` must be"),
    ],
)
def test_a_wrong_type_of_argument_is_explained(call, message, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        call(tmp_path / "out")
