"""Images that are probably under the wrong subject, and subjects that are probably one person.

Genuine and impostor scores are taken as two normal distributions. These are read off quantiles,
which the wrong labels themselves hardly move.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.neighbours import Evidence
from distlbp.evaluation.samples import Subjects

#: The share of a score's variance that stays in the mean over one subject's images.
_SHARED_VARIANCE = 0.2
#: The log likelihood ratio that a finding needs, beyond the log of the number of subjects.
_LABEL_ODDS, _PERSON_ODDS = 2.0, 4.0
#: The normal deviates of the 99th and the 75th percentile.
_PERCENTILE_99, _QUARTILE = 2.3263, 0.6745
_FEWEST_SCORES = 20
#: Of a list, about so many of the highest impostor scores are looked into.
_MOST_LISTED = 1 << 15


@dataclass(frozen=True)
class _Normals:
    impostor: float
    genuine: float
    impostor_spread: float
    variance: float

    @classmethod
    def of(cls, curve: Curve) -> "_Normals | None":
        if min(curve.genuine_total, curve.impostor_total) < _FEWEST_SCORES:
            return None
        impostor, high = _quantiles(curve, curve.impostor, 0.5, 0.99)
        low, genuine = _quantiles(curve, curve.genuine, 0.25, 0.5)
        if not (np.isfinite([impostor, high, low, genuine]).all() and genuine > impostor):
            return None
        spreads = (high - impostor) / _PERCENTILE_99, (genuine - low) / _QUARTILE
        variance = max(np.square(spreads).mean(), (genuine - impostor) ** 2 / 1e6)
        return cls(impostor, genuine, spreads[0], variance)

    def llr(self, means: Any, counts: Any) -> Any:
        """That a sample is of a subject, from its mean score with so many of their images."""
        variance = self.variance * (_SHARED_VARIANCE + (1 - _SHARED_VARIANCE) / counts)
        gap = self.genuine - self.impostor
        return gap * (means - self.impostor - gap / 2) / variance


def least_alike(curve: Curve) -> float:
    """In a list, an impostor score below this leads to no finding."""
    normals = _Normals.of(curve)
    if normals is None:
        return np.inf
    (least,) = _quantiles(curve, curve.impostor, max(0, 1 - _MOST_LISTED / curve.impostor_total))
    return max(least, (normals.impostor + normals.genuine) / 2)


def suspects(
    evidence: Evidence, curve: Curve, subjects: Subjects, query: pd.DataFrame, target: pd.DataFrame
) -> dict[str, list[dict[str, Any]]]:
    """``suspect_labels`` and ``suspect_subjects``, the likeliest first."""
    found: dict[str, list[dict[str, Any]]] = {"suspect_labels": [], "suspect_subjects": []}
    if (normals := _Normals.of(curve)) is None or not len(evidence.samples):
        return found
    owners = np.r_[subjects.query, subjects.target]
    samples, odds = _by_sample(evidence, owners), np.log(subjects.count)
    # A poor image scores low with everybody, so being below the usual impostor tells nothing more.
    against = normals.llr(np.maximum(samples["own"], normals.impostor), samples["own_count"])
    likeness = normals.llr(samples["other"], samples["count"])
    samples["odds"] = likeness - against
    is_misfiled = (
        (samples["odds"] > odds + _LABEL_ODDS)
        & (likeness > 0)
        # The best impostor alone is a maximum of many, and so always looks good.
        & (samples["count"] > 1)
        & (samples["other"] > samples["own_best"])
        & (samples["other"] - samples["own"] > normals.impostor_spread)
    )
    members = np.zeros(subjects.count, np.int64)
    members[owners] = np.arange(len(owners))

    def text(column: str, row: int) -> str:
        table, place = (query, row) if row < len(query) else (target, row - len(query))
        return str(table[column].iloc[place])

    for row in _likeliest(samples[is_misfiled]).to_dict("records"):
        found["suspect_labels"].append(
            {
                "path": text("path", row["sample"]),
                "subject": text("subject", row["sample"]),
                "resembles": text("subject", members[row["rival"]]),
                "own_score": float(row["own"]),
                "other_score": float(row["other"]),
            }
        )
    if (alike := samples[~is_misfiled & (likeness > 0)]).empty:
        return found
    pairs = _by_two_subjects(alike, samples["owner"].value_counts())
    pairs["odds"] = normals.llr(pairs["other"], pairs["count"])
    # Two people who look alike still score less with each other than with themselves.
    is_one = (pairs["odds"] > odds + _PERSON_ODDS) & (
        pairs["other"] - normals.impostor > 0.85 * (pairs["own"] - normals.impostor)
    )
    for row in _likeliest(pairs[is_one & (pairs["count"] > 2)]).to_dict("records"):
        names = [text("subject", members[row[side]]) for side in ("first", "second")]
        scores = {"own_score": float(row["own"]), "other_score": float(row["other"])}
        found["suspect_subjects"].append({"subjects": names, **scores})
    return found


def _by_sample(evidence: Evidence, owners: Array) -> pd.DataFrame:
    """Each sample's mean score with its `own` subject and with the `other`, its `rival`."""
    sample, subject, score = (each[np.isfinite(evidence.scores)] for each in evidence)
    rows, places = np.unique(sample, return_inverse=True)
    is_own = subject == owners[sample]
    table = {"sample": rows, "owner": owners[rows], "rival": np.full(len(rows), -1)}
    table["rival"][places[~is_own]] = subject[~is_own]
    table["own_best"] = np.full(len(rows), -np.inf)
    np.maximum.at(table["own_best"], places[is_own], score[is_own].astype(np.float64))
    for mean, count, kept in (("own", "own_count", is_own), ("other", "count", ~is_own)):
        table[count] = np.bincount(places[kept], minlength=len(rows))
        sums = np.bincount(places[kept], score[kept], len(rows))
        table[mean] = sums / np.where(table[count], table[count], np.nan)
    return pd.DataFrame({name: column[table["rival"] >= 0] for name, column in table.items()})


def _by_two_subjects(samples: pd.DataFrame, sizes: "pd.Series[int]") -> pd.DataFrame:
    """The pairs of subjects most of whose samples have the other for their rival."""
    owner, rival = samples["owner"], samples["rival"]
    pairs = samples.assign(first=np.minimum(owner, rival), second=np.maximum(owner, rival))
    grouped = pairs.groupby(["first", "second"])
    # A pair of images may be counted from both sides.
    count = np.maximum(grouped["count"].max(), np.minimum(grouped["count"].sum() / 2, 16))
    pairs = grouped[["own", "other"]].mean().assign(count=count)
    pairs = pairs.assign(agreeing=grouped.size()).reset_index()
    every = sum(pairs[side].map(sizes).fillna(0) for side in ("first", "second"))
    return pd.DataFrame(pairs[3 * pairs["agreeing"] >= 2 * every])


def _likeliest(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("odds", ascending=False, kind="stable")


def _quantiles(curve: Curve, counts: Array, *shares: float) -> list[float]:
    upto = np.cumsum(counts)
    return list(map(float, curve.lowest[upto.searchsorted(np.multiply(shares, upto[-1]))]))
