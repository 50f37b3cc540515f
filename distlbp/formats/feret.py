"""Grey FERET's gallery and four probe sets."""

import re
from collections import defaultdict

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import IMAGE_EXTENSION
from distlbp.formats.distribution import (
    NO_EYES,
    DataSetFolder,
    Distribution,
    file_stem,
    join_lists,
    merge_probe_sets,
    read_eye_file,
    with_eyes,
)
from distlbp.formats.files import word_lines
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike

_PROBE_SETS = ("fb", "fc", "dup1", "dup2")
_TRAINING_LISTS = ("training", "feret_training")
_LIST_EXTENSIONS = ("xml", "srt", "txt")
_IMAGE_NAME = re.compile(r"\d{5}[a-z]{2}\d{3}[a-z]*_\d{6}")
#: Without a training list, one in this many of the subjects that only fb tests is trained on.
_TRAINING_STEP = 3


def read_feret(root: PathLike) -> Distribution:
    """Read grey FERET: at any depth, the images, ``coords.3368`` and the five lists.

    The table has a 0/1 column for each probe set. Without a training list, some subjects move
    from fb to training, and the mask is named ``fb-unseen``.
    """
    folder = DataSetFolder(root, "FERET")
    coordinates = folder.require("coords.3368")
    eyes = read_eye_file(coordinates)
    images = _find_images(folder)

    def read_faces(image_list: Location) -> pd.DataFrame:
        names = _read_image_list(image_list)
        # A missing image stays listed, so that ingest can name it.
        paths = [_choose_original(folder, images.get(name, [f"{name}.tif"])) for name in names]
        table = pd.DataFrame({"path": paths, "subject": [name[:5] for name in names]})
        return with_eyes(table, (eyes.get(name, NO_EYES) for name in names))

    gallery = read_faces(folder.require(*_list_names("fa")))
    sets = {name: read_faces(folder.require(*_list_names(name))) for name in _PROBE_SETS}
    probes, masks = merge_probe_sets(sets)
    training_list = folder.find(*_list_names(*_TRAINING_LISTS))
    if training_list:
        train = read_faces(training_list)
        note = f"Training uses the list {training_list.name}."
    else:
        train = _choose_training_faces(folder, gallery, sets)
        probes = probes[~probes["subject"].isin(train["subject"])]
        masks = {("fb-unseen" if name == "fb" else name): rule for name, rule in masks.items()}
        note = (
            f"There is no training list, so training uses the fa and fb images of "
            f"{train['subject'].nunique():,} subjects who are in no other probe set. fb-unseen is "
            f"the other {probes['fb'].sum():,} of fb's {len(sets['fb']):,} probes. For all of fb, "
            "add a list training.txt."
        )
    return join_lists(
        folder,
        train=train,
        query=probes,
        target=gallery,
        masks=masks,
        eye_source=str(coordinates),
        notes=[note],
    )


def _list_names(*names: str) -> list[str]:
    return [f"{name}.{extension}" for name in names for extension in _LIST_EXTENSIONS]


def _read_image_list(location: Location) -> list[str]:
    """The image names in a signature set or a text file, without folders and extensions."""
    if location.name.lower().endswith(".xml"):
        entries = read_signature_set(location)["path"].tolist()
    else:
        entries = [word for _, words in word_lines(location) for word in words]
    names = [file_stem(entry).lower() for entry in entries]
    odd = [entry for entry, n in zip(entries, names, strict=True) if not _IMAGE_NAME.fullmatch(n)]
    if odd or not names:
        raise DistlbpError(
            f"{location} must list grey FERET images, such as 00001fa010_930831.tif, "
            f"but has {some_of(odd, 3) or 'nothing'}."
        )
    return list(dict.fromkeys(names))


def _find_images(folder: DataSetFolder) -> dict[str, list[str]]:
    """The paths of the image files, by their lower-case names without extensions."""
    images = defaultdict(list)
    for path in folder.files:
        name = file_stem(path).lower()
        if IMAGE_EXTENSION.search(path) and _IMAGE_NAME.fullmatch(name):
            images[name].append(path)
    if not images:
        raise DistlbpError(
            f"There are no grey FERET images, such as 00001fa010_930831.tif, under {folder.root}. "
            "Unpack them if they end in .bz2. Color FERET's lists and eyes are not read."
        )
    return images


def _choose_original(folder: DataSetFolder, copies: list[str]) -> str:
    """The original among files of one name: the eyes would not fit a cropped copy."""
    originals = [path for path in copies if path.lower().endswith(".tif")] or copies
    if len(originals) > 1 and len({(folder.root / path).size() for path in originals}) > 1:
        raise DistlbpError(
            f"{folder.root} has different files for one image: {some_of(originals)}. "
            "Keep only the original there."
        )
    return originals[0]


def _choose_training_faces(
    folder: DataSetFolder, gallery: pd.DataFrame, sets: dict[str, pd.DataFrame]
) -> pd.DataFrame:
    """The fa and fb images of some subjects whom fc, dup1 and dup2 do not need."""
    needed = {subject for name in _PROBE_SETS[1:] for subject in sets[name]["subject"]}
    spare = sorted(set(sets["fb"]["subject"]) - needed)[::_TRAINING_STEP]
    if not spare:
        raise DistlbpError(f"{folder.root} needs a list training.txt of the images to train on.")
    both = pd.concat([gallery, sets["fb"]])
    return both[both["subject"].isin(spare)]
