import os
import pickle
import struct
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.lfw_pairs import read_pairs
from distlbp.formats.pairs import PairList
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
        ("", "lists no pairs"),
        ("Ann_Lee_0001.jpg Bo_2_0001.jpg 1", "calls Ann_Lee_0001.jpg of Ann_Lee and .* one person"),
        ("Ann_Lee_0001.jpg Ann_Lee_0002.jpg 0", "in 1 of its 1 pairs.*two people"),
        ("Ann_Lee_0001.jpg Cy/Bo_2_0001.jpg 0", "lacks: Cy/Bo_2_0001.jpg"),
        ("a.jpg b.jpg 1\na.jpg b.jpg 2", "line 2: column 3 is '2'"),
        ("a.jpg b.jpg 1 0", "has no header"),
        ("a.jpg 1\nb.jpg 0", "line 2: the label is '0', unlike the line above"),
        ("a.jpg 1\nb.jpg 1\nc.jpg 0", "one is left over"),
        ("1 2 0", "no column template"),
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


@pytest.mark.slow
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


#: Twenty people with two images each, and ten folds of two genuine and two impostor pairs.
FACES = pd.DataFrame({"subject": [f"P{chr(65 + n // 2)}" for n in range(40)]})
FACES["path"] = [f"all/{s}/{s}_{n % 2 + 1}.png" for n, s in enumerate(FACES["subject"])]
LISTED = pd.DataFrame(
    [
        (k, 4 * k + a, 4 * k + b, b - a == 1)
        for k in range(10)
        for a, b in [(0, 1), (2, 3), (0, 2), (1, 3)]
    ],
    columns=["fold", "query", "target", "genuine"],
)
BY_KIND = LISTED.sort_values("genuine", ascending=False, kind="stable")


def assert_same(found, expected):
    assert found.to_dict("list") == expected.to_dict("list")


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        ("", "{a} {b} {same:d}", BY_KIND),
        ("", "{same:d},data/{a},data/{b}", LISTED),
        ("", "{a}\t{b}", LISTED.drop(columns="genuine")),
        ("", "{a};{b};{fold};{same}", LISTED),
        ("fold,p1,p2,label", "{fold},{a},{b},{same:d}", LISTED[::-1]),
        ("query,target,Is Same", "{x}.jpg,{y}.jpg,{same}", BY_KIND),
        ("name same_person", "{x}.png {same:d}\n{y}.png {same:d}", BY_KIND),
        ("", "{lfw}", LISTED),
    ],
)
def test_every_form_gives_the_same_pairs(header, line, expected):
    lines = [header]
    for fold, query, target, same in LISTED.loc[expected.index].itertuples(index=False):
        a, b = FACES["path"][[query, target]]
        x, y = (path.rpartition("/")[2].removesuffix(".png") for path in (a, b))
        lfw = f"{x} {y[-1] if same else y}".replace("_", " ")
        lines.append(line.format(a=a, b=b, x=x, y=y, lfw=lfw, same=same, fold=fold + 1))
    assert_same(read("\n".join(lines), FACES), expected)


@pytest.mark.parametrize("kind", ["FF", "FP"])
def test_indexed_folders(tmp_path, kind):
    for letter, step in (("F", 1), ("P", -1)):
        lines = (f"{n} ../Data/{path}\n" for n, path in enumerate(FACES["path"][::step], 1))
        (tmp_path / f"Pair_list_{letter}.txt").write_text("".join(lines))
    for (fold, same), part in LISTED.groupby(["fold", "genuine"]):
        (folder := tmp_path / f"Split/{kind}/{fold + 1:02}").mkdir(parents=True, exist_ok=True)
        numbers = part["query"] + 1, part["target"] + 1 if kind == "FF" else 40 - part["target"]
        np.savetxt(folder / ("same.txt" if same else "diff.txt"), np.transpose(numbers), "%d", ",")
    assert_same(read_pairs(tmp_path / "Split" / kind, FACES), LISTED)


@pytest.mark.parametrize(
    "text", ["7 30 0\n7 5 1", "TEMPLATE_ID1,TEMPLATE_ID2\n7,30\n7,5", "7,30\n7,5"]
)
def test_templates_are_their_first_rows(text):
    table = pd.DataFrame({"template": ["5", "5", "30", "7", "30"], "subject": list("aabab")})
    assert read(text, table)[["fold", "query", "target"]].to_numpy().tolist() == [
        [0, 3, 2],
        [0, 3, 0],
    ]
    assert PairList.read("memory://lfw/pairs.txt").of_templates
    with pytest.raises(DistlbpError, match="'5' may be any of that of a, that of c"):
        read(text, table.assign(subject=list("acbab")))


IMAGES = [b"\x89PNG\xff" + bytes([row]) for row in LISTED[["query", "target"]].to_numpy().flat]
FLAGS = LISTED["genuine"].tolist()
ARRAYS = [np.frombuffer(image, np.uint8)[:, None].copy() for image in IMAGES]
PYTHON_2 = b"".join(
    [
        b"\x80\x02](",
        *(b"T" + struct.pack("<i", len(image)) + image for image in IMAGES),
        b"e](",
        *(b"\x88" if flag else b"\x89" for flag in FLAGS),
        b"e\x86.",
    ]
)
PICKLES = {
    "Python 2": PYTHON_2,
    **{f"bytes {n}": pickle.dumps((IMAGES, FLAGS), n) for n in (0, 2, 4)},
    **{f"arrays {n}": pickle.dumps([ARRAYS, np.array(FLAGS, int)], n) for n in (2, 4, 5)},
    "scalars": pickle.dumps((list(map(bytearray, IMAGES)), list(np.array(FLAGS))), 2),
}


def packed(data):
    (location := Location.of("memory://pairs/set.bin")).write(data)
    return location


@pytest.mark.parametrize("name", PICKLES)
def test_a_bin_is_a_list_and_a_source(tmp_path, name):
    (tmp_path / "set.bin").write_bytes(PICKLES[name])
    listed = PairList.read(tmp_path / "set.bin")
    table = read_source(listed.source)
    assert [Location(each).read() for each in table["location"]] == IMAGES
    assert table["subject"].factorize()[0].tolist() == [image[-1] // 2 for image in IMAGES]
    assert_same(listed.rows(table), LISTED.assign(query=range(0, 80, 2), target=range(1, 80, 2)))


def test_flags_that_contradict_each_other_still_count():
    location = packed(pickle.dumps((IMAGES[:2] * 2, [True, False])))
    assert read_pairs(location, read_source(location))["genuine"].tolist() == [True, False]


def test_a_bin_is_never_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DistlbpError, match=r"would run \w+\.mkdir"):
        PairList.read(packed(pickle.dumps(([Call(), Call()], [True]))))
    assert not (tmp_path / "made").exists()


@given(st.sampled_from(list(PICKLES.values())), st.integers(0, 900), st.binary(max_size=5))
def test_a_damaged_bin_reads_or_is_refused(data, start, insert):
    with suppress(DistlbpError):
        listed = PairList.read(packed(data[:start] + insert + data[start + len(insert) :]))
        assert len(listed.names) == 2 * len(listed.genuine)


def test_real_lists_of_other_forms(shared):
    listed = PairList.read(shared / "format-samples/cplfw/pairs_CPLFW.txt")
    table = pd.DataFrame({"path": listed.names})
    pairs = listed.rows(table)
    assert pairs.groupby(["fold", "genuine"]).size().tolist() == [300] * 20
    images = pairs.melt("fold", ["query", "target"]).join(table, on="value")
    assert images.groupby(images["path"].str.rpartition("_")[0])["fold"].nunique().max() == 1

    file = shared / "format-samples/ijb-a/verify_comparisons_1.csv.gz"
    table = read_source(file.with_name("verify_metadata_1.csv.gz"))
    found = table["template"].to_numpy(int)[read_pairs(file, table)[["query", "target"]]]
    np.testing.assert_array_equal(found, np.loadtxt(file, int, delimiter=","))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", ["i1", "<i8", ">i4", "f4"])
@pytest.mark.parametrize("container", [np.asarray, list])
def test_numpy_flags_of_minus_one_are_impostors(tmp_path, protocol, dtype, container):
    flags = container(np.where(FLAGS, 1, -1).astype(dtype))
    (tmp_path / "set.bin").write_bytes(pickle.dumps((IMAGES, flags), protocol))
    assert PairList.read(tmp_path / "set.bin").genuine.tolist() == FLAGS


def test_flags_of_three_kinds_are_refused():
    with pytest.raises(DistlbpError, match="its flags are -1, 0, 1"):
        PairList.read(packed(pickle.dumps((IMAGES[:6], [1, 0, -1]))))


def test_lfw_as_csv_has_a_header_that_fits_only_its_genuine_pairs():
    rows = PAIRS.replace("\t", ",").splitlines()[1:]
    rows = [row + "," if row.count(",") == 2 else row for row in rows]
    expected = read(PAIRS).assign(fold=0)
    assert_same(read("\n".join(["name,imagenum1,imagenum2,", *rows])), expected)
    assert_same(read("\n".join(["sep=,", "name,imagenum1,imagenum2,", *rows])), expected)
    impostors = read("\n".join(["name,imagenum1,name,imagenum2", *rows[1::2]]))
    assert_same(impostors, expected[1::2])


@pytest.mark.parametrize("folder", ["all/", "all of them/"])
def test_an_image_on_each_line(folder):
    faces = FACES.assign(path=FACES["path"].str.replace("all/", folder))
    lines = faces["path"].to_numpy()[LISTED[["query", "target"]]].ravel()
    assert_same(read("\n".join(lines), faces), LISTED.drop(columns="genuine"))


@pytest.mark.parametrize(
    "text",
    [
        "id1 id2 target\nid1 x1 nontarget\nid2 id1 target",
        "1 id1 id2\n0 id1 x1\n1 id2 id1",
        "enroll test target\nid1 id2 1\nid1 x1 0\nid2 id1 1",
    ],
)
def test_trial_lists(tmp_path, text):
    (tmp_path / "trials").write_text(text)
    listed = PairList.read(tmp_path / "trials")
    assert [listed.names[n] for n in listed.second] == ["id2", "x1", "id1"]
    assert listed.genuine.tolist() == [True, False, True]


def test_the_log_names_the_columns_taken_and_the_others(caplog):
    header = "My pairs\nfold,p1,p2,label,id1,id2,net\n"
    with caplog.at_level("INFO", "distlbp"):
        read(header + "1,Ann_Lee_0001.jpg,Bo_2_0001.jpg,0,0,1,0.5")
    assert caplog.messages == [
        "Read 1 pair of 2 images (0 genuine) from memory://lfw/pairs.txt: names in p1 and p2; "
        "labels in label; folds in fold; not used: id1, id2, net. Left out: 1 title line."
    ]
