import json
import pickle

import pytest

import distlbp
from distlbp.experiment.averages import mean_of_folds, mean_of_seeds
from distlbp.results import Results
from distlbp.stores.runs import read_results


def test_results_are_plain_json_that_shows_as_a_table(faces, tmp_path):
    masks = {"<b>": "query.session == 1"}
    results = distlbp.run(faces, tmp_path, methods="lbp-chi2", masks=masks)
    assert json.loads(json.dumps(results)) == read_results(tmp_path)
    assert pickle.loads(pickle.dumps(results)) == results
    eer = f"{100 * results['methods']['lbp-chi2']['masks']['all']['eer']:.2f}"
    for shown in (results, distlbp.evaluate(tmp_path / "lbp-chi2/scores.zarr", masks)):
        assert eer in repr(shown).splitlines()[1].split()
        assert len(repr(shown)) < 700
        assert f">{eer}<" in shown._repr_html_()
        assert ">&lt;b&gt;</td>" in shown._repr_html_()


def test_seeds_show_as_mean_and_deviation(swept):
    assert "60.00 ± 5.00" in " ".join(Results(methods=swept).table()[7])


def test_seeds_average_counts_and_open_set_rates(swept):
    mean, one = (each["masks"]["all"] for each in (swept["other"], swept["other"]["seeds"][0]))
    assert (mean["genuine"], mean["impostor"]) == (one["genuine"], one["impostor"])
    for key in ("enrolled", "cmc", "fnir_at_fpir"):
        assert mean["identification"][key] == pytest.approx(one["identification"][key])


def test_a_mean_of_means_keeps_the_start_of_the_curve():
    roc = {"far": [0, 0.5, 1], "vr": [0.2, 0.6, 1]}
    mask = {"genuine": 5, "impostor": 10, "eer": 0.4, "vr_at_far": {}, "reasons": {}, "roc": roc}
    seed = {"masks": mean_of_folds([{"all": mask}] * 2)}
    mean = mean_of_seeds([seed] * 2)["masks"]["all"]
    assert (mean["impostor"], mean["roc"]["far"][0], mean["roc"]["vr"][0]) == (20, 0.1, 0.2)


def test_results_that_lost_their_figures_show_as_a_dictionary():
    assert repr(Results(methods={})) == "{'methods': {}}"
    assert Results(a=1)._repr_html_() is None
