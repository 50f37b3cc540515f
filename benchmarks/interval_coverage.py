"""How often the 95% intervals hold the true rate, in simulated experiments.

    python benchmarks/interval_coverage.py [--trials 500] [--decisions]

Scores are sums of normal effects of subjects, subject pairs, images and noise, so the true rates
are known. Two methods share half of the variance of every effect.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm

from distlbp.evaluation import ArrayTiles, ScoreMatrix, compare, evaluate_matrix

FIGURES = ["eer", "0.1", "0.01", "0.001", "0.0001"]


@dataclass(frozen=True)
class Design:
    """Images per subject, and the standard deviations of the effects."""

    images: tuple[int, ...]
    gap: float = 3.0
    hard_to_match: float = 0.6
    easy_to_imitate: float = 0.25
    look_alike: float = 0.4
    image: float = 0.25
    noise: float = 0.7
    gallery: bool = False

    @property
    def spreads(self):
        common = 2 * self.image**2 + self.noise**2
        genuine = np.sqrt(common + self.hard_to_match**2)
        impostor = np.sqrt(common + 2 * self.easy_to_imitate**2 + self.look_alike**2)
        return genuine, impostor

    def truth(self, gap):
        genuine, impostor = self.spreads
        rates = {far: norm.sf(impostor * norm.isf(float(far)), gap, genuine) for far in FIGURES[1:]}
        return {"eer": norm.sf(gap / (genuine + impostor)), **rates}

    def effects(self, rng, query, target):
        def per_pair(rows, columns):
            drawn = rng.standard_normal((rows, columns), np.float32)
            return drawn if self.gallery else np.triu(drawn) + np.triu(drawn, 1).T

        subjects = len(self.images)
        hard, easy = rng.standard_normal((2, subjects), np.float32)
        between = self.easy_to_imitate * (easy[:, None] + easy)
        between += self.look_alike * per_pair(subjects, subjects)
        np.fill_diagonal(between, self.hard_to_match * hard)
        of_query = rng.standard_normal(len(query), np.float32)
        of_target = rng.standard_normal(len(target), np.float32) if self.gallery else of_query
        scores = between[query][:, target] + self.image * (of_query[:, None] + of_target)
        return scores + self.noise * per_pair(len(query), len(target))


DESIGNS = {
    "20 subjects × 10 images": Design((10,) * 20),
    "200 subjects × 3 images": Design((3,) * 200),
    "The same, with the threshold as the main doubt": Design(
        (3,) * 200, hard_to_match=0.1, easy_to_imitate=0.6, image=0.1, noise=0.3
    ),
    "50 subjects × 4 images, few errors": Design((4,) * 50, gap=5.5),
    "300 subjects, two with half of the genuine pairs": Design(
        (36, 30, *(max(1, 60 // rank) for rank in range(3, 301)))
    ),
    "2,500 probes against a gallery of 2,500": Design((1,) * 2500, gallery=True),
}


def samples(subjects, prefix):
    paths = [f"{prefix}{index}" for index in range(len(subjects))]
    return pd.DataFrame({"path": paths, "subject": subjects.astype(str)})


def figures(described):
    return {"eer": described["eer"], **described["vr_at_far"]}


def coverage(design, trials, seed=0):
    """By "rate" or "difference" and figure: the share of intervals that hold the truth."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(design.images)), design.images)
    columns = np.arange(len(design.images)) if design.gallery else rows
    query, target = samples(rows, "q"), samples(columns, "t" if design.gallery else "q")
    gaps = design.gap, design.gap - 0.3
    ours, theirs = map(design.truth, gaps)
    held = defaultdict(list)
    for trial in range(trials):
        common, methods = design.effects(rng, rows, columns), []
        for gap in gaps:
            scores = (common + design.effects(rng, rows, columns)) * 0.5**0.5
            scores[rows[:, None] == columns] += gap
            matrix = ScoreMatrix(ArrayTiles(scores), query, target)
            methods.append(evaluate_matrix(matrix, intervals=True, seed=trial, suspects=False))
        intervals = figures(methods[0].to_json()["masks"]["all"]["intervals"])
        differences = figures(compare(*methods)["masks"]["all"])
        for name in filter(intervals.get, FIGURES):
            low, high = intervals[name]
            held["rate", name].append(low <= ours[name] <= high)
            low, high = differences[name]["interval"]
            held["difference", name].append(low <= ours[name] - theirs[name] <= high)
    return {key: float(np.mean(hits)) for key, hits in held.items()}


def decision_coverage(design, trials, far=0.01, lead=0.0, seed=0):
    """The same at a fixed threshold, and for two groups. The first's scores are `lead` higher."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(design.images)), design.images)
    faces = samples(rows, "q").assign(group=rows % 2)
    genuine, impostor = design.spreads
    threshold = impostor * norm.isf(far)
    frr = norm.cdf(threshold, design.gap, genuine)
    shifts = np.array([lead, 0])
    rates = {
        "fmr": norm.sf(threshold, shifts, impostor),
        "fnmr": norm.cdf(threshold, design.gap + shifts, genuine),
    }
    held = defaultdict(list)
    for trial in range(trials):
        scores = design.effects(rng, rows, rows) + design.gap * (rows[:, None] == rows)
        scores += lead * np.outer(rows % 2 == 0, rows % 2 == 0)
        matrix = ScoreMatrix(ArrayTiles(scores.astype(np.float32)), faces, faces)
        asked = {"threshold": threshold, "by": ["group"], "intervals": True, "suspects": False}
        whole = evaluate_matrix(matrix, seed=trial, **asked).masks["all"].details
        checks = []
        if not lead:
            truths = {"far": far, "frr": frr, "hter": (far + frr) / 2}
            checks += [(k, v, whole["at_threshold"]["intervals"][k]) for k, v in truths.items()]
        for name, (a, b) in rates.items():
            checks.append((name, a, whole["groups"]["group"][0]["intervals"][name]))
            ends = whole["fairness"]["group"][name].get("intervals", {})
            checks.append(("ratio", max(a / b, b / a) ** 0.5, ends.get("worst_to_geomean")))
            checks.append(("gini", abs(a - b) / (a + b), ends.get("gini")))
        for name, truth, interval in checks:
            if interval:
                held[name].append(interval[0] <= truth <= interval[1])
    return {key: float(np.mean(hits)) for key, hits in held.items()}


def print_decisions(trials):
    names = "far", "frr", "hter", "fmr", "fnmr", "ratio", "gini"
    print(f"| Design | FAR | Groups | {' | '.join(names)} |\n{'|---' * (3 + len(names))}|")
    for title in list(DESIGNS)[:2]:
        for far, lead in ((0.01, 0), (0.001, 0), (0.01, 0.5)):
            held = decision_coverage(DESIGNS[title], trials, far, lead)
            cells = (f"{100 * held[name]:.0f}" if name in held else "" for name in names)
            groups = "unequal" if lead else "equal"
            print(f"| {title} | {far} | {groups} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--decisions", action="store_true", help="fixed thresholds and groups")
    arguments = parser.parse_args()
    trials = arguments.trials
    if arguments.decisions:
        print_decisions(trials)
        return
    print("Coverage in %: one method's rate / the difference of two\n")
    print("| Design | EER | " + " | ".join(f"VR at {far}" for far in FIGURES[1:]) + " |")
    print("|---" * (1 + len(FIGURES)) + "|")
    for title, design in DESIGNS.items():
        # The largest design's experiments take the longest by far.
        held = coverage(design, max(1, trials // 4) if design.gallery else trials)
        cells = (
            f"{100 * held['rate', name]:.0f} / {100 * held['difference', name]:.0f}"
            for name in FIGURES
        )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
