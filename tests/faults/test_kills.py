"""The command line, with its workers or its driver killed in the middle of each stage."""

import os
import re
import signal
from collections import Counter

import pytest
from distributed import Client, LocalCluster
from faults.jobs import (
    BOOSTING,
    FILLED,
    METHOD,
    MIDWAY,
    PATIENCE,
    STAGES,
    TASKS,
    VIEWS,
    assert_same_outcome,
    first_counts,
    litter,
)
from servers import is_alive, listeners, wait_until

from distlbp.experiment.status import status
from distlbp.locations import Location
from distlbp.runtime.workers import worker_descriptions
from distlbp.stores.scratch import Scratch

pytestmark = pytest.mark.slow


def test_a_local_run_is_private_refuses_a_second_writer_and_outlives_its_workers(job, reference):
    traps = {stage: job.trap(*MIDWAY[stage]) for stage in STAGES}
    driver = job.run("--workers", 2)

    traps["ingest"].caught(driver)
    addresses = listeners(*driver.family())
    assert len(addresses) >= 4
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    assert f"Process {driver.process.pid} on " in job.run("--workers", 1).expect(75)
    assert status(job.out)["state"] == "running"

    for stage, trap in traps.items():
        halted = trap.caught(driver)
        job.assert_inside(stage)
        if stage == "train":
            # The driver waits between two screens, while a worker dies with its shards.
            assert halted.pid == driver.process.pid
            rebuilding = job.trap("read", VIEWS)
            next(p for p in driver.family()[1:] if p.pid in job.readers(VIEWS)).kill()
            trap.release()
            halted = rebuilding.caught(driver)
        assert halted in driver.family()[1:]
        halted.kill()

    assert driver.expect(0).count(" was lost.") == len(STAGES) + 1
    assert_same_outcome(job.out, reference)
    assert not litter(job.out)
    assert not list(job.temporary.iterdir())


def test_a_killed_driver_leaves_only_the_unfinished_work_to_the_same_command(job, reference):
    # What each stage's first progress line must show; a stage with nothing to do has none.
    expected = {
        "ingest": (0, TASKS),
        "train": (0, 60),
        "encode": (0, TASKS),
        "match": (0, TASKS),
    }

    def counts(driver):
        return {k: v for k, v in first_counts(driver.log).items() if k in expected or k in done}

    done = []
    for stage in STAGES:
        trap, driver = job.trap(*MIDWAY[stage]), job.run("--workers", 1)
        trap.caught(driver)
        # A step that stands still gets a line.
        halted = f" {stage} {METHOD} (" if stage == "evaluate" else f" {stage}"
        line = re.compile(rf"{re.escape(halted)}[^(:]*: \d+/")
        wait_until(lambda driver=driver, line=line: line.search(driver.log))
        family = driver.family()
        driver.process.kill()
        wait_until(lambda family=family: not any(map(is_alive, family)))
        job.assert_inside(stage)
        assert litter(job.out)
        assert status(job.out)["state"] == "dead"
        assert len(list(job.temporary.glob("distlbp-*"))) == 1
        shown = counts(driver)
        assert shown.items() <= expected.items()
        assert stage in shown or stage == "evaluate"

        for name in shown.keys() - {stage}:
            done.append(name)
            del expected[name]
        if stage in FILLED:
            expected[stage] = (0, TASKS - job.finished_tasks(stage))
        elif stage == "train":
            checkpoint = Location.of(job.out / BOOSTING)
            stumps = len(Scratch(checkpoint.parent).load(checkpoint.name)["thresholds"])
            assert 0 < stumps < 60
            expected[stage] = (stumps, 60)

    driver = job.run("--workers", 1)
    assert f"evaluate {METHOD}: done" in driver.expect(0)
    assert counts(driver) == expected == {}
    writes = Counter(path for _, action, path in job.journal() if action == "write")
    assert [n for path, n in writes.items() if "/record/chunks/" in path] == [1] * 3 * TASKS
    assert writes[BOOSTING] == 6 + 1
    assert_same_outcome(job.out, reference)
    assert not litter(job.out)
    assert not list(job.temporary.iterdir())


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_ctrl_c_and_sigterm_leave_no_process(job, send, number):
    trap, driver = job.trap(*MIDWAY["ingest"]), job.run("--workers", 1)
    trap.caught(driver)
    family = driver.family()
    send(driver.process.pid, number)
    assert "The same command goes on from here" in driver.expect(128 + number)
    wait_until(lambda: not any(map(is_alive, family)))
    job.assert_inside("ingest")
    assert not list(job.temporary.iterdir())
    assert not list(job.out.glob(".*.claim-*"))


def test_a_worker_that_joins_midway_takes_shards(job, reference):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **local) as cluster, Client(cluster) as client:

        def start_worker():
            options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
            options += ["--dashboard-address=127.0.0.1:0", cluster.scheduler_address]
            return job.start("distributed.cli.dask_worker", *options)

        def statuses():
            return [worker["status"] for worker in worker_descriptions(client).values()]

        first, screened = start_worker(), job.trap(*MIDWAY["train"])
        driver = job.run("--scheduler", cluster.scheduler_address)
        screened.caught(driver)
        assert first.process.pid in job.readers(VIEWS)

        # A whole screen passes while the newcomer is connected, but not yet admitted.
        checking, newcomer = job.trap("read", ".check-*"), start_worker()
        assert checking.caught(driver).pid == newcomer.process.pid
        screened_again = job.trap(*MIDWAY["train"])
        screened.release()
        screened_again.caught(driver)
        assert newcomer.process.pid not in job.readers(VIEWS)
        checking.release()
        wait_until(lambda: statuses() == ["running"] * 2, PATIENCE)
        screened_again.release()

        driver.expect(0)
    assert newcomer.process.pid in job.readers(VIEWS)
    assert_same_outcome(job.out, reference)
