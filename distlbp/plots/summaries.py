"""Plots of results that are not trade-off curves: score distributions, sweeps and group errors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from distlbp.plots.canvas import (
    GREY,
    LITERAL,
    Plot,
    UserAxes,
    add_legend,
    chart_panels,
    set_slanted_ticks,
    short_name,
    show_message,
    slanted_height,
    text_width,
)
from distlbp.plots.selection import (
    LineStyle,
    Names,
    ResultsOrFolder,
    choose,
    choose_one,
    contender_styles,
    first_fold_mask,
    optional_figures,
    rate_interval,
    read_contenders,
)
from distlbp.results import (
    Mask,
    Outcome,
    as_typed,
    headline,
    point_name,
    rate_and_deviation,
    rate_names,
    rate_title,
)

#: The lines of one panel of a sweep. For each line's name: its contenders' values on the x axis.
_SweepLines: TypeAlias = dict[str, dict[str, Any]]

#: With more groups, a heat map gets a colour bar in place of a number in each cell.
_MAX_LABELLED_GROUPS = 6
_MAX_GROUP_NAME_LENGTH = 24
#: In inches.
_LEGEND_LINE_HEIGHT = 0.17


class _Estimate(NamedTuple):
    """A rate and the ends of its error bar, in %. What is unknown is NaN."""

    rate: float
    low: float
    high: float


def score_distributions(
    results: ResultsOrFolder, *, mask: str = "all", methods: Names = None, ax: UserAxes = None
) -> Plot:
    """Histograms of genuine and impostor scores, with a panel for each method.

    Seeds and the folds of ``kfold`` share no scale of scores, so the first is drawn.
    """
    contenders = read_contenders(results)
    styles = contender_styles(contenders)
    chosen = choose("method", contenders, methods)
    titles = [label or mask for label in chosen]
    figure, panels = chart_panels(titles, "Score", "Share of pairs (%)", ax=ax, height=2.6)
    for axes, (label, method) in zip(panels, chosen.items(), strict=True):
        _draw_histograms(axes, first_fold_mask(method, mask), styles[label].color)
    return figure


def sweep(
    results: ResultsOrFolder, *, rate: str | None = None, mask: str = "all", ax: UserAxes = None
) -> Plot:
    """A rate against the swept value, or else by contender.

    Of a method's swept parameters, the one with most values runs along the axis, and the values of
    the others get a line each. A contender that is not swept is a level line. Error bars are the
    confidence intervals or, in results without any, the standard deviations over seeds or folds.

    Parameters
    ----------
    rate : ``"accuracy"``, ``"rank_1"``, ``"eer"``, or a false accept rate such as ``"0.01"`` for
        the verification rate there. By default the accuracy, or else the report's first rate.
    """
    contenders = read_contenders(results)
    styles = contender_styles(contenders)
    first = next(iter(contenders.values()))
    choose_one("mask", first["masks"], mask)
    rate = str(rate or headline(first, mask))
    choose_one("rate", dict.fromkeys(rate_names(first)), rate)
    estimates, bar_meaning = _estimate_rates(contenders, mask, rate)

    lines_by_key = _group_into_lines(contenders)
    if lines_by_key:
        levels = [label for label, method in contenders.items() if "sweep" not in method]
        legend_lines = len(levels) + max(len(lines) for lines in lines_by_key.values())
    else:
        lines_by_key = {"contender": {label: {label: label} for label in contenders}}
        levels = []
        legend_lines = 0  # The tick labels name the contenders.

    # The legend goes under the panel and its labels, where it hides no line.
    ticks = [short_name(name) for lines in lines_by_key.values() for name in _categories(lines)]
    tick_room = 0.05 + slanted_height(ticks)
    figure, panels = chart_panels(
        [f"By {key}{bar_meaning}" for key in lines_by_key],
        "",
        f"{rate_title(rate)} (%)",
        ax=ax,
        room_below=tick_room + 0.1 + _LEGEND_LINE_HEIGHT * legend_lines,
        room_left=max(0.0, text_width(ticks[:1]) - 1.2),  # The first label slants past the y axis.
    )
    for axes, (key, lines) in zip(panels, lines_by_key.items(), strict=True):
        axes.xaxis.label.set(text=short_name(key), **LITERAL)
        handles = _draw_sweep_lines(axes, lines, estimates, styles)
        for label in levels:
            level, low, high = estimates[label]
            handles[label] = axes.axhline(
                level, **styles[label].with_dashes(len(handles))._asdict()
            )
            axes.axhspan(low, high, facecolor=styles[label].color, alpha=0.12)
        if legend_lines:
            below = offset_copy(axes.transAxes, figure, y=-0.42 - tick_room)
            place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}
            add_legend(axes, list(handles.values()), list(handles), **place)
    return figure


def false_matches(
    results: ResultsOrFolder,
    *,
    by: str | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: UserAxes = None,
) -> Plot:
    """A heat map of the false match rate between each two groups, with a panel for each method.

    Parameters
    ----------
    by : a column of `by`, or an intersection such as ``"sex,glasses"``; by default the last
    """
    chosen = choose("method", read_contenders(results), methods)
    found = optional_figures(chosen, mask, "fairness", "by")
    if not by:
        first_contender = next(iter(found.values()))
        by = list(first_contender)[-1]
    matrices = [choose_one("group", fairness, by)["between"] for fairness in found.values()]
    names = [name for matrix in matrices if matrix for name in _group_names(matrix)]
    figure, panels = chart_panels(
        [f"{label}: FMR (%)" if label else "FMR (%)" for label in found],
        "Target's group",
        "Query's group",
        ax=ax,
        height=2.9,
        room_below=0.05 + slanted_height(names),
        room_left=max(0.0, text_width(names) - 0.2),
    )
    for axes, matrix in zip(panels, matrices, strict=True):
        if matrix:
            _draw_heat_map(axes, matrix)
        else:
            show_message(axes, "The groups are too small, or too many.")
    return figure


def _draw_histograms(axes: Axes, mask: Mask, colour: str) -> None:
    """Impostor scores in grey, genuine scores in the contender's colour, and the threshold."""
    histogram = mask["histogram"]
    if not histogram:
        show_message(axes, "There are no scores.")
        return
    kinds: list[tuple[str, int, dict[str, Any]]] = [
        ("impostor", mask["impostor"], {"color": GREY, "fill": True, "alpha": 0.7, "linewidth": 0}),
        ("genuine", mask["genuine"], {"color": colour, "linewidth": 1.4}),
    ]
    handles: dict[str, Any] = {}
    highest = 0.0
    for kind, pairs, style in kinds:
        if pairs:
            shares = 100 * np.array(histogram[kind]) / pairs
            highest = max(highest, shares.max())
            handles[kind] = axes.stairs(shares, histogram["edges"], **style)
    point = mask["operating_point"]
    if point and point["threshold"] is not None:
        handles[f"threshold at {point_name(point['at'])}"] = axes.axvline(
            point["threshold"], ymax=0.66, color="black", linewidth=0.8, linestyle="dashed"
        )
    axes.set_ylim(0, 1.6 * highest)  # The top is left to the legend.
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    add_legend(axes, list(handles.values()), list(handles), loc="upper right")


def _estimate_rates(
    contenders: Mapping[str, Outcome], mask: str, name: str
) -> tuple[dict[str, _Estimate], str]:
    """Each contender's rate with its error bar, and the end of a title that says what bars are."""
    intervals = {label: rate_interval(method, mask, name) for label, method in contenders.items()}
    has_intervals = any(intervals.values())
    estimates = {}
    for label, method in contenders.items():
        rate, deviation = np.array(rate_and_deviation(method, mask, name), float)
        if has_intervals:
            low, high = intervals[label] or (np.nan, np.nan)
        else:
            low = rate - deviation
            high = rate + deviation
        estimates[label] = _Estimate(100 * rate, 100 * low, 100 * high)
    if has_intervals:
        return estimates, ", with intervals"
    has_deviations = any(each.high > each.low for each in estimates.values())
    return estimates, ", ± deviation" if has_deviations else ""


def _group_into_lines(contenders: Mapping[str, Outcome]) -> dict[str, _SweepLines]:
    """The swept contenders as lines, by the parameter that runs along the x axis."""
    sweeps: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for label, method in contenders.items():
        if "sweep" in method:
            sweeps[method["sweep"]["label"]][label] = method["sweep"]["values"]
    lines_by_key: dict[str, _SweepLines] = defaultdict(lambda: defaultdict(dict))
    for swept_method, variants in sweeps.items():
        settings = list(variants.values())
        x_key = max(settings[0], key=lambda key: len({as_typed(each[key]) for each in settings}))
        for label, values in variants.items():
            others = [f"{key}={as_typed(value)}" for key, value in values.items() if key != x_key]
            line_name = ", ".join([swept_method, *others])
            lines_by_key[x_key][line_name][label] = values[x_key]
    return lines_by_key


def _categories(lines: _SweepLines) -> list[str]:
    """The distinct values on the x axis as text, or none if they are all numbers."""
    values = [value for line in lines.values() for value in line.values()]
    if all(type(value) in (int, float) for value in values):  # Not `isinstance`: True is an int.
        return []
    return list(dict.fromkeys(map(as_typed, values)))


def _draw_sweep_lines(
    axes: Axes,
    lines: _SweepLines,
    estimates: Mapping[str, _Estimate],
    styles: Mapping[str, LineStyle],
) -> dict[str, Any]:
    """Draw the lines with their error bars, and return their handles for a legend."""
    categories = _categories(lines)
    if categories:
        set_slanted_ticks(axes, [short_name(name) for name in categories])
        axes.set_xlim(-0.5, len(categories) - 0.5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles = {}
    for number, (name, line) in enumerate(lines.items()):
        points = []
        for label, value in line.items():
            position = categories.index(as_typed(value)) if categories else value
            points.append((position, *estimates[label]))
        x, rates, lows, highs = np.array(sorted(points)).T
        # A line has several variants. Styles list the best variants first, so the line that has a
        # method's best variant gets the colour which the report shows for that method.
        leader = next(label for label in styles if label in line)
        style = styles[leader].with_dashes(number)
        (handles[name],) = axes.plot(x, rates, marker="o", markersize=3.5, **style._asdict())
        # Around the middle of the bar, since an interval need not be symmetric about its rate.
        middles = (lows + highs) / 2
        axes.errorbar(x, middles, highs - middles, fmt="none", ecolor=style.color, capsize=2)
    return handles


def _group_names(matrix: dict[str, Any]) -> list[str]:
    return [short_name(name, _MAX_GROUP_NAME_LENGTH) for name in matrix["values"]]


def _draw_heat_map(axes: Axes, matrix: dict[str, Any]) -> None:
    """Draw false match rates on a log scale of colour, with queries down and targets across."""
    rates = 100 * np.array(matrix["fmr"], float)
    names = _group_names(matrix)
    positive = rates[rates > 0] if (rates > 0).any() else np.ones(1)
    # A log scale has no 0, so rates of 0 are shown as half the lowest positive one.
    lowest = positive.min() / 2
    highest = positive.max()
    shown = np.maximum(rates, lowest)
    image = axes.imshow(
        shown, "Reds", "log", vmin=lowest, vmax=highest, aspect="auto", interpolation="none"
    )
    size = 8 if len(names) <= 12 else 100 / len(names)
    set_slanted_ticks(axes, names, size=size)
    axes.set_yticks(range(len(names)), names, size=size, **LITERAL)
    axes.grid(False)
    if len(names) > _MAX_LABELLED_GROUPS:
        place = axes.inset_axes((0.62, 1.03, 0.38, 0.03))
        bar = axes.figure.colorbar(image, place, orientation="horizontal", ticklocation="top")
        bar.set_ticks([lowest, highest], labels=[f"≤{lowest:.2g}", f"{highest:.2g}"], size=7)
        bar.minorticks_off()
        return
    for (row, column), rate in np.ndenumerate(rates):
        is_dark = rate > lowest**0.35 * highest**0.65  # 65% of the way up the log scale.
        colour = "white" if is_dark else "black"
        text = "n/a" if np.isnan(rate) else f"{rate:.2g}"
        axes.text(column, row, text, ha="center", va="center", size=7.5, color=colour)
