import fake_distributions
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import QUICK_RUN
from hypothesis import given
from hypothesis import strategies as st

import distlbp
from distlbp import DistlbpError
from distlbp.datasets import draw_face
from distlbp.experiment.protocols import Selection, build_protocol
from distlbp.experiment.settings import RunOptions
from distlbp.fingerprints import text_digests


@given(st.lists(st.integers(1, 12), max_size=8), st.integers(2, 10))
def test_kfold_tests_each_image_with_a_mate_once_and_stratifies(sizes, count):
    subjects = np.repeat(np.arange(len(sizes) + 1), [10, *sizes])
    table = pd.DataFrame({"subject": subjects.astype(str), "digest": np.arange(len(subjects))})
    selection = Selection(table.assign(path=table.index.astype(str)), table.index.to_numpy(), [])
    options = RunOptions(protocol="kfold", folds=count)
    folds = build_protocol(selection, options, seed=0, learners=[]).folds
    mated = np.flatnonzero(np.bincount(subjects)[subjects] > 1)
    assert sorted(np.concatenate([fold.query for fold in folds])) == mated.tolist()
    shares = [np.bincount(subjects[fold.query], minlength=len(sizes) + 1) for fold in folds]
    assert np.ptp(shares, axis=0).max() <= 1
    for fold in folds:
        assert sorted([*fold.query, *fold.train]) == list(range(len(subjects)))


@pytest.mark.slow
def test_kfold_accuracy_is_that_of_the_nearest_neighbour(faces, tmp_path):
    results = distlbp.run(faces, tmp_path, protocol="kfold", folds=3, settings=QUICK_RUN)
    for method, described in results["methods"].items():
        accuracies = []
        for fold in (1, 2, 3):
            scores = xr.open_zarr(tmp_path / method / f"fold-{fold}/scores.zarr").load()
            same = scores["query_subject"] == scores["target_subject"]
            best = [scores["score"].where(side).max("target") for side in (same, ~same)]
            accuracies.append((best[0] > best[1]).mean())
            assert not scores["query_seen_image"].any()
        assert described["accuracy"] == pytest.approx(np.mean(accuracies))
        assert described["masks"]["all"]["genuine"] == 72 * 4
        assert described["seconds_per_probe"] > 0


@pytest.mark.slow
def test_holdout_never_touches_the_test_faces(faces, tmp_path):
    results = distlbp.run(faces, tmp_path, protocol="holdout", settings=QUICK_RUN, by="Lighting")
    scores = xr.open_zarr(tmp_path / "mblbp-boost/scores.zarr").load()
    assert set(scores["query_split"].to_numpy().tolist()) == {"train"}
    assert not scores["query_seen_subject"].any()
    sizes = results["protocol"]["folds"][0]
    assert (sizes["train"]["subjects"], sizes["query"]["subjects"]) == (4, 2)


def test_templates_can_be_made_of_each_test_subjects_images(faces, tmp_path):
    results = distlbp.run(faces, tmp_path, methods="lbp-chi2", template_size=2)
    assert results["methods"]["lbp-chi2"]["masks"]["all"]["genuine"] == 6 * 3 * 2
    distlbp.run(faces, tmp_path, methods="lbp-chi2", template_size=4)
    paths = xr.open_zarr(tmp_path / "lbp-chi2/scores.zarr")["query_path"].to_numpy().tolist()
    assert len(paths) == 6
    assert paths[0] == " + ".join(f"images/s0006/0{shot}.png" for shot in range(4))


def write_pairs(path, folds):
    lines = [f"{len(folds)} 6"]
    for people in folds:
        names = [f"s{person:04d}" for person in people]
        lines += [f"{names[k % len(names)]} {k // 2} {k // 2 + 3}" for k in range(6)]
        lines += [f"{names[0]} {k} {names[-1]} {5 - k}" for k in range(6)]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.slow
def test_pairs_take_model_and_threshold_from_other_people(faces, tmp_path):
    people = np.arange(12).reshape(4, 3)
    pairs = write_pairs(tmp_path / "pairs.txt", people)
    results = distlbp.run(
        faces, tmp_path, pairs=pairs, settings=QUICK_RUN, masks={"m": "query.session == 1"}
    )
    described = results["methods"]["mblbp-boost"]
    assert (described["masks"]["all"]["genuine"], described["masks"]["all"]["impostor"]) == (24, 24)
    for fold, accuracy in enumerate(described["fold_accuracies"]):
        folder = tmp_path / f"mblbp-boost/fold-{fold + 1}"
        trained = xr.open_zarr(folder / "model.zarr")["training_subject"].to_numpy().tolist()
        others = np.delete(people, [fold, (fold + 1) % 4], axis=0)
        assert set(trained) == set(text_digests(f"s{person:04d}" for person in others.flat))
        scored = xr.open_zarr(folder / "scores.zarr").load()
        scored = scored.isel(query=scored["query_row"], target=scored["target_row"]).to_dataframe()
        scored["same"] = scored["query_subject"] == scored["target_subject"]
        test, rest = scored[scored["is_test"]], scored[~scored["is_test"]]
        assert not set(test["query_subject"]) & set(rest["query_subject"])
        values = np.unique(rest["score"])
        cuts = np.r_[values[0], (values[1:] + values[:-1]) / 2]
        threshold = max(
            cuts, key=lambda cut, rest=rest: ((rest["score"] >= cut) == rest["same"]).sum()
        )
        assert accuracy == ((test["score"] >= threshold) == test["same"]).mean()


def test_one_fold_of_pairs_learns_from_the_people_outside_it(faces, tmp_path):
    results = distlbp.run(
        faces, tmp_path, pairs=write_pairs(tmp_path / "p", [[0, 1]]), settings=QUICK_RUN
    )
    assert results["protocol"]["folds"][0]["train"]["subjects"] == 8
    assert results["methods"]["lbp-chi2"]["accuracy"] >= 0.5


def test_folds_that_share_people_are_refused_if_a_method_learns(faces, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.txt", [[0, 1], [2, 3], [4, 5], [6, 7], [2, 8]])
    with pytest.raises(DistlbpError, match=r"must not share people.*s0002"):
        distlbp.run(faces, tmp_path, pairs=pairs)
    results = distlbp.run(faces, tmp_path, pairs=pairs, methods="lbp-chi2")
    assert len(results["methods"]["lbp-chi2"]["fold_accuracies"]) == 5
    assert "The folds share 1 of their people" in repr(results)


def draw(subject, shot):
    face = draw_face(subject, shot)
    return face.image, face.landmarks[:2]


def run_distribution(root, out, protocol):
    results = distlbp.run(root, out, protocol=protocol, settings=QUICK_RUN)
    masks = results["methods"]["lbp-chi2"]["masks"]
    assert all(mask["genuine"] and mask["impostor"] for mask in masks.values())
    assert masks["all"]["eer"] < 0.3
    return results, masks


@pytest.mark.parametrize("experiment", [1, 2, 4])
@pytest.mark.slow
def test_frgc_runs_as_defined(experiment, tmp_path):
    fake_distributions.build_frgc(tmp_path / "frgc", draw, experiments=[experiment])
    results, masks = run_distribution(tmp_path / "frgc", tmp_path / "out", f"frgc-{experiment}")
    assert list(masks) == ["all", "I", "II", "III"]
    assert any("in both the training set" in note for note in results["protocol"]["notes"])


@pytest.mark.slow
def test_feret_and_cas_peal_rank_each_probe_set(tmp_path):
    fake_distributions.build_feret(tmp_path / "feret", draw)
    _, masks = run_distribution(tmp_path / "feret", tmp_path / "a", "feret")
    assert list(masks) == ["all", "fb", "fc", "dup1", "dup2"]
    assert masks["fb"]["identification"]["rank_1"] > 0.3
    fake_distributions.build_cas_peal(tmp_path / "peal", draw)
    _, masks = run_distribution(tmp_path / "peal", tmp_path / "b", "cas-peal")
    assert len(masks) == 7


@pytest.mark.slow
def test_the_real_feret_and_frgc_lists_run_end_to_end(shared, tmp_path):
    samples = shared / "format-samples"
    fake_distributions.build_feret(tmp_path / "feret", draw, samples=samples)
    _, masks = run_distribution(tmp_path / "feret", tmp_path / "a", "feret")
    probes = {
        name: masks[name]["identification"]["enrolled"] for name in ("fb", "fc", "dup1", "dup2")
    }
    assert probes == {"fb": 1195, "fc": 194, "dup1": 722, "dup2": 234}
    fake_distributions.build_frgc(tmp_path / "frgc", draw, samples=samples, experiments=[2])
    _, masks = run_distribution(tmp_path / "frgc", tmp_path / "b", "frgc-2")
    assert masks["all"]["genuine"] + masks["all"]["impostor"] == 4007 * 4006
    assert masks["III"]["genuine"] + masks["III"]["impostor"] == 1893 * 2114
