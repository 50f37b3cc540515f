"""Joining a scheduler that others started, and checking its workers."""

import json
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster, Security
from servers import free_port, running, wait_until

import distlbp
from distlbp.cluster import check_workers, connect
from distlbp.errors import DistlbpError, TemporaryError
from distlbp.locations import Location
from distlbp.runtime.progress import Progress, listening
from distlbp.runtime.tasks import map_tasks
from distlbp.runtime.workers import worker_descriptions

ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
HIDE_DISTLBP = "import sys\nsys.modules['distlbp'] = None"
PLUGIN = """
import distlbp

@distlbp.codes.register("coarse", bins=16)
def coarse(images, scale):
    return images[:, scale:-scale, scale:-scale] // 16
"""


@pytest.fixture
def cluster():
    with LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **ON_LOOPBACK) as started:
        yield started


@pytest.fixture
def add_worker(cluster, tmp_path):
    """Start a worker in a folder of its own, with this distlbp, an old one or none."""

    def add(name, installed="same", options=("--host=127.0.0.1",)):
        home = tmp_path / name
        home.mkdir()
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--name", name, "--nthreads=1", "--no-nanny", "--no-dashboard"]
        command += [*options, "--dashboard-address=127.0.0.1:0"]
        if installed == "old":
            (home / "distlbp-0.0.1.dist-info").mkdir()
            (home / "distlbp-0.0.1.dist-info/METADATA").write_text("Name: distlbp\nVersion: 0.0.1")
        elif installed == "none":
            (home / "hide.py").write_text(HIDE_DISTLBP)
            command += ["--preload", home / "hide.py"]
        paths = os.pathsep.join([str(home), str(Path(distlbp.__file__).parents[1])])
        environment = os.environ | {"PYTHONPATH": paths, "WORKER": name}
        return stack.enter_context(running(*command, cwd=home, env=environment))

    with ExitStack() as stack:
        yield add


@pytest.mark.slow
def test_a_client_or_a_scheduler_file_is_joined_and_checked(cluster, add_worker, tmp_path, caplog):
    file = tmp_path / "scheduler.json"
    with pytest.raises(TemporaryError, match="No scheduler wrote"):
        connect(file, wait=0.1)
    file.write_text("{}")
    with pytest.raises(DistlbpError, match="is not a scheduler file"):
        connect(file)
    file.write_text(json.dumps({"address": cluster.scheduler_address}))
    add_worker("good")
    with Client(cluster) as own:
        for scheduler in (own, file, str(file)):
            with connect(scheduler):
                assert map_tasks("ask", os.getenv, ["WORKER"]) == ["good"]
        with connect(own):
            old = add_worker("old", installed="old")
            own.wait_for_workers(2, timeout=60)
            with pytest.raises(DistlbpError, match=r"Worker old .* has distlbp 0\.0\.1"):
                connect(own)
            old.kill()
            wait_until(lambda: "was lost" in caplog.text)
        assert own.submit(abs, -1).result() == 1
    with pytest.raises(DistlbpError, match="client is closed"):
        connect(own)


@pytest.mark.slow
def test_waiting_is_visible_and_limited(cluster):
    events = []
    with (
        pytest.raises(TemporaryError, match=r"No worker came within 3 seconds"),
        listening(events.append),
        connect(scheduler=cluster.scheduler_address, wait=3),
    ):
        pass
    assert events == [Progress("waiting for workers", 0, 1)]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{}", "Cannot join"),
        ("http://127.0.0.1:{}", "Cannot join"),
        ("127.0.0.1:port", "Cannot join"),
        ("tls://127.0.0.1:{}", "needs TLS credentials"),
    ],
)
def test_a_wrong_address_gets_a_plain_message(address, message):
    with (
        pytest.raises(DistlbpError, match=message),
        connect(scheduler=address.format(free_port()), wait=0.2),
    ):
        pass


def test_a_failed_join_leaves_no_event_loop_running():
    before = set(threading.enumerate())
    address = f"typo://127.0.0.1:{free_port()}"
    with pytest.raises(DistlbpError, match="Cannot join"), connect(scheduler=address, wait=0.2):
        pass
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_joining_with_tls_files_or_dask_settings(tmp_path):
    def files(security, name):
        credentials = security.get_tls_config_for_role("client")
        (tmp_path / name).write_text(credentials["key"] + credentials["cert"])
        return {"tls_ca_file": tmp_path / name, "tls_cert": tmp_path / name}

    security = Security.temporary()
    options = {"protocol": "tls://", "scheduler_kwargs": {"dashboard": False}, **ON_LOOPBACK}
    with LocalCluster(n_workers=1, processes=False, security=security, **options) as cluster:
        address = cluster.scheduler_address
        with connect(scheduler=address.removeprefix("tls://"), **files(security, "good.pem")):
            assert map_tasks("negate", abs, [-1]) == [1]
        pem = str(tmp_path / "good.pem")
        settings = {"distributed.comm.tls.ca-file": pem, "distributed.comm.tls.client.cert": pem}
        with dask.config.set(settings), connect(scheduler=address):
            assert map_tasks("negate", abs, [-2]) == [2]
        wrong = files(Security.temporary(), "wrong.pem")
        with (
            pytest.raises(DistlbpError, match="Cannot join"),
            connect(scheduler=address, wait=0.5, **wrong),
        ):
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_must_see_the_drivers_files(cluster, add_worker, tmp_path, monkeypatch):
    add_worker("far")
    (tmp_path / "driver/faces").mkdir(parents=True)
    (tmp_path / "far/faces").mkdir()
    for name, text in {"driver/faces/a.png": "", "driver/m.csv": "new", "far/m.csv": "o"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "driver")
    # One path that is another folder for each process, like a disk of the node's own.
    shared, private = Location.of(tmp_path / "driver"), Location("/proc/self/cwd")
    before = sorted(tmp_path.rglob("*"))
    with connect(scheduler=cluster.scheduler_address) as client:
        for name in "faces", "m.csv":
            with pytest.raises(DistlbpError, match=rf"Worker far \(tcp.* does not see .*/{name}"):
                check_workers(client, [private / name], [])
        with pytest.raises(DistlbpError, match=r"Worker far .* the driver writes to .*cwd/out"):
            check_workers(client, [], [private / "out"])
        check_workers(client, [shared / "faces", shared / "m.csv", shared / "x"], [shared / "a/b"])
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize(("installed", "has"), [("old", "distlbp 0.0.1"), ("none", "no distlbp")])
def test_a_worker_must_have_the_drivers_version(cluster, add_worker, installed, has):
    add_worker("odd", installed)
    with pytest.raises(DistlbpError, match=rf"Worker odd .* has {has}, but the driver has"):
        connect(scheduler=cluster.scheduler_address)


@pytest.mark.slow
def test_a_worker_whose_port_is_closed_is_not_said_to_lack_distlbp(cluster, add_worker):
    ports = {"listen": free_port(), "contact": free_port()}
    add_worker("walled", options=[f"--{k}-address=tcp://127.0.0.1:{v}" for k, v in ports.items()])
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        pytest.raises(DistlbpError, match=r"Worker walled .* does not answer the scheduler"),
    ):
        connect(scheduler=cluster.scheduler_address)


@pytest.mark.slow
def test_late_workers_get_tasks_only_if_they_pass(cluster, add_worker, tmp_path, caplog):
    first = add_worker("first")
    with connect(scheduler=cluster.scheduler_address) as client:
        check_workers(client, [], [Location.of(tmp_path / "out")])
        first.terminate()
        wait_until(lambda: not worker_descriptions(client))
        waiting = client.map(os.getenv, ["WORKER"] * 4, pure=False)
        for name in "old", "none":
            add_worker(name, name).wait(60)
            wait_until(lambda name=name: f"Worker {name} " in caplog.text)
        add_worker("good")
        assert client.gather(waiting) == ["good"] * 4
    # The cluster is left as it was found.
    wait_until(lambda: not any("distlbp" in name for name in cluster.scheduler.worker_plugins))
    assert not any("distlbp" in name for name in cluster.scheduler.plugins)


@pytest.mark.slow
def test_workers_share_a_bucket(s3):
    source, out = Location(f"{s3}/manifest.csv"), Location(f"{s3}/out")
    source.write(b"path,subject\n")
    with connect(workers=1) as client:
        check_workers(client, [source], [out])
        assert out.filesystem.find(s3) == [source.url.removeprefix("s3://")]
        with pytest.raises(DistlbpError, match="does not see what the driver writes"):
            check_workers(client, [], [Location("memory://out")])


@pytest.fixture
def model(faces, tmp_path):
    distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": 1})
    return tmp_path / "model.zarr"


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A path that leads each process to its own folder, like a disk of the node's own."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    (tmp_path / "driver").mkdir()
    monkeypatch.chdir(tmp_path / "driver")
    return Path("/proc/self/cwd")


@pytest.mark.slow
def test_a_gallery_that_a_worker_cannot_see_is_not_called_damaged(
    cluster, add_worker, model, faces, private
):
    add_worker("far")
    distlbp.encode(model, faces, model.with_name("features.zarr"))
    distlbp.Gallery(private / "gallery.zarr").enroll(faces, model=model)
    with Client(cluster) as client, distlbp.Gallery(private / "gallery.zarr") as gallery:
        client.wait_for_workers(1)
        with pytest.raises(DistlbpError, match=r"^Worker far .* does not see .*gallery.zarr"):
            gallery.search(model.with_name("features.zarr"))


@pytest.mark.slow
def test_a_worker_that_joins_midway_is_named_if_it_cannot_see_a_store(
    cluster, add_worker, model, faces, private
):
    def join_once_started(event):
        if not workers:
            workers.append(add_worker("late"))

    workers = []
    features = distlbp.encode(model, faces, private / "features.zarr")
    with (
        Client(cluster),
        listening(join_once_started),
        pytest.raises(DistlbpError, match=r"^Worker late .* does not see .*features.zarr"),
    ):
        distlbp.match(features, features, model.with_name("scores.zarr"))


@pytest.mark.slow
def test_a_users_own_client_has_its_workers_checked(cluster, add_worker, model, faces, tmp_path):
    add_worker("bare", "none")
    with Client(cluster):
        wait_until(lambda: cluster.scheduler.running)
        with pytest.raises(DistlbpError, match=r"^Worker bare .* has no distlbp"):
            distlbp.encode(model, faces, tmp_path / "features.zarr")


@pytest.mark.slow
def test_a_plugins_module_must_be_on_the_workers(
    cluster, add_worker, faces, registries, tmp_path, monkeypatch
):
    add_worker("plain")
    (tmp_path / "coarse_codes.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    distlbp.load_plugin("coarse_codes")
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"code": "coarse", "grid": 1})
    with Client(cluster):
        wait_until(lambda: cluster.scheduler.running)
        with pytest.raises(DistlbpError, match=r"^Worker plain .* cannot import coarse_codes"):
            distlbp.encode(model, faces, tmp_path / "features.zarr")


@pytest.mark.slow
def test_a_scheduler_must_have_distlbp(model, faces, tmp_path):
    (tmp_path / "hide.py").write_text(HIDE_DISTLBP)
    port = free_port()
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", f"--port={port}"]
    command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    with (
        running(*command, "--preload", tmp_path / "hide.py"),
        Client(f"tcp://127.0.0.1:{port}", timeout=60),
        pytest.raises(DistlbpError, match=r"^The scheduler has no distlbp, but the driver has"),
    ):
        distlbp.encode(model, faces, tmp_path / "features.zarr")


@pytest.mark.slow
def test_photos_that_a_worker_cannot_see_are_not_skipped_as_unreadable(
    cluster, add_worker, private, tmp_path
):
    add_worker("far")
    manifest = distlbp.write_drawn_faces(private / "photos", subjects=2, images=2)
    with Client(cluster):
        wait_until(lambda: cluster.scheduler.running)
        with pytest.raises(DistlbpError, match=r"^Worker far .* does not see .*photos"):
            distlbp.ingest(manifest, tmp_path / "faces.zarr", skip_unreadable=True)
