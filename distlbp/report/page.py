"""Render ``report.html`` from its template, and export each table and plot that the page shows."""

import base64
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import jinja2
import pandas as pd
from PIL import Image

from distlbp import plots
from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.parts import Exhibit
from distlbp.plots.code_images import face_boxes
from distlbp.plots.selection import best_variants, contender_styles, first_fold_mask
from distlbp.report import data_tables, rate_tables
from distlbp.report.exports import Exports
from distlbp.report.tables import ReportTable
from distlbp.results import Outcome, Results, as_typed, rate_title, sweep_of
from distlbp.stages.model import Model
from distlbp.stages.templates import PATH_JOINER
from distlbp.stores.read import is_store, open_dataset
from distlbp.stores.runs import MODEL, REPORT, fold_folders


@dataclass
class ModelSection:
    """What the page shows of a contender's model. `fault` says why some of it is missing."""

    facts: list[str] = field(default_factory=list)
    plots: list[Exhibit] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    fault: str = ""


def write_page(results: Results, folder: Location, show_faces: bool, pdf: bool) -> None:
    """Write the page and its exports into `folder`. See `write_report`."""
    # Every contender is in the tables, but only these get curves and sections of their own.
    featured = best_variants(results.methods)
    first = next(iter(featured.values()))
    errors = {
        label: list(data_tables.worst_errors(label, method)) for label, method in featured.items()
    }
    faces: dict[str, bytes] = {}
    faces_fault = ""
    if show_faces:
        try:
            faces = _read_faces(results, folder, _shown_paths(errors))
        except (DistlbpError, OSError) as error:
            faces_fault = f"The faces cannot be shown. {error}"
    warnings = results.warnings()
    exports = Exports(with_pdf=pdf)
    text = _template().render(
        exports=exports,
        results=results,
        warnings=warnings,
        caveats=[note for note in results.caveats() if note not in warnings],
        labels=[sweep_of(label, method)["label"] for label, method in featured.items()],
        featured=featured,
        first=first,
        first_fold=first_fold_mask(first, "all"),
        masks_by_curve=_masks_by_curve(first),
        colours={label: style.color for label, style in contender_styles(results.methods).items()},
        models={
            label: _model_section(results, label, folder)
            for label, method in featured.items()
            if "models" in method
        },
        # Unreadable images are listed among the skipped.
        findings=sum(
            len(found) for kind, found in results["audit"].items() if kind != "unreadable"
        ),
        errors=errors,
        faces=faces,
        faces_fault=faces_fault,
    )
    (folder / REPORT).write(text.encode(errors="backslashreplace"))
    exports.write(folder)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distlbp.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # Folding constants takes longer than one rendering saves.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "rate_tables": rate_tables,
        "data_tables": data_tables,
        "draw": plots,
    }
    environment.filters |= {
        "base64": _base64,
        "grouped": "{:,}".format,
        "as_typed": as_typed,
        "rate_title": rate_title,
    }
    return environment.get_template("page.html")


def _masks_by_curve(method: Outcome) -> dict[str, list[str]]:
    """The masks that have each kind of curve, by the name of the function that plots it."""
    masks: dict[str, list[str]] = {"roc": [], "det": [], "cmc": [], "open_set": []}
    for name, mask in method["masks"].items():
        if mask["roc"]:
            masks["roc"].append(name)
            masks["det"].append(name)
        searches = mask.get("identification")
        for curve in ("cmc", "open_set"):
            if searches and searches.get(curve):
                masks[curve].append(name)
    return {curve: names for curve, names in masks.items() if names}


def _model_section(results: Results, label: str, folder: Location) -> ModelSection:
    section = ModelSection()
    try:
        for item in _describe_model(results, label, folder):
            if isinstance(item, str):
                section.facts.append(item)
            elif isinstance(item.content, pd.DataFrame):
                section.tables.append(data_tables.model_table(label, item))
            else:
                section.plots.append(item)
    except (DistlbpError, OSError) as error:
        section.fault = f"The model cannot be shown. {error}"
    return section


def _describe_model(results: Results, label: str, folder: Location) -> Iterator[str | Exhibit]:
    """The sentences, plots and tables with which a contender's first model describes itself."""
    method = results.methods[label]
    fingerprints = method["models"]
    if not fingerprints:
        if method.get("weights"):
            terms = [f"{weight:g} × {member}" for member, weight in method["weights"].items()]
            yield f"It sums z-scores: {' + '.join(terms)}."
        yield "Its features were computed elsewhere, so there is no model to show."
        return
    paths = method.get("model_paths")
    if paths:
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


def _shown_paths(errors: dict[str, list[ReportTable]]) -> set[str]:
    """The names of the samples in those worst errors that the page shows."""
    paths = set()
    for tables in errors.values():
        for table in tables:
            for _, query, _, target, *_ in table.shown_rows:
                paths |= {str(query), str(target)}
    return paths


def _read_faces(results: Results, folder: Location, paths: set[str]) -> dict[str, bytes]:
    """JPEG files of the face boxes of these samples. A template is shown by its first image."""
    if "faces" not in results["run"]:
        raise DistlbpError("These results were made from scores alone.")
    location = Location.of(results["run"]["faces"])
    if not is_store(location) and is_store(folder / location.name):
        location = folder / location.name  # The run's folder has moved, with the faces in it.
    faces = open_dataset(location)
    if "image" not in faces:
        raise DistlbpError(f"{location} is not a faces store.")
    is_usable = faces["failure"].to_numpy() == ""
    stored_rows = {path: row for row, path in enumerate(faces["path"].to_numpy()) if is_usable[row]}
    rows = {}
    for path in paths:
        image_path = path if path in stored_rows else path.partition(PATH_JOINER)[0]
        if image_path in stored_rows:
            rows[path] = stored_rows[image_path]
    if not rows:
        return {}
    boxes = face_boxes(faces["image"].isel(sample=list(rows.values())).to_numpy())
    return {path: _to_jpeg(box) for path, box in zip(rows, boxes, strict=True)}


def _to_jpeg(image: Array) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=85)
    return stream.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
