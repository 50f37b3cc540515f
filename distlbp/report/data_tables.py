"""The report's tables about a run's data and work: its errors by name, its audit and its times."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from distlbp.errors import some_of
from distlbp.images.audit import FINDINGS
from distlbp.parts import Exhibit
from distlbp.report.tables import Number, ReportTable, TableRow, percent
from distlbp.results import Figures, Results, first_seed
from distlbp.stages.templates import PATH_JOINER

# The rows that the page shows of each kind of table.
_MAX_ERRORS = 6
_MAX_SUSPECTS = 10
_MAX_FINDINGS = 20
#: A template with more images is named by its first.
_MAX_PATHS = 4


def worst_errors(label: str, method: Figures) -> Iterator[ReportTable]:
    """A contender's worst false accepts, and its worst false rejects, under the mask ``all``."""
    folds = first_seed(method)
    header = ["Fold", "Query", "Query subject", "Target", "Target subject", "Score"]
    for kind in ("false_accepts", "false_rejects"):
        by_fold = [(fold["masks"]["all"]["worst"] or {}).get(kind, ()) for fold in folds]
        rows: dict[frozenset[str], TableRow] = {}  # A pair is listed once, in either order.
        # The scores of folds share no scale, so the folds take turns.
        for turn in zip_longest(*by_fold):
            for number, error in enumerate(turn, 1):
                if error is None:
                    continue
                query = _sample_name(error["query"])
                target = _sample_name(error["target"])
                row: TableRow = [
                    str(number) if len(folds) > 1 else "",
                    query,
                    error["query"]["subject"] or "",
                    target,
                    error["target"]["subject"] or "",
                    Number(error["score"], ",.6g"),
                ]
                rows.setdefault(frozenset([query, target]), row)
        title = f"Worst {kind.replace('_', ' ')}"
        yield ReportTable(
            f"{label}-{kind}", title, header, list(rows.values()), max_shown=_MAX_ERRORS
        )


def suspects(results: Results) -> Iterator[ReportTable]:
    """The images, and the subjects, whose labels the scores of any contender cast doubt on."""
    images: dict[tuple[str, ...], list[str]] = defaultdict(list)
    people: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for label, method in results.methods.items():
        for each in method.get("suspect_labels", ()):
            images[each["path"], each["subject"], each["resembles"]].append(label)
        for each in method.get("suspect_subjects", ()):
            people[tuple(each["subjects"])].append(label)
    yield _suspect_table(
        "suspect-labels",
        "Images that are probably under the wrong subject",
        ["Image", "Filed under", "Resembles"],
        images,
    )
    yield _suspect_table(
        "suspect-subjects",
        "Subjects that are probably one person",
        ["Subject", "Other subject"],
        people,
    )


def model_table(label: str, exhibit: Exhibit) -> ReportTable:
    """The table with which a part of a model describes itself. Its floats are shares."""
    rows = [[_to_cell(value) for value in row] for row in exhibit.content.itertuples(index=False)]
    name = f"{label}-{exhibit.name}"
    return ReportTable(name, exhibit.title, list(exhibit.content), rows, "Shares are in %.")


def folds(results: Results) -> ReportTable:
    """The numbers of images and subjects in each role of each fold."""
    listed = results["protocol"]["folds"]
    units = ("images", "subjects")
    roles = [role for role in ("train", "dev", "query", "target") if all(role in f for f in listed)]
    rows: list[TableRow] = [
        [
            str(number) if len(listed) > 1 else "",
            *(Number(fold[role][unit]) for role in roles for unit in units),
        ]
        for number, fold in enumerate(listed, 1)
    ]
    header = ["Fold", *(f"{role.capitalize()} {unit}" for role in roles for unit in units)]
    caption = ""
    has_accuracy = any("accuracy" in method for method in results.methods.values())
    if results["protocol"]["name"] == "pairs" and has_accuracy:
        caption = "Queries and targets include the images of the pairs that set the threshold."
    return ReportTable("data", "Training and test", header, rows, caption)


def masks(results: Results) -> ReportTable:
    """The rule of each mask."""
    rules = {"all": "every pair, except a sample against itself"}
    rules |= results["protocol"].get("masks", {})
    return ReportTable("masks", "Masks", ["Mask", "Keeps"], list(rules.items()))


def skipped(results: Results) -> ReportTable:
    """The images that could not be used, and why."""
    rows = [[each["path"], each["reason"]] for each in results["skipped"]]
    title = f"Failures to enrol and skipped images ({len(rows):,})"
    caption = "These images are in no pair, so only the generalised rates count them."
    return ReportTable("skipped", title, ["Image", "Reason"], rows, caption, _MAX_FINDINGS)


def audit(results: Results) -> Iterator[ReportTable]:
    """The number of the audit's findings of each kind, and then a table for each kind."""
    found = {kind: results["audit"][kind] for kind in FINDINGS if kind in results["audit"]}
    counts: list[TableRow] = [
        [_capitalize(FINDINGS[kind]), Number(len(entries), bold=bool(entries))]
        for kind, entries in found.items()
    ]
    yield ReportTable("audit", "Audit", ["Check", "Found"], counts)
    for kind, entries in found.items():
        if kind != "unreadable":  # Those are among the skipped.
            rows = [[some_of(each["paths"]), each["reason"]] for each in entries]
            title = f"{_capitalize(FINDINGS[kind])} ({len(rows):,})"
            yield ReportTable(
                f"audit-{kind}", title, ["Images", "Reason"], rows, max_shown=_MAX_FINDINGS
            )


def times(results: Results) -> ReportTable:
    """The seconds that each contender spent in each stage."""
    spent = {
        label: method["seconds"] for label, method in results.methods.items() if "seconds" in method
    }
    stages = list(dict.fromkeys(stage for seconds in spent.values() for stage in seconds))
    rows: list[TableRow] = [
        [label, *(Number(seconds.get(stage), ",.2f") for stage in stages)]
        for label, seconds in spent.items()
    ]
    caption = "In seconds. A stage that an earlier run finished takes almost none."
    return ReportTable(
        "times", "Time per stage", ["Method", *map(_capitalize, stages)], rows, caption
    )


def _suspect_table(
    name: str, title: str, header: list[str], finders: dict[tuple[str, ...], list[str]]
) -> ReportTable:
    """`finders` maps a row's cells to the contenders that found it. The most found come first."""
    ordered = sorted(finders, key=lambda cells: -len(finders[cells]))
    rows = [[*cells, some_of(finders[cells])] for cells in ordered]
    return ReportTable(
        name, f"{title} ({len(rows):,})", [*header, "Found by"], rows, max_shown=_MAX_SUSPECTS
    )


def _sample_name(sample: dict[str, Any]) -> str:
    """A sample's path, a template's paths, or else its row number."""
    paths = (sample["path"] or f"#{sample['index']}").split(PATH_JOINER)
    shown = paths if len(paths) <= _MAX_PATHS else [paths[0], f"{len(paths) - 1:,} more"]
    return PATH_JOINER.join(shown)


def _to_cell(value: Any) -> str | Number:
    if isinstance(value, str):
        return value
    return percent(value) if isinstance(value, float) else Number(value)


def _capitalize(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters as they are."""
    return text[:1].upper() + text[1:]
