"""Plots with a curve for each contender: ROC, DET, CMC, open-set, discards and gallery sizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from distlbp.arrays import Array
from distlbp.plots.canvas import (
    COLOURS,
    GREY,
    Plot,
    UserAxes,
    add_legend,
    chart_panels,
    legend_height,
    place_below,
    show_message,
    text_width,
)
from distlbp.plots.selection import (
    LineStyle,
    Names,
    ResultsOrFolder,
    choose,
    choose_one,
    contender_styles,
    optional_figures,
    read_contenders,
)
from distlbp.results import Mask

_MIN_RATE = 1e-12
#: An axis that reaches below this gives its rates as powers of ten, since % would be mostly zeros.
_MIN_RATE_IN_PERCENT = 1e-5
_MAX_LOG_TICKS = 7
#: Two ticks of a DET's x axis are at least this share of it apart.
_MIN_TICK_GAP = 0.13
#: A legend with more entries, or a wider one in inches, goes under its panel.
_MAX_INSET_ENTRIES = 5
_MAX_INSET_WIDTH = 1.1
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
#: Begins the id of each line that is a curve of results, to tell it from a user's own lines.
_CURVE_ID = "curve-"


def roc(
    results: ResultsOrFolder,
    *,
    masks: Names = None,
    methods: Names = None,
    bands: bool = True,
    ax: UserAxes = None,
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
    chart = _CurveChart(
        x_label="False accept rate (%)",
        y_label="Verification rate (%)",
        legend_place="lower right",
        points=_roc_points,
        band=_roc_band if bands else None,
    )
    figure, panels = chart.draw(results, masks, methods, ax)
    _set_log_rate_axes(panels)
    return figure


def det(
    results: ResultsOrFolder,
    *,
    masks: Names = None,
    methods: Names = None,
    bands: bool = True,
    ax: UserAxes = None,
) -> Plot:
    """False reject rate against false accept rate, on normal deviate axes. Arguments as `roc`."""
    chart = _CurveChart(
        x_label="False accept rate (%)",
        y_label="False reject rate (%)",
        legend_place="lower left",
        points=_det_points,
        band=_det_band if bands else None,
    )
    figure, panels = chart.draw(results, masks, methods, ax)
    fars, frrs = _all_points(panels)
    min_far = _axis_start(fars)
    min_frr = max(_axis_start(frrs), 1e-3)
    # A rate of 0 lies off these axes.
    max_far = min(0.7, _det_axis_end(fars[frrs > 0]))
    max_frr = min(0.99, _det_axis_end(frrs))
    far_ticks = _det_ticks(min_far, max_far)
    frr_ticks = [1e-3, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95]
    for axes in panels:
        axes.set_xscale("function", functions=(_deviate, ndtr))
        axes.set_yscale("function", functions=(_deviate, ndtr))
        _set_rate_ticks(axes, far_ticks, min_far)
        axes.set_yticks(frr_ticks, _percents(frr_ticks))
        # A curve meets this diagonal at its equal error rate.
        axes.plot([_MIN_RATE, 0.99], [_MIN_RATE, 0.99], color=GREY, linewidth=0.7, zorder=1)
        axes.set(xlim=(min_far, max_far), ylim=(min_frr, max_frr))
    return figure


def cmc(
    results: ResultsOrFolder, *, masks: Names = None, methods: Names = None, ax: UserAxes = None
) -> Plot:
    """The share of probes whose mate is within each rank. Arguments as `roc`."""
    chart = _CurveChart(
        x_label="Rank",
        y_label="Identification rate (%)",
        legend_place="lower right",
        points=_cmc_points,
    )
    figure, panels = chart.draw(results, masks, methods, ax)
    ranks, rates = _all_points(panels)
    ticks = [1, 2, 5, 10, 20, 50, 100]
    for axes in panels:
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set_xlim(1, ranks.max(initial=2))
        _set_linear_rate_axis(axes, rates)
    return figure


def open_set(
    results: ResultsOrFolder, *, masks: Names = None, methods: Names = None, ax: UserAxes = None
) -> Plot:
    """Missed mates (FNIR) against strangers who get a name (FPIR). Arguments as `roc`."""
    chart = _CurveChart(
        x_label="False positive identification rate (%)",
        y_label="False negative identification rate (%)",
        legend_place="upper right",
        points=_open_set_points,
    )
    figure, panels = chart.draw(results, masks, methods, ax)
    _set_log_rate_axes(panels)
    return figure


def discard(
    results: ResultsOrFolder,
    *,
    quality: str | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: UserAxes = None,
) -> Plot:
    """FNMR against the share of genuine pairs that are discarded for their quality.

    Parameters
    ----------
    quality : one of the columns that the run's `quality` named; by default the first
    mask : the mask whose pairs count
    results, methods, ax : as for `roc`
    """
    contenders = read_contenders(results)
    found = optional_figures(choose("method", contenders, methods), mask, "discard", "quality")
    if not quality:
        first_contender = next(iter(found.values()))
        quality = next(iter(first_contender))
    points = {}
    for label, by_quality in found.items():
        curve = choose_one("quality", by_quality, quality)
        points[label] = 100 * np.array([curve["discarded"], curve["fnmr"]])
    figure, (axes,), legend_place = _curve_panels(
        [f"Discarding by {quality}"],
        "Genuine pairs discarded (%)",
        "False non-match rate (%)",
        list(points),
        "best",
        ax,
    )
    _draw_curves(axes, points, contender_styles(contenders), legend_place, drawstyle="steps-post")
    axes.set_xlim(left=0)
    _start_y_at_zero(axes)
    return figure


def gallery_sizes(
    results: ResultsOrFolder,
    *,
    fpir: str | float | None = None,
    mask: str = "all",
    methods: Names = None,
    ax: UserAxes = None,
) -> Plot:
    """FNIR at a fixed FPIR against the number of enrolled subjects, as NIST reports it.

    Parameters
    ----------
    fpir : 0.1, 0.01 or 0.001; by default 0.01, or 0.1 with too few searches
    mask : the mask whose pairs count
    results, methods, ax : as for `roc`
    """
    contenders = read_contenders(results)
    chosen = choose("method", contenders, methods)
    found = optional_figures(chosen, mask, "gallery_sizes", "gallery_sizes")
    if not fpir:
        fpir = 0.01 if all(each["fnir_at_fpir"]["0.01"] for each in found.values()) else 0.1
    points = {}
    for label, each in found.items():
        fnirs = choose_one("FPIR", each["fnir_at_fpir"], str(fpir))
        if fnirs:
            points[label] = np.array([each["subjects"], 100 * np.array(fnirs)])
    figure, (axes,), legend_place = _curve_panels(
        [f"At FPIR {100 * float(fpir):g}%"],
        "Subjects in the gallery",
        "False negative identification rate (%)",
        list(points),
        "best",
        ax,
    )
    _draw_curves(axes, points, contender_styles(contenders), legend_place, marker="o", markersize=3)
    if points:
        sizes = next(iter(found.values()))["subjects"]
        step = 1 + len(sizes) // 7
        ticks = sizes[::-step]  # At most seven, and the largest size among them.
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
        axes.minorticks_off()
        _start_y_at_zero(axes)
    return figure


class _Panel(NamedTuple):
    """What one panel shows. Masks and styles are keyed by the curves' names in the legend."""

    title: str
    masks: dict[str, Mask]
    styles: dict[str, LineStyle]


@dataclass(frozen=True)
class _CurveChart:
    """A kind of curve, and how to draw it for any contenders and masks.

    Attributes
    ----------
    points : gives a mask's x and y, or None if it has no such curve
    band : gives a mask's confidence band as an array of x, one edge and the other edge, or None
    """

    x_label: str
    y_label: str
    legend_place: str
    points: Callable[[Mask], tuple[Array, Array] | None]
    band: Callable[[Mask], Array | None] | None = None

    def draw(
        self, results: ResultsOrFolder, masks: Names, methods: Names, ax: UserAxes
    ) -> tuple[Plot, list[Axes]]:
        """Returns the figure, and those of its panels that have a curve."""
        contents = _arrange_panels(results, masks, methods, on_one_axes=isinstance(ax, Axes))
        titles = [panel.title for panel in contents]
        figure, panels, legend_place = _curve_panels(
            titles, self.x_label, self.y_label, list(contents[0].masks), self.legend_place, ax
        )
        for axes, panel in zip(panels, contents, strict=True):
            self._draw_panel(axes, panel, legend_place)
        return figure, [axes for axes in panels if _curves_on(axes)]

    def _draw_panel(self, axes: Axes, panel: _Panel, legend_place: str) -> None:
        found = {name: self.points(mask) for name, mask in panel.masks.items()}
        points = {name: xy for name, xy in found.items() if xy is not None}
        # Steps, because no threshold gives a rate between two points.
        lines = _draw_curves(axes, points, panel.styles, legend_place, drawstyle="steps-post")
        colours = [line.get_color() for line in lines.values()]
        for name, line in lines.items():
            band = self.band(panel.masks[name]) if self.band else None
            if band is not None:
                # Bands of one colour share its opacity, or together they would hide the curves.
                opacity = 0.14 / colours.count(line.get_color())
                axes.fill_between(*band, color=line.get_color(), alpha=opacity, linewidth=0)


def _arrange_panels(
    results: ResultsOrFolder, masks: Names, methods: Names, on_one_axes: bool
) -> list[_Panel]:
    """A panel for each mask; or one panel, for a single contender or a user's single axes."""
    contenders = read_contenders(results)
    styles = contender_styles(contenders)
    chosen = choose("method", contenders, methods)
    first = next(iter(chosen.values()))
    shared = [
        mask for mask in first["masks"] if all(mask in each["masks"] for each in chosen.values())
    ]
    mask_names = list(choose("mask", dict.fromkeys(shared), masks))

    has_panel_per_mask = len(mask_names) == 1 if on_one_axes else len(chosen) > 1
    if has_panel_per_mask:
        panels = []
        for mask in mask_names:
            figures = {label: method["masks"][mask] for label, method in chosen.items()}
            panels.append(_Panel(f"Mask: {mask}", figures, styles))
        return panels

    panel = _Panel(next(iter(chosen)) if len(chosen) == 1 else "", {}, {})
    for number, mask in enumerate(mask_names):
        for label, method in chosen.items():
            name = mask if len(chosen) == 1 else f"{label}, {mask}"
            panel.masks[name] = method["masks"][mask]
            if len(contenders) == 1:  # The other colours belong to nobody, so masks may use them.
                panel.styles[name] = LineStyle.numbered(number)
            else:
                panel.styles[name] = styles[label].with_dashes(number)
    return [panel]


def _curve_panels(
    titles: list[str], x_label: str, y_label: str, names: list[str], legend_place: str, ax: UserAxes
) -> tuple[Plot, list[Axes], str]:
    """Empty panels, and where their legends of these names go: "below", if they would hide much."""
    room = 0.0
    is_large = len(names) > _MAX_INSET_ENTRIES or text_width(names) > _MAX_INSET_WIDTH
    if is_large and ax is None:
        room = legend_height(len(names))
        legend_place = "below"
    figure, panels = chart_panels(titles, x_label, y_label, ax=ax, room_below=room)
    return figure, panels, legend_place


def _draw_curves(
    axes: Axes,
    points: Mapping[str, Any],
    styles: Mapping[str, LineStyle],
    legend_place: str,
    **options: Any,
) -> dict[str, Line2D]:
    """Draw each named x and y, with a legend that also lists the curves of earlier calls."""
    had_curves = bool(_curves_on(axes))
    lines = {}
    for name, (x, y) in points.items():
        present = _curves_on(axes)
        style = _distinct_style(styles[name], name, present) if had_curves else styles[name]
        (lines[name],) = axes.plot(x, y, **style._asdict(), **options)
        lines[name].set(gid=f"{_CURVE_ID}{len(present)}", label=name or f"curve {len(present) + 1}")
    curves = _curves_on(axes)
    if not curves:
        show_message(axes, "These results have no such curve.")
    elif had_curves or any(points):  # The one curve of an evaluation has no name.
        place = place_below(axes) if legend_place == "below" else {"loc": legend_place}
        add_legend(axes, curves, [str(line.get_label()) for line in curves], **place)
    return lines


def _distinct_style(style: LineStyle, name: str, present: list[Line2D]) -> LineStyle:
    """A style that differs from those of the curves which a user's axes already have.

    If the colour is in use, the dashes change. The colour changes too, unless it is this name's.
    """
    owners = {str(line.get_color()): line.get_label() for line in present}
    if style.color not in owners:
        return style
    unused = [colour for colour in COLOURS if colour not in owners]
    if owners[style.color] != name and unused:
        style = style._replace(color=unused[0])
    return style.with_dashes(len(present))


def _curves_on(axes: Axes) -> list[Line2D]:
    return [line for line in axes.lines if str(line.get_gid()).startswith(_CURVE_ID)]


def _roc_band(mask: Mask) -> Array | None:
    """The ROC's confidence band, as an array of FARs, low VRs and high VRs.

    Intervals exist at a few FARs. Their distances from the curve are interpolated in log FAR, and
    shrink to 0 at a FAR of 1.

    A rate without errors has a wider interval than one with a few. But the true curve never falls,
    so a lower limit also holds at every higher FAR, and an upper limit at every lower one.
    """
    intervals = mask.get("intervals", {}).get("vr_at_far", {})
    known = sorted((far for far, interval in intervals.items() if interval), key=float)
    points = _roc_points(mask)
    if not known or points is None:
        return None
    known_fars = np.array([*map(float, known), 1])
    known_rates = np.array([*(mask["vr_at_far"][far] for far in known), 1])
    limits = np.array([*(intervals[far] for far in known), (1, 1)])
    known_lows, known_highs = _never_falling(limits[:, 0], limits[:, 1])

    # The corners of the curve's steps.
    corners = np.array([np.repeat(points[0], 2)[1:], np.repeat(points[1], 2)[:-1]])
    fars, rates = corners[:, corners[0] >= known_fars[0]]
    low = rates + np.interp(np.log(fars), np.log(known_fars), known_lows - known_rates)
    high = rates + np.interp(np.log(fars), np.log(known_fars), known_highs - known_rates)
    # Between two reported FARs, each edge stays between its two limits there.
    after = np.searchsorted(known_fars, fars).clip(1, len(known))
    low = np.clip(low, known_lows[after - 1], known_lows[after])
    high = np.clip(high, known_highs[after - 1], known_highs[after])
    return np.array([fars, *_never_falling(np.minimum(low, rates), np.maximum(high, rates))])


def _never_falling(lows: Array, highs: Array) -> tuple[Array, Array]:
    """Narrow the limits of a rising curve, so that they rise too."""
    return np.maximum.accumulate(lows), np.minimum.accumulate(highs[::-1])[::-1]


def _det_band(mask: Mask) -> Array | None:
    band = _roc_band(mask)
    return None if band is None else np.array([band[0], *(1 - band[1:])])


def _roc_points(mask: Mask) -> tuple[Array, Array] | None:
    if not mask["roc"]:
        return None
    return _from_one_error(mask["roc"]["far"], mask["roc"]["vr"], mask["impostor"])


def _det_points(mask: Mask) -> tuple[Array, Array] | None:
    points = _roc_points(mask)
    return None if points is None else (points[0], 1 - points[1])


def _cmc_points(mask: Mask) -> tuple[Array, Array] | None:
    rates = mask["identification"]["cmc"] if "identification" in mask else None
    return (np.arange(1, len(rates) + 1), np.array(rates)) if rates else None


def _open_set_points(mask: Mask) -> tuple[Array, Array] | None:
    searches = mask.get("identification")
    curve = searches.get("open_set") if searches else None
    if not searches or not curve:
        return None
    return _from_one_error(curve["fpir"], curve["fnir"], searches["unenrolled"])


def _from_one_error(x: list[float], y: list[float], trials: int) -> tuple[Array, Array]:
    """A step curve from the error rate x = 1 / `trials` on, since a log axis cannot show 0."""
    start = max(0, int(np.searchsorted(x, 1 / trials, side="right")) - 1)
    return np.maximum(x[start:], 1 / trials), np.array(y[start:])


def _all_points(panels: list[Axes]) -> Array:
    """The x and the y of all points of all curves, as an array (2, points)."""
    points = [line.get_xydata() for axes in panels for line in _curves_on(axes)]
    return np.vstack([np.empty((0, 2)), *points]).T


def _axis_start(rates: Array) -> float:
    """Where a logarithmic or DET axis starts: at the lowest positive rate, and at most at 1%."""
    return float(max(_MIN_RATE, rates[rates > 0].min(initial=0.01)))


def _det_axis_end(rates: Array) -> float:
    """A little beyond the highest rate."""
    return float(ndtr(_deviate(rates.max(initial=0.05)) + 0.3))


def _deviate(rates: Array | float) -> Any:
    """The standard normal deviates of rates, kept finite."""
    return ndtri(np.clip(rates, _MIN_RATE / 10, 1 - 1e-9))


def _set_log_rate_axes(panels: list[Axes]) -> None:
    """Give all panels the same logarithmic x axis and the same linear y axis, both in %."""
    x, rates = _all_points(panels)
    start = _axis_start(x)
    powers = _powers_of_ten(start)
    ticks = powers[:: math.ceil(len(powers) / _MAX_LOG_TICKS)][::-1]
    for axes in panels:
        axes.set(xscale="log", xlim=(start, 1))
        _set_rate_ticks(axes, ticks, start)
        axes.minorticks_off()
        _set_linear_rate_axis(axes, rates)


def _powers_of_ten(lowest: float) -> list[float]:
    """1, 0.1, 0.01 and so on, down to a rate."""
    decades = math.floor(1e-9 - math.log10(lowest))
    return [10.0**-decade for decade in range(decades + 1)]


def _det_ticks(start: float, end: float) -> list[float]:
    """The round rates that have room on a DET's x axis, which crowds the low ones together."""
    min_gap = _MIN_TICK_GAP * (_deviate(end) - _deviate(start))
    ticks: list[float] = []
    for rate in [*reversed(_powers_of_ten(start)[1:]), 0.5]:
        if rate <= end and (not ticks or _deviate(rate) - _deviate(ticks[-1]) >= min_gap):
            ticks.append(rate)
    return ticks


def _set_rate_ticks(axes: Axes, ticks: list[float], start: float) -> None:
    """Put ticks on an x axis of rates that starts at `start`, and whose label ends in "(%)"."""
    if start >= _MIN_RATE_IN_PERCENT:
        axes.set_xticks(ticks, _percents(ticks))
        return
    names = [
        f"{tick:g}" if tick > 0.1 else "10" + str(round(math.log10(tick))).translate(_SUPERSCRIPTS)
        for tick in ticks
    ]
    axes.set_xticks(ticks, names)
    axes.xaxis.label.set_text(axes.get_xlabel().removesuffix(" (%)"))


def _set_linear_rate_axis(axes: Axes, rates: Array) -> None:
    """Fit the y axis around these rates, with three to seven ticks at round percents."""
    lowest = 100 * rates.min()
    highest = 100 * rates.max()
    step = next(step for step in (0.2, 0.5, 1, 2, 5, 10, 20) if 5 * step >= highest - lowest)
    last = np.ceil(highest / step)
    first = max(0, min(np.floor(lowest / step), last - 2))
    ticks = np.arange(max(last, first + 2), first - 1, -1) * step / 100
    axes.set_yticks(ticks, _percents(ticks))
    margin = 0.01 * (ticks[0] - ticks[-1])
    axes.set_ylim(ticks[-1] - margin, ticks[0] + margin)


def _start_y_at_zero(axes: Axes) -> None:
    highest = axes.dataLim.y1
    axes.set_ylim(0, 1.15 * highest if highest > 0 else 1)
    axes.yaxis.set_major_locator(MaxNLocator(5))


def _percents(rates: Sequence[float] | Array) -> list[str]:
    return [f"{100 * rate:g}" for rate in rates]
