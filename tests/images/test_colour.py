"""Colour faces: what is kept, that grey methods do not notice, and colour codes and methods."""

import io
import shutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import QUICK_BOOST, counting_tasks, read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DamagedStoreError, DistlbpError
from distlbp.faces import resize_nearest
from distlbp.formats.images import colour_image, decode_image
from distlbp.stores.samples import face_block


def tinted(grey, tint):
    return (grey[..., None] * np.array(tint) / 255).astype(np.uint8)


@pytest.fixture(scope="module")
def photos(drawn, tmp_path_factory):
    """The manifest of twelve drawn faces as colour JPEGs."""
    folder = tmp_path_factory.mktemp("colour")
    table = read_manifest(drawn).iloc[::6].copy()
    for row, path in table["path"].items():
        rgb = tinted(np.asarray(Image.open(path)), [255, 120 + row, 200 - row])
        table.loc[row, "path"] = str(folder / f"{row}.jpg")
        Image.fromarray(rgb).save(table.loc[row, "path"])
    return save_manifest(table, folder)


@pytest.fixture(scope="module")
def store(photos):
    distlbp.ingest(photos, photos.parent / "faces.zarr", colour=True, chunk_faces=5)
    return photos.parent / "faces.zarr"


def labelled(pixels):
    subjects = ("sample", np.arange(len(pixels)))
    return xr.DataArray(pixels, {"subject": subjects}, ("sample", "y", "x", "c")[: pixels.ndim])


@pytest.mark.parametrize("noise", [0, 5])
def test_colour_adds_to_the_grey_faces_and_changes_nothing(photos, noise, tmp_path):
    grey = distlbp.ingest(photos, tmp_path / "grey", noise=noise)
    colour = distlbp.ingest(photos, tmp_path / "colour", noise=noise, colour=True, chunk_faces=5)
    xr.testing.assert_equal(colour.drop_vars(["colour_image", "colour_checksum"]), grey)
    xr.testing.assert_equal(distlbp.ingest(photos, noise=noise, colour=True), colour)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "colour"), colour)
    assert (grey.attrs["format_version"], colour.attrs["format_version"]) == (1, 2)

    rgb = colour["colour_image"].to_numpy()
    as_grey_crops = face_block(colour, colour=True).in_colour().images
    gaps = as_grey_crops @ [0.299, 0.587, 0.114] - grey["image"].to_numpy()
    assert np.abs(gaps[:, 32:-32, 32:-32]).mean() < 1.5 + noise
    assert rgb[..., 0].mean() > 1.2 * rgb[..., 1].mean()

    model = distlbp.train(grey, tmp_path / "model", "lbp-chi2", {"grid": 2})
    features = [distlbp.encode(model, each, tmp_path / "features") for each in (grey, colour)]
    xr.testing.assert_identical(*features)


def test_only_damaged_colour_chunks_are_cut_again(photos, store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "faces.zarr")
    (copy / "colour_image/c/1/0/0/0").write_bytes(b"damaged")
    with pytest.raises(DamagedStoreError):
        distlbp.open_dataset(copy)["colour_image"].load()
    with counting_tasks() as tasks:
        repaired = distlbp.ingest(photos, copy, colour=True)
    assert (tasks["ingest"], tasks["ingest colour"]) == (0, 1)
    xr.testing.assert_identical(repaired, distlbp.open_dataset(store))
    assert "colour_image" not in distlbp.ingest(photos, copy)
    assert not (copy / "colour_image").exists()


def test_a_failed_photo_has_a_blank_colour_crop(photos, tmp_path):
    table = read_manifest(photos).iloc[:3].copy()
    table.loc[1, "path"] = str(tmp_path / "missing.jpg")
    faces = distlbp.ingest(table, colour=True, skip_unreadable=True)
    assert faces["colour_image"].to_numpy().any(axis=(1, 2, 3)).tolist() == [True, False, True]


def test_a_picture_up_to_the_stored_size_is_kept_exactly(rng):
    for height, width in rng.integers(12, 161, (200, 2)):
        picture = rng.integers(0, 256, (height, width, 3), np.uint8)
        stored = resize_nearest(picture, (160, 160))
        np.testing.assert_array_equal(resize_nearest(stored, (height, width)), picture)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "L", "LA"])
def test_colours_are_decoded_upright_as_pillow_shows_them(mode, rng):
    image = Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    image.save(file, "JPEG" if mode == "CMYK" else "PNG", exif=exif)
    expected = Image.open(file).convert("L" if mode[0] == "L" else "RGB")
    decoded = decode_image(file.getvalue(), colour=True)
    np.testing.assert_array_equal(decoded, np.rot90(np.asarray(expected), -1))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colours_are_scaled_to_eight_bits(bits, rng):
    import cv2

    rgb = rng.integers(0, 256, (4, 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    deep = (rgb.astype(np.uint16) << (bits - 8)) + 1
    file = cv2.imencode(".png", deep[..., ::-1])[1].tobytes()
    np.testing.assert_array_equal(decode_image(file, colour=True), rgb)
    np.testing.assert_array_equal(colour_image(deep), rgb)
    np.testing.assert_array_equal(colour_image(rgb / 255), rgb)


@pytest.fixture
def means(store, tmp_path, registries):
    """A model whose rows are the means of each channel."""

    @distlbp.methods.register("means", revision=1)
    class Means(distlbp.methods.Method):
        colour = True

        def extract(self, learnt, faces):
            assert faces.images.shape[3:] == (3,)
            return faces.view((8, 8), self.preprocess).mean(axis=(1, 2))

    return distlbp.train(store, tmp_path / "means.zarr", "means")


def test_a_colour_method_gets_colour_from_any_source(means, photos, store):
    expected = distlbp.encode(means, store)["feature"].to_numpy()
    assert (expected[:, 0] > expected[:, 1]).all()
    faces = distlbp.open_dataset(store)
    for source in (photos, faces.compute(), distlbp.ingest(photos, colour=True)):
        np.testing.assert_array_equal(distlbp.encode(means, source)["feature"], expected)
    some = distlbp.encode(means, faces.isel(sample=[7, 2]))
    np.testing.assert_array_equal(some["feature"], expected[[7, 2]])


def test_a_colour_method_refuses_faces_whose_colour_is_lost_or_stale(means, photos, store):
    grey = distlbp.ingest(photos)
    for faces in (grey, grey.compute()):
        with pytest.raises(DistlbpError, match="ingested without it"):
            distlbp.encode(means, faces)
    faces = distlbp.open_dataset(store)
    is_shown = faces["y"] < 120
    masked = faces.assign(image=faces["image"].where(is_shown, 0))
    with pytest.raises(DistlbpError, match="`colour_image` was not"):
        distlbp.encode(means, masked)
    assert "colour_checksum" not in distlbp.ingest(masked)
    masked["colour_image"] = faces["colour_image"].where(is_shown, 0)
    assert (distlbp.encode(means, masked)["original"] == faces["original"]).all()


def test_a_change_of_colour_alone_is_encoded_again(means, store, tmp_path):
    faces = distlbp.open_dataset(store)
    before = distlbp.encode(means, faces, tmp_path / "features")["feature"].to_numpy()
    swapped = faces.assign(colour_image=faces["colour_image"][..., ::-1])
    distlbp.ingest(faces, tmp_path / "changed", colour=True)
    for source in (swapped, distlbp.ingest(swapped, tmp_path / "changed", colour=True)):
        after = distlbp.encode(means, source, tmp_path / "features")["feature"].to_numpy()
        np.testing.assert_array_equal(after[:, :3], before[:, 2::-1])


@pytest.fixture
def redness(registries):
    @distlbp.codes.register("redness", bins=256, colour=True)
    def code(images, scale):
        return distlbp.codes.lbp(images[..., 0] // 2 + 127 - images[..., 1] // 2, scale)

    return code


def test_a_colour_code_codes_any_stack(redness, rng):
    rgb = rng.integers(0, 256, (4, 20, 16, 3), np.uint8)
    for stack in (rgb, da.from_array(rgb, 2), labelled(rgb)):
        np.testing.assert_array_equal(distlbp.codes.apply("redness", stack, 2), redness(rgb, 2))
    with pytest.raises(DistlbpError, match="takes RGB images"):
        distlbp.codes.apply("redness", rgb[..., 0], 2)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lbp-chi2", {"grid": 2, "preprocess": "equalize"}),
        ("cbp-lpp", {"grid": 2}),
        pytest.param("lbp-boost", QUICK_BOOST, marks=pytest.mark.slow),
        pytest.param(
            "highdim-lbp",
            {"radii": 2, "cell_sides": 8, "patches": 2, "components": 8, "normalize": "s"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_methods_learn_and_encode_with_a_colour_code(method, settings, redness, photos, tmp_path):
    table = read_manifest(photos).assign(subject=np.arange(12) // 2, split="train")
    faces = distlbp.ingest(table, colour=True)
    model = distlbp.train(faces, tmp_path / "model", method, settings | {"code": "redness"})
    features = distlbp.encode(model, faces)["feature"]
    swapped = faces.assign(colour_image=faces["colour_image"][..., ::-1])
    assert (features != distlbp.encode(model, swapped)["feature"]).any("element").all()
