import json
import os
import shlex
import shutil
import sys
from collections import namedtuple

import numpy as np
import pytest
import xarray as xr
from helpers import QUICK_RUN, counting_tasks, read_manifest, save_manifest

import distlbp
from distlbp import DistlbpError
from distlbp.experiment.contenders import make_contenders
from distlbp.experiment.settings import RunOptions, read_config
from distlbp.experiment.status import STATUS
from distlbp.stores.samples import INSPECTION_COLUMNS

CHI2 = {"methods": ["lbp-chi2"]}


def counts(results, mask="all"):
    found = results["methods"]["lbp-chi2"]["masks"][mask]
    return found["genuine"], found["impostor"]


def test_a_run_writes_its_outputs_and_a_new_mask_recomputes_no_store(drawn, tmp_path):
    results = distlbp.run(drawn, tmp_path, settings=QUICK_RUN)
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert "mblbp-boost" in (tmp_path / "report.html").read_text()
    assert results["comparisons"][0]["methods"] == ["mblbp-boost", "lbp-chi2"]
    assert "synthetic" in results["protocol"]["notes"][0]
    for method in results["methods"]:
        assert xr.open_zarr(tmp_path / method / "model.zarr").attrs["method"] == method
        assert xr.open_zarr(tmp_path / method / "scores.zarr")["score"].shape == (36, 36)

    distlbp.run(drawn, tmp_path, settings=QUICK_RUN)
    assert not (tmp_path / "previous").exists()
    with counting_tasks() as tasks:
        distlbp.run(drawn, tmp_path, settings=QUICK_RUN, masks={"m": "query.session == 1"})
    assert {stage.split()[0] for stage in tasks} == {"hash", "check", "evaluate"}
    (earlier,) = (tmp_path / "previous").glob("*results.json")
    assert list(json.loads(earlier.read_text())["methods"]["lbp-chi2"]["masks"]) == ["all"]


@pytest.mark.slow
def test_the_default_methods_keep_their_accuracy_on_yale_b(shared, tmp_path):
    methods = ["mblbp-boost", "highdim-lbp", "lbp-chi2"]
    results = distlbp.run(shared / "faces/yale-b/manifest.csv", tmp_path, methods=methods)
    rates = [results["methods"][name]["masks"]["all"]["vr_at_far"]["0.001"] for name in methods]
    assert (np.array(rates) > [0.4, 0.5, 0.09]).all(), rates


@pytest.mark.slow
def test_unstored_scores_give_the_same_figures(faces, tmp_path):
    options = {
        "settings": QUICK_RUN,
        "masks": {"m": "query.session < target.session"},
        "by": ["lighting"],
    }
    stored = distlbp.run(faces, tmp_path / "a", **options)
    direct = distlbp.run(faces, tmp_path / "b", store_scores=False, **options)
    assert not list((tmp_path / "b").glob("*/scores.zarr"))
    for method, described in stored["methods"].items():
        assert direct["methods"][method]["masks"] == described["masks"]


@pytest.mark.slow
def test_scores_of_an_earlier_run_do_not_pass_for_those_of_one_that_stores_none(faces, tmp_path):
    distlbp.run(faces, tmp_path, **CHI2)
    earlier = distlbp.open_dataset(tmp_path / "lbp-chi2/scores.zarr").load()
    distlbp.run(faces, tmp_path, store_scores=False, settings={"grid": 3}, **CHI2)
    assert not (tmp_path / "lbp-chi2/scores.zarr").exists()
    (kept,) = (tmp_path / "lbp-chi2/previous").glob("*-scores.zarr")
    assert distlbp.open_dataset(kept).equals(earlier)


@pytest.mark.slow
def test_one_folder_serves_matrices_and_listed_pairs_in_turn(drawn, tmp_path):
    manifest = save_manifest(
        read_manifest(drawn).assign(index=1, level_0=2, source_width=7), tmp_path
    )
    pairs = tmp_path / "pairs.txt"
    pairs.write_text("2 1\ns0000 1 2\ns0000 1 s0001 1\ns0002 1 2\ns0002 1 s0003 1\n")
    kfold = {"protocol": "kfold", "folds": 2}
    for options, dims in (kfold, 2), ({"pairs": pairs}, 1), (kfold, 2):
        results = distlbp.run(manifest, tmp_path / "out", by="source_width", **options, **CHI2)
        method = results["methods"]["lbp-chi2"]
        (group,) = method.get("folds", [method])[0]["masks"]["all"]["groups"]["source_width"]
        assert group["value"] == "7"
        assert xr.open_zarr(tmp_path / "out/lbp-chi2/fold-2/scores.zarr")["score"].ndim == dims


@pytest.mark.slow
def test_results_are_kept_whatever_the_mask_that_changed_is_called(faces, tmp_path):
    for session in (1, 2):
        distlbp.run(faces, tmp_path, masks={"run": f"query.session == {session}"}, **CHI2)
    assert list((tmp_path / "previous").glob("*results.json"))


def test_columns_named_like_ours_keep_their_values(drawn, tmp_path):
    taken = ["record", "seen_subject", "seen_image", "comparator_weights", *INSPECTION_COLUMNS]
    free = ["score", "fold", "index", "x", "y", "element", "query"]
    table = read_manifest(drawn).assign(synthetic="no", **dict.fromkeys(taken + free, range(72)))
    masks = {"m": "query.source_width < target.record"}
    manifest = save_manifest(table, tmp_path)
    results = distlbp.run(manifest, tmp_path / "out", masks=masks, by="seen_image", **CHI2)
    assert counts(results, "m") == (90, 540)
    assert len(results["methods"]["lbp-chi2"]["masks"]["all"]["groups"]["seen_image"]) == 36
    assert not results["protocol"]["notes"]
    scores = xr.open_zarr(tmp_path / "out/lbp-chi2/scores.zarr")
    for name in [*free, *(f"user_{name}" for name in taken)]:
        assert scores[f"query_{name}"].to_numpy().tolist() == list(range(36, 72))


def test_a_folder_is_split_by_subject_and_says_so(drawn, tmp_path):
    results = distlbp.run(drawn.parent / "images", tmp_path, **CHI2)
    assert counts(results) == (180, 1080)
    assert "6 of the 12 subjects, drawn with seed 0" in results["protocol"]["notes"][0]


def test_a_file_that_is_both_probe_and_gallery_is_not_compared_with_itself(drawn, tmp_path):
    table = read_manifest(drawn).query("split == 'test'")
    table = table.iloc[[*range(0, 36, 6), *range(36)]].assign(
        split=["gallery"] * 6 + ["probe"] * 36
    )
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **CHI2)
    assert counts(results) == (30, 36 * 5)
    cmc = results["methods"]["lbp-chi2"]["masks"]["all"]["identification"]["cmc"]
    assert 1 / 6 < cmc[0] <= cmc[5] == 1
    assert not results["audit"]["duplicates"]


def test_a_row_that_is_listed_twice_is_a_duplicate(drawn, tmp_path):
    table = read_manifest(drawn).iloc[[*range(72), 71]]
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **CHI2)
    assert [each["paths"] for each in results["audit"]["duplicates"]] == [list(table["path"][-2:])]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are any bytes")
def test_a_folder_whose_name_is_not_utf8_takes_the_results(faces, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    results = distlbp.run(faces, out, **CHI2)
    assert results == json.loads((out / "results.json").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_copies_are_found_by_content_and_not_by_name(drawn, tmp_path):
    table = read_manifest(drawn)
    assert table["path"].str[-6:].nunique() == 6
    table.loc[37, "path"] = str(shutil.copy(table["path"][36], tmp_path / "same.png"))
    table.loc[0, "path"] = str(shutil.copy(table["path"][50], tmp_path / "leak.png"))
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", settings=QUICK_RUN)
    assert counts(results) == (178, 1080)
    assert results["protocol"]["folds"][0]["train"]["images"] == 35
    assert results["audit"]["shared_images"][0]["paths"] == [table["path"][0]]
    assert xr.open_zarr(tmp_path / "out/mblbp-boost/model.zarr")["training_image"].size == 35


def test_a_subject_in_training_and_test_stops_the_run_unless_allowed(drawn, tmp_path):
    table = read_manifest(drawn)
    table.loc[0, "split"] = "test"
    manifest = save_manifest(table, tmp_path)
    with pytest.raises(DistlbpError, match=r"both training and test \(s0000\)"):
        distlbp.run(manifest, tmp_path / "out", settings=QUICK_RUN)
    results = distlbp.run(manifest, tmp_path / "out", settings=QUICK_RUN, allow_overlap=True)
    assert len(results["audit"]["shared_subjects"]) == 1


def test_skipped_images_are_listed_in_the_results(drawn, tmp_path):
    table = read_manifest(drawn)
    table.loc[71, "path"] = "gone.png"
    results = distlbp.run(
        save_manifest(table, tmp_path), tmp_path / "out", skip_unreadable=True, **CHI2
    )
    assert results["skipped"] == [{"path": "gone.png", "reason": "no such file"}]
    assert counts(results) == (170, 35 * 34 - 170)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": {"m": "query.lightning == 'a'"}}, "lightning"),
        ({"by": ["sex"]}, "sex"),
        ({"where": "split == 'test'"}, "No face is left to train mblbp-boost"),
        ({"where": "split == 'train'"}, "0 test, 0 gallery"),
        ({"min_images": 7}, "the most is 6"),
        ({"protocol": "loo"}, "protocol must be 'split', .*; got 'loo'"),
        ({"protocol": "pairs"}, "needs `pairs`"),
        ({"settings": {"gabor.size": 32}}, "Add gabor to `methods`"),
        ({"noise": 3}, "ingested already"),
    ],
)
def test_slips_are_refused_before_any_training(options, message, faces, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(faces, tmp_path, **options)
    assert {each.name for each in tmp_path.iterdir()} <= {STATUS}


def test_a_run_too_large_for_the_disk_is_refused_before_any_training(faces, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(9000))
    with pytest.raises(DistlbpError, match=r"need 10.37 kB.* 9.00 kB free.*`store_scores`"):
        distlbp.run(faces, tmp_path)
    assert {each.name for each in tmp_path.iterdir()} <= {STATUS}


def test_someone_elses_results_are_left_alone(faces, tmp_path):
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(DistlbpError, match="not written by distlbp"):
        distlbp.run(faces, tmp_path, **CHI2)
    assert (tmp_path / "results.json").read_text() == "{}"


def test_a_config_file_gives_the_experiment_and_its_command(tmp_path):
    (tmp_path / "I.mtx").touch()
    (tmp_path / "e.toml").write_text(
        'methods = ["lbp-chi2"]\nnoise = 2\nstore-scores = false\n'
        "[settings]\nlbp-chi2.grid = [8, 8]\n"
        "[masks]\nI = 'I.mtx'\nlit = \"query.lighting == 'a b'\"\n"
    )
    experiment = RunOptions(**read_config(tmp_path / "e.toml"))
    assert make_contenders(experiment)[0].method.grid == (8, 8)
    assert shlex.split(experiment.command("/faces", "/out"))[5:] == [
        *("--method", "lbp-chi2", "--set", "lbp-chi2.grid=8,8", "--mask", f"I={tmp_path}/I.mtx"),
        *("--mask", "lit=query.lighting == 'a b'", "--noise", "2.0", "--no-store-scores"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("sed = 1", "sed is unknown"), ("seed = 'a'", "seed must be"), ("seed", "not valid TOML")],
)
def test_a_faulty_config_file_is_explained(text, message, tmp_path):
    (tmp_path / "e.toml").write_text(text)
    with pytest.raises(DistlbpError, match=message):
        read_config(tmp_path / "e.toml")
