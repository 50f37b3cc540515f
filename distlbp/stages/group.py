"""Group: sort unlabelled faces into people.

Two groups are joined while the mean score between their faces passes a threshold (average linkage).
Unlike joining any two faces that match, that does not let a chain of look-alikes merge everyone.
Average linkage needs all scores among its faces, so it runs on parts of the set: the faces' nearest
neighbours say which belong in one part.

Strangers look alike if both photos are poor in the same way. So a score between two poor faces
counts for no more than the threshold, and only a good face can bring them together.
"""

import math
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type, some_of
from distlbp.images.pictures import Pictures, is_zarr_group
from distlbp.images.quality import has_quality
from distlbp.images.quality_range import QualityRange
from distlbp.kernels.comparator import Comparator
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import Blocks, map_block_groups, thread_count
from distlbp.stages.arguments import PhotoOptions
from distlbp.stages.calibrate import (
    ModelCalibration,
    people_needed,
    stored_calibration,
    with_model_meshes,
)
from distlbp.stages.embeddings import as_features
from distlbp.stages.encode import encode_faces
from distlbp.stages.ingest import Source, as_faces
from distlbp.stages.matcher import Matcher
from distlbp.stages.model import Model
from distlbp.stages.neighbours import nearest_neighbours
from distlbp.stores.read import is_store, stored_kind
from distlbp.stores.rows import origin_of
from distlbp.stores.samples import (
    PathOrDataset,
    count_samples,
    failed_samples,
    load,
    read_rows,
    select,
    select_where,
    table_of,
    usable,
)
from distlbp.variables import HASH_COLUMNS, INSPECTION_COLUMNS, SEEN_COLUMNS

_HIGHEST_DEFAULT_FAR = 1e-3
_NEIGHBOURS = 16
#: The most faces whose scores with each other are held at once.
_MOST_PART_FACES = 2048
_MOST_TASK_BYTES = 2**27
#: So many faces of each stand for two large groups whose mean score is wanted.
_REPRESENTATIVES = 32
#: Groups at this FAR, by a normal distribution of the scores, tell who is a stranger to whom.
_STRANGER_FAR = 1e-3
#: A threshold is read off the strangers' scores only where so many lie above it.
_FEWEST_FALSE_ACCEPTS = 20
#: Between the quartiles of a normal distribution lie this many standard deviations.
_QUARTILE_RANGE = 1.349
_FEWEST_FACES_FOR_A_THRESHOLD = 10


def group(
    source: Source,
    model: PathOrDataset | None = None,
    *,
    far: float | None = None,
    threshold: float | None = None,
    where: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    assume_aligned: bool = False,
    skip_unreadable: bool = False,
) -> pd.DataFrame:
    """Sort photos, faces or features into people, without labels.

    Parameters
    ----------
    source : features, an array of embeddings, faces, a manifest, or a folder of any layout
    model : the model that encodes photos and faces
    far : the share of pairs of strangers that score above the threshold. By default it is one over
        the number of faces, and at most 0.001. The threshold comes from the model's calibration if
        that backs this rate, and otherwise from the set's own scores.
    threshold : instead of `far`, the mean score above which two groups are one person
    where : a rule that selects the faces
    detect, detector, assume_aligned : how photos are prepared, as for `verify`
    skip_unreadable : go on without images that cannot be used. They get no row.

    Returns
    -------
    A row for each face, with its `path`, its `group` (0 is the largest) and its metadata. `subject`
    names the group, so the table serves as a manifest; any earlier subject is in `given_subject`.
    ``attrs["threshold"]`` is the threshold.

    Examples
    --------
    >>> rows = xr.DataArray([[9, 1], [1, 9], [8, 1]], dims=("sample", "element"))
    >>> group(rows, threshold=0.9)["group"].tolist()
    [0, 1, 0]
    """
    _check_operating_point(far, threshold)
    opened = None if model is None else Model.open(model)
    options = PhotoOptions(detect, detector, assume_aligned)
    if _holds_features(source):
        features = select_where(as_features(source), where)  # type: ignore[arg-type]
        table = table_of(features)
        if opened is not None and opened.identity != features.attrs["model"]:
            raise DistlbpError("These features come from another model than `model`.")
    elif opened is None:
        raise DistlbpError("Photos and faces need a `model` to be grouped. Features need none.")
    else:
        features, table = _encode(source, opened, options, where, skip_unreadable)
    if failed := len(failed_samples(features)):
        log.info("%d images could not be used, and are in no group.", failed)

    # Each row is one face, whatever its metadata says of templates.
    features = features.drop_vars("template", errors="ignore")
    comparator = Matcher.of(features, features).comparator
    calibration = None if opened is None else stored_calibration(opened)
    is_poor, calibration = _find_poor_faces(table_of(features), calibration)
    if threshold is None:
        rate = far or min(_HIGHEST_DEFAULT_FAR, 1 / count_samples(features))
        has_enough_good = np.count_nonzero(~is_poor) >= _FEWEST_FACES_FOR_A_THRESHOLD
        sample = select(features, ~is_poor) if has_enough_good else features
        threshold = _threshold_at(rate, sample, comparator, calibration)
    groups = _number_by_size(cluster(features, comparator, threshold, is_poor))
    return _as_manifest(table, groups, threshold)


def _check_operating_point(far: Any, threshold: Any) -> None:
    check_type("far", far, Real | None, "a rate, such as 0.001")
    check_type("threshold", threshold, Real | None, "a score")
    if far is not None and threshold is not None:
        raise DistlbpError("Give either `far` or `threshold`.")
    if far is not None and not 0 < far < 1:
        raise DistlbpError(f"`far` must be a rate between 0 and 1, such as 0.001; got {far}.")
    if threshold is not None and not math.isfinite(threshold):
        raise DistlbpError(f"`threshold` must be a finite score; got {threshold}.")


def _holds_features(source: Any) -> bool:
    if isinstance(source, xr.Dataset):
        return "feature" in source
    if isinstance(source, xr.DataArray | np.ndarray):
        return source.ndim == 2
    if isinstance(source, pd.DataFrame):
        return False
    location = Location.of(source)
    return is_store(location) and stored_kind(location) == "features"


def _encode(
    source: Source, model: Model, options: PhotoOptions, where: str | None, skip_unreadable: bool
) -> tuple[xr.Dataset, pd.DataFrame]:
    """The features, in memory, and their faces' table, which says where any photos lie."""
    photos = _list_photos(source)
    detects = photos is not None and options.detector_for(model, photos) is not None
    faces = as_faces(
        source if photos is None else photos,
        detect=detects,
        detector=options.detector,
        skip_unreadable=skip_unreadable,
        colour=model.colour,
        require_subject=False,
        hashes_colour=False,
    )
    if photos is None and not options.assume_aligned:
        model.check_alignment(faces.attrs["alignment"])
    faces = select_where(usable(select_where(faces, where)), None)
    table = table_of(faces) if photos is None else photos.iloc[faces["row"].to_numpy()]
    return load(encode_faces(model, with_model_meshes(model, faces)), "feature"), table


def _list_photos(source: Source) -> pd.DataFrame | None:
    """The table of a folder or a manifest, which need name no subjects. None for other sources."""
    if isinstance(source, xr.Dataset | xr.DataArray):
        return None
    if not isinstance(source, pd.DataFrame):
        location = Location.of(source)
        if is_store(location) or is_zarr_group(location):
            return None
    return Pictures.of(source, require_subject=False).table


def _find_poor_faces(
    table: pd.DataFrame, calibration: ModelCalibration | None
) -> tuple[Array, ModelCalibration | None]:
    """Whether each face is poor, and the calibration if it holds for most of the faces.

    If most faces are poor, as from one bad camera, they are the standard for this set.
    """
    if not has_quality(table):
        return np.zeros(len(table), bool), calibration
    if calibration is not None:
        is_poor = ~calibration.quality.contains(table)
        if is_poor.mean() > 0.5:
            calibration = None
    if calibration is None:
        is_ordinary = QualityRange.lenient().contains(table)
        majority = is_ordinary if is_ordinary.mean() >= 0.5 else ~is_ordinary
        alignment = "eyes" if "eye1_x" in table else "none"
        is_poor = ~QualityRange.of(table[majority], alignment).contains(table)
    if is_poor.any():
        log.info(
            "%d faces are poor, and join a group only through its better faces: %s.",
            is_poor.sum(),
            some_of(table["path"][is_poor]),
        )
    return is_poor, calibration


def _threshold_at(
    far: float, features: xr.Dataset, comparator: Comparator, calibration: ModelCalibration | None
) -> float:
    threshold = None
    if calibration is not None and calibration.people >= people_needed(far):
        threshold = calibration.scale.threshold_at(far)
    origin = "the model's calibration"
    if threshold is None:
        threshold = estimate_threshold(features, comparator, far)
        origin = "these faces' own scores, taking most pairs for two people"
    log.info("The threshold for a FAR of %.2g is %.6g, by %s.", far, threshold, origin)
    return threshold


def estimate_threshold(features: xr.Dataset, comparator: Comparator, far: float) -> float:
    """The score that this share of the pairs of strangers passes, estimated without labels.

    A sample of the faces is grouped roughly, and pairs from two groups count as strangers.
    """
    count = count_samples(features)
    if count < _FEWEST_FACES_FOR_A_THRESHOLD:
        raise DistlbpError(
            f"{count} faces are too few to show how strangers score. Give a `threshold`, or a "
            "calibrated `model`."
        )
    sample = np.sort(np.random.default_rng(0).permutation(count)[:_MOST_PART_FACES])
    scores = _all_scores(read_rows(features, "feature", sample), comparator)
    is_pair = np.triu(np.ones(scores.shape, bool), 1)
    lower, median, upper = np.quantile(scores[is_pair], [0.25, 0.5, 0.75])
    deviation = (upper - lower) / _QUARTILE_RANGE
    rough = _average_linkage(scores, median + _deviations_above(_STRANGER_FAR) * deviation)
    strangers = scores[is_pair & (rough[:, None] != rough)]
    if not len(strangers):
        raise DistlbpError("These faces all score alike. Give a `threshold`.")
    # Beyond the rate that these pairs can show, the tail is taken as that of a normal distribution.
    shown = max(far, min(0.5, _FEWEST_FALSE_ACCEPTS / len(strangers)))
    beyond = (_deviations_above(far) - _deviations_above(shown)) * strangers.std(dtype=np.float64)
    return float(np.quantile(strangers, 1 - shown) + beyond)


def _deviations_above(rate: float) -> float:
    """How far above its mean a normal distribution leaves this share."""
    return -NormalDist().inv_cdf(rate)


def cluster(
    features: xr.Dataset, comparator: Comparator, threshold: float, is_poor: Array
) -> Array:
    """A number for each sample, equal within a group."""
    neighbours, scores = nearest_neighbours(features, _NEIGHBOURS, threshold)
    neighbours[is_poor[:, None] & is_poor[neighbours]] = -1
    parts = _divide(neighbours, scores)
    groups = np.arange(count_samples(features))
    if not parts:
        return groups

    origin = origin_of(features["feature"])
    faces = sum(map(len, parts))
    task_faces = min(_MOST_TASK_BYTES // origin.layout.row_bytes, faces // thread_count())
    # A task reads the rows of several parts at once, since they lie all over the store.
    tasks = _pack(parts, max(task_faces, _MOST_PART_FACES))
    order = np.concatenate(parts)
    rows = origin.select(order).lazy(tuple(sum(map(len, task)) for task in tasks))
    poor = [[is_poor[part] for part in task] for task in tasks]
    blocks = [[(number, 0)] for number in range(len(tasks))]
    found = map_block_groups("group", rows, blocks, _cluster_parts, poor, comparator, threshold)
    for part, labels in zip(parts, (each for task in found for each in task), strict=True):
        _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
        groups[part] = part[firsts][places]  # A group goes by the position of one of its faces.
    return _join_large_groups(features, groups, comparator, threshold, is_poor)


def _divide(neighbours: Array, scores: Array) -> list[Array]:
    """Divide the faces that have neighbours into parts, cutting the weakest links where needed."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    count = len(neighbours)
    faces, places = np.nonzero(neighbours >= 0)
    ranks = np.argsort(np.argsort(-scores[faces, places], kind="stable")) + 1.0
    links = coo_array((ranks, (faces, neighbours[faces, places])), shape=(count, count))
    tree = minimum_spanning_tree(links).tocoo()
    sets = DisjointSet(range(count))
    strongest_first = np.argsort(tree.data)
    for one, other in np.column_stack(tree.coords)[strongest_first].tolist():
        if sets.subset_size(one) + sets.subset_size(other) <= _MOST_PART_FACES:
            sets.merge(one, other)
    linked = sorted((sorted(each) for each in sets.subsets() if len(each) > 1), key=min)
    # Small sets share a part, which spares the cost of many small calls.
    return [np.concatenate(part) for part in _pack(linked, _MOST_PART_FACES // 8)]


def _pack(items: list[Any], most: int) -> list[list[Any]]:
    """Consecutive items in runs whose lengths add up to at most `most`, or of one item."""
    runs: list[list[Any]] = []
    room = 0
    for item in items:
        if len(item) > room:
            runs.append([])
            room = most
        runs[-1].append(item)
        room -= len(item)
    return runs


def _cluster_parts(
    number: int, blocks: Blocks, poor: list[list[Array]], comparator: Comparator, threshold: float
) -> list[Array]:
    """The labels in each part of one task. `poor` marks the poor faces of every task's parts."""
    _, rows = next(blocks)
    cuts = np.cumsum([len(is_poor) for is_poor in poor[number]])[:-1]
    # In float32, the threshold itself may be rounded up.
    most_for_poor = np.nextafter(np.float32(threshold), -np.inf)
    labels = []
    for part, is_poor in zip(np.split(rows, cuts), poor[number], strict=True):
        scores = _all_scores(part, comparator)
        both_poor = np.ix_(is_poor, is_poor)
        scores[both_poor] = np.minimum(scores[both_poor], most_for_poor)
        labels.append(_average_linkage(scores, threshold))
    return labels


def _all_scores(rows: Array, comparator: Comparator) -> Array:
    scores = comparator.compare(rows, comparator.prepare(rows))
    return scores if comparator.is_symmetric else (scores + scores.T) / 2


def _average_linkage(scores: Array, threshold: float) -> Array:
    """A label for each row of a symmetric matrix. Groups join while their mean score is higher."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    pairs = squareform(scores, checks=False).astype(np.float64)
    highest = max(pairs.max(), threshold)
    tree = linkage(highest - pairs, "average")
    return np.asarray(fcluster(tree, np.nextafter(highest - threshold, -np.inf), "distance"))


def _join_large_groups(
    features: xr.Dataset, groups: Array, comparator: Comparator, threshold: float, is_poor: Array
) -> Array:
    """Join the groups of one person who was divided between parts.

    That befalls a person with more faces than a part holds, or with bursts of nearly equal photos
    that fill each other's lists of neighbours. Either way, the groups are large.
    """
    from scipy.cluster.hierarchy import DisjointSet

    members = [each for each in _members(groups) if len(each) > _NEIGHBOURS]
    if len(members) < 2:
        return groups
    rng = np.random.default_rng(0)
    samples = [rng.permutation(each[~is_poor[each]])[:_REPRESENTATIVES] for each in members]
    leaders = select(features, np.array([sample[0] for sample in samples]))
    candidates, _ = nearest_neighbours(leaders, _NEIGHBOURS, threshold)
    pairs = {(min(a, b), max(a, b)) for a, row in enumerate(candidates.tolist()) for b in row}
    pairs = {pair for pair in pairs if pair[0] >= 0}
    if not pairs:
        return groups

    involved = sorted({each for pair in pairs for each in pair})
    rows = read_rows(features, "feature", np.concatenate([samples[k] for k in involved]))
    cuts = np.cumsum([len(samples[k]) for k in involved])[:-1]
    rows_of = dict(zip(involved, np.split(rows, cuts), strict=True))
    sets = DisjointSet(involved)
    for one, other in sorted(pairs):
        # A set is judged by the group that stands for it, so that no chain can grow.
        first, second = sets[one], sets[other]
        scores = comparator.compare(rows_of[first], comparator.prepare(rows_of[second]))
        if scores.mean(dtype=np.float64) > threshold:
            sets.merge(first, second)
    joined = groups.copy()
    for number in involved:
        joined[members[number]] = groups[members[sets[number]][0]]
    return joined


def _members(groups: Array) -> list[Array]:
    """The positions of each group's samples."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def _number_by_size(groups: Array) -> Array:
    """Number the groups from 0: the largest first, and equal ones by their first samples."""
    codes = pd.factorize(groups)[0]
    order = np.argsort(-np.bincount(codes), kind="stable")
    return np.asarray(np.argsort(order)[codes])


def _as_manifest(table: pd.DataFrame, groups: Array, threshold: float) -> pd.DataFrame:
    own_columns = ["digest", "original", "group", *INSPECTION_COLUMNS, *HASH_COLUMNS, *SEEN_COLUMNS]
    table = table.reset_index(drop=True).drop(columns=own_columns, errors="ignore")
    given = table.pop("subject") if "subject" in table else None
    paths = table.pop("path") if "path" in table else "sample " + table.index.astype(str)
    names = "group-" + pd.Series(groups).astype(str)
    manifest = pd.DataFrame({"path": paths, "group": groups, "subject": names})
    if given is not None and (given != "").any():
        manifest["given_subject"] = given
    manifest = manifest.join(table.drop(columns="given_subject", errors="ignore"))
    manifest.attrs["threshold"] = float(threshold)
    return manifest
