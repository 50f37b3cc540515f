from pathlib import Path
from urllib.error import URLError

import joblib
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from distlbp.datasets.olivetti import fetch_olivetti
from distlbp.errors import DistlbpError

IMAGES = np.random.default_rng(0).integers(0, 256, (400, 64, 64), np.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("sklearn.datasets._olivetti_faces._fetch_remote", refuse)


@pytest.fixture
def cache(tmp_path):
    """As scikit-learn leaves it: a row for each image, column by column."""
    (tmp_path / "cache").mkdir()
    joblib.dump(IMAGES.transpose(0, 2, 1).reshape(400, -1), tmp_path / "cache/olivetti_py3.pkz")
    return tmp_path / "cache"


def test_writes_every_face_with_its_subject_and_the_credit(tmp_path, cache):
    folder = tmp_path / "faces"
    table = pd.read_csv(fetch_olivetti(folder, data_home=cache).url)
    assert np.array_equal([np.array(Image.open(folder / path)) for path in table["path"]], IMAGES)
    assert table["subject"].tolist() == [f"s{index // 10 + 1:02d}" for index in range(400)]
    assert table["split"].tolist() == ["train"] * 200 + ["test"] * 200
    assert "AT&T Laboratories Cambridge" in (folder / "olivetti-credit.txt").read_text()


def test_a_second_call_restores_missing_files_and_keeps_changed_ones(tmp_path, cache):
    manifest = Path(fetch_olivetti(tmp_path / "faces", data_home=cache).url)
    manifest.write_text("edited")
    (image := manifest.parent / "images/s03/04.png").unlink()
    fetch_olivetti(tmp_path / "faces", data_home=cache)
    assert manifest.read_text() == "edited"
    assert np.array_equal(Image.open(image), IMAGES[23])


@pytest.mark.parametrize("name", ["mine", "mine/manifest.csv"])
def test_refuses_what_it_did_not_make(tmp_path, cache, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.csv").write_text("mine")
    with pytest.raises(DistlbpError, match="new or empty folder"):
        fetch_olivetti(tmp_path / name, data_home=cache)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]


def test_offline_is_one_plain_error(tmp_path, capsys):
    with pytest.raises(DistlbpError, match=r"no route.*internet connection.*empty-cache"):
        fetch_olivetti(tmp_path / "faces", data_home=tmp_path / "empty-cache")
    assert not (tmp_path / "faces").exists()
    assert capsys.readouterr().out == ""
