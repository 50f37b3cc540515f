"""Fixed thresholds, calibration, groups, discards, gallery sizes and wrong labels."""

import numpy as np
import pytest
import xarray as xr
from evaluation.reference import draw_scores, evaluation, same_subject, table
from scipy.stats import gmean
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import distlbp
from distlbp import DistlbpError
from distlbp.evaluation import Calibration, evaluate_pairs

SUBJECTS = np.repeat(np.arange(40), 4)
FACES = table(
    SUBJECTS,
    sex=np.where(
        SUBJECTS < 20, "f", np.where(SUBJECTS < 37, "m", np.where(SUBJECTS < 39, "x", ""))
    ),
    glasses=np.arange(160) % 2,
    sharpness=np.where(np.arange(160) == 7, np.nan, np.arange(160) * 37 % 11),
)
GENUINE, COUNTED = same_subject(FACES, FACES), ~np.eye(160, dtype=bool)


def scores_of(seed, gap=2.0):
    return draw_scores(np.random.default_rng(seed), FACES, FACES, symmetric=True, gap=gap)


def labelled(scores, faces=FACES, prefix=""):
    coordinates = {
        f"{side}_{name}": (side, (prefix + faces[name]).to_numpy())
        for side in ("query", "target")
        for name in ("subject", "path")
    }
    return xr.DataArray(scores, coordinates, ("query", "target"))


def listed(scores, faces=FACES, **asked):
    rows = np.nonzero(COUNTED)
    genuine = same_subject(faces, faces)[rows]
    return evaluate_pairs(scores[rows], genuine, query=faces, target=faces, rows=rows, **asked)


def rates(scores, threshold, kept=COUNTED):
    accepted = scores.astype(float) >= threshold
    return accepted[kept & ~GENUINE].mean(), (~accepted)[kept & GENUINE].mean()


def cllr(llr, genuine):
    return (
        np.log2(1 + np.exp(-llr[genuine])).mean() + np.log2(1 + np.exp(llr[~genuine])).mean()
    ) / 2


def test_tiles_mirrored_tiles_and_a_list_agree():
    scores = scores_of(0)
    dev = Calibration.of(evaluation(scores_of(1), FACES, FACES).masks["all"].curve)
    asked = {"by": ["sex,glasses"], "quality": ["sharpness"], "intervals": True}
    asked |= {"threshold": 1.1, "calibration": dev}
    plain = evaluation(scores, FACES, FACES, tile=(50, 70), **asked).to_json()
    assert evaluation(scores, FACES, FACES, symmetric=True, **asked).to_json() == plain
    of_list = listed(scores, **asked).to_json()["masks"]["all"]
    for key in ("groups", "fairness", "discard", "at_threshold", "at_dev_threshold"):
        assert of_list[key] == plain["masks"]["all"][key]


def test_dev_thresholds_are_applied_to_the_test():
    test, dev = scores_of(0), labelled(scores_of(1), prefix="dev")
    found = distlbp.evaluate(labelled(test), dev=dev, intervals=True)
    on_dev = distlbp.evaluate(dev)["masks"]["all"]["thresholds"]
    for name, threshold in ({"eer": on_dev["eer"]} | on_dev["vr_at_far"]).items():
        if (entry := found["at_dev_threshold"][name]) is None:
            assert threshold is None
            continue
        far, frr = rates(test, threshold)
        expected = {"threshold": threshold, "far": far, "frr": frr, "hter": (far + frr) / 2}
        assert {key: entry[key] for key in expected} == expected
        assert all(low <= entry[k] <= high for k, (low, high) in entry["intervals"].items())
    with pytest.raises(DistlbpError, match="40 subjects are in both `dev` and the test"):
        distlbp.evaluate(labelled(test), dev=labelled(test))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_threshold_is_not_rounded_to_the_scores(dtype):
    scores = scores_of(0).astype(dtype) * dtype(1.1)
    for threshold in (float(scores[0, 9]), float(scores[0, 9]) + 1e-12, 1e300, -1e300):
        found = evaluation(scores, FACES, FACES, threshold=threshold).to_json()["at_threshold"]
        assert (found["far"], found["frr"]) == rates(scores, threshold)


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_calibration_and_costs_equal_scikit_learn():
    dev, test, genuine = scores_of(1), scores_of(0), GENUINE[COUNTED]
    found = distlbp.evaluate(labelled(test), dev=labelled(dev, prefix="dev"))
    line = LogisticRegression(C=np.inf, class_weight="balanced").fit(dev[COUNTED, None], genuine)
    slope, offset = found["calibration"]["slope"], found["calibration"]["offset"]
    # Platt's targets flatten the line a little.
    assert (slope, offset) == pytest.approx((line.coef_[0, 0], line.intercept_[0]), rel=0.02)
    scores, whole = test[COUNTED].astype(float), found["masks"]["all"]
    assert whole["cllr"] == pytest.approx(cllr(slope * scores + offset, genuine), abs=1e-6)
    chance = IsotonicRegression().fit_transform(scores, genuine).clip(1e-15, 1 - 1e-15)
    best = np.log(chance / (1 - chance) * (~genuine).sum() / genuine.sum())
    assert whole["min_cllr"] == pytest.approx(cllr(best, genuine), abs=1e-5)


def test_costs_and_hter_equal_bob():
    measure = pytest.importorskip("bob.measure", reason="pip install --no-deps bob.measure")
    scores, genuine = scores_of(0)[COUNTED].astype(float), GENUINE[COUNTED]
    found = evaluate_pairs(scores, genuine, llr=True, threshold=0.9).to_json()
    sides = scores[~genuine], scores[genuine]
    assert found["at_threshold"]["hter"] == pytest.approx(np.mean(measure.farfrr(*sides, 0.9)))
    assert found["masks"]["all"]["cllr"] == pytest.approx(measure.calibration.cllr(*sides))


def test_separated_scores_give_a_finite_and_bounded_ratio():
    found = Calibration.of(evaluation(scores_of(0, 30), FACES, FACES).masks["all"].curve)
    assert 0 < found.slope < 2
    assert found.likelihood_ratio(1e9) == (pytest.approx(12_480 + 1), True)
    assert found.threshold_at(1e-5) is None
    assert rates(scores_of(0, 30), found.threshold_at(0.03))[0] == pytest.approx(0.028, abs=0.002)


def test_groups_and_their_inequality_equal_plain_counts():
    scores = scores_of(0)
    whole = evaluation(scores, FACES, FACES, by=["sex,glasses"], far=0.1, intervals=True)
    whole = whole.to_json()["masks"]["all"]
    threshold = whole["thresholds"]["vr_at_far"]["0.1"]
    assert list(whole["groups"]) == ["sex", "glasses", "sex,glasses"]
    names = (FACES["sex"] + ", " + FACES["glasses"].astype(str)).to_numpy()
    entries = {entry["value"]: entry for entry in whole["groups"]["sex,glasses"]}
    assert [entries["x, 0"][key] for key in ("subjects", "fmr", "fnmr")] == [2, None, None]
    measures = whole["fairness"]["sex,glasses"]
    large = measures["between"]["values"]
    assert large == ["f, 0", "f, 1", "m, 0", "m, 1"]
    for name, row in zip(large, measures["between"]["fmr"], strict=True):
        queries = COUNTED & (names == name)[:, None]
        accepted = [(scores >= threshold)[queries & ~GENUINE & (names == b)].mean() for b in large]
        assert row == accepted
        assert entries[name]["fmr"] == accepted[large.index(name)]
        assert entries[name]["fnmr"] == rates(scores, threshold, queries)[1]
    for rate in ("fmr", "fnmr"):
        x = np.array([entries[name][rate] for name in large])
        gini = 4 / 3 * np.abs(x[:, None] - x).sum() / (2 * 16 * x.mean())
        for key, value in (("gini", gini), ("worst_to_geomean", x.max() / gmean(x))):
            assert measures[rate][key] == pytest.approx(value)
            low, high = measures[rate]["intervals"][key]
            assert low <= value < high


@pytest.mark.parametrize("sign", [1, -1])
def test_discarding_equals_plain_counts(sign):
    scores, name = scores_of(0), "sharpness" if sign > 0 else "-sharpness"
    whole = evaluation(scores, FACES, FACES, quality=[name], symmetric=True).to_json()["masks"][
        "all"
    ]
    curve = whole["discard"][name]
    assert curve["quality"][:3] == [None, *([0, 1] if sign > 0 else [10, 9])]
    for least, share, fnmr, fmr in zip(*curve.values(), strict=True):
        good = (sign * FACES["sharpness"] >= sign * (least or 0)).to_numpy() | (least is None)
        kept = COUNTED & good & good[:, None]
        assert (fmr, fnmr) == rates(scores, whole["operating_point"]["threshold"], kept)
        assert share == pytest.approx(1 - (kept & GENUINE).sum() / 480)


def test_gallery_sizes_equal_searches_of_smaller_galleries(rng):
    probes, gallery = table(np.arange(300) % 150, "p"), table(np.arange(64) // 2, "g")
    scores = draw_scores(rng, probes, gallery, gap=3)
    whole = evaluation(scores, probes, gallery, identification=True, gallery_sizes=True)
    whole = whole.to_json()["masks"]["all"]
    found = whole["gallery_sizes"]
    assert (found["subjects"], found["mates_removed"]) == ([4, 8, 16, 32], False)
    assert found["fnir_at_fpir"]["0.01"][-1] == whole["identification"]["fnir_at_fpir"]["0.01"]
    same = same_subject(probes, gallery)
    turns = np.random.default_rng([0, 2]).permutation(32)
    turns = turns[np.unique(gallery["subject"], return_inverse=True)[1]]
    mates, is_mated = np.where(same, scores, -np.inf).max(axis=1), same.any(axis=1)
    for size, missed in zip(found["subjects"], found["fnir_at_fpir"]["0.1"], strict=True):
        others = np.where(same | (turns >= size), -np.inf, scores).max(axis=1)
        beaten = np.sort(others[~is_mated])[-1 - (~is_mated).sum() // 10]
        assert missed == np.mean(((mates <= beaten) | (mates <= others))[is_mated])


def test_gallery_sizes_of_one_set_do_not_depend_on_mirroring():
    plain, mirrored = (
        evaluation(scores_of(0), FACES, FACES, gallery_sizes=True, symmetric=symmetric).to_json()
        for symmetric in (False, True)
    )
    assert plain == mirrored
    assert plain["masks"]["all"]["gallery_sizes"]["mates_removed"]


def test_wrong_labels_are_named_and_right_ones_are_not():
    scores, faces = scores_of(0, gap=5), FACES.copy()
    clean = evaluation(scores, FACES, FACES).to_json()
    assert clean["suspect_labels"] == clean["suspect_subjects"] == []
    faces.loc[[5, 150], "subject"] = ["37", "1"]
    faces.loc[[80, 81], "subject"] = "alias"
    for found in (
        evaluation(scores, faces, faces, symmetric=True).to_json(),
        evaluation(scores.astype(float) / 3, faces, faces, tile=(33, 50)).to_json(),
        listed(scores, faces).to_json(),
    ):
        named = {(e["path"], e["subject"], e["resembles"]) for e in found["suspect_labels"]}
        assert named == {("1/5.png", "37", "1"), ("37/150.png", "1", "37")}
        assert [each["subjects"] for each in found["suspect_subjects"]] == [["20", "alias"]]


@pytest.mark.parametrize("seed", [100, 101, 102])
def test_a_weak_method_accuses_no_right_label_but_finds_swapped_ones(seed):
    random, subjects = np.random.default_rng(seed), np.repeat(np.arange(60), 8)
    rows = random.normal(size=(60, 24))[subjects] + 1.1 * random.normal(size=(480, 24))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
    faces = table(subjects)
    clean = evaluation(rows @ rows.T, faces, faces).to_json()
    assert 0.1 < clean["masks"]["all"]["eer"] < 0.14
    assert clean["suspect_labels"] == []
    swapped = np.arange(0, 480, 48)
    faces.loc[swapped, "subject"] = np.roll(faces["subject"][swapped], 1)
    found = evaluation(rows @ rows.T, faces, faces).to_json()["suspect_labels"]
    assert faces["path"][swapped].isin([each["path"] for each in found]).sum() >= 4


def test_the_failed_faces_of_step_commands_are_counted(tmp_path):
    photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=5, images=4)
    min((tmp_path / "photos").rglob("*.png"), key=str).write_bytes(b"damaged")
    faces = distlbp.ingest(photos, tmp_path / "faces.zarr", skip_unreadable=True)
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    features = distlbp.encode(model, faces)
    distlbp.match(features, features, tmp_path / "scores.zarr")
    for scores in tmp_path / "scores.zarr", distlbp.similarity(features, features):
        found = distlbp.evaluate(scores, allow_overlap=True)
        assert found["failure_rates"] == {"enrol": 0.05, "acquire": 0.05}
        assert "GFRR" in repr(found)


def test_a_score_files_failures_count_in_the_generalised_rates(tmp_path):
    scores = {"a": [5, 1, 2], "b": [4, 3, 0], "c": [0, 1, 6], "d": ["nan"] * 3}
    lines = [f"{m} {p} {p}1 {s}" for p in scores for m, s in zip("abc", scores[p], strict=True)]
    (tmp_path / "scores").write_text("\n".join(lines))
    found = distlbp.evaluate(tmp_path / "scores", threshold=3.5)
    assert found["failure_rates"] == {"enrol": 0, "acquire": 0.25}
    assert (found["at_threshold"]["gfar"], found["at_threshold"]["gfrr"]) == (
        0.125,
        pytest.approx(0.5),
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"far": 0.02}, "`far` must be eer or one of"),
        ({"threshold": np.nan}, "finite"),
        ({"quality": ["sex"]}, "a quality is a finite number; got f, m"),
        ({"by": ["sex,age"]}, "Cannot group by 'age'"),
        ({"gallery_sizes": True}, "needs a matrix"),
    ],
)
def test_slips_are_named(asked, message):
    with pytest.raises(DistlbpError, match=message):
        listed(scores_of(0), **asked)


@pytest.mark.slow
def test_right_labels_in_small_folds_are_not_accused():
    """Folds and seeds give chance many tries, so each must all but never name an image."""
    subjects = np.repeat(np.arange(20), 3)
    faces = table(subjects)
    for seed in range(60):
        random = np.random.default_rng(seed)
        noise = random.uniform(0.7, 1.6) * random.normal(size=(60, 24))
        rows = random.normal(size=(20, 24))[subjects] + noise
        rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
        assert evaluation(rows @ rows.T, faces, faces).details["suspect_labels"] == [], seed
