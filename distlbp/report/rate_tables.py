"""The report's tables of rates. Each function makes its table from a run's results."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from distlbp.degradation import KINDS
from distlbp.evaluation.identification import FPIRS
from distlbp.evaluation.intervals import FEWEST_SUBJECTS
from distlbp.plots.selection import LEVEL_AXES, degraded_levels, first_fold_mask
from distlbp.report.tables import MAX_SHOWN_ROWS, Number, ReportTable, TableRow, percent
from distlbp.results import (
    HEADLINE_FARS,
    Figures,
    Outcome,
    Results,
    as_typed,
    first_seed,
    headline,
    interval_of,
    missed_and_deviation,
    pick,
    point_name,
    rate_and_deviation,
    rate_names,
    rate_title,
    sweep_of,
)

_RANKS = (1, 5, 10, 20)
_GROUP_COUNTS = ("false_rejects", "genuine", "false_accepts", "impostor")
_GROUP_TOO_SMALL = f"A group's rate needs such pairs of at least {FEWEST_SUBJECTS} subjects."


def sweep(results: Results) -> ReportTable:
    """A row for each contender, with its swept values, if there is a sweep or several seeds."""
    methods = results.methods
    first = _first_contender(results)
    sweeps = [sweep_of(label, method) for label, method in methods.items()]
    keys = list(dict.fromkeys(key for each in sweeps for key in each["values"]))
    main = headline(first, "all")
    names = _distinct_rates(results)
    columns = [_rate_column(results, "all", name, mark_best=name == main) for name in names]
    rows: list[TableRow] = []
    if keys or "seeds" in first:
        for variant, *cells in zip(sweeps, *columns, strict=True):
            values = [as_typed(variant["values"].get(key, "")) for key in keys]
            rows.append([variant["label"], *values, *cells])
    header = ["Method", *keys, *map(rate_title, names)]
    caption = f"In %, for the mask all. {_describe_uncertainty(results)}"
    title = "Sweep" if keys else "Repeated seeds"
    return ReportTable("sweep", title, header, rows, caption, warnings=results.warnings())


def summary(results: Results) -> ReportTable:
    """Methods by masks, as in the MB-LBP paper's figure 6."""
    masks = _first_contender(results)["masks"]
    far = headline(_first_contender(results), "all", HEADLINE_FARS)
    columns = [_rate_column(results, mask, far) for mask in masks]
    rows = list(zip(results.methods, *columns, strict=True))
    title = f"Verification rate at {point_name(far)}"
    caption = f"In %, for each mask. {_describe_uncertainty(results)}"
    header = ["Method", *masks]
    return ReportTable(
        "summary", title, header, rows, caption, bars=True, warnings=results.warnings()
    )


def accuracy(results: Results) -> ReportTable:
    """The accuracy over folds, for the protocols that have one."""
    cells = _rate_column(results, "all", "accuracy")
    rows: list[TableRow] = []
    for (label, method), cell in zip(results.methods.items(), cells, strict=True):
        if "accuracy" not in method:
            continue
        error = percent(method["accuracy_error"])
        worst = percent(min(method["fold_accuracies"], default=None))
        best = percent(max(method["fold_accuracies"], default=None))
        seconds = method.get("seconds_per_probe")
        milliseconds = Number(None if seconds is None else 1000 * seconds, ".2f")
        rows.append([label, cell, error, worst, best, milliseconds])
    header = ["Method", "Accuracy", "Standard error", "Worst fold", "Best fold", "ms per probe"]
    if results["protocol"]["name"] == "kfold":
        title = "Rank-1 accuracy"
        meaning = "probes whose best match is the right person"
    else:
        title = "Pair accuracy"
        meaning = "pairs that are judged rightly, at a threshold set on other people"
    over = "seeds" if "seeds" in _first_contender(results) else "folds"
    caption = (
        f"The % of {meaning}. It is the mean over the folds, ± the standard deviation over "
        f"the {over}."
    )
    if any(cell.interval for cell in cells):
        caption += " The range is its 95% interval."
    return ReportTable("accuracy", title, header, rows, caption, warnings=results.warnings())


def baseline(results: Results) -> ReportTable:
    """Whether each contender is better or worse than the baseline, if the run has one."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        found = method.get("against_baseline", {}).get(mask)
        if found:
            rate = rate_title(found["rate"])
            rows.append([mask, label, found["verdict"], rate, _difference_cell(found)])
    header = ["Mask", "Method", "Verdict", "Rate", "Difference"]
    title = f"Against the baseline, {results.get('baseline')}"
    caption = (
        "The method's rate minus the baseline's, in percentage points, with its paired 95% "
        "interval. A method is better or worse if that interval excludes zero."
    )
    return ReportTable("baseline", title, header, rows, caption, warnings=results.warnings())


def degraded_summaries(results: Results) -> Iterator[tuple[str, ReportTable]]:
    """Each kind of damage, with a table of the headline rate by method and level."""
    name = headline(_first_contender(results), "all")
    for kind, contenders in degraded_levels(results.methods).items():
        rows: list[TableRow] = []
        for label, by_level in contenders.items():
            probes = [results.methods[label], *by_level.values()]
            rows.append([label, *(_rate_cell(figures, "all", name) for figures in probes)])
        levels = next(iter(contenders.values()))
        header = ["Method", "Clean", *(f"{kind}={level:g}" for level in levels)]
        title = f"{rate_title(name)}, by {LEVEL_AXES[kind].name}"
        caption = f"In %. The level is {KINDS[kind].meaning}."
        table = ReportTable(
            f"degraded-{kind}", title, header, rows, caption, bars=True, warnings=results.warnings()
        )
        yield kind, table


def degraded(results: Results) -> ReportTable:
    """Every rate with clean probes, and at each level of each kind of damage."""
    names = _distinct_rates(results)
    rows: list[TableRow] = []
    for label, method in results.methods.items():
        if "degraded" not in method:
            continue
        probes: dict[str, Figures] = {"clean": method}
        for kind, contenders in degraded_levels({label: method}).items():
            probes |= {f"{kind}={level:g}": each for level, each in contenders[label].items()}
        for damage, figures in probes.items():
            rows.append([label, damage, *(_rate_cell(figures, "all", name) for name in names)])
    header = ["Method", "Probes", *map(rate_title, names)]
    caption = f"In %, for the mask all. {_describe_uncertainty(results)}"
    title = "All rates with degraded probes"
    return ReportTable("degraded", title, header, rows, caption, warnings=results.warnings())


def degraded_rates(results: Results) -> list[str]:
    """The rates that the page plots against the levels: the headline, the EER and rank 1."""
    first = _first_contender(results)
    wanted = dict.fromkeys([headline(first, "all"), "eer", "rank_1"])
    names = [name for name in wanted if name in _distinct_rates(results)]
    return [name for name in names if rate_and_deviation(first, "all", name)[0] is not None]


def verification(results: Results) -> ReportTable:
    """The EER and the verification rate at each FAR."""
    names = [name for name in _distinct_rates(results) if name not in ("accuracy", "rank_1")]
    rows: list[TableRow] = [
        [
            mask,
            label,
            *(_rate_cell(method, mask, name) for name in names),
            Number(method["masks"][mask]["genuine"]),
            Number(method["masks"][mask]["impostor"]),
        ]
        for mask, label, method in _by_mask(results)
    ]
    header = ["Mask", "Method", *map(rate_title, names), "Genuine pairs", "Impostor pairs"]
    caption = (
        "Equal error rate (EER), and verification rate (VR) at each false accept rate (FAR), "
        f"in %. {_describe_uncertainty(results)}"
    )
    return ReportTable(
        "verification", "Verification", header, rows, caption, warnings=results.warnings()
    )


def attacks(results: Results) -> ReportTable:
    """Presentation attacks, which count as neither genuine nor impostor pairs."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        figures = first_fold_mask(method, mask)
        found = figures.get("attacks")
        if found:
            point = figures["operating_point"]
            where = point_name(point["at"]) if point else "n/a"
            accepted = percent(found["accepted"], reason="There is no threshold to judge them by.")
            rows.append([mask, label, where, Number(found["count"]), accepted])
    header = ["Mask", "Method", "At", "Attacks", "Accepted"]
    caption = (
        "The % of attacks that pass the threshold (IAPAR in ISO/IEC 30107-3). They are in none of "
        "the other rates."
    )
    return ReportTable("attacks", "Presentation attacks", header, rows, caption)


def identification(results: Results) -> ReportTable:
    """Rank accuracies, and the open-set rates where some probes have no mate."""
    rows: list[TableRow] = []
    has_strangers = False
    for mask, label, method in _by_mask(results):
        figures = method["masks"][mask]
        searches = figures.get("identification")
        if not searches:
            continue
        reasons = searches.get("reasons", {})
        no_rank = reasons.get("rank_1", "")
        row: TableRow = [mask, label, Number(searches["enrolled"]), Number(searches["unenrolled"])]
        row.append(replace(_rate_cell(method, mask, "rank_1"), reason=no_rank))
        for rank in _RANKS[1:]:
            value = searches["cmc"][rank - 1] if rank <= len(searches["cmc"]) else None
            row.append(percent(value, reason=no_rank))
        for fpir in FPIRS:
            value, deviation = missed_and_deviation(figures, fpir)
            # A closed set needs no word on its lack of open-set rates.
            reason = reasons.get(fpir, "") if searches["unenrolled"] else ""
            row.append(percent(value, reason=reason, deviation=deviation))
        rows.append(row)
        if searches["unenrolled"]:
            has_strangers = True
    header = ["Mask", "Method", "Probes with a mate", "Probes without"]
    header += [f"Rank {rank}" for rank in _RANKS]
    header += [f"FNIR at FPIR {100 * float(fpir):g}%" for fpir in FPIRS]
    caption = "The % of probes whose mate is within each rank. Ties count against the probe."
    if has_strangers:
        caption += (
            " FNIR is the % whose mate is missed, at the threshold where the given % of probes "
            "without a mate get a name (FPIR)."
        )
    return ReportTable("identification", "Identification", header, rows, caption)


def comparisons(results: Results) -> ReportTable:
    """The differences between each two contenders, with their paired intervals."""
    names = _distinct_rates(results)
    rows: list[TableRow] = []
    for mask in _first_contender(results)["masks"]:
        for compared in results["comparisons"]:
            differences = compared["masks"][mask]
            if mask == "all":  # The accuracy belongs to the whole test.
                differences = differences | {"accuracy": compared.get("accuracy")}
            found = [pick(differences, name) for name in names]
            if any(found):
                rows.append([mask, *compared["methods"], *map(_difference_cell, found)])
    caption = (
        "A minus B, in percentage points, with intervals from the same resampled subjects for "
        "both. Bold differences have an interval that excludes zero; there is no correction for "
        "making many comparisons. A lower EER is better, and any other rate higher."
    )
    header = ["Mask", "A", "B", *map(rate_title, names)]
    return ReportTable("comparisons", "Paired differences", header, rows, caption)


def fixed_thresholds(results: Results) -> ReportTable:
    """The rates at thresholds that the user gave, or that were set on the dev faces.

    The page shows the mask ``all``, at the given threshold, the dev EER and one FAR. The exports
    have the other rows too, after those.
    """
    rows: list[TableRow] = []
    hidden: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        figures = method["masks"][mask]
        points = (figures.get("at_dev_threshold") or {}) | {"given": figures.get("at_threshold")}
        for name, point in points.items():
            if not point:
                continue
            source = name if name == "given" else f"dev, {point_name(name)}"
            cells = [_point_cell(point, key) for key in ("far", "frr", "hter", "gfar", "gfrr")]
            row: TableRow = [mask, label, source, *cells, Number(point["threshold"], ",.6g")]
            if mask == "all" and name in ("given", *_main_points(points)):
                rows.append(row)
            else:
                hidden.append(row)
    header = ["Mask", "Method", "Set by", "FAR", "FRR", "HTER", "GFAR", "GFRR", "Threshold"]
    caption = (
        "The test's false accept and false reject rates in %, and their mean, at thresholds that "
        "were set without it."
    )
    return ReportTable(
        "thresholds", "At fixed thresholds", header, rows + hidden, caption, _rows_of_mask_all(rows)
    )


def generalised(results: Results) -> ReportTable:
    """The failure rates, and the error rates that count those failures."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        failures = [
            percent(method.get("failure_rates", {}).get(key)) for key in ("enrol", "acquire")
        ]
        points = method["masks"][mask].get("generalised") or {}
        for name in _main_points(points):
            cells = [_point_cell(points[name] or {}, key) for key in ("gfar", "gfrr")]
            rows.append([mask, label, point_name(name), *failures, *cells])
    header = ["Mask", "Method", "At", "Failure to enrol", "Failure to acquire", "GFAR", "GFRR"]
    caption = "In %, as ISO/IEC 19795-1 defines them: a pair with a failed image is rejected."
    return ReportTable(
        "generalised", "Rates with failures counted", header, rows, caption, _rows_of_mask_all(rows)
    )


def calibration(results: Results) -> ReportTable:
    """The cost of the log likelihood ratios, for calibrated scores."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        figures = method["masks"][mask]
        if "cllr" in figures:
            rows.append(
                [mask, label, Number(figures["cllr"], ".3f"), Number(figures["min_cllr"], ".3f")]
            )
    caption = (
        "The cost of the test's log likelihood ratios in bits: 0 is perfect, and 1 is no better "
        "than saying nothing. The minimum is what the best calibration would cost."
    )
    header = ["Mask", "Method", "Cllr", "Minimum Cllr"]
    return ReportTable(
        "calibration", "Likelihood ratios", header, rows, caption, _rows_of_mask_all(rows)
    )


def groups(results: Results) -> Iterator[tuple[str, ReportTable]]:
    """Each column of `by` with its table of errors. The first seed's folds are added up."""
    entries_by_column: dict[str, dict[Any, list[dict[str, Any]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    points = set()
    for label, method in results.methods.items():
        for fold in first_seed(method):
            point = fold["masks"]["all"]["operating_point"]
            if point:
                points.add(point_name(point["at"]))
            for mask, figures in fold["masks"].items():
                for column, entries in figures.get("groups", {}).items():
                    for entry in entries:
                        group = entry["value"] or "(blank)"
                        entries_by_column[column][mask, group, label].append(entry)
    for column, by_key in entries_by_column.items():
        # The mask "all" comes first, and the contenders of one group stay together.
        order = {key: at for at, key in enumerate(dict.fromkeys(key[:2] for key in by_key))}
        keys = sorted(by_key, key=lambda key: (key[0] != "all", order[key[:2]]))
        rows: list[TableRow] = [[*key, *_group_cells(by_key[key])] for key in keys]
        header = ["Mask", "Group", "Method", "Subjects", "FRR", "FAR within group", "FAR"]
        header += ["False rejects", "Genuine pairs", "False accepts", "Impostor pairs"]
        caption = (
            "Rates are in %. A pair belongs to its query's group, and is within the group if its "
            "target belongs there too. For each method, mask and fold, all groups share one "
            f"threshold: that of {' or '.join(sorted(points))} over all pairs."
        )
        title = f"Errors by {column.replace(',', ' and ')}"
        yield (
            column,
            ReportTable(f"by-{column}", title, header, rows, caption, _rows_of_mask_all(rows)),
        )


def fairness(results: Results) -> ReportTable:
    """How unequal the groups' error rates are, in the first fold of the first seed."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        for column, by_rate in first_fold_mask(method, mask).get("fairness", {}).items():
            row: TableRow = [mask, column, label]
            for measures in (by_rate["fnmr"], by_rate["fmr"]):
                reason = measures.get("reason", "")
                for key in ("worst_to_geomean", "gini"):
                    interval = measures.get("intervals", {}).get(key)
                    row.append(Number(measures[key], ".2f", interval=interval, reason=reason))
            rows.append(row)
    header = ["Mask", "By", "Method"]
    header += [f"{name} {what}" for name in ("FNMR", "FMR") for what in ("worst to mean", "Gini")]
    caption = (
        "FNMR is a group's FRR, and FMR its FAR within the group. “Worst to mean” divides the "
        "worst group's rate by the geometric mean of all, and is 1 for equal groups. The Gini "
        "coefficient is 0 for equal groups. Both are as in ISO/IEC 19795-10."
    )
    return ReportTable(
        "fairness", "Inequality of the groups", header, rows, caption, _rows_of_mask_all(rows)
    )


def discards(results: Results) -> ReportTable:
    """The points of the curves of error against discard, in the first fold of the first seed."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        for column, curve in first_fold_mask(method, mask).get("discard", {}).items():
            for at, quality in enumerate(curve["quality"]):
                rates = [percent(curve[key][at]) for key in ("discarded", "fnmr", "fmr")]
                rows.append([mask, column, label, Number(quality, ".4g"), *rates])
    header = ["Mask", "Quality", "Method", "Worst kept", "Pairs discarded", "FNMR", "FMR"]
    return ReportTable("discard", "Error against discard", header, rows, "In %.")


def gallery_sizes(results: Results) -> ReportTable:
    """Identification rates by the size of the gallery, in the first fold of the first seed."""
    rows: list[TableRow] = []
    for mask, label, method in _by_mask(results):
        found = first_fold_mask(method, mask).get("gallery_sizes")
        if not found:
            continue
        curves = [found["rank_1"], *found["fnir_at_fpir"].values()]
        for at, size in enumerate(found["subjects"]):
            rates = [percent(curve[at] if curve else None) for curve in curves]
            rows.append([mask, label, Number(size), *rates])
    header = ["Mask", "Method", "Subjects", "Rank 1"]
    header += [f"FNIR at FPIR {fpir}%" for fpir in (10, 1, 0.1)]
    return ReportTable("gallery-sizes", "Identification by gallery size", header, rows, "In %.")


def _first_contender(results: Results) -> Outcome:
    """All contenders have the same masks, folds and seeds, so the first speaks for all."""
    return next(iter(results.methods.values()))


def _distinct_rates(results: Results) -> list[str]:
    """The names of the results' rates. Under ``kfold``, rank 1 would repeat the accuracy."""
    every = (name for method in results.methods.values() for name in rate_names(method))
    names = list(dict.fromkeys(every))
    if results["protocol"]["name"] == "kfold":
        names.remove("rank_1")
    return names


def _by_mask(results: Results) -> Iterator[tuple[str, str, Outcome]]:
    """Each mask's name with each contender's label and figures, in the order of a table's rows."""
    for mask in _first_contender(results)["masks"]:
        for label, method in results.methods.items():
            yield mask, label, method


def _rows_of_mask_all(rows: list[TableRow]) -> int:
    """How many rows to show, so that the page has only the mask ``all``, which comes first."""
    return min(MAX_SHOWN_ROWS, [row[0] for row in rows].count("all"))


def _main_points(points: Mapping[str, Any]) -> list[str]:
    """Of the operating points that have figures: the EER, and the strictest headline FAR."""
    fars = [far for far in HEADLINE_FARS if points.get(far)]
    return ["eer", *fars[:1]] if points.get("eer") else fars[:1]


def _rate_cell(method: Figures, mask: str, name: str) -> Number:
    value, deviation = rate_and_deviation(method, mask, name)
    return percent(
        value,
        interval=interval_of(method, mask, name),
        deviation=deviation,
        reason=method["masks"][mask]["reasons"].get(name, ""),
    )


def _rate_column(results: Results, mask: str, name: str, mark_best: bool = True) -> list[Number]:
    """One rate of every contender. The highest is bold, unless all are the same."""
    cells = [_rate_cell(method, mask, name) for method in results.methods.values()]
    present = {cell.value for cell in cells if cell.value is not None}
    if not mark_best or len(present) < 2:
        return cells
    return [replace(cell, bold=cell.value == max(present)) for cell in cells]


def _point_cell(point: Mapping[str, Any], key: str) -> Number:
    """One rate at an operating point. False accepts are rare, so they get a further digit."""
    return percent(
        point.get(key),
        style=".3f" if key in ("far", "gfar") else ".2f",
        interval=point.get("intervals", {}).get(key),
        deviation=point.get("deviations", {}).get(key),
    )


def _difference_cell(found: Mapping[str, Any] | None) -> Number:
    """A paired difference, in bold if its interval excludes 0."""
    if found is None:
        return Number(None)
    low, high = found["interval"]
    return Number(found["difference"], "+.2f", 100, (low, high), bold=low > 0 or high < 0)


def _group_cells(folds: list[dict[str, Any]]) -> list[Number]:
    """A group's subjects, rates and counts, from its entry in each fold."""
    counts: Counter[str] = Counter()
    for entry in folds:
        counts.update({key: entry[key] for key in _GROUP_COUNTS})
        counts.update({f"within {key}": entry["within"][key] for key in _GROUP_COUNTS})
    subjects = max(entry.get("subjects", 0) for entry in folds) or None
    intervals = folds[0].get("intervals", {}) if len(folds) == 1 else {}

    def share(errors: str, pairs: str, name: str = "") -> Number:
        """`name` is the key under which an entry has this rate, or None if it has too few."""
        is_reported = any(entry.get(name, 0) is not None for entry in folds)
        has_enough_subjects = subjects is None or subjects >= FEWEST_SUBJECTS
        value = None
        if is_reported and has_enough_subjects and counts[pairs] > 0:
            value = counts[errors] / counts[pairs]
        style = ".3f" if "impostor" in pairs else ".2f"
        return Number(value, style, 100, intervals.get(name), _GROUP_TOO_SMALL)

    return [
        Number(subjects),
        share("false_rejects", "genuine", "fnmr"),
        share("within false_accepts", "within impostor", "fmr"),
        share("false_accepts", "impostor"),
        *(Number(counts[key]) for key in _GROUP_COUNTS),
    ]


def _describe_uncertainty(results: Results) -> str:
    """Sentences for a caption, on where the deviations and the intervals come from."""
    method = _first_contender(results)
    sentences = []
    repeats = method.get("seeds") or method.get("folds")
    if repeats:
        over = "seeds" if "seeds" in method else "folds"
        sentences.append(f"Rates are means ± standard deviations over {len(repeats)} {over}.")
    no_intervals = method["masks"]["all"]["reasons"].get("intervals")
    resampling = method.get("resampling")
    if no_intervals:
        sentences.append(no_intervals)
    elif resampling and method["masks"]["all"].get("intervals"):
        sentences.append(
            f"The {resampling['level']:.0%} intervals come from resampling subjects "
            f"{resampling['replicates']:,} times."
        )
        if any("intervals" in mask["reasons"] for mask in method["masks"].values()):
            sentences.append("Masks with too few subjects have none.")
    return " ".join(sentences)
