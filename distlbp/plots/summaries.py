"""Plots of results that are not trade-off curves: scores, sweeps, degradation and groups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from distlbp.errors import DistlbpError
from distlbp.plots.canvas import (
    GREY,
    LITERAL,
    Plot,
    UserAxes,
    add_legend,
    chart_panels,
    legend_height,
    place_below,
    set_slanted_ticks,
    short_name,
    show_message,
    slanted_height,
    text_width,
)
from distlbp.plots.selection import (
    LEVEL_AXES,
    LevelAxis,
    LineStyle,
    Names,
    ResultsOrFolder,
    choose,
    choose_one,
    contender_styles,
    degraded_levels,
    first_fold_mask,
    optional_figures,
    read_contenders,
)
from distlbp.results import (
    Figures,
    Mask,
    Outcome,
    as_typed,
    headline,
    interval_of,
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
_POINT_SIZE = 4
#: Two ticks of levels are at least this share of their axis apart.
_MIN_TICK_GAP = 0.11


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

    Parameters
    ----------
    mask : the mask whose pairs count
    results, methods, ax : as for `roc`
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
        the verification rate there. By default the accuracy, or else the report's main rate.
    mask : the mask whose pairs count
    results, ax : as for `roc`
    """
    contenders = read_contenders(results)
    styles = contender_styles(contenders)
    rate = _choose_rate(contenders, mask, rate)
    estimates, bar_meaning = _estimate_rates(contenders, mask, rate)

    lines_by_key = _group_into_lines(contenders)
    if lines_by_key:
        levels = [label for label, method in contenders.items() if "sweep" not in method]
        legend_lines = len(levels) + max(len(lines) for lines in lines_by_key.values())
    else:
        lines_by_key = {"contender": {label: {label: label} for label in contenders}}
        levels = []
        legend_lines = 0  # The tick labels name the contenders.

    ticks = [short_name(name) for lines in lines_by_key.values() for name in _categories(lines)]
    tick_room = 0.05 + slanted_height(ticks)
    figure, panels = chart_panels(
        [f"By {key}{bar_meaning}" for key in lines_by_key],
        "",
        f"{rate_title(rate)} (%)",
        ax=ax,
        room_below=tick_room + legend_height(legend_lines),
        room_left=max(0.0, text_width(ticks[:1]) - 1.2),  # The first label slants past the y axis.
    )
    for axes, (key, lines) in zip(panels, lines_by_key.items(), strict=True):
        axes.xaxis.label.set(text=short_name(key), **LITERAL)
        handles = _draw_sweep_lines(axes, lines, estimates, styles)
        for label in levels:
            level, low, high = estimates[label]
            handles[label] = axes.axhline(level, **styles[label]._asdict())
            axes.axhspan(low, high, facecolor=styles[label].color, alpha=0.12)
        if legend_lines:
            place = place_below(axes, tick_room)
            add_legend(axes, list(handles.values()), list(handles), **place)
    return figure


def degradation(
    results: ResultsOrFolder,
    *,
    kinds: Names = None,
    rate: str | None = None,
    methods: Names = None,
    ax: UserAxes = None,
) -> Plot:
    """A rate against the level of damage to the probes, with a panel for each kind of damage.

    Each contender's line starts at its rate with clean probes. Error bars are as in `sweep`.

    Parameters
    ----------
    results : those of a run with `degrade`
    kinds : those to draw, such as ``"blur"``; by default all
    rate : as for `sweep`
    methods, ax : as for `roc`
    """
    contenders = read_contenders(results)
    styles = contender_styles(contenders)
    chosen = choose("method", contenders, methods)
    rate = _choose_rate(chosen, "all", rate)
    present = degraded_levels(chosen)
    if not present:
        raise DistlbpError("These results lack what this plot shows. Run with `degrade`.")
    by_kind = choose("kind of damage", present, kinds)
    figures = {}
    for kind, lines in by_kind.items():
        for label, by_level in lines.items():
            figures[kind, label, None] = chosen[label]
            figures |= {(kind, label, level): each for level, each in by_level.items()}
    estimates, bar_meaning = _estimate_rates(figures, "all", rate)
    figure, panels = chart_panels(
        [f"By {LEVEL_AXES[kind].name}{bar_meaning}" for kind in by_kind],
        "",
        f"{rate_title(rate)} (%)",
        ax=ax,
        room_below=legend_height(max(len(lines) for lines in by_kind.values())),
    )
    for axes, (kind, lines) in zip(panels, by_kind.items(), strict=True):
        axis = LEVEL_AXES[kind]
        handles = []
        for label, by_level in lines.items():
            points = [estimates[kind, label, level] for level in [None, *by_level]]
            handles.append(_draw_estimates(axes, [axis.clean, *by_level], points, styles[label]))
        _set_level_axis(axes, axis, {level for by_level in lines.values() for level in by_level})
        place = place_below(axes) if ax is None else {}
        add_legend(axes, handles, list(lines), **place)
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
    mask : the mask whose pairs count
    results, methods, ax : as for `roc`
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


def _choose_rate(contenders: Mapping[str, Outcome], mask: str, rate: str | None) -> str:
    """The name of the rate that the user asked for, or else of the headline rate."""
    first = next(iter(contenders.values()))
    choose_one("mask", first["masks"], mask)
    name = str(rate or headline(first, mask))
    choose_one("rate", dict.fromkeys(rate_names(first)), name)
    return name


def _estimate_rates(
    contenders: Mapping[Any, Figures], mask: str, name: str
) -> tuple[dict[Any, _Estimate], str]:
    """Each contender's rate with its error bar, and the end of a title that says what bars are."""
    intervals = {label: interval_of(method, mask, name) for label, method in contenders.items()}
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
    for name, line in lines.items():
        positions = {
            label: categories.index(as_typed(value)) if categories else value
            for label, value in line.items()
        }
        labels = sorted(positions, key=positions.__getitem__)
        # Styles list a label's best variant first, so the line through it has the label's colour.
        leader = next(label for label in styles if label in line)
        handles[name] = _draw_estimates(
            axes,
            [positions[label] for label in labels],
            [estimates[label] for label in labels],
            styles[leader],
            point_colours=[styles[label].color for label in labels],
        )
    return handles


def _draw_estimates(
    axes: Axes,
    x: Sequence[float],
    estimates: Sequence[_Estimate],
    style: LineStyle,
    point_colours: Sequence[str] = (),
) -> Line2D:
    """Draw a line through rates with their error bars. Its points may have their own colours."""
    rates, lows, highs = np.array(estimates).T
    (line,) = axes.plot(x, rates, marker="o", markersize=_POINT_SIZE, **style._asdict())
    # Around the middle of the bar, since an interval need not be symmetric about its rate.
    middles = (lows + highs) / 2
    bars: dict[str, Any] = {"ecolor": style.color, "elinewidth": 0.9, "capsize": 2, "alpha": 0.7}
    axes.errorbar(x, middles, highs - middles, fmt="none", **bars)
    if len(set(point_colours)) > 1:
        axes.scatter(x, rates, s=_POINT_SIZE**2, c=point_colours, zorder=3)
    return line


def _set_level_axis(axes: Axes, axis: LevelAxis, levels: set[float]) -> None:
    """Label the x axis from clean probes to the worst, with a tick at each level that has room."""
    ticks = {axis.clean: "clean"}
    span = max(abs(level - axis.clean) for level in levels)
    for level in sorted(levels, reverse=not axis.is_falling):
        if all(abs(level - tick) > _MIN_TICK_GAP * span for tick in ticks):
            ticks[level] = f"{level:g}"
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.label.set_text(axis.title)
    axes.xaxis.set_inverted(axis.is_falling)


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
