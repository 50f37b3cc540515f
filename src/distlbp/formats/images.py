"""Image files to upright grey pixels."""

import io
import re

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

#: For the caller to check before it reads a file.
MAX_IMAGE_BYTES = 512 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
#: How much of a file `image_format` needs.
SIGNATURE_BYTES = 16

# Groups are named as Pillow names the formats. No other decoder sees a user's bytes.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG)|(?P<PPM>P[1-6]\s+[#\d])|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{13}\0)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<WEBP>RIFF.{4}WEBP)"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<AVIF>.{4}ftypavi[fs])",
    re.DOTALL,
)
_JPEG_END = b"\xff\xd9"
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(DistlbpError):
    """An image cannot be decoded. The message is a short reason; the caller names the file."""


def image_format(start: bytes) -> str | None:
    """The format of a file that starts with these bytes, if it is one that we decode."""
    match = _SIGNATURES.match(start)
    return match.lastgroup if match else None


def decode_image(data: bytes) -> Array:
    """Decode a whole image file to upright grey pixels: uint8, (height, width).

    Colour becomes ITU-R 601 luma, alpha is ignored, and of several frames the first is taken.
    """
    if not data:
        raise UnreadableImageError("the file is empty")
    name = image_format(data)
    if name is None:
        raise UnreadableImageError(
            "not a JPEG, PNG, PGM/PPM, GIF, BMP, TIFF, WebP, JPEG 2000 or AVIF image"
        )
    try:
        return _decode(data, name)
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"more than {MAX_IMAGE_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"truncated or damaged {name} header") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        raise UnreadableImageError(f"truncated or damaged {name} ({error})") from error


class _Stream(io.BytesIO):
    """Can refuse to be read past its end, where Pillow would pad the image with grey."""

    is_strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_strict and size and not data:
            raise UnreadableImageError("truncated")
        return data


def _decode(data: bytes, name: str) -> Array:
    stream = _Stream(data)
    with Image.open(stream, formats=[name]) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise UnreadableImageError(
                f"{image.width:,} × {image.height:,} is more than {MAX_IMAGE_PIXELS:,} pixels"
            )
        # An unfinished download may be padded with zeros, which decode without complaint.
        if name.startswith("JPEG") and data.rfind(_JPEG_END, stream.tell()) < 0:
            raise UnreadableImageError(f"truncated {name}")
        if name == "JPEG":
            image.draft("L", None)  # The file holds luma already: skip the colour planes.
        # Another library in this process may have told Pillow to accept truncated files.
        # JPEG 2000's decoder reads to the end of whole files too.
        stream.is_strict = ImageFile.LOAD_TRUNCATED_IMAGES and name != "JPEG2000"
        image.load()
        grey = _grey(image)
        turn = _UPRIGHT.get(_orientation(image))
        return np.array(grey if turn is None else grey.transpose(turn))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, TypeError, ValueError):
        return 1  # Viewers, too, show a picture with damaged EXIF data as it is stored.


def _grey(image: Image.Image) -> Image.Image:
    if image.mode == "L":
        return image
    if image.mode == "LAB":
        return image.getchannel("L")
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_eight_bits(np.asarray(image)))
    image.info.pop("transparency", None)
    return image.convert("L")


def _eight_bits(pixels: Array) -> Array:
    """Scale deep pixels down, where Pillow would clip them."""
    low, high = pixels.min(), pixels.max()
    if not (low >= 0 and high <= 0xFFFF):
        raise UnreadableImageError(f"pixel values run from {low} to {high}, outside 0 to 65,535")
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels * 255 if high <= 1 else pixels).astype(np.uint16)
    # Sensors put 8 to 14 bits in 16-bit files, whose top byte would be nearly black.
    is_widened = not (pixels % 257).any() or not (pixels % 256).any()
    depth = 16 if is_widened else next(b for b in (8, 10, 12, 14, 16) if pixels.max() < 2**b)
    return (pixels >> (depth - 8)).astype(np.uint8)
