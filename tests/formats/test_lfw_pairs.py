from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.lfw_pairs import read_pairs
from distlbp.formats.sources import read_source
from distlbp.locations import Location

TABLE = pd.DataFrame(
    [(f"{name}/{name}_{n:04}.jpg", name) for name in ("Ann_Lee", "Bo_2") for n in (10, 1, 2)],
    columns=["path", "subject"],
    index=range(50, 56),
)
PAIRS = "2\t1\nAnn_Lee\t1\t10\nAnn_Lee\t2\tBo_2\t1\nBo_2\t1\t2\nBo_2\t10\tAnn_Lee\t1\n"


def read(text, table=TABLE):
    location = Location.of("memory://lfw/pairs.txt")
    location.write(text.encode())
    return read_pairs(location, table)


@pytest.mark.parametrize("separator", ["\t", "  ", ",", " ; "])
def test_folds_and_rows(separator):
    assert read(PAIRS.replace("\t", separator).replace("\n", "\r\n\r\n")).to_dict("list") == {
        "fold": [0, 0, 1, 1],
        "query": [1, 2, 4, 3],
        "target": [0, 4, 5, 1],
        "genuine": [True, False, True, False],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with its number of folds"),
        (PAIRS[4:], "starts with its number of folds"),
        (PAIRS.replace("2\t1", "3\t1", 1), "lists 4 pairs"),
        (PAIRS.replace("Ann_Lee\t2\tBo_2", "Bo_2\t2"), "Fold 1 .* has 2 genuine pairs"),
        (PAIRS.replace("\t10\n", "\tten\n"), "line 2: 'Ann_Lee 1 ten'"),
        (PAIRS.replace("\t10\n", "\t1\n"), "line 2: an image is paired with itself"),
        (PAIRS.replace("\t10\n", "\t7\n"), "lacks: Ann_Lee 7"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(DistlbpError, match=message):
        read(text)


def test_a_number_must_name_one_file():
    assert len(read(PAIRS, pd.concat([TABLE, TABLE]))) == 4
    with pytest.raises(DistlbpError, match="may be any of"):
        read(PAIRS, pd.concat([TABLE, TABLE.assign(path="old/" + TABLE["path"])]))


@given(st.integers(0, len(PAIRS)), st.integers(0, 3), st.text("\t\n 012²#", max_size=2))
def test_any_edit_reads_or_is_refused(start, length, insert):
    with suppress(DistlbpError):
        pairs = read(PAIRS[:start] + insert + PAIRS[start + length :])
        assert pairs["genuine"].equals(pairs["query"] // 3 == pairs["target"] // 3)


def test_real_lists(shared):
    table = read_source(shared / "faces/lfw/manifest.csv")
    pairs = read_pairs(shared / "format-samples/lfw/pairs.txt", table)
    assert pairs["fold"].value_counts().tolist() == [600] * 10
    images = pairs.melt("fold", ["query", "target"]).join(table, on="value")
    assert images[["path", "subject"]].nunique().tolist() == [7701, 4281]
    assert images.groupby("subject")["fold"].nunique().max() == 1
    for name, count in [("Train", 2200), ("Test", 1000)]:
        pairs = read_pairs(shared / f"faces/lfw/pairsDev{name}.txt", table)
        assert (len(pairs), set(pairs["fold"])) == (count, {0})
        assert set(table["split"][pairs["query"]]) == {name.lower()}
