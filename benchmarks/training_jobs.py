"""The jobs that the training benchmarks give to this checkout and to the release alike.

Each runs in a process of its own, from what both versions offer, and prints its figures as JSON.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import distlbp
from benchmarks.critical_path import profiled
from benchmarks.processes import CHECKOUT
from distlbp.stores.faces import open_faces

TOY = {"stumps": 20, "size": (48, 40), "sides": (8, 16), "views": 1, "strips": 6, "rounds": 10}
TRAIN, TEST = "split == 'train'", "split == 'test'"
MASKS = {
    "I": "query.semester == target.semester",
    "II": "abs(query.semester - target.semester) <= 1",
    "III": "query.semester > target.semester",
}


def run(version, job, **options):
    path = {"PYTHONPATH": f"{version.folder}{os.pathsep}{CHECKOUT}"}
    arguments = "-m", __name__, job.__name__, json.dumps(options, default=str)
    return json.loads(version.python(*arguments, environment=path).output.splitlines()[-1])


def paper_manifest(bench):
    """Drawn faces in FRGC's numbers, with the test images in sittings of four."""
    parts, folder = [], bench.folder / "paper-size"
    sizes = bench.size([(12_776, 222, 58), (16_028, 466, 36)], [(12, 3, 4), (16, 2, 8)])
    for seed, (split, (count, subjects, images)) in enumerate(
        zip(("train", "test"), sizes, strict=True)
    ):
        drawn = distlbp.write_drawn_faces(
            folder / split, subjects=subjects, images=images, seed=seed
        )
        table = pd.read_csv(drawn.url)
        sitting = table.groupby("subject").cumcount() // 4
        names = {"path": f"{split}/" + table["path"], "subject": split + table["subject"]}
        table = table.assign(split=split, sitting=sitting, semester=sitting % 3, **names)
        parts.append(table.sort_values("sitting", kind="stable").head(count).sort_index())
    pd.concat(parts).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def warm_up(faces, folder):
    """Import and compile what training needs, on every worker."""
    return distlbp.train(faces.take(np.arange(min(len(faces), 300))), folder / "warm", settings=TOY)


def training(folder, stores, settings, workers):
    """For each faces store, the seconds that `train` takes, and its test VR at FAR 0.1%."""
    figures = []
    with distlbp.connect(workers=workers) if workers else nullcontext():
        for number, faces in enumerate(map(open_faces, stores)):
            warm_up(faces.where(TRAIN), out := folder / str(number))
            start = time.perf_counter()
            model = distlbp.train(faces.where(TRAIN), out / "model", settings=settings)
            seconds = time.perf_counter() - start
            features = distlbp.encode(model, faces.where(TEST), out / "features")
            # One picture of LFW is in both splits, under two names.
            scores = distlbp.match(features, features, out / "scores")
            found = distlbp.evaluate(scores, allow_overlap=True)
            figures.append([seconds, found["masks"]["all"]["vr_at_far"].get("0.001")])
    return figures


def experiment(folder, manifest, settings, workers):
    """The seconds from the images to the rates of single images and of templates of four."""
    with distlbp.connect(workers=workers) if workers else nullcontext():
        start = time.perf_counter()
        faces = distlbp.ingest(manifest, folder / "faces")
        model = distlbp.train(faces, folder / "model", settings=settings, where=TRAIN)
        images = distlbp.encode(model, faces, folder / "features", where=TEST)
        templates = images.assign_coords(template=("sample", images["sitting"].values.astype(str)))
        for name, features in (("images", images), ("templates", templates)):
            distlbp.evaluate(distlbp.match(features, features, folder / name), MASKS)
        return time.perf_counter() - start


def path_on_many_threads(folder, store, settings, threads):
    """Two workers offer so many threads, but run one task at a time, which keeps times true."""

    def take_turns(dask_worker):
        dask_worker.executors["default"] = ThreadPoolExecutor(1)

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": None}
    as_connect_does = {
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
        "distributed.worker.profile.enabled": False,
    }
    with (
        dask.config.set(as_connect_does),
        LocalCluster(n_workers=2, threads_per_worker=threads // 2, **local) as cluster,
        Client(cluster) as client,
    ):
        client.run(take_turns)
        return _profile(client, open_faces(store).where(TRAIN), folder, settings)


def path_of_many_images(folder, store, settings, times):
    """Every face again and again, under new names. Shards that must spill get a task each."""
    faces = open_faces(store).where(TRAIN)
    copy, rows = np.divmod(np.arange(times * len(faces)), len(faces))
    many = faces.take(rows)
    many = replace(many, table=many.table.assign(subject=many.table["subject"] + copy.astype(str)))
    with distlbp.connect(workers=2, memory="2GB") as client:
        return _profile(client, many, folder, settings)


def _profile(client, faces, folder, settings):
    warm_up(faces, folder)
    with profiled(client) as profile:
        model = distlbp.train(faces, folder / "model", settings=settings)
    figures = asdict(replace(profile, path=dict(profile.path)))
    return figures | {"images": len(faces), "screens": model.sizes["screen"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(globals()[sys.argv[1]](Path(scratch), **json.loads(sys.argv[2]))))
