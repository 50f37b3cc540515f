"""What `run --dry-run` foresees, against what the run then takes. Each is a process of its own.

The time by the clock needs an idle machine. Other work changes the processor time little.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import print_header, print_row

SMALL_RUNS = [
    [],
    ["--method", "cbp-lpp", "--protocol", "kfold", "--folds", "5"],
    ["--method", "highdim-lbp"],
    ["--method", "lbp-boost"],
    ["--method", "gabor", "--degrade", "blur=1;2"],
    ["--method", "lbp-chi2", "--method", "cbp-lpp", "--fuse", "both=lbp-chi2+cbp-lpp"],
]
LARGE_RUNS = [
    [],
    ["--method", "lbp-chi2", "--workers", "2"],
    ["--method", "cbp-lpp", "--degrade", "jpeg=20"],
    ["--method", "highdim-lbp"],
]


def disk_bytes(folder):
    sizes = []
    for path in Path(folder).rglob("*"):
        with suppress(OSError):
            sizes.append(path.stat().st_blocks * 512)
    return sum(sizes)


def watch(command, out, has_workers=False):
    """Run a command. Returns its processor seconds, a worker's peak memory, and the peak disk."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    memory = disk = 0
    seconds = {}
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            family = process.children(recursive=True)
            for each in (process, *family):
                seconds[each.pid] = sum(each.cpu_times()[:2])
            for each in family if has_workers else [process]:
                memory = max(memory, each.memory_info().rss)
            disk = max(disk, disk_bytes(out))
        time.sleep(0.1)
    assert process.returncode == 0, command
    return sum(seconds.values()), memory, max(disk, disk_bytes(out))


def compare(source, options, out):
    """One row of the table, and the estimate."""
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "distlbp", "run", str(source), "--out", str(out), *options]
    before = os.times()
    estimate = json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))
    own_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    start = time.perf_counter()
    seconds, memory, disk = watch(command, out, "--workers" in options)
    clock_seconds = time.perf_counter() - start
    print_row(
        f"`{' '.join(options)}`" if options else "The defaults",
        f"{own_seconds:.0f} s",
        f"{estimate['seconds']:.0f} s, {clock_seconds:.0f} s",
        f"{estimate['core_seconds']:.0f} s, {seconds:.0f} s",
        f"{estimate['memory_bytes'] / 1e6:,.0f} MB, {memory / 1e6:,.0f} MB",
        f"{estimate['disk_bytes'] / 1e6:,.0f} MB, {disk / 1e6:,.0f} MB",
    )
    return estimate


def measure(bench):
    sets = [("small", bench.small_source, SMALL_RUNS), ("large", bench.source, LARGE_RUNS)]
    if bench.is_toy:
        sets = [("small", bench.small_source, [["--method", "lbp-chi2"]])]
    for name, source, runs in sets:
        titles = "Time", "Processor time", "Memory", "Disk"
        pairs = (f"{title}: estimated, measured" for title in titles)
        print_header(f"The {name} set", "The dry run takes", *pairs)
        for options in runs:
            compare(source, options, bench.folder / "estimated")
