"""One command for each stage."""

import json
import sys
from typing import Annotated, Any

import typer

import distlbp
from distlbp.cli.console import print_results, printable, showing_progress
from distlbp.cli.options import argument, command, shared_options, with_flags
from distlbp.cli.session import Cluster
from distlbp.experiment.settings import Option
from distlbp.runtime.progress import as_step

Faces = Annotated[str, argument("FACES", "A faces store, or anything that ingest takes.")]
Model = Annotated[str, argument("MODEL", "A model store.")]
Features = Annotated[str, argument("FEATURES", "The features store to write.")]

_FAR = Option("--far RATE", "The false accept rate at which to decide; by default 0.001.")
_EXPORTED_MASKS = Option(
    "--mask NAME=RULE_OR_FILE",
    "Also write this mask. A bob score file holds just the pairs that it selects.",
    dict,
)

app = typer.Typer()


@command(app, "pattern detect detector skip_unreadable colour noise seed")
def ingest(
    cluster: Cluster,
    source: Annotated[
        str, argument("SOURCE", "A folder of faces, a manifest, an archive or a Zarr stack.")
    ],
    faces: Annotated[str, argument("FACES", "The faces store to write.")],
    **options: Any,
) -> None:
    """Decode and align images into a faces store."""
    with cluster.session([source], [faces]), as_step("ingest"):
        stored = distlbp.ingest(source, faces, **options)
    failed = int((stored["failure"].to_numpy() != "").sum())
    _print_stored(stored, f"{stored.sizes['sample'] - failed:,} faces", failed)


@command(app, "size where")
def crops(
    cluster: Cluster,
    faces: Faces,
    folder: Annotated[str, argument("FOLDER", "A new folder for the images and their manifest.")],
    **options: Any,
) -> None:
    """Write aligned faces as image files for a neural model.

    They are aligned to the ArcFace template, and come with a manifest.
    """
    from distlbp.stages.crops import write_crops

    with cluster.session([faces], [folder]):
        manifest = write_crops(faces, folder, **options)
    print(printable(str(manifest)))


@command(app, "method settings where seed frontalize mesh calibrate")
def train(
    cluster: Cluster,
    faces: Faces,
    model: Annotated[str, argument("MODEL", "The model store to write.")],
    **options: Any,
) -> None:
    """Train a method, and store the model.

    By default it takes the faces whose split is train, or all if there is no split column.
    """
    from distlbp.experiment.contenders import settings_by_label

    name = options.pop("method", "mblbp-boost")
    settings = settings_by_label([name], options.pop("settings", {}))[name]
    method = distlbp.methods.make_method(name, settings)
    with cluster.session([faces], [model]), as_step(f"train {method.name}"):
        stored = distlbp.train(faces, model, method, **options)
    _print_stored(stored, f"{method.name} model")


@command(app, "where detect detector assume_aligned")
def calibrate(cluster: Cluster, model: Model, faces: Faces, **options: Any) -> None:
    """Set a model's thresholds and likelihood ratios.

    The verify command needs them to decide. People whom the model was trained on are left out.
    """
    with cluster.session([model, faces]), as_step("calibrate"):
        found = distlbp.calibrate(model, faces, **options)
    counts = f"{found['genuine']:,} genuine and {found['impostor']:,} impostor scores"
    print(printable(f"{model}: calibrated on {counts}"))


@command(app, "where assume_aligned")
def fuse(
    cluster: Cluster,
    models: Annotated[list[str], argument("MODEL...", "Two or more model stores.")],
    faces: Annotated[
        str, argument("FACES", "Faces of other people than the models were trained on.")
    ],
    fused: Annotated[str, argument("FUSED", "The model store to write.")],
    **options: Any,
) -> None:
    """Combine models into one, by a weighted sum of their scores."""
    with cluster.session([*models, faces], [fused]):
        stored = distlbp.fuse(models, faces, fused, **options)
    _print_stored(stored, "fusion with the shares {shares}".format(**stored.attrs["parameters"]))


@command(app, "where assume_aligned")
def encode(
    cluster: Cluster, model: Model, faces: Faces, features: Features, **options: Any
) -> None:
    """Turn faces into features."""
    with cluster.session([model, faces], [features]):
        stored = distlbp.encode(model, faces, features, **options)
    contents = "{:,} × {:,} features".format(*stored["feature"].shape)
    _print_stored(stored, contents, _count_failed(stored, "sample"))


@command(app, "kind")
def normalize(
    cluster: Cluster,
    features: Annotated[str, argument("FEATURES", "The features store to normalise.")],
    cohort: Annotated[str, argument("COHORT", "Features of the same model and other people.")],
    normalized: Annotated[str, argument("NORMALIZED", "The features store to write.")],
    **options: Any,
) -> None:
    """Write features whose scores are normalised by a cohort."""
    with cluster.session([features, cohort], [normalized]):
        stored = distlbp.normalize(features, cohort, normalized, **options)
    _print_stored(
        stored, f"{stored.sizes['sample']:,} normalised rows", _count_failed(stored, "sample")
    )


@command(app, "pairs pooling")
def match(
    cluster: Cluster,
    query: Annotated[str, argument("QUERY_FEATURES", "The features of the queries, or probes.")],
    target: Annotated[
        str, argument("TARGET_FEATURES", "The features of the targets. They may be the same store.")
    ],
    scores: Annotated[str, argument("SCORES", "The scores store to write.")],
    **options: Any,
) -> None:
    """Score every query against every target, or listed pairs."""
    from distlbp.formats.pairs import PairList

    if "pairs" in options:  # Before a cluster starts.
        options["pairs"] = PairList.read(options["pairs"])
    with cluster.session([query, target], [scores]):
        stored = distlbp.match(query, target, scores, **options)
    shape = " × ".join(f"{length:,}" for length in stored["score"].shape)
    _print_stored(stored, f"{shape} scores", _count_failed(stored, "query", "target"))


@command(
    app,
    """out masks by intervals allow_overlap query_list target_list impostors score_column distances
    label_column key seed dev dev_impostors dev_key threshold far llr quality gallery_sizes
    as_json""",
)
def evaluate(
    cluster: Cluster,
    scores: Annotated[str, argument("SCORES", "A scores store, BEE matrix or table of scores.")],
    out: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Compute exact error rates from scores.

    With --out, it also writes a report, and can resume after an interruption.
    """
    from distlbp.evaluation import check_mask_forms

    check_mask_forms(options.get("masks", {}))  # Before a cluster starts.
    with cluster.session([scores], [out] if out else []):
        figures = distlbp.evaluate(scores, out=out, **options)
    if as_json:
        print(json.dumps(figures))
    else:
        print_results(figures, out)


@command(app, shared_options("format") | {"masks": _EXPORTED_MASKS})
def export(
    scores: Annotated[str, argument("SCORES", "A scores store.")],
    out: Annotated[str, argument("FILE", "The file to write.")],
    **options: Any,
) -> None:
    """Write scores as a BEE matrix or a bob score file.

    A BEE matrix comes with its signature sets and masks. No existing file is replaced.
    """
    with showing_progress():
        files = distlbp.export(scores, out, **options)
    for file in files:
        print(printable(str(file)))


@command(app, {"far": _FAR} | shared_options("detect detector assume_aligned as_json"))
def verify(
    cluster: Cluster,
    model: Model,
    first: Annotated[str, argument("A", "A photo.")],
    second: Annotated[str, argument("B", "The photo to compare it with.")],
    as_json: bool = False,
    **options: Any,
) -> None:
    """Say whether two photos show the same person.

    It prints their score. A calibrated model also gives a likelihood ratio and a decision.
    No workers are started.
    """
    with showing_progress():
        verdict = distlbp.verify(model, first, second, **options)
    print(json.dumps(verdict.to_json() if as_json else verdict), flush=True)
    if not as_json:  # Unless a decision is asked for, scripts read the score alone.
        stream = sys.stdout if "far" in options else sys.stderr
        print(*map(with_flags, verdict.sentences()), sep="\n", file=stream)


@command(app, "name metric largest_norm", name="import")
def import_embeddings(
    cluster: Cluster,
    embeddings: Annotated[
        str, argument("EMBEDDINGS", "A .npy, .npz or .mat file, a table or a Zarr array.")
    ],
    manifest: Annotated[str, argument("MANIFEST", "The images, in the order of the rows.")],
    features: Features,
    **options: Any,
) -> None:
    """Turn another model's embeddings into features."""
    with cluster.session([embeddings, manifest], [features]):
        stored = distlbp.import_embeddings(embeddings, manifest, features, **options)
    _print_stored(stored, f"{stored.sizes['sample']:,} embeddings")


def _count_failed(stored: Any, *dimensions: str) -> int:
    """The images that could not be used, and so are missing from these dimensions."""
    from distlbp.stores.samples import failed_samples

    return len({path for each in dimensions for path in failed_samples(stored, each)["path"]})


def _print_stored(stored: Any, contents: str, failed: int = 0) -> None:
    failures = f"; images that could not be used: {failed:,}" if failed else ""
    print(printable(f"{stored.encoding['source']}: {contents}{failures}"))
