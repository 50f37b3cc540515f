"""Plots, tables and the HTML page."""

from distlbp.locations import PathLike

RESULTS = "results.json"
REPORT = "report.html"


def write_report(folder: PathLike, *, show_faces: bool = False) -> None:
    pass
