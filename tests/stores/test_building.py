import json
import os
import shutil
import subprocess
import sys
import uuid

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import counting_tasks
from hypothesis import given
from hypothesis import strategies as st

from distlbp import DamagedStoreError, DistlbpError, open_dataset
from distlbp.locations import Location
from distlbp.stores import claims
from distlbp.stores import write as building_module
from distlbp.stores.chunks import ChunkedArray, Layout, read_json, write_json
from distlbp.stores.samples import sample_dataset, table_of
from distlbp.stores.write import building

VALUES = np.arange(70, dtype=np.float32).reshape(10, 7) // 21
TABLE = pd.DataFrame(
    {
        "path": [f"é/{row}.png" for row in range(10)],
        "subject": ["007", "NA", "s10", "s2", ""] * 2,
        "age": np.r_[np.nan, np.arange(9) / 2],
        "day": pd.to_datetime([None, *["2004-02-29"] * 9]).astype("datetime64[us]"),
        "flag": [True, False] * 5,
        "session": np.arange(10),
    }
)


def build(path, values=VALUES, chunk=3, table=TABLE, kind="features"):
    layout = Layout(("sample", "element"), values.shape, (chunk, 7), "float32")
    with building(path, kind, str(values.sum()), layout) as under_way:
        under_way.fill("fill", da.from_array(values, under_way.layout.chunks))
        return under_way.publish(sample_dataset(table))


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(params=["local", "object store"])
def place(request, tmp_path):
    root = tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    return Location.of(root) / "store.zarr"


@pytest.mark.filterwarnings("error")
def test_plain_xarray_opens_a_store_whole(tmp_path):
    store = build(tmp_path / "store.zarr")
    plain = xr.open_zarr(tmp_path / "store.zarr")
    np.testing.assert_array_equal(plain["feature"], VALUES, strict=True)
    assert plain["subject"].to_numpy().tolist() == TABLE["subject"].tolist()
    assert plain.attrs["format_version"] == 1
    pd.testing.assert_frame_equal(table_of(open_dataset(store.location)), TABLE)
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


@given(st.lists(st.integers(0, 9), max_size=25), st.integers(1, 11))
def test_any_rows_can_be_taken_from_any_chunking(rows, chunk):
    layout = Layout(("a", "b"), VALUES.shape, (chunk, 7), "float32")
    array = ChunkedArray(Location.of(f"memory://{uuid.uuid4().hex}"), layout)
    for index in np.ndindex(layout.grid):
        array.write(index, VALUES[layout.region(index)])
    np.testing.assert_array_equal(array.take(np.array(rows, int)), VALUES[rows])


def test_a_rerun_does_nothing_even_for_all_zero_chunks_or_another_chunking(place):
    build(place)
    with counting_tasks() as tasks:
        store = build(place, chunk=4)
    assert tasks["fill"] == 0
    np.testing.assert_array_equal(store.to_dataset()["feature"], VALUES)


def test_new_metadata_recomputes_nothing(place):
    build(place)
    table = TABLE.drop(columns="age").assign(camera="a")
    with counting_tasks() as tasks:
        build(place, table=table)
    assert tasks["fill"] == 0
    pd.testing.assert_frame_equal(table_of(open_dataset(place)), table, check_like=True)
    assert "age" not in place.names()


DAMAGE = {
    "deleted": lambda location: location.remove(),
    "truncated": lambda location: location.write(location.read()[:-5]),
    "emptied": lambda location: location.write(b""),
    "flipped": lambda location: location.write(
        bytes([location.read()[0] ^ 1]), location.read()[1:]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("key", ["feature/c/0/0", "subject/c/0", "zarr.json", "record/contents"])
def test_damage_is_named_and_a_rerun_repairs_it(damage, key, tmp_path):
    place = Location.of(tmp_path / "store.zarr")
    build(place)
    damage(place / key)
    with pytest.raises(DamagedStoreError, match=f"{key}|unfinished"):
        open_dataset(place).load()
    with counting_tasks() as tasks:
        build(place)
    assert tasks["fill"] == key.startswith("feature")
    np.testing.assert_array_equal(open_dataset(place)["feature"], VALUES)


def test_a_rerun_notices_a_valid_chunk_in_the_wrong_place(place):
    build(place)
    (place / "feature/c/0/0").write((place / "feature/c/1/0").read())
    np.testing.assert_array_equal(build(place).to_dataset()["feature"], VALUES)


def test_an_unfinished_store_opens_nowhere(tmp_path, monkeypatch):
    monkeypatch.setattr(building_module, "write_contents", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "store.zarr")
    with pytest.raises(DamagedStoreError, match="unfinished"):
        open_dataset(tmp_path / "store.zarr")
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(tmp_path / "store.zarr")


def test_a_store_stands_until_its_successor_is_complete(place, monkeypatch):
    build(place)
    with monkeypatch.context() as patch:
        patch.setattr(building_module, "write_contents", interrupt)
        with pytest.raises(KeyboardInterrupt):
            build(place, VALUES + 1)
    np.testing.assert_array_equal(open_dataset(place)["feature"], VALUES)
    with counting_tasks() as tasks:
        build(place, VALUES + 1)
    assert tasks["fill"] == 0
    np.testing.assert_array_equal(open_dataset(place)["feature"], VALUES + 1)
    assert place.parent.names() == ["store.zarr"]


def test_a_kill_at_any_step_of_replacing_a_model_loses_neither(place, monkeypatch):
    def publish(place, value):
        with building(place, "model", str(value)) as under_way:
            return under_way.publish(xr.Dataset({"value": ("index", [value])}))

    def die_after(steps, patch):
        for name in ("write", "remove", "move"):
            real = getattr(Location, name)

            def step(location, *arguments, real=real):
                if ".claim-" not in location.name and next(steps, None) is None:
                    raise KeyboardInterrupt
                return real(location, *arguments)

            patch.setattr(Location, name, step)

    for survived in range(99):
        model = place / str(survived) / "model.zarr"
        publish(model, 1)
        with monkeypatch.context() as patch:
            die_after(iter(range(survived)), patch)
            try:
                publish(model, 2)
                break
            except KeyboardInterrupt:
                pass
        assert publish(model, 2).small["value"] == 2
        previous = model.parent / "previous"
        finished = [n for n in previous.names() if (previous / n / "record/contents").exists()]
        assert 1 in [open_dataset(previous / name)["value"].item() for name in finished]
    assert 5 < survived < 98


def test_other_peoples_folders_and_other_kinds_of_store_are_left_alone(tmp_path):
    for name in ("mine", "store.zarr.next"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("keep")
    xr.Dataset({"a": 1}).to_zarr(tmp_path / "plain.zarr", consolidated=False)
    for name in ("mine", "mine/notes.txt", "store.zarr", "plain.zarr"):
        with pytest.raises(DistlbpError, match="not a distlbp store"):
            build(tmp_path / name)
    build(tmp_path / "features.zarr")
    with pytest.raises(DistlbpError, match="is a features store"):
        build(tmp_path / "features.zarr", kind="scores")
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["keep"] * 2


def test_a_store_can_be_moved_but_a_newer_format_is_refused(tmp_path):
    build(tmp_path / "store.zarr")
    moved = shutil.move(tmp_path / "store.zarr", tmp_path / "[moved]*.zarr")
    np.testing.assert_array_equal(open_dataset(moved)["feature"], VALUES)
    np.testing.assert_array_equal(build(moved, VALUES + 1).to_dataset()["feature"], VALUES + 1)
    contents = Location.of(moved) / "record/contents"
    write_json(contents, read_json(contents) | {"format_version": 3})
    with pytest.raises(DistlbpError, match="Upgrade distlbp"):
        open_dataset(moved)


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    script = (
        "import sys; from distlbp.stores.claims import claiming, Location\n"
        "with claiming(Location(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "store.zarr"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(DistlbpError, match=f"Process {first.pid} .* is writing"):
            build(tmp_path / "store.zarr")
        first.kill()
    build(tmp_path / "store.zarr")
    assert os.listdir(tmp_path) == ["store.zarr"]


def test_a_claim_from_another_machine_holds_only_while_its_heart_beats(place, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.2)
    with claims.claiming(place) as claim:
        abandoned = json.loads(claim.location.read()) | {"machine": ["far", ""]}
        machines = iter(range(10**6))
        monkeypatch.setattr(claims, "_machine", lambda: [f"node{next(machines)}", ""])
        with pytest.raises(DistlbpError, match="is writing"):
            build(place)
    claim.location.write(json.dumps(abandoned).encode())
    build(place)
    with pytest.raises(DistlbpError, match="took over"):
        claim.confirm()
