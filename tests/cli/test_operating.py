"""What the person who starts a job sees of it: the log, the exit status, `submit` and `status`."""

import json
import os
import re
from types import SimpleNamespace

import pytest
from servers import free_port, wait_until

import distlbp
from distlbp.cli import console
from distlbp.cluster.cluster_file import read_cluster_file
from distlbp.cluster.job_scripts import queue_driver
from distlbp.errors import DistlbpError
from distlbp.experiment.status import STATUS, record_submission, recording, status
from distlbp.locations import Location
from distlbp.runtime import progress
from distlbp.runtime.progress import as_part, as_step, listening, report
from distlbp.stores import claims


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """Stand-ins for SLURM's commands. `squeue` prints the file `jobs`, which `sbatch` writes.

    Of the cluster "far" it prints the file `far`. Jobs may take an hour.
    """
    folder = tmp_path / "bin"
    folder.mkdir()
    scripts = {
        "sbatch": 'case "$*" in *--test-only*) echo "Job 6 in partition short" >&2; exit;; esac\n'
        f"echo '7|PENDING|Priority' > {folder}/jobs; echo 7$SUFFIX",
        "squeue": f'case "$*" in *--clusters=far*) cat {folder}/far;; *) cat {folder}/jobs;; esac',
        "scontrol": "echo 'ClusterName = near'",
        "sinfo": "echo 'long|infinite'; echo 'short|1:00:00'",
        "sacctmgr": "echo $QOS_FLAGS",
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}")
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cluster.toml").write_text("[driver]\ncores = 2")
    return folder / "jobs"


SUBMIT = "submit", "--cluster", "cluster.toml"


def test_a_run_says_once_what_it_read_and_gives_a_quick_step_one_line(
    command, drawn, tmp_path, monkeypatch
):
    monkeypatch.setattr(console, "_SECONDS_UNTIL_SLOW", 3600)
    # A file in the way of the scores ends the run early.
    (tmp_path / "lbp-chi2").mkdir()
    (tmp_path / "lbp-chi2/scores.zarr").write_text("mine")
    log = command("run", drawn, "--out", tmp_path, "--method", "lbp-chi2", status=2)
    assert log.count("Read 72 ") == 1
    titles = re.findall(r"(?m)^\d\d:\d\d:\d\d (.+): \d+/\d+$", log)
    assert titles.count("ingest") == titles.count("encode lbp-chi2") == 1
    assert log.index("Read 72 ") < log.index(" ingest: ")
    assert "Read 72 " in command("run", drawn, "--out", tmp_path, "--where", "x == 1", status=2)


def test_a_slow_or_unfinished_step_says_how_far_it_is(capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_UNTIL_SLOW", 0)
    with console.showing_progress():
        report("train", 10, 60)
        report("train", 11, 60)
        assert "train: 11/60 (from 10)" in wait_until(lambda: capsys.readouterr().err)
        report("train", 20, 60)
    assert re.search(r"train: 20/60 \(from 10\), .* left", capsys.readouterr().err)


def test_a_slow_start_is_not_taken_for_the_pace(monkeypatch):
    def seconds_left(seconds, done):
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: seconds))
        return steps.track(progress.Progress("train", done, 100)).seconds_left

    steps = progress.StepTracker()
    course = [(0, 0), (10, 5), (11, 10), (20, 50)]
    assert [seconds_left(*point) for point in course] == [None, None, None, 20]


def test_a_step_has_one_line_and_names_its_substeps_only_while_it_is_slow(capsys, monkeypatch):
    def lines():
        return [line[9:] for line in capsys.readouterr().err.splitlines()]

    def work(*stages):
        for stage in stages:
            report(stage, 0, 2)
            report(stage, 2, 2)

    monkeypatch.setattr(console, "_SECONDS_UNTIL_SLOW", 3600)
    with console.showing_progress():
        with as_part("fold 1"), as_step("train mine", counted_by="train gabor"):
            work("train gabor views", "train gabor", "read rows")
        with as_step("encode"):
            pass
        with as_step("evaluate"), as_step("inner"):
            work("evaluate sample", "evaluate count")
        assert lines() == ["train mine, fold 1: 2/2", "evaluate: done"]
        monkeypatch.setattr(console, "_SECONDS_UNTIL_SLOW", 0)
        with as_step("match"):
            report("match check", 0, 4)
            report("read rows", 0, 1)
            assert wait_until(lines) == ["match (check): 0/4"]
    assert lines() == ["match: done"]


def test_any_run_that_is_going_has_a_time_left_which_falls(faces, tmp_path):
    out = Location.of(tmp_path)
    left = {}

    def look(event):
        if not event.done:
            attempt.save()
            left.setdefault(event.step_name, status(out)["seconds_left"])
        if event.step_name == "match lbp-chi2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), recording(out) as attempt, listening(look):
        distlbp.run(faces, out, methods="lbp-chi2")
    assert left["encode lbp-chi2"] > 0
    assert left["encode lbp-chi2"] >= left["match lbp-chi2"] > 0
    assert status(out)["seconds_left"] is None


@pytest.mark.parametrize(
    ("lines", "flags", "exit_status"),
    [
        ("walltime = '1:00:00'", "", 0),
        ("walltime = '60:01'", "", 2),
        ("job_extra_directives = ['-t 1-0']", "", 2),
        ("walltime = 61\njob_extra_directives = ['--time-min=30']", "", 0),
        ("walltime = 61\nqueue = 'short,long'", "", 0),
        ("walltime = 61", "PartitionTimeLimit", 0),
    ],
)
def test_submit_holds_a_walltime_to_the_partitions_limit(
    command, queue, tmp_path, monkeypatch, lines, flags, exit_status
):
    monkeypatch.setenv("QOS_FLAGS", flags)
    (tmp_path / "cluster.toml").write_text(f"[driver]\n{lines}")
    printed = command(*SUBMIT, "--no-check", "--", "demo", status=exit_status)
    assert ("limit of the partition short, 1:00:00" in printed) == bool(exit_status)
    assert queue.exists() == (not exit_status)


def test_status_asks_the_cluster_that_has_the_job(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("SUFFIX", ";far")
    job = queue_driver(["demo"], read_cluster_file("cluster.toml"))
    record_submission(Location.of("out"), job, {"stages": [], "seconds": 1})
    queue.write_text("")
    assert "cannot ask" in status("out")["reason"]
    queue.with_name("far").write_text("CLUSTER: far\n7|PENDING|Resources")
    assert status("out")["reason"] == "The queue's reason: Resources."
    queue.write_text("7|RUNNING|None")
    queue.with_name("far").write_text("CLUSTER: far\n")
    assert status("out")["state"] == "dead"


def test_what_may_pass_exits_with_75(command, faces, tmp_path):
    run = "run", faces, "--out", tmp_path, "--method", "lbp-chi2"
    with claims.claiming(Location.of(tmp_path / "results.json")):
        assert "is writing" in command(*run, status=75)
    for protocol in ("http", "ftp"):
        away = f"{protocol}://127.0.0.1:{free_port()}/manifest.csv"
        assert "Cannot reach" in command("audit", away, status=75)
    (tmp_path / "broken.zip").write_text("no archive")
    command("audit", f"zip://faces.csv::{tmp_path}/broken.zip", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnu"], "No such command"),
        (["run", "SOURCE", "--out", "out", "--methd", "lbp-chi2"], "--methd"),
        (["run", "SOURCE", "--out", "out", "--method", "lbp"], "no method 'lbp'"),
        (["run", "missing.csv", "--out", "out"], "missing.csv"),
        (["run", "SOURCE", "--out", "cluster.toml/out"], "cluster.toml is a file"),
        (["run", "SOURCE", "--out", "out", "--wait", "0"], "positive number"),
        (["run", "SOURCE", "--out", "out", "--json"], "goes with --dry-run"),
        (["gallery", "enroll", "gallery", "missing"], "no folder or file"),
        (["report", "out", "--pfd"], "--pfd"),
    ],
)
def test_submit_queues_no_mistake(command, queue, drawn, arguments, message):
    arguments = [drawn if word == "SOURCE" else word for word in arguments]
    assert message in command(*SUBMIT, "--", *arguments, status=2)
    assert not queue.exists()
    assert not os.path.exists("out")


@pytest.mark.slow
def test_submit_does_none_of_the_work_and_status_follows_the_job(command, queue, drawn):
    assert command(*SUBMIT, "--no-check", "--", "run", "later.csv", "--out", "out") == "7\n"
    command(*SUBMIT, "--", "ingest", drawn, "faces.zarr")
    command(*SUBMIT, "--", "report", "out")
    assert sorted(os.listdir()) == ["bin", "cluster.toml"]

    command(*SUBMIT, "--", "run", drawn, "--out", "out", "--method", "lbp-chi2")
    assert status("out")["seconds_left"] > 0
    assert os.listdir("out") == [STATUS]
    assert re.search(r"waiting\n.*Priority", command("status", "out"))
    queue.write_text("7|RUNNING|None")
    assert status("out")["state"] == "running"
    queue.write_text("")
    found = json.loads(command("status", "out", "--json"))
    assert (found["state"], found["job"], found["cost"]["attempts"]) == ("dead", "7", 0)


def test_status_tells_each_end_and_adds_up_the_attempts(command, tmp_path, queue, monkeypatch):
    assert "No run is recorded" in command("status", tmp_path, status=2)
    out = Location.of(tmp_path / "out")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    queue.write_text("")
    with pytest.raises(DistlbpError), recording(out):
        raise DistlbpError("Cannot reach ftp://ann:secret@lab/faces.")
    assert re.search(r"failed\n.*ann:\*\*\*@", command("status", out))
    queue.write_text("7|PENDING|BeginTime")
    assert status(out)["state"] == "waiting"

    monkeypatch.setattr(progress, "_SECONDS_FOR_PACE", 0)
    with recording(out) as attempt:
        report("train", 0, 60)
        report("train screen", 0, 2)
        report("train", 20, 60)
        attempt.save()
        found = status(out)
        assert (found["state"], found["stage"], found["done"]) == ("running", "train", 20)
        assert found["stage_seconds_left"] is not None
    found = status(out)
    assert (found["state"], found["stage"], found["cost"]["attempts"]) == ("finished", None, 2)
    records = [json.loads(file.read_text()) for file in (tmp_path / "out" / STATUS).iterdir()]
    assert found["cost"]["seconds"] == round(sum(record["seconds"] for record in records), 2)


@pytest.mark.parametrize("clock_error", [0, -300, 300])
def test_a_run_on_another_machine_lives_while_its_record_is_renewed(
    tmp_path, monkeypatch, clock_error
):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.02)
    out = Location.of(tmp_path)
    with recording(out):
        (file,) = (tmp_path / STATUS).glob("*.json")
        record = json.loads(file.read_text())
    record["owner"]["machine"] = ["far", ""]

    def renew(*_):
        record["seconds"] += 1
        file.write_text(json.dumps(record))

    record["updated"] += clock_error
    renew()
    with monkeypatch.context() as patch:
        patch.setattr(claims.time, "sleep", renew)
        assert status(out)["state"] == "running"
    record["updated"] -= 1
    renew()
    assert (status(out)["state"], status(out)["machine"]) == ("dead", "far")
