"""Reading a picture once, for both its digest and its pixels."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import digest, fingerprint
from distlbp.formats.images import MAX_IMAGE_BYTES, UnreadableImageError, decode_image, grey_image
from distlbp.locations import Location

#: A file's location, or pixels.
Picture: TypeAlias = str | Array
#: A file's bytes, or pixels, or why there are none.
Content: TypeAlias = bytes | Array | UnreadableImageError

_AHEAD_BYTES = 2**20


def read_picture(picture: Picture, expected: str | None = None) -> tuple[Content, str]:
    """The content and its digest, since a replaced file may keep its size and its time.

    A picture that differs from an `expected` digest would be stored under the wrong fingerprint.
    """
    content: Content
    if isinstance(picture, str):
        try:
            found = digest(content := _read_file(picture))
        except UnreadableImageError as error:
            content, found = error, str(error)
    else:
        found = fingerprint(content := np.ascontiguousarray(picture))
    if expected not in (None, found):
        name = picture if isinstance(picture, str) else "The stack"
        raise DistlbpError(f"{name} changed while it was being read. Run the same command again.")
    return content, found


def grey_pixels(picture: Picture | Content) -> Array:
    content = _read_file(picture) if isinstance(picture, str) else picture
    if isinstance(content, UnreadableImageError):
        raise content
    return decode_image(content) if isinstance(content, bytes) else grey_image(content)


def read_decoded(
    pictures: Iterable[Picture], expected: Iterable[str | None]
) -> Iterator[tuple[Content, str]]:
    """As `read_picture` for each, with files decoded.

    Small files are read in runs and then decoded in runs, which keeps each step's code in the
    processor's caches and saves a third of the time.
    """
    read = _ahead(map(read_picture, pictures, expected))
    return _ahead((_decoded(content), found) for content, found in read)


def _decoded(content: Content) -> Content:
    try:
        return decode_image(content) if isinstance(content, bytes) else content
    except UnreadableImageError as error:
        return error.with_traceback(None)


def _ahead(items: Iterator[tuple[Content, str]]) -> Iterator[tuple[Content, str]]:
    run, size = [], 0
    for item in items:
        run.append(item)
        size += len(item[0]) if isinstance(item[0], bytes) else getattr(item[0], "nbytes", 0)
        if size >= _AHEAD_BYTES:
            yield from run
            run, size = [], 0
    yield from run


def _read_file(file: str) -> bytes:
    try:
        location = Location(file)
        if not location.is_local:
            _check_size(location.size())
            return location.read()
        with open(file, "rb", buffering=0) as stream:
            _check_size(os.fstat(stream.fileno()).st_size)
            return stream.read()
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"larger than {MAX_IMAGE_BYTES // 2**20} MiB")
