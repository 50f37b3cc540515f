"""Vectors and photos that never lay in a file."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError, Gallery


def scores(search):
    return [[hit.score for hit in probe.hits] for probe in search.probes]


def test_vectors_are_enrolled_and_found(gallery, rng):
    vectors = rng.normal(size=(40, 16)).astype(np.float32)
    assert gallery.enroll(vectors[:39], subject=np.arange(39))["added"] == 39
    assert gallery.enroll(vectors[39].tolist(), subject="39")["added"] == 1
    assert gallery.enroll(vectors[::-1], subject=range(39, -1, -1))["already_enrolled"] == 40
    assert gallery.entries()["path"].is_unique

    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    found = gallery.search(vectors, top=3, fpir=0.1)
    assert [probe.identity for probe in found.probes] == [str(k) for k in range(40)]
    np.testing.assert_allclose(scores(found), -np.sort(-units @ units.T)[:, :3], atol=1e-4)
    for one in (vectors[7], vectors[7:8], vectors[7].tolist(), [vectors[7]]):
        assert gallery.search(one, top=3).probes[0].hits == found.probes[7].hits
    chosen = gallery.search(vectors, top=3, metadata={"n": range(40)}, where="n == 7").probes
    assert [(probe.path, probe.hits) for probe in chosen] == [("vector-7", found.probes[7].hits)]
    with ThreadPoolExecutor(4) as pool:
        each = pool.map(lambda row: gallery.search(row, top=3).probes[0].hits, vectors)
        assert list(each) == [probe.hits for probe in found.probes]
    assert gallery.search(vectors[0], fpir=0.1, strangers=rng.normal(size=(40, 16))).threshold


def test_vectors_take_the_metric_of_the_gallery_even_once_it_is_empty(gallery):
    listing = pd.DataFrame({"subject": ["near", "far"]})
    rows = np.array([[1.0, 1], [10, 0]])
    gallery.enroll(distlbp.import_embeddings(rows, listing, name="net", metric="euclidean"))
    assert gallery.search([2, 0]).probes[0].hits[0].subject == "near"
    gallery.remove(["near", "far"])
    gallery.enroll(rows, metadata=listing.assign(path=["a", "b"]))
    assert gallery.search([2, 0]).probes[0].hits[0][:2] == ("near", "a")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.ones(5), "length 4; got 5"),
        (np.zeros((1, 4)), "all zeros"),
        ([1, 2, np.nan, 4], "NaN"),
        ([[1, 2, 3, 4], [1, 2]], "one length"),
        (np.ones((0, 4)), "no vector"),
        ([], "no image"),
        (b"bytes", "takes no images"),
        (["a.jpg", 3], "image-1 is int"),
    ],
)
def test_unusable_vectors_are_refused(gallery, source, message):
    gallery.enroll(np.eye(4), subject=list("abcd"))
    for use in (gallery.search, lambda source: gallery.enroll(source, subject="e")):
        with pytest.raises(DistlbpError, match=message):
            use(source)
    with pytest.raises(DistlbpError, match="4 images or vectors, but there are 2 values"):
        gallery.enroll(np.eye(4), subject=["a", "b"])


def test_every_form_of_a_photo_gives_the_scores_of_its_file(gallery, drawn, model):
    table = read_manifest(drawn)[:36:6]
    eyes = table.filter(like="eye")
    paths = table["path"].tolist()
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    encoded = [Path(path).read_bytes() for path in paths]
    gallery.enroll(encoded, model=model, subject=table["subject"], metadata=eyes)
    expected = scores(gallery.search(table))
    assert [each[0] for each in expected] == [0] * 6

    exif = Image.Exif()
    exif[0x0112] = 6
    turned = io.BytesIO()
    Image.fromarray(np.rot90(pixels[0])).save(turned, "png", exif=exif)
    mixed = [Image.open(turned), encoded[1], pixels[2] / 255, Path(paths[3]), *pixels[4:]]
    for source in (paths, pixels, np.stack([pixels] * 3, axis=-1), mixed):
        assert scores(gallery.search(source, metadata=eyes)) == expected
    for one in (pixels[0], encoded[0], Image.fromarray(pixels[0]).convert("P")):
        assert scores(gallery.search(one, metadata=eyes[:1])) == expected[:1]
    rows = distlbp.encode(model, table)["feature"].to_numpy()
    assert scores(gallery.search(rows)) == expected
    with pytest.raises(DistlbpError, match="This model's features are rows of"):
        gallery.search(rows[0, 1:])
    with pytest.raises(DistlbpError, match="image-0: not a JPEG"):
        gallery.search(b"no picture", metadata=eyes[:1])

    other = Gallery(gallery.location.parent / "of-rows")
    other.enroll(rows, model=model, subject=table["subject"])
    assert scores(other.search(table)) == expected
