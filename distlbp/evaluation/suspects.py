"""Images that are probably under the wrong subject, and subjects that are probably one person.

The evidence is each sample's scores with its own subject and with its rival: the subject of its
best impostor. Genuine and impostor scores are taken as two normal distributions. These are read
off quantiles, which the wrong labels themselves hardly move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Scale
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.labels import Subjects
from distlbp.evaluation.worst import ListedCells
from distlbp.kernels.counting import NO_KEY
from distlbp.results import SuspectLists

#: A sample is compared with at most so many images of a subject.
_MOST_IMAGES = 16
#: So many samples are examined, or `_EXAMINED_SHARE` of them if that is more.
_EXAMINED = 8192
_EXAMINED_SHARE = 0.04
#: Of a matrix, so many of the highest impostor scores are examined.
_LISTED_PER_QUERY = 32
_MOST_LISTED_CELLS = 1 << 22
#: Of a list, about so many of the highest impostor scores are examined.
_MOST_LISTED = 1 << 15
_PAIRS_AT_ONCE = 1 << 16
_LAST_COLUMN = 2**31 - 1
_NO_IMPOSTOR = NO_KEY << 32

#: The least share of a score's variance that stays in the mean over one subject's images.
_LEAST_SHARED_VARIANCE = 0.2
#: The log likelihood ratios that findings need, beyond the log of the number of subjects.
_LABEL_ODDS = 2.0
_PERSON_ODDS = 4.0
#: No label is named unless an image prefers its rival by so many standard deviations more than the
#: others do. All images together must also give this log likelihood ratio for some being wrong,
#: or else so many must look wrong.
_OUTLIER_DEVIATIONS = 4.0
_ANY_WRONG_ODDS = 3.0
_FEWEST_WITHOUT_ODDS = 3
#: Many wrong labels hide each other as outliers, but then that ratio is above this.
_MANY_WRONG_ODDS = 30.0
#: With a lower d', an EER above about 23%, right labels look wrong as often as wrong ones do.
_LEAST_SEPARATION = 1.5
#: The normal deviates of the 99th, the 90th and the 75th percentile.
_PERCENTILE_99 = 2.3263
_PERCENTILE_90 = 1.2816
_QUARTILE = 0.6745
_FEWEST_SCORES = 20


class Evidence(NamedTuple):
    """Scores of some samples, by their rows, with images of the subjects that have these codes."""

    samples: Array
    subjects: Array
    scores: Array


def impostors_to_list(queries: int) -> int:
    """How many of a matrix's highest impostor cells `matrix_evidence` should get."""
    return min(_LISTED_PER_QUERY * queries, _MOST_LISTED_CELLS)


def matrix_evidence(
    impostors: ListedCells, genuines: ListedCells, curve: Curve, subjects: Subjects, scale: Scale
) -> Evidence:
    """The evidence about the most doubtful queries, from the worst cells of a matrix.

    A score that is not listed is known only to be better than those that are. A genuine one then
    counts as the last listed, and an impostor's as midway between that and the usual impostor.
    """
    query_count = len(subjects.query)
    sizes = np.bincount(subjects.target, minlength=subjects.count)
    unlisted_genuine = unlisted_impostor = np.nan
    if len(genuines.keys) < curve.genuine_total:
        unlisted_genuine = float(scale.scores(genuines.keys.max()))
    if len(impostors.keys) < curve.impostor_total:
        last_listed = float(scale.scores(impostors.keys.min()))
        (median,) = _quantiles(curve, curve.impostor, 0.5)
        unlisted_impostor = last_listed / 2 + min(last_listed, median) / 2

    # Each query's best impostor, and the first column of equals, as one number.
    nearest = np.full(query_count, _NO_IMPOSTOR)
    packed = impostors.keys.astype(np.int64) << 32 | (_LAST_COLUMN - impostors.columns)
    np.maximum.at(nearest, impostors.rows, packed)
    best_genuine = np.full(query_count, NO_KEY, np.int32)
    np.maximum.at(best_genuine, genuines.rows, genuines.keys)
    genuine = np.where(best_genuine == NO_KEY, np.nan, scale.scores(best_genuine).astype(float))
    if not np.isnan(unlisted_genuine):
        # One of a subject's images may be the query itself.
        listed = np.bincount(genuines.rows, minlength=query_count)
        genuine[listed < sizes[subjects.query] - 1] = unlisted_genuine
    known = genuine[np.isfinite(genuine)]
    genuine[np.isnan(genuine)] = np.median(known) if len(known) else 0

    rows = np.flatnonzero(nearest != _NO_IMPOSTOR)
    with np.errstate(invalid="ignore"):
        margins = genuine[rows] - scale.scores(nearest[rows] >> 32)
    examined = max(_EXAMINED, int(_EXAMINED_SHARE * query_count))
    rows = np.sort(rows[np.argsort(margins, kind="stable")[:examined]])
    rivals = subjects.target[_LAST_COLUMN - (nearest[rows] & _LAST_COLUMN)]
    is_compared = pd.Series(subjects.target).groupby(subjects.target).cumcount() < _MOST_IMAGES
    compared_subjects = np.where(is_compared, subjects.target, -1)

    def scores_with(wanted: Array, cells: ListedCells, unlisted: float, itself: int) -> Evidence:
        """Of each examined query with the first images of its `wanted` subject."""
        subject_of = np.full(query_count, -2, np.int32)
        subject_of[rows] = wanted
        cells = cells.select(subject_of[cells.rows] == compared_subjects[cells.columns])
        cells = cells.select(np.lexsort((cells.columns, cells.rows)))
        samples = cells.rows.astype(np.int64)
        scores = scale.scores(cells.keys).astype(np.float64)
        if not np.isnan(unlisted):
            listed = np.bincount(samples, minlength=query_count)[rows]
            missing = np.minimum(sizes[wanted], _MOST_IMAGES) - itself - listed
            added = rows.repeat(np.maximum(missing, 0))
            samples = np.append(samples, added)
            scores = np.append(scores, np.full(len(added), unlisted))
        return Evidence(samples, subject_of[samples], scores)

    own = scores_with(subjects.query[rows], genuines, unlisted_genuine, itself=1)
    other = scores_with(rivals, impostors, unlisted_impostor, itself=0)
    return Evidence(*(np.concatenate(parts) for parts in zip(own, other, strict=True)))


@dataclass(frozen=True)
class _ScoreModel:
    """Two normal distributions, with these means and one variance."""

    impostor: float
    genuine: float
    impostor_spread: float
    variance: float

    @classmethod
    def of(cls, curve: Curve) -> "_ScoreModel | None":
        """None if there are too few scores, or if they do not tell subjects apart."""
        if min(curve.genuine_total, curve.impostor_total) < _FEWEST_SCORES:
            return None
        impostor, high = _quantiles(curve, curve.impostor, 0.5, 0.99)
        low, genuine = _quantiles(curve, curve.genuine, 0.25, 0.5)
        if not (np.isfinite([impostor, high, low, genuine]).all() and genuine > impostor):
            return None
        impostor_spread = (high - impostor) / _PERCENTILE_99
        genuine_spread = (genuine - low) / _QUARTILE
        variance = (impostor_spread**2 + genuine_spread**2) / 2
        return cls(
            impostor, genuine, impostor_spread, max(variance, (genuine - impostor) ** 2 / 1e6)
        )

    def llr(self, means: Any, counts: Any, shared: float) -> Any:
        """That a sample is of a subject, from its mean score with so many of their images.

        Those scores have the share `shared` of their variance in common.
        """
        variance = self.variance * (shared + (1 - shared) / counts)
        gap = self.genuine - self.impostor
        return gap * (means - self.impostor - gap / 2) / variance


def find_suspects(
    evidence: Evidence, curve: Curve, subjects: Subjects, query: pd.DataFrame, target: pd.DataFrame
) -> SuspectLists:
    """The suspect labels and subjects, the likeliest first."""
    suspects = SuspectLists(suspect_labels=[], suspect_subjects=[])
    model = _ScoreModel.of(curve)
    if model is None or not len(evidence.samples):
        return suspects
    owners = subjects.of_both
    samples = _summarise_samples(evidence, owners)
    if samples.empty:
        return suspects
    shared = _shared_variance(samples, model)
    prior_odds = np.log(subjects.count)
    # A poor image scores low with everybody, so being below the usual impostor tells nothing more.
    own_llr = model.llr(np.maximum(samples["own"], model.impostor), samples["own_count"], shared)
    rival_llr = model.llr(samples["other"], samples["other_count"], shared)
    samples["odds"] = rival_llr - own_llr
    is_candidate = (
        (rival_llr > 0)
        # The best impostor alone is a maximum of many, and so always looks good.
        & (samples["other_count"] > 1)
        & (samples["other"] > samples["own_best"])
        & (samples["other"] - samples["own"] > model.impostor_spread)
    )
    is_mislabelled = is_candidate & (samples["odds"] > prior_odds + _LABEL_ODDS)
    # Among many right labels a few look wrong by chance, so no sample is judged alone.
    log_ratios = samples["odds"][is_candidate].to_numpy() - prior_odds
    if not _has_wrong_labels(samples, is_mislabelled, log_ratios, model):
        is_mislabelled[:] = False
    sample_of_subject = np.zeros(subjects.count, np.int64)
    sample_of_subject[owners] = np.arange(len(owners))

    def text(column: str, sample: int) -> str:
        if sample < len(query):
            return str(query[column].iloc[sample])
        return str(target[column].iloc[sample - len(query)])

    for row in _likeliest_first(samples[is_mislabelled]):
        suspects["suspect_labels"].append(
            {
                "path": text("path", row["sample"]),
                "subject": text("subject", row["sample"]),
                "resembles": text("subject", sample_of_subject[row["rival"]]),
                "own_score": float(row["own"]),
                "other_score": float(row["other"]),
            }
        )

    alike = samples[~is_mislabelled & (rival_llr > 0)]
    if alike.empty:
        return suspects
    pairs = _mutual_rivals(alike, samples["owner"].value_counts())
    pairs["odds"] = model.llr(pairs["other"], pairs["count"], shared)
    is_one_person = (
        (pairs["odds"] > prior_odds + _PERSON_ODDS)
        & (pairs["count"] > 2)
        # Two people who look alike still score less with each other than with themselves.
        & (pairs["other"] - model.impostor > 0.85 * (pairs["own"] - model.impostor))
    )
    for row in _likeliest_first(pairs[is_one_person]):
        names = [text("subject", sample_of_subject[row[side]]) for side in ("first", "second")]
        scores = {"own_score": float(row["own"]), "other_score": float(row["other"])}
        suspects["suspect_subjects"].append({"subjects": names, **scores})
    return suspects


def _summarise_samples(evidence: Evidence, owners: Array) -> pd.DataFrame:
    """Each sample's mean score with its `own` subject and with the `other`, its `rival`."""
    is_finite = np.isfinite(evidence.scores)
    sample, subject, score = (column[is_finite] for column in evidence)
    rows, places = np.unique(sample, return_inverse=True)
    is_own = subject == owners[sample]
    table = {"sample": rows, "owner": owners[rows], "rival": np.full(len(rows), -1)}
    table["rival"][places[~is_own]] = subject[~is_own]
    table["own_best"] = np.full(len(rows), -np.inf)
    np.maximum.at(table["own_best"], places[is_own], score[is_own].astype(np.float64))
    for side, kept in (("own", is_own), ("other", ~is_own)):
        counts = np.bincount(places[kept], minlength=len(rows))
        sums = np.bincount(places[kept], score[kept], len(rows))
        table[f"{side}_count"] = counts
        table[side] = sums / np.where(counts, counts, np.nan)
    deviations = score[is_own] - table["own"][places[is_own]]
    table["own_squares"] = np.bincount(places[is_own], deviations**2, len(rows))
    has_rival = table["rival"] >= 0
    return pd.DataFrame({name: column[has_rival] for name, column in table.items()})


def _shared_variance(samples: pd.DataFrame, model: _ScoreModel) -> float:
    """The share of the variance that an image's scores with one subject have in common.

    Averaging over the subject's images does not remove it. It is estimated as what is left beside
    the spread of each sample's genuine scores, since those with its rival include a maximum.
    """
    squares = samples["own_squares"].sum()
    freedom = np.maximum(samples["own_count"] - 1, 0).sum()
    if not freedom:
        return _LEAST_SHARED_VARIANCE
    return float(max(_LEAST_SHARED_VARIANCE, 1 - squares / freedom / model.variance))


def _has_wrong_labels(
    samples: pd.DataFrame, is_suspect: "pd.Series[bool]", log_ratios: Array, model: _ScoreModel
) -> bool:
    """Whether the suspects are more than chance gives among right labels.

    Scores are not quite normal, so neither an outlier nor the likelihood ratio suffices alone.
    """
    separation = (model.genuine - model.impostor) / np.sqrt(model.variance)
    if separation < _LEAST_SEPARATION or not is_suspect.any():
        return False
    odds = _odds_of_wrong_labels(log_ratios, len(samples))
    if odds > _MANY_WRONG_ODDS:
        return True
    is_supported = odds > _ANY_WRONG_ODDS or is_suspect.sum() >= _FEWEST_WITHOUT_ODDS
    return bool(is_supported and _has_outlier(samples, is_suspect))


def _odds_of_wrong_labels(log_ratios: Array, examined: int) -> float:
    """The log likelihood ratio of the likeliest share of wrong labels, against none.

    `log_ratios` are the log likelihood ratios of the samples that look wrong at all.
    """
    shares = np.geomspace(1e-5, 0.3, 50)[:, None]
    of_candidates = np.logaddexp(np.log1p(-shares), np.log(shares) + log_ratios).sum(axis=1)
    of_others = (examined - len(log_ratios)) * np.log1p(-shares[:, 0])
    return float((of_candidates + of_others).max())


def _has_outlier(samples: pd.DataFrame, is_suspect: "pd.Series[bool]") -> bool:
    """Whether a suspect prefers its rival to its own subject by far more than the others do."""
    margins = samples["other"] - samples["own"]
    median, high = np.nanquantile(margins, [0.5, 0.9])
    deviation = (high - median) / _PERCENTILE_90
    return bool(margins[is_suspect].max() > median + _OUTLIER_DEVIATIONS * deviation)


def _mutual_rivals(samples: pd.DataFrame, sizes: "pd.Series[int]") -> pd.DataFrame:
    """The pairs of subjects most of whose samples have the other for their rival."""
    first = np.minimum(samples["owner"], samples["rival"])
    second = np.maximum(samples["owner"], samples["rival"])
    grouped = samples.assign(first=first, second=second).groupby(["first", "second"])
    # A pair of images may be counted from both sides.
    counts = grouped["other_count"]
    count = np.maximum(counts.max(), np.minimum(counts.sum() / 2, _MOST_IMAGES))
    pairs = grouped[["own", "other"]].mean().assign(count=count, agreeing=grouped.size())
    pairs = pairs.reset_index()
    of_both = pairs["first"].map(sizes).fillna(0) + pairs["second"].map(sizes).fillna(0)
    return pd.DataFrame(pairs[3 * pairs["agreeing"] >= 2 * of_both])


def _likeliest_first(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.sort_values("odds", ascending=False, kind="stable").to_dict("records")


def _quantiles(curve: Curve, counts: Array, *shares: float) -> list[float]:
    cumulative = np.cumsum(counts)
    bins = cumulative.searchsorted(np.multiply(shares, cumulative[-1]))
    return [float(score) for score in curve.lowest[bins]]


def find_listed_suspects(
    scores: Array,
    genuine: Array,
    rows: tuple[Array, Array],
    curve: Curve,
    query: pd.DataFrame,
    target: pd.DataFrame,
) -> SuspectLists:
    """`find_suspects` for a list of pairs. It finds nothing unless every sample is named."""
    columns = ["path", "subject"]
    if not curve.points or not all(name in table for table in (query, target) for name in columns):
        return SuspectLists()
    both = pd.concat([query[columns], target[columns]]).astype(str)
    if both.isna().to_numpy().any() or (both["subject"] == "").any():
        return SuspectLists()
    subjects = Subjects.of(query, target)
    # A sample goes by its first row among the queries and then the targets.
    codes = pd.factorize(both["path"])[0] * subjects.count + subjects.of_both
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    samples = np.split(first_rows[inverse], [len(query)])
    evidence = _listed_evidence(scores, genuine, rows, samples, subjects, _lowest_rival(curve))
    return find_suspects(evidence, curve, subjects, query, target)


def _lowest_rival(curve: Curve) -> float:
    """In a list, an impostor score below this leads to no finding."""
    model = _ScoreModel.of(curve)
    if model is None:
        return np.inf
    share_below = max(0, 1 - _MOST_LISTED / curve.impostor_total)
    (lowest_examined,) = _quantiles(curve, curve.impostor, share_below)
    return max(lowest_examined, (model.impostor + model.genuine) / 2)


def _listed_evidence(
    scores: Array,
    genuine: Array,
    rows: tuple[Array, Array],
    samples: Sequence[Array],
    subjects: Subjects,
    lowest_rival: float,
) -> Evidence:
    """The evidence in a list of pairs. `samples` numbers the rows of both tables."""
    owners = subjects.of_both
    query_samples, target_samples = samples

    def both_ways(pairs: Array) -> Evidence:
        query = query_samples[rows[0][pairs]]
        target = target_samples[rows[1][pairs]]
        others = owners[np.concatenate([target, query])]
        return Evidence(np.concatenate([query, target]), others, np.tile(scores[pairs], 2))

    high = both_ways(np.flatnonzero((scores >= lowest_rival) & ~genuine))
    order = np.lexsort((high.subjects, -high.scores, high.samples))
    best = order[np.diff(high.samples[order], prepend=-1) != 0]
    genuine_pairs = np.flatnonzero(genuine)
    mated = both_ways(genuine_pairs)
    worst_genuine = np.full(len(owners), np.inf)
    np.minimum.at(worst_genuine, mated.samples, mated.scores.astype(np.float64))
    # A sample that scores better with every mate than with any impostor is in no doubt.
    worst = worst_genuine[high.samples[best]]
    best = best[~(np.isfinite(worst) & (high.scores[best] < worst))]
    rivals = np.full(len(owners), -1, np.int32)
    rivals[high.samples[best]] = high.subjects[best]

    query_rivals = rivals[query_samples]
    target_rivals = rivals[target_samples]
    is_doubted_query = query_rivals >= 0
    is_doubted_target = target_rivals >= 0
    wanted = [genuine_pairs]
    searched_pairs = len(scores) if len(best) else 0
    for start in range(0, searched_pairs, _PAIRS_AT_ONCE):
        query = rows[0][start : start + _PAIRS_AT_ONCE].astype(np.intp)
        target = rows[1][start : start + _PAIRS_AT_ONCE].astype(np.intp)
        doubted = np.flatnonzero(is_doubted_query[query] | is_doubted_target[target])
        meets_rival = query_rivals[query[doubted]] == subjects.target[target[doubted]]
        meets_rival |= target_rivals[target[doubted]] == subjects.query[query[doubted]]
        wanted.append(start + doubted[meets_rival])
    sample, subject, score = both_ways(np.unique(np.concatenate(wanted)))
    kept = (rivals[sample] >= 0) & ((subject == rivals[sample]) | (subject == owners[sample]))
    return Evidence(sample[kept], subject[kept], score[kept])
