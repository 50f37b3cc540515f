"""Write a small store of each kind, from drawn faces, into an archive that is never changed.

Run once for each format version: python tests/released/freeze.py YUNET_WEIGHTS
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd

import distlbp

BOOSTED = {"stumps": 12, "size": (48, 40), "sides": (8, 16), "views": 1, "round_pairs": 1000}
SMALL = {
    "mblbp-boost": BOOSTED,
    "lbp-boost": BOOSTED,
    "lbp-chi2": {"grid": 2},
    "cbp-lpp": {"grid": 2},
    "gabor": {"step": 32},
    "highdim-lbp": {"radii": 2, "cell_sides": 8, "patch_components": 2, "components": 8},
}


def freeze(folder, scratch, weights):
    tested = distlbp.write_drawn_faces(scratch / "tested", subjects=2, images=2, seed=1)
    faces = distlbp.ingest(tested, folder / "faces.zarr")
    trained = distlbp.write_drawn_faces(scratch / "trained", subjects=16, images=4)
    given = distlbp.ingest(trained, scratch / "given.zarr")
    detected = distlbp.ingest(trained, scratch / "detected.zarr", detector=weights)
    models = {method: (given, method) for method in SMALL} | {"refined": (detected, "cbp-lpp")}
    for name, (training, method) in models.items():
        out = folder / name
        model = distlbp.train(training, out / "model.zarr", method, SMALL[method])
        features = distlbp.encode(model, faces, out / "features.zarr", assume_aligned=True)
        distlbp.match(features, features, out / "scores.zarr")
    pairs = pd.DataFrame({"query": faces["path"][:2], "target": faces["path"][1:3]})
    pairs.to_csv(folder / "pairs.csv", index=False)
    distlbp.match(features, features, folder / "pairs.zarr", pairs=folder / "pairs.csv")
    with distlbp.Gallery(folder / "gallery.zarr") as gallery:
        gallery.enroll(faces.isel(sample=[0, 2]), model=folder / "mblbp-boost/model.zarr")
        (folder / "hits.json").write_text(json.dumps(gallery.search(faces).to_json()))
    return faces.attrs["format_version"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        stores = Path(temporary, "stores")
        version = freeze(stores, Path(temporary), sys.argv[1])
        archive = Path(__file__).with_name(f"format-{version}.tar.xz")
        if archive.exists():
            sys.exit(f"{archive} exists, and stands for what users have stored.")
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", stores)
