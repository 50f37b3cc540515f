"""The report's tables of thresholds, calibration, groups and doubtful labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from distlbp.errors import some_of
from distlbp.evaluation.intervals import FEWEST_SUBJECTS
from distlbp.report.exports import MOST_ROWS, Number, Rows, Table, rate
from distlbp.results import HEADLINE_FARS, Record, first_seed, point_name

_COUNTS = ("false_rejects", "genuine", "false_accepts", "impostor")
_MOST_SUSPECTS = 10
_TOO_SMALL = f"A group's rate needs such pairs of at least {FEWEST_SUBJECTS} subjects."


def fixed_thresholds(results: Record) -> Table:
    """The page shows the mask ``all``, at the dev EER and one FAR. The other rows follow."""
    rows: Rows = []
    others: Rows = []
    for mask, label, figures in _by_mask(results):
        points = (figures.get("at_dev_threshold") or {}) | {"given": figures.get("at_threshold")}
        shown = ["eer", "given", *[far for far in HEADLINE_FARS if points.get(far)][:1]]
        for name, found in points.items():
            if found:
                cells = [_fixed_rate(found, key) for key in ("far", "frr", "hter", "gfar", "gfrr")]
                source = name if name == "given" else f"dev, {point_name(name)}"
                row: list[str | Number] = [
                    mask,
                    label,
                    source,
                    *cells,
                    Number(found["threshold"], ",.6g"),
                ]
                (rows if mask == "all" and name in shown else others).append(row)
    header = ["Mask", "Method", "Set by", "FAR", "FRR", "HTER", "GFAR", "GFRR", "Threshold"]
    caption = (
        "The test's false accept and false reject rates in %, and their mean, at thresholds that "
        "were set without it."
    )
    return Table("thresholds", "At fixed thresholds", header, rows + others, caption, _of_all(rows))


def _fixed_rate(found: dict[str, Any], key: str) -> Number:
    interval, deviation = (found.get(each, {}).get(key) for each in ("intervals", "deviations"))
    style = ".3f" if "far" in key else ".2f"
    return Number(found.get(key), style, 100, interval, deviation=deviation)


def generalised(results: Record) -> Table:
    rows: Rows = []
    for mask, label, figures in _by_mask(results):
        shares = [
            rate(each) for each in results["methods"][label].get("failure_rates", {}).values()
        ]
        points = figures.get("generalised") or {}
        for name in ["eer", *[far for far in HEADLINE_FARS if points.get(far)][:1]]:
            if found := points.get(name):
                cells = [_fixed_rate(found, key) for key in ("gfar", "gfrr")]
                rows.append([mask, label, point_name(name), *shares, *cells])
    header = ["Mask", "Method", "At", "Failure to enrol", "Failure to acquire", "GFAR", "GFRR"]
    caption = "In %, as ISO/IEC 19795-1 defines them: a pair with a failed image is rejected."
    return Table("generalised", "Rates with failures counted", header, rows, caption, _of_all(rows))


def calibration(results: Record) -> Table:
    rows: Rows = [
        [mask, label, Number(figures["cllr"], ".3f"), Number(figures["min_cllr"], ".3f")]
        for mask, label, figures in _by_mask(results)
        if "cllr" in figures
    ]
    caption = (
        "The cost of the test's log likelihood ratios in bits: 0 is perfect, and 1 is no better "
        "than saying nothing. The minimum is what the best calibration would cost."
    )
    header = ["Mask", "Method", "Cllr", "Minimum Cllr"]
    return Table("calibration", "Likelihood ratios", header, rows, caption, _of_all(rows))


def groups(results: Record) -> Iterator[tuple[str, Table]]:
    """A table for each column of `--by`. The counts of the first seed's folds are added."""
    listed: dict[str, dict[Any, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    points = set()
    for name, method in results["methods"].items():
        for fold in first_seed(method):
            if point := fold["masks"]["all"]["operating_point"]:
                points.add(point_name(point["at"]))
            for mask, figures in fold["masks"].items():
                for column, entries in figures.get("groups", {}).items():
                    for entry in entries:
                        listed[column][mask, entry["value"] or "(blank)", name].append(entry)
    for column, by_key in listed.items():
        order = {key: at for at, key in enumerate(dict.fromkeys(key[:2] for key in by_key))}
        keys = sorted(by_key, key=lambda key: (key[0] != "all", order[key[:2]]))
        rows: Rows = [[*key, *_group_cells(by_key[key])] for key in keys]
        header = ["Mask", "Group", "Method", "Subjects", "FRR", "FAR within group", "FAR"]
        header += ["False rejects", "Genuine pairs", "False accepts", "Impostor pairs"]
        caption = (
            "A pair belongs to its query's group, and is within the group if its target does too. "
            "FRR is the group's FNMR, and FAR within the group its FMR, in %. All groups share one "
            f"threshold for each method, mask and fold: that of {' or '.join(sorted(points))}."
        )
        title = f"Errors by {column.replace(',', ' and ')}"
        yield column, Table(f"by-{column}", title, header, rows, caption, _of_all(rows))


def _group_cells(folds: list[dict[str, Any]]) -> list[Number]:
    counts: Counter[str] = Counter()
    for entry in folds:
        counts.update({key: entry[key] for key in _COUNTS})
        counts.update({f"within {key}": entry["within"][key] for key in _COUNTS})
    subjects = max(entry.get("subjects", 0) for entry in folds) or None
    intervals = folds[0].get("intervals", {}) if len(folds) == 1 else {}

    def share(errors: str, pairs: str, name: str = "") -> Number:
        is_enough = any(entry.get(name, 0) is not None for entry in folds)
        is_enough &= counts[pairs] > 0 and (subjects or FEWEST_SUBJECTS) >= FEWEST_SUBJECTS
        value = counts[errors] / counts[pairs] if is_enough else None
        style = ".3f" if "impostor" in pairs else ".2f"
        return Number(value, style, 100, intervals.get(name), _TOO_SMALL)

    return [
        Number(subjects),
        share("false_rejects", "genuine", "fnmr"),
        share("within false_accepts", "within impostor", "fmr"),
        share("false_accepts", "impostor"),
        *(Number(counts[key]) for key in _COUNTS),
    ]


def fairness(results: Record) -> Table:
    rows: Rows = []
    for mask, label, figures in _by_mask(results, of_first_fold=True):
        for column, measures in figures.get("fairness", {}).items():
            cells = [
                Number(
                    (found := measures[name])[key],
                    ".2f",
                    interval=found.get("intervals", {}).get(key),
                    reason=found.get("reason", ""),
                )
                for name in ("fnmr", "fmr")
                for key in ("worst_to_geomean", "gini")
            ]
            rows.append([mask, column, label, *cells])
    header = ["Mask", "By", "Method"]
    header += [f"{name} {what}" for name in ("FNMR", "FMR") for what in ("worst to mean", "Gini")]
    caption = (
        "The worst group's rate over the geometric mean of all, and the Gini coefficient, as in "
        "ISO/IEC 19795-10. Equal groups give 1 and 0."
    )
    return Table("fairness", "Inequality of the groups", header, rows, caption, _of_all(rows))


def discards(results: Record) -> Table:
    keys = "discarded", "fnmr", "fmr"
    rows: Rows = [
        [mask, column, label, Number(least, ".4g"), *map(rate, rates)]
        for mask, label, figures in _by_mask(results, of_first_fold=True)
        for column, curve in figures.get("discard", {}).items()
        for least, *rates in zip(*map(curve.get, ("quality", *keys)), strict=True)
    ]
    header = ["Mask", "Quality", "Method", "Worst kept", "Pairs discarded", "FNMR", "FMR"]
    return Table("discard", "Error against discard", header, rows, "In %.")


def gallery_sizes(results: Record) -> Table:
    rows: Rows = []
    for mask, label, figures in _by_mask(results, of_first_fold=True):
        if found := figures.get("gallery_sizes"):
            columns = found["rank_1"], *found["fnir_at_fpir"].values()
            for at, size in enumerate(found["subjects"]):
                rows.append([mask, label, Number(size), *(rate(c and c[at]) for c in columns)])
    header = ["Mask", "Method", "Subjects", "Rank 1"]
    header += [f"FNIR at FPIR {fpir}%" for fpir in (10, 1, 0.1)]
    return Table("gallery-sizes", "Identification by gallery size", header, rows, "In %.")


def suspects(results: Record) -> Iterator[Table]:
    """What any contender doubts, with what most of them doubt first."""
    images: dict[tuple[str, ...], list[str]] = defaultdict(list)
    people: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for label, method in results["methods"].items():
        for each in method.get("suspect_labels", ()):
            images[each["path"], each["subject"], each["resembles"]].append(label)
        for each in method.get("suspect_subjects", ()):
            people[tuple(each["subjects"])].append(label)
    for name, title, header, found in (
        (
            "suspect-labels",
            "Images that are probably under the wrong subject",
            ["Image", "Filed under", "Resembles"],
            images,
        ),
        (
            "suspect-subjects",
            "Subjects that are probably one person",
            ["Subject", "Other subject"],
            people,
        ),
    ):
        ordered = sorted(found.items(), key=lambda item: -len(item[1]))
        rows = [[*key, some_of(labels)] for key, labels in ordered]
        yield Table(
            name, f"{title} ({len(rows):,})", [*header, "Found by"], rows, most=_MOST_SUSPECTS
        )


def _by_mask(results: Record, of_first_fold: bool = False) -> Iterator[tuple[str, str, Any]]:
    methods = results["methods"]
    for mask in next(iter(methods.values()))["masks"]:
        for label, method in methods.items():
            yield mask, label, (first_seed(method)[0] if of_first_fold else method)["masks"][mask]


def _of_all(rows: Rows) -> int:
    return min(MOST_ROWS, sum(row[0] == "all" for row in rows))
