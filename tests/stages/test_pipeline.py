"""Train, encode, match, evaluate and export, as steps."""

import shutil
from collections import Counter, namedtuple
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from helpers import QUICK_BOOST, counting_tasks, read_manifest, save_manifest
from skimage.feature import local_binary_pattern
from sklearn.metrics import roc_curve

import distlbp
from distlbp import DistlbpError
from distlbp.kernels.patterns import uniform_table
from distlbp.methods import METHODS
from distlbp.methods.grids import AHONEN_WEIGHTS
from distlbp.runtime.progress import listening

TEST = "split == 'test'"


@pytest.fixture(scope="module")
def model(faces, tmp_path_factory):
    return distlbp.train(faces, tmp_path_factory.mktemp("model") / "m.zarr", settings=QUICK_BOOST)


@pytest.fixture(scope="module")
def features(model, faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "f.zarr"
    return distlbp.encode(model, faces, path, where=TEST, chunk_rows=10)


@pytest.fixture(scope="module")
def scores(features, tmp_path_factory):
    return distlbp.match(features, features, tmp_path_factory.mktemp("scores") / "s.zarr", tile=10)


SMALL = {
    "mblbp-boost": QUICK_BOOST,
    "lbp-boost": QUICK_BOOST,
    "highdim-lbp": {"radii": (1, 2), "cell_sides": (6, 8), "patches": 4, "components": 60},
}


def pipeline(source, folder, method, chunk=None):
    faces = distlbp.ingest(source, folder / "faces.zarr", chunk_faces=chunk or 256)
    model = distlbp.train(faces, folder / f"{method}.zarr", method, SMALL.get(method))
    features = distlbp.encode(model, faces, folder / "features.zarr", where=TEST, chunk_rows=chunk)
    return model, distlbp.match(features, features, folder / "scores.zarr", tile=chunk).load()


@pytest.mark.slow
def test_model_and_scores_are_the_same_for_threads_and_workers(tmp_path):
    # Training works on blocks of 256 faces.
    table = read_manifest(Path(distlbp.write_drawn_faces(tmp_path, subjects=48, images=6).url))
    source = table.assign(split=np.where(table.index < 264, "train", "test"))
    methods = [name for name in METHODS.built_in if name != "onnx"]  # It needs a network.
    expected = {name: pipeline(source, tmp_path / "a", name) for name in methods}
    with distlbp.connect(workers=2):
        for method, (model, scores) in expected.items():
            found = pipeline(source, tmp_path / "b", method, 20)
            assert found[0].identical(model), method
            assert found[1].identical(scores), method


@contextmanager
def workers_in_this_process(**options):
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}
    with (
        LocalCluster(processes=False, protocol="tcp", **options) as cluster,
        Client(cluster) as client,
    ):
        yield cluster, client


@pytest.mark.slow
def test_128_threads_share_the_screens_and_give_the_same_model(faces, tmp_path):
    settings = {"stumps": 64, "views": 1, "strips": 64, "screen_pairs": 200}
    expected = distlbp.train(faces, tmp_path / "few.zarr", settings=settings)
    with workers_in_this_process(n_workers=1, threads_per_worker=1) as (cluster, client):

        def grow(event):
            if (event.done, event.total) == (16, 64):
                cluster.new_spec["options"]["nthreads"] = 32
                cluster.scale(5)
                client.wait_for_workers(5)

        with listening(grow), get_task_stream() as stream:
            found = distlbp.train(faces, tmp_path / "many.zarr", settings=settings)
    assert found.identical(expected)
    tasks = Counter(task["key"][0] for task in stream.data if "screen" in task["key"][0])
    assert sum(count for _, count in tasks.most_common(2)) >= 120
    assert sum("shard" in task["key"][0] for task in stream.data) >= 128


@contextmanager
def small_workers(memory):
    """One worker that claims to have this little memory. Its process may take any amount."""
    unwatched = {f"distributed.worker.memory.{key}": False for key in ("spill", "pause")}
    with (
        dask.config.set(unwatched),
        workers_in_this_process(n_workers=1, threads_per_worker=1, memory_limit=memory) as running,
    ):
        yield running


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("mblbp-boost", {"screen_pairs": 60}),
        pytest.param("lbp-boost", {"screen_pairs": 60}, marks=pytest.mark.slow),
        pytest.param(
            "mblbp-boost",
            {"screen_pairs": 0, "stumps": 5, "impostor_pairs": 100, "genuine_pairs": 100},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_shards_that_outgrow_the_workers_lie_in_private_files(method, changes, faces, tmp_path):
    settings = QUICK_BOOST | {"stumps": 20, "views": 8} | changes
    expected = distlbp.train(faces, tmp_path / "roomy.zarr", method, settings)
    model = tmp_path / "model.zarr"
    written = {}

    def stop_after_a_screen(event):
        if event.done and event.total == settings["stumps"]:
            written.update(label_files(model))
            raise KeyboardInterrupt

    def check_files(event):
        if event.total == settings["stumps"]:
            assert label_files(model) == written
            assert not cluster.workers[0].data.disk

    with small_workers("500kB") as (cluster, _):
        with pytest.raises(KeyboardInterrupt), listening(stop_after_a_screen):
            distlbp.train(faces, model, method, settings)
        assert {mode & 0o777 for mode, _ in written.values()} == {0o600}
        with listening(check_files):
            assert distlbp.train(faces, model, method, settings).identical(expected)
    assert not label_files(model)


def label_files(model):
    """The mode and the time of writing of each file of a model's stored shards."""
    files = model.glob("record/scratch/labels-*/c/*/*/*")
    return {file: (file.stat().st_mode, file.stat().st_mtime_ns) for file in files}


@pytest.mark.slow
def test_shards_move_from_files_to_memory_when_the_cluster_has_grown(faces, tmp_path):
    settings = QUICK_BOOST | {"views": 8}
    expected = distlbp.train(faces, tmp_path / "roomy.zarr", settings=settings)
    model = tmp_path / "model.zarr"
    held = []
    with small_workers("2MB") as (cluster, client):

        def grow(event):
            if (event.done, event.total) == (10, 40):
                assert label_files(model)
                cluster.scale(4)
                client.wait_for_workers(4)
            if event.total == 40:
                sizes = client.nbytes(summary=False)
                held.append(sum(size for key, size in sizes.items() if "shard" in key[0]))

        with listening(grow):
            assert distlbp.train(faces, model, settings=settings).identical(expected)
    assert held[1] < 100_000 < 1_000_000 < held[-1]


def test_lbp_chi2_is_ahonens_method(faces, tmp_path):
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
    two = distlbp.open_dataset(faces).isel(sample=[0, 9])
    features = distlbp.encode(model, two, tmp_path / "features.zarr")
    histograms = np.zeros((2, 7, 7, 59))
    for index, crop in enumerate(two["image"].to_numpy()):
        codes = local_binary_pattern(crop, 8, 2)[34:-34, 34:-34].astype(int)
        y, x = np.indices(codes.shape)
        np.add.at(histograms[index], (y * 7 // 140, x * 7 // 108, uniform_table()[codes]), 1)
    a, b = histograms
    distance = (AHONEN_WEIGHTS[..., None] * (a - b) ** 2 / np.maximum(a + b, 1)).sum()
    score = distlbp.match(features, features, tmp_path / "scores.zarr")["score"].to_numpy()
    # scikit-image breaks a few ties the other way.
    np.testing.assert_allclose(score, [[0, -distance], [-distance, 0]], rtol=0.01)


def test_scores_equal_the_stumps_and_rates_equal_scikit_learn(model, features, scores):
    plain = xr.open_zarr(scores.encoding["source"]).load()
    counts = features["feature"].to_numpy().astype(int)
    near = abs(counts[:, None] - counts) <= model["stump_threshold"].to_numpy()
    weights = model["stump_weight"].to_numpy()
    np.testing.assert_array_equal(
        plain["score"], (near == (weights > 0)) @ abs(weights).astype(int)
    )
    assert plain["score"].dtype == np.float32

    kept = (plain["query_lighting"] != plain["target_lighting"]).to_numpy()
    genuine = (plain["query_subject"] == plain["target_subject"]).to_numpy()
    far, vr, _ = roc_curve(genuine[kept], plain["score"].to_numpy()[kept], drop_intermediate=False)
    masks = distlbp.evaluate(scores, {"light": "query.lighting != target.lighting"})["masks"]
    assert masks["light"]["vr_at_far"]["0.01"] == vr[far <= 0.01].max()
    assert (masks["all"]["genuine"], masks["all"]["impostor"]) == (6 * 6 * 5, 36 * 30)


def test_a_set_against_itself_computes_each_tile_once(features, scores, tmp_path):
    with counting_tasks() as tasks:
        distlbp.match(features, features, tmp_path / "scores.zarr", tile=10)
    assert tasks["match mblbp-boost"] == 4 * 5 // 2
    part = distlbp.match(features.isel(sample=[30, 2]), features, tmp_path / "part.zarr", tile=8)
    np.testing.assert_array_equal(part["score"], scores["score"][[30, 2]])


@pytest.mark.parametrize("tile", [None, 1, 4])
def test_templates_score_the_mean_of_their_images(tile, features, scores, tmp_path):
    names = np.array(["a", "b", "a", "", "b", ""] * 6)
    grouped = features.assign_coords(template=("sample", names))
    means = distlbp.match(grouped, grouped, tmp_path / "scores.zarr", tile=tile)
    members = [
        first + np.array(rows) for first in range(0, 36, 6) for rows in ([0, 2], [1, 4], [3], [5])
    ]
    whole = scores["score"].to_numpy()
    expected = [[whole[np.ix_(rows, columns)].mean() for columns in members] for rows in members]
    np.testing.assert_array_equal(means["score"], expected)
    assert means["query_path"][0] == "images/s0006/00.png + images/s0006/02.png"
    assert distlbp.evaluate(means)["masks"]["all"]["genuine"] == 6 * 4 * 3
    # A template is not compared with the images that it holds.
    mixed = distlbp.match(features, grouped, tmp_path / "mixed.zarr", tile=tile)
    assert distlbp.evaluate(mixed)["masks"]["all"]["genuine"] == 36 * 3


def test_only_what_a_model_depends_on_retrains_it(drawn, model, tmp_path):
    path, table = tmp_path / "model.zarr", read_manifest(drawn)
    shutil.copytree(model.encoding["source"], path)

    def retrains(table, **changes):
        faces = distlbp.ingest(save_manifest(table, tmp_path), tmp_path / "faces.zarr")
        with counting_tasks() as tasks:
            distlbp.train(faces, path, settings=QUICK_BOOST | changes)
        return bool(tasks)

    assert not retrains(table.assign(camera="a").drop(index=70))
    assert not (tmp_path / "previous").exists()
    assert retrains(table, stumps=10)
    assert distlbp.open_dataset(next((tmp_path / "previous").iterdir())).identical(model)
    assert retrains(table.assign(eye1_x=table["eye1_x"] + 1), stumps=10)
    assert not (path / "record/scratch").exists()


def test_training_faces_are_not_evaluated_unless_allowed(model, faces, tmp_path):
    every = distlbp.encode(model, faces, tmp_path / "features.zarr")
    scores = distlbp.match(every, every, tmp_path / "scores.zarr")
    with pytest.raises(DistlbpError, match=r"trained on 6 of these subjects .*`allow_overlap`"):
        distlbp.evaluate(scores)
    assert distlbp.evaluate(scores, allow_overlap=True)["masks"]["all"]["genuine"] == 360
    renamed = distlbp.open_dataset(faces).assign_coords(
        subject=("sample", np.arange(72).astype(str))
    )
    every = distlbp.encode(model, renamed, tmp_path / "features.zarr")
    with pytest.raises(DistlbpError, match="trained on 36 of these images"):
        distlbp.evaluate(distlbp.match(every, every, tmp_path / "scores.zarr"))


def test_faces_aligned_otherwise_and_other_models_features_are_refused(
    drawn, model, features, tmp_path
):
    cropped = distlbp.ingest(drawn.parent / "images", tmp_path / "faces.zarr")
    with pytest.raises(DistlbpError, match="`assume_aligned`"):
        distlbp.encode(model, cropped, tmp_path / "features.zarr")
    distlbp.encode(model, cropped, tmp_path / "features.zarr", assume_aligned=True)
    other = distlbp.train(cropped, tmp_path / "model.zarr", settings=QUICK_BOOST)
    with pytest.raises(DistlbpError, match="different models"):
        distlbp.match(distlbp.encode(other, cropped, tmp_path / "f.zarr"), features, tmp_path / "s")


def test_wrong_stores_are_refused_and_changed_faces_encoded(model, faces, tmp_path):
    with pytest.raises(DistlbpError, match=r"Expected a model store, but .* holds faces"):
        distlbp.encode(faces, faces, tmp_path / "features.zarr")
    with pytest.raises(DistlbpError, match="no usable sample with session > 99"):
        distlbp.encode(model, faces, tmp_path / "features.zarr", where="session > 99")
    dataset = distlbp.open_dataset(faces)
    darker = dataset.assign(image=dataset["image"] // 8)
    encoded = distlbp.encode(model, darker)["feature"]
    assert encoded.equals(distlbp.encode(model, distlbp.ingest(darker, tmp_path / "f"))["feature"])
    assert (encoded.values != distlbp.encode(model, dataset)["feature"].values).any()


def test_scores_that_the_disk_cannot_hold_are_refused(features, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(DistlbpError, match=r"need 5.18 kB.* 1.00 kB free.*`store_scores`"):
        distlbp.match(features, features, tmp_path / "scores.zarr")


def figures(evaluation, mask="all"):
    return [evaluation["masks"][mask][key] for key in ("genuine", "impostor", "eer", "vr_at_far")]


def test_exported_scores_evaluate_the_same(scores, tmp_path):
    rule = {"later": "query.session > target.session"}
    expected = distlbp.evaluate(scores, rule)
    distlbp.export(scores, tmp_path / "s.mtx", masks=rule)
    files = {name: str(tmp_path / f"s.{name}.mask") for name in ("later", "all")}
    bare = distlbp.evaluate(tmp_path / "s.mtx", {"later": files["later"], "every": files["all"]})
    assert figures(bare, "later") == figures(expected, "later")
    assert figures(bare, "every") == figures(expected)
    assert figures(distlbp.evaluate(scores, {"m": files["later"]}), "m") == figures(
        expected, "later"
    )
    lists = {f"{side}_list": tmp_path / f"s.{side}.xml" for side in ("query", "target")}
    assert figures(distlbp.evaluate(tmp_path / "s.mtx", **lists)) == figures(expected)
    for layout in ("csv", "5col"):
        distlbp.export(scores, tmp_path / layout, layout)
        assert figures(distlbp.evaluate(tmp_path / layout)) == figures(expected)
    with pytest.raises(DistlbpError, match="exists"):
        distlbp.export(scores, tmp_path / "csv", "csv")


def test_bobs_sample_files_give_the_published_figures(shared):
    bob = shared / "format-samples/bob"
    matrix = distlbp.evaluate(bob / "scores.mtx", {"bob": str(bob / "scores.mask")})["masks"]["bob"]
    listed = distlbp.evaluate(bob / "scores-cmc-4col.txt")["masks"]["all"]
    for mask in (matrix, listed):
        assert (mask["vr_at_far"]["0.001"], mask["eer"]) == pytest.approx((0.38, 0.08))
    assert listed["identification"]["cmc"][:5] == [0.76, 0.89, 0.96, 0.98, 1]
    assert distlbp.evaluate(bob / "dev-4col.txt")["masks"]["all"]["eer"] == pytest.approx(
        0.066987, 1e-4
    )
