"""BEE matrices and masks, as NIST's evaluations and OpenBR exchange them.

Four header lines are followed by raw values, one row per query::

    S2
    <target list>
    <query list>
    MF <queries> <targets> <0x12345678, in the byte order of the values>
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.files import reading
from distlbp.locations import Location, PathLike

GENUINE = 0xFF
IMPOSTOR = 0x7F
IGNORED = 0
MAX_HEADER_BYTES = 16_384

_LITTLE_ENDIAN = b"\x78\x56\x34\x12"
_HEADER = re.compile(
    rb"(?P<kind>[SDM])2(?P<newline>\r\n|\n|\r)"
    rb"(?P<target>[^\r\n]*)(?P=newline)(?P<query>[^\r\n]*)(?P=newline)"
    rb"M(?P<type>[FB]) (?P<rows>\d{1,12}) (?P<columns>\d{1,12}) "
    rb"(?P<magic>\x78\x56\x34\x12|\x12\x34\x56\x78)(?P=newline)"
)
#: A request to an object store costs about as much as fetching this many more bytes.
_REQUEST_BYTES = 1 << 18
_BAND_BYTES = 1 << 24


@dataclass(frozen=True)
class BeeMatrix:
    """A BEE file whose header has been read and checked.

    Attributes
    ----------
    shape
        (queries, targets).
    query_list, target_list
        The signature sets that the header names. They need not exist.
    """

    location: Location
    shape: tuple[int, int]
    is_mask: bool
    query_list: str
    target_list: str
    _is_distance: bool
    _dtype: str
    _offset: int

    @classmethod
    def open(cls, path: PathLike) -> "BeeMatrix":
        location = Location.of(path)
        with reading(location, read_ahead=False) as stream:
            header = _HEADER.match(stream.read(MAX_HEADER_BYTES))
        if header is None or (header["kind"], header["type"]) == (b"M", b"F"):
            raise DistlbpError(
                f"{location} is not a BEE matrix or mask. Within {MAX_HEADER_BYTES:,} bytes it "
                "must have four lines: S2, D2 or M2; the target list; the query list; and MF or "
                "MB with the numbers of queries and targets and the four magic bytes."
            )
        is_mask = header["type"] == b"B"
        byte_order = "<" if header["magic"] == _LITTLE_ENDIAN else ">"
        dtype = "u1" if is_mask else f"{byte_order}f4"
        rows = int(header["rows"])
        columns = int(header["columns"])
        needed = header.end() + rows * columns * np.dtype(dtype).itemsize
        size = location.size()
        if size != needed:
            raise DistlbpError(
                f"{location} has {size:,} bytes, but its header describes {rows:,} queries × "
                f"{columns:,} targets, which take {needed:,}. Copy it again, in binary mode."
            )
        return cls(
            location,
            (rows, columns),
            is_mask,
            query_list=header["query"].decode(errors="replace").strip(),
            target_list=header["target"].decode(errors="replace").strip(),
            _is_distance=header["kind"] == b"D",
            _dtype=dtype,
            _offset=header.end(),
        )

    def read(self, rows: slice, columns: slice) -> Array:
        """Read one tile, (rows, columns). The slices have no step.

        A matrix gives float32 similarities: distances are negated. A mask gives uint8,
        each `GENUINE`, `IMPOSTOR` or `IGNORED`.
        """
        queries = range(self.shape[0])[rows]
        targets = range(self.shape[1])[columns]
        if queries.step != 1 or targets.step != 1:
            raise ValueError(f"A tile's slices have no step; got {rows} and {columns}.")
        tile = np.empty((len(queries), len(targets)), self._dtype)
        if tile.size:
            start = self._offset + (queries[0] * self.shape[1] + targets[0]) * tile.itemsize
            fill = self._fill_local if self.location.is_local else self._fill_remote
            fill(tile.view(np.uint8), start, self.shape[1] * tile.itemsize)
        if self.is_mask:
            _check_mask(tile, self.location)
            return tile
        tile = tile.astype(np.float32, copy=False)
        # Unlike negation, this leaves a zero without a sign.
        return np.subtract(0, tile, out=tile) if self._is_distance else tile

    def _fill_local(self, tile: Array, start: int, stride: int) -> None:
        runs = tile.reshape(1, -1) if tile.shape[1] == stride else tile
        with reading(self.location) as stream:
            for index, run in enumerate(runs):
                stream.seek(start + index * stride)
                self._check_length(stream.readinto(run.data), run.size)

    def _fill_remote(self, tile: Array, start: int, stride: int) -> None:
        height, width = tile.shape
        if stride - width > _REQUEST_BYTES:  # Skipping the rest of each row is worth a request.
            rows_per_request = 1
            requests = max(1, _BAND_BYTES // width)
        else:
            rows_per_request = max(1, _BAND_BYTES // stride)
            requests = 1
        firsts = range(0, height, rows_per_request)
        for at in range(0, len(firsts), requests):
            batch = firsts[at : at + requests]
            parts = [tile[first : first + rows_per_request] for first in batch]
            starts = [start + first * stride for first in batch]
            sizes = [(len(part) - 1) * stride + width for part in parts]
            ends = [begin + size for begin, size in zip(starts, sizes, strict=True)]
            urls = [self.location.path] * len(parts)
            with self.location.reaching() as filesystem:
                replies = filesystem.cat_ranges(urls, starts, ends)
            for part, size, reply in zip(parts, sizes, replies, strict=True):
                if isinstance(reply, Exception):
                    raise DistlbpError(f"Cannot read {self.location}: {reply}") from reply
                self._check_length(len(reply), size)
                part[:] = np.ndarray(part.shape, np.uint8, reply, strides=(stride, 1))

    def _check_length(self, found: int, needed: int) -> None:
        if found != needed:
            raise DistlbpError(f"{self.location} was cut short while in use. Copy it again.")


def _check_mask(tile: Array, location: Location) -> None:
    valid = sum(np.count_nonzero(tile == code) for code in (GENUINE, IMPOSTOR, IGNORED))
    if valid != tile.size:
        other = tile[~np.isin(tile, (GENUINE, IMPOSTOR, IGNORED))][0]
        raise DistlbpError(
            f"The mask {location} has the byte 0x{other:02X}. A BEE mask holds only "
            "0xFF (genuine), 0x7F (impostor) and 0x00 (ignored)."
        )


def write_matrix(
    path: PathLike,
    row_blocks: Iterable[Array],
    shape: tuple[int, int],
    *,
    query_list: str,
    target_list: str,
) -> None:
    """Write similarities from consecutive blocks of whole rows, each (rows, targets)."""
    blocks = (np.ascontiguousarray(block, "<f4") for block in row_blocks)
    _write(Location.of(path), blocks, shape, "MF", query_list, target_list)


def write_mask(
    path: PathLike,
    row_blocks: Iterable[Array],
    shape: tuple[int, int],
    *,
    query_list: str,
    target_list: str,
) -> None:
    """Write a mask from blocks of whole rows of `GENUINE`, `IMPOSTOR` and `IGNORED`."""
    location = Location.of(path)

    def checked(block: Array) -> Array:
        _check_mask(block + np.uint8(0), location)
        return np.ascontiguousarray(block, np.uint8)

    _write(location, map(checked, row_blocks), shape, "MB", query_list, target_list)


def _write(
    location: Location,
    blocks: Iterable[Array],
    shape: tuple[int, int],
    value_type: str,
    query_list: str,
    target_list: str,
) -> None:
    if re.search(r"[\r\n]", query_list + target_list):
        raise DistlbpError(f"The lists named in {location} cannot have line breaks in their names.")
    # Masks are marked S2 as well, as OpenBR and bob write them.
    header = f"S2\n{target_list}\n{query_list}\n{value_type} {shape[0]} {shape[1]} "
    written = 0
    with location.create() as stream:
        stream.write(header.encode() + _LITTLE_ENDIAN + b"\n")
        for block in blocks:
            if block.shape[1:] != (shape[1],):
                raise ValueError(f"A block of {block.shape} is not whole rows of {shape}.")
            stream.write(block.reshape(-1).view(np.uint8).data)
            written += len(block)
        if written != shape[0]:
            raise ValueError(f"The blocks hold {written} rows, not {shape[0]}.")
