"""Every feature through each interface, on a tiny, a usual and a tenfold set of drawn faces.

A feature is compared with a peer, or else with its floor: the one step that it cannot do without,
on arrays in memory, shared perfectly among the cores. A command's peer and floor also pay for
starting Python and importing the libraries.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import cv2
import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image
from skimage.feature import local_binary_pattern
from sklearn.cluster import AgglomerativeClustering
from sklearn.decomposition import PCA
from sklearn.metrics import roc_curve
from threadpoolctl import threadpool_limits

import distlbp
from benchmarks.common import print_header, print_row, timed
from benchmarks.neural import random_network
from distlbp import estimators
from distlbp.cli import app
from distlbp.faces import FaceBlock
from distlbp.images.detection import Detector
from distlbp.images.mesh import Mesher, mesh_weights
from distlbp.methods import METHODS
from distlbp.stages.model import Model
from distlbp.stores.samples import landmarks_in_box

#: Subjects, and images of each. No test or default has seen the faces of this seed.
SIZES, SEED = {"tiny": (10, 4), "usual": (40, 10), "tenfold": (400, 10)}, 1619
LIBRARIES = "import numba, pandas, xarray, zarr"
#: Speed ratios to reach.
TWICE_THE_PEER = 2
LEVEL_WITH_THE_PEER = 1
NEAR_THE_FLOOR = 0.5
#: Networks, slow peers and floors of training see so many faces, and their time is scaled up.
SAMPLE = 40


@dataclass(frozen=True)
class Reference:
    name: str
    seconds: float
    goal: float


@dataclass(frozen=True)
class Feature:
    """`python` and `command` take a new path for their output."""

    name: str
    reference: Reference
    python: Callable | None = None
    command: Callable | None = None
    estimator: Callable | None = None


def peer(name, function, scale=1):
    return Reference(name, scale * timed(function, 2)[0], TWICE_THE_PEER)


def floor(name, function, scale=1):
    with threadpool_limits(1):
        return Reference(name, scale * timed(function, 2)[0] / os.cpu_count(), NEAR_THE_FLOOR)


class Inputs:
    """One size of faces, and all that the features start from."""

    def __init__(self, bench, size, subjects, images):
        self.bench, self.folder = bench, bench.folder / "features" / size
        shutil.rmtree(self.folder, ignore_errors=True)
        drawn = self.folder / "drawn"
        self.manifest = distlbp.write_drawn_faces(
            drawn, subjects=subjects, images=images, seed=SEED
        )
        self.table = pd.read_csv(self.manifest.url)
        self.files = [drawn / path for path in self.table["path"]]
        self.faces = self.folder / "faces.zarr"
        self.stack = distlbp.ingest(self.manifest, self.faces)["image"].to_numpy()
        self.block = FaceBlock(self.stack, landmarks_in_box(distlbp.open_dataset(self.faces)))
        self.boxes = np.ascontiguousarray(self.stack[:, 32:-32, 32:-32])
        self.subjects = pd.factorize(self.table["subject"])[0]
        self.share = len(self.stack) / len(self.stack[:SAMPLE])
        self.model, self.features = cache(self._model), cache(self._features)

    def settings(self, method):
        """The boosters' whole training has a benchmark of its own."""
        return {"stumps": self.bench.size(120, 6)} if "boost" in method else {}

    def _model(self, method):
        path = self.folder / f"{method}-model.zarr"
        distlbp.train(self.faces, path, method, self.settings(method))
        return path

    def _features(self, method):
        path = self.folder / f"{method}-features.zarr"
        distlbp.encode(self.model(method), self.faces, path)
        return path


def of_pictures(d):
    decoding = floor("decoding", lambda: [np.asarray(Image.open(path)) for path in d.files])
    yield Feature(
        "ingest",
        decoding,
        partial(distlbp.ingest, d.manifest),
        lambda out: ["ingest", d.manifest, out],
    )
    yield Feature(
        "audit", decoding, lambda _: distlbp.audit(d.manifest), lambda _: ["audit", d.manifest]
    )
    yield Feature(
        "ingest in colour",
        floor("decoding", lambda: [np.asarray(Image.open(p).convert("RGB")) for p in d.files]),
        partial(distlbp.ingest, d.manifest, colour=True),
        lambda out: ["ingest", d.manifest, out, "--colour"],
    )
    yield Feature(
        "degrade",
        floor("OpenCV's blur", lambda: [cv2.GaussianBlur(face, (0, 0), 2) for face in d.stack]),
        lambda _: distlbp.degrade(d.faces, blur=2).compute(),
    )
    stack = xr.DataArray(d.boxes, {"subject": ("sample", d.table["subject"])}, ("sample", "y", "x"))
    copying = floor("writing it", lambda: np.save(d.folder / "stack.npy", d.boxes))
    yield Feature("ingest a stack", copying, partial(distlbp.ingest, stack))


def of_neural_models(d):
    """With a small network, so that the work around it shows."""
    import onnxruntime

    turn = cv2.getRotationMatrix2D((56, 56), 5, 0.9)

    def crops():
        return [cv2.warpAffine(cv2.imread(str(path)), turn, (112, 112)) for path in d.files]

    yield Feature("crops", floor("OpenCV", crops), lambda _: distlbp.crops(d.manifest).to_numpy())
    yield Feature(
        "crops to files",
        floor("OpenCV", lambda: [cv2.imencode(".png", crop) for crop in crops()]),
        command=lambda out: ["crops", d.manifest, out],
    )
    network = random_network(d.folder / "network.onnx", 112, 16)
    model = d.folder / "onnx-model.zarr"
    distlbp.train(d.table[:4].assign(path=d.files[:4]), model, "onnx", {"weights": network})
    session = onnxruntime.InferenceSession(network)

    def embed():
        planes = (crop.transpose(2, 0, 1)[None].astype(np.float32) for crop in crops())
        return [session.run(None, {"x0": each}) for each in planes]

    yield Feature(
        "encode onnx",
        Reference("OpenCV and ONNX Runtime", timed(embed)[0], LEVEL_WITH_THE_PEER),
        partial(distlbp.encode, model, d.manifest),
        lambda out: ["encode", model, d.manifest, out],
    )


def of_networks(d):
    """Only on the smaller sets: the networks are nearly all of the time."""
    if len(d.files) > 1000:
        return
    try:
        mesher = Mesher(mesh_weights())
        yield Feature(
            "train, frontalised",
            floor("the mesh", lambda: mesher.meshes(d.stack[:SAMPLE]), d.share / 2),
            lambda out: distlbp.train(d.faces, out, "cbp-lpp", frontalize=True),
            lambda out: ["train", d.faces, out, "--method", "cbp-lpp", "--frontalize"],
        )
        detector, folder = Detector.load(d.bench.detector), d.files[0].parents[1]
    except distlbp.DistlbpError as error:
        print_row("A network was not timed", error)
        return
    photos = [np.asarray(Image.open(path)) for path in d.files[:SAMPLE]]
    found = partial(_faces_or_none, detector)
    options = {"detect": True, "detector": d.bench.detector, "skip_unreadable": True}
    flags = [
        "--detect",
        "--skip-unreadable",
        *["--detector", d.bench.detector] * bool(d.bench.detector),
    ]
    yield Feature(
        "ingest, detecting",
        floor("the detector", lambda: list(map(found, photos)), d.share),
        partial(distlbp.ingest, folder, **options),
        lambda out: ["ingest", folder, out, *flags],
    )


def _faces_or_none(detector, photo):
    try:
        return detector.faces(photo)
    except distlbp.DistlbpError:
        return None


def of_codes(d):
    few = d.boxes[:SAMPLE]
    coding = peer("scikit-image", lambda: [local_binary_pattern(i, 8, 2) for i in few], d.share)
    for code, scale in {"mblbp": 9, "lbp": 2, "cbp": 2}.items():
        yield Feature(
            f"codes.{code}",
            coding,
            lambda _, c=code, s=scale: distlbp.codes.apply(c, d.boxes, scale=s),
        )
    for name in "LbpHistograms", "MbLbpHistograms", "CbpHistograms", "GaborMagnitudes":
        transformer = getattr(estimators, name)()
        yield Feature(name, coding, estimator=partial(transformer.fit_transform, d.boxes))
    rows = estimators.CbpHistograms().fit_transform(d.boxes)
    lpp = estimators.LocalityPreservingProjection()
    pca = PCA(min(lpp.pca_components, len(rows)))
    yield Feature(
        "LocalityPreservingProjection",
        Reference("scikit-learn's PCA", timed(lambda: pca.fit_transform(rows))[0], NEAR_THE_FLOOR),
        estimator=lambda: lpp.fit_transform(rows, d.subjects),
    )


def of_methods(d):
    methods = [name for name in METHODS.built_in if name != "onnx"]  # It has no kernels of ours.
    for method in d.bench.size(methods, ["lbp-chi2"]):
        yield from _of_method(d, method)


def _of_method(d, method):
    path, features, settings = d.model(method), d.features(method), d.settings(method)
    model, trains = Model.open(path), (d.table["split"] == "train").to_numpy()
    few = FaceBlock(d.block.images[:256], d.block.landmarks[:256])
    encoding = floor("its kernels", lambda: model.encode(few), len(d.stack) / len(few.images))
    classifier = estimators.FaceClassifier(method, settings)
    if model.method.learns:
        # No peer trains these methods, and their true floor is higher than one encoding.
        yield Feature(
            f"train {method}",
            Reference("20 encodings", 20 * trains.mean() * encoding.seconds, NEAR_THE_FLOOR),
            lambda out: distlbp.train(d.faces, out, method, settings),
            lambda out: [
                *("train", d.faces, out, "--method", method),
                *(f"--set={key}={value}" for key, value in settings.items()),
            ],
            partial(classifier.fit, d.boxes[trains], d.subjects[trains]),
        )
    else:
        classifier.fit(d.boxes[trains], d.subjects[trains])
    yield Feature(
        f"encode {method}",
        encoding,
        partial(distlbp.encode, path, d.faces),
        lambda out: ["encode", path, d.faces, out],
    )
    rows = distlbp.open_dataset(features)["feature"][:1024].to_numpy()
    comparator = model.comparator
    # One half of a matrix of a set against itself mirrors the other.
    share = (len(d.stack) / len(rows)) ** 2 / 2
    matching = floor(
        "its kernel", lambda: comparator.compare(rows, comparator.prepare(rows)), share
    )
    yield Feature(
        f"match {method}",
        matching,
        partial(distlbp.match, features, features),
        lambda out: ["match", features, features, out],
    )
    both = Reference("its kernels", encoding.seconds + matching.seconds, NEAR_THE_FLOOR)
    yield Feature(f"predict {method}", both, estimator=partial(classifier.predict, d.boxes))


def of_scores(d):
    features, scores = d.features("lbp-chi2"), d.folder / "scores.zarr"
    matrix = distlbp.match(features, features, scores)["score"].compute()
    pairs = np.triu_indices(len(matrix), 1)
    labels, values = d.subjects[pairs[0]] == d.subjects[pairs[1]], matrix.to_numpy()[pairs]
    sorting = peer("roc_curve", lambda: roc_curve(labels, values))
    for name, options, flags in [
        ("evaluate", {}, []),
        ("evaluate with intervals", {"intervals": True}, ["--intervals"]),
        ("evaluate by groups", {"by": ["lighting"]}, ["--by", "lighting"]),
    ]:
        yield Feature(
            name,
            sorting,
            lambda _, options=options: distlbp.evaluate(scores, **options),
            lambda _, flags=flags: ["evaluate", scores, *flags],
        )
    yield Feature("evaluate an array", sorting, lambda _: distlbp.evaluate(matrix))
    yield Feature(
        "evaluate to a report",
        sorting,
        lambda out: distlbp.evaluate(scores, out=out),
        lambda out: ["evaluate", scores, "--out", out],
    )
    yield Feature(
        "export",
        floor("writing it", lambda: np.save(d.folder / "matrix.npy", matrix)),
        partial(distlbp.export, scores),
        lambda out: ["export", scores, out],
    )


def of_embeddings(d):
    rng, file, listed = np.random.default_rng(SEED), d.folder / "rows.npy", d.folder / "pairs.csv"
    rows = rng.normal(size=(len(d.table), 512)).astype(np.float32)
    np.save(file, rows)
    features, paths = d.folder / "imported.zarr", d.table["path"].to_numpy()
    distlbp.import_embeddings(file, d.manifest, features)
    yield Feature(
        "import",
        floor("reading both", lambda: (np.load(file), pd.read_csv(d.manifest.url))),
        partial(distlbp.import_embeddings, file, d.manifest),
        lambda out: ["import", file, d.manifest, out],
    )
    product = floor("NumPy's product", lambda: rows @ rows.copy().T)
    yield Feature(
        "similarity", product, lambda _: distlbp.similarity(features, features).to_numpy()
    )
    yield Feature(
        "normalize",
        product,
        partial(distlbp.normalize, features, features),
        lambda out: ["normalize", features, features, out],
    )
    a, b = rng.integers(len(rows), size=(2, 15 * len(rows)))
    pd.DataFrame({"a": paths[a], "b": paths[b]})[a != b].drop_duplicates().to_csv(
        listed, index=False, header=False
    )
    yield Feature(
        "match listed pairs",
        peer("pandas and NumPy", lambda: (pd.read_csv(listed), (rows[a] * rows[b]).sum(axis=1))),
        lambda out: distlbp.match(features, features, out, pairs=listed),
        lambda out: ["match", features, features, out, "--pairs", listed],
    )


def of_galleries(d):
    model, place = d.model("lbp-chi2"), d.folder / "gallery.zarr"
    gallery, recognizer = distlbp.Gallery(place), cv2.face.LBPHFaceRecognizer_create()
    gallery.enroll(d.faces, model=model)
    few = list(d.boxes[:400]), d.subjects[:400]
    yield Feature(
        "gallery enroll",
        peer("OpenCV's LBPH", lambda: recognizer.train(*few), len(d.boxes) / len(few[0])),
        lambda out: distlbp.Gallery(out).enroll(d.faces, model=model),
        lambda out: ["gallery", "enroll", out, d.faces, "--model", model],
    )
    one = peer("OpenCV's LBPH", lambda: recognizer.predict(d.boxes[0]), len(d.boxes) / len(few[0]))
    probe = d.files[0].parents[2] / "probe.csv"
    d.table[:1].to_csv(probe, index=False)
    for name, source, times in [("one face", probe, 1), ("all faces", d.faces, len(d.boxes))]:
        yield Feature(
            f"gallery search, {name}",
            Reference(one.name, one.seconds * times, one.goal),
            lambda _, source=source: gallery.search(source),
            lambda _, source=source: ["gallery", "search", place, source, "--json"],
        )
    yield Feature(
        "gallery search, pixels", one, lambda _: gallery.search(d.boxes[0], assume_aligned=True)
    )
    yield Feature(
        "gallery search, filtered",
        one,
        lambda _: gallery.search(probe, among="split == 'test'"),
        lambda _: ["gallery", "search", place, probe, "--among", "split == 'test'", "--json"],
    )
    yield Feature(
        "gallery check",
        floor("reading it", lambda: [f.read_bytes() for f in place.rglob("*") if f.is_file()]),
        lambda _: gallery.check(),
        lambda _: ["gallery", "check", place],
    )
    gallery.close()
    pair = cv2.face.LBPHFaceRecognizer_create()

    def compare_two():
        first, second = (cv2.imread(str(path), 0) for path in d.files[:2])
        pair.train([first], np.zeros(1, int))
        pair.predict(second)

    yield Feature(
        "verify",
        peer("OpenCV's LBPH", compare_two),
        lambda _: distlbp.verify(model, *d.files[:2], assume_aligned=True),
        lambda _: ["verify", model, *d.files[:2], "--assume-aligned"],
    )


def of_unlabelled_embeddings(d):
    random = np.random.default_rng(SEED)
    rows = random.standard_normal((d.subjects.max() + 1, 512), np.float32)[d.subjects]
    rows += random.standard_normal(rows.shape, np.float32)
    features = d.folder / "people.zarr"
    distlbp.import_embeddings(rows, d.manifest, features)
    clustering = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=0.75
    )
    yield Feature(
        "group",
        peer("scikit-learn's clustering", lambda: clustering.fit(rows)),
        lambda _: distlbp.group(features),
        lambda _: ["group", features],
    )
    place = d.folder / "vectors.zarr"
    gallery = distlbp.Gallery(place)
    gallery.enroll(features)
    yield Feature(
        "gallery duplicates",
        floor("NumPy's product", lambda: rows @ rows.copy().T),
        lambda _: gallery.duplicates(threshold=0.3),
        lambda _: ["gallery", "duplicates", place, "--threshold=0.3"],
    )
    yield Feature(
        "gallery search, a vector",
        floor("NumPy's product", lambda: rows @ rows[0]),
        lambda _: gallery.search(rows[0], threshold=0.3),
    )
    paths = iter(d.table["path"])
    yield Feature(
        "gallery remove, one image",
        floor("writing the rest", lambda: np.save(d.folder / "rest.npy", rows[1:])),
        lambda _: gallery.remove(paths=[next(paths)]),
        lambda _: ["gallery", "remove", place, "--path", next(paths)],
    )
    gallery.close()


def of_runs(d):
    def steps(out):
        distlbp.ingest(d.manifest, out / "faces.zarr")
        tested = "split == 'test'"
        rows = distlbp.encode(
            d.model("lbp-chi2"), out / "faces.zarr", out / "rows.zarr", where=tested
        )
        distlbp.evaluate(distlbp.match(rows, rows, out / "scores.zarr"), out=out / "report")

    plain = Reference("its steps", timed(lambda: steps(d.folder / "steps"))[0], NEAR_THE_FLOOR)
    folds = {"protocol": "kfold", "folds": 5}
    for name, times, options, flags in [
        ("run", 1, {}, []),
        ("run, five folds", 5, folds, ["--protocol=kfold", "--folds=5"]),
        ("run, a sweep", 3, {"sweeps": {"radius": [1, 2, 3]}}, ["--sweep=radius=1;2;3"]),
        ("run, degraded", 3, {"degrade": {"blur": [1, 2]}}, ["--degrade=blur=1;2"]),
    ]:
        yield Feature(
            name,
            Reference(plain.name, plain.seconds * times, plain.goal),
            partial(distlbp.run, d.manifest, methods=["lbp-chi2"], **options),
            lambda out, f=flags: ["run", d.manifest, "--out", out, "--method=lbp-chi2", *f],
        )
    yield Feature(
        "run --dry-run",
        Reference("the steps that it plans", plain.seconds, LEVEL_WITH_THE_PEER),
        partial(distlbp.estimate, d.manifest, methods=["lbp-chi2"]),
        lambda out: ["run", d.manifest, "--out", out, "--method=lbp-chi2", "--dry-run"],
    )
    finished = d.folder / "finished"
    distlbp.run(d.manifest, finished, methods=["lbp-chi2"])
    yield Feature(
        "status",
        floor("reading the results", (finished / "results.json").read_text),
        lambda _: distlbp.status(finished),
        lambda _: ["status", finished],
    )


FAMILIES = (
    of_pictures,
    of_neural_models,
    of_networks,
    of_codes,
    of_methods,
    of_scores,
    of_embeddings,
    of_galleries,
    of_unlabelled_embeddings,
    of_runs,
)


def measure(bench):
    start_up = min(bench.ours.python("-c", LIBRARIES).seconds for _ in range(3))
    sizes = bench.size(SIZES, {"toy": (6, 3)})
    found = {}
    for position, (size, shape) in enumerate(sizes.items()):
        inputs = Inputs(bench, size, *shape)
        outputs = (inputs.folder / f"output-{number}" for number in count())
        for feature in (each for family in FAMILIES for each in family(inputs)):
            # The first size has every kernel compiled and loaded by a call that is not counted.
            times = _times(
                bench, feature, outputs, repeats=1 + (position == 0 and not bench.is_toy)
            )
            for interface, seconds in times.items():
                its = feature.reference.seconds + start_up * (interface == "command")
                # Beside the start-up that both pay, a peer is no more than a floor.
                goal = NEAR_THE_FLOOR if interface == "command" else feature.reference.goal
                work = f"{feature.name}, {interface}, {size}"
                bench.gap(work, seconds, feature.reference.name, its, goal)
                row = found.setdefault((feature.name, interface, feature.reference.name), {})
                row[size] = f"{seconds:.3g} s, {its / seconds:.2g}×"
        shutil.rmtree(inputs.folder)
    print_header("Feature", "Interface", "Against", *map(str.capitalize, sizes))
    for names, row in found.items():
        print_row(*names, *(row.get(size, "") for size in sizes))


def _times(bench, feature, outputs, repeats):
    times = {}
    if feature.python:
        times["Python"] = timed(lambda: feature.python(next(outputs)), repeats)[0]
    if feature.estimator:
        times["estimator"] = timed(feature.estimator, repeats)[0]
    if feature.command and bench.is_toy:  # Starting Python would take most of a toy run.
        app(list(map(str, feature.command(next(outputs)))), standalone_mode=False)
    elif feature.command:
        times["command"] = bench.ours.command(*feature.command(next(outputs))).seconds
    return times
