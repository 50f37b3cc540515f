import json

import numpy as np
import xarray as xr
from zarr.codecs import Crc32cCodec

from distlbp.locations import Location
from distlbp.stores.read import for_user, open_dataset
from distlbp.stores.write import write_contents
from distlbp.stores.zarr_objects import plain_columns


def test_columns_are_stored_and_read_as_xarray_would(tmp_path):
    kinds = ["T", "?", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    plain = {f"a{n}": ("sample", np.arange(6).astype(kind)[::2]) for n, kind in enumerate(kinds)}
    plain["é"] = "target", [np.nan, -0.0]
    others = {
        "day": ("sample", np.arange(3).astype("M8[D]").astype("M8[us]")),
        "half": ("sample", np.ones(3, "f2")),
        "height": ("sample", [1, 2, 3], {"units": "m"}),
        "target": ("target", [5, 6]),
        "row": ("pair", [7]),
        "seen": True,
        "empty": ("nothing", np.empty(0)),
    }
    small = xr.Dataset({"score": ("pair", [0.5])}, plain | others)
    assert plain_columns(small).keys() == plain.keys()
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    written = write_contents(Location.of(ours), "model", small, None)
    encoding = {name: {"compressors": [Crc32cCodec()]} for name in plain}
    small.to_zarr(theirs, consolidated=False, encoding=encoding, write_empty_chunks=True)
    for key in (f"{name}/{part}" for name in plain for part in ("zarr.json", "c/0")):
        assert (ours / key).read_bytes() == (theirs / key).read_bytes(), key
    roots = [json.loads((each / "zarr.json").read_text())["attributes"] for each in (ours, theirs)]
    assert roots[0]["coordinates"] == roots[1]["coordinates"]
    expected = xr.open_zarr(ours).load()
    for found in (for_user(written.to_dataset()), open_dataset(ours)):
        xr.testing.assert_identical(found, expected)
        assert all(found[name].dtype == expected[name].dtype for name in expected.variables)
