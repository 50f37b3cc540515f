"""The paper's size and ten times it, on drawn faces, with two workers of 2 GB.

Each step gives its time and its peak memory. Needs 20 GB of disk.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed
from distlbp.formats.sources import read_source, write_manifest
from distlbp.runtime.tasks import batches, map_tasks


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


PAPER = Sizes((12_776, 222, 58), (16_028, 466, 36), "mblbp-boost", {}, {"stumps": 48}, 10)
TOY = Sizes((8, 2, 4), (16, 2, 8), "lbp-chi2", {"grid": 2}, {"grid": 1}, 2)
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


@dataclass
class Steps:
    """Runs steps on a cluster, and prints a row for each."""

    client: object
    folder: Path
    seconds: float = 0

    def run(self, name, function):
        with peak_memory(self.client) as peaks:
            seconds, result = timed(function)
        print_row(name, f"{seconds:.2f} s", f"{peaks.worker:.2f} GB", f"{peaks.driver:.2f} GB")
        self.seconds += seconds
        return result

    def ingest(self, table):
        manifest, path = (self.folder / f"faces-{len(table)}.{end}" for end in ("csv", "zarr"))
        write_manifest(table, manifest)
        self.run(f"Ingest {len(table):,}", lambda: distlbp.ingest(manifest, path))
        return path

    def encode(self, model, faces):
        forget(faces)
        path, count = faces.with_suffix(".features"), distlbp.open_dataset(faces).sizes["sample"]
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
    features = distlbp.open_dataset(path)
    templates = features.assign_coords(template=("sample", features["sitting"].values.astype(str)))
    steps.evaluate(steps.match("templates of four", templates, templates))
    print_row("**The paper's experiment**", f"**{steps.seconds:.0f} s**", "", "")
    return training, test, model, path


def beyond(steps, table, sizes, models, features):
    """Stored, the whole square would take 100 GB. So a tenth is stored, and all of it evaluated."""
    model, light = models
    many = multiplied(table, sizes.times, steps.folder / "blends")
    faces = steps.ingest(many)
    shutil.rmtree(steps.folder / "blends")
    queries = steps.encode(model, faces)
    cheap = distlbp.encode(light, faces, steps.folder / "cheap.zarr")
    shutil.rmtree(faces)
    shutil.rmtree(steps.match(f"{len(many):,} × {len(table):,}", queries, features))
    steps.run(
        f"Evaluate {len(many):,}² cheap scores under three masks, unstored",
        lambda: distlbp.evaluate(distlbp.similarity(cheap, cheap), MASKS),
    )


def measure(bench, sizes=None):
    sizes, folder = sizes or bench.size(PAPER, TOY), bench.folder / "scale"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with distlbp.connect(workers=bench.size(2, 1), memory="2GB") as client:
        table, steps = frgc_like(bench.folder / "frgc-like", sizes), Steps(client, folder)
        print_header("Step", "Time", "Peak of a worker", "Peak of the driver")
        training, _, model, features = papers_experiment(steps, table, sizes)
        light = distlbp.train(training, folder / "light.zarr", sizes.method, sizes.light)
        beyond(steps, table[table["split"] == "test"], sizes, (model, light), features)
    shutil.rmtree(folder)
