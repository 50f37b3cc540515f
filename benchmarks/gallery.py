"""Gallery search against FAISS, the bare stump kernel and OpenCV's LBPH, on generated features.

Needs faiss-cpu and opencv-contrib-python-headless, and 5 GB of temporary disk for a million.
"""

import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed
from distlbp.fingerprints import text_digests
from distlbp.gallery import calibration
from distlbp.kernels.inner_product import cosine, unit_rows
from distlbp.kernels.stump_sum import StumpSum
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.model import Model
from distlbp.stores.building import building
from distlbp.stores.features import Features, feature_layout, with_comparator
from distlbp.stores.samples import sample_dataset

ENTRIES, PROBES, TOP, WORKERS = 1_000_000, 1000, 10, 2
EMBEDDING_LENGTH, STUMPS = 512, 2346
#: Features are generated and enrolled so many at a time, to spare the disk.
PART_ENTRIES = 250_000
LBPH_ENTRIES = 2000


def embeddings(rng, rows):
    return unit_rows(rng.standard_normal((rows, EMBEDDING_LENGTH), np.float32))


class Counts:
    """Histogram counts under 32. No kernel's time depends on the values."""

    def __init__(self, length):
        self.length = length

    def __call__(self, rng, rows):
        words = rng.bit_generator.random_raw(-(-rows * self.length // 8))
        counts = words.view(np.uint8)[: rows * self.length].reshape(rows, -1) & 31
        return counts.astype(np.uint16)


def write_chunks(positions, writer, generate, first):
    for position in positions:
        index = writer.array.layout.row_chunk(position)
        rows = writer.array.layout.region(index)[0]
        rng = np.random.default_rng(first + rows.start)
        writer.write_one(index, generate(rng, rows.stop - rows.start))


def features(path, numbers, generate, comparator, attrs):
    """A features store in which each number is a subject with one image."""
    example = generate(np.random.default_rng(), 1)
    layout = feature_layout(len(numbers), example.shape[1], example.dtype)
    names = [f"{number:08}" for number in numbers]
    table = pd.DataFrame({"path": names, "subject": names, "digest": text_digests(names)})
    with building(path, "features", str(numbers), layout) as build:
        work = batches(range(layout.grid[0]), 8)
        map_tasks("generate", write_chunks, work, build.writer, generate, numbers[0])
        return build.publish(with_comparator(sample_dataset(table, **attrs), comparator)).location


def enrolled(folder, entries, generate, comparator, model=None, watch=lambda rows: None):
    """A gallery, and probes for it."""
    attrs = {"method": "generated", "model": "generated"}
    if model:
        attrs = {"method": model.method.name, "model": model.identity}
    gallery = distlbp.Gallery(folder / "gallery")
    for first in range(0, entries, PART_ENTRIES):
        numbers = range(first, min(first + PART_ENTRIES, entries))
        part = features(folder / "part", numbers, generate, comparator, attrs)
        gallery.enroll(part, model=model)
        watch(part)
        part.remove()
    probes = features(
        folder / "probes", range(entries, entries + PROBES), generate, comparator, attrs
    )
    return gallery, distlbp.open_dataset(probes)


def chunks(store):
    array = Features.open(store).samples.array
    return (array.read(array.layout.row_chunk(k)) for k in range(array.layout.grid[0]))


def against_faiss(folder, entries, workers):
    import faiss

    faiss.omp_set_num_threads(workers)
    index, comparator = faiss.IndexFlatIP(EMBEDDING_LENGTH), cosine(EMBEDDING_LENGTH)

    def vectors(store):
        return np.concatenate(list(chunks(store)))[:, :EMBEDDING_LENGTH].astype(np.float32)

    gallery, probes = enrolled(
        folder, entries, embeddings, comparator, watch=lambda part: index.add(vectors(part))
    )
    with gallery:
        ours, found = timed(lambda: gallery.search(probes, top=TOP), 3)
    queries, attempts = vectors(probes), []
    for block in (1024, 8192):
        faiss.cvar.distance_compute_blas_database_bs = block
        attempts.append(timed(lambda: index.search(queries, TOP), 1))
    theirs, (products, rows) = min(attempts, key=lambda attempt: attempt[0])
    scores = np.array([[hit.score for hit in probe.hits] for probe in found.probes])
    subjects = np.array([[int(hit.subject) for hit in probe.hits] for probe in found.probes])
    np.testing.assert_array_equal(scores, products * np.float32(comparator.gain**-2))
    # FAISS has its own order for ties, and the last place may tie with one that is not listed.
    is_tied = np.diff(scores, axis=1, prepend=np.inf, append=scores[:, -1:]) == 0
    is_clear = ~(is_tied[:, 1:] | is_tied[:, :-1])
    np.testing.assert_array_equal(subjects[is_clear], rows[is_clear])
    work = f"{PROBES:,} probes × {entries:,}, inner product of {EMBEDDING_LENGTH}"
    return work, ours, "FAISS `IndexFlatIP`", theirs


def against_kernel(folder, entries, workers):
    rng = np.random.default_rng(0)
    comparator = StumpSum(rng.integers(0, 16, STUMPS), rng.integers(-1023, 1024, STUMPS))
    gallery, probes = enrolled(folder, entries, Counts(STUMPS), comparator)
    with gallery:
        gallery.search(probes.isel(sample=[0]))
        ours, found = timed(lambda: gallery.search(probes, top=TOP), 1)
    queries = np.concatenate(list(chunks(probes)))
    check_best(gallery, comparator, queries[:4], found)

    def seconds_per_pair(rows, columns):
        prepared = comparator.prepare(Counts(STUMPS)(rng, columns))

        def compare(_):
            for _ in range(10):
                comparator.compare(queries[:rows], prepared)

        with ThreadPoolExecutor(workers) as pool:
            seconds, _ = timed(lambda: list(pool.map(compare, range(workers))), 3)
        return seconds / (10 * workers * rows * columns)

    theirs = min(seconds_per_pair(*shape) for shape in ((128, 4096), (512, 2048), (1000, 4096)))
    work = f"{PROBES:,} probes × {entries:,}, {STUMPS:,} stumps"
    return work, ours, "the kernel alone on one tile, scaled", theirs * PROBES * entries


def check_best(gallery, comparator, queries, found):
    """The first probes' scores against a plain sort of all their scores."""
    shards = [gallery.location / name for name in xr.open_zarr(str(gallery.location)).shards]
    scores = np.hstack(
        [comparator.compare(queries, comparator.prepare(c)) for s in shards for c in chunks(s)]
    )
    for row, probe in zip(scores, found.probes, strict=False):
        np.testing.assert_array_equal([hit.score for hit in probe.hits], np.sort(row)[::-1][:TOP])


def full_size_model(method, faces, folder):
    """What the stumps are does not matter to the time, so a few are learnt and then repeated."""
    settings = {"stumps": 50, "views": 1, "screen_pairs": 200} if method == "mblbp-boost" else {}
    model = Model.open(distlbp.train(faces, folder / "model", method, settings))
    if not settings:
        return model
    repeated = np.arange(STUMPS) % model.dataset.sizes["stump"]
    return Model(model.method, model.dataset.isel(stump=repeated))


def against_lbph(method, folder, entries, workers):
    import cv2

    entries = min(entries, 100_000)
    images = Path(distlbp.write_drawn_faces(folder / "drawn", subjects=6, images=3).url).parent
    faces = distlbp.ingest(images / "images", folder / "faces")
    model = full_size_model(method, faces, folder)
    generate = Counts(len(model.comparator.weights))
    gallery, _ = enrolled(folder, entries - 1, generate, model.comparator, model)
    gallery.enroll(faces.isel(sample=[0]))
    mate, photo = (images / "images" / path for path in faces["path"].values[:2])
    with gallery:
        gallery.search(photo)
        ours, found = timed(lambda: gallery.search(photo), 20, statistics.median)
    assert found.probes[0].hits[0].subject == mate.parent.name

    def crop(path):
        return cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), (112, 144))

    noise = np.random.default_rng(0).integers(0, 256, (LBPH_ENTRIES - 1, 144, 112), np.uint8)
    recognizer = cv2.face.LBPHFaceRecognizer.create()
    recognizer.train([*noise, crop(mate)], np.arange(LBPH_ENTRIES))
    probe = crop(photo)
    theirs, (label, _) = timed(lambda: recognizer.predict(probe), 20, statistics.median)
    assert label == LBPH_ENTRIES - 1
    peer = f"OpenCV LBPH `predict` (it uses one core), scaled from {LBPH_ENTRIES:,}"
    return f"One photo × {entries:,}, {method}", ours, peer, theirs * entries / LBPH_ENTRIES


def measure(bench):
    # Calibration is one more search, of 5,000 probes, after each change. It is not timed here.
    calibration.MOST_ENROLLED_PROBES = 4
    single_photo = [partial(against_lbph, method) for method in ("mblbp-boost", "lbp-chi2")]
    folder = bench.folder / "gallery"
    print_header("Warm search", "distlbp", "Peer", "Its time", "Speed ratio", "Peak of a worker")
    for comparison in [*single_photo, against_faiss, against_kernel]:
        shutil.rmtree(folder, ignore_errors=True)
        with distlbp.connect(workers=WORKERS, memory="2GB") as client, peak_memory(client) as peaks:
            work, ours, peer, theirs = comparison(folder, ENTRIES, WORKERS)
        ratio, peak = f"{theirs / ours:.2f}×", f"{peaks.worker:.2f} GB"
        print_row(work, f"{ours:.3g} s", peer, f"{theirs:.3g} s", ratio, peak)
    shutil.rmtree(folder)
