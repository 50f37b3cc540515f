"""Plots that were asked for: false matches between groups, discards, and gallery sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from distlbp.errors import DistlbpError
from distlbp.plots.canvas import LITERAL, Plot, Surface, charts, say_empty, short_name
from distlbp.plots.choices import Names, ResultsOrFolder, choose, methods_of
from distlbp.plots.curves import draw_lines
from distlbp.results import Outcome, first_seed

_MOST_LABELLED_GROUPS = 6


def false_matches(
    results: ResultsOrFolder,
    *,
    by: str | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: Surface = None,
) -> Plot:
    """A heat map of the false match rate between each two groups, with a panel for each method.

    Parameters
    ----------
    by : a column of `by`, or an intersection such as ``"sex,glasses"``; by default the last
    """
    found = _asked(results, methods, mask, "fairness", "by")
    name = by or list(next(iter(found.values())))[-1]
    maps = {label: choose("group", each, name)[name]["between"] for label, each in found.items()}
    longest = max((len(v) for each in maps.values() if each for v in each["values"]), default=0)
    room = 0.06 * max(0, min(longest, 24) - 5)
    titles = [f"{label}: FMR (%)" if label else "FMR (%)" for label in maps]
    figure, panels = charts(titles, "", "", 2.9, 0.5 * room, ax, room)
    for axes, between in zip(panels, maps.values(), strict=True):
        if between:
            _heat_map(axes, between)
        else:
            say_empty(axes, "The groups are too small, or too many.")
    return figure


def _heat_map(axes: Axes, between: dict[str, Any]) -> None:
    """Darker is more, on a log scale, with queries down and targets across."""
    rates, names = 100 * np.array(between["fmr"], float), between["values"]
    positive = rates[rates > 0] if (rates > 0).any() else np.ones(1)
    least, most = positive.min() / 2, positive.max()
    shown = np.maximum(rates, least)
    image = axes.imshow(
        shown, "Reds", "log", vmin=least, vmax=most, aspect="auto", interpolation="none"
    )
    labels = [short_name(name, 24) for name in names]
    size = 8 if len(names) <= 12 else 100 / len(names)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(names)), labels, size=size, **slant, **LITERAL)
    axes.set_yticks(range(len(names)), labels, size=size, **LITERAL)
    axes.grid(False)
    if len(names) > _MOST_LABELLED_GROUPS:
        place = axes.inset_axes((0.62, 1.03, 0.38, 0.03))
        bar = axes.figure.colorbar(image, place, orientation="horizontal", ticklocation="top")
        bar.set_ticks([least, most], labels=[f"≤{least:.2g}", f"{most:.2g}"], size=7)
        bar.minorticks_off()
        return
    for (row, column), rate in np.ndenumerate(rates):
        colour = "white" if rate > least**0.35 * most**0.65 else "black"
        text = "n/a" if np.isnan(rate) else f"{rate:.2g}"
        axes.text(column, row, text, ha="center", va="center", size=7.5, color=colour)


def discard(
    results: ResultsOrFolder,
    *,
    quality: str | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: Surface = None,
) -> Plot:
    """FNMR against the share of genuine pairs that are discarded for their quality.

    Parameters
    ----------
    quality : a column of `quality`; by default the first
    """
    found = _asked(results, methods, mask, "discard", "quality")
    name = quality or next(iter(next(iter(found.values()))))
    lines = {}
    for label, each in found.items():
        curve = choose("quality", each, name)[name]
        lines[label] = 100 * np.array([curve["discarded"], curve["fnmr"]])
    labels = "Genuine pairs discarded (%)", "False non-match rate (%)"
    figure, (axes,) = charts([f"Discarding by {name}"], *labels, ax=ax)
    draw_lines(axes, lines, list(methods_of(results)), "best", drawstyle="steps-post")
    axes.set_xlim(left=0)
    return _from_zero(figure, axes)


def gallery_sizes(
    results: ResultsOrFolder,
    *,
    fpir: str | float | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: Surface = None,
) -> Plot:
    """FNIR at a fixed FPIR against the number of enrolled subjects, as NIST reports it.

    Parameters
    ----------
    fpir : 0.1, 0.01 or 0.001; by default 0.01, or 0.1 with too few searches
    """
    found = _asked(results, methods, mask, "gallery_sizes", "gallery_sizes")
    usual = "0.01" if all(each["fnir_at_fpir"]["0.01"] for each in found.values()) else "0.1"
    name = str(fpir or usual)
    lines = {
        label: np.array([each["subjects"], 100 * np.array(missed)])
        for label, each in found.items()
        if (missed := choose("FPIR", each["fnir_at_fpir"], name)[name])
    }
    labels = "Subjects in the gallery", "False negative identification rate (%)"
    figure, (axes,) = charts([f"At FPIR {100 * float(name):g}%"], *labels, ax=ax)
    if not draw_lines(axes, lines, list(methods_of(results)), "best", marker="o", markersize=3):
        return figure
    sizes = next(iter(found.values()))["subjects"]
    sizes = sizes[:: -1 - len(sizes) // 7]
    axes.set_xscale("log")
    axes.set_xticks(sizes, map("{:,}".format, sizes))
    axes.minorticks_off()
    return _from_zero(figure, axes)


def _asked(
    results: ResultsOrFolder, methods: Names, mask: str, key: str, option: str
) -> dict[str, Any]:
    """By method. Folds and seeds have their own thresholds, so it is that of the first."""

    def of(method: Outcome) -> Any:
        figures: Mapping[str, Any] = choose("mask", first_seed(method)[0]["masks"], mask)[mask]
        return figures.get(key)

    found = {
        name: of(each) for name, each in choose("method", methods_of(results), methods).items()
    }
    if not all(found.values()):
        raise DistlbpError(f"These results lack what this plot shows. Evaluate with `{option}`.")
    return found


def _from_zero(figure: Plot, axes: Axes) -> Plot:
    axes.set_ylim(0, 1.15 * axes.dataLim.y1 or 1)
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return figure
