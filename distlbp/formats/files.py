"""Opening the files that users bring, with errors that name them, and saying what was read."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple, TextIO, TypeVar, cast
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from distlbp.errors import DistlbpError, some_of, without_passwords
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

log = logging.getLogger("distlbp")

#: One thread reads about as fast as this many parse.
_PARSER_THREADS = 3
_CHUNK_BYTES = 1 << 16
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x19]")
_OLD_WORKBOOK_MAGIC = b"\xd0\xcf\x11\xe0"

_SAVE_ARRAYS = (
    "Save embeddings as .npz, with numpy.savez(file, embeddings=rows, subjects=names), and "
    "anything else as a CSV table."
)
_UNPACK_IMAGES = "Unpack its images into a folder with one subfolder for each subject."


class _OtherFormat(NamedTuple):
    """A format that is common in the field and is not read, by its extensions or first bytes."""

    extensions: tuple[str, ...]
    magic: bytes | None
    description: str
    advice: str


_OTHER_FORMATS = (
    _OtherFormat((".pt", ".pth"), None, "a PyTorch file, which could run code", _SAVE_ARRAYS),
    _OtherFormat(
        (".pkl", ".pickle", ".joblib"),
        rb"\x80[\2-\5]",
        "a Python pickle, which is never loaded because it could run code",
        _SAVE_ARRAYS,
    ),
    _OtherFormat((".json", ".jsonl"), rb'\s*(?:\[\s*)?\{\s*"', "a JSON file", _SAVE_ARRAYS),
    _OtherFormat((".safetensors",), None, "a safetensors file", _SAVE_ARRAYS),
    _OtherFormat((".h5", ".hdf5"), rb"\x89HDF", "an HDF5 file", _SAVE_ARRAYS),
    _OtherFormat((".arrow", ".feather"), b"ARROW1", "an Arrow file", "Save it as Parquet."),
    _OtherFormat((".rec",), b"\x0a#\xd7\xce", "an MXNet RecordIO file", _UNPACK_IMAGES),
    _OtherFormat((".tfrecord", ".tfrecords"), None, "a TFRecord file", _UNPACK_IMAGES),
)


def refuse_other_formats(location: Location, first_bytes: bytes) -> None:
    """If a file is in a known format that is not read, say which and what to convert it to."""
    name = location.name.lower().removesuffix(".gz")
    for other in _OTHER_FORMATS:
        if name.endswith(other.extensions) or (other.magic and re.match(other.magic, first_bytes)):
            raise DistlbpError(f"{location} is {other.description}. {other.advice}")


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "pair"), counted(6000, "pair")
    ('1 pair', '6,000 pairs')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def log_reading(
    location: Location, what: str, details: Sequence[str] = (), left_out: Sequence[str] = ()
) -> None:
    """Log a reader's one line: what it read, how it took it, and what it left out."""
    line = f"Read {what} from {location}"
    if details:
        line += ": " + "; ".join(details)
    if left_out:
        line += ". Left out: " + some_of(left_out, 10)
    log.info("%s.", without_passwords(line))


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
    with ThreadPoolExecutor(_PARSER_THREADS) as pool:
        started = ((block, pool.submit(parse, block)) for block in blocks)
        waiting = deque(islice(started, _PARSER_THREADS))
        while waiting:
            waiting.extend(islice(started, 1))
            block, result = waiting.popleft()
            yield block, result.result()


def file_version(location: Location) -> str:
    """A key for caches, made of the file's size, time and so on, which changes when it does."""
    with location.reaching() as filesystem:
        return str(filesystem.info(location.path))


@contextmanager
def text_stream(location: Location) -> Iterator[TextIO]:
    """Open a UTF-8 file. Its lines end as they do there."""
    try:
        with unpacking(location) as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")  # type: ignore[type-var]
    except UnicodeDecodeError as error:
        # The error holds only the bytes that were being decoded, which may be a single one.
        with unpacking(location) as stream:
            start = stream.read(_CHUNK_BYTES)
        raise _not_text(location, start + error.object) from None


def _not_text(location: Location, sample: bytes) -> DistlbpError:
    is_utf16 = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_utf16 or not _CONTROL_CHARACTER.search(sample):
        return DistlbpError(
            f'{location} is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8").'
        )
    if sample.startswith(_OLD_WORKBOOK_MAGIC):
        return DistlbpError(f"{location} is an old or encrypted workbook. Save it as plain .xlsx.")
    return DistlbpError(
        f"{location} is a binary file of a kind that is not read here. A table is text, .xlsx or "
        "Parquet, and a compressed file's name ends in .gz."
    )


def check_line(location: Location, line: str, max_length: int) -> str:
    """Return a line that was read with the limit `max_length`, if it is a whole line of text."""
    if "\0" in line:
        raise _not_text(location, b"\0")
    if len(line) == max_length:
        raise DistlbpError(f"{location} is not text with lines of under {max_length:,} characters.")
    return line


def checked_lines(location: Location, text: TextIO, max_length: int) -> Iterator[str]:
    while line := text.readline(max_length):
        yield check_line(location, line, max_length)


def text_lines(location: Location) -> Generator[str, None, None]:
    with text_stream(location) as text:
        yield from checked_lines(location, text, MAX_LINE_LENGTH)


def word_lines(location: Location) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is neither empty nor a ``#`` comment."""
    for number, line in enumerate(text_lines(location), 1):
        words = line.split()
        if words and not words[0].startswith("#"):
            yield number, words


class XmlElement(NamedTuple):
    tag: str  # Without its namespace.
    attributes: dict[str, str]
    depth: int  # The root's is 0.


class _ElementCollector:
    """The target of an XML parser, which lists the elements as they open."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.elements: list[XmlElement] = []
        self.depth = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if self.depth >= MAX_XML_DEPTH:
            raise DistlbpError(f"{self.location} nests more than {MAX_XML_DEPTH} elements deep.")
        self.elements.append(XmlElement(tag.rpartition("}")[2], attributes, self.depth))
        self.depth += 1

    def end(self, tag: str) -> None:
        self.depth -= 1


def xml_elements(location: Location) -> Iterator[XmlElement]:
    """Each element of a plain or ``.gz`` file as it opens, without a tree and without entities."""
    collector = _ElementCollector(location)
    parser = XMLParser(target=collector)
    total_bytes = 0
    bytes_since_element = 0
    with unpacking(location) as stream:
        stored_bytes = location.size()
        while True:
            chunk = stream.read(_CHUNK_BYTES)
            total_bytes += len(chunk)
            bytes_since_element += len(chunk)
            is_too_large = max(stored_bytes, total_bytes) > MAX_XML_BYTES
            if is_too_large or bytes_since_element > MAX_ELEMENT_BYTES:
                raise DistlbpError(
                    f"{location} is too large: the limits are {MAX_XML_BYTES:,} bytes of XML, "
                    f"and {MAX_ELEMENT_BYTES:,} from one element to the next."
                )
            try:
                if chunk:
                    parser.feed(chunk)
                else:
                    parser.close()
            except DefusedXmlException as error:
                raise DistlbpError(f"{location} declares XML entities. Remove them.") from error
            except (ParseError, LookupError, ValueError) as error:
                raise DistlbpError(f"{location} is not well-formed XML: {error}.") from error
            if collector.elements:
                yield from collector.elements
                collector.elements = []
                bytes_since_element = 0
            if not chunk:
                return
