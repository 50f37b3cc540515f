"""What a plot is of: the results of one run or several, and a choice among their names."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from distlbp.errors import DistlbpError, some_of
from distlbp.locations import Location, PathLike
from distlbp.results import Outcome, Results
from distlbp.stores.runs import read_results

#: What `run` or `evaluate` returned, or a run's folder; or several of these, by name or in a list.
ResultsOrFolder: TypeAlias = Mapping[str, Any] | PathLike | Sequence[Any]
#: One name, several, or None for all.
Names: TypeAlias = str | Sequence[str] | None


def methods_of(results: ResultsOrFolder) -> dict[str, Outcome]:
    """By label. Of several runs, each is named ``RUN: LABEL``."""
    if isinstance(results, Sequence) and not isinstance(results, str):
        names = [None if isinstance(e, Mapping) else Location.of(e).name for e in results]
        results = {
            name if name and names.count(name) == 1 else f"run {number}": each
            for number, (name, each) in enumerate(zip(names, results, strict=True), 1)
        }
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
        for label, method in methods_of(each).items()
    }


def choose(kind: str, present: Mapping[str, Any], names: Names) -> dict[str, Any]:
    wanted = [names] if isinstance(names, str) else list(names or present)
    if missing := [name for name in wanted if name not in present]:
        raise DistlbpError(
            f"These results have no {kind} {missing[0]!r}. Choose from {some_of(present, 30)}."
        )
    return {name: present[name] for name in wanted}
