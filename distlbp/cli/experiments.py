"""Commands for whole experiments."""

import sys
from typing import Annotated, Any

import typer

import distlbp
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
            "[LABEL=]METHOD",
            "mblbp-boost, lbp-chi2 (the two by default), highdim-lbp, cbp-lpp, lbp-boost or "
            "gabor. Repeatable.",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        o.option("--model", "LABEL=MODEL", "Test a model that was trained elsewhere. Repeatable."),
    ] = None,
    embeddings: Annotated[
        list[str] | None,
        o.option("--embeddings", "LABEL=FILE", "Also evaluate another model's rows. Repeatable."),
    ] = None,
    masks: o.Masks = None,
    settings: o.Settings = None,
    sweeps: Annotated[
        list[str] | None,
        o.option("--sweep", "'LABEL.KEY=A;B;C'", "Run each of these values. Repeatable."),
    ] = None,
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
    seed: Annotated[
        list[int] | None,
        o.option("--seed", "N", "By default 0. Repeat it for means and deviations."),
    ] = None,
    skip_unreadable: o.SkipUnreadable = False,
    allow_overlap: o.AllowOverlap = False,
    assume_aligned: o.AssumeAligned = False,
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
    given = dict(locals(), plugins=cluster.plugins)
    from distlbp.experiment.contenders import contenders_of
    from distlbp.experiment.settings import REPEATED, Experiment, read_config
    from distlbp.parts import validated

    options = read_config(config) if config else {}
    for name, field in Experiment.model_fields.items():
        if name in ("models", "embeddings", "settings", "sweeps", "masks"):
            options[name] = options.get(name, {}) | o.named_values(REPEATED[name], given[name])
        elif given[name] not in (None, []) and (given[name] is not False or field.default):
            options[name] = given[name]  # A flag that is absent leaves the file's choice.
    contenders_of(validated(Experiment, options))  # Refuse a slip before a cluster starts.
    with cluster.session([source, *options["embeddings"].values()], [out]):
        results = distlbp.run(source, out, **options)
    _print_outcome(results, out)


def report(
    folder: Annotated[str, o.argument("DIR", "The --out of a run.")],
    show_faces: o.ShowFaces = False,
    plugins: o.Plugins = None,
) -> None:
    """Write a run's report, tables and plots again."""

    o.load_plugins(plugins)
    with showing_progress():
        written = distlbp.write_report(folder, show_faces=show_faces)
    print(printable(str(written)))


def clean(
    folder: Annotated[str, o.argument("DIR", "The --out of a run.")],
    dry_run: Annotated[bool, o.flag("--dry-run", "Only list what would be deleted.")] = False,
) -> None:
    """Delete what earlier runs left in a run's folder."""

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
