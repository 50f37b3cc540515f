"""Files and folders, local or behind an fsspec URL."""

import errno
import io
import os
import posixpath
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import fsspec
from fsspec.core import url_to_fs
from fsspec.implementations.zip import ZipFileSystem

from distlbp.errors import DistlbpError, TemporaryError
from distlbp.urls import ARCHIVES, Url, linked_name
from distlbp.urls import URL_START as URL_START

Result = TypeVar("Result")

_UNFINISHED_SUFFIX = ".partial"
_UNFINISHED_NAME = re.compile(rf"(.+)\.[0-9a-f]{{32}}\{_UNFINISHED_SUFFIX}", re.DOTALL)
_FILE_PROTOCOL = re.compile(r"^(?:file|local):(?://localhost(?=/)|//|(?=/))")
_CACHE = re.compile(r"(\w*cached?)(?:://)?::(.+)")
_WHOLE_ARCHIVE = re.compile(rf"^({'|'.join(ARCHIVES)})::")
#: fsspec passes on these libraries' errors, such as no credentials, which are not OSErrors.
_BACKEND_LIBRARIES = (
    "aiobotocore",
    "aiohttp",
    "botocore",
    "ftplib",
    "paramiko",
    "tarfile",
    "zipfile",
)
#: A working server raises these about a name. Any other OSError means an outage.
_NAME_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
#: Failures that may pass by themselves. Classes go by name, as their libraries may be missing.
_PASSING_ERRORS = (
    "ConnectionError",
    "FSTimeoutError",
    "HTTPClientError",
    "NoValidConnectionsError",
    "TimeoutError",
    "error_temp",
    "gaierror",
)
#: s3fs gives a server's errors as EBUSY and as Linux's EREMOTEIO, which is 121.
_PASSING_ERRNOS = (errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, 121)
_BUSY_STATUSES = (408, 429)
_FILE_SERVERS = ("ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs")
_PARALLEL_REQUESTS = 16
_MAX_COUNTED_BYTES = 2**30


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URL, which means the same to the driver and to workers."""

    url: str

    @classmethod
    def of(cls, path: "PathLike") -> "Location":
        """The location of a user's path or URL, in its absolute and normal form."""
        if isinstance(path, Location):
            return path
        if not isinstance(path, str | os.PathLike):
            raise DistlbpError(f"Expected a path or a URL; got {type(path).__name__}.")
        text = _FILE_PROTOCOL.sub("", _WHOLE_ARCHIVE.sub(r"\1://::", os.fspath(path)))
        if cached := _CACHE.fullmatch(text):
            source = cls.of(cached[2])
            return source if source.is_local else cls(f"{cached[1]}::{source}")
        if URL_START.match(text):
            url = Url.split(text).normal()
            if url.archive:
                url = url._replace(suffix=f"::{cls.of(url.archive)}")
            return cls(str(url))
        text = os.path.expanduser(text) or "."
        above, dots, rest = f"{text}/".rpartition("/../")
        if dots:  # Above a linked folder lies the parent of its target, not of the link.
            text = f"{os.path.realpath(above + dots)}/{rest}"
        return cls(Path(os.path.abspath(text)).as_posix())

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        if self.is_local or not (name or self._parts.suffix):
            return Location(f"{self.url.rstrip('/')}/{name}")
        return Location(str(self._parts.child(name)))

    @property
    def _parts(self) -> Url:
        return Url.split(self.url)

    @property
    def is_local(self) -> bool:
        return not URL_START.match(self.url)

    @property
    def is_web(self) -> bool:
        return not self.is_local and self._parts.is_web

    @property
    def has_folders(self) -> bool:
        """Whether folders are made and renamed here, where an object store has only keys."""
        return self.is_local or self._parts.protocol in _FILE_SERVERS

    @property
    def is_chain(self) -> bool:
        """Whether it lies in an archive or behind a cache."""
        return not self.is_local and bool(self._parts.caches or self._parts.archive)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url) if self.is_local else self._parts.name

    @property
    def parent(self) -> "Location":
        """The root of a disk, a bucket, a host or an archive is its own parent."""
        if self.is_local:
            return Location(posixpath.dirname(self.url))
        return Location(str(self._parts.at(posixpath.dirname(self._parts.path))))

    @property
    def parents(self) -> list["Location"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def resolved(self) -> "Location":
        """The same place, by a name without links."""
        return Location.of(os.path.realpath(self.url)) if self.is_local else self

    def followed(self) -> "Location":
        """A link's target. Other names are kept, as workers may know the place by no other."""
        return self.resolved() if os.path.islink(self.url) else self

    @property
    def _root(self) -> str:
        """The URL of the host, the bucket or the archive, by which connections are shared."""
        url = self._parts.at("")
        return str(url if url.archive else url._replace(suffix=""))

    @property
    def filesystem(self) -> Any:
        if self.is_local:
            return fsspec.filesystem("file")
        if archive := self._parts.archive:
            return _open_archive(self._root, str(Location(archive)._info()), threading.get_ident())
        return _connect(self._root)[0]

    @property
    def path(self) -> str:
        """The path that `filesystem` knows it by."""
        if self.is_local:
            return self.url
        url = self._parts
        if url.archive:
            # `tar -c .` puts a dot above every name.
            return f"./{url.path}".rstrip("/") if self.filesystem.isdir(".") else url.path
        root = _root_path(self._root)
        return (f"{root.rstrip('/')}/{url.path}" if url.path else root) + url.suffix

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Yield the file system, and turn a failure to reach it into a plain message."""
        try:
            yield self.filesystem
        except Exception as error:
            if self.is_local or not _is_outage(error):
                raise
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> DistlbpError:
        cause: BaseException = error
        if isinstance(error, _NAME_ERRORS) and error.__cause__:
            cause = error.__cause__
        reason = str(cause).rstrip(".") or type(cause).__name__
        kind = TemporaryError if _may_pass(cause) else DistlbpError
        return kind(
            f"Cannot reach {self}: {reason}. Check the address and the "
            "credentials, and run the same command again; finished work is kept."
        )

    def _info(self) -> dict[str, Any]:
        with self.reaching() as filesystem:
            return dict(filesystem.info(self.path))

    def _type(self) -> str | None:
        """fsspec's type, or None. Its `exists` would take an outage for an absence."""
        try:
            if self.is_local:
                os.stat(self.url)
                return "directory" if os.path.isdir(self.url) else "file"
            return str(self._info()["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
            raise unreadable(self, error) from error

    def exists(self) -> bool:
        return self._type() is not None

    def is_folder(self) -> bool:
        return bool(self.names()) if self.is_web else self._type() == "directory"

    def size(self) -> int:
        """The size in bytes. Where a server does not tell, they are counted, up to a gibibyte."""
        size = self._info()["size"]
        if size is not None:
            return int(size)
        size = 0
        with self.reaching(), self.open() as stream:
            while block := stream.read(2**20):
                size += len(block)
                if size >= _MAX_COUNTED_BYTES:
                    break
        return int(size)

    def names(self) -> list[str]:
        """The finished entries of a folder, sorted; none if there is no such folder."""
        try:
            names = os.listdir(self.url) if self.is_local else list(self._entries())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(self, error) from error
        return sorted(name for name in names if not name.endswith(_UNFINISHED_SUFFIX))

    def _entries(self) -> dict[str, bool]:
        """Whether each entry of a remote folder is a folder."""
        with self.reaching() as filesystem:
            listing = filesystem.ls(self.path, detail=True)
        entries = {}
        for entry in listing:
            name = self._relative_path(entry["name"])
            entries[linked_name(name) if self.is_web else name] = entry["type"] == "directory"
        # A file lists itself, and so does the marker that some tools leave for a folder.
        return {name: is_folder for name, is_folder in entries.items() if name}

    def _relative_path(self, path: str) -> str:
        return path.strip("/").removeprefix(self.path.strip("/")).removeprefix("/")

    def files(self, skip: Callable[[str], object] = lambda name: False) -> Iterator[str]:
        """The relative paths under a remote folder, but for those with a name to `skip`."""
        with self.reaching() as filesystem:
            if self._parts.archive or (filesystem.async_impl and not self.is_web):
                # Consoles mark a folder with an empty object whose name ends in a slash.
                paths = [self._relative_path(p) for p in filesystem.find(self.path) if p[-1] != "/"]
                yield from (path for path in paths if not any(map(skip, path.split("/"))))
                return
        # Where `find` has to walk, it passes over the folders that it fails to list.
        for name, is_folder in self._entries().items():
            if skip(name):
                continue
            if is_folder:
                yield from (f"{name}/{path}" for path in (self / name).files(skip))
            else:
                yield name

    def open(self, **options: Any) -> IO[bytes]:
        """Open for reading, with seeks where the server allows them. `options` are fsspec's."""
        with self._fetching() as filesystem:
            stream = filesystem.open(self.path, "rb", **options)
        # A web server's stream gives only the bytes that have arrived.
        return io.BufferedReader(stream) if self.is_web else stream

    def read(self) -> bytes:
        if self.is_local:
            return Path(self.url).read_bytes()
        with self._fetching() as filesystem:
            return bytes(filesystem.cat_file(self.path))

    @contextmanager
    def _fetching(self) -> Iterator[Any]:
        try:
            with self.reaching() as filesystem:
                yield filesystem
        except FileNotFoundError as error:
            # Caches and FTP report any failure to fetch a file as a missing file.
            is_vague = not self.is_local and (self._parts.caches or self._parts.protocol == "ftp")
            if is_vague and self.exists():
                raise self._unreachable(error) from error
            raise

    def nearest_folder(self) -> "Location":
        """On a disk, this folder or the closest one above it that exists. A URL is itself."""
        if not self.is_local:
            return self
        return next(place for place in (self, *self.parents) if place.is_folder())

    def check_writable(self) -> None:
        """Refuse a local place where nothing can be created, without trying."""
        if not self.is_local:
            return
        folder = self.nearest_folder()
        in_the_way = [place for place in self.parents if folder in place.parents and place.exists()]
        if in_the_way:
            raise DistlbpError(f"Cannot write {self}: {in_the_way[0]} is a file.")
        if not os.access(folder.url, os.W_OK | os.X_OK):
            raise DistlbpError(f"Cannot write {self}: {folder} is read-only, or somebody else's.")

    def make_folder(self) -> None:
        """Create the folder and its missing parents, on a disk for their owner only."""
        if self.is_local and not os.path.isdir(self.url):
            self.parent.make_folder()
            Path(self.url).mkdir(mode=0o700, exist_ok=True)
        elif self.has_folders and not self.is_folder():
            self.parent.make_folder()
            try:
                self.filesystem.mkdir(self.path)
            except Exception:
                if not self.is_folder():  # Or else another task was quicker.
                    raise

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Open for writing. The file appears whole when the block ends, or not at all."""
        if self.is_local:
            create = self._create_local
        elif self.has_folders:
            create = self._create_on_server
        else:
            create = self._create_object
        with self._writing(), create() as stream:
            yield stream

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        if self.is_chain:
            raise DistlbpError(
                f"Cannot write {self}: archives and caches are for reading. "
                "Give the output a plain path or URL."
            )
        with self.reaching() as filesystem:
            try:
                yield filesystem
            except OSError as error:
                kind = TemporaryError if not self.is_local and _may_pass(error) else DistlbpError
                raise kind(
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
    def _create_on_server(self) -> Iterator[IO[bytes]]:
        unfinished = self.parent / f"{self.name}.{uuid.uuid4().hex}{_UNFINISHED_SUFFIX}"
        filesystem = self.filesystem
        self.parent.make_folder()
        try:
            with filesystem.open(unfinished.path, "wb") as stream:
                yield stream
            filesystem.mv(unfinished.path, self.path)
        except BaseException:
            with suppress(DistlbpError):
                unfinished.remove()
            raise

    @contextmanager
    def _create_object(self) -> Iterator[IO[bytes]]:
        stream = self.filesystem.open(self.path, "wb", autocommit=False)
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
        """Write the parts end to end. The file appears whole or not at all."""
        if self.has_folders:
            with self.create() as stream:
                for part in parts:
                    stream.write(part)
        else:
            with self._writing() as filesystem:  # One request, where a stream takes three.
                filesystem.pipe_file(self.path, b"".join(parts))

    def for_each(self, request: Callable[[str], Result], keys: list[str]) -> list[Result]:
        """Call `request` for each key: in parallel on an object store, and in turn elsewhere.

        fsspec's own bulk operations take a name with *, ? or [ for a pattern of other names.
        """
        if self.has_folders or self.is_chain:
            return list(map(request, keys))
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(request, keys))

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there. Of a link, only the link goes."""
        with self._writing() as filesystem, suppress(FileNotFoundError):
            if os.path.islink(self.url):
                os.unlink(self.url)
            elif self.is_local:
                filesystem.rm(self.url, recursive=True)
            elif not self.has_folders:
                self.for_each(filesystem.rm_file, filesystem.find(self.path))
            elif self.is_folder():
                for name in self._entries():
                    (self / name).remove()
                filesystem.rmdir(self.path)
            elif self.exists():
                filesystem.rm_file(self.path)

    def remove_unfinished(self) -> None:
        """Delete what killed writers left of this file, or of the files under this folder."""
        if not self.is_local:
            return
        parent_listing = islice(os.walk(self.parent.url), 1)
        for folder, _, names in chain(parent_listing, os.walk(self.url)):
            for name in names:
                unfinished = _UNFINISHED_NAME.fullmatch(name)
                if unfinished and (folder != self.parent.url or unfinished[1] == self.name):
                    (Location(folder) / name).remove()

    def move(self, destination: "Location") -> None:
        """Rename a file or folder. Object stores copy and then delete, which is not atomic."""
        if self.has_folders:
            destination.parent.make_folder()
            rename = os.replace if self.is_local else self.filesystem.mv
            rename(self.path, destination.path)
            return
        if not self.exists():
            raise FileNotFoundError(self.url)
        self.copy_objects(destination, self.files() if self.is_folder() else [""])
        self.remove()

    def copy_objects(self, destination: "Location", keys: Iterable[str]) -> None:
        """Copy objects within an object store. The key "" is this object itself."""
        with destination._writing() as filesystem:

            def copy(key: str) -> None:
                ends = (f"{end.path}/{key}".rstrip("/") for end in (self, destination))
                filesystem.cp_file(*ends)

            self.for_each(copy, sorted(keys))


PathLike: TypeAlias = str | os.PathLike[str] | Location


def cache_folder() -> Path:
    """Where distlbp keeps, for this user, what it can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distlbp")


def unreadable(location: Location, error: OSError) -> DistlbpError:
    return DistlbpError(f"Cannot read {location}: {error.strerror or error}.")


def _connect(root: str) -> tuple[Any, str]:
    options = {"tar": {"compression": "gzip"}} if root.endswith(".tgz") else {}
    try:
        # Other processes write here too, so a remembered listing would be stale.
        filesystem, path = url_to_fs(root, use_listings_cache=False, **options)
    except (ImportError, TypeError, ValueError) as error:
        raise DistlbpError(f"Cannot open {root}: {error}") from error
    return filesystem, path


@cache
def _root_path(root: str) -> str:
    return _connect(root)[1]


@lru_cache(maxsize=2 * _PARALLEL_REQUESTS)
def _open_archive(root: str, version: str, thread: int) -> Any:
    """fsspec would read the index again for each file. Threads cannot share an open archive."""
    filesystem = _connect(root)[0]
    if isinstance(filesystem, ZipFileSystem):  # It has no option for the encoding of names.
        filesystem.zip = open_zip(filesystem.fo)
    return filesystem


def open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip file. macOS and Linux write its names as UTF-8 without marking them so."""
    try:
        return zipfile.ZipFile(stream, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(stream)  # In the format's default, code page 437.


def _is_outage(error: BaseException) -> bool:
    """Whether an error means that a server cannot be reached, and not that a name is wrong."""
    if isinstance(error, _NAME_ERRORS):
        # fsspec calls a file on the web missing whatever went wrong.
        cause = error.__cause__
        if cause is not None and _library(cause) == "aiohttp":
            return getattr(cause, "status", None) not in (404, 410)
        return isinstance(cause, OSError) and _is_outage(cause)
    return isinstance(error, OSError) or _library(error) in _BACKEND_LIBRARIES


def _may_pass(error: BaseException) -> bool:
    """Whether a server is down or overloaded, as against refusing the user or the request."""
    if _library(error) == "aiohttp":
        status = getattr(error, "status", None)
        return status is None or status in _BUSY_STATUSES or status >= 500
    if any(kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING_ERRNOS


def _library(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
