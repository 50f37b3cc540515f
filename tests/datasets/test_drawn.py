import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage.feature import local_binary_pattern

from distlbp.datasets import draw_face, write_drawn_faces
from distlbp.errors import DistlbpError


def files(folder):
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_a_face_depends_on_its_three_numbers_alone():
    face = draw_face(2, 1)
    assert (face.image.shape, face.image.dtype) == ((176, 160), np.uint8)
    for other in draw_face(3, 1), draw_face(2, 2), draw_face(2, 1, seed=1):
        assert not np.array_equal(other.image, face.image)
    np.testing.assert_array_equal(draw_face(2, 1).image, face.image)
    np.testing.assert_array_equal(draw_face(2, 1).landmarks, face.landmarks)


def test_eye_landmarks_follow_the_pupils_through_every_pose():
    faces = [draw_face(subject, shot) for subject in range(10) for shot in range(6)]
    for eye in 0, 1:
        patches = [cv2.getRectSubPix(f.image, (9, 9), f.landmarks[eye].tolist()) for f in faces]
        mean = np.mean(patches, axis=0)
        assert np.unravel_index(mean.argmin(), mean.shape) == (4, 4)


def lbp_histograms(face):
    eye1, eye2 = face.landmarks[:2] @ [1, 1j]
    turn = 52 / (eye2 - eye1)
    shift = 30 + 52j - turn * eye1
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    crop = cv2.warpAffine(face.image, matrix, (112, 144), borderMode=cv2.BORDER_REPLICATE)
    codes = local_binary_pattern(crop, 8, 2, "nri_uniform").astype(int)
    regions = (np.arange(144) * 7 // 144)[:, None] * 7 + np.arange(112) // 16
    return np.bincount((regions * 59 + codes).ravel(), minlength=49 * 59)


def test_plain_lbp_finds_the_faces_neither_easy_nor_hopeless():
    rows = np.array([lbp_histograms(draw_face(k // 8, k % 8)) for k in range(160)])
    distances = np.array([((rows - row) ** 2 / np.maximum(rows + row, 1)).sum(1) for row in rows])
    query, target = np.triu_indices(len(rows), 1)
    genuine, pairs = query // 8 == target // 8, distances[query, target]
    assert 0.25 < np.mean(pairs[genuine] < np.quantile(pairs[~genuine], 0.001)) < 0.6


def test_the_manifest_describes_the_files(tmp_path):
    manifest = pd.read_csv(str(write_drawn_faces(tmp_path / "new", subjects=4, images=5, seed=3)))
    assert manifest.groupby("subject").split.first().tolist() == ["train"] * 2 + ["test"] * 2
    assert len(manifest) == len(list(tmp_path.glob("new/images/*/*.png"))) == 20
    row, face = manifest.iloc[14], draw_face(2, 4, seed=3)
    assert (row.path, row.lighting, row.session) == ("images/s0002/04.png", "controlled", 2)
    with Image.open(tmp_path / "new" / row.path) as image:
        np.testing.assert_array_equal(image, face.image)
    landmarks = row["eye1_x":"mouth2_y"].to_numpy(float)
    np.testing.assert_allclose(landmarks, face.landmarks.ravel(), atol=0.0051)


def test_a_rerun_mends_what_is_damaged_and_touches_nothing_else(tmp_path):
    write_drawn_faces(tmp_path, subjects=2, images=2)
    before, damaged = files(tmp_path), "images/s0001/00.png"
    (tmp_path / damaged).write_bytes(b"")
    write_drawn_faces(tmp_path, subjects=2, images=2)
    after = files(tmp_path)
    assert after.pop(damaged)[0] == before.pop(damaged)[0]
    assert after == before


def test_other_arguments_replace_the_drawn_faces_only(tmp_path):
    write_drawn_faces(tmp_path, subjects=3, images=2)
    (tmp_path / "images/s0001/mine.txt").write_text("keep")
    write_drawn_faces(tmp_path, subjects=1, images=1)
    assert set(files(tmp_path / "images")) == {"s0000/00.png", "s0001/mine.txt"}
    assert not (tmp_path / "images/s0002").exists()


@pytest.mark.parametrize("name", ["", "manifest.csv"])
def test_what_it_did_not_make_is_left_alone(tmp_path, name):
    (tmp_path / "manifest.csv").write_text("mine")
    before = files(tmp_path)
    with pytest.raises(DistlbpError, match="not a folder of drawn faces"):
        write_drawn_faces(tmp_path / name, subjects=2, images=2)
    assert files(tmp_path) == before


def test_impossible_counts_are_refused(tmp_path):
    with pytest.raises(DistlbpError, match="at least 1"):
        write_drawn_faces(tmp_path, subjects=0, images=2)
