"""Plots of results: ROC, DET, CMC, score distributions and sweeps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from distlbp.arrays import Array
from distlbp.plots.canvas import (
    BLUE,
    COLOURS,
    GREY,
    LITERAL,
    RED,
    Plot,
    Surface,
    add_legend,
    charts,
    say_empty,
    short_name,
)
from distlbp.plots.choices import Names, ResultsOrFolder, choose, methods_of
from distlbp.results import (
    Mask,
    Outcome,
    as_typed,
    first_seed,
    headline,
    point_name,
    rate_and_deviation,
    rate_names,
    rate_title,
)

#: The x and y of a mask's curve, if it has one.
_Points: TypeAlias = Callable[[Mask], tuple[Array, Array] | None]

_LEAST_RATE = 1e-6
_HISTOGRAMS: dict[str, Any] = {
    "impostor": {"fill": True, "color": RED, "alpha": 0.45, "linewidth": 0},
    "genuine": {"color": BLUE, "linewidth": 1.2},
}
_DASHES = ("solid", "dashed", "dashdot", "dotted")
#: Starts the id of a line that is a curve of results.
_CURVE = "curve-"


def roc(
    results: ResultsOrFolder,
    *,
    masks: Names = None,
    methods: Names = None,
    bands: bool = True,
    ax: Surface = None,
) -> Plot:
    """Verification rate against false accept rate (Liao et al., figure 7).

    Parameters
    ----------
    results : what `run` or `evaluate` returned, or a run's folder; or several, by name or in a list
    masks, methods : those to draw; by default all. Each mask gets a panel with a curve for each
        method, but a single method's masks share one panel.
    bands : shade the confidence intervals, if the results have them
    ax : your own axes to draw on. One takes all the curves, beside any that it has.
    """
    labels = "False accept rate (%)", "Verification rate (%)"
    chart = _Chart(_roc_points, labels, "lower right", _roc_band if bands else None)
    return _on_log_axis(*chart.draw(results, masks, methods, ax))


def det(
    results: ResultsOrFolder,
    *,
    masks: Names = None,
    methods: Names = None,
    bands: bool = True,
    ax: Surface = None,
) -> Plot:
    """False reject rate against false accept rate, on normal deviate axes. Arguments as `roc`."""
    labels = "False accept rate (%)", "False reject rate (%)"
    chart = _Chart(_det_points, labels, "lower left", _det_band if bands else None)
    figure, panels = chart.draw(results, masks, methods, ax)
    fars, frrs = _drawn(panels)
    is_shown = frrs > 0
    least_far, least_frr = _least(fars), max(_least(frrs), 1e-3)
    most_frr = min(0.99, float(ndtr(_deviate(frrs.max(initial=0.05)) + 0.3)))
    most_far = min(0.7, float(ndtr(_deviate(fars[is_shown].max(initial=0.05)) + 0.3)))
    across = [1e-5, 1e-3, 0.01, 0.1, 0.5] if least_far < 1e-4 else [1e-4, 1e-3, 0.01, 0.1, 0.5]
    down = [1e-3, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95]
    for axes in panels:
        axes.set_xscale("function", functions=(_deviate, ndtr))
        axes.set_yscale("function", functions=(_deviate, ndtr))
        axes.set_xticks(across, _percents(across))
        axes.set_yticks(down, _percents(down))
        axes.plot([_LEAST_RATE, 0.99], [_LEAST_RATE, 0.99], color=GREY, linewidth=0.7, zorder=1)
        axes.set(xlim=(least_far, most_far), ylim=(least_frr, most_frr))
    return figure


def cmc(
    results: ResultsOrFolder, *, masks: Names = None, methods: Names = None, ax: Surface = None
) -> Plot:
    """The share of probes whose mate is within each rank. Arguments as `roc`."""
    labels = "Rank", "Identification rate (%)"
    figure, panels = _Chart(_cmc_points, labels, "lower right").draw(results, masks, methods, ax)
    drawn, rates = _drawn(panels)
    ranks = [1, 2, 5, 10, 20, 50, 100]
    for axes in panels:
        axes.set_xscale("log")
        axes.set_xticks(ranks, map(str, ranks))
        axes.minorticks_off()
        axes.set_xlim(1, drawn.max(initial=2))
        _linear_rates(axes, rates)
    return figure


def open_set(
    results: ResultsOrFolder, *, masks: Names = None, methods: Names = None, ax: Surface = None
) -> Plot:
    """Missed mates (FNIR) against strangers who get a name (FPIR). Arguments as `roc`."""
    labels = "False positive identification rate (%)", "False negative identification rate (%)"
    chart = _Chart(_open_set_points, labels, "upper right")
    return _on_log_axis(*chart.draw(results, masks, methods, ax))


def score_distributions(
    results: ResultsOrFolder, *, mask: str = "all", methods: Names = None, ax: Surface = None
) -> Plot:
    """Histograms of genuine and impostor scores, with a panel for each method.

    Seeds and the folds of ``kfold`` share no scale of scores, so the first is drawn.
    """
    chosen = choose("method", methods_of(results), methods)
    figure, panels = charts(
        [name or mask for name in chosen], "Score", "Share of pairs (%)", 2.6, ax=ax
    )
    for axes, method in zip(panels, chosen.values(), strict=True):
        figures = choose("mask", first_seed(method)[0]["masks"], mask)[mask]
        if not (histogram := figures["histogram"]):
            say_empty(axes, "There are no scores.")
            continue
        handles: dict[str, Any] = {}
        highest = 0.0
        for kind, style in _HISTOGRAMS.items():
            if figures[kind]:
                shares = 100 * np.array(histogram[kind]) / figures[kind]
                highest = max(highest, shares.max())
                handles[kind] = axes.stairs(shares, histogram["edges"], **style)
        if (point := figures["operating_point"]) and point["threshold"] is not None:
            handles[f"threshold at {point_name(point['at'])}"] = axes.axvline(
                point["threshold"], ymax=0.66, color="black", linewidth=0.8, linestyle="dashed"
            )
        axes.set_ylim(0, 1.6 * highest)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        add_legend(axes, list(handles.values()), list(handles), loc="upper right")
    return figure


def sweep(
    results: ResultsOrFolder, *, rate: str | None = None, mask: str = "all", ax: Surface = None
) -> Plot:
    """A rate against the swept value, or else by contender, with standard deviations as bars.

    Of a label's swept keys, the one with most values runs along the axis, and the values of the
    others get a line each. A contender that is not swept is a level line.

    Parameters
    ----------
    rate : ``"accuracy"``, ``"rank_1"``, ``"eer"``, or a false accept rate such as ``"0.01"`` for
        the verification rate there. By default the accuracy, or else the report's first rate.
    """
    methods = methods_of(results)
    first = next(iter(methods.values()))
    choose("mask", first["masks"], mask)
    (rate,) = choose("rate", dict.fromkeys(rate_names(first)), str(rate or headline(first, mask)))
    found = {
        label: 100 * np.array(rate_and_deviation(method, mask, rate), float)
        for label, method in methods.items()
    }
    panels = _sweep_lines(methods)
    levels = [label for label, method in methods.items() if panels and "sweep" not in method]
    panels = panels or {"contender": {"": {label: label for label in methods}}}
    # The legend goes under the panel, where it hides no line.
    footer = 0.3 + 0.17 * (len(levels) + max(map(len, panels.values())))
    figure, every = charts(
        [f"By {key}" for key in panels], "", f"{rate_title(rate)} (%)", 3, footer, ax
    )
    for axes, lines in zip(every, panels.values(), strict=True):
        handles = _draw_variants(axes, lines, found)
        for label in levels:
            style = _line_style(len(handles), "dashdot")
            handles[label], (mean, deviation) = axes.axhline(found[label][0], **style), found[label]
            axes.axhspan(mean - deviation, mean + deviation, facecolor=style["color"], alpha=0.12)
        if any(handles):
            place = {"loc": "upper left", "bbox_to_anchor": (0, -0.27)}
            add_legend(axes, list(handles.values()), list(handles), **place)
    return figure


def _sweep_lines(methods: dict[str, Outcome]) -> dict[str, dict[str, dict[str, Any]]]:
    """By the key along the axis, and by a line's name: the value that each variant has there."""
    variants: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for label, method in methods.items():
        if swept := method.get("sweep"):
            variants[swept["label"]][label] = swept["values"]
    panels: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for name, by_label in variants.items():
        every = list(by_label.values())
        along = max(every[0], key=lambda key: len({as_typed(each[key]) for each in every}))
        for label, values in by_label.items():
            others = (f"{key}={as_typed(value)}" for key, value in values.items() if key != along)
            panels[along][", ".join([name, *others])][label] = values[along]
    return panels


def _draw_variants(
    axes: Axes, lines: dict[str, dict[str, Any]], found: dict[str, Array]
) -> dict[str, Any]:
    """Numbers lie where they belong on the axis, and other values side by side."""
    places = {label: value for line in lines.values() for label, value in line.items()}
    if all(type(value) in (int, float) for value in places.values()):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    else:
        names = list(dict.fromkeys(map(as_typed, places.values())))
        places = {label: names.index(as_typed(value)) for label, value in places.items()}
        slant: dict[str, Any] = {
            "rotation": 25,
            "ha": "right",
            "rotation_mode": "anchor",
            **LITERAL,
        }
        axes.set_xticks(range(len(names)), map(short_name, names), **slant)
        axes.set_xlim(-0.5, len(names) - 0.5)
    handles: dict[str, Any] = {}
    for name, line in lines.items():
        points = np.array(sorted((places[label], *found[label]) for label in line))
        style = _line_style(len(handles), "" if name else "none")
        handles[name] = axes.errorbar(*points.T, marker="o", markersize=3.5, capsize=2, **style)[0]
    return handles


def _line_style(number: int, dashes: str = "") -> dict[str, Any]:
    """Neighbours differ in both, so that they stay apart in grey."""
    return {
        "color": COLOURS[number % len(COLOURS)],
        "linestyle": dashes or _DASHES[number % len(_DASHES)],
    }


@dataclass(frozen=True)
class _Chart:
    points_of: _Points
    labels: tuple[str, str]
    legend_place: str
    band_of: Callable[[Mask], Array | None] | None = None

    def draw(
        self, results: ResultsOrFolder, masks: Names, methods: Names, ax: Surface
    ) -> tuple[Plot, list[Axes]]:
        """Returns the figure, and those of its panels that have a curve."""
        every = methods_of(results)
        chosen = choose("method", every, methods)
        shared = [
            m
            for m in next(iter(chosen.values()))["masks"]
            if all(m in each["masks"] for each in chosen.values())
        ]
        mask_names = list(choose("mask", dict.fromkeys(shared), masks))
        by_mask = {m: {n: each["masks"][m] for n, each in chosen.items()} for m in mask_names}
        if len(chosen) == 1 and not (isinstance(ax, Axes) and len(mask_names) == 1):
            contents = {name: {m: by_mask[m][name] for m in mask_names} for name in chosen}
            order = mask_names
        elif isinstance(ax, Axes) and len(mask_names) > 1:
            contents = {"": {f"{n}, {m}": by_mask[m][n] for m in mask_names for n in chosen}}
            order = list(contents[""])
        else:
            contents = {f"Mask: {mask}": curves for mask, curves in by_mask.items()}
            order = list(every)  # A method keeps its colour whichever others are drawn.
        figure, panels = charts(list(contents), *self.labels, ax=ax)
        for axes, curves in zip(panels, contents.values(), strict=True):
            drawn = {name: xy for name, mask in curves.items() if (xy := self.points_of(mask))}
            # Steps, because no threshold gives a rate between two points.
            lines = draw_lines(axes, drawn, order, self.legend_place, drawstyle="steps-post")
            for name, line in zip(drawn, lines, strict=True):
                if self.band_of and (band := self.band_of(curves[name])) is not None:
                    axes.fill_between(*band, color=line.get_color(), alpha=0.14, linewidth=0)
        return figure, [axes for axes in panels if _curves_of(axes)]


def draw_lines(
    axes: Axes, lines: Mapping[str, Any], order: list[str], legend_place: str, **style: Any
) -> list[Line2D]:
    """Each x and y in the style of its name's place in `order`, with a legend."""
    earlier = _curves_of(axes)
    for name, points in lines.items():
        number = len(_curves_of(axes)) if earlier else order.index(name)
        (line,) = axes.plot(*points, **_line_style(number), **style)
        line.set(gid=f"{_CURVE}{number}", label=name or f"curve {number + 1}")
    if not (every := _curves_of(axes)):
        say_empty(axes, "These results have no such curve.")
    elif earlier or any(lines):
        add_legend(axes, every, [str(line.get_label()) for line in every], loc=legend_place)
    return every[len(earlier) :]


def _curves_of(axes: Axes) -> list[Line2D]:
    return [line for line in axes.lines if str(line.get_gid()).startswith(_CURVE)]


def _roc_band(mask: Mask) -> Array | None:
    """FARs, and the low and the high VR: the intervals' reach, interpolated along the curve."""
    ends = {f: each for f, each in mask.get("intervals", {}).get("vr_at_far", {}).items() if each}
    if not ends or not (points := _roc_points(mask)):
        return None
    known = sorted(ends, key=float)
    logs = np.log([*map(float, known), 1])
    reach = [*(np.subtract(ends[far], mask["vr_at_far"][far] or 0) for far in known), (0, 0)]
    fars, rates = np.repeat(points[0], 2)[1:], np.repeat(points[1], 2)[:-1]
    edges = [rates + np.interp(np.log(fars), logs, side) for side in np.transpose(reach)]
    return np.array([fars, *np.clip(edges, 0, 1)])[:, fars >= float(known[0])]


def _det_band(mask: Mask) -> Array | None:
    band = _roc_band(mask)
    return None if band is None else np.array([band[0], *(1 - band[1:])])


def _roc_points(mask: Mask) -> tuple[Array, Array] | None:
    if not mask["roc"]:
        return None
    return _from_one_error(mask["roc"]["far"], mask["roc"]["vr"], mask["impostor"])


def _det_points(mask: Mask) -> tuple[Array, Array] | None:
    points = _roc_points(mask)
    return points and (points[0], 1 - points[1])


def _cmc_points(mask: Mask) -> tuple[Array, Array] | None:
    rates = mask["identification"]["cmc"] if "identification" in mask else None
    return (np.arange(1, len(rates) + 1), np.array(rates)) if rates else None


def _open_set_points(mask: Mask) -> tuple[Array, Array] | None:
    if not (searches := mask.get("identification")) or not (curve := searches.get("open_set")):
        return None
    return _from_one_error(curve["fpir"], curve["fnir"], searches["unenrolled"])


def _from_one_error(rates: list[float], others: list[float], trials: int) -> tuple[Array, Array]:
    """The curve from the least rate that so many trials can show."""
    start = max(0, int(np.searchsorted(rates, 1 / trials, side="right")) - 1)
    return np.maximum(rates[start:], 1 / trials), np.array(others[start:])


def _drawn(panels: list[Axes]) -> Array:
    """The x and the y of all points of all curves."""
    points = [line.get_xydata() for axes in panels for line in _curves_of(axes)]
    return np.vstack([np.empty((0, 2)), *points]).T


def _least(rates: Array) -> float:
    """Where an axis of rates starts."""
    return float(max(_LEAST_RATE, rates[rates > 0].min(initial=0.01)))


def _deviate(rates: Array) -> Any:
    return ndtri(np.clip(rates, 1e-9, 1 - 1e-9))


def _on_log_axis(figure: Plot, panels: list[Axes]) -> Plot:
    across, rates = _drawn(panels)
    least = _least(across)
    ticks = 10.0 ** np.arange(np.ceil(np.log10(least) - 1e-9), 1)
    for axes in panels:
        axes.set(xscale="log", xlim=(least, 1))
        axes.set_xticks(ticks, _percents(ticks))
        axes.minorticks_off()
        _linear_rates(axes, rates)
    return figure


def _linear_rates(axes: Axes, rates: Array) -> None:
    """From and to the round percents around these rates."""
    least, most = 100 * rates.min(), 100 * rates.max()
    step = next(step for step in (0.2, 0.5, 1, 2, 5, 10, 20) if 5 * step >= most - least)
    last = np.ceil(most / step)
    first = max(0, min(np.floor(least / step), last - 2))
    ticks = np.arange(max(last, first + 2), first - 1, -1) * step / 100
    axes.set_yticks(ticks, _percents(ticks))
    margin = 0.01 * (ticks[0] - ticks[-1])
    axes.set_ylim(ticks[-1] - margin, ticks[0] + margin)


def _percents(rates: Sequence[float] | Array) -> list[str]:
    return [f"{100 * rate:g}" for rate in rates]
