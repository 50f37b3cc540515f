"""Codes and comparators against their peers, on one core each."""

import cv2
import faiss
import numpy as np
from skimage.feature import local_binary_pattern

from benchmarks.common import print_header, print_row, timed
from distlbp.faces import FACE_BOX, FaceBlock, unknown_landmarks
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.circular import lbp_codes, uniform_table
from distlbp.kernels.histograms import region_histograms
from distlbp.kernels.mblbp import mblbp_codes
from distlbp.kernels.stump_sum import StumpSum

SCALES = (3, 9, 15, 21, 27, 33)
TILE = 2048


def mblbp(images):
    ours, coded = timed(lambda: mblbp_codes(images, SCALES), 20)
    theirs, _ = timed(lambda: [local_binary_pattern(image, 8, 1) for image in images[:32]], 3)
    rates = sum(codes.size for codes in coded) / ours, images[:32].size / theirs
    return "MB-LBP codes, per coded pixel and scale", "scikit-image `local_binary_pattern`", *rates


def uniform_histograms(images):
    def train():
        cv2.face.LBPHFaceRecognizer.create(2, 8, 7, 7).train(list(images), np.arange(len(images)))

    ours, _ = timed(lambda: region_histograms(lbp_codes(images, 2), (7, 7), uniform_table()), 20)
    theirs, _ = timed(train, 3)
    work = "Uniform LBP(8,2) and 7×7 histograms, per pixel"
    return work, "OpenCV LBPH `train`", images.size / ours, images.size / theirs


def stump_tile(rows, comparator: StumpSum):
    queries, targets = rows[:TILE], rows[TILE:]
    ours, _ = timed(lambda: comparator.compare(queries, comparator.prepare(targets)), 10)
    a, b, times = queries.astype(np.float32), targets.astype(np.float32), []
    # FAISS is quicker on blocks that stay in cache, so it gets its best block size.
    for step in (32, 64, 256, TILE):

        def distances(step=step):
            blocks = (b[start : start + step] for start in range(0, TILE, step))
            return [faiss.pairwise_distances(a, block, faiss.METRIC_L1) for block in blocks]

        times.append(timed(distances, 2)[0])
    work = TILE**2 * rows.shape[1]
    name = f"Stump tile, {TILE:,}² × {rows.shape[1]:,}, per feature"
    return name, "FAISS `pairwise_distances`, L1", work / ours, work / min(times)


def chi_square_tile(rows, comparator: ChiSquare):
    queries, targets = rows[:TILE], rows[TILE:]
    ours, scores = timed(lambda: comparator.compare(queries, comparator.prepare(targets)), 5)
    a, b = ((side[:96] * comparator.weights).astype(np.float32) for side in (queries, targets))
    a, b = list(a), list(b)
    theirs, doubled = timed(
        lambda: [[cv2.compareHist(x, y, cv2.HISTCMP_CHISQR_ALT) for y in b] for x in a], 5
    )
    np.testing.assert_allclose(-2 * scores[:96, :96], doubled, rtol=1e-5)
    rates = scores.size * rows.shape[1] / ours, 96**2 * rows.shape[1] / theirs
    return f"Chi-square tile, {rows.shape[1]:,} bins, per bin", "OpenCV `compareHist`", *rates


def measure(bench):
    cv2.setNumThreads(1)
    faiss.omp_set_num_threads(1)
    crops = bench.faces.array.take(bench.faces.rows[:256])
    images = FaceBlock(crops, unknown_landmarks(len(crops))).view(FACE_BOX, "none")
    tiles = [
        (features.samples.array.take(np.arange(2 * TILE)), features.comparator)
        for features in (bench.features("mblbp-boost"), bench.features("lbp-chi2"))
    ]
    print_header("Work", "Peer", "distlbp, million/s", "Peer, million/s", "Ratio")
    for work, peer, ours, theirs in (
        mblbp(images),
        uniform_histograms(images),
        stump_tile(*tiles[0]),
        chi_square_tile(*tiles[1]),
    ):
        print_row(work, peer, f"{ours / 1e6:,.0f}", f"{theirs / 1e6:,.1f}", f"{ours / theirs:.1f}×")
