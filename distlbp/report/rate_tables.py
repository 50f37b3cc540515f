"""The tables of rates: by method and mask, between methods, and by group."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from distlbp.evaluation.curve import FARS
from distlbp.evaluation.identification import FPIRS
from distlbp.plots.curves import point_name
from distlbp.report.table import MOST_ROWS, Number, Rows, Table, rate

#: The paper's false accept rate, and those to fall back on with too few impostors.
_HEADLINE_FARS = ("0.001", "0.01", "0.1")
_FIGURES = {"eer": "EER"} | {far: f"VR at {point_name(far)}" for far in FARS}
_COUNTS = ("false_rejects", "genuine", "false_accepts", "impostor")


def summary(results: dict[str, Any]) -> Table:
    """Methods by masks, as in the MB-LBP paper's figure 6."""
    methods = results["methods"]
    masks = next(iter(methods.values()))["masks"]
    figure = next((far for far in _HEADLINE_FARS if _value(masks["all"], far) is not None), "0.001")
    rows = []
    for name, method in methods.items():
        cells = []
        for mask, figures in method["masks"].items():
            rivals = [_value(other["masks"][mask], figure) for other in methods.values()]
            cells.append(_rate(figures, figure, bold=_is_best(_value(figures, figure), rivals)))
        rows.append([name, *cells])
    title = f"Verification rate at {point_name(figure)}"
    caption = f"In %, for each mask. {_basis(results)}"
    return Table("summary", title, ["Method", *masks], rows, caption, bars=True)


def accuracy(results: dict[str, Any]) -> Table:
    methods = {name: m for name, m in results["methods"].items() if "accuracy" in m}
    rivals = [method["accuracy"] for method in methods.values()]
    rows = [
        [
            name,
            rate(method["accuracy"], bold=_is_best(method["accuracy"], rivals)),
            rate(method["accuracy_error"]),
            rate(min(method["fold_accuracies"], default=None)),
            rate(max(method["fold_accuracies"], default=None)),
            Number(method.get("seconds_per_probe") and 1000 * method["seconds_per_probe"], ".2f"),
        ]
        for name, method in methods.items()
    ]
    header = ["Method", "Accuracy", "Standard error", "Worst fold", "Best fold", "ms per probe"]
    if results["protocol"]["name"] == "kfold":
        title, meaning = "Rank-1 accuracy", "probes whose best match is the right person"
    else:
        title, meaning = "Pair accuracy", "pairs judged rightly at a threshold set on other people"
    return Table("accuracy", title, header, rows, f"The mean over folds of the % of {meaning}.")


def verification(results: dict[str, Any]) -> Table:
    rows: Rows = [
        [
            mask,
            name,
            *(_rate(figures, figure) for figure in _FIGURES),
            Number(figures["genuine"]),
            Number(figures["impostor"]),
        ]
        for mask, name, figures in _by_mask(results)
    ]
    header = ["Mask", "Method", *_FIGURES.values(), "Genuine pairs", "Impostor pairs"]
    caption = (
        "Equal error rate (EER), and verification rate (VR) at each false accept rate (FAR), "
        f"in %. {_basis(results)}"
    )
    return Table("verification", "Verification", header, rows, caption)


def identification(results: dict[str, Any]) -> Table:
    ranks = 1, 5, 10, 20
    rows: Rows = []
    for mask, name, figures in _by_mask(results):
        if searches := figures.get("identification"):
            cmc, reasons = searches["cmc"], searches.get("reasons", {})
            missed = searches.get("fnir_at_fpir", {})
            no_rank = reasons.get("rank_1", "")
            # A closed set needs no word on its lack of open-set rates.
            why = reasons if searches["unenrolled"] else {}
            rows.append(
                [
                    mask,
                    name,
                    Number(searches["enrolled"]),
                    Number(searches["unenrolled"]),
                    *(rate(cmc[k - 1] if k <= len(cmc) else None, None, no_rank) for k in ranks),
                    *(rate(missed.get(f), None, why.get(f, "")) for f in FPIRS),
                ]
            )
    header = ["Mask", "Method", "Probes with a mate", "Probes without"]
    header += [f"Rank {k}" for k in ranks] + [f"FNIR at FPIR {100 * float(f):g}%" for f in FPIRS]
    caption = "The % of probes whose mate is within each rank. Ties count against the probe."
    if any(mask.get("identification", {}).get("open_set") for *_, mask in _by_mask(results)):
        caption += (
            " FNIR is the % whose mate is missed, at the threshold where the given % of probes "
            "without a mate get a name (FPIR)."
        )
    return Table("identification", "Identification", header, rows, caption)


def comparisons(results: dict[str, Any]) -> Table:
    rows = []
    for mask in next(iter(results["methods"].values()))["masks"]:
        for compared in results["comparisons"]:
            found = [_value(compared["masks"][mask], figure) for figure in _FIGURES]
            if any(found):
                rows.append([mask, *compared["methods"], *map(_difference, found)])
    caption = (
        "A minus B, in percentage points, with intervals from the same resampled subjects for "
        "both. Bold differences have an interval that excludes zero; there is no correction for "
        "making many comparisons. A lower EER and a higher VR are better."
    )
    header = ["Mask", "A", "B", *_FIGURES.values()]
    return Table("comparisons", "Paired differences", header, rows, caption)


def groups(results: dict[str, Any]) -> Iterator[Table]:
    """A table for each column of `--by`. The counts of folds are added."""
    totals: dict[str, dict[Any, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    points = set()
    for name, method in results["methods"].items():
        for fold in method.get("folds", [method]):
            if point := fold["masks"]["all"]["operating_point"]:
                points.add(point_name(point["at"]))
            for mask, figures in fold["masks"].items():
                for column, entries in figures.get("groups", {}).items():
                    for entry in entries:
                        counts = totals[column][mask, entry["value"] or "(blank)", name]
                        counts.update({key: entry[key] for key in _COUNTS})
                        counts.update({f"within {key}": entry["within"][key] for key in _COUNTS})
    for column, counted in totals.items():
        order = {key: at for at, key in enumerate(dict.fromkeys(key[:2] for key in counted))}
        keys = sorted(counted, key=lambda key: (key[0] != "all", order[key[:2]]))
        rows = [[*key, *_group_cells(counted[key])] for key in keys]
        header = ["Mask", "Group", "Method", "FRR", "FAR", "FAR within group"]
        header += ["False rejects", "Genuine pairs", "False accepts", "Impostor pairs"]
        caption = (
            "A pair belongs to its query's group, and is within the group if its target does too. "
            "Rates are in %. All groups share one threshold for each method, mask and fold: "
            f"for the mask all, that of {' or '.join(sorted(points))}."
        )
        most = min(MOST_ROWS, sum(key[0] == "all" for key in keys))
        yield Table(f"by-{column}", f"Errors by {column}", header, rows, caption, most)


def _group_cells(counts: Counter[str]) -> list[Number]:
    def share(errors: str, pairs: str) -> Number:
        value = counts[errors] / counts[pairs] if counts[pairs] else None
        style = ".3f" if "impostor" in pairs else ".2f"
        return Number(value, style, 100, reason="The group has no such pairs.")

    return [
        share("false_rejects", "genuine"),
        share("false_accepts", "impostor"),
        share("within false_accepts", "within impostor"),
        *(Number(counts[key]) for key in _COUNTS),
    ]


def _by_mask(results: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    methods = results["methods"]
    for mask in next(iter(methods.values()))["masks"]:
        for name, method in methods.items():
            yield mask, name, method["masks"][mask]


def _value(figures: dict[str, Any], figure: str) -> Any:
    """Rates, intervals and differences share this layout."""
    return figures["eer"] if figure == "eer" else figures["vr_at_far"][figure]


def _rate(mask: dict[str, Any], figure: str, bold: bool = False) -> Number:
    interval = _value(mask["intervals"], figure) if "intervals" in mask else None
    return rate(_value(mask, figure), interval, mask["reasons"].get(figure, ""), bold=bold)


def _difference(found: dict[str, Any] | None) -> Number:
    if found is None:
        return Number(None)
    low, high = found["interval"]
    return Number(found["difference"], "+.2f", 100, (low, high), bold=low > 0 or high < 0)


def _is_best(value: float | None, rivals: list[float | None]) -> bool:
    present = {rival for rival in rivals if rival is not None}
    return len(present) > 1 and value == max(present)


def _basis(results: dict[str, Any]) -> str:
    """Where the rates and their intervals come from."""
    method = next(iter(results["methods"].values()))
    if "folds" in method:
        return "Rates are means over the folds."
    if "resampling" not in method:
        return ""
    if reason := method["masks"]["all"]["reasons"].get("intervals"):
        return str(reason)
    level, replicates = method["resampling"]["level"], method["resampling"]["replicates"]
    lacking = [name for name, mask in method["masks"].items() if "intervals" in mask["reasons"]]
    return f"The {level:.0%} intervals come from resampling subjects {replicates:,} times." + (
        " Masks with too few subjects have none." if lacking else ""
    )
