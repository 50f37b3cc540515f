"""The field's benchmarks, on generated embeddings, against naive references."""

import shutil
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest

import distlbp
from distlbp import DistlbpError
from distlbp.formats.columns import LANDMARKS
from distlbp.stores.runs import read_results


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


def naive_template(rows, table, pooling):
    if pooling == "scores":
        return unit(rows[table.index]).mean(axis=0)
    weighted = rows[table.index] * table[["weight"]].to_numpy()
    return unit(sum(weighted[table["media"] == each].mean(axis=0) for each in set(table["media"])))


def naive_scores(rows, table, pairs, pooling="features"):
    pooled = {name: naive_template(rows, own, pooling) for name, own in table.groupby("template")}
    return np.array([pooled[first] @ pooled[second] for first, second in pairs])


def write_ijb(root, table, name="ijbc"):
    """Each subject's first template is enrolled, in G1 or G2, and the others are probes."""
    (root / "meta").mkdir(parents=True)
    subjects = table.groupby("template")["subject"].first()
    enrolled, probes = subjects.drop_duplicates(), subjects[subjects.duplicated()]
    pairs = pd.MultiIndex.from_product([enrolled.index, probes.index]).to_frame(False, ["a", "b"])
    pairs = pairs.sample(frac=0.9, random_state=0)
    pairs["label"] = (subjects[pairs["a"]].to_numpy() == subjects[pairs["b"]].to_numpy()) * 1
    points = table.reindex(columns=["path", *LANDMARKS, "weight"], fill_value=30.0)
    lists = {"face_tid_mid": table[["path", "template", "media"]], "name_5pts_score": points}
    for ending, listed in (lists | {"template_pair_label": pairs}).items():
        listed.to_csv(root / f"meta/{name}_{ending}.txt", sep=" ", header=False, index=False)
    roles = {"gallery_G1": enrolled[::2], "gallery_G2": enrolled[1::2], "probe_mixed": probes}
    for ending, role in roles.items():
        listed = table.loc[table["template"].isin(role.index), ["template", "subject", "path"]]
        listed.to_csv(root / f"meta/{name}_1N_{ending}.csv", index=False)
    return pairs, list(roles.values())


@pytest.fixture
def templates(rng, tmp_path):
    """Rows of many norms, and their table: 30 subjects with three scattered templates each."""
    numbers = rng.permutation(np.r_[np.arange(90), rng.integers(90, size=400)])
    table = pd.DataFrame({"template": 7 * numbers + 3, "subject": numbers % 30 + 100})
    table = table.assign(
        path=[f"{row}.jpg" for row in table.index],
        media=rng.integers(3, size=len(table)),
        weight=rng.uniform(0.1, 1, len(table)).round(3),
    )
    rows = rng.normal(size=(30, 16))[numbers % 30] + 1.5 * rng.normal(size=(len(table), 16))
    rows = (rows * rng.uniform(0.2, 5, (len(table), 1))).astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    table.to_csv(tmp_path / "list.csv", index=False)
    return rows.astype(float), table


@pytest.mark.parametrize(("protocol", "pooling"), [("ijb-c", None), ("ijb-b", "scores")])
def test_ijb_without_images_equals_a_naive_reference(templates, protocol, pooling, tmp_path):
    rows, table = templates
    pairs, (*galleries, probes) = write_ijb(tmp_path / "ijb", table, protocol.replace("-", ""))
    options = {"protocol": protocol, "embeddings": {"net": tmp_path / "rows.npy"}}
    results = distlbp.run(tmp_path / "ijb", tmp_path / "out", pooling=pooling, **options)
    expected = naive_scores(rows, table, pairs[["a", "b"]].to_numpy(), pooling)
    stored = distlbp.open_dataset(tmp_path / "out/net/scores.zarr")
    np.testing.assert_allclose(stored["score"], expected, atol=1e-4)
    named = stored["target_template"].isel(target=stored["target_row"]).to_numpy().tolist()
    assert named == pairs["b"].astype(str).tolist()
    mask = results["methods"]["net"]["masks"]["all"]
    assert mask["vr_at_far"]["0.01"] == vr_at(expected, pairs["label"].to_numpy() == 1, 100)
    assert mask["intervals"]["eer"]
    by_gallery = [
        searched(
            naive_scores(rows, table, product(probes.index, each.index), pooling).reshape(60, -1),
            probes.to_numpy()[:, None] == each.to_numpy(),
        )
        for each in galleries
    ]
    searches = mask.pop("identification")
    found = searches["rank_1"], searches["fnir_at_fpir"]["0.1"]
    assert found == pytest.approx(np.mean(by_gallery, axis=0))
    assert (
        distlbp.evaluate(tmp_path / "out/net/scores.zarr", intervals=True)["masks"]["all"] == mask
    )


@pytest.mark.parametrize(
    ("ending", "line", "message"),
    [
        ("template_pair_label.txt", "3 4 0", "templates that have no images: 4"),
        ("template_pair_label.txt", "3 10 maybe", "template_pair_label.txt is not insightface's"),
        ("face_tid_mid.txt", "new.jpg 3 1", "in the same order"),
    ],
)
def test_faults_in_ijb_lists_are_named(templates, ending, line, message, tmp_path):
    write_ijb(tmp_path / "ijb", templates[1])
    with open(tmp_path / f"ijb/meta/ijbc_{ending}", "a") as file:
        print(line, file=file)
    with pytest.raises(DistlbpError, match=message):
        distlbp.run(tmp_path / "ijb", tmp_path / "out", protocol="ijb-c")


@pytest.mark.parametrize("value", [0, np.nan, -np.inf])
def test_a_missing_row_is_not_pooled_away(templates, value, tmp_path):
    rows, table = templates
    rows[17] = value
    np.save(tmp_path / "rows.npy", rows)
    write_ijb(tmp_path / "ijb", table)
    options = {"protocol": "ijb-c", "embeddings": {"net": tmp_path / "rows.npy"}}
    with pytest.raises(DistlbpError, match="the rows 17 "):
        distlbp.run(tmp_path / "ijb", tmp_path / "out", **options)


@pytest.mark.slow
def test_ijb_with_images_takes_any_method(drawn, faces, tmp_path):
    table = pd.read_csv(drawn).query("split == 'test'").reset_index(drop=True)
    table = table.assign(template=table.index // 2, media=table.index, weight=1.0)
    pairs, _ = write_ijb(tmp_path / "ijb", table)
    shutil.copytree(drawn.parent, tmp_path / "ijb/loose_crop")
    (tmp_path / "ijb/loose_crop" / table["path"][0]).write_bytes(b"damaged")
    run = partial(distlbp.run, tmp_path / "ijb", tmp_path / "out", protocol="ijb-c")
    with pytest.raises(DistlbpError, match="give `models`"):
        run(methods=["cbp-lpp"])
    model = distlbp.train(faces, tmp_path / "model.zarr", "cbp-lpp")
    results = run(methods=["lbp-chi2"], models={"lpp": model}, skip_unreadable=True)
    assert "scores under lbp-chi2." in repr(results)
    for method in results["methods"].values():
        mask = method["masks"]["all"]
        assert mask["genuine"] + mask["impostor"] == len(pairs)
        assert mask["identification"]["rank_1"] > 0.6


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "inner-product"])
def test_templates_score_their_mean_scores_or_mean_features(templates, metric, tmp_path):
    rows, table = templates
    files = (tmp_path / name for name in ("rows.npy", "list.csv", "features.zarr"))
    features = distlbp.import_embeddings(*files, metric=metric)

    def compare(a, b):
        if metric == "euclidean":
            return -np.square(a[:, None] - b).sum(axis=-1) / 2
        return unit(a) @ unit(b).T if metric == "cosine" else a @ b.T

    members = table["template"].to_numpy() == table["template"].unique()[:, None]
    means = members / members.sum(axis=1, keepdims=True)
    frames = table.groupby(["template", "media"])["weight"].transform("size")
    shares = members * (table["weight"] / frames).to_numpy()
    centres = shares @ rows / shares.sum(axis=1, keepdims=True)
    expected = {
        "scores": means @ compare(rows, rows) @ means.T,
        "features": compare(centres, centres),
    }
    # A few scattered pairs, and a block of them.
    listed = np.r_[np.c_[np.arange(40), np.arange(40, 80)], list(product(range(80, 90), range(9)))]
    np.savetxt(tmp_path / "pairs.txt", table["template"].unique()[listed], "%d")
    for pooling, scores in expected.items():
        found = distlbp.similarity(features, features, pooling=pooling, tile=32).to_numpy()
        np.testing.assert_allclose(found, scores, atol=1e-4 * abs(scores).max())
        options = {"pairs": tmp_path / "pairs.txt", "pooling": pooling, "tile": 45}
        paired = distlbp.match(features, features, tmp_path / "pairs.zarr", **options)
        np.testing.assert_allclose(
            paired["score"], scores[*listed.T], atol=1e-4 * abs(scores).max()
        )


def test_a_methods_templates_pool_where_that_has_a_meaning(faces, tmp_path):
    def encoded(scoring):
        settings = {"scoring": scoring, "grid": (2, 2), "normalize": "none"}
        model = distlbp.train(faces, tmp_path / scoring, "lbp-chi2", settings)
        features = distlbp.encode(model, faces, tmp_path / f"{scoring}.zarr")
        return features, features.assign_coords(template=("sample", np.arange(72) // 3))

    images, templates = encoded("joint-bayes")
    scores = distlbp.similarity(images, images).to_numpy().astype(float)
    means = scores.reshape(24, 3, 24, 3).mean(axis=(1, 3))
    found = distlbp.similarity(templates, templates)
    np.testing.assert_allclose(found, means, atol=1e-6 * abs(scores).max())
    images, templates = encoded("cosine")
    pooled = unit(images["feature"].to_numpy()[:, :-2].reshape(24, 3, -1).mean(axis=1))
    found = distlbp.similarity(templates, templates, pooling="features")
    np.testing.assert_allclose(found, pooled @ pooled.T, atol=1e-4)
    _, templates = encoded("chi-square")
    with pytest.raises(DistlbpError, match="cannot be averaged"):
        distlbp.similarity(templates, templates, pooling="features")


def test_features_and_embeddings_need_no_images(templates, command, tmp_path):
    templates[1].drop(columns="template").to_csv(manifest := tmp_path / "images.csv", index=False)
    rows, store = tmp_path / "rows.npy", tmp_path / "features.zarr"
    distlbp.import_embeddings(rows, manifest, store, name="net")
    expected = distlbp.evaluate(distlbp.similarity(store, store))["masks"]["all"]
    command("run", manifest, "--embeddings", f"net={rows}", "--out", tmp_path / "a")
    command("run", store, "--out", tmp_path / "b")
    for out in (tmp_path / "a", tmp_path / "b"):
        (method,) = read_results(out)["methods"].values()
        assert method["masks"]["all"]["vr_at_far"] == expected["vr_at_far"]
        assert (out / "report.html").exists()
        assert not (out / "faces.zarr").exists()
    message = command("run", store, "--out", tmp_path / "c", "--method", "gabor", status=2)
    assert "holds features and no images" in message


def test_labels_alone_say_who_is_who(templates, tmp_path):
    rows, table = templates
    table[["path", "weight"]].to_csv(tmp_path / "list.csv", index=False)
    first, second = np.triu_indices(42, 1)
    same = table["subject"].to_numpy()[first] == table["subject"].to_numpy()[second]
    lines = [f"{a}.jpg {b}.jpg {label:d}" for a, b, label in zip(first, second, same, strict=True)]
    (pairs := tmp_path / "pairs.txt").write_text("\n".join(lines))
    embeddings = {"net": tmp_path / "rows.npy"}
    results = distlbp.run(tmp_path / "list.csv", tmp_path / "a", embeddings=embeddings, pairs=pairs)
    scores = np.sum(unit(rows[first]) * unit(rows[second]), axis=1)
    assert results["methods"]["net"]["masks"]["all"]["vr_at_far"]["0.1"] == vr_at(scores, same, 10)
    assert "no accuracy" in repr(results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pairs", "bad.txt"], "line 2"),
        (["--pairs", "absent.txt"], "the source lacks: x.jpg"),
        (["--mask", "m=query.media = 1"], "write == to compare"),
        (["--mask", "m=query.medium == 1"], "medium"),
        (["--where", "age > 3"], "age"),
        (["--by", "camera"], "no such column"),
        (["--pooling", "features"], "cannot be averaged"),
        (["--protocol", "kfold", "--folds", "999"], "999 folds need"),
    ],
)
def test_slips_show_before_any_image_or_cluster(
    templates, options, message, command, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    options = [*options, "--cluster", "absent.toml"]  # Starting it would fail with another message.
    (tmp_path / "bad.txt").write_text("1 1\nAnn 1 one\nAnn 1 Bo 1")
    (tmp_path / "absent.txt").write_text("1.jpg x.jpg")
    assert message in command("run", "list.csv", "--out", "out", *options, status=2)


@pytest.mark.slow
def test_the_real_ijb_a_lists_equal_a_naive_reference(shared, rng, tmp_path):
    folder = shared / "format-samples/ijb-a"
    manifest, pairs = (folder / f"verify_{name}_1.csv.gz" for name in ("metadata", "comparisons"))
    table = pd.read_csv(manifest).rename(columns=lambda name: name.lower().removesuffix("_id"))
    subjects = pd.factorize(table["subject"])[0]
    rows = rng.normal(size=(subjects.max() + 1, 32))[subjects] + rng.normal(0, 2, (len(table), 32))
    np.save(tmp_path / "rows.npy", rows)
    options = {"embeddings": {"net": tmp_path / "rows.npy"}, "pooling": "features"}
    results = distlbp.run(manifest, tmp_path / "out", pairs=pairs, **options)
    listed = pd.read_csv(pairs, header=None).to_numpy()
    scores = naive_scores(rows, table.assign(weight=1), listed)
    owners = table.groupby("template")["subject"].first()
    genuine = owners[listed[:, 0]].to_numpy() == owners[listed[:, 1]].to_numpy()
    mask = results["methods"]["net"]["masks"]["all"]
    assert (mask["genuine"], mask["impostor"]) == (genuine.sum(), (~genuine).sum())
    assert mask["vr_at_far"]["0.01"] == pytest.approx(vr_at(scores, genuine, 100), abs=0.001)
