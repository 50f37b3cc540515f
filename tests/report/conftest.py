import shutil

import pytest
from helpers import QUICK_RUN, read_manifest, save_manifest

import distlbp
from distlbp.experiment.averages import mean_of_seeds
from distlbp.stores.runs import read_results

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


@pytest.fixture(scope="session")
def compared_run(faces, tmp_path_factory):
    """Two methods with odd labels, one of them the baseline, and degraded probes."""
    folder = tmp_path_factory.mktemp("compared")
    odd = "_a & $\\x$ 50% <i>"
    distlbp.run(
        faces,
        folder,
        methods=["LPQ (ours)=lbp-chi2", f"{odd}=lbp-chi2"],
        settings={f"{odd}.grid": (1, 1)},
        baseline=odd,
        degrade={"jpeg": [5, 40]},
    )
    return folder


@pytest.fixture(scope="session")
def deep(gallery_run):
    """A contender with a trillion impostor pairs, and a VR of 95% less 5 for each decade of FAR."""
    method = read_results(gallery_run)["methods"]["lbp-chi2"]
    rates = {str(10.0**-decade): 0.95 - 0.05 * decade for decade in range(1, 13)}
    whole = method["masks"]["all"]
    whole |= {"impostor": 10**12, "vr_at_far": rates}
    whole["roc"] = {"far": [*map(float, reversed(rates)), 1], "vr": [*reversed(rates.values()), 1]}
    whole["intervals"]["vr_at_far"] = {far: [vr - 0.01, vr + 0.01] for far, vr in rates.items()}
    return {"deep": method}


@pytest.fixture(scope="session")
def swept(gallery_run):
    """Contenders whose VR at FAR 1% is, in %, 10 radius + 1.25 grid, ± 5 over three seeds."""
    one = read_results(gallery_run)["methods"]["lbp-chi2"]

    def over_seeds(mean):
        whole = one["masks"]["all"]
        rates = [whole["vr_at_far"] | {"0.01": mean + shift} for shift in (-0.05, 0, 0.05)]
        return mean_of_seeds([{"masks": {"all": whole | {"vr_at_far": each}}} for each in rates])

    return {
        f"mine@{grid},{radius}": over_seeds(radius / 10 + grid / 80)
        | {"sweep": {"label": "mine", "values": {"grid": [grid, grid], "radius": radius}}}
        for grid in (4, 8)
        for radius in (4, 1, 2)
    } | {"other": over_seeds(0.6)}


@pytest.fixture
def copied(gallery_run, tmp_path):
    return shutil.copytree(gallery_run, tmp_path / "out")
