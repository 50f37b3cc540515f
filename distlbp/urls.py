"""The text of fsspec URLs, taken apart and put together."""

import html
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

#: Caches, then the protocol that holds the files.
URL_START = re.compile(r"((?:\w*cached?::)*)([A-Za-z][\w+.-]*)://")
ARCHIVES = ("zip", "tar", "libarchive")
_WEB = ("http", "https")


class Url(NamedTuple):
    """The parts of a URL such as ``simplecache::zip://faces/1.jpg::s3://bucket/all.zip``.

    Attributes
    ----------
    caches : such as ``simplecache::``, or empty
    host : the host or the bucket. None where the protocol has neither.
    path : below the host, without a leading slash
    suffix : ``::ARCHIVE``, or a web address's ``?QUERY``
    """

    caches: str
    protocol: str
    host: str | None
    path: str
    suffix: str

    @classmethod
    def split(cls, text: str) -> "Url":
        start = URL_START.match(text)
        assert start is not None
        caches, protocol = start.groups()
        rest = text[start.end() :]
        path = rest
        if protocol in _WEB:
            path = rest.partition("?")[0]
        elif protocol in ARCHIVES or "://" in rest.partition("::")[2]:
            path = rest.partition("::")[0]  # Elsewhere a name may hold two colons.
        suffix = rest[len(path) :]
        if protocol == "memory" or suffix.startswith("::"):
            return cls(caches, protocol, None, path, suffix)
        host, _, path = path.partition("/")
        return cls(caches, protocol, host, path, suffix)

    def __str__(self) -> str:
        path = self.path
        if self.host is not None:
            path = f"{self.host}/{path}" if path else self.host
        return f"{self.caches}{self.protocol}://{path}{self.suffix}"

    @property
    def is_web(self) -> bool:
        return self.protocol in _WEB

    @property
    def archive(self) -> str:
        """The URL of the archive that it lies in, or ""."""
        return self.suffix[2:] if self.suffix.startswith("::") else ""

    @property
    def name(self) -> str:
        name = posixpath.basename(self.path) or self.host or ""
        return unquote(name) if self.is_web else name

    def at(self, path: str) -> "Url":
        """The same host or archive, with another path."""
        return self._replace(path=path)

    def normal(self) -> "Url":
        """Without ``.``, ``..`` or a last slash. Other keys of a bucket may hold two slashes."""
        if {".", ".."} & set(self.path.split("/")):
            return self.at(posixpath.normpath(f"/{self.path}").lstrip("/"))
        return self.at(self.path.rstrip("/"))

    def child(self, name: str) -> "Url":
        name = quote(name, errors="surrogateescape") if self.is_web else name
        return self.at(f"{self.path.rstrip('/')}/{name}" if self.path else name)


def linked_name(link: str) -> str:
    """The entry that a link on a folder's web page names. Blank for links that sort or leave."""
    path = posixpath.normpath(html.unescape(link))
    is_other = path in (".", "..") or re.search("[/?#]", path) or re.match("[a-z]+:", link)
    return "" if is_other else unquote(path, errors="surrogateescape")
