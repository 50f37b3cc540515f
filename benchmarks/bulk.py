"""A million embeddings and score files of 15 million lines, as whole commands."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import distlbp
from benchmarks.common import NO_SLOWER, print_header, print_row

LENGTH, IMAGES_EACH = 32, 4


def write_embeddings(folder, rows):
    rng = np.random.default_rng(0)
    np.save(folder / "rows.npy", rng.standard_normal((rows, LENGTH), np.float32))
    subjects = "person-" + pd.Series(rng.permutation(rows) // IMAGES_EACH).astype(str)
    paths = "images/" + subjects + "/" + pd.Series(range(rows)).astype(str) + ".jpg"
    pd.DataFrame({"path": paths, "subject": subjects}).to_csv(folder / "rows.csv", index=False)


def write_scores(path, probes, models, share=1.0):
    """bob's four columns, for this share of the pairs of probes and models."""
    rng = np.random.default_rng(0)
    names = pa.array([f"person-{number}" for number in range(models)])
    labels = pa.array([f"probe-{number}.jpg" for number in range(probes)])
    probe, model = np.nonzero(rng.random((probes, models), np.float32) < share)
    scores = rng.normal(0.3 * (probe % models == model), 0.1).astype(np.float32)
    columns = [names.take(model), names.take(probe % models), labels.take(probe), scores]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, list("abcd")), path, options)
    return len(scores)


def _commands(version, folder, out):
    """Each command's outcome, and what it computed."""
    shutil.rmtree(out, ignore_errors=True)
    features, gallery = out / "features.zarr", out / "gallery.zarr"
    imported = version.command("import", folder / "rows.npy", folder / "rows.csv", features)
    yield imported, distlbp.open_dataset(features).coords.to_dataset()
    enrolled = version.command("gallery", "enroll", gallery, features)
    yield enrolled, distlbp.Gallery(gallery).entries()
    for name in ("list.txt", "matrix.txt"):
        evaluated = version.command("evaluate", folder / name, "--json")
        figures = json.loads(evaluated.output)["masks"]["all"]
        # The release rounds scores to float32, so its thresholds differ, and stops at FAR 1e-6.
        rates = figures["vr_at_far"].items()
        figures["vr_at_far"] = {far: rate for far, rate in rates if float(far) >= 1e-6}
        yield evaluated, pd.Series(figures).filter(["eer", "vr_at_far", "identification"])


def measure(bench):
    folder = bench.folder / "bulk"
    folder.mkdir(exist_ok=True)
    rows = bench.size(1_000_000, 200)
    write_embeddings(folder, rows)
    listed = write_scores(folder / "list.txt", *bench.size((19_593, 3_531), (50, 30)), 0.217)
    cells = write_scores(folder / "matrix.txt", *bench.size((5_000, 3_000), (50, 30)))
    if not bench.is_toy:  # Neither side's time is to include compiling its kernels.
        write_scores(folder / "small.txt", 50, 30)
        for version in (bench.ours, bench.release):
            version.command("evaluate", folder / "small.txt")
    works = [
        f"`import` of {rows:,} rows",
        f"`gallery enroll` of {rows:,} rows",
        f"`evaluate` of {listed:,} listed pairs",
        f"`evaluate` of {cells:,} lines, every probe with every model",
    ]
    ours = list(_commands(bench.ours, folder, folder / "ours"))
    released = ours if bench.is_toy else _commands(bench.release, folder, folder / "release")
    print_header("Command", "Seconds", "GB", "The release: seconds", "GB", "Times as fast")
    for work, (new, result), (old, expected) in zip(works, ours, released, strict=True):
        assert result.equals(expected), f"{work} differs from the release's"
        figures = new.seconds, new.memory, old.seconds, old.memory, old.seconds / new.seconds
        print_row(work, *(f"{each:.2f}" for each in figures))
        bench.gap(work, new.seconds, "the release", old.seconds, NO_SLOWER)
