"""The dry run. Its times are compared with measurements in benchmarks/estimates.py."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import QUICK_RUN, read_manifest, run_distlbp, save_manifest, set_options

import distlbp
from distlbp.experiment.estimate import estimate
from distlbp.runtime.progress import listening


def shares(found):
    return {stage["stage"]: stage["done"] for stage in found["stages"]}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_dry_run_writes_nothing_and_leaves_no_face_behind(command, drawn, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run = "run", drawn, "--out", tmp_path / "out", "--method", "lbp-chi2", "--dry-run"
    found = json.loads(command(*run, "--json", "--workers", 1))
    assert not list(tmp_path.iterdir())
    stages = ["ingest", "train", "encode", "match", "calibrate", "evaluate", "report"]
    assert shares(found) == dict.fromkeys(stages, 0)
    assert found["disk_bytes"] > 72 * 144 * 112
    assert found["seconds"] > sum(stage["seconds"] for stage in found["stages"]) > 0
    assert found["workers"] == 1


@pytest.mark.slow
def test_a_calibration_on_dev_faces_is_counted_until_it_is_stored(tmp_path):
    distlbp.write_drawn_faces(tmp_path / "photos", subjects=24, images=2)
    table = read_manifest(tmp_path / "photos/manifest.csv")
    table["split"] = table["split"].replace("train", "dev")
    run = save_manifest(table, tmp_path), tmp_path / "out"
    stages = {each["stage"]: each for each in estimate(*run, methods="gabor")["stages"]}
    # Each dev face is encoded once for every kind of damage.
    assert stages["calibrate"]["core_seconds"] > stages["encode"]["core_seconds"]
    distlbp.run(*run, methods="gabor")
    found = shares(estimate(*run, methods="gabor", masks={"first": "query.session == 1"}))
    assert (found["calibrate"], found["evaluate"]) == (1, 0)


def test_a_dry_run_refuses_what_the_run_would(drawn, tmp_path):
    table = read_manifest(drawn)
    out = tmp_path / "out"
    table.loc[71, "path"] = str(tmp_path / "photo.png")
    with pytest.raises(distlbp.DistlbpError, match=r"1 of the images do not exist: .*photo.png"):
        estimate(save_manifest(table, tmp_path), out)
    (out / "lbp-chi2").mkdir(parents=True)
    distlbp.train(drawn, out / "lbp-chi2/model.zarr", "lbp-chi2")
    with pytest.raises(distlbp.DistlbpError, match="not written by a run"):
        estimate(drawn, out)


@pytest.mark.slow
def test_it_says_what_is_done_by_what_the_run_would_reuse(command, drawn, tmp_path):
    shutil.copytree(drawn.parent, tmp_path / "photos")
    source = tmp_path / "photos" / drawn.name
    out = tmp_path / "out"
    options = {"methods": "mblbp-boost", "settings": QUICK_RUN}

    def stop_in_training(event):
        if event.stage == "train mblbp-boost" and event.done == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), listening(stop_in_training):
        distlbp.run(source, out, **options)
    before = contents(out)
    found = shares(estimate(source, out, **options))
    assert (found["ingest"], found["train"], found["encode"]) == (1, 0.25, 0)
    assert contents(out) == before

    distlbp.run(source, out, **options)
    found = estimate(source, out, **options)
    assert (set(shares(found).values()), found["disk_bytes"]) == ({1}, 0)
    run = "run", source, "--out", out, "--method", "mblbp-boost", *set_options(QUICK_RUN)
    table = command(*run, "--by", "lighting", "--dry-run")
    assert table.count("100%") == 4
    found = shares(estimate(source, out, **options, seed=1))
    assert (found["ingest"], found["train"], found["match"]) == (1, 0, 0)

    first, second, *_ = sorted(source.parent.rglob("*.png"))
    shutil.copy(first, second)
    assert set(shares(estimate(source, out, **options)).values()) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stack", "features", "embeddings", "pairs", "templates", "rules"])
def test_every_kind_of_run_is_estimated_within_its_disk(kind, drawn, faces, tmp_path, rng):
    source = drawn
    options = {"methods": "lbp-chi2"}
    table = read_manifest(drawn)
    if kind == "stack":
        labels = {"subject": ("sample", table["subject"].to_numpy(object))}
        pixels = distlbp.open_dataset(faces)["image"].to_numpy()
        source = xr.DataArray(pixels, labels, ("sample", "y", "x"))
    elif kind == "features":
        model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
        source = tmp_path / "features.zarr"
        distlbp.encode(model, faces, source)
        options = {}
    elif kind == "embeddings":
        np.save(tmp_path / "net.npy", rng.standard_normal((len(table), 64)))
        options |= {"embeddings": {"net": tmp_path / "net.npy"}, "fuse": {"sum": "net+lbp-chi2"}}
    elif kind == "pairs":
        options = {"methods": "cbp-lpp", "protocol": "pairs", "pairs": tmp_path / "pairs.csv"}
        source = save_manifest(table, tmp_path)
        rows = [f"{table['path'][k]},{table['path'][k + 3]}" for k in range(30)]
        options["pairs"].write_text("\n".join(["first,second", *rows]))
    elif kind == "templates":
        options |= {"template_size": 2, "seed": [0, 1], "degrade": {"blur": [2]}}
    else:
        options |= {"where": "source_height > 1", "masks": {"lit": "query.session == 1"}}
    out = tmp_path / "out"
    found = estimate(source, out, **options)
    distlbp.run(source, out, **options)
    assert sum(path.stat().st_blocks * 512 for path in out.rglob("*")) <= found["disk_bytes"]
    assert estimate(source, out, **options)["disk_bytes"] == 0


@pytest.mark.slow
def test_a_plug_in_in_colour_is_tried_as_it_will_run(drawn, tmp_path):
    plugin = tmp_path / "tint.py"
    plugin.write_text(
        "import distlbp\n"
        "@distlbp.methods.register('tint')\n"
        "class Tint(distlbp.methods.Method):\n"
        "    colour = True\n"
        "    def extract(self, learnt, faces):\n"
        "        return 1.0 + faces.view((8, 8), 'none')[..., 2].reshape(len(faces), 64)\n"
    )
    run = "run", drawn, "--out", tmp_path / "out", "--plugin", plugin, "--method", "tint"
    done = run_distlbp(*run, "--dry-run", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stages"][0]["disk_bytes"] > 72 * 144 * 112 * 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--method", "highdim-lbp", "--workers", "2"]])
def test_memory_and_disk_are_not_underestimated(options, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.estimates import watch

    source = distlbp.write_drawn_faces(tmp_path / "photos", subjects=120, images=6)
    out = tmp_path / "out"
    run = [sys.executable, "-m", "distlbp", "run", str(source), "--out", str(out), *options]
    found = json.loads(subprocess.check_output([*run, "--dry-run", "--json"]))
    _, memory, disk = watch(run, out, has_workers=bool(options))
    assert memory <= found["memory_bytes"] <= 4 * memory
    assert disk <= found["disk_bytes"] <= 5 * disk


@pytest.mark.slow
def test_shards_that_memory_cannot_hold_count_as_disk(drawn, tmp_path, monkeypatch):
    def disk_with(memory):
        monkeypatch.setattr("distlbp.runtime.tasks.usable_memory", lambda: memory)
        return estimate(drawn, tmp_path / "out", methods="mblbp-boost")["disk_bytes"]

    views = 8 * sum(read_manifest(drawn)["split"] == "train")
    assert disk_with(10**6) > disk_with(10**12) + views * 70_000
