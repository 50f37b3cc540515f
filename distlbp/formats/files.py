"""Opening the files that users bring, with errors that name them."""

import codecs
import gzip
import io
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple, TextIO, TypeVar, cast
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.outputs import check_outside_stores

#: No table or list that we read has lines this long; a binary file would be read whole.
MAX_LINE_LENGTH = 100_000

#: After decompression. A million signatures take about a third of this.
MAX_XML_BYTES = 512 * 2**20
MAX_XML_DEPTH = 32
MAX_ELEMENT_BYTES = 2**20

Block = TypeVar("Block")
Result = TypeVar("Result")

#: One thread reads about as fast as these parse.
_PARSERS = 3
_CHUNK_BYTES = 1 << 16
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19]")
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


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


def parsed_ahead(
    parse: Callable[[Block], Result], blocks: Iterable[Block]
) -> Iterator[tuple[Block, Result]]:
    """Each block with its result, while threads parse the next few. `parse` releases the GIL."""
    with ThreadPoolExecutor(_PARSERS) as pool:
        started = ((block, pool.submit(parse, block)) for block in blocks)
        waiting = deque(islice(started, _PARSERS))
        while waiting:
            waiting.extend(islice(started, 1))
            block, result = waiting.popleft()
            yield block, result.result()


def version(location: Location) -> str:
    """Changes when a file does."""
    with location.reaching() as filesystem:
        return str(filesystem.info(location.path))


@contextmanager
def text_stream(location: Location) -> Iterator[TextIO]:
    """Open a UTF-8 file. Its lines end as they do there."""
    try:
        with unpacking(location) as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")  # type: ignore[type-var]
    except UnicodeDecodeError as error:
        raise _not_text(location, error.object) from None


def _not_text(location: Location, sample: bytes) -> DistlbpError:
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not _CONTROL.search(sample):
        return DistlbpError(
            f'{location} is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
        )
    if sample.startswith(_OLD_WORKBOOK):
        return DistlbpError(f"{location} is an old or encrypted workbook. Save it as plain .xlsx.")
    return DistlbpError(
        f"{location} is a binary file of a kind that is not read here. A table is text, .xlsx or "
        "Parquet, and a compressed file's name ends in .gz."
    )


def check_line(location: Location, line: str, longest: int) -> str:
    if "\0" in line:
        raise _not_text(location, b"\0")
    if len(line) == longest:
        raise DistlbpError(f"{location} is not text with lines of under {longest:,} characters.")
    return line


def checked_lines(location: Location, text: TextIO, longest: int) -> Iterator[str]:
    while line := text.readline(longest):
        yield check_line(location, line, longest)


def text_lines(location: Location) -> Generator[str, None, None]:
    with text_stream(location) as text:
        yield from checked_lines(location, text, MAX_LINE_LENGTH)


def word_lines(location: Location) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is neither empty nor a ``#`` comment."""
    for number, line in enumerate(text_lines(location), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            yield number, words


class Element(NamedTuple):
    tag: str  # Without its namespace.
    attributes: dict[str, str]
    depth: int  # The root's is 0.


class _Collector:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.elements: list[Element] = []
        self.depth = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if self.depth >= MAX_XML_DEPTH:
            raise DistlbpError(f"{self.location} nests more than {MAX_XML_DEPTH} elements deep.")
        self.elements.append(Element(tag.rpartition("}")[2], attributes, self.depth))
        self.depth += 1

    def end(self, tag: str) -> None:
        self.depth -= 1


def xml_elements(location: Location) -> Iterator[Element]:
    """Each element of a plain or ``.gz`` file as it opens, without a tree and without entities."""
    collector = _Collector(location)
    parser = XMLParser(target=collector)
    total = unbroken = 0
    with unpacking(location) as stream:
        stored = location.size()
        while True:
            chunk = stream.read(_CHUNK_BYTES)
            total, unbroken = total + len(chunk), unbroken + len(chunk)
            if max(stored, total) > MAX_XML_BYTES or unbroken > MAX_ELEMENT_BYTES:
                raise DistlbpError(
                    f"{location} is too large: the limits are {MAX_XML_BYTES:,} bytes of XML, "
                    f"and {MAX_ELEMENT_BYTES:,} from one element to the next."
                )
            try:
                parser.feed(chunk) if chunk else parser.close()
            except DefusedXmlException as error:
                raise DistlbpError(f"{location} declares XML entities. Remove them.") from error
            except (ParseError, LookupError, ValueError) as error:
                raise DistlbpError(f"{location} is not well-formed XML: {error}.") from error
            if collector.elements:
                yield from collector.elements
                collector.elements, unbroken = [], 0
            if not chunk:
                return
