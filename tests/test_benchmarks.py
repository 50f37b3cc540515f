"""Every benchmark runs at a toy size, so that none breaks unnoticed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GROUPS = [p.stem for p in sorted(ROOT.glob("benchmarks/*.py")) if "\ndef measure(" in p.read_text()]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    for peer in "faiss", "lightgbm", "numkong":
        if not find_spec(peer):
            pytest.skip("needs the peers of the bench extra")
    return tmp_path_factory.mktemp("benchmarks")


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_a_benchmark_runs_at_a_toy_size(group, work, weights):
    options = "--toy", "--only", group, "--work", work, "--detector", weights
    command = [sys.executable, "-m", "benchmarks", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    own_tables, _, _ = done.stdout.rpartition("| Work | distlbp | Against | Its time |")
    assert "|---|" in own_tables
