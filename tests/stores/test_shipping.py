import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis.extra.numpy import arrays, integer_dtypes

from distlbp import DistlbpError
from distlbp.stores.building import building
from distlbp.stores.shipping import Packed, StoredTable
from distlbp.stores.tables import as_coordinates


@given(arrays(integer_dtypes(endianness="="), 5))
def test_packed_integers_arrive_as_they_were(values):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(Packed(values))), values, strict=True)


def test_workers_read_from_the_store_just_what_it_holds(tmp_path, rng):
    def publish(table):
        with building(tmp_path / "store", "pair scores", "stamp") as build:
            return build.publish(xr.Dataset(coords=as_coordinates(table, "query", "query_")))

    numbers = rng.integers(10**9, size=5000)
    table = pd.DataFrame({"age": numbers, "eye": numbers / 7, "path": numbers.astype(str)})
    table.loc[7, "eye"] = np.nan
    store, rows = publish(table.assign(day=pd.Timestamp("2004-01-31"))), np.arange(1, 5000, 2)
    chosen = table.iloc[rows].reset_index(drop=True)
    changed = chosen.assign(age=chosen["path"], eye=1.0, new=True, day=pd.Timestamp("2004-01-31"))
    sent = [pickle.dumps(StoredTable(t, store.location, rows, "query_")) for t in (chosen, changed)]
    assert len(sent[0]) < 2000
    for data, expected in zip(sent, (chosen, changed), strict=True):
        passed_on = pickle.dumps(pickle.loads(data))  # As by the scheduler.
        pd.testing.assert_frame_equal(pickle.loads(passed_on).table, expected)
    publish(table.assign(age=0))
    with pytest.raises(DistlbpError, match=r"query_age.* changed"):
        pickle.loads(sent[0]).table  # noqa: B018
