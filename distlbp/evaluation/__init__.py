"""Exact verification and identification metrics, from tiles of scores or lists of pairs."""

from distlbp.evaluation.analysis import Evaluation, compare
from distlbp.evaluation.calibration import Calibration
from distlbp.evaluation.groups import check_groups
from distlbp.evaluation.masks import check_masks
from distlbp.evaluation.matrix import evaluate_matrix
from distlbp.evaluation.pairs import best_threshold, evaluate_pairs
from distlbp.evaluation.request import Request
from distlbp.evaluation.tiles import ArrayTiles, BeeTiles, ScoreMatrix, TileSource

__all__ = [
    "ArrayTiles",
    "BeeTiles",
    "Calibration",
    "Evaluation",
    "Request",
    "ScoreMatrix",
    "TileSource",
    "best_threshold",
    "check_groups",
    "check_masks",
    "compare",
    "evaluate_matrix",
    "evaluate_pairs",
]
