"""Labels, trained models, sweeps and seeds in one run."""

import inspect
import json
import shlex
import threading

import numpy as np
import pytest
import xarray as xr
from helpers import QUICK_BOOST, counting_tasks

import distlbp
from distlbp import DistlbpError
from distlbp.runtime.progress import listening, report, run_concurrently

SMALL = {"size": (48, 40), "grid": 3}


def figures(results, label):
    return results["methods"][label]["masks"]["all"]


@pytest.mark.slow
def test_labels_hold_two_scorings_of_one_boosting(faces, tmp_path):
    methods, settings = (
        ["mblbp-boost", "JB=mblbp-boost"],
        QUICK_BOOST | {"jb.scoring": "joint-bayes"},
    )
    with counting_tasks() as tasks:
        results = distlbp.run(faces, tmp_path / "both", methods=methods, settings=settings)
    assert tasks["train mblbp-boost"] == QUICK_BOOST["stumps"]
    assert results["comparisons"][0]["methods"] == ["mblbp-boost", "JB"]
    assert results["methods"]["JB"]["parameters"]["scoring"] == "joint-bayes"
    alone = distlbp.train(faces, tmp_path / "m", settings=QUICK_BOOST | {"scoring": "joint-bayes"})
    assert distlbp.open_dataset(tmp_path / "both/JB/model.zarr").identical(alone)


def test_a_model_from_other_faces_is_tested_and_its_own_people_are_refused(faces, tmp_path):
    model = distlbp.train(faces, tmp_path / "model.zarr", "cbp-lpp", SMALL)
    results = distlbp.run(faces, tmp_path / "out", models={"given": model})
    here = distlbp.run(faces, tmp_path / "here", methods="cbp-lpp", settings=SMALL)
    assert list(results["methods"]) == ["given"]
    assert figures(results, "given") == figures(here, "cbp-lpp")
    assert "LPP keeps" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(DistlbpError, match=r"given was trained on .* 2 test subjects"):
        distlbp.run(faces, tmp_path / "out", models={"given": model}, protocol="holdout")


@pytest.mark.slow
def test_a_sweep_over_seeds_gives_means_and_deviations_of_single_runs(command, drawn, tmp_path):
    source, out = drawn.parent / "images", tmp_path / "out"
    options = "--method", "lbp-chi2", "--set", "grid=3", "--no-intervals"
    sweep = "--sweep", "lbp-chi2.radius=1;3", "--seed", 0, "--seed", 5
    assert "±" in command("run", source, "--out", out, *options, *sweep)
    results = json.loads((out / "results.json").read_text())
    assert list(results["methods"]) == ["lbp-chi2@radius=1", "lbp-chi2@radius=3"]
    swept = results["methods"]["lbp-chi2@radius=3"]
    assert swept["sweep"] == {"label": "lbp-chi2", "values": {"radius": 3}}
    settings = {"grid": 3, "radius": 3}
    single = distlbp.run(source, tmp_path / "one", methods="lbp-chi2", settings=settings, seed=5)
    rates = [each["masks"]["all"]["eer"] for each in swept["seeds"]]
    assert rates[0] != rates[1] == figures(single, "lbp-chi2")["eer"]
    assert swept["masks"]["all"]["eer"] == pytest.approx(np.mean(rates))
    assert swept["masks"]["all"]["deviations"]["eer"] == pytest.approx(np.std(rates, ddof=1))
    assert xr.open_zarr(out / "lbp-chi2@radius=3/seed-5/scores.zarr")["score"].shape == (36, 36)

    with counting_tasks() as tasks:
        command(*shlex.split(results["run"]["command"])[1:])
    assert not {"ingest", "encode", "match"} & {stage.split()[0] for stage in tasks}
    assert not (out / "previous").exists()
    assert distlbp.clean(out, dry_run=True) == []


def test_seeds_that_change_nothing_are_computed_once(faces, tmp_path):
    with counting_tasks() as tasks:
        results = distlbp.run(faces, tmp_path, methods="lbp-chi2", settings=SMALL, seed=range(3))
    assert tasks["encode lbp-chi2"] == tasks["match lbp-chi2"] == 1
    assert figures(results, "lbp-chi2")["deviations"]["eer"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["a=gabor", "A=lbp-chi2"]}, "Two contenders are labelled a"),
        ({"methods": ["a=b=gabor"]}, "only in brackets"),
        ({"methods": ["a=gabor"], "settings": {"gabor.step": 4}}, "methods to train are a"),
        ({"methods": "gabor", "sweeps": {"step": "4;4"}}, "Two contenders"),
        ({"methods": "gabor", "sweeps": {"step": "4;0"}}, "gabor.step must be"),
        ({"methods": "gabor", "sweeps": {"step": range(40), "size": range(40)}}, "1,000 variants"),
        ({"methods": []}, "at least one method"),
        ({"seed": -1}, "seed must be"),
        ({"plugins": "missing.py"}, "Cannot load the plug-in missing.py"),
    ],
)
def test_slips_are_refused_before_anything_is_written(options, message, faces, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(faces, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_help_lists_the_options_of_run(command):
    parameters = inspect.signature(distlbp.run).parameters
    assert (parameters["folds"].default, parameters["store_scores"].default) == (10, True)
    assert "\nfolds : as ``--folds K``" in distlbp.run.__doc__
    assert "--folds K" in command("run", "--help")


def test_jobs_side_by_side_report_here_and_stop_together():
    meeting, threads, ended = threading.Barrier(2), set(), []

    def failing():
        meeting.wait(10)
        raise DistlbpError("failed")

    def endless():
        try:
            report("work", 0, 1)
            meeting.wait(10)
            while not ended:
                report("work", 0, 1)
        finally:
            ended.append(True)

    listener = listening(lambda _: threads.add(threading.current_thread()))
    with listener, pytest.raises(DistlbpError, match="failed"):
        run_concurrently([failing, endless], 2)
    assert (threads, ended) == ({threading.current_thread()}, [True])
