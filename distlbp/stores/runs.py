"""What lies where in the output folder of a run."""

import json

from pydantic import TypeAdapter

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.results import Record, Results

RESULTS = "results.json"
REPORT = "report.html"
FACES = "faces.zarr"
MESH = "mesh.zarr"

# In each fold's folder.
MODEL = "model.zarr"
FEATURES = "features.zarr"
SCORES = "scores.zarr"
#: Embeddings as they came, where `FEATURES` holds them normalised.
IMPORTED = "imported.zarr"
FOLD_STORES = (MODEL, IMPORTED, FEATURES, SCORES)
#: The counts of an evaluation, which stay until the results are written.
CHECKPOINTS = ".evaluation"
#: The folder, within a fold's, of the features of its dev faces.
DEV = "dev"
#: The folder, within a fold's, with a folder of features and scores for each degradation.
DEGRADED = "degraded"


def degraded_mesh(out: Location, degradation: str) -> Location:
    """The store of the meshes of the probes under a degradation, such as ``blur=2``."""
    return out / "degraded.meshes" / degradation / MESH


def fold_folders(out: Location, method: str, folds: int) -> list[Location]:
    if folds == 1:
        return [out / method]
    return [out / method / f"fold-{number}" for number in range(1, folds + 1)]


def read_results(folder: PathLike) -> Results:
    """The contents of a run's ``results.json``."""
    location = Location.of(folder) / RESULTS
    try:
        results = json.loads(location.read())
        TypeAdapter(Record).validate_python(results, strict=True)
    except OSError as error:
        raise DistlbpError(
            f"Cannot read {location}: {error.strerror or 'no such file'}. "
            "Give the folder that `distlbp run --out` wrote."
        ) from error
    except ValueError as error:
        raise DistlbpError(
            f"{location} is damaged, or was not written by `distlbp run`. "
            "Run the experiment again; finished work is kept."
        ) from error
    return Results(results)
