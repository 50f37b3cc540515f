"""The time that a run which is going still needs."""

import time
from collections.abc import Mapping, Sequence

from distlbp.experiment.jobs import Job
from distlbp.experiment.preparation import Inputs
from distlbp.runtime.progress import Step

#: Typical processor seconds of the default methods, for a run without a dry run's estimate.
_SECONDS_PER_FACE = {"ingest": 1e-3, "mesh": 1e-2, "train": 5e-3, "encode": 3e-4, "degrade": 3e-3}
_SECONDS_PER_SCORE = {"match": 3e-8, "evaluate": 2e-8}
_SECONDS_PER_LISTED_PAIR = 2e-6
_CALIBRATION_SECONDS = 3.0
_REPORT_SECONDS = 2.0


class TimeLeft:
    """Adds the time that the current step needs at its pace to that of the stages still to come.

    `planned` has the seconds that a dry run gave each stage, by its name and its contender's label,
    as in ``"train gabor"``. It is empty for a run that was not estimated.

    Attributes
    ----------
    jobs : the run's jobs, as far as they are known
    is_ingested : whether the work before the jobs has ended
    """

    def __init__(self, inputs: Inputs, planned: Mapping[str, float]) -> None:
        self.jobs: Sequence[Job] = ()
        self.is_ingested = inputs.images is None
        self._inputs = inputs
        self._planned = planned
        self._started = time.monotonic()

    def seconds(self, step: Step | None, threads: int) -> float:
        """`step` is the current one, and `threads` run the tasks."""
        now = time.monotonic()
        to_come = self._planned.get("report ", _REPORT_SECONDS)
        under_way = 0.0
        if not self.is_ingested:
            under_way = self._ingest_seconds("ingest", threads) - (now - self._started)
            mesh = self._ingest_seconds("mesh", threads)
            if step and step.event.step == "mesh":
                under_way += mesh
            else:
                to_come += mesh
        for (job, stage), expected in self._expected_seconds(threads).items():
            running_stage, since = job.running or ("", now)
            if stage == "degrade":  # It is a stage of its own for each kind and level.
                to_come += expected * (1 - len(job.degraded) / len(job.degraded_folders()))
            elif stage == running_stage:
                under_way += max(0.0, expected - (now - since))
            elif stage not in job.seconds:
                to_come += expected
        at_its_pace = step.seconds_left if step and not step.is_finished else None
        if step is None or at_its_pace is None:
            return to_come + max(0.0, under_way)
        return to_come + (max(under_way, at_its_pace) if step.event.substep else at_its_pace)

    def _ingest_seconds(self, stage: str, threads: int) -> float:
        options = self._inputs.options
        if stage == "mesh" and not (options.frontalize or options.mesh):
            return 0.0
        typical = len(self._inputs.listed) * _SECONDS_PER_FACE[stage] / threads
        return self._planned.get(f"{stage} ", typical)

    def _expected_seconds(self, threads: int) -> dict[tuple[Job, str], float]:
        """Of each job's stages. A stage takes at least as long as in another fold or seed."""
        by_label: dict[str, list[Job]] = {}
        for job in self.jobs:
            by_label.setdefault(job.contender.label, []).append(job)
        expected: dict[tuple[Job, str], float] = {}
        for label, jobs in by_label.items():
            for stage, typical in _typical_seconds(jobs[0]).items():
                planned = self._planned.get(f"{stage} {label}")
                each = typical / threads if planned is None else planned / len(jobs)
                measured = max(job.seconds.get(stage, 0.0) for job in jobs)
                expected |= {(job, stage): max(each, measured) for job in jobs}
        return expected


def _typical_seconds(job: Job) -> dict[str, float]:
    """The processor time of each of a job's stages, if its method were a default one."""
    fold = job.fold
    trained = len(fold.train) if job.contender.learns else 0
    seconds = {
        "train": trained * _SECONDS_PER_FACE["train"],
        "encode": (len(fold.query) + len(fold.dev)) * _SECONDS_PER_FACE["encode"],
        "calibrate": _CALIBRATION_SECONDS if len(fold.dev) else 0.0,
    }
    for stage, per_score in _SECONDS_PER_SCORE.items():
        if fold.pairs is None:
            seconds[stage] = len(fold.query) * len(fold.target) * per_score
        else:
            seconds[stage] = len(fold.pairs) * _SECONDS_PER_LISTED_PAIR
    levels = len(job.degraded_folders())
    if levels:
        copies = len(fold.query) * _SECONDS_PER_FACE["degrade"]
        seconds["degrade"] = levels * (copies + seconds["match"] + seconds["evaluate"])
    return seconds
