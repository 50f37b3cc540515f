"""One picture of a drawn subject: pose, expression, hair, light and camera."""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.datasets.heads import CENTRE, COLUMNS, HEIGHT, ROWS, WIDTH, bumps, head_of, mottle

_SHOTS_PER_SESSION = 4
#: Shots take these in turn, so every subject has both and masks over them are never empty.
_LIGHTINGS = ("controlled", "uncontrolled")
_LANDMARK_ERROR = 0.5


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


def draw_face(subject: int, shot: int, *, seed: int = 0) -> DrawnFace:
    """Draw picture number `shot` of person number `subject`; all three numbers count from 0.

    The same numbers give the same face. Drawing a subject's shots in a row is fastest.

    Examples
    --------
    >>> draw_face(3, 0).image.shape
    (176, 160)
    """
    import cv2

    head = head_of(subject, seed)
    session = shot // _SHOTS_PER_SESSION + 1
    rng = np.random.default_rng([seed, subject, 1, shot])
    harshness = shot % len(_LIGHTINGS)
    smiles = rng.random() < 0.4

    albedo, slope_x, slope_y, opacity = cv2.split(head.layers)
    albedo, opacity = _groom(np.random.default_rng([seed, subject, 2, session]), albedo, opacity)
    lit = albedo * _shading(rng, slope_x, slope_y, harshness)
    background = rng.uniform(0.25, 0.7) + (0.04 + 0.04 * harshness) * mottle(rng, 22)
    scene: Array = background + opacity * (lit - background)

    shift_x, shift_y = _movement(rng, head.landmarks, smiles, harshness)
    scene = cv2.remap(
        scene, COLUMNS - shift_x, ROWS - shift_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    # The shifts say where a pixel came from; where a landmark went is their fixed point.
    landmarks = head.landmarks
    for _ in range(3):
        x, y = np.rint(landmarks).astype(int).T
        landmarks = head.landmarks + np.column_stack([shift_x[y, x], shift_y[y, x]])

    framing: Array = cv2.getRotationMatrix2D(
        CENTRE.tolist(), rng.normal(0, 5), rng.uniform(0.88, 1.04)
    )
    framing[:, 2] += rng.uniform(-4, 4, 2)
    scene = cv2.warpAffine(scene, framing, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)
    landmarks = landmarks @ framing[:, :2].T + framing[:, 2]
    return DrawnFace(
        image=_photograph(rng, scene, harshness),
        landmarks=landmarks + rng.normal(0, _LANDMARK_ERROR, landmarks.shape),
        lighting=_LIGHTINGS[harshness],
        session=session,
        expression="smile" if smiles else "neutral",
    )


def _groom(rng: np.random.Generator, albedo: Array, opacity: Array) -> tuple[Array, Array]:
    """Add a session's blemishes and hair."""
    albedo = albedo * (1 + 0.015 * mottle(rng, 7))
    parting, fringe = rng.normal([80, 38], [7, 6]).tolist()
    hairline = fringe + ((COLUMNS - parting) / rng.uniform(7.5, 10)) ** 2
    hairline += 1.2 * rng.standard_normal(WIDTH, dtype=np.float32)
    outline = 1 - ((COLUMNS - 80) / 63) ** 2 - ((ROWS - 76) / 71) ** 2
    hair = np.clip(np.minimum((hairline - ROWS) / 4, outline * 20), 0, 1)
    strands = rng.uniform(0.12, 0.35) * (1 + 0.15 * rng.standard_normal(WIDTH, dtype=np.float32))
    return albedo + hair * (strands - albedo), np.maximum(opacity, hair)


def _shading(rng: np.random.Generator, slope_x: Array, slope_y: Array, harshness: int) -> Array:
    """Ambient light plus one distant lamp on a matte surface."""
    lamp_x, lamp_y = rng.normal([0, -0.2], np.array([0.2, 0.12]) * (1 + harshness)).tolist()
    facing = (1 - lamp_x * slope_x - lamp_y * slope_y) / np.sqrt(
        (1 + slope_x**2 + slope_y**2) * (1 + lamp_x**2 + lamp_y**2)
    )
    ambient = rng.uniform(0.3, 0.5)
    light: Array = ambient + (1 - ambient) * np.maximum(facing, 0)
    if harshness:
        light *= 0.9 + 0.07 * mottle(rng, 32)
    return light


def _movement(
    rng: np.random.Generator, landmarks: Array, smiles: bool, harshness: int
) -> tuple[Array, Array]:
    """How far turning the head and pulling a face move each pixel, along x and along y."""
    eye1, eye2, nose, mouth1, mouth2 = landmarks
    yaw, pitch = rng.normal(0, np.array([2.0, 1.2]) * (1 + 0.5 * harshness))
    smile = rng.uniform(2.5, 5) if smiles else rng.normal(0, 0.6)
    brows, jaw = rng.normal(0, 1.3, 2)
    # Columns: x, y, x spread, y spread, shift along x, shift along y.
    pulls = np.array(
        [
            [*CENTRE, 34, 50, yaw, pitch],
            [*nose, 9, 14, 0.6 * yaw, 0.6 * pitch],
            [*mouth1, 9, 10, -0.7 * smile, -smile],
            [*mouth2, 9, 10, 0.7 * smile, -smile],
            [eye1[0], eye1[1] - 15, 14, 6, 0, brows],
            [eye2[0], eye2[1] - 15, 14, 6, 0, brows],
            [nose[0], mouth1[1] + 16, 20, 12, 0, jaw],
        ]
    )
    return bumps(pulls[:, :5]), bumps(pulls[:, [0, 1, 2, 3, 5]])


def _photograph(rng: np.random.Generator, scene: Array, harshness: int) -> Array:
    import cv2

    blurred = cv2.GaussianBlur(scene, (7, 7), rng.uniform(0.5, 0.8 + 0.4 * harshness))
    grain = rng.random(scene.shape, dtype=np.float32) - 0.5
    grey = blurred * rng.uniform(210, 275) + grain * rng.uniform(4, 7 + 3 * harshness)
    image: Array = np.clip(grey + 0.5, 0, 255).astype(np.uint8)
    return image
