"""Image files to upright pixels, grey or in colour."""

import io
import re
import struct
import threading
from contextlib import closing, suppress
from importlib import import_module

import numpy as np
from PIL import Image, ImageFile

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

#: For the caller to check before it reads a file.
MAX_IMAGE_BYTES = 512 * 2**20
MAX_IMAGE_PIXELS = 128_000_000
#: A JPEG decodes straight to grey, which takes a fraction of the memory.
MAX_JPEG_PIXELS = 210_000_000
#: The most that the warp takes.
MAX_IMAGE_SIDE = 2**18
#: How much of a file `image_format` needs.
SIGNATURE_BYTES = 16

# No decoder of another format sees a user's bytes.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG)|(?P<PPM>P[1-6]\s+[#\d])|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{13}\0)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<WEBP>RIFF.{4}WEBP)"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<AVIF>.{4}ftyp(?:.{4}){0,6}avi[fs])"
    rb"|(?P<HEIC>.{4}ftyp(?:hei[cxms]|hev[cx]|m[is]f1))",
    re.DOTALL,
)
# Not `Image.open`, whose limit on pixels is the whole process's and is below a phone's photos.
_READERS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "PPM": "Ppm",
    "GIF": "Gif",
    "BMP": "Bmp",
    "TIFF": "Tiff",
    "WEBP": "WebP",
    "JPEG2000": "Jpeg2K",
    "AVIF": "Avif",
}
_DEEP_COLOUR_FORMATS = ("PNG", "PPM", "TIFF", "JPEG2000")
_STRIP_PIXELS = 2**22
_JPEG_END = b"\xff\xd9"
#: Where a JPEG 2000 file's coded pixels begin, after any metadata.
_CODESTREAM_START = b"\xff\x4f\xff\x51"
#: A JPEG's markers of a baseline or a progressive frame, and of a scan.
_FRAMES = (0xFFC0, 0xFFC2)
_SCAN = 0xFFDA
#: Those of JFIF, tables, restart intervals and comments, none of which changes how it is shown.
_PLAIN_SEGMENTS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)
_ORIENTATION_TAG = 0x0112
_PHOTOMETRIC_TAG = 0x0106
#: For each EXIF orientation: whether to mirror, and then how many quarter turns to make.
_UPRIGHT = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}
_pixel_limit_lock = threading.Lock()


class UnreadableImageError(DistlbpError):
    """An image cannot be decoded. The message is a short reason; the caller names the file."""


def image_format(start: bytes) -> str | None:
    """The format of a file that starts with these bytes, if it is one that we decode."""
    match = _SIGNATURES.match(start)
    return match.lastgroup if match else None


def decode_image(data: bytes, colour: bool = False) -> Array:
    """Decode a whole image file to upright grey pixels: uint8, (height, width).

    Colour becomes ITU-R 601 luma, alpha is ignored, and of several frames the first is taken.
    With `colour`, a file that has colours gives RGB instead: uint8, (height, width, 3).
    """
    if not data:
        raise UnreadableImageError("the file is empty")
    name = image_format(data)
    if name is None:
        raise UnreadableImageError(
            "not a JPEG, PNG, PGM/PPM, GIF, BMP, TIFF, WebP, JPEG 2000, AVIF or HEIC image"
        )
    try:
        pixels = _decode_heic(data, colour) if name == "HEIC" else _decode(data, name, colour)
        return np.ascontiguousarray(pixels)
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"more than {MAX_IMAGE_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise many types on damaged data.
        reason = " ".join(str(error).split())
        raise UnreadableImageError(f"truncated or damaged {name} ({reason})") from error


def grey_image(pixels: Array) -> Array:
    """What `decode_image` gives for a lossless file of these pixels, (height, width[, colours])."""
    if pixels.ndim == 2 and pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    pixels = np.atleast_3d(pixels)
    pixels = np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] > 1 else pixels[..., 0])
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        pixels = pixels.astype(np.uint16, copy=False)
        if pixels.ndim == 2:
            return _eight_bits(pixels)
        grey = grey_image((pixels >> 8).astype(np.uint8))
        return _eight_bits(_luma(pixels)) if _is_dark(grey) and not _is_widened(pixels) else grey
    pixels = _levels(pixels)
    return pixels if pixels.ndim == 2 else _grey(Image.fromarray(pixels))


def colour_image(pixels: Array) -> Array:
    """As `grey_image`, but for `decode_image` with `colour`."""
    if pixels.ndim == 2 or pixels.shape[2] == 1:
        return grey_image(pixels)
    pixels = np.ascontiguousarray(pixels[..., :3])
    if pixels.dtype.kind != "u" or pixels.itemsize != 2:
        return _levels(pixels)
    pixels = pixels.astype(np.uint16, copy=False)
    top_bytes = (pixels >> 8).astype(np.uint8)
    return _eight_bits(pixels) if _is_dark(grey_image(top_bytes)) else top_bytes


def _levels(pixels: Array) -> Array:
    from distlbp.faces import grey_levels  # It loads numba, which listing a folder must not.

    try:
        return grey_levels(pixels)
    except DistlbpError as error:
        raise UnreadableImageError(str(error)) from None


class _Stream(io.BytesIO):
    """Can refuse to be read past its end, where Pillow would pad the image with grey."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.length = len(data)
        self.is_strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        if self.is_strict and self.tell() >= self.length:
            raise UnreadableImageError("truncated")
        return super().read(size)


def _read_header(stream: _Stream, name: str) -> ImageFile.ImageFile:
    """Pillow's image of the file, with no pixels decoded yet."""
    plugin = import_module(f"PIL.{_READERS[name]}ImagePlugin")
    reader: type[ImageFile.ImageFile] = getattr(plugin, f"{_READERS[name]}ImageFile")
    if name != "JPEG":
        return reader(stream)
    # Pillow's JPEG reader applies the process-wide limit on pixels, which is below a phone's
    # photos. Ours replaces it while the header is read.
    with _pixel_limit_lock:
        process_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS
        try:
            return reader(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = process_limit


def _decode(data: bytes, name: str, colour: bool) -> Array:
    if name == "JPEG" and not colour:
        with suppress(OSError, ValueError, struct.error):  # The reader below says what is wrong.
            size = _plain_jpeg_size(data)
            if size:
                return np.array(Image.frombytes("L", size, data, "jpeg", "L", ""))
    stream = _Stream(data)
    with closing(_read_header(stream, name)) as image:
        _check_size(*image.size, MAX_JPEG_PIXELS if name == "JPEG" else MAX_IMAGE_PIXELS)
        if name == "JPEG":
            _check_end_marker(data, name, pixels_start=stream.tell())
        elif name == "JPEG2000":
            _check_end_marker(data, name, pixels_start=data.find(_CODESTREAM_START))
        if name == "JPEG" and not colour:
            image.draft("L", None)  # The file holds luma already: skip the colour planes.
        # Another library in this process may have told Pillow to accept truncated files.
        # JPEG 2000's decoder reads to the end of whole files too.
        stream.is_strict = ImageFile.LOAD_TRUNCATED_IMAGES and name != "JPEG2000"
        image.load()
        is_mirrored, turns = _UPRIGHT.get(_orientation(image), (0, 0))
        has_colours = image.mode == "P" or Image.getmodebase(image.mode) == "RGB"
        pixels = _converted(image, "RGB") if colour and has_colours else _grey(image)
        may_be_deep = name in _DEEP_COLOUR_FORMATS and image.mode in ("RGB", "RGBA")
    if may_be_deep and _is_dark(grey_image(pixels)):
        pixels = _with_low_bytes(pixels, data)
    return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, turns)


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The width and height of a small, whole JPEG without metadata, which needs only the decoder.

    Pillow's reader would take longer over the header than the decoder does over the pixels.
    """
    at = 2  # After the marker that starts the file.
    marker = 0
    size = None
    while marker != _SCAN:
        marker, length = struct.unpack_from(">HH", data, at)
        if marker in _FRAMES:
            bits, height, width, planes = struct.unpack_from(">BHHB", data, at + 4)
            if size or bits != 8 or planes not in (1, 3) or not 0 < width * height <= _STRIP_PIXELS:
                return None
            size = width, height
        elif marker != _SCAN and marker not in _PLAIN_SEGMENTS:
            return None
        at += 2 + length
    return size if data.rfind(_JPEG_END, at) >= 0 else None


def _decode_heic(data: bytes, colour: bool) -> Array:
    try:
        import pillow_heif
    except ImportError:
        raise UnreadableImageError("a HEIC image; install distlbp's extra `heic`") from None
    image = pillow_heif.open_heif(data)  # Upright and 8-bit, and not yet decoded.
    width, height = image.size
    _check_size(width, height, MAX_IMAGE_PIXELS)
    # An unfinished download, padded. Coded pixels hold no run of zeros, though EXIF data may.
    if data.endswith(bytes(64 + len(image.info.get("exif") or b""))):
        raise UnreadableImageError("truncated HEIC")
    pixels = np.atleast_3d(np.asarray(image))
    return pixels[..., :3] if colour and pixels.shape[2] >= 3 else _luma(pixels)


def _check_size(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise UnreadableImageError(f"{width:,} × {height:,} is more than {most:,} pixels")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise UnreadableImageError(f"{width:,} × {height:,} is more than {MAX_IMAGE_SIDE:,} a side")


def _check_end_marker(data: bytes, name: str, pixels_start: int) -> None:
    """Refuse an unfinished download that is padded with zeros, which decode without complaint."""
    if data.rfind(_JPEG_END, pixels_start) < 0:
        raise UnreadableImageError(f"truncated {name}")


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, TypeError, ValueError):
        return 1  # Viewers, too, show a picture with damaged EXIF data as it is stored.


def _grey(image: Image.Image) -> Array:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow inverts only the shallow TIFFs that say so.
        tags = getattr(image, "tag_v2", {})
        return _eight_bits(np.asarray(image), tags.get(_PHOTOMETRIC_TAG) == 0)
    if image.mode == "L" and image.width * image.height <= _STRIP_PIXELS:
        return np.array(image)
    return _converted(image, "L")


def _converted(image: Image.Image, mode: str) -> Array:
    """The pixels in Pillow's mode ``L`` or ``RGB``."""
    image.info.pop("transparency", None)
    # In strips, since Pillow would copy the whole image three times on its way to an array.
    channels = (3,) if mode == "RGB" else ()
    pixels = np.empty((image.height, image.width, *channels), np.uint8)
    rows = 1 + _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        is_lightness = image.mode == "LAB" and mode == "L"
        pixels[top : top + rows] = strip.getchannel("L") if is_lightness else strip.convert(mode)
    return pixels


def _with_low_bytes(top_bytes: Array, data: bytes) -> Array:
    """Of 16-bit colour Pillow keeps the top byte, which is nearly black if few bits are used."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype != np.uint16 or _is_widened(pixels):
        return top_bytes
    rgb = np.ascontiguousarray(pixels[..., 2::-1])
    return _eight_bits(rgb if top_bytes.ndim == 3 else _luma(rgb))


def _is_dark(grey: Array) -> bool:
    return _extremes(grey)[1] < 2**6


def _luma(pixels: Array) -> Array:
    """Of grey or RGB pixels, with or without alpha."""
    import cv2

    pixels = np.atleast_3d(pixels)
    return pixels[..., 0] if pixels.shape[2] < 3 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _eight_bits(pixels: Array, white_is_zero: bool = False) -> Array:
    """Scale deep pixels down, where Pillow would clip them."""
    if pixels.dtype.kind == "u":
        pixels = pixels.astype(np.uint16, copy=False)
    else:
        pixels = _sixteen_bits(pixels.astype(np.float32), is_whole=pixels.dtype.kind == "i")
    if white_is_zero:
        white = 2 ** _depth(pixels) - 1
        pixels = white - np.minimum(pixels, white)
    scaled: Array = np.minimum(pixels >> (_depth(pixels) - 8), 255).astype(np.uint8)
    return scaled


def _sixteen_bits(pixels: Array, is_whole: bool) -> Array:
    low, high = _extremes(pixels)
    # Resampling and the subtraction of a dark frame overshoot a little, at either end.
    if np.isnan(pixels).any() or low < -high / 10 or high > 0xFFFF:
        raise UnreadableImageError(
            f"pixel values run from {pixels.min():g} to {pixels.max():g}, outside 0 to 65,535"
        )
    if high < 32 and not is_whole:  # White is at or near 1.
        pixels = pixels.clip(0, max(high, 1)) * (255 / max(high, 1))
    whole: Array = np.rint(pixels.clip(0, 0xFFFF)).astype(np.uint16)
    return whole


def _depth(pixels: Array) -> int:
    """Sensors put 8 to 14 bits in 16-bit files, whose top byte would be nearly black."""
    if _is_widened(pixels):
        return 16
    high = _extremes(pixels)[1]
    return next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)


def _is_widened(pixels: Array) -> bool:
    """Whether 16-bit pixels are 8-bit ones that were scaled up."""
    return not (pixels % 257).any() or not (pixels % 256).any()


def _extremes(pixels: Array) -> tuple[float, float]:
    """The least and greatest values, leaving out hot and dead pixels, specks and lines."""
    import cv2

    smooth = cv2.medianBlur(pixels, 5)
    return float(smooth.min()), float(smooth.max())
