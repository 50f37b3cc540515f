"""Gathers a run's tables and plots into one page, and exports them."""

import base64
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.report import curves, rate_tables, run_tables, worst
from distlbp.report.canvas import COLOURS, Plot
from distlbp.report.exports import file_stem, replace_exports
from distlbp.report.learnt import describe_model
from distlbp.report.table import Table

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
    learnt = describe_model(results, name, folder)
    return {
        "facts": learnt.facts,
        "fault": learnt.fault,
        "plots": [exports.add_plot(stem, *described) for stem, described in learnt.plots.items()],
        "tables": exports.add_tables(learnt.tables),
        "parameters": run_tables.parameters(results["methods"][name]),
    }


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
