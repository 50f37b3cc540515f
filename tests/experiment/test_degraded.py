import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import counting_tasks, read_manifest, save_manifest

import distlbp
from distlbp import DistlbpError
from distlbp.stages.degrade import degrade

QUICK = {"methods": ["lbp-chi2"], "settings": {"grid": "2x2"}}
RATES = ("genuine", "impostor", "eer", "vr_at_far")


def rates(mask):
    return {key: mask[key] for key in RATES}


def test_probes_alone_are_degraded_and_never_meet_themselves(faces, tmp_path):
    results = distlbp.run(faces, tmp_path, degrade=["noise=0", "noise=40"], **QUICK)
    method = results["methods"]["lbp-chi2"]
    assert list(method["degraded"]) == ["noise=0", "noise=40"]
    assert rates(method["degraded"]["noise=0"]) == rates(method["masks"]["all"])

    model = tmp_path / "lbp-chi2" / "model.zarr"
    clean = distlbp.encode(model, faces, where="split == 'test'")
    noisy = distlbp.encode(model, degrade(faces, noise=40), where="split == 'test'")
    expected = distlbp.evaluate(distlbp.similarity(noisy, clean))["masks"]["all"]
    assert rates(method["degraded"]["noise=40"]) == rates(expected)
    assert expected["genuine"] == 6 * 6 * 5
    assert expected["eer"] > method["masks"]["all"]["eer"]

    words = shlex.split(results["run"]["command"])
    assert words[words.index("--degrade") + 1] == "noise=0;40"
    with counting_tasks() as tasks:
        fewer = distlbp.run(faces, tmp_path, degrade={"noise": 40}, **QUICK)
    assert not [stage for stage in tasks if stage.startswith(("encode", "match"))]
    assert fewer["methods"]["lbp-chi2"]["degraded"] == {"noise=40": method["degraded"]["noise=40"]}
    distlbp.clean(tmp_path)
    assert [each.name for each in (tmp_path / "lbp-chi2" / "degraded").iterdir()] == ["noise=40"]


@pytest.mark.slow
def test_a_listed_pair_of_one_picture_is_left_out_when_degraded(drawn, faces, tmp_path):
    paths = pd.read_csv(drawn)["path"].to_numpy().reshape(12, 6)
    lines = ["first,second,same,fold"]
    for subject in range(12):
        fold = subject // 4
        other = subject ^ 1
        lines += [f"{paths[subject, 0]},{paths[subject, k]},1,{fold}" for k in (1, 2)]
        lines += [f"{paths[subject, 0]},{paths[other, k]},0,{fold}" for k in (1, 2)]
    lines.append(f"{paths[0, 3]},{paths[0, 3]},1,0")
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    options = {"pairs": tmp_path / "pairs.csv", "degrade": "blur=3", **QUICK}
    method = distlbp.run(faces, tmp_path / "out", **options)["methods"]["lbp-chi2"]
    blurred = method["degraded"]["blur=3"]
    assert (method["masks"]["all"]["genuine"], blurred["genuine"]) == (25, 24)
    low, high = blurred["accuracy_interval"]
    assert low <= blurred["accuracy"] <= high


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "kfold", "folds": 2, "seed": [0, 1]},
        {"template_size": 2, "masks": {"some": "query.lighting == 'controlled'"}},
        {"protocol": "holdout", "store_scores": False, "threshold": -1.0},
        {"frontalize": True},
    ],
)
def test_no_damage_gives_the_clean_figures_under_every_protocol(options, faces, tmp_path):
    results = distlbp.run(faces, tmp_path, degrade="dark=1;0", **QUICK, **options)
    method = results["methods"]["lbp-chi2"]
    clean = method["masks"]["all"]
    assert {key: method["degraded"]["dark=1"][key] for key in clean} == clean
    assert method["degraded"]["dark=1"].get("accuracy") == method.get("accuracy")
    assert method["degraded"]["dark=0"]["eer"] > 0.4
    assert distlbp.clean(tmp_path, dry_run=True) == []
    assert (tmp_path / "degraded.meshes").exists() == ("frontalize" in options)


@pytest.mark.slow
def test_fusions_and_searches_are_degraded_and_embeddings_get_a_note(drawn, rng, tmp_path):
    table = read_manifest(drawn)
    is_first = ~table["subject"].duplicated()
    roles = np.where(table["split"] == "train", "train", np.where(is_first, "gallery", "probe"))
    manifest = save_manifest(table.drop(columns="split").assign(split_1=roles), tmp_path)
    np.save(tmp_path / "rows.npy", rng.normal(size=(72, 8)))
    results = distlbp.run(
        manifest,
        tmp_path / "out",
        methods=["a=lbp-chi2", "b=lbp-chi2"],
        settings={"a.grid": "2x2", "b.grid": "4x4"},
        embeddings={"net": tmp_path / "rows.npy"},
        fuse={"both": "a+b", "mixed": "a+net"},
        degrade="cover=0;0.9",
    )
    both = results["methods"]["both"]
    clean = both["masks"]["all"]
    assert both["degraded"]["cover=0"] == clean
    ranks = both["degraded"]["cover=0.9"]["identification"]
    assert ranks["rank_1"] < clean["identification"]["rank_1"]
    assert [label for label, each in results.methods.items() if "degraded" not in each] == [
        "net",
        "mixed",
    ]
    assert any("degraded probes for net, mixed" in note for note in results["protocol"]["notes"])


@pytest.mark.parametrize(
    ("degradation", "message"),
    [
        ("blur", "a kind and its levels"),
        ("blur=1,2", "a kind and its levels"),
        ({"blur": []}, "a kind and its levels"),
        ("fog=1", "kinds of damage"),
        ("jpeg=30;0", "from 1 to 100"),
        ("noise=nan", "from 0 to 255"),
    ],
)
def test_a_mistaken_degradation_is_refused_before_any_work(degradation, message, faces, tmp_path):
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(faces, tmp_path / "out", degrade=degradation)
    assert not (tmp_path / "out").exists()
