"""What tests of several layers share."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pandas as pd

from distlbp.runtime.progress import listening

#: Boosting that takes a moment.
QUICK_BOOST = {
    "stumps": 40,
    "size": (48, 40),
    "sides": (8, 16),
    "views": 2,
    "screen_pairs": 400,
    "round_pairs": 1000,
    "rounds": 10,
    "pool": 24,
    "strips": 12,
}
QUICK_RUN = {f"mblbp-boost.{key}": value for key, value in QUICK_BOOST.items()}


@contextmanager
def counting_tasks():
    """Count each stage's tasks. Training counts stumps instead."""
    counts = Counter()

    def count(event):
        if event.done == event.total > 0:
            counts[event.stage] += event.total

    with listening(count):
        yield counts


def read_manifest(manifest):
    """A manifest as a table with absolute paths, to change and save elsewhere."""
    table = pd.read_csv(manifest, dtype={"subject": str})
    return table.assign(path=[str(manifest.parent / path) for path in table["path"]])


def save_manifest(table, folder):
    table.to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def set_options(settings):
    def text(value):
        return ",".join(map(str, value)) if isinstance(value, tuple) else value

    return [word for key, value in settings.items() for word in ("--set", f"{key}={text(value)}")]


def run_distlbp(*arguments, **environment):
    command = [sys.executable, "-m", "distlbp", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
