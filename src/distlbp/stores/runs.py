"""What lies where in the output folder of a run."""

from distlbp.locations import Location

RESULTS = "results.json"
REPORT = "report.html"
FACES = "faces.zarr"

#: In each fold's folder. The counts of an evaluation stay until the run's results are written.
MODEL, FEATURES, SCORES, CHECKPOINTS = "model.zarr", "features.zarr", "scores.zarr", ".evaluation"


def fold_folders(out: Location, method: str, folds: int) -> list[Location]:
    if folds == 1:
        return [out / method]
    return [out / method / f"fold-{number}" for number in range(1, folds + 1)]
