"""Figures over folds, whose models' scores share no scale and so cannot be pooled."""

from typing import Any

import numpy as np

_ROC_POINTS = 120


def accuracy_of_folds(accuracies: list[float]) -> dict[str, Any]:
    count = len(accuracies)
    error = float(np.std(accuracies, ddof=1) / np.sqrt(count)) if count > 1 else None
    return {"accuracy": _mean(accuracies), "accuracy_error": error, "fold_accuracies": accuracies}


def mean_of_folds(folds: list[dict[str, Any]]) -> dict[str, Any]:
    """For each mask, counts are added and rates averaged. A rate that a fold lacks is null."""
    return {name: _mean_mask([masks[name] for masks in folds]) for name in folds[0]}


def _mean_mask(folds: list[dict[str, Any]]) -> dict[str, Any]:
    searches = [fold["identification"] for fold in folds]
    ranks = min(len(search["cmc"]) for search in searches)
    return {
        "genuine": sum(fold["genuine"] for fold in folds),
        "impostor": sum(fold["impostor"] for fold in folds),
        "eer": _mean([fold["eer"] for fold in folds]),
        "vr_at_far": {
            far: _mean([fold["vr_at_far"][far] for fold in folds]) for far in folds[0]["vr_at_far"]
        },
        "reasons": {k: f"In a fold: {v}" for fold in folds for k, v in fold["reasons"].items()},
        "roc": _mean_roc(folds) if all(fold["roc"] for fold in folds) else None,
        "identification": {
            "enrolled": sum(search["enrolled"] for search in searches),
            "unenrolled": sum(search["unenrolled"] for search in searches),
            "rank_1": _mean([search["rank_1"] for search in searches]),
            "cmc": np.mean([search["cmc"][:ranks] for search in searches], axis=0).tolist(),
        },
    }


def _mean_roc(folds: list[dict[str, Any]]) -> dict[str, Any]:
    fars = np.geomspace(1 / min(fold["impostor"] for fold in folds), 1, _ROC_POINTS)
    rates = [
        np.take(fold["roc"]["vr"], np.searchsorted(fold["roc"]["far"], fars, side="right") - 1)
        for fold in folds
    ]
    return {"far": fars.tolist(), "vr": np.mean(rates, axis=0).tolist()}


def _mean(rates: list[Any]) -> float | None:
    return None if not rates or None in rates else float(np.mean(rates))
