"""Commands for whole experiments."""

import sys
from typing import Annotated, Any

import typer

from distlbp.cli import options as o
from distlbp.cli.console import printable, showing_progress
from distlbp.cli.session import Cluster
from distlbp.cli.tables import print_results

_DEMO_SUBJECTS, _DEMO_IMAGES = 160, 10


def demo(
    cluster: Cluster,
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = "distlbp-demo",
) -> None:
    """Run the real pipeline on synthetic faces."""
    import distlbp
    from distlbp.locations import Location

    print("The demo's faces are synthetic: distlbp draws them.", file=sys.stderr)
    with cluster.session([], [out]):
        folder = Location.of(out) / "drawn-faces"
        manifest = distlbp.write_drawn_faces(folder, subjects=_DEMO_SUBJECTS, images=_DEMO_IMAGES)
        masks = {
            "controlled": "query.lighting == target.lighting == 'controlled'",
            "other light": "query.lighting != target.lighting",
        }
        results = distlbp.run(manifest, out, masks=masks, by=["lighting"], show_faces=True)
    _print_outcome(results, out)


def run(
    cluster: Cluster,
    source: o.Source,
    out: Annotated[str, o.option("--out", "DIR", "The folder for results, report and stores.")],
    methods: Annotated[
        list[str] | None,
        o.option(
            "--method",
            "NAME",
            "mblbp-boost, lbp-chi2 (the two by default), highdim-lbp, cbp-lpp, lbp-boost or "
            "gabor. Repeatable.",
        ),
    ] = None,
    embeddings: Annotated[
        list[str] | None,
        o.option("--embeddings", "NAME=FILE", "Also evaluate another model's rows. Repeatable."),
    ] = None,
    masks: o.Masks = None,
    settings: o.Settings = None,
    protocol: Annotated[
        str | None,
        o.option(
            "--protocol",
            "NAME",
            "split (default), holdout, kfold, pairs, frgc-1, frgc-2, frgc-4, feret or cas-peal.",
        ),
    ] = None,
    pairs: Annotated[str | None, o.option("--pairs", "FILE", "Pairs in LFW's format.")] = None,
    folds: Annotated[int | None, o.option("--folds", "K", "For kfold; by default 10.")] = None,
    config: Annotated[
        str | None, o.option("--config", "FILE", "A TOML experiment; options override it.")
    ] = None,
    pattern: o.Pattern = None,
    detect: o.Detect = False,
    detector: o.Detector = None,
    where: o.Where = None,
    min_images: Annotated[
        int | None, o.option("--min-images", "N", "Leave out subjects with fewer images.")
    ] = None,
    template_size: Annotated[
        int | None, o.option("--template-size", "N", "Test on templates of N images each.")
    ] = None,
    by: o.By = None,
    noise: Annotated[float | None, o.NOISE] = None,
    seed: Annotated[int | None, o.SEED] = None,
    skip_unreadable: o.SkipUnreadable = False,
    allow_overlap: o.AllowOverlap = False,
    show_faces: o.ShowFaces = False,
    store_scores: Annotated[
        bool | None,
        o.flag("--store-scores/--no-store-scores", "Keep the matrix (the default), or not."),
    ] = None,
    intervals: Annotated[
        bool | None, o.flag("--intervals/--no-intervals", "Confidence intervals (the default).")
    ] = None,
) -> None:
    """From faces to verification rates and a report."""
    import distlbp
    from distlbp.experiment.settings import Experiment, read_config

    options = read_config(config) if config else {}
    given = {
        "methods": methods or None,
        "embeddings": options.get("embeddings", {}) | o.named_values("--embeddings", embeddings),
        "masks": options.get("masks", {}) | o.named_values("--mask", masks),
        "settings": options.get("settings", {}) | o.named_values("--set", settings),
        "protocol": protocol,
        "pairs": pairs,
        "folds": folds,
        "pattern": pattern,
        "detect": detect or None,
        "detector": detector,
        "where": where,
        "min_images": min_images,
        "template_size": template_size,
        "by": by or None,
        "noise": noise,
        "seed": seed,
        "skip_unreadable": skip_unreadable or None,
        "allow_overlap": allow_overlap or None,
        "show_faces": show_faces or None,
        "store_scores": store_scores,
        "intervals": intervals,
    }
    options |= {name: value for name, value in given.items() if value is not None}
    Experiment(**options)  # Refuse a slip before a cluster starts.
    with cluster.session([source, *options["embeddings"].values()], [out]):
        results = distlbp.run(source, out, **options)
    _print_outcome(results, out)


def report(
    folder: Annotated[str, o.argument("DIR", "The --out of a run.")],
    show_faces: o.ShowFaces = False,
) -> None:
    """Write a run's report, tables and plots again."""
    import distlbp

    with showing_progress():
        written = distlbp.write_report(folder, show_faces=show_faces)
    print(printable(str(written)))


def clean(
    folder: Annotated[str, o.argument("DIR", "The --out of a run.")],
    dry_run: Annotated[bool, o.flag("--dry-run", "Only list what would be deleted.")] = False,
) -> None:
    """Delete what earlier runs left in a run's folder."""
    import distlbp

    with showing_progress():
        paths = distlbp.clean(folder, dry_run=dry_run)
    for path in paths:
        print("Would delete" if dry_run else "Deleted", printable(path))
    if not paths:
        print("Nothing to delete.")


def submit(
    arguments: Annotated[list[str], o.argument("-- COMMAND...", "What follows `distlbp`.")],
    cluster_file: Annotated[str, o.option("--cluster", "FILE", "Describes driver and workers.")],
) -> None:
    """Queue a command as a SLURM job that survives logout."""
    from distlbp import cluster

    with showing_progress():
        print(cluster.submit(arguments, cluster_file))


def _print_outcome(results: dict[str, Any], out: str) -> None:
    from distlbp.locations import Location
    from distlbp.stores.runs import REPORT

    print_results(results["methods"])
    for note in results["protocol"]["notes"]:
        print(printable(note))
    if skipped := results["skipped"]:
        print(f"Images left out because they cannot be used: {len(skipped):,}.")
    print(f"Report: {printable(str(Location.of(out) / REPORT))}")
