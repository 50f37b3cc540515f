"""From a source to audited faces and a protocol, refusing what would fail or mislead later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import check_groups, check_masks
from distlbp.experiment import protocols
from distlbp.experiment.contenders import Contender, Imported
from distlbp.experiment.protocols import Fold, Protocol
from distlbp.experiment.settings import Experiment, path_of
from distlbp.formats.cas_peal import read_cas_peal
from distlbp.formats.distribution import Distribution
from distlbp.formats.feret import read_feret
from distlbp.formats.frgc import read_frgc
from distlbp.formats.lfw_pairs import read_pairs
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stages.audit import FINDINGS, audit_table, overlap
from distlbp.stages.copies import stored_crops
from distlbp.stages.embeddings import require_listed_order
from distlbp.stages.evaluate import select_pairs
from distlbp.stages.ingest import Source, ingest, stored_faces
from distlbp.stages.templates import Templates
from distlbp.stores.faces import INSPECTION_COLUMNS, failures, usable
from distlbp.stores.runs import FACES
from distlbp.stores.samples import Samples

_DISTRIBUTIONS: dict[str, Callable[[Location], Distribution]] = {
    "frgc-1": partial(read_frgc, experiment=1),
    "frgc-2": partial(read_frgc, experiment=2),
    "frgc-4": partial(read_frgc, experiment=4),
    "feret": read_feret,
    "cas-peal": read_cas_peal,
}
_SYNTHETIC = "These faces are synthetic: the figures say nothing about real people."
_SEEDS = "The figures are means over the seeds {}. Sizes and notes are those of seed {}."
_UNCROPPED = (
    "These photos seem uncropped, so the figures compare whole scenes and say little about faces. "
    "Pass --detect, or give the eyes or a box in a manifest."
)


@dataclass(frozen=True)
class Prepared:
    """The audited faces, and their protocol under one seed."""

    experiment: Experiment
    seed: int
    faces: Samples
    protocol: Protocol
    skipped: list[dict[str, Any]]
    findings: dict[str, list[dict[str, Any]]]

    @property
    def masks(self) -> dict[str, str]:
        return self.protocol.masks | (self.experiment.masks or {})

    def tables(self, fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The samples that will be the rows and the columns of a fold's scores."""
        table = self.faces.table.drop(columns=INSPECTION_COLUMNS)
        query, target = (
            table.iloc[rows].reset_index(drop=True) for rows in (fold.query, fold.target)
        )
        if fold.pairs is not None:
            return query, target
        return Templates.of(query).sample_table(query), Templates.of(target).sample_table(target)

    def description(self) -> dict[str, Any]:
        """The protocol, for the results."""
        subjects = self.faces.table["subject"]

        def size(rows: Array | slice) -> dict[str, int]:
            return {"images": len(subjects.iloc[rows]), "subjects": subjects.iloc[rows].nunique()}

        folds = [
            {"train": size(fold.train), "query": size(fold.query), "target": size(fold.target)}
            for fold in self.protocol.folds
        ]
        facts = {"folds": folds, "masks": self.masks, "notes": list(self.protocol.notes)}
        return {"name": self.protocol.name, **size(slice(None)), **facts}


def prepare(
    source: Source, out: Location, experiment: Experiment, contenders: list[Contender]
) -> list[Prepared]:
    """Ingest and audit once, and lay out the folds of each seed."""
    read_lists = _DISTRIBUTIONS.get(experiment.protocol_name)
    if read_lists and not (root := path_of(source)):
        raise DistlbpError(f"The protocol {experiment.protocol} takes the data set's root folder.")
    lists = read_lists(root) if read_lists and root else None
    every = _faces(lists.table if lists else source, out / FACES, experiment)
    faces, findings = (
        _chosen(usable(every), experiment),
        audit_table(every.table, stored_crops(every)),
    )
    uses_pixels = not all(isinstance(each, Imported) for each in contenders)
    seeds = list(dict.fromkeys(experiment.seed))
    notes = [
        *[_SYNTHETIC] * (set(faces.table.get("synthetic", ())) == {"yes"}),
        *[_UNCROPPED] * (bool(findings["uncropped"]) and uses_pixels),
        *[_SEEDS.format(some_of(seeds, 20), seeds[0])] * (len(seeds) > 1),
    ]
    trials = []
    for seed in seeds:
        protocol = _protocol(every, faces, lists, experiment, seed)
        # Overlap is by the folds, not by `split`.
        protocol, shared = _without_overlap(protocol, experiment.allow_overlap)
        protocol = replace(protocol, notes=(*notes, *protocol.notes))
        chosen = replace(faces, table=protocol.table)
        trials.append(
            Prepared(experiment, seed, chosen, protocol, failures(every.table), findings | shared)
        )
    _check(trials, contenders)
    for note in trials[0].protocol.notes:
        log.info("%s", note)
    if counts := [
        f"{FINDINGS[k]}: {len(found):,}" for k, found in trials[0].findings.items() if found
    ]:
        log.info("The audit found %s. The report lists them.", "; ".join(counts))
    return trials


def _faces(source: Source, place: Location, experiment: Experiment) -> Samples:
    faces = stored_faces(source)
    if faces is None:
        if experiment.embeddings and (path := path_of(source)):
            require_listed_order(path)
        names = "pattern", "detect", "detector", "skip_unreadable", "noise"
        options = {name: getattr(experiment, name) for name in names}
        return Samples.open(ingest(source, place, seed=experiment.seed[0], **options), "faces")
    if experiment.noise or experiment.pattern:
        raise DistlbpError(
            f"{faces.location} is ingested already. Give `noise` and `pattern` to ingest."
        )
    if (experiment.detect or experiment.detector) and faces.attrs["alignment"] != "detected":
        raise DistlbpError(
            f"{faces.location} was ingested without `detect`. Give the photos instead."
        )
    return faces


def _chosen(faces: Samples, experiment: Experiment) -> Samples:
    faces = faces.where(experiment.where)
    sizes = faces.table.groupby("subject")["path"].transform("size").to_numpy()
    if sizes.max() < experiment.min_images:
        raise DistlbpError(
            f"No subject has {experiment.min_images} images; the most is {sizes.max()}."
        )
    return faces.take(sizes >= experiment.min_images)


def _protocol(
    every: Samples, faces: Samples, lists: Distribution | None, experiment: Experiment, seed: int
) -> Protocol:
    name = experiment.protocol_name
    if lists:
        return protocols.distribution_protocol(name, faces.table, faces.rows, lists)
    if name == "kfold":
        return protocols.kfold_protocol(faces.table, experiment.folds, seed)
    if name == "holdout":
        return protocols.holdout_protocol(faces.table, seed)
    if experiment.pairs is None:
        split = protocols.split_protocol(faces.table, seed)
        size = experiment.template_size
        return protocols.with_templates(split, size) if size > 1 else split
    listed = read_pairs(experiment.pairs, every.table)
    for side in ("query", "target"):
        listed[side] = pd.Index(faces.rows).get_indexer(pd.Index(listed[side]))
    kept = listed[(listed["query"] >= 0) & (listed["target"] >= 0)]
    if kept.empty:
        raise DistlbpError(f"Every pair of {experiment.pairs} has an image that cannot be used.")
    protocol = protocols.pairs_protocol(faces.table, kept, seed)
    note = f"{len(listed) - len(kept):,} pairs are left out, as an image of theirs cannot be used."
    return replace(protocol, notes=(note, *protocol.notes)) if len(kept) < len(listed) else protocol


def _without_overlap(
    protocol: Protocol, allowed: bool
) -> tuple[Protocol, dict[str, list[dict[str, Any]]]]:
    """Refuse shared subjects, and keep test images out of training."""
    table, folds = protocol.table, []
    found: dict[str, dict[str, dict[str, Any]]] = {"shared_subjects": {}, "shared_images": {}}
    for fold in protocol.folds:
        tested = fold.query if protocol.searches_training else fold.tested
        training, test = table.iloc[fold.train], table.iloc[tested]
        shared = overlap(training, test)
        if shared["shared_subjects"] and not (protocol.shares_subjects or allowed):
            names = sorted(set(training["subject"]) & set(test["subject"]))
            raise DistlbpError(
                f"{len(names):,} subjects are in both training and test ({some_of(names)}), so the "
                "figures would be too good. Give each subject one split, or pass `allow_overlap`."
            )
        for kind in () if protocol.searches_training else found:
            found[kind] |= {entry["paths"][0]: entry for entry in shared[kind]}
        is_copy = training["original"].isin(test["original"]).to_numpy()
        folds.append(fold if protocol.shares_images else replace(fold, train=fold.train[~is_copy]))
    notes = protocol.notes
    if found["shared_images"] and not protocol.shares_images:
        paths = some_of(found["shared_images"])
        notes += (f"Training leaves out the images that duplicate a test image: {paths}.",)
    if found["shared_subjects"] and not protocol.shares_subjects:
        notes += (f"{len(found['shared_subjects']):,} test subjects are in training too.",)
    findings = {kind: list(entries.values()) for kind, entries in found.items()}
    return replace(protocol, folds=folds, notes=notes), findings


def _check(trials: list[Prepared], contenders: list[Contender]) -> None:
    """A slip should not come to light after an hour of training."""
    first, folds = trials[0], [fold for trial in trials for fold in trial.protocol.folds]
    if clashing := set(first.protocol.masks) & set(first.experiment.masks or ()):
        raise DistlbpError(f"The protocol has its own mask {some_of(clashing)}. Use another name.")
    query, target = first.tables(folds[0])
    check_groups(first.experiment.by, query, target)
    if folds[0].pairs is None:
        check_masks(first.masks, query, target)
    else:
        for rule in first.masks.values():
            select_pairs(rule, query, target)
    tested = first.faces.take(np.unique(np.concatenate([fold.tested for fold in folds])))
    for contender in contenders:
        contender.check(tested, first.experiment)
    learning = [each.label for each in contenders if each.learns]
    if learning and not min(len(fold.train) for fold in folds):
        raise DistlbpError(
            f"No face is left to train {some_of(learning)} on. Give some subjects the split "
            "`train`, or use a method that learns nothing, such as lbp-chi2."
        )
