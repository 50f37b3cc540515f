"""Files that hold images: a zip, a tar, a ``.bin`` or a Parquet image set.

Each image gets the URL ``packed://ARCHIVE!/NAME``, so the rest of distlbp reads it as any file.
fsspec's own readers of archives take time quadratic in the files, to list them or to read a .tgz.
"""

import io
import posixpath
import re
import tarfile
import threading
import weakref
import zipfile
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc
from fsspec import AbstractFileSystem

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import IMAGE_EXTENSION
from distlbp.formats.files import file_version
from distlbp.formats.tables import Table, read_table
from distlbp.formats.verification_sets import (
    VerificationSet,
    image_extension,
    is_verification_set,
)
from distlbp.locations import URL_START, Location, open_zip

_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.\w+)\Z", re.IGNORECASE)
#: A .tgz is inflated in steps of this many compressed bytes. Each step's state takes 40 kB.
_STEP_BYTES = 2**18
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)
#: The members of an archive share its one open file.
_LOCK = threading.RLock()


def is_archive(location: Location) -> bool:
    """Whether the name is that of a zip or a tar."""
    return bool(_ARCHIVE.search(location.name))


def as_folder(archive: Location) -> Location:
    """The location under which an archive's contents appear."""
    quoted = quote(archive.url.removeprefix("/"), errors="surrogateescape")
    return Location(f"packed:///{quoted}!")


class PackedFiles(AbstractFileSystem):  # type: ignore[misc]
    """The read-only fsspec file system behind ``packed://``."""

    protocol = "packed"
    root_marker = "/"

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        archive, name = _resolve(path)
        return archive.info(name, path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        archive, name = _resolve(path)
        entries = [
            archive.info(posixpath.join(name, child), f"{path}/{child}")
            for child in archive.folders.get(name, ())
        ]
        return entries if detail else [entry["name"] for entry in entries]

    def _open(self, path: str, mode: str = "rb", **options: Any) -> io.BufferedIOBase:
        archive, name = _resolve(path)
        if mode != "rb" or name not in archive.members:
            raise FileNotFoundError(path)
        with _unpacking():
            return _MemberStream(archive.members[name].open())


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        with _LOCK:
            yield
    except _DAMAGE as error:
        raise ValueError(f"cannot be unpacked ({error})") from None


class _MemberStream(io.BufferedIOBase):
    """An open member, which unpacks only as much as is read. It may be a large video."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        with _unpacking():
            return self._stream.read(-1 if size is None else size)

    read1 = read

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _unpacking():
            return self._stream.seek(offset, whence)


class _Member(NamedTuple):
    size: int
    open: Callable[[], IO[bytes]]


class _Archive:
    """The index of an archive: its members by path, and the names in each of its folders."""

    def __init__(self, location: Location) -> None:
        self.members: dict[str, _Member] = {}
        self.folders: dict[str, set[str]] = defaultdict(set)
        for name, member in self._list_members(location).items():
            path = _member_path(name)
            self.members[path] = member
            while path:
                path, child = posixpath.split(path)
                self.folders[path].add(child)

    def _list_members(self, location: Location) -> dict[str, _Member]:
        if is_verification_set(location):
            images = VerificationSet.read(location).images
            return {n: _Member(len(data), partial(io.BytesIO, data)) for n, data in images.items()}
        if not is_archive(location):
            return _image_set_members(read_table(location, len, len))
        stream = location.open()
        weakref.finalize(self, stream.close)
        try:
            if location.name.lower().endswith(".zip"):
                return _zip_members(stream)
            return _tar_members(stream)
        except _DAMAGE as error:
            raise DistlbpError(
                f"{location} is not a whole .zip, .tar or .tar.gz archive ({error}). "
                "Copy it again, or unpack it and give the folder."
            ) from error

    def info(self, name: str, path: str) -> dict[str, Any]:
        """fsspec's description of the member or folder `name`, which it knows as `path`."""
        if name in self.members:
            return {"name": path, "size": self.members[name].size, "type": "file"}
        if name and name not in self.folders:
            raise FileNotFoundError(path)
        return {"name": path, "size": 0, "type": "directory"}


def _member_path(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _resolve(path: str) -> tuple[_Archive, str]:
    """The archive that a path of `PackedFiles` leads into, and the name inside it."""
    quoted, mark, name = path.partition("!")
    if not mark:
        raise FileNotFoundError(path)
    url = unquote(quoted, errors="surrogateescape")
    location = Location(url[1:] if URL_START.match(url[1:]) else url)
    version = file_version(location)
    with _LOCK:
        return _open_archive(location, version), name.strip("/")


@lru_cache(maxsize=4)
def _open_archive(location: Location, version: str) -> _Archive:
    """`version` only keys the cache, so that a changed file is read again."""
    return _Archive(location)


def _zip_members(stream: IO[bytes]) -> dict[str, _Member]:
    archive = open_zip(stream)
    files = [file for file in archive.infolist() if not file.is_dir()]
    return {file.filename: _Member(file.file_size, partial(archive.open, file)) for file in files}


def _tar_members(stream: IO[bytes]) -> dict[str, _Member]:
    is_gzip = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    plain: Any = _SeekableGzip(stream) if is_gzip else stream
    archive = tarfile.TarFile(fileobj=plain)
    files: dict[str, tarfile.TarInfo] = {}
    for file in archive:
        # A symbolic link starts at its folder, and a hard link at the archive's root.
        folder = posixpath.dirname(file.name) if file.issym() else ""
        target = files.get(posixpath.normpath(posixpath.join(folder, file.linkname)))
        if file.isfile() or file.islnk() or file.issym():
            files[posixpath.normpath(file.name)] = target or file
    # tarfile takes a truncated archive for a whole one, which ends in a block of zeros.
    plain.seek(archive.offset)
    if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")

    def open_member(file: tarfile.TarInfo) -> IO[bytes]:
        content = archive.extractfile(file) if file.isfile() else None
        if content is None:
            raise FileNotFoundError(file.linkname)
        return content

    return {name: _Member(file.size, partial(open_member, file)) for name, file in files.items()}


class _SeekableGzip:
    """A gzip stream that seeks backwards without starting again, from states saved on the way."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
        # For each step reached so far, its start in the inflated bytes and the inflater there.
        self._starts = [0]
        self._states = [zlib.decompressobj(wbits=31)]
        self._current_step = -1
        self._current_data = b""

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            step = bisect_right(self._starts, self._position) - 1
            if step != self._current_step and not self._inflate(step):
                break
            offset = self._position - self._starts[step]
            part = self._current_data[offset : offset + size]
            parts.append(part)
            self._position += len(part)
            size -= len(part)
        return b"".join(parts)

    def _inflate(self, step: int) -> bool:
        """Make `step` the current one. False beyond the end."""
        self._stream.seek(step * _STEP_BYTES)
        compressed = self._stream.read(_STEP_BYTES)
        if not compressed:
            return False
        state = self._states[step].copy()
        parts = []
        while compressed:
            if state.eof:  # Several streams may be joined end to end, and padded.
                state = zlib.decompressobj(wbits=31)
                compressed = compressed.lstrip(b"\0")
            parts.append(state.decompress(compressed))
            compressed = state.unused_data
        self._current_step = step
        self._current_data = b"".join(parts)
        if step + 1 == len(self._starts):
            self._starts.append(self._starts[step] + len(self._current_data))
            self._states.append(state)
        return True


class ImageColumn(NamedTuple):
    """The column of a Parquet image set that holds the encoded images.

    Attributes
    ----------
    names : a distinct name for each row's image, under `as_folder` of the file
    images : an Arrow array of bytes, which is null for an image that the file lacks
    """

    position: int
    names: list[str]
    images: Any


def find_image_column(table: Table) -> ImageColumn | None:
    """The column of encoded images, as bytes or as Hugging Face's records of bytes and path."""
    found = []
    for position, column in enumerate(table.columns):
        images = _record_field(column.values, "bytes")
        if images is None:
            images = column.values
        if images.type in (pa.binary(), pa.large_binary()):
            first = pc.index(pc.is_valid(images), True).as_py()
            if first >= 0 and image_extension(images[first].as_py()):
                found.append((position, images))
    if not found:
        return None
    if len(found) > 1:
        titles = some_of(table.title(position) for position, _ in found)
        raise DistlbpError(
            f"{table.location} has images in the columns {titles}. Save it with one of them."
        )
    position, images = found[0]
    paths = _record_field(table.columns[position].values, "path")
    names = [] if paths is None else [_member_path(path or "") for path in paths.to_pylist()]
    if len(set(names)) != len(images) or not all(IMAGE_EXTENSION.search(name) for name in names):
        extensions = [image_extension(image.as_py() or b"") or "jpg" for image in images]
        names = [f"{row:05}.{extension}" for row, extension in enumerate(extensions)]
    return ImageColumn(position, names, images)


def _record_field(values: Any, name: str) -> Any:
    if pa.types.is_struct(values.type) and name in values.type.names:
        return pc.struct_field(values, name)
    return None


def _image_set_members(table: Table) -> dict[str, _Member]:
    column = find_image_column(table)
    if column is None:
        raise DistlbpError(f"{table.location} holds no images.")

    def open_row(row: int) -> IO[bytes]:
        return io.BytesIO(column.images[row].as_py())

    sizes = pc.binary_length(column.images).to_pylist()
    return {
        name: _Member(sizes[row], partial(open_row, row))
        for row, name in enumerate(column.names)
        if sizes[row] is not None
    }
