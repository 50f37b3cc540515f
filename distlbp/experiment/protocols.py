"""Protocols: which faces train a model, set its thresholds, and test it.

`build_protocol` is the only code that looks at a protocol's name. Everything after it works from
the folds of the one `Protocol` class.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array, is_among, renumbered, sorted_distinct
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import Failures
from distlbp.experiment.settings import PoolingName, RunOptions
from distlbp.fingerprints import fingerprint
from distlbp.formats.columns import FOLD_COLUMN
from distlbp.formats.distribution import Distribution
from distlbp.formats.ijb import TemplateLists
from distlbp.formats.pairs import PairList
from distlbp.images.audit import are_test_images, overlap
from distlbp.learning.training_pairs import genuine_pairs, impostor_pairs
from distlbp.stages.calibrate import CALIBRATION_ONE_IN, held_out, mated_subjects
from distlbp.stages.match import SIDES
from distlbp.stages.templates import Templates

#: What a data set or a file says about the faces to compare.
Lists: TypeAlias = Distribution | TemplateLists | PairList
#: The audit's findings, by kind.
Findings: TypeAlias = dict[str, list[dict[str, Any]]]

#: So that a few held-out people do not supply most of the genuine pairs.
_MOST_HELD_OUT_IMAGES = 20
_DRAWN_THRESHOLD_PAIRS = 500
_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Fold:
    """Rows of the protocol's table, by role. Everything learnt is fitted again for each fold.

    Attributes
    ----------
    pairs : if only some pairs are scored, their positions among the samples of `query` and of
        `target`, and `genuine`. If some pairs set a threshold, `is_test` is false for them.
    searches : pairs of probe rows and gallery rows, which give the ranks and open-set rates
    dev : the faces whose pairs set thresholds and the calibration
    failures : the shares of the test that could not be scored; None if all could
    """

    train: Array
    query: Array
    target: Array
    pairs: pd.DataFrame | None = None
    searches: tuple[tuple[Array, Array], ...] = ()
    dev: Array = field(default_factory=lambda: _NO_ROWS)
    failures: Failures | None = None

    @cached_property
    def tested(self) -> Array:
        """Every row that is scored, in ascending order."""
        return sorted_distinct(np.concatenate([self.query, self.target, *chain(*self.searches)]))

    @cached_property
    def probes(self) -> Array:
        """Every row that is a query, or that is searched for, in ascending order."""
        searched = [probes for probes, _ in self.searches]
        return sorted_distinct(np.concatenate([self.query, *searched]))

    @property
    def is_one_set(self) -> bool:
        """Whether the queries and the targets are the same faces."""
        return np.array_equal(self.query, self.target)

    @property
    def has_threshold_pairs(self) -> bool:
        return self.pairs is not None and "is_test" in self.pairs


@dataclass(frozen=True)
class Protocol:
    """Folds over a table of faces.

    Attributes
    ----------
    table : the usable faces, with any column that the protocol adds or drops
    masks : the protocol's own, by name
    notes : sentences that belong beside the figures
    findings : the subjects and images that training and test share
    shares_subjects : training subjects are meant to recur in the test
    shares_images : so are training images, which are otherwise left out of training
    searches_training : the training faces are the gallery, and the figure is the rank-1 rate
    pooling : how it scores templates, unless told otherwise
    """

    name: str
    table: pd.DataFrame
    folds: list[Fold]
    masks: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    findings: Findings = field(default_factory=dict)
    shares_subjects: bool = False
    shares_images: bool = False
    searches_training: bool = False
    pooling: PoolingName = "scores"

    @property
    def fingerprint(self) -> str:
        """Equal for two seeds that test the same faces against each other."""
        return fingerprint([[fold.query, fold.target, fold.dev] for fold in self.folds])

    def with_notes(self, *notes: str) -> "Protocol":
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))


@dataclass(frozen=True)
class Selection:
    """The faces of a source that a run is to use.

    Attributes
    ----------
    listed : every sample of the source
    usable : the rows that are selected and can be scored
    failed : the rows that are selected, but whose image is unreadable or shows no face
    """

    listed: pd.DataFrame
    usable: Array
    failed: Array

    @cached_property
    def table(self) -> pd.DataFrame:
        """The usable faces."""
        if len(self.usable) == len(self.listed):
            return self.listed
        return self.listed.iloc[self.usable].reset_index(drop=True)

    @cached_property
    def attempted(self) -> pd.DataFrame:
        """The usable faces and then the failed ones, by their rows, with the column `failed`."""
        rows: Array = np.concatenate([self.usable, self.failed])
        table = self.listed.iloc[rows].set_index(rows)
        return table.assign(failed=np.arange(len(rows)) >= len(self.usable))

    def failures(self, column: str, query: list[str], target: list[str]) -> Failures | None:
        """Among the faces with these roles in `column`, or among all if there is no such column."""
        if not len(self.failed):
            return None
        faces = self.attempted
        if column not in faces:
            return Failures.of(_failed_samples(faces), _failed_samples(faces))
        queries = faces[faces[column].isin(query)]
        targets = faces[faces[column].isin(target)]
        return Failures.of(_failed_samples(queries), _failed_samples(targets))


def _failed_samples(faces: pd.DataFrame) -> Array:
    """For each image or template, whether it failed. A template does only if all its images do."""
    usable_images = np.bincount(Templates.of(faces).owners, ~faces["failed"].to_numpy())
    return np.asarray(usable_images == 0)


def build_protocol(
    selection: Selection,
    options: RunOptions,
    seed: int,
    *,
    lists: Lists | None = None,
    learners: list[str],
    has_images: bool = True,
) -> Protocol:
    """The protocol that the options name, with training, dev and test faces kept apart.

    `learners` are the labels of the contenders that learn. If there are none and no images either,
    no method could ever use training faces, so none are set aside.
    """
    name = options.protocol_name
    if isinstance(lists, Distribution):
        protocol = _data_set_protocol(name, selection, lists)
    elif isinstance(lists, TemplateLists):
        protocol = _template_lists_protocol(name, selection, lists)
    elif isinstance(lists, PairList):
        protocol = _pairs_protocol(selection, lists, seed, learners)
    elif name == "kfold":
        protocol = _kfold_protocol(selection, options.folds, seed)
    elif name == "holdout":
        protocol = _holdout_protocol(selection, seed)
    else:
        protocol = _split_protocol(selection, seed, needs_training=bool(learners) or has_images)
        if options.template_size > 1:
            protocol = _group_into_templates(protocol, selection, options.template_size)
    protocol = _separate_training(protocol, options.allow_overlap)
    protocol = _separate_dev(protocol, options.allow_overlap)
    if options.calibrate:
        protocol = _hold_out_dev(protocol, seed)
    return _with_uniform_folds(protocol)


def pictures_of(table: pd.DataFrame) -> "pd.Series[str]":
    """A name for each face that is equal for copies of one picture, as far as is known."""
    return table[next(name for name in ("original", "digest", "path") if name in table)]


# Protocols from the columns of a table.


def _split_protocol(selection: Selection, seed: int, needs_training: bool = True) -> Protocol:
    table = selection.table
    columns = [name for name in table.columns if FOLD_COLUMN.fullmatch(name)]
    columns.sort(key=lambda name: (len(name), name))
    if columns and "split" not in table:
        return Protocol("split", table, [_blufr_fold(selection, name) for name in columns])
    notes = []
    if columns:
        notes.append(
            f"The column split is used, and not {some_of(columns)}. Remove it to get those folds."
        )
    if "split" not in table and not needs_training:
        table = table.assign(split="test")
    elif "split" not in table:
        subjects = np.random.default_rng(seed).permutation(sorted(set(table["subject"])))
        trained = subjects[: len(subjects) // 2]
        table = table.assign(split=np.where(table["subject"].isin(trained), "train", "test"))
        notes.append(
            f"There is no split column, so {len(trained):,} of the {len(subjects):,} subjects, "
            f"drawn with seed {seed}, train and the others are tested."
        )
    failures = selection.failures("split", ["test", "probe"], ["test", "gallery"])
    fold = replace(_fold_from_column(table, "split"), failures=failures)
    return Protocol("split", table, [fold], notes=tuple(notes))


def _fold_from_column(table: pd.DataFrame, column: str) -> Fold:
    train, dev, test, gallery, probe = (
        np.flatnonzero(table[column] == role)
        for role in ("train", "dev", "test", "gallery", "probe")
    )
    if len(test) and not len(gallery) and not len(probe):
        return Fold(train, test, test, dev=dev)
    if len(gallery) and len(probe) and not len(test):
        return Fold(train, probe, gallery, dev=dev)
    raise DistlbpError(
        f"The {column} column must mark either test faces, or gallery and probe faces; it has "
        f"{len(test):,} test, {len(gallery):,} gallery and {len(probe):,} probe."
    )


def _blufr_fold(selection: Selection, column: str) -> Fold:
    """As BLUFR defines it: gallery and probes are verified as one set, and searched too."""
    table = selection.table
    if "template" in table:
        roles = table[table["template"] != ""].groupby(["subject", "template"])[column].nunique()
        mixed = [f"{name} of {subject}" for subject, name in roles.index[roles > 1]]
        if mixed:
            raise DistlbpError(
                f"{column} gives several roles to the images of the templates {some_of(mixed)}. "
                "Give each role its own template."
            )
    fold = _fold_from_column(table, column)
    searches = () if fold.query is fold.target else ((fold.query, fold.target),)
    tested = ["test", "gallery", "probe"]
    failures = selection.failures(column, tested, tested)
    return Fold(fold.train, fold.tested, fold.tested, None, searches, fold.dev, failures)


def _group_into_templates(protocol: Protocol, selection: Selection, size: int) -> Protocol:
    """Group each tested subject's images `size` at a time, in order, and drop those left over."""
    table = protocol.table
    if "split" not in table:
        raise DistlbpError("`template_size` needs one split column, and not split_1, split_2, ….")
    if "template" in table:
        raise DistlbpError("The source has a template column, so `template_size` does not apply.")
    numbers, is_complete = _number_templates(table, size)
    fold = protocol.folds[0]
    query, target, dev = (rows[is_complete[rows]] for rows in (fold.query, fold.target, fold.dev))
    if not len(query) or not len(target):
        raise DistlbpError(f"No test subject has the {size} images that a template needs.")
    fold = Fold(fold.train, query, target, dev=dev, failures=_unformed_templates(selection, size))
    protocol = replace(protocol, table=table.assign(template=numbers.astype(str)), folds=[fold])
    return protocol.with_notes(
        f"A sample is a template of {size} images, and two score the mean of their images."
    )


def _number_templates(table: pd.DataFrame, size: int) -> tuple[Array, Array]:
    """Each face's template among those of its subject, and whether that has all its images."""
    groups = table.groupby([name for name in ("split", "subject") if name in table])
    numbers = groups.cumcount().to_numpy() // size
    return numbers, (numbers + 1) * size <= groups["path"].transform("size").to_numpy()


def _unformed_templates(selection: Selection, size: int) -> Failures | None:
    """A template has failed if it could have been formed but for the failed images."""
    faces = selection.attempted
    _, is_complete = _number_templates(faces, size)
    _, is_formed = _number_templates(selection.table, size)
    usable = selection.usable[is_formed]
    failed = np.setdiff1d(faces.index[is_complete], usable)
    # Every template has as many images, so the share of images is that of templates.
    templates = Selection(selection.listed, usable, failed)
    return templates.failures("split", ["test", "probe"], ["test", "gallery"])


def _holdout_protocol(selection: Selection, seed: int) -> Protocol:
    """For choosing parameters: test on a third of the training subjects, and train on the rest."""
    split = _split_protocol(selection, seed)
    rows = split.folds[0].train
    subjects = pd.factorize(split.table["subject"].iloc[rows], sort=True)[0]
    if len(set(subjects)) < 4:
        raise DistlbpError(f"Holding out needs 4 training subjects; got {len(set(subjects))}.")
    rng = np.random.default_rng(seed)
    is_held_out = (rng.permutation(subjects.max() + 1) % 3 == 0)[subjects]
    rank_in_subject = pd.Series(rng.random(len(rows))).groupby(subjects).rank().to_numpy()
    test = rows[is_held_out & (rank_in_subject <= _MOST_HELD_OUT_IMAGES)]
    failures = selection.failures("split", ["train"], ["train"])
    fold = Fold(rows[~is_held_out], test, test, failures=failures)
    note = "These figures are for held-out training subjects. The test faces take no part."
    return Protocol("holdout", split.table, [fold], notes=(note,))


def _kfold_protocol(selection: Selection, count: int, seed: int) -> Protocol:
    """Identification by image: each fold's probes are searched among all the other images."""
    listed = selection.listed.drop(columns=["split", "template"], errors="ignore")
    selection = replace(selection, listed=listed)
    table = selection.table
    subjects = pd.factorize(table["subject"], sort=True)[0]
    # Dealing the images out subject by subject stratifies the folds and evens their sizes.
    order = np.lexsort((np.random.default_rng(seed).permutation(len(table)), subjects))
    # Copies are dealt as one, so that none is in the gallery while another is a probe.
    pictures = pd.factorize(pictures_of(table))[0]
    has_mate = pd.Series(pictures).groupby(subjects).transform("nunique").to_numpy() > 1
    dealt = pd.unique(pictures[order[has_mate[order]]])
    if len(dealt) < count:
        raise DistlbpError(
            f"{count} folds need at least {count} images of subjects who have two or more; "
            f"there are {len(dealt)}."
        )
    failures = selection.failures("split", [], [])
    folds = []
    for number in range(count):
        is_in_fold = np.isin(pictures, dealt[number::count])
        probes = np.flatnonzero(is_in_fold & has_mate)
        gallery = np.flatnonzero(~is_in_fold)
        folds.append(Fold(gallery, probes, gallery, failures=failures))
    protocol = Protocol("kfold", table, folds, shares_subjects=True, searches_training=True)
    if has_mate.all():
        return protocol
    return protocol.with_notes(
        f"{np.sum(~has_mate):,} images have no mate, and are in every gallery but are never probes."
    )


# Protocols from lists.


def _data_set_protocol(name: str, selection: Selection, lists: Distribution) -> Protocol:
    """A data set's own lists of training, query and target images."""
    train, query, target = (
        selection.usable.searchsorted(rows[np.isin(rows, selection.usable)])
        for rows in (lists.train, lists.query, lists.target)
    )
    failures = selection.failures("split", ["test", "probe"], ["test", "gallery"])
    return Protocol(
        name,
        selection.table,
        [Fold(train, query, target, failures=failures)],
        lists.masks,
        lists.notes,
        shares_subjects=lists.overlap_is_defined,
        shares_images=lists.overlap_is_defined,
    )


def _template_lists_protocol(name: str, selection: Selection, lists: TemplateLists) -> Protocol:
    """A data set's own pairs of templates, and its searches."""
    listed = lists.pair_list.rows(selection.listed).drop(columns="fold")
    pairs, failures, notes = _usable_pairs(selection, listed)
    searches = tuple(
        (
            np.flatnonzero(np.isin(selection.usable, probes)),
            np.flatnonzero(np.isin(selection.usable, gallery)),
        )
        for probes, gallery in lists.searches
    )
    fold = _fold_from_pairs(Templates.of(selection.table), _NO_ROWS, pairs)
    fold = replace(fold, searches=searches, failures=failures)
    return Protocol(name, selection.table, [fold], notes=(*lists.notes, *notes), pooling="features")


def _pairs_protocol(
    selection: Selection, pair_list: PairList, seed: int, learners: list[str]
) -> Protocol:
    """Each fold's model and threshold come from other people.

    A model's scores for its own training people are too good to set a threshold by. So the next
    fold's pairs are scored too, and only the people of the remaining folds train.
    """
    pairs = pair_list.rows(selection.listed)
    if "genuine" not in pairs:
        listed_subjects = pd.factorize(selection.listed["subject"])[0].astype(np.int32)
        pairs["genuine"] = listed_subjects[pairs["query"]] == listed_subjects[pairs["target"]]
    ignored = ["split"] if pair_list.of_templates else ["split", "template"]
    selection = replace(selection, listed=selection.listed.drop(columns=ignored, errors="ignore"))
    pairs, failures, notes = _usable_pairs(selection, pairs)
    table = selection.table
    subjects = pd.factorize(table["subject"])[0]

    def faces_of_people_in(some_pairs: pd.DataFrame) -> Array:
        rows = np.concatenate([renumbered(some_pairs[side].to_numpy())[0] for side in SIDES])
        return np.isin(subjects, subjects[rows])

    numbers = pairs.pop("fold")
    is_one_fold = numbers.min() == numbers.max()
    parts = [pairs] if is_one_fold else [part for _, part in pairs.groupby(numbers)]
    people = [faces_of_people_in(part) for part in parts]
    shared = sorted(set(table["subject"][np.sum(people, axis=0) > 1]))
    if shared and learners:
        raise DistlbpError(
            f"Folds must not share people when {some_of(learners)} learns from them, but these "
            f"do: {some_of(shared)}. Use a method that learns nothing, or give `models`."
        )
    if shared:
        notes.append(f"The folds share {len(shared):,} of their people. No model learns from them.")
    # With one or two folds, the people who train and set the threshold come from outside the list.
    may_train = np.any(people, axis=0) if len(parts) > 2 else np.ones(len(table), bool)
    templates = Templates.of(table)
    folds = []
    for number, test in enumerate(parts):
        trains = may_train & ~people[number]
        for_threshold = None
        if not is_one_fold:
            for_threshold = parts[(number + 1) % len(parts)]
        elif not pair_list.of_templates:
            is_copy = pictures_of(table).duplicated().to_numpy()
            for_threshold = _draw_pairs(table["subject"], np.flatnonzero(trains & ~is_copy), seed)
        if for_threshold is None:
            scored = test
            notes.append(
                "The list has no folds and nobody sets a threshold, so there is no accuracy."
            )
        else:
            scored = pd.concat([test.assign(is_test=True), for_threshold.assign(is_test=False)])
            trains &= ~faces_of_people_in(for_threshold)
        fold = _fold_from_pairs(templates, np.flatnonzero(trains), scored)
        # The folds' pairs are evaluated together, so each has the whole list's failures.
        folds.append(replace(fold, failures=failures))
    if not pair_list.of_templates:
        notes += _note_listed_copies(table, pairs)
    return Protocol("pairs", table, folds, notes=tuple(notes))


def _usable_pairs(
    selection: Selection, pairs: pd.DataFrame
) -> tuple[pd.DataFrame, Failures | None, list[str]]:
    """The pairs that can be scored, as rows of the usable faces; the failures; and notes.

    A template goes on without its failed images.
    """
    listed = selection.listed
    if len(selection.usable) == len(listed):
        return pairs, None, []
    template_of = Templates.of(listed).owners

    def pairs_among(rows: Array) -> pd.DataFrame:
        """As positions in `rows`. Any image of a template stands for it."""
        position = np.full(len(listed), -1, np.int32)
        position[template_of[rows]] = np.arange(len(rows))
        moved = pairs.assign(**{side: position[template_of][pairs[side]] for side in SIDES})
        return moved[(moved["query"] >= 0) & (moved["target"] >= 0)]

    usable = pairs_among(selection.usable)
    if usable.empty:
        raise DistlbpError("Every listed pair has an image that cannot be used.")
    failures = None
    if len(selection.failed):
        faces = selection.attempted.reset_index(drop=True)
        attempted = pairs_among(selection.attempted.index.to_numpy())
        sample_of = Templates.of(faces).owners
        query, target = (sample_of[attempted[side]] for side in SIDES)
        has_failed = _failed_samples(faces)
        genuine = attempted["genuine"].to_numpy()
        failures = Failures.of(has_failed, has_failed, (query, target, genuine))
    lost = len(pairs) - len(usable)
    notes = [f"{lost:,} pairs are left out, as an image of theirs cannot be used."] if lost else []
    return usable, failures, notes


def _fold_from_pairs(templates: Templates, train: Array, pairs: pd.DataFrame) -> Fold:
    """`pairs` holds rows of the table, each of which stands for its template."""
    query, query_positions = templates.containing(pairs["query"].to_numpy())
    target, target_positions = templates.containing(pairs["target"].to_numpy())
    return Fold(train, query, target, pairs.assign(query=query_positions, target=target_positions))


def _note_listed_copies(table: pd.DataFrame, pairs: pd.DataFrame) -> list[str]:
    pictures = pd.factorize(pictures_of(table))[0]
    same = pairs[pictures[pairs["query"]] == pictures[pairs["target"]]]
    if same.empty:
        return []
    paths = table["path"].to_numpy()
    copies = paths[same["query"]] + " with " + paths[same["target"]]
    return [
        f"{len(copies):,} of the {len(pairs):,} listed pairs compare an image with a copy of "
        f"itself, and count as listed: {some_of(copies)}."
    ]


def _draw_pairs(subjects: "pd.Series[str]", rows: Array, seed: int) -> pd.DataFrame | None:
    """As many genuine as impostor pairs, among a fifth of these rows' people, if those suffice."""
    rng = np.random.default_rng(seed)
    codes = pd.factorize(subjects.iloc[rows], sort=True)[0]
    is_drawn = rng.permutation(codes.max(initial=0) + 1) % 5 == 0
    rows = rows[is_drawn[codes]]
    codes = pd.factorize(subjects.iloc[rows])[0]
    if not 1 < len(set(codes)) < len(rows):
        return None
    genuine = genuine_pairs(codes, 1, _DRAWN_THRESHOLD_PAIRS, rng)
    drawn = np.concatenate([genuine, impostor_pairs(codes, 1, len(genuine), rng)])
    pairs = pd.DataFrame(rows[drawn], columns=list(SIDES))
    return pairs.assign(genuine=np.arange(len(drawn)) < len(genuine))


# What holds for every protocol.


def _separate_training(protocol: Protocol, allow_overlap: bool) -> Protocol:
    """Refuse subjects who are both trained on and tested, and keep test images out of training."""
    table = protocol.table.assign(original=pictures_of(protocol.table))
    by_path: dict[str, dict[str, dict[str, Any]]] = {"shared_subjects": {}, "shared_images": {}}
    folds = []
    for fold in protocol.folds:
        if not len(fold.train):
            folds.append(fold)
            continue
        training = table.iloc[fold.train]
        test = table.iloc[fold.query if protocol.searches_training else fold.tested]
        shared = overlap(training, test)
        if shared["shared_subjects"] and not (protocol.shares_subjects or allow_overlap):
            names = sorted(set(training["subject"]) & set(test["subject"]))
            raise DistlbpError(
                f"{len(names):,} subjects are in both training and test ({some_of(names)}), so the "
                "figures would be too good. Give each subject one split, or pass `allow_overlap`."
            )
        if not protocol.searches_training:
            for kind, entries in by_path.items():
                entries.update({entry["paths"][0]: entry for entry in shared[kind]})
        is_copy = are_test_images(training, test)
        folds.append(fold if protocol.shares_images else replace(fold, train=fold.train[~is_copy]))
    notes = []
    if by_path["shared_images"] and not protocol.shares_images:
        paths = some_of(by_path["shared_images"])
        notes.append(f"Training leaves out the images that duplicate a test image: {paths}.")
    if by_path["shared_subjects"] and not protocol.shares_subjects:
        notes.append(f"{len(by_path['shared_subjects']):,} test subjects are in training too.")
    findings = {kind: list(entries.values()) for kind, entries in by_path.items()}
    return replace(protocol, folds=folds, findings=findings).with_notes(*notes)


def _separate_dev(protocol: Protocol, allow_overlap: bool) -> Protocol:
    """Leave out the dev faces whose picture or, unless allowed, subject is in training or test."""
    table = protocol.table
    identities = [pictures_of(table)] if allow_overlap else [pictures_of(table), table["subject"]]
    folds = []
    notes = []
    for fold in protocol.folds:
        dev = fold.dev
        if len(dev):
            others = np.r_[fold.train, fold.tested]
            is_shared = np.any([is_among(e.iloc[dev], e.iloc[others]) for e in identities], axis=0)
            if is_shared.any():
                notes.append(
                    f"{is_shared.sum():,} dev images are left out, as their subjects or pictures "
                    "are in training or test."
                )
            dev = dev[~is_shared]
            if not _has_both_kinds_of_pair(table.iloc[dev]):
                dev = _NO_ROWS
                notes.append(
                    "The dev faces lack genuine or impostor pairs, so they set no threshold."
                )
        folds.append(replace(fold, dev=dev))
    return replace(protocol, folds=folds).with_notes(*notes)


def _has_both_kinds_of_pair(table: pd.DataFrame) -> bool:
    samples = Templates.of(table).sample_table(table.reset_index(drop=True))
    return samples["subject"].nunique() > 1 and mated_subjects(samples) > 0


def _hold_out_dev(protocol: Protocol, seed: int) -> Protocol:
    """Find dev faces for each fold that has none."""
    table = protocol.table
    pictures = pictures_of(table)
    folds = []
    notes = []
    for fold in protocol.folds:
        if len(fold.dev):
            folds.append(fold)
        elif fold.pairs is not None and fold.has_threshold_pairs and "template" not in table:
            # The images of the pairs that set the accuracy's threshold are held out already.
            pairs = fold.pairs[~fold.pairs["is_test"]]
            dev = np.union1d(fold.query[pairs["query"]], fold.target[pairs["target"]])
            folds.append(replace(fold, dev=dev))
        else:
            is_dev = held_out(table["subject"].iloc[fold.train], CALIBRATION_ONE_IN, seed)
            dev = fold.train[is_dev]
            train = fold.train[~is_dev]
            is_copy = is_among(pictures.iloc[train], pictures.iloc[dev])
            folds.append(replace(fold, train=train[~is_copy], dev=dev))
            notes.append(
                "A fifth of the training subjects is held out, to set thresholds and calibrate."
            )
    return replace(protocol, folds=folds).with_notes(*notes)


def _with_uniform_folds(protocol: Protocol) -> Protocol:
    """A mean needs a figure from every fold, so all have dev faces and failure rates, or none."""
    folds = protocol.folds
    if not all(len(fold.dev) for fold in folds):
        folds = [replace(fold, dev=_NO_ROWS) for fold in folds]
    failures = [fold.failures for fold in folds if fold.failures]
    if not any(each.enrol or each.acquire for each in failures):
        folds = [replace(fold, failures=None) for fold in folds]
    return replace(protocol, folds=folds)
