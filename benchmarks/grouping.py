"""`group` of embeddings against FAISS's flat search of the set in itself.

FAISS's time is that of a fiftieth of the queries, scaled up: its search is linear in them.
"""

import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import adjusted_rand_score

import distlbp
from benchmarks.common import peak_memory, print_header, print_row, timed

LENGTH, IMAGES, NEIGHBOURS = 512, 5, 17


def measure(bench):
    import faiss

    count, rng = bench.size(200_000, 500), np.random.default_rng(0)
    truth = rng.permutation(count) // IMAGES
    rows = rng.standard_normal((count // IMAGES, LENGTH), np.float32)[truth]
    rows += rng.standard_normal(rows.shape, np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    np.save(file := bench.folder / "grouping.npy", rows)
    table = pd.DataFrame({"path": np.arange(count).astype(str)})
    distlbp.import_embeddings(file, table, store := bench.folder / "grouping.zarr")

    index, attempts = faiss.IndexFlatIP(LENGTH), []
    index.add(rows)
    queries = rows[: count // 50].copy()
    for block in (1024, 8192):
        faiss.cvar.distance_compute_blas_database_bs = block
        attempts.append(timed(lambda index=index: index.search(queries, NEIGHBOURS))[0])
    theirs = min(attempts) * count / len(queries)
    index.reset()
    del rows

    workers = bench.size(psutil.cpu_count(), 1)
    with distlbp.connect(workers=workers, memory="2GB") as client, peak_memory(client) as peaks:
        ours, found = timed(lambda: distlbp.group(store))
    assert adjusted_rand_score(truth, found["group"]) > 0.99
    work = f"`group` of {count:,} × {LENGTH}"
    print_header("Work", "distlbp", "FAISS, scaled", "Speed ratio", "Peak of a process")
    peak = f"{max(peaks.worker, peaks.driver):.2f} GB"
    print_row(work, f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}×", peak)
    bench.gap(work, ours, "FAISS `IndexFlatIP`", theirs, 2)
