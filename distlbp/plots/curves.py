"""Plots of results: ROC, DET, CMC and score distributions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.locations import PathLike
from distlbp.plots.canvas import BLUE, COLOURS, GREY, RED, Plot, add_legend, charts, say_empty
from distlbp.stores.runs import read_results

#: What `run` or `evaluate` returned, or a run's folder.
Results: TypeAlias = Mapping[str, Any] | PathLike
#: One name, several, or None for all.
Names: TypeAlias = str | Sequence[str] | None
#: The x and y of a mask's curve, if it has one.
_Points: TypeAlias = Callable[[dict[str, Any]], tuple[Array, Array] | None]

_LEAST_RATE = 1e-6
_DASHES = ("solid", "dashed", "dotted")


def roc(results: Results, *, masks: Names = None, methods: Names = None) -> Plot:
    """Verification rate against false accept rate (Liao et al., figure 7).

    Parameters
    ----------
    results : what `run` or `evaluate` returned, or a run's folder
    masks, methods : those to draw; by default all. Each mask gets a panel with a curve for each
        method, but a single method's masks share one panel.
    """
    labels = "False accept rate (%)", "Verification rate (%)"
    figure, panels = _curves(results, masks, methods, _roc_points, labels, "lower right")
    for axes in panels:
        _log_rates(axes, _least(panels, 0))
        _linear_rates(axes, 0)
    return figure


def det(results: Results, *, masks: Names = None, methods: Names = None) -> Plot:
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


def cmc(results: Results, *, masks: Names = None, methods: Names = None) -> Plot:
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


def open_set(results: Results, *, masks: Names = None, methods: Names = None) -> Plot:
    """Missed mates (FNIR) against strangers who get a name (FPIR). Arguments as `roc`."""
    labels = "False positive identification rate (%)", "False negative identification rate (%)"
    figure, panels = _curves(results, masks, methods, _open_set_points, labels, "upper right")
    for axes in panels:
        _log_rates(axes, _least(panels, 0))
        _linear_rates(axes, 0)
    return figure


def score_distributions(results: Results, *, mask: str = "all", methods: Names = None) -> Plot:
    """Histograms of genuine and impostor scores, with a panel for each method.

    The folds of ``kfold`` share no scale of scores, so the first is drawn.
    """
    chosen = _choose("method", _methods_of(results), methods)
    figure, panels = charts([name or mask for name in chosen], "Score", "Share of pairs (%)", 2.6)
    for axes, method in zip(panels, chosen.values(), strict=True):
        figures = _choose("mask", method.get("folds", [method])[0]["masks"], mask)[mask]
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
        add_legend(axes, list(handles.values()), list(handles), "upper right")
    return figure


def point_name(figure: str) -> str:
    return "the EER" if figure == "eer" else f"FAR {100 * float(figure):g}%"


def _methods_of(results: Results) -> Mapping[str, Any]:
    described = results if isinstance(results, Mapping) else read_results(results)
    if "methods" not in described and "masks" not in described:
        raise DistlbpError("Plot what `run` or `evaluate` returned, or give a run's folder.")
    methods: Mapping[str, Any] = described.get("methods", {"": described})
    return methods


def _choose(kind: str, present: Mapping[str, Any], names: Names) -> dict[str, Any]:
    wanted = [names] if isinstance(names, str) else list(names or present)
    if missing := [name for name in wanted if name not in present]:
        raise DistlbpError(
            f"These results have no {kind} {missing[0]!r}. Choose from {some_of(present, 30)}."
        )
    return {name: present[name] for name in wanted}


def _curves(
    results: Results,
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
            turn, colour = divmod(order.index(name), len(COLOURS))
            style = {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}
            # Steps, because no threshold gives a rate between two points.
            axes.plot(*points, drawstyle="steps-post", linewidth=1.5, **style)  # type: ignore[arg-type]
        if drawn:
            add_legend(axes, list(axes.lines), list(drawn), legend_place)
        else:
            say_empty(axes, "These results have no such curve.")
    return figure, [axes for axes in panels if axes.lines]


def _roc_points(mask: dict[str, Any]) -> tuple[Array, Array] | None:
    if not mask["roc"]:
        return None
    return _from_one_error(mask["roc"]["far"], mask["roc"]["vr"], mask["impostor"])


def _det_points(mask: dict[str, Any]) -> tuple[Array, Array] | None:
    points = _roc_points(mask)
    return points and (points[0], 1 - points[1])


def _cmc_points(mask: dict[str, Any]) -> tuple[Array, Array] | None:
    rates = mask.get("identification", {}).get("cmc")
    return (np.arange(1, len(rates) + 1), np.array(rates)) if rates else None


def _open_set_points(mask: dict[str, Any]) -> tuple[Array, Array] | None:
    searches = mask.get("identification", {})
    if not (curve := searches.get("open_set")):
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


def _log_rates(axes: Axes, least: float) -> None:
    ticks = 10.0 ** np.arange(np.ceil(np.log10(least) - 1e-9), 1)
    axes.set_xscale("log")
    axes.set_xticks(ticks, _percents(ticks))
    axes.minorticks_off()
    axes.set_xlim(least, 1)


def _linear_rates(axes: Axes, least: float) -> None:
    span = round(100 * (1 - least))
    step = next(step for step in (2, 5, 10, 20) if 5 * step >= span)
    ticks = np.arange(100, 99 - span, -step) / 100
    axes.set_yticks(ticks, _percents(ticks))
    axes.set_ylim(least - 0.01 * (1 - least), 1 + 0.01 * (1 - least))


def _percents(rates: Sequence[float] | Array) -> list[str]:
    return [f"{100 * rate:g}" for rate in rates]
