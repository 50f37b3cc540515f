import io
import struct
import sys
import zlib
from contextlib import suppress

import cv2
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


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".ppm", ".jp2"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_colour_keeps_its_low_bits(suffix, bits):
    colour = np.stack([FACE, FACE // 2 + 100, FACE[::-1] // 4], axis=2)
    deep = colour[..., ::-1].astype(np.uint16) << bits - 8 | (bits > 8)
    data = cv2.imencode(suffix, deep, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1].tobytes()
    assert np.abs(decode_image(data) - colour @ [0.299, 0.587, 0.114]).max() < 1.5


def test_dark_colour_stays_dark():
    dark = np.repeat(FACE[..., None] // 8, 3, axis=2)
    for pixels in (dark, dark.astype(np.uint16) * 257):
        data = cv2.imencode(".png", pixels)[1].tobytes()
        np.testing.assert_array_equal(decode_image(data), FACE // 8)


@pytest.mark.parametrize("hot", [np.s_[7, 9], np.s_[7:10, 9:12], np.s_[:, 9]])
@pytest.mark.parametrize(
    "deep",
    [FACE.astype(np.uint16) * 4, FACE / np.float32(255), np.dstack([FACE * np.uint16(4)] * 3)],
    ids=["10-bit", "float", "colour"],
)
def test_hot_pixels_do_not_set_the_scale(deep, hot):
    deep, expected = deep.copy(), FACE.copy()
    deep[hot], expected[hot] = 65535, 255
    data = cv2.imencode(".tiff", deep)[1].tobytes()
    np.testing.assert_array_equal(decode_image(data), expected)


@pytest.mark.parametrize(("low", "high"), [(0, 1.02), (-0.03, 1.03), (0, 4)])
def test_floats_that_overshoot_keep_their_shades(low, high):
    shades = np.repeat(np.linspace(low, high, 64, dtype=np.float32), 4) * np.ones((16, 1), "f4")
    expected = shades.clip(0) * 255 / high
    assert np.abs(decode_image(saved(shades, "TIFF")) - expected).max() <= 0.51


@pytest.mark.parametrize("pixels", [FACE - np.float32(128), FACE * np.float32(np.nan)])
def test_values_that_are_no_shades_are_refused(pixels):
    with pytest.raises(UnreadableImageError, match="outside 0 to 65,535"):
        decode_image(saved(pixels, "TIFF"))


@pytest.mark.parametrize(
    "negative",
    [
        255 - FACE,
        65535 - FACE * np.uint16(257),
        65535 - FACE * np.uint16(4),
        1023 - FACE * np.uint16(4),
        1 - FACE / np.float32(255),
    ],
)
def test_white_is_zero(negative):
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    data = saved(negative, "TIFF").replace(black_is_zero, white_is_zero)
    np.testing.assert_array_equal(decode_image(data), FACE)


def heic(image, **options):
    stream = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(image).save(stream, quality=95, **options)
    return stream.getvalue()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, 3)])
def test_heic_is_read_upright(mode, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = heic(Image.fromarray(FACE).convert(mode), exif=exif.tobytes())
    assert np.abs(decode_image(data).astype(int) - np.rot90(FACE, turns)).max() <= 4


@pytest.mark.parametrize("padding", [0, 500])
def test_truncated_heic_is_refused(rng, padding):
    data = heic(Image.fromarray(rng.integers(0, 256, (64, 64), np.uint8)))
    with pytest.raises(UnreadableImageError, match=r"truncated .*HEIC"):
        decode_image(data[:-500] + bytes(padding))


def test_heic_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match="install distlbp's extra `heic`"):
        decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.slow
@pytest.mark.parametrize("size", [(12_000, 9_000), (16_320, 12_240)])
def test_a_phones_largest_photos_are_read(size):
    photo = Image.new("L", size, 90)
    photo.paste(Image.fromarray(FACE), (size[0] - 32, size[1] - 40))
    grey = decode_image(saved(photo, "JPEG", quality=95))
    assert grey.shape == size[::-1]
    assert np.abs(grey[-40:, -32:].astype(int) - FACE).max() <= 4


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


def test_pillows_limit_on_pixels_neither_applies_to_a_jpeg_nor_changes(monkeypatch):
    data = saved(FACE, "JPEG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", FACE.size // 4)
    assert decode_image(data, colour=True).shape == FACE.shape
    assert FACE.size // 4 == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("name", ["JPEG", "JPEG2000"])
def test_a_jpeg_padded_with_zeros_is_refused(rng, name):
    data = saved(rng.integers(0, 256, (64, 64), np.uint8), name)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[:1000] + bytes(50_000))


@pytest.mark.parametrize("side", [11_400, 60_000])
def test_huge_images_are_refused_from_their_header(side):
    data = saved(FACE)
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UnreadableImageError, match="more than 128,000,000 pixels"):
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


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("shape", [(37, 45), (37, 45, 3)])
def test_a_jpeg_has_the_same_pixels_with_and_without_metadata(rng, shape, progressive):
    pixels, exif = rng.integers(0, 256, shape, np.uint8), Image.Exif()
    exif[0x0112] = 1
    plain, tagged = (saved(pixels, "JPEG", progressive=progressive, exif=e) for e in (b"", exif))
    np.testing.assert_array_equal(decode_image(plain), decode_image(tagged))


def test_an_image_too_long_for_the_warp_is_refused():
    with pytest.raises(UnreadableImageError, match="262,144 a side"):
        decode_image(saved(np.zeros((1, 2**18 + 1), np.uint8)))
