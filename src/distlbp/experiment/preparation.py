"""From a source to audited faces and a protocol, refusing what would fail or mislead later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import check_groups, check_masks
from distlbp.experiment import protocols
from distlbp.experiment.protocols import Fold, Protocol
from distlbp.experiment.settings import Experiment
from distlbp.formats.cas_peal import read_cas_peal
from distlbp.formats.distribution import Distribution
from distlbp.formats.feret import read_feret
from distlbp.formats.frgc import read_frgc
from distlbp.formats.lfw_pairs import read_pairs
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stages.audit import FINDINGS, audit_table, overlap
from distlbp.stages.copies import open_with_originals, stored_crops
from distlbp.stages.embeddings import require_listed_order
from distlbp.stages.evaluate import select_pairs
from distlbp.stages.ingest import ingest
from distlbp.stages.templates import Templates
from distlbp.stores.faces import INSPECTION_COLUMNS, failures, usable
from distlbp.stores.runs import FACES
from distlbp.stores.samples import Samples
from distlbp.stores.store import is_store

_DISTRIBUTIONS: dict[str, Callable[[Location], Distribution]] = {
    "frgc-1": partial(read_frgc, experiment=1),
    "frgc-2": partial(read_frgc, experiment=2),
    "frgc-4": partial(read_frgc, experiment=4),
    "feret": read_feret,
    "cas-peal": read_cas_peal,
}
_UNCROPPED = (
    "These photos seem uncropped, so the figures compare whole scenes and say little about faces. "
    "Pass --detect, or give the eyes or a box in a manifest."
)


@dataclass(frozen=True)
class Prepared:
    faces: Samples
    protocol: Protocol
    masks: dict[str, str]
    skipped: list[dict[str, Any]]
    findings: dict[str, list[dict[str, Any]]]

    def tables(self, fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The samples that will be the rows and the columns of a fold's scores."""
        table = self.faces.table.drop(columns=INSPECTION_COLUMNS)
        query, target = (
            table.iloc[rows].reset_index(drop=True) for rows in (fold.query, fold.target)
        )
        if fold.pairs is not None:
            return query, target
        return Templates.of(query).sample_table(query), Templates.of(target).sample_table(target)


def prepare(source: Location, out: Location, experiment: Experiment) -> Prepared:
    read_lists = _DISTRIBUTIONS.get(experiment.protocol_name)
    if experiment.embeddings and not (read_lists or is_store(source)):
        require_listed_order(source)
    lists = read_lists(source) if read_lists else None
    every = _faces(source, lists, out / FACES, experiment)
    faces = _chosen(usable(every), experiment)
    for embeddings in experiment.imported():
        embeddings.check_count(every.array.layout.shape[0])
        embeddings.survey(faces.rows, faces.table["path"])
    protocol = _protocol(every, faces, lists, experiment)
    faces = replace(faces, table=protocol.table)
    protocol, shared = _without_overlap(protocol, experiment.allow_overlap)
    # Overlap is by the folds, not by `split`.
    findings = audit_table(every.table, stored_crops(every)) | shared
    if findings["uncropped"] and experiment.configured_methods():
        protocol = replace(protocol, notes=(_UNCROPPED, *protocol.notes))
    if clashing := set(protocol.masks) & set(experiment.masks):
        raise DistlbpError(f"The protocol has its own mask {some_of(clashing)}. Use another name.")
    masks = {**protocol.masks, **experiment.masks}
    prepared = Prepared(faces, protocol, masks, failures(every.table), findings)
    _check_evaluation(prepared, experiment)
    for note in protocol.notes:
        log.info("%s", note)
    if counts := [
        f"{FINDINGS[k]}: {len(found):,}" for k, found in prepared.findings.items() if found
    ]:
        log.info("The audit found %s. The report lists them.", "; ".join(counts))
    return prepared


def _faces(
    source: Location, lists: Distribution | None, place: Location, experiment: Experiment
) -> Samples:
    if lists or not is_store(source):
        stored = ingest(
            lists.table if lists else source,
            place,
            pattern=experiment.pattern,
            detect=experiment.detect,
            detector=experiment.detector,
            skip_unreadable=experiment.skip_unreadable,
            noise=experiment.noise,
            seed=experiment.seed,
        )
        return Samples.open(stored, "faces")
    if experiment.noise or experiment.pattern:
        raise DistlbpError(f"{source} is ingested already. Give --noise and --pattern to ingest.")
    faces = open_with_originals(source)
    if (experiment.detect or experiment.detector) and faces.attrs["alignment"] != "detected":
        raise DistlbpError(f"{source} was ingested without --detect. Give the photos instead.")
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
    every: Samples, faces: Samples, lists: Distribution | None, experiment: Experiment
) -> Protocol:
    name, seed = experiment.protocol_name, experiment.seed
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
        # Under `kfold` the gallery is the training set, and only the probes are held out.
        tested = fold.query if fold.target is fold.train else fold.tested
        training, test = table.iloc[fold.train], table.iloc[tested]
        shared = overlap(training, test)
        if shared["shared_subjects"] and not (protocol.shares_subjects or allowed):
            names = sorted(set(training["subject"]) & set(test["subject"]))
            raise DistlbpError(
                f"{len(names):,} subjects are in both training and test ({some_of(names)}), so the "
                "figures would be too good. Give each subject one split, or pass --allow-overlap."
            )
        for kind in () if protocol.name == "kfold" else found:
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


def _check_evaluation(prepared: Prepared, experiment: Experiment) -> None:
    """A slip in a mask should not come to light after an hour of training."""
    fold = prepared.protocol.folds[0]
    query, target = prepared.tables(fold)
    check_groups(experiment.by, query, target)
    if fold.pairs is None:
        check_masks(prepared.masks, query, target)
    else:
        for rule in prepared.masks.values():
            select_pairs(rule, query, target)
    learning = [method.name for method in experiment.configured_methods() if method.learns]
    if learning and not min(len(fold.train) for fold in prepared.protocol.folds):
        raise DistlbpError(
            f"No face is left to train {some_of(learning)} on. Give some subjects the split "
            "`train`, or use a method that learns nothing: --method lbp-chi2."
        )
