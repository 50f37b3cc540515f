"""The field's benchmarks, on generated embeddings, against naive references."""

import numpy as np
import pandas as pd
import pytest

import distlbp


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def vr_at(scores, genuine, one_in):
    impostors = np.sort(scores[~genuine])
    return np.mean(scores[genuine] > impostors[-1 - len(impostors) // one_in])


def searched(scores, same):
    """Rank 1, and FNIR at an FPIR of 10%."""
    enrolled, top = same.any(axis=1), scores.max(axis=1)
    is_first = same[np.arange(len(same)), scores.argmax(axis=1)][enrolled]
    strangers = np.sort(top[~enrolled])
    hits = is_first & (top[enrolled] > strangers[-1 - len(strangers) // 10])
    return is_first.mean(), 1 - hits.mean()


def test_columns_of_splits_give_blufr(faces, rng, tmp_path):
    subjects, shots = np.divmod(np.arange(72), 6)
    rows = rng.normal(size=(12, 8))[subjects] + 0.7 * rng.normal(size=(72, 8))
    np.save(tmp_path / "rows.npy", rows)
    columns, expected = {}, []
    for number in (1, 2, 10):
        place = rng.permutation(12)[subjects]
        roles = np.select(
            [place < 2, place == 2, (place < 8) & (shots == 0)],
            ["train", "dev", "gallery"],
            "probe",
        )
        columns[f"split_{number}"] = "sample", roles
        scores, same = unit(rows) @ unit(rows).T, subjects[:, None] == subjects
        pairs = np.outer(place > 2, place > 2) & ~np.eye(72, dtype=bool)
        block = np.ix_(roles == "probe", roles == "gallery")
        verified = vr_at(scores[pairs], same[pairs], 100)
        expected.append([verified, *searched(scores[block], same[block])])
    results = distlbp.run(
        distlbp.open_dataset(faces).drop_vars("split").assign_coords(columns),
        tmp_path / "out",
        methods=[],
        embeddings={"net": tmp_path / "rows.npy"},
        store_scores=False,
    )
    mask = results["methods"]["net"]["masks"]["all"]
    assert mask["genuine"] + mask["impostor"] == 3 * 54 * 53
    for rates, searches, statistic in (
        (mask, mask["identification"], pd.DataFrame(expected).mean()),
        (mask["deviations"], mask["deviations"], pd.DataFrame(expected).std()),
    ):
        found = [rates["vr_at_far"]["0.01"], searches["rank_1"], searches["fnir_at_fpir"]["0.1"]]
        assert found == pytest.approx(statistic.tolist())
    assert "over the folds" in repr(results)
