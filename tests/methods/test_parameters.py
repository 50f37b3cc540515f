import json

import pytest

from distlbp import DistlbpError, train
from distlbp.methods import METHODS, make_method


def test_text_and_values_give_the_same_method():
    typed = make_method("mblbp-boost", {"size": (64, 48), "scales": [3, 9], "mirror": False})
    assert (
        make_method("MBLBP_boost", {"Size": "64x48", "scales": "[3, 9]", "mirror": "No"}) == typed
    )


@pytest.mark.parametrize("name", METHODS.built_in)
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
        ("mblbp-boost", {"stumps": "many"}, "stumps must be a valid integer; got"),
        ("mblbp-boost", {"stumps": 2.5}, "stumps must be a valid integer; got"),
        ("mblbp-boost", {"stumps": 10**12}, "stumps must be less than or equal to 16384"),
        ("mblbp-boost", {"scales": "3,10"}, "scale is a multiple of 3"),
        ("mblbp-boost", {"scales": ""}, "scales must have at least 1 item;"),
        ("mblbp-boost", {"shrinkage": "nan"}, "shrinkage must be a finite number"),
        ("mblbp-boost", {"sides": "10"}, "multiples of the stride"),
        ("mblbp-boost", {"size": 256, "sides": 200}, "too large for 16-bit"),
        ("lbp-chi2", {"size": "4x64"}, "at least 5×5"),
        ("lbp-chi2", {"grid": "1,2,3"}, "grid must have at most 2 items"),
        ("lbp-chi2", {"weights": "1,2"}, "weights must be 49 numbers"),
        ("lbp-chi2", {"weights": "0"}, "not all 0"),
        ("lbp-chi2", {"preprocess": "clahe"}, "must be 'none', 'equalize' or 'tan-triggs'"),
        ("lbp-chi2", {"code": "lpq"}, "no code 'lpq'.*mblbp.*plug-in"),
        ("lbp-chi2", {"scoring": "stumps"}, "scoring cannot be stumps"),
        ("gabor", {"scoring": "chi-square"}, "scoring cannot be chi-square"),
        ("gabor", {"code": "lbp"}, "no parameter 'code'"),
        ("lbp-chi2", {"ridge": 1}, "no parameter 'ridge'"),
    ],
)
def test_impossible_parameters_are_refused_by_name(name, settings, message):
    with pytest.raises(DistlbpError, match=message):
        make_method(name, settings)


def test_settings_change_a_method_that_is_given_as_an_object(faces, tmp_path):
    method = make_method("lbp-chi2", {"radius": 1})
    stored = train(faces, tmp_path / "model.zarr", method, {"grid": 3}).attrs["parameters"]
    assert (stored["radius"], stored["grid"]) == (1, [3, 3])
