"""Checks that an output goes neither into a store nor over a user's own files."""

from distlbp.errors import DistlbpError
from distlbp.locations import Location

PLAN = "record/plan"
CONTENTS = "record/contents"
ROOT_METADATA = "zarr.json"


def is_store(location: Location) -> bool:
    """Whether distlbp made this folder, finished or not."""
    try:
        return (location / PLAN).exists() or (location / CONTENTS).exists()
    except DistlbpError:
        # Many servers refuse a name that they lack, such as one below a file.
        if location.is_folder() or not location.exists():
            raise
        return False


def check_outside_stores(output: Location) -> None:
    """Refuse an output that lies inside a store or a gallery, by whatever name."""
    for folder in dict.fromkeys([*output.parents[::-1], *output.resolved().parents[::-1]]):
        try:
            is_taken = is_store(folder)
        except DistlbpError as error:
            # A user's rights may begin below the root of a bucket.
            if not isinstance(error.__cause__, PermissionError):
                raise
            continue
        if is_taken:
            raise DistlbpError(
                f"{output} lies inside {folder}, a store or gallery that is left alone. "
                "Choose a place outside it."
            )


def check_folder(root: Location, marker: str, contents: str) -> None:
    """Refuse a place that is neither new, nor empty, nor marked as ours by the file `marker`."""
    check_outside_stores(root)
    is_occupied = root.names() or (root.exists() and not root.is_folder())
    if is_occupied and not (root / marker).exists():
        raise DistlbpError(
            f"{root} exists and is not a folder of {contents}. Name a new or empty folder."
        )
