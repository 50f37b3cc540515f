"""Figures that need neither pyplot nor a change to matplotlib's settings."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distlbp.errors import DistlbpError

#: A user's own axes to draw on: one for each panel.
Surface: TypeAlias = Axes | Sequence[Axes] | None

#: Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
BLUE, RED, GREY = COLOURS[0], COLOURS[1], "#9aa3ad"
#: Keeps a name such as ``$x$`` from being typeset.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_INK, _GRID = "#3a434d", "#e4e7eb"
#: In inches. Fixed margins draw in half the time that a layout engine takes.
_LEFT, _BOTTOM, _RIGHT, _TOP = 0.58, 0.48, 0.22, 0.32
_PANEL_WIDTH = 3.7
_MOST_COLUMNS = 3
_LONGEST_NAME = 36


class Plot(Figure):
    """A figure that Jupyter displays even if pyplot was never imported."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """PDF and PostScript get TrueType text, where publishers refuse the usual Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self._saved("png", dpi=200), {"width": round(100 * self.get_figwidth())}

    def to_svg(self) -> bytes:
        return self._saved("svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))

    def to_pdf(self) -> bytes:
        return self._saved("pdf", metadata={"CreationDate": None})

    def _saved(self, kind: str, **options: Any) -> bytes:
        stream = io.BytesIO()
        with warnings.catch_warnings():
            # The page gives every name as text too.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            self.savefig(stream, format=kind, facecolor="white", **options)
        return stream.getvalue()


def charts(
    titles: Sequence[str],
    x: str,
    y: str,
    height: float = 3.0,
    footer: float = 0.0,
    ax: Surface = None,
    indent: float = 0.0,
) -> tuple[Plot, list[Axes]]:
    """A panel for each title, with these axis labels, and inches of room under and left of it.

    A user's axes keep their own style, and their figure is returned.
    """
    if ax is not None:
        given = [ax] if isinstance(ax, Axes) else list(ax)
        if len(given) != len(titles):
            raise DistlbpError(f"This plot has {len(titles)} panels, and `ax` has {len(given)}.")
        for axes, title in zip(given, titles, strict=True):
            axes.set(xlabel=x, ylabel=y)
            axes.set_title(axes.get_title() or short_name(title), **LITERAL)
        return cast(Plot, given[0].get_figure(root=True)), given
    columns = 2 if len(titles) == 4 else min(len(titles), _MOST_COLUMNS)
    rows = -(-len(titles) // columns)
    figure = _figure(columns * _PANEL_WIDTH, rows * (height + footer))
    panels = []
    for number, title in enumerate(titles):
        row, column = divmod(number, columns)
        corner = (
            column * _PANEL_WIDTH + _LEFT + indent,
            (rows - 1 - row) * (height + footer) + footer + _BOTTOM,
        )
        axes = _add_axes(
            figure, *corner, _PANEL_WIDTH - _LEFT - _RIGHT - indent, height - _BOTTOM - _TOP
        )
        # Given positions spare matplotlib from measuring every tick label to find them.
        _set_title(axes, title, loc="left", fontweight="bold")
        axes.set_xlabel(x, fontsize=9, color=_INK, **LITERAL)
        axes.set_ylabel(y, fontsize=9, color=_INK, **LITERAL)
        axes.xaxis.set_label_coords(0.5, -0.27 / (height - _BOTTOM - _TOP))
        axes.yaxis.set_label_coords(-0.135, 0.5)
        axes.tick_params(labelsize=8, length=0, pad=4, labelcolor=_INK)
        axes.grid(True, color=_GRID, linewidth=0.7)
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color(GREY)
        panels.append(axes)
    return figure, panels


def pictures(
    titles: Sequence[Sequence[str]], shape: Sequence[int], width: float = 1.3
) -> tuple[Plot, list[list[Axes]]]:
    """Rows of panels without axes, for images of this height and width in pixels."""
    gap, height = 0.1, width * shape[0] / shape[1]
    across, down = width + gap, height + gap + (_TOP - gap) * any(map(any, titles))
    figure = _figure(max(map(len, titles)) * across + gap, len(titles) * down + gap)
    panels: list[list[Axes]] = []
    for row, in_row in enumerate(titles):
        bottom = gap + (len(titles) - 1 - row) * down
        panels.append([])
        for column, title in enumerate(in_row):
            axes = _add_axes(figure, gap + column * across, bottom, width, height)
            axes.set(xlim=(0, shape[1]), ylim=(shape[0], 0))
            axes.set_axis_off()
            _set_title(axes, title)
            panels[-1].append(axes)
    return figure, panels


def add_legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str], **style: Any) -> None:
    # Named afterwards, since matplotlib gives a leading underscore a meaning.
    style |= {"fontsize": 8, "facecolor": "white", "edgecolor": "none", "handlelength": 2.6}
    legend = axes.legend(handles, ["name"] * len(names), **style)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=short_name(name), color=_INK, **LITERAL)


def say_empty(axes: Axes, message: str) -> None:
    axes.set_axis_off()
    axes.text(
        0.5, 0.5, message, ha="center", fontsize=8, color=_INK, transform=axes.transAxes, **LITERAL
    )


def _figure(width: float, height: float) -> Plot:
    figure = Plot(figsize=(width, height), facecolor="white")
    figure.set_layout_engine("none")
    return figure


def _add_axes(figure: Plot, left: float, bottom: float, width: float, height: float) -> Axes:
    across, down = figure.get_size_inches()
    box = left / across, bottom / down, width / across, height / down
    return figure.add_axes(box, facecolor="white")


def _set_title(axes: Axes, title: str, **style: Any) -> None:
    axes.set_title(short_name(title), y=1, fontsize=9, color=_INK, **LITERAL, **style)


def short_name(name: str, most: int = _LONGEST_NAME) -> str:
    """Control characters are spelt out: SVG cannot hold them."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)
    return text if len(text) <= most else text[: most - 1] + "…"
