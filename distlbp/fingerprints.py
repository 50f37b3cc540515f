"""Fingerprints of all that a result depends on."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

_HEX_DIGITS = 32


def digest(*parts: bytes | memoryview) -> str:
    """128 bits of SHA-256, in hexadecimal."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:_HEX_DIGITS]


def fingerprint(*parts: Any) -> str:
    """A digest of JSON values, numeric arrays and tables, nested in any way."""
    return digest(json.dumps(parts, sort_keys=True, default=_summarise).encode())


def digests(items: Iterable[bytes]) -> list[str]:
    """The `digest` of each item, without a call of ours for each of millions."""
    sha256 = hashlib.sha256
    return [sha256(item).hexdigest()[:_HEX_DIGITS] for item in items]


def text_digests(texts: Iterable[str]) -> list[str]:
    return digests(map(str.encode, texts))


def _summarise(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return [[name, value[name]] for name in value.columns]
    if isinstance(value, pd.Series):
        return value.to_numpy() if value.dtype.kind in "biuf" else value.astype(str).tolist()
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, digest(value.tobytes())]
    raise TypeError(f"Cannot fingerprint {type(value).__name__}")
