import csv
import io
import json

import pandas as pd
import pytest
from helpers import read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError


@pytest.fixture(scope="module")
def scene(drawn, weights, tmp_path_factory):
    """Photos of Ann, of Bob, and of both with Ann on the left, and a model of detected faces."""
    folder = tmp_path_factory.mktemp("scene")
    ann, bob = map(Image.open, read_manifest(drawn).groupby("subject")["path"].first()[:2])
    for name, people in (("Ann/1", [ann]), ("Bob/1", [bob]), ("Ann/both", [ann, bob])):
        photo = Image.new("L", (600, 300), 120)
        for place, face in enumerate(people):
            photo.paste(face, (40 + 300 * place, 40))
        (path := folder / f"photos/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        photo.save(path)
    faces = distlbp.ingest(folder / "photos", folder / "faces", detector=weights)
    model = distlbp.train(faces, folder / "model", "lbp-chi2")
    distlbp.encode(model, faces, folder / "features")
    return folder


@pytest.mark.parametrize("source", ["photos", "faces", "features"])
def test_a_photo_of_two_people_is_not_enrolled(gallery, scene, weights, source):
    options = {"model": scene / "model", "detector": weights}
    with pytest.raises(DistlbpError, match=r"both\.png: it shows .* faces.*face_x"):
        gallery.enroll(scene / source, **options)
    assert gallery.info()["images"] == 0
    done = gallery.enroll(scene / source, skip_unreadable=True, **options)
    assert (done["added"], [each["path"] for each in done["skipped"]]) == (2, ["Ann/both.png"])


def test_boxes_say_who_is_meant_and_can_be_corrected(gallery, scene, weights, tmp_path):
    def enrol(lefts):
        table = pd.DataFrame(
            {"path": str(scene / "photos/Ann/both.png"), "subject": ["Ann", "Bob"]}
        )
        boxes = table.assign(face_x=lefts, face_y=20, face_width=260, face_height=260)
        done = gallery.enroll(
            save_manifest(boxes, tmp_path), model=scene / "model", detector=weights
        )
        best = gallery.search(scene / "photos/Bob/1.png").probes[0].hits[0].subject
        return done["added"], done["replaced"], best

    assert enrol([320, 20]) == (2, 0, "Ann")
    assert enrol([20, 320]) == (0, 2, "Bob")
    assert enrol([20, 320]) == (0, 0, "Bob")


def test_a_search_counts_the_faces_and_can_take_each(command, gallery, scene, weights):
    gallery.enroll(scene / "photos", model=scene / "model", detector=weights, skip_unreadable=True)
    search = ("gallery", "search", gallery.location, scene / "photos/Ann/both.png", "--top", 1)
    (main,) = json.loads(command(*search, "--json"))
    assert main["faces"] == 2
    assert "1 of 2 faces" in command(*search)

    each = json.loads(command(*search, "--json", "--all-faces"))
    found = {p["hits"][0]["subject"]: (p["box"][0] > 300, p["faces"]) for p in each}
    assert found == {"Ann": (False, 2), "Bob": (True, 2)}
    rows = csv.DictReader(io.StringIO(command(*search, "--csv", "--all-faces")))
    assert [(row["faces"], float(row["face_x"])) for row in rows] == [
        ("2", p["box"][0]) for p in each
    ]

    probes = gallery.search(scene / "faces").probes
    assert [(path, p.faces) for p in probes for path, _, _, _ in [p]] == [
        ("Ann/1.png", 1),
        ("Ann/both.png", 2),
        ("Bob/1.png", 1),
    ]
    with pytest.raises(DistlbpError, match="takes photos"):
        gallery.search(scene / "faces", all_faces=True)


def test_verify_names_the_face_that_it_takes_of_several(scene, weights, caplog):
    photos = scene / "photos"
    distlbp.verify(scene / "model", photos / "Ann/1.png", photos / "Ann/both.png", detector=weights)
    (warning,) = caplog.messages
    assert "both.png shows 2 faces. The one in the box" in warning
