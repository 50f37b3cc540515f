"""Empty figures in one style, made without pyplot or any change to matplotlib's settings."""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from distlbp.errors import DistlbpError

#: A user's own axes to draw on: one for each panel.
UserAxes: TypeAlias = Axes | Sequence[Axes] | None

#: Okabe and Ito's colours, which colour-blind readers can tell apart, and three of Paul Tol's.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"),
    *("#882255", "#999933", "#332288"),
)
BLUE = COLOURS[0]
RED = COLOURS[1]
GREY = "#9aa3ad"
#: Text options that keep a name such as ``$x$`` from being typeset.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_TEXT_COLOUR = "#3a434d"
_GRID_COLOUR = "#e4e7eb"
# A panel's margins and width, in inches. Fixed margins draw twice as fast as a layout engine.
_LEFT = 0.58
_BOTTOM = 0.48
_RIGHT = 0.22
_TOP = 0.32
_PANEL_WIDTH = 3.7
_MAX_COLUMNS = 3
_MAX_NAME_LENGTH = 36
#: About the width of a character of a tick label, in inches.
_CHARACTER_WIDTH = 0.064
_LONGEST_UPRIGHT_TICK = 3
_SLANT_DEGREES = 30
#: In inches.
_LEGEND_LINE_HEIGHT = 0.17


class Plot(Figure):
    """A figure that Jupyter displays even if pyplot was never imported."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save with TrueType text in PDF and PostScript, since publishers refuse Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self._to_bytes("png", dpi=200), {"width": round(100 * self.get_figwidth())}

    def to_svg(self) -> bytes:
        return self._to_bytes("svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))

    def to_pdf(self) -> bytes:
        return self._to_bytes("pdf", metadata={"CreationDate": None})

    def _to_bytes(self, file_format: str, **options: Any) -> bytes:
        stream = io.BytesIO()
        with warnings.catch_warnings():
            # The font may lack a name's letters, but the report gives every name as text too.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            self.savefig(stream, format=file_format, facecolor="white", **options)
        return stream.getvalue()


def chart_panels(
    titles: Sequence[str],
    x_label: str,
    y_label: str,
    *,
    ax: UserAxes = None,
    height: float = 3.0,
    room_below: float = 0.0,
    room_left: float = 0.0,
) -> tuple[Plot, list[Axes]]:
    """A figure with an empty, labelled chart for each title.

    Parameters
    ----------
    ax : the user's axes to use instead. They keep their style, and their figure is returned.
    height : of a panel, in inches
    room_below, room_left : more inches of margin, for long tick labels or a legend
    """
    if ax is not None:
        return _label_user_axes(ax, titles, x_label, y_label)
    columns = 2 if len(titles) == 4 else min(len(titles), _MAX_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    row_height = height + room_below
    axes_width = _PANEL_WIDTH - _LEFT - _RIGHT - room_left
    axes_height = height - _BOTTOM - _TOP
    figure = _new_figure(columns * _PANEL_WIDTH, rows * row_height)
    panels = []
    for number, title in enumerate(titles):
        row, column = divmod(number, columns)
        left = column * _PANEL_WIDTH + _LEFT + room_left
        bottom = (rows - 1 - row) * row_height + room_below + _BOTTOM
        axes = _add_axes(figure, left, bottom, axes_width, axes_height)
        _set_title(axes, title, loc="left", fontweight="bold")
        axes.set_xlabel(x_label, fontsize=9, color=_TEXT_COLOUR, **LITERAL)
        axes.set_ylabel(y_label, fontsize=9, color=_TEXT_COLOUR, **LITERAL)
        # To place an axis label, matplotlib measures every tick label, which is slow. Short tick
        # labels need no measuring.
        if not room_below:
            axes.xaxis.set_label_coords(0.5, -0.27 / axes_height)
        if not room_left:
            axes.yaxis.set_label_coords(-0.135, 0.5)
        axes.tick_params(labelsize=8, length=0, pad=4, labelcolor=_TEXT_COLOUR)
        axes.grid(True, color=_GRID_COLOUR, linewidth=0.7)
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(GREY)
        panels.append(axes)
    return figure, panels


def image_panels(
    titles: Sequence[Sequence[str]], shape: Sequence[int], width: float = 1.3
) -> tuple[Plot, list[list[Axes]]]:
    """A figure with a grid of empty panels for images, which have no axes.

    `titles` has a row for each row of panels. `shape` is an image's height and width in pixels,
    and `width` a panel's width in inches.
    """
    gap = 0.1
    height = width * shape[0] / shape[1]
    column_width = width + gap
    row_height = height + _TOP
    columns = max(len(row) for row in titles)
    figure = _new_figure(columns * column_width + gap, len(titles) * row_height + gap)
    panels: list[list[Axes]] = []
    for row, row_titles in enumerate(titles):
        bottom = gap + (len(titles) - 1 - row) * row_height
        panels.append([])
        for column, title in enumerate(row_titles):
            axes = _add_axes(figure, gap + column * column_width, bottom, width, height)
            axes.set(xlim=(0, shape[1]), ylim=(shape[0], 0))
            axes.set_axis_off()
            _set_title(axes, title)
            panels[-1].append(axes)
    return figure, panels


def add_legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str], **style: Any) -> None:
    # The names are set afterwards, since matplotlib leaves out those that begin with "_".
    style |= {"fontsize": 8, "facecolor": "white", "edgecolor": "none", "handlelength": 2.6}
    legend = axes.legend(handles, ["name"] * len(names), **style)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=short_name(name), color=_TEXT_COLOUR, **LITERAL)


def legend_height(entries: int) -> float:
    """The inches that a legend needs under a panel, for the `room_below` of `chart_panels`."""
    return 0.1 + _LEGEND_LINE_HEIGHT * entries


def place_below(axes: Axes, tick_room: float = 0.0) -> dict[str, Any]:
    """The options of `add_legend` that put it under a panel's labels, where it hides no line."""
    figure = axes.get_figure(root=True)
    below = offset_copy(axes.transAxes, figure, x=-0.1, y=-0.42 - tick_room)
    return {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}


def show_message(axes: Axes, message: str) -> None:
    """Show a message in place of a chart that has nothing to draw."""
    axes.set_axis_off()
    axes.text(
        0.5,
        0.5,
        message,
        ha="center",
        fontsize=8,
        color=_TEXT_COLOUR,
        transform=axes.transAxes,
        **LITERAL,
    )


def set_slanted_ticks(axes: Axes, names: Sequence[str], **style: Any) -> None:
    """Name the positions 0, 1, 2... of the x axis, at a slant if the names are long."""
    if max(map(len, names), default=0) > _LONGEST_UPRIGHT_TICK:
        style |= {"rotation": _SLANT_DEGREES, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(names)), names, **style, **LITERAL)


def text_width(names: Iterable[str]) -> float:
    """About the width of the longest of these tick labels, in inches."""
    return _CHARACTER_WIDTH * max(map(len, names), default=0)


def slanted_height(names: Iterable[str]) -> float:
    """About how many inches `set_slanted_ticks` needs beyond a line of level text."""
    return text_width(names) * math.sin(math.radians(_SLANT_DEGREES))


def short_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """A user's name, cut to fit. Control characters are escaped, since SVG cannot hold them.

    The middle is cut out, since the labels of a sweep differ only at their ends.
    """
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)
    if len(text) <= max_length:
        return text
    kept = (max_length - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}"


def _label_user_axes(
    ax: Axes | Sequence[Axes], titles: Sequence[str], x_label: str, y_label: str
) -> tuple[Plot, list[Axes]]:
    panels = [ax] if isinstance(ax, Axes) else list(ax)
    if len(panels) != len(titles):
        raise DistlbpError(f"This plot has {len(titles)} panels, and `ax` has {len(panels)}.")
    for axes, title in zip(panels, titles, strict=True):
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_title(axes.get_title() or short_name(title), **LITERAL)
    return cast(Plot, panels[0].get_figure(root=True)), panels


def _new_figure(width: float, height: float) -> Plot:
    figure = Plot(figsize=(width, height), facecolor="white")
    figure.set_layout_engine("none")
    return figure


def _add_axes(figure: Plot, left: float, bottom: float, width: float, height: float) -> Axes:
    """Add axes at a position and size given in inches."""
    figure_width, figure_height = figure.get_size_inches()
    box = left / figure_width, bottom / figure_height, width / figure_width, height / figure_height
    return figure.add_axes(box, facecolor="white")


def _set_title(axes: Axes, title: str, **style: Any) -> None:
    axes.set_title(short_name(title), y=1, fontsize=9, color=_TEXT_COLOUR, **LITERAL, **style)
