import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.formats.cells import from_text
from distlbp.locations import Location
from distlbp.report.exports import file_stem, replace_exports
from distlbp.report.tables import Number, ReportTable


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_only_files_as_distlbp_wrote_them_are_replaced_or_removed(tmp_path, caplog):
    (tmp_path / "theirs.csv").write_bytes(b"theirs")
    names = ["stale.csv", "kept.csv", "edited.csv", "edited-stale.csv", "theirs.csv"]
    replace_exports(Location.of(tmp_path), dict.fromkeys(names, b"old"))
    (tmp_path / "copy.csv").write_bytes(b"old")
    for name in ("edited.csv", "edited-stale.csv"):
        (tmp_path / name).write_bytes(b"edited")
    replace_exports(Location.of(tmp_path), dict.fromkeys(["kept.csv", "edited.csv"], b"new"))
    assert contents(tmp_path) == {
        "kept.csv": b"new",
        "copy.csv": b"old",
        "edited.csv": b"edited",
        "edited-stale.csv": b"edited",
        "theirs.csv": b"theirs",
    }
    assert "edited.csv is not as distlbp wrote it" in caplog.text


def test_a_file_in_the_folders_place_is_left_alone(tmp_path):
    (tmp_path / "plots").write_bytes(b"theirs")
    replace_exports(Location.of(tmp_path / "plots"), {"roc.svg": b"new"})
    assert contents(tmp_path) == {"plots": b"theirs"}


@given(st.lists(st.text(max_size=80), max_size=6))
def test_file_names_are_plain_and_distinct(names):
    stems = []
    for name in names * 2:
        stems.append(file_stem(f"roc-{name}", stems))
    assert len(set(stems)) == len(stems)
    assert all(re.fullmatch(r"roc[a-z0-9-]*", stem) for stem in stems)


@given(st.text(st.sampled_from("=+-@'\"\\{}$&%#_^~[]*,\n\r\t aé"), min_size=1))
def test_any_text_stays_one_cell_of_text(text):
    table = ReportTable("t", text, [text, "n"], [[text, Number(-1.5)]], caption=text)
    header, row = csv.reader(io.StringIO(table.to_csv().decode(), newline=""))
    assert [from_text(header[0]), from_text(row[0]), row[1]] == [text, text, "-1.5"]
    assert not row[0].lstrip().startswith(tuple("=+-@"))


@pytest.mark.slow
def test_the_report_adds_each_plot_as_pdf_with_real_text(command, copied):
    command("report", copied, "--pdf")
    plots = contents(copied / "plots")
    assert {name.replace(".svg", ".pdf") for name in plots} == {n for n in plots if ".pdf" in n}
    assert b"/FontFile2" in next(
        data for name, data in plots.items() if name.startswith("roc") and ".pdf" in name
    )
