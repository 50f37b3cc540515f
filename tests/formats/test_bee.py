import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats import bee
from distlbp.formats.bee import GENUINE, IGNORED, IMPOSTOR, BeeMatrix, write_mask, write_matrix

ALL = slice(None)
LISTS = {"query_list": "q.xml", "target_list": "t.xml"}
SCORES = np.arange(63, dtype=np.float32).reshape(7, 9) - 5
SLICES = st.builds(slice, st.integers(0, 10), st.integers(0, 10))


def by_hand(kind="S2", order="<", newline=b"\n"):
    magic = np.array(0x12345678, f"{order}u4").tobytes()
    lines = [kind.encode(), b"t.xml", b"q.xml", b"MF 7 9 " + magic]
    return newline.join([*lines, SCORES.astype(f"{order}f4").tobytes()])


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("kind", "sign"), [("S2", 1), ("D2", -1)])
def test_every_form_reads_as_similarities(tmp_path, kind, sign, order, newline):
    (tmp_path / "a").write_bytes(by_hand(kind, order, newline))
    matrix = pickle.loads(pickle.dumps(BeeMatrix.open(tmp_path / "a")))
    assert (matrix.shape, matrix.is_mask) == ((7, 9), False)
    assert (matrix.query_list, matrix.target_list) == ("q.xml", "t.xml")
    np.testing.assert_array_equal(matrix.read(ALL, ALL), sign * SCORES, strict=True)


def test_written_bytes(tmp_path):
    blocks = [SCORES[:3].astype(float), SCORES[:0], np.asfortranarray(SCORES[3:])]
    write_matrix(tmp_path / "a", blocks, (7, 9), **LISTS)
    assert (tmp_path / "a").read_bytes() == by_hand()


@given(SLICES, SLICES, st.booleans(), st.sampled_from([0, 1000]), st.sampled_from([1, 80, 1000]))
def test_any_tile_local_or_remote(tmp_path_factory, rows, columns, is_local, gap, band):
    path = tmp_path_factory.getbasetemp() / "tiles.mtx" if is_local else "memory://tiles.mtx"
    write_matrix(path, [SCORES], (7, 9), **LISTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bee, "_REQUEST_BYTES", gap)
        patch.setattr(bee, "_BAND_BYTES", band)
        tile = BeeMatrix.open(path).read(rows, columns)
    np.testing.assert_array_equal(tile, SCORES[rows, columns], strict=True)


def test_masks_hold_three_values_only(tmp_path, rng):
    path, codes = tmp_path / "m", rng.choice([GENUINE, IMPOSTOR, IGNORED], (7, 9))
    write_mask(path, [codes], (7, 9), **LISTS)
    mask = BeeMatrix.open(path)
    assert mask.is_mask
    np.testing.assert_array_equal(mask.read(ALL, ALL), codes.astype(np.uint8), strict=True)
    with pytest.raises(DistlbpError, match="0x01"):
        write_mask(path, [codes == GENUINE], (7, 9), **LISTS)
    path.write_bytes(path.read_bytes()[:-1] + b"\x02")
    with pytest.raises(DistlbpError, match="0x02"):
        mask.read(ALL, ALL)


@pytest.mark.parametrize("blocks", [[SCORES[:6]], [SCORES.T], [SCORES, SCORES]])
def test_wrong_blocks_leave_no_file(tmp_path, blocks):
    with pytest.raises(ValueError, match="block"):
        write_matrix(tmp_path / "a", blocks, (7, 9), **LISTS)
    assert not list(tmp_path.iterdir())


@given(st.integers(0, len(by_hand()) - 1), st.binary(min_size=1, max_size=3))
def test_a_file_of_the_wrong_length_is_refused(tmp_path_factory, length, extra):
    path = tmp_path_factory.getbasetemp() / "length.mtx"
    for data in (by_hand()[:length], by_hand() + extra):
        path.write_bytes(data)
        with pytest.raises(DistlbpError, match=r"not a BEE matrix|its header describes"):
            BeeMatrix.open(path)


def test_missing_and_shrinking_files(tmp_path):
    with pytest.raises(DistlbpError, match="no file"):
        BeeMatrix.open(tmp_path / "a")
    (tmp_path / "a").write_bytes(by_hand())
    matrix = BeeMatrix.open(tmp_path / "a")
    (tmp_path / "a").write_bytes(by_hand()[:-4])
    with pytest.raises(DistlbpError, match="cut short"):
        matrix.read(ALL, slice(4, 9))


def test_files_written_by_bob(shared):
    matrix, mask = (
        BeeMatrix.open(shared / f"format-samples/bob/scores.{e}") for e in ("mtx", "mask")
    )
    assert matrix.shape == mask.shape == (100, 20)
    assert matrix.read(ALL, ALL)[0, 0] == pytest.approx(-1379.7927)
    assert np.bincount(mask.read(ALL, ALL).ravel())[[GENUINE, IMPOSTOR]].tolist() == [100, 1900]
