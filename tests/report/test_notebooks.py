import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
NEEDS = "needs the `notebook` extra"


def execute(notebook, folder):
    """Run in a kernel that is reached through files, and return the code cells."""
    nbclient = pytest.importorskip("nbclient", reason=NEEDS)
    pytest.importorskip("ipykernel", reason=NEEDS)
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    # With no folders to search, the kernel is this very Python.
    manager = AsyncKernelManager(
        transport="ipc", ip=str(folder / "k"), kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    client = nbclient.NotebookClient(notebook, km=manager, timeout=600)
    client.execute(cwd=folder, cleanup_kc=True)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.fixture
def nbformat():
    return pytest.importorskip("nbformat", reason=NEEDS)


@pytest.fixture
def folder(tmp_path_factory):
    """A short path, as sockets need."""
    return tmp_path_factory.mktemp("nb")


def test_the_notebooks_are_saved_without_outputs():
    assert len(NOTEBOOKS) == 4
    for path in NOTEBOOKS:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_work(path, nbformat, folder):
    for cell in execute(nbformat.read(path, as_version=4), folder):
        shown = [output.get("data", {}) for output in cell.outputs]
        html = "".join(data.get("text/html", "") for data in shown)
        if "plots." in cell.source:
            assert "image/png" in shown[-1]
        if "distlbp.connect(" in cell.source:
            assert '<a href="http://127.0.0.1:' in html
        if "distlbp.run(" in cell.source:
            assert "<progress" in html
            assert ">EER</th>" in html


@pytest.mark.slow
def test_each_cell_has_one_display_of_progress_and_notes(nbformat, folder):
    sources = [
        "from distlbp.runtime.progress import log, report, hide_progress",
        "log.info('<b>note'); log.info('<b>note')\n"
        "for done in range(5001): report('<i>stage', done, 5000)",
        "report('next', 0, 0)",
        "with hide_progress(): report('hidden', 0, 1)",
        "log.setLevel('WARNING'); report('hidden', 0, 1); log.info('hidden')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    _, (first,), (second,), *hidden = (cell.outputs for cell in execute(notebook, folder))
    assert first.data["text/plain"] == "<b>note\n<i>stage: 5,000/5,000"
    assert "&lt;b&gt;note" in first.data["text/html"]
    assert "&lt;i&gt;stage" in first.data["text/html"]
    assert second.data["text/plain"] == "next: done"
    assert hidden == [[], []]
