"""A contender's entry in the results, from its finished jobs, and the comparisons of contenders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array, is_among
from distlbp.evaluation import Evaluation, best_threshold, compare
from distlbp.evaluation.intervals import FEWEST_SUBJECTS, Estimate, Resampling
from distlbp.experiment.averages import (
    accuracy_of_folds,
    add_mean_decisions,
    interval_of_accuracy,
    mean_difference,
    mean_of_comparisons,
    mean_of_folds,
    mean_of_searches,
    mean_of_seeds,
    subject_overlap,
)
from distlbp.experiment.jobs import Job
from distlbp.formats.score_files import ScoredPairs
from distlbp.results import ACCURACY_KEYS, HEADLINE_FARS, pick
from distlbp.stages.evaluate import evaluate_listed

#: Of more contenders than this and without a baseline, each is compared with the first alone.
_MOST_COMPARED = 12


@dataclass(frozen=True)
class SeedFigures:
    """A contender's figures under one seed.

    Attributes
    ----------
    evaluations : one for each fold, or one for all the folds of a list of pairs
    subjects : the subjects that each of `evaluations` tested
    accuracy : with its replicates, if the protocol has one and intervals are asked for
    """

    figures: dict[str, Any]
    evaluations: list[Evaluation]
    subjects: list[set[str]]
    accuracy: Estimate | None = None


def summarise_folds(jobs: Sequence[Job]) -> SeedFigures:
    """The figures of one contender and seed, from its job for each fold."""
    if jobs[0].fold.pairs is not None:
        return _summarise_pairs(jobs)
    folds: list[Any] = [_add_searches(job.evaluation.to_json(), job) for job in jobs]
    evaluations = [job.evaluation for job in jobs]
    protocol = jobs[0].trial.protocol
    subjects = [set(protocol.table["subject"].iloc[job.fold.tested].unique()) for job in jobs]
    if len(jobs) == 1:
        return SeedFigures(folds[0], evaluations, subjects)
    overlap = subject_overlap(subjects)
    figures: dict[str, Any] = {
        "masks": mean_of_folds([fold["masks"] for fold in folds], overlap),
        "folds": folds,
    }
    add_mean_decisions(figures, folds, overlap)
    if not protocol.searches_training:
        return SeedFigures(figures, evaluations, subjects)
    ranks = [fold["masks"]["all"]["identification"]["rank_1"] for fold in folds]
    figures |= accuracy_of_folds([rank for rank in ranks if rank is not None])
    figures["seconds_per_probe"] = jobs[-1].seconds_per_probe
    request = jobs[0].request
    accuracy = None
    if request.intervals:
        accuracy = _resample_accuracy([_search_outcomes(job) for job in jobs], request.seed)
        figures["accuracy_interval"] = accuracy.interval() if accuracy else None
        # The same figure. Each fold has other probes, of which a mean of intervals knows nothing.
        figures["masks"]["all"]["intervals"]["rank_1"] = figures["accuracy_interval"]
    return SeedFigures(figures, evaluations, subjects, accuracy)


def _search_outcomes(job: Job) -> pd.DataFrame:
    """For each probe that has a mate, its `subject`, and `is_correct` if that is at rank 1."""
    found = job.evaluation.masks["all"].identification
    assert found is not None
    probes, gallery = job.trial.sample_tables(job.fold)
    mated = probes.loc[is_among(probes["subject"], gallery["subject"]), ["subject"]]
    return mated.assign(is_correct=found.ranks == 1)


def _resample_accuracy(folds: list[pd.DataFrame], seed: int) -> Estimate | None:
    """The mean accuracy of some folds, with replicates from resampling the subjects of all.

    Each fold is a table of decisions, with the probe's `subject` and `is_correct`. The result is
    None if there are too few subjects.
    """
    folds = [fold for fold in folds if len(fold)]
    if not folds:
        return None
    decisions = pd.concat(folds, ignore_index=True)
    if decisions["subject"].nunique() < FEWEST_SUBJECTS:
        return None
    # Each fold weighs the same, whatever its size.
    sizes = np.array([len(fold) for fold in folds])
    weights = np.repeat(sizes.mean() / sizes, sizes)
    resampling = Resampling.of(decisions, decisions, seed)
    lots = resampling.lots.query
    hits = np.bincount(lots, np.where(decisions["is_correct"], weights, 0))
    return resampling.frr(hits, np.bincount(lots, weights))


def summarise_jobs(by_seed: dict[int, list[Job]]) -> dict[int, SeedFigures]:
    """A contender's figures under each seed. Jobs that seeds share are summarised once."""
    shared: dict[Job, SeedFigures] = {}
    for jobs in by_seed.values():
        if jobs[0] not in shared:
            shared[jobs[0]] = summarise_folds(jobs)
    return {seed: shared[jobs[0]] for seed, jobs in by_seed.items()}


def summarise_degraded(by_seed: dict[int, list[Job]]) -> dict[str, Any]:
    """A contender's entry `degraded`: for each degradation, the mask ``all`` and any accuracy."""
    first = next(iter(by_seed.values()))[0]
    degraded = {}
    for name in first.degraded:
        jobs = {seed: [job.degraded[name] for job in clean] for seed, clean in by_seed.items()}
        figures = summarise_seeds(summarise_jobs(jobs))
        accuracy = {key: figures[key] for key in ACCURACY_KEYS if key in figures}
        degraded[name] = figures["masks"]["all"] | accuracy
    return degraded


def summarise_seeds(by_seed: dict[int, SeedFigures]) -> dict[str, Any]:
    """The figures of the only seed, or the means over several."""
    summaries = list(by_seed.values())
    if len(summaries) == 1:
        return summaries[0].figures
    seeds: list[Any] = [each.figures | {"seed": seed} for seed, each in by_seed.items()]
    return dict(mean_of_seeds(seeds, _overlap_of_seeds(summaries)))


def compare_contenders(
    contenders: dict[str, list[SeedFigures]], baseline: str | None = None
) -> list[dict[str, Any]]:
    """The paired differences of the contenders that have intervals, over folds and seeds.

    Each is compared with the `baseline`, or without one, with every other.
    """
    labels = [
        label
        for label, seeds in contenders.items()
        if all(evaluation.resampling for seed in seeds for evaluation in seed.evaluations)
    ]
    if baseline in labels:
        pairs = [(label, baseline) for label in labels if label != baseline]
    elif len(labels) > _MOST_COMPARED:
        pairs = [(labels[0], other) for other in labels[1:]]
    else:
        pairs = list(combinations(labels, 2))
    return [
        {"methods": [first, second], **_compare_two(contenders[first], contenders[second])}
        for first, second in pairs
    ]


def _compare_two(first: list[SeedFigures], second: list[SeedFigures]) -> dict[str, Any]:
    """Each rate of the first contender minus that of the second, with a verdict."""
    by_seed = []
    accuracies = []
    for ours, theirs in zip(first, second, strict=True):
        by_fold = [compare(a, b) for a, b in zip(ours.evaluations, theirs.evaluations, strict=True)]
        by_seed.append(mean_of_comparisons(by_fold, subject_overlap(ours.subjects)))
        if ours.accuracy and theirs.accuracy:
            accuracies.append(ours.accuracy.minus(theirs.accuracy))
    overlap = _overlap_of_seeds(first)
    comparison: dict[str, Any] = mean_of_comparisons(by_seed, overlap)
    for differences in comparison["masks"].values():
        _add_verdict(differences["eer"], higher_is_better=False)
        for difference in (differences.get("rank_1"), *differences["vr_at_far"].values()):
            _add_verdict(difference)
    if len(accuracies) == len(first):
        comparison["accuracy"] = mean_difference(accuracies, overlap)
        _add_verdict(comparison["accuracy"])
        if "rank_1" in comparison["masks"]["all"]:  # Under kfold it is the same figure.
            comparison["masks"]["all"]["rank_1"] = comparison["accuracy"]
    return comparison


def _add_verdict(difference: dict[str, Any] | None, higher_is_better: bool = True) -> None:
    """Two contenders are told apart if the interval of their difference excludes 0."""
    if difference is None:
        return
    low, high = difference["interval"]
    if low <= 0 <= high:
        difference["verdict"] = "not told apart"
    else:
        is_higher = low > 0
        difference["verdict"] = "better" if is_higher == higher_is_better else "worse"


def headline_differences(comparison: dict[str, Any], far: str | None) -> dict[str, Any]:
    """For each mask, the one difference that decides between two contenders, with its `rate`.

    That is the first that exists of the rate at `far`, the accuracy, the usual VRs and the EER.
    """
    names = ["accuracy", *HEADLINE_FARS, "eer"]
    if far is not None:
        names.insert(0, far)
    headlines = {}
    for mask, differences in comparison["masks"].items():
        if mask == "all":
            differences = differences | {"accuracy": comparison.get("accuracy")}
        name = next((name for name in names if pick(differences, name)), None)
        if name is not None:
            headlines[mask] = {"rate": name, **pick(differences, name)}
    return headlines


def _overlap_of_seeds(seeds: Sequence[SeedFigures]) -> float:
    return subject_overlap([set().union(*seed.subjects) for seed in seeds])


def _add_searches(figures: Any, job: Job) -> Any:
    """Give each mask the ranks and open-set rates of the fold's searches, if it has any."""
    searches: list[Any] = [each.to_json()["masks"] for each in job.searches]
    if not searches:
        return figures
    for name, first in searches[0].items():
        mask = figures["masks"][name]
        mask["identification"] = first["identification"]
        if len(searches) > 1:
            found = [masks[name]["identification"] for masks in searches]
            mask["identification"] = mean_of_searches(found, sum, "In a gallery: ")
        if "gallery_sizes" in first:
            mask["gallery_sizes"] = first["gallery_sizes"]
    return figures


def _summarise_pairs(jobs: Sequence[Job]) -> SeedFigures:
    """Evaluate the test pairs of all folds together.

    If the contender learns, each fold has a model with a scale of its own, and its scores are
    standardised before they are joined. Otherwise they stay as they are.
    """
    first = jobs[0]
    masks = first.trial.masks
    request = replace(first.request, gallery_sizes=False)
    figures: dict[str, Any] = {}
    accuracy = None
    with first.timed("evaluate"):
        tests = [_test_pairs(job) for job in jobs]
        parts = list(tests)
        shares_scale = len(jobs) == 1 or not first.contender.learns
        if first.fold.has_threshold_pairs:
            are_correct = []
            for number, test in enumerate(tests):
                if shares_scale and len(jobs) > 1:
                    scores, genuine = _scores_of_other_folds(tests, number)
                else:
                    scores, genuine = _threshold_scores(jobs[number])
                threshold = best_threshold(scores, genuine)
                are_correct.append((test.scores >= threshold) == test.genuine)
                if not shares_scale:
                    standardised = (test.scores - threshold) / (scores.std() or 1)
                    parts[number] = replace(test, scores=standardised)
            accuracies = [float(is_correct.mean()) for is_correct in are_correct]
            figures = accuracy_of_folds(accuracies) | {"standardised_scores": not shares_scale}
            if request.intervals:
                outcomes = [_pair_outcomes(*each) for each in zip(tests, are_correct, strict=True)]
                accuracy = _resample_accuracy(outcomes, request.seed)
                figures["accuracy_interval"] = interval_of_accuracy(accuracies)
                if len(jobs) == 1 and accuracy:
                    figures["accuracy_interval"] = accuracy.interval()
        joined = _join_pairs(parts)
        # Errors at fixed thresholds are counted by fold, if each has its own scale or dev faces.
        decides_by_fold = len(jobs) > 1 and (not shares_scale or request.calibration is not None)
        if decides_by_fold:
            joined_request = replace(request, calibration=None, threshold=None)
        else:
            joined_request = request
        evaluation = evaluate_listed(joined, masks, joined_request)
        figures |= _add_searches(evaluation.to_json(), first)
        if decides_by_fold and request.fixed_thresholds:
            folds = [_count_decisions(job, test) for job, test in zip(jobs, tests, strict=True)]
            add_mean_decisions(figures, folds, subject_overlap([_subjects(t) for t in tests]))
    return SeedFigures(figures, [evaluation], [_subjects(joined)], accuracy)


def _pair_outcomes(pairs: ScoredPairs, is_correct: Array) -> pd.DataFrame:
    """For each pair, the `subject` of its query, and whether its decision `is_correct`."""
    assert pairs.query is not None
    assert pairs.rows is not None
    subjects = pairs.query["subject"].array[pairs.rows[0]]
    return pd.DataFrame({"subject": subjects, "is_correct": is_correct})


def _count_decisions(job: Job, test: ScoredPairs) -> Any:
    request = replace(job.request, by=(), quality=(), gallery_sizes=False, suspects=False)
    return evaluate_listed(test, job.trial.masks, request).to_json()


def _subjects(pairs: ScoredPairs) -> set[str]:
    assert pairs.query is not None
    assert pairs.target is not None
    return {*pairs.query["subject"].unique(), *pairs.target["subject"].unique()}


def _test_pairs(job: Job) -> ScoredPairs:
    """The fold's scored pairs and their samples, without those that only set a threshold."""
    scored = job.scored_pairs
    assert job.fold.pairs is not None
    if not job.fold.has_threshold_pairs:
        return scored
    return scored.select(job.fold.pairs["is_test"].to_numpy())


def _threshold_scores(job: Job) -> tuple[Array, Array]:
    """The scores of the pairs that the fold has for setting its threshold, and their labels."""
    pairs = job.fold.pairs
    assert pairs is not None
    sets_threshold = ~pairs["is_test"].to_numpy()
    return job.scored_pairs.scores[sets_threshold], pairs["genuine"].to_numpy()[sets_threshold]


def _scores_of_other_folds(tests: list[ScoredPairs], number: int) -> tuple[Array, Array]:
    others = tests[:number] + tests[number + 1 :]
    scores = np.concatenate([each.scores for each in others])
    return scores, np.concatenate([each.genuine for each in others])


def _join_pairs(parts: list[Any]) -> ScoredPairs:
    if len(parts) == 1:
        only: ScoredPairs = parts[0]
        return only

    def join_side(tables: list[pd.DataFrame], side: int) -> tuple[pd.DataFrame, Array]:
        starts = np.cumsum([0, *map(len, tables[:-1])], dtype=np.int32)
        rows = [part.rows[side] + start for part, start in zip(parts, starts, strict=True)]
        return pd.concat(tables, ignore_index=True), np.concatenate(rows)

    query, query_rows = join_side([part.query for part in parts], 0)
    target, target_rows = join_side([part.target for part in parts], 1)
    scores = np.concatenate([part.scores for part in parts])
    genuine = np.concatenate([part.genuine for part in parts])
    return ScoredPairs(scores, query, target, (query_rows, target_rows), genuine)
