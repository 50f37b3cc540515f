"""The files in a zip, a tar or a ``.bin``, at ``packed://ARCHIVE!/NAME``.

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
from collections.abc import Callable
from functools import lru_cache, partial
from typing import IO, Any
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem

from distlbp.errors import DistlbpError
from distlbp.formats.files import version
from distlbp.formats.verification_sets import VerificationSet, is_verification_set
from distlbp.locations import URL_START, Location

_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.\w+)\Z", re.IGNORECASE)
#: Reading a file of a .tgz inflates this much, and 40 kB are remembered for each such step.
_STEP_BYTES = 2**18
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)
_LOCK = threading.RLock()

#: By name, each file's size and a way to its bytes.
_Members = dict[str, tuple[int, Callable[[], bytes]]]


def is_archive(location: Location) -> bool:
    return bool(_ARCHIVE.search(location.name))


def inside(archive: Location) -> Location:
    """An archive as a folder."""
    return Location(f"packed:///{quote(archive.url.removeprefix('/'), errors='surrogateescape')}!")


class PackedFiles(AbstractFileSystem):  # type: ignore[misc]
    protocol = "packed"
    root_marker = "/"

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        return _entry(*_find(path), path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        archive, name = _find(path)
        entries = [
            _entry(archive, posixpath.join(name, child), f"{path}/{child}")
            for child in archive.folders.get(name, ())
        ]
        return entries if detail else [entry["name"] for entry in entries]

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        archive, name = _find(path)
        if mode != "rb" or name not in archive.members:
            raise FileNotFoundError(path)
        try:
            with _LOCK:
                return io.BytesIO(archive.members[name][1]())
        except _DAMAGE as error:
            raise ValueError(f"cannot be unpacked ({error})") from None


class _Archive:
    def __init__(self, location: Location) -> None:
        self.members: _Members = {}
        self.folders: dict[str, set[str]] = defaultdict(set)
        if is_verification_set(location):
            images = VerificationSet.read(location).images
            members: _Members = {n: (len(data), partial(bytes, data)) for n, data in images.items()}
        else:
            stream = location.open()
            weakref.finalize(self, stream.close)
            try:
                members = _zip(stream) if location.name.lower().endswith(".zip") else _tar(stream)
            except _DAMAGE as error:
                raise DistlbpError(
                    f"{location} is not a whole .zip, .tar or .tar.gz archive ({error}). "
                    "Copy it again, or unpack it and give the folder."
                ) from error
        for name, member in members.items():
            name = posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")
            self.members[name] = member
            while name:
                name, child = posixpath.split(name)
                self.folders[name].add(child)


def _find(path: str) -> tuple[_Archive, str]:
    quoted, mark, name = path.partition("!")
    if not mark:
        raise FileNotFoundError(path)
    url = unquote(quoted, errors="surrogateescape")
    location = Location(url[1:] if URL_START.match(url[1:]) else url)
    key = version(location)
    with _LOCK:
        return _opened(location, key), name.strip("/")


@lru_cache(maxsize=4)
def _opened(location: Location, version: str) -> _Archive:
    return _Archive(location)


def _entry(archive: _Archive, name: str, path: str) -> dict[str, Any]:
    if name in archive.members:
        return {"name": path, "size": archive.members[name][0], "type": "file"}
    if name and name not in archive.folders:
        raise FileNotFoundError(path)
    return {"name": path, "size": 0, "type": "directory"}


def _zip(stream: IO[bytes]) -> _Members:
    archive = zipfile.ZipFile(stream)
    files = (file for file in archive.infolist() if not file.is_dir())
    return {file.filename: (file.file_size, partial(archive.read, file)) for file in files}


def _tar(stream: IO[bytes]) -> _Members:
    is_gzip = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    plain: Any = _Inflated(stream) if is_gzip else stream
    archive = tarfile.TarFile(fileobj=plain)
    files: dict[str, tarfile.TarInfo] = {}
    for file in archive:
        folder = posixpath.dirname(file.name) if file.issym() else ""
        linked = files.get(posixpath.normpath(posixpath.join(folder, file.linkname)))
        if file.isfile() or file.islnk() or file.issym():
            files[posixpath.normpath(file.name)] = linked or file
    plain.seek(archive.offset)
    if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops without a word.
        raise EOFError("it ends early")

    def read(file: tarfile.TarInfo) -> bytes:
        content = archive.extractfile(file) if file.isfile() else None
        if content is None:
            raise FileNotFoundError(file.linkname)
        return content.read()

    return {name: (file.size, partial(read, file)) for name, file in files.items()}


class _Inflated:
    """A gzip stream that seeks backwards without starting again, from states saved on the way."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self._starts, self._states = [0], [zlib.decompressobj(wbits=31)]
        self._step, self._data = -1, b""

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        parts = []
        while size and self._inflate(step := bisect_right(self._starts, self._position) - 1):
            offset = self._position - self._starts[step]
            parts.append(part := self._data[offset : offset + size])
            self._position, size = self._position + len(part), size - len(part)
        return b"".join(parts)

    def _inflate(self, step: int) -> bool:
        """Make `step` the current one. False beyond the end."""
        if step != self._step:
            self._stream.seek(step * _STEP_BYTES)
            if not (packed := self._stream.read(_STEP_BYTES)):
                return False
            state, parts = self._states[step].copy(), []
            while packed:  # Several streams may be joined end to end, and padded.
                if state.eof:
                    state, packed = zlib.decompressobj(wbits=31), packed.lstrip(b"\0")
                parts.append(state.decompress(packed))
                packed = state.unused_data
            self._step, self._data = step, b"".join(parts)
            if step + 1 == len(self._starts):
                self._starts.append(self._starts[step] + len(self._data))
                self._states.append(state)
        return True
