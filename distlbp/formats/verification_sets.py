"""insightface's ``.bin``: a pickle of encoded images and flags, read without running any of it."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.files import reading
from distlbp.locations import Location

MAX_BYTES = 2**31
#: By package, the functions that pickles of bytes and of NumPy arrays refer to.
_EXPECTED_CALLS = {
    "_codecs": ("encode",),
    "builtins": ("bytes", "bytearray"),
    "__builtin__": ("bytes", "bytearray"),
    "numpy": ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"),
}


def is_verification_set(location: Location) -> bool:
    return location.name.lower().endswith(".bin")


@dataclass(frozen=True, eq=False)
class VerificationSet:
    """Encoded images, named by their numbers. Images 2k and 2k + 1 form pair k."""

    images: dict[str, bytes]
    genuine: Array

    @classmethod
    def read(cls, location: Location) -> "VerificationSet":
        with reading(location, seeks=False) as stream:
            if location.size() > MAX_BYTES:
                raise DistlbpError(f"{location} is larger than the limit of {MAX_BYTES:,} bytes.")
            data = stream.read()
        try:
            images, genuine = _unpickle(data)
        except Exception as error:  # Unpickling raises many types on damaged data.
            raise DistlbpError(
                f"{location} is not a pickle of encoded images and a flag for each pair of them, "
                f"as insightface's .bin files are: {str(error)[:200]}."
            ) from error
        extensions = [image_extension(image) for image in images]
        if not any(extensions):
            raise DistlbpError(f"The images in {location} are not encoded, as JPEG or PNG are.")
        names = [f"{number:05}.{each or 'jpg'}" for number, each in enumerate(extensions)]
        return cls(dict(zip(names, images, strict=True)), genuine)


def image_extension(image: bytes) -> str:
    """The usual extension of an encoded image, or "" if the bytes are none."""
    from distlbp.formats.images import image_format

    return (image_format(image) or "").lower().replace("jpeg", "jpg")


class _RecordedCall:
    """A call that the pickle asks for, which is never made."""

    state: Any = None

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name = name
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _EXPECTED_CALLS.get(module.partition(".")[0], ()):
            raise ValueError(f"it would run {module}.{name}")
        return partial(_RecordedCall, name)


def _unpickle(data: bytes) -> tuple[list[bytes], Array]:
    """The images, and whether each pair is genuine."""
    # The unpickler would allocate whatever lengths and positions a file claims.
    for code, argument, _ in pickletools.genops(data):
        if code.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("it is damaged")
    listed, flags = _RecordingUnpickler(io.BytesIO(data), encoding="bytes").load()
    # An image that the pickle lists many times is held once.
    distinct = {id(image): image for image in listed}
    converted = {key: _as_bytes(image) for key, image in distinct.items()}
    images = [converted[id(image)] for image in listed]

    if isinstance(flags, _RecordedCall):
        numbers = _as_numbers(flags)
    else:
        numbers = [number for flag in flags for number in _as_numbers(flag)]
    if not images or len(images) != 2 * len(numbers):
        raise ValueError(f"it has {len(images):,} images and {len(numbers):,} flags")
    values = set(numbers)
    if not (values <= {1, 0} or values <= {1, -1}):
        raise ValueError(f"its flags are {some_of(sorted(values))}, not 1 and either 0 or -1")
    return images, np.array(numbers) == 1


def _as_numbers(value: Any) -> list[float]:
    """The values of a Python number, or of a recorded NumPy scalar or array."""
    match value:
        case int() | float():
            return [value]
        case (
            _RecordedCall(name="_reconstruct", state=(*_, dtype, _, _))
            | _RecordedCall(name="scalar", arguments=(dtype, _))
            | _RecordedCall(name="_frombuffer", arguments=(_, dtype, *_))
        ):
            return list(np.frombuffer(_as_bytes(value), _as_dtype(dtype)).tolist())
    raise ValueError(f"it holds a {type(value).__name__} where a flag belongs")


def _as_dtype(recorded: _RecordedCall) -> np.dtype:
    # Python 2 wrote both as bytes.
    byte_order, code = (
        text.decode() if isinstance(text, bytes) else text
        for text in (recorded.state[1], recorded.arguments[0])
    )
    if byte_order not in ("<", ">", "=", "|") or code[0] not in "biuf" or not code[1:].isdigit():
        raise ValueError("its flags are not numbers")
    dtype: np.dtype = np.dtype(byte_order + code)
    return dtype


def _as_bytes(value: Any) -> bytes:
    """Bytes, however the pickle's protocol spelt them, or the data of a recorded array."""
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case _RecordedCall(name="encode" | "bytearray", arguments=(str(text), _)):
            return text.encode("latin-1")
        case _RecordedCall(name="bytes", arguments=()):
            return b""
        case (
            _RecordedCall(name="_reconstruct", state=(*_, data))
            | _RecordedCall(name="scalar", arguments=(_, data))
            | _RecordedCall(name="_frombuffer" | "bytes" | "bytearray", arguments=(data, *_))
        ):
            return _as_bytes(data)
    raise ValueError(f"it holds a {type(value).__name__} where bytes belong")
