"""Plots of results: ROC, DET, CMC, score distributions and sweeps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.locations import PathLike
from distlbp.plots.canvas import (
    BLUE,
    COLOURS,
    GREY,
    LITERAL,
    RED,
    Plot,
    add_legend,
    charts,
    say_empty,
    short_name,
)
from distlbp.results import (
    Mask,
    Outcome,
    Results,
    as_typed,
    first_seed,
    headline,
    point_name,
    rate_and_deviation,
    rate_names,
    rate_title,
)
from distlbp.stores.runs import read_results

#: What `run` or `evaluate` returned, or a run's folder.
ResultsOrFolder: TypeAlias = Mapping[str, Any] | PathLike
#: One name, several, or None for all.
Names: TypeAlias = str | Sequence[str] | None
#: The x and y of a mask's curve, if it has one.
_Points: TypeAlias = Callable[[Mask], tuple[Array, Array] | None]

_LEAST_RATE = 1e-6
_DASHES = ("solid", "dashed", "dotted")


def roc(results: ResultsOrFolder, *, masks: Names = None, methods: Names = None) -> Plot:
    """Verification rate against false accept rate (Liao et al., figure 7).

    Parameters
    ----------
    results : what `run` or `evaluate` returned, or a run's folder
    masks, methods : those to draw; by default all. Each mask gets a panel with a curve for each
        method, but a single method's masks share one panel.
    """
    labels = "False accept rate (%)", "Verification rate (%)"
    return _on_log_axis(*_curves(results, masks, methods, _roc_points, labels, "lower right"))


def det(results: ResultsOrFolder, *, masks: Names = None, methods: Names = None) -> Plot:
    """False reject rate against false accept rate, on normal deviate axes. Arguments as `roc`."""
    labels = "False accept rate (%)", "False reject rate (%)"
    figure, panels = _curves(results, masks, methods, _det_points, labels, "upper right")
    least_far, least_frr = _least(panels, 0), max(_least(panels, 1), 1e-3)
    fars = [1e-5, 1e-3, 0.01, 0.1, 0.5] if least_far < 1e-4 else [1e-4, 1e-3, 0.01, 0.1, 0.5]
    frrs = [1e-3, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95]
    for axes in panels:
        axes.set_xscale("function", functions=(_deviate, ndtr))
        axes.set_yscale("function", functions=(_deviate, ndtr))
        axes.set_xticks(fars, _percents(fars))
        axes.set_yticks(frrs, _percents(frrs))
        axes.plot([_LEAST_RATE, 0.99], [_LEAST_RATE, 0.99], color=GREY, linewidth=0.7, zorder=1)
        axes.set(xlim=(least_far, 0.7), ylim=(least_frr, 0.97))
    return figure


def cmc(results: ResultsOrFolder, *, masks: Names = None, methods: Names = None) -> Plot:
    """The share of probes whose mate is within each rank. Arguments as `roc`."""
    labels = "Rank", "Identification rate (%)"
    figure, panels = _curves(results, masks, methods, _cmc_points, labels, "lower right")
    drawn = [np.asarray(line.get_xydata()) for axes in panels for line in axes.lines]
    ranks = [1, 2, 5, 10, 20, 50, 100]
    for axes in panels:
        axes.set_xscale("log")
        axes.set_xticks(ranks, map(str, ranks))
        axes.minorticks_off()
        axes.set_xlim(1, max(2, *(len(points) for points in drawn)))
        _linear_rates(axes, min(0.9, np.floor(10 * min(points[0, 1] for points in drawn)) / 10))
    return figure


def open_set(results: ResultsOrFolder, *, masks: Names = None, methods: Names = None) -> Plot:
    """Missed mates (FNIR) against strangers who get a name (FPIR). Arguments as `roc`."""
    labels = "False positive identification rate (%)", "False negative identification rate (%)"
    return _on_log_axis(*_curves(results, masks, methods, _open_set_points, labels, "upper right"))


def score_distributions(
    results: ResultsOrFolder, *, mask: str = "all", methods: Names = None
) -> Plot:
    """Histograms of genuine and impostor scores, with a panel for each method.

    Seeds and the folds of ``kfold`` share no scale of scores, so the first is drawn.
    """
    chosen = _choose("method", _methods_of(results), methods)
    figure, panels = charts([name or mask for name in chosen], "Score", "Share of pairs (%)", 2.6)
    for axes, method in zip(panels, chosen.values(), strict=True):
        figures = _choose("mask", first_seed(method)[0]["masks"], mask)[mask]
        if not (histogram := figures["histogram"]):
            say_empty(axes, "There are no scores.")
            continue
        handles: dict[str, Any] = {}
        highest = 0.0
        for kind, colour in (("impostor", RED), ("genuine", BLUE)):
            if figures[kind]:
                shares = 100 * np.array(histogram[kind]) / figures[kind]
                highest = max(highest, shares.max())
                handles[kind] = axes.stairs(
                    shares, histogram["edges"], fill=True, color=colour, alpha=0.55, linewidth=0
                )
        if (point := figures["operating_point"]) and point["threshold"] is not None:
            handles[f"threshold at {point_name(point['at'])}"] = axes.axvline(
                point["threshold"], ymax=0.66, color="black", linewidth=0.8, linestyle="dashed"
            )
        axes.set_ylim(0, 1.6 * highest)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        add_legend(axes, list(handles.values()), list(handles), loc="upper right")
    return figure


def sweep(results: ResultsOrFolder, *, rate: str | None = None, mask: str = "all") -> Plot:
    """A rate against the swept value, or else by contender, with standard deviations as bars.

    Of a label's swept keys, the one with most values runs along the axis, and the values of the
    others get a line each. A contender that is not swept is a level line.

    Parameters
    ----------
    rate : ``"accuracy"``, ``"rank_1"``, ``"eer"``, or a false accept rate such as ``"0.01"`` for
        the verification rate there. By default the accuracy, or else the report's first rate.
    """
    methods = _methods_of(results)
    first = next(iter(methods.values()))
    _choose("mask", first["masks"], mask)
    (rate,) = _choose("rate", dict.fromkeys(rate_names(first)), str(rate or headline(first, mask)))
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
        [f"By {key}" for key in panels], "", f"{rate_title(rate)} (%)", 3, footer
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
    turn, colour = divmod(number, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": dashes or _DASHES[turn % len(_DASHES)]}


def _methods_of(results: ResultsOrFolder) -> dict[str, Outcome]:
    described = Results(results) if isinstance(results, Mapping) else read_results(results)
    if "methods" not in described and "masks" not in described:
        raise DistlbpError("Plot what `run` or `evaluate` returned, or give a run's folder.")
    return described.methods


def _choose(kind: str, present: Mapping[str, Any], names: Names) -> dict[str, Any]:
    wanted = [names] if isinstance(names, str) else list(names or present)
    if missing := [name for name in wanted if name not in present]:
        raise DistlbpError(
            f"These results have no {kind} {missing[0]!r}. Choose from {some_of(present, 30)}."
        )
    return {name: present[name] for name in wanted}


def _curves(
    results: ResultsOrFolder,
    masks: Names,
    methods: Names,
    points_of: _Points,
    labels: tuple[str, str],
    legend_place: str,
) -> tuple[Plot, list[Axes]]:
    """Returns the figure, and those of its panels that have a curve."""
    every = _methods_of(results)
    chosen = {
        name: _choose("mask", method["masks"], masks)
        for name, method in _choose("method", every, methods).items()
    }
    mask_names = list(next(iter(chosen.values())))
    if len(chosen) == 1:
        contents, order = chosen, mask_names
    else:
        contents = {f"Mask: {mask}": {n: m[mask] for n, m in chosen.items()} for mask in mask_names}
        order = list(every)  # A method keeps its colour whichever others are drawn.
    figure, panels = charts(list(contents), *labels)
    for axes, curves in zip(panels, contents.values(), strict=True):
        drawn = {name: points for name, mask in curves.items() if (points := points_of(mask))}
        for name, points in drawn.items():
            # Steps, because no threshold gives a rate between two points.
            axes.plot(*points, drawstyle="steps-post", **_line_style(order.index(name)))
        if drawn:
            add_legend(axes, list(axes.lines), list(drawn), loc=legend_place)
        else:
            say_empty(axes, "These results have no such curve.")
    return figure, [axes for axes in panels if axes.lines]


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


def _least(panels: list[Axes], axis: int) -> float:
    """Where an axis of rates starts."""
    drawn = (np.asarray(line.get_data()[axis]) for axes in panels for line in axes.lines)
    least = min((rates[rates > 0].min(initial=0.01) for rates in drawn), default=0.01)
    return float(max(_LEAST_RATE, least))


def _deviate(rates: Array) -> Any:
    return ndtri(np.clip(rates, 1e-9, 1 - 1e-9))


def _on_log_axis(figure: Plot, panels: list[Axes]) -> Plot:
    least = _least(panels, 0)
    ticks = 10.0 ** np.arange(np.ceil(np.log10(least) - 1e-9), 1)
    for axes in panels:
        axes.set(xscale="log", xlim=(least, 1))
        axes.set_xticks(ticks, _percents(ticks))
        axes.minorticks_off()
        _linear_rates(axes, 0)
    return figure


def _linear_rates(axes: Axes, least: float) -> None:
    span = round(100 * (1 - least))
    step = next(step for step in (2, 5, 10, 20) if 5 * step >= span)
    ticks = np.arange(100, 99 - span, -step) / 100
    axes.set_yticks(ticks, _percents(ticks))
    axes.set_ylim(least - 0.01 * (1 - least), 1 + 0.01 * (1 - least))


def _percents(rates: Sequence[float] | Array) -> list[str]:
    return [f"{100 * rate:g}" for rate in rates]
