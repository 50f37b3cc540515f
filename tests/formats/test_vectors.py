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
        ("a.npz", lambda file: np.savez(file, a=ROWS, b=ROWS), "which of a, b"),
        ("a.npz", lambda file: np.savez(file, ROWS.astype(object)), "never loaded"),
        ("a.csv", lambda file: file.write_text("O.5,0.5,0.5\n0.1,0.2,0.3"), "line 1.*'O.5'"),
        ("a.csv", lambda file: np.savetxt(file, np.c_[ROWS, [1, 1, 2, 3]]), "may be a label"),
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
    np.savez(file, **dict(zip(PATHS, ROWS, strict=True)))
    with pytest.raises(DistlbpError, match=r"Row 1 .* Ann/0\.jpg, but the source has Cy/3"):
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
