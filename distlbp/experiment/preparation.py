"""From a source to audited faces and a protocol, refusing early what would fail or mislead later.

`read_inputs` and `validate_before_ingest` need no image and no worker. `prepare_trials` ingests.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import Request, check_groups, check_mask_forms, check_masks, names_a_file
from distlbp.experiment.contenders import (
    DEFAULT_METHODS,
    Contender,
    EmbeddingsContender,
    find_contender,
    make_contenders,
)
from distlbp.experiment.degraded import DegradedProbes
from distlbp.experiment.folder import StoreRecord
from distlbp.experiment.protocols import (
    Findings,
    Fold,
    Lists,
    Protocol,
    Selection,
    build_protocol,
)
from distlbp.experiment.settings import PoolingName, RunOptions, path_of
from distlbp.formats.cas_peal import read_cas_peal
from distlbp.formats.columns import BOX, LANDMARKS
from distlbp.formats.distribution import Distribution
from distlbp.formats.feret import read_feret
from distlbp.formats.files import text_lines
from distlbp.formats.frgc import read_frgc
from distlbp.formats.ijb import TemplateLists, read_ijb
from distlbp.formats.pairs import PairList, linked_subjects
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_source
from distlbp.formats.verification_sets import is_verification_set
from distlbp.images.audit import FINDINGS, audit_faces
from distlbp.images.mesh import unmeshed, with_meshes
from distlbp.images.pictures import Pictures, Source, is_zarr_group
from distlbp.locations import Location
from distlbp.results import ProtocolRecord
from distlbp.runtime.progress import as_step, log
from distlbp.stages.embeddings import as_features, require_listed_order
from distlbp.stages.ingest import ingest_store, ingested_faces
from distlbp.stages.templates import Templates, cannot_pool
from distlbp.stores.read import is_store, stored_kind
from distlbp.stores.runs import FACES, MESH
from distlbp.stores.samples import (
    as_dataset,
    describe,
    failed_samples,
    failures,
    has_colour,
    require_colour,
    sample_dataset,
    select,
    stored_at,
    table_of,
    with_table,
)
from distlbp.variables import (
    FACE_COUNT_COLUMNS,
    FINDING_COLUMNS,
    INSPECTION_COLUMNS,
    QUALITY_COLUMNS,
    SEEN_COLUMNS,
)

_DATA_SETS: dict[str, Callable[[Location], Lists]] = {
    "frgc-1": partial(read_frgc, experiment=1),
    "frgc-2": partial(read_frgc, experiment=2),
    "frgc-4": partial(read_frgc, experiment=4),
    "feret": read_feret,
    "cas-peal": read_cas_peal,
    "ijb-b": partial(read_ijb, name="ijbb"),
    "ijb-c": partial(read_ijb, name="ijbc"),
}
_IMAGE_OPTIONS = ("detect", "detector", "frontalize", "mesh", "noise", "show_faces")
_INGEST_OPTIONS = ("pattern", "detect", "detector", "skip_unreadable", "noise")
_COLUMNS_FROM_INGEST = {
    *FINDING_COLUMNS,
    *QUALITY_COLUMNS,
    *FACE_COUNT_COLUMNS,
    *LANDMARKS,
    *BOX,
    "original",
}
#: So many of a manifest's images are looked for, to tell whether it comes with any.
_PROBED_IMAGES = 32
#: Excluding these findings keeps the first image of each, since the others only repeat it.
_REPEATS = ("duplicates", "near_duplicates")
#: These findings are made only once the faces are chosen, or name one image for many.
_NOT_EXCLUDABLE = ("unreadable", "not_frontalized", "shared_subjects")


@dataclass(frozen=True)
class Inputs:
    """What a run is given.

    Attributes
    ----------
    lists : the data set's or the user's lists of what to compare, if any
    listed : every sample as the source lists it
    images : what to ingest; None if no image is needed
    features : the source, if it is features. Their rows come first in `listed`.
    has_images : whether the source has any, so that a method could train on it
    """

    options: RunOptions
    contenders: list[Contender]
    lists: Lists | None
    listed: pd.DataFrame
    images: Source | None
    has_images: bool = True
    notes: tuple[str, ...] = ()
    features: xr.Dataset | None = None

    @property
    def baseline(self) -> str | None:
        """The label of the contender with which all others are compared, if one is named."""
        name = self.options.baseline
        return None if name is None else find_contender(name, self.contenders, "baseline").label

    @property
    def needs_colour(self) -> bool:
        return any(each.needs_colour for each in self.contenders)

    @property
    def learners(self) -> list[str]:
        return [each.label for each in self.contenders if each.learns]


@dataclass(frozen=True)
class Trial:
    """The usable faces and their protocol under one seed.

    Attributes
    ----------
    faces : one for each row of the protocol's table: with images, with features, or with neither.
        The coordinate `row` is each one's position in the source.
    skipped : the `path` and `reason` of each image that could not be used
    excluded : the paths that the user left out
    degraded : the copies of the probes, for each of the options' `degradations`
    """

    options: RunOptions
    seed: int
    faces: xr.Dataset
    protocol: Protocol
    skipped: list[dict[str, Any]]
    findings: Findings
    excluded: list[str]
    degraded: dict[str, DegradedProbes] = field(default_factory=dict)

    @property
    def masks(self) -> dict[str, str]:
        return self.protocol.masks | (self.options.masks or {})

    def request(self, fold: Fold) -> Request:
        """What is asked of a fold's evaluation, apart from the contender's calibration."""
        options = self.options
        return Request(
            by=options.by,
            intervals=options.intervals,
            # Paired differences need the same resampling, also of jobs that seeds share.
            seed=options.seed[0],
            far=options.far,
            threshold=options.threshold,
            quality=options.quality,
            gallery_sizes=options.gallery_sizes,
            failures=fold.failures,
        )

    def without_breakdowns(self) -> "Trial":
        """The same trial with the mask ``all`` alone, and no groups, discards or gallery sizes."""
        dropped = {"masks": None, "by": (), "quality": (), "gallery_sizes": False, "degrade": None}
        options = self.options.model_copy(update=dropped)
        protocol = replace(self.protocol, masks={})
        return replace(self, options=options, protocol=protocol, degraded={})

    def pooling(self, contender: Contender) -> PoolingName:
        default = self.protocol.pooling if contender.pools_features else "scores"
        return self.options.pooling or default

    def sample_tables(self, fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The samples that will be the rows and the columns of a fold's scores."""
        table = self.protocol.table.drop(columns=INSPECTION_COLUMNS, errors="ignore")
        query = table.iloc[fold.query].reset_index(drop=True)
        target = table.iloc[fold.target].reset_index(drop=True)
        return Templates.of(query).sample_table(query), Templates.of(target).sample_table(target)

    def describe(self) -> ProtocolRecord:
        """The entry `protocol` of the results."""
        subjects = self.protocol.table["subject"]

        def size(rows: Array) -> dict[str, int]:
            return {"images": len(subjects.iloc[rows]), "subjects": subjects.iloc[rows].nunique()}

        folds = []
        for fold in self.protocol.folds:
            roles = ["train", "query", "target", "dev"]
            if not len(fold.dev):
                roles.remove("dev")
            folds.append({role: size(getattr(fold, role)) for role in roles})
        described: ProtocolRecord = {
            "name": self.protocol.name,
            "images": len(subjects),
            "subjects": subjects.nunique(),
            "folds": folds,
            "masks": self.masks,
            "notes": list(self.protocol.notes),
        }
        if self.excluded:
            described["excluded"] = self.excluded
        return described


def read_inputs(source: Source, options: RunOptions) -> Inputs:
    """Read the source's list of samples, any lists of pairs, and the contenders."""
    if options.where is not None:
        Rule.parse(options.where)
    check_mask_forms(options.masks or {})
    path = path_of(source)
    lists = _read_lists(path, options)
    if path and is_store(path):
        kind = stored_kind(path)
    else:
        kind = source.attrs.get("kind") if isinstance(source, xr.Dataset) else None
    if kind == "features":
        return _inputs_from_features(source, options, lists)
    notes = []
    if isinstance(lists, PairList) and lists.source:
        if path != lists.source:
            notes.append("The images are those that the list of pairs holds.")
        source = path = lists.source
    elif kind == "faces" and path:
        faces = as_dataset(path, "faces")
        table = table_of(faces)
        contenders = make_contenders(options)
        if any(each.needs_colour for each in contenders):
            require_colour(faces)
        _check_embeddings(contenders, table)
        return Inputs(options, contenders, lists, table, source)

    if isinstance(lists, Distribution | TemplateLists):
        source = table = lists.table
    else:
        table = _read_table(source, options, lists)
    lacks_names = bool((table["subject"] == "").any())
    if isinstance(lists, PairList) and lacks_names:
        subjects = linked_subjects(lists.rows(table.assign(subject="")), len(table))
        source = table = table.assign(subject=subjects)
        notes.append("The source names no subjects, so the genuine pairs say who is who.")
    has_images = not options.embeddings or _has_images(table)
    defaults: tuple[str, ...] = DEFAULT_METHODS if has_images else ()
    if isinstance(lists, TemplateLists):  # They have no training faces.
        defaults = () if options.embeddings else ("lbp-chi2",)
    contenders = make_contenders(options, defaults)
    _check_embeddings(contenders, table)
    needs_images = _needs_images(contenders, options) or "location" not in table
    listed = table.drop(columns="location", errors="ignore")
    if isinstance(lists, TemplateLists) and not needs_images:
        listed = listed.drop(columns=list(LANDMARKS))
    images = source if needs_images else None
    inputs = Inputs(options, contenders, lists, listed, images, has_images, tuple(notes))
    is_anonymous = isinstance(lists, PairList) and (lacks_names or lists.source)
    if is_anonymous and inputs.learners and not options.allow_overlap:
        raise DistlbpError(
            f"Nothing names the people of these pairs, so {inputs.learners[0]} might learn from "
            "those that it is tested on. Use a method that learns nothing, give `models`, name "
            "the subjects by a manifest or `pattern`, or pass `allow_overlap`."
        )
    return inputs


def _inputs_from_features(source: Any, options: RunOptions, lists: Lists | None) -> Inputs:
    features = as_features(source)
    contenders = make_contenders(options, (), features)
    if _needs_images(contenders, options):
        raise DistlbpError(
            f"{describe(features)} holds features and no images, so `methods`, `models` and the "
            "options for images do not apply. Give the faces instead."
        )
    table = table_of(features)
    _check_embeddings(contenders, table)
    failed = failed_samples(features)
    if len(failed):
        table = table.assign(failure="")
        failed = failed.assign(**dict.fromkeys(SEEN_COLUMNS, False)).reindex(columns=table.columns)
        table = pd.concat([table, failed], ignore_index=True)
    return Inputs(options, contenders, lists, table, None, has_images=False, features=features)


def _check_embeddings(contenders: list[Contender], table: pd.DataFrame) -> None:
    """Embeddings need a row for each listed image, in the same order."""
    for each in contenders:
        if isinstance(each, EmbeddingsContender):
            each.embeddings.check_count(len(table))
            each.embeddings.check_order(table)


def _read_lists(source: Location | None, options: RunOptions) -> Lists | None:
    if options.pairs:
        return PairList.read(options.pairs)
    if options.protocol in _DATA_SETS:
        if not (source and source.is_folder()) or is_store(source):
            raise DistlbpError(f"The protocol {options.protocol} takes the data set's root folder.")
        return _DATA_SETS[options.protocol](source)
    if source and source.exists() and not source.is_folder() and is_verification_set(source):
        wants_other_protocol = options.protocol or options.where or options.min_images > 1
        return None if wants_other_protocol else PairList.read(source)
    return None


def _read_table(source: Source, options: RunOptions, pairs: PairList | None) -> pd.DataFrame:
    path = path_of(source)
    if path and options.embeddings:
        require_listed_order(path)
    has_labels = pairs is not None and pairs.genuine is not None
    if path and (options.embeddings or has_labels) and not is_zarr_group(path):
        return read_source(
            path,
            pattern=options.pattern,
            require_subject=not has_labels,
            needs_images=not options.embeddings,
        )
    return Pictures.of(source, options.pattern).table


def _needs_images(contenders: list[Contender], options: RunOptions) -> bool:
    has_image_option = any(getattr(options, name) for name in _IMAGE_OPTIONS)
    return has_image_option or any(each.needs_images for each in contenders)


def _has_images(table: pd.DataFrame) -> bool:
    """Judged by a few, spread over the table. If only some are missing, ingest names them."""
    if "location" not in table:
        return True
    step = -(-len(table) // _PROBED_IMAGES)
    return any(place and Location.of(place).exists() for place in table["location"].iloc[::step])


def validate_before_ingest(inputs: Inputs) -> list[Trial]:
    """Build the trials from the samples as listed, so that a mistake shows before images are read.

    For a run without images these are its trials. There are none if a rule or an option needs a
    column that only ingest finds.
    """
    options = inputs.options
    if inputs.baseline is not None and len(inputs.contenders) == 1:
        raise DistlbpError(f"`baseline` needs another contender to compare {inputs.baseline} with.")
    if inputs.images is None:
        findings = set(options.exclude) & set(FINDINGS)
        if findings:
            raise DistlbpError(
                f"No image is read, so no audit finds {some_of(findings)} for `exclude`."
            )
    elif _needs_ingested_columns(inputs):
        return []
    elif options.skip_unreadable or options.detect or options.exclude:
        # A mask file has to fit the faces that will be left, which are not known yet.
        rules = {n: rule for n, rule in (options.masks or {}).items() if not names_a_file(rule)}
        inputs = replace(inputs, options=options.model_copy(update={"masks": rules}))
    excluded = _excluded_paths(options.exclude, inputs.listed, {})
    selection = _select_faces(inputs.listed, options, excluded)
    if inputs.features is None:
        faces = sample_dataset(selection.table)
    else:
        faces = select(inputs.features, selection.usable)
    note = "No image is read, so there is no audit, and copies are not looked for."
    return _make_trials(inputs, selection, faces, {}, [note], excluded)


def _needs_ingested_columns(inputs: Inputs) -> bool:
    options = inputs.options
    table = inputs.listed
    texts = [options.where or "", *options.by, *options.quality, *(options.masks or {}).values()]
    named = set(re.findall(r"\w+", " ".join(texts).lower()))
    # Detection replaces the landmarks and boxes that the source gives.
    present = set() if options.detect or options.detector else set(table.columns)
    return bool(named & (_COLUMNS_FROM_INGEST - present)) or bool((table["path"] == "").any())


def prepare_trials(inputs: Inputs, validated: list[Trial], record: StoreRecord) -> list[Trial]:
    """Ingest and audit once, into the folder of `record`, and build each seed's protocol."""
    trials = validated if inputs.images is None else _ingest_and_audit(inputs, record)
    first = trials[0]
    is_tested = np.zeros(len(first.protocol.table), bool)
    for trial in trials:
        for fold in trial.protocol.folds:
            is_tested[fold.tested] = True
            is_tested[fold.dev] = True
    for contender in inputs.contenders:
        contender.check_test_faces(select(first.faces, is_tested), inputs.options)
    for note in first.protocol.notes:
        log.info("%s", note)
    counts = [
        f"{FINDINGS[kind]}: {len(found):,}" for kind, found in first.findings.items() if found
    ]
    if counts:
        log.info("The audit found %s. The report lists them.", "; ".join(counts))
    return _with_degraded_probes(trials, inputs.contenders, record)


def _with_degraded_probes(
    trials: list[Trial], contenders: list[Contender], record: StoreRecord
) -> list[Trial]:
    """The trials with the copies of their probes that `degrade` asks for.

    The copies' meshes are stored in the folder of `record`, for all the frontal models.
    """
    faces = trials[0].faces
    options = trials[0].options
    if not options.degrade:
        return trials
    folds = [fold for trial in trials for fold in trial.protocol.folds]
    rows = sorted_distinct(np.concatenate([fold.probes for fold in folds]))
    weights = _mesh_weights(faces, contenders)
    degraded = {}
    for name in options.degradations:
        degraded[name] = DegradedProbes.of(faces, rows, name, options.seed[0])
        if weights:
            degraded[name] = degraded[name].with_meshes(name, weights, record)
    return [replace(trial, degraded=degraded) for trial in trials]


def _mesh_weights(faces: xr.Dataset, contenders: list[Contender]) -> bytes | None:
    """The weights of the face mesh, if the run or any of its given models frontalises."""
    if "mesh_weights" in faces:
        return faces["mesh_weights"].to_numpy().tobytes()
    return next(filter(None, (each.mesh_weights for each in contenders)), None)


def _ingest_and_audit(inputs: Inputs, record: StoreRecord) -> list[Trial]:
    def add_meshes(faces: xr.Dataset) -> xr.Dataset:
        record.reserve([record.out / MESH])
        with as_step("mesh"):
            return with_meshes(faces, record.out / MESH, inputs.options.mesh)

    with as_step("ingest"):
        faces = _open_or_ingest(inputs, record)
    return trials_of_faces(inputs, faces, add_meshes)


def trials_of_faces(
    inputs: Inputs, every: xr.Dataset, add_meshes: Callable[[xr.Dataset], xr.Dataset]
) -> list[Trial]:
    """Audit all the ingested faces, select some, and build each seed's protocol on those."""
    options = inputs.options
    table = table_of(every)
    with as_step("audit"):
        findings = audit_faces(every)
    excluded = _excluded_paths(options.exclude, table, findings)
    selection = _select_faces(table, options, excluded)
    faces = select(every, selection.usable)
    if options.frontalize or options.mesh:
        faces = add_meshes(faces)
        findings["not_frontalized"] = unmeshed(faces)
    notes = []
    if findings["uncropped"] and any(each.needs_images for each in inputs.contenders):
        notes.append(
            "These photos seem uncropped, so the figures compare whole scenes and say little about "
            "faces. Pass --detect, or give the eyes or a box in a manifest."
        )
    return _make_trials(inputs, selection, faces, findings, notes, excluded)


def _open_or_ingest(inputs: Inputs, record: StoreRecord) -> xr.Dataset:
    options = inputs.options
    assert inputs.images is not None
    faces = ingested_faces(inputs.images)
    if faces is None or stored_at(faces) is None:
        place = record.out / FACES
        # A user may have ingested this very source there. That store is used, and stays theirs.
        if not (record.is_users_store(place) and _is_ingest_of(place, inputs)):
            record.reserve([place])
        return ingest_store(inputs.images, place, **ingest_options(inputs)).to_dataset()
    if options.noise or options.pattern:
        raise DistlbpError(
            f"{describe(faces)} is ingested already. Give `noise` and `pattern` to ingest."
        )
    if (options.detect or options.detector) and faces.attrs["alignment"] != "detected":
        raise DistlbpError(
            f"{describe(faces)} was ingested without `detect`. Give the photos instead."
        )
    if inputs.needs_colour:
        require_colour(faces)
    return faces


def ingest_options(inputs: Inputs) -> dict[str, Any]:
    """The keywords with which the run calls `ingest`."""
    given = {name: getattr(inputs.options, name) for name in _INGEST_OPTIONS}
    return given | {"seed": inputs.options.seed[0], "colour": inputs.needs_colour}


def _is_ingest_of(store: Location, inputs: Inputs) -> bool:
    """Whether a store holds the run's images, prepared as the run would."""
    if stored_kind(store) != "faces":
        return False
    faces = as_dataset(store, "faces")
    options = inputs.options
    return bool(
        table_of(faces)["path"].tolist() == inputs.listed["path"].tolist()
        and faces.attrs["noise"]["deviation"] == options.noise
        and has_colour(faces) == inputs.needs_colour
        and (faces.attrs["alignment"] == "detected") == bool(options.detect or options.detector)
    )


def _excluded_paths(names: Sequence[str], table: pd.DataFrame, findings: Findings) -> set[str]:
    """Each name is the path of an image in `table`, a finding, or a .txt file of such paths."""
    if not names:
        return set()
    known = set(table["path"])
    example = table["path"].iloc[0]
    kinds = [kind for kind in FINDINGS if kind not in _NOT_EXCLUDABLE]
    paths = set()
    for name in names:
        if name in known:
            paths.add(name)
        elif name in kinds:
            for entry in findings.get(name, ()):
                paths.update(entry["paths"][1:] if name in _REPEATS else entry["paths"])
        elif name.lower().endswith(".txt"):
            file = Location.of(name)
            listed = {line.strip() for line in text_lines(file)} - {""}
            unknown = sorted(listed - known)
            if unknown:
                raise DistlbpError(
                    f"{file} names {len(unknown):,} images that the source lacks: "
                    f"{some_of(unknown)}. Give one path a line, as in {example}."
                )
            paths |= listed
        else:
            raise DistlbpError(
                f"`exclude` takes an image's path as the source has it, such as {example}; a .txt "
                f"file of such paths; or one of the findings {', '.join(kinds)}. Got {name!r}."
            )
    return paths


def _select_faces(table: pd.DataFrame, options: RunOptions, excluded: set[str]) -> Selection:
    """Apply `exclude`, `where` and `min_images`, and set the failed images apart."""
    is_selected = ~table["path"].isin(excluded).to_numpy()
    if options.where is not None:
        is_selected &= Rule.parse(options.where).select(table)
    has_failed = np.zeros(len(table), bool)
    if "failure" in table:
        has_failed = (table["failure"] != "").to_numpy()
    is_usable = is_selected & ~has_failed
    if not is_usable.any():
        matching = "" if options.where is None else f" with {options.where}"
        raise DistlbpError(f"The source holds no usable sample{matching}.")
    if options.min_images > 1:
        subjects = pd.factorize(table["subject"])[0]
        usable_counts = np.bincount(subjects, is_usable).astype(int)
        if usable_counts.max() < options.min_images:
            raise DistlbpError(
                f"No subject has {options.min_images} images; the most is {usable_counts.max()}."
            )
        is_usable &= usable_counts[subjects] >= options.min_images
        is_selected &= np.bincount(subjects, is_selected)[subjects] >= options.min_images
    return Selection(table, np.flatnonzero(is_usable), np.flatnonzero(is_selected & has_failed))


def _make_trials(
    inputs: Inputs,
    selection: Selection,
    faces: xr.Dataset,
    findings: Findings,
    audit_notes: list[str],
    excluded: set[str],
) -> list[Trial]:
    options = inputs.options
    seeds = list(dict.fromkeys(options.seed))
    notes = []
    if set(selection.table.get("synthetic", ())) == {"yes"}:
        notes.append("These faces are synthetic: the figures say nothing about real people.")
    notes += [*audit_notes, *inputs.notes]
    if options.exclude:
        notes.append(f"Images left out as asked: {len(excluded):,}.")
    undegraded = [each.label for each in inputs.contenders if not each.encodes_images]
    if options.degrade and undegraded:
        notes.append(
            f"There are no figures with degraded probes for {some_of(undegraded)}, as embeddings "
            "are not computed from the images here."
        )
    if len(seeds) > 1:
        notes.append(
            f"The figures are means over the seeds {some_of(seeds, 20)}. "
            f"Sizes and notes are those of seed {seeds[0]}."
        )
    skipped = failures(selection.listed) if "failure" in selection.listed else []
    faces = faces.assign_coords(row=("sample", selection.usable))
    trials = []
    for seed in seeds:
        protocol = build_protocol(
            selection,
            options,
            seed,
            lists=inputs.lists,
            learners=inputs.learners,
            has_images=inputs.has_images,
        )
        pooling_notes = _check_pooling(protocol, inputs)
        trial = Trial(
            options,
            seed,
            with_table(faces, protocol.table),
            replace(protocol, notes=(*notes, *protocol.notes, *pooling_notes)),
            skipped,
            findings | protocol.findings,
            sorted(excluded),
        )
        trials.append(trial)
    _check_masks_and_groups(trials[0])
    _check_training_faces(trials, inputs)
    return trials


def _check_pooling(protocol: Protocol, inputs: Inputs) -> list[str]:
    """Refuse to pool features that cannot be. Returns notes on how templates are pooled."""
    unable = [each.label for each in inputs.contenders if not each.pools_features]
    if inputs.options.pooling == "features":
        if "template" not in protocol.table:
            raise DistlbpError(
                "`pooling` needs templates, and this protocol has none. Give a template column, "
                "`template_size`, or `pairs` of templates."
            )
        if unable:
            raise cannot_pool(some_of(unable))
    if (inputs.options.pooling or protocol.pooling) != "features":
        return []
    notes = []
    if unable:
        notes.append(f"Templates score the mean of their images' scores under {some_of(unable)}.")
    if "media" not in protocol.table:
        notes.append(
            "The source has no column media, so each image of a template counts as a media of "
            "its own."
        )
    return notes


def _check_masks_and_groups(trial: Trial) -> None:
    """A mistake in these should not come to light after an hour of training."""
    options = trial.options
    fold = trial.protocol.folds[0]
    clashing = set(trial.protocol.masks) & set(options.masks or ())
    if clashing:
        raise DistlbpError(f"The protocol has its own mask {some_of(clashing)}. Use another name.")
    if options.gallery_sizes and fold.pairs is not None and not fold.searches:
        raise DistlbpError("`gallery_sizes` needs searches, and this protocol lists pairs alone.")
    if fold.pairs is not None and not (trial.masks or options.by or options.quality):
        return
    query, target = trial.sample_tables(fold)
    check_groups(options.by, query, target, options.quality)
    if fold.pairs is None:
        check_masks(trial.masks, query, target)
    else:
        for rule in trial.masks.values():
            Rule.parse(rule).bind(query, target)


def _check_training_faces(trials: list[Trial], inputs: Inputs) -> None:
    folds = [fold for trial in trials for fold in trial.protocol.folds]
    learners = inputs.learners
    if all(len(fold.dev) for fold in folds):  # A fusion then learns from those.
        learners = [label for label in learners if label not in (inputs.options.fuse or {})]
    if learners and not all(len(fold.train) for fold in folds):
        raise DistlbpError(
            f"No face is left to train {some_of(learners)} on. Give some subjects the split "
            "`train`, give `models`, or use a method that learns nothing, such as lbp-chi2."
        )
