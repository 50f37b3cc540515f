"""The results of `run` and `evaluate`: the keys that distlbp reads, and their table at a glance.

docs/metrics.md and docs/experiments.md say what each key means. A key that is not required may be
absent, and a rate is None where it cannot be computed.
"""

from collections.abc import Mapping
from html import escape
from typing import Any, NotRequired, Required, TypeAlias

from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

Rate: TypeAlias = float | None


class Rates(TypedDict):
    eer: Rate
    vr_at_far: dict[str, Rate]


class Deviations(Rates):
    rank_1: Rate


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
    versions: dict[str, str]


class Record(TypedDict):
    """The whole of ``results.json``."""

    methods: dict[str, Outcome]
    comparisons: list[dict[str, Any]]
    protocol: Protocol
    skipped: list[dict[str, str]]
    audit: dict[str, list[dict[str, Any]]]
    run: Run
