"""The report's tables. The page leaves out one that has no rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from distlbp.errors import some_of
from distlbp.evaluation.curve import FARS
from distlbp.evaluation.identification import FPIRS
from distlbp.parts import Exhibit
from distlbp.report.exports import Number, Rows, Table, rate
from distlbp.results import (
    HEADLINE_FARS,
    Figures,
    Outcome,
    Record,
    as_typed,
    first_seed,
    headline,
    missed_and_deviation,
    pick,
    point_name,
    rate_and_deviation,
    rate_names,
    rate_title,
    sweep_of,
)
from distlbp.stages.audit import FINDINGS
from distlbp.stages.templates import PATH_JOINER

_VERIFICATION = {name: rate_title(name) for name in ("eer", *FARS)}
_MOST_FINDINGS, _MOST_ERRORS, _MOST_PATHS = 20, 6, 4


def sweep(results: Record) -> Table:
    """A row for each contender, with its swept values, if there is a sweep or several seeds."""
    methods, first = results["methods"], _first(results)
    sweeps = [sweep_of(label, method) for label, method in methods.items()]
    keys = list(dict.fromkeys(key for each in sweeps for key in each["values"]))
    main = headline(first, "all")
    names = [name for name in rate_names(first) if (main, name) != ("accuracy", "rank_1")]
    columns = [_column(results, "all", name, mark_best=name == main) for name in names]
    rows = [
        [each["label"], *(as_typed(each["values"].get(key, "")) for key in keys), *cells]
        for each, *cells in zip(sweeps, *columns, strict=True)
        if keys or "seeds" in first
    ]
    header = ["Method", *keys, *map(rate_title, names)]
    caption = f"In %, for the mask all. {_basis(results)}"
    return Table("sweep", "Sweep" if keys else "Repeated seeds", header, rows, caption)


def summary(results: Record) -> Table:
    """Methods by masks, as in the MB-LBP paper's figure 6."""
    masks, far = _first(results)["masks"], headline(_first(results), "all", HEADLINE_FARS)
    rows = zip(results["methods"], *(_column(results, mask, far) for mask in masks), strict=True)
    title = f"Verification rate at {point_name(far)}"
    caption = f"In %, for each mask. {_basis(results)}"
    return Table("summary", title, ["Method", *masks], list(rows), caption, bars=True)


def accuracy(results: Record) -> Table:
    cells = _column(results, "all", "accuracy")
    rows: Rows = [
        [
            label,
            cell,
            rate(method["accuracy_error"]),
            *(rate(end(method["fold_accuracies"], default=None)) for end in (min, max)),
            Number((seconds := method.get("seconds_per_probe")) and 1000 * seconds, ".2f"),
        ]
        for (label, method), cell in zip(results["methods"].items(), cells, strict=True)
        if "accuracy" in method
    ]
    header = ["Method", "Accuracy", "Standard error", "Worst fold", "Best fold", "ms per probe"]
    if results["protocol"]["name"] == "kfold":
        title, meaning = "Rank-1 accuracy", "probes whose best match is the right person"
    else:
        title, meaning = "Pair accuracy", "pairs judged rightly at a threshold set on other people"
    over = "seeds" if "seeds" in _first(results) else "folds"
    caption = f"The mean over folds of the % of {meaning}, ± its standard deviation over {over}."
    return Table("accuracy", title, header, rows, caption)


def verification(results: Record) -> Table:
    rows: Rows = [
        [
            mask,
            label,
            *(_rate(method, mask, name) for name in _VERIFICATION),
            Number(method["masks"][mask]["genuine"]),
            Number(method["masks"][mask]["impostor"]),
        ]
        for mask, label, method in _by_mask(results)
    ]
    header = ["Mask", "Method", *_VERIFICATION.values(), "Genuine pairs", "Impostor pairs"]
    caption = (
        "Equal error rate (EER), and verification rate (VR) at each false accept rate (FAR), "
        f"in %. {_basis(results)}"
    )
    return Table("verification", "Verification", header, rows, caption)


def identification(results: Record) -> Table:
    ranks = 1, 5, 10, 20
    rows: Rows = []
    for mask, name, method in _by_mask(results):
        if searches := method["masks"][mask].get("identification"):
            cmc, reasons = searches["cmc"], searches.get("reasons", {})
            missed = {f: missed_and_deviation(method["masks"][mask], f) for f in FPIRS}
            spreads = {1: rate_and_deviation(method, mask, "rank_1")[1]}
            ranked = {k: cmc[k - 1] if k <= len(cmc) else None for k in ranks}
            no_rank = reasons.get("rank_1", "")
            # A closed set needs no word on its lack of open-set rates.
            why = reasons if searches["unenrolled"] else {}
            rows.append(
                [
                    mask,
                    name,
                    Number(searches["enrolled"]),
                    Number(searches["unenrolled"]),
                    *(rate(ranked[k], reason=no_rank, deviation=spreads.get(k)) for k in ranks),
                    *(rate(v, reason=why.get(f, ""), deviation=d) for f, (v, d) in missed.items()),
                ]
            )
    header = ["Mask", "Method", "Probes with a mate", "Probes without"]
    header += [f"Rank {k}" for k in ranks] + [f"FNIR at FPIR {100 * float(f):g}%" for f in FPIRS]
    caption = "The % of probes whose mate is within each rank. Ties count against the probe."
    if any(isinstance(row[3], Number) and row[3].value for row in rows):
        caption += (
            " FNIR is the % whose mate is missed, at the threshold where the given % of probes "
            "without a mate get a name (FPIR)."
        )
    return Table("identification", "Identification", header, rows, caption)


def comparisons(results: Record) -> Table:
    rows = []
    for mask in _first(results)["masks"]:
        for compared in results["comparisons"]:
            found = [pick(compared["masks"][mask], figure) for figure in _VERIFICATION]
            if any(found):
                rows.append([mask, *compared["methods"], *map(_difference, found)])
    caption = (
        "A minus B, in percentage points, with intervals from the same resampled subjects for "
        "both. Bold differences have an interval that excludes zero; there is no correction for "
        "making many comparisons. A lower EER and a higher VR are better."
    )
    header = ["Mask", "A", "B", *_VERIFICATION.values()]
    return Table("comparisons", "Paired differences", header, rows, caption)


def worst_errors(label: str, method: Figures) -> Iterator[Table]:
    """Under the mask ``all``. The scores of folds share no scale, so the folds take turns."""
    folds = first_seed(method)
    header = ["Fold", "Query", "Query subject", "Target", "Target subject", "Score"]
    for kind in ("false_accepts", "false_rejects"):
        by_fold = [
            [(number, error) for error in (fold["masks"]["all"]["worst"] or {}).get(kind, ())]
            for number, fold in enumerate(folds, 1)
        ]
        rows: dict[frozenset[Any], list[str | Number]] = {}
        for number, error in filter(None, chain.from_iterable(zip_longest(*by_fold))):
            sides = error["query"], error["target"]
            names = [n for s in sides for n in (_sample_name(s), s["subject"] or "")]
            row = [str(number) * (len(folds) > 1), *names, Number(error["score"], ",.6g")]
            rows.setdefault(frozenset(names[::2]), row)
        title = f"Worst {kind.replace('_', ' ')}"
        yield Table(f"{label}-{kind}", title, header, list(rows.values()), most=_MOST_ERRORS)


def _sample_name(sample: dict[str, Any]) -> str:
    paths = (sample["path"] or f"#{sample['index']}").split(PATH_JOINER)
    shown = paths if len(paths) <= _MOST_PATHS else [paths[0], f"{len(paths) - 1:,} more"]
    return PATH_JOINER.join(shown)


def exhibited(label: str, exhibit: Exhibit) -> Table:
    """A table that a part gives of itself. Its floats are shares."""
    rows: Rows = [
        [v if isinstance(v, str) else rate(v) if isinstance(v, float) else Number(v) for v in row]
        for row in exhibit.content.itertuples(index=False)
    ]
    name = f"{label}-{exhibit.name}"
    return Table(name, exhibit.title, list(exhibit.content), rows, "Shares are in %.")


def folds(results: Record) -> Table:
    listed, units = results["protocol"]["folds"], ("images", "subjects")
    roles = [role for role in ("train", "dev", "query", "target") if all(role in f for f in listed)]
    rows: Rows = [
        [
            str(number) if len(listed) > 1 else "",
            *(Number(fold[role][unit]) for role in roles for unit in units),
        ]
        for number, fold in enumerate(listed, 1)
    ]
    header = ["Fold", *(f"{role.capitalize()} {unit}" for role in roles for unit in units)]
    has_threshold = results["protocol"]["name"] == "pairs" and "accuracy" in _first(results)
    caption = "Queries and targets include the images of the pairs that set the threshold."
    return Table("data", "Training and test", header, rows, caption * has_threshold)


def masks(results: Record) -> Table:
    rules = {"all": "every pair, except a sample against itself"} | results["protocol"].get(
        "masks", {}
    )
    return Table("masks", "Masks", ["Mask", "Keeps"], list(rules.items()))


def skipped(results: Record) -> Table:
    rows = [[each["path"], each["reason"]] for each in results["skipped"]]
    title = f"Failures to enrol and skipped images ({len(rows):,})"
    caption = "These images are in no pair, so only the generalised rates count them."
    return Table("skipped", title, ["Image", "Reason"], rows, caption, _MOST_FINDINGS)


def audit(results: Record) -> Iterator[Table]:
    found = {kind: results["audit"][kind] for kind in FINDINGS if kind in results["audit"]}
    counts: Rows = [
        [_sentence(FINDINGS[kind]), Number(len(e), bold=bool(e))] for kind, e in found.items()
    ]
    yield Table("audit", "Audit", ["Check", "Found"], counts)
    for kind, entries in found.items():
        if kind != "unreadable":  # Those are among the skipped.
            rows = [[some_of(each["paths"]), each["reason"]] for each in entries]
            title = f"{_sentence(FINDINGS[kind])} ({len(rows):,})"
            yield Table(f"audit-{kind}", title, ["Images", "Reason"], rows, most=_MOST_FINDINGS)


def times(results: Record) -> Table:
    spent = {label: m["seconds"] for label, m in results["methods"].items() if "seconds" in m}
    stages = list(dict.fromkeys(stage for seconds in spent.values() for stage in seconds))
    rows: Rows = [
        [label, *(Number(seconds.get(stage), ",.2f") for stage in stages)]
        for label, seconds in spent.items()
    ]
    caption = "In seconds. A stage that an earlier run finished takes almost none."
    return Table("times", "Time per stage", ["Method", *map(_sentence, stages)], rows, caption)


def _first(results: Record) -> Outcome:
    """All contenders have the same masks, folds and seeds."""
    return next(iter(results["methods"].values()))


def _by_mask(results: Record) -> Iterator[tuple[str, str, Outcome]]:
    for mask in _first(results)["masks"]:
        for label, method in results["methods"].items():
            yield mask, label, method


def _rate(method: Figures, mask: str, name: str) -> Number:
    figures, (value, deviation) = method["masks"][mask], rate_and_deviation(method, mask, name)
    interval, reason = pick(figures.get("intervals", {}), name), figures["reasons"].get(name, "")
    return rate(value, interval=interval, reason=reason, deviation=deviation)


def _column(results: Record, mask: str, name: str, mark_best: bool = True) -> list[Number]:
    """One rate of every contender. The highest is bold, unless all are the same."""
    cells = [_rate(method, mask, name) for method in results["methods"].values()]
    present = {cell.value for cell in cells if cell.value is not None}
    if not mark_best or len(present) < 2:
        return cells
    return [replace(cell, bold=cell.value == max(present)) for cell in cells]


def _difference(found: dict[str, Any] | None) -> Number:
    if found is None:
        return Number(None)
    low, high = found["interval"]
    return Number(found["difference"], "+.2f", 100, (low, high), bold=low > 0 or high < 0)


def _basis(results: Record) -> str:
    """Where the rates and their intervals come from."""
    method = _first(results)
    if repeats := method.get("seeds") or method.get("folds"):
        over = "seeds" if "seeds" in method else "folds"
        return f"Rates are means ± standard deviations over {len(repeats)} {over}."
    if "resampling" not in method:
        return ""
    if reason := method["masks"]["all"]["reasons"].get("intervals"):
        return reason
    level, replicates = method["resampling"]["level"], method["resampling"]["replicates"]
    lacking = [name for name, mask in method["masks"].items() if "intervals" in mask["reasons"]]
    return f"The {level:.0%} intervals come from resampling subjects {replicates:,} times." + (
        " Masks with too few subjects have none." if lacking else ""
    )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
