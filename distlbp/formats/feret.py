"""Grey FERET's gallery and four probe sets."""

import re
from collections import defaultdict

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import IMAGE_EXTENSION
from distlbp.formats.distribution import (
    NO_EYES,
    Distribution,
    Tree,
    assemble,
    merge_probe_sets,
    read_eye_file,
    stem,
    with_eyes,
)
from distlbp.formats.files import word_lines
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike

_FERET_PROBES = ("fb", "fc", "dup1", "dup2")
_TRAINING_LISTS = ("training", "feret_training")
_LIST_EXTENSIONS = ("xml", "srt", "txt")
_FERET_NAME = re.compile(r"\d{5}[a-z]{2}\d{3}[a-z]*_\d{6}")
#: Without a training list, one in this many of the subjects that only fb tests is trained on.
_TRAINING_STEP = 3


def read_feret(root: PathLike) -> Distribution:
    """Read grey FERET: at any depth, the images, ``coords.3368`` and the five lists.

    The table has a 0/1 column for each probe set. Without a training list, some subjects move
    from fb to training, and the mask is named ``fb-unseen``.
    """
    tree = Tree(root, "FERET")
    coordinates = tree.require("coords.3368")
    eyes, images = read_eye_file(coordinates), _feret_images(tree)

    def faces(image_list: Location) -> pd.DataFrame:
        names = _feret_list(image_list)
        paths = [_choose(tree, images[name]) if name in images else f"{name}.tif" for name in names]
        table = pd.DataFrame({"path": paths, "subject": [name[:5] for name in names]})
        return with_eyes(table, (eyes.get(name, NO_EYES) for name in names))

    gallery = faces(tree.require(*_list_names("fa")))
    sets = {name: faces(tree.require(*_list_names(name))) for name in _FERET_PROBES}
    probes, masks = merge_probe_sets(sets)
    if training_list := tree.find(*_list_names(*_TRAINING_LISTS)):
        train, note = faces(training_list), f"Training uses the list {training_list.name}."
    else:
        train = _spare_subjects(tree, gallery, sets)
        probes = probes[~probes["subject"].isin(train["subject"])]
        masks = {("fb-unseen" if name == "fb" else name): rule for name, rule in masks.items()}
        note = (
            f"There is no training list, so training uses the fa and fb images of "
            f"{train['subject'].nunique():,} subjects who are in no other probe set. fb-unseen is "
            f"the other {probes['fb'].sum():,} of fb's {len(sets['fb']):,} probes. For all of fb, "
            "add a list training.txt."
        )
    return assemble(
        tree,
        train=train,
        query=probes,
        target=gallery,
        masks=masks,
        eye_source=str(coordinates),
        notes=[note],
    )


def _list_names(*names: str) -> list[str]:
    return [f"{name}.{extension}" for name in names for extension in _LIST_EXTENSIONS]


def _feret_list(location: Location) -> list[str]:
    """The image names in a signature set or a text file, without folders and extensions."""
    if location.name.lower().endswith(".xml"):
        entries = read_signature_set(location)["path"].tolist()
    else:
        entries = [word for _, words in word_lines(location) for word in words]
    names = [stem(entry).lower() for entry in entries]
    odd = [entry for entry, n in zip(entries, names, strict=True) if not _FERET_NAME.fullmatch(n)]
    if odd or not names:
        raise DistlbpError(
            f"{location} must list grey FERET images, such as 00001fa010_930831.tif, "
            f"but has {some_of(odd, 3) or 'nothing'}."
        )
    return list(dict.fromkeys(names))


def _feret_images(tree: Tree) -> dict[str, list[str]]:
    images = defaultdict(list)
    for path in tree.files:
        if IMAGE_EXTENSION.search(path) and _FERET_NAME.fullmatch(name := stem(path).lower()):
            images[name].append(path)
    if not images:
        raise DistlbpError(
            f"There are no grey FERET images, such as 00001fa010_930831.tif, under {tree.root}. "
            "Unpack them if they end in .bz2. Color FERET's lists and eyes are not read."
        )
    return images


def _choose(tree: Tree, copies: list[str]) -> str:
    """The original among files of one name: the eyes would not fit a cropped copy."""
    originals = [path for path in copies if path.lower().endswith(".tif")] or copies
    if len(originals) > 1 and len({(tree.root / path).size() for path in originals}) > 1:
        raise DistlbpError(
            f"{tree.root} has different files for one image: {some_of(originals)}. "
            "Keep only the original there."
        )
    return originals[0]


def _spare_subjects(
    tree: Tree, gallery: pd.DataFrame, sets: dict[str, pd.DataFrame]
) -> pd.DataFrame:
    """Genuine pairs to train on that leave the gallery, fc, dup1 and dup2 whole."""
    needed = {subject for name in _FERET_PROBES[1:] for subject in sets[name]["subject"]}
    spare = sorted(set(sets["fb"]["subject"]) - needed)[::_TRAINING_STEP]
    if not spare:
        raise DistlbpError(f"{tree.root} needs a list training.txt of the images to train on.")
    both = pd.concat([gallery, sets["fb"]])
    return both[both["subject"].isin(spare)]
