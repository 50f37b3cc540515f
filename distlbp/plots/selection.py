"""What a plot of results shows: which contenders and masks, and each contender's colour.

A contender is one entry of the results' ``methods``: a method, or one variant of a swept method.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from distlbp.errors import DistlbpError, some_of
from distlbp.locations import Location, PathLike
from distlbp.plots.canvas import COLOURS
from distlbp.results import (
    Figures,
    Outcome,
    Results,
    degraded_figures,
    first_seed,
    headline,
    rate_and_deviation,
    split_degradation,
    sweep_of,
)
from distlbp.stores.runs import read_results

#: What `run` or `evaluate` returned, or a run's folder; or several of these, by name or in a list.
ResultsOrFolder: TypeAlias = Mapping[str, Any] | PathLike | Sequence[Any]
#: One name, several, or None for all.
Names: TypeAlias = str | Sequence[str] | None

_DASHES = (
    "solid",
    "dashed",
    "dashdot",
    "dotted",
    (0, (8, 2)),
    (0, (4, 1.2, 1, 1.2, 1, 1.2)),
    (0, (2, 4)),
    (0, (9, 1.5, 3, 1.5)),
)


#: The lightest and the darkest shade of a colour have this much white or black in them.
_STRONGEST_SHADE = 0.55


class LevelAxis(NamedTuple):
    """The x axis for a kind of damage.

    Attributes
    ----------
    name, title : what the level changes, for a heading; and the label of the axis
    clean : the level at which clean probes are drawn
    is_falling : whether a lower level is worse
    """

    name: str
    title: str
    clean: float
    is_falling: bool = False


LEVEL_AXES = {
    "blur": LevelAxis("blur", "Blur of the probes (pixels)", 0),
    "noise": LevelAxis("noise", "Noise of the probes (grey levels)", 0),
    "dark": LevelAxis("brightness", "Brightness of the probes (factor)", 1, is_falling=True),
    "small": LevelAxis("resolution", "Divisor of the probes' resolution", 1),
    "jpeg": LevelAxis("JPEG quality", "JPEG quality of the probes", 100, is_falling=True),
    "cover": LevelAxis("occlusion", "Hidden share of the probes' faces", 0),
}


class LineStyle(NamedTuple):
    """A line's colour and dashes, under matplotlib's names for them."""

    color: str
    linestyle: Any

    @classmethod
    def numbered(cls, number: int) -> "LineStyle":
        """Consecutive styles differ in both colour and dashes, so they stay apart in grey."""
        return cls(COLOURS[number % len(COLOURS)], _DASHES[number % len(_DASHES)])

    def with_dashes(self, number: int) -> "LineStyle":
        """The same colour, with the dashes of a numbered style."""
        return LineStyle(self.color, LineStyle.numbered(number).linestyle)


def contender_styles(methods: Mapping[str, Outcome]) -> dict[str, LineStyle]:
    """The style of each contender, for every plot and for the report's page.

    Give all the contenders of the results, whichever are drawn. Each label has a colour. Its best
    variant gets that colour, with or without the rest of its sweep, and the others shades of it.
    """
    styles = {}
    for number, (best, variants) in enumerate(_variants_by_best(methods).items()):
        style = LineStyle.numbered(number)
        styles[best] = style
        others = [label for label in variants if label != best]
        shades = _shades(style.color, len(others))
        for step, (label, shade) in enumerate(zip(others, shades, strict=True), 1):
            styles[label] = LineStyle(shade, LineStyle.numbered(number + step).linestyle)
    return styles


def best_variants(methods: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """The contenders that are not swept, and of each sweep the one with the best headline rate."""
    return {label: methods[label] for label in _variants_by_best(methods)}


def read_contenders(results: ResultsOrFolder) -> dict[str, Outcome]:
    """The contenders of the results, by label. With several runs, a label is ``RUN: LABEL``."""
    if isinstance(results, Sequence) and not isinstance(results, str):
        results = _name_runs(results)
    if not isinstance(results, Mapping):
        return read_results(results).methods
    if "methods" in results or "masks" in results:
        return Results(results).methods
    kinds = Mapping, str, os.PathLike, Location
    if not results or not all(isinstance(each, kinds) for each in results.values()):
        raise DistlbpError("Plot what `run` or `evaluate` returned, or give a run's folder.")
    return {
        f"{run}: {label}" if label else str(run): method
        for run, each in results.items()
        for label, method in read_contenders(each).items()
    }


def choose(kind: str, present: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """The named entries of `present`. `kind`, such as "mask", words the error for a wrong name."""
    wanted = [names] if isinstance(names, str) else list(names or present)
    for name in wanted:
        if name not in present:
            raise DistlbpError(
                f"These results have no {kind} {name!r}. Choose from {some_of(present, 30)}."
            )
    return {name: present[name] for name in wanted}


def choose_one(kind: str, present: Mapping[str, Any], name: str) -> Any:
    return choose(kind, present, name)[name]


def first_fold_mask(method: Figures, mask: str) -> Any:
    """A mask's figures in the first fold of the first seed.

    Folds and seeds each have their own scale of scores, so a mean over them lacks whatever depends
    on a threshold.
    """
    return choose_one("mask", first_seed(method)[0]["masks"], mask)


def optional_figures(
    methods: Mapping[str, Outcome], mask: str, key: str, option: str
) -> dict[str, Any]:
    """Each contender's entry `key` of a mask, which exists only if `option` was given."""
    found = {label: first_fold_mask(method, mask).get(key) for label, method in methods.items()}
    if not all(found.values()):
        raise DistlbpError(f"These results lack what this plot shows. Evaluate with `{option}`.")
    return found


def degraded_levels(methods: Mapping[str, Outcome]) -> dict[str, dict[str, dict[float, Figures]]]:
    """The figures with degraded probes, by kind of damage, contender and level, mildest first."""
    kinds: dict[str, dict[str, dict[float, Figures]]] = {}
    for label, method in methods.items():
        for key in method.get("degraded", ()):
            kind, level = split_degradation(key)
            kinds.setdefault(kind, {}).setdefault(label, {})[level] = degraded_figures(method, key)
    for kind, contenders in kinds.items():
        for label, by_level in contenders.items():
            levels = sorted(by_level, reverse=LEVEL_AXES[kind].is_falling)
            contenders[label] = {level: by_level[level] for level in levels}
    return kinds


def _variants_by_best(methods: Mapping[str, Outcome]) -> dict[str, list[str]]:
    """The labels of each sweep's variants, by that of its best. Other contenders stand alone."""

    def headline_rate(label: str) -> float:
        rate, _ = rate_and_deviation(methods[label], "all", headline(methods[label], "all"))
        return rate or 0

    sweeps: dict[str, list[str]] = {}
    for label, method in methods.items():
        sweeps.setdefault(sweep_of(label, method)["label"], []).append(label)
    return {
        max(labels, key=headline_rate) if len(labels) > 1 else labels[0]: labels
        for labels in sweeps.values()
    }


def _shades(colour: str, count: int) -> list[str]:
    """So many shades of a colour, from light to dark, without the colour itself."""
    rgb = np.array(to_rgb(colour))
    darker = count // 2
    whites = np.linspace(_STRONGEST_SHADE, 0, count - darker, endpoint=False)
    blacks = np.linspace(_STRONGEST_SHADE, 0, darker, endpoint=False)[::-1]
    shades = [rgb + white * (1 - rgb) for white in whites] + [rgb * (1 - black) for black in blacks]
    return [to_hex(shade) for shade in shades]


def _name_runs(runs: Sequence[Any]) -> dict[str, Any]:
    """Name each run after its folder, or by its number if that name is missing or shared."""
    names = [None if isinstance(run, Mapping) else Location.of(run).name for run in runs]
    named = {}
    for number, (name, run) in enumerate(zip(names, runs, strict=True), 1):
        if not name or names.count(name) > 1:
            name = f"run {number}"
        named[name] = run
    return named
