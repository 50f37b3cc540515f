"""What lost workers and killed runs leave behind."""

import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, nullcontext

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, KilledWorker
from servers import wait_until

from distlbp import DistlbpError
from distlbp.cluster.dask_internals import CountDeathsOnce
from distlbp.locations import Location
from distlbp.runtime.progress import listening
from distlbp.runtime.resident import ResidentShards
from distlbp.runtime.tasks import map_tasks
from distlbp.stores.chunks import Layout
from distlbp.stores.claims import claiming, process_tag
from distlbp.stores.scratch import temporary_folder
from distlbp.stores.write import building


def threaded_cluster(workers):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=workers, threads_per_worker=1, processes=False, protocol="tcp", **local)


def lose(client, worker):
    client.sync(client.cluster.scheduler.remove_worker, worker, stimulus_id="lost")


def test_a_task_of_an_ended_run_cannot_write_into_its_successors_store(tmp_path):
    layout = Layout(("sample", "element"), (1, 1), (1, 1), "float32")
    with building(tmp_path / "store", "features", "old", layout) as old:
        writer, scratch = old.writer, old.scratch
    with building(tmp_path / "store", "features", "new", layout) as new:
        new.fill("fill", da.ones((1, 1), dtype="float32"))
        store = new.publish(xr.Dataset())
    with pytest.raises(DistlbpError, match="took over"):
        writer.write_one((0, 0), np.zeros((1, 1), "float32"))
    with pytest.raises(DistlbpError, match="took over"):
        scratch.spill("views", da.zeros(1))
    assert store.bulk.read((0, 0)) == 1
    assert not new.scratch.location.exists()


@pytest.mark.parametrize("file", ["feature", "scratch"])
def test_a_write_that_was_held_up_does_not_land_after_a_takeover(file, tmp_path, monkeypatch):
    def take_over_first(folder):
        monkeypatch.undo()
        ended.close()
        with building(tmp_path / "store", "features", "new", layout) as new:
            new.fill("fill", da.ones((1, 1), dtype="float32"))
            stores.append(new.publish(xr.Dataset()))
        folder.make_folder()

    layout, stores = Layout(("sample", "element"), (1, 1), (1, 1), "float32"), []
    with ExitStack() as ended:
        old = ended.enter_context(building(tmp_path / "store", "features", "old", layout))
        write = {
            "feature": lambda: old.writer.write_one((0, 0), np.zeros((1, 1), "float32")),
            "scratch": lambda: old.scratch.save("state", {"zero": np.zeros(1)}),
        }[file]
        monkeypatch.setattr(Location, "make_folder", take_over_first)
        with pytest.raises(DistlbpError, match="took over"):
            write()
    assert stores[0].bulk.read((0, 0)) == 1
    assert not list(tmp_path.glob("store/record/scratch/*"))


def test_a_late_renewal_does_not_bring_a_displaced_claim_back(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with claiming(Location.of(tmp_path / "store")) as old:
        with pytest.raises(DistlbpError, match="is writing"), claiming(old.token.output):
            pass
        old.confirm()
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        with claiming(old.token.output) as requeued:
            old.write()
            with pytest.raises(DistlbpError, match="took over"):
                old.confirm()
            requeued.confirm()
    assert not list(tmp_path.iterdir())


def test_a_requeued_job_removes_the_folders_of_its_own_earlier_attempts(tmp_path, monkeypatch):
    with ExitStack() as stack:
        folders = []
        for job, restarts in ("7", "0"), ("8", "0"), ("7", "1"), ("7", "1"):
            monkeypatch.setenv("SLURM_JOB_ID", job)
            monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
            folders.append(stack.enter_context(temporary_folder(tmp_path)))
        assert [folder.exists() for folder in folders] == [False, True, True, True]


def test_only_our_own_unfinished_files_are_removed(tmp_path):
    suffix = f"{'0' * 32}.partial"
    others = {f"other.{suffix}", "store/download.partial", f"beside/store.{suffix}", "store/a/0"}
    for name in *others, f"store.{suffix}", f"store/a/0.{suffix}":
        Location.of(tmp_path / name).write(b"")
    Location.of(tmp_path / "store").remove_unfinished()
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if p.is_file()} == others


def test_only_temporary_folders_of_ended_processes_on_this_machine_are_removed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        machine = process_tag().partition("-")[0]
    others = {f"distlbp-{process_tag()}-a", f"distlbp-{'0' * 12}-{ended.pid}-a", "distlbp-demo"}
    for name in *others, f"distlbp-{machine}-{ended.pid}-a":
        Location.of(tmp_path / name / "faces").write(b"")
    with temporary_folder(tmp_path) as folder:
        assert folder.stat().st_mode & 0o077 == 0
    assert set(os.listdir(tmp_path)) == others


# Workers on threads share these with the test, through the module.
CALLS, GO = Counter(), threading.Event()


def count_call(item):
    module = sys.modules[__name__]
    module.CALLS[item] += 1
    if module.CALLS.total() > 3:
        module.GO.wait(60)
    return item


def test_tasks_that_a_lost_worker_had_finished_are_not_run_again():
    def replace_the_worker(event):
        if event.done == 3:
            tasks = client.cluster.scheduler.tasks
            wait_until(lambda: sum(isinstance(key, tuple) for key in list(tasks)) == 1, 10)
            lose(client, *client.nthreads())
            GO.set()
            client.cluster.scale(2)

    with threaded_cluster(1) as client, listening(replace_the_worker):
        assert map_tasks("count", count_call, range(4)) == [0, 1, 2, 3]
    assert sorted(CALLS.values())[:3] == [1, 1, 1]


def write_once_allowed(writer, folder):
    (folder / "writing").touch()
    wait_until((folder / "go").exists)
    try:
        writer.write_one((0, 0), np.zeros((1, 1), "float32"))
    finally:
        (folder / "tried").touch()


def test_the_task_of_a_lost_worker_writes_nothing_while_its_run_goes_on(tmp_path):
    layout = Layout(("sample", "element"), (1, 1), (1, 1), "float32")
    with threaded_cluster(1) as client, building(tmp_path / "store", "features", "", layout) as run:
        (worker,) = client.cluster.workers.values()
        future = client.submit(write_once_allowed, run.writer, tmp_path)
        wait_until((tmp_path / "writing").exists)
        lose(client, worker.address)
        wait_until(lambda: worker.status.name != "running")
        (tmp_path / "go").touch()
        wait_until((tmp_path / "tried").exists)
        assert future.status == "pending"
        assert not run.writer.array.chunk_location((0, 0)).exists()


def load_once_allowed(folder):
    (folder / "loading").touch()
    wait_until((folder / "go").exists)
    return 2


def test_shards_are_loaded_again_after_a_moment_without_any_worker(tmp_path):
    def replace_the_worker():
        wait_until((tmp_path / "loading").exists)
        lose(client, *client.nthreads())
        (tmp_path / "go").touch()
        client.cluster.scale(2)

    with threaded_cluster(1) as client:
        threading.Thread(target=replace_the_worker).start()
        shards = ResidentShards("load", load_once_allowed, [tmp_path], [1])
        assert shards.map("raise", pow, [(0, 3)]) == [8]


@pytest.mark.parametrize("in_waves", [True, False])
def test_workers_that_die_together_count_as_one_death(in_waves, tmp_path):
    def wait_for(path):
        return wait_until(path.exists)

    with threaded_cluster(6) as client:
        scheduler = client.cluster.scheduler
        if in_waves:
            scheduler.add_plugin(CountDeathsOnce(scheduler))
        future = client.submit(wait_for, tmp_path / "go")
        task = wait_until(lambda: scheduler.tasks.get(future.key))
        for _ in range(5 if in_waves else 4):
            lose(client, wait_until(lambda: task.processing_on).address)
        (tmp_path / "go").touch()
        assert task.suspicious == (1 if in_waves else 4)
        with nullcontext() if in_waves else pytest.raises(KilledWorker):
            future.result()
