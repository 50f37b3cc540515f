import numpy as np
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import VLenUTF8

from distlbp.locations import Location
from distlbp.stores import texts
from distlbp.stores.store import Store, write_contents


@given(st.lists(st.text(), min_size=1))
def test_text_is_coded_as_zarr_codes_it(values):
    chunk = texts.encoded(np.array(values, "T"))
    assert chunk[:-4] == VLenUTF8().encode(np.array(values, object))
    assert texts.decoded(chunk).tolist() == values


def test_xarray_reads_a_long_column(tmp_path):
    paths = np.array([f"é/{n}" * (n % 5) for n in range(40_000)], "T")
    small = xr.Dataset({"note": ("sample", paths[::-1])}, {"path": ("sample", paths)})
    write_contents(Location.of(tmp_path), "model", small, None)
    assert small["path"].values.tolist() == paths.tolist()
    for found in xr.open_zarr(tmp_path), Store.open(tmp_path).small:
        assert found.equals(small)
