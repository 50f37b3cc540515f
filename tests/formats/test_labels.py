"""Which rows are one template, one pair or one person."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.ijb import read_ijb
from distlbp.formats.pairs import PairList
from distlbp.formats.repeated_pairs import pairs_by_label, pairs_by_score
from distlbp.formats.sources import read_source
from distlbp.locations import Location

LINKS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=40)


@pytest.mark.parametrize("seven", ["7.0", "7.00", "7.000000e+00", "\uff17"])
def test_a_whole_number_names_one_template_however_it_is_typed(tmp_path, seven):
    manifest, pairs = tmp_path / "faces.csv", tmp_path / "pairs.txt"
    manifest.write_text(f"path,subject,template\na.jpg,A,{seven}\nb.jpg,A,7\nc.jpg,B,07", "utf-8")
    table = read_source(manifest)
    assert table["template"].tolist() == ["7", "7", "07"]
    pairs.write_text(f"{seven} 07 0\n07 7 0", "utf-8")
    assert PairList.read(pairs).rows(table)[["query", "target"]].values.tolist() == [[0, 2], [2, 0]]


@given(LINKS, st.sampled_from([1, 8, 2**26]))
def test_a_pair_has_one_number_in_either_order(links, step):
    probes, models = np.array(links).T // 8 * step
    unordered = pd.Series(map(frozenset, zip(probes, models, strict=True)))
    found = pairs_by_label(probes, models)
    np.testing.assert_array_equal(pd.factorize(found)[0], pd.factorize(unordered)[0])


@pytest.mark.parametrize("images", [12, 2000])  # Among millions of lines, some hashes collide.
def test_a_set_against_itself_shows_by_its_scores(images):
    rng = np.random.default_rng(0)
    scores, subjects = rng.random((images, images)), np.arange(images, dtype=np.uint16) // 2
    lines = np.arange(images**2).reshape(images, images)
    sides, scores = (subjects.repeat(images), np.tile(subjects, images)), scores + scores.T
    expected = np.where(subjects[:, None] == subjects, lines, np.minimum(lines, lines.T))
    np.testing.assert_array_equal(pairs_by_score(*sides, scores.ravel()), expected.ravel())
    scores[0, -1] += 1e-9
    np.testing.assert_array_equal(pairs_by_score(*sides, scores.ravel()), lines.ravel())


@pytest.mark.parametrize(
    ("ending", "last", "message"),
    [
        ("\n", "7 1200 1", None),
        ("\r\n", "7 1200 1\r\n", None),
        ("\n", "\n7 1200 true\n\n", None),
        ("\n", "7 8 1", "have no images: 8"),
        ("\n", "7 99999 1", "have no images: 99999"),
        ("\n", "7 1200 2", "is not insightface's"),
        ("\n", "7 1200", "is not insightface's"),
    ],
)
def test_a_long_list_of_ijb_reads_as_a_short_one(tmp_path, ending, last, message):
    (meta := tmp_path / "meta").mkdir()
    (meta / "ijbc_face_tid_mid.txt").write_text("1.jpg 1200 1\n2.jpg 7 2\n3.jpg 35 3\n")
    points = "".join(f"{n}.jpg{' 1' * 11}\n" for n in (1, 2, 3))
    (meta / "ijbc_name_5pts_score.txt").write_text(points)
    lines = f"35 7 0{ending}1200 35 0{ending}" * 70_000 + last
    (meta / "ijbc_template_pair_label.txt").write_bytes(lines.encode())
    if message:
        with pytest.raises(DistlbpError, match=message):
            read_ijb(Location.of(tmp_path), "ijbc")
    else:
        lists = read_ijb(Location.of(tmp_path), "ijbc")
        pairs = lists.pair_list.rows(lists.table).drop(columns="fold")
        assert pairs.to_numpy(int).tolist() == [[2, 1, 0], [0, 2, 0]] * 70_000 + [[1, 0, 1]]


@pytest.mark.parametrize("letter", "SG")
def test_the_galleries_of_ijb_b_and_ijb_c(tmp_path, letter):
    lists = {
        "face_tid_mid.txt": "".join(f"{n}.jpg {n} {n}\n" for n in range(4)),
        "name_5pts_score.txt": "".join(f"{n}.jpg{' 1' * 11}\n" for n in range(4)),
        "template_pair_label.txt": "0 1 0\n0 3 1\n",
        "1N_probe_mixed.csv": "TEMPLATE_ID,SUBJECT_ID\n2,9\n",
        f"1N_gallery_{letter}1.csv": "TEMPLATE_ID,SUBJECT_ID\n0,8\n",
        f"1N_gallery_{letter}2.csv": "TEMPLATE_ID,SUBJECT_ID\n1,9\n",
    }
    (tmp_path / "meta").mkdir()
    for ending, text in lists.items():
        (tmp_path / f"meta/ijbb_{ending}").write_text(text)
    found = read_ijb(Location.of(tmp_path), "ijbb")
    assert np.array(found.searches).tolist() == [[[2], [0]], [[2], [1]]]
    assert found.pair_list.rows(found.table)["genuine"].tolist() == [False, True]
