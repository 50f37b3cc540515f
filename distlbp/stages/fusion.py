"""Fusion: a weighted sum of several contenders' scores, with weights from held-out subjects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import fit_logistic
from distlbp.evaluation.labels import CellLabels as Labels
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator, Fused, join_rows
from distlbp.kernels.counting import GENUINE, IMPOSTOR
from distlbp.locations import PathLike
from distlbp.runtime.tasks import map_rows
from distlbp.stages.calibrate import calibrate_on, spread_sample, unseen_faces
from distlbp.stages.encode import encode_faces
from distlbp.stages.ingest import Source
from distlbp.stages.model import FusedModel, Model
from distlbp.stages.precision import choose_precision
from distlbp.stores.features import (
    feature_layout,
    stored_comparator,
    with_comparator,
    with_fingerprint,
)
from distlbp.stores.rows import origin_of
from distlbp.stores.samples import (
    PathOrDataset,
    failed_attrs,
    load,
    read_rows,
    sample_dataset,
    select,
    table_of,
    with_array,
)
from distlbp.stores.write import building, write_store
from distlbp.variables import SEEN_COLUMNS

#: The faces whose pairs set the weights: in all, and of one subject.
MOST_FACES = 1500
MOST_EACH = 32
#: Verification is judged at low false accept rates, where the regression so puts its effort.
_PRIOR = 0.01
#: So many of the highest impostors count singly, and as many stand for all the others.
_IMPOSTORS = 20_000


def fuse(
    models: Sequence[PathOrDataset | Model],
    faces: Source,
    fused: PathLike,
    *,
    where: str | None = None,
    assume_aligned: bool = False,
) -> xr.Dataset:
    """Write a calibrated model whose score is a weighted sum of these models' scores.

    Parameters
    ----------
    models : two or more model stores, which are copied into the new one
    faces, where, assume_aligned : the faces that set the weights, as for `calibrate`
    fused : where to write the model

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=6, images=3)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> two = [distlbp.train(faces, tmp_path / g, "lbp-chi2", {"grid": g}) for g in ("2x2", "4x4")]
    >>> sum(fuse(two, faces, tmp_path / "both.zarr").attrs["parameters"]["shares"])
    1.0
    """
    if isinstance(models, str) or not isinstance(models, Sequence) or len(models) < 2:
        raise DistlbpError("A fusion takes a list of two or more models.")
    members = [Model.open(each) for each in models]
    unseen = unseen_faces(members, faces, where, assume_aligned)
    some = select(unseen, spread_sample(table_of(unseen)["subject"], MOST_FACES, MOST_EACH))
    features = [load(encode_faces(member, some), "feature") for member in members]
    names = [member.method.name for member in members]
    weights = Weights.of(features, features)
    model = fused_model(members, weights, names, unseen.attrs["alignment"], fused)
    calibrate_on(model, unseen)
    return model.dataset


@dataclass(frozen=True)
class Weights:
    """`shares` are the weights on the members' z-scores. They add up to 1."""

    shares: list[float]
    comparator: Fused

    @classmethod
    def of(
        cls,
        held_out: Sequence[xr.Dataset],
        used: Sequence[xr.Dataset],
        stand_ins: Sequence[xr.Dataset] | None = None,
    ) -> "Weights":
        """Learn by logistic regression, in which no member may count against itself.

        Parameters
        ----------
        held_out : each member's features of the same held-out faces
        used : any features of the members as they will be used
        stand_ins : if `held_out` are of models trained without those faces, their features of the
            faces in `used`. The two models' impostor scores there carry a weight over.
        """
        scores = [_genuine_and_impostor_scores(features) for features in held_out]
        genuine = np.column_stack([each for each, _ in scores])
        impostor = np.column_stack([each for _, each in scores])
        if not (len(genuine) and len(impostor)):
            raise DistlbpError("A fusion's weights need held-out genuine and impostor pairs.")
        spreads = np.array([_spread(column) for column in impostor.T])
        shares = _shares(genuine / spreads, impostor / spreads)
        for member, stand_in in enumerate(stand_ins or ()):
            spreads[member] *= _impostor_spread(used[member]) / _impostor_spread(stand_in)
        weights = [float(f"{weight:.4g}") for weight in shares / spreads]
        examples = [read_rows(features, "feature", slice(1)) for features in used]
        return cls(shares.tolist(), Fused.of(list(map(_comparator, used)), weights, examples))

    def identity(self, members: Sequence[str]) -> str:
        """From the members' identities: equal for fusions whose features may be compared."""
        stored = with_comparator(xr.Dataset(), self.comparator)
        return fingerprint(list(members), {k: v.to_numpy() for k, v in stored.variables.items()})


def fused_model(
    members: Sequence[Model], weights: Weights, names: list[str], alignment: str, place: PathLike
) -> Model:
    """Write a model store that holds the members, and a comparator that sums their scores."""
    identity = weights.identity([member.identity for member in members])
    parameters = {"members": names, "shares": weights.shares}
    dataset = with_comparator(FusedModel.packed(members), weights.comparator)
    dataset.attrs |= {"parameters": parameters, "alignment": alignment, "identity": identity}
    with building(place, "model", fingerprint(dataset.attrs)) as build:
        return Model.of(build.publish(dataset))


def fused_features(
    members: Sequence[xr.Dataset], weights: Weights, path: PathLike | None = None
) -> xr.Dataset:
    """Join the members' features of the same faces: lazily, or into a store at `path`."""
    origins = [origin_of(with_fingerprint(features)["feature"]) for features in members]
    width = sum(origin.layout.row_bytes for origin in origins)
    layout = feature_layout(len(origins[0].rows), width, np.uint8)
    inputs = [origin.lazy(layout.chunks[0]) for origin in origins]
    rows = map_rows("fuse", join_rows, np.empty((0, width), np.uint8), *inputs)

    table = table_of(members[0])
    for name in SEEN_COLUMNS:
        marks = [features[name].to_numpy() for features in members if name in features]
        if marks:
            table[name] = np.any(marks, axis=0)
    model = weights.identity([features.attrs["model"] for features in members])
    dataset = sample_dataset(
        table, kind="features", method="fusion", model=model, **failed_attrs(members[0])
    )
    dataset = with_comparator(dataset, weights.comparator)
    identity = fingerprint(model, [[origin.fingerprint, origin.rows] for origin in origins])
    dataset = with_array(dataset, "feature", layout.dims, rows, identity)
    return dataset if path is None else write_store(dataset, path, "fuse").to_dataset()


def _comparator(features: xr.Dataset) -> Comparator:
    return choose_precision(stored_comparator(features), [origin_of(features["feature"])])


def _genuine_and_impostor_scores(features: xr.Dataset) -> tuple[Array, Array]:
    """Of all pairs among a few thousand images at most."""
    comparator = _comparator(features)
    rows = read_rows(features, "feature")
    scores = comparator.compare(rows, comparator.prepare(rows))
    table = table_of(features)
    every = slice(0, len(table))
    labels = np.triu(Labels.of(table, table).labels(every, every))
    return scores[labels == GENUINE], scores[labels == IMPOSTOR]


def _impostor_spread(features: xr.Dataset) -> float:
    return _spread(_genuine_and_impostor_scores(features)[1])


def _spread(scores: Array) -> float:
    return float(scores.std(dtype=np.float64)) or 1.0


def _shares(genuine: Array, impostor: Array) -> Array:
    """The members' weights, from z-scores (pairs, members). None is negative, and they sum to 1.

    They are rounded to hundredths, so that they do not depend on the processor.
    """
    order = np.argsort(-impostor.sum(axis=1), kind="stable")
    step = max(1, len(order) // _IMPOSTORS)
    highest = order[:_IMPOSTORS]
    others = order[_IMPOSTORS::step]
    scores = np.concatenate([genuine, impostor[highest], impostor[others]])
    counts = np.repeat([0, 1, step], [len(genuine), len(highest), len(others)])
    kept = np.ones(scores.shape[1], bool)
    weights = np.zeros(scores.shape[1])
    while True:  # Drop the member with the most negative weight, until none is left with one.
        weights[kept] = fit_logistic(scores[:, kept], counts == 0, counts, _PRIOR)[:-1]
        if kept.sum() == 1 or weights[kept].min() > 0:
            break
        kept[np.flatnonzero(kept)[weights[kept].argmin()]] = False
    weights = np.abs(weights) * kept if weights[kept].any() else kept / kept.sum()
    return np.asarray(np.diff(np.rint(100 * weights.cumsum() / weights.sum()), prepend=0) / 100)
