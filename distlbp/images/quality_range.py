"""The range of quality that a set of faces has, and why another face lies outside it.

Strangers look alike to any method if both photos are poor in the same way. So a rate that was
measured on some faces says nothing about a face outside their range.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distlbp.arrays import Array
from distlbp.variables import HAS_MESH

#: A table, or a mapping from the names of columns to arrays. A measure that is missing or NaN is
#: unknown, and never lies outside a range.
Columns: TypeAlias = Any

#: A picture whose grey levels deviate less than this shows nothing.
BLANK_CONTRAST = 1.0
#: The one measure that is no column. Local patterns compare neighbouring pixels, so the same noise
#: flips more of their bits in a dim face.
_RELATIVE_NOISE = "crop_noise / crop_contrast"


class _Measure(NamedTuple):
    """How a measure is compared: by the logarithm of its value plus `offset`.

    Values within a factor of `tolerance` count as alike.
    """

    offset: float
    tolerance: float


_MEASURES = {
    "crop_brightness": _Measure(1, 1.6),
    "crop_contrast": _Measure(0.5, 1.7),
    "crop_levels": _Measure(0, 2),
    "crop_sharpness": _Measure(0.01, 1.2),
    "crop_isotropy": _Measure(0.01, 1.15),
    "crop_noise": _Measure(0.1, 1.5),
    _RELATIVE_NOISE: _Measure(0.01, 1.25),
    "crop_speckle": _Measure(0.01, 1.22),
    "crop_blockiness": _Measure(0.005, 2),
}
_OFFSETS = np.array([measure.offset for measure in _MEASURES.values()])
_LOG_TOLERANCES = np.log([measure.tolerance for measure in _MEASURES.values()])


class _Limit(NamedTuple):
    column: str
    is_lower: bool
    fault: str
    #: The limit of ordinary photos, from the training faces of LFW, ORL and well-lit Yale B.
    ordinary: float


#: A face is described by the first limit that it breaks, so causes come before their effects.
_LIMITS = (
    _Limit("crop_brightness", True, "too dark", 40),
    _Limit("crop_brightness", False, "too bright", 220),
    _Limit("crop_contrast", True, "too low in contrast", 12),
    _Limit("crop_sharpness", True, "too blurred or too small", 0.195),
    _Limit("crop_blockiness", False, "too flat, as if compressed or overexposed", 0.09),
    _Limit("crop_noise", False, "too noisy", 1.6),
    _Limit("crop_speckle", False, "too speckled or blocky", 2.2),
    _Limit("crop_isotropy", True, "too streaked, as by motion", 0.62),
    _Limit("crop_levels", True, "too poor in grey levels", 30),
    _Limit(_RELATIVE_NOISE, False, "too noisy for its contrast", 0.022),
    _Limit("crop_sharpness", False, "too sharp or grainy", 0.55),
)
#: Aligning smooths a photo's noise, so an ordinary plain crop may have more.
_PLAIN_RELATIVE_NOISE = 0.027
#: A set whose median `crop_sharpness` is under this is softer than most ordinary photos.
_SOFT_SHARPNESS = 0.24
#: No measure lies outside these. JSON has no infinity.
_UNLIMITED = [0.0, 256.0]
_LIMIT_COLUMNS = [list(_MEASURES).index(limit.column) for limit in _LIMITS]
_IS_LOWER = np.array([limit.is_lower for limit in _LIMITS])
_NO_MESH = "too dark, turned too far or cropped too tightly for the mesh"


@dataclass(frozen=True)
class QualityRange:
    """The limits within which some faces' measures lie. Its fields are plain JSON.

    Attributes
    ----------
    limits : for each measure, the lowest and the highest value that count as like these faces'.
        A measure that is not listed has no limits.
    medians : of each measure, if the faces are known
    needs_mesh : a face whose mesh was not trusted is unlike these

    Examples
    --------
    >>> QualityRange.ordinary().reasons({"crop_brightness": np.array([120, 39.99])})
    ['', 'too dark (crop_brightness 39.99, under 40)']
    """

    limits: dict[str, list[float]]
    medians: dict[str, float]
    needs_mesh: bool

    @classmethod
    def ordinary(cls, alignment: str = "eyes") -> "QualityRange":
        """The range of ordinary photos, which stands in where the faces are unknown.

        A plain crop without a mesh is framed like the rest of its set, so it needs none.
        """
        limits = {name: _UNLIMITED.copy() for name in _MEASURES}
        for limit in _LIMITS:
            limits[limit.column][0 if limit.is_lower else 1] = limit.ordinary
        if alignment == "none":
            limits[_RELATIVE_NOISE][1] = _PLAIN_RELATIVE_NOISE
        return cls(limits, {}, needs_mesh=alignment != "none")

    @classmethod
    def lenient(cls) -> "QualityRange":
        """The range outside which a face is poor in any set.

        It needs no mesh, and has no limit of relative noise, which differs too much between sets.
        """
        limits = cls.ordinary().limits | {_RELATIVE_NOISE: _UNLIMITED}
        return cls(limits, {}, needs_mesh=False)

    @classmethod
    def around(cls, columns: Columns, needs_mesh: bool) -> "QualityRange":
        """The range of the bulk of some measured faces: a tolerance beyond their quartiles."""
        logs = np.log(_values(columns) + _OFFSETS)
        lower, median, upper = np.nanquantile(logs, [0.25, 0.5, 0.75], axis=0)
        lowest = _from_logs(lower - _LOG_TOLERANCES)
        highest = _from_logs(upper + _LOG_TOLERANCES)
        limits = {name: [lowest[name], highest[name]] for name in _MEASURES}
        return cls(limits, _from_logs(median), needs_mesh)

    @classmethod
    def of(cls, columns: Columns, alignment: str = "eyes") -> "QualityRange":
        """The range of ordinary photos, widened to take in the bulk of these faces.

        A few poor faces widen nothing, and neither do faces that are mostly unmeasured.
        """
        ordinary = cls.ordinary(alignment)
        is_measured = np.asarray(~np.isnan(_values(columns)).any(axis=1))
        if 2 * is_measured.sum() <= len(is_measured):
            return ordinary
        has_mesh = _column(columns, HAS_MESH, len(is_measured))
        needs_mesh = ordinary.needs_mesh if np.isnan(has_mesh).all() else np.nanmean(has_mesh) > 0.5
        bulk = cls.around(columns, bool(needs_mesh))
        limits = {
            name: [min(low, bulk.limits[name][0]), max(high, bulk.limits[name][1])]
            for name, (low, high) in ordinary.limits.items()
        }
        limits[_RELATIVE_NOISE][1] = max(limits[_RELATIVE_NOISE][1], _noise_tail(columns, bulk))
        return replace(bulk, limits=limits)

    @classmethod
    def of_pairs(cls, columns: Columns, alignment: str) -> "QualityRange":
        """The range in which two faces keep the FAR of these faces' pairs.

        It is `of`, except that soft faces do not stand for sharper ones. Under chi-square, two
        sharp strangers score higher than two soft ones.
        """
        wide = cls.of(columns, alignment)
        if not wide.medians or wide.medians["crop_sharpness"] >= _SOFT_SHARPNESS:
            return wide
        lowest = wide.limits["crop_sharpness"][0]
        highest = cls.around(columns, wide.needs_mesh).limits["crop_sharpness"][1]
        return replace(wide, limits=wide.limits | {"crop_sharpness": [lowest, highest]})

    def contains(self, columns: Columns) -> Array:
        """For each face, whether it lies within the range."""
        return np.asarray(~self._faults(columns).any(axis=1))

    def reasons(self, columns: Columns) -> list[str]:
        """For each face, why it lies outside the range, as in "too noisy (...)", or else ""."""
        faults = self._faults(columns)
        values = _values(columns)
        bounds = self._bounds()
        reasons = [""] * len(faults)
        for row in np.flatnonzero(faults.any(axis=1)):
            first = faults[row].argmax()
            if first == len(_LIMITS):
                reasons[row] = _NO_MESH
                continue
            value = values[row, _LIMIT_COLUMNS[first]]
            reasons[row] = _describe(_LIMITS[first], value, bounds[first])
        return reasons

    def distances(self, columns: Columns) -> Array:
        """For each face, its squared distance from the medians, in tolerances."""
        medians = np.array([self.medians.get(name, np.nan) for name in _MEASURES])
        steps = np.log((_values(columns) + _OFFSETS) / (medians + _OFFSETS)) / _LOG_TOLERANCES
        return np.asarray(np.nansum(np.square(steps), axis=1))

    def _bounds(self) -> Array:
        limits = dict.fromkeys(_MEASURES, _UNLIMITED) | self.limits
        return np.array([limits[each.column][0 if each.is_lower else 1] for each in _LIMITS])

    def _faults(self, columns: Columns) -> Array:
        """Booleans (faces, limits + 1): the limits that a face breaks, then its lack of a mesh."""
        values = _values(columns)[:, _LIMIT_COLUMNS]
        bounds = self._bounds()
        is_broken = np.where(_IS_LOWER, values < bounds, values > bounds)
        lacks_mesh = (_column(columns, HAS_MESH, len(values)) == 0) & self.needs_mesh
        return np.column_stack([is_broken, lacks_mesh])


def are_blank(columns: Columns) -> Array:
    """For each face, whether its box is nearly one grey level."""
    return np.asarray(_values(columns)[:, list(_MEASURES).index("crop_contrast")] < BLANK_CONTRAST)


def _noise_tail(columns: Columns, bulk: QualityRange) -> float:
    """The relative noise of a set's dimmest faces, up to one more tolerance beyond its bulk.

    Contrast varies widely among the photos of one camera, so this measure has a long tail.
    """
    values = _values(columns)[:, list(_MEASURES).index(_RELATIVE_NOISE)]
    tail = float(np.nanquantile(values, 0.99, method="higher"))
    return min(tail, bulk.limits[_RELATIVE_NOISE][1] * _MEASURES[_RELATIVE_NOISE].tolerance)


def _describe(limit: _Limit, value: float, bound: float) -> str:
    """How a value breaks a limit, with enough digits to tell it from the bound."""
    digits = 3 if f"{value:.3g}" != f"{bound:.3g}" else 8
    side = "under" if limit.is_lower else "over"
    return f"{limit.fault} ({limit.column} {value:.{digits}g}, {side} {bound:.{digits}g})"


def _values(columns: Columns) -> Array:
    """float64 (faces, measures)."""
    count = len(columns[next(iter(columns))])
    values = {name: _column(columns, name, count) for name in _MEASURES}
    contrast = np.maximum(values["crop_contrast"], BLANK_CONTRAST)
    values[_RELATIVE_NOISE] = values["crop_noise"] / contrast
    return np.column_stack(list(values.values()))


def _column(columns: Columns, name: str, count: int) -> Array:
    return np.asarray(columns[name], float) if name in columns else np.full(count, np.nan)


def _from_logs(logs: Array) -> dict[str, float]:
    """Rounded, since the last bits of an exponential depend on the processor."""
    values = np.maximum(np.exp(logs) - _OFFSETS, 0)
    return {name: float(f"{value:.4g}") for name, value in zip(_MEASURES, values, strict=True)}
