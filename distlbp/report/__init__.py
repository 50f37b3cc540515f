"""The report of a run: an HTML page, with its tables and plots as files beside it."""

from distlbp.locations import Location, PathLike
from distlbp.stores.runs import REPORT, read_results


def write_report(folder: PathLike, *, show_faces: bool = False, pdf: bool = False) -> Location:
    """Write ``report.html``, ``tables/`` and ``plots/`` from a run's results and models.

    Parameters
    ----------
    folder : the output folder of `run` or `evaluate`
    show_faces : add pictures of the worst errors. Otherwise nothing in the report shows a face.
    pdf : write each plot as PDF too

    Returns
    -------
    Where the page is.
    """
    from distlbp.report.page import write_page  # It imports matplotlib, which is slow.

    folder = Location.of(folder)
    write_page(read_results(folder), folder, show_faces, pdf)
    return folder / REPORT
