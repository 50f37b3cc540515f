"""Times ingest, encode and match of whichever distlbp is first on the path, with its cluster up.

Usage: python -m benchmarks.stage_times MANIFEST FOLDER METHOD WORKERS
"""

import json
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import distlbp


def best_time(write, path, repeats):
    """Of writing `path` anew, without its deletion. The first call also loads the kernels."""
    times = []
    for _ in range(repeats):
        shutil.rmtree(path, ignore_errors=True)
        start = time.perf_counter()
        write(path)
        times.append(time.perf_counter() - start)
    return min(times)


def stage_times(manifest, folder, method, repeats):
    """The first version to run trains the model, and the others take it as it is."""
    faces, model, features, scores = (
        Path(folder, f"{name}.zarr") for name in ("faces", "model", "features", "scores")
    )
    times = {"Ingest": best_time(lambda to: distlbp.ingest(manifest, to), faces, repeats)}
    if not (model / "record/contents").exists():
        distlbp.train(faces, model, method, where="split == 'train'")
    times["Encode"] = best_time(lambda to: distlbp.encode(model, faces, to), features, repeats)
    times["Match"] = best_time(lambda to: distlbp.match(features, features, to), scores, repeats)
    return times


if __name__ == "__main__":
    *arguments, workers = sys.argv[1:]
    with distlbp.connect(workers=int(workers)) if int(workers) else nullcontext():
        print(json.dumps(stage_times(*arguments, repeats=2 if int(workers) else 1)))
