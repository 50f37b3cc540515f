"""Fills the page's template, which exports each table and plot as it shows it."""

import base64
import io
import os
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from distlbp import plots
from distlbp.errors import DistlbpError
from distlbp.faces import FACE_BOX, FaceBlock, unknown_landmarks
from distlbp.locations import Location
from distlbp.plots.canvas import COLOURS, Plot
from distlbp.report import decisions, tables
from distlbp.report.exports import Table, file_stem, replace_exports
from distlbp.results import Outcome, Results, as_typed, headline, rate_and_deviation, sweep_of
from distlbp.stages.model import Model
from distlbp.stages.templates import PATH_JOINER
from distlbp.stores.faces import open_faces
from distlbp.stores.runs import MODEL, REPORT, fold_folders
from distlbp.stores.store import is_store


class Exports:
    """The page's tables and plots, by the names of their files."""

    def __init__(self, pdf: bool) -> None:
        self.pdfs: dict[str, bytes] | None = {} if pdf else None
        self.tables: dict[str, Table] = {}
        self.plots: dict[str, bytes] = {}

    def add_table(self, table: Table) -> str:
        """Returns the name that its files get."""
        self.tables[stem := file_stem(table.name, self.tables)] = table
        return stem

    def add_plot(self, name: str, plot: Plot) -> bytes:
        self.plots[stem := file_stem(name, self.plots)] = svg = plot.to_svg()
        if self.pdfs is not None:
            self.pdfs[f"{stem}.pdf"] = plot.to_pdf()
        return svg

    def write(self, folder: Location) -> None:
        files = {f"{name}.csv": table.to_csv() for name, table in self.tables.items()}
        files |= {f"{name}.tex": table.to_latex() for name, table in self.tables.items()}
        replace_exports(folder / "tables", files)
        plots = {f"{name}.svg": svg for name, svg in self.plots.items()}
        replace_exports(folder / "plots", plots | (self.pdfs or {}))


def write_page(results: Results, folder: Location, show_faces: bool, pdf: bool) -> None:
    exports, featured = Exports(pdf), _featured(results)
    labels = {name: sweep_of(name, method)["label"] for name, method in results.methods.items()}
    order = [labels[name] for name in featured]
    errors = {name: list(tables.worst_errors(name, method)) for name, method in featured.items()}
    try:
        faces, faces_fault = _faces(results, folder, errors) if show_faces else {}, ""
    except (DistlbpError, OSError) as error:
        faces, faces_fault = {}, f"The faces cannot be shown. {error}"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distlbp.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # Folding constants takes longer than one rendering saves.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "exports": exports,
        "tables": tables,
        "decisions": decisions,
        "draw": plots,
    }
    environment.filters |= {"base64": _base64, "grouped": "{:,}".format, "as_typed": as_typed}
    text = environment.get_template("page.html").render(
        results=results,
        labels=order,
        featured=featured,
        colours={name: COLOURS[order.index(each) % len(COLOURS)] for name, each in labels.items()},
        models={
            name: _model(results, name, folder) for name, m in featured.items() if "models" in m
        },
        errors=errors,
        faces=faces,
        faces_fault=faces_fault,
    )
    (folder / REPORT).write(text.encode(errors="backslashreplace"))
    exports.write(folder)


def _featured(results: Results) -> dict[str, Outcome]:
    """The contenders that get curves and sections of their own: each label's best variant."""
    by_label: dict[str, list[tuple[float, str]]] = {}
    for name, method in results.methods.items():
        rate, _ = rate_and_deviation(method, "all", headline(method, "all"))
        by_label.setdefault(sweep_of(name, method)["label"], []).append((rate or 0, name))
    best = (max(variants, key=lambda variant: variant[0]) for variants in by_label.values())
    return {name: results.methods[name] for _, name in best}


def _model(results: Results, label: str, folder: Location) -> dict[str, Any]:
    """What the parts of a contender's model say of themselves."""
    shown: dict[str, Any] = {"facts": [], "plots": [], "tables": [], "fault": ""}
    try:
        for item in _descriptions(results, label, folder):
            if isinstance(item, str):
                shown["facts"].append(item)
            elif isinstance(item.content, pd.DataFrame):
                shown["tables"].append(tables.exhibited(label, item))
            else:
                shown["plots"].append(item)
    except (DistlbpError, OSError) as error:
        shown["fault"] = f"The model cannot be shown. {error}"
    return shown


def _descriptions(results: Results, label: str, folder: Location) -> Iterator[Any]:
    method = results.methods[label]
    if not (fingerprints := method["models"]):
        if shares := method.get("weights"):
            yield f"It sums z-scores: {' + '.join(f'{v:g} × {k}' for k, v in shares.items())}."
        yield "Its features were computed elsewhere, so there is no model to show."
        return
    if paths := method.get("model_paths"):
        is_elsewhere = os.path.isabs(paths[0]) or not Location(paths[0]).is_local
        location = Location(paths[0]) if is_elsewhere else folder / paths[0]
    else:
        location = fold_folders(folder, label, len(results["protocol"]["folds"]))[0] / MODEL
    model = Model.open(location)
    if model.dataset.attrs["fingerprint"] != fingerprints[0]:
        raise DistlbpError(f"The one in {location} is of another run.")
    if len(fingerprints) > 1:
        yield f"This is the first of {len(fingerprints)} models."
    yield from model.describe()


def _faces(results: Results, folder: Location, errors: dict[str, list[Table]]) -> dict[str, bytes]:
    """JPEG files of the face boxes of the errors shown, by path. A template has its first image."""
    if "faces" not in results["run"]:
        raise DistlbpError("These results were made from scores alone.")
    named = Location.of(results["run"]["faces"])
    moved_with_folder = not is_store(named) and is_store(folder / named.name)
    faces = open_faces(folder / named.name if moved_with_folder else named)
    rows = dict(zip(faces.table["path"], faces.rows, strict=True))
    shown = (row for each in errors.values() for table in each for row in table.rows[: table.most])
    paths = {str(path) for _, query, _, target, *_ in shown for path in (query, target)}
    found = {path: rows.get(path, rows.get(path.partition(PATH_JOINER)[0])) for path in paths}
    found = {path: row for path, row in found.items() if row is not None}
    crops = faces.array.take(np.array(list(found.values()), np.int64))
    boxes = FaceBlock(crops, unknown_landmarks(len(crops))).view(FACE_BOX, "none")
    return {path: _jpeg(Image.fromarray(box)) for path, box in zip(found, boxes, strict=True)}


def _jpeg(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return stream.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
