"""The paper's size and ten times it, on drawn faces, with two workers of 2 GB.

Each step gives its work and its critical path. For the larger set, the steps cut their work as they
would for 128 threads. Needs 20 GB of disk.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import cloudpickle
import cv2
import numpy as np
import pandas as pd

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed
from benchmarks.critical_path import profiled
from distlbp.evaluation import evaluate_matrix
from distlbp.formats.sources import read_source, write_manifest
from distlbp.runtime.tasks import batches, map_tasks, reduce_tasks, task_graph
from distlbp.stages.tiles import computed_matrix
from distlbp.stores.faces import open_faces
from distlbp.stores.features import Features


@dataclass(frozen=True)
class Sizes:
    #: Images, subjects, and the most images of one, in training and in test.
    training: tuple[int, int, int]
    test: tuple[int, int, int]
    method: str
    #: Settings for the model of the paper, and for one whose scores cost next to nothing.
    full: dict
    light: dict
    times: int
    #: The images of the graphs that are only weighed.
    many: int


PAPER = Sizes((12_776, 222, 58), (16_028, 466, 36), "mblbp-boost", {}, {"stumps": 48}, 10, 10**6)
TOY = Sizes((8, 2, 4), (16, 2, 8), "lbp-chi2", {"grid": 2}, {"grid": 1}, 2, 100)
LEAST_PARALLELISM, MANY_THREADS = 100, 128
MASKS = {
    "I": "query.semester == target.semester",
    "II": "abs(query.semester - target.semester) <= 1",
    "III": "query.semester > target.semester",
}


def frgc_like(folder, sizes=PAPER):
    """FRGC's numbers of images and subjects, with the test images in sittings of four."""
    parts = []
    for seed, split in enumerate(("train", "test")):
        count, subjects, images = (sizes.training, sizes.test)[seed]
        manifest = distlbp.write_drawn_faces(
            folder / split, subjects=subjects, images=images, seed=seed
        )
        table = read_source(manifest)
        sitting = table.groupby("subject").cumcount() // 4
        table = table.assign(split=split, subject=split + table["subject"], sitting=sitting)
        kept = table.sort_values("sitting", kind="stable").head(count).sort_index()
        parts.append(kept.assign(semester=kept["sitting"] % 3))
    return pd.concat(parts, ignore_index=True)


def forget(folder):
    """Drop files from the page cache, so that a small store has no head start over a large one."""
    os.sync()
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_blends(blends):
    for path, first, second in blends:
        pixels = [cv2.imread(file, cv2.IMREAD_GRAYSCALE) for file in (first, second)]
        cv2.imwrite(path, cv2.addWeighted(pixels[0], 0.6, pixels[1], 0.4, 0))


def multiplied(table, times, folder):
    """Blends of two faces, which are quicker to make than drawings and are no one's copies."""
    folder.mkdir(parents=True)
    rows, rounds = np.tile(np.arange(len(table)), times), np.arange(times).repeat(len(table))
    many, files = table.iloc[rows].reset_index(drop=True), table["location"].to_numpy()
    others = np.random.default_rng(0).permutation(rows)
    many["location"] = [str(folder / f"{row}.png") for row in range(len(many))]
    blends = list(zip(many["location"], files[rows], files[others], strict=True))
    map_tasks("blend", write_blends, batches(blends, 64))
    return many.assign(subject=many["subject"] + "-" + rounds.astype(str))


def graph_sizes(count, model, table, faces, features, folder):
    """Each stage is stopped as it hands over its graph.

    Evaluation plans each pass from the one before, so it counts the tiles on the diagonal.
    """
    print_header(f"{count:,} images", "Tasks", "Pickled graph")
    rows = np.arange(count) % len(table)
    listed = table.iloc[rows][["subject"]].assign(location=[f"/faces/{n}" for n in range(count)])
    write_manifest(listed, folder / "many.csv")
    faces, features = faces.take(rows), features.take(rows)
    stages = {
        "Ingest": lambda: distlbp.ingest(folder / "many.csv", folder / "many-faces"),
        "Encode": lambda: distlbp.encode(model, faces, folder / "many-features"),
        "Match": lambda: distlbp.match(features, features, folder / "many-scores"),
    }
    for name, stage in stages.items():
        with (
            mock.patch("dask.threaded.get", side_effect=InterruptedError) as get,
            mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10**15)),
            suppress(InterruptedError),
        ):
            stage()
        weigh(name, get.call_args.args[0])

    def on_the_diagonal(stage, function, combine, items):
        weigh(stage.capitalize(), task_graph(stage, function, items, ())[0])
        tiles = np.concatenate([indices for _, indices in items])
        parts = batches(tiles[tiles[:, 0] == tiles[:, 1]], 8)
        return reduce_tasks(stage, function, combine, [(range(0), part) for part in parts])

    with mock.patch("distlbp.evaluation.sweep.reduce_tasks", on_the_diagonal):
        evaluate_matrix(computed_matrix(features, features), MASKS, intervals=True)


def weigh(name, graph):
    print_row(name, f"{len(graph):,}", f"{len(cloudpickle.dumps(graph)) / 1e6:.1f} MB")


@dataclass
class Steps:
    """Runs steps on a cluster, and prints a row for each."""

    client: object
    folder: Path
    seconds: float = 0
    profile: object = None

    def run(self, name, function):
        with peak_memory(self.client) as peaks, profiled(self.client) as profile:
            seconds, result = timed(function)
        times = seconds, profile.work, profile.critical_path, profile.path["driver"]
        memory = (f"{peak:.2f} GB" for peak in (peaks.worker, peaks.driver))
        print_row(name, *(f"{each:.2f} s" for each in times), f"{profile.parallelism:.0f}", *memory)
        self.seconds, self.profile = self.seconds + seconds, (name, profile)
        return result

    def ingest(self, table):
        manifest, path = (self.folder / f"faces-{len(table)}.{end}" for end in ("csv", "zarr"))
        write_manifest(table, manifest)
        self.run(f"Ingest {len(table):,}", lambda: distlbp.ingest(manifest, path))
        return path

    def encode(self, model, faces):
        forget(faces)
        path, count = faces.with_suffix(".features"), len(open_faces(faces))
        self.run(f"Encode {count:,}", lambda: distlbp.encode(model, faces, path))
        return path

    def match(self, name, query, target):
        path = self.folder / "scores.zarr"
        shutil.rmtree(path, ignore_errors=True)
        self.run(f"Match {name}", lambda: distlbp.match(query, target, path))
        return path

    def evaluate(self, scores):
        self.run("Evaluate it under three masks", lambda: distlbp.evaluate(scores, MASKS))


def papers_experiment(steps, table, sizes):
    training, test = (steps.ingest(rows) for _, rows in table.groupby("split", sort=False))
    model = steps.folder / "model.zarr"
    steps.run("Train", lambda: distlbp.train(training, model, sizes.method, sizes.full))
    path = steps.encode(model, test)
    steps.evaluate(steps.match(f"{sizes.test[0]:,}²", path, path))
    features = Features.open(path)
    sittings = features.samples.table["sitting"].astype(str)
    grouped = replace(features.samples, table=features.samples.table.assign(template=sittings))
    templates = replace(features, samples=grouped)
    steps.evaluate(steps.match("templates of four", templates, templates))
    print_row("**The paper's experiment**", f"**{steps.seconds:.0f} s**", *[""] * 6)
    return training, test, model, path


def beyond(bench, steps, table, sizes, models, features):
    """The whole square would take 100 GB, or a quarter of an hour with the paper's model.

    A tenth of it, and cheaper scores, leave the driver nearly as much to do for less work. So the
    ratios of match and evaluate are lower bounds.
    """

    def enter_gap():
        name, profile = steps.profile
        bench.gap(
            f"{name}: critical path",
            profile.critical_path,
            "its work",
            profile.work,
            LEAST_PARALLELISM,
        )

    model, light = models
    many = multiplied(table, sizes.times, steps.folder / "blends")
    faces = steps.ingest(many)
    enter_gap()
    shutil.rmtree(steps.folder / "blends")
    queries = steps.encode(model, faces)
    enter_gap()
    cheap = steps.folder / "cheap.zarr"
    distlbp.encode(light, faces, cheap)
    shutil.rmtree(faces)
    shutil.rmtree(steps.match(f"{len(many):,} × {len(table):,}", queries, features))
    enter_gap()

    def unstored():
        return evaluate_matrix(computed_matrix(*[Features.open(cheap)] * 2), MASKS)

    steps.run(f"Evaluate {len(many):,}² cheap scores under three masks, unstored", unstored)
    enter_gap()


def measure(bench, sizes=None):
    sizes, folder = sizes or bench.size(PAPER, TOY), bench.folder / "scale"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with distlbp.connect(workers=bench.size(2, 1), memory="2GB") as client:
        table, steps = frgc_like(bench.folder / "frgc-like", sizes), Steps(client, folder)
        times = "Time", "Work", "Critical path", "Of it, the driver"
        print_header("Step", *times, "Work ÷ path", "Peak of a worker", "Peak of the driver")
        training, test, model, features = papers_experiment(steps, table, sizes)
        table = table[table["split"] == "test"]
        light = distlbp.train(training, folder / "light.zarr", sizes.method, sizes.light)
        with mock.patch.object(client, "nthreads", return_value={"": MANY_THREADS}):
            beyond(bench, steps, table, sizes, (model, light), features)
    cheap = Features.open(distlbp.encode(light, test, folder / "few-cheap.zarr"))
    graph_sizes(sizes.many, model, table, open_faces(test), cheap, folder)
    shutil.rmtree(folder)
