"""How many swapped labels the scores give away, and at how many false alarms.

    python benchmarks/wrong_labels.py SCORES... [--trials 10]

Each store is a set against itself. A trial passes the labels of 1% of its images round among them.
"""

import argparse
from collections import Counter

import numpy as np

import distlbp
from distlbp.evaluation import ArrayTiles, ScoreMatrix, evaluate_matrix
from distlbp.stages.evaluate import score_matrix


def count(path, trials):
    faces = score_matrix(distlbp.open_dataset(path)).query
    tiles = ArrayTiles(distlbp.open_dataset(path)["score"].to_numpy(), symmetric=True)
    counts = Counter()
    for trial in range(trials):
        chosen = np.random.default_rng(trial).choice(len(faces), round(len(faces) / 100), False)
        table = faces.copy()
        table.loc[chosen, "subject"] = faces["subject"][np.roll(chosen, 1)].to_numpy()
        wrong = set(faces["path"][faces["subject"] != table["subject"]])
        found = evaluate_matrix(ScoreMatrix(tiles, table, table)).details
        named = {each["path"] for each in found["suspect_labels"]}
        counts.update(wrong=len(wrong), found=len(named & wrong), false=len(named - wrong))
        counts.update(merged=len(found["suspect_subjects"]))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scores", nargs="+")
    parser.add_argument("--trials", type=int, default=10)
    arguments = parser.parse_args()
    print("| Scores | Swapped | Found | False alarms | Subjects joined |\n|---|---|---|---|---|")
    for path in arguments.scores:
        counts = count(path, arguments.trials)
        cells = (counts[key] for key in ("wrong", "found", "false", "merged"))
        print(f"| {path} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
