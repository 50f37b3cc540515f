"""Commands for a gallery."""

import json
import sys
from typing import Annotated, Any

import typer

import distlbp
from distlbp.cli import options as o
from distlbp.cli.console import printable
from distlbp.cli.session import Cluster, with_cluster_options
from distlbp.cli.tables import print_table
from distlbp.errors import DistlbpError

GalleryPath = Annotated[str, o.argument("GALLERY", "The gallery's folder.")]
Images = Annotated[
    str, o.argument("SOURCE", "A folder, a manifest, a photo, a faces store or a features store.")
]
#: Rich takes a millisecond for a row, and nobody reads so many on a screen.
_MOST_TABLE_ROWS = 2000


def enroll(
    cluster: Cluster,
    gallery: GalleryPath,
    source: Images,
    model: Annotated[str | None, o.option("--model", "MODEL", "A new gallery's model.")] = None,
    subject: Annotated[
        str | None, o.option("--subject", "ID", "Who is in the images, if SOURCE does not say.")
    ] = None,
    pattern: o.Pattern = None,
    where: o.Where = None,
    detect: o.Detect = False,
    detector: o.Detector = None,
    assume_aligned: o.AssumeAligned = False,
    skip_unreadable: o.SkipUnreadable = False,
    as_json: o.Json = False,
) -> None:
    """Add images to a gallery, all or nothing."""

    with cluster.session([source], [gallery]):
        done = distlbp.Gallery(gallery).enroll(
            source,
            model=model,
            subject=subject,
            pattern=pattern,
            where=where,
            detect=detect,
            detector=detector,
            assume_aligned=assume_aligned,
            skip_unreadable=skip_unreadable,
        )
    summary = (
        f"Added: {done['added']:,}. Replaced: {done['replaced']:,}. "
        f"Enrolled already: {done['already_enrolled']:,}. "
        f"Failed to enrol: {len(done['skipped']):,}. Images in the gallery: {done['images']:,}."
    )
    print(json.dumps(done) if as_json else summary)


def search(
    cluster: Cluster,
    gallery: GalleryPath,
    source: Images,
    top: Annotated[int, o.option("--top", "K", "Subjects to list; by default 5.")] = 5,
    fpir: Annotated[
        float, o.option("--fpir", "RATE", "The share of strangers to get a name; by default 0.01.")
    ] = 0.01,
    strangers: Annotated[
        str | None, o.option("--strangers", "SOURCE", "Calibrate on these people, not enrolled.")
    ] = None,
    all_faces: Annotated[bool, o.flag("--all-faces", "Search for every face in a photo.")] = False,
    pattern: o.Pattern = None,
    where: o.Where = None,
    detect: o.Detect = False,
    detector: o.Detector = None,
    assume_aligned: o.AssumeAligned = False,
    skip_unreadable: o.SkipUnreadable = False,
    as_json: o.Json = False,
    as_csv: Annotated[bool, o.flag("--csv", "Print CSV instead of a table.")] = False,
) -> None:
    """Rank the enrolled subjects for each image, and name one or say "unknown"."""

    if as_json and as_csv:
        raise DistlbpError("Choose either --json or --csv.")
    with cluster.session([gallery, source, strangers]), distlbp.Gallery(gallery) as opened:
        found = opened.search(
            source,
            top=top,
            fpir=fpir,
            strangers=strangers,
            all_faces=all_faces,
            pattern=pattern,
            where=where,
            detect=detect,
            detector=detector,
            assume_aligned=assume_aligned,
            skip_unreadable=skip_unreadable,
        )
    print(found.note, file=sys.stderr)
    if as_json:
        print(json.dumps(found.to_json()))
    elif as_csv:
        print(found.to_csv(), end="")
    else:
        _print_hits(found)


def remove(
    cluster: Cluster,
    gallery: GalleryPath,
    subjects: Annotated[list[str], o.option("--subject", "ID", "Whom to erase. Repeatable.")],
) -> None:
    """Erase a subject's features and metadata."""

    with cluster.session([gallery], [gallery]):
        removed = distlbp.Gallery(gallery).remove(subjects)
    print(f"Images removed: {removed:,}.")


def info(gallery: GalleryPath, as_json: o.Json = False) -> None:
    """Describe a gallery."""

    described = distlbp.Gallery(gallery).info()
    if as_json:
        print(json.dumps(described))
        return
    for key, value in described.items():
        if value is not None:
            shown = f"{value:,}" if isinstance(value, int) else printable(value)
            print(f"{key.replace('_', ' ').capitalize()}: {shown}")


def _print_hits(found: Any) -> None:
    rows = []
    for probe in found.probes:
        path, identity, hits, failure = probe
        if probe.box:
            faces = "1 face" if probe.faces == 1 else f"1 of {probe.faces} faces"
            path += " ({} at {:.0f}, {:.0f})".format(faces, *probe.box)
        verdict = identity or (f"({failure})" if failure else "(unknown)")
        lead = [path, "-" if found.threshold is None and not failure else verdict]
        for rank, hit in enumerate(hits, 1):
            rows.append([*lead, hit.subject, hit.path, str(rank), f"{hit.score:.7g}"])
            lead = ["", ""]
        if not hits:
            rows.append(lead)
    header = ["Probe", "Identity", "Subject", "Image", "Rank", "Score"]
    print_table(header, rows[:_MOST_TABLE_ROWS], names=4)
    if len(rows) > _MOST_TABLE_ROWS:
        print(f"and {len(rows) - _MOST_TABLE_ROWS:,} more rows, which --csv and --json list")


app = typer.Typer(help="Enrol, search and remove.", no_args_is_help=True, rich_markup_mode=None)
for command in (enroll, search, remove, info):
    app.command()(with_cluster_options(command))
