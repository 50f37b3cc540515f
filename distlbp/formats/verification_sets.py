"""insightface's ``.bin``: a pickle of encoded images and flags, read without running any of it."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.files import reading
from distlbp.formats.links import linked_groups
from distlbp.locations import Location

MAX_BYTES = 2**31
_NAMES = {
    "_codecs": ("encode",),
    **dict.fromkeys(("builtins", "__builtin__"), ("bytes", "bytearray")),
    "numpy": ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"),
}


def is_verification_set(location: Location) -> bool:
    return location.name.lower().endswith(".bin")


@dataclass(frozen=True, eq=False)
class VerificationSet:
    """Images 2k and 2k + 1 form pair k. They are named by their numbers."""

    images: dict[str, bytes]
    genuine: Array

    @classmethod
    def read(cls, location: Location) -> "VerificationSet":
        from distlbp.formats.images import image_format

        with reading(location, seeks=False) as stream:
            data = stream.read() if location.size() <= MAX_BYTES else None
        if data is None:
            raise DistlbpError(f"{location} is larger than the limit of {MAX_BYTES:,} bytes.")
        try:
            images, genuine = _contents(data)
        except Exception as error:  # Unpickling raises many types on damaged data.
            raise DistlbpError(
                f"{location} is not a pickle of encoded images and a flag for each pair of them, "
                f"as insightface's .bin files are: {str(error)[:200]}."
            ) from error
        kinds = [(image_format(image) or "").lower().replace("jpeg", "jpg") for image in images]
        if not any(kinds):
            raise DistlbpError(f"The images in {location} are not encoded, as JPEG or PNG are.")
        names = [f"{number:05}.{kind or 'jpg'}" for number, kind in enumerate(kinds)]
        return cls(dict(zip(names, images, strict=True)), genuine)

    def subjects(self) -> list[str]:
        """A name for each image, shared by genuine pairs and by equal images."""
        rows = np.arange(len(self.images))
        codes = pd.factorize(np.array(list(self.images.values()), object))[0]
        firsts = np.unique(codes, return_index=True)[1][codes]
        mates = np.where(self.genuine.repeat(2), rows ^ 1, rows)

        def groups(copies: Array) -> Array:
            return linked_groups(np.tile(rows, 2), np.r_[mates, copies], len(rows))

        # Where the flags contradict each other they still count, so equal images stay apart.
        found = groups(firsts)
        torn = found[::2][~self.genuine & (found[::2] == found[1::2])]
        return [f"s{n:05}" for n in groups(np.where(np.isin(found, torn), rows, firsts))]


class _Call:
    """A record of a call that the pickle asks for, which is never made."""

    state: Any = None

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _NAMES.get(module.partition(".")[0], ()):
            raise ValueError(f"it would run {module}.{name}")
        return partial(_Call, name)


def _contents(data: bytes) -> tuple[list[bytes], Array]:
    # The unpickler would allocate whatever lengths and positions a file claims.
    for code, argument, _ in pickletools.genops(data):
        if code.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("it is damaged")
    listed, flags = _Recorder(io.BytesIO(data), encoding="bytes").load()
    distinct = {id(image): image for image in listed}
    decoded = {key: _bytes(image) for key, image in distinct.items()}
    images = [decoded[id(image)] for image in listed]
    genuine: Any
    if isinstance(flags, _Call):
        genuine = np.frombuffer(_bytes(flags), np.uint8).reshape(_shape(flags)[0], -1).any(axis=1)
    else:
        genuine = np.array(
            [f == 1 if isinstance(f, int | float) else any(_bytes(f)) for f in flags]
        )
    if not images or len(images) != 2 * len(genuine):
        raise ValueError(f"it has {len(images):,} images and {len(genuine):,} flags")
    return images, genuine


def _shape(array: _Call) -> Any:
    return array.arguments[2] if array.name == "_frombuffer" else array.state[1]


def _bytes(value: Any) -> bytes:
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case _Call(name="encode" | "bytearray", arguments=(str(text), _)):
            return text.encode("latin-1")
        case _Call(name="bytes", arguments=()):
            return b""
        case (
            _Call(name="_reconstruct", state=(*_, data))
            | _Call(name="scalar", arguments=(_, data))
            | _Call(name="_frombuffer" | "bytes" | "bytearray", arguments=(data, *_))
        ):
            return _bytes(data)
    raise ValueError(f"it holds a {type(value).__name__} where bytes belong")
