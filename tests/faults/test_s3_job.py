"""The whole job with its source and its stores on S3, and an S3 that fails."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from faults.jobs import MASKS, METHOD, SETTINGS, assert_same_outcome
from helpers import counting_tasks
from servers import free_port

import distlbp
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.folders import list_files
from distlbp.formats.manifest import read_manifest
from distlbp.formats.sources import read_source
from distlbp.locations import Location

pytestmark = pytest.mark.slow


def test_a_changed_parameter_replaces_the_stores_in_a_bucket(s3, drawn, tmp_path):
    def run(source, out, settings=SETTINGS):
        with counting_tasks() as tasks:
            distlbp.run(source, out, methods=[METHOD], settings=settings, masks=MASKS)
        return tasks

    bucket, folder = Location(s3), drawn.parent
    names = [str(path.relative_to(folder)) for path in (drawn, *folder.rglob("*.png"))]
    bucket.for_each(lambda name: (bucket / name).write((folder / name).read_bytes()), names)
    source, out = bucket / drawn.name, bucket / "results [1]"

    assert run(source, out, SETTINGS | {f"{METHOD}.stumps": 10})["ingest"]
    assert not run(source, out)["ingest"]
    run(drawn, tmp_path / "local")
    assert_same_outcome(out, tmp_path / "local")
    assert (out / METHOD).names() == ["features.zarr", "model.zarr", "previous", "scores.zarr"]
    (kept,) = (out / METHOD / "previous").names()
    assert distlbp.open_dataset(out / METHOD / "previous" / kept).sizes["stump"] == 10
    (_, results) = sorted((out / "previous").names(), key=lambda name: name.endswith(".json"))
    earlier = json.loads((out / "previous" / results).read())
    assert earlier["methods"][METHOD]["parameters"]["stumps"] == 10
    hidden = [name for name in out.names() if name.startswith(".")]
    assert hidden == [".distlbp-status", ".distlbp-stores"]


@pytest.fixture(params=["no connection", 403, 500, 503])
def failing(request, s3, monkeypatch):
    """The bucket's URL, now at an endpoint that is down or answers everything with an error."""

    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    filesystem = Location(s3).filesystem
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever).start()
        port = free_port() if request.param == "no connection" else server.server_port
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(type(filesystem), "retries", 1)
        filesystem.clear_instance_cache()
        yield Location(s3)
        server.shutdown()


def test_an_outage_is_one_message_and_never_an_unreadable_image(failing, drawn, tmp_path):
    table = read_source(drawn)
    table.loc[3, "location"] = str(failing / "face.png")
    matrix = BeeMatrix(failing / "scores.mtx", (2, 2), False, "", "", False, "<f4", 0)
    for action in (
        lambda: distlbp.ingest(table, tmp_path / "faces.zarr", skip_unreadable=True),
        lambda: list_files(failing / "faces"),
        lambda: read_manifest(failing / "manifest.csv"),
        lambda: matrix.read(slice(2), slice(2)),
    ):
        with pytest.raises(distlbp.DistlbpError, match=f"^Cannot (reach|read) {failing}"):
            action()
    assert not (tmp_path / "faces.zarr/zarr.json").exists()


def test_a_web_server_that_is_down_is_not_a_missing_image():
    pytest.importorskip("aiohttp")
    with pytest.raises(distlbp.DistlbpError, match=r"Cannot reach .*connect"):
        Location(f"http://127.0.0.1:{free_port()}/face.png").size()
