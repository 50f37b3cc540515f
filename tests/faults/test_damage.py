"""Damaged chunks, full disks and failed writes."""

import os
import re
import resource
import shutil
import subprocess

import pytest
from faults.jobs import (
    MASKS,
    METHOD,
    MIDWAY,
    SETTINGS,
    STORES,
    TASKS,
    assert_same_outcome,
    litter,
)
from helpers import counting_tasks

import distlbp
from distlbp.runtime.progress import listening

pytestmark = pytest.mark.slow

CHUNKS = {
    "faces": "image/c/1/0/0",
    "model": "stump_weight/c/0",
    "features": "feature/c/2/0",
    "scores": "score/c/0/1",
}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "deleted": os.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip_a_bit,
}


def run(source, out):
    with counting_tasks() as tasks:
        distlbp.run(source, out, methods=[METHOD], settings=SETTINGS, masks=MASKS)
    return {stage.replace(f" {METHOD}", ""): count for stage, count in tasks.items()}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_the_next_stage_names_a_damaged_chunk_and_a_rerun_repairs_it(
    damage, source, reference, tmp_path
):
    out = shutil.copytree(reference, tmp_path / "out")
    faces, model, features, scores = (out / store for store in STORES.values())
    readers = {
        "faces": lambda: distlbp.encode(model, faces, tmp_path / "a.zarr"),
        "model": lambda: distlbp.encode(model, faces, tmp_path / "b.zarr"),
        "features": lambda: distlbp.match(features, features, tmp_path / "c.zarr"),
        "scores": lambda: distlbp.evaluate(scores),
    }
    for kind, read in readers.items():
        chunk = out / STORES[kind] / CHUNKS[kind]
        damage(chunk)
        with pytest.raises(distlbp.DamagedStoreError, match=re.escape(str(chunk))):
            read()
    tasks = run(source, out)
    assert [tasks[stage] for stage in ("ingest", "train", "encode", "match")] == [1, 60, 1, 1]
    assert_same_outcome(out, reference)


def test_a_failed_write_on_a_worker_is_one_message_and_the_run_resumes(job, reference):
    trap, driver = job.trap(*MIDWAY["ingest"]), job.run("--workers", 1)
    trap.caught(driver).rlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    trap.release()
    message = driver.expect(2).splitlines()[-1]
    assert re.match(r"Error: Cannot write .*faces.zarr/image/c/.*: File too large", message)
    assert job.finished_tasks("ingest") == TASKS - 1
    assert not litter(job.out)
    assert run(job.source, job.out)["ingest"] == 1
    assert_same_outcome(job.out, reference)


@pytest.fixture
def disk(tmp_path):
    """A small file system of its own."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", folder], check=True)


def test_a_disk_that_fills_in_each_stage_loses_nothing(disk, source, reference):
    def fill_when(stage):
        def fill(event):
            if event.stage.startswith(stage) and not ballast.exists():
                ballast.write_bytes(bytes(shutil.disk_usage(disk).free))

        return listening(fill)

    out, ballast = disk / "out", disk / "ballast"
    for stage, place in {
        "ingest": STORES["faces"],
        "train": STORES["model"],
        "encode": STORES["features"],
        "match": STORES["scores"],
        "evaluate": f"{METHOD}/.evaluation",
    }.items():
        message = f"Cannot write {re.escape(str(out / place))}.*No space left"
        with fill_when(stage), pytest.raises(distlbp.DistlbpError, match=message):
            run(source, out)
        ballast.unlink()
    assert not {"ingest", "train", "encode", "match"} & set(run(source, out))
    assert_same_outcome(out, reference)
    assert not litter(out)
