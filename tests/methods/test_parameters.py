import json

import pytest

from distlbp import DistlbpError, train
from distlbp.methods import METHODS, make_method


def test_text_and_values_give_the_same_method():
    typed = make_method("mblbp-boost", {"size": (64, 48), "scales": [3, 9], "mirror": False})
    assert (
        make_method("MBLBP_boost", {"Size": "64x48", "scales": "[3, 9]", "mirror": "No"}) == typed
    )


@pytest.mark.parametrize("name", METHODS)
def test_parameters_survive_json_and_presets_are_valid(name):
    for settings in [{}, *({"preset": preset} for preset in METHODS[name].presets)]:
        method = make_method(name, settings)
        assert make_method(name, json.loads(json.dumps(method.parameters))) == method


def test_settings_override_a_preset():
    method = make_method("mblbp-boost", {"views": 3, "preset": "paper"})
    assert (method.views, method.shrinkage, method.stumps) == (3, 1, 2346)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("eigenfaces", {}, "no method 'eigenfaces'.*lbp-chi2"),
        ("mblbp-boost", {"stump": 5}, "no parameter 'stump'.*stumps"),
        ("mblbp-boost", {"preset": "best"}, "no preset 'best'.*paper"),
        ("mblbp-boost", {"preset": ["paper"]}, "no preset .*paper"),
        ("mblbp-boost", {"stumps": "many"}, "stumps must be a whole number"),
        ("mblbp-boost", {"stumps": 2.5}, "stumps must be a whole number"),
        ("mblbp-boost", {"stumps": 10**12}, "stumps must be from 1 to"),
        ("mblbp-boost", {"scales": "3,10"}, "scales must be multiples of 3"),
        ("mblbp-boost", {"scales": ""}, "scales must be from"),
        ("mblbp-boost", {"shrinkage": "nan"}, "shrinkage must be a number"),
        ("mblbp-boost", {"sides": "10"}, "multiples of the stride"),
        ("mblbp-boost", {"size": 256, "sides": 200}, "too large for 16-bit"),
        ("lbp-chi2", {"size": "4x64"}, "size must be from 5"),
        ("lbp-chi2", {"grid": "1,2,3"}, "grid must be two whole numbers"),
        ("lbp-chi2", {"weights": "1,2"}, "weights must be 49 numbers"),
        ("lbp-chi2", {"weights": "0"}, "not all 0"),
        ("lbp-chi2", {"preprocess": "clahe"}, "one of none, equalize, tan-triggs"),
    ],
)
def test_impossible_parameters_are_refused_by_name(name, settings, message):
    with pytest.raises(DistlbpError, match=message):
        make_method(name, settings)


def test_settings_change_a_method_that_is_given_as_an_object(faces, tmp_path):
    method = make_method("lbp-chi2", {"radius": 1})
    stored = train(faces, tmp_path / "model.zarr", method, {"grid": 3}).attrs["parameters"]
    assert (stored["radius"], stored["grid"]) == (1, [3, 3])
