"""Run the speed benchmarks, each in a process of its own, and print Markdown tables."""

import argparse
import json
import os
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.common import GAPS, Workbench, measure_group, print_header, print_row

#: Seconds that any work may take, however quick its peer is: nobody waits for them.
UNNOTICED = 0.1
GROUPS = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef measure(" in path.read_text()
)


def describe_machine():
    import numpy  # noqa: F401  (loads BLAS)
    import psutil
    from llvmlite.binding import get_host_cpu_name
    from threadpoolctl import threadpool_info

    blas = {f"{pool['internal_api']} {pool.get('architecture')}" for pool in threadpool_info()}
    # FAISS brings an old OpenBLAS, which takes a new CPU for an ancient one and runs four times
    # slower. Libraries that load from here on use the kernel that NumPy's has chosen.
    for pool in threadpool_info():
        if pool["internal_api"] == "openblas":
            os.environ["OPENBLAS_CORETYPE"] = pool["architecture"]
    print(
        f"{get_host_cpu_name()}, {psutil.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"BLAS {', '.join(blas)}",
        flush=True,
    )


def print_gaps(path):
    """Every timed piece of work, the furthest from its goal first."""
    gaps = {work: rest for work, *rest in map(json.loads, path.read_text().splitlines())}
    distances = {
        work: seconds / max(its / goal, UNNOTICED) for work, (seconds, _, its, goal) in gaps.items()
    }
    print_header("Work", "distlbp", "Against", "Its time", "Speed ratio", "Goal", "Distance")
    for work in sorted(gaps, key=distances.get, reverse=True):
        seconds, against, its, goal = gaps[work]
        ratios = (f"{ratio:.3g}×" for ratio in (its / seconds, goal, distances[work]))
        print_row(work, f"{seconds:.3g} s", against, f"{its:.3g} s", *ratios)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--manifest", type=Path, help="real faces, such as LFW; else drawn ones")
    parser.add_argument("--small-manifest", type=Path, help="a few hundred faces, such as ORL")
    parser.add_argument("--detector", type=Path, help="YuNet's weights; else from the model hub")
    parser.add_argument("--work", type=Path, help="keep faces, models and features here")
    parser.add_argument("--toy", action="store_true", help="only see that they work")
    options = parser.parse_args()
    describe_machine()
    manifests = [path and path.resolve() for path in (options.manifest, options.small_manifest)]
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        (work / GAPS).touch()
        bench = Workbench(work, manifests[0], options.toy, manifests[1], options.detector)
        for group in options.only:
            # A peer's memory or threads must not count against the next benchmark.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                process.submit(measure_group, group, bench).result()
        print_gaps(work / GAPS)


if __name__ == "__main__":
    main()
