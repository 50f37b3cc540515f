"""No graph carries per-image data that its tasks could read from a store."""

import pickle
from unittest import mock

import cloudpickle
import dask.threaded
import numpy as np
import pytest
from helpers import read_manifest, save_manifest

import distlbp
from distlbp.stores.faces import open_faces
from distlbp.stores.features import Features

MILLION = 10**6


@pytest.fixture(scope="module")
def model(faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "model.zarr"
    return distlbp.train(faces, path, "lbp-chi2", {"grid": 2})


def test_the_graphs_of_a_whole_ingest_hold_no_names_and_no_thumbnails(drawn, tmp_path):
    with mock.patch("dask.threaded.get", wraps=dask.threaded.get) as get:
        for _ in range(2):
            distlbp.ingest(drawn, tmp_path / "faces.zarr")
    graphs = [cloudpickle.dumps(call.args[0]) for call in get.call_args_list]
    assert len(graphs) >= 4
    assert not any(b".png" in graph for graph in graphs)
    assert max(map(len, graphs)) < 6000  # The thumbnails take 41,000 bytes.


def test_tasks_that_read_their_landmarks_from_the_store_give_the_same_features(drawn, tmp_path):
    faces = distlbp.ingest(save_manifest(read_manifest(drawn)[:4], tmp_path), tmp_path / "faces")
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": 1, "size": 16})
    rows = np.arange(2100) % 4
    lazy = distlbp.encode(model, open_faces(faces).take(rows), chunk_rows=10)["feature"].data
    sent = cloudpickle.dumps(lazy)
    assert b"nose_x/c/0" in sent
    expected = distlbp.encode(model, faces)["feature"].to_numpy()[rows[-10:]]
    np.testing.assert_array_equal(pickle.loads(sent)[-10:], expected)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ingest", "encode", "match"])
def test_the_graph_for_a_million_images_is_under_5_mb(stage, faces, model, tmp_path):
    rows, out = np.arange(MILLION) % 72, tmp_path / "out.zarr"
    if stage == "ingest":
        lines = (f"images/{row}.jpg,{row // 10}\n" for row in range(MILLION))
        (manifest := tmp_path / "many.csv").write_text("path,subject\n" + "".join(lines))
        arguments = manifest, out
    elif stage == "encode":
        arguments = model, open_faces(faces).take(rows), out
    else:
        features = Features.open(distlbp.encode(model, faces, tmp_path / "features")).take(rows)
        arguments = features, features, out
    with (
        mock.patch("dask.threaded.get", side_effect=InterruptedError) as get,
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10**15)),
        pytest.raises(InterruptedError),
    ):
        getattr(distlbp, stage)(*arguments)
    graph = get.call_args.args[0]
    assert len(graph) > 900
    assert len(cloudpickle.dumps(graph)) < 5e6
