import json
import pickle

import distlbp
from distlbp.evaluation.summary import Results
from distlbp.stores.runs import read_results


def test_results_are_plain_json_that_shows_as_a_table(faces, tmp_path):
    masks = {"<b>": "query.session == 1"}
    results = distlbp.run(faces, tmp_path, methods="lbp-chi2", masks=masks)
    assert json.loads(json.dumps(results)) == read_results(tmp_path)
    assert pickle.loads(pickle.dumps(results)) == results
    eer = f"{100 * results['methods']['lbp-chi2']['masks']['all']['eer']:.2f}"
    for shown in (results, distlbp.evaluate(tmp_path / "lbp-chi2/scores.zarr", masks)):
        assert eer in repr(shown).splitlines()[1].split()
        assert len(repr(shown)) < 500
        assert f">{eer}</td>" in shown._repr_html_()
        assert ">&lt;b&gt;</td>" in shown._repr_html_()


def test_results_that_lost_their_figures_show_as_a_dictionary():
    assert repr(Results(methods={})) == "{'methods': {}}"
    assert Results(a=1)._repr_html_() is None
