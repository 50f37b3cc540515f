"""Runs with dev faces, fusions and exclusions; calibrated models; and reruns."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import counting_tasks, read_manifest, save_manifest

import distlbp
from distlbp import DistlbpError, plots

TWO = {
    "methods": ["a=lbp-chi2", "b=lbp-chi2"],
    "settings": {"a.grid": "3x3", "b.grid": "2x2", "b.scoring": "lpp"},
    "fuse": {"both": "a+b"},
}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """26 subjects with 4 images: 8 train, 6 are dev and 12 are tested."""
    folder = tmp_path_factory.mktemp("people")
    table = read_manifest(folder / distlbp.write_drawn_faces(folder, subjects=26, images=4).name)
    number = table.index // 4
    split = np.where(number < 8, "train", np.where(number < 14, "dev", "test"))
    return table.assign(split=split, sex=number % 2, sharpness=table.index % 7)


@pytest.fixture(scope="module")
def out(people, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decided")
    lost = people.iloc[[-1]].assign(path="lost.png")
    manifest = save_manifest(pd.concat([people, lost]), folder)
    asked = {"by": ["sex,lighting"], "quality": ["sharpness"], "gallery_sizes": True}
    distlbp.run(manifest, folder / "out", skip_unreadable=True, **TWO, **asked)
    return folder / "out"


def results_of(out):
    return json.loads((out / "results.json").read_text())


def scores_of(folder):
    return distlbp.open_dataset(folder / "scores.zarr")["score"].to_numpy()


@pytest.mark.slow
def test_thresholds_come_from_the_dev_faces(out, tmp_path):
    for label, method in results_of(out)["methods"].items():
        dev = out / label / "dev/features.zarr"
        alone = distlbp.evaluate(out / label / "scores.zarr", dev=distlbp.similarity(dev, dev))
        for key in ("threshold", "far", "frr", "hter"):
            assert method["at_dev_threshold"]["eer"][key] == alone["at_dev_threshold"]["eer"][key]
        assert method["failure_rates"] == {"enrol": 1 / 49, "acquire": 1 / 49}
        assert method["masks"]["all"]["min_cllr"] <= method["masks"]["all"]["cllr"]
    assert set(distlbp.open_dataset(dev)["split"].values) == {"dev"}


@pytest.mark.slow
def test_a_fusion_is_a_weighted_sum_and_a_model(out, people, tmp_path, command):
    both, a, b = (scores_of(out / label) for label in ("both", "a", "b"))
    model = out / "both/model.zarr"
    weights = distlbp.open_dataset(model)["comparator_weights"].to_numpy()
    np.testing.assert_array_equal(both, weights[0] * a + weights[1] * b)
    assert sum(results_of(out)["methods"]["both"]["weights"].values()) == pytest.approx(1)

    tested = people[people["split"] == "test"]
    again = distlbp.encode(model, out / "faces.zarr", tmp_path / "f.zarr", where="split == 'test'")
    mixed = distlbp.similarity(again, out / "both/features.zarr")
    np.testing.assert_array_equal(mixed, both)
    with distlbp.Gallery(tmp_path / "gallery") as gallery:
        gallery.enroll(save_manifest(tested.iloc[::4], tmp_path), model=model)
    found = command(
        "gallery",
        "search",
        tmp_path / "gallery",
        save_manifest(tested.iloc[[1]], tmp_path),
        "--json",
    )
    assert str(float(both[1, ::4].max()))[:6] in found


@pytest.mark.slow
def test_verify_uses_the_runs_calibration(out, people, command):
    photos, model = people["path"].iloc[[0, 2]].tolist(), out / "a/model.zarr"
    method = results_of(out)["methods"]["a"]
    verdict = distlbp.verify(model, *photos, far=0.01, assume_aligned=True)
    assert verdict.accepted is None  # Six people back no such rate.
    llr = method["calibration"]["slope"] * verdict + method["calibration"]["offset"]
    assert verdict.is_bounded or verdict.likelihood_ratio == pytest.approx(np.exp(llr))
    words = "verify", model, *photos, "--assume-aligned"
    assert float(command(*words)) == verdict
    printed = json.loads(command(*words, "--json"))
    assert printed == verdict.to_json() | {"reason": printed["reason"]}
    assert "Likelihood ratio: " in command(*words, "--far", "0.1")
    assert "calibrated on 240" in command(*words, "--far", "0.001", status=2)


@pytest.mark.slow
def test_what_was_asked_is_in_the_report(out):
    names = {path.name for kind in ("tables", "plots") for path in (out / kind).iterdir()}
    tables = "thresholds", "generalised", "calibration", "fairness", "discard", "gallery-sizes"
    assert {f"{name}.csv" for name in tables} <= names
    assert {"both-fmr-sex-lighting.svg", "discard-sharpness.svg", "gallery-sizes.svg"} <= names
    between = results_of(out)["methods"]["a"]["masks"]["all"]["fairness"]["sex"]["between"]
    (axes,) = plots.false_matches(out, by="sex", methods="a").axes
    shown = [float(text.get_text()) for text in axes.texts]
    assert shown == pytest.approx(100 * np.ravel(between["fmr"]), rel=0.05)


@pytest.mark.slow
def test_a_model_is_calibrated_only_on_people_it_has_not_seen(out, people, tmp_path):
    faces, photos = out / "faces.zarr", people["path"].iloc[[-1, -2]].tolist()
    model = distlbp.train(
        faces,
        tmp_path / "m",
        "lbp-chi2",
        {"grid": "2x2", "scoring": "lpp"},
        where="split != 'test'",
    )
    before = distlbp.verify(model, *photos, assume_aligned=True)
    assert before.likelihood_ratio is None
    with pytest.raises(DistlbpError, match="no calibration"):
        distlbp.verify(model, *photos, far=0.1, assume_aligned=True)
    with pytest.raises(DistlbpError, match="took no part in training"):
        distlbp.calibrate(model, faces)
    assert distlbp.calibrate(model, faces, where="sex == 0")["genuine"] == 6 * 12
    after = distlbp.verify(model, *photos, assume_aligned=True)
    assert after == before
    assert after.likelihood_ratio > 0


@pytest.mark.slow
def test_without_dev_faces_a_fusion_changes_no_member_and_ignores_the_test(out, people, tmp_path):
    table = people[people["split"] != "dev"]
    found = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **TWO)
    np.testing.assert_array_equal(scores_of(tmp_path / "out/b"), scores_of(out / "b"))
    assert "at_dev_threshold" not in found["methods"]["b"]
    assert distlbp.clean(tmp_path / "out") == []
    fewer = distlbp.run(save_manifest(table.iloc[:-20], tmp_path), tmp_path / "out", **TWO)
    assert fewer["methods"]["both"]["weights"] == found["methods"]["both"]["weights"]


@pytest.mark.slow
def test_embeddings_fuse_with_two_methods_over_listed_pairs(people, rng, tmp_path):
    rows = rng.normal(size=(26, 8)).repeat(4, axis=0) + rng.normal(size=(104, 8))
    np.save(tmp_path / "rows.npy", rows)
    paths = people["path"].tolist()
    pairs = [f"{paths[k]},{paths[k + step]}" for k in range(72, 100, 2) for step in (1, 4)]
    (tmp_path / "pairs.csv").write_text("\n".join(["path1,path2", *pairs]))
    options = TWO | {
        "fuse": {"three": ["a", "net", "b"]},
        "embeddings": {"net": tmp_path / "rows.npy"},
    }
    out, manifest = tmp_path / "out", save_manifest(people, tmp_path)
    found = distlbp.run(manifest, out, pairs=tmp_path / "pairs.csv", calibrate=True, **options)
    members = np.column_stack([scores_of(out / label) for label in ("a", "net", "b")])
    weights = np.linalg.lstsq(members, scores_of(out / "three"))[0]
    np.testing.assert_allclose(members @ weights, scores_of(out / "three"), atol=1e-3)
    assert found["methods"]["three"]["at_dev_threshold"]["eer"]["hter"] < 0.4


@pytest.mark.slow
def test_calibrate_holds_subjects_out_in_every_fold(people, tmp_path):
    table = people.drop(columns="split")
    options = {"methods": "lbp-chi2", "settings": {"grid": "2x2", "scoring": "lpp"}}
    found = distlbp.run(
        save_manifest(table, tmp_path), tmp_path / "out", calibrate=True, seed=[0, 1], **options
    )
    sizes, method = found["protocol"]["folds"][0], found["methods"]["lbp-chi2"]
    assert (sizes["train"]["subjects"], sizes["dev"]["subjects"]) == (10, 3)
    each = [seed["at_dev_threshold"]["eer"]["hter"] for seed in method["seeds"]]
    assert method["at_dev_threshold"]["eer"]["hter"] == pytest.approx(np.mean(each))


@pytest.mark.slow
def test_exclusion_and_a_rerun_with_nothing_to_do(people, tmp_path):
    table = people[people["split"] == "test"].iloc[:16].reset_index(drop=True)
    table.loc[16] = table.iloc[0].to_dict() | {"path": str(shutil.copy(table["path"][0], tmp_path))}
    (tmp_path / "list.txt").write_text(table["path"][5] + "\n")
    manifest, out = save_manifest(table, tmp_path), tmp_path / "out"
    exclude = ["duplicates", table["path"][4], tmp_path / "list.txt"]

    def evaluates(**options):
        with counting_tasks() as counts:
            distlbp.run(manifest, out, methods="lbp-chi2", exclude=exclude, **options)
        return any(stage.startswith("evaluate") for stage in counts)

    assert evaluates()
    assert results_of(out)["protocol"]["excluded"] == sorted(table["path"][[4, 5, 16]])
    assert scores_of(out / "lbp-chi2").shape == (14, 14)
    distlbp.encode(out / "lbp-chi2/model.zarr", out / "faces.zarr", out / "x/features.zarr")
    assert distlbp.clean(out) == []
    assert not evaluates()
    (out / "plots/roc.svg").unlink()
    assert evaluates()
    (tmp_path / "list.txt").write_text(table["path"][6] + "\n")
    assert evaluates()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuse": {"x": "lbp-chi2+gabor"}}, "fuses 'gabor', but the contenders are"),
        ({"fuse": {"x": "lbp-chi2"}}, "two or more different"),
        ({"exclude": ["blanc"]}, "one of the findings duplicates"),
        ({"far": 0.5}, "`far` must be"),
        ({"quality": ["blur"]}, "Cannot discard by 'blur'"),
    ],
)
def test_slips_are_named_before_any_work(drawn, tmp_path, options, message):
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(drawn, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
