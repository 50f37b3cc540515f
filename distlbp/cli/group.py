"""The command that sorts unlabelled photos or features into people."""

import json
import sys
from typing import Annotated, Any

import typer

import distlbp
from distlbp.cli.options import OPTIONS, argument, command
from distlbp.cli.session import Cluster
from distlbp.experiment.settings import Option

_SHARED = ("where", "detect", "detector", "assume_aligned", "skip_unreadable", "as_json")
_OPTIONS = {
    "model": Option("--model MODEL", "The model that encodes photos. Features need none."),
    "far": Option("--far RATE", "The share of strangers' pairs above the threshold.", float),
    "threshold": Option("--threshold SCORE", "The mean score that joins two groups.", float),
} | {name: OPTIONS[name] for name in _SHARED}

app = typer.Typer()


@command(app, _OPTIONS)
def group(
    cluster: Cluster,
    source: Annotated[str, argument("SOURCE", "A folder, a manifest, faces or features.")],
    as_json: bool = False,
    **options: Any,
) -> None:
    """Sort unlabelled photos or features into people, and print a manifest of them."""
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
