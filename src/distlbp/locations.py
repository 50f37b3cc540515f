"""Files and folders, local or behind an fsspec URL."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import fsspec

from distlbp.errors import DistlbpError

PathLike: TypeAlias = "str | os.PathLike[str] | Location"

_UNFINISHED_SUFFIX = ".partial"


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL, which means the same to the driver and to workers."""

    url: str

    @classmethod
    def of(cls, path: PathLike) -> "Location":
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

    def exists(self) -> bool:
        return bool(self.filesystem.exists(self.url))

    def is_folder(self) -> bool:
        return bool(self.filesystem.isdir(self.url))

    def size(self) -> int:
        return int(self.filesystem.size(self.url))

    def names(self) -> list[str]:
        """The finished entries of a folder, sorted; none if there is no such folder."""
        try:
            entries = self.filesystem.ls(self.url, detail=False)
        except FileNotFoundError:
            return []
        names = (posixpath.basename(entry.rstrip("/")) for entry in entries)
        return sorted(name for name in names if not name.endswith(_UNFINISHED_SUFFIX))

    def open(self) -> IO[bytes]:
        """Open for reading, with seeks."""
        stream: IO[bytes] = self.filesystem.open(self.url, "rb")
        return stream

    def read(self) -> bytes:
        if self.is_local:
            return Path(self.url).read_bytes()
        return bytes(self.filesystem.cat_file(self.url))

    def make_folder(self) -> None:
        """Create the folder and its missing parents, for their owner only."""
        if self.is_local and not os.path.isdir(self.url):
            self.parent.make_folder()
            Path(self.url).mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Open for writing. The file appears whole when the block ends, or not at all."""
        try:
            with self._create_local() if self.is_local else self._create_remote() as stream:
                yield stream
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
        except BaseException:
            stream.discard()
            raise
        stream.commit()

    def write(self, *parts: bytes | memoryview) -> None:
        with self.create() as stream:
            for part in parts:
                stream.write(part)

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there."""
        with suppress(FileNotFoundError):
            if self.is_local:
                self.filesystem.rm(self.url, recursive=True)
            elif files := self.filesystem.find(self.url):
                self.filesystem.rm(files)

    def move(self, destination: "Location") -> None:
        """Rename a file or folder. Object stores copy and then delete, which is not atomic."""
        if self.is_local:
            destination.parent.make_folder()
            os.replace(self.url, destination.url)
        else:
            self.filesystem.mv(self.url, destination.url, recursive=True)


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
