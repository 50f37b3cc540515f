import shutil

import pytest
from helpers import QUICK_RUN, read_manifest, save_manifest

import distlbp

SAME_LIGHT = "query.lighting == target.lighting"


@pytest.fixture(scope="session")
def split_run(drawn, tmp_path_factory):
    """Two methods on all pairs, with names that a page, a plot or a spreadsheet could misread."""
    folder = tmp_path_factory.mktemp("split")
    table = read_manifest(drawn)
    table["subject"] = "=<i>" + table["subject"]
    table["kind"] = table["lighting"].map({"controlled": "=1+1", "uncontrolled": "$x$"})
    table.loc[len(table)] = table.iloc[-1].to_dict() | {"path": "<script>lost.png"}
    masks = dict.fromkeys(["<script>", "=1+1", r"$\x$", "_a", "../顔\x01"], SAME_LIGHT)
    distlbp.run(
        save_manifest(table, folder),
        folder / "out",
        settings=QUICK_RUN,
        masks=masks | {"empty": "query.lighting == 'none'"},
        by=["kind"],
        skip_unreadable=True,
    )
    return folder / "out"


@pytest.fixture(scope="session")
def gallery_run(drawn, tmp_path_factory):
    """One method on a gallery and probes, some of them strangers."""
    folder = tmp_path_factory.mktemp("gallery")
    table = read_manifest(drawn).assign(split="probe")
    table.loc[table.drop_duplicates("subject").index[:9], "split"] = "gallery"
    distlbp.run(
        save_manifest(table, folder), folder / "out", methods="lbp-chi2", masks={"_a": SAME_LIGHT}
    )
    return folder / "out"


@pytest.fixture
def copied(gallery_run, tmp_path):
    return shutil.copytree(gallery_run, tmp_path / "out")
