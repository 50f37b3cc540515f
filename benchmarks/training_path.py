"""Boosting's work and critical path: at the paper's size against the release, and at ten times it.

The larger set's shards spill, which takes 30 GB of disk and half an hour on two cores.
"""

import pandas as pd

import distlbp
from benchmarks.common import print_header, print_row
from benchmarks.training_jobs import (
    TOY,
    paper_manifest,
    path_of_many_images,
    path_on_many_threads,
    run,
)

LEAST_PARALLELISM = 30


def measure(bench):
    manifest = paper_manifest(bench)
    training = manifest.with_name("training.csv")
    pd.read_csv(manifest).query("split == 'train'").to_csv(training, index=False)
    distlbp.ingest(training, store := bench.folder / "paper-training.zarr")
    times = "Work", "Of the driver", "Critical path"
    print_header("Version", "Images", "Screens", *times, "Ratio", "On the path")

    def path(name, version, job, **options):
        found = run(version, job, store=store, **options)
        work, driver, longest = (found[key] for key in ("work", "driver", "critical_path"))
        seconds = (f"{each:.1f} s" for each in (work, driver, longest))
        parts = (f"{kind} {each:.1f} s" for kind, each in found["path"].items() if each >= 0.05)
        sizes = f"{found['images']:,}", found["screens"]
        print_row(name, *sizes, *seconds, f"{work / longest:.1f}", ", ".join(parts))
        return work, longest

    options = {"settings": bench.size({}, TOY), "threads": bench.size(128, 2)}
    _, ours = path("This one", bench.ours, path_on_many_threads, **options)
    if bench.is_toy:  # Each further job would start a cluster.
        return bench.gap("Boosting's critical path", ours, "itself", ours, 1)
    _, released = path("The release", bench.release, path_on_many_threads, **options)
    bench.gap("Boosting's critical path", ours, "the release", released, 3)
    work, longest = path("This one", bench.ours, path_of_many_images, settings={}, times=10)
    bench.gap(
        "Boosting's path at ten times the images", longest, "its work", work, LEAST_PARALLELISM
    )
