"""Plug-ins on real worker processes: installed as a package, or known to the driver alone."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import run_distlbp

import distlbp
from distlbp import DistlbpError, Gallery

pytestmark = pytest.mark.slow

CODE = """
import numpy as np
import distlbp

@distlbp.codes.register("slopes", bins=4)
def slopes(images, scale, step=1):
    pixels = images.astype(int)
    centre = pixels[:, scale:, scale:] - step
    return (centre >= pixels[:, :-scale, scale:]) + 2 * (centre >= pixels[:, scale:, :-scale])
"""
OTHER_PARTS = """
@distlbp.comparators.register("city-block")
def city_block(queries, targets):
    return -abs(queries[:, None] - targets).sum(axis=-1)

@distlbp.methods.register("thumbnail")
class Thumbnail(distlbp.methods.Method):
    side: int = 12

    def extract(self, learnt, faces):
        return faces.view((self.side, self.side), "none").reshape(len(faces), -1)
"""
#: A process of its own, so that the tests' process stays without the plug-in.
DRIVER = """
import json, sys
import distlbp

if __name__ == "__main__":
    plugin, photos, faces, contenders = sys.argv[1:]
    distlbp.load_plugin(plugin)
    found = {}
    with distlbp.connect(workers=2):
        for name, (method, settings) in json.loads(contenders).items():
            model = distlbp.train(faces, f"{name}/model.zarr", method, settings)
            distlbp.encode(model, faces, f"{name}/features.zarr")
            with distlbp.Gallery(f"{name}/gallery.zarr") as gallery:
                gallery.enroll(photos, model=model, where="split == 'test'")
                gallery.enroll(faces)
                found[name] = gallery.search(photos, top=2, fpir=0.5).to_json()
    print(json.dumps(found))
"""


def install(folder):
    """Write a wheel and install it with pip, which needs no network for that."""
    info = "slopes-1.0.dist-info"
    files = {
        "slopes.py": CODE,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: slopes\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[distlbp.plugins]\nslopes = slopes\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    wheel = folder / "slopes-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, folder / "site", wheel], check=True, capture_output=True)
    return os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))


def output(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_an_installed_code_runs_through_an_experiment_and_a_gallery(drawn, tmp_path):
    path, out, gallery = install(tmp_path), tmp_path / "out", tmp_path / "gallery.zarr"
    model = out / "lbp-chi2" / "model.zarr"

    def on_workers(*arguments):
        return output(run_distlbp(*arguments, "--workers", 2, PYTHONPATH=path))

    method = ["--method", "lbp-chi2", "--set", "lbp-chi2.code=slopes", "--set", "lbp-chi2.grid=3x2"]
    on_workers("run", drawn, "--out", out, *method)
    assert distlbp.open_dataset(out / "lbp-chi2" / "features.zarr").sizes["element"] == 3 * 2 * 4
    on_workers("gallery", "enroll", gallery, drawn, "--model", model)
    found = json.loads(on_workers("gallery", "search", gallery, drawn, "--json"))
    assert len(found) == 72
    assert all(probe["hits"][0]["path"] == probe["path"] for probe in found)

    photo = drawn.parent / found[0]["path"]
    refused = run_distlbp("verify", model, photo, photo, "--assume-aligned")
    assert refused.returncode == 2
    (line,) = refused.stderr.splitlines()
    assert "There is no code 'slopes'" in line


def test_parts_that_only_the_driver_has_work_in_galleries(drawn, faces, tmp_path):
    contenders = {
        "slopes": ("lbp-chi2", {"code": "slopes", "step": 3, "grid": "3x2"}),
        "city-block": ("lbp-chi2", {"scoring": "city-block", "grid": "2x2"}),
        "thumbnail": ("thumbnail", {"side": 8, "scoring": "city-block"}),
        "learnt": ("thumbnail", {"side": 8, "scoring": "lpp"}),
    }
    # Apart from the script and the working folder, from both of which workers could import.
    (tmp_path / "elsewhere").mkdir()
    (plugin := tmp_path / "elsewhere" / "mine.py").write_text(CODE + OTHER_PARTS)
    (tmp_path / "driver.py").write_text(DRIVER)
    command = [sys.executable, "driver.py", plugin, drawn, faces, json.dumps(contenders)]
    found = json.loads(
        output(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))
    )

    assert distlbp.open_dataset(tmp_path / "slopes/model.zarr").attrs["parameters"]["step"] == 3
    for name, probes in found.items():
        features = distlbp.open_dataset(tmp_path / name / "features.zarr")
        rows, subjects = features["feature"].values.astype(float), features["subject"].values
        assert [probe["hits"][0]["path"] for probe in probes] == features["path"].values.tolist()
        if name not in ("slopes", "learnt"):
            distances = abs(rows[:, None] - rows).sum(axis=-1)
            others = np.where(subjects[:, None] == subjects, np.inf, distances).min(axis=1)
            assert [-probe["hits"][1]["score"] for probe in probes] == others.tolist()

        gallery = Gallery(tmp_path / name / "gallery.zarr")
        for use in (gallery.search, gallery.enroll):
            for source in (drawn, faces, features):
                with pytest.raises(DistlbpError, match=r"There is no \w+ '.*install the plug-in"):
                    use(source)
        assert gallery.info()["alignment"] == "eyes"
        assert gallery.remove(subjects[0]) == 6
        assert len(gallery.entries()) == 66
        assert subjects[0] not in set(gallery.entries()["subject"])

    # A model's features are no imported embeddings, whatever the registry knows of their method.
    with pytest.raises(DistlbpError, match="needs a model"):
        Gallery(tmp_path / "new.zarr").enroll(tmp_path / "slopes" / "features.zarr")
