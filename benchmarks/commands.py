"""Small jobs as whole commands, against a short OpenCV script and against the release."""

import shutil
import statistics
import subprocess
import venv
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import NO_SLOWER, print_header, print_row
from benchmarks.processes import Version

SCRIPT = Path(__file__).with_name("opencv_script.py")
SCRIPT_NEEDS = ("opencv-contrib-python-headless", "scikit-learn")


def script_environment(folder):
    """Only what the script needs. Beside distlbp's libraries, scikit-learn imports pandas too."""
    interpreter = folder / "bin/python"
    venv.create(folder, with_pip=True)
    subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *SCRIPT_NEEDS], check=True)
    return Version(folder, str(interpreter))


def measure(bench):
    folder, manifest = bench.folder / "commands", bench.small_source
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    repeats = bench.size(5, 1)

    def median(run):
        """After a first call, which compiles the kernels and fills the page cache."""
        return statistics.median([run().seconds for _ in range(repeats + (repeats > 1))][-repeats:])

    alone = bench.ours if bench.is_toy else script_environment(bench.folder / "opencv")
    script = median(lambda: alone.python(SCRIPT, manifest))
    print_header("Command", "distlbp", "The script", "Time ratio", "Goal")
    for work, goal, run in _small_jobs(bench.ours, folder, manifest):
        seconds = median(run)
        ratio = f"{seconds / script:.2f}×"
        print_row(work, f"{seconds:.2f} s", f"{script:.2f} s", ratio, f"≤ {goal}×")
        bench.gap(work, seconds, "the OpenCV script", script, 1 / goal)

    print_header("Command", "distlbp", "The release", "Speed ratio")
    versions = {"ours": bench.ours, "release": bench.release}
    settings = bench.size([], ["--method", "lbp-chi2"])
    found = [
        _first_and_later_runs(version, folder / name, manifest, settings, bench.is_toy)
        for name, version in list(versions.items())[: bench.size(2, 1)]
    ]
    for work, seconds in found[0].items():
        released = found[-1][work]
        ratio = f"{released / seconds:.1f}×"
        print_row(work, f"{seconds:.2f} s", f"{released:.2f} s", ratio)
        bench.gap(work, seconds, "the release", released, NO_SLOWER)


def _small_jobs(ours, folder, manifest):
    out, gallery, scores = folder / "out", folder / "gallery.zarr", folder / "scores.txt"

    def run():
        shutil.rmtree(out, ignore_errors=True)
        return ours.command("run", manifest, "--method", "lbp-chi2", "--out", out)

    def command(*arguments, status=0):
        return lambda: ours.command(*arguments, status=status)

    yield "`run --method lbp-chi2`, report included", 1.5, run
    model = out / "lbp-chi2/model.zarr"
    ours.command("gallery", "enroll", gallery, out / "faces.zarr", "--model", model)
    a, b = (manifest.parent / path for path in pd.read_csv(manifest)["path"][:2])
    yield "`gallery search` of one photo", 1, command("gallery", "search", gallery, a)
    yield "`verify`", 1, command("verify", model, a, b)
    yield "`gallery info`", 1, command("gallery", "info", gallery)
    rng = np.random.default_rng(0)
    scores.write_text(
        "".join(
            f"s{claimed} s{probe % 13} p{probe} {rng.normal(2 * (claimed == probe % 13))}\n"
            for claimed, probe in np.ndindex(13, 70)
        )
    )
    yield "`evaluate` of 910 scores", 1, command("evaluate", scores)
    (flat := folder / "flat").mkdir()
    shutil.copy(a, flat)
    (pairs := folder / "pairs.txt").write_text("no such\n")
    for mistake, arguments in {
        "A folder without subjects": [flat],
        "A wrong list of pairs": [manifest, "--pairs", pairs],
        "A wrong parameter": [manifest, "--set", "grid=tall", "--method", "lbp-chi2"],
    }.items():
        refused = command("run", *arguments, "--out", folder / "refused", status=2)
        yield f"{mistake}, to its error", 0.5, refused


def _first_and_later_runs(version, folder, manifest, settings, is_toy):
    cache = {} if is_toy else {"NUMBA_CACHE_DIR": str(folder / "kernels")}

    def run(out):
        arguments = "run", manifest, *settings, "--out", folder / out
        return version.command(*arguments, environment=cache).seconds

    first, later = run("first"), run("later")
    return {
        "The default `run`": later,
        "Compiling its kernels, on a new machine": first - later,
        "The same `run` again, with nothing to do": run("first"),
    }
