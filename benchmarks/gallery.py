"""Gallery search against FAISS, NumKong, the hardware, the bare stump kernel and OpenCV's LBPH.

Needs the `bench` extra, and 5 GB of temporary disk. `python -m benchmarks.gallery CASE` runs one of
`CASES` alone.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import distlbp
from benchmarks import limits
from benchmarks.__main__ import describe_machine
from benchmarks.common import Workbench, peak_memory, print_header, print_row, timed
from distlbp.fingerprints import text_digests
from distlbp.gallery import stand_ins
from distlbp.kernels.inner_product import cosine, unit_rows
from distlbp.runtime.tasks import batches, current_client, map_tasks
from distlbp.stages.model import Model
from distlbp.stores.features import feature_layout, with_comparator
from distlbp.stores.rows import origin_of
from distlbp.stores.samples import as_dataset, count_samples, sample_dataset, select
from distlbp.stores.write import building

ENTRIES, PROBES, TOP, WORKERS = 1_000_000, 1000, 10, 2
EMBEDDING_LENGTH = 512
#: Features are generated and enrolled so many at a time, to spare the disk.
PART_ENTRIES = 250_000
LBPH_ENTRIES = 2000
CLUSTERS = 2000
SITES = 10
#: FAISS's search of a set in itself takes minutes, so it is scaled from so many probes.
SELF_SEARCH_PROBES = 8192


def embeddings(rows):
    shape = rows.stop - rows.start, EMBEDDING_LENGTH
    return unit_rows(np.random.default_rng(rows.start).standard_normal(shape, np.float32))


def drawn_from(examples, rows):
    return examples[
        np.random.default_rng(rows.start).integers(len(examples), size=rows.stop - rows.start)
    ]


def stump_model(bench):
    """A model whose comparator is the bare sum of stumps."""
    few = {"stumps": 24, "views": 1, "screen_pairs": 200, "impostor_pairs": 1000, "scales": [3]}
    settings = bench.size({}, few) | {"normalize": "none"}
    path = bench.folder / "stumps.zarr"
    trained = distlbp.train(bench.faces, path, "mblbp-boost", settings, where="split == 'train'")
    return Model.open(trained)


def real_features(bench, model, count):
    """Rows of the last faces, and their comparator. Tables make times depend on the values."""
    faces = select(bench.faces, np.arange(count_samples(bench.faces))[-count:])
    rows = distlbp.encode(model, faces)["feature"].to_numpy()
    return rows[np.arange(count) % len(rows)], Model.open(model).comparator


def write_chunks(positions, writer, generate, first):
    for position in positions:
        index = writer.array.layout.row_chunk(position)
        rows = writer.array.layout.region(index)[0]
        writer.write_one(index, generate(slice(first + rows.start, first + rows.stop)))


def features(path, numbers, generate, comparator, attrs):
    """A features store of ``generate(slice)``, with a subject and an image for each number."""
    example = generate(slice(0, 1))
    layout = feature_layout(len(numbers), example.shape[1], example.dtype)
    names = [f"{number:08}" for number in numbers]
    table = pd.DataFrame({"path": names, "subject": names, "digest": text_digests(names)})
    with building(path, "features", str(numbers), layout) as build:
        work = batches(range(layout.grid[0]), 8)
        map_tasks("generate", write_chunks, work, build.writer, generate, numbers[0])
        return build.publish(with_comparator(sample_dataset(table, **attrs), comparator)).location


def enrolled(folder, entries, count, generate, comparator, model=None, watch=lambda rows: None):
    """A gallery, and `count` probes for it."""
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
        folder / "probes", range(entries, entries + count), generate, comparator, attrs
    )
    return gallery, distlbp.open_dataset(probes)


def chunks(store):
    array = origin_of(as_dataset(store, "features")["feature"]).reader
    return (array.read(array.layout.row_chunk(k)) for k in range(array.layout.grid[0]))


def flat_index(length):
    import faiss

    faiss.omp_set_num_threads(WORKERS)
    return faiss.IndexFlatIP(length)


def faiss_search(index, queries, top):
    """The seconds and the result of FAISS's search, with the better of two sizes of its blocks."""
    import faiss

    attempts = []
    for block in (1024, 8192):
        faiss.cvar.distance_compute_blas_database_bs = block
        attempts.append(timed(lambda: index.search(queries, top)))
    return min(attempts, key=lambda attempt: attempt[0])


def even_vectors(count, length, seed):
    vectors = np.random.default_rng(seed).standard_normal((count, length), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def clustered_vectors(count, length, seed):
    """Unit vectors around `CLUSTERS` centres. The variance of element k falls as 1 / k."""
    centres = even_vectors(CLUSTERS, length, [0, 0, 1])
    chosen = centres[np.random.default_rng(seed).integers(CLUSTERS, size=count)]
    vectors = chosen + 0.6 * even_vectors(count, length, seed)
    vectors /= np.sqrt(np.arange(1, length + 1, dtype=np.float32))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def enrolled_vectors(folder, entries, length, generate):
    """A gallery with one vector for each subject and `SITES` sites, and FAISS's index of those."""
    gallery = distlbp.Gallery(folder / "gallery")
    index = flat_index(length)
    for first in range(0, entries, PART_ENTRIES):
        numbers = np.arange(first, min(first + PART_ENTRIES, entries))
        vectors = generate(len(numbers), length, 1 + first)
        gallery.enroll(vectors, subject=numbers, metadata={"site": numbers % SITES})
        index.add(vectors)
    return gallery, index


def assert_same_scores(found, products):
    scores = [[hit.score for hit in probe.hits] for probe in found.probes]
    np.testing.assert_allclose(scores, products, atol=1e-4)


def clustered_against_faiss(bench, folder, entries=ENTRIES):
    entries, count = bench.size((entries, PROBES), (2200, 70))
    gallery, index = enrolled_vectors(folder, entries, EMBEDDING_LENGTH, clustered_vectors)
    probes = clustered_vectors(count, EMBEDDING_LENGTH, 0)
    with gallery:
        ours, found = timed(lambda: gallery.search(probes, top=TOP), bench.size(4, 1))
    theirs, (products, _) = faiss_search(index, probes, TOP)
    assert_same_scores(found, products)
    work = f"{count:,} probes × {entries:,}, cosine of {EMBEDDING_LENGTH}, clustered"
    bench.gap(f"Exact search, {work}", ours, "FAISS `IndexFlatIP`", theirs, 3)
    return work, ours, {"FAISS `IndexFlatIP`": theirs}


def duplicates_against_faiss(bench, folder, entries=200_000):
    entries = bench.size(entries, 600)
    gallery, index = enrolled_vectors(folder, entries, EMBEDDING_LENGTH, even_vectors)
    again = index.reconstruct_n(0, 10) + even_vectors(10, EMBEDDING_LENGTH, 0)
    gallery.enroll(again, subject=[f"again {number}" for number in range(10)])
    probes = index.reconstruct_n(0, min(entries, SELF_SEARCH_PROBES))
    theirs = faiss_search(index, probes, 2)[0] * entries / len(probes)
    del index
    with gallery, peak_memory(current_client()) as peaks:
        ours, found = timed(gallery.duplicates)
    assert {each.subjects for each in found} >= {(str(k), f"again {k}") for k in range(10)}
    work = f"`duplicates` of {entries:,} × {EMBEDDING_LENGTH}"
    peer = f"FAISS `IndexFlatIP`, scaled from {len(probes):,} probes"
    bench.gap(work, ours, peer, theirs, 2)
    return f"{work}, with a driver of {peaks.driver:.2f} GB", ours, {peer: theirs}


def median_times(search, probes):
    """The median seconds of a search for each probe alone, on the clock and of the processors."""
    clock = []
    processor = []
    for probe in probes:
        start = time.process_time()
        clock.append(timed(partial(search, probe[None]))[0])
        processor.append(time.process_time() - start)
    return statistics.median(clock), statistics.median(processor)


def faiss_median_times(index, probes):
    """`median_times` of FAISS's search, on one thread or on all, whichever is quicker."""
    import faiss

    attempts = []
    for threads in (1, WORKERS):
        faiss.omp_set_num_threads(threads)
        attempts.append(median_times(partial(index.search, k=TOP), probes))
    return min(attempts)


def live_probes(bench, entries, length):
    """One vector at a time, in this process: as it is, with a rule, and after an enrolment."""
    entries = bench.size(entries, 400)
    folder = bench.folder / "gallery"
    gallery, index = enrolled_vectors(folder, entries, length, even_vectors)
    probes = even_vectors(bench.size(101, 2), length, 0)
    search = partial(gallery.search, top=TOP)
    in_one_site = partial(search, among="site == 3")
    size = f"{entries:,} × {length}"

    def print_times(work, ours, peer, theirs):
        cells = [f"{1000 * seconds:.3g} ms" for seconds in (*ours, *theirs)]
        print_row(f"{work}, {size}", *cells[:2], peer, *cells[2:])

    with gallery:
        assert_same_scores(search(probes[0]), index.search(probes[:1], TOP)[0])
        ours = median_times(search, probes)
        theirs = faiss_median_times(index, probes)
        print_times("One vector", ours, "FAISS `IndexFlatIP`", theirs)
        bench.gap(f"One vector among {size}", ours[0], "FAISS `IndexFlatIP`", theirs[0], 1)

        in_one_site(probes[0])
        print_times("A filter that keeps a tenth", median_times(in_one_site, probes), "None", ours)

        firsts = []
        for attempt in range(bench.size(5, 1)):
            names = [f"new {attempt} {number}" for number in range(10)]
            gallery.enroll(even_vectors(10, length, [attempt, 0, 2]), subject=names)
            firsts.append(median_times(search, probes[:1]))
        first = np.median(firsts, axis=0)
        print_times(
            "First search after enrolling ten", first, "The next", median_times(search, probes)
        )
    shutil.rmtree(folder)


def compare_live(bench, sizes):
    print_header("Without a cluster", "distlbp", "Processor", "Against", "Its time", "Processor")
    for entries, length in sizes:
        live_probes(bench, entries, length)


def against_faiss(bench, folder, entries=ENTRIES):
    entries, count = bench.size((entries, PROBES), (2200, 70))
    index = flat_index(EMBEDDING_LENGTH)
    comparator = cosine(EMBEDDING_LENGTH)

    def vectors(store):
        return np.concatenate(list(chunks(store)))[:, :EMBEDDING_LENGTH].astype(np.float32)

    gallery, probes = enrolled(
        folder, entries, count, embeddings, comparator, watch=lambda part: index.add(vectors(part))
    )
    with gallery:
        ours, found = timed(lambda: gallery.search(probes, top=TOP), bench.size(4, 1))
    queries = vectors(probes)
    theirs, (products, rows) = faiss_search(index, queries, TOP)
    scores = np.array([[hit.score for hit in probe.hits] for probe in found.probes])
    subjects = np.array([[int(hit.subject) for hit in probe.hits] for probe in found.probes])
    np.testing.assert_array_equal(scores, products * np.float32(comparator.gain**-2))
    # FAISS has its own order for ties, and the last place may tie with one that is not listed.
    is_tied = np.diff(scores, axis=1, prepend=np.inf, append=scores[:, -1:]) == 0
    is_clear = ~(is_tied[:, 1:] | is_tied[:, :-1])
    np.testing.assert_array_equal(subjects[is_clear], rows[is_clear])
    work, peer = (
        f"{count:,} probes × {entries:,}, inner product of {EMBEDDING_LENGTH}",
        "FAISS `IndexFlatIP`",
    )
    bench.gap(f"Exact search, {work}, {limits.LEVEL}", ours, peer, theirs, 3)
    in_bytes = numkong_seconds(queries, index.reconstruct_n(0, 2048))
    least = EMBEDDING_LENGTH / (WORKERS * limits.byte_products(bench))
    return (
        work,
        ours,
        {
            peer: theirs,
            "NumKong `dots_packed`: 8-bit products alone, scaled from a block in cache": in_bytes
            * count
            * entries,
            "The limit: multiplying and adding bytes": least * count * entries,
        },
    )


def numkong_seconds(queries, targets):
    """For one product of two rows in 8 bits, on every core, with no ranking and no exact scores."""
    import numkong

    if limits.LEVEL == "AVX2":  # It has no variable for that.
        for name, is_on in numkong.get_capabilities().items():
            if is_on and name not in ("serial", "haswell"):
                numkong.disable_capability(name)
    a, b = ((rows / 8).clip(-127, 127).astype(np.int8) for rows in (queries, targets))

    def seconds(rows, columns):
        packed = numkong.dots_pack(b[:columns])
        outputs = [numkong.dots_packed(a[:rows], packed) for _ in range(WORKERS)]
        repeats = max(1, len(a) * len(b) * 4 // (len(a[:rows]) * len(b[:columns])))

        def multiply(out):
            for _ in range(repeats):
                numkong.dots_packed(a[:rows], packed, out=out)

        with ThreadPoolExecutor(WORKERS) as pool:
            time, _ = timed(lambda: list(pool.map(multiply, outputs)), 2)
        return time / (WORKERS * repeats * len(a[:rows]) * len(b[:columns]))

    return min(seconds(*shape) for shape in ((1000, 256), (1000, 2048), (128, 512)))


def against_kernel(bench, folder):
    entries, count = bench.size((ENTRIES // 4, PROBES), (300, 70))
    examples, comparator = real_features(bench, stump_model(bench), bench.size(4096, 64))
    gallery, probes = enrolled(folder, entries, count, partial(drawn_from, examples), comparator)
    with gallery:
        gallery.search(probes.isel(sample=[0]))
        ours, found = timed(lambda: gallery.search(probes, top=TOP), 1)
    queries = np.concatenate(list(chunks(probes)))
    check_best(gallery, comparator, queries[:4], found)
    score, prepared = comparator.scorer(queries), comparator.prepare(examples)
    with ThreadPoolExecutor(WORKERS) as pool:
        seconds, _ = timed(lambda: list(pool.map(score, [prepared] * 2 * WORKERS)), 3)
    theirs = seconds * entries / (2 * WORKERS * len(examples))
    work = f"{count:,} probes × {entries:,}, {examples.shape[1]:,} stumps"
    return work, ours, {"The kernel alone on one tile, scaled": theirs}


def check_best(gallery, comparator, queries, found):
    """The first probes' scores against a plain sort of all their scores."""
    shards = [gallery.location / name for name in xr.open_zarr(str(gallery.location)).shards]
    scores = np.hstack(
        [comparator.compare(queries, comparator.prepare(c)) for s in shards for c in chunks(s)]
    )
    for row, probe in zip(scores, found.probes, strict=False):
        np.testing.assert_array_equal([hit.score for hit in probe.hits], np.sort(row)[::-1][:TOP])


def against_lbph(method, bench, folder):
    import cv2

    entries, lbph_entries = bench.size((100_000, LBPH_ENTRIES), (50, 5))
    images = Path(distlbp.write_drawn_faces(folder / "drawn", subjects=2, images=2).url).parent
    faces = distlbp.ingest(images / "images", folder / "faces")
    model = stump_model(bench) if method == "mblbp-boost" else bench.model(method)
    generate = partial(drawn_from, real_features(bench, model, 256)[0])
    gallery, _ = enrolled(folder, entries - 1, 1, generate, model.comparator, model)
    gallery.enroll(faces.isel(sample=[0]), assume_aligned=True)
    photo, repeats = images / "images" / faces["path"].values[0], bench.size(20, 1)
    with gallery:
        gallery.search(photo, assume_aligned=True)
        ours, found = timed(
            lambda: gallery.search(photo, assume_aligned=True), repeats, statistics.median
        )
    assert bench.is_toy or found.probes[0].hits[0].subject == photo.parent.name

    probe = cv2.resize(cv2.imread(str(photo), cv2.IMREAD_GRAYSCALE), (112, 144))
    noise = np.random.default_rng(0).integers(0, 256, (lbph_entries - 1, 144, 112), np.uint8)
    recognizer = cv2.face.LBPHFaceRecognizer.create()
    recognizer.train([*noise, probe], np.arange(lbph_entries))
    theirs, (label, _) = timed(lambda: recognizer.predict(probe), repeats, statistics.median)
    assert label == lbph_entries - 1
    peer = f"OpenCV LBPH `predict` (it uses one core), scaled from {lbph_entries:,}"
    return f"One photo × {entries:,}, {method}", ours, {peer: theirs * entries / lbph_entries}


def compare_all(comparisons, bench):
    # The first calibration is one more search, of 5,000 probes. It is not timed here.
    stand_ins.MOST_STAND_INS = 4
    folder = bench.folder / "gallery"
    title = f"Warm search, with {limits.LEVEL}"
    print_header(title, "distlbp", "Against", "Its time", "Speed ratio", "Peak of a worker")
    with distlbp.connect(workers=bench.size(WORKERS, 1), memory="2GB") as client:
        for comparison in comparisons:
            shutil.rmtree(folder, ignore_errors=True)
            with peak_memory(client) as peaks:
                work, ours, others = comparison(bench, folder)
            for peer, theirs in others.items():
                ratio, peak = f"{theirs / ours:.2f}×", f"{peaks.worker:.2f} GB"
                print_row(work, f"{ours:.3g} s", peer, f"{theirs:.3g} s", ratio, peak)
    shutil.rmtree(folder)


def compare_one(comparison, bench, entries):
    compare_all([partial(comparison, entries=entries)], bench)


def measure(bench):
    compare_live(bench, bench.size([(100_000, 128), (ENTRIES, EMBEDDING_LENGTH)], [(400, 128)]))
    single_photo = [partial(against_lbph, method) for method in ("mblbp-boost", "lbp-chi2")]
    comparisons = [*single_photo, against_kernel, against_faiss]
    comparisons += [clustered_against_faiss, duplicates_against_faiss]
    limits.at_each_level(
        partial(compare_all, comparisons), bench, partial(compare_all, [against_faiss])
    )
    print(f"\n{limits.METHOD}")


#: For each case, its usual number of entries, and what measures it.
CASES = {
    "live-small": (100_000, lambda bench, entries: compare_live(bench, [(entries, 128)])),
    "live-large": (ENTRIES, lambda bench, entries: compare_live(bench, [(entries, 512)])),
    "exact": (ENTRIES, partial(compare_one, against_faiss)),
    "clustered": (ENTRIES, partial(compare_one, clustered_against_faiss)),
    "duplicates": (200_000, partial(compare_one, duplicates_against_faiss)),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--entries", type=int, help="instead of the case's usual number")
    options = parser.parse_args()
    describe_machine()
    entries, run = CASES[options.case]
    with tempfile.TemporaryDirectory() as scratch:
        run(Workbench(Path(scratch), None), options.entries or entries)


if __name__ == "__main__":
    main()
