"""Timing, memory, tables, and the faces that the benchmarks share."""

import json
import os
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pandas as pd
import psutil

import distlbp
from benchmarks.processes import Version
from distlbp.stages.model import Model
from distlbp.stores.samples import usable

GAPS = "gaps.jsonl"
#: The speed ratio to reach against the latest release.
NO_SLOWER = 1


def measure_group(name, bench):
    import_module(f"benchmarks.{name}").measure(bench)


def timed(function, repeats=1, summary=min):
    """The seconds that a call takes, and its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return summary(times), result


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print(f"|{'---|' * len(titles)}")


@dataclass
class Peaks:
    """The most resident memory, in GB."""

    driver: float = 0
    worker: float = 0


@contextmanager
def peak_memory(client):
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    peaks, stopped = Peaks(), threading.Event()

    def watch():
        while not stopped.wait(0.05):
            peaks.driver = max(peaks.driver, psutil.Process().memory_info().rss / 1e9)
            peaks.worker = max(peaks.worker, *(each.memory_info().rss / 1e9 for each in workers))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        stopped.set()
        watcher.join()
    assert set(client.run(os.getpid).values()) == {each.pid for each in workers}, "a worker died"


@dataclass
class Workbench:
    """A manifest's faces and features, made when first needed and kept in `folder`."""

    folder: Path
    manifest: Path | None
    #: Only see that the benchmark works, in seconds. Its figures then mean nothing.
    is_toy: bool = False
    small_manifest: Path | None = None
    detector: Path | None = None

    def size(self, full, toy):
        return toy if self.is_toy else full

    @cached_property
    def ours(self):
        return Version.compiled()

    @cached_property
    def release(self):
        """A toy run compares this checkout with itself, and so needs no history or new kernels."""
        return self.ours if self.is_toy else Version.release(self.folder)

    def gap(self, work, seconds, against, its_seconds, goal):
        """Enter a time in the table of gaps. `goal` is the speed ratio to reach."""
        with (self.folder / GAPS).open("a") as gaps:
            print(json.dumps([work, seconds, against, its_seconds, goal]), file=gaps)

    @cached_property
    def source(self):
        subjects, images = self.size((1300, 10), (12, 6))
        drawn = self.folder / "drawn"
        return self.manifest or distlbp.write_drawn_faces(drawn, subjects=subjects, images=images)

    @cached_property
    def small_source(self):
        """The path of a manifest like ORL's: 400 faces without landmarks."""
        if self.small_manifest:
            return self.small_manifest
        subjects, images = self.size((40, 10), (6, 4))
        drawn = distlbp.write_drawn_faces(self.folder / "small", subjects=subjects, images=images)
        plain = Path(drawn.url).with_name("plain.csv")
        pd.read_csv(drawn.url)[["path", "subject", "split"]].to_csv(plain, index=False)
        return plain

    @cached_property
    def faces(self):
        return usable(distlbp.ingest(self.source, self.folder / "faces.zarr"))

    def model(self, method="mblbp-boost"):
        path = self.folder / f"{method}.zarr"
        return Model.open(distlbp.train(self.faces, path, method, where="split == 'train'"))

    def features(self, method="mblbp-boost"):
        path = self.folder / f"{method}-features.zarr"
        return distlbp.encode(self.model(method), self.faces, path)
