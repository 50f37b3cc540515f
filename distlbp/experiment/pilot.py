"""A pilot: each stage's real code on a few faces, timed on one thread in a temporary folder.

Times are processor seconds, so other work on the machine changes them little.
"""

import itertools
import logging
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation import evaluate_matrix, names_a_file
from distlbp.experiment.contenders import Contender, EmbeddingsContender, MethodContender
from distlbp.experiment.degraded import DegradedProbes
from distlbp.experiment.jobs import Job
from distlbp.experiment.preparation import Inputs, Trial, ingest_options
from distlbp.experiment.protocols import Fold
from distlbp.formats.columns import BOX, LANDMARKS
from distlbp.images.mesh import with_meshes
from distlbp.images.pictures import BLOCK_PICTURES, Pictures, Source
from distlbp.kernels.comparator import Comparator
from distlbp.locations import Location
from distlbp.methods import Method, demands
from distlbp.runtime.deferred import on_threads
from distlbp.runtime.progress import Progress, hide_progress, listening, log
from distlbp.stages.calibrate import spread_sample
from distlbp.stages.embeddings import Embeddings
from distlbp.stages.encode import encode_faces
from distlbp.stages.evaluate import score_matrix
from distlbp.stages.ingest import ingest_store
from distlbp.stages.match import match_features
from distlbp.stages.model import Model
from distlbp.stages.train import train_model
from distlbp.stores.features import stored_comparator
from distlbp.stores.samples import (
    count_samples,
    read_rows,
    select,
    table_of,
    usable,
)
from distlbp.stores.scratch import temporary_folder

#: A stage is tried on more and more items, until that takes this long.
_ENOUGH_SECONDS = 1.0
_FEWEST_FACES = 16
_MOST_FACES = 512
_MOST_FACES_EACH = 4
#: Training needs some dozens of people to behave as it will on thousands.
_FEWEST_TRAINING_FACES = 64
_MOST_CELLS = 2**23
_WARM_UP_CELLS = 2**14
#: A listed pair takes as long to store and evaluate as so many cells of a matrix.
_EVALUATED_CELLS_PER_PAIR = 16
_TRACED_FACES = 32
_TRACED_ROWS = 128
#: The filters that a model learns from degraded copies.
_RESTORATION_BYTES = 30_000_000


@dataclass(frozen=True)
class Rate:
    """A stage's seconds: some for each call, and some for each item."""

    fixed: float = 0.0
    each: float = 0.0


@dataclass(frozen=True)
class Profile:
    """What a contender's jobs need, for training sets of about one size.

    Attributes
    ----------
    train_seconds, model_bytes, scratch_bytes, train_memory : of one training, at the real size
    encode : by the face
    encode_memory : of a task
    compare_growth : the comparator's working memory, for each byte of a block of rows
    cell_seconds : the comparator's time for one score
    feature_length, feature_dtype : of a row; the most that the real model's can have
    """

    encode: Rate
    cell_seconds: float
    feature_length: int
    feature_dtype: str
    encode_memory: float = 0.0
    compare_growth: float = 0.0
    train_seconds: float = 0.0
    model_bytes: float = 0.0
    scratch_bytes: float = 0.0
    train_memory: demands.TrainingMemory = demands.TrainingMemory()  # noqa: RUF009

    @property
    def row_bytes(self) -> int:
        return self.feature_length * np.dtype(self.feature_dtype).itemsize


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def measure_rate(run: Callable[[int], object], fewest: int, most: int) -> Rate:
    """Time `run` for a growing number of items, after a first call that loads its kernels."""
    fewest = min(fewest, most)
    run(fewest)
    least_seconds = seconds = _seconds_of(partial(run, fewest))
    count = fewest
    while count < most and (count == fewest or seconds < _ENOUGH_SECONDS):
        growth = min(max(2, int(2 * _ENOUGH_SECONDS / max(seconds, 1e-3))), 32)
        count = min(growth * count, most)
        seconds = _seconds_of(partial(run, count))
    if count == fewest:
        return Rate(0.0, seconds / count)
    # Noise must not make the items seem free.
    each = max((seconds - least_seconds) / (count - fewest), 0.2 * seconds / count)
    return Rate(seconds - each * count, each)


def folder_bytes(place: Location) -> int:
    """What the files in a local folder take of a disk with blocks of 4 KiB."""
    total = 0
    for path in Path(place.url).rglob("*"):
        with suppress(FileNotFoundError):
            total += -(-path.stat().st_size // 4096) * 4096
    return total


@contextmanager
def piloting(inputs: Inputs, trial: Trial) -> Iterator["Pilot"]:
    """A pilot for a run. The faces of `trial` need have no images yet."""
    import dask

    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        stack.enter_context(on_threads())
        stack.enter_context(dask.config.set(num_workers=1))
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.enter_context(hide_progress())
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)  # What holds for a few faces would mislead.
        yield Pilot(inputs, trial, Location.of(folder))


class Pilot:
    """Measures each stage when first asked, so that finished ones cost nothing."""

    def __init__(self, inputs: Inputs, trial: Trial, folder: Location) -> None:
        self._inputs = inputs
        self._trial = trial
        self._places = (folder / f"{number}.zarr" for number in itertools.count())
        self._profiles: dict[tuple[Contender, bool], Profile] = {}
        self._degrading: dict[str, Rate] = {}
        self._ingested: xr.Dataset | None = None
        self._meshed: xr.Dataset | None = None
        #: The most memory that this process has held: its libraries, kernels and any networks.
        self.resident_bytes = psutil.Process().memory_info().rss

    @cached_property
    def _rows(self) -> Array:
        """Rows of the trial, a few for each subject. Any start of them has genuine pairs."""
        subjects = self._trial.protocol.table["subject"]
        rows = spread_sample(subjects, _MOST_FACES, _MOST_FACES)
        spread = spread_sample(subjects, _MOST_FACES, _MOST_FACES_EACH)
        rows = np.r_[spread, np.setdiff1d(rows, spread)][:_MOST_FACES]
        codes = pd.factorize(subjects.iloc[rows])[0]
        rank = pd.Series(codes).groupby(codes).cumcount().to_numpy()
        is_single = np.bincount(codes)[codes] == 1
        ordered: Array = rows[np.lexsort((codes, rank // _MOST_FACES_EACH, is_single))]
        return ordered

    @cached_property
    def ingest(self) -> Rate:
        """By the picture."""
        assert self._inputs.images is not None
        options: dict[str, Any] = ingest_options(self._inputs) | {"skip_unreadable": True}
        pictures = Pictures.of(self._inputs.images, options.pop("pattern"))
        source_rows = self._trial.faces["row"].to_numpy()[self._rows]

        def ingest(count: int) -> None:
            rows = np.sort(source_rows[:count])
            few = _some_pictures(pictures, rows)
            stored = ingest_store(few, next(self._places), **options).to_dataset()
            self._ingested = select(stored, rows.searchsorted(source_rows[:count]))

        rate = self._measure(ingest, _FEWEST_FACES, len(source_rows))
        assert self._ingested is not None
        if count_samples(self._ingested) < min(_FEWEST_TRAINING_FACES, len(source_rows)):
            ingest(_FEWEST_TRAINING_FACES)
        return rate

    @cached_property
    def faces(self) -> xr.Dataset:
        """The few faces, in the order of `_rows`, and without templates."""
        if "image" in self._trial.faces:
            faces = select(self._trial.faces, self._rows)
        else:
            _ = self.ingest
            assert self._ingested is not None
            faces = self._ingested
            failed = table_of(faces).query("failure != ''")
            options = self._inputs.options
            if len(failed) and not (options.skip_unreadable or options.detect or options.detector):
                raise DistlbpError(
                    f"{failed['path'].iloc[0]} cannot be used: {failed['failure'].iloc[0]}. "
                    "Mend it, or pass `skip_unreadable`."
                )
            faces = usable(faces)
        return faces.drop_vars(["mesh", "mesh_weights", "template"], errors="ignore")

    @cached_property
    def mesh(self) -> Rate:
        """By the face."""
        weights = self._inputs.options.mesh

        def place_meshes(count: int) -> None:
            self._meshed = with_meshes(self._first(self.faces, count), next(self._places), weights)

        return self._measure(place_meshes, _FEWEST_FACES // 4, count_samples(self.faces))

    def degrade(self, name: str) -> Rate:
        """By the face, for one of the options' `degradations`."""

        def degrade(count: int) -> None:
            read_rows(DegradedProbes.of(self.faces, np.arange(count), name, 0).faces, "image")

        if name not in self._degrading:
            most = min(_FEWEST_TRAINING_FACES, count_samples(self.faces))
            self._degrading[name] = self._measure(degrade, _FEWEST_FACES // 2, most)
        return self._degrading[name]

    def profile(self, job: Job, model: Model | None) -> Profile:
        """That of the first job of its contender. A `model` that exists spares the training."""
        key = job.contender, model is None
        if key not in self._profiles:
            self._profiles[key] = self._measure_contender(job, model)
        return self._profiles[key]

    @cached_property
    def scores(self) -> tuple[Rate, Rate]:
        """By the cell: storing a matrix of scores apart from its comparator, and evaluating it.

        The scores are those of random embeddings, with the metadata of the first fold's samples.
        """
        trial = self._trial
        fold = trial.protocol.folds[0]
        tables = trial.sample_tables(fold)
        cells = len(tables[0]) * len(tables[1])
        rules = {name: rule for name, rule in trial.masks.items() if not names_a_file(rule)}
        request = replace(trial.request(fold), failures=None)
        most = min(cells, scored_cells(trial, fold), _MOST_CELLS)

        def time_scores(count: int) -> Array:
            share = math.sqrt(count / cells)
            query = _random_features(tables[0], share, next(self._places))
            target = query
            if not fold.is_one_set:
                target = _random_features(tables[1], share, next(self._places))
            start = time.process_time()
            matrix = score_matrix(match_features(query, target, next(self._places)))
            stored = time.process_time()
            try:
                evaluate_matrix(matrix, rules, request)
            except DistlbpError:  # A mask or a group may need more than these few samples.
                evaluate_matrix(matrix, intervals=request.intervals)
            return np.array([stored - start, time.process_time() - stored])

        time_scores(min(most, _WARM_UP_CELLS))
        seconds = time_scores(most)
        each = np.zeros(2)
        if most > _WARM_UP_CELLS:
            fewer = most // 8
            each = np.maximum(seconds - time_scores(fewer), 0.2 * seconds) / (most - fewer)
        fixed = np.maximum(seconds - each * most, 0)
        self._note_memory()
        return Rate(fixed[0], each[0]), Rate(fixed[1], each[1])

    def _first(self, faces: xr.Dataset, count: int) -> xr.Dataset:
        return select(faces, np.arange(min(count, count_samples(faces))))

    def _measure(self, run: Callable[[int], object], fewest: int, most: int) -> Rate:
        rate = measure_rate(run, fewest, most)
        self._note_memory()
        return rate

    def _note_memory(self) -> None:
        self.resident_bytes = max(self.resident_bytes, psutil.Process().memory_info().rss)

    def _faces_for(self, contender: Contender) -> xr.Dataset:
        """With meshes, if the run gives its faces some."""
        options = self._inputs.options
        if not contender.needs_images:
            return select(self._trial.faces, self._rows)
        if not (options.frontalize or options.mesh):
            return self.faces
        _ = self.mesh
        assert self._meshed is not None
        if count_samples(self._meshed) < min(_FEWEST_TRAINING_FACES, count_samples(self.faces)):
            faces = self._first(self.faces, _FEWEST_TRAINING_FACES)
            self._meshed = with_meshes(faces, next(self._places), options.mesh)
        return self._meshed

    def _measure_contender(self, job: Job, model: Model | None) -> Profile:
        contender = job.contender
        faces = self._faces_for(contender)
        if contender.needs_images:
            contender.check_test_faces(self._first(faces, 0), self._inputs.options)
        if model:
            return self._measure_features(contender, model, faces)
        if isinstance(contender, MethodContender):
            return self._measure_method(contender, faces, job)
        if isinstance(contender, EmbeddingsContender):  # The few faces may hold no cohort.
            contender = replace(contender, normalize=None)
        return self._measure_features(contender, None, faces)

    def _measure_method(self, contender: MethodContender, faces: xr.Dataset, job: Job) -> Profile:
        method = contender.method
        if not method.learns:
            place = next(self._places)
            model = train_model(faces, place, method, 0)
            profile = self._measure_features(contender, model, faces)
            return replace(profile, model_bytes=folder_bytes(place))

        real_subjects = job.trial.protocol.table["subject"].iloc[job.fold.train]
        method.scoring.check(method, pd.factorize(real_subjects)[0])
        real_count = len(real_subjects)
        most = min(count_samples(faces), max(real_count, _FEWEST_FACES))
        count = min(_FEWEST_TRAINING_FACES, most)
        warm_up = self._first(faces, count if method.normalize != "auto" else _FEWEST_FACES)
        train_model(warm_up, next(self._places), demands.for_warm_up(method), 0)
        while True:
            tried = demands.for_trial(method, count, real_count)
            model, seconds, scratch = self._train(tried, self._first(faces, count))
            if count == most or seconds > _ENOUGH_SECONDS:
                break
            count = min(most, 2 * count if seconds > _ENOUGH_SECONDS / 4 else 8 * count)

        profile = self._measure_features(contender, model, faces)
        length = profile.feature_length
        row_length = demands.most_row_length(method, method.row_length(model.learnt))
        profile = replace(profile, feature_length=demands.most_feature_length(method, length))
        size = method.training_size(real_count)
        # A projection's axes, the cohort's rows, and the hashes of the training faces.
        grown = 4 * row_length * demands.most_components(method) + 200 * real_count
        cohort = demands.cohort_size(method, real_count, real_subjects.nunique())
        grown += cohort * profile.row_bytes
        encode = replace(profile.encode, each=profile.encode.each + cohort * profile.cell_seconds)
        # Spilled rows are padded to whole blocks. PCA's axes are kept there too.
        scratch *= max(1, (size + BLOCK_PICTURES) / tried.training_size(count))
        scratch += (8 * row_length + 4 * size) * demands.most_components(method)
        seconds *= demands.work_ratio(method, real_count, tried, count)
        copies = demands.degraded_copies(method, real_count)
        if copies and (cohort or demands.most_components(method)):
            seconds += 2 * copies * profile.encode.each  # Degrading takes about as long.
            scratch += 4 * copies * row_length
            grown += _RESTORATION_BYTES if demands.most_components(method) else 0
        assert model.location is not None
        return replace(
            profile,
            encode=encode,
            train_seconds=seconds,
            model_bytes=folder_bytes(model.location) + grown,
            scratch_bytes=scratch,
            train_memory=demands.training_memory(
                method, real_count, row_length, math.prod(faces["image"].shape[1:])
            ),
        )

    def _train(self, method: Method, faces: xr.Dataset) -> tuple[Model, float, float]:
        """The model, its seconds, and the most bytes that its working files took."""
        place = next(self._places)
        sizes = [0]

        def note_size(event: Progress) -> None:
            if event.done == event.total:
                sizes.append(folder_bytes(place))

        start = time.process_time()
        with listening(note_size):
            model = train_model(faces, place, method, 0)
        return model, time.process_time() - start, max(sizes)

    def _measure_features(
        self, contender: Contender, model: Model | None, faces: xr.Dataset
    ) -> Profile:
        encoded = []

        def encode(count: int) -> None:
            rows = np.arange(count)
            encoded.append(contender.encode(model, faces, rows, rows[:0], next(self._places)))

        rate = self._measure(encode, _FEWEST_FACES // 2, min(count_samples(faces), BLOCK_PICTURES))
        rows = read_rows(encoded[-1], "feature")
        comparator = stored_comparator(encoded[-1])
        return Profile(
            encode=rate,
            cell_seconds=_cell_seconds(comparator, rows),
            compare_growth=_compare_growth(comparator, rows),
            feature_length=rows.shape[1],
            feature_dtype=str(rows.dtype),
            encode_memory=_encode_memory(model, self._first(faces, _TRACED_FACES)) if model else 0,
        )


def scored_cells(trial: Trial, fold: Fold) -> int:
    """The size of a fold's matrix, or of one that takes as long to evaluate as its pairs."""
    if fold.pairs is not None:
        return len(fold.pairs) * _EVALUATED_CELLS_PER_PAIR
    query, target = trial.sample_tables(fold)
    return len(query) * len(target)


def _some_pictures(pictures: Pictures, rows: Array) -> Source:
    table = pictures.table.iloc[rows].reset_index(drop=True)
    if pictures.stack is None:
        return table
    dims = ("sample", "y", "x", "channel")[: pictures.stack.ndim]
    columns = table.filter(["subject", *LANDMARKS, *BOX])
    labels = {name: ("sample", column.to_numpy()) for name, column in columns.items()}
    return xr.DataArray(pictures.stack[rows], labels, dims)


def _cell_seconds(comparator: Comparator, rows: Array) -> float:
    def compare(cells: int) -> None:
        side = np.resize(np.arange(len(rows)), math.isqrt(cells))
        comparator.compare(rows[side], comparator.prepare(rows[side]))

    # Both sides together stay under 128 MB.
    longest_side = min(1024, max(16, 2**26 // rows[0].nbytes))
    return measure_rate(compare, 16**2, longest_side**2).each


def _encode_memory(model: Model, faces: xr.Dataset) -> float:
    """The bytes that encoding a block of faces takes, from NumPy's arrays for these few."""

    def encode(count: int) -> None:
        read_rows(encode_faces(model, select(faces, np.arange(count))), "feature")

    count = count_samples(faces)
    one = _traced_bytes(partial(encode, 1))
    several = _traced_bytes(partial(encode, count))
    return several + max(0, several - one) / max(1, count - 1) * BLOCK_PICTURES


def _compare_growth(comparator: Comparator, rows: Array) -> float:
    """The bytes that comparing two blocks of rows takes, for each byte of one block."""
    block = np.resize(rows, (_TRACED_ROWS, rows.shape[1]))
    return (
        _traced_bytes(lambda: comparator.compare(block, comparator.prepare(block))) / block.nbytes
    )


def _traced_bytes(call: Callable[[], object]) -> int:
    """The most memory that Python and NumPy allocate during a call."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        call()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _random_features(table: pd.DataFrame, share: float, place: Location) -> xr.Dataset:
    """Features of a share of these samples, by which most subjects can be told apart."""
    by_subject = np.argsort(table["subject"].to_numpy(), kind="stable")
    few = table.iloc[np.sort(by_subject[: math.ceil(share * len(table))])].reset_index(drop=True)
    codes, subjects = pd.factorize(few["subject"])
    seeds = pd.util.hash_array(np.asarray(subjects, object))
    centres = np.array([np.random.default_rng(seed).standard_normal(16) for seed in seeds])
    rows = centres[codes] + np.random.default_rng(len(few)).standard_normal((len(few), 16))
    array = xr.DataArray(rows.astype(np.float32), dims=("sample", "element"))
    return Embeddings.of(array, "pilot").features(np.arange(len(few)), few, place)
