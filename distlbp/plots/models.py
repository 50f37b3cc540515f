"""Plots of what a model learnt. None of them shows a face unless it is given one."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import BOX_EYES, FACE_BOX
from distlbp.kernels.patterns import UNIFORM_BINS, uniform_table
from distlbp.learning.windows import BIN, SCALE, stump_candidates
from distlbp.locations import PathLike
from distlbp.plots.canvas import (
    BLUE,
    LITERAL,
    RED,
    Plot,
    UserAxes,
    add_legend,
    chart_panels,
    image_panels,
)
from distlbp.plots.code_images import Faces, one_image
from distlbp.stores.read import open_dataset

#: What `train` returned, or a model store's path.
StoredModel: TypeAlias = PathLike | xr.Dataset

UNIFORM_CODES = UNIFORM_BINS - 1
#: This many of a boosted model's first windows are outlined.
FIRST_PICKS = 5
#: With more regions down or across, their weights are not written into them.
_MAX_LABELLED_REGIONS = 10
#: Bars on the logarithmic axis of shares rise from here, below the bottom of the chart.
_BAR_BASE = 1e-4


def code_histograms(
    model: StoredModel, *, scales: Sequence[int] | None = None, ax: UserAxes = None
) -> Plot:
    """How common each MB-LBP code is in the training faces (Liao et al., figure 4).

    Codes are sorted by their share. Each title says how many of the top 58 are uniform.

    Parameters
    ----------
    model : an ``mblbp-boost`` model, or its path
    scales : those to draw; by default all of the model's
    ax : your own axes to draw on, one for each scale
    """
    counts = _open_model(model, "code_count", "code histograms")["code_count"]
    if counts.sizes["code"] != len(uniform_table()):
        raise DistlbpError("This plot needs a model whose codes have eight bits.")
    present = counts["scale"].to_numpy().tolist()
    missing = set(scales or ()) - set(present)
    if missing:
        raise DistlbpError(f"The model has scales {some_of(present, 30)}, not {some_of(missing)}.")
    rows = {scale: counts.sel(scale=scale).to_numpy() for scale in scales or present}
    titles = [
        f"{scale}×{scale}: {uniform_among_top(row)} of the top 58 are uniform"
        for scale, row in rows.items()
    ]
    figure, panels = chart_panels(
        titles, "Codes, commonest first", "Share of pixels (%)", height=2.1, ax=ax
    )
    for axes, row in zip(panels, rows.values(), strict=True):
        order = _commonest_first(row)
        shares = 100 * row[order] / row.sum()
        uniform = uniform_table()[order] < UNIFORM_CODES
        bars = []
        for is_drawn, colour in ((uniform, BLUE), (~uniform, RED)):
            # One filled outline draws far faster than 256 rectangles.
            heights = np.where(is_drawn, np.maximum(shares, _BAR_BASE), _BAR_BASE)
            outline = np.append(heights, _BAR_BASE)
            bars.append(
                axes.fill_between(
                    np.arange(257), outline, _BAR_BASE, step="post", color=colour, linewidth=0
                )
            )
        axes.set_xticks([0, UNIFORM_CODES, 128, 256])
        axes.set(xlim=(0, 256), ylim=(1e-3, 100), yscale="log")
        axes.set_yticks([0.01, 1, 100], ["0.01", "1", "100"])
        axes.minorticks_off()
        add_legend(axes, bars, ["uniform", "other"], loc="upper right")
    return figure


def chosen_scales(model: StoredModel, *, ax: UserAxes = None) -> Plot:
    """How many of a boosted model's stumps use each scale."""
    dataset = _open_model(model, "stump_scale", "stumps")
    scales = np.unique(dataset["scale" if "scale" in dataset else "stump_scale"]).tolist()
    chosen = dataset["stump_scale"].to_numpy()
    figure, (axes,) = chart_panels(
        ["Chosen scales"], "Side of the filter (pixels)", "Stumps", height=2.6, ax=ax
    )
    counts = [np.count_nonzero(chosen == scale) for scale in scales]
    axes.bar(range(len(scales)), counts, width=0.65, color=BLUE)
    axes.set_xticks(range(len(scales)), map(str, scales))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.grid(False, axis="x")
    return figure


def chosen_windows(model: StoredModel, *, face: Faces | None = None) -> Plot:
    """Where a boosted model looks: its first five windows, and the weight on each pixel.

    A stump's weight is spread evenly over its window, and its mirror image if that counts too.
    Rings mark where aligned eyes lie.

    Parameters
    ----------
    model : an ``mblbp-boost`` or ``lbp-boost`` model, or its path
    face : one face of a faces store, or a uint8 face box, to draw the first windows on
    """
    dataset = _open_model(model, "stump_scale", "stumps")
    size = dataset.attrs["parameters"]["size"]
    candidates = stump_candidates(dataset)
    # A window is in the coordinates of the codes, and a code lies at the middle of its filter.
    sides = dict(dataset.attrs.get("operator_sides", ()))
    middles = [sides.get(scale, scale) // 2 for scale in candidates[:, SCALE]]
    windows = candidates[:, SCALE + 1 : BIN] + np.outer(middles, [1, 1, 0, 0])
    weight_map = np.zeros(size)
    weights = dataset["stump_weight"].to_numpy()
    for (top, left, height, width), weight in zip(windows, weights, strict=True):
        weight_map[top : top + height, left : left + width] += abs(int(weight)) / (height * width)
    if dataset.attrs["parameters"]["mirror"]:
        weight_map = (weight_map + weight_map[:, ::-1]) / 2

    figure, ((first, everything),) = image_panels(
        [["First windows", "Weight of all windows"]], size, 1.7
    )
    _draw_backdrop(first, face, dataset)
    for number, (top, left, height, width) in enumerate(windows[:FIRST_PICKS], 1):
        first.add_patch(Rectangle((left, top), width, height, fill=False, color=RED, linewidth=1.2))
        first.text(left + 1, top + 1.5, str(number), va="top", fontsize=8, color=RED, weight="bold")
    everything.imshow(weight_map, cmap="Blues", vmin=0, extent=_extent(size), interpolation="none")
    _mark_eyes(everything, dataset)
    return figure


def training_curve(model: StoredModel, *, ax: UserAxes = None) -> Plot:
    """A boosted model's errors on its training pairs, as stumps are added."""
    dataset = _open_model(model, "curve_stumps", "a training curve")
    figure, (axes,) = chart_panels(
        ["Training curve"], "Stumps", "Training error (%)", height=2.6, ax=ax
    )
    stumps = dataset["curve_stumps"].to_numpy()
    for name, colour, dashes in (("false_rejects", BLUE, "-"), ("false_accepts", RED, "--")):
        errors = 100 * dataset[f"curve_{name}"].to_numpy()
        marker = "o" if len(stumps) < 10 else ""
        axes.plot(
            stumps, errors, ls=dashes, color=colour, marker=marker, markersize=3, clip_on=False
        )
    axes.set(xlim=(0, stumps[-1]), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    add_legend(axes, axes.lines[-2:], ["false rejects", "false accepts"], loc="upper right")
    return figure


def region_weights(model: StoredModel, *, face: Faces | None = None) -> Plot:
    """The grid of regions and their weights, lighter for more (Fu and Wei, figure 1).

    Parameters
    ----------
    model : an ``lbp-chi2`` or ``cbp-lpp`` model, or its path
    face : one face of a faces store, or a uint8 face box, to draw the grid on
    """
    dataset = _open_model(model, "region_weight", "region weights")
    weights = dataset["region_weight"].to_numpy()
    size = dataset.attrs["parameters"]["size"]
    rows, columns = weights.shape
    titles = [f"{rows}×{columns} regions", "Region weights"]
    figure, (panels,) = image_panels([titles], size, 1.7)
    _draw_backdrop(panels[0], face, dataset)
    panels[1].imshow(weights, cmap="gray", vmin=0, extent=_extent(size), interpolation="none")
    row_edges = np.linspace(0, size[0], rows + 1)
    column_edges = np.linspace(0, size[1], columns + 1)
    for axes in panels:
        axes.hlines(row_edges, 0, size[1], color=BLUE, linewidth=0.6, clip_on=False)
        axes.vlines(column_edges, 0, size[0], color=BLUE, linewidth=0.6, clip_on=False)
    if max(rows, columns) <= _MAX_LABELLED_REGIONS:
        for (row, column), weight in np.ndenumerate(weights):
            middle = column_edges[column : column + 2].mean(), row_edges[row : row + 2].mean()
            colour = "black" if weight > weights.max() / 2 else "white"
            text = f"{round(weight, 1):g}"
            panels[1].text(*middle, text, ha="center", va="center", size=6, color=colour, **LITERAL)
    return figure


def scale_table(model: xr.Dataset) -> pd.DataFrame:
    """A row for each scale of an ``mblbp-boost`` model, on its stumps and its codes.

    The floats in it are shares, which the report shows in %.
    """
    chosen = model["stump_scale"].to_numpy()
    weights = np.abs(model["stump_weight"].to_numpy())
    kept_title = f"Pixels with a top {model.attrs['parameters']['codes']} code"
    rows = []
    for at, scale in enumerate(model["scale"].to_numpy()):
        counts = model["code_count"].to_numpy()[at]
        labels = model["code_label"].to_numpy()[at]
        picks = np.flatnonzero(chosen == scale)
        rows.append(
            {
                "Scale": f"{scale}×{scale}",
                "Stumps": len(picks),
                "Share of weight": weights[picks].sum() / weights.sum(),
                "First pick": int(picks[0]) + 1 if len(picks) else None,
                "Uniform among the top 58": uniform_among_top(counts),
                kept_title: counts[labels < labels.max()].sum() / counts.sum(),
            }
        )
    return pd.DataFrame(rows, dtype=object)


def uniform_among_top(counts: Array) -> int:
    """How many of the 58 commonest of these 256 codes are uniform."""
    top = _commonest_first(counts)[:UNIFORM_CODES]
    return int(np.count_nonzero(uniform_table()[top] < UNIFORM_CODES))


def _commonest_first(counts: Array) -> Array:
    return np.argsort(-counts.astype(np.int64), kind="stable")


def _open_model(model: StoredModel, variable: str, meaning: str) -> xr.Dataset:
    """Open a model that must have `variable`. `meaning` names that variable in the error."""
    dataset = model if isinstance(model, xr.Dataset) else open_dataset(model)
    if variable not in dataset:
        what = dataset.attrs.get("method", "this dataset")
        raise DistlbpError(f"This plot needs a model with {meaning}, and {what} has none.")
    return dataset


def _extent(size: Sequence[int]) -> tuple[float, float, float, float]:
    """The `imshow` extent that stretches an array over a face of this height and width."""
    return 0, size[1], size[0], 0


def _draw_backdrop(axes: Axes, face: Faces | None, dataset: xr.Dataset) -> None:
    """Draw the user's face, or else a blank box with the eyes marked."""
    size = dataset.attrs["parameters"]["size"]
    if face is None:
        axes.add_patch(Rectangle((0, 0), size[1], size[0], color="#f0f2f5"))
        _mark_eyes(axes, dataset)
    else:
        axes.imshow(one_image(face), cmap="gray", vmin=0, vmax=255, extent=_extent(size))


def _mark_eyes(axes: Axes, dataset: xr.Dataset) -> None:
    if dataset.attrs["alignment"] != "none":
        eyes = (BOX_EYES + 0.5) * np.divide(dataset.attrs["parameters"]["size"], FACE_BOX)[::-1]
        axes.plot(*eyes.T, "o", color="black", fillstyle="none", markeredgewidth=0.7)
