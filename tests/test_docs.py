"""The manual's commands and examples run, page by page, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import joblib
import numpy as np
import pytest
from helpers import QUICK_RUN, read_manifest, save_manifest
from networks import save_network
from sklearn.datasets import fetch_olivetti_faces

import distlbp
from distlbp.datasets import draw_face
from distlbp.methods import METHODS, make_method

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/guides/*.md")),
]
#: The tutorial is run by test_manual.py, which also checks its figures.
MANUAL = [page for page in PAGES if page.name != "tutorial.md"]
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
#: The released commits, newest first.
RELEASES = ["2750d3f", "44940fa"]


def examples(page):
    return parse_examples(page.read_text(encoding="utf-8"))


def parse_examples(text):
    blocks = BLOCK.findall(text)
    return [
        (kind, code) for skip, kind, code in blocks if not skip and kind in ("sh", "python", "toml")
    ]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [*PAGES, *REFERENCE], ids=page_id)
def test_links_lead_to_files_and_headings(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_parameter_is_documented():
    pages = (ROOT / "docs/methods.md", ROOT / "docs/neural.md")
    page = "".join(each.read_text(encoding="utf-8") for each in pages)
    for method in map(make_method, METHODS.built_in):
        assert [
            name for name in [*method.parameters, *method.parts] if f"`{name}`" not in page
        ] == []


def test_the_listed_readers_and_writers_exist():
    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    rows = page.partition("| Module in")[2].partition("\n\n")[0].splitlines()[2:]
    assert len(rows) >= 5
    for row in rows:
        modules, *calls = (re.findall(r"`(\w+)[\w.]*`", cell) for cell in row.split("|")[2:5])
        found = {name for each in modules for name in dir(import_module(f"distlbp.formats.{each}"))}
        assert {*calls[0], *calls[1]} <= found


@pytest.fixture(scope="module")
def examples_folder(drawn, tmp_path_factory):
    """The files that the pages speak of."""
    folder, table = tmp_path_factory.mktemp("examples"), read_manifest(drawn)
    images = drawn.parent / "images"
    save_manifest(table, folder)
    shutil.copytree(images, folder / "faces")
    for subject in ("s0000", "s0001", "s0002"):
        shutil.copytree(images / subject, folder / "others" / subject)
    shutil.copytree(images / "s0011", folder / "probes")
    for row in table.itertuples():
        (session := folder / "sessions" / row.subject / f"day{row.session}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(row.path, session)
    for shot, name in enumerate(["ann.jpg", "a.jpg", "b.jpg"]):
        shutil.copy(images / f"s0010/0{shot}.png", folder / name)
    save_network(folder / "net.onnx", ("batch", 3, 112, 112))
    embeddings = np.random.default_rng(0).normal(size=(len(table), 32))
    np.save(folder / "arcface.npy", embeddings)
    for name, rows in (("gallery", slice(0, None, 2)), ("probes", slice(1, None, 2))):
        np.save(folder / f"{name}.npy", embeddings[rows])
        table[rows].to_csv(folder / f"{name}.csv", index=False)
    distlbp.run(folder / "faces", folder / "out", settings=QUICK_RUN)
    masks = {"other light": "query.lighting != target.lighting"}
    distlbp.run(drawn, folder / "distlbp-demo", settings=QUICK_RUN, masks=masks)
    scores = shutil.copytree(folder / "distlbp-demo/lbp-chi2/scores.zarr", folder / "scores.zarr")
    distlbp.export(scores, folder / "scores.mtx")
    shutil.copy(folder / "scores.all.mask", folder / "maskIII.mtx")
    shutil.copytree(folder / "distlbp-demo", folder / "results")
    faces = distlbp.open_dataset(folder / "results/faces.zarr")["image"][:, 32:-32, 32:-32]
    stack = faces.drop_vars(set(faces.coords) - {"subject", "split"}).to_dataset()
    stack.to_zarr(folder / "stack.zarr", consolidated=False)
    # Drawn faces stand in for the Olivetti faces in scikit-learn's cache.
    drawn_faces = [draw_face(k // 10, k % 10).image[24:152:2, 16:144:2].T for k in range(400)]
    (folder / "cache").mkdir()
    joblib.dump(np.reshape(drawn_faces, (400, -1)), folder / "cache/olivetti_py3.pkz")
    fetch_olivetti_faces(data_home=folder / "cache", download_if_missing=False)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, MANUAL)), ids=page_id)
def test_examples_run(page, examples_folder, tmp_path):
    run_examples(examples(page), shutil.copytree(examples_folder, tmp_path / "examples"))


def released_examples(release):
    """The examples of each page of a release's manual, by the page's name."""
    git = partial(subprocess.run, cwd=ROOT, capture_output=True, encoding="utf-8")
    names = git(["git", "ls-tree", "--name-only", release, "README.md", "docs/"]).stdout.split()
    if not names:
        pytest.skip("needs the git history")
    pages = [name for name in names if name.endswith(".md")]
    return {
        name: parse_examples(git(["git", "show", f"{release}:{name}"]).stdout) for name in pages
    }


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_manuals_examples_run_unchanged(release, examples_folder, tmp_path):
    """A page is passed over if a later manual's page, which is run too, has all its examples."""
    later = [examples(page) for page in PAGES]
    for newer in RELEASES[: RELEASES.index(release)]:
        later += released_examples(newer).values()
    for name, blocks in released_examples(release).items():
        if not any(set(blocks) <= set(page) for page in later):
            run_examples(blocks, shutil.copytree(examples_folder, tmp_path / Path(name).stem))


def run_examples(blocks, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["SCIKIT_LEARN_DATA"] = str(folder / "cache")
    script = ""
    for kind, code in blocks:
        if kind == "toml":
            (folder / re.match(r"# (\S+\.toml)", code)[1]).write_text(code)
        elif kind == "sh":
            subprocess.run(["bash", "-euc", code], cwd=folder, env=environment, check=True)
        else:
            script += code
    (folder / "example.py").write_text(script)
    subprocess.run([sys.executable, "example.py"], cwd=folder, env=environment, check=True)
