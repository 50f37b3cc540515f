"""Plots, tables and the HTML page."""

import json
from typing import Any

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.stores.runs import REPORT, RESULTS

_PARTS = {"methods", "comparisons", "protocol", "skipped", "audit", "run"}


def write_report(folder: PathLike, *, show_faces: bool = False) -> Location:
    """Write ``report.html``, ``tables/`` and ``plots/`` from a run's results and models.

    Parameters
    ----------
    folder : the output folder of a run
    show_faces : add pictures of the worst errors. Otherwise nothing in the report shows a face.

    Returns
    -------
    Where the page is.
    """
    from distlbp.report.page import write_page

    folder = Location.of(folder)
    write_page(read_results(folder), folder, folder / REPORT, show_faces)
    return folder / REPORT


def read_results(folder: PathLike) -> dict[str, Any]:
    """The contents of a run's ``results.json``."""
    location = Location.of(folder) / RESULTS
    try:
        results = json.loads(location.read())
    except OSError as error:
        raise DistlbpError(
            f"Cannot read {location}: {error.strerror or 'no such file'}. "
            "Give the folder that `distlbp run --out` wrote."
        ) from error
    except ValueError:
        results = None
    if not isinstance(results, dict) or not results.keys() >= _PARTS:
        raise DistlbpError(
            f"{location} is damaged, or was not written by `distlbp run`. "
            "Run the experiment again; finished work is kept."
        )
    return results
