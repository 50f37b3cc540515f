"""What the report says of each method's model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.report import model_plots
from distlbp.report.canvas import Plot
from distlbp.report.table import Number, Rows, Table, rate
from distlbp.stores.runs import MODEL, fold_folders
from distlbp.stores.store import Store


@dataclass
class Learnt:
    """`plots` are by file name, each with a description."""

    facts: list[str] = field(default_factory=list)
    plots: dict[str, tuple[Plot, str]] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    fault: str = ""


def describe_model(results: dict[str, Any], name: str, folder: Location) -> Learnt:
    from distlbp.methods import METHODS

    if name not in METHODS:
        return Learnt(["Its features were computed elsewhere, so there is no model to show."])
    folds = len(results["protocol"]["folds"])
    location = fold_folders(folder, name, folds)[0] / MODEL
    try:
        model = Store.open(location, "model").small
    except (DistlbpError, OSError) as error:
        return Learnt(fault=f"The model cannot be shown. {error}")
    if [model.attrs["fingerprint"]] != results["methods"][name].get("models", [])[:1]:
        return Learnt(fault=f"The model in {location} is of another run, so it is not shown.")

    learnt = Learnt()
    if images := model.sizes["training_image_index"]:
        whose = f"The model of fold 1 of {folds}" if folds > 1 else "The model"
        subjects = model.sizes["training_subject_index"]
        learnt.facts.append(f"{whose} was trained on {images:,} images of {subjects:,} subjects.")
    else:
        learnt.facts.append("This method learns nothing from the training faces.")
    if "refiner_mean" in model:
        learnt.facts.append("It refines the detector's landmarks, as learnt from those images.")
    if "stump_scale" in model:
        _add_stumps(learnt, model, name)
    if "code_count" in model:
        _add_scales(learnt, model, name)
    if "lpp_output" in model.sizes:
        learnt.facts.append(f"LPP keeps {model.sizes['lpp_output']:,} dimensions.")
    if "region_weight" in model:
        weights = model["region_weight"].to_numpy()
        if np.ptp(weights):
            plot = model_plots.region_weights(model)
            learnt.facts.append("Lighter regions weigh more.")
            learnt.plots[f"{name}-region-weights"] = plot, "The grid of regions, and their weights"
        else:
            learnt.facts.append("Its {}×{} regions weigh the same.".format(*weights.shape))
    if learnt.plots and model.attrs["alignment"] != "none":
        learnt.facts.append("Rings in the maps mark the eyes.")
    return learnt


def _add_stumps(learnt: Learnt, model: xr.Dataset, name: str) -> None:
    pairs = model.attrs["training_pairs"]
    rejects, accepts = (float(model[f"curve_false_{kind}"][-1]) for kind in ("rejects", "accepts"))
    learnt.facts.append(
        f"Boosting chose {model.sizes['stump']:,} stumps from {model.attrs['candidates']:,} "
        f"candidates. In training they misjudge {round(rejects * pairs['genuine']):,} of "
        f"{pairs['genuine']:,} genuine pairs and {round(accepts * pairs['impostor']):,} of "
        f"{pairs['impostor']:,} impostor pairs."
    )
    learnt.plots[f"{name}-training"] = model_plots.training_curve(model), "The training curve"
    learnt.plots[f"{name}-windows"] = model_plots.chosen_windows(model), "The chosen windows"


def _add_scales(learnt: Learnt, model: xr.Dataset, name: str) -> None:
    chosen, weights = model["stump_scale"].to_numpy(), np.abs(model["stump_weight"].to_numpy())
    first = ", ".join(map(str, chosen[: model_plots.FIRST_PICKS]))
    learnt.facts.append(f"The first stumps have the scales {first}.")
    learnt.plots[f"{name}-scales"] = model_plots.chosen_scales(model), "Stumps at each scale"
    rows: Rows = []
    for scale, counts, labels in zip(
        model["scale"].data.tolist(),
        model["code_count"].data,
        model["code_label"].data,
        strict=True,
    ):
        plot = model_plots.code_histograms(model, scales=[scale])
        learnt.plots[f"{name}-codes-{scale}"] = plot, f"The histogram of codes at scale {scale}"
        picks = np.flatnonzero(chosen == scale)
        rows.append(
            [
                f"{scale}×{scale}",
                Number(len(picks)),
                rate(float(weights[picks].sum() / weights.sum())),
                Number(int(picks[0]) + 1 if len(picks) else None),
                Number(model_plots.uniform_among_top(counts)),
                rate(float(counts[labels < labels.max()].sum() / counts.sum())),
            ]
        )
    header = ["Scale", "Stumps", "Share of weight", "First pick", "Uniform among the top 58"]
    header.append(f"Pixels with a top {model.attrs['parameters']['codes']} code")
    learnt.tables.append(Table(f"{name}-scales", "Scales", header, rows, "Shares are in %."))
