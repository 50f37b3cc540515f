"""Chunks of text, exactly as Zarr's `vlen-utf8` and `crc32c` codecs write them.

xarray and Zarr copy an array several times on its way, and for text each copy is as slow as this.
"""

from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numcodecs import VLenUTF8

from distlbp.arrays import Array

_WORD = 4
_AT_ONCE = 2**15


def encoded(texts: Array) -> bytes:
    """The number of texts, each one's length and bytes, and the checksum."""
    parts = [len(texts).to_bytes(_WORD, "little")]
    parts += [_joined(texts[start : start + _AT_ONCE]) for start in range(0, len(texts), _AT_ONCE)]
    crc: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    for part in parts:
        crc.update(part)
    return b"".join([*parts, crc.digest()[::-1]])


def _joined(texts: Array) -> bytes:
    values = pa.array(texts, pa.large_string()).cast(kind := pa.large_binary())
    lengths = pc.binary_length(values).cast(pa.int32()).view(pa.binary(_WORD)).cast(kind)
    joined = pc.binary_join_element_wise(lengths, values, pa.scalar(b"", kind))
    return bytes(joined.buffers()[2][: pc.sum(pc.binary_length(joined)).as_py()])


def decoded(chunk: bytes) -> Array:
    return np.asarray(VLenUTF8().decode(memoryview(chunk)[:-_WORD]), np.dtypes.StringDType())
