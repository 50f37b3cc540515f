import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from distlbp.formats.images import UnreadableImageError, decode_image

pytestmark = pytest.mark.filterwarnings("error")

FACE = (np.add.outer(np.arange(40) * 3, np.arange(32) * 4) + 5).astype(np.uint8)
FORMATS = ["JPEG", "PNG", "PPM", "GIF", "BMP", "TIFF", "WEBP", "JPEG2000", "AVIF"]


def saved(image, name="PNG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        stream, name, **options
    )
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[("PNG", mode) for mode in ("L", "LA", "P", "RGB", "RGBA")],
        *[(name, "L") for name in ("PPM", "GIF", "BMP", "TIFF", "JPEG2000")],
        *[("TIFF", mode) for mode in ("CMYK", "F", "I")],
        ("PNG", "I;16"),
        ("PPM", "RGB"),
    ],
)
def test_lossless_forms_give_the_same_face(name, mode):
    data = saved(Image.fromarray(FACE).convert(mode), name)
    np.testing.assert_array_equal(decode_image(data), FACE, strict=True)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("JPEG", "L"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("AVIF", "RGB")],
)
def test_lossy_forms_give_nearly_the_same_face(name, mode):
    data = saved(Image.fromarray(FACE).convert(mode), name, quality=98)
    assert np.abs(decode_image(data).astype(int) - FACE).max() <= 4


@pytest.mark.parametrize("name", ["PNG", "PPM", "TIFF"])
@pytest.mark.parametrize(
    ("face", "factor"), [(FACE, 257), (FACE // 8, 257), (FACE, 256), (FACE, 17)]
)
def test_deep_pixels_are_scaled_not_clipped(name, face, factor):
    deep = face.astype(np.uint16) * 16 + 3 if factor == 17 else face.astype(np.uint16) * factor
    np.testing.assert_array_equal(decode_image(saved(deep, name)), face)


def test_a_shuffled_palette_with_transparency(rng):
    order = rng.permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[FACE])
    image.putpalette(np.repeat(order, 3).tobytes())
    np.testing.assert_array_equal(decode_image(saved(image, transparency=bytes(range(256)))), FACE)


def test_colour_becomes_luma():
    colour = np.broadcast_to(np.array([200, 100, 50], np.uint8), (16, 16, 3))
    for name in ("PNG", "JPEG"):
        assert decode_image(saved(colour, name))[8, 8] == pytest.approx(124, abs=1)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(FACE, name, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("L")
    assert expected.size == ((40, 32) if orientation > 4 else (32, 40))
    np.testing.assert_array_equal(decode_image(data), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_truncated_files_are_refused(monkeypatch, rng, name, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = saved(rng.integers(0, 256, (64, 64), np.uint8), name)
    assert decode_image(data).shape == (64, 64)
    for length in (0, 20, len(data) // 2, len(data) - 60):
        with pytest.raises(UnreadableImageError):
            decode_image(data[:length])


def test_a_jpeg_padded_with_zeros_is_refused(rng):
    data = saved(rng.integers(0, 256, (64, 64), np.uint8), "JPEG")
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[:1000] + bytes(50_000))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_huge_images_are_refused_from_their_header(side):
    data = saved(FACE)
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UnreadableImageError, match="more than 80,000,000 pixels"):
        decode_image(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])


def test_postscript_is_not_an_image():
    with pytest.raises(UnreadableImageError, match="not a JPEG"):
        decode_image(saved(FACE, "EPS"))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(FORMATS[:7]), st.integers(0, 250), st.integers(0, 255))
def test_a_changed_byte_decodes_or_is_refused(name, position, value):
    data = bytearray(saved(FACE, name))
    data[position % len(data)] = value
    with suppress(UnreadableImageError):
        image = decode_image(bytes(data))
        assert (image.ndim, image.dtype) == (2, np.uint8)
