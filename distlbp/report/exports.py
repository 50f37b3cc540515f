"""The folders that the report's tables and plots are exported to.

Users may add files to those folders and edit what is there. Only a file that is still exactly as
distlbp wrote it is ever replaced or removed.
"""

import hashlib
import json
import re
from collections.abc import Container

from distlbp.locations import Location
from distlbp.plots.canvas import Plot
from distlbp.report.latex import to_latex
from distlbp.report.tables import ReportTable
from distlbp.runtime.progress import log

#: In each folder of exports: lists every file that distlbp wrote, with the digest of its content.
_RECORD = ".distlbp.json"
_MAX_STEM_LENGTH = 60


class Exports:
    """Collects the tables and plots that the template shows, to write them as files."""

    def __init__(self, with_pdf: bool) -> None:
        self._with_pdf = with_pdf
        self._tables: dict[str, ReportTable] = {}
        self._plot_stems: set[str] = set()
        self._plot_files: dict[str, bytes] = {}

    def add_table(self, table: ReportTable) -> str:
        """Returns the stem that its files get."""
        stem = file_stem(table.name, self._tables)
        self._tables[stem] = table
        return stem

    def add_plot(self, name: str, plot: Plot) -> bytes:
        """Returns the plot as SVG."""
        stem = file_stem(name, self._plot_stems)
        self._plot_stems.add(stem)
        svg = plot.to_svg()
        self._plot_files[f"{stem}.svg"] = svg
        if self._with_pdf:
            self._plot_files[f"{stem}.pdf"] = plot.to_pdf()
        return svg

    def write(self, folder: Location) -> None:
        table_files = {}
        for stem, table in self._tables.items():
            table_files[f"{stem}.csv"] = table.to_csv()
            table_files[f"{stem}.tex"] = to_latex(table)
        replace_exports(folder / "tables", table_files)
        replace_exports(folder / "plots", self._plot_files)


def file_stem(name: str, taken: Container[str]) -> str:
    """A name that is safe on any file system and in LaTeX, and not yet taken."""
    stem = plain = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_MAX_STEM_LENGTH].strip("-")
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
    present = set(folder.names())
    ours = _unedited_exports(folder, present)
    for name in sorted((present & files.keys()) - ours.keys()):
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


def _unedited_exports(folder: Location, present: set[str]) -> dict[str, str]:
    """The digests of those present files that are still as distlbp wrote them, by name."""
    try:
        recorded = {(name, digest) for name, digest in json.loads((folder / _RECORD).read())}
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    unedited = {}
    for name in present & {name for name, _ in recorded}:
        if not (folder / name).is_folder():
            digest = _digest((folder / name).read())
            if (name, digest) in recorded:
                unedited[name] = digest
    return unedited


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
