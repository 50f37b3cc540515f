"""Draw synthetic faces, and write a folder of them with a manifest.

A subject is a fixed head: its shape, features and skin. A session adds hair and blemishes, and
each shot adds pose, expression, light and camera noise. Each of the three has its own random
generator, so a face depends only on its subject, its shot and the seed.
"""

import json
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import LANDMARK_COLUMNS
from distlbp.locations import Location, PathLike
from distlbp.outputs import check_folder
from distlbp.runtime.tasks import MOST_TASKS, batches, map_tasks

_HEIGHT = 176
_WIDTH = 160
_CENTRE = np.array([80.0, 88.0])
# Each pixel's coordinates. The two broadcast to an image.
_X = np.arange(_WIDTH, dtype=np.float32)
_Y = np.arange(_HEIGHT, dtype=np.float32)[:, None]
#: OpenCV draws at fixed-point coordinates with this many fractional bits.
_SUBPIXEL_BITS = 4

_SHOTS_PER_SESSION = 4
#: Shots take these in turn, so every subject has both and masks over them are never empty.
_LIGHTINGS = ("controlled", "uncontrolled")
#: The standard deviation of the noise on the landmarks, in pixels.
_LANDMARK_ERROR = 0.5

#: Marks a folder as written here, and records the arguments that it was written with.
_MARKER = "drawn-faces.json"
_IMAGES_PER_TASK = 100
_MANIFEST_COLUMNS = (
    "path",
    "subject",
    "split",
    *LANDMARK_COLUMNS,
    "lighting",
    "session",
    "expression",
    "synthetic",
)


@dataclass(frozen=True)
class DrawnFace:
    """A synthetic face, not aligned.

    Attributes
    ----------
    image : (176, 160) uint8
    landmarks : (5, 2) float64
        x, y of eye1, eye2, nose, mouth1 and mouth2, each about half a pixel off.
    lighting : {"controlled", "uncontrolled"}
        Uncontrolled shots have side light, shadows, and more blur, noise and pose.
    session : int
        From 1. Shots of one session share their hair and blemishes.
    expression : {"neutral", "smile"}
    """

    image: Array
    landmarks: Array
    lighting: str
    session: int
    expression: str


@dataclass(frozen=True)
class _Head:
    """A head seen from the front, unlit."""

    #: (height, width, 4) float32: albedo, the surface's slope along x and y, and opacity.
    layers: Array
    #: (5, 2) x, y of the eyes, the nose and the corners of the mouth.
    landmarks: Array


def draw_face(subject: int, shot: int, *, seed: int = 0) -> DrawnFace:
    """Draw picture number `shot` of person number `subject`; all three numbers count from 0.

    The same numbers give the same face. Drawing a subject's shots in a row is fastest.

    Examples
    --------
    >>> draw_face(3, 0).image.shape
    (176, 160)
    """
    import cv2

    head = _make_head(subject, seed)
    session = shot // _SHOTS_PER_SESSION + 1
    rng = np.random.default_rng([seed, subject, 1, shot])
    harshness = shot % len(_LIGHTINGS)  # 0 for controlled light, 1 for uncontrolled.
    smiles = rng.random() < 0.4

    albedo, slope_x, slope_y, opacity = cv2.split(head.layers)
    session_rng = np.random.default_rng([seed, subject, 2, session])
    albedo, opacity = _add_hair_and_blemishes(session_rng, albedo, opacity)
    lit = albedo * _shading(rng, slope_x, slope_y, harshness)
    background = rng.uniform(0.25, 0.7) + (0.04 + 0.04 * harshness) * _smooth_noise(rng, 22)
    scene: Array = background + opacity * (lit - background)

    shift_x, shift_y = _displacement(rng, head.landmarks, smiles, harshness)
    scene = cv2.remap(
        scene, _X - shift_x, _Y - shift_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    # The shifts say where each pixel came from. A few iterations invert that for the landmarks.
    landmarks = head.landmarks
    for _ in range(3):
        x, y = np.rint(landmarks).astype(int).T
        landmarks = head.landmarks + np.column_stack([shift_x[y, x], shift_y[y, x]])

    framing: Array = cv2.getRotationMatrix2D(
        _CENTRE.tolist(), rng.normal(0, 5), rng.uniform(0.88, 1.04)
    )
    framing[:, 2] += rng.uniform(-4, 4, 2)
    scene = cv2.warpAffine(scene, framing, (_WIDTH, _HEIGHT), borderMode=cv2.BORDER_REPLICATE)
    landmarks = landmarks @ framing[:, :2].T + framing[:, 2]
    return DrawnFace(
        image=_photograph(rng, scene, harshness),
        landmarks=landmarks + rng.normal(0, _LANDMARK_ERROR, landmarks.shape),
        lighting=_LIGHTINGS[harshness],
        session=session,
        expression="smile" if smiles else "neutral",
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
    The manifest's path. It has the landmarks, `lighting`, `session`, `expression` and `synthetic`.
    """
    if subjects < 1 or images < 1 or seed < 0:
        raise DistlbpError(
            f"Cannot draw {subjects} subjects with {images} images each from seed {seed}: "
            "the counts must be at least 1 and the seed at least 0."
        )
    root = Location.of(folder)
    arguments = {"subjects": subjects, "images": images, "seed": seed}
    _prepare_folder(root, json.dumps(arguments).encode())
    tasks = min(MOST_TASKS, math.ceil(subjects * images / _IMAGES_PER_TASK))
    groups = batches(range(subjects), tasks)
    rows = map_tasks("draw faces", _write_subjects, groups, root, subjects, images, seed)
    manifest = root / "manifest.csv"
    header = ",".join(_MANIFEST_COLUMNS) + "\n"
    _write_if_changed(manifest, header.encode() + b"".join(rows))
    return manifest


@lru_cache(maxsize=8)
def _make_head(subject: int, seed: int) -> _Head:
    """Build a subject's head. A feature's x is its distance right of the middle of the face."""
    import cv2

    rng = np.random.default_rng([seed, subject, 0])
    eye = rng.normal([24, 74], [1.2, 1.5])
    nose = np.array([0, eye[1] + rng.normal(27, 2)])
    mouth = np.array([rng.normal(17, 1.8), nose[1] + rng.normal(20, 1.6)])
    left = np.array([-1, 1])
    landmarks = np.array([eye * left, eye, nose, mouth * left, mouth])
    landmarks[:, 0] += _CENTRE[0]

    radii = rng.normal([55, 73], [2.5, 2.5]).tolist()
    jaw = 1 + rng.uniform(0.05, 0.3) * np.maximum(_Y - 95, 0) / 70
    radius = np.sqrt(((_X - 80) * jaw / radii[0]) ** 2 + ((_Y - 86) / radii[1]) ** 2)
    opacity = np.clip((1 - radius) * 50, 0, 1)
    depth = 45 * np.sqrt(np.maximum(1.15 - radius**2, 0.02)) + _relief(rng, eye, nose, mouth)
    slopes = [cv2.Sobel(depth, -1, dx, 1 - dx, scale=1 / 8) for dx in (1, 0)]

    albedo = _draw_features(rng, eye, nose, mouth) / np.float32(255)
    albedo *= 1 + 0.03 * _smooth_noise(rng, 4) + 0.058 * _smooth_noise(rng, 9)
    return _Head(cv2.merge([albedo, *slopes, opacity]), landmarks)


def _relief(rng: np.random.Generator, eye: Array, nose: Array, mouth: Array) -> Array:
    """The face's heights above a plain dome. The right half is listed, and mirrored."""
    half = np.array(
        [
            [0, nose[1] - 14, 4, 13, 4],  # bridge of the nose
            [0, nose[1] - 2, 5, 5, 4],  # its tip
            [7, nose[1] + 1, 3, 3, 3],  # its wing
            [eye[0] - 2, eye[1], 10, 6, -5],  # eye socket
            [eye[0], eye[1] - 12, 13, 4, 2],  # brow
            [eye[0] + 6, eye[1] + 24, 10, 10, 4],  # cheek
            [0, mouth[1], 12, 5, 1.5],  # lips
            [0, mouth[1] + 21, 11, 7, 2.5],  # chin
        ]
    )
    half[:, 2:] *= rng.lognormal(0, 0.18, (len(half), 3))
    both = np.concatenate([half, half * [-1, 1, 1, 1, 1]])
    both[:, 0] += _CENTRE[0]
    return _sum_gaussians(both)


def _draw_features(rng: np.random.Generator, eye: Array, nose: Array, mouth: Array) -> Array:
    """The skin with its eyes, brows, nostrils, lips and moles, as a uint8 image."""
    import cv2

    skin = rng.uniform(150, 225)
    canvas = np.full((_HEIGHT, _WIDTH), round(skin), np.uint8)

    def oval(
        place: Array, radii: Array, grey: float, tilt: float = 0, arc: int = 0, line: int = -1
    ) -> None:
        """Fill an ellipse, or trace its top with `arc` degrees left off at each end."""
        x, y, across, down = (
            round(value * 2**_SUBPIXEL_BITS) for value in (_CENTRE[0] + place[0], place[1], *radii)
        )
        start, end = (0, 360) if line < 0 else (180 + arc, 360 - arc)
        style = (grey,), line, cv2.LINE_AA, _SUBPIXEL_BITS
        cv2.ellipse(canvas, (x, y), (abs(across), abs(down)), tilt, start, end, *style)

    opening = rng.normal([10, 4.2], [0.9, 0.6])
    slant = rng.normal(0, 4)
    iris = rng.uniform(40, 120)
    brow = rng.normal([14, 5], [1.5, 1.3])
    brow_tilt = rng.normal(3, 5)
    brow_offset = rng.normal([1, -8], [1, 1.5])
    brow_grey = skin * rng.uniform(0.25, 0.6)
    brow_line = int(rng.integers(2, 5))
    nostril = rng.normal([5.5, 4], [0.8, 0.5])
    for side in (np.array([-1, 1]), np.array([1, 1])):
        oval(eye * side, opening * [1.1, 1.8], skin * 0.8, slant * side[0], arc=20, line=1)
        oval(eye * side, opening, min(skin + 30, 245), slant * side[0])
        oval(eye * side, np.full(2, opening[1]), iris)
        oval(eye * side, np.full(2, 1.5), 15)
        oval(eye * side, opening, 45, slant * side[0], line=1)
        oval((eye + brow_offset) * side, brow, brow_grey, brow_tilt * side[0], 20, brow_line)
        oval((nose + nostril) * side, np.array([2.4, 1.2]), skin * 0.4, 15 * side[0])
    lips = mouth * [0, 1]
    oval(lips, np.array([mouth[0], rng.uniform(3, 6)]), skin * rng.uniform(0.6, 0.8))
    oval(lips, np.array([mouth[0], 0.4]), skin * 0.3)
    for place in rng.uniform([-42, 45], [42, 145], (3, 2)):
        oval(place, np.full(2, rng.uniform(0.4, 1.2)), skin * 0.72)
    return canvas


def _add_hair_and_blemishes(
    rng: np.random.Generator, albedo: Array, opacity: Array
) -> tuple[Array, Array]:
    """Return the albedo and the opacity with a session's hair and blemishes."""
    albedo = albedo * (1 + 0.015 * _smooth_noise(rng, 7))
    parting, fringe = rng.normal([80, 38], [7, 6]).tolist()
    hairline = fringe + ((_X - parting) / rng.uniform(7.5, 10)) ** 2
    hairline += 1.2 * rng.standard_normal(_WIDTH, dtype=np.float32)
    outline = 1 - ((_X - 80) / 63) ** 2 - ((_Y - 76) / 71) ** 2
    hair = np.clip(np.minimum((hairline - _Y) / 4, outline * 20), 0, 1)
    strands = rng.uniform(0.12, 0.35) * (1 + 0.15 * rng.standard_normal(_WIDTH, dtype=np.float32))
    return albedo + hair * (strands - albedo), np.maximum(opacity, hair)


def _shading(rng: np.random.Generator, slope_x: Array, slope_y: Array, harshness: int) -> Array:
    """The light on each pixel: ambient light, plus one distant lamp on a matte surface."""
    lamp_x, lamp_y = rng.normal([0, -0.2], np.array([0.2, 0.12]) * (1 + harshness)).tolist()
    facing = (1 - lamp_x * slope_x - lamp_y * slope_y) / np.sqrt(
        (1 + slope_x**2 + slope_y**2) * (1 + lamp_x**2 + lamp_y**2)
    )
    ambient = rng.uniform(0.3, 0.5)
    light: Array = ambient + (1 - ambient) * np.maximum(facing, 0)
    if harshness:
        light *= 0.9 + 0.07 * _smooth_noise(rng, 32)
    return light


def _displacement(
    rng: np.random.Generator, landmarks: Array, smiles: bool, harshness: int
) -> tuple[Array, Array]:
    """How far pose and expression move each pixel: two images, of the shifts along x and y."""
    eye1, eye2, nose, mouth1, mouth2 = landmarks
    yaw, pitch = rng.normal(0, np.array([2.0, 1.2]) * (1 + 0.5 * harshness))
    smile = rng.uniform(2.5, 5) if smiles else rng.normal(0, 0.6)
    brows, jaw = rng.normal(0, 1.3, 2)
    # Columns: x, y, x spread, y spread, shift along x, shift along y.
    pulls = np.array(
        [
            [*_CENTRE, 34, 50, yaw, pitch],
            [*nose, 9, 14, 0.6 * yaw, 0.6 * pitch],
            [*mouth1, 9, 10, -0.7 * smile, -smile],
            [*mouth2, 9, 10, 0.7 * smile, -smile],
            [eye1[0], eye1[1] - 15, 14, 6, 0, brows],
            [eye2[0], eye2[1] - 15, 14, 6, 0, brows],
            [nose[0], mouth1[1] + 16, 20, 12, 0, jaw],
        ]
    )
    return _sum_gaussians(pulls[:, :5]), _sum_gaussians(pulls[:, [0, 1, 2, 3, 5]])


def _photograph(rng: np.random.Generator, scene: Array, harshness: int) -> Array:
    """Turn a scene of values around 0 to 1 into a uint8 image, with blur, exposure and noise."""
    import cv2

    blurred = cv2.GaussianBlur(scene, (7, 7), rng.uniform(0.5, 0.8 + 0.4 * harshness))
    grain = rng.random(scene.shape, dtype=np.float32) - 0.5
    grey = blurred * rng.uniform(210, 275) + grain * rng.uniform(4, 7 + 3 * harshness)
    image: Array = np.clip(grey + 0.5, 0, 255).astype(np.uint8)
    return image


def _sum_gaussians(table: Array) -> Array:
    """Sum Gaussians, given as rows of (x, y, x spread, y spread, height), over the image."""
    x, y, x_spread, y_spread, height = table.astype(np.float32).T[:, :, None]
    across = _gaussian((_X - x) / x_spread)
    down = _gaussian((_Y.T - y) / y_spread)
    total: Array = (height * down).T @ across
    return total


def _gaussian(distance: Array) -> Array:
    # The floor keeps products clear of subnormal numbers, which are slow.
    bell: Array = np.exp(-0.5 * np.minimum(distance**2, 50))
    return bell


def _smooth_noise(rng: np.random.Generator, grain: int) -> Array:
    """Smooth noise of about unit strength, in spots `grain` pixels across."""
    import cv2

    coarse = rng.standard_normal((_HEIGHT // grain, _WIDTH // grain), dtype=np.float32)
    return cv2.resize(coarse, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_CUBIC)


def _prepare_folder(root: Location, arguments: bytes) -> None:
    """Check that the folder may be written, and clear it of faces drawn with other arguments."""
    check_folder(root, _MARKER, "drawn faces")
    marker = root / _MARKER
    if marker.exists() and marker.read() != arguments:
        _remove_faces(root, **json.loads(marker.read()))
    _write_if_changed(marker, arguments)


def _write_if_changed(file: Location, content: bytes) -> None:
    """An unchanged file keeps its modification time, so that nothing made from it looks stale."""
    if not file.exists() or file.read() != content:
        file.write(content)


def _remove_faces(root: Location, subjects: int, images: int, seed: int) -> None:
    """Remove what an earlier call wrote, and nothing that was put there since."""
    (root / "manifest.csv").remove()
    for subject in range(subjects):
        for shot in range(images):
            (root / _image_path(subject, shot)).remove()
        folder = (root / _image_path(subject, 0)).parent
        if not folder.names():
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
            _write_if_changed(root / path, cv2.imencode(".png", face.image)[1].tobytes())
            landmarks = (f"{value:.2f}" for value in face.landmarks.flat)
            metadata = face.lighting, str(face.session), face.expression, "yes"
            lines.append(",".join([path, _subject_name(subject), split, *landmarks, *metadata]))
    return "".join(f"{line}\n" for line in lines).encode()
