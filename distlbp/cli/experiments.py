"""Commands for whole experiments, and for the faces that they need."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import distlbp
from distlbp.cli.console import (
    format_seconds,
    print_estimate,
    print_results,
    print_status,
    printable,
    showing_messages,
    showing_progress,
)
from distlbp.cli.options import OPTIONS, argument, command, required
from distlbp.cli.session import (
    ChecksPassed,
    Cluster,
    check_command,
    is_only_checking,
    stopping_in_order,
)
from distlbp.errors import DistlbpError
from distlbp.experiment.settings import RUN_OPTIONS, Heading, Option, RunOptions, read_config
from distlbp.locations import Location
from distlbp.runtime.progress import log

if TYPE_CHECKING:
    from distlbp.experiment.run import RunPlan

Source = Annotated[
    str, argument("SOURCE", "A folder of faces, a manifest, a Zarr stack or a faces store.")
]
Folder = Annotated[str, argument("DIR", "A run's output folder.")]

_DEMO_SUBJECTS = 160
_DEMO_IMAGES = 10
_LISTED_FINDINGS = 20
_DRY_RUN = Option(
    "--dry-run", "Only check the input, and estimate the time, memory and disk space needed.", bool
)
_AS_JSON = Option("--json", "With --dry-run, print JSON instead of a table.", bool, Heading.OUTPUTS)
_CHECK = Option(
    "--check/--no-check",
    "Whether to check the command first, as by default. A check needs the inputs to exist.",
    bool,
)

app = typer.Typer()


@command(app, "out")
def demo(cluster: Cluster, out: str = "distlbp-demo") -> None:
    """Run a whole experiment on drawn faces.

    It writes into the folder distlbp-demo, unless --out names another.
    """
    print("The demo's faces are synthetic: distlbp draws them.", file=sys.stderr)
    with cluster.session([], [out]):
        folder = Location.of(out) / "drawn-faces"
        manifest = distlbp.write_drawn_faces(folder, subjects=_DEMO_SUBJECTS, images=_DEMO_IMAGES)
        masks = {
            "controlled": "query.lighting == target.lighting == 'controlled'",
            "other light": "query.lighting != target.lighting",
        }
        results = distlbp.run(manifest, out, masks=masks, by=["lighting"], show_faces=True)
    print_results(results, out)


@command(app, RUN_OPTIONS | {"config": OPTIONS["config"], "dry_run": _DRY_RUN, "as_json": _AS_JSON})
def run(
    cluster: Cluster,
    source: Annotated[
        str,
        argument(
            "SOURCE",
            "A folder with a subfolder for each person, or a manifest. It may also be an "
            "archive, a store of faces or features, or the root folder of a licensed data set.",
        ),
    ],
    out: Annotated[
        str, required("--out", "DIR", "The folder for the results, the report and the models.")
    ],
    config: str | None = None,
    plugins: Sequence[str] = (),
    dry_run: bool = False,
    as_json: bool = False,
    **given: Any,
) -> None:
    """Train and test methods on faces, and write a report.

    Run the same command again to resume it. After a change, only what that affects is recomputed.
    """
    from distlbp.experiment.folder import check_run_folder
    from distlbp.experiment.run import execute_plan, plan_run

    if as_json and not dry_run:
        raise DistlbpError("--json goes with --dry-run. A run writes results.json in its folder.")
    values = read_config(config) if config else {}
    if plugins:
        values["plugins"] = plugins
    for name, value in given.items():
        # Masks, settings and the like add to those of the file, and all else replaces its value.
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    options = RunOptions.of(values)
    reads = [source, *map(str, (options.embeddings or {}).values())]
    with showing_messages():
        plan = plan_run(source, options)  # Mistakes show before a cluster starts.
        check_run_folder(Location.of(out))
        if dry_run or is_only_checking():
            cluster.check(reads, [out])
            _estimate_run(plan, out, cluster, as_json, dry_run)
            return
        with cluster.session(reads, [out], plan.is_light, run_folder=out):
            results = execute_plan(plan, Location.of(out))
    print_results(results, out)


def _estimate_run(
    plan: "RunPlan", out: str, cluster: Cluster, as_json: bool, dry_run: bool
) -> None:
    from distlbp.experiment.estimate import estimate_plan

    if dry_run and is_only_checking():
        raise ChecksPassed  # The job is to estimate, on its node.
    resources = cluster.resources()
    log.info("Timing each stage on a few faces.")
    with stopping_in_order():  # The pilot's folder holds faces, so it must be removed.
        estimate = estimate_plan(plan, Location.of(out), resources)
    if is_only_checking():
        raise ChecksPassed((out, estimate))
    if as_json:
        print(json.dumps(estimate))
    else:
        print_estimate(estimate)


@command(app, "show_faces pdf plugins")
def report(folder: Folder, **options: Any) -> None:
    """Write a run's report, tables and plots again."""
    with showing_progress():
        written = distlbp.write_report(folder, **options)
    print(printable(str(written)))


@command(app, "dry_run")
def clean(folder: Folder, dry_run: bool = False) -> None:
    """Delete what earlier runs left in a run's folder."""
    with showing_progress():
        paths = distlbp.clean(folder, dry_run=dry_run)
    for path in paths:
        print("Would delete" if dry_run else "Deleted", printable(path))
    if not paths:
        print("Nothing to delete.")


@command(app, {"check": _CHECK})
def submit(
    arguments: Annotated[
        list[str], argument("-- COMMAND...", "The command to queue, without the word distlbp.")
    ],
    file: Annotated[
        str, required("--cluster", "FILE", "The cluster file, which describes the jobs.")
    ],
    check: bool = True,
) -> None:
    """Queue a command as a SLURM job that survives logout."""
    from distlbp import cli
    from distlbp.cluster.cluster_file import read_cluster_file
    from distlbp.cluster.job_scripts import add_cluster_flag, queue_driver
    from distlbp.experiment.status import record_submission

    with showing_messages():
        description = read_cluster_file(file)
        checked = None
        if check:
            completed = add_cluster_flag(arguments, description)
            cores = description.driver.get("cores", 1)
            checked = check_command(typer.main.get_command(cli.app), completed, cores)
        job = queue_driver(arguments, description)
        if checked:
            out, estimate = checked
            record_submission(Location.of(out), job, estimate)
            log.info(
                "Once it has its cores, it takes about %s.", format_seconds(estimate["seconds"])
            )
    print(job.number)


@command(app, "as_json")
def status(folder: Folder, as_json: bool = False) -> None:
    """Say how far a run has come, and what it has cost.

    A run is waiting, running, finished, failed or dead.
    """
    from distlbp.experiment.status import status

    with showing_messages():
        found = status(folder)
    if as_json:
        print(json.dumps(found))
    else:
        print_status(found)


@command(app, "pattern detect detector as_json")
def audit(cluster: Cluster, source: Source, as_json: bool = False, **options: Any) -> None:
    """Look for faults in a set of faces.

    It lists duplicates, unusable and poor images, odd landmarks, and overlap of training and test.
    """
    from distlbp.images.audit import FINDINGS

    with cluster.session([source]):
        findings = distlbp.audit(source, **options)
    if as_json:
        print(json.dumps(findings))
        return
    for kind, entries in findings.items():
        print(f"{FINDINGS[kind].capitalize()}: {len(entries):,}")
        for entry in entries[:_LISTED_FINDINGS]:
            print(printable(f"  {', '.join(entry['paths'])}: {entry['reason']}"))
        if len(entries) > _LISTED_FINDINGS:
            print(f"  and {len(entries) - _LISTED_FINDINGS:,} more, which --json lists")


@command(app, "out")
def fetch(
    name: Annotated[Literal["olivetti"], argument("NAME", "olivetti: 400 faces of 40 people.")],
    out: str | None = None,
) -> None:
    """Download a public set of faces.

    It writes into the folder NAME, unless --out names another, and prints the manifest's path.
    """
    from distlbp.datasets.olivetti import fetch_olivetti

    with showing_progress():
        print(printable(str(fetch_olivetti(out or name))))
