import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st
from numcodecs import VLenUTF8

from distlbp.locations import Location
from distlbp.stores.coordinates import (
    as_coordinates,
    decode_texts,
    encode_texts,
    from_coordinates,
    with_numpy_texts,
)
from distlbp.stores.read import Store, for_user, open_dataset
from distlbp.stores.write import write_contents

PATHS = np.array([f"é/{n}" * (n % 5) for n in range(40_000)], "T")


@given(
    st.lists(st.text(), min_size=1) | st.lists(st.text("a\0\2", min_size=2, max_size=2), min_size=1)
)
@example(["ab", "c", "def"])  # As long in all as if each were as long as the first.
@example(["", ""])
def test_text_is_coded_as_zarr_codes_it(values):
    chunk = encode_texts(np.array(values, "T"))
    assert chunk[:-4] == VLenUTF8().encode(np.array(values, object))
    assert decode_texts(np.frombuffer(chunk[:-4], np.uint8)).tolist() == values


def test_xarray_reads_a_long_column(tmp_path):
    small = xr.Dataset({"note": ("sample", PATHS[::-1])}, {"path": ("sample", PATHS)})
    write_contents(Location.of(tmp_path), "model", small, None)
    assert small["path"].values.tolist() == PATHS.tolist()
    for found in xr.open_zarr(tmp_path), open_dataset(tmp_path):
        assert found.equals(small)


@pytest.mark.parametrize(
    "use",
    [
        lambda d: d,
        lambda d: d.isel(sample=7),
        lambda d: d.isel(sample=[9, 2, 2]).isel(sample=slice(None, None, -1)),
        lambda d: d.isel(sample=xr.DataArray([[1, 2], [4, 3]])),
        lambda d: d.isel(sample=d["path"] == "é/1"),
        lambda d: d.isel(sample=[]),
        lambda d: d.chunk(sample=30_000).compute(),
        lambda d: xr.concat([d, d], "sample"),
        lambda d: d.to_dataframe().to_xarray(),
        lambda d: pickle.loads(pickle.dumps(d)),
    ],
)
def test_a_long_column_behaves_as_an_array_before_it_is_converted(use):
    held = xr.Dataset(coords=as_coordinates(pd.DataFrame({"path": PATHS.tolist()}), "sample"))
    found, expected = (
        use(with_numpy_texts(held)),
        use(xr.Dataset(coords={"path": ("sample", PATHS)})),
    )
    xr.testing.assert_identical(found, expected)
    assert found["path"].dtype == expected["path"].dtype


def test_a_change_to_a_long_column_stays_in_that_dataset(tmp_path):
    write_contents(
        Location.of(tmp_path), "model", xr.Dataset(coords={"path": ("sample", PATHS)}), None
    )
    store = Store.open(tmp_path)
    first, second = for_user(store.to_dataset()), for_user(store.to_dataset())
    first["path"][1] = "one"
    first["path"].values[2] = "two"
    assert from_coordinates(first, "sample")["path"][:4].tolist() == ["", "one", "two", PATHS[3]]
    assert second["path"].values.tolist() == PATHS.tolist()


def test_any_column_of_a_table_is_stored_as_text(tmp_path):
    table = pd.DataFrame({"sample": ["a", "b"], "two-words": ["c", "d"], "mixed": [1, "e"]})
    table["kind"] = pd.Categorical(["f", "f"])
    small = xr.Dataset(coords=as_coordinates(table, "sample"))
    write_contents(Location.of(tmp_path), "model", small, None)
    for found in xr.open_zarr(tmp_path), open_dataset(tmp_path), Store.open(tmp_path).small:
        assert from_coordinates(found, "sample")[table.columns].equals(table.astype(str))
