import csv
import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from helpers import QUICK_BOOST, counting_tasks, read_manifest, save_manifest
from servers import wait_until

import distlbp
from distlbp import DistlbpError, Gallery
from distlbp.gallery import encoding, ranking, stand_ins
from distlbp.stores.chunks import write_json


def brute_force(probes, entries, scores, top):
    matrix = distlbp.match(probes, entries, scores)
    targets = pd.DataFrame({k: matrix[f"target_{k}"].values.tolist() for k in ("subject", "path")})
    return [
        list(
            targets.assign(score=row)
            .sort_values(["score", "subject", "path"], ascending=[False, True, True])
            .drop_duplicates("subject")[:top]
            .itertuples(index=False, name=None)
        )
        for row in matrix["score"].values
    ]


def hits(search):
    return [probe.hits for probe in search.probes]


def test_hits_equal_brute_force_for_any_sharding_and_batch(
    gallery, imported, rng, tmp_path, small_machine
):
    # So few distinct vectors that nearly every score is tied.
    vectors = rng.choice([-1.0, 1.0], (220, 3))
    entries = imported(vectors[:80], [f"é{k}" for k in rng.integers(0, 25, 80)])
    probes = imported(vectors[80:], [""] * 140)
    expected = brute_force(probes, entries, tmp_path / "scores", 30)
    gallery.enroll(entries)
    sharded = Gallery(tmp_path / "sharded")
    with small_machine(3):
        for rows in np.split(rng.permutation(80), [1, 50]):
            sharded.enroll(entries.isel(sample=rows))
    assert (gallery.info()["shards"], sharded.info()["shards"]) == (1, 6)

    for top in (1, 4, 30):
        best = [each[:top] for each in expected]
        assert (
            hits(gallery.search(probes, top=top)) == hits(sharded.search(probes, top=top)) == best
        )
    assert hits(sharded.search(probes.isel(sample=[9]), top=30)) == expected[9:10]
    sharded.close()
    with small_machine(3):
        assert hits(sharded.search(probes, top=30)) == expected
    several_batches = probes.isel(sample=np.tile(np.arange(140), 15))
    assert hits(gallery.search(several_batches, top=30)) == expected * 15


def test_hits_equal_brute_force_in_a_shard_of_several_chunks(gallery, imported, rng, tmp_path):
    entries = imported(rng.normal(size=(2100, 8)), [f"s{k}" for k in rng.integers(0, 40, 2100)])
    probes = entries.isel(sample=[0, 1, 2])
    gallery.enroll(entries)
    expected = brute_force(probes, entries, tmp_path / "scores", 40)
    assert hits(gallery.search(probes, top=40, strangers=probes)) == expected


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_the_floors_of_early_shards_cost_later_ones_no_hit(
    metric, gallery, rng, tmp_path, small_machine
):
    """Each vector is enrolled twice or so, under any name, so that ties span the shards."""
    vectors = rng.normal(size=(100, 64))[rng.integers(100, size=250)]
    np.save(tmp_path / "rows.npy", vectors)
    subjects = [f"s{k}" for k in rng.integers(150, size=250)]
    pd.DataFrame({"path": range(250), "subject": subjects}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    rows = distlbp.import_embeddings(
        tmp_path / "rows.npy", tmp_path / "rows.csv", tmp_path / "rows", name="net", metric=metric
    )
    entries, probes = rows.isel(sample=slice(180)), rows.isel(sample=slice(180, None))
    with small_machine(64):
        gallery.enroll(entries)
    assert gallery.info()["shards"] >= 8
    expected = brute_force(probes, entries, tmp_path / "scores", 50)
    for top in (1, 3, 50):
        assert hits(gallery.search(probes, top=top)) == [each[:top] for each in expected]


@pytest.mark.parametrize("method", ["lbp-chi2", "mblbp-boost"])
def test_photos_faces_and_features_give_the_scores_of_match(
    method, gallery, drawn, faces, tmp_path
):
    settings = QUICK_BOOST if method == "mblbp-boost" else {}
    model = distlbp.train(faces, tmp_path / "model", method, settings)
    features = distlbp.encode(model, faces, tmp_path / "features")
    expected = brute_force(features, features, tmp_path / "scores", 3)
    assert gallery.enroll(drawn, model=model, where="split == 'test'")["added"] == 36
    assert gallery.enroll(faces)["added"] == 36
    assert gallery.enroll(features) == {
        "added": 0,
        "replaced": 0,
        "updated": 0,
        "already_enrolled": 72,
        "skipped": [],
        "poor": [],
        "images": 72,
    }
    for source in (drawn, faces, features):
        found = gallery.search(source, top=3, fpir=0.5)
        assert hits(found) == expected
    if method == "lbp-chi2":
        assert all(probe.hits[0].path == probe.path for probe in found.probes)
        assert [probe.identity for probe in found.probes] == features["subject"].values.tolist()
    else:
        assert "on 36 images of 6 enrolled" in found.note, "training subjects must not calibrate"
        assert "there are 0 strangers" in gallery.search(features, strangers=faces).note


def test_lazy_features_equal_stored_ones_and_write_nothing(faces, model, tmp_path):
    with counting_tasks() as tasks:
        lazy = distlbp.encode(model, faces, where="split == 'test'", chunk_rows=10)
    assert not tasks
    assert lazy["feature"].chunks[0] == (9,) * 4
    stored = distlbp.encode(model, faces, tmp_path / "features", where="split == 'test'")
    xr.testing.assert_equal(lazy, stored)


def test_a_users_array_gives_the_features_of_its_faces_store(model, rng, tmp_path):
    labels = {"subject": ("sample", list("aabbc")), "camera": ("sample", [1, 2, 1, 1, 1])}
    stack = xr.DataArray(rng.random((5, 40, 30)), labels, ("sample", "y", "x")).chunk(sample=2)
    options = {"where": "camera == 1", "assume_aligned": True, "chunk_rows": 3}
    expected = distlbp.encode(model, distlbp.ingest(stack, tmp_path / "faces"), **options)
    for place in (None, tmp_path / "features"):
        xr.testing.assert_equal(distlbp.encode(model, stack, place, **options), expected)
    with pytest.raises(DistlbpError, match="taken as already cropped"):
        distlbp.encode(model, stack)


def test_lazy_faces_and_features_are_sources_like_stored_ones(drawn, faces, model, tmp_path):
    lazy_faces = distlbp.ingest(drawn)
    lazy_features = distlbp.encode(model, lazy_faces, chunk_rows=10)
    found = []
    for number, source in enumerate([faces, lazy_faces, lazy_features, lazy_features["feature"]]):
        with Gallery(tmp_path / str(number)) as gallery:
            done = gallery.enroll(source, model=model, where="split == 'test'")
            assert done["added"] == 36
            found.append((gallery.search(source, fpir=0.5, strangers=source), gallery.entries()))
    for search, entries in found[1:]:
        assert search == found[0][0]
        pd.testing.assert_frame_equal(entries, found[0][1])


def test_a_labelled_array_of_embeddings_is_a_source(gallery, rng):
    rows = xr.DataArray(rng.normal(size=(5, 8)), {"subject": ("sample", range(5))}, ("sample", "x"))
    assert gallery.enroll(rows[:3])["added"] == 3
    assert gallery.enroll(rows)["added"] == 2
    found = gallery.search(rows.drop_vars("subject"))
    assert [probe.hits[0].subject for probe in found.probes] == list("01234")


def test_photos_are_enrolled_in_batches(gallery, drawn, faces, model, monkeypatch):
    monkeypatch.setattr(encoding, "_ENROLMENT_BATCH", 7)
    table = read_manifest(drawn)[:24]
    table.loc[[2, *range(7, 14)], "path"] = "lost.png"
    assert gallery.enroll(table, model=model, skip_unreadable=True)["added"] == 16
    for probe in gallery.search(table[table["path"] != "lost.png"]).probes:
        assert probe.hits[0][1:] == (probe.path, 0)


def test_a_table_of_paths_is_a_source(gallery, drawn, model):
    table = read_manifest(drawn)[3:9]
    assert gallery.enroll(table, model=model)["added"] == 6
    found = gallery.search(table.drop(columns="subject"))
    assert [probe.hits[0][:2] for probe in found.probes] == list(
        zip(table["subject"], table["path"], strict=True)
    )


def test_embeddings_with_a_large_offset_find_their_mates(gallery, imported, rng):
    rows, names = 10_000 + rng.normal(size=(100, 64)), [f"s{k}" for k in range(100)]
    gallery.enroll(imported(rows, names))
    found = gallery.search(imported(rows + 0.1 * rng.normal(size=rows.shape), names), fpir=0.1)
    assert [probe.identity for probe in found.probes] == names


def test_unreadable_probes_stop_a_search_unless_skipped(gallery, drawn, faces, model, tmp_path):
    gallery.enroll(faces, model=model)
    table = read_manifest(drawn)[:7].drop(columns="subject")
    table.loc[2, "path"] = "lost.png"
    manifest = save_manifest(table, tmp_path)
    with pytest.raises(DistlbpError, match=r"lost\.png: no such file"):
        gallery.search(manifest)
    found = gallery.search(manifest, skip_unreadable=True).to_json()
    assert found[2] == {"path": "lost.png", "identity": None, "hits": [], "failure": "no such file"}
    assert found[3]["hits"][0]["score"] == 0
    with pytest.raises(DistlbpError, match="these photos come without"):
        gallery.search(table["path"][0])


def test_strangers_get_a_name_at_the_rate_asked_for(gallery, people):
    gallery.enroll(people(range(1000)))
    mates, strangers = people(range(200)), people(range(1000, 4000))
    assert [p.identity for p in gallery.search(mates).probes] == mates["subject"].values.tolist()
    for options in ({}, {"strangers": people(range(4000, 5000))}):
        for fpir in (0.01, 0.1):
            found = gallery.search(strangers, top=1, fpir=fpir, **options)
            rate = np.mean([probe.identity is not None for probe in found.probes])
            # Two images that are each other's best match give one score twice.
            assert abs(rate - fpir) < 3 * np.sqrt(fpir * (2 / 1000 + 1 / 3000))


def test_the_threshold_leaves_each_probes_own_subject_out(gallery, people, small_machine):
    entries = people(range(15), images=4)
    with small_machine(24):
        gallery.enroll(entries)
    ranked = hits(gallery.search(entries, top=2))
    # 0.25 × 16 - 2 subjects may reach the threshold, which is 8 of their images.
    ninth = sorted((second[2] for _, second in ranked), reverse=True)[8]
    probe = entries.isel(sample=[0])
    assert gallery.search(probe, fpir=0.25).threshold == np.nextafter(
        np.float32(ninth), np.float32(2)
    )
    assert gallery.search(probe, fpir=0.2).threshold is not None
    too_few = gallery.search(probe, fpir=0.19)
    assert (too_few.threshold, too_few.probes[0].identity, len(hits(too_few)[0])) == (None, None, 5)
    assert "takes 16 people, however many images each has, and there are 15" in too_few.note
    mixed = gallery.search(probe, fpir=0.5, strangers=people(range(10, 25), images=2))
    assert "on 20 images of 10 strangers" in mixed.note


def named_share(search):
    return np.mean([probe.identity is not None for probe in search.probes])


def test_one_person_with_most_images_does_not_set_the_threshold(gallery, people):
    gallery.enroll(people([0] * 6000 + list(range(1, 400))))
    unknown, lopsided = people(range(1000, 3000)), people([400] * 3000 + list(range(401, 800)))
    for strangers in (None, lopsided):
        assert 0.06 < named_share(gallery.search(unknown, fpir=0.1, strangers=strangers)) < 0.14


def test_many_images_of_few_people_give_no_identities(gallery, people):
    gallery.enroll(people(range(20), images=20))
    for strangers in (None, people(range(20, 40), images=20)):
        found = gallery.search(people([0]), strangers=strangers)
        assert (found.threshold, found.probes[0].identity) == (None, None)
        assert "takes 300 people, however many images each has, and there are 20" in found.note


def test_scores_kept_by_the_release_are_not_used(gallery, people):
    gallery.enroll(people(range(40)))
    version = xr.open_zarr(gallery.location.url).attrs["version"]
    write_json(gallery.location / f"record/calibrations/{version}/enrolled", [-1.0] * 400)
    assert gallery.search(people([0]), fpir=0.1).threshold > 0


def test_calibration_is_kept_until_the_gallery_changes(gallery, people, monkeypatch):
    monkeypatch.setattr(stand_ins, "MOST_STAND_INS", 50)
    probe = people([0])
    gallery.enroll(people(range(40)))
    first = gallery.search(probe, fpir=0.1)
    with counting_tasks() as tasks:
        assert Gallery(gallery.location).search(probe, fpir=0.1) == first
    assert "calibrate" not in tasks
    Gallery(gallery.location).enroll(people(range(40, 80)))
    assert "on 50 images" in gallery.search(probe, fpir=0.1).note


@pytest.fixture
def between_steps(monkeypatch):
    """Has a writer act before each load and each ranking of a search."""

    def arrange(act):
        for name in ("_load", "_rank_part"):
            step = getattr(ranking, name)
            monkeypatch.setattr(ranking, name, lambda *a, step=step: (act(), step(*a))[1])

    return arrange


def test_a_search_ends_while_enrolments_go_on(gallery, people, between_steps):
    first, later, sizes = people(range(30)), people(range(30, 45)), [30]
    gallery.enroll(first)

    def enrol():
        assert sizes[-1] < 45, "the search keeps starting again"
        sizes.append(
            Gallery(gallery.location).enroll(later.isel(sample=[sizes[-1] - 30]))["images"]
        )

    between_steps(enrol)
    found = gallery.search(first, top=100, fpir=0.1)
    assert len(sizes) > 3
    for each in hits(found):
        assert sorted(hit.subject for hit in each) == [f"person-{k:04}" for k in range(31)]
    assert "of 31 enrolled subjects" in found.note
    assert len((gallery.location / "shards").names()) == 1


def test_a_search_that_starts_again_forgets_the_removed(gallery, people, between_steps):
    entries, pending = people(range(5)), ["person-0002"]
    gallery.enroll(entries)
    between_steps(lambda: pending and Gallery(gallery.location).remove(pending.pop()))
    subjects = {hit.subject for each in hits(gallery.search(entries)) for hit in each}
    assert subjects == {f"person-000{k}" for k in (0, 1, 3, 4)}


def test_shards_stay_on_the_workers_until_a_removal(gallery, people, small_machine):
    entries = people(range(50))
    with small_machine(24):
        gallery.enroll(entries)
    expected = gallery.search(entries)
    options = {"processes": False, "n_workers": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(host="127.0.0.1", protocol="tcp://", threads_per_worker=1, **options) as client:
        client.wait_for_workers(2)  # Or the second search would share the shards out anew.

        def held():
            return {key for key in client.nbytes(summary=False) if "load-gallery" in str(key)}

        assert gallery.search(entries) == expected
        loaded = held()
        assert len(loaded) == 3
        assert client.nbytes()["load-gallery"] > 50 * 24 * 2
        assert gallery.search(entries) == expected
        assert held() == loaded
        Gallery(gallery.location).remove("person-0007")
        wait_until(lambda: len(held()) == 2 and held() < loaded, 10)
        assert hits(gallery.search(entries))[7][0].subject != "person-0007"
        assert len(held() & loaded) == 2
        gallery.close()
        wait_until(lambda: not any(worker.data for worker in client.cluster.workers.values()), 10)


def test_names_stay_text_in_csv(gallery, imported):
    entries = imported([[1, 0], [-1, 0]], ["=1+1", "007"])
    gallery.enroll(entries)
    found = gallery.search(entries.isel(sample=[0]))
    header, first, second = csv.reader(io.StringIO(found.to_csv()))
    assert header == list(found.to_table().columns)
    assert (first[0], first[3], second[3]) == ("'=1+1/1", "'=1+1", "007")
    assert float(second[5]) == pytest.approx(-1, abs=1e-3)


@pytest.mark.parametrize("options", [{"top": 0}, {"fpir": 1}, {"fpir": 0}, {"fpir": float("nan")}])
def test_impossible_options_are_refused(gallery, options):
    with pytest.raises(DistlbpError, match=f"`{next(iter(options))}` is"):
        gallery.search("probes", **options)
