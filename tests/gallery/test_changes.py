import itertools
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import read_manifest, save_manifest

import distlbp
from distlbp import DamagedStoreError, DistlbpError, Gallery
from distlbp.fingerprints import fingerprint
from distlbp.gallery.shards import subject_keys
from distlbp.gallery.state import State
from distlbp.kernels.inner_product import cosine, unit_rows
from distlbp.locations import Location
from distlbp.stores.claims import claiming
from distlbp.stores.features import feature_layout, with_comparator
from distlbp.stores.samples import sample_dataset, table_of
from distlbp.stores.write import building


class Killed(BaseException):
    pass


def files(gallery):
    return [path for path in Path(gallery.location.parent.url).rglob("*") if path.is_file()]


def kills(monkeypatch, gallery, change):
    """Run `change` on the same gallery again and again, each time killed at a later point.

    A killed process cleans nothing up, so every later write and removal fails too.
    """
    folder = Path(gallery.location.url)
    original = shutil.copytree(folder, folder.parent.parent / "original")
    for allowed in itertools.count():
        steps = itertools.count()

        def mortal(action, allowed=allowed, steps=steps):
            def act(location, *arguments):
                # Of a shard's many objects, two are enough to stop at.
                counts = "/shards/" not in location.url or location.name in ("keys", "contents")
                is_claim = ".claim-" in location.name
                if not is_claim and (counts or not arguments) and next(steps) >= allowed:
                    raise Killed
                return action(location, *arguments)

            return act

        with monkeypatch.context() as patch:
            patch.setattr(Location, "write", mortal(Location.write))
            patch.setattr(Location, "remove", mortal(Location.remove))
            try:
                change()
                break
            except Killed:
                pass
        yield
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
    assert allowed >= 4


@pytest.mark.slow
def test_a_killed_enrolment_adds_all_or_nothing(gallery, people, monkeypatch):
    gallery.enroll(people(range(5)))
    more, seen = people(range(5, 12)), set()
    for _ in kills(monkeypatch, gallery, lambda: gallery.enroll(more)):
        seen.add(len(gallery.search(more, top=20).probes[0].hits))
        assert gallery.enroll(more)["images"] == 12
        assert len((gallery.location / "shards").names()) == 1
    assert seen == {5, 12}


@pytest.mark.slow
def test_removal_leaves_no_byte_even_if_killed(gallery, people, monkeypatch):
    entries = people(range(6), images=2, note=["plain"] * 4 + ["secret"] * 2 + ["plain"] * 6)
    gallery.enroll(entries)
    gallery.search(entries)
    traces = [b"person-0002", b"secret", subject_keys(["person-0002"]).tobytes()]
    traces += [entries["feature"].values[4].tobytes(), entries["digest"].values[5].encode()]

    def found():
        stored = b"".join(path.read_bytes() for path in files(gallery))
        return [trace in stored for trace in traces] + [
            b"calibrations" in bytes(str(files(gallery)), "utf8")
        ]

    assert all(found())
    for _ in kills(monkeypatch, gallery, lambda: gallery.remove("person-0002")):
        assert gallery.info()["images"] in (10, 12)
        gallery.remove("person-0002")
        assert not any(found())
    assert not any(found())
    assert len(gallery.entries()) == 10
    with pytest.raises(DistlbpError, match="no subject 'person-0002', so nothing was removed"):
        gallery.remove(["person-0001", "person-0002"])
    assert gallery.remove([f"person-000{k}" for k in (0, 1, 3, 4, 5)]) == 10
    assert gallery.search(entries).probes[0].hits == []


@pytest.mark.slow
def test_small_enrolments_leave_large_shards_alone_and_few_small_ones(gallery, people):
    gallery.enroll(people(range(100), images=100))
    (large,) = State.read(gallery.location).shards
    for person in range(100, 112):
        gallery.enroll(people([person], images=300))
        assert gallery.info()["shards"] <= 4
    assert large in State.read(gallery.location).shards
    assert gallery.entries()["subject"].value_counts().tolist() == [300] * 12 + [100] * 100


def test_metadata_of_different_sources_is_kept(gallery, people):
    gallery.enroll(people([0], camera=["a"], age=[30]))
    gallery.enroll(people([1], camera=[7], day=["2020-01-02"]))
    entries = gallery.entries()
    assert entries["camera"].tolist() == ["a", "7"]
    np.testing.assert_equal(entries["age"].tolist(), [30, np.nan])
    assert entries["day"].isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([17, None, "A1"], ["17", "", "A1"]),
        ([17, 2.5, "A1"], ["17", "2.5", "A1"]),
        ([17, None, ""], ["17", "nan", "nan"]),
        ([2**60 + 1, None, 0.5], [str(2**60 + 1), "", "0.5"]),
        ([True, None, 3], ["true", "", "3"]),
        ([np.datetime64("2020-01-02", "us"), None, "soon"], ["2020-01-02", "", "soon"]),
        ([np.datetime64("2020-01-02T03:04", "us"), 1], ["2020-01-02 03:04:00", "1"]),
    ],
)
def test_merging_shards_keeps_each_value(gallery, people, values, expected):
    entries = people(range(len(values)))
    for row, value in enumerate(values):
        metadata = {} if value is None else {"badge": ("sample", [value])}
        gallery.enroll(entries.isel(sample=[row]).assign_coords(metadata))
    assert [str(value) for value in gallery.entries()["badge"]] == expected


@pytest.mark.parametrize("kind", ["photos", "faces", "features"])
def test_corrected_landmarks_replace_the_entry(gallery, drawn, model, tmp_path, kind):
    def source(table, name):
        (tmp_path / name).mkdir()
        made = save_manifest(table, tmp_path / name)
        if kind != "photos":
            made = distlbp.ingest(made, tmp_path / name / "faces")
        return distlbp.encode(model, made, tmp_path / name / "rows") if kind == "features" else made

    def counts(done):
        return [done[key] for key in ("added", "replaced", "already_enrolled", "images")]

    table = read_manifest(drawn)[:4].astype({"eye1_y": float})
    wrong = table[:3].copy()
    wrong.loc[1, "eye1_y"] += 9
    gallery.enroll(source(wrong, "wrong"), model=model)
    right = source(table, "right")
    assert counts(gallery.enroll(right)) == [1, 1, 2, 4]
    assert [probe.hits[0].score for probe in gallery.search(right).probes] == [0] * 4
    assert gallery.entries()["eye1_y"].tolist() == table["eye1_y"].tolist()
    before = sorted(files(gallery))
    assert counts(gallery.enroll(right)) == [0, 0, 4, 4]
    assert counts(gallery.enroll(source(pd.concat([wrong, table]), "both"))) == [0, 0, 7, 4]
    assert sorted(files(gallery)) == before


@pytest.mark.slow
def test_a_killed_replacement_leaves_the_old_entry_or_the_new(gallery, people, monkeypatch):
    old, seen = people(range(3)), set()
    new = people([1]).assign_coords(digest=old["digest"][[1]].variable)
    gallery.enroll(old)
    for _ in kills(monkeypatch, gallery, lambda: gallery.enroll(new)):
        seen.add(tuple(gallery.entries()["path"]))
    first, second, third = old["path"].values
    assert seen == {(first, second, third), (first, new["path"].item(), third)}


def test_a_gallery_of_integer_imports_takes_new_ones(gallery, imported, rng):
    rows, names = rng.normal(size=(8, 24)), list("abcdefgh")
    new, comparator = imported(rows, names), cosine(24)
    # As revision 1 of the import stored the first four.
    whole, model = unit_rows(rows[:4]), fingerprint(1, "net", 24, "cosine", comparator.gain)
    small = sample_dataset(table_of(new)[:4], method="net", model=model)
    layout = feature_layout(*whole.shape, np.int16)
    with building(gallery.location.parent / "old", "features", "old", layout) as build:
        build.writer.write_one((0, 0), whole)
        gallery.enroll(build.publish(with_comparator(small, comparator)).location)
    done = gallery.enroll(new)
    assert (done["added"], done["already_enrolled"]) == (4, 4)
    assert [p.hits[0].subject for p in gallery.search(new, strangers=new).probes] == names
    assert gallery.enroll(-rows[:2], subject=["x", "y"])["added"] == 2
    assert [p.hits[0].subject for p in gallery.search(-rows[:2]).probes] == ["x", "y"]


def test_any_enrolled_name_can_be_removed(gallery, people):
    names = ["Ann ", "Ann", " ", "Zoe\u0308", "B\u00a0C", "Di ", " Ed", "Ed "]
    gallery.enroll(people(range(8)).assign_coords(subject=("sample", names)))
    with pytest.raises(DistlbpError, match=r"Spell it as one of ' Ed'.*'Ed '"):
        gallery.remove("Ed")
    assert gallery.remove(["Ann ", " ", "Zoe\u0308", "B\u00a0C", "Di", "Ed "]) == 6
    assert gallery.entries()["subject"].tolist() == [" Ed", "Ann"]


def test_a_misspelt_name_is_an_error_after_a_killed_enrolment(gallery, people, monkeypatch):
    gallery.enroll(people([0]))
    more = people([1])
    for _ in kills(monkeypatch, gallery, lambda: gallery.enroll(more)):
        with pytest.raises(DistlbpError, match="no subject 'persno-0000'"):
            gallery.remove("persno-0000")
        assert len((gallery.location / "shards").names()) == 1


def test_an_image_is_enrolled_once_for_each_subject(gallery, drawn, model, tmp_path, caplog):
    table = read_manifest(drawn).iloc[[0, 0, 1]]
    assert gallery.enroll(save_manifest(table, tmp_path), model=model)["added"] == 2
    table["path"] = shutil.copy(table["path"].iloc[0], tmp_path / "renamed.png")
    assert gallery.enroll(save_manifest(table[:1], tmp_path))["already_enrolled"] == 1
    with caplog.at_level("INFO", "distlbp"):
        done = gallery.enroll(tmp_path / "renamed.png", subject=" Ann", assume_aligned=True)
    assert (done["added"], gallery.entries()["subject"][0]) == (1, "Ann")
    assert "under several subjects: renamed.png" in caplog.text
    with pytest.raises(DistlbpError, match="these have the subjects"):
        gallery.enroll(drawn, subject="Ann")


def test_an_unreadable_image_stops_the_whole_enrolment(gallery, drawn, model, tmp_path):
    table = read_manifest(drawn)[:6]
    table.loc[0, "path"] = "lost.png"
    with pytest.raises(DistlbpError, match="no such file"):
        gallery.enroll(save_manifest(table, tmp_path), model=model)
    assert gallery.info()["images"] == 0
    assert not [path for path in files(gallery) if "staging" in path.parts]
    done = gallery.enroll(tmp_path / "manifest.csv", skip_unreadable=True)
    assert (done["added"], done["skipped"]) == (5, [{"path": "lost.png", "reason": "no such file"}])


def test_other_models_are_refused(gallery, faces, model, people, tmp_path):
    other = distlbp.train(faces, tmp_path / "other", "lbp-chi2", {"radius": 1})
    features = distlbp.encode(other, faces, tmp_path / "features")
    for source in (faces, features):
        with pytest.raises(DistlbpError, match="needs a model"):
            gallery.enroll(source)
    gallery.enroll(faces, model=model)
    with pytest.raises(DistlbpError, match="made with another model"):
        gallery.enroll(faces, model=other)
    imported = Gallery(tmp_path / "imported")
    imported.enroll(people([1]))
    for use in (gallery.enroll, gallery.search, imported.enroll, imported.search):
        for source in (features, people([2], name="other-net")):
            with pytest.raises(DistlbpError, match="another model"):
                use(source)
    with pytest.raises(DistlbpError, match="takes no images"):
        imported.search(faces)


def test_a_gallery_neither_replaces_nor_is_replaced(gallery, drawn, faces, model, tmp_path):
    with pytest.raises(DistlbpError, match="There is no gallery"):
        gallery.info()
    gallery.enroll(faces, model=model)
    with pytest.raises(DistlbpError, match="is a gallery store"):
        distlbp.ingest(drawn, gallery.location)
    with pytest.raises(DistlbpError, match="is a gallery"):
        distlbp.open_dataset(gallery.location)
    for place, message in (
        (faces, "is a faces store"),
        (tmp_path, "left alone"),
        (drawn, "left alone"),
    ):
        with pytest.raises(DistlbpError, match=message):
            Gallery(place).enroll(faces, model=model)
        with pytest.raises(DistlbpError, match=message):
            Gallery(place).info()
    with claiming(gallery.location), pytest.raises(DistlbpError, match="is writing"):
        gallery.enroll(faces, timeout=0)
    assert all(path.stat().st_mode & 0o077 == 0 for path in files(gallery))


def test_plain_xarray_opens_the_gallery(gallery, faces, model):
    gallery.enroll(faces, model=model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        root = xr.open_zarr(gallery.location.url)
        (shard,) = (xr.open_zarr(f"{gallery.location}/{name}") for name in root.attrs["shards"])
        carried = xr.open_zarr(f"{gallery.location}/model.zarr")
    assert (root.attrs["format_version"], root.attrs["images"]) == (1, 72)
    assert shard["feature"].values.shape[0] == len(shard["subject"]) == 72
    assert carried.attrs["method"] == "lbp-chi2"


@pytest.mark.parametrize(
    "name", ["zarr.json", "*/*/feature/c/0/0", "*/*/path/c/0", "*/*/record/keys"]
)
@pytest.mark.parametrize("is_lost", [False, True])
def test_damage_is_named_and_nothing_is_deleted(gallery, people, name, is_lost):
    entries = people(range(5))
    gallery.enroll(entries)
    (victim,) = Path(gallery.location.url).glob(name)
    whole = victim.read_bytes()
    victim.write_bytes(
        whole.replace(b'"images": 5', b'"images": 4') if "json" in name else whole[1:]
    )
    if is_lost:
        victim.unlink()
    for use in (gallery.search, lambda _: gallery.enroll(people([9]))):
        with pytest.raises(DamagedStoreError, match=f"{victim} .*Restore the gallery"):
            use(entries)
    victim.write_bytes(whole)
    assert len(gallery.search(entries).probes[0].hits) == 5


def test_a_lost_model_is_damage(gallery, faces, model):
    gallery.enroll(faces, model=model)
    (gallery.location / "model.zarr").remove()
    with pytest.raises(DamagedStoreError, match=r"model\.zarr is missing"):
        gallery.search(faces)


def test_a_newer_format_is_refused(gallery, people):
    gallery.enroll(people([0]))
    root = json.loads((gallery.location / "zarr.json").read())
    root["attributes"]["format_version"] = 2
    (gallery.location / "zarr.json").write(json.dumps(root).encode())
    with pytest.raises(DistlbpError, match="Upgrade distlbp"):
        gallery.info()


@pytest.mark.slow
def test_a_gallery_in_a_bucket(s3, drawn, faces, model):
    gallery = Gallery(f"{s3}/gallery.zarr")
    gallery.enroll(drawn, model=model, where="split == 'test'")
    assert gallery.enroll(faces)["images"] == 72
    subject = gallery.search(faces, fpir=0.25).probes[0].identity
    assert gallery.remove(subject) == 6
    bucket = gallery.location.filesystem
    assert not any(f"{subject}/".encode() in bucket.cat_file(key) for key in bucket.find(s3))
    assert gallery.search(faces).probes[0].hits[0].subject != subject


def test_a_date_that_no_store_can_hold_leaves_the_gallery_whole(gallery, model, drawn, tmp_path):
    table = read_manifest(drawn)
    gallery.enroll(save_manifest(table[:2], tmp_path), model=model)
    with pytest.raises(DistlbpError, match="dates of expires"):
        gallery.enroll(save_manifest(table[6:8].assign(expires="9999-12-31"), tmp_path))
    assert len(gallery.entries()) == 2


def test_enrolling_again_updates_the_metadata(command, gallery, people):
    entries = people(range(4), site=list("aabb"), badge=[1, 2, 3, 4])
    gallery.enroll(entries[{"sample": [0, 1, 2]}])
    moved = entries.drop_vars("badge").assign_coords(
        site=("sample", ["a", "c", "", "b"]), floor=("sample", [np.nan, 7, np.nan, 1])
    )
    moved = moved[{"sample": [2, 3, 1, 0]}]
    done = gallery.enroll(moved)
    assert [done[key] for key in ("added", "replaced", "updated", "already_enrolled")] == [
        1,
        0,
        2,
        1,
    ]
    table = gallery.entries()
    assert table["site"].tolist() == ["a", "c", "", "b"]
    np.testing.assert_equal(table["floor"].tolist(), [np.nan, 7, np.nan, 1])
    np.testing.assert_equal(table["badge"].tolist(), [1, 2, 3, np.nan])
    best = [probe.hits[0] for probe in gallery.search(entries).probes]
    assert [hit.path for hit in best] == entries["path"].values.tolist()
    assert gallery.enroll(moved)["already_enrolled"] == 4
    said = command("gallery", "enroll", gallery.location, entries.encoding["source"])
    assert "Metadata updated: 3." in said


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("enroll", {"source": 3}),
        ("enroll", {"source": "a", "subject": 7}),
        ("enroll", {"source": "a", "model": ["m"]}),
        ("enroll", {"source": "a", "where": True}),
        ("search", {"source": None}),
        ("search", {"source": "a", "top": 2.5}),
        ("search", {"source": "a", "fpir": "0.1"}),
        ("search", {"source": "a", "strangers": 4}),
        ("search", {"source": "a", "detect": "no"}),
        ("remove", {"subjects": 7}),
        ("remove", {"subjects": ["Ann", None]}),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(gallery, method, arguments):
    with pytest.raises(DistlbpError, match=f"`{list(arguments)[-1]}` must be .*; got "):
        getattr(gallery, method)(**arguments)
