import os
import signal
import stat
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client, Security
from servers import is_alive, listeners, running, wait_until

from distlbp import write_drawn_faces
from distlbp.cluster import Interrupted, connect, connection, stop_on_signals
from distlbp.errors import DistlbpError
from distlbp.runtime.tasks import current_client, map_tasks
from distlbp.runtime.workers import worker_descriptions


def test_a_default_cluster_is_private_quiet_and_leaves_nothing(capfd, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    environment, this = dict(os.environ), psutil.Process()
    listening_before = set(listeners(this))
    with connect(workers=2, memory="1GB") as client:
        assert current_client() is client
        assert dict(os.environ) == environment
        assert map_tasks("ask", os.getenv, ["OMP_NUM_THREADS"]) == ["1"]
        workers = worker_descriptions(client).values()
        assert [(w["nthreads"], w["memory_limit"]) for w in workers] == [(1, 10**9)] * 2

        processes = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        addresses = set(listeners(this, *processes)) - listening_before
        assert len(addresses) >= 6
        assert {address.ip for address in addresses} == {"127.0.0.1"}

        spill = Path(dask.config.get("temporary-directory"))
        assert stat.S_IMODE(spill.stat().st_mode) == 0o700
        assert all(Path(w["local_directory"]).is_relative_to(spill) for w in workers)

        address = client.scheduler.address
        assert address.startswith("tls://")
        for stranger in (
            {"address": address, "security": Security.temporary()},
            {"address": address.replace("tls", "tcp")},
        ):
            with pytest.raises(OSError, match=r"(?i)connect|certificate|closed"):
                Client(**stranger, timeout=0.3, set_as_default=False)

        with pytest.raises(ValueError, match="alice"):
            map_tasks("fail", int, ["alice"])
        with urllib.request.urlopen(client.dashboard_link) as page:
            assert b"Dask" in page.read()
        with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
            urllib.request.urlopen(client.dashboard_link.replace("status", "info/main/logs.html"))
        refusal.value.close()  # The error holds the open response.

    assert current_client() is None
    assert not spill.exists()
    assert not any(map(is_alive, processes))
    assert set(listeners(this)) <= listening_before
    assert dict(os.environ) == environment
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("gigabytes", "memory", "expected"),
    [(64, None, (16, 4)), (4, None, (4, 1)), (64, "32GiB", (2, 32)), (4, "8GiB", (1, 4))],
)
def test_default_workers_fit_the_cores_and_the_memory(monkeypatch, gigabytes, memory, expected):
    monkeypatch.setattr(connection, "CPU_COUNT", 16)
    monkeypatch.setattr(connection, "MEMORY_LIMIT", gigabytes * 2**30)
    assert connection.plan_local_workers(None, memory) == (expected[0], expected[1] * 2**30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "Cannot start 0 workers"),
        ({"workers": 10**6}, "Cannot start 1000000 workers"),
        ({"memory": "4"}, "with its unit"),
        ({"memory": "lots"}, "with its unit"),
        ({"workers": 2, "cluster_file": "c.toml"}, "Choose one"),
        ({"tls_key": "key.pem"}, "are for `scheduler`"),
        ({"wait": 0}, "positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(DistlbpError, match=message), connect(**options):
        pass


@pytest.mark.slow
def test_a_worker_that_is_slow_to_restart_is_not_given_up():
    impatient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})
    with impatient, connect(workers=1) as client:
        (killed,) = client.run(os.getpid).values()
        os.kill(killed, signal.SIGKILL)
        assert client.submit(os.getpid).result(60) != killed
        assert len(client.cluster.workers) == 1


def test_a_repeated_signal_does_not_cut_the_cleaning_short():
    def work():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append(True)

    cleaned, handler = [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted) as caught, stop_on_signals():
        work()
    assert (caught.value.exit_status, cleaned) == (143, [True])
    assert signal.getsignal(signal.SIGTERM) == handler


DRIVER = """
    import signal, sys, time
    from distlbp.cluster import Interrupted, connect, stop_on_signals
    from distlbp.runtime.tasks import map_tasks

    def work(_):
        print("working", flush=True)
        time.sleep(600)

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with stop_on_signals(), connect(workers=1):
                map_tasks("work", work, [0])
        except Interrupted as stop:
            sys.exit(stop.exit_status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "working"])
@pytest.mark.parametrize(
    ("kill", "number"),
    [
        (os.killpg, signal.SIGINT),  # a terminal
        (os.killpg, signal.SIGTERM),  # a queue system
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_stopped_driver_leaves_no_process(tmp_path, moment, kill, number):
    script, scratch = tmp_path / "driver.py", tmp_path / "scratch"
    script.write_text(textwrap.dedent(DRIVER))
    scratch.mkdir()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    environment = os.environ | {"TMPDIR": str(scratch)}
    with running(sys.executable, script, env=environment, **options) as driver:
        family = psutil.Process(driver.pid).children
        wait_until(lambda: any("spawn_main" in " ".join(p.cmdline()) for p in family()))
        if moment == "working":
            assert driver.stdout.readline() == b"working\n"
        children = family(recursive=True)
        kill(driver.pid, number)
        _, errors = driver.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, children)))
    if number != signal.SIGKILL:
        assert (driver.returncode, errors) == (128 + number, b"")
        assert not list(scratch.iterdir())


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from distlbp.cluster import connect\nwith connect(workers=1): pass")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert "must call connect() under `if __name__" in result.stderr.splitlines()[-1]


WITHOUT_WITH = """
    import os, distlbp
    from distlbp.runtime.tasks import current_client, map_tasks

    if __name__ == "__main__":
        distlbp.connect(workers=1).close()
        assert current_client() is None
        distlbp.connect(workers=1)
        assert current_client() is not None
        print(*map_tasks("ask", lambda _: os.getpid(), [0]))
"""


@pytest.mark.slow
def test_a_cluster_without_a_block_lasts_until_it_is_closed_or_python_ends(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(WITHOUT_WITH)]
    result = subprocess.run(command, capture_output=True, env=environment, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
    assert not psutil.pid_exists(int(result.stdout))
    assert not list(tmp_path.iterdir())


WITHOUT_FLOCK = """
    import fcntl

    def flock(*_):
        raise OSError(524, "Unknown error 524")

    fcntl.flock = flock
"""


@pytest.mark.slow
def test_a_run_needs_no_file_locks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(WITHOUT_FLOCK))
    write_drawn_faces(tmp_path / "faces", subjects=4, images=2)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = "-m distlbp run faces/images --out out --workers 1 --method lbp-chi2"
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert b"524" not in result.stderr
    assert (tmp_path / "out/results.json").exists()
