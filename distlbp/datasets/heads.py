"""What stays the same in every picture of a drawn subject: shape, features and skin."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from distlbp.arrays import Array

HEIGHT, WIDTH = 176, 160
CENTRE = np.array([80.0, 88.0])
COLUMNS = np.arange(WIDTH, dtype=np.float32)
ROWS = np.arange(HEIGHT, dtype=np.float32)[:, None]

_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Head:
    """A head seen from the front, unlit."""

    #: (HEIGHT, WIDTH, 4) float32: albedo, the surface's slope along x and y, and opacity.
    layers: Array
    #: (5, 2) x, y of the eyes, the nose and the corners of the mouth.
    landmarks: Array


def bumps(table: Array) -> Array:
    """Sum Gaussians, given as rows of (x, y, x spread, y spread, height), over the image."""
    x, y, x_spread, y_spread, height = table.astype(np.float32).T[:, :, None]
    across, down = _bell((COLUMNS - x) / x_spread), _bell((ROWS.T - y) / y_spread)
    total: Array = (height * down).T @ across
    return total


def _bell(distance: Array) -> Array:
    # The floor keeps products clear of subnormal numbers, which are slow.
    bell: Array = np.exp(-0.5 * np.minimum(distance**2, 50))
    return bell


def mottle(rng: np.random.Generator, grain: int) -> Array:
    """Smooth noise of about unit strength, in spots `grain` pixels across."""
    import cv2

    coarse = rng.standard_normal((HEIGHT // grain, WIDTH // grain), dtype=np.float32)
    return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


@lru_cache(maxsize=8)
def head_of(subject: int, seed: int) -> Head:
    import cv2

    rng = np.random.default_rng([seed, subject, 0])
    eye = rng.normal([24, 74], [1.2, 1.5])
    nose = np.array([0, eye[1] + rng.normal(27, 2)])
    mouth = np.array([rng.normal(17, 1.8), nose[1] + rng.normal(20, 1.6)])
    left = np.array([-1, 1])
    landmarks = np.array([eye * left, eye, nose, mouth * left, mouth])
    landmarks[:, 0] += CENTRE[0]

    radii = rng.normal([55, 73], [2.5, 2.5]).tolist()
    jaw = 1 + rng.uniform(0.05, 0.3) * np.maximum(ROWS - 95, 0) / 70
    radius = np.sqrt(((COLUMNS - 80) * jaw / radii[0]) ** 2 + ((ROWS - 86) / radii[1]) ** 2)
    opacity = np.clip((1 - radius) * 50, 0, 1)
    depth = 45 * np.sqrt(np.maximum(1.15 - radius**2, 0.02)) + _relief(rng, eye, nose, mouth)
    slopes = [cv2.Sobel(depth, -1, dx, 1 - dx, scale=1 / 8) for dx in (1, 0)]

    albedo = _features(rng, eye, nose, mouth) / np.float32(255)
    albedo *= 1 + 0.03 * mottle(rng, 4) + 0.058 * mottle(rng, 9)
    return Head(cv2.merge([albedo, *slopes, opacity]), landmarks)


def _relief(rng: np.random.Generator, eye: Array, nose: Array, mouth: Array) -> Array:
    """Heights above a plain dome. The right half is listed, and mirrored."""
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
    both[:, 0] += CENTRE[0]
    return bumps(both)


def _features(rng: np.random.Generator, eye: Array, nose: Array, mouth: Array) -> Array:
    """Skin with eyes, brows, nostrils, lips and moles, as uint8."""
    import cv2

    skin = rng.uniform(150, 225)
    canvas = np.full((HEIGHT, WIDTH), round(skin), np.uint8)

    def oval(
        place: Array, radii: Array, grey: float, tilt: float = 0, arc: int = 0, line: int = -1
    ) -> None:
        """Fill an ellipse, or trace its top with `arc` degrees left off at each end."""
        x, y, across, down = (
            round(value * 2**_SUBPIXEL_BITS) for value in (CENTRE[0] + place[0], place[1], *radii)
        )
        start, end = (0, 360) if line < 0 else (180 + arc, 360 - arc)
        style = (grey,), line, cv2.LINE_AA, _SUBPIXEL_BITS
        cv2.ellipse(canvas, (x, y), (abs(across), abs(down)), tilt, start, end, *style)

    opening, slant = rng.normal([10, 4.2], [0.9, 0.6]), rng.normal(0, 4)
    iris = rng.uniform(40, 120)
    brow, brow_tilt = rng.normal([14, 5], [1.5, 1.3]), rng.normal(3, 5)
    brow_offset, brow_grey = rng.normal([1, -8], [1, 1.5]), skin * rng.uniform(0.25, 0.6)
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
