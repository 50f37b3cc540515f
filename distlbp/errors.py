"""The errors that a user can act on."""

import re
from collections.abc import Iterable
from typing import Any

_PASSWORD = re.compile(r"(://[^\s/:@\"]*:)[^\s/\"]*@")

_ASSIGNMENT = re.compile(r"((?:\([^()]*\)|\[[^\[\]]*\]|[^=])*+)=(.*)", re.DOTALL)
_LONGEST_LABEL = 64


class DistlbpError(Exception):
    """A fault in the input or the surroundings. The message names the cause and what to do."""

    def __str__(self) -> str:
        return without_passwords(super().__str__())


class DamagedStoreError(DistlbpError):
    """A stored object is missing or fails its checksum."""


class TemporaryError(DistlbpError):
    """A failure that a later attempt may survive: an outage, no workers, or a busy output."""


def without_passwords(text: str) -> str:
    """Hide the passwords of URLs in a text, since messages and results get passed on.

    >>> without_passwords("ftp://ann:p@ss@lab:21/a@b and https://lab:80/c")
    'ftp://ann:***@lab:21/a@b and https://lab:80/c'
    """
    return _PASSWORD.sub(r"\1***@", text)


def some_of(names: Iterable[object], most: int = 5) -> str:
    """List the first few names for a message, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def check_type(name: str, value: object, kind: Any, description: str) -> None:
    """Refuse an argument that is no instance of `kind`, which `description` puts in words."""
    if not isinstance(value, kind):
        raise DistlbpError(f"`{name}` must be {description}; got {type(value).__name__}.")


def check_seed(seed: int) -> None:
    """Refuse a seed that does not fit 32 bits."""
    if not 0 <= seed < 2**32:
        raise DistlbpError(f"A seed is a whole number from 0 to {2**32 - 1}; got {seed}.")


def split_assignment(text: str) -> tuple[str, str] | None:
    """The two sides of ``NAME=VALUE``, or None. An equals sign in brackets belongs to the name.

    >>> split_assignment("LBP (r=2) = a=b")
    ('LBP (r=2)', 'a=b')
    """
    found = _ASSIGNMENT.fullmatch(text)
    return (found[1].strip(), found[2].strip()) if found else None


def check_contender_label(label: str) -> None:
    """Refuse a label that a table cannot show, or that the command line could not name."""
    is_one_line = label.isprintable() and label == label.strip()
    if not (is_one_line and 0 < len(label) <= _LONGEST_LABEL) or split_assignment(label):
        raise DistlbpError(
            f"A label is one line of up to {_LONGEST_LABEL} characters, with no space at either "
            f"end, and with = only in brackets, as in 'LBP (r=2)'; got {label!r}."
        )


def check_label(label: str) -> None:
    """Refuse a name for a plug-in's part that cannot be the name of its folder in a run."""
    if not re.fullmatch(r"[^\W_][\w+-]{0,63}", label) or label.lower() == "previous":
        raise DistlbpError(
            f"A name has up to 64 letters, digits, - and _, and is not `previous`; got {label!r}."
        )
