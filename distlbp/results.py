"""The results of `run` and `evaluate`: the keys that distlbp reads, and their table at a glance.

docs/metrics.md and docs/experiments.md say what each key means. A key that is not required may be
absent, and a rate is None where it cannot be computed.
"""

from collections.abc import Mapping
from html import escape
from typing import Annotated, Any, NotRequired, Required, TypeAlias

import pandas as pd
from pydantic import Field
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

Rate: TypeAlias = float | None

#: The paper's false accept rate, and those to fall back on with too few impostors.
HEADLINE_FARS = ("0.001", "0.01", "0.1")
_RATE_TITLES = {"accuracy": "Accuracy", "rank_1": "Rank 1", "eer": "EER"}
_MISSED = "FNIR@1%"


class Rates(TypedDict):
    eer: Rate
    vr_at_far: dict[str, Rate]


class Deviations(Rates):
    rank_1: Rate
    fnir_at_fpir: NotRequired[dict[str, Rate]]


class Searches(TypedDict):
    enrolled: int
    unenrolled: int
    rank_1: Rate
    cmc: list[float]
    fnir_at_fpir: NotRequired[dict[str, Rate]]
    open_set: NotRequired[dict[str, list[Any]] | None]
    reasons: NotRequired[dict[str, str]]


class Mask(Rates, total=False):
    """A mean over folds or seeds has deviations, and nothing that depends on a threshold."""

    genuine: Required[int]
    impostor: Required[int]
    reasons: Required[dict[str, str]]
    roc: Required[dict[str, list[Any]] | None]
    identification: Searches
    deviations: Deviations
    intervals: dict[str, Any]
    histogram: dict[str, list[Any]] | None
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


class Figures(TypedDict, total=False):
    """Of a contender, or of one of its seeds or folds."""

    masks: Required[dict[str, Mask]]
    resampling: dict[str, float]
    accuracy: Rate
    accuracy_error: Rate
    accuracy_deviation: Rate
    fold_accuracies: list[float]
    seconds_per_probe: float | None
    folds: list["Figures"]
    seeds: list["Figures"]
    seed: int
    at_dev_threshold: dict[str, dict[str, Any] | None] | None
    at_threshold: dict[str, Any] | None
    calibration: dict[str, float]
    failure_rates: dict[str, float]
    suspect_labels: list[dict[str, Any]]
    suspect_subjects: list[dict[str, Any]]


class Sweep(TypedDict):
    label: str
    values: dict[str, Any]


class Outcome(Figures, total=False):
    """A contender's figures, and what made them."""

    method: str
    parameters: dict[str, Any]
    sweep: Sweep
    models: list[str]
    model_paths: list[str]
    folders: list[str]
    inner_folders: list[str]
    weights: dict[str, float]
    seconds: dict[str, float]


class Protocol(TypedDict, total=False):
    name: Required[str]
    folds: Required[list[dict[str, Any]]]
    images: int
    subjects: int
    masks: dict[str, str]
    notes: list[str]


class Run(TypedDict, total=False):
    command: Required[str]
    seed: Required[int]
    seconds: Required[dict[str, float]]
    seeds: list[int]
    faces: str
    threads: int
    earlier_labels: list[str]
    versions: dict[str, str]


class Record(TypedDict):
    """The whole of ``results.json``."""

    methods: Annotated[dict[str, Outcome], Field(min_length=1)]
    comparisons: list[dict[str, Any]]
    protocol: Protocol
    skipped: list[dict[str, str]]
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

    @property
    def methods(self) -> dict[str, Outcome]:
        """By label. An evaluation's one contender has the empty label."""
        methods: dict[str, Outcome] = self.get("methods", {"": self})
        return methods

    def table(self) -> list[list[str]]:
        """A header, and a row for each contender and mask, without the columns that none has."""
        try:
            rows = [
                _row(label, m, mask) for label, m in self.methods.items() for mask in m["masks"]
            ]
            header = [title for title in rows[0] if any(row[title] for row in rows)]
        except (KeyError, IndexError):  # The user has taken something out.
            return []
        return [header, *([row[title] or "-" for title in header] for row in rows)]

    def notes(self) -> list[str]:
        """What belongs beside the table."""
        notes = ["Rates in %. VR is the verification rate at the given false accept rate."]
        header = next(iter(self.table()), [])
        if _MISSED in header:
            notes.append("FNIR is the share of mates missed when 1% of strangers get a name.")
        if "HTER" in header:
            notes.append("HTER is the mean of FAR and FRR at the dev faces' EER threshold.")
        if "FRR" in header:
            notes.append("FAR and FRR are at the given threshold.")
        if over := next(filter(None, map(_repeats, self.methods.values())), None):
            notes.append(f"± gives the standard deviation over the {over}.")
        notes += self.caveats()
        if skipped := self.get("skipped"):
            notes.append(f"Images left out because they cannot be used: {len(skipped):,}.")
        return notes + self._failures() + self._doubts()

    def _failures(self) -> list[str]:
        if not (rates := next((m.get("failure_rates") for m in self.methods.values()), None)):
            return []
        shares = f"{rates['enrol']:.2%} and to acquire {rates['acquire']:.2%}"
        return [f"The test's failures to enrol are {shares}. GFRR counts them, at the EER."]

    def _doubts(self) -> list[str]:
        methods = self.methods.values()
        images = {each["path"] for m in methods for each in m.get("suspect_labels", ())}
        pairs = {
            " and ".join(e["subjects"]) for m in methods for e in m.get("suspect_subjects", ())
        }
        found = {"Probably under the wrong subject": images, "Probably one person": pairs}
        return [
            f"{what}: {'; '.join(sorted(names)[:3])}"
            + (f"; and {len(names) - 3:,} more." if len(names) > 3 else ".")
            for what, names in found.items()
            if names
        ]

    def caveats(self) -> list[str]:
        """The protocol's notes, and a score file's failures."""
        return [
            f"Failures to {verb} ({samples} with no score, which the rates leave out): {count:,}."
            for method in self.methods.values()
            for verb, samples in {"acquire": "probes", "enrol": "models"}.items()
            if (count := method.get(f"failures_to_{verb}"))
        ] + list(self.get("protocol", {}).get("notes", ()))

    def __repr__(self) -> str:
        if not (table := self.table()):
            return super().__repr__()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if title in ("Method", "Mask") else cell.rjust(width)
                for cell, width, title in zip(row, widths, table[0], strict=True)
            )
            for row in table
        ]
        return "\n".join([*lines, *self.notes()])

    def _repr_html_(self) -> str | None:
        if not (table := self.table()):
            return None
        shown = pd.DataFrame(table[1:], columns=table[0]).to_html(index=False, border=0)
        notes = "<br>".join(map(escape, self.notes()))
        # The classes keep MathJax from typesetting a name such as $x$.
        return f'<div class="tex2jax_ignore mathjax_ignore">{shown}<small>{notes}</small></div>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def rate_names(method: Figures) -> list[str]:
    """A verification rate goes by its false accept rate."""
    return [*_RATE_TITLES, *next(iter(method["masks"].values()))["vr_at_far"]]


def rate_title(name: str) -> str:
    return _RATE_TITLES.get(name) or f"VR at {point_name(name)}"


def point_name(name: str) -> str:
    if name == "threshold":
        return "the given score"
    return "the EER" if name == "eer" else f"FAR {100 * float(name):g}%"


def pick(by_rate: Mapping[str, Any], name: str) -> Any:
    """Rates, deviations, intervals and differences share one layout."""
    return by_rate.get(name, by_rate.get("vr_at_far", {}).get(name))


def rate_and_deviation(method: Figures, mask: str, name: str) -> tuple[Rate, Rate]:
    if name == "accuracy":
        whole = method if mask == "all" else Figures(masks={})
        return whole.get("accuracy"), whole.get("accuracy_deviation")
    figures = method["masks"][mask]
    rates = figures.get("identification", {}) if name == "rank_1" else figures
    return pick(rates, name), pick(figures.get("deviations", {}), name)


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


def sweep_of(label: str, method: Outcome) -> Sweep:
    """A contender that is not swept is its own only variant."""
    return method.get("sweep", Sweep(label=label, values={}))


def as_typed(value: Any) -> str:
    """A parameter's value, as it is given to ``--set``."""
    if isinstance(value, list):
        return ",".join(map(str, value)) or "default"
    return str(value).lower() if isinstance(value, bool) else str(value)


def missed_and_deviation(figures: Mask, fpir: str) -> tuple[Rate, Rate]:
    sides: list[Any] = [figures.get("identification", {}), figures.get("deviations", {})]
    rate, deviation = (side.get("fnir_at_fpir", {}).get(fpir) for side in sides)
    return rate, deviation


def _repeats(method: Figures) -> str | None:
    """What the table's deviations are over. Those of kfold are in the report."""
    if "seeds" in method:
        return "seeds"
    return "folds" if "folds" in method and "accuracy" not in method else None


def _row(label: str, method: Figures, mask: str) -> dict[str, str]:
    figures, is_whole = method["masks"][mask], mask == "all"
    row = {"Method": label, "Mask": mask}
    row |= {"Genuine": f"{figures['genuine']:,}", "Impostor": f"{figures['impostor']:,}"}
    rates = {
        rate_title(name).replace(" at FAR ", "@"): rate_and_deviation(method, mask, name)
        for name in rate_names(method)
    }
    for title, both in (rates | {_MISSED: missed_and_deviation(figures, "0.01")}).items():
        shown = both[: 2 if _repeats(method) else 1]
        row[title] = " ± ".join(f"{100 * each:.2f}" for each in shown if each is not None)
    given, cost = figures.get("at_threshold") or {}, figures.get("cllr")
    decided = {
        "GFRR": ((figures.get("generalised") or {}).get("eer") or {}).get("gfrr"),
        "HTER": ((figures.get("at_dev_threshold") or {}).get("eer") or {}).get("hter"),
        "FAR": given.get("far"),
        "FRR": given.get("frr"),
    }
    row |= {title: "" if each is None else f"{100 * each:.2f}" for title, each in decided.items()}
    row["Cllr"] = "" if cost is None else f"{cost:.3f}"
    if row["Accuracy"]:  # Under kfold it is the same figure.
        row["Rank 1"] = ""
    seconds = method.get("seconds_per_probe") if is_whole else None
    return row | {"ms/probe": "" if seconds is None else f"{1000 * seconds:.2f}"}
