"""Commands for a gallery."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import distlbp
from distlbp.cli.console import print_table, printable
from distlbp.cli.options import argument, command, required, with_flags
from distlbp.cli.session import Cluster
from distlbp.errors import DistlbpError

if TYPE_CHECKING:
    from distlbp.gallery import Probe, Search

Gallery = Annotated[str, argument("GALLERY", "The gallery's folder.")]
Images = Annotated[
    str, argument("SOURCE", "A folder, a manifest, a photo, a faces store or a features store.")
]
_SOURCE_OPTIONS = "pattern where detect detector assume_aligned skip_unreadable as_json"
#: Rich takes a millisecond for a row, and nobody reads so many on a screen.
_MOST_TABLE_ROWS = 2000

app = typer.Typer(
    help="Enrol people in a gallery, and search it.", no_args_is_help=True, rich_markup_mode=None
)


@command(app, f"model subject {_SOURCE_OPTIONS} timeout")
def enroll(
    cluster: Cluster, gallery: Gallery, source: Images, as_json: bool = False, **options: Any
) -> None:
    """Add images to a gallery, or create one.

    If it fails or is interrupted, none of the images is added.
    """
    with cluster.session([source], [gallery]):
        done = distlbp.Gallery(gallery).enroll(source, **options)
    summary = (
        f"Added: {done['added']:,}. Replaced: {done['replaced']:,}. "
        f"Metadata updated: {done['updated']:,}. Enrolled already: {done['already_enrolled']:,}. "
        f"Failed to enrol: {len(done['skipped']):,}. Poor: {len(done['poor']):,}. "
        f"Images in the gallery: {done['images']:,}."
    )
    print(json.dumps(done) if as_json else summary)


@command(app, f"top fpir threshold strangers among all_faces {_SOURCE_OPTIONS} details as_csv")
def search(cluster: Cluster, gallery: Gallery, source: Images, **options: Any) -> None:
    """Identify the person in each image.

    It ranks the enrolled subjects, and names the best one or says "unknown".
    """
    as_json = options.pop("as_json", False)
    as_csv = options.pop("as_csv", False)
    details = options.pop("details", False)
    if as_csv and (as_json or details):
        raise DistlbpError("Choose either --json or --csv.")
    reads = [gallery, source, options.get("strangers")]
    with cluster.session(reads), distlbp.Gallery(gallery) as opened:
        found = opened.search(source, **options)
    print(with_flags(found.note), file=sys.stderr)
    if as_json or details:
        print(json.dumps(found.to_json(details=details)))
    elif as_csv:
        print(found.to_csv(), end="")
    else:
        _print_hits(found)


@command(app, "paths missing_ok timeout")
def remove(
    cluster: Cluster,
    gallery: Gallery,
    subjects: Annotated[
        list[str] | None, required("--subject", "ID", "Whom to erase. Repeatable.")
    ] = None,
    **options: Any,
) -> None:
    """Erase people or single images from a gallery."""
    if not (subjects or options.get("paths")):
        raise DistlbpError("Say what to erase, with --subject or --path.")
    with cluster.session([gallery], [gallery]):
        removed = distlbp.Gallery(gallery).remove(subjects or (), **options)
    print(f"Images removed: {removed:,}.")


@command(app, "threshold among as_json")
def duplicates(cluster: Cluster, gallery: Gallery, as_json: bool = False, **options: Any) -> None:
    """Name the people who are probably enrolled twice."""
    with cluster.session([gallery]), distlbp.Gallery(gallery) as opened:
        found = opened.duplicates(**options)
    if as_json:
        print(json.dumps([each._asdict() for each in found]))
    elif found:
        rows = [[*each.subjects, f"{each.score:.7g}"] for each in found]
        _print_first_rows(["Subject", "Other subject", "Score"], rows, names=2)
    else:
        print("Nobody seems to be enrolled twice.")


@command(app, "as_json")
def check(cluster: Cluster, gallery: Gallery, as_json: bool = False) -> None:
    """Read a whole gallery, and verify every checksum."""
    with cluster.session([gallery]):
        counts = distlbp.Gallery(gallery).check()
    summary = f"The gallery is whole. Images: {counts['images']:,}. Shards: {counts['shards']:,}."
    print(json.dumps(counts) if as_json else summary)


@command(app, "as_json")
def info(gallery: Gallery, as_json: bool = False) -> None:
    """Describe a gallery."""
    described = distlbp.Gallery(gallery).info()
    if as_json:
        print(json.dumps(described))
        return
    for key, value in described.items():
        if value is not None:
            shown = f"{value:,}" if isinstance(value, int) else printable(value)
            print(f"{key.replace('_', ' ').capitalize()}: {shown}")


def _print_hits(found: "Search") -> None:
    rows = []
    for probe in found.probes:
        columns = [_probe_label(probe), _identity_label(probe, found.threshold)]
        if not probe.hits:
            rows.append(columns)
        for rank, hit in enumerate(probe.hits, 1):
            rows.append([*columns, hit.subject, hit.path, str(rank), f"{hit.score:.7g}"])
            columns = ["", ""]
    _print_first_rows(["Probe", "Identity", "Subject", "Image", "Rank", "Score"], rows, names=4)


def _print_first_rows(header: list[str], rows: list[list[str]], names: int) -> None:
    print_table(header, rows[:_MOST_TABLE_ROWS], names=names)
    if len(rows) > _MOST_TABLE_ROWS:
        print(f"and {len(rows) - _MOST_TABLE_ROWS:,} more rows, which --json lists")


def _probe_label(probe: "Probe") -> str:
    """The probe's path, and where its face was detected."""
    if not probe.box:
        return probe.path
    faces = "1 face" if probe.faces == 1 else f"1 of {probe.faces} faces"
    left, top = probe.box[:2]
    return f"{probe.path} ({faces} at {left:.0f}, {top:.0f})"


def _identity_label(probe: "Probe", threshold: float | None) -> str:
    if probe.failure:
        return f"({probe.failure})"
    if threshold is None:
        return "-"
    if probe.reason:
        return f"(no decision: {probe.reason})"
    return probe.identity or "(unknown)"
