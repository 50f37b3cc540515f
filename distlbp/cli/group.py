"""The command that sorts unlabelled photos or features into people."""

import json
import sys
from typing import Annotated, Any

import typer

import distlbp
from distlbp.cli.options import argument, command, shared_options
from distlbp.cli.session import Cluster
from distlbp.experiment.settings import Option

_OPTIONS = {
    "model": Option("--model MODEL", "The model that encodes photos. Features need none."),
    "far": Option(
        "--far RATE",
        "Set the threshold so that this share of the pairs of strangers reach it.",
        float,
    ),
    "threshold": Option(
        "--threshold SCORE", "Join two groups if their mean score is above this.", float
    ),
} | shared_options("where detect detector assume_aligned skip_unreadable as_json")

app = typer.Typer()


@command(app, _OPTIONS)
def group(
    cluster: Cluster,
    source: Annotated[str, argument("SOURCE", "A folder, a manifest, faces or features.")],
    as_json: bool = False,
    **options: Any,
) -> None:
    """Sort unlabelled photos or features into people.

    It prints a manifest in which each group is a subject.
    """
    from distlbp.formats.cells import csv_text

    with cluster.session([source, options.get("model")]):
        table = distlbp.group(source, **options)
    sizes = table["group"].value_counts()
    summary = f"{len(table):,} faces form {len(sizes):,} groups, {sum(sizes == 1):,} of one face."
    print(summary, file=sys.stderr)
    if as_json:
        print(json.dumps(table[["path", "group"]].to_dict("records")))
        return
    if "location" in table:  # The manifest then works wherever it is saved.
        table["path"] = table.pop("location")
    cells = table.astype(object).where(table.notna(), "")
    print(csv_text([table.columns, *cells.itertuples(index=False)]), end="")
