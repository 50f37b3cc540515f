import json
import subprocess
import sys

import pytest
from helpers import QUICK_BOOST, QUICK_RUN, run_distlbp, set_options


@pytest.mark.slow
def test_a_run_starts_its_own_cluster_and_equals_the_steps(command, drawn, tmp_path):
    mask = "lit=query.lighting != target.lighting"
    done = run_distlbp(
        "run", drawn, "--out", tmp_path, "--mask", mask, "--workers", 2, *set_options(QUICK_RUN)
    )
    assert done.returncode == 0, done.stderr
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert "train mblbp-boost: 40/40" in done.stderr
    assert "Warning" not in done.stderr
    expected = json.loads((tmp_path / "results.json").read_text())["methods"]["mblbp-boost"]
    assert f"{100 * expected['masks']['lit']['eer']:.2f}" in done.stdout

    faces, model, features, scores = (tmp_path / f"step-{name}" for name in "abcd")
    assert "72 faces" in command("ingest", drawn, faces)
    command("train", faces, model, "--method", "mblbp-boost", *set_options(QUICK_BOOST))
    command("encode", model, faces, features, "--where", "split == 'test'")
    assert "36 × 36 scores" in command("match", features, features, scores)
    printed = command("evaluate", scores, "--mask", mask, "--intervals", "--json")
    assert json.loads(printed)["masks"] == expected["masks"]
    assert "1,080" in command("evaluate", scores)
    assert len(command("export", scores, tmp_path / "s.mtx").splitlines()) == 4
    assert command("report", tmp_path).strip() == str(tmp_path / "report.html")
    assert "Blank images: 0" in command("audit", faces)


@pytest.mark.slow
def test_a_mistake_on_a_worker_is_one_message(tmp_path):
    (tmp_path / "faces/a").mkdir(parents=True)
    (tmp_path / "faces/a/\x1b[2J.png").write_text("no picture")
    done = run_distlbp("ingest", tmp_path / "faces", tmp_path / "out", "--workers", 1)
    assert done.returncode == 2
    assert "a/\\x1b[2J.png" in done.stderr
    assert "Traceback" not in done.stderr


def test_options_override_a_config_file(command, faces, tmp_path):
    (tmp_path / "e.toml").write_text(
        "methods = ['lbp-chi2']\nseed = 4\n[masks]\n'[b]' = 'query.session == 1'"
    )
    table = command("run", faces, "--out", tmp_path, "--config", tmp_path / "e.toml", "--seed", 0)
    assert "[b]" in table
    results = json.loads((tmp_path / "results.json").read_text())
    assert (list(results["methods"]), results["run"]["seed"]) == (["lbp-chi2"], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "lbp"], "no method 'lbp'"),
        (["--set", "stumps"], "--set takes NAME=VALUE"),
        (["--mask", "query.a != target.a"], "--mask takes NAME=VALUE"),
        (["--mask", "a=x", "--mask", "a=y"], "gives a twice"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--seed", "x"], "--seed"),
    ],
)
def test_mistakes_get_a_message_and_status_2(arguments, message, command, faces, tmp_path):
    assert message in command("run", faces, "--out", tmp_path, *arguments, status=2)


def test_evaluate_takes_labels_from_a_key_or_a_named_column(command, tmp_path):
    rows = [("a", "b", 0.9, 1), ("a", "c", 0.2, 0), ("d", "e", 0.1, 1), ("d", "f", 0.8, 0)]
    rows += [("g", "h", 0.7, 1)]
    (tmp_path / "scores").write_text("".join(f"{a} {b} {score}\n" for a, b, score, _ in rows))
    (tmp_path / "key").write_text("".join(f"{same} {a} {b}\n" for a, b, _, same in rows))
    table = "".join(f"{score},{same},{1 - same}\n" for _, _, score, same in rows)
    (tmp_path / "table.csv").write_text(f"score,first,second\n{table}")
    for arguments in (
        [tmp_path / "scores", "--key", tmp_path / "key"],
        [tmp_path / "table.csv", "--label-column", "first"],
    ):
        mask = json.loads(command("evaluate", *arguments, "--json"))["masks"]["all"]
        assert (mask["genuine"], mask["impostor"]) == (3, 2)


def test_help_loads_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "distlbp", "run", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--scheduler" in done.stdout
    assert not {"numpy", "dask", "pandas", "numba"} & set(done.stderr.split())
