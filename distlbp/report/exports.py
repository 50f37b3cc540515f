"""Folders of exported files, which users may add to and edit."""

import hashlib
import json
import re
from collections.abc import Container

from distlbp.locations import Location
from distlbp.runtime.progress import log

#: Lists each file that distlbp wrote, with the digest of what it wrote.
_RECORD = ".distlbp.json"
_LONGEST_STEM = 60


def file_stem(name: str, taken: Container[str]) -> str:
    """A name that is safe on any file system and in LaTeX, and not yet taken."""
    stem = plain = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST_STEM].strip("-")
    number = 1
    while stem in taken:
        number += 1
        stem = f"{plain}-{number}"
    return stem


def replace_exports(folder: Location, files: dict[str, bytes]) -> None:
    """Write these files and remove earlier exports. Any other or edited file is left alone."""
    if folder.exists() and not folder.is_folder():
        log.warning("%s is a file, so nothing is exported there.", folder)
        return
    recorded, present = _recorded(folder), set(folder.names())
    ours = {
        name: digest
        for name in present & {name for name, _ in recorded}
        if not (folder / name).is_folder()
        and (name, digest := _digest((folder / name).read())) in recorded
    }
    for name in sorted(present & files.keys() - ours.keys()):
        log.warning(
            "%s is not as distlbp wrote it, so it is not brought up to date.", folder / name
        )
    written = {name: data for name, data in files.items() if name in ours or name not in present}
    # Recorded first, old and new, so that an interruption leaves no file unaccounted for.
    record = [*ours.items(), *((name, _digest(data)) for name, data in written.items())]
    (folder / _RECORD).write(json.dumps(record).encode())
    for name, data in written.items():
        (folder / name).write(data)
    for name in ours.keys() - written.keys():
        (folder / name).remove()


def _recorded(folder: Location) -> set[tuple[str, str]]:
    try:
        return {(name, digest) for name, digest in json.loads((folder / _RECORD).read())}
    except (FileNotFoundError, ValueError, TypeError):
        return set()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
