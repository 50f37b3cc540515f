import datetime
import ntpath
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats import manifest
from distlbp.formats.cells import as_text, from_text
from distlbp.formats.sources import read_source, write_manifest
from distlbp.locations import Location

CLEAN = """path,subject,split,eye1_x,eye1_y,eye2_x,eye2_y,age,date
a/1.jpg,007,train,30.5,40,70,41,20,2004-01-31
b/1.jpg,NA,test,31,42,71,43,35,2004-02-01
é/1.jpg,José,test,32,44,72,45,60,
"""


def read(text, **options):
    location = Location.of("memory://faces/manifest.csv")
    location.write(text if isinstance(text, bytes) else text.encode())
    return read_source(location, **options)


def column(*cells, delimiter=";"):
    rows = [("path", "subject", "x"), *(("a.jpg", "s", f'"{cell}"') for cell in cells)]
    return read("\n".join(delimiter.join(row) for row in rows))["x"]


def test_a_clean_manifest():
    paths = ["a/1.jpg", "b/1.jpg", "é/1.jpg"]
    expected = {
        "path": paths,
        "location": [f"memory://faces/{path}" for path in paths],
        "subject": ["007", "NA", "José"],
        "split": ["train", "test", "test"],
        "eye1_x": [30.5, 31, 32],
        "eye1_y": [40.0, 42, 44],
        "eye2_x": [70.0, 71, 72],
        "eye2_y": [41.0, 43, 45],
        "age": [20, 35, 60],
        "date": np.array(["2004-01-31", "2004-02-01", "NaT"], "datetime64[us]"),
    }
    pd.testing.assert_frame_equal(read(CLEAN), pd.DataFrame(expected), check_index_type=True)


VARIANTS = {
    "semicolons": CLEAN.replace(",", ";").replace("30.5", "30,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "quoted decimal comma": CLEAN.replace("30.5", '"30,5"'),
    "Excel": "\ufeffsep=,\r\n" + CLEAN.replace("\n", ",,\r\n") + ",,,\r\n",
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": 'Faces, "by path\npath\n\n' + CLEAN.replace("\n", "\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("path,subject", "Path,SUBJECT").replace("eye1_x", "Eye 1 X"),
    "backslashes": CLEAN.replace("/", "\\"),
    "split case": CLEAN.replace("train", "Train"),
    "bob": CLEAN.replace("subject", "subject_id").replace("eye1", "reye").replace("eye2", "leye"),
    "swapped eyes": CLEAN.replace("31,42,71,43", "71,43,31,42"),
    "decomposed accent": CLEAN.replace("José", "Jose\u0301"),
    "day first": CLEAN.replace("2004-01-31", "31/01/2004").replace("2004-02-01", "01/02/2004"),
    "month first": CLEAN.replace("2004-01-31", "1/31/04").replace("2004-02-01", "2/1/04"),
    "month names": CLEAN.replace("2004-01-31", "31-Jan-04").replace("2004-02-01", '"Feb 1, 2004"'),
    "short row": CLEAN.replace("60,", "60"),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_table(name):
    pd.testing.assert_frame_equal(read(VARIANTS[name]), read(CLEAN))


FAULTS = {
    "It is empty": "",
    "no header with the columns path and subject": "a.jpg,s1,3\n",
    "no column subject, only path, person, label": "path,person,label\na.jpg,s1,1\n",
    "a header but no rows": "path,subject\n",
    "line 3: subject is blank": CLEAN.replace("NA", ""),
    "line 3: subject is '7.0', and other rows": "path,subject\na,7\nb,7.0\nc,8.0",
    "line 2: path is blank": CLEAN.replace("a/1.jpg", ""),
    "line 4: split is 'val'": "title\n\n" + CLEAN.replace("train", "val"),
    "line 3: split_2 is 'val'": "path,subject,split_2\na,A,\nb,B,val",
    "line 2: weight is '-1'": "path,subject,weight\na,A,-1",
    "line 3: weight is blank": "path,subject,weight\na,A,1\nb,B,",
    "line 2: weight is 'heavy'": "path,subject,weight\na,A,heavy",
    "line 3: eye1_y is '4Z'": CLEAN.replace("42", "4Z"),
    "but not eye2_y": CLEAN.replace("eye2_y", "other"),
    "gives nose_x, nose_y but not eye1_x": "path,subject,nose_x,nose_y\na,s,1,2",
    "line 2: there are 10 cells": CLEAN.replace("30.5", "30,5"),
    "line 3: a quoted cell": CLEAN.replace("NA", '"NA'),
    "'age', 'Age' all mean age": CLEAN.replace("date", "Age"),
    "line 2: date is '03/01/2004'.*days or months": CLEAN.replace("2004-01-31", "03/01/2004"),
    "line 2: a quote opens.*line 3": 'path,subject,light\na,A,"\nb,B,"\nc,B,outdoor',
    "line 3: a quote opens.*line 5": 'path,subject,n\na,A,1\nb,",2\n\nc,",3',
    "line 2: a quote opens.*line 4": 'path;subject;n\na;A;"big\nb;B;x\nc;C;5"',
    "line 3: subject is '.', a ditto mark": 'path,subject\na,A\nb,""""',
    "line 3: light is '.', a ditto mark": "path,subject,light\na,A,x\nb,B,\u3003",
    "line 2: face_y is blank": "path,subject,face_x,face_y,face_w,face_h\na,A,1,,3,4",
    "line 2: xmax is '1'.*positive size": "path,subject,xmin,ymin,xmax,ymax\na,A,5,2,1,4",
    "part of a box": "path,subject,face_x,face_y\na,A,1,2",
    "Save it as UTF-8": CLEAN.encode("cp1252"),
    "not UTF-8": CLEAN.encode("utf-16"),
    "lines of under": "x" * 200_000,
    "the limit is 1,000": "path,subject," + ",".join(map(str, range(1000))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(DistlbpError, match=f"manifest.csv.*{message}"):
        read(FAULTS[message])


@pytest.mark.parametrize(
    ("cells", "values", "kind"),
    [
        (["1", "-2", "+030"], [1, -2, 30], "i"),
        (["1,5", "1.234,5", "1,250"], [1.5, 1234.5, 1.25], "f"),
        (["1,234.5", "1e-3", "\u22122"], [1234.5, 0.001, -2], "f"),
        (["1", "", "NA"], [1, np.nan, np.nan], "f"),
        (["01", "2"], ["01", "2"], "O"),
        (["12345678901234567", "1"], ["12345678901234567", "1"], "O"),
        (["none", "NA", ""], ["none", "NA", ""], "O"),
        (["TRUE", "false"], ["true", "false"], "O"),
        (["1.2.3", "01-02-03"], ["1.2.3", "01-02-03"], "O"),
        (["1\n2", "3"], ["1\n2", "3"], "O"),
    ],
)
def test_column_types(cells, values, kind):
    found = column(*cells)
    assert found.dtype.kind == kind
    np.testing.assert_equal(found.tolist(), values)


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1.234", "5"], ";", "decimals or thousands"),
        (["1,234", "5"], ",", "decimals or thousands"),
        (["13/01/2004", "01/13/2004"], ",", "days or months"),
        (["2004-01-01", "2004-01-02", "2004-02-30"], ",", "line 4.*not a date"),
    ],
)
def test_ambiguous_columns_are_refused(cells, delimiter, message):
    with pytest.raises(DistlbpError, match=message):
        column(*cells, delimiter=delimiter)


def test_another_column_settles_the_decimal_mark():
    assert read("path;subject;a;b\nx;s;1,250;0,5")["a"][0] == 1.25
    assert read("path;subject;a;b\nx;s;1.250;0,5")["a"][0] == 1250
    assert column("1.250", delimiter=",")[0] == 1.25


@settings(max_examples=30, deadline=None)
@given(
    st.datetimes(datetime.datetime(1940, 1, 1), datetime.datetime(2039, 12, 31)),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d %B %Y", "%a, %b %d, %Y"]),
    st.sampled_from(["", " %H:%M", "T%H:%M:%S.%f", " %I:%M:%S %p"]),
)
def test_dates_equal_strptime(moment, date, time):
    text = moment.strftime(date + time)
    # strptime puts the two-digit years from 40 to 68 in another century.
    expected = datetime.datetime.strptime(text, date + time).replace(year=moment.year)
    assert column(text)[0] == expected


def test_one_column_may_mix_spellings_and_zones():
    dates = {
        "2004-01-31T23:00:00-02:00": "2004-02-01 01:00",
        "2004:01:31 12:30:05": "2004-01-31 12:30:05",
        "3rd Sept 2004": "2004-09-03",
        "31-Jan-39 12:15 am utc": "2039-01-31 00:15",
        "1/31/40": "1940-01-31",
        "2/1/04": "2004-02-01",
        "9999-12-31": "9999-12-31",
        "2004-01-31 10:00:00.123456789": "2004-01-31 10:00:00.123456",
        "2.1.2004": "2004-01-02",
        "2004-May-05": "2004-05-05",
    }
    assert column(*dates).tolist() == list(map(pd.Timestamp, dates.values()))


@pytest.mark.parametrize(
    "header", ["image,identity", "path,label", "file name,Person", "img,name", "name,x,path", ""]
)
@pytest.mark.parametrize("delimiter", [",", "\t", " ", "  "])
def test_other_names_and_no_header(header, delimiter):
    rows = [("A", "1", "a.jpg"), ("07", "1", "b.jpg")] if "x" in header else None
    rows = rows or [("a.jpg", "A"), ("b.jpg", "07")]
    titles = [f'"{title}"' if " " in title else title for title in header.split(",")]
    table = read("\n".join(map(delimiter.join, [titles, *rows])))
    assert table[["path", "subject"]].to_numpy().tolist() == [["a.jpg", "A"], ["b.jpg", "07"]]


def test_a_vague_name_is_metadata_beside_ours():
    assert read("path,subject,label\na,A,smile").iloc[0].tolist()[2:] == ["A", "smile"]


def test_folds_media_and_weights():
    table = read("path,subject,split_1,Split 2,MEDIA_ID,weight\na,A,Dev,NA,01,2\nb,B,,probe,,0")
    assert table.iloc[:, 3:].to_dict("list") == {
        "split_1": ["dev", ""],
        "split_2": ["", "probe"],
        "media": ["01", ""],
        "weight": [2, 0],
    }


def test_rows_need_no_paths_without_images():
    assert read("person\nA\nB", needs_images=False)["path"].tolist() == ["row-0", "row-1"]


def test_a_row_may_lack_an_eye():
    table = read(CLEAN.replace("71,43", ","))
    np.testing.assert_equal(table[["eye1_x", "eye2_x"]].to_numpy()[:2], [[30.5, 70], [31, np.nan]])


def test_nists_lists(shared):
    file = shared / "format-samples/ijb-a/search_gallery_1.csv.gz"
    table, raw = read_source(file), pd.read_csv(file)
    for ours, theirs in [("template", "TEMPLATE_ID"), ("media", "MEDIA_ID"), ("path", "FILE")]:
        assert table[ours].tolist() == raw[theirs].astype(str).tolist()
    np.testing.assert_allclose(table["face_width"], raw["FACE_WIDTH"])
    assert table["eye1_x"].isna().equals(raw["RIGHT_EYE_X"].isna())


def test_a_pasted_name_is_the_same_subject():
    assert set(read("path,subject\na,Ann Lee\nb,Ann\u00a0Lee\u200b")["subject"]) == {"Ann Lee"}


def test_column_names_are_safe():
    table = read(",File Name,subject,Image,../x y,zarr.json,Größe\n0,a,s,1,2,3,4")
    assert list(table)[3:] == ["column_1", "user_image", "x_y", "zarr_json", "größe"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT", "-5,20,30,40"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "-5,20,30,40"),
        ("X,Y,W,H", "-5,20,30,40"),
        ("top,right,bottom,left", "20,25,60,-5"),
        ("box x1,box y1,box x2,box y2", "-5,20,25,60"),
    ],
)
def test_boxes(header, cells):
    table = read(f"path,subject,{header}\na,A,{cells}\na,B,,NA,,")
    boxes = table[["face_x", "face_y", "face_width", "face_height"]]
    assert set(boxes.dtypes) == {np.dtype(float)}
    np.testing.assert_equal(boxes.to_numpy(), [[-5, 20, 30, 40], [np.nan] * 4])


def test_five_points_are_landmarks_and_six_are_not():
    def points(count):
        header = ",".join(f"P{n + 1}{axis}" for n in range(count) for axis in "XY")
        return read(f"path,subject,{header}\na,A,{','.join(map(str, range(2 * count)))}")

    names = [f"{p}_{axis}" for p in ("eye1", "eye2", "nose", "mouth1", "mouth2") for axis in "xy"]
    assert points(5)[names].to_numpy().tolist() == [list(range(10))]
    assert "eye1_x" not in points(6)


@pytest.mark.parametrize("blank", ["NA", "<NA>", "NaN", "NULL", "\\N", "None", "#N/A", "."])
def test_a_blank_of_another_program_is_no_template_or_split(blank):
    table = read(f"path,subject,template,split\na,NA,{blank},{blank}\nb,NA,07,{blank}")
    assert table["template"].tolist() == ["", "07"]
    assert table["subject"].tolist() == ["NA", "NA"]
    assert "split" not in table


def test_a_note_may_have_several_lines():
    assert read('path,subject,note\na,A,"one, two,\nthree, four"')["note"][0].count("\n") == 1


def test_the_stores_names_are_reserved():
    table = read("path,subject,original,found_faces,Rival Faces\na,A,1,2,3")
    assert list(table)[3:] == ["user_original", "user_found_faces", "user_rival_faces"]


def test_locations(tmp_path):
    (tmp_path / "real/lists").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real/lists")
    (tmp_path / "link/m.csv").write_text(
        "path\n./a//1.jpg\n../2.jpg\n/x/../3.jpg\nmemory://b/4.jpg"
    )
    table = read_source(tmp_path / "link/m.csv", require_subject=False)
    assert table["location"].tolist() == [
        f"{tmp_path}/link/a/1.jpg",
        f"{tmp_path.resolve()}/real/2.jpg",
        "/3.jpg",
        "memory://b/4.jpg",
    ]
    assert table["subject"].tolist() == [""] * 4


NAMES = st.text("ab=+-@'\",;\t\n\\ é<7", min_size=1).map(str.strip)
NAMES = NAMES.filter(lambda name: name not in ("", '"', "''") and name.count(",") < 3)
DATES = st.dates(datetime.date(1700, 1, 1), datetime.date(2261, 12, 31))


@given(st.lists(st.tuples(NAMES, st.floats(-1e6, 1e6, allow_subnormal=False), DATES), min_size=1))
def test_a_written_manifest_reads_back(rows):
    table = pd.DataFrame(rows, columns=["subject", "number", "date"])
    table = table.assign(path="x", location="memory://in/x", date=table["date"].map(str))
    write_manifest(table, "memory://out/m.csv.gz")
    found = read_source("memory://out/m.csv.gz")
    assert found[["subject", "number"]].to_numpy().tolist() == [list(row[:2]) for row in rows]
    assert found["date"].dt.date.tolist() == [row[2] for row in rows]
    assert set(found["location"]) == {"memory://in/x"}


def test_written_paths_are_relative_and_formulas_are_text(tmp_path):
    table = pd.DataFrame({"path": "x", "location": [f"{tmp_path}/a/x"], "subject": "=1+1", "n": -1})
    write_manifest(table, tmp_path / "m.csv")
    assert (tmp_path / "m.csv").read_text() == "path,subject,n\na/x,'=1+1,-1\n"


@given(st.text("'=+-@ \t\ra"))
def test_no_cell_starts_a_formula(value):
    assert not as_text(value).lstrip(" ").startswith(tuple("=+-@"))
    assert from_text(as_text(value)) == value


@settings(max_examples=150)
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text(',;"\n\r 0.-/e:x', max_size=4))
def test_any_edit_reads_or_is_refused(start, length, insert):
    with suppress(DistlbpError):
        assert all(read(CLEAN[:start] + insert + CLEAN[start + length :])["subject"])


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("train/for_background_model", (200, 20)),
        ("dev/for_enrolling", (100, 20, 20)),
        ("dev/for_probing", (100, 20, 100)),
    ],
)
def test_lists_written_by_bob(shared, name, counts):
    table = read_source(shared / f"format-samples/bob/idiap_protocol/{name}.csv")
    assert tuple(table.drop(columns="location").nunique()) == counts


def test_real_swapped_eyes(shared):
    file = shared / "format-samples/pyvision/FRGC_Exp4_target_flat.excerpt.csv"
    table, raw = read_source(file, require_subject=False), pd.read_csv(file)
    assert len(table) == 43
    assert table["eye1_y"][20:].tolist() == raw["eye2_y"][20:].tolist()
    assert (table["eye1_x"] != raw["eye1_x"]).sum() == 23
    assert (table["eye1_x"] < table["eye2_x"]).all()


def test_the_folder_above_on_windows(monkeypatch):
    monkeypatch.setattr(manifest, "os", SimpleNamespace(path=ntpath, sep="\\"))
    found = manifest.locate(Location("C:/data/lists"), ["../a/1.jpg", "./../2.jpg", "3.jpg"])
    assert found.tolist() == ["C:/data/a/1.jpg", "C:/data/2.jpg", "C:/data/lists/3.jpg"]


def test_paths_may_lack_their_extensions(tmp_path):
    for name in ("a.jpg", "a.txt", "b.v2.PNG", "c", "c.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "m.csv").write_text("path,subject\na,A\nb.v2,A\nc,B\nabsent/d,B")
    table = read_source(tmp_path / "m.csv")
    assert table["path"].tolist() == ["a", "b.v2", "c", "absent/d"]
    files = ["a.jpg", "b.v2.PNG", "c", "absent/d"]
    assert table["location"].tolist() == [f"{tmp_path}/{name}" for name in files]
    (tmp_path / "a.png").touch()
    with pytest.raises(DistlbpError, match=r"may be any of a\.jpg, a\.png"):
        read_source(tmp_path / "m.csv")


def test_the_log_names_the_columns_and_says_that_no_media_is_known(caplog):
    with caplog.at_level("INFO", "distlbp"):
        read("TEMPLATE_ID,SUBJECT_ID,FILENAME,SIGHTING_ID\n1,7,a.jpg,1\n1,7,b.jpg,1")
    assert caplog.messages == [
        "Read 2 images of 1 subject from memory://faces/manifest.csv: template in TEMPLATE_ID, "
        "subject in SUBJECT_ID, path in FILENAME, also SIGHTING_ID; no media is known, so pooling "
        "features counts each image as one (if SIGHTING_ID names the photo or video, call it "
        "media)."
    ]
