"""What a user gives as SOURCE, as one table."""

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.folders import is_image, read_folder
from distlbp.formats.manifest import read_manifest, write_manifest
from distlbp.locations import Location, PathLike

__all__ = ["read_source", "write_manifest"]

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def read_source(
    source: PathLike, *, pattern: str | None = None, require_subject: bool = True
) -> pd.DataFrame:
    """List the images of a folder or a CSV manifest, without checking that they exist.

    Parameters
    ----------
    pattern
        For a folder: where its names hold the columns, such as ``{subject}/{session}/*``.
    require_subject
        If false, a folder of any layout, a single image and a manifest without subjects
        are accepted too, and an unknown subject is ``""``.

    Returns
    -------
    pandas.DataFrame
        One row per listed image, with a RangeIndex and these columns:

        - `path`: as the manifest has it, with forward slashes, or relative to the folder;
        - `location`: the absolute path or URL;
        - `subject`, and where given `split` and `template`: text;
        - where given, landmarks: float64, the eye and mouth corner with the smaller x first;
        - other metadata: int64, float64, datetime64 or text. A blank is NaN, NaT or ``""``.
    """
    location = Location.of(source)
    if location.is_folder():
        return read_folder(location, pattern=pattern, require_subject=require_subject)
    if not location.exists():
        raise DistlbpError(f"There is no folder or file {location}.")
    if pattern is not None:
        raise DistlbpError(f"--pattern describes a folder, but {location} is a file.")
    if location.name.lower().endswith(_WORKBOOKS):
        raise DistlbpError(f'{location} is a workbook. Save the sheet as "CSV UTF-8" and use that.')
    if not is_image(location):
        return read_manifest(location, require_subject=require_subject)
    if require_subject:
        raise DistlbpError(
            f"{location} is one image, without a subject. Give a folder with one subfolder "
            "for each subject, or a manifest with the columns path and subject."
        )
    return pd.DataFrame({"path": [location.name], "location": [location.url], "subject": [""]})
