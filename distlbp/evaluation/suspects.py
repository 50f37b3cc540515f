"""Images that are probably under the wrong subject, and subjects that are probably one person.

The evidence is each sample's scores with its own subject and with its rival: the subject of its
best impostor. Genuine and impostor scores are taken as two normal distributions. These are read
off quantiles, which the wrong labels themselves hardly move.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.labels import Subjects
from distlbp.kernels.counting import IGNORED, NO_KEY, keys_of, nearest_neighbours
from distlbp.results import SuspectLists

#: A sample is compared with at most so many images of a subject.
_MOST_IMAGES = 16
#: So many samples are examined, or `_EXAMINED_SHARE` of them if that is more.
_EXAMINED = 8192
_EXAMINED_SHARE = 0.04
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
#: No label is named unless all samples together give this log likelihood ratio for some being
#: wrong, or one prefers its rival by so many standard deviations more than the others do.
_ANY_WRONG_ODDS = 3.0
_OUTLIER_DEVIATIONS = 4.0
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


@dataclass(frozen=True)
class NearestScores(Collector):
    """Collects each query's best impostor and best genuine score.

    The result is the rows that have any cell, and for those int64 (2, rows): the best impostor,
    as ``key << 32 | 2**31 - 1 - column``, and the best genuine key.
    """

    queries: int

    def start(self) -> Array:
        return np.full((2, self.queries), [[_NO_IMPOSTOR], [NO_KEY]], np.int64)

    def add(self, state: Array, block: Block) -> None:
        height, width = block.bits.shape
        by_row = np.full((3, height), NO_KEY, np.int32)
        by_column = np.full((3, width if block.mirrored else 0), NO_KEY, np.int32)
        nearest_neighbours(block.bits, block.labels, by_row, by_column)
        self._update(state[:, block.rows], by_row, block.columns.start)
        if block.mirrored:
            self._update(state[:, block.columns], by_column, block.rows.start)

    @staticmethod
    def _update(best: Array, found: Array, first_column: int) -> None:
        impostor, column, genuine = found.astype(np.int64)
        packed = (impostor << 32) | (_LAST_COLUMN - first_column - column)
        packed[impostor == NO_KEY] = _NO_IMPOSTOR
        np.maximum(best, [packed, genuine], out=best)

    def finish(self, state: Array) -> list[Array]:
        rows = np.flatnonzero((state[0] != _NO_IMPOSTOR) | (state[1] != NO_KEY))
        return [rows.astype(np.int32), state[:, rows]]

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        whole = NearestScores(1 + max(int(rows.max(initial=0)) for rows, _ in results))
        state = whole.start()
        for rows, best in results:
            state[:, rows] = np.maximum(state[:, rows], best)
        return whole.finish(state)


@dataclass(frozen=True, eq=False)
class EvidenceCells(Collector):
    """Collects the keys of the cells of query ``samples[k]`` with the images of ``subjects[k]``.

    The result is the positions of the counted cells among all of those, and their keys.
    """

    samples: Array
    subjects: Array
    target_subjects: Array
    symmetric: bool

    @classmethod
    def of_most_doubtful(
        cls, nearest_scores: list[Array], subjects: Subjects, scale: Scale, symmetric: bool
    ) -> "EvidenceCells":
        """For the samples whose best impostor does best against their best genuine score."""
        rows, best = nearest_scores
        has_impostor = best[0] != _NO_IMPOSTOR
        rows = rows[has_impostor]
        packed, genuine_keys = best[:, has_impostor]
        impostor = scale.scores(packed >> 32).astype(np.float64)
        genuine = scale.scores(genuine_keys).astype(np.float64)
        genuine[genuine_keys == NO_KEY] = np.nan
        known = genuine[np.isfinite(genuine)]
        genuine[np.isnan(genuine)] = np.median(known) if len(known) else 0
        with np.errstate(invalid="ignore"):
            margins = genuine - impostor
        examined = max(_EXAMINED, int(_EXAMINED_SHARE * len(rows)))
        chosen = np.argsort(margins, kind="stable")[:examined]
        rivals = subjects.target[_LAST_COLUMN - (packed[chosen] & _LAST_COLUMN)]
        own_and_rival = np.concatenate([subjects.query[rows[chosen]], rivals])
        return cls(np.tile(rows[chosen], 2), own_and_rival, subjects.target, symmetric)

    @cached_property
    def _cells(self) -> tuple[Array, Array, Array]:
        """Each cell's `k`, and its int32 row and column, by ascending row.

        In a symmetric matrix they are in the upper triangle.
        """
        by_subject = np.argsort(self.target_subjects, kind="stable").astype(np.int32)
        sizes = np.bincount(self.target_subjects, minlength=1 + self.subjects.max(initial=0))
        starts = (sizes.cumsum() - sizes)[self.subjects]
        which, image = np.nonzero(np.arange(_MOST_IMAGES) < sizes[self.subjects, None])
        cells = np.array([self.samples[which], by_subject[starts[which] + image]])
        rows, columns = np.sort(cells, axis=0) if self.symmetric else cells
        by_row = np.argsort(rows, kind="stable")
        return which[by_row], rows[by_row], columns[by_row]

    def __getstate__(self) -> dict[str, Any]:
        """Each worker lists the cells for itself, since they are many times as large."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def start(self) -> list[list[Array]]:
        return [[np.empty(0, np.int32), np.empty(0, np.int32)]]

    def add(self, state: list[list[Array]], block: Block) -> None:
        _, rows, columns = self._cells
        start, stop = rows.searchsorted(np.array([block.rows.start, block.rows.stop], np.int32))
        columns = columns[start:stop] - block.columns.start
        inside = np.flatnonzero((columns >= 0) & (columns < block.bits.shape[1]))
        cells = (rows[start + inside] - block.rows.start, columns[inside])
        is_counted = block.labels[cells] != IGNORED
        keys = keys_of(block.bits[cells][is_counted].view(np.float32))
        state.append([(start + inside[is_counted]).astype(np.int32), keys])

    def finish(self, state: list[list[Array]]) -> list[Array]:
        return self.merge(state)

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def evidence(self, result: list[Array], scale: Scale) -> Evidence:
        positions, keys = result
        order = np.argsort(positions)
        which = self._cells[0][positions[order]]
        return Evidence(self.samples[which], self.subjects[which], scale.scores(keys[order]))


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
    if is_mislabelled.any() and not (
        _has_wrong_labels(log_ratios, len(samples)) or _has_outlier(samples, is_mislabelled)
    ):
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


def _has_wrong_labels(log_ratios: Array, examined: int) -> bool:
    """Whether some share of wrong labels explains the scores much better than none does.

    `log_ratios` are the log likelihood ratios of the samples that look wrong at all.
    """
    shares = np.geomspace(1e-5, 0.3, 50)[:, None]
    of_candidates = np.logaddexp(np.log1p(-shares), np.log(shares) + log_ratios).sum(axis=1)
    of_others = (examined - len(log_ratios)) * np.log1p(-shares[:, 0])
    return bool((of_candidates + of_others).max() > _ANY_WRONG_ODDS)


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
