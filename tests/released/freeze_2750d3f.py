"""Write 2750d3f.tar.xz: what that commit stores beyond the kinds in format-1.tar.xz.

It was run once, on that commit, and is kept as the record of what the archive holds.
The face mesh's weights are MediaPipe's, so they are left out, and the tests put them back.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import distlbp

PLUGIN = """\
import numpy as np
import xarray as xr

import distlbp

RING = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1)]


def neighbours(pixels, scale):
    height, width = pixels.shape[1] - 2 * scale, pixels.shape[2] - 2 * scale
    return [pixels[:, y * scale :, x * scale :][:, :height, :width] for y, x in RING]


@distlbp.codes.register("ternary", bins=64)
def ternary(images, scale, threshold=5):
    pixels = images.astype(np.int16)
    centre = pixels[:, scale:-scale, scale:-scale]
    above = [each >= centre + threshold for each in neighbours(pixels, scale)]
    return np.packbits(above, axis=0, bitorder="little")[0]


@distlbp.codes.register("numbered", bins=16, revision=3)
def numbered(images, scale):
    return images[:, scale:-scale, scale:-scale] // 16


@distlbp.comparators.register("intersection")
def intersection(queries, targets):
    return np.minimum(queries[:, None], targets).sum(axis=-1)


@distlbp.methods.register("centred-pixels")
class CentredPixels(distlbp.methods.Method):
    size: tuple[int, int] = (24, 20)

    def learn(self, training):
        pixels = training.compute("pixels", training.map_blocks(self.pixels))
        return xr.Dataset({"mean_face": ("pixel", pixels.mean(axis=0))})

    def extract(self, learnt, faces):
        return self.pixels(faces) - learnt["mean_face"].to_numpy()

    def pixels(self, faces):
        return faces.view(self.size, self.preprocess).reshape(len(faces), -1)
"""

HIGHDIM = {"radii": 2, "cell_sides": 8, "patch_components": 2, "components": 8}
MODELS = {
    "calibrated": ("lbp-chi2", {"grid": 2}),
    "normalised": ("lbp-chi2", {"grid": 2, "normalize": "s"}),
    "adaptive": ("cbp-lpp", {"grid": 2, "normalize": "adaptive-s"}),
    "joint-bayes": ("lbp-chi2", {"grid": 2, "scoring": "joint-bayes", "components": 8}),
    "plugin-code": ("lbp-chi2", {"grid": 2, "code": "ternary", "threshold": 3}),
    "plugin-numbered": ("lbp-chi2", {"grid": 2, "code": "numbered"}),
    "plugin-comparator": ("lbp-chi2", {"grid": 2, "scoring": "intersection"}),
    "plugin-method": ("centred-pixels", {}),
}
RUN = {
    "methods": ["lbp-chi2", "cbp-lpp"],
    "settings": {"grid": 2},
    "fuse": {"both": "lbp-chi2+cbp-lpp"},
    "calibrate": True,
}


def save_json(content, path):
    Path(path).write_text(json.dumps(content))


def write_crops(scratch):
    """Plain crops with few grey levels, in a format that the archive compresses well."""
    drawn = distlbp.write_drawn_faces(scratch / "drawn", subjects=14, images=3)
    faces = distlbp.ingest(drawn, scratch / "drawn.zarr")
    table = pd.DataFrame({name: faces[name].to_numpy() for name in ("subject", "session")})
    table["split"] = np.where(table["subject"] < "s0010", "train", "test")
    table["path"] = [f"{row:02}.pgm" for row in table.index]
    Path("crops").mkdir()
    for path, image in zip(table["path"], faces["image"].to_numpy(), strict=True):
        Image.fromarray(image[32:-32, 32:-32] // 16 * 16).save(f"crops/{path}")
    table.to_csv("crops/manifest.csv", index=False)
    return table


def write_faces_with_copies(table):
    """Two people twice, an exact copy, a larger and compressed copy, and a broken file."""
    Image.open("crops/30.pgm").save("crops/same.png")
    Image.open("crops/33.pgm").resize((140, 180)).save("crops/larger.jpg", quality=85)
    Path("crops/broken.png").write_bytes(b"not a picture")
    listed = table.loc[[30, 31, 30, 31, 33, 34, 33], ["path", "subject", "session"]]
    listed.iloc[[2, 3, 6], 0] = ["same.png", "broken.png", "larger.jpg"]
    listed.to_csv("crops/copies.csv", index=False)
    return distlbp.ingest("crops/copies.csv", "copies.zarr", skip_unreadable=True, chunk_faces=3)


def write_models(scratch, faces):
    training = distlbp.ingest("crops/manifest.csv", scratch / "training.zarr")
    for name, (method, settings) in MODELS.items():
        distlbp.train(training, f"{name}/model.zarr", method, settings, where="subject < 's0006'")
    unseen = "subject >= 's0006' and split == 'train'"
    distlbp.calibrate("calibrated/model.zarr", training, where="split == 'train'")
    members = ["normalised/model.zarr", "joint-bayes/model.zarr"]
    distlbp.fuse(members, training, "fused/model.zarr", where=unseen)
    members = ["plugin-code/model.zarr", "plugin-comparator/model.zarr"]
    distlbp.fuse(members, training, "plugin-fused/model.zarr", where=unseen)
    distlbp.train(training, "frontal-crops/model.zarr", "lbp-chi2", {"grid": 2}, frontalize=True)
    for name in [*MODELS, "fused", "plugin-fused", "frontal-crops"]:
        model = f"{name}/model.zarr"
        features = distlbp.encode(model, faces, f"{name}/features.zarr")
        distlbp.match(features, features, f"{name}/scores.zarr")
        verdict = distlbp.verify(model, "crops/30.pgm", "crops/31.pgm")
        save_json(verdict.to_json(), f"{name}/verdict.json")
    for name in ("normalised", "fused", "plugin-method"):
        with distlbp.Gallery(f"{name}/gallery.zarr") as gallery:
            gallery.enroll(faces.isel(sample=[0, 4]), model=f"{name}/model.zarr")
            found = gallery.search(f"{name}/features.zarr")
            save_json(found.to_json(), f"{name}/hits.json")
    pairs = {"query": ["30.pgm", "30.pgm", "34.pgm"], "target": ["31.pgm", "33.pgm", "33.pgm"]}
    pd.DataFrame(pairs).to_csv("pairs.csv", index=False)
    features = "calibrated/features.zarr"
    distlbp.match(features, features, "pairs.zarr", pairs="pairs.csv")


def write_embeddings(scratch):
    """Forty people twice, which calibrates a gallery at an FPIR of 0.1, and a cohort of twenty."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 16)).repeat(2, axis=0) + rng.normal(0, 0.1, (120, 16))
    table = pd.DataFrame({"path": [f"{row}.jpg" for row in range(120)]})
    table["subject"] = [f"p{row // 2:02}" for row in range(120)]
    table["site"] = ["north", "south"] * 60

    def imported(values, chosen, store, metric="cosine"):
        np.save(scratch / "rows.npy", values[chosen])
        table[chosen].to_csv(scratch / "rows.csv", index=False)
        files = scratch / "rows.npy", scratch / "rows.csv"
        return distlbp.import_embeddings(*files, store, name="net", metric=metric)

    variants = {
        "embeddings": (rows.astype(np.float32), "cosine"),
        "embeddings-offset": (rows + 1e4, "cosine"),  # Scored in float64, less a constant.
        "embeddings-euclidean": (rows, "euclidean"),
    }
    for name, (values, metric) in variants.items():
        imported(values, slice(80), f"{name}/features.zarr", metric)
    cohort = imported(rows.astype(np.float32), slice(80, None), scratch / "cohort.zarr")
    distlbp.normalize("embeddings/features.zarr", cohort, "embeddings-normalised/features.zarr")
    for name in [*variants, "embeddings-normalised"]:
        features = distlbp.open_dataset(f"{name}/features.zarr")
        distlbp.match(features, features, f"{name}/scores.zarr")
        with distlbp.Gallery(f"{name}/gallery.zarr") as gallery:
            gallery.enroll(features.isel(sample=slice(0, 72, 2)))
            save_json(gallery.search(features, fpir=0.1).to_json(), f"{name}/hits.json")


def write_runs(scratch):
    """The folder `run` also holds an earlier run's method, results and model."""
    earlier = {"methods": ["dropped=lbp-chi2", "cbp-lpp"], "settings": {"grid": 1}}
    distlbp.run("crops/manifest.csv", "run", **earlier)
    distlbp.run("crops/manifest.csv", "run", **RUN)
    save_json(RUN, "run.json")
    drawn = distlbp.write_drawn_faces(scratch / "turned", subjects=6, images=2, seed=2)
    for file in (scratch / "turned").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file)) // 32 * 32).save(file)
    settings = HIGHDIM | {"components": 4}
    distlbp.run(drawn, "frontal-run", methods=["highdim-lbp"], settings=settings, frontalize=True)


def without_mesh_weights(member):
    member.uname = member.gname = ""
    return None if member.name.endswith("mesh_weights/c/0") else member


def freeze(scratch, archive):
    (scratch / "stores").mkdir()
    os.chdir(scratch / "stores")
    Path("plugin.py").write_text(PLUGIN)
    distlbp.load_plugin("plugin.py")
    write_models(scratch, write_faces_with_copies(write_crops(scratch)))
    write_embeddings(scratch)
    write_runs(scratch)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=without_mesh_weights)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("2750d3f.tar.xz")
    if target.exists():
        sys.exit(f"{target} exists, and stands for what users have stored.")
    with tempfile.TemporaryDirectory() as temporary:
        freeze(Path(temporary), target)
