"""Audit: list what in a source would make its results untrustworthy."""

from typing import Any

from distlbp.images.audit import audit_faces
from distlbp.images.pictures import Source
from distlbp.locations import PathLike
from distlbp.stages.ingest import inspect_faces


def audit(
    source: Source,
    *,
    pattern: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
) -> dict[str, list[dict[str, Any]]]:
    """List what is wrong or doubtful in a faces store, or in anything that `ingest` takes.

    The keys are the kinds of finding, such as ``duplicates``. Each entry has `paths` and a
    `reason`. Overlap is judged by the `split` column, if any. The options are those of `ingest`.

    >>> photos = distlbp.write_drawn_faces(tmp_path / "drawn", subjects=2, images=2)
    >>> distlbp.audit(photos)["conflicts"]
    []
    """
    return audit_faces(inspect_faces(source, pattern=pattern, detect=detect, detector=detector))
