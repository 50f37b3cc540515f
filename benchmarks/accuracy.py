"""Every figure of docs/accuracy.md and docs/papers.md, as `distlbp run` gives it.

FACES holds orl/, yale-b/ and lfw/, each with a manifest.csv; lfw/ also has View 2's pairs.txt,
and blufr.csv with BLUFR's ten splits.
Each line of output is one method's result, after the command that gives it.
"""

import argparse
from pathlib import Path

import numpy as np

import distlbp
from distlbp.kernels.patterns import UNIFORM_BINS, uniform_table

SETS = ("lfw", "yale-b", "orl")
BOOSTED = ["mblbp-boost", "lbp-boost"]
OTHERS = ["lbp-chi2", "cbp-lpp", "gabor"]
SMALL_CHI2 = {"lbp-chi2.size": 64, "lbp-chi2.grid": 8}
FRONTAL_LFW_MODEL = "lfw/frontal/highdim-lbp/seed-0/model.zarr"
LEVELS = {
    "blur": [1, 2, 4],
    "noise": [5, 10, 25],
    "dark": [0.3, 0.1],
    "small": [2, 4, 8],
    "jpeg": [30, 10],
    "cover": [0.3],
}
WITHOUT_DEGRADED_COPIES = {"mblbp-boost": {"normalize": "none"}, "highdim-lbp": {"restore": False}}
ABLATIONS = {
    "mblbp-boost": {
        "lfw": [
            {"mirror": False},
            {"focus": 0},
            {"landmarks": False},
            {"impostor_pairs": 60_000},
            {"sides": (16, 32), "stride": 8},
        ],
        "yale-b": [{"views": 1}],
        "orl": [{"views": 1}],
    },
    "highdim-lbp": {
        "lfw": [
            {"radii": 1, "cell_sides": 10},
            {"landmarks": False},
            {"mirror": False},
            {"ridge": 0.001},
            {"between_scale": 1},
        ],
        "yale-b": [{"prior_subjects": 0}],
        "orl": [{"jitter": 0}],
    },
}


def defaults():
    for name in SETS:
        yield name, "default", {"methods": [*BOOSTED, *OTHERS, "highdim-lbp"]}
        for seed in (1, 2):
            yield name, f"seed-{seed}", {"methods": ["mblbp-boost", "highdim-lbp"], "seed": seed}


def frontal():
    learners = {
        "methods": ["highdim-lbp", "mblbp-boost", "bayes=mblbp-boost"],
        "settings": {"bayes.scoring": "joint-bayes"},
    }
    for name in SETS:
        yield name, "frontal", learners | {"frontalize": True, "seed": [0, 1, 2]}
    for name in ("yale-b", "orl"):
        others = {"methods": ["lbp-boost", *OTHERS], "models": {"lfw": FRONTAL_LFW_MODEL}}
        yield name, "frontal-others", others | {"frontalize": True, "assume_aligned": True}


def poor_photos():
    models = {"highdim": FRONTAL_LFW_MODEL, "mblbp": "lfw/default/mblbp-boost/model.zarr"}
    options = {"methods": ["lbp-chi2"], "models": models, "degrade": LEVELS}
    yield "lfw", "poor", options | {"where": "split == 'test' and subject >= 'S'"}


def lfw_protocols():
    best = {"methods": ["highdim-lbp"], "frontalize": True, "settings": {"restore": False}}
    yield "lfw", "view-2", best | {"pairs": "pairs.txt"}
    yield "lfw", "view-2-chi2", {"methods": ["lbp-chi2"], "pairs": "pairs.txt"}
    yield "lfw", "blufr", best | {"manifest": "blufr.csv", "store_scores": False}


def mblbp_paper():
    settings = {f"{method}.preset": "paper" for method in BOOSTED}
    for name in SETS:
        for size in (1, 4):
            options = {"methods": [*BOOSTED, *OTHERS], "settings": settings, "template_size": size}
            yield name, "paper", options


def cbp_paper():
    for name in SETS:
        kfold = {"protocol": "kfold", "min_images": 10, "methods": OTHERS, "settings": SMALL_CHI2}
        yield name, "kfold", kfold | {"degrade": {"noise": [10, 25]}}
        yield name, "noise", kfold | {"noise": 10}


def boosted_kfold():
    for name in SETS:
        kfold = {"protocol": "kfold", "min_images": 10, "methods": BOOSTED}
        yield name, "boosted-kfold", kfold | {"settings": {"preset": "paper", "stumps": 300}}


def ablations():
    for method, by_set in ABLATIONS.items():
        for name, changes in by_set.items():
            for number, settings in enumerate([{}, *changes]):
                settings = WITHOUT_DEGRADED_COPIES[method] | settings
                options = {"protocol": "holdout", "methods": [method], "settings": settings}
                yield name, f"{method}-{number}", options


GROUPS = {
    group.__name__: group
    for group in (
        defaults,
        frontal,
        poor_photos,
        lfw_protocols,
        mblbp_paper,
        cbp_paper,
        boosted_kfold,
        ablations,
    )
}


def describe_rates(mask, result):
    rates = {f"VR@{far}": mask["vr_at_far"].get(far) for far in ("0.0001", "0.001", "0.01")}
    rates |= {"EER": mask["eer"], **{k: result.get(k) for k in ("accuracy", "accuracy_error")}}
    return [f"{name} {100 * rate:.2f}" for name, rate in rates.items() if rate is not None]


def describe(result, model_path):
    words = describe_rates(result["masks"]["all"], result)
    if "seconds_per_probe" in result:
        words.append(f"{1000 * result['seconds_per_probe']:.2f} ms a probe")
    model = distlbp.open_dataset(model_path) if model_path.exists() else {}
    if "curve_stumps" in model:
        errors = model["curve_false_rejects"].values, model["curve_false_accepts"].values
        clean = model["curve_stumps"].values[sum(errors) == 0]
        words.append("training FRR {:.2%} FAR {:.2%}".format(*(each[-1] for each in errors)))
        words.append(f"no training error at {clean[0]:.0f} stumps" if len(clean) else "never 0")
    if "code_count" in model:
        commonest = np.argsort(-model["code_count"].values, axis=1, kind="stable")[:, :58]
        uniform = (uniform_table()[commonest] < UNIFORM_BINS - 1).sum(axis=1)
        scales = model["stump_scale"].values
        words.append(f"uniform among the top 58 codes {uniform.tolist()}")
        words.append(f"first scales {scales[:5].tolist()}")
        words.append(f"stumps by scale {np.unique(scales, return_counts=True)[1].tolist()}")
    return ", ".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path, metavar="FACES")
    parser.add_argument("out", type=Path, metavar="OUT", help="a rerun resumes here")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    arguments = parser.parse_args()
    with distlbp.connect():
        for name, folder, options in (run for group in arguments.only for run in GROUPS[group]()):
            source = arguments.faces / name / options.pop("manifest", "manifest.csv")
            out = arguments.out / name / folder
            if "noise" not in options and source.name == "manifest.csv":
                distlbp.ingest(source, source := arguments.out / name / "faces.zarr")
            if "pairs" in options:
                options["pairs"] = arguments.faces / name / options["pairs"]
            for label, model in options.get("models", {}).items():
                options["models"][label] = arguments.out / model
            results = distlbp.run(source, out, **options)
            print(results["run"]["command"])
            for method, result in results["methods"].items():
                print(f"  {method}: {describe(result, out / method / 'model.zarr')}", flush=True)
                for damage, mask in result.get("degraded", {}).items():
                    print(f"    {damage}: {', '.join(describe_rates(mask, mask))}", flush=True)


if __name__ == "__main__":
    main()
