"""Plots of results, models and faces, among them the figures of both papers.

Each function returns a matplotlib `Figure`, which Jupyter displays and `savefig` writes. None
uses pyplot or leaves matplotlib's settings changed.
"""

from distlbp.plots.code_images import cbp_codes, coded_faces, difference_images
from distlbp.plots.curves import cmc, det, discard, gallery_sizes, open_set, roc
from distlbp.plots.models import (
    chosen_scales,
    chosen_windows,
    code_histograms,
    region_weights,
    training_curve,
)
from distlbp.plots.summaries import degradation, false_matches, score_distributions, sweep

__all__ = [
    "cbp_codes",
    "chosen_scales",
    "chosen_windows",
    "cmc",
    "code_histograms",
    "coded_faces",
    "degradation",
    "det",
    "difference_images",
    "discard",
    "false_matches",
    "gallery_sizes",
    "open_set",
    "region_weights",
    "roc",
    "score_distributions",
    "sweep",
    "training_curve",
]
