"""Gathers a run's tables and plots into one page, and exports them."""

import base64
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.parts import Exhibit
from distlbp.plots import curves
from distlbp.plots.canvas import COLOURS, Plot
from distlbp.report import rate_tables, run_tables, worst
from distlbp.report.exports import file_stem, replace_exports
from distlbp.report.table import Number, Table, rate
from distlbp.stages.model import Model
from distlbp.stores.runs import MODEL, fold_folders

_MOST_PLOTTED_MASKS = 12


@dataclass(frozen=True)
class Picture:
    svg: bytes
    description: str


@dataclass
class Exports:
    """The page's tables and plots, by the names of their files."""

    tables: dict[str, Table] = field(default_factory=dict)
    plots: dict[str, bytes] = field(default_factory=dict)

    def add_tables(self, tables: Iterable[Table]) -> list[Table]:
        """Returns those with any rows, each under a name of its own."""
        added = []
        for table in tables:
            if table.rows:
                added.append(replace(table, name=file_stem(table.name, self.tables)))
                self.tables[added[-1].name] = added[-1]
        return added

    def add_plot(self, name: str, plot: Plot, description: str) -> Picture:
        self.plots[file_stem(name, self.plots)] = svg = plot.to_svg()
        return Picture(svg, description)

    def write(self, folder: Location) -> None:
        files = {f"{name}.csv": table.to_csv() for name, table in self.tables.items()}
        files |= {f"{name}.tex": table.to_latex() for name, table in self.tables.items()}
        replace_exports(folder / "tables", files)
        replace_exports(folder / "plots", {f"{name}.svg": svg for name, svg in self.plots.items()})


def write_page(results: dict[str, Any], folder: Location, page: Location, show_faces: bool) -> None:
    exports, methods = Exports(), results["methods"]
    tables = {
        "headline": [rate_tables.accuracy(results), rate_tables.summary(results)],
        "rates": [
            rate_tables.verification(results),
            rate_tables.identification(results),
            rate_tables.comparisons(results),
        ],
        "groups": rate_tables.groups(results),
        "data": [run_tables.folds(results), run_tables.masks(results)],
        "audit": [run_tables.skipped(results), *run_tables.audit(results)],
        "times": [run_tables.times(results)],
    }
    errors = {
        name: {kind: worst.worst_errors(method, kind) for kind in worst.KINDS}
        for name, method in methods.items()
    }
    faces, faces_fault = _faces(results, folder, errors) if show_faces else ({}, "")
    text = _template().render(
        results=results,
        colours={name: COLOURS[at % len(COLOURS)] for at, name in enumerate(methods)},
        tables={part: exports.add_tables(listed) for part, listed in tables.items()},
        curves={
            "roc": _curves(exports, results, curves.roc, lambda mask: mask["roc"]),
            "det": _curves(exports, results, curves.det, lambda mask: mask["roc"]),
            "cmc": _curves(exports, results, curves.cmc, _searches("cmc")),
            "open_set": _curves(exports, results, curves.open_set, _searches("open_set")),
        },
        most_masks=_MOST_PLOTTED_MASKS,
        distributions=[
            exports.add_plot(
                f"{name}-scores",
                curves.score_distributions(results, methods=name),
                f"Genuine and impostor scores of {name}",
            )
            for name in methods
        ],
        models={name: _model(exports, results, name, folder) for name in methods},
        errors={
            name: [
                (table, listed[: worst.SHOWN])
                for kind, listed in by_kind.items()
                for table in exports.add_tables([worst.worst_table(name, kind, listed)])
            ]
            for name, by_kind in errors.items()
        },
        faces=faces,
        faces_fault=faces_fault,
    )
    page.write(text.encode(errors="backslashreplace"))
    exports.write(folder)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distlbp.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["grouped"] = "{:,}".format
    return environment.get_template("page.html")


def _searches(key: str) -> Callable[[dict[str, Any]], Any]:
    return lambda mask: mask.get("identification", {}).get(key)


def _curves(
    exports: Exports,
    results: dict[str, Any],
    draw: Callable[..., Plot],
    has_curve: Callable[[dict[str, Any]], Any],
) -> list[Picture]:
    """A plot for each mask, so that they can flow on a narrow screen; one for a single method."""
    methods, kind = list(results["methods"].values()), draw.__name__
    masks = [name for name, mask in methods[0]["masks"].items() if has_curve(mask)]
    masks = masks[:_MOST_PLOTTED_MASKS]
    title = f"{kind.upper().replace('OPEN_SET', 'Open-set')} curves"
    if len(methods) == 1 and masks:
        return [exports.add_plot(kind, draw(results, masks=masks), title)]
    return [
        exports.add_plot(f"{kind}-{mask}", draw(results, masks=[mask]), f"{title}, mask {mask}")
        for mask in masks
    ]


def _model(
    exports: Exports, results: dict[str, Any], name: str, folder: Location
) -> dict[str, Any]:
    """What the parts of a contender's model say of themselves."""
    method = results["methods"][name]
    shown: dict[str, Any] = {"facts": [], "plots": [], "tables": [], "fault": ""}
    try:
        items = list(_descriptions(method, name, folder, len(results["protocol"]["folds"])))
    except (DistlbpError, OSError) as error:
        items, shown["fault"] = [], f"The model cannot be shown. {error}"
    for item in items:
        if isinstance(item, str):
            shown["facts"].append(item)
        elif isinstance(item.content, pd.DataFrame):
            shown["tables"] += exports.add_tables([_table(f"{name}-{item.name}", item)])
        else:
            shown["plots"].append(exports.add_plot(f"{name}-{item.name}", item.content, item.title))
    return shown | {"parameters": run_tables.parameters(method)}


def _descriptions(
    method: dict[str, Any], name: str, folder: Location, folds: int
) -> Iterator[str | Exhibit]:
    if not method["models"]:
        yield "Its scores or features were computed elsewhere, so there is no model to show."
        return
    location = fold_folders(folder, name, folds)[0] / MODEL
    model = Model.open(location)
    if model.dataset.attrs["fingerprint"] != method["models"][0]:
        raise DistlbpError(f"The one in {location} is of another run.")
    yield from [f"This is the first of {len(method['models'])} models."] * (
        len(method["models"]) > 1
    )
    yield from model.describe()


def _table(name: str, exhibit: Exhibit) -> Table:
    def cell(value: Any) -> str | Number:
        return (
            value
            if isinstance(value, str)
            else (rate if isinstance(value, float) else Number)(value)
        )

    rows = [list(map(cell, row)) for row in exhibit.content.itertuples(index=False)]
    return Table(name, exhibit.title, list(exhibit.content), rows, "Shares are in %.")


def _faces(
    results: dict[str, Any], folder: Location, errors: dict[str, dict[str, list[dict[str, Any]]]]
) -> tuple[dict[str, bytes], str]:
    """The pictures of the errors that are shown, or why there are none."""
    paths = {
        error[side]["path"]
        for by_kind in errors.values()
        for listed in by_kind.values()
        for error in listed[: worst.SHOWN]
        for side in ("query", "target")
    }
    try:
        return worst.face_pictures(results, folder, paths), ""
    except (DistlbpError, OSError) as error:
        return {}, f"The faces cannot be shown. {error}"
