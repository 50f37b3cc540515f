"""Objects that end in their own CRC-32C, exactly as Zarr's `crc32c` codec writes them."""

import json
from typing import Any

import google_crc32c
import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError
from distlbp.locations import Location, unreadable

_TRAILER = 4


def checksum(data: bytes | Array) -> int:
    payload = np.frombuffer(data, np.uint8)
    return int(google_crc32c.value(payload))


def write_checked(location: Location, data: bytes | Array) -> int:
    """Write bytes or a contiguous array, and return the checksum."""
    crc = checksum(data)
    location.write(np.frombuffer(data, np.uint8).data, crc.to_bytes(_TRAILER, "little"))
    return crc


def read_object(location: Location) -> bytes:
    try:
        return location.read()
    except FileNotFoundError:
        raise damaged(location, "is missing") from None
    except PermissionError as error:
        raise unreadable(location, error) from error


def read_checked(location: Location) -> tuple[Array, int]:
    """Return the payload, as read-only uint8, and its checksum."""
    data = read_object(location)
    payload = np.frombuffer(data, np.uint8)[:-_TRAILER]
    crc = checksum(payload)
    if not payload.size or crc != int.from_bytes(data[-_TRAILER:], "little"):
        raise damaged(location, "fails its checksum")
    return payload, crc


def write_json(location: Location, value: Any) -> None:
    write_checked(location, json.dumps(value).encode())


def read_json(location: Location) -> Any:
    return json.loads(read_checked(location)[0].tobytes())


def intact_json(location: Location) -> Any:
    """The value, or None if the object is missing or damaged."""
    try:
        return read_json(location)
    except DamagedStoreError:
        return None


def damaged(location: Location, fault: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{location} {fault}. Run the command that made this store again to repair it."
    )
