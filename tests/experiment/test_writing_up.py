"""Baselines, labels, data frames and embeddings in memory."""

import shlex

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distlbp
from distlbp import DistlbpError
from distlbp.stores.runs import folder_name

SUBJECTS = np.repeat(np.arange(60), 4)
TABLE = pd.DataFrame({"path": [f"{k}.jpg" for k in range(240)], "subject": SUBJECTS})


def embeddings(noise, seed=0):
    centres = np.random.default_rng(0).normal(size=(60, 16))
    return centres[SUBJECTS] + noise * np.random.default_rng([seed, 1]).normal(size=(240, 16))


CONTENDERS = {
    "LPQ (ours)": embeddings(0.4),
    "LBP (r=2)": embeddings(1),
    "twin": embeddings(1) + 1e-4 * embeddings(1, 1),
    "a/b & $x$": embeddings(3),
}
VERDICTS = {"LPQ (ours)": "better", "twin": "not told apart", "a/b & $x$": "worse"}


def pair_list(folder, folds):
    lines = ["first,second,same,fold"]
    for row in range(240 if folds > 1 else 120):
        fold = SUBJECTS[row] * folds // 60
        lines += [f"{row}.jpg,{row ^ 1 if row % 2 else row ^ 2}.jpg,1,{fold}"]
        lines += [f"{row}.jpg,{row ^ 4 if row % 2 else row ^ 5}.jpg,0,{fold}"]
    (folder / "pairs.csv").write_text("\n".join(lines))
    return folder / "pairs.csv"


@pytest.mark.parametrize(
    ("protocol", "rate"),
    [
        ("split", "0.001"),
        pytest.param("pairs", "accuracy", marks=pytest.mark.slow),
        pytest.param("one fold", "accuracy", marks=pytest.mark.slow),
        pytest.param("kfold", "accuracy", marks=pytest.mark.slow),
    ],
)
def test_each_contender_gets_a_verdict_against_the_baseline(protocol, rate, tmp_path):
    options = {"protocol": "kfold", "folds": 2, "seed": [0, 1]} if protocol == "kfold" else {}
    if protocol in ("pairs", "one fold"):
        options["pairs"] = pair_list(tmp_path, 5 if protocol == "pairs" else 1)
    out = tmp_path / "out"
    results = distlbp.run(TABLE, out, embeddings=CONTENDERS, baseline="lbp (R=2)", **options)
    assert results["baseline"] == "LBP (r=2)"
    frame = results.to_dataframe().set_index("method")
    assert frame["verdict"].dropna().to_dict() == VERDICTS
    column = "accuracy" if rate == "accuracy" else f"vr_at_far_{rate}"
    assert set(frame["compared_on"].dropna()) == {column}
    expected = frame[column].drop("LBP (r=2)") - frame.loc["LBP (r=2)", column]
    np.testing.assert_allclose(frame["difference"].dropna(), expected, atol=1e-12)
    assert frame[column].between(frame[f"{column}_low"], frame[f"{column}_high"]).all()
    if protocol == "kfold":  # Its accuracy is the rank-1 rate.
        assert frame["rank_1_low"].equals(frame["accuracy_low"])
    # Pairing makes the twin's interval far narrower than either's own.
    twin = frame.loc["twin"]
    assert twin["difference_high"] < (twin[f"{column}_high"] - twin[column]) * 0.8
    eer = {each["methods"][0]: each["masks"]["all"]["eer"] for each in results["comparisons"]}
    assert {label: each["verdict"] for label, each in eer.items()} == VERDICTS
    assert "LPQ (ours) is better than LBP (r=2)" in repr(results)
    assert repr(results).split()[:3] == ["Method", "Mask", "Verdict"]
    assert results._repr_html_().count("<table") == 1
    assert max(map(len, repr(results).split("Rates in")[0].splitlines())) <= 120
    assert distlbp.clean(out, dry_run=True) == []


@pytest.mark.slow
def test_the_command_line_names_any_label(command, faces, tmp_path):
    labels = ["LBP (r=1)", "../v1.2, 50% <i>"]
    printed = command(
        *("run", faces, "--out", tmp_path / "out", "--set", "grid=2x2"),
        *("--method", f"{labels[0]}=lbp-chi2", "--set", f"{labels[0]}.grid=1x1"),
        *("--method", f"{labels[1]}=lbp-chi2", "--sweep", f"{labels[1]}.radius=1"),
        *("--fuse", f"A+B!={labels[0]} + {labels[1]}@radius=1", "--baseline", labels[0]),
    )
    results = distlbp.stores.runs.read_results(tmp_path / "out")
    assert list(results.methods) == [labels[0], f"{labels[1]}@radius=1", "A+B!"]
    assert all(label in printed for label in results.methods)
    assert results.methods[labels[0]]["parameters"]["grid"] == [1, 1]
    assert f"{labels[0]}.grid=1x1" in shlex.split(results["run"]["command"])
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    for method in results.methods.values():
        assert (tmp_path / "out" / method["folders"][0] / "model.zarr").is_dir()


def test_folders_differ_on_any_disk_and_plain_labels_keep_theirs():
    plain = ["lbp-chi2", "Net_2", "größe", "a+b", "lbp@grid=8,8,radius=1.5"]
    assert [folder_name(label) for label in plain] == plain
    others = ["a b", "a  b", "a/b", "a:b", "..", "*", "?", "previous", "faces.zarr", "con!", "a@b."]
    names = [folder_name(label).lower() for label in others]
    assert len(set(names)) == len(others)
    assert not set(names) & set(others)
    assert all(name.replace("-", "").replace(".", "", 1).isalnum() for name in names)
    assert not any(name.startswith((".", "-", "con.")) for name in names)


def test_embeddings_in_memory_take_any_metric(tmp_path):
    @distlbp.comparators.register("cityblock-of-rows")
    def cityblock(queries, targets):
        return -abs(queries[:, None] - targets).sum(axis=-1)

    rows = embeddings(1).astype(np.float32)
    results = distlbp.run(
        TABLE,
        tmp_path,
        embeddings={"l1": rows, "l2": xr.DataArray(rows)},
        settings={"L1.metric": "cityblock-of-rows", "l2.metric": "euclidean"},
        intervals=False,
    )
    differences = rows[:, None] - rows
    expected = {"l1": -abs(differences).sum(-1), "l2": -np.square(differences).sum(-1) / 2}
    for label, scores in expected.items():
        stored = distlbp.open_dataset(tmp_path / label / "scores.zarr")["score"]
        np.testing.assert_allclose(stored, scores, atol=0.05)
    assert "--embeddings l1=ARRAY" in results["run"]["command"]

    evaluated = distlbp.evaluate(stored, intervals=True)
    (row,) = evaluated.to_dataframe().to_dict("records")
    assert row["eer"] == results.methods["l2"]["masks"]["all"]["eer"]
    assert [row["eer_low"], row["eer_high"]] == evaluated["masks"]["all"]["intervals"]["eer"]


REVERSED = xr.DataArray(embeddings(1), {"subject": ("sample", SUBJECTS[::-1])}, ("sample", "x"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "other"}, "the contenders are net"),
        ({"baseline": "net"}, "another contender"),
        ({"baseline": "net", "intervals": False}, "confidence intervals"),
        ({"degrade": "blur=1"}, "no contender reads any"),
        ({"settings": {"net.metric": "taxi"}}, "no metric 'taxi'"),
        ({"settings": {"net.grid": "2x2"}}, "only metric and normalize"),
        ({"embeddings": {"r=2": embeddings(1)}}, "only in brackets"),
        ({"embeddings": {"two\nlines": embeddings(1)}}, "one line"),
        ({"embeddings": {"net": embeddings(1)[1:]}}, "239 rows"),
        ({"embeddings": {"net": [[1, 2]]}}, "paths or arrays"),
        ({"embeddings": {"net": REVERSED}}, "not in the order"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(TABLE, tmp_path / "out", **{"embeddings": {"net": embeddings(1)}} | options)
    assert not (tmp_path / "out").exists()


def test_the_help_of_run_has_headings_with_the_common_options_first(command):
    text = command("run", "--help")
    order = ["Options:", "--out", "--method", "More contenders:", "--sweep", "Workers:", "--wait"]
    assert sorted(order, key=text.index) == order
