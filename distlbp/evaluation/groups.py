"""Errors for each value of a metadata column, at one threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation.tallies import Partition
from distlbp.formats.columns import metadata_name

MOST_GROUPS = 1000


@dataclass(frozen=True, eq=False)
class Groups:
    """The values of a column, as text.

    Two more parts follow theirs, for blank queries and blank targets, which so never match.
    """

    values: list[str]
    parts: Partition

    @classmethod
    def of(cls, column: str, query: pd.DataFrame | None, target: pd.DataFrame | None) -> "Groups":
        if query is None or target is None:
            raise DistlbpError(f"Cannot group by '{column}': these scores come without metadata.")
        if metadata_name(column) in query:  # As in rules, the user's column goes before ours.
            column = metadata_name(column)
        if column not in query:
            raise DistlbpError(
                f"Cannot group by '{column}': there is no such column. "
                f"Choose from {some_of(query.columns, 30)}."
            )
        both = pd.concat([table[column] for table in (query, target) if column in table])
        codes, values = pd.factorize(both.mask(both == ""), sort=True)
        if len(values) > MOST_GROUPS:
            raise DistlbpError(
                f"Cannot group by '{column}': it has {len(values):,} values, and the limit is "
                f"{MOST_GROUPS:,}. Add a column that gathers them into fewer groups."
            )
        of_query = codes[: len(query)]
        of_target = codes[len(query) :] if column in target else np.full(len(target), -1)
        parts = Partition(
            np.where(of_query < 0, len(values), of_query).astype(np.int32),
            np.where(of_target < 0, len(values) + 1, of_target).astype(np.int32),
            len(values) + 2,
        )
        texts = [str(value) for value in pd.Index(values).astype(str)]
        # A blank makes pandas hold whole numbers as floats.
        whole = pd.api.types.is_float_dtype(both)
        return cls([text.removesuffix(".0") if whole else text for text in texts], parts)

    def describe(self, by_query: Array, within: Array) -> list[dict[str, Any]]:
        """One entry for each group with any pair, from two `Tally` results at one threshold."""
        return [
            {
                "value": value,
                **_errors(by_query[0, ..., part]),
                "within": _errors(within[0, ..., part]),
            }
            for part, value in enumerate([*self.values, None])
            if by_query[0, :, 0, part].any()
        ]


def check_groups(by: Sequence[str], query: pd.DataFrame, target: pd.DataFrame) -> None:
    """Refuse a column that cannot be grouped by, before there are any scores."""
    for column in by:
        Groups.of(column, query, target)


def error_rates(
    genuine: int, impostor: int, false_accepts: int, false_rejects: int
) -> dict[str, Any]:
    return {
        "genuine": genuine,
        "impostor": impostor,
        "false_accepts": false_accepts,
        "false_rejects": false_rejects,
        "far": false_accepts / impostor if impostor else None,
        "frr": false_rejects / genuine if genuine else None,
    }


def _errors(counts: Array) -> dict[str, Any]:
    (impostor, false_accepts), (genuine, true_accepts) = counts.tolist()
    return error_rates(genuine, impostor, false_accepts, genuine - true_accepts)
