"""What lies where in the output folder of a run."""

import json
from typing import Any

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike

RESULTS = "results.json"
REPORT = "report.html"
FACES = "faces.zarr"

#: In each fold's folder. The counts of an evaluation stay until the run's results are written.
MODEL, FEATURES, SCORES, CHECKPOINTS = "model.zarr", "features.zarr", "scores.zarr", ".evaluation"
_PARTS = {"methods", "comparisons", "protocol", "skipped", "audit", "run"}


def fold_folders(out: Location, method: str, folds: int) -> list[Location]:
    if folds == 1:
        return [out / method]
    return [out / method / f"fold-{number}" for number in range(1, folds + 1)]


def read_results(folder: PathLike) -> dict[str, Any]:
    """The contents of a run's ``results.json``."""
    location = Location.of(folder) / RESULTS
    try:
        results = json.loads(location.read())
    except OSError as error:
        raise DistlbpError(
            f"Cannot read {location}: {error.strerror or 'no such file'}. "
            "Give the folder that `distlbp run --out` wrote."
        ) from error
    except ValueError:
        results = None
    if not isinstance(results, dict) or not results.keys() >= _PARTS:
        raise DistlbpError(
            f"{location} is damaged, or was not written by `distlbp run`. "
            "Run the experiment again; finished work is kept."
        )
    return results
