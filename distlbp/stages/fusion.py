"""Fusion: a weighted sum of several contenders' scores, with weights from held-out subjects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import fit_logistic
from distlbp.evaluation.samples import Samples as Labels
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.counting import GENUINE, IMPOSTOR
from distlbp.kernels.fused import Fused, joined
from distlbp.locations import PathLike
from distlbp.runtime.tasks import task_name
from distlbp.stages.calibrate import calibrate_on, unseen_faces
from distlbp.stages.held_out import held_features, spread_sample
from distlbp.stages.model import FusedModel, Model
from distlbp.stages.precision import suited
from distlbp.stores.building import building
from distlbp.stores.features import Features, feature_layout, with_comparator
from distlbp.stores.samples import Samples, Stored, sample_dataset
from distlbp.variables import SEEN_COLUMNS

#: The faces whose pairs set the weights: in all, and of one subject.
MOST_FACES, MOST_EACH = 1500, 32
#: Verification is judged at low false accept rates, where the regression so puts its effort.
_PRIOR = 0.01
#: So many of the highest impostors count singly, and as many stand for all the others.
_IMPOSTORS = 20_000


def fuse(
    models: "Sequence[Stored | Model]",
    faces: "Stored | Samples",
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
    if isinstance(models, str | xr.Dataset) or len(models) < 2:
        raise DistlbpError("A fusion takes a list of two or more models.")
    members = [Model.open(each) for each in models]
    unseen = unseen_faces(members, faces, where, assume_aligned)
    some = unseen.take(spread_sample(unseen.table["subject"], MOST_FACES, MOST_EACH))
    held = [held_features(member, some) for member in members]
    names = [member.method.name for member in members]
    model = fused_model(members, Weights.of(held, held), names, unseen.attrs["alignment"], fused)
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
        held: Sequence[Features],
        used: Sequence[Features],
        stand_ins: Sequence[Features] | None = None,
    ) -> "Weights":
        """Learn by logistic regression, in which no member may count against itself.

        Parameters
        ----------
        held : each member's features of the same held-out faces
        used : any features of the members as they will be used
        stand_ins : if `held` are of models trained without those faces, their features of the
            faces in `used`. The two models' impostor scores there carry a weight over.
        """
        genuine, impostor = (
            np.column_stack(side) for side in zip(*map(_scores, held), strict=True)
        )
        if not (len(genuine) and len(impostor)):
            raise DistlbpError("A fusion's weights need held-out genuine and impostor pairs.")
        spreads = np.array([_spread(column) for column in impostor.T])
        shares = _shares(genuine / spreads, impostor / spreads)
        for member, stand_in in enumerate(stand_ins or ()):
            spreads[member] *= _spread(_scores(used[member])[1]) / _spread(_scores(stand_in)[1])
        weights = [float(f"{weight:.4g}") for weight in shares / spreads]
        examples = [each.samples.array.take(each.samples.rows[:1]) for each in used]
        return cls(shares.tolist(), Fused.of(list(map(_comparator, used)), weights, examples))

    def identity(self, members: Sequence[str]) -> str:
        """From the members' identities: equal for fusions whose features may be compared."""
        stored = with_comparator(xr.Dataset(), self.comparator)
        return fingerprint(list(members), {k: v.to_numpy() for k, v in stored.variables.items()})


def fused_model(
    members: Sequence[Model], weights: Weights, names: list[str], alignment: str, place: PathLike
) -> Model:
    identity = weights.identity([member.identity for member in members])
    parameters = {"members": names, "shares": weights.shares}
    dataset = with_comparator(FusedModel.packed(members), weights.comparator)
    dataset.attrs |= {"parameters": parameters, "alignment": alignment, "identity": identity}
    stamp = fingerprint(dataset.attrs)
    with building(place, "model", stamp) as build:
        return Model.of(build.publish(dataset))


def fused_features(members: Sequence[Features], weights: Weights, place: PathLike) -> Features:
    """Join the members' stored features of the same faces."""
    import dask.array as da

    sets = [each.samples for each in members]
    model = weights.identity([each.attrs["model"] for each in sets])
    stamp = fingerprint(model, [[each.attrs["fingerprint"], each.rows] for each in sets])
    width = sum(each.array.layout.row_bytes for each in sets)
    seen = {
        name: np.any(marks, axis=0)
        for name in SEEN_COLUMNS
        if (marks := [each.table[name] for each in sets if name in each.table])
    }
    with building(place, "features", stamp, feature_layout(len(sets[0]), width, np.uint8)) as build:
        height = build.writer.array.layout.chunks[0]
        lazy = [each.array.lazy_rows(each.rows, height) for each in sets]
        meta, chunks = np.empty((0, 0), np.uint8), (lazy[0].chunks[0], width)
        rows = da.map_blocks(joined, *lazy, chunks=chunks, meta=meta, name=task_name("fuse"))
        build.fill_from("fuse", rows)
        small = sample_dataset(sets[0].table.assign(**seen), method="fusion", model=model)
        return Features.of(build.publish(with_comparator(small, weights.comparator)))


def _comparator(features: Features) -> Comparator:
    return suited(features.comparator, [features.samples.array])


def _scores(features: Features) -> tuple[Array, Array]:
    """The genuine and the impostor scores of a few thousand images."""
    samples, comparator = features.samples, _comparator(features)
    rows, every = samples.array.take(samples.rows), slice(0, len(samples))
    scores = comparator.compare(rows, comparator.prepare(rows))
    labels = np.triu(Labels.of(samples.table, samples.table).labels(every, every))
    return scores[labels == GENUINE], scores[labels == IMPOSTOR]


def _spread(scores: Array) -> float:
    return float(scores.std(dtype=np.float64)) or 1.0


def _shares(genuine: Array, impostor: Array) -> Array:
    """In hundredths, so that they do not depend on the processor."""
    order = np.argsort(-impostor.sum(axis=1), kind="stable")
    step = max(1, len(order) // _IMPOSTORS)
    highest, others = order[:_IMPOSTORS], order[_IMPOSTORS::step]
    scores = np.concatenate([genuine, impostor[highest], impostor[others]])
    counts = np.repeat([0, 1, step], [len(genuine), len(highest), len(others)])
    kept, weights = np.ones(scores.shape[1], bool), np.zeros(scores.shape[1])
    while True:
        weights[kept] = fit_logistic(scores[:, kept], counts == 0, counts, _PRIOR)[:-1]
        if kept.sum() == 1 or weights[kept].min() > 0:
            break
        kept[np.flatnonzero(kept)[weights[kept].argmin()]] = False
    weights = np.abs(weights) * kept if weights[kept].any() else kept / kept.sum()
    return np.asarray(np.diff(np.rint(100 * weights.cumsum() / weights.sum()), prepend=0) / 100)
