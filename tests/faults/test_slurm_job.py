"""The whole job through a real SLURM."""

import os
import signal

import pytest
from faults.jobs import (
    MIDWAY,
    PATIENCE,
    TASKS,
    arguments,
    assert_same_outcome,
    first_counts,
    litter,
)
from servers import is_alive, needs_jobqueue, wait_until

pytestmark = [pytest.mark.slow, needs_jobqueue]


def test_ctrl_c_then_submit_a_requeue_and_the_loss_of_every_worker(slurm, job, reference):
    driver_table = f"[driver]\nmemory = '1GB'\nlog_directory = '{job.folder}'"
    traps = {stage: job.trap(*MIDWAY[stage]) for stage in ("ingest", "train", "match")}

    # The node has room for one of these jobs, so the other stays in the queue.
    driver = job.run("--cluster", slurm.cluster_file(job.folder, "jobs = 2\njob_cpu = 4"))
    worker = traps["ingest"].caught(driver)
    assert len(slurm.jobs("RUNNING")) == len(slurm.jobs("PENDING")) == 1
    os.killpg(driver.process.pid, signal.SIGINT)
    driver.expect(130)
    assert not slurm.jobs("PENDING,RUNNING")
    wait_until(lambda: not slurm.jobs() and not is_alive(worker), PATIENCE)
    job.assert_inside("ingest")
    left = TASKS - job.finished_tasks("ingest")

    file = slurm.cluster_file(job.folder, f"jobs = 1\n{driver_table}")
    command = "distlbp", "submit", "--cluster", file, "--", *arguments(job.source, job.out)
    number = job.start(*command).expect(0).split()[-1]
    assert traps["train"].caught().environ()["SLURM_JOB_ID"] == number
    slurm.run("scontrol", "requeue", number)
    wait_until(lambda: slurm.jobs() == slurm.jobs("PENDING") == [number], PATIENCE)
    job.assert_inside("train")
    slurm.restart_soon(number)

    # As at its walltime, the only worker job gets SIGTERM.
    make_worker_job = traps["match"].caught().environ()["SLURM_JOB_ID"]
    assert make_worker_job != number
    job.assert_inside("match")
    slurm.run("scancel", make_worker_job)
    wait_until(lambda: not slurm.jobs(), PATIENCE)

    log = (job.folder / f"distlbp-{number}.log").read_text()
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", number), log
    assert "Traceback" not in log
    before, after = map(first_counts, log.split("The same command goes on from here"))
    assert (before["ingest"], before["train"]) == ((0, left), (0, 60))
    assert "ingest" not in after
    assert after["train"] == (10, 60)
    assert_same_outcome(job.out, reference)
    assert not litter(job.out)
    assert not list((job.folder / "shared").iterdir())
