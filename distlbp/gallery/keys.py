"""What enrolment, removal and calibration need of an entry, without reading its metadata."""

from binascii import unhexlify
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distlbp.arrays import Array
from distlbp.fingerprints import text_digests

KEY = np.dtype([("image", "<u8"), ("subject", "<u8"), ("is_seen", "?")])
_HEX_DIGITS = 16


def keys_of(table: pd.DataFrame) -> Array:
    keys = np.zeros(len(table), KEY)
    codes, subjects = pd.factorize(table["subject"])
    keys["image"], keys["subject"] = image_keys(table), subject_keys(subjects.tolist())[codes]
    if "seen_subject" in table:
        keys["is_seen"] = table["seen_subject"] | table["seen_image"]
    return keys


def image_keys(table: pd.DataFrame) -> Array:
    return _numbers(table["digest"])


def subject_keys(subjects: Sequence[str]) -> Array:
    return _numbers(text_digests(subjects))


def entry_order(table: pd.DataFrame) -> Array:
    """The positions of the rows in the order of subject, path and digest."""
    names = ["subject", "path", "digest"]
    columns = pa.table({name: pa.array(table[name], pa.large_string()) for name in names})
    order = pc.sort_indices(columns.combine_chunks(), [(name, "ascending") for name in names])
    return np.asarray(order, np.int64)


def _numbers(digests: "Sequence[str] | pd.Series[str]") -> Array:
    whole = pa.array(digests, pa.large_string()).cast(pa.large_binary())
    starts = pc.binary_slice(whole, 0, _HEX_DIGITS).cast(pa.binary(_HEX_DIGITS))
    starts = starts.combine_chunks() if isinstance(starts, pa.ChunkedArray) else starts
    digits = starts.buffers()[1][: len(starts) * _HEX_DIGITS] if len(starts) else b""
    return np.frombuffer(unhexlify(digits), "<u8")
