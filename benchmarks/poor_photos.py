"""What `verify` decides when both photos are poor in the same way.

    python benchmarks/poor_photos.py MANIFEST MODEL... [--images 600] [--far 0.001] [--work DIR]

The manifest gives eyes and a test split, and its photos have one size, as LFW's do. A copy of each
model is calibrated on half of the test subjects. The other half's photos are damaged, with OpenCV
and before they are aligned, so nothing here shares code with the calibration's own damage.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pandas as pd
import xarray as xr

import distlbp
from distlbp.images.mesh import with_meshes
from distlbp.images.quality_range import QualityRange
from distlbp.stages.calibrate import spread_sample, stored_calibration
from distlbp.stages.encode import encode_faces
from distlbp.stages.ingest import as_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import read_rows, table_of

CALIBRATION_IMAGES = 1200
HEADER = [
    "Damage",
    "Strangers accepted: one threshold",
    "No record of quality",
    "`verify`",
    "Pairs decided",
    "Mates accepted",
]


def shrink(photo, _):
    small = cv2.resize(photo, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return cv2.resize(small, photo.shape[::-1], interpolation=cv2.INTER_LINEAR)


def compress(photo, _):
    encoded = cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, 10])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)


def salt_and_pepper(photo, rng):
    return np.where(rng.random(photo.shape) < 0.02, rng.choice([0, 255], photo.shape), photo)


DAMAGES = {
    "None": lambda photo, _: photo,
    "Noise 10": lambda photo, rng: rng.normal(photo, 10),
    "Noise 25": lambda photo, rng: rng.normal(photo, 25),
    "Brightness × 0.1": lambda photo, _: photo * 0.1,
    "Blur 3": lambda photo, _: cv2.GaussianBlur(photo, (0, 0), 3),
    "A quarter of the size": shrink,
    "JPEG 10": compress,
    # No calibration meets these kinds.
    "Motion over 11 pixels": lambda photo, _: cv2.blur(photo, (11, 1)),
    "Salt and pepper, 2%": salt_and_pepper,
    "Brightness × 2": lambda photo, _: photo * 2.0,
    "16 grey levels": lambda photo, _: photo // 16 * 16 + 8,
}


def ingest_damaged(table, damage, place):
    rng = np.random.default_rng(0)
    photos = [damage(cv2.imread(path, cv2.IMREAD_GRAYSCALE), rng) for path in table["path"]]
    pixels = np.rint(photos).clip(0, 255).astype(np.uint8)
    columns = {name: ("sample", table[name].to_numpy()) for name in table.filter(regex="_[xy]$")}
    columns["subject"] = "sample", table["subject"].to_numpy(str)
    distlbp.ingest(xr.DataArray(pixels, columns, ("sample", "y", "x")), place)
    return as_faces(place)


def rates(model, faces, far):
    """The figures of one row of the table, as shares of all impostor pairs or all genuine ones."""
    rows = read_rows(encode_faces(model, faces), "feature")
    scores = model.comparator.compare(rows, model.comparator.prepare(rows))
    table = table_of(faces)
    subjects = pd.factorize(table["subject"])[0]
    is_impostor = subjects[:, None] != subjects
    is_genuine = ~is_impostor & ~np.eye(len(table), dtype=bool)

    calibration = stored_calibration(model)
    unrecorded = replace(calibration, quality=QualityRange.ordinary(), conditions=None)
    thresholds = calibration.thresholds(table, table, far)
    return [
        (scores >= calibration.scale.threshold_at(far))[is_impostor].mean(),
        (scores >= unrecorded.thresholds(table, table, far))[is_impostor].mean(),
        (scores >= thresholds)[is_impostor].mean(),
        np.isfinite(thresholds)[is_impostor | is_genuine].mean(),
        (scores >= thresholds)[is_genuine].mean(),
    ]


def report(arguments, work):
    table = pd.read_csv(arguments.manifest).query("split == 'test'")
    table["path"] = [str(Path(arguments.manifest).parent / path) for path in table["path"]]
    is_calibrating = pd.factorize(table["subject"], sort=True)[0] % 2 == 0
    dev = table[is_calibrating]
    dev = dev.iloc[spread_sample(dev["subject"], CALIBRATION_IMAGES, most_each=5)]
    test = table[~is_calibrating]
    test = test.iloc[spread_sample(test["subject"], arguments.images, most_each=2)]

    for path in arguments.models:
        copy = work / Model.open(path).identity
        if not copy.exists():
            shutil.copytree(path, copy)
        distlbp.calibrate(copy, dev, where="split == 'test'")
        model = Model.open(copy)
        print(f"\n{path}\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
        for number, (name, damage) in enumerate(DAMAGES.items()):
            faces = ingest_damaged(test, damage, work / f"faces-{number}.zarr")
            if model.mesher:
                faces = with_meshes(faces, work / f"mesh-{number}.zarr", model.mesher.weights)
            cells = (f"{100 * share:.2f}" for share in rates(model, faces, arguments.far))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--far", type=float, default=0.001)
    parser.add_argument("--work", help="keep the faces and meshes here, for another run")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        report(arguments, Path(arguments.work or folder))


if __name__ == "__main__":
    main()
