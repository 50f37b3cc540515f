"""Rows of counts laid side by side, so that a vector holds one feature of many."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import item, put

#: A cache line of counts.
_LINE = 32


def transposed_panels(rows: Array, lanes: int, order: Array | None = None) -> Array:
    """Turn uint16 (rows, features) into (panels, features, lanes): one row in each lane.

    `lanes` is a multiple of 32, and those beyond the rows mean nothing.
    `order` permutes the features.
    """
    panels = with_slack((-(-len(rows) // lanes), rows.shape[1], lanes), np.uint16)
    if len(rows) % lanes:
        panels[-1] = 0
    places = np.arange(rows.shape[1]) if order is None else np.argsort(order)
    firsts = np.arange(0, len(rows), _LINE)
    origins = firsts // lanes * rows.shape[1] * lanes + firsts % lanes
    _transpose(frozen(rows, np.uint16), origins, places * lanes, panels)
    return panels


@kernel
def _transpose(rows: Array, origins: Array, places: Array, panels: Array) -> None:
    last, features = rows.shape[0] - 1, rows.shape[1]
    for band in range(origins.size):
        first = band * _LINE
        for feature in range(features):
            target = item(origins, band) + item(places, feature)
            for k in range(_LINE):
                row = first + k if first + k < last else last
                put(panels, target + k, item(rows, row * features + feature))
