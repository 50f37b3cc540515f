"""FRGC 2's experiments 1, 2 and 4."""

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.distribution import (
    NO_EYES,
    DataSetFolder,
    Distribution,
    Eyes,
    join_lists,
    parse_eyes,
    with_eyes,
)
from distlbp.formats.files import xml_elements
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike

_EXPERIMENTS = (1, 2, 4)
_MASKS = ("I", "II", "III")
_EYE_TAGS = ("RightEyeCenter", "LeftEyeCenter")


def read_frgc(root: PathLike, experiment: int) -> Distribution:
    """Read one experiment from the folder that holds ``BEE_DIST`` and ``nd1``.

    The table has `recording`, and in Experiment 2 `template`.
    """
    if experiment not in _EXPERIMENTS:
        raise DistlbpError(f"FRGC's still-image experiments are 1, 2 and 4, not {experiment}.")
    folder = DataSetFolder(root, "FRGC")
    if not any(path.lower().startswith("bee_dist/") for path in folder.files):
        raise DistlbpError(f"{folder.root} has no BEE_DIST. Give the folder that holds it and nd1.")
    prefix = f"FRGC2.0/signature_sets/experiments/FRGC_Exp_2.0.{experiment}"
    target_list = folder.require(f"{prefix}_Target.xml")
    query_list = folder.find(f"{prefix}_Query.xml")
    if experiment == 4:  # The others may compare the targets with themselves.
        query_list = folder.require(f"{prefix}_Query.xml")
    train_list = folder.require(f"{prefix}_Training.xml", f"{prefix[:-1]}1_Training.xml")
    metadata = folder.require("FRGC2.0/metadata/FRGC_2.0_Metadata.xml")
    eyes = _read_eyes(metadata)

    def read_faces(signature_set: Location) -> pd.DataFrame:
        table = read_signature_set(signature_set)
        table["path"] = table["path"].map(folder.path_on_disk)
        return with_eyes(table, (eyes.get(name, NO_EYES) for name in table["recording"]))

    train = read_faces(train_list)
    target = read_faces(target_list)
    query = read_faces(query_list) if query_list else target
    if query.equals(target):
        query = target
    shape = (query["template"].nunique(), target["template"].nunique())
    masks = {
        name: _check_mask(
            folder.require(f"FRGC2.0/Experiment{experiment}/output/mask{name}.mtx"), shape
        )
        for name in _MASKS
    }
    found = join_lists(
        folder,
        train=train.assign(template=""),
        query=query,
        target=target,
        masks=masks,
        eye_source=str(metadata),
    )
    if shape == (len(query), len(target)):  # Every signature is one image.
        del found.table["template"]
    return found


def _check_mask(location: Location, shape: tuple[int, int]) -> str:
    """The URL of a mask, if it has the shape (queries, targets)."""
    mask = BeeMatrix.open(location)
    if not mask.is_mask or mask.shape != shape:
        raise DistlbpError(
            f"{location} is a {'mask' if mask.is_mask else 'score matrix'} of {mask.shape[0]:,} × "
            f"{mask.shape[1]:,}, but the signature sets need a mask of {shape[0]:,} queries × "
            f"{shape[1]:,} targets. Use the lists and masks of one distribution, unedited."
        )
    return location.url


def _read_eyes(metadata: Location) -> dict[str, Eyes]:
    """The eyes of each recording that has both."""
    eyes: dict[str, Eyes] = {}
    recording = ""
    points: dict[str, list[str]] = {}
    for tag, attributes, _ in xml_elements(metadata):
        if tag == "Recording":
            recording, points = attributes.get("recording_id", ""), {}
        elif tag in _EYE_TAGS and recording:
            points[tag] = [attributes.get(axis, "") for axis in "xy"]
            words = [word for point in points.values() for word in point if word]
            if len(words) == 4:
                eyes[recording] = parse_eyes(words, f"{metadata}, recording {recording}")
    return eyes
