import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.io import savemat

import distlbp
from distlbp.errors import DistlbpError
from distlbp.formats.sources import read_source
from distlbp.formats.vectors import read_vectors
from distlbp.locations import Location

ROWS = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)
SUBJECTS = ["Ann", "Ann", "Bo Li", "Cy"]
PATHS = [f"{name}/{n}.jpg" for n, name in enumerate(SUBJECTS)]
LABELS = pd.DataFrame({"path": PATHS, "subject": SUBJECTS})
WIDE = pd.DataFrame(ROWS.astype(float))
PLAIN = {
    "one.npz": lambda file: np.savez(file, ROWS),
    "stacked.npy": lambda file: np.save(file, ROWS[:, None]),
    "plain.mat": lambda file: savemat(file, {"x": ROWS}),
    "plain.txt": lambda file: np.savetxt(file, ROWS),
    "indexed.csv": WIDE.to_csv,
    "commas.csv": lambda file: WIDE.to_csv(file, sep=";", decimal=",", header=False, index=False),
}
LABELLED = {
    "unnamed.npz": lambda file: np.savez(file, ROWS, SUBJECTS, PATHS),
    "named.npz": lambda file: np.savez(file, paths=PATHS, features=ROWS, y=SUBJECTS, boxes=ROWS),
    "named.mat": lambda file: savemat(
        file, {"x": ROWS, "labels": SUBJECTS, "files": np.array(PATHS, object)}
    ),
    "wide.csv.gz": LABELS.assign(age=3).join(WIDE.add_prefix("f")).to_csv,
    "bare.csv": lambda file: LABELS.join(WIDE).to_csv(file, header=False, index=False),
    "lists.csv": LABELS.assign(embedding=ROWS.tolist()).to_csv,
    "lists.parquet": LABELS.assign(arcface=list(ROWS)).to_parquet,
    "wide.parquet": LABELS.join(WIDE.add_prefix("emb_")).to_parquet,
}


@pytest.mark.parametrize("name", PLAIN | LABELLED)
def test_every_container_gives_the_rows(tmp_path, name):
    (PLAIN | LABELLED)[name](tmp_path / name)
    found = read_vectors(Location.of(tmp_path / name))
    np.testing.assert_array_equal(found.array, ROWS, strict=True)
    if name in LABELLED:
        assert found.table()[["path", "subject"]].equals(LABELS)
    if name in LABELLED and name != "bare.csv":
        table = read_source(tmp_path / name, needs_images=False)
        assert table[["path", "subject"]].equals(LABELS)
        assert set(table) <= {"path", "location", "subject", "column_1"} | set(found.labels)


@given(
    arrays(float, (3, 4), elements=st.floats(1e-300, 0.99) | st.floats(-0.99, -1e-300)),
    st.sampled_from(",;\t "),
)
def test_numbers_read_back_exactly(rows, delimiter):
    text = "\n".join(delimiter.join(map(repr, row)) for row in rows.tolist())
    (location := Location.of("memory://vectors/rows")).write(text.encode())
    np.testing.assert_array_equal(read_vectors(location).array, rows)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npz", lambda file: np.savez(file, a=ROWS, b=ROWS), "which of a, b.*train and test"),
        ("a.csv", lambda file: file.write_text("7,0.5,0.25,0.75"), "column 1 .* may be a label"),
        ("a.csv", lambda file: file.write_text("0.9,Ann,0.5,0.25"), "after a gap"),
        ("a.npz", lambda file: np.savez(file, ROWS.astype(object)), "never loaded"),
        ("a.csv", lambda file: file.write_text("O.5,0.5,0.5\n0.1,0.2,0.3"), "line 1.*'O.5'"),
        ("a.csv", lambda file: np.savetxt(file, np.c_[ROWS, [1, 2, 3, 4]]), "may be a label"),
        ("a.csv", lambda file: file.write_text("embedding\n[1 2]\n[1 2 3]"), "line 3.*3 numbers"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(DistlbpError, match=message):
        read_vectors(Location.of(tmp_path / name))


def test_labels_replace_a_manifest_or_are_checked_against_it(tmp_path):
    file, manifest, store = (tmp_path / name for name in ("a.npz", "list.csv", "features"))
    np.savez(file, ROWS, [7, 7, 3, 5])
    assert distlbp.import_embeddings(file, None, store)["subject"].values.tolist() == list("7735")
    assert read_source(file, needs_images=False)["subject"].tolist() == list("7735")
    LABELS.to_csv(manifest)
    assert distlbp.import_embeddings(file, manifest, store)["subject"].values.tolist() == SUBJECTS
    LABELS[::-1].to_csv(manifest)
    with pytest.raises(DistlbpError, match=r"Row 2 .* labelled 7, but the source has Bo Li/2"):
        distlbp.import_embeddings(file, manifest, store)


@pytest.mark.parametrize(
    ("above", "below"),
    [
        (",-,-\n", ""),
        ("(name),[a.u.],[a.u.]\n", ""),
        ("", "Total,0.75,3.5\n"),
        (",mm,mm\n", "Mean:,0.25,1.17\n"),
    ],
)
def test_units_and_totals_are_not_embeddings(tmp_path, above, below):
    rows = "Ann,0.5,0.25\nAnn,0.75,2.5\nSum,-0.5,0.75\n"
    (file := tmp_path / "a.csv").write_text(f"subject,f0,f1\n{above}{rows}{below}")
    found = read_vectors(Location.of(file))
    assert found.array.tolist() == [[0.5, 0.25], [0.75, 2.5], [-0.5, 0.75]]
    for table in found.table(), read_source(file, needs_images=False):
        assert table["subject"].tolist() == ["Ann", "Ann", "Sum"]


def test_what_only_resembles_units_or_a_total_is_not_dropped(tmp_path):
    (file := tmp_path / "a.csv").write_text("subject,f0,f1\nAnn,-,-\nBo,1.5,2\nCy,1,2.5\nSum,3,1")
    assert np.isnan(read_vectors(Location.of(file)).array).tolist() == [[1, 1], *[[0, 0]] * 3]
    file.write_text("subject,f0,f1\n,mm,mm\nAnn,1.5,2\nBo,1,2.5\nTotal,3,1")
    with pytest.raises(DistlbpError, match="line 5 is called a total"):
        read_vectors(Location.of(file))


def test_a_total_is_left_out_beside_many_labels(tmp_path):
    text = "path,subject,age,f0,f1\na.jpg,A,20,0.5,1\nb.jpg,B,30,1,1.5\nTotal,,50,1.5,2.5"
    (file := tmp_path / "a.csv").write_text(text)
    assert distlbp.import_embeddings(file, None, tmp_path / "f")["age"].values.tolist() == [20, 30]
    assert read_source(file, needs_images=False)["age"].tolist() == [20, 30]


def saved(tmp_path, name, save):
    save(tmp_path / name)
    return read_vectors(Location.of(tmp_path / name))


SHUFFLED = [2, 0, 3, 1]
STEMS = [path.removesuffix(".jpg") for path in PATHS]
NAMED_ROWS = {
    "index.csv": WIDE.set_axis(PATHS).iloc[SHUFFLED].to_csv,
    "index.parquet": WIDE.rename(columns=str).set_axis(PATHS).iloc[SHUFFLED].to_parquet,
    "stems.csv": WIDE.set_axis(STEMS).rename_axis("key").iloc[SHUFFLED].to_csv,
    "above.csv": WIDE.assign(file=[f"D:\\all\\{p}" for p in PATHS]).iloc[SHUFFLED].to_csv,
    "keys.npz": lambda file: np.savez(file, **{PATHS[row]: ROWS[row] for row in SHUFFLED}),
}


@pytest.mark.parametrize("name", NAMED_ROWS)
def test_rows_that_name_their_images_are_matched_by_path(tmp_path, name):
    found = saved(tmp_path, name, NAMED_ROWS[name])
    for rows in np.arange(4), np.array([3, 1]):
        np.testing.assert_array_equal(
            found.array[found.match_rows(rows, LABELS.iloc[rows])], ROWS[rows]
        )


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["Ann/9.jpg", *PATHS[1:]], "no row for Ann/0.jpg"),
        ([PATHS[1], PATHS[0], PATHS[2], f"x/../{PATHS[0]}", PATHS[3]], "several rows .*: 2, 4"),
    ],
)
def test_a_path_must_name_one_row(tmp_path, paths, message):
    found = saved(tmp_path, "a.csv", pd.DataFrame(0.5, paths, range(3)).to_csv)
    with pytest.raises(DistlbpError, match=message):
        found.match_rows(np.arange(4), LABELS)


def test_one_row_is_not_given_to_two_images(tmp_path):
    found = saved(tmp_path, "a.csv", pd.DataFrame(0.5, ["2.jpg", "1.jpg"], range(3)).to_csv)
    table = pd.DataFrame({"path": ["a/1.jpg", "b/1.jpg"], "subject": ["a", "b"]})
    with pytest.raises(DistlbpError, match=r"may be any of a/1\.jpg, b/1\.jpg"):
        found.match_rows(np.arange(2), table)


def test_subjects_as_the_index_are_checked(tmp_path):
    found = saved(tmp_path, "a.csv", WIDE.set_axis(SUBJECTS).iloc[SHUFFLED].to_csv)
    with pytest.raises(DistlbpError, match=r"Row 1 .* labelled Bo Li"):
        found.match_rows(np.arange(4), LABELS)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("position", [0, 5])
def test_an_untitled_label_counts_only_if_the_subjects_confirm_it(tmp_path, header, position):
    frame = pd.DataFrame(np.insert(ROWS.astype(float), position, [0, 0, 7, 2], axis=1))
    found = saved(tmp_path, "a.csv", lambda file: frame.to_csv(file, header=header, index=False))
    np.testing.assert_array_equal(found.array[found.match_rows(np.arange(4), LABELS)], ROWS)
    with pytest.raises(DistlbpError, match=f"column {position + 1} .* a label or a part"):
        found.match_rows(np.arange(4), LABELS[::-1])
    with pytest.raises(DistlbpError, match="a label or a part"):
        found.table()


def test_zeros_counts_and_titled_columns_stay_in_the_embedding(tmp_path):
    labelled = pd.DataFrame(np.c_[ROWS, [0, 0, 7, 2]]).add_prefix("f")
    assert saved(tmp_path, "a.csv", labelled.to_csv).array.shape == (4, 6)
    for name, rows in ("dead.txt", np.c_[np.zeros(4), ROWS]), ("counts.txt", np.round(9 * ROWS)):
        np.savetxt(tmp_path / name, rows)
        np.testing.assert_array_equal(read_vectors(Location.of(tmp_path / name)).array, rows)


def test_an_id_that_a_name_sets_apart_is_no_element(tmp_path):
    found = saved(tmp_path, "a.csv", lambda file: file.write_text("7100,Ann,0.5,0.25"))
    assert found.array.tolist() == [[0.5, 0.25]]
    assert found.table()["subject"].tolist() == ["Ann"]


@pytest.mark.parametrize(("name", "mirror"), [("embs", "embs_f"), ("x", "x_flipped")])
def test_mirror_images_are_added_and_the_log_says_so(tmp_path, caplog, name, mirror):
    arrays = {name: ROWS, mirror: ROWS[::-1], "mean": ROWS[0], "labels": SUBJECTS}
    found = saved(tmp_path, "a.npz", lambda file: np.savez(file, **arrays))
    np.testing.assert_array_equal(found.array, ROWS + ROWS[::-1], strict=True)
    with caplog.at_level(logging.INFO, "distlbp"):
        found.check_count(4)
    assert caplog.messages == [
        f"Read 4 embeddings of 5 numbers from {found.location}: the sum of {name} and its mirror "
        f"images {mirror}; subject in labels. Left out: the array mean."
    ]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.json", b'{"Ann": [[0.5, 0.25]]}', "a JSON file"),
        ("a.pkl", b"cos\nabort\n(tR.", "a Python pickle"),
        ("encodings", b"\x80\4cos\nabort\n(tR.", "a Python pickle"),
        ("a.safetensors", bytes(20), "a safetensors file"),
        ("a.pt", b"PK\3\4", "a PyTorch file"),
    ],
)
def test_other_containers_are_named_with_what_to_convert_them_to(tmp_path, name, content, kind):
    with pytest.raises(DistlbpError, match=rf"{name} is {kind}.* as \.npz"):
        saved(tmp_path, name, lambda file: file.write_bytes(content))


def test_an_import_is_in_the_manifests_order(tmp_path):
    file, manifest = tmp_path / "index.csv", tmp_path / "list.csv"
    NAMED_ROWS["index.csv"](file)
    LABELS.to_csv(manifest, index=False)
    features = distlbp.import_embeddings(file, manifest, tmp_path / "features")
    assert features["path"].values.tolist() == PATHS
    np.testing.assert_array_equal(features["feature"], ROWS)
