"""The reference is what the code says, and the tutorial prints what it shows."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_is_up_to_date():
    for path, page in runpy.run_path(str(DOCS / "write_reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == page, "run `make reference`"


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    """It starts in an empty folder. A block of text is from the output of the block before it."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["COLUMNS"] = "160"  # A narrower terminal gets a table in parts.
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    printed, checked = "", 0
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "text":
            for line in block.splitlines():
                assert " ".join(line.split()) in printed
            checked += 1
            continue
        command = ["bash", "-euc", block] if kind == "sh" else [sys.executable, "-c", block]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        printed = " ".join((done.stdout + done.stderr).split())
    assert checked >= 4
