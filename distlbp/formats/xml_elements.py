"""XML from users, streamed without building a tree and without entities."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from distlbp.errors import DistlbpError
from distlbp.formats.files import unpacking
from distlbp.locations import Location

#: After decompression. A million signatures take about a third of this.
MAX_XML_BYTES = 512 * 2**20
MAX_XML_DEPTH = 32
MAX_ELEMENT_BYTES = 2**20

_CHUNK_BYTES = 1 << 16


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
    """Each element of a plain or ``.gz`` file, in the order of the opening tags."""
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
