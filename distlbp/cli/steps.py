"""One command for each stage."""

import json
from typing import Annotated, Any, Literal

import distlbp
from distlbp.cli import options as o
from distlbp.cli.console import printable, showing_progress
from distlbp.cli.session import Cluster
from distlbp.cli.tables import print_results

Faces = Annotated[str, o.argument("FACES", "A faces store.")]
Model = Annotated[str, o.argument("MODEL", "A model store.")]


def ingest(
    cluster: Cluster,
    source: Annotated[str, o.argument("SOURCE", "A folder of faces or a CSV manifest.")],
    faces: Faces,
    pattern: o.Pattern = None,
    detect: o.Detect = False,
    detector: o.Detector = None,
    skip_unreadable: o.SkipUnreadable = False,
    noise: Annotated[float, o.NOISE] = 0.0,
    seed: Annotated[int, o.SEED] = 0,
) -> None:
    """Decode and align images into a faces store."""

    with cluster.session([source], [faces]):
        stored = distlbp.ingest(
            source,
            faces,
            pattern=pattern,
            detect=detect,
            detector=detector,
            skip_unreadable=skip_unreadable,
            noise=noise,
            seed=seed,
        )
    _print_stored(stored, f"{int((stored['failure'] == '').sum()):,} faces")


def train(
    cluster: Cluster,
    faces: Faces,
    model: Model,
    method: Annotated[str, o.option("--method", "NAME", "By default mblbp-boost.")] = "mblbp-boost",
    settings: o.Settings = None,
    where: o.Where = None,
    seed: Annotated[int, o.SEED] = 0,
) -> None:
    """Fit a method; by default to the faces whose split is `train`."""
    from distlbp.experiment.contenders import by_label

    own = by_label([method], o.named_values("--set", settings))[method]
    configured = distlbp.methods.make_method(method, own)
    with cluster.session([faces], [model]):
        stored = distlbp.train(faces, model, configured, where=where, seed=seed)
    _print_stored(stored, f"{configured.name} model")


def encode(
    cluster: Cluster,
    model: Model,
    faces: Faces,
    features: Annotated[str, o.argument("FEATURES", "The features store to write.")],
    where: o.Where = None,
    assume_aligned: o.AssumeAligned = False,
) -> None:
    """Turn faces into features."""

    with cluster.session([model, faces], [features]):
        stored = distlbp.encode(model, faces, features, where=where, assume_aligned=assume_aligned)
    _print_stored(stored, "{:,} × {:,} features".format(*stored["feature"].shape))


def match(
    cluster: Cluster,
    query: Annotated[str, o.argument("QUERY_FEATURES", "The rows of the matrix.")],
    target: Annotated[str, o.argument("TARGET_FEATURES", "Its columns; may be the same store.")],
    scores: Annotated[str, o.argument("SCORES", "The scores store to write.")],
) -> None:
    """Score every query against every target."""

    with cluster.session([query, target], [scores]):
        stored = distlbp.match(query, target, scores)
    _print_stored(stored, "{:,} × {:,} scores".format(*stored["score"].shape))


def evaluate(
    cluster: Cluster,
    scores: Annotated[str, o.argument("SCORES", "A scores store, BEE matrix or bob score file.")],
    out: Annotated[
        str | None, o.option("--out", "DIR", "Write results and a report here, and resume.")
    ] = None,
    masks: o.Masks = None,
    by: o.By = None,
    intervals: Annotated[bool, o.flag("--intervals", "Add confidence intervals.")] = False,
    allow_overlap: o.AllowOverlap = False,
    query_list: Annotated[
        str | None, o.option("--query-list", "FILE", "A BEE matrix's query signature set.")
    ] = None,
    target_list: Annotated[
        str | None, o.option("--target-list", "FILE", "A BEE matrix's target signature set.")
    ] = None,
    seed: Annotated[int, o.SEED] = 0,
    as_json: o.Json = False,
) -> None:
    """Exact error rates under any number of masks."""

    named = o.named_values("--mask", masks)
    with cluster.session([scores], [out] if out else []):
        described = distlbp.evaluate(
            scores,
            named,
            out=out,
            by=by or (),
            intervals=intervals,
            allow_overlap=allow_overlap,
            query_list=query_list,
            target_list=target_list,
            seed=seed,
        )
    if as_json:
        print(json.dumps(described))
    else:
        print_results({"": described})


def export(
    scores: Annotated[str, o.argument("SCORES", "A scores store.")],
    out: Annotated[str, o.argument("FILE", "The file to write.")],
    format: Annotated[
        Literal["bee", "csv", "4col", "5col"],
        o.option("--format", "FORMAT", "bee (the default), or bob's csv, 4col or 5col."),
    ] = "bee",
    masks: o.Masks = None,
) -> None:
    """Write scores as a BEE matrix with its lists and masks, or as a bob score file."""

    with showing_progress():
        files = distlbp.export(scores, out, format, o.named_values("--mask", masks))
    for file in files:
        print(printable(str(file)))


def verify(
    cluster: Cluster,
    model: Model,
    first: Annotated[str, o.argument("A", "A photo.")],
    second: Annotated[str, o.argument("B", "Another.")],
    detect: o.Detect = False,
    detector: o.Detector = None,
    assume_aligned: o.AssumeAligned = False,
    as_json: o.Json = False,
) -> None:
    """Score two photos; higher means more alike. This needs no workers, and starts none."""

    with showing_progress():
        score = distlbp.verify(
            model, first, second, detect=detect, detector=detector, assume_aligned=assume_aligned
        )
    print(json.dumps({"score": score} if as_json else score))


def import_embeddings(
    cluster: Cluster,
    embeddings: Annotated[str, o.argument("EMBEDDINGS", "A .npy file or a Zarr array.")],
    manifest: Annotated[str, o.argument("MANIFEST", "The images, in the order of the rows.")],
    features: Annotated[str, o.argument("FEATURES", "The features store to write.")],
    name: Annotated[
        str | None, o.option("--name", "NAME", "The model. Imports of one name can be compared.")
    ] = None,
    metric: Annotated[
        str, o.option("--metric", "NAME", "cosine (the default), euclidean or inner-product.")
    ] = "cosine",
    largest_norm: Annotated[
        float | None, o.option("--largest-norm", "X", "Refuse rows that are longer than this.")
    ] = None,
) -> None:
    """Turn another model's embeddings into features."""

    with cluster.session([embeddings, manifest], [features]):
        stored = distlbp.import_embeddings(
            embeddings, manifest, features, name=name, metric=metric, largest_norm=largest_norm
        )
    _print_stored(stored, f"{stored.sizes['sample']:,} embeddings")


def _print_stored(stored: Any, contents: str) -> None:
    print(printable(f"{stored.encoding['source']}: {contents}"))
