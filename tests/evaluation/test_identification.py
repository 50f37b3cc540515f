import numpy as np
import pytest
from evaluation.reference import draw_scores, evaluate, same_subject, table

from distlbp.evaluation.identification import MOST_RANKS


def searches(scores, kept, query, target):
    """The rank and score of each mate, and the top score of each probe without one."""
    subjects = target["subject"].to_numpy()
    mates, strangers = [], []
    for row, counted, genuine in zip(scores, kept, same_subject(query, target), strict=True):
        if (counted & genuine).any():
            best = row[counted & genuine].max()
            mates.append((1 + len(set(subjects[counted & ~genuine & (row >= best)])), best))
        elif counted.any():
            strangers.append(row[counted].max())
    return *np.transpose(mates), np.array(strangers)


@pytest.mark.parametrize("tile", [(400, 450), (90, 70)])
def test_equals_brute_force(rng, tile):
    gallery = table(rng.permutation(450) % 150, "g", camera=rng.integers(3, size=450))
    probes = table(rng.integers(250, size=400), "p", camera=rng.integers(3, size=400))
    scores = np.round(4 * draw_scores(rng, probes, gallery, gap=1.5))
    masks = {"across": "query.camera != target.camera"}
    found = evaluate(
        scores, probes, gallery, masks, tile=tile, identification=True, cells_per_task=20_000
    )
    across = probes["camera"].to_numpy()[:, None] != gallery["camera"].to_numpy()
    for mask, kept in {"all": np.ones_like(across), "across": across}.items():
        result = found[mask]["identification"]
        ranks, mates, strangers = searches(scores, kept, probes, gallery)
        assert ranks.max() > MOST_RANKS
        assert (result["enrolled"], result["unenrolled"]) == (len(ranks), len(strangers))
        assert result["cmc"] == [np.mean(ranks <= rank) for rank in range(1, MOST_RANKS + 1)]
        assert result["rank_1"] == result["cmc"][0]

        def rates(threshold, ranks=ranks, mates=mates, strangers=strangers):
            return np.mean(strangers >= threshold), np.mean((mates < threshold) | (ranks > 1))

        reachable = [rates(threshold) for threshold in [*np.unique(scores), np.inf]]
        for name in ("0.1", "0.01"):
            best = min(fnir for fpir, fnir in reachable if fpir <= float(name))
            assert result["fnir_at_fpir"][name] == rates(result["thresholds"][name])[1] == best
        assert result["fnir_at_fpir"]["0.001"] is None
        assert "1,000 unenrolled" in result["reasons"]["0.001"]
        curve = result["open_set"]
        for threshold, *expected in zip(*curve.values(), strict=True):
            assert list(rates(-np.inf if threshold is None else threshold)) == expected


def test_ties_count_against_the_probe_once_per_subject():
    gallery, probes = table(list("abbc"), "g"), table(["a"], "p")
    found = evaluate(np.array([[5.0, 5, 5, 4]]), probes, gallery, identification=True)
    assert found["all"]["identification"]["cmc"] == [0, 1, 1]
    assert found["all"]["identification"]["open_set"] is None
