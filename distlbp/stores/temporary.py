"""Temporary folders that do not outlast the next run, even if their owner is killed."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distlbp.stores.claims import has_ended, job_attempt, process_tag, was_requeued

_NAME = re.compile(r"distlbp-([0-9a-f]{12}-[0-9]+)-(?:([0-9a-f]{12}_[0-9]+)-)?\w+")


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """An owner-only folder, named after this process. Those of ended processes are removed."""
    owner = "-".join(filter(None, [process_tag(), job_attempt()]))
    folder = Path(tempfile.mkdtemp(prefix=f"distlbp-{owner}-", dir=parent))
    try:
        for other in folder.parent.glob("distlbp-*"):
            named = _NAME.fullmatch(other.name)
            if named and (has_ended(named[1]) or was_requeued(named[2] or "")):
                shutil.rmtree(other, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
