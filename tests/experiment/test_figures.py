"""Figures over folds, seeds and failed images, against counts made here."""

import numpy as np
import pandas as pd
import pytest
from helpers import read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError

CHI2 = {"methods": "lbp-chi2", "settings": {"grid": 2}, "intervals": False}


@pytest.fixture
def embedded(rng, tmp_path):
    """30 subjects with 4 images, and two models' rows, of which `good` has less noise."""
    subjects = np.arange(120) // 4
    table = pd.DataFrame({"path": [f"{row}.jpg" for row in range(120)], "subject": subjects})
    centres = rng.normal(size=(30, 12))[subjects]
    for name, noise in {"good": 0.8, "poor": 1.6}.items():
        np.save(tmp_path / f"{name}.npy", centres + noise * rng.normal(size=(120, 12)))
    return table, {name: tmp_path / f"{name}.npy" for name in ("good", "poor")}


def whole(results, label):
    return results["methods"][label]["masks"]["all"]


def test_unlearnt_pair_scores_stay_raw_and_all_other_folds_set_a_threshold(embedded, tmp_path):
    table, embeddings = embedded
    first = np.arange(0, 120, 2).repeat(2)
    second = np.where(np.arange(120) % 2, first // 24 * 24 + (first + 5) % 24, first + 1)
    folds = first // 24
    genuine = first // 4 == second // 4
    paths = table["path"].to_numpy()
    pairs = pd.DataFrame({"path1": paths[first], "path2": paths[second], "fold": folds})
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    options = {"embeddings": {"poor": embeddings["poor"]}, "pairs": tmp_path / "pairs.csv"}
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **options)

    rows = np.load(embeddings["poor"])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    scores = np.sum(rows[first] * rows[second], axis=1)
    accuracies = []
    for fold in range(5):
        others = folds != fold
        values = np.unique(scores[others])
        cuts = (values[1:] + values[:-1]) / 2
        right = ((scores[others] >= cuts[:, None]) == genuine[others]).sum(axis=1)
        accuracies.append(np.mean(((scores >= cuts[right.argmax()]) == genuine)[~others]))
    assert results["methods"]["poor"]["fold_accuracies"] == pytest.approx(accuracies)
    threshold = np.sort(scores[~genuine])[-1 - np.sum(~genuine) // 10]
    assert whole(results, "poor")["vr_at_far"]["0.1"] == np.mean(scores[genuine] > threshold)
    assert np.abs(scores - whole(results, "poor")["thresholds"]["eer"]).min() < 1e-3


def test_seeds_that_change_nothing_keep_the_intervals_and_comparisons(embedded, tmp_path):
    table, embeddings = embedded
    manifest = save_manifest(table, tmp_path)
    one = distlbp.run(manifest, tmp_path / "one", embeddings=embeddings)
    three = distlbp.run(manifest, tmp_path / "three", embeddings=embeddings, seed=[0, 1, 2])
    assert whole(three, "good")["intervals"]["eer"] == pytest.approx(
        whole(one, "good")["intervals"]["eer"]
    )
    difference, expected = (each["comparisons"][0]["masks"]["all"]["eer"] for each in (three, one))
    assert difference["interval"] == pytest.approx(expected["interval"])
    assert "± 0.00" not in repr(three)


def test_folds_narrow_an_interval_only_if_they_test_other_people(embedded, tmp_path):
    table, embeddings = embedded

    def widths(name, second_half):
        folds = table.assign(
            split_1=np.where(table["subject"] < 15, "test", ""),
            split_2=np.where((table["subject"] >= 15) == second_half, "test", ""),
        )
        results = distlbp.run(
            save_manifest(folds, tmp_path), tmp_path / name, embeddings=embeddings
        )
        difference = results["comparisons"][0]["masks"]["all"]["eer"]
        gap = whole(results, "good")["eer"] - whole(results, "poor")["eer"]
        assert difference["difference"] == pytest.approx(gap)
        assert difference["interval"][0] < gap < difference["interval"][1] < 0
        masks = [each["masks"]["all"] for each in results["methods"]["poor"]["folds"]]
        of_folds = np.mean([np.ptp(mask["intervals"]["eer"]) for mask in masks])
        return np.ptp(whole(results, "poor")["intervals"]["eer"]) / of_folds

    assert widths("same", second_half=False) == pytest.approx(1)
    assert 0.7 < widths("other", second_half=True) < 0.9


def test_the_interval_of_a_mean_covers_the_truth_when_tests_share_people(rng):
    from distlbp.experiment.averages import mean_interval, subject_overlap

    covered = []
    for _ in range(400):
        errors = rng.normal(0.5, 0.1, 200)
        tests = [rng.permutation(200)[:100] for _ in range(5)]
        values = [float(errors[test].mean()) for test in tests]
        intervals = [[value - 0.0196, value + 0.0196] for value in values]
        low, high = mean_interval(values, intervals, subject_overlap([set(t) for t in tests]))
        covered.append(low < 0.5 < high)
    assert 0.92 < np.mean(covered) < 0.985


def with_missing_images(drawn, rows):
    table = read_manifest(drawn).drop(columns="split")
    table.loc[rows, "path"] = [f"/absent/{row}.png" for row in rows]
    return table


def run_skipping(table, folder, **options):
    manifest = save_manifest(table, folder)
    results = distlbp.run(manifest, folder / "out", skip_unreadable=True, **CHI2, **options)
    return results["methods"]["lbp-chi2"]


def test_failures_of_a_pair_list_are_those_of_its_pairs(drawn, tmp_path):
    table = with_missing_images(drawn, [0, 6, 70]).iloc[[*range(24), 70]]
    pairs = [
        (0, 1),
        (0, 2),
        (0, 3),
        (6, 7),
        (12, 13),
        (18, 19),
        (12, 18),
        (13, 19),
        (1, 7),
        (0, 12),
    ]
    lines = [f"{table['path'][a]},{table['path'][b]},1" for a, b in pairs]
    (tmp_path / "pairs.csv").write_text("\n".join(["path1,path2,fold", *lines]))
    method = run_skipping(table, tmp_path, pairs=tmp_path / "pairs.csv", threshold=-1e30)
    # Everything that has a score is accepted.
    assert method["at_threshold"]["gfrr"] == pytest.approx(4 / 6)
    assert method["at_threshold"]["gfar"] == pytest.approx(3 / 4)


def test_failures_of_fold_columns_are_those_of_each_folds_test(drawn, tmp_path):
    table = with_missing_images(drawn, [0, 1, 6]).iloc[:36]
    table["split_1"] = np.where(table.index < 12, "test", "")
    table["split_2"] = np.where(table.index >= 24, "test", "")
    method = run_skipping(table, tmp_path)
    assert [fold["failure_rates"]["acquire"] for fold in method["folds"]] == [3 / 12, 0]
    assert method["failure_rates"] == {"enrol": 1 / 8, "acquire": 1 / 8}


def test_a_template_fails_only_if_all_its_images_do(drawn, tmp_path):
    table = with_missing_images(drawn, [0, 1, 2, 3, 6, 9]).iloc[:24]
    method = run_skipping(table.assign(split="test", template=table.index // 3), tmp_path)
    assert method["failure_rates"] == {"enrol": 1 / 8, "acquire": 1 / 8}


def test_a_calibration_goes_with_its_dev_faces(drawn, tmp_path):
    table = read_manifest(drawn)
    table["split"] = np.repeat(["train", "dev", "test"], 24)
    options = CHI2 | {"settings": {"grid": 2, "scoring": "lpp"}}
    verdicts = []
    for rows in (table, table[table["split"] != "dev"]):
        distlbp.run(save_manifest(rows, tmp_path), tmp_path / "out", **options)
        model = tmp_path / "out/lbp-chi2/model.zarr"
        verdicts.append(distlbp.verify(model, *table["path"][-2:], assume_aligned=True))
    assert verdicts[0].calibrated_on
    assert verdicts[1].calibrated_on is None
    assert "no calibration" in verdicts[1].reason


def test_failed_faces_are_counted_from_a_features_store_and_by_the_steps(drawn, command, tmp_path):
    manifest = save_manifest(with_missing_images(drawn, [0, 1, 6]).iloc[:24], tmp_path)
    faces, model, features, scores = (tmp_path / name for name in "abcd")
    mention = "images that could not be used: 3"
    assert mention in command("ingest", manifest, faces, "--skip-unreadable")
    command("train", faces, model, "--method", "lbp-chi2", "--set", "grid=2")
    assert mention in command("encode", model, faces, features)
    assert mention in command("match", features, features, scores)
    results = distlbp.run(features, tmp_path / "out", intervals=False)
    assert [each["path"] for each in results["skipped"]] == [f"/absent/{n}.png" for n in (0, 1, 6)]
    method = results["methods"]["lbp-chi2"]
    assert method["failure_rates"] == {"enrol": 1 / 8, "acquire": 1 / 8}
    assert (
        method["masks"]["all"]["generalised"]
        == distlbp.evaluate(scores)["masks"]["all"]["generalised"]
    )


def test_a_model_trained_on_resaved_copies_of_the_test_is_refused(drawn, faces, tmp_path):
    table = read_manifest(drawn).query("split == 'test'").iloc[:18]
    copies = [tmp_path / f"{number}.jpg" for number in range(len(table))]
    for path, copy in zip(table["path"], copies, strict=True):
        Image.open(path).save(copy, quality=85)
    renamed = table.assign(path=copies, subject="x" + table["subject"], split="train")
    training = distlbp.ingest(save_manifest(renamed, tmp_path), tmp_path / "copies.zarr")
    model = distlbp.train(training, tmp_path / "m", "lbp-chi2", {"grid": 2, "scoring": "lpp"})
    with pytest.raises(DistlbpError, match="given was trained on the names or images of 3 test"):
        distlbp.run(faces, tmp_path / "out", models={"given": model})
