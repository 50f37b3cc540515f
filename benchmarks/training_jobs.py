"""The jobs that the training benchmarks give to this checkout and to the release alike.

Each runs in a process of its own, from what both versions offer, and prints its figures as JSON.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd

import distlbp
from benchmarks.processes import CHECKOUT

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
    some = faces.isel(sample=np.flatnonzero(faces["split"] == "train")[:300])
    distlbp.train(some, folder / "warm", settings=TOY)


def training(folder, stores, settings, workers):
    """For each faces store, the seconds that `train` takes, and its test VR at FAR 0.1%."""
    figures = []
    with distlbp.connect(workers=workers) if workers else nullcontext():
        for number, faces in enumerate(map(distlbp.open_dataset, stores)):
            warm_up(faces, out := folder / str(number))
            start = time.perf_counter()
            model = distlbp.train(faces, out / "model", settings=settings, where=TRAIN)
            seconds = time.perf_counter() - start
            features = distlbp.encode(model, faces, out / "features", where=TEST)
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(globals()[sys.argv[1]](Path(scratch), **json.loads(sys.argv[2]))))
