"""The errors that a user can act on."""

import re
from collections.abc import Iterable


class DistlbpError(Exception):
    """A fault in the input or the surroundings. The message names the cause and what to do."""


class DamagedStoreError(DistlbpError):
    """A stored object is missing or fails its checksum."""


def some_of(names: Iterable[object], most: int = 5) -> str:
    """List the first few names for a message, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise DistlbpError(f"A seed is a whole number from 0 to {2**32 - 1}; got {seed}.")


def check_label(label: str) -> None:
    """A label names a folder of a run."""
    if not re.fullmatch(r"[^\W_][\w+-]{0,63}", label) or label.lower() == "previous":
        raise DistlbpError(
            f"A name has up to 64 letters, digits, - and _, and is not `previous`; got {label!r}."
        )
