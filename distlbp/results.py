"""The results of `run` and `evaluate`: the keys that distlbp reads, and their table at a glance.

docs/metrics.md and docs/experiments.md say what each key means. A key that is not required may be
absent, and a rate is None where it cannot be computed.
"""

from collections.abc import Iterator, Mapping
from html import escape
from itertools import zip_longest
from typing import Annotated, Any, NotRequired, Required, TypeAlias, cast

import pandas as pd
from pydantic import Field
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

Rate: TypeAlias = float | None

#: The paper's false accept rate, and those to fall back on with too few impostors.
HEADLINE_FARS = ("0.001", "0.01", "0.1")
#: The keys of a contender's figures that a `DegradedMask` has too.
ACCURACY_KEYS = ("accuracy", "accuracy_deviation", "accuracy_interval")
_RATE_TITLES = {"accuracy": "Accuracy", "rank_1": "Rank 1", "eer": "EER"}
_FNIR_TITLE = "FNIR@1%"
_ATTACK_TITLE = "IAPAR"
#: Chance gives an EER of 50%. This far above it, the scores or the labels are probably reversed.
_REVERSED_EER = 0.6
_NAMES_SHOWN = 3
#: The columns of the table that say what a row is of.
_NAME_TITLES = ("Method", "Mask")
#: The columns of words, which come before those of numbers.
TEXT_TITLES = (*_NAME_TITLES, "Verdict")
#: A table that is wider than so many characters is shown in parts.
_SHOWN_WIDTH = 120


class Rates(TypedDict):
    """The EER, and the verification rate at each false accept rate."""

    eer: Rate
    vr_at_far: dict[str, Rate]


class Deviations(Rates):
    """Standard deviations over folds or seeds."""

    rank_1: Rate
    fnir_at_fpir: NotRequired[dict[str, Rate]]


class Searches(TypedDict):
    """The identification rates of probes against a gallery."""

    enrolled: int
    unenrolled: int
    rank_1: Rate
    cmc: list[float]
    fnir_at_fpir: NotRequired[dict[str, Rate]]
    thresholds: NotRequired[dict[str, Rate]]
    open_set: NotRequired[dict[str, list[Any]] | None]
    reasons: NotRequired[dict[str, str]]


class Attacks(TypedDict):
    """Presentation attacks: how many, and the share that the operating point accepts."""

    count: int
    accepted: Rate


class Decisions(TypedDict, total=False):
    """The figures of a mask that depend on a threshold, or on the scale of the scores."""

    operating_point: dict[str, Any] | None
    worst: dict[str, list[dict[str, Any]]] | None
    groups: dict[str, list[dict[str, Any]]]
    fairness: dict[str, dict[str, Any]]
    at_dev_threshold: dict[str, dict[str, Any] | None] | None
    at_threshold: dict[str, Any] | None
    generalised: dict[str, dict[str, float] | None] | None
    cllr: Rate
    min_cllr: Rate
    discard: dict[str, dict[str, list[Any]]]
    gallery_sizes: dict[str, Any] | None
    attacks: Attacks


class Mask(Rates, Decisions, total=False):
    """The figures of one mask. A mean over folds or seeds has deviations, and no thresholds."""

    genuine: Required[int]
    impostor: Required[int]
    reasons: Required[dict[str, str]]
    roc: Required[dict[str, list[Any]] | None]
    thresholds: dict[str, Any]
    identification: Searches
    deviations: Deviations
    intervals: dict[str, Any]
    histogram: dict[str, list[Any]] | None


class DegradedMask(Mask, total=False):
    """The mask ``all`` with degraded probes, and the accuracy if the protocol has one."""

    accuracy: Rate
    accuracy_deviation: Rate
    accuracy_interval: list[float] | None


class SuspectLists(TypedDict, total=False):
    """Images that are probably under the wrong subject, and subjects that are probably one."""

    suspect_labels: list[dict[str, Any]]
    suspect_subjects: list[dict[str, Any]]


class Findings(SuspectLists, total=False):
    """What an evaluation says about all of its masks. `notes` say how the scores were read."""

    calibration: dict[str, float]
    failure_rates: dict[str, float]
    failures_to_acquire: int
    failures_to_enrol: int
    notes: list[str]


class Figures(Findings, total=False):
    """The figures of a contender, or of one of its seeds or folds."""

    masks: Required[dict[str, Mask]]
    resampling: dict[str, float]
    accuracy: Rate
    accuracy_error: Rate
    accuracy_interval: list[float] | None
    accuracy_deviation: Rate
    fold_accuracies: list[float]
    standardised_scores: bool
    seconds_per_probe: float | None
    folds: list["Figures"]
    seeds: list["Figures"]
    seed: int
    at_dev_threshold: dict[str, dict[str, Any] | None] | None
    at_threshold: dict[str, Any] | None


class Comparison(TypedDict):
    """The paired differences of two contenders, by mask, in the layout of `Rates`."""

    masks: dict[str, dict[str, Any]]


class Verdict(TypedDict):
    """A contender's `rate` minus the baseline's: ``better``, ``worse`` or ``not told apart``."""

    rate: str
    difference: float
    interval: list[float]
    verdict: str


class SweepPoint(TypedDict):
    """The contender that a sweep varies, and the values of one variant's parameters."""

    label: str
    values: dict[str, Any]


class Outcome(Figures, total=False):
    """A contender's figures, and what made them."""

    method: str
    parameters: dict[str, Any]
    sweep: SweepPoint
    degraded: dict[str, DegradedMask]
    against_baseline: dict[str, Verdict]
    models: list[str]
    model_paths: list[str]
    folders: list[str]
    inner_folders: list[str]
    weights: dict[str, float]
    seconds: dict[str, float]


class ProtocolRecord(TypedDict, total=False):
    """Which samples were trained on and compared."""

    name: Required[str]
    folds: Required[list[dict[str, Any]]]
    images: int
    subjects: int
    masks: dict[str, str]
    notes: list[str]
    excluded: list[str]


class Run(TypedDict, total=False):
    """How the results were made."""

    command: Required[str]
    seed: Required[int]
    seconds: Required[dict[str, float]]
    seeds: list[int]
    cost: dict[str, float]
    faces: str
    degraded_meshes: list[str]
    threads: int
    versions: dict[str, str]


class Record(TypedDict):
    """The whole of ``results.json``."""

    methods: Annotated[dict[str, Outcome], Field(min_length=1)]
    comparisons: list[dict[str, Any]]
    baseline: NotRequired[str]
    protocol: ProtocolRecord
    skipped: list[dict[str, str]]
    failures_to_enrol: NotRequired[int]
    audit: dict[str, list[dict[str, Any]]]
    run: Run


class Results(dict[str, Any]):
    """What `run` and `evaluate` return: a dictionary of plain JSON that shows as a table.

    A run's is a `Record`, and an evaluation's is one contender's `Figures`. ``dict(results)``
    shows every key.

    Examples
    --------
    >>> Results(masks={"all": {"genuine": 9, "impostor": 90, "eer": 0.25, "vr_at_far": {}}})
    Mask  Genuine  Impostor    EER
    all         9        90  25.00
    Rates in %. VR is the verification rate at the given false accept rate.
    """

    #: From `evaluate`, the curves and replicates behind the figures, which `compare` needs.
    evaluation: object = None

    @property
    def methods(self) -> dict[str, Outcome]:
        """By label. An evaluation's one contender has the empty label."""
        methods: dict[str, Outcome] = self.get("methods", {"": self})
        return methods

    def table(self) -> list[list[str]]:
        """A header, and a row for each contender and each of its masks and degradations.

        A rate's interval is on a second line of its cell. Columns that no row has are left out.
        """
        try:
            rows = [row for label in self.methods for row in self._table_rows(label)]
            titles = max(rows, key=len, default={})
            header = [title for title in titles if any(row.get(title) for row in rows)]
        except (KeyError, IndexError):  # The user has taken something out.
            return []
        if not rows:
            return []
        return [header, *([row.get(title) or "-" for title in header] for row in rows)]

    def _table_rows(self, label: str) -> Iterator[dict[str, str]]:
        method = self.methods[label]
        repeats = _repeats(method)
        verdicts = method.get("against_baseline", {})
        for mask in method["masks"]:
            verdict = verdicts[mask]["verdict"] if mask in verdicts else ""
            if label == self.get("baseline"):
                verdict = "baseline"
            cells = _table_cells(method, mask, repeats)
            yield {"Method": label, "Mask": mask, "Verdict": verdict, **cells}
        for name in method.get("degraded", ()):
            cells = _table_cells(degraded_figures(method, name), "all", repeats)
            yield {"Method": label, "Mask": name, **cells}

    def table_parts(self, width: int = _SHOWN_WIDTH) -> list[list[list[str]]]:
        """The `table`, split by columns to fit `width`. Each part begins with the rows' names."""
        table = self.table()
        if not table:
            return []
        # A terminal's table has three characters between two columns.
        widths = [each + 3 for each in _column_widths(table)]
        names = [column for column, title in enumerate(table[0]) if title in _NAME_TITLES]
        parts = [list(names)]
        for column in range(len(names), len(widths)):
            fits = sum(widths[each] for each in (*parts[-1], column)) <= width
            if not fits and parts[-1] != names:
                parts.append(list(names))
            parts[-1].append(column)
        return [[[row[column] for column in part] for row in table] for part in parts]

    def to_dataframe(self, *, degraded: bool = False) -> pd.DataFrame:
        """The figures as numbers, with one row for each contender and mask.

        Rates are shares from 0 to 1, and NaN where they cannot be computed. A rate such as `eer`
        or `vr_at_far_0.001` has its 95% interval in `eer_low` and `eer_high`, and its standard
        deviation over folds or seeds in `eer_deviation`. A column that no row has is left out.

        Parameters
        ----------
        degraded : give one row for each contender and degradation instead, with its `kind` and
            `level` in place of `mask`

        Examples
        --------
        >>> mask = {"genuine": 9, "impostor": 90, "eer": 0.25, "vr_at_far": {"0.1": 0.5}}
        >>> Results(masks={"all": mask}).to_dataframe()
          method mask  genuine  impostor   eer  vr_at_far_0.1
        0         all        9        90  0.25            0.5
        """
        rows = []
        for label, method in self.methods.items():
            sweep = sweep_of(label, method)["values"]
            names = {"method": label, **{f"sweep_{key}": sweep[key] for key in sweep}}
            if degraded:
                for name in method.get("degraded", ()):
                    kind, level = split_degradation(name)
                    numbers = _numbers(degraded_figures(method, name), "all")
                    rows.append({**names, "kind": kind, "level": level, **numbers})
            else:
                for mask in method["masks"]:
                    numbers = _numbers(method, mask) | _verdict_columns(method, mask)
                    rows.append({**names, "mask": mask, **numbers})
        return pd.DataFrame(rows).dropna(axis="columns", how="all")

    def notes(self) -> list[str]:
        """The sentences that belong under the table."""
        header, *rows = self.table() or [[]]
        cells = [cell for row in rows for cell in row]
        notes = ["Rates in %. VR is the verification rate at the given false accept rate."]
        if _FNIR_TITLE in header:
            notes.append("FNIR is the share of mates missed when 1% of strangers get a name.")
        if "HTER" in header:
            notes.append("HTER is the mean of FAR and FRR at the dev faces' EER threshold.")
        if "FRR" in header:
            notes.append("FAR and FRR are at the given threshold.")
        if _ATTACK_TITLE in header:
            notes.append(self._attack_note())
        repeats = [_repeats(method) for method in self.methods.values() if _repeats(method)]
        if repeats and any(" ± " in cell for cell in cells):
            notes.append(f"± gives the standard deviation over the {repeats[0]}.")
        if any("\n[" in cell for cell in cells):
            notes.append("Brackets hold 95% intervals, for other subjects of the same kind.")
        if any("degraded" in method for method in self.methods.values()):
            notes.append("In a row of the form KIND=LEVEL, the probes alone are degraded.")
        notes += self.verdicts()
        notes += self.caveats()
        if self.get("skipped"):
            notes.append(f"Images left out because they cannot be used: {len(self['skipped']):,}.")
        return notes + self._failure_notes() + self._suspect_notes()

    def verdicts(self) -> list[str]:
        """For each contender, a sentence on how it compares with the baseline on all pairs."""
        sentences = []
        baseline = self.get("baseline")
        for label, method in self.methods.items():
            if baseline in (None, label):
                continue
            found = method.get("against_baseline", {}).get("all")
            if found is None:
                sentences.append(f"Too few subjects are tested to compare {label} with {baseline}.")
                continue
            verdict = found["verdict"]
            relation = f"{verdict} than" if verdict in ("better", "worse") else f"{verdict} from"
            low, high = found["interval"]
            sentences.append(
                f"{label} is {relation} {baseline}: {rate_title(found['rate'])} differs by "
                f"{100 * found['difference']:+.2f} points [{100 * low:+.2f}, {100 * high:+.2f}]."
            )
        return sentences

    def warnings(self) -> list[str]:
        """What says that the figures of a contender cannot be taken at face value."""
        warnings = []
        for label, method in self.methods.items():
            whole = method.get("masks", {}).get("all")
            if not whole:
                continue
            start = f"Warning for {label}:" if label else "Warning:"
            eer = whole.get("eer")
            if whole.get("genuine") == 0:
                warnings.append(
                    f"{start} no pair is genuine, so there are no rates. A genuine pair is two "
                    "different images of one subject; check the subjects."
                )
            elif whole.get("impostor") == 0:
                warnings.append(
                    f"{start} no pair is an impostor pair, so there are no rates. "
                    "Check the subjects."
                )
            elif eer is not None and eer > _REVERSED_EER:
                warnings.append(
                    f"{start} an EER of {eer:.2%} is worse than chance. Higher scores must mean "
                    "more alike: check whether these are distances, or the labels reversed."
                )
        return warnings

    def caveats(self) -> list[str]:
        """The warnings, how the scores were read, their failures, and the protocol's notes."""
        caveats = self.warnings()
        for method in self.methods.values():
            caveats += method.get("notes", [])
            for verb, samples in {"acquire": "probes", "enrol": "models"}.items():
                count = method.get(f"failures_to_{verb}")
                if count:
                    caveats.append(
                        f"Failures to {verb} ({samples} with no score, which the rates leave "
                        f"out): {count:,}."
                    )
        return caveats + list(self.get("protocol", {}).get("notes", ()))

    def _attack_note(self) -> str:
        whole = next(iter(self.methods.values()))["masks"].get("all")
        point = whole.get("operating_point") if whole else None
        where = point_name(point["at"]) if point else "the operating point"
        return f"IAPAR is the share of presentation attacks that are accepted, at {where}."

    def _failure_notes(self) -> list[str]:
        rates = next((method.get("failure_rates") for method in self.methods.values()), None)
        if not rates:
            return []
        shares = f"{rates['enrol']:.2%} and to acquire {rates['acquire']:.2%}"
        return [f"The test's failures to enrol are {shares}. GFRR counts them, at the EER."]

    def _suspect_notes(self) -> list[str]:
        images = set()
        subjects = set()
        for method in self.methods.values():
            images |= {each["path"] for each in method.get("suspect_labels", ())}
            pairs = method.get("suspect_subjects", ())
            subjects |= {" and ".join(each["subjects"]) for each in pairs}
        findings = {"Probably under the wrong subject": images, "Probably one person": subjects}
        notes = []
        for finding, names in findings.items():
            shown = sorted(names)[:_NAMES_SHOWN]
            if len(names) > _NAMES_SHOWN:
                shown.append(f"and {len(names) - _NAMES_SHOWN:,} more")
            if shown:
                notes.append(f"{finding}: {'; '.join(shown)}.")
        return notes

    def __repr__(self) -> str:
        parts = self.table_parts()
        if not parts:
            return super().__repr__()
        return "\n".join(["\n\n".join(map(_table_text, parts)), *self.notes()])

    def _repr_html_(self) -> str | None:
        table = self.table()  # Whole, since a notebook scrolls.
        if not table:
            return None
        header, *rows = table
        cells = [[escape(cell).replace("\n", "<br>") for cell in row] for row in rows]
        shown = pd.DataFrame(cells, columns=header).to_html(index=False, border=0, escape=False)
        notes = "<br>".join(map(escape, self.notes()))
        # The classes keep MathJax from typesetting a name such as $x$.
        return f'<div class="tex2jax_ignore mathjax_ignore">{shown}<small>{notes}</small></div>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def rate_names(method: Figures) -> list[str]:
    """The names of a contender's rates. That of a verification rate is its false accept rate."""
    fars = [far for mask in method["masks"].values() for far in mask["vr_at_far"]]
    return [*_RATE_TITLES, *dict.fromkeys(fars)]


def rate_title(name: str) -> str:
    """The heading of a rate, such as ``VR at FAR 0.1%``."""
    return _RATE_TITLES.get(name) or f"VR at {point_name(name)}"


def point_name(name: str) -> str:
    """An operating point in words."""
    if name == "threshold":
        return "the given score"
    if name == "eer":
        return "the EER"
    far = float(name)
    if far < 1e-6:  # As a percentage it would have too many zeros to count.
        return f"FAR {far:.0e}".replace("e-0", "e-")
    return f"FAR {100 * far:g}%"


def pick(by_rate: Mapping[str, Any], name: str) -> Any:
    """A rate's entry among rates, deviations, intervals or differences, which share a layout."""
    return by_rate.get(name, by_rate.get("vr_at_far", {}).get(name))


def rate_and_deviation(method: Figures, mask: str, name: str) -> tuple[Rate, Rate]:
    """One of `rate_names` under a mask, and its standard deviation over folds or seeds."""
    if name == "accuracy":
        whole = method if mask == "all" else Figures(masks={})
        return whole.get("accuracy"), whole.get("accuracy_deviation")
    figures = method["masks"][mask]
    rates = figures.get("identification", {}) if name == "rank_1" else figures
    return pick(rates, name), pick(figures.get("deviations", {}), name)


def interval_of(method: Figures, mask: str, name: str) -> list[float] | None:
    """The 95% interval of one of `rate_names` under a mask, if it has one."""
    if name == "accuracy":
        return method.get("accuracy_interval") if mask == "all" else None
    interval: list[float] | None = pick(method["masks"][mask].get("intervals", {}), name)
    return interval


def split_degradation(name: str) -> tuple[str, float]:
    """The kind and the level that a key of `degraded` names.

    >>> split_degradation("blur=2")
    ('blur', 2.0)
    """
    kind, level = name.split("=")
    return kind, float(level)


def degraded_figures(method: Outcome, name: str) -> Figures:
    """An entry of `degraded` in the form of a contender's figures, with the one mask ``all``."""
    mask: Mapping[str, Any] = method["degraded"][name]
    accuracy = {key: mask[key] for key in ACCURACY_KEYS if key in mask}
    return cast(Figures, {"masks": {"all": mask}, **accuracy})


def headline(
    method: Figures, mask: str, names: tuple[str, ...] = ("accuracy", *HEADLINE_FARS)
) -> str:
    """The first of these rates that exists."""
    present = (name for name in names if rate_and_deviation(method, mask, name)[0] is not None)
    return next(present, HEADLINE_FARS[0])


def first_seed(method: Figures) -> list[Figures]:
    """The folds of the first seed. Scores and thresholds exist only there, not in a mean."""
    first = method.get("seeds", [method])[0]
    return first.get("folds", [first])


def sweep_of(label: str, method: Outcome) -> SweepPoint:
    """The sweep that a contender is a variant of. One that is not swept is its only variant."""
    return method.get("sweep", SweepPoint(label=label, values={}))


def as_typed(value: Any) -> str:
    """A parameter's value, as it is given to ``--set``."""
    if isinstance(value, list):
        return ",".join(map(str, value)) or "default"
    return str(value).lower() if isinstance(value, bool) else str(value)


def missed_and_deviation(figures: Mask, fpir: str) -> tuple[Rate, Rate]:
    """The FNIR at an FPIR, and its standard deviation over folds or seeds."""
    searches: Mapping[str, Any] = figures.get("identification", {})
    deviations: Mapping[str, Any] = figures.get("deviations", {})
    return searches.get("fnir_at_fpir", {}).get(fpir), deviations.get("fnir_at_fpir", {}).get(fpir)


def _repeats(method: Figures) -> str | None:
    """What the table's means are over. The deviations of kfold are left to the report."""
    if "seeds" in method:
        return "seeds"
    return "folds" if "folds" in method and "accuracy" not in method else None


def _numbers(method: Figures, mask: str) -> dict[str, Any]:
    """One row of `Results.to_dataframe`, by column; None where there is no figure."""
    figures = method["masks"][mask]
    row: dict[str, Any] = {"genuine": figures["genuine"], "impostor": figures["impostor"]}

    def add(column: str, rate: Rate, deviation: Rate, interval: list[float] | None = None) -> None:
        row[column] = rate
        row[f"{column}_low"], row[f"{column}_high"] = interval or (None, None)
        row[f"{column}_deviation"] = deviation

    for name in rate_names(method):
        add(
            _column_name(name),
            *rate_and_deviation(method, mask, name),
            interval_of(method, mask, name),
        )
    searches: Mapping[str, Any] = figures.get("identification", {})
    for fpir in searches.get("fnir_at_fpir", ()):
        add(f"fnir_at_fpir_{fpir}", *missed_and_deviation(figures, fpir))
    fixed = {
        "threshold": figures.get("at_threshold"),
        "dev_threshold": (figures.get("at_dev_threshold") or {}).get("eer"),
    }
    for where, errors in fixed.items():
        if errors:
            for name in ("far", "frr", "hter"):
                deviation = errors.get("deviations", {}).get(name)
                interval = errors.get("intervals", {}).get(name)
                add(f"{name}_at_{where}", errors[name], deviation, interval)
    attacks: Mapping[str, Any] = figures.get("attacks", {})
    return row | {
        "gfrr": ((figures.get("generalised") or {}).get("eer") or {}).get("gfrr"),
        "attacks": attacks.get("count"),
        "iapar": attacks.get("accepted"),
        "cllr": figures.get("cllr"),
        "min_cllr": figures.get("min_cllr"),
        "seconds_per_probe": method.get("seconds_per_probe") if mask == "all" else None,
    }


def _column_name(rate: str) -> str:
    return rate if rate in _RATE_TITLES else f"vr_at_far_{rate}"


def _verdict_columns(method: Outcome, mask: str) -> dict[str, Any]:
    """The columns of `Results.to_dataframe` that compare a contender with the baseline."""
    found = method.get("against_baseline", {}).get(mask)
    if found is None:
        return {}
    low, high = found["interval"]
    return {
        "compared_on": _column_name(found["rate"]),
        "difference": found["difference"],
        "difference_low": low,
        "difference_high": high,
        "verdict": found["verdict"],
    }


def _column_widths(table: list[list[str]]) -> list[int]:
    columns = zip(*table, strict=True)
    return [max(len(line) for cell in column for line in cell.split("\n")) for column in columns]


def _table_text(table: list[list[str]]) -> str:
    """A table in aligned columns. A cell may have several lines."""
    widths = _column_widths(table)
    lines = []
    for row in table:
        for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue=""):
            cells = [
                text.ljust(width) if title in TEXT_TITLES else text.rjust(width)
                for text, width, title in zip(line, widths, table[0], strict=True)
            ]
            lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _table_cells(method: Figures, mask: str, repeats: str | None) -> dict[str, str]:
    """The cells of one contender under one mask, by heading; blank where it has no figure."""
    figures = method["masks"][mask]
    row = {"Genuine": f"{figures['genuine']:,}", "Impostor": f"{figures['impostor']:,}"}

    def cell(rate: Rate, deviation: Rate, interval: list[float] | None = None) -> str:
        text = _percent(rate)
        if rate is None:
            return text
        if repeats and _percent(deviation) not in ("", "0.00"):
            text += f" ± {_percent(deviation)}"
        if interval:
            text += f"\n[{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]"
        return text

    for name in rate_names(method):
        title = rate_title(name).replace(" at FAR ", "@")
        row[title] = cell(*rate_and_deviation(method, mask, name), interval_of(method, mask, name))
    if row["Accuracy"]:  # Under kfold it is the same figure.
        row["Rank 1"] = ""
    row[_FNIR_TITLE] = cell(*missed_and_deviation(figures, "0.01"))

    generalised = (figures.get("generalised") or {}).get("eer") or {}
    at_dev_threshold = (figures.get("at_dev_threshold") or {}).get("eer") or {}
    at_threshold = figures.get("at_threshold") or {}
    attacks = figures.get("attacks")
    cllr = figures.get("cllr")
    seconds = method.get("seconds_per_probe") if mask == "all" else None
    return row | {
        "GFRR": _percent(generalised.get("gfrr")),
        "HTER": _percent(at_dev_threshold.get("hter")),
        "FAR": _percent(at_threshold.get("far")),
        "FRR": _percent(at_threshold.get("frr")),
        "Attacks": f"{attacks['count']:,}" if attacks else "",
        _ATTACK_TITLE: _percent(attacks["accepted"]) if attacks else "",
        "Cllr": "" if cllr is None else f"{cllr:.3f}",
        "ms/probe": "" if seconds is None else f"{1000 * seconds:.2f}",
    }


def _percent(rate: Rate) -> str:
    return "" if rate is None else f"{100 * rate:.2f}"
