import os
import re
import uuid
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.folders import Pattern
from distlbp.formats.sources import read_source
from distlbp.locations import Location

GIF = b"GIF89a" + bytes(20)


@pytest.fixture(params=["local", "remote"])
def make(request, tmp_path):
    root = Location.of(tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}")

    def write(*names, content=GIF):
        for name in names:
            (root / name).write(content)
        return root

    return write


def test_order_is_natural_and_labels_stay_text(make):
    paths = ["007/1.png", "NA/a.JPG", "s2/2.pgm", "s2/10.pgm", "s2 b/1.pgm", "S10/1.pgm"]
    root = make(*reversed(paths))
    table = read_source(root)
    assert list(table) == ["path", "location", "subject"]
    assert table["path"].tolist() == paths
    assert table["location"].tolist() == [f"{root}/{path}" for path in paths]
    assert table["subject"].tolist() == ["007", "NA", "s2", "s2", "s2 b", "S10"]


def test_stray_files_go_and_corrupt_images_stay(make):
    make("a/._1.jpg", ".git/x/1.png", "__MACOSX/a/1.jpg", "a/@eaDir/1.jpg/t.jpg", "a/odd.happy")
    make("README", "a/Thumbs.db", "a/notes.txt", "a/corrupt.jpg", content=b"BMI of the subjects")
    root = make("a/empty.png", "a/empty", content=b"")
    assert read_source(root)["path"].tolist() == ["a/corrupt.jpg", "a/empty.png", "a/odd.happy"]


@pytest.mark.parametrize(
    "names", [["1.jpg"], ["a/day1/1.jpg"], ["a/1.jpg", "cover.jpg"], ["a/1.jpg", "a/old/1.jpg"]]
)
def test_other_layouts_need_a_pattern_or_no_subjects(make, names):
    root = make(*names)
    with pytest.raises(DistlbpError, match=f"{names[-1]}.*`pattern`"):
        read_source(root)
    assert read_source(root, require_subject=False)["subject"].tolist() == [""] * len(names)


def test_a_single_image_is_a_probe(make):
    image = make("me.happy") / "me.happy"
    table = read_source(image, require_subject=False)
    assert table.to_numpy().tolist() == [["me.happy", image.url, ""]]
    with pytest.raises(DistlbpError, match="one image"):
        read_source(image)


def test_a_pattern_fills_typed_columns(make):
    root = make("Train/01/2004-01-31_5.jpg", "test/02/2004-02-01_12.png")
    table = read_source(root, pattern="{split}/{Subject}/{date}_{shot}")
    assert table[["split", "subject", "shot"]].to_numpy().tolist() == [
        ["test", "02", 12],
        ["train", "01", 5],
    ]
    assert table["date"].dt.day.tolist() == [1, 31]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{subject}/*.jpg", "does not fit 1 of the 2 images.*b/x_y_1.png"),
        ("*/{subject}_*", "in two ways: subject may be 'x' or 'x_y'"),
        ("{session}/*", "needs {subject}"),
        ("{subject/*", "stray {"),
        ("{subject}/{path}", "cannot set the path"),
        ("{subject}/" + "*_" * 20, "more than 16 wildcards"),
    ],
)
def test_pattern_faults(make, pattern, message):
    with pytest.raises(DistlbpError, match=message):
        read_source(make("a/x_1.jpg", "b/x_y_1.png"), pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "path", "values"),
    [
        ("{subject}.{expression}", "subject01.happy", ("subject01", "happy")),
        ("{subject}.{expression}", "subject01.glasses.gif", ("subject01", "glasses")),
        ("{subject}_{n:d}", "Ann_Lee_0001.jpg", ("Ann_Lee", "0001")),
        ("{subject}_????.jpg", "Ann_Lee_0001.JPG", ("Ann_Lee",)),
        ("{subject:w}_*", "s1_a_b.png", ("s1",)),
        ("{subject:5}{kind:2}*", "00001fa010_930831.tif", ("00001", "fa")),
        ("{subject}/{subject}_{n}", "a_b/a_b_1.png", ("a_b", "1")),
        ("{subject}/**/*", "a/b/c/1.png", ("a",)),
        ("**/{subject}/*", "a/1.png", ("a",)),
        (r".\{subject}\(a)+*", "s/(a)+1.png", ("s",)),
        ("{subject}/*", "a/b/1.png", None),
    ],
)
def test_pattern_matches(pattern, path, values):
    assert Pattern.parse(pattern).match(path) == values


@given(st.lists(st.text("ab1 .é{}*", min_size=1), min_size=2, max_size=2), st.sampled_from("/_-"))
def test_a_pattern_finds_what_was_formatted(values, separator):
    assert Pattern.parse(f"{{a}}{separator}{{b}}").match(f"{separator.join(values)}.png") == (
        *values,
    )


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"{}*?/.\\[(a:", "{a}", "{b:2}", "{lazy}", "**/"]), max_size=6))
def test_any_pattern_matches_or_is_refused(parts):
    with suppress(DistlbpError):
        pattern = Pattern.parse("".join(parts))
        values = pattern.match("aa/a.a")
        assert values is None or len(values) == len(pattern.names)


def test_links_are_followed_once_and_pipes_are_not_opened(tmp_path):
    Location.of(tmp_path / "elsewhere/1.gif").write(GIF)
    (tmp_path / "faces").mkdir()
    (tmp_path / "faces/a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "faces/a/loop").symlink_to(tmp_path / "faces")
    (tmp_path / "faces/a/broken.jpg").symlink_to(tmp_path / "absent")
    os.mkfifo(tmp_path / "faces/a/pipe")
    assert read_source(tmp_path / "faces")["path"].tolist() == ["a/1.gif", "a/broken.jpg"]


def test_sources_that_hold_no_faces(make):
    root = make("list.xlsx", content=b"PK")
    for source, message in [
        (root, "no images"),
        (root / "list.xlsx", "has no header"),
        (root / "absent", "no folder or file"),
    ]:
        with pytest.raises(DistlbpError, match=message):
            read_source(source)


def test_a_real_folder_equals_its_manifest(shared):
    folder = read_source(
        shared / "faces/yale-b/images", pattern="{subject}/*A{azimuth}E{elevation}"
    )
    manifest = read_source(shared / "faces/yale-b/manifest.csv")
    names = ["location", "subject", "azimuth", "elevation"]
    assert sorted(folder[names].to_numpy().tolist()) == sorted(manifest[names].to_numpy().tolist())


def proposals(root):
    with pytest.raises(DistlbpError) as refusal:
        read_source(root)
    found = re.findall(r"`pattern` '(.*)' gives (\d+) subjects: ([^,]+)", str(refusal.value))
    for pattern, count, first in found:
        subjects = read_source(root, pattern=pattern)["subject"]
        assert (subjects.nunique(), subjects[0]) == (int(count), first)
    return [(pattern, int(count)) for pattern, count, _ in found]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("{sex}/p{person}/{shot}.png", [("*/{subject}/*", 6), ("{subject}/*/*", 2)]),
        ("p{person}/day{shot}/a.png", [("{subject}/*/*", 6), ("*/{subject}/*", 2)]),
        (
            "{sex}_p{person}_{shot}.png",
            [("{subject}_{shot:d}", 6), ("{subject:w}_*", 2), ("{subject}", 12)],
        ),
        ("p{person}.{shot}.png", [("{subject:w}.*", 6), ("{subject}", 12)]),
    ],
)
def test_only_patterns_that_fit_are_proposed_with_their_subjects(make, layout, expected):
    names = [layout.format(sex="fm"[p % 2], person=p, shot=s) for p in range(6) for s in (1, 2)]
    assert proposals(make(*names)) == expected


def test_proposals_for_uneven_depths(make):
    assert proposals(make("a/1.png", "a/old/2.png", "b/1.png"))[0] == ("{subject}/**/*", 2)
    assert proposals(make("cover.png")) == []


@pytest.mark.parametrize("source", [None, 7, ["a.jpg"]])
def test_a_source_that_is_no_path(source):
    with pytest.raises(DistlbpError, match=f"a path or a URL; got {type(source).__name__}"):
        read_source(source)
