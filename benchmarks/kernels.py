"""Codes and comparators against their peers and the hardware, on one core each.

Matching with `lbp-boost` is timed against the release, on all cores.
"""

import json
import shutil
from typing import NamedTuple

import cv2
import faiss
import numpy as np
from skimage.feature import local_binary_pattern

import distlbp
from benchmarks import limits
from benchmarks.common import NO_SLOWER, print_header, print_row, timed
from benchmarks.gallery import features, real_features, stump_model
from distlbp.faces import FACE_BOX, FaceBlock, unknown_landmarks
from distlbp.kernels.histograms import region_histograms
from distlbp.kernels.patterns import UNIFORM_BINS, lbp_codes, mblbp_codes, uniform_table
from distlbp.kernels.stump_sum import STAGE_STUMPS, weighted_sum_circuit
from distlbp.kernels.window_stumps import BINS, WindowStumpSum
from distlbp.stores.samples import read_rows, select

SCALES = (3, 9, 15, 21, 27, 33)
#: `lbp-boost` has so many stumps, on about so many windows. It matches LFW in tiles of this side.
STUMPS, WINDOWS, WINDOW_TILE = 3072, 1300, 742
MATCH = """
import hashlib, json, sys, time, distlbp
features, scores, tile = distlbp.open_dataset(sys.argv[1]), sys.argv[2], int(sys.argv[3])
few = features.isel(sample=slice(128))
distlbp.match(few, few, f"{scores}/warm-up")
start = time.perf_counter()
matrix = distlbp.match(features, features, f"{scores}/all", tile=tile)
seconds = time.perf_counter() - start
print(json.dumps([seconds, hashlib.sha256(matrix["score"].values.tobytes()).hexdigest()]))
"""


class Row(NamedTuple):
    """Rates are units of work in a second. `goal` is the ratio to reach, if there is one."""

    work: str
    units: int
    rate: float
    peer: str
    peer_rate: float
    step: str
    limit: float
    goal: float | None = None


def mblbp(bench, images):
    ours, coded = timed(lambda: mblbp_codes(images, SCALES), 20)
    theirs, _ = timed(lambda: [local_binary_pattern(image, 8, 1) for image in images[:32]], 3)
    units = sum(codes.size for codes in coded)
    peer = "scikit-image `local_binary_pattern`", images[:32].size / theirs
    limit = "Eight 16-bit comparisons", limits.compared_pixels(bench) / 8
    return Row("MB-LBP codes, per coded pixel and scale", units, units / ours, *peer, *limit)


def uniform_histograms(bench, images):
    def train():
        cv2.face.LBPHFaceRecognizer.create(2, 8, 7, 7).train(list(images), np.arange(len(images)))

    ours, _ = timed(lambda: region_histograms(lbp_codes(images, 2), (7, 7), uniform_table()), 20)
    peer = "OpenCV LBPH `train`", images.size / timed(train, 3)[0]
    limit = "Raising a counter", limits.increments(bench) * images.size / images[:, 4:, 4:].size
    work = "Uniform LBP(8,2) and 7×7 histograms, per pixel"
    return Row(work, images.size, images.size / ours, *peer, *limit)


def stump_tile(bench, rows, comparator):
    queries, targets = np.split(rows, 2)
    ours, _ = timed(lambda: comparator.compare(queries, comparator.prepare(targets)), 10)
    a, b, times = queries.astype(np.float32), targets[:512].astype(np.float32), []
    # FAISS is quicker on blocks that stay in cache, so it gets its best block size.
    for step in (16, 32, 64, 256):

        def distances(step=step):
            blocks = (b[start : start + step] for start in range(0, len(b), step))
            return [faiss.pairwise_distances(a, block, faiss.METRIC_L1) for block in blocks]

        times.append(timed(distances, 2)[0])
    units, stumps = len(queries) * targets.size, rows.shape[1]
    adders = len(
        weighted_sum_circuit(sorted(abs(comparator.weights).tolist()), STAGE_STUMPS).adders
    )
    peer = "FAISS `pairwise_distances`, L1", len(a) * b.size / min(times)
    limit = f"{adders / stumps:.1f} full adders", limits.added_bits(bench) * stumps / adders
    work = f"Stump tile, {len(queries):,}² × {stumps:,}, per feature"
    return Row(work, units, units / ours, *peer, *limit, goal=7)


def chi_square_tile(bench, rows, comparator):
    queries, targets = np.split(rows, 2)
    ours, scores = timed(lambda: comparator.compare(queries, comparator.prepare(targets)), 5)
    a, b = (list((side[:96] * comparator.weights).astype("f")) for side in (queries, targets))
    theirs, doubled = timed(
        lambda: [[cv2.compareHist(x, y, cv2.HISTCMP_CHISQR_ALT) for y in b] for x in a], 5
    )
    np.testing.assert_allclose(-2 * scores[:96, :96], doubled, rtol=1e-5)
    units, bins = len(queries) * targets.size, rows.shape[1]
    peer = "OpenCV `compareHist`", len(a) * len(b) * bins / theirs
    limit = "Loading and adding four bytes for two bins", limits.added_bytes(bench) / 2
    work = f"Chi-square tile, {len(queries):,}² × {bins:,}, per bin"
    return Row(work, units, units / ours, *peer, *limit, goal=18)


def window_model(bench, count):
    """Rows and a comparator of the size of `lbp-boost`'s, from a few stumps and copies of them."""
    settings = bench.size(
        {"stumps": 192}, {"stumps": 4, "screen_pairs": 50, "strips": 1, "bands": 1}
    )
    faces = select(bench.faces, np.flatnonzero(bench.faces["split"] == "train")[:2000])
    model = distlbp.train(faces, bench.folder / "few-windows.zarr", "lbp-boost", settings)
    rows, learnt = real_features(bench, model, count)
    windows, stumps = bench.size((WINDOWS, STUMPS), (8, 16))
    histograms = rows.reshape(count, -1, BINS)
    known, chosen = histograms.shape[1], np.arange(stumps) % len(learnt.windows)
    copies = -(-windows // known)
    copy = np.arange(stumps) // len(learnt.windows) % copies
    parts = learnt.windows[chosen] + known * copy, learnt.limits[chosen], learnt.weights[chosen]
    return np.tile(rows, copies), WindowStumpSum(*parts)


def match_windows(bench, rows, comparator, tile):
    """Seconds here and in the release, without starting up."""
    folder, seconds, digests = bench.folder / "windows", [], set()
    attrs = {"method": "lbp-boost", "model": "copied stumps"}
    shutil.rmtree(folder, ignore_errors=True)
    store = features(folder / "features", range(len(rows)), rows.__getitem__, comparator, attrs)
    for number, version in enumerate(dict.fromkeys([bench.ours, bench.release])):
        done = version.python("-c", MATCH, store.url, folder / str(number), tile)
        time, digest = json.loads(done.output)
        seconds.append(time), digests.add(digest)
    assert len(digests) == 1, "the scores differ from the release's"
    shutil.rmtree(folder)
    return seconds[0], seconds[-1]


def windows(bench):
    tile = bench.size(WINDOW_TILE, 48)
    rows, comparator = window_model(bench, 3 * tile)
    ours, theirs = match_windows(bench, rows, comparator, tile)
    queries, targets = rows[:tile], rows[tile : 2 * tile]
    alone, _ = timed(lambda: comparator.compare(queries, comparator.prepare(targets)), 2)
    terms = len(queries) * targets.size // BINS * UNIFORM_BINS
    share = 2 * terms / alone / limits.added_bytes(bench)
    work = f"`lbp-boost`, matching {len(rows):,}² in LFW's tiles, {limits.LEVEL}"
    print_header(
        "Work", "distlbp", "The release", "Ratio", "A tile's limit: a bin's step", "Share of it"
    )
    times = f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.1f}×"
    print_row(work, *times, "Loading and adding two bytes", f"{share:.0%}")
    bench.gap(work, ours, "the release", theirs, NO_SLOWER)


def measure_level(bench):
    cv2.setNumThreads(1)
    faiss.omp_set_num_threads(1)
    crops = read_rows(bench.faces, "image", slice(bench.size(256, 8)))
    images = FaceBlock(crops, unknown_landmarks(len(crops))).view(FACE_BOX, "none")
    count = 2 * bench.size(2048, 256)
    rates = "distlbp, million/s", "Peer, million/s"
    print_header(
        f"Work, with {limits.LEVEL}", "Peer", *rates, "Ratio", "The limit's step", "Share of it"
    )
    for row in (
        mblbp(bench, images),
        uniform_histograms(bench, images),
        stump_tile(bench, *real_features(bench, stump_model(bench), count)),
        chi_square_tile(bench, *real_features(bench, bench.model("lbp-chi2"), count)),
    ):
        figures = (
            f"{row.rate / 1e6:,.0f}",
            f"{row.peer_rate / 1e6:,.1f}",
            f"{row.rate / row.peer_rate:.1f}×",
        )
        print_row(row.work, row.peer, *figures, row.step, f"{row.rate / row.limit:.0%}")
        if row.goal:
            work = f"{row.work.partition(',')[0]}, {limits.LEVEL}"
            bench.gap(work, row.units / row.rate, row.peer, row.units / row.peer_rate, row.goal)
    windows(bench)
    print(f"\n{limits.METHOD}")


def measure(bench):
    limits.at_each_level(measure_level, bench)
