"""One job, and the means to halt its processes at an exact point.

A trap halts the first process that is about to "read" a certain file, to "begin" writing it or to
"write" it by giving it its name, until the trap is released. The processes learn of traps from
site/sitecustomize.py, so the product knows nothing of them.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import psutil
from helpers import QUICK_RUN, set_options
from servers import is_alive, wait_until

from distlbp import open_dataset
from distlbp.locations import Location

METHOD = "mblbp-boost"
SETTINGS = QUICK_RUN | {f"{METHOD}.stumps": 60, f"{METHOD}.rounds": 10}
MASKS = {"lit": "query.lighting != target.lighting"}
STORES = {
    "faces": "faces.zarr",
    "model": f"{METHOD}/model.zarr",
    "features": f"{METHOD}/features.zarr",
    "scores": f"{METHOD}/scores.zarr",
}
#: The store of each stage that writes chunks. Each of these stages has `TASKS` tasks.
FILLED = {"ingest": STORES["faces"], "encode": STORES["features"], "match": STORES["scores"]}
TASKS = 3
BOOSTING = f"{STORES['model']}/record/scratch/boosting"
VIEWS = f"{STORES['model']}/record/scratch/views/c/*"
MATCHED = f"{STORES['scores']}/record/contents"

#: For each stage: an action on a file, once another file shows that part of the stage is done.
MIDWAY = {
    stage: ("write", f"{store}/*/c/*", f"{store}/record/chunks/*[0-9]")
    for stage, store in FILLED.items()
} | {
    "train": ("write", BOOSTING, BOOSTING),
    "evaluate": ("read", f"{STORES['scores']}/score/c/*", MATCHED),
}
STAGES = ("ingest", "train", "encode", "match", "evaluate")
PATIENCE = 180


def arguments(source, out, *more, settings=SETTINGS):
    options = ["--method", METHOD, "--mask", f"lit={MASKS['lit']}", *set_options(settings)]
    return [str(word) for word in ("run", source, "--out", out, *options, *more)]


def assert_same_outcome(out, reference):
    """Every store is identical bit for bit, and so is every figure."""
    places = Location.of(out), Location.of(reference)
    for store in STORES.values():
        found, expected = (open_dataset(place / store).load() for place in places)
        assert found.identical(expected), store
        for name, array in expected.data_vars.items():
            if array.dtype.kind in "iuf":
                assert found[name].to_numpy().tobytes() == array.to_numpy().tobytes(), name
    found, expected = (json.loads((p / "results.json").read())["methods"][METHOD] for p in places)
    assert found["masks"] == expected["masks"]


def litter(out):
    """Whatever only an unfinished run should have."""
    unfinished = re.compile(r".*\.(partial|next|claim-\w+)|\.evaluation|scratch")
    return [path for path in Path(out).rglob("*") if unfinished.fullmatch(path.name)]


def first_counts(log):
    """By stage, as (done, total): where the work of one run began, by its progress lines."""
    lines = re.findall(r"(?m)^\d\d:\d\d:\d\d (.+): \d+/(\d+)(?: \(from (\d+)\))?", log)
    return {
        stage.replace(f" {METHOD}", ""): (int(resumed_at or 0), int(total))
        for stage, total, resumed_at in reversed(lines)
    }


def _prepare_process():
    # A shell has its background jobs ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With fewer workers than tasks, one task is sure to finish before the last one writes.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: TASKS - 1])


class Command:
    """A process of the job, in a process group of its own."""

    def __init__(self, words, log, environment):
        self._log = log
        with log.open("w") as stream:
            self.process = psutil.Popen(
                list(map(str, words)),
                stdout=stream,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
                preexec_fn=_prepare_process,
            )

    @property
    def log(self):
        return self._log.read_text()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def expect(self, status):
        assert self.process.wait(PATIENCE) == status, self.log
        assert "Traceback" not in self.log, self.log
        return self.log


class Trap:
    def __init__(self, folder, action, pattern, after=""):
        self._name = folder / uuid.uuid4().hex
        self._name.write_text(json.dumps([action, pattern, after]))
        self._name.rename(self._name.with_suffix(".set"))

    def _sprung(self):
        return list(self._name.parent.glob(f"{self._name.name}.*.sprung"))

    def caught(self, command=None):
        return psutil.Process(self.caught_on(command)[1])

    def caught_on(self, command=None):
        """Wait for a process to be halted, while `command` runs. Return its host and its id."""

        def sprung():
            assert command is None or is_alive(command.process), command.log
            return self._sprung()

        _, pid, host = wait_until(sprung, PATIENCE)[0].stem.split(".", 2)
        return host, int(pid)

    def release(self):
        self._sprung()[0].unlink()


class Job:
    def __init__(self, source, folder):
        self.source, self.folder, self.commands = source, folder, []
        self.out, self.temporary, self.traps = (folder / n for n in ("out", "temporary", "traps"))
        for made in self.out, self.temporary, self.traps:
            made.mkdir()
        search = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "FAULT_TRAPS": str(self.traps),
            "FAULT_OUT": str(self.out),
            "TMPDIR": str(self.temporary),
        }

    def start(self, *words, host=None):
        """Run a Python module, here or on a test host."""
        words = [*(host.entrance if host else ()), sys.executable, "-m", *words]
        log = self.folder / f"{len(self.commands)}.log"
        self.commands.append(Command(words, log, os.environ | self.environment))
        return self.commands[-1]

    def run(self, *options, host=None):
        return self.start("distlbp", *arguments(self.source, self.out, *options), host=host)

    def trap(self, *description):
        return Trap(self.traps, *description)

    def journal(self, host=None):
        """Every action on a host so far, as (process id, action, path)."""
        journal = self.traps / f"journal.{host or socket.gethostname()}"
        *lines, _ = journal.read_text().split("\n") if journal.exists() else [""]
        return [tuple(json.loads(line)) for line in lines]

    def readers(self, pattern, host=None):
        actions = self.journal(host)
        return {pid for pid, action, path in actions if action == "read" and fnmatch(path, pattern)}

    def finished_tasks(self, stage):
        return len(list(self.out.glob(f"{FILLED[stage]}/record/chunks/*[0-9]")))

    def assert_inside(self, stage):
        if stage == "evaluate":
            assert not (self.out / "results.json").exists()
            return
        store = self.out / FILLED.get(stage, STORES["model"])
        assert (store / "record/plan").exists()
        assert not (store / "record/contents").exists()
        assert stage == "train" or 0 < self.finished_tasks(stage) < TASKS

    def close(self):
        for command in self.commands:
            with suppress(psutil.NoSuchProcess):
                if command.process.poll() is None:
                    os.killpg(command.process.pid, signal.SIGKILL)
                    command.process.wait()
