"""The tables of what was run: data, audit, times and parameters."""

from collections.abc import Iterator
from typing import Any

from distlbp.errors import some_of
from distlbp.report.table import Number, Rows, Table
from distlbp.stages.audit import FINDINGS

_MOST_FINDINGS = 20


def folds(results: dict[str, Any]) -> Table:
    roles, units = ("train", "query", "target"), ("images", "subjects")
    listed = results["protocol"]["folds"]
    rows: Rows = [
        [
            str(number) if len(listed) > 1 else "",
            *(Number(fold[role][unit]) for role in roles for unit in units),
        ]
        for number, fold in enumerate(listed, 1)
    ]
    header = ["Fold", *(f"{role.capitalize()} {unit}" for role in roles for unit in units)]
    caption = "Each pair counts as a query and a target, as do the pairs that set the threshold."
    is_pairs = results["protocol"]["name"] == "pairs"
    return Table("data", "Training and test", header, rows, caption if is_pairs else "")


def masks(results: dict[str, Any]) -> Table:
    rules = {"all": "every pair, except a sample against itself"} | results["protocol"]["masks"]
    return Table("masks", "Masks", ["Mask", "Keeps"], list(rules.items()))


def skipped(results: dict[str, Any]) -> Table:
    rows = [[each["path"], each["reason"]] for each in results["skipped"]]
    title = f"Failures to enrol and skipped images ({len(rows):,})"
    caption = "These images are in no pair, so the rates do not count them as errors."
    return Table("skipped", title, ["Image", "Reason"], rows, caption, _MOST_FINDINGS)


def audit(results: dict[str, Any]) -> Iterator[Table]:
    found = {kind: results["audit"].get(kind, []) for kind in FINDINGS}
    counts: Rows = [
        [_sentence(FINDINGS[kind]), Number(len(e), bold=bool(e))] for kind, e in found.items()
    ]
    yield Table("audit", "Audit", ["Check", "Found"], counts)
    for kind, entries in found.items():
        if kind != "unreadable":  # Those are among the skipped.
            rows = [[some_of(each["paths"]), each["reason"]] for each in entries]
            title = f"{_sentence(FINDINGS[kind])} ({len(rows):,})"
            yield Table(f"audit-{kind}", title, ["Images", "Reason"], rows, most=_MOST_FINDINGS)


def times(results: dict[str, Any]) -> Table:
    spent = {name: method["seconds"] for name, method in results["methods"].items()}
    stages = list(dict.fromkeys(stage for seconds in spent.values() for stage in seconds))
    rows = [
        [name, *(Number(seconds.get(stage), ",.2f") for stage in stages)]
        for name, seconds in spent.items()
    ]
    run = results["run"]
    caption = (
        f"In seconds, with {run['threads']:,} worker thread{'s' * (run['threads'] != 1)}. Ingest "
        f"and audit took {run['seconds']['ingest']:,.1f}, and the whole run "
        f"{run['seconds']['total']:,.1f}. A stage that an earlier run finished takes almost none."
    )
    return Table("times", "Time per stage", ["Method", *map(_sentence, stages)], rows, caption)


def parameters(method: dict[str, Any]) -> dict[str, str]:
    return {key: _typed(value) for key, value in method.get("parameters", {}).items()}


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "default"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
