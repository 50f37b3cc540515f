"""Boosting against the release on two cores, from a faces store, with the kernels compiled.

The release trains on two workers, which are already up. The paper's experiment is on drawn faces.
"""

import distlbp
from benchmarks.common import NO_SLOWER, print_header, print_row
from benchmarks.training_jobs import TOY, experiment, paper_manifest, run, training


def measure(bench):
    distlbp.ingest(bench.small_source, small := bench.folder / "small-faces.zarr")
    stores, settings = [bench.faces.encoding["source"], small], bench.size({}, TOY)
    workers = bench.size(2, 0)

    def both(job, **options):
        ours = run(bench.ours, job, settings=settings, **options)
        return ours, ours if bench.is_toy else run(bench.release, job, settings=settings, **options)

    on_workers, released = both(training, stores=stores, workers=workers)
    on_threads = on_workers
    if workers:
        on_threads = run(bench.ours, training, settings=settings, stores=stores, workers=0)
    print_header("Training", "On threads", "On two workers", "The release", "Test VR at FAR 0.1%")
    sets = ["the large set", "the small set"]
    for name, *runs in zip(sets, on_threads, on_workers, released, strict=True):
        seconds, rates = zip(*runs, strict=True)
        assert rates[0] == rates[1]
        compared = f"{rates[0] or 0:.1%} against {rates[2] or 0:.1%}"
        print_row(name, *(f"{each:.1f} s" for each in seconds), compared)
        bench.gap(f"Boosting on {name}", seconds[0], "the release", seconds[2], NO_SLOWER)

    ours, released = both(experiment, manifest=paper_manifest(bench), workers=workers)
    print_header("Work", "On two workers", "The release")
    print_row("The paper's experiment", f"{ours:.1f} s", f"{released:.1f} s")
    bench.gap("The paper's experiment", ours, "the release", released, NO_SLOWER)
