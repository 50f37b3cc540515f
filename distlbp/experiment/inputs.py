"""What an experiment is given, read without any image or worker: lists, samples and contenders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.evaluation.masks import check_mask_forms
from distlbp.experiment.contenders import DEFAULT_METHODS, Contender, Imported, contenders_of
from distlbp.experiment.settings import Experiment, path_of
from distlbp.formats.cas_peal import read_cas_peal
from distlbp.formats.columns import LANDMARKS
from distlbp.formats.distribution import Distribution
from distlbp.formats.feret import read_feret
from distlbp.formats.frgc import read_frgc
from distlbp.formats.ijb import TemplateLists, linked_subjects, read_ijb
from distlbp.formats.pairs import PairList
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_source
from distlbp.formats.verification_sets import is_verification_set
from distlbp.locations import Location
from distlbp.stages.embeddings import require_listed_order
from distlbp.stages.pictures import Pictures, Source, is_zarr_group
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.features import Features
from distlbp.stores.samples import Samples
from distlbp.stores.store import is_store, stored_kind

_DATA_SETS: dict[str, Callable[[Location], Distribution | TemplateLists]] = {
    "frgc-1": partial(read_frgc, experiment=1),
    "frgc-2": partial(read_frgc, experiment=2),
    "frgc-4": partial(read_frgc, experiment=4),
    "feret": read_feret,
    "cas-peal": read_cas_peal,
    "ijb-b": partial(read_ijb, name="ijbb"),
    "ijb-c": partial(read_ijb, name="ijbc"),
}
_IMAGE_OPTIONS = ("detect", "detector", "frontalize", "mesh", "noise", "show_faces")
_LOOKED_FOR = 32


@dataclass(frozen=True)
class Inputs:
    """
    Attributes
    ----------
    listed : every sample as the source lists it. Only a store's have an array to read.
    images : what to ingest; None if no image is needed
    lacks_images : there are none at all, so no method could ever train on this source
    """

    experiment: Experiment
    contenders: list[Contender]
    lists: Distribution | TemplateLists | PairList | None
    listed: Samples
    images: Source | None
    lacks_images: bool = False
    notes: tuple[str, ...] = ()

    @property
    def learners(self) -> list[str]:
        return [each.label for each in self.contenders if each.learns]


def read_inputs(source: Source, experiment: Experiment) -> Inputs:
    if experiment.where is not None:
        Rule.parse(experiment.where)
    check_mask_forms(experiment.masks or {})
    lists, path = _lists(path_of(source), experiment), path_of(source)
    kind = (
        stored_kind(path) if path and is_store(path) else getattr(source, "attrs", {}).get("kind")
    )
    if kind == "features" and (path or isinstance(source, xr.Dataset)):
        features = Features.open(source if isinstance(source, xr.Dataset) else path or "")
        contenders = contenders_of(experiment, (), features)
        if any(each.needs_images for each in contenders) or _image_options(experiment):
            raise DistlbpError(
                f"{features.samples.location} holds features and no images, so `methods`, `models` "
                "and the options for images do not apply. Give the faces instead."
            )
        return Inputs(experiment, contenders, lists, features.samples, None, lacks_images=True)
    notes: tuple[str, ...] = ()
    if isinstance(lists, PairList) and lists.source:
        notes = ("The images are those that the list of pairs holds.",) * (path != lists.source)
        source = path = lists.source
    elif kind == "faces" and path:
        return Inputs(
            experiment, contenders_of(experiment), lists, Samples.open(path, "faces"), source
        )

    if isinstance(lists, Distribution | TemplateLists):
        source = table = lists.table
    else:
        table = _table(source, experiment, lists)
    is_unnamed = bool((table["subject"] == "").any())
    if isinstance(lists, PairList) and is_unnamed:
        linked = linked_subjects(lists.rows(table.assign(subject="")), len(table))
        source = table = table.assign(subject=linked)
        notes += ("The source names no subjects, so the genuine pairs say who is who.",)
    lacks_images = bool(experiment.embeddings) and _lacks_images(table)
    defaults: tuple[str, ...] = () if lacks_images else DEFAULT_METHODS
    if isinstance(lists, TemplateLists):
        defaults = () if experiment.embeddings else ("lbp-chi2",)
    contenders = contenders_of(experiment, defaults)
    for each in contenders:
        if isinstance(each, Imported):
            each.embeddings.check_count(len(table))
    needs_images = (
        any(each.needs_images for each in contenders)
        or _image_options(experiment)
        or "location" not in table
    )
    listed = _without_array(table.drop(columns="location", errors="ignore"), path)
    inputs = Inputs(experiment, contenders, lists, listed, source, lacks_images, notes)
    is_anonymous = isinstance(lists, PairList) and (is_unnamed or lists.source)
    if is_anonymous and inputs.learners and not experiment.allow_overlap:
        raise DistlbpError(
            f"Nothing names the people of these pairs, so {inputs.learners[0]} might learn from "
            "those that it is tested on. Use a method that learns nothing, give `models`, name "
            "the subjects by a manifest or `pattern`, or pass `allow_overlap`."
        )
    if needs_images:
        return inputs
    if isinstance(lists, TemplateLists):
        listed = replace(listed, table=listed.table.drop(columns=list(LANDMARKS)))
    return replace(inputs, listed=listed, images=None)


def _lists(
    root: Location | None, experiment: Experiment
) -> Distribution | TemplateLists | PairList | None:
    if experiment.pairs:
        return PairList.read(experiment.pairs)
    if read := _DATA_SETS.get(experiment.protocol_name):
        if not (root and root.is_folder()) or is_store(root):
            raise DistlbpError(
                f"The protocol {experiment.protocol} takes the data set's root folder."
            )
        return read(root)
    if root and root.exists() and not root.is_folder() and is_verification_set(root):
        is_chosen = experiment.protocol or experiment.where or experiment.min_images > 1
        return None if is_chosen else PairList.read(root)
    return None


def _table(source: Source, experiment: Experiment, pairs: PairList | None) -> pd.DataFrame:
    path = path_of(source)
    if path and experiment.embeddings:
        require_listed_order(path)
    is_labelled = pairs is not None and pairs.genuine is not None
    if path and (experiment.embeddings or is_labelled) and not is_zarr_group(path):
        return read_source(
            path,
            pattern=experiment.pattern,
            require_subject=not is_labelled,
            needs_images=not experiment.embeddings,
        )
    return Pictures.of(source, experiment.pattern).table


def _image_options(experiment: Experiment) -> bool:
    return any(getattr(experiment, name) for name in _IMAGE_OPTIONS)


def _lacks_images(table: pd.DataFrame) -> bool:
    """Judged by a few, spread over the table. If only some are missing, ingest names them."""
    if "location" not in table:
        return False
    some = table["location"].iloc[:: -(-len(table) // _LOOKED_FOR)]
    return not any(place and Location.of(place).exists() for place in some)


def _without_array(table: pd.DataFrame, source: Location | None) -> Samples:
    layout = Layout(("sample",), (len(table),), (len(table),), "uint8")
    array = ChunkedArray((source or Location("The source")) / "rows", layout)
    return Samples(array, np.arange(len(table)), table, {})
