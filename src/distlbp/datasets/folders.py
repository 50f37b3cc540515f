"""Folders that a data set is written into."""

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.outputs import check_outside_stores


def check_folder(root: Location, marker: str, contents: str) -> None:
    """Refuse a place that is neither new, nor empty, nor marked as ours by the file `marker`."""
    check_outside_stores(root)
    is_occupied = root.names() or (root.exists() and not root.is_folder())
    if is_occupied and not (root / marker).exists():
        raise DistlbpError(
            f"{root} exists and is not a folder of {contents}. Name a new or empty folder."
        )
