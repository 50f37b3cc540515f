"""Arrays, Zarr groups and tables as sources, and photos with several faces."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import counting_tasks, read_manifest
from PIL import Image
from scipy.ndimage import gaussian_filter

import distlbp
from distlbp import DistlbpError
from distlbp.datasets import draw_face
from distlbp.formats.images import decode_image, grey_image

EYES = ["eye1_x", "eye1_y", "eye2_x", "eye2_y"]


@pytest.fixture(scope="module")
def table(drawn):
    return read_manifest(drawn)[:12]


@pytest.fixture(scope="module")
def stack(table):
    pixels = np.stack([np.asarray(Image.open(path)) for path in table["path"]])
    labels = {name: ("sample", table[name].to_numpy()) for name in EYES}
    labels["subject"] = ("sample", table["subject"].to_numpy().astype("S"))
    return xr.DataArray(pixels, labels, ("sample", "y", "x"))


def pair_counts(results):
    return results["masks"]["all"]["genuine"], results["masks"]["all"]["impostor"]


def assert_same(ours, theirs, names=("image", "digest", "original", "subject")):
    for name in names:
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize("form", ["table", "lazy", "colour", "zarr"])
def test_every_form_gives_what_files_give(table, stack, faces, tmp_path, form):
    source = {
        "table": table.set_axis(range(12, 0, -1)),
        "lazy": (stack / 255)
        .transpose("x", "sample", "y")
        .chunk(sample=7, x=50)
        .rename(sample="n"),
        "colour": stack.expand_dims(colour=3, axis=3).astype(np.uint16) * np.uint16(257),
        "zarr": tmp_path / "group",
    }[form]
    if form == "zarr":
        stack.to_dataset(name="image").to_zarr(source, zarr_format=2)
    stored = distlbp.ingest(source, tmp_path / "faces.zarr", chunk_faces=5)
    assert_same(stored, distlbp.open_dataset(faces).isel(sample=slice(12)))
    assert len(set(stored["path"].to_numpy().tolist())) == 12


def test_colours_and_deep_pixels_are_read_as_in_files(rng):
    for pixels in (
        rng.integers(256, size=(20, 20, 3), dtype="u1"),
        rng.integers(1024, size=(20, 20), dtype="u2"),
    ):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        np.testing.assert_array_equal(grey_image(pixels), decode_image(file.getvalue()))


def test_a_stack_resumes_and_changed_pixels_recompute(stack, table, tmp_path):
    def ingest(source, name="faces.zarr"):
        with counting_tasks() as tasks:
            stored = distlbp.ingest(source, tmp_path / name, chunk_faces=4, noise=5).load()
        return stored, tasks["ingest"]

    first, _ = ingest(stack)
    assert_same(first, ingest(table, "files.zarr")[0])
    for lost in ("image/c/1/0/0", "record/contents"):
        (tmp_path / "faces.zarr" / lost).unlink()
    again, tasks = ingest(stack.chunk(sample=5))
    assert tasks == 1
    assert_same(first, again, ("image", "path", "original"))
    assert ingest(255 - stack)[1] == 3


def test_a_stores_crops_are_not_aligned_again(faces, tmp_path):
    chosen = distlbp.open_dataset(faces).isel(sample=[9, 2, 30])
    assert_same(distlbp.ingest(chosen, tmp_path / "same.zarr"), chosen)
    changed = chosen.assign(image=255 - chosen["image"])
    stored = distlbp.ingest(changed["image"], tmp_path / "changed.zarr")
    assert_same(stored, changed, ("image", "path", "nose_x", "source_width", "original"))
    assert stored.attrs["alignment"] == "eyes"
    assert not (stored["digest"] == chosen["digest"]).any()
    with pytest.raises(DistlbpError, match="another place"):
        distlbp.ingest(stored["image"] // 2, tmp_path / "changed.zarr")


@pytest.mark.parametrize("opened", [False, True])
def test_a_zarr_2_stack_keeps_its_zeros(rng, tmp_path, opened):
    pixels = rng.integers(0, 4, (3, 144, 112), np.uint8) * np.uint8(80)
    group = zarr.open_group(tmp_path / "stack.zarr", mode="w", zarr_format=2)
    for name, values in {"image": pixels, "subject": np.arange(3)}.items():
        dims = {"_ARRAY_DIMENSIONS": ["sample", "y", "x"][: values.ndim]}
        group.create_array(name, data=values, fill_value=0, attributes=dims)
    source = tmp_path / "stack.zarr"
    source = xr.open_zarr(source, consolidated=False) if opened else source
    stored = distlbp.ingest(source, tmp_path / "faces.zarr")
    np.testing.assert_array_equal(stored["image"], pixels)
    assert stored["subject"].to_numpy().tolist() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("change", "as_array", "ingested_again"),
    [("blur", False, True), ("blur", True, False), ("mask", False, False), ("mask", True, True)],
)
def test_a_face_never_meets_its_own_changed_pixels(
    faces, tmp_path, change, as_array, ingested_again
):
    clean = distlbp.open_dataset(faces).isel(sample=slice(12))
    pixels = clean["image"].to_numpy()
    if change == "blur":
        pixels = gaussian_filter(pixels, 4, axes=(1, 2))
    else:
        pixels[:, 90:] = 0
    changed = clean["image"].copy(data=pixels)
    changed = changed if as_array else clean.assign(image=changed)
    if ingested_again:
        changed = distlbp.ingest(changed, tmp_path / "changed.zarr")
    model = distlbp.train(clean, tmp_path / "model.zarr", "lbp-chi2", {"grid": 2})
    probes = distlbp.encode(model, changed, tmp_path / "probes.zarr")
    gallery = distlbp.encode(model, clean, tmp_path / "gallery.zarr")
    assert not probes["feature"].variable.equals(gallery["feature"].variable)
    scores = distlbp.match(probes, gallery, tmp_path / "scores.zarr")
    assert pair_counts(distlbp.evaluate(scores, intervals=False)) == (12 * 5, 12 * 6)


def test_only_the_changed_rows_of_lazy_faces_get_new_digests(table):
    clean = distlbp.ingest(table[:4])
    changed = clean["image"].where(clean["row"] != 2, clean["image"] // 2)
    again = distlbp.ingest(changed.isel(sample=[3, 2, 0]))
    expected = clean.isel(sample=[3, 2, 0])
    assert (again["digest"].variable == expected["digest"].variable).data.tolist() == [1, 0, 1]
    assert_same(again, expected, ("original", "perceptual_hash"))


def test_noisy_faces_never_pass_for_clean_ones(table):
    noisy = distlbp.ingest(table[:2], noise=9)
    again = distlbp.ingest(noisy["image"])  # The array has lost the record of its noise.
    assert not (again["digest"] == noisy["digest"]).any()
    assert_same(again, noisy, ("image", "original"))


def test_faulty_sources_are_named(stack, table):
    for source, words in [
        (stack.drop_vars("subject"), "coordinate 'subject'"),
        (stack.isel(x=0), "sample, y, x"),
        (stack.drop_vars("eye2_y"), "but not eye2_y"),
        (stack.to_numpy(), "xr.DataArray"),
        (table.assign(split="exam"), "row 0: split is 'exam'"),
        (table.assign(subject=None), "needs a subject"),
    ]:
        with pytest.raises(DistlbpError, match=words):
            distlbp.audit(source)
    found = distlbp.audit(stack.isel(sample=[0, 1, 0]).chunk(sample=1))
    assert len(found["duplicates"]) == 1


@pytest.mark.parametrize("given", ["eyes", "boxes"])
def test_two_people_in_one_photo_are_two_images(tmp_path, given):
    people = [draw_face(subject, 0) for subject in range(2)]
    photo = Image.fromarray(np.hstack([each.image for each in people]))
    photo.save(tmp_path / "team.png")
    photo.save(tmp_path / "copy.jpg", quality=90)
    if given == "eyes":
        places = [(people[k].landmarks[:2] + np.array([160 * k, 0])).ravel() for k in range(2)]
        names = EYES
    else:
        places = np.array([[20, 20, 110, 140], [180, 20, 110, 140]])
        names = ["face_x", "face_y", "face_width", "face_height"]
    table = pd.DataFrame([*places, places[0] + 2, places[1]], columns=names).assign(
        path=[tmp_path / "team.png"] * 3 + [tmp_path / "copy.jpg"], subject=list("abab")
    )
    faces = distlbp.ingest(table, tmp_path / "faces.zarr")
    assert pd.factorize(faces["original"].to_numpy().astype(object))[0].tolist() == [0, 1, 0, 1]
    found = distlbp.audit(faces)
    assert [len(found[kind]) for kind in ("conflicts", "duplicates", "near_duplicates")] == [
        0,
        1,
        1,
    ]
    model = distlbp.train(faces.isel(sample=[0]), tmp_path / "model.zarr", "lbp-chi2")
    features = distlbp.encode(model, faces, tmp_path / "features.zarr")
    assert not features["seen_image"][1]
    found = distlbp.evaluate(distlbp.similarity(features, features), intervals=False)
    assert pair_counts(found) == (0, 8)
