"""Sources behind hosts, archives and caches, on servers that are not always willing."""

import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from PIL import Image
from servers import listeners, running, wait_until

import distlbp
from distlbp.formats.sources import read_source
from distlbp.locations import Location

SUBJECTS = ["100% #1", "Ann Lee", "Zoë"]
PATHS = [f"{subject}/{shot}.png" for subject in SUBJECTS for shot in (1, 2)]


@pytest.fixture
def site(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "site/my faces"
    for path in PATHS:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(144, 112), dtype=np.uint8)).save(folder / path)
    rows = "".join(f"{path},{path.partition('/')[0]}\n" for path in PATHS)
    (folder / "manifest.csv").write_text(f"path,subject\n{rows}", encoding="utf-8")
    for kind in "zip", "gztar":
        shutil.make_archive(str(tmp_path / "all"), kind, folder.parent)
    (tmp_path / "all.tar.gz").rename(tmp_path / "all.tgz")
    shutil.copy(tmp_path / "all.zip", folder.parent)
    return folder.parent


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        for ending, status in self.server.refusals.items():
            if self.path.endswith(ending):
                return self.send_error(status)
        return super().send_head()

    def send_header(self, keyword, value):
        if keyword != "Content-Length" or self.server.tells_length:
            super().send_header(keyword, value)

    def copyfile(self, source, stream):
        with suppress(ConnectionError):
            super().copyfile(source, stream)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(site):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        server.refusals, server.tells_length = {}, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def ftp(site):
    pytest.importorskip("pyftpdlib")
    options = "-i", "127.0.0.1", "-p", 0, "-d", site, "-w"
    with running(sys.executable, "-m", "pyftpdlib", *options) as server:
        (address,) = wait_until(lambda: listeners(psutil.Process(server.pid)))
        yield f"ftp://127.0.0.1:{address.port}"


def assert_same_faces(source, site):
    found, expected = (
        distlbp.ingest(each, site.parent / name)
        for each, name in ((source, "found.zarr"), (site / "my faces", "expected.zarr"))
    )
    assert found["path"].values.tolist() == PATHS
    assert found["subject"].values.tolist() == sorted(SUBJECTS * 2)
    assert np.array_equal(found["image"], expected["image"])


@pytest.mark.parametrize("inside", ["", "/manifest.csv"])
@pytest.mark.parametrize(
    "url",
    [
        "zip://my faces{inside}::all.zip",
        "tar://my faces{inside}::all.tgz",
        "{web}/my%20faces{inside}",
        "simplecache::{web}/my faces{inside}",
        "zip://my faces{inside}::simplecache::{web}/all.zip",
    ],
)
def test_chains_and_hosts(site, web, url, inside, monkeypatch):
    monkeypatch.chdir(site.parent)
    source = Location.of(url.format(web=web.url, inside=inside))
    monkeypatch.chdir(site / "my faces")  # As a worker may have.
    assert_same_faces(source, site)


def test_ftp(site, ftp):
    assert_same_faces(f"{ftp}/my faces", site)


@pytest.mark.slow
def test_a_store_on_a_file_server_is_written_and_replaced(site, ftp):
    for count in 6, 5:
        distlbp.ingest(site / "my faces", f"{ftp}/out/faces.zarr")
        assert distlbp.open_dataset(site / "out/faces.zarr")["image"].load().shape[0] == count
        (site / "my faces" / PATHS[count - 1]).unlink()
    assert [path.name for path in (site / "out").iterdir()] == ["faces.zarr"]


def test_an_archive_that_changes_is_read_again(site):
    url = f"zip::{site}/few.zip"
    for count in 6, 5:
        shutil.make_archive(str(site / "few"), "zip", site / "my faces")
        assert read_source(url)["path"].tolist() == PATHS[:count]
        (site / "my faces" / PATHS[count - 1]).unlink()


def test_an_archive_is_no_output(site):
    with pytest.raises(distlbp.DistlbpError, match="for reading"):
        distlbp.ingest(site / "my faces", f"zip://faces.zarr::{site}/all.zip")


@pytest.mark.parametrize("inside", ["", "/manifest.csv"])
def test_a_server_without_content_length(site, web, inside):
    web.tells_length = False
    assert_same_faces(f"{web.url}/my%20faces{inside}", site)
    assert Location(f"{web.url}/all.zip").size() == (site / "all.zip").stat().st_size


@pytest.mark.parametrize("cache", ["", "simplecache::"])
@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("refused", ["Lee/1.png", "Lee/", "faces/"])
def test_a_refusal_is_never_skipped(site, web, refused, status, cache):
    web.refusals = {refused: status}
    with pytest.raises(distlbp.DistlbpError, match=f"^Cannot reach .*{status}"):
        distlbp.ingest(f"{cache}{web.url}/my%20faces", site / "out.zarr", skip_unreadable=True)
    assert not (site / "out.zarr/zarr.json").exists()


def test_a_missing_image_is_skipped_though_other_names_are_refused(site, web):
    web.refusals = {"Lee/1.png": 404, "record/plan": 403}
    (site / "my faces/few.csv").write_text("path,subject\nAnn Lee/1.png,a\nAnn Lee/2.png,a\n")
    source = f"{web.url}/my%20faces/few.csv"
    faces = distlbp.ingest(source, site / "out.zarr", skip_unreadable=True)
    assert faces["failure"].values.tolist() == ["no such file", ""]


def test_a_store_on_the_web(site, web):
    faces = distlbp.ingest(site / "my faces", site / "my faces.zarr")
    url = f"{web.url}/my%20faces.zarr"
    assert np.array_equal(distlbp.open_dataset(url)["image"], faces["image"])
    web.refusals = {"": 403}
    with pytest.raises(distlbp.DistlbpError, match=r"^Cannot reach .*403"):
        distlbp.open_dataset(url)


def test_a_password_in_a_url_is_in_no_message(ftp, command):
    with_password = ftp.replace("://", "://anonymous:hunter2@")
    printed = command("gallery", "info", f"{with_password}/absent", status=2)
    with pytest.raises(distlbp.DistlbpError) as caught:
        distlbp.open_dataset(f"{with_password}/absent")
    for message in (printed, str(caught.value)):
        assert "anonymous:***@127.0.0.1" in message
        assert "hunter2" not in message
