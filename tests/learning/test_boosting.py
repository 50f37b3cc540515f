"""Boosting against Gentle AdaBoost written out on a dense table of pairs × candidates."""

from itertools import combinations, product

import dask.array as da
import numpy as np
import pytest
from helpers import QUICK_BOOST
from hypothesis import given
from hypothesis import strategies as st

from distlbp import DistlbpError, open_dataset
from distlbp.faces import MEAN_LANDMARKS, FaceBlock
from distlbp.kernels.patterns import lbp_codes, mblbp_codes, uniform_table
from distlbp.learning.training_pairs import WeightedPairs
from distlbp.learning.weak_classifiers import BandLabels, spread_strips
from distlbp.learning.windows import stump_candidates, window_bank
from distlbp.locations import Location
from distlbp.methods import make_method
from distlbp.methods.training import Training
from distlbp.runtime.progress import as_stage, listening
from distlbp.stores.scratch import Scratch

EXHAUSTIVE = {
    "size": (28, 24),
    "sides": (8, 16),
    "stride": 8,
    "stumps": 8,
    "screen_pairs": 0,
    "preset": "paper",
}


@pytest.fixture(scope="module")
def block(faces):
    return FaceBlock(open_dataset(faces)["image"][:36].to_numpy(), np.full((36, 5, 2), np.nan))


SUBJECTS = np.repeat(np.arange(6), 6)


def fit(method, block, folder, subjects=SUBJECTS):
    images, scratch = da.from_array(block.images[: len(subjects)]), Scratch(Location.of(folder))
    with as_stage("train"):
        return method.fit(Training(images, block.landmarks[: len(subjects)], subjects, 0, scratch))


def every_histogram(labels):
    windows = [
        (top, left, height, width)
        for height, width in product((8, 16), repeat=2)
        for top in range(0, labels.shape[1] - height + 1, 8)
        for left in range(0, labels.shape[2] - width + 1, 8)
    ]
    parts = [labels[:, y : y + h, x : x + w, None] == np.arange(64) for y, x, h, w in windows]
    return np.stack([part.sum(axis=(1, 2)) for part in parts], axis=1), np.array(windows)


def naive_boost(distances, labels, stumps, shrinkage):
    weights = np.where(labels > 0, 1 / np.sum(labels > 0), 1 / np.sum(labels < 0))
    sums = np.zeros(len(labels))
    for _ in range(stumps):
        least, best = np.inf, None
        for column in distances.T:
            for threshold in np.unique(column)[:-1]:
                near = column <= threshold
                means = [
                    weights[side] @ labels[side] / weights[side].sum() for side in (near, ~near)
                ]
                answer = np.where(near, *means)
                if (error := weights @ (labels - answer) ** 2) < least:
                    least, best = error, answer
        sums += shrinkage * best
        weights = weights * np.exp(-labels * shrinkage * best)
    return sums


def naive_distances(method, images, first, second):
    if method.name == "lbp-boost":
        histograms, windows = every_histogram(uniform_table()[lbp_codes(images, 2)])
        a, b = histograms[first], histograms[second]
        sixteenths = (16 * (a - b) ** 2 // np.maximum(a + b, 1)).sum(axis=-1)
        return sixteenths // (windows[:, 2] * windows[:, 3] // 16)
    columns = []
    for codes in mblbp_codes(images, method.scales):
        counts = np.bincount(codes.ravel(), minlength=256)
        commonest = sorted(range(256), key=lambda code, counts=counts: (-counts[code], code))[:63]
        table = np.array([commonest.index(c) if c in commonest else 63 for c in range(256)])
        histograms = every_histogram(table[codes])[0].reshape(len(images), -1)
        columns.append(abs(histograms[first] - histograms[second]))
    return np.hstack(columns)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mblbp-boost", {"scales": (3, 9), "shrinkage": 1}),
        ("mblbp-boost", {"scales": (9,), "shrinkage": 0.3, "bands": 50}),
        ("lbp-boost", {"shrinkage": 1}),
    ],
)
def test_exhaustive_boosting_equals_the_naive_reference(name, settings, block, tmp_path):
    method = make_method(name, EXHAUSTIVE | settings)
    learnt = fit(method, block, tmp_path)
    first, second = np.array(list(combinations(range(36), 2))).T
    labels = np.where(SUBJECTS[first] == SUBJECTS[second], 1, -1)
    distances = naive_distances(method, block.view(method.size, "none"), first, second)
    expected = naive_boost(distances, labels, method.stumps, method.shrinkage)

    rows, comparator = method.encode(learnt, block), method.comparator(learnt)
    scores = comparator.compare(rows, comparator.prepare(rows))[first, second]
    scale, offset = learnt.attrs["decision_scale"], learnt.attrs["decision_offset"]
    # Rounding a weight moves each answer by at most a quarter of a unit.
    np.testing.assert_allclose(scale * scores + offset, expected, atol=method.stumps * scale / 4)
    assert learnt["curve_false_rejects"][-1] == np.mean(expected[labels > 0] < 0)
    assert learnt["curve_false_accepts"][-1] == np.mean(expected[labels < 0] >= 0)


def test_the_default_bank_has_over_a_million_candidates_each_in_one_shard():
    method = make_method("mblbp-boost")
    bank = window_bank(method.size, method.labellings({}), method.sides)

    def windows(bands):
        return [
            (part.labelling.scale, *strip, *span)
            for band in bank
            for part in band.split(bands)
            for strip, span in product(part.strips.tolist(), part.spans.tolist())
        ]

    assert windows(1) == windows(5) == windows(500)
    assert len(set(windows(1))) * 64 > 1_000_000


@given(st.integers(1, 900), st.integers(1, 70), st.integers(0, 9))
def test_screens_take_distinct_strips_and_soon_all(total, count, seed):
    screens = 1 << (-(-total // count) - 1).bit_length()
    chosen = [spread_strips(total, count, screen, seed) for screen in range(screens)]
    assert all(len(set(strips)) == min(count, total) for strips in chosen)
    assert set(np.concatenate(chosen)) == set(range(total))


def test_the_effort_follows_the_number_of_views_unless_it_is_set():
    small, usual, large = map(make_method("mblbp-boost").effort, (1600, 10_000, 130_000))
    assert all(small[name] < usual[name] <= large[name] for name in usual)
    assert large["strips"] > usual["strips"]
    assert "strips" not in make_method("mblbp-boost", {"strips": "5"}).effort(1600)


@pytest.mark.parametrize("name", ["mblbp-boost", "lbp-boost"])
def test_the_number_of_bands_leaves_the_model_as_it_is(name, block, tmp_path):
    few, many = (
        fit(make_method(name, QUICK_BOOST | {"bands": bands}), block, tmp_path / str(bands))
        for bands in (1, 7)
    )
    assert few.identical(many)


@pytest.mark.parametrize("name", ["mblbp-boost", "lbp-boost"])
def test_a_screen_of_few_pairs_finds_the_same_among_many_more_images(name, rng):
    method = make_method(name, QUICK_BOOST)
    band = window_bank(method.size, method.labellings({}), method.sides)[0].split(3)[1]
    labels = rng.integers(64, size=(600, *band.shape(method.size[1])), dtype=np.uint8)
    members = rng.choice(600, 80, replace=False)
    pairs = rng.integers(80, size=(50, 2))

    def screen(labels, pairs):
        drawn = WeightedPairs(pairs, 25, np.ones(50, np.float32))
        return BandLabels(band, labels).screen(method.distance, drawn, np.array([0, 2]), 3)

    among_all, alone = screen(labels, members[pairs]), screen(labels[members], pairs)
    np.testing.assert_array_equal(among_all.candidates, alone.candidates)
    np.testing.assert_array_equal(among_all.features[:, members], alone.features, strict=True)
    windows = band.in_band(among_all.candidates)
    for features, (top, left, height, width, label) in zip(
        among_all.features, windows, strict=True
    ):
        window = labels[:, top : top + height, left : left + width]
        histograms = (window[..., None] == np.arange(64)).sum(axis=(1, 2))
        expected = histograms if name == "lbp-boost" else histograms[:, label]
        np.testing.assert_array_equal(features, expected)


@pytest.mark.parametrize("name", ["mblbp-boost", "lbp-boost"])
def test_screened_boosting_learns_and_resumes_to_the_same_model(name, block, tmp_path):
    method = make_method(name, QUICK_BOOST)
    whole = fit(method, block, tmp_path / "whole")
    errors = whole["curve_false_rejects"] + whole["curve_false_accepts"]
    assert errors[-1] < 0.8 * errors[0]

    def stop(event):
        if event.stage == "train" and event.done == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), listening(stop):
        fit(method, block, tmp_path / "parts")
    events = []
    with listening(events.append):
        assert fit(method, block, tmp_path / "parts").identical(whole)
    assert [event.done for event in events if event.stage == "train"] == [20, 30, 40]


def test_a_bank_of_one_window_trains(block, tmp_path):
    settings = {
        "size": 10,
        "sides": 8,
        "scales": 3,
        "codes": 1,
        "stumps": 3,
        "bands": 9,
        "views": 1,
    }
    learnt = fit(make_method("mblbp-boost", settings | {"mirror": False}), block, tmp_path)
    assert stump_candidates(learnt)[:, :5].tolist() == [[3, 0, 0, 8, 8]] * 3


@pytest.mark.parametrize("name", ["mblbp-boost", "lbp-boost"])
@pytest.mark.parametrize("subjects", [[0, 1, 2, 3], [0, 0, 0], [0]])
def test_training_without_both_kinds_of_pair_is_refused_at_once(name, subjects, block, tmp_path):
    events = []
    with (
        pytest.raises(DistlbpError, match=r"boost needs .* two images of one"),
        listening(events.append),
    ):
        fit(make_method(name), block, tmp_path, np.array(subjects))
    assert not events


def test_blank_training_images_are_refused(block, tmp_path):
    blank = FaceBlock(np.zeros_like(block.images), block.landmarks)
    with pytest.raises(DistlbpError, match="blank"):
        fit(make_method("mblbp-boost", QUICK_BOOST), blank, tmp_path)


def test_a_mirrored_bin_is_the_sum_over_the_face_and_its_mirror_image(block, tmp_path):
    method = make_method("mblbp-boost", QUICK_BOOST)
    learnt, images = fit(method, block, tmp_path), method.view(block)
    for counts, stump in zip(method.encode(learnt, block).T, stump_candidates(learnt), strict=True):
        scale, top, left, height, width, label = stump
        table = learnt["code_label"].sel(scale=scale).to_numpy()
        labels = np.stack([table[mblbp_codes(i, [scale])[0]] for i in (images, images[..., ::-1])])
        window = labels[..., top : top + height, left : left + width]
        np.testing.assert_array_equal(counts, (window == label).sum(axis=(0, 2, 3)))


def test_the_sign_of_a_focused_model_decides_at_its_false_accept_rate(block, tmp_path):
    method = make_method("mblbp-boost", QUICK_BOOST | {"views": 1, "focus": 0.1})
    learnt = fit(method, block, tmp_path)
    rows, comparator = method.encode(learnt, block), method.comparator(learnt)
    scores = comparator.compare(rows, comparator.prepare(rows))
    answers = learnt.attrs["decision_scale"] * scores + learnt.attrs["decision_offset"]
    assert (answers[SUBJECTS[:, None] != SUBJECTS] >= 0).mean() == pytest.approx(0.1, abs=0.005)


def test_a_faces_view_does_not_depend_on_the_landmarks_of_its_batch(block):
    method, landmarks = make_method("mblbp-boost", {"size": (50, 41)}), block.landmarks.copy()
    landmarks[0] = MEAN_LANDMARKS + 3
    mixed = method.view(FaceBlock(block.images, landmarks))
    np.testing.assert_array_equal(mixed[1:], method.view(block)[1:])
    assert (mixed[0] != method.view(block)[0]).any()


def _own_points(faces):
    return faces.mesh[:, 0] + faces.landmarks[:, 0]


def test_points_go_with_their_faces_however_those_are_chunked(rng, tmp_path):
    landmarks, mesh = rng.random((900, 5, 2)), rng.random((900, 468, 2), np.float32)
    images = da.zeros((900, 2, 2), dtype=np.uint8, chunks=((300, 500, 100), 1, 2))
    scratch = Scratch(Location.of(tmp_path))
    training = Training(images, landmarks, np.arange(900), 0, scratch, mesh)
    lazy = training.map_blocks(_own_points)
    assert lazy.chunks[0] == (256, 256, 256, 132)
    np.testing.assert_array_equal(training.compute("points", lazy), mesh[:, 0] + landmarks[:, 0])
