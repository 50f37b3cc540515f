"""Files and folders, local or behind an fsspec URL."""

import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeAlias

import fsspec

from distlbp.errors import DistlbpError

_UNFINISHED_SUFFIX = ".partial"
_UNFINISHED_NAME = re.compile(rf"(.+)\.[0-9a-f]{{32}}\{_UNFINISHED_SUFFIX}", re.DOTALL)
#: s3fs passes on their errors, such as no credentials or no connection, which are not OSError.
_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "botocore")
#: What a store that works may say of a name. It reports its own trouble as other OSErrors.
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_PARALLEL_REQUESTS = 16


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL, which means the same to the driver and to workers."""

    url: str

    @classmethod
    def of(cls, path: "PathLike") -> "Location":
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        if "://" in text:
            return cls(text.rstrip("/"))
        return cls(Path(os.path.abspath(os.path.expanduser(text))).as_posix())

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.url))

    @property
    def filesystem(self) -> Any:
        if self.is_local:
            return fsspec.filesystem("file")
        try:
            # Other processes write here too, so a remembered listing would be stale.
            return fsspec.filesystem(self.url.partition("://")[0], use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise DistlbpError(f"Cannot open {self}: {error}") from error

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Yield the file system, and turn a failure to reach it into a plain message."""
        try:
            yield self.filesystem
        except Exception as error:
            if self.is_local or not _is_outage(error):
                raise
            cause = error.__cause__ if isinstance(error, _ANSWERS) else error
            reason = str(cause).rstrip(".") or type(cause).__name__
            raise DistlbpError(
                f"Cannot reach {self}: {reason}. Check the address and the "
                "credentials, and run the same command again; finished work is kept."
            ) from error

    def exists(self) -> bool:
        with self.reaching() as filesystem:
            return bool(filesystem.exists(self.url))

    def is_folder(self) -> bool:
        with self.reaching() as filesystem:
            return bool(filesystem.isdir(self.url))

    def size(self) -> int:
        with self.reaching() as filesystem:
            return int(filesystem.size(self.url))

    def names(self) -> list[str]:
        """The finished entries of a folder, sorted; none if there is no such folder."""
        try:
            names = os.listdir(self.url) if self.is_local else self._remote_names()
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in names if not name.endswith(_UNFINISHED_SUFFIX))

    def _remote_names(self) -> list[str]:
        with self.reaching() as filesystem:
            # A file lists itself, and so does the marker that some tools leave for a folder.
            itself = filesystem._strip_protocol(self.url)
            paths = {path.rstrip("/") for path in filesystem.ls(self.url, detail=False)}
        return [posixpath.basename(path) for path in paths - {itself}]

    def open(self) -> IO[bytes]:
        """Open for reading, with seeks."""
        with self.reaching() as filesystem:
            stream: IO[bytes] = filesystem.open(self.url, "rb")
        return stream

    def read(self) -> bytes:
        if self.is_local:
            return Path(self.url).read_bytes()
        with self.reaching() as filesystem:
            return bytes(filesystem.cat_file(self.url))

    def make_folder(self) -> None:
        """Create the folder and its missing parents, for their owner only."""
        if self.is_local and not os.path.isdir(self.url):
            self.parent.make_folder()
            Path(self.url).mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Open for writing. The file appears whole when the block ends, or not at all."""
        create = self._create_local if self.is_local else self._create_remote
        with self._writing(), create() as stream:
            yield stream

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        with self.reaching() as filesystem:
            try:
                yield filesystem
            except OSError as error:
                raise DistlbpError(
                    f"Cannot write {self}: {error.strerror or error}. "
                    "Mend that and run the same command again; finished work is kept."
                ) from error

    @contextmanager
    def _create_local(self) -> Iterator[IO[bytes]]:
        self.parent.make_folder()
        unfinished = f"{self.url}.{uuid.uuid4().hex}{_UNFINISHED_SUFFIX}"
        try:
            with open(unfinished, "wb", opener=_open_for_owner) as stream:
                yield stream
            os.replace(unfinished, self.url)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    @contextmanager
    def _create_remote(self) -> Iterator[IO[bytes]]:
        stream = self.filesystem.open(self.url, "wb", autocommit=False)
        try:
            yield stream
            stream.close()
            stream.commit()
        except BaseException:
            with suppress(Exception):  # The first error is the one that says what went wrong.
                stream.discard()
            with suppress(AttributeError):
                stream.closed = True  # Or else garbage collection would upload the rest.
            raise

    def write(self, *parts: bytes | memoryview) -> None:
        if self.is_local:
            with self.create() as stream:
                for part in parts:
                    stream.write(part)
        else:
            with self._writing() as filesystem:  # One request, where a stream takes three.
                filesystem.pipe_file(self.url, b"".join(parts))

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there."""
        with self._writing() as filesystem, suppress(FileNotFoundError):
            if self.is_local:
                filesystem.rm(self.url, recursive=True)
            else:
                for_each(filesystem.rm_file, filesystem.find(self.url))

    def remove_unfinished(self) -> None:
        """Delete what killed writers left of this file, or of the files under this folder."""
        if not self.is_local:
            return
        for folder, _, names in chain(islice(os.walk(self.parent.url), 1), os.walk(self.url)):
            for name in names:
                unfinished = _UNFINISHED_NAME.fullmatch(name)
                if unfinished and (folder != self.parent.url or unfinished[1] == self.name):
                    (Location(folder) / name).remove()

    def move(self, destination: "Location") -> None:
        """Rename a file or folder. Object stores copy and then delete, which is not atomic."""
        if self.is_local:
            destination.parent.make_folder()
            os.replace(self.url, destination.url)
            return
        with destination._writing() as filesystem:
            root, paths = filesystem._strip_protocol(self.url), filesystem.find(self.url)
            for_each(
                lambda path: filesystem.cp_file(path, destination.url + path.removeprefix(root)),
                [path for path in paths if not path.endswith("/")],
            )
        if not paths:
            raise FileNotFoundError(self.url)
        self.remove()


PathLike: TypeAlias = str | os.PathLike[str] | Location


def for_each(action: Callable[[str], object], paths: list[str]) -> None:
    """fsspec's own bulk operations take a name with *, ? or [ for a pattern of other names."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(action, paths))


def _is_outage(error: Exception) -> bool:
    if isinstance(error, _ANSWERS):
        # fsspec calls an HTTP file missing even when the connection failed.
        return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, _ANSWERS)
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or library in _NETWORK_LIBRARIES


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
