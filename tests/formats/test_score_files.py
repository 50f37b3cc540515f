import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distlbp.errors import DistlbpError
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.score_files import read_scores, write_scores
from distlbp.locations import Location

HEADER = "probe_template_id,probe_subject_id,bio_ref_subject_id,score\n"


def read(text):
    location = Location.of("memory://scores/file")
    location.write(text.encode())
    return read_scores(location)


def comparisons(found):
    query, target = (
        found.query.to_numpy()[found.rows[0]],
        found.target.to_numpy()[found.rows[1]],
    )
    return [(*q, *t, s) for q, t, s in zip(query, target, found.scores.tolist(), strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        "# scores\n02 1 p7 0.25\n\n1\t1  p7 -3\r\n",
        "02 02 1 p7 0.25\n1 1 1 p7 -3",
        HEADER + "p7,1,02,0.25\np7,1,1,-3\n",
        "\ufeffTitle\n"
        + (HEADER.upper() + "p7,1,02,0.25\np7,1,1,-3").replace(",", ";").replace(".", ","),
        "score,probe_age,bio_ref_subject_id,probe_subject_id,probe_template_id\n.25,,02,1,p7\n-3,,1,1,p7",
    ],
)
def test_layouts_agree(text):
    found = read(text)
    assert comparisons(found) == [("p7", "1", "02", "02", 0.25), ("p7", "1", "1", "1", -3)]
    assert (found.rows[0].dtype, found.scores.dtype) == (np.int32, np.float64)
    assert found.identifies_probes


def test_unnamed_models_of_one_subject_become_targets():
    found = read("a a p 1\na a p 2\na b q 3\na b q 4\n")
    assert found.target["path"].tolist() == ["a", "a#2"]
    assert (found.rows[0].tolist(), found.rows[1].tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert found.identifies_probes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no scores"),
        ("a b 1\n", "line 1: there are 3 columns"),
        ("a b p 1\na m b p 1\n", "line 2: there are 5 columns, not 4"),
        ("a b p high\n", "line 1: the score is 'high'"),
        ("probe_subject_id,score\n", "need the columns probe_template_id, bio_ref_subject_id"),
        (HEADER + "p,1,2,0,5\n", "line 2: there are 5 cells"),
        (HEADER + "p,,2,0.5\n", "line 2"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(DistlbpError, match=message):
        read(text)


@given(
    arrays(st.sampled_from([np.float32, np.float64]), (3, 2), elements={"allow_nan": False}),
    arrays(bool, (3, 2)).filter(lambda hidden: not hidden.all()),
    st.sampled_from(["csv", "4col", "5col"]),
    st.text("a=-'\",;{}é", min_size=1).filter(lambda name: name[0] != '"'),
)
def test_written_scores_read_back(scores, hidden, layout, name):
    query = pd.DataFrame({"path": [name + n for n in "123"], "subject": name})
    target = pd.DataFrame({"path": ["m", "n"], "subject": [name, "007"]})
    blocks = np.ma.masked_array(scores, hidden)
    write_scores("memory://scores/out.gz", [blocks[:1], blocks[1:]], query, target, layout=layout)
    labels = target["subject" if layout == "4col" else "path"]
    assert comparisons(read_scores("memory://scores/out.gz")) == [
        (query["path"][q], name, labels[t], target["subject"][t], float(scores[q, t]))
        for q, t in np.argwhere(~hidden)
    ]


def test_names_that_need_care(tmp_path):
    table = pd.DataFrame({"path": ["=1+1"], "subject": ["Ann Lee"]})
    write_scores(tmp_path / "a", [np.array([[-0.5]])], table, table)
    assert (tmp_path / "a").read_text().splitlines()[1] == "'=1+1,Ann Lee,'=1+1,Ann Lee,-0.5,'=1+1"
    with pytest.raises(DistlbpError, match=r"'Ann Lee'.*as CSV"):
        write_scores(tmp_path / "a", [np.array([[-0.5]])], table, table, layout="4col")


@pytest.mark.parametrize("name", ["4col", "5col"])
def test_bobs_columns_equal_its_matrix(shared, name):
    found = read_scores(shared / f"format-samples/bob/scores-cmc-{name}.txt")
    matrix = np.full((len(found.query), len(found.target)), np.nan, np.float32)
    matrix[found.rows[0], found.rows[1]] = found.scores
    expected = BeeMatrix.open(shared / "format-samples/bob/scores.mtx")
    np.testing.assert_array_equal(matrix, expected.read(slice(None), slice(None)))


def test_one_probe_label_throughout(shared):
    found = read_scores(shared / "format-samples/bob/dev-4col.txt")
    genuine = [line[1] == line[3] for line in comparisons(found)]
    assert (genuine.count(True), genuine.count(False)) == (390, 520)
    assert len(set(zip(found.rows[0], found.rows[1], strict=True))) == 910
    assert not found.identifies_probes


@pytest.mark.parametrize("name", ["", "-one-error", "-two-errors"])
def test_open_sets(shared, name):
    found = read_scores(shared / f"format-samples/bob/scores-cmc-4col-open-set{name}.txt")
    assert (len(found.scores), len(found.target), len(found.query)) == (27, 3, 9)
    assert (~found.query["subject"].isin(found.target["subject"])).sum() == 2
