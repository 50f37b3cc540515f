import csv
import gzip
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.sources import read_source
from distlbp.formats.tables import read_table
from distlbp.locations import Location

FRAME = pd.DataFrame(
    {
        "path": ["a/1.jpg", "b c/1.jpg"],
        "subject": ["007", "Zoé Li"],
        "template": [1, None],
        "age": [20, 35],
        "height": [1.875, None],
        "date": pd.to_datetime(["2004-01-31", None]),
        "glasses": [True, False],
    }
)


def stored(data, name="table"):
    location = Location.of(f"memory://tables/{name}")
    location.write(data)
    return location


@pytest.mark.parametrize("kind", ["excel", "parquet"])
@pytest.mark.parametrize("name", ["table", "table.gz"])
def test_containers_give_the_same_table(kind, name):
    expected = read_source(stored(FRAME.astype({"template": "Int64"}).to_csv(index=False).encode()))
    getattr(FRAME, f"to_{kind}")(data := io.BytesIO(), index=False)
    pack = gzip.compress if name.endswith(".gz") else bytes
    pd.testing.assert_frame_equal(read_source(stored(pack(data.getvalue()), name)), expected)


def test_one_of_several_sheets_is_not_guessed():
    book = openpyxl.Workbook()
    for sheet in book.active, book.create_sheet("Old"):
        sheet.append(["path", "subject"])
        sheet.append(["a.jpg", sheet.title])
    book.create_sheet("Notes").append(["Each path is a photo."])
    book.save(data := io.BytesIO())
    with pytest.raises(DistlbpError, match="has the sheets Sheet, Old\\."):
        read_source(stored(data.getvalue()))
    book["Old"].sheet_state = "hidden"
    book.save(data := io.BytesIO())
    assert read_source(stored(data.getvalue()))["subject"].tolist() == ["Sheet"]


@given(
    st.sampled_from([b"PAR1", b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"\x1f\x8b", b"SQL"]),
    st.binary(),
)
@example(b"SQL", b"\xc2")
def test_a_binary_file_is_not_told_to_become_text(start, rest):
    with pytest.raises(DistlbpError) as refusal:
        read_source(stored(start + b"\0" + rest))
    assert "UTF-8" not in str(refusal.value)


@given(
    st.lists(st.lists(st.text('ab1 ,;#é"', max_size=3).map(str.strip), min_size=3, max_size=3)),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_cells_and_their_lines_read_back(rows, delimiter, quoting, ending, has_repeats):
    text, header = io.StringIO(), ["x", "y", "z"]
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows([header, *rows])
    table = read_table(
        stored(text.getvalue().encode()), header.__eq__, len, has_repeats=has_repeats
    )
    found = [
        (table.columns[0].place(row), [cells.distinct[cells.codes[row]] for cells in table.columns])
        for row in range(len(table))
    ]
    assert found == [(f"{table.location}, line {n}", r) for n, r in enumerate(rows, 2) if any(r)]


@pytest.mark.parametrize("has_repeats", [False, True])
@pytest.mark.parametrize("odd", ["\n12000\t2  y", '\n12000 "2" "y"'])
def test_a_long_file_with_an_irregular_stretch(odd, has_repeats):
    lines = [f"{n} {n % 7} {'x' * 200}" for n in range(50_000)]
    lines[12_000] = odd
    file = stored("\n".join(lines).encode())
    numbers, rests, words = read_table(file, lambda _: 0, len, has_repeats=has_repeats).columns
    assert numbers.floats().tolist() == list(range(50_000))
    assert rests.text().tolist() == [str(n % 7) for n in range(50_000)]
    assert words.distinct == ["x" * 200, "y"]
    assert numbers.place(49_999).endswith("line 50001")


def test_a_block_with_more_names_than_16_bits_number():
    file = stored("\n".join(f"{n % 70_000} a" for n in range(300_000)).encode())
    names = read_table(file, lambda _: 0, len, has_repeats=True).columns[0]
    assert [int(names.distinct[code]) for code in names.codes.tolist()] == [
        n % 70_000 for n in range(300_000)
    ]


def test_parquets_categories_are_read_in_the_order_of_the_rows():
    subjects = pd.Categorical(["b", "a"], ["", "a", "b"])
    FRAME.assign(subject=subjects).to_parquet(data := io.BytesIO())
    assert read_table(stored(data.getvalue()), len, len).columns[1].distinct == ["b", "a"]


@pytest.mark.parametrize("delimiter", ",\t ")
def test_a_spreadsheets_error_is_a_cell_and_comments_are_counted(delimiter):
    text = "# scores\n0.5 1\n#N/A 0\n#DIV/0! 1\n#Note\n".replace(" ", delimiter)
    table = read_table(stored(text.encode()), lambda _: 0, len)
    assert table.columns[0].distinct == ["0.5", "#N/A", "#DIV/0!"]
    assert table.left_out == ("2 comment lines",)
