"""Scoring listed pairs alone, for protocols such as LFW's."""

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.locations import PathLike
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.precision import suited
from distlbp.stores.building import building
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.features import Features
from distlbp.stores.tables import as_coordinates

_PAIRS_PER_TASK = 512


def match_pairs(features: Features, pairs: pd.DataFrame, scores: PathLike) -> Array:
    """Score and store the pairs whose `query` and `target` are positions in `features`."""
    samples = features.samples
    rows = samples.rows[pairs[["query", "target"]].to_numpy()]
    with building(scores, "pair scores", fingerprint(samples.attrs["fingerprint"], rows)) as build:
        if earlier := build.finished():
            values = earlier.small["score"].to_numpy()
        else:
            work = np.split(rows, range(_PAIRS_PER_TASK, len(rows), _PAIRS_PER_TASK))
            stage = f"match {samples.attrs['method']}"
            comparator = suited(features.comparator, [samples.array])
            values = np.concatenate(map_tasks(stage, _score, work, samples.array, comparator))
        coordinates = as_coordinates(pairs.drop(columns=["query", "target"]), "pair")
        for side in ("query", "target"):
            coordinates |= as_coordinates(samples.table.iloc[pairs[side]], "pair", f"{side}_")
        attrs = {key: samples.attrs[key] for key in ("method", "model")}
        build.publish(xr.Dataset({"score": ("pair", values)}, coordinates, attrs))
    return values


def _score(rows: Array, features: ChunkedArray, comparator: Comparator) -> Array:
    pairs = features.take(rows.ravel()).reshape(len(rows), 2, -1)
    return comparator.pairs(pairs[:, 0], pairs[:, 1])
