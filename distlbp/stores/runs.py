"""What lies where in the output folder of a run."""

import json
import os
import re

from pydantic import TypeAdapter

from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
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

#: A label of letters, digits, - and _, or a sweep's variant of one. Windows drops a last dot.
_PLAIN_LABEL = re.compile(r"[^\W_][\w+-]{0,63}(@[\w.,=+-]{1,128}(?<!\.))?")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)
_LONGEST_WORDS = 64


def degraded_mesh(out: Location, degradation: str) -> Location:
    """The store of the meshes of the probes under a degradation, such as ``blur=2``."""
    return out / "degraded.meshes" / degradation / MESH


def folder_name(label: str) -> str:
    """The name of a contender's folder, which any disk takes and no other label has.

    A plain label is its own name. Any other gives its letters and digits, a dot and its hash.

    >>> folder_name("lbp-chi2@radius=1"), folder_name("LPQ (ours)")[:9]
    ('lbp-chi2@radius=1', 'LPQ-ours.')
    """
    is_device = os.name == "nt" and _WINDOWS_DEVICE.fullmatch(label)
    if _PLAIN_LABEL.fullmatch(label) and label.lower() != "previous" and not is_device:
        return label
    words = "-".join(re.findall("[A-Za-z0-9]+", label))[:_LONGEST_WORDS]
    if not words or _WINDOWS_DEVICE.fullmatch(words):
        words += "label"
    return f"{words}.{fingerprint(label)[:8]}"


def fold_folders(out: Location, label: str, folds: int, seed: int | None = None) -> list[Location]:
    """The folder of each of a contender's folds. `seed` is given if the run has several."""
    folder = out / folder_name(label)
    if seed is not None:
        folder = folder / f"seed-{seed}"
    if folds == 1:
        return [folder]
    return [folder / f"fold-{number}" for number in range(1, folds + 1)]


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
