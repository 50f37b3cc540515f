"""Exact verification and identification metrics, from tiles of scores or lists of pairs."""

from distlbp.evaluation.analysis import Evaluation, compare
from distlbp.evaluation.calibration import Calibration
from distlbp.evaluation.groups import check_groups
from distlbp.evaluation.listed_pairs import best_threshold, evaluate_pairs
from distlbp.evaluation.masks import check_mask_forms, check_masks, names_a_file
from distlbp.evaluation.matrix import evaluate_matrix
from distlbp.evaluation.passes import Checkpoints
from distlbp.evaluation.request import Failures, Request, point_key
from distlbp.evaluation.tiles import ArrayTiles, BeeTiles, ScoreMatrix, Tiles

__all__ = [
    "ArrayTiles",
    "BeeTiles",
    "Calibration",
    "Checkpoints",
    "Evaluation",
    "Failures",
    "Request",
    "ScoreMatrix",
    "Tiles",
    "best_threshold",
    "check_groups",
    "check_mask_forms",
    "check_masks",
    "compare",
    "evaluate_matrix",
    "evaluate_pairs",
    "names_a_file",
    "point_key",
]
