"""What thresholds, groups, discards, gallery sizes and fusion cost beside a plain evaluation.

Every evaluation has intervals, as those of `run` do, and scores its tiles from the features. All
threads share one process, so its peak memory is more than any worker's would be.
"""

import resource
import time
from dataclasses import replace

import numpy as np
import pandas as pd

import distlbp
from benchmarks.common import print_header, print_row, timed
from distlbp.evaluation import Request, evaluate_matrix
from distlbp.stages.calibrate import calibration_of
from distlbp.stages.evaluate import score_matrix
from distlbp.stages.fusion import MOST_FACES, Weights, fused_features
from distlbp.stages.match import match_features
from distlbp.stores.samples import count_samples, select

LENGTH, IMAGES = 128, 10


def embeddings(folder, name, count):
    rng, subjects = np.random.default_rng(list(name.encode())), np.arange(count) // IMAGES
    rows = rng.normal(size=(count // IMAGES, LENGTH))[subjects]
    np.save(folder / f"{name}.npy", (rows + 1.3 * rng.normal(size=rows.shape)).astype(np.float32))
    columns = {"path": np.arange(count), "subject": subjects, "sex": subjects % 2}
    columns |= {"age": subjects % 5, "sharpness": np.arange(count) * 37 % 101}
    pd.DataFrame(columns).to_csv(folder / "samples.csv", index=False)
    files = folder / f"{name}.npy", folder / "samples.csv", folder / f"{name}.zarr"
    return distlbp.import_embeddings(*files, name=name)


def measure(bench, count=None):
    count = count or bench.size(50_000, 200)
    (folder := bench.folder / "decisions").mkdir(exist_ok=True)
    both = [embeddings(folder, name, count + count // 5) for name in "ab"]
    tests = [select(each, np.arange(count)) for each in both]
    devs = [select(each, np.arange(count, count_samples(each))) for each in both]
    plain = Request(intervals=True, suspects=False)

    def evaluate(features=tests[0], **asked):
        matrix = score_matrix(match_features(features, features))
        return evaluate_matrix(matrix, {}, replace(plain, **asked))

    def fusion():
        held = [select(each, np.arange(min(MOST_FACES, count_samples(each)))) for each in devs]
        place = folder / f"fused-{time.time_ns()}.zarr"
        return evaluate(fused_features(tests, Weights.of(held, held), place))

    asked = {"by": ["sex,age"], "quality": ["sharpness"], "gallery_sizes": True, "suspects": True}
    evaluate(select(devs[0], np.arange(40)), **asked)  # Loads the kernels.
    work = {
        "Plain": evaluate,
        "Wrong labels": lambda: evaluate(suspects=True),
        "Dev thresholds and Cllr": lambda: evaluate(calibration=calibration_of(devs[0])),
        "Groups by two columns and both": lambda: evaluate(by=["sex,age"]),
        "Error against discard": lambda: evaluate(quality=["sharpness"]),
        "Gallery sizes": lambda: evaluate(gallery_sizes=True),
        "A fusion of two": fusion,
    }
    print_header(f"Evaluating {count:,}²", "Seconds", "CPU seconds", "CPU over plain", "Peak GB")
    times = {}
    for title, function in work.items():
        start = time.process_time()
        times[title] = timed(function)[0], time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        figures = *times[title], times[title][1] / times["Plain"][1], peak
        print_row(title, *(f"{each:.2f}" for each in figures))
        if title != "Plain":
            contenders = 2 if function is fusion else 1
            against = "a plain evaluation of each contender"
            bench.gap(title, times[title][0], against, contenders * times["Plain"][0], 0.5)
