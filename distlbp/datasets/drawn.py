"""A folder of drawn faces with its manifest."""

import json

from distlbp.datasets.drawing import draw_face
from distlbp.errors import DistlbpError
from distlbp.faces import LANDMARK_COLUMNS
from distlbp.locations import Location, PathLike
from distlbp.outputs import check_folder
from distlbp.runtime.tasks import MOST_TASKS, batches, map_tasks

_MARKER = "drawn-faces.json"
_IMAGES_PER_TASK = 100
_COLUMNS = (
    *("path", "subject", "split"),
    *LANDMARK_COLUMNS,
    *("lighting", "session", "expression", "synthetic"),
)


def write_drawn_faces(folder: PathLike, *, subjects: int, images: int, seed: int = 0) -> Location:
    """Write synthetic faces as ``folder/images/SUBJECT/NN.png``, and ``folder/manifest.csv``.

    Parameters
    ----------
    folder
        A new or empty folder, or one that this function made. There, faces drawn with other
        arguments are replaced.
    subjects
        How many people. The first half has the split ``train``, the rest ``test``.
    images
        How many pictures of each.
    seed
        Another seed gives other people.

    Returns
    -------
    Location
        The manifest, with landmarks and the columns lighting, session, expression and synthetic.
    """
    if subjects < 1 or images < 1 or seed < 0:
        raise DistlbpError(
            f"Cannot draw {subjects} subjects with {images} images each from seed {seed}: "
            "the counts must be at least 1 and the seed at least 0."
        )
    root = Location.of(folder)
    _prepare(root, json.dumps({"subjects": subjects, "images": images, "seed": seed}).encode())
    tasks = min(MOST_TASKS, -(-subjects * images // _IMAGES_PER_TASK))
    groups = batches(range(subjects), tasks)
    rows = map_tasks("draw faces", _write_subjects, groups, root, subjects, images, seed)
    manifest = root / "manifest.csv"
    _update(manifest, b"".join([f"{','.join(_COLUMNS)}\n".encode(), *rows]))
    return manifest


def _prepare(root: Location, recipe: bytes) -> None:
    check_folder(root, _MARKER, "drawn faces")
    marker = root / _MARKER
    if marker.exists() and marker.read() != recipe:
        _remove_faces(root, **json.loads(marker.read()))
    _update(marker, recipe)


def _update(file: Location, content: bytes) -> None:
    if not file.exists() or file.read() != content:
        file.write(content)


def _remove_faces(root: Location, subjects: int, images: int, seed: int) -> None:
    """Remove what an earlier call wrote, and nothing that was put there since."""
    (root / "manifest.csv").remove()
    for subject in range(subjects):
        for shot in range(images):
            (root / _image_path(subject, shot)).remove()
        if not (folder := (root / _image_path(subject, 0)).parent).names():
            folder.remove()


def _subject_name(subject: int) -> str:
    return f"s{subject:04d}"


def _image_path(subject: int, shot: int) -> str:
    return f"images/{_subject_name(subject)}/{shot:02d}.png"


def _write_subjects(group: range, root: Location, subjects: int, images: int, seed: int) -> bytes:
    """Write the pictures of some subjects, and return their lines of the manifest."""
    import cv2

    lines = []
    for subject in group:
        split = "train" if subject < subjects // 2 else "test"
        for shot in range(images):
            face = draw_face(subject, shot, seed=seed)
            path = _image_path(subject, shot)
            _update(root / path, cv2.imencode(".png", face.image)[1].tobytes())
            landmarks = (f"{value:.2f}" for value in face.landmarks.flat)
            metadata = face.lighting, str(face.session), face.expression, "yes"
            lines.append(",".join([path, _subject_name(subject), split, *landmarks, *metadata]))
    return "".join(f"{line}\n" for line in lines).encode()
