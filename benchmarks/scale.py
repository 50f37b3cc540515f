"""The paper's size and beyond, on drawn faces, with two workers of 2 GB. Needs 15 GB of disk."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
import pandas as pd

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed
from distlbp.evaluation import evaluate_matrix
from distlbp.fingerprints import text_digests
from distlbp.formats.sources import read_source
from distlbp.runtime import tasks
from distlbp.stages.encode import Encoder
from distlbp.stages.match import tile_units, write_tiles
from distlbp.stages.model import Model
from distlbp.stages.tiles import computed_matrix
from distlbp.stores.chunks import Layout
from distlbp.stores.faces import open_faces
from distlbp.stores.features import Features

TRAINING, TRAINING_SUBJECTS, TEST, TEST_SUBJECTS = 12_776, 222, 16_028, 466
MASKS = {
    "I": "query.semester == target.semester",
    "II": "abs(query.semester - target.semester) <= 1",
    "III": "query.semester > target.semester",
}


def frgc_like(folder):
    """FRGC's numbers of images and subjects, with the test images in sittings of four."""
    training = distlbp.write_drawn_faces(folder / "train", subjects=TRAINING_SUBJECTS, images=58)
    test = distlbp.write_drawn_faces(folder / "test", subjects=TEST_SUBJECTS, images=36, seed=1)
    parts = []
    for split, manifest, count in (("train", training, TRAINING), ("test", test, TEST)):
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


def repeated(samples, count):
    """More samples than there are, each under a name of its own; no time depends on the values."""
    rows = np.arange(count)
    many = samples.take(rows % len(samples))
    subjects = many.table["subject"] + (rows // len(samples)).astype(str)
    return replace(
        many, table=many.table.assign(subject=subjects, digest=text_digests(rows.astype(str)))
    )


def graph_sizes(model, faces, features):
    """Each stage's graph for a million images, built but not run."""
    print_header("A million images", "Tasks", "Pickled graph", "Time to build")

    def show(stage, build):
        seconds, graph = timed(build)
        size = len(cloudpickle.dumps(graph)) / 1e6
        print_row(stage, f"{len(graph):,}", f"{size:.0f} MB", f"{seconds:.1f} s")

    million = faces.take(np.arange(10**6) % len(faces))
    show(
        "Encode",
        lambda: dict(
            tasks.block_graph(
                Encoder(model).lazy(million, Encoder(model).layout(million, 1024)), None
            )[0]
        ),
    )
    many = features.take(np.arange(10**6) % len(faces))
    matrix = computed_matrix(many, many)

    def match_graph():
        layout = Layout(("query", "target"), matrix.tiles.shape, matrix.tiles.tile_shape, "float32")
        work = tasks.batches(tile_units(layout, symmetric=True))
        return tasks.task_graph("match", write_tiles, work, (matrix.tiles,))[0]

    show("Match", match_graph)

    def first_graph(stage):
        with mock.patch.object(tasks, "_execute", side_effect=StopIteration) as execute:
            try:
                stage()
            except StopIteration:
                return execute.call_args.args[1]

    show("A pass of evaluate", lambda: first_graph(lambda: evaluate_matrix(matrix)))


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds > 1e-6 else f"{seconds * 1e9:.1f} ns"


def measure(bench):
    folder = bench.folder / "scale"
    shutil.rmtree(folder, ignore_errors=True)
    with distlbp.connect(workers=2, memory="2GB") as client:
        table = frgc_like(bench.folder / "frgc-like")
        times = {}

        def step(name, function, items=None):
            with peak_memory(client) as peaks:
                times[name], result = timed(function)
            each = "" if items is None else duration(times[name] / items)
            print_row(
                name,
                f"{times[name]:.1f} s",
                each,
                f"{peaks.worker:.2f} GB",
                f"{peaks.driver:.2f} GB",
            )
            return result

        def matrix(name, features):
            count, path = len(features.samples), folder / "scores.zarr"
            step(f"Match {name}", lambda: distlbp.match(features, features, path), count**2)
            found = step(
                f"Evaluate {name}, three masks", lambda: distlbp.evaluate(path, MASKS), count**2
            )
            shutil.rmtree(path)
            return found

        def encode(name, faces):
            forget(faces.location.url)
            path, count = folder / f"features-{len(faces)}.zarr", len(faces)
            return Features.open(
                step(f"Encode {name}", lambda: distlbp.encode(model, faces, path), count)
            )

        def ingest(table):
            path, count = folder / f"faces-{len(table)}.zarr", len(table)
            return open_faces(step(f"Ingest {count:,}", lambda: distlbp.ingest(table, path), count))

        print_header("Step", "Time", "Per image or score", "Peak of a worker", "Peak of the driver")
        training, test = (ingest(rows) for _, rows in table.groupby("split", sort=False))
        model = Model.open(
            step("Train 2,346 stumps", lambda: distlbp.train(training, folder / "m"))
        )
        features = encode(f"{TEST:,}", test)
        stored = matrix(f"{TEST:,}²", features)
        sittings = features.samples.table["sitting"].astype(str)
        grouped = replace(features.samples, table=features.samples.table.assign(template=sittings))
        matrix("4,007² templates of four", replace(features, samples=grouped))
        print_row("**The paper's experiment**", f"**{sum(times.values()):.0f} s**", "", "", "")

        def unstored(features):
            count, tiles = len(features.samples), computed_matrix(features, features)
            name = f"Match and evaluate {count:,}², three masks, unstored"
            return step(name, lambda: evaluate_matrix(tiles, MASKS), count**2).to_json()

        assert unstored(features) == stored
        tenfold = ingest(pd.concat([table[table["split"] == "test"]] * 10, ignore_index=True))
        many = encode(f"{len(tenfold):,}", tenfold)
        shutil.rmtree(tenfold.location.url)
        # The first rows of the tenfold store, with a subject and a digest for each copy.
        names = repeated(features.samples, 100_000).table
        many = replace(many, samples=replace(many.samples.take(np.arange(100_000)), table=names))
        matrix("50,000²", many.take(np.arange(50_000)))
        unstored(many)
        graph_sizes(model, test, features)
    shutil.rmtree(folder)
