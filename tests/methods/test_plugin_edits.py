"""After an edit to a plug-in, nothing stale is used, and only changed results refuse a model."""

import importlib
import sys
import textwrap

import numpy as np
import pytest
import xarray as xr
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import distlbp
from distlbp import DistlbpError, codes, comparators, methods

pytestmark = pytest.mark.usefixtures("registries")

#: Every `1 * 1` is a place to edit. They show only in what is learnt, so no spot check sees them.
DEFINITIONS = """
import numpy as np, xarray as xr
import distlbp
import edited_helpers.near
from edited_helpers.constants import IMPORTED

GLOBAL = 1 * 1

class Helper:
    def __call__(self):
        return 1 * 1

def scaled(function):
    return lambda: function() * (1 * 1)

@scaled
def decorated():
    return 1
"""
METHOD = """
@distlbp.methods.register("edited")
class Edited(distlbp.methods.Method):
    _private: int = 1 * 1

    def learn(self, training):
        from edited_helpers import late

        factor = GLOBAL * Helper()() * decorated() * self._private * IMPORTED
        return xr.Dataset({"factor": factor * edited_helpers.near.value() * late.VALUE})

    def extract(self, learnt, faces):
        return faces.view((4, 4), "none").reshape(len(faces), -1) * float(learnt["factor"])
"""
HELPERS = {
    "__init__": "",
    "constants": "IMPORTED = 1 * 1",
    "near": "from .far import value",
    "far": "def value(): return 1 * 1",
    "late": "VALUE = 1 * 1",
}
CODE = """
import numpy as np
import distlbp

@distlbp.codes.register("edited", bins=4{revision})
def edited(images, scale):
    centre = images[:, scale:, scale:].astype(int) + {step}
    return 2 * (images[:, :-scale, scale:] >= centre) + (images[:, scale:, :-scale] >= centre)
"""
WITH_CODE = "lbp-chi2", {"code": "edited", "grid": 2, "size": 16}


@pytest.fixture(scope="module")
def few(faces):
    return distlbp.open_dataset(faces).isel(sample=slice(0, 36, 6))


@pytest.fixture
def write_helpers(tmp_path, monkeypatch):
    """Write the user's package, with one module edited, to be imported anew."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("edited_helpers")]:
            del sys.modules[name]

    def write(edited=None):
        for name, text in HELPERS.items():
            text = text.replace("1 * 1", "1 * 3") if name == edited else text
            (tmp_path / "edited_helpers" / f"{name}.py").write_text(text)
        forget()
        importlib.invalidate_caches()

    (tmp_path / "edited_helpers").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    yield write
    forget()


@pytest.fixture
def load(tmp_path):
    """Load text as a plug-in's file."""
    files = []

    def load(text):
        files.append(tmp_path / f"plugin-{len(files)}.py")
        files[-1].write_text(text)
        distlbp.load_plugin(files[-1])

    return load


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path))
    return lambda text: shell.run_cell(text, store_history=True).raise_error()


def edit(text, place):
    pieces = text.split("1 * 1")
    return "1 * 1".join(pieces[: place + 1]) + "1 * 3" + "1 * 1".join(pieces[place + 1 :])


def learnt_factor(few, folder):
    return int(distlbp.train(few, folder / "model", "edited")["factor"])


@pytest.mark.parametrize("place", range(4), ids=["global", "class", "decorator", "private"])
def test_an_edit_to_the_file_trains_again(place, few, load, write_helpers, tmp_path):
    load(DEFINITIONS + METHOD)
    assert learnt_factor(few, tmp_path) == 1
    load(edit(DEFINITIONS + METHOD, place))
    assert learnt_factor(few, tmp_path) == 3


@pytest.mark.parametrize("module", ["constants", "far", "late"])
def test_an_edit_to_an_imported_module_trains_again(module, few, load, write_helpers, tmp_path):
    load(DEFINITIONS + METHOD)
    assert learnt_factor(few, tmp_path) == 1
    write_helpers(edited=module)
    load(DEFINITIONS + METHOD)
    assert learnt_factor(few, tmp_path) == 3


def test_a_notebook_trains_again_after_cells_that_matter(few, run_cell, write_helpers, tmp_path):
    run_cell(DEFINITIONS)
    run_cell(METHOD)
    assert learnt_factor(few, tmp_path) == 1
    run_cell("unrelated = 5")
    assert learnt_factor(few, tmp_path) == 1
    assert not (tmp_path / "previous").exists()
    steps = [
        (edit(DEFINITIONS, 1), 3),
        (DEFINITIONS, 1),
        ("GLOBAL = 5", 5),
        ("globals().update(GLOBAL=7)", 7),
    ]
    for cell, factor in steps:
        run_cell(cell)
        assert learnt_factor(few, tmp_path) == factor


def test_code_without_a_text_always_trains_again(few, write_helpers, tmp_path):
    namespace = {"__name__": "typed"}
    exec(DEFINITIONS + METHOD, namespace)
    assert learnt_factor(few, tmp_path) == 1
    exec(edit(DEFINITIONS, 1), namespace)
    assert learnt_factor(few, tmp_path) == 3


def test_the_arguments_of_a_factory_count(few, tmp_path):
    def register(factor):
        @methods.register("edited")
        class Made(methods.Method):
            def learn(self, training):
                return xr.Dataset({"factor": factor})

            def extract(self, learnt, faces):
                return faces.images[:, 100, 80:90]

    for factor in (1, 3):
        register(factor)
        assert learnt_factor(few, tmp_path) == factor


def test_a_comment_or_an_unpicklable_global_changes_nothing(few, load, write_helpers, tmp_path):
    lock = "import threading\nLOCK = threading.Lock()\n"
    plugin = DEFINITIONS + lock + METHOD.replace("return faces", "with LOCK: return faces")
    load(plugin)
    learnt_factor(few, tmp_path)
    load("# Only a remark.\n" + plugin)
    learnt_factor(few, tmp_path)
    assert not (tmp_path / "previous").exists()
    assert distlbp.encode(tmp_path / "model", few).sizes["sample"] == 6


def test_a_model_is_refused_only_if_its_features_change(few, load, tmp_path):
    load(CODE.format(step=1, revision=""))
    model = distlbp.train(few, tmp_path / "model", *WITH_CODE)
    first = distlbp.encode(model, few, tmp_path / "features").load()

    load(CODE.format(step="3 - 2", revision=""))
    np.testing.assert_array_equal(distlbp.encode(model, few)["feature"], first["feature"])
    again = distlbp.train(few, tmp_path / "again", *WITH_CODE)
    assert distlbp.encode(again, few).attrs["model"] == first.attrs["model"]

    load(CODE.format(step=4, revision=""))
    with pytest.raises(DistlbpError, match="of edited, which has changed since"):
        distlbp.encode(model, few)
    model = distlbp.train(few, tmp_path / "model", *WITH_CODE)
    assert (distlbp.encode(model, few, tmp_path / "features")["feature"] != first["feature"]).any()


def test_a_numbered_plugin_changes_only_with_its_number(few, load, tmp_path):
    load(CODE.format(step=1, revision=", revision=2"))
    model = distlbp.train(few, tmp_path / "model", *WITH_CODE)
    load(CODE.format(step=4, revision=", revision=2"))
    distlbp.train(few, tmp_path / "model", *WITH_CODE)
    assert not (tmp_path / "previous").exists()
    load(CODE.format(step=4, revision=", revision=3"))
    with pytest.raises(DistlbpError, match="revision 2 of edited"):
        distlbp.encode(model, few)


def test_a_changed_file_of_weights_refuses_a_model_and_trains_again(few, tmp_path):
    weights = tmp_path / "weights.npy"

    @methods.register("weighted")
    class Weighted(methods.Method):
        def extract(self, learnt, faces):
            return faces.images[:, 100, 80:83] * np.load(weights)

    def encoded():
        model = distlbp.train(few, tmp_path / "model", "weighted")
        return distlbp.encode(model, few, tmp_path / "features")["feature"].to_numpy()

    np.save(weights, [1.0, 1, 1])
    assert encoded()[:, 0].all()
    np.save(weights, [0.0, 1, 1])
    with pytest.raises(DistlbpError, match="has changed since"):
        distlbp.encode(tmp_path / "model", few)
    assert not encoded()[:, 0].any()


def test_edits_that_the_drawn_faces_miss_still_recompute_features_and_scores(few, load, tmp_path):
    plugin = textwrap.dedent("""
        import numpy as np
        import distlbp

        # The spot check has four faces.
        @distlbp.methods.register("edited")
        class Edited(distlbp.methods.Method):
            def extract(self, learnt, faces):
                return np.full((len(faces), 1), 1.0 if len(faces) == 4 else {feature})

        @distlbp.comparators.register("product")
        def product(queries, targets):
            return queries @ targets.T * np.where(queries == 1, 1, {factor})
    """)

    def stored_score(features):
        return float(distlbp.match(features, features, tmp_path / "scores")["score"][0, 1])

    load(plugin.format(feature=2.0, factor=1))
    model = distlbp.train(few, tmp_path / "model", "edited", {"scoring": "product"})
    assert stored_score(distlbp.encode(model, few, tmp_path / "features")) == 4
    load(plugin.format(feature=3.0, factor=1))
    assert stored_score(distlbp.encode(model, few, tmp_path / "features")) == 9
    load(plugin.format(feature=3.0, factor=2))
    assert stored_score(tmp_path / "features") == 18


@pytest.mark.parametrize("normalize", ["none", "s"])
def test_features_are_refused_only_if_their_comparators_scores_change(normalize, few, tmp_path):
    comparators.register("mine")(lambda a, b: a @ b.T)
    settings = {"scoring": "mine", "grid": 2, "size": 16, "normalize": normalize}
    model = distlbp.train(few, tmp_path / "model", "lbp-chi2", settings)
    features = distlbp.encode(model, few, tmp_path / "features")
    scores = distlbp.similarity(features, features).to_numpy()
    comparators.register("mine")(lambda a, b: (b @ a.T).T)
    np.testing.assert_array_equal(distlbp.similarity(features, features), scores)
    comparators.register("mine")(lambda a, b: np.sqrt(a @ b.T))
    with pytest.raises(DistlbpError, match="comparator mine has changed"):
        distlbp.similarity(features, features)
    with pytest.raises(DistlbpError, match="other scores"):
        distlbp.encode(model, few)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codes.register("a", bins="4"), "`bins` must be"),
        (lambda: codes.register("a", bins=4, revision="2"), "`revision` must be"),
        (lambda: codes.register("a", bins=4)(3), "`function` must be"),
        (lambda: comparators.register(np.dot), "`name` must be"),
        (lambda: comparators.register("a")(3), "`function` must be"),
        (lambda: methods.register("a")(np.dot), "subclass of Method"),
        (lambda: methods.make_method(3), "`method` must be"),
        (lambda: methods.make_method("gabor", ["step"]), "`settings` must be"),
        (lambda: methods.make_method("gabor", {"scoring": np.dot}), "`scoring` must be"),
        (lambda: distlbp.load_plugin(None), "`plugin` must be"),
        (lambda: codes.lbp("face.png"), "`images` must be"),
        (lambda: codes.lbp([np.zeros((9, 9)), np.zeros((9, 8))]), "`images` must be"),
        (lambda: codes.lbp(xr.Dataset()), "`images` must be"),
        (lambda: codes.lbp(np.zeros((9, 9)), "2"), "`scale` must be"),
    ],
)
def test_an_argument_of_a_wrong_type_is_named(call, message):
    with pytest.raises(DistlbpError, match=message):
        call()
