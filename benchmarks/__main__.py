"""Run the speed benchmarks, each in a process of its own, and print Markdown tables."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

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


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--manifest", type=Path, help="real faces, such as LFW; else drawn ones")
    parser.add_argument("--work", type=Path, help="keep faces, models and features here")
    parser.add_argument("--toy", action="store_true", help="only see that they work")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        if len(options.only) == 1:
            from benchmarks.common import Workbench

            describe_machine()
            import_module(f"benchmarks.{options.only[0]}").measure(
                Workbench(work, options.manifest, options.toy)
            )
            return
        # A peer's memory or threads must not count against the next benchmark.
        faces = ["--manifest", options.manifest] if options.manifest else []
        faces += ["--toy"] * options.toy
        for group in options.only:
            command = [sys.executable, "-m", "benchmarks", "--only", group, "--work", work, *faces]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
