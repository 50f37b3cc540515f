import json

import numpy as np

import distlbp


def test_cropped_faces_from_enrolment_to_removal(command, drawn, tmp_path):
    folder, gallery = drawn.parent / "images", tmp_path / "gallery"
    faces = distlbp.ingest(folder, tmp_path / "faces")
    distlbp.train(faces, model := tmp_path / "model", "lbp-chi2")
    photo = folder / faces["path"].values[0]
    subject = photo.parent.name

    assert "Added: 72." in command("gallery", "enroll", gallery, folder, "--model", model)
    search = ("gallery", "search", gallery, photo, "--fpir", 0.25, "--top", 2)
    (found,) = json.loads(command(*search, "--json"))
    itself, other = found.pop("hits")
    assert found == {"path": photo.name, "identity": subject}
    assert itself.pop("metadata") == {"location": str(photo)}
    assert itself == {"subject": subject, "path": f"{subject}/{photo.name}", "score": 0}
    assert float(command("verify", model, photo, folder / other["path"])) == other["score"]
    assert other["path"] in command(*search)
    assert len(command(*search, "--csv").splitlines()) == 3
    assert "removed: 6" in command("gallery", "remove", gallery, "--subject", subject)
    assert "no subject" in command("gallery", "remove", gallery, "--subject", subject, status=2)
    assert "Subjects: 11\nImages: 66" in command("gallery", "info", gallery)


def test_imported_embeddings_make_a_gallery(command, drawn, tmp_path, rng):
    np.save(file := tmp_path / "rows.npy", rng.normal(size=(72, 8)))
    assert "72 embeddings" in command("import", file, drawn, tmp_path / "rows", "--name", "net")
    command("gallery", "enroll", tmp_path / "gallery", tmp_path / "rows")
    assert json.loads(command("gallery", "info", tmp_path / "gallery", "--json"))["method"] == "net"
