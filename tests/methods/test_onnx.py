"""The method onnx, on tiny networks; and in slow tests, a real one and a plug-in on workers."""

import json
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from helpers import counting_tasks, read_manifest, run_distlbp, save_manifest
from networks import expected_rows, save_graph, save_network
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image
from servers import wait_until

import distlbp
from distlbp import DistlbpError
from distlbp.methods import make_method
from distlbp.stages.model import Model
from distlbp.stores.samples import face_block


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("network") / "tiny.onnx")


@pytest.fixture(scope="module")
def photos(drawn, tmp_path_factory):
    """The manifest of the drawn faces, with a colour for each subject."""
    folder = tmp_path_factory.mktemp("photos")
    table = read_manifest(drawn)
    tints = np.random.default_rng(0).uniform(0.4, 1, (12, 3))
    for row, path in table["path"].items():
        rgb = np.asarray(Image.open(path))[..., None] * tints[row // 6]
        table.loc[row, "path"] = str(folder / f"{row}.jpg")
        Image.fromarray(rgb.astype(np.uint8)).save(table.loc[row, "path"])
    return save_manifest(table, folder)


@pytest.fixture(scope="module")
def colour_faces(photos):
    return distlbp.ingest(photos, photos.parent / "faces.zarr", colour=True)


@pytest.fixture(scope="module")
def model(colour_faces, network):
    return distlbp.train(colour_faces, network.parent / "model.zarr", "onnx", {"weights": network})


def as_faces(pixels):
    stack = xr.DataArray(pixels, dims=("sample", "y", "x", "channel"))
    return distlbp.ingest(stack.assign_coords(subject=stack["sample"]), colour=True)


def rows_of(faces, **settings):
    """The embeddings as the network gives them, before they are scaled and rounded."""
    method = make_method("onnx", settings)
    return method.rows(method.learn(None), face_block(faces, colour=method.colour))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (("batch", 3, 112, 112), {}),
        (("batch", 3, 160, 160), {}),
        ((1, 3, 112, 96), {}),
        ((2, 32, 32, 3), {}),
        ((None, 3, "height", "width"), {}),
        (("batch", 3, 32, 32), {"dtype": TensorProto.FLOAT16}),
        (("batch", 3, 32, 32), {"save_as_external_data": True, "size_threshold": 0}),
    ],
)
def test_aligned_faces_go_in_as_they_are_in_any_layout(shape, options, rng, tmp_path):
    sides = [side for side in shape[1:] if side != 3]
    pixels = rng.integers(0, 256, (5, *(112 if isinstance(n, str) else n for n in sides), 3), "u1")
    file = save_network(tmp_path / "net.onnx", shape, **options)
    rows = rows_of(as_faces(pixels), weights=file)
    np.testing.assert_allclose(rows, expected_rows(pixels), atol=1e-5)


def test_settings_say_how_pixels_go_in(network, rng, tmp_path):
    pixels = rng.integers(0, 256, (3, 32, 32, 3), np.uint8)
    faces = as_faces(pixels)
    luma = np.rint(pixels @ [0.299, 0.587, 0.114])[..., None]
    one_channel = save_network(tmp_path / "grey.onnx", ("batch", 1, 32, 32))
    whole_numbers = save_network(tmp_path / "u8.onnx", (1, 32, 32, 3), dtype=TensorProto.UINT8)
    cases = [
        (
            {"channels": "bgr", "mean": "10,20,30", "scale": 2},
            expected_rows(pixels[..., ::-1], np.array([10, 20, 30]), 2),
        ),
        ({"mirror": True}, expected_rows(pixels) + expected_rows(pixels[:, :, ::-1])),
        ({"providers": "CUDAExecutionProvider, cpu"}, expected_rows(pixels)),
        ({"weights": one_channel}, expected_rows(luma)),
        ({"weights": whole_numbers}, expected_rows(pixels, 0, 1)),
    ]
    for settings, expected in cases:
        rows = rows_of(faces, **{"weights": network} | settings)
        np.testing.assert_allclose(rows, expected, atol=1e-3 * np.abs(expected).max())


def test_photos_are_grouped_in_colour(photos, colour_faces, model):
    table = read_manifest(photos)[:12].drop(columns="subject")
    expected = distlbp.group(distlbp.encode(model, colour_faces.isel(sample=slice(12))))
    assert distlbp.group(table, model)["group"].tolist() == expected["group"].tolist()


def test_a_photo_whose_colour_alone_changed_is_encoded_again(photos, model, rng, tmp_path):
    table = read_manifest(photos)[:1].assign(path=str(tmp_path / "face.png"))
    shape = np.asarray(Image.open(read_manifest(photos)["path"][0])).shape[:2]
    is_set = rng.integers(0, 2, (*shape, 1))
    found = []
    for colour in ([100, 0, 0], [30, 30, 30]):  # Both have the luma 30.
        Image.fromarray((is_set * colour).astype(np.uint8)).save(table["path"][0])
        found.append(distlbp.encode(model, table, tmp_path / "features").compute())
    assert found[0]["digest"].equals(found[1]["digest"])
    assert not np.array_equal(found[0]["feature"], found[1]["feature"])


def test_the_network_gets_the_crops_that_users_can_write(colour_faces, network):
    few = colour_faces.isel(sample=[0, 9, 20])
    crops = distlbp.crops(few, 32).to_numpy()
    np.testing.assert_allclose(rows_of(few, weights=network), expected_rows(crops), atol=1e-5)


def test_grey_faces_are_taken_only_if_the_settings_say_so(faces, network, model, tmp_path):
    with pytest.raises(DistlbpError, match="ingested without it"):
        distlbp.encode(model, faces)
    few = distlbp.open_dataset(faces).isel(sample=[0, 9])
    expected = expected_rows(distlbp.crops(few, 32).to_numpy())
    np.testing.assert_allclose(rows_of(few, weights=network, channels="grey"), expected, atol=1e-5)


def test_the_lazy_chain_equals_the_stored_one(photos, colour_faces, model, network, tmp_path):
    lazy_faces = distlbp.ingest(photos, colour=True)
    lazy_model = distlbp.train(lazy_faces, tmp_path / "model", "onnx", {"weights": network})
    assert lazy_model.identical(model)
    lazy = distlbp.encode(lazy_model, lazy_faces)
    stored = distlbp.encode(model, colour_faces, tmp_path / "features", chunk_rows=7)
    assert lazy["feature"].chunks
    np.testing.assert_array_equal(lazy["feature"], stored["feature"])
    results = distlbp.evaluate(distlbp.similarity(lazy, lazy))
    assert results == distlbp.evaluate(distlbp.match(stored, stored, tmp_path / "scores"))
    assert results["masks"]["all"]["eer"] < 0.3


def test_a_model_keeps_its_weights_and_follows_their_content(colour_faces, model, tmp_path):
    few = colour_faces.isel(sample=[0, 1])
    file = save_network(tmp_path / "moved.onnx")
    same = distlbp.train(few, tmp_path / "model", "onnx", {"weights": file})
    assert Model.open(same).identity == Model.open(model).identity
    before = distlbp.encode(same, few, tmp_path / "features")["feature"].to_numpy()

    save_network(file, seed=1)
    other = distlbp.train(few, tmp_path / "model", "onnx", {"weights": file})
    file.unlink()
    after = distlbp.encode(other, few, tmp_path / "features")["feature"].to_numpy()
    assert (before != after).any()


def test_a_process_loads_a_network_once(colour_faces, tmp_path, monkeypatch):
    import onnxruntime

    sessions = []

    def counted(*arguments, start=onnxruntime.InferenceSession, **options):
        sessions.append(arguments)
        return start(*arguments, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", counted)
    settings = {"weights": save_network(tmp_path / "new.onnx", seed=2)}
    trained = distlbp.train(colour_faces, tmp_path / "model", "onnx", settings)
    distlbp.encode(trained, colour_faces, tmp_path / "features", chunk_rows=9)
    assert len(sessions) == 1


def faulty(path, *then):
    return save_network(path, then=then, outputs=["out"])


def passing_on(path, **inputs):
    forms = {name: (TensorProto.FLOAT, shape) for name, shape in inputs.items()}
    return save_graph(path, [make_node("Sum", list(inputs), ["out"])], forms, ["out"])


def without_its_weights(path):
    save_network(path, save_as_external_data=True, size_threshold=0, location="weights")
    path.with_name("weights").unlink()


FAULTS = {
    "There is no file": lambda path: None,
    "is not an ONNX file": lambda path: path.write_bytes(b"PK\3\4 a PyTorch file"),
    "or is not whole": lambda path: path.write_bytes(save_network(path).read_bytes()[:999]),
    "cannot load": lambda path: path.write_bytes(b""),
    "keeps its weights in another file": without_its_weights,
    "it has 2 inputs": lambda path: passing_on(path, a=[1, 3, 8, 8], b=[1, 3, 8, 8]),
    "not a batch of images": lambda path: passing_on(path, a=["batch", 64]),
    "not one vector for each": lambda path: passing_on(path, a=["batch", 3, 8, 8]),
    "gives NaN": lambda path: faulty(path, make_node("Sqrt", ["rows"], ["out"])),
    "one output for different": lambda path: faulty(path, make_node("Sub", ["rows"] * 2, ["out"])),
    "in another batch": lambda path: faulty(path, make_node("Softmax", ["rows"], ["out"], axis=0)),
    "several vectors": lambda path: save_network(path, outputs=["rows", "flat"]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_is_no_face_model_gets_one_clear_error(message, tmp_path, capfd):
    FAULTS[message](tmp_path / "bad.onnx")
    with pytest.raises(DistlbpError, match=message) as raised:
        make_method("onnx", {"weights": tmp_path / "bad.onnx"})
    assert "bad.onnx" in str(raised.value)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"providers": "gpu"}, "no execution provider 'gpu'"),
        ({"providers": "qnn"}, "cannot start QNNExecutionProvider"),
        ({"output": "fc1"}, "no output 'fc1'. Choose from rows"),
        ({"mean": "1,2"}, "one number, or three"),
        ({"scale": 0}, "greater than 0"),
        ({"weights": ""}, "needs a network"),
    ],
)
def test_wrong_settings_are_refused(settings, message, network, colour_faces, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        distlbp.train(colour_faces, tmp_path / "m", "onnx", {"weights": network} | settings)


def test_one_of_several_outputs_can_be_named(tmp_path, rng):
    pixels = rng.integers(0, 256, (2, 32, 32, 3), np.uint8)
    file = save_network(tmp_path / "two.onnx", outputs=["flat", "rows"])
    rows = rows_of(as_faces(pixels), weights=file, output="rows")
    np.testing.assert_allclose(rows, expected_rows(pixels), atol=1e-5)


@pytest.mark.slow
def test_verify_and_a_gallery_score_photos_in_colour(photos, network, tmp_path):
    plain = read_manifest(photos)[["path", "subject"]].iloc[::12]
    trained = distlbp.train(plain, tmp_path / "model", "onnx", {"weights": network})
    features = distlbp.encode(trained, plain)
    scores = distlbp.similarity(features, features).to_numpy()
    assert distlbp.verify(trained, *plain["path"][:2]) == scores[0, 1]
    first = features.isel(sample=[0])
    with distlbp.Gallery(tmp_path / "gallery") as gallery:
        gallery.enroll(plain[1:], model=trained)
        assert gallery.search(plain[:1]).to_json() == gallery.search(first).to_json()


@pytest.mark.slow
def test_a_bin_is_scored_as_the_network_scores_its_images(rng, tmp_path):
    pixels = rng.integers(0, 256, (40, 7, 7, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    files = []
    for image in pixels:
        Image.fromarray(image).save(tmp_path / "face.png")
        files.append((tmp_path / "face.png").read_bytes())
    (tmp_path / "set.bin").write_bytes(pickle.dumps((files, [True, False] * 10)))
    settings = {"net.weights": save_network(tmp_path / "net.onnx", ("batch", 3, 112, 112))}
    distlbp.run(tmp_path / "set.bin", tmp_path / "out", methods=["net=onnx"], settings=settings)
    features = distlbp.open_dataset(next((tmp_path / "out/net").rglob("features.zarr")))
    expected = expected_rows(pixels[[int(path[-9:-4]) for path in features["path"].values]])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    scores = distlbp.similarity(features, features)
    np.testing.assert_allclose(scores, expected @ expected.T, atol=1e-3)


@pytest.mark.slow
def test_a_run_normalises_fuses_and_degrades_it(photos, network, command, tmp_path):
    arguments = [
        *("run", photos, "--out", tmp_path, "--method", "lbp-chi2", "--fuse", "both=net+lbp-chi2"),
        *("--method", "net=onnx", "--set", f"net.weights={network}", "--degrade", "cover=0.9"),
        *("--method", "norm=onnx", "--set", f"norm.weights={network}", "--set", "norm.normalize=s"),
    ]
    command(*arguments)
    methods = json.loads((tmp_path / "results.json").read_text())["methods"]
    for label in ("net", "norm", "both"):
        clean = methods[label]["masks"]["all"]["eer"]
        assert clean < 0.3
        assert methods[label]["degraded"]["cover=0.9"]["eer"] > clean
    with counting_tasks() as tasks:
        command(*arguments)
    assert not [stage for stage in +tasks if stage.startswith("encode")]


@pytest.mark.slow
def test_it_is_calibrated_fused_and_normalised_step_by_step(photos, colour_faces, model, tmp_path):
    grey = distlbp.train(colour_faces, tmp_path / "grey", "lbp-chi2", {"grid": 2})
    fused = distlbp.fuse([model, grey], photos, tmp_path / "fused")
    distlbp.calibrate(fused, photos)
    features = distlbp.encode(model, colour_faces)
    normalized = distlbp.normalize(
        features.isel(sample=slice(36)), features.isel(sample=slice(36, 72))
    )
    for each in (distlbp.encode(fused, photos), normalized):
        assert distlbp.evaluate(distlbp.similarity(each, each))["masks"]["all"]["eer"] < 0.3


PLUGIN = """
import os, threading
import numpy as np
import distlbp

@distlbp.methods.register("locked")
class Locked(distlbp.methods.Method):
    colour = True
    log: str = ""

    def load(self):
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)
        return threading.Lock(), np.random.default_rng(0).normal(size=(8 * 8 * 3, 16))

    def extract(self, learnt, faces):
        lock, matrix = self.loaded
        with lock:
            return (faces.crops(8).reshape(len(faces), -1) - 127.5) @ matrix
"""


@pytest.mark.slow
def test_a_plugin_whose_model_cannot_be_pickled_runs_on_two_workers(photos, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    done = run_distlbp(
        *("run", photos, "--out", tmp_path / "out", "--workers", 2, "--method", "locked"),
        *("--plugin", tmp_path / "plugin.py", "--set", f"log={tmp_path / 'log'}"),
    )
    assert done.returncode == 0, done.stderr
    processes = (tmp_path / "log").read_text().split()
    assert len(processes) == len(set(processes)) > 1
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["methods"]["locked"]["masks"]["all"]["eer"] < 0.3


@pytest.mark.slow
def test_a_real_network_on_two_workers_resumes_after_a_kill(shared, tmp_path):
    weights = shared / "models/facenet.onnx"
    if not weights.exists():
        pytest.skip("needs a real network in ../shared/models")
    table = read_manifest(shared / "faces/lfw-colour/manifest.csv")[:600].assign(split="test")
    arguments = [
        *("run", save_manifest(table, tmp_path), "--out", tmp_path / "out", "--workers", 2),
        *("--method", "net=onnx", "--set", f"net.weights={weights}"),
    ]
    record = tmp_path / "out/net/features.zarr/record/chunks"
    command = [sys.executable, "-m", "distlbp", *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_until(lambda: list(record.glob("*.0")), 600)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert not (record.parent / "contents").exists()
    finished = {path: path.stat().st_mtime_ns for path in record.glob("*.0")}

    done = run_distlbp(*arguments)
    assert done.returncode == 0, done.stderr
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["methods"]["net"]["masks"]["all"]["vr_at_far"]["0.001"] > 0.8
