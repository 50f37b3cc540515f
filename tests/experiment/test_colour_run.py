from pathlib import Path

import pandas as pd
import pytest
from helpers import read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError


@pytest.fixture(scope="module")
def tinted(drawn, tmp_path_factory):
    """Three photos of each drawn subject. Only their red says who is who."""
    folder = tmp_path_factory.mktemp("tinted")
    table = read_manifest(drawn).groupby("subject").head(3).reset_index(drop=True)
    for row, subject in enumerate(pd.factorize(table["subject"])[0]):
        grey = Image.open(table.loc[row, "path"]).convert("L")
        red = Image.new("L", grey.size, 20 * int(subject))
        table.loc[row, "path"] = str(folder / f"{row}.png")
        Image.merge("RGB", (red, grey, grey)).save(table.loc[row, "path"])
    return save_manifest(table, folder)


@pytest.fixture(scope="module")
def redness():
    @distlbp.methods.register("redness")
    class Redness(distlbp.methods.Method):
        colour = True

        def extract(self, learnt, faces):
            red = faces.in_colour().images[:, 80, 56, :1].astype("float32")
            return red * [1, -1] + [1, 256]

    return "redness"


@pytest.mark.slow
def test_a_run_ingests_in_colour_for_a_method_that_needs_it(tinted, redness, faces, tmp_path):
    results = distlbp.run(tinted, tmp_path / "out", methods=redness, degrade="cover=0;1")
    method = results["methods"][redness]
    assert method["masks"]["all"]["eer"] == method["degraded"]["cover=0"]["eer"] == 0
    assert method["degraded"]["cover=1"]["eer"] > 0.3
    timed = distlbp.run(tinted, tmp_path / "out", methods=redness, protocol="kfold", folds=2)
    assert timed["methods"][redness]["seconds_per_probe"] > 0


def test_grey_faces_and_a_missing_network_are_refused_before_any_work(redness, faces, tmp_path):
    for method, message in ((redness, "Colour is needed"), ("onnx", "needs a network")):
        with pytest.raises(DistlbpError, match=message):
            distlbp.run(faces, tmp_path / "out", methods=method)
    assert not (tmp_path / "out").exists()


def test_the_commands_ingest_in_colour_and_write_crops(command, tinted, tmp_path):
    command("ingest", tinted, tmp_path / "faces.zarr", "--colour")
    options = ("--size", 56, "--where", "split == 'test'")
    printed = command("crops", tmp_path / "faces.zarr", tmp_path / "crops", *options)
    table = read_manifest(Path(printed.strip()))
    crop = Image.open(table["path"].iloc[-1])
    assert (len(table), crop.size, crop.getpixel((28, 28))[0]) == (18, (56, 56), 220)
