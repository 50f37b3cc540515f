"""Boosting on the paper's 12,776 training images and on ten times as many, on two workers of 2 GB.

The workers hold the smaller set's label images, and read the larger set's from the scratch folder.
Needs 17 GB of disk.
"""

import shutil

import dask.array as da
import numpy as np

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed
from benchmarks.training_jobs import TOY

#: The images in all, the subjects, and the images of each.
PAPER = (12_776, 222, 58)
SMALL = (12, 3, 4)


def blended_faces(faces, images_each, times):
    """`times` as many faces, of new subjects. Each blends two subjects, image by image."""
    halves = faces["image"].data // 2
    blends = [halves + da.roll(halves, images_each * (step + 1), axis=0) for step in range(times)]
    steps, rows = np.divmod(np.arange(times * len(halves)), len(halves))
    many = faces.isel(sample=rows)
    subjects = [
        f"{name}-{step}" for name, step in zip(many["subject"].to_numpy(), steps, strict=True)
    ]
    many = many.assign(image=(faces["image"].dims, da.concatenate(blends)))
    return many.assign_coords(subject=("sample", subjects))


def ingest_blends(bench):
    """Two stores of blended faces: one of the paper's size, and one ten times as large."""
    count, subjects, images = bench.size(PAPER, SMALL)
    paths = {times: bench.folder / f"blends-{times}.zarr" for times in (1, bench.size(10, 2))}
    for times, path in paths.items():
        if not path.exists():
            drawn = bench.folder / "unblended"
            manifest = distlbp.write_drawn_faces(drawn, subjects=subjects, images=images)
            faces = distlbp.ingest(manifest, bench.folder / "unblended.zarr")
            first = faces.isel(sample=slice(count)).drop_vars("split")
            distlbp.ingest(blended_faces(first, images, times), path)
    return [distlbp.open_dataset(path) for path in paths.values()]


def measure(bench):
    model = bench.folder / "blends-model.zarr"

    def train(faces, settings):
        shutil.rmtree(model, ignore_errors=True)
        return timed(lambda: distlbp.train(faces, model, settings=settings))[0]

    with distlbp.connect(workers=bench.size(2, 1), memory="2GB") as client:
        small, large = ingest_blends(bench)
        train(small.isel(sample=slice(300)), TOY)  # Loads the kernels.
        print_header("Training images", "Time", "Peak of a worker", "Peak of the driver")
        times = []
        for faces in small, large:
            with peak_memory(client) as peaks:
                times.append(train(faces, bench.size({}, TOY)))
            memory = f"{peaks.worker:.2f} GB", f"{peaks.driver:.2f} GB"
            print_row(f"{faces.sizes['sample']:,}", f"{times[-1]:.1f} s", *memory)
    against = "ten times the time at the paper's size"
    bench.gap("Boosting on ten times the paper's images", times[1], against, 10 * times[0], 1)
