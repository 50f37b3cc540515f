"""A list of pairs, as rows of a face table."""

import pandas as pd

from distlbp.formats.pairs import PairList
from distlbp.locations import PathLike


def read_pairs(path: PathLike, table: pd.DataFrame) -> pd.DataFrame:
    """Read a list of pairs, in LFW's form or any other, and find its images in a face table.

    Returns
    -------
    pandas.DataFrame
        `fold` (from 0), `query` and `target` (row positions in `table`), and `genuine` if the
        list says it; in the list's order.
    """
    return PairList.read(path).rows(table)
