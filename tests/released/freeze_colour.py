"""Write colour.tar.xz: faces of format version 2, with a network's model and its features.

It was run once, and is kept as the record of what the archive holds:
PYTHONPATH=tests python tests/released/freeze_colour.py
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
from networks import save_network

import distlbp
from distlbp.datasets import draw_face
from distlbp.faces import LANDMARK_COLUMNS


def freeze(folder, scratch):
    drawn = [draw_face(subject, 0) for subject in range(2)]
    tints = np.array([[1, 0.8, 0.6], [0.7, 0.8, 1]])[:, None, None]
    pixels = (np.stack([face.image for face in drawn])[..., None] * tints).astype(np.uint8)
    plain = xr.DataArray(pixels, {"subject": ("sample", ["a", "b"])}, ("sample", "y", "x", "rgb"))
    points = np.stack([face.landmarks.ravel() for face in drawn], axis=1)
    landmarks = {
        name: ("sample", each) for name, each in zip(LANDMARK_COLUMNS, points, strict=True)
    }
    stacks = {"aligned": plain.assign_coords(landmarks), "plain": plain[:, ::2, ::2]}
    network = save_network(scratch / "net.onnx")
    for name, stack in stacks.items():
        faces = distlbp.ingest(stack, folder / name / "faces.zarr", colour=True)
        model = distlbp.train(faces, folder / name / "model.zarr", "onnx", {"weights": network})
        distlbp.encode(model, faces, folder / name / "features.zarr")


if __name__ == "__main__":
    archive = Path(__file__).with_name("colour.tar.xz")
    if archive.exists():
        sys.exit(f"{archive} exists, and stands for what users have stored.")
    with tempfile.TemporaryDirectory() as temporary:
        stores = Path(temporary, "stores")
        freeze(stores, Path(temporary))
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", stores)
