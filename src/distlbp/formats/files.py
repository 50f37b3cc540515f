"""Opening the files that users bring, with errors that name them."""

import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, cast

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.outputs import check_outside_stores

#: No table or list that we read has lines this long; a binary file would be read whole.
MAX_LINE_LENGTH = 100_000


@contextmanager
def reading(
    location: Location, *, read_ahead: bool = True, seeks: bool = True
) -> Iterator[io.BufferedIOBase]:
    """Open a file for its bytes as they are stored.

    Reading ahead fetches many megabytes from an object store, however little is asked for.
    Without `seeks`, a web server need not be able to send parts of a file.
    """
    options: dict[str, object] = {} if read_ahead or location.is_local else {"cache_type": "none"}
    if location.is_web and not seeks:
        options["block_size"] = 0
    with location.reaching():
        try:
            with location.open(**options) as stream:
                yield cast(io.BufferedIOBase, stream)
        except FileNotFoundError:
            raise DistlbpError(f"There is no file {location}.") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DistlbpError(f"Cannot read {location}: {reason}.") from error


@contextmanager
def unpacking(location: Location) -> Iterator[io.BufferedIOBase]:
    """Open a file, and decompress it if its name ends in ``.gz``."""
    with reading(location, seeks=False) as stream:
        yield gzip.GzipFile(fileobj=stream) if location.name.lower().endswith(".gz") else stream


@contextmanager
def packing(location: Location) -> Iterator[IO[bytes]]:
    """Create a file, and compress it if its name ends in ``.gz``."""
    check_outside_stores(location)
    with location.create() as stream:
        if location.name.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield stream


def text_lines(location: Location) -> Generator[str, None, None]:
    """The lines of a UTF-8 file, each ending as it does there."""
    with unpacking(location) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")  # type: ignore[type-var]
        try:
            while line := text.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH or "\0" in line:
                    raise DistlbpError(
                        f"{location} is not UTF-8 text with lines of under "
                        f"{MAX_LINE_LENGTH:,} characters."
                    )
                yield line
        except UnicodeDecodeError:
            raise DistlbpError(
                f'{location} is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
            ) from None


def word_lines(location: Location) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is neither empty nor a ``#`` comment."""
    for number, line in enumerate(text_lines(location), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            yield number, words
