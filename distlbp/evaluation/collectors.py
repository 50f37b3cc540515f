"""Collectors, which reduce a matrix block by block, and the keys as which they see its scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.counting import NAN_KEY, best_by_row, keys_of, scores_of


@dataclass(frozen=True, eq=False)
class Scale:
    """The map between scores and their keys: the int32 values, in the same order, that are counted.

    Attributes
    ----------
    values
        Ascending float64 scores, whose positions are the keys. None for float32 scores, whose
        bits give the keys.
    is_sample
        `values` are only some of the scores, so a key stands for all those up to the next.
    """

    values: Array | None = None
    is_sample: bool = False

    def scores(self, keys: Array) -> Array:
        """The lowest score of each key."""
        if self.values is None:
            return scores_of(keys)
        return self.values.take(keys, mode="clip")

    def highest(self, keys: Array) -> Array:
        """An upper bound on the scores of each key."""
        if not self.is_sample:
            return self.scores(keys)
        below_next = np.nextafter(self.scores(keys + 1), -np.inf)
        return np.asarray(np.maximum(below_next, self.scores(keys)))

    def keys(self, thresholds: Array) -> Array:
        """The lowest key that each float64 threshold accepts; NaN accepts nothing."""
        if self.values is None:
            with np.errstate(over="ignore"):
                rounded = thresholds.astype(np.float32)
            keys = keys_of(rounded)
            keys = np.where(rounded < thresholds, keys + 1, keys)
        else:
            keys = np.searchsorted(self.values, thresholds).astype(np.int32)
        return np.where(np.isnan(thresholds), NAN_KEY, keys)

    def bits(self, scores: Array) -> Array:
        """The scores as the int32 array that the counting kernels take."""
        if self.values is None:
            return np.asarray(scores, np.float32).view(np.int32)
        flat = scores.ravel()
        bits = np.empty(scores.size, np.int32)
        order = np.argsort(flat)  # Searching in order keeps to the cache.
        bits[order] = np.searchsorted(self.values, flat[order], "right") - 1
        bits[np.isnan(flat)] = NAN_KEY
        return bits.reshape(scores.shape)


@dataclass(frozen=True, eq=False)
class Block:
    """A tile of scores under one mask.

    Attributes
    ----------
    bits
        int32 (rows, columns): the scores, from `Scale.bits`.
    labels
        uint8 (rows, columns): genuine, impostor or ignored.
    mirrored
        The block also stands for its mirror image below the diagonal.
    """

    mask: str
    rows: slice
    columns: slice
    bits: Array
    labels: Array
    mirrored: bool

    @property
    def weight(self) -> int:
        """How many cells of the matrix each of the block's stands for."""
        return 2 if self.mirrored else 1

    @cached_property
    def best_keys(self) -> Array:
        """int32 (2, rows): each row's highest impostor and genuine key."""
        best = np.empty((2, len(self.bits)), np.int32)
        best_by_row(self.bits, self.labels, best)
        return best


class Collector(ABC):
    """A reduction over the blocks of one mask, whose result does not depend on their order.

    A result is a small sequence of arrays, which a checkpoint gives back as a list.
    """

    @abstractmethod
    def start(self) -> Any:
        """A task's working state, before any block."""

    @abstractmethod
    def add(self, state: Any, block: Block) -> None:
        """Update the state with a block."""

    def finish(self, state: Any) -> Any:
        """The task's result."""
        return state

    def collect(self, block: Block) -> Any:
        """The result for one block alone."""
        state = self.start()
        self.add(state, block)
        return self.finish(state)

    @abstractmethod
    def merge(self, results: list[Any]) -> Any:
        """One result from several, which stay unchanged.

        Every merging task holds this method, so it is static where the collector has large arrays.
        """


#: By mask and a name of the caller's choice.
Collectors = dict[tuple[str, str], Collector]
Collected = dict[tuple[str, str], Any]
