import numpy as np
import pytest
from helpers import read_manifest
from scipy.fft import dctn

import distlbp
from distlbp.images.hashes import is_copy_of_any, make_thumbnails, perceptual_hashes


def as_texts(hashes):
    return [row.tobytes().hex() for row in hashes]


def test_a_thumbnail_holds_the_rounded_means_of_its_cells(rng):
    crops = rng.integers(0, 256, (20, 208, 176), np.uint8)
    crops[0] = 255
    means = crops.reshape(20, 26, 8, 22, 8).mean(axis=(2, 4))
    np.testing.assert_array_equal(make_thumbnails(crops), np.floor(means + 0.5))


@pytest.mark.parametrize("margin", [0, 4])
def test_a_hash_follows_scipys_dct_of_the_box(rng, margin):
    boxes = rng.integers(0, 256, (50, 18, 14), np.uint8)
    texts = perceptual_hashes(np.pad(boxes, [(0, 0), (margin, margin), (margin, margin)]))
    hashes = np.array([list(bytes.fromhex(text)) for text in texts], np.uint8)

    order = sorted(np.ndindex(18, 14), key=lambda at: (at[0] * 14) ** 2 + (at[1] * 18) ** 2)
    transformed = dctn(boxes.astype(float), axes=(1, 2), norm="ortho") / np.sqrt(18 * 14)
    coefficients = np.column_stack([transformed[:, y, x] for y, x in order])
    assert (hashes[:, 0] == bool(margin)).all()
    np.testing.assert_allclose(hashes[:, 1:13], coefficients[:, :12] + [0, *[128] * 11], atol=0.55)
    differ = coefficients[:, 12:132] * coefficients[:, 132:] < 0
    is_clear = np.minimum(abs(coefficients[:, 12:132]), abs(coefficients[:, 132:])) > 0.05
    assert is_clear.mean() > 0.9
    np.testing.assert_array_equal(np.unpackbits(hashes[:, 13:], axis=1)[is_clear], differ[is_clear])


def test_the_search_agrees_with_comparing_every_pair(rng):
    training = rng.integers(0, 250, (600, 28), np.uint8)
    training[:, 0] = rng.integers(0, 2, 600)
    hashes = training[:400].copy()
    hashes[::10, 0] ^= 1
    hashes[:, 1:13] += rng.binomial(3, rng.uniform(0, 0.4, (400, 1)), (400, 12)).astype(np.uint8)
    hashes[:, 13:] ^= np.packbits(rng.random((400, 120)) < rng.uniform(0, 0.3, (400, 1)), axis=1)

    levels = np.linalg.norm(hashes[:, None, 1:13].astype(float) - training[:, 1:13], axis=2)
    bits = np.unpackbits(hashes[:, None, 13:] ^ training[:, 13:], axis=2).sum(axis=2)
    is_close = np.where(hashes[:, :1], (levels <= 4) & (bits <= 24), (levels <= 2.5) & (bits <= 15))
    expected = (is_close & (hashes[:, :1] == training[:, 0])).any(axis=1)
    assert 50 < expected.sum() < 350
    np.testing.assert_array_equal(is_copy_of_any(as_texts(hashes), as_texts(training)), expected)


def test_a_hash_is_found_among_many_with_the_same_levels(rng):
    hashes = rng.integers(0, 256, (2000, 28), np.uint8)
    hashes[:, :13] = 0
    found = is_copy_of_any(as_texts(hashes), as_texts(hashes[:1000]))
    np.testing.assert_array_equal(found, np.arange(2000) < 1000)


def test_blanks_match_nothing():
    text = "00" * 28
    assert is_copy_of_any(["", text], ["", text]).tolist() == [False, True]
    assert is_copy_of_any(["", text], []).tolist() == [False, False]
    assert is_copy_of_any([], [text]).tolist() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orl", "yale-b"])
def test_other_shots_of_real_people_are_no_copies(shared, name):
    faces = distlbp.ingest(read_manifest(shared / f"faces/{name}/manifest.csv"))
    hashes = faces["perceptual_hash"].to_numpy()
    assert not is_copy_of_any(hashes[::2], hashes[1::2]).any()
