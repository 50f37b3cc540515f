"""Open-set error rates of a gallery, and what detection costs in verification rate.

Takes a manifest with eyes and a split into train and test, such as LFW's development split.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import distlbp

FPIRS = (0.01, 0.1)
SEEDS = (0, 1, 2)


def open_set(faces, method, folder, draws):
    """A third of the test subjects are never enrolled. The others' last images are probes."""
    model = distlbp.train(faces, folder / "model.zarr", method)
    features = distlbp.encode(model, faces, folder / "tested.zarr", where="split == 'test'")
    subjects = pd.Series(features["subject"].values.tolist())
    is_last = subjects.duplicated() & ~subjects.duplicated(keep="last")
    rates = []
    for draw in range(draws):
        names = np.random.default_rng(draw).permutation(sorted(set(subjects)))
        is_stranger = subjects.isin(names[::3])
        is_mate = is_last & ~is_stranger
        with distlbp.Gallery(folder / f"gallery-{draw}.zarr") as gallery:
            gallery.enroll(features.isel(sample=~(is_stranger | is_mate).to_numpy()), model=model)
            probes = features.isel(sample=(is_stranger | is_mate).to_numpy())
            truth = subjects.where(is_mate)[is_stranger | is_mate].to_numpy()
            for fpir in FPIRS:
                found = gallery.search(probes, top=1, fpir=fpir).probes
                named, mated = np.array([probe.identity for probe in found]), pd.notna(truth)
                # As in calibration, each stranger counts once, however many images they have.
                strangers = pd.Series(pd.notna(named[~mated])).groupby(subjects[is_stranger].values)
                errors = strangers.mean().mean(), (named != truth)[mated].mean()
                rates.append((fpir, len(strangers), *errors))
    for fpir, part in pd.DataFrame(rates, columns=["asked", "n", "fpir", "fnir"]).groupby("asked"):
        print(
            f"| {method} | {fpir} | {part['n'].mean():,.0f} | {part['fpir'].mean():.4f} "
            f"| {part['fpir'].std():.4f} | {part['fnir'].mean():.3f} |"
        )


def verification(faces, name, methods, folder):
    options = {"methods": methods, "intervals": False, "store_scores": False}
    runs = [distlbp.run(faces, folder / f"seed-{seed}", seed=seed, **options) for seed in SEEDS]
    for method in methods:
        rates = pd.DataFrame(run["methods"][method]["masks"]["all"]["vr_at_far"] for run in runs)
        cells = " | ".join(f"{100 * rates[far].mean():.1f}" for far in ("0.01", "0.001"))
        print(f"| {method} | {name} | {runs[0]['failures_to_enrol']} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--method", action="append", help="by default lbp-chi2 and cbp-lpp")
    parser.add_argument("--detector", help="YuNet's weights; by default from the model hub")
    parser.add_argument("--draws", type=int, default=10, help="of the subjects never enrolled")
    parser.add_argument("--out", help="a folder in which to keep the stores for the next time")
    options = parser.parse_args()
    methods = options.method or ["lbp-chi2", "cbp-lpp"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.out or scratch)
        given, detected = folder / "given.zarr", folder / "detected.zarr"
        distlbp.ingest(options.manifest, given)
        start = time.process_time()
        distlbp.ingest(options.manifest, detected, detect=True, detector=options.detector)
        print(f"Ingest with detection took {time.process_time() - start:.0f} s of CPU.\n")

        print("| Method | Landmarks | Failures to enrol | VR at FAR 1% | VR at FAR 0.1% |")
        print("|---|---|---|---|---|")
        verification(given, "manifest", methods, folder / "given")
        verification(detected, "`--detect`", methods, folder / "detected")

        print("\n| Method | `--fpir` | Strangers | Mean FPIR | Its deviation | FNIR |")
        print("|---|---|---|---|---|---|")
        for method in methods if options.draws else ():
            open_set(given, method, folder / "given" / method, options.draws)


if __name__ == "__main__":
    main()
