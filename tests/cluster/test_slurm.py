"""Small tasks through a real SLURM."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from servers import listeners, needs_jobqueue, running, wait_until

from distlbp.cluster import check_workers, connect, submit
from distlbp.errors import DistlbpError, TemporaryError
from distlbp.locations import Location
from distlbp.runtime.progress import Progress, listening
from distlbp.runtime.tasks import map_tasks

pytestmark = [pytest.mark.slow, needs_jobqueue]

HELD = 'job_extra_directives = ["--hold"]'


def test_a_fixed_cluster_is_private_replaces_a_lost_job_and_leaves_nothing(slurm, tmp_path):
    folder = tmp_path / "my runs; 100%"
    folder.mkdir()
    file, events = slurm.cluster_file(folder, f"jobs = 2\nlog_directory = '{folder}/logs'"), []
    with listening(events.append), connect(cluster_file=file, wait=120) as client:
        assert events[0] == Progress("waiting for workers", 0, 2)
        client.wait_for_workers(2, timeout=60)
        check_workers(client, [Location.of(file)], [Location.of(folder / "out")])
        assert all(address.startswith("tls://") for address in client.nthreads())
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        addresses = listeners(psutil.Process(), *workers, *(each.parent() for each in workers))
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        private = [*folder.glob("shared/**/*"), *folder.glob("logs/**/*")]
        assert "key.pem" in {path.name for path in private}
        assert not [path for path in private if path.stat().st_mode & 0o077]

        first = set(client.run(os.getenv, "SLURM_JOB_ID").values())
        assert first == set(slurm.jobs())
        slurm.run("scancel", *first)
        wait_until(lambda: not first & set(slurm.jobs()))
        assert not first & set(map_tasks("ask", os.getenv, ["SLURM_JOB_ID"] * 4))
    assert not slurm.jobs("PENDING,RUNNING")
    assert not list((folder / "shared").iterdir())
    assert list(folder.glob("logs/*/job1.log"))


def test_an_adaptive_cluster_grows_and_shrinks(slurm, tmp_path):
    with connect(cluster_file=slurm.cluster_file(tmp_path, "maximum_jobs = 2"), wait=120) as client:
        assert len(slurm.jobs()) == 1
        backlog = client.map(time.sleep, [0.5] * 400, pure=False)
        client.wait_for_workers(2, timeout=60)
        assert len(slurm.jobs()) == 2
        client.cancel(backlog)
        wait_until(lambda: len(slurm.jobs()) == 1, 150)
        assert map_tasks("negate", abs, [-1]) == [1]


@pytest.mark.parametrize(
    ("lines", "wait", "message"),
    [
        ("queue = 'typo'", 120, "(?s)refused the job: .*invalid partition"),
        ("python = '/no/python'", 120, "(?s)ended before its workers connected.*/no/python"),
        ("shebang = '#!/bin/false'", 120, "ended before its workers connected. It wrote no log"),
        (HELD, 8, "No worker came within 8 seconds. The queue's reason: JobHeldUser"),
    ],
)
def test_workers_that_never_come_are_explained(slurm, tmp_path, lines, wait, message):
    file = slurm.cluster_file(tmp_path, lines)
    with pytest.raises(DistlbpError, match=message), connect(cluster_file=file, wait=wait):
        pass
    assert not slurm.jobs("PENDING,RUNNING")
    assert not list((tmp_path / "shared").iterdir())


def test_a_job_that_can_never_start_stops_the_command_and_is_not_submitted(slurm, tmp_path):
    slurm.run("scontrol", "update", "PartitionName=test", "MaxTime=5")
    file = slurm.cluster_file(tmp_path, "")
    with pytest.raises(DistlbpError, match=r"can never start.*Partition") as refusal:
        connect(cluster_file=file)
    assert not isinstance(refusal.value, TemporaryError)
    with pytest.raises(DistlbpError, match=r"would refuse the workers' jobs"):
        submit(["demo"], slurm.cluster_file(tmp_path, "job_cpu = 64"))
    with pytest.raises(DistlbpError, match=r"workers' jobs: The walltime 00:10:00 is .*, 5:00"):
        submit(["demo"], slurm.cluster_file(tmp_path, ""))
    with pytest.raises(DistlbpError, match=r"driver's job: The walltime 01:00:00 is beyond"):
        submit(["demo"], slurm.cluster_file(tmp_path, "[driver]\nwalltime = '01:00:00'"))
    assert not slurm.jobs()


def test_losing_every_worker_for_good_ends_the_run(slurm, tmp_path):
    def lose_workers_and_compute():
        slurm.run("scontrol", "update", "PartitionName=test", "State=DOWN")
        slurm.run("scancel", *slurm.jobs())
        map_tasks("sleep", time.sleep, [60])

    with (
        pytest.raises(TemporaryError, match="workers were lost, and none came within 30 seconds"),
        connect(cluster_file=slurm.cluster_file(tmp_path, ""), wait=30),
    ):
        lose_workers_and_compute()


DRIVER = """
    import signal, sys, time
    from distlbp.cluster import Interrupted, connect, stop_on_signals

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stop_on_signals(), connect(cluster_file=sys.argv[1]):
            print("connected", flush=True)
            time.sleep(600)
    except Interrupted as stop:
        sys.exit(stop.exit_status)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_submitting_cancels_the_queued_jobs(slurm, tmp_path, number):
    file = slurm.cluster_file(tmp_path, f"jobs = 20\n{HELD}")
    with running(sys.executable, "-c", textwrap.dedent(DRIVER), file, stderr=None) as driver:
        wait_until(slurm.jobs)
        driver.send_signal(number)
        assert driver.wait(60) == 128 + number
    assert not slurm.jobs()
    assert not list((tmp_path / "shared").iterdir())


def test_jobs_of_a_killed_driver_end_by_themselves(slurm, tmp_path):
    file = slurm.cluster_file(tmp_path, "jobs = 2\njob_cpu = 4\ndeath_timeout = 20")
    command = sys.executable, "-c", textwrap.dedent(DRIVER), file
    with running(*command, stdout=subprocess.PIPE, stderr=None) as driver:
        assert driver.stdout.readline() == b"connected\n"
        assert len(slurm.jobs("RUNNING")) == len(slurm.jobs("PENDING")) == 1
        driver.kill()
    wait_until(lambda: not slurm.jobs(), 120)


def test_submit_passes_arguments_as_typed_and_survives_a_requeue(slurm, tmp_path, monkeypatch):
    folder = tmp_path / "my runs; 100%j"
    # `python -m` looks in the current folder first, so this stands in for the command line.
    (folder / "distlbp").mkdir(parents=True)
    (folder / "distlbp/__init__.py").touch()
    (folder / "distlbp/__main__.py").write_text(
        "import json, os, sys, time\n"
        "print(json.dumps([os.environ['SITE'], *sys.argv[1:]]), flush=True)\n"
        "time.sleep(0 if 'SLURM_RESTART_COUNT' in os.environ else 600)"
    )
    monkeypatch.chdir(folder)
    file = slurm.cluster_file(
        folder,
        "job_script_prologue = ['export SITE=here']\n"
        "[driver]\ncores = 2\nmemory = '1GiB'\nwalltime = '00:07:00'",
    )
    arguments = ["run", "it's $(touch x)", "--mask", 'a=query.x == "b"\n#SBATCH --hold']
    job = submit(arguments, file)
    log = folder / f"distlbp-{job}.log"
    wait_until(lambda: log.exists() and log.read_text())
    facts = slurm.run("scontrol", "show", "job", job).split()
    assert {"CPUs/Task=2", "MinMemoryNode=1G", "TimeLimit=00:07:00"} <= set(facts)
    assert log.stat().st_mode & 0o077 == 0

    slurm.run("scontrol", "requeue", job)
    wait_until(lambda: slurm.jobs("PENDING"))
    slurm.restart_soon(job)
    wait_until(lambda: not slurm.jobs(), 200)
    runs = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("[")]
    assert runs == [["here", *arguments, "--cluster", str(file)]] * 2

    with pytest.raises(DistlbpError, match=r"(?s)refused the driver's job: .*invalid partition"):
        submit(["demo"], slurm.cluster_file(folder, "[driver]\nqueue = 'typo'"))
