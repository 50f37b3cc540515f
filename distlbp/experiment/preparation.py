"""From a source to audited faces and a protocol, refusing what would fail or mislead later."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import check_groups, check_masks
from distlbp.evaluation.masks import names_a_file
from distlbp.evaluation.request import Failures, Request
from distlbp.experiment import pair_protocols, protocols
from distlbp.experiment.contenders import Contender
from distlbp.experiment.development import with_development
from distlbp.experiment.exclusion import excluded_paths
from distlbp.experiment.inputs import Inputs
from distlbp.experiment.protocols import Fold, Protocol, originals
from distlbp.experiment.settings import Experiment
from distlbp.formats.columns import BOX, LANDMARKS
from distlbp.formats.distribution import Distribution
from distlbp.formats.ijb import TemplateLists
from distlbp.formats.rules import Rule
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stages.audit import FINDINGS, audit_table, overlap
from distlbp.stages.copies import stored_crops
from distlbp.stages.ingest import Source, ingest_store, stored_faces
from distlbp.stages.pooling import Pooling, cannot_pool
from distlbp.stages.templates import Templates
from distlbp.stores.faces import INSPECTION_COLUMNS, failures, usable
from distlbp.stores.runs import FACES, MESH
from distlbp.stores.samples import Samples
from distlbp.variables import FACE_COUNT_COLUMNS, FINDING_COLUMNS

#: The columns that ingest may add.
_FOUND = {*FINDING_COLUMNS, *FACE_COUNT_COLUMNS, *LANDMARKS, *BOX, "original"}
_SYNTHETIC = "These faces are synthetic: the figures say nothing about real people."
_NO_IMAGES = "No image is read, so there is no audit, and copies are not looked for."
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
    failures: Failures | None
    excluded: list[str]

    @property
    def request(self) -> Request:
        """What is asked of every evaluation, but for each contender's calibration."""
        names = "by", "intervals", "far", "threshold", "quality", "gallery_sizes"
        asked = {name: getattr(self.experiment, name) for name in names}
        return Request(seed=self.seed, failures=self.failures, **asked)

    @property
    def masks(self) -> dict[str, str]:
        return self.protocol.masks | (self.experiment.masks or {})

    def pooling(self, contender: Contender) -> Pooling:
        usual = self.protocol.pooling if contender.pools_features else "scores"
        return self.experiment.pooling or usual

    def tables(self, fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The samples that will be the rows and the columns of a fold's scores."""
        table = self.faces.table.drop(columns=INSPECTION_COLUMNS, errors="ignore")
        query, target = (
            table.iloc[rows].reset_index(drop=True) for rows in (fold.query, fold.target)
        )
        return Templates.of(query).sample_table(query), Templates.of(target).sample_table(target)

    def description(self) -> dict[str, Any]:
        """The protocol, for the results."""
        subjects = self.faces.table["subject"]

        def size(rows: Array | slice) -> dict[str, int]:
            return {"images": len(subjects.iloc[rows]), "subjects": subjects.iloc[rows].nunique()}

        folds = [
            {"train": size(fold.train), "query": size(fold.query), "target": size(fold.target)}
            | ({"dev": size(fold.dev)} if len(fold.dev) else {})
            for fold in self.protocol.folds
        ]
        facts = {"folds": folds, "masks": self.masks, "notes": list(self.protocol.notes)}
        facts |= {"excluded": self.excluded} if self.excluded else {}
        return {"name": self.protocol.name, **size(slice(None)), **facts}


def rehearse(inputs: Inputs) -> list[Prepared]:
    """Lay out the samples as they are listed, so that a slip shows before any image is read.

    Without images these are the trials. Nothing is laid out if that needs what only ingest finds.
    """
    experiment, listed = inputs.experiment, inputs.listed
    masks = experiment.masks or {}
    texts = experiment.where or "", *experiment.by, *experiment.quality, *masks.values()
    words = re.findall(r"\w+", " ".join(texts))
    if inputs.images is not None and (
        _FOUND.difference(() if experiment.detect or experiment.detector else listed.table)
        & {word.lower() for word in words}
        or (listed.table["path"] == "").any()
    ):
        return []
    if inputs.images is not None and (
        experiment.skip_unreadable or experiment.detect or experiment.exclude
    ):
        # A mask file fits the faces that will be left.
        rules = {name: rule for name, rule in masks.items() if not names_a_file(rule)}
        inputs = replace(inputs, experiment=experiment.model_copy(update={"masks": rules}))
    excluded = excluded_paths(experiment.exclude, listed.table, {})
    if inputs.images is None and (kinds := set(experiment.exclude) & set(FINDINGS)):
        raise DistlbpError(f"No image is read, so no audit finds {some_of(kinds)} for `exclude`.")
    faces = _chosen(usable(listed) if "failure" in listed.table else listed, experiment, excluded)
    return _trials(inputs, listed, faces, {}, [_NO_IMAGES], excluded)


def prepare(inputs: Inputs, rehearsed: list[Prepared], out: Location) -> list[Prepared]:
    """Ingest and audit once, and lay out the folds of each seed."""
    trials = rehearsed if inputs.images is None else _ingested(inputs, inputs.images, out)
    is_tested = np.zeros(len(trials[0].faces), bool)
    for fold in (fold for trial in trials for fold in trial.protocol.folds):
        is_tested[fold.tested] = is_tested[fold.dev] = True
    for contender in inputs.contenders:
        contender.check(trials[0].faces.take(is_tested), inputs.experiment)
    for note in trials[0].protocol.notes:
        log.info("%s", note)
    if counts := [
        f"{FINDINGS[k]}: {len(found):,}" for k, found in trials[0].findings.items() if found
    ]:
        log.info("The audit found %s. The report lists them.", "; ".join(counts))
    return trials


def _ingested(inputs: Inputs, images: Source, out: Location) -> list[Prepared]:
    experiment = inputs.experiment
    every = _faces(images, out / FACES, experiment)
    findings = audit_table(every.table, stored_crops(every))
    excluded = excluded_paths(experiment.exclude, every.table, findings)
    faces = _chosen(usable(every), experiment, excluded)
    if experiment.frontalize or experiment.mesh:
        from distlbp.stages.frontal import unmeshed, with_meshes

        faces = with_meshes(faces, out / MESH, experiment.mesh)
        findings["not_frontalized"] = unmeshed(faces)
    uses_pixels = any(each.needs_images for each in inputs.contenders)
    notes = [_UNCROPPED] * (bool(findings["uncropped"]) and uses_pixels)
    return _trials(inputs, every, faces, findings, notes, excluded)


def _trials(
    inputs: Inputs,
    every: Samples,
    faces: Samples,
    findings: dict[str, list[dict[str, Any]]],
    notes: list[str],
    excluded: set[str],
) -> list[Prepared]:
    experiment, seeds = inputs.experiment, list(dict.fromkeys(inputs.experiment.seed))
    notes = [
        *[_SYNTHETIC] * (set(faces.table.get("synthetic", ())) == {"yes"}),
        *notes,
        *inputs.notes,
        *[f"Images left out as asked: {len(excluded):,}."] * bool(experiment.exclude),
        *[_SEEDS.format(some_of(seeds, 20), seeds[0])] * (len(seeds) > 1),
    ]
    skipped = failures(every.table) if "failure" in every.table else []
    trials = []
    for seed in seeds:
        protocol = _protocol(every, faces, inputs, seed)
        # Overlap is by the folds, not by `split`.
        protocol, shared = _without_overlap(protocol, experiment.allow_overlap)
        protocol = with_development(protocol, seed, experiment.calibrate, experiment.allow_overlap)
        protocol = replace(protocol, notes=(*notes, *protocol.notes, *_unpooled(protocol, inputs)))
        chosen = replace(faces, table=protocol.table)
        failed = _failure_rates(every, inputs, excluded) if skipped else None
        found = skipped, findings | shared, failed, sorted(excluded)
        trials.append(Prepared(experiment, seed, chosen, protocol, *found))
    _check(trials, inputs)
    return trials


def _failure_rates(every: Samples, inputs: Inputs, excluded: set[str]) -> Failures | None:
    """Among the images that are meant for the test, or among all where nothing says which are."""
    table, experiment = every.table, inputs.experiment
    meant = ~table["path"].isin(excluded).to_numpy()
    if experiment.where:
        meant = meant & Rule.parse(experiment.where).select(table)
    sides = [meant, meant]
    if isinstance(inputs.lists, Distribution):
        lists = inputs.lists.target, inputs.lists.query
        sides = [meant & np.isin(every.rows, listed) for listed in lists]
    elif "split" in table and experiment.protocol_name in ("split", "holdout"):
        roles = [["test", "gallery"], ["test", "probe"]]
        roles = roles if experiment.protocol_name == "split" else [["train"]] * 2
        sides = [meant & table["split"].isin(role).to_numpy() for role in roles]
    has_failed = (table["failure"] != "").to_numpy()
    rates = [float(has_failed[side].sum() / max(1, side.sum())) for side in sides]
    return Failures(*rates) if any(rates) else None


def _unpooled(protocol: Protocol, inputs: Inputs) -> list[str]:
    """Refuse to pool features that cannot be, or note it if only the protocol would."""
    others = [each.label for each in inputs.contenders if not each.pools_features]
    if inputs.experiment.pooling == "features":
        if "template" not in protocol.table:
            raise DistlbpError(
                "`pooling` needs templates, and this protocol has none. Give a template column, "
                "`template_size`, or `pairs` of templates."
            )
        if others:
            raise cannot_pool(some_of(others))
    note = f"Templates score the mean of their images' scores under {some_of(others)}."
    return [note] * bool(others and (inputs.experiment.pooling or protocol.pooling) == "features")


def _faces(source: Source, place: Location, experiment: Experiment) -> Samples:
    faces = stored_faces(source)
    if faces is None:
        names = "pattern", "detect", "detector", "skip_unreadable", "noise"
        options = {name: getattr(experiment, name) for name in names}
        return Samples.open(
            ingest_store(source, place, seed=experiment.seed[0], **options), "faces"
        )
    if experiment.noise or experiment.pattern:
        raise DistlbpError(
            f"{faces.location} is ingested already. Give `noise` and `pattern` to ingest."
        )
    if (experiment.detect or experiment.detector) and faces.attrs["alignment"] != "detected":
        raise DistlbpError(
            f"{faces.location} was ingested without `detect`. Give the photos instead."
        )
    return faces


def _chosen(faces: Samples, experiment: Experiment, excluded: set[str]) -> Samples:
    if excluded:
        faces = faces.take(~faces.table["path"].isin(excluded).to_numpy())
    faces = faces.where(experiment.where)
    if experiment.min_images <= 1:
        return faces
    sizes = faces.table.groupby("subject")["path"].transform("size").to_numpy()
    if sizes.max() < experiment.min_images:
        raise DistlbpError(
            f"No subject has {experiment.min_images} images; the most is {sizes.max()}."
        )
    return faces.take(sizes >= experiment.min_images)


def _protocol(every: Samples, faces: Samples, inputs: Inputs, seed: int) -> Protocol:
    experiment, lists = inputs.experiment, inputs.lists
    name = experiment.protocol_name
    if isinstance(lists, Distribution):
        return protocols.distribution_protocol(name, faces.table, faces.rows, lists)
    if lists is not None:
        kept = np.flatnonzero(np.isin(every.rows, faces.rows))
        if isinstance(lists, TemplateLists):
            return pair_protocols.templates_protocol(name, every.table, kept, lists)
        return pair_protocols.pairs_protocol(every.table, kept, lists, seed, inputs.learners)
    if name == "kfold":
        return protocols.kfold_protocol(faces.table, experiment.folds, seed)
    if name == "holdout":
        return protocols.holdout_protocol(faces.table, seed)
    trains = bool(inputs.learners) or not inputs.lacks_images
    split, size = protocols.split_protocol(faces.table, seed, trains), experiment.template_size
    return protocols.with_templates(split, size) if size > 1 else split


def _without_overlap(
    protocol: Protocol, allowed: bool
) -> tuple[Protocol, dict[str, list[dict[str, Any]]]]:
    """Refuse shared subjects, and keep test images out of training."""
    table, folds = protocol.table.assign(original=originals(protocol.table)), []
    found: dict[str, dict[str, dict[str, Any]]] = {"shared_subjects": {}, "shared_images": {}}
    for fold in protocol.folds:
        tested = fold.query if protocol.searches_training else fold.tested
        training, test = table.iloc[fold.train], table.iloc[tested if len(fold.train) else []]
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


def _check(trials: list[Prepared], inputs: Inputs) -> None:
    """A slip should not come to light after an hour of training."""
    first, folds = trials[0], [fold for trial in trials for fold in trial.protocol.folds]
    if clashing := set(first.protocol.masks) & set(first.experiment.masks or ()):
        raise DistlbpError(f"The protocol has its own mask {some_of(clashing)}. Use another name.")
    if folds[0].pairs is None:
        query, target = first.tables(folds[0])
        check_groups(first.experiment.by, query, target, first.experiment.quality)
        check_masks(first.masks, query, target)
    elif first.masks or first.experiment.by or first.experiment.quality:
        query, target = first.tables(folds[0])
        check_groups(first.experiment.by, query, target, first.experiment.quality)
        for rule in first.masks.values():
            Rule.parse(rule).bind(query, target)
    if first.experiment.gallery_sizes and folds[0].pairs is not None and not folds[0].searches:
        raise DistlbpError("`gallery_sizes` needs searches, and this protocol lists pairs alone.")
    has_dev = all(len(fold.dev) for fold in folds)
    fusions = first.experiment.fuse or {}
    learners = [label for label in inputs.learners if not (has_dev and label in fusions)]
    if learners and not min(len(fold.train) for fold in folds):
        raise DistlbpError(
            f"No face is left to train {some_of(learners)} on. Give some subjects the split "
            "`train`, give `models`, or use a method that learns nothing, such as lbp-chi2."
        )
