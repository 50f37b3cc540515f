"""Licensed data sets with their official protocols: FRGC 2, grey FERET and CAS-PEAL-R1."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.columns import EYES, IMAGE_EXTENSION
from distlbp.formats.files import word_lines, xml_elements
from distlbp.formats.folders import list_files
from distlbp.formats.manifest import locate, order_landmarks
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike

#: x and y of one eye, then of the other; NaN where unknown.
Eyes = Sequence[float]
NO_EYES = (math.nan,) * 4

_FRGC_EXPERIMENTS = (1, 2, 4)
_FRGC_MASKS = ("I", "II", "III")
_EYE_TAGS = ("RightEyeCenter", "LeftEyeCenter")

_FERET_PROBES = ("fb", "fc", "dup1", "dup2")
_TRAINING_LISTS = ("training", "feret_training")
_LIST_EXTENSIONS = ("xml", "srt", "txt")
_FERET_NAME = re.compile(r"\d{5}[a-z]{2}\d{3}[a-z]*_\d{6}")
#: Without a training list, one in this many of the subjects that only fb tests is trained on.
_TRAINING_STEP = 3

_PEAL_PROBES = ("Accessory", "Aging", "Background", "Distance", "Expression", "Lighting")
_PEAL_LISTS = "Evaluation Prototype"
_PEAL_EYES = "FaceFP_2.txt"
_PEAL_NAME = re.compile(r"(?P<sex>[FM])(?P<age>[A-Z])_(?P<subject>\d{6})_.*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Distribution:
    """A data set with its official protocol.

    Attributes
    ----------
    table
        As `read_source` gives, with eyes and `split`. An image has a row for each of its roles.
    train, query, target
        int64 row positions, in the order of the official lists. Where there are templates,
        their order of first appearance is that of the masks' rows and columns.
    masks
        For each name, a rule or the path of a BEE mask.
    overlap_is_defined
        Whether the protocol lets training share subjects, and even images, with the test.
    notes
        Sentences that belong beside any result.
    """

    table: pd.DataFrame
    train: Array
    query: Array
    target: Array
    masks: dict[str, str]
    overlap_is_defined: bool
    notes: tuple[str, ...]


class Tree:
    """The files under a distribution's root. Copies from discs differ in letter case."""

    def __init__(self, root: PathLike, title: str) -> None:
        self.root = Location.of(root)
        self.title = title
        if not self.root.is_folder():
            raise DistlbpError(f"{self.root} is not a folder. Give the root folder of {title}.")
        self.files = list_files(self.root)
        self._folded = {path.lower(): path for path in self.files}

    def spelling(self, path: str) -> str:
        """A relative path as it is on disk; unchanged if there is no such file."""
        return self._folded.get(posixpath.normpath(path).lower(), path)

    def find(self, *endings: str) -> Location | None:
        """The least deep file whose path ends in the first of `endings` that any has."""
        for ending in endings:
            tail = f"/{ending.lower()}"
            if found := [path for low, path in self._folded.items() if f"/{low}".endswith(tail)]:
                return self.root / min(found, key=lambda path: path.count("/"))
        return None

    def require(self, *endings: str) -> Location:
        if location := self.find(*endings):
            return location
        raise DistlbpError(
            f"There is no {' or '.join(endings)} under {self.root}. "
            f"Give the root folder of {self.title}."
        )


def parse_eyes(words: Sequence[str], place: str) -> Eyes:
    try:
        eyes = [float(word) for word in words]
    except ValueError:
        eyes = []
    if len(eyes) != 4 or not all(map(math.isfinite, eyes)):
        raise DistlbpError(f"{place}: {' '.join(words)[:60]!r} is not x and y of two eyes.")
    return eyes


def read_eye_file(location: Location) -> dict[str, Eyes]:
    """Lines of a name and the two eyes, perhaps with more after them; by lower-case `stem`."""
    return {
        stem(words[0]).lower(): parse_eyes(words[1:5], f"{location}, line {number}")
        for number, words in word_lines(location)
    }


def stem(path: str) -> str:
    """A file's name without folders and extensions."""
    return posixpath.basename(path.replace("\\", "/")).partition(".")[0]


def with_eyes(table: pd.DataFrame, eyes: Iterable[Eyes]) -> pd.DataFrame:
    points = np.array(list(eyes), np.float64).reshape(-1, 4)
    return table.assign(**dict(zip(EYES, points.T, strict=True)))


def merge_probe_sets(sets: Mapping[str, pd.DataFrame]) -> tuple[pd.DataFrame, dict[str, str]]:
    """One table of all probes with a 0/1 column for each set, and the rule for each set."""
    probes = pd.concat(sets.values()).drop_duplicates("path")
    flags = {name: probes["path"].isin(table["path"]).to_numpy() for name, table in sets.items()}
    return probes.assign(**flags), {name: f"query.{name} == 1" for name in sets}


def assemble(
    tree: Tree,
    *,
    train: pd.DataFrame,
    query: pd.DataFrame,
    target: pd.DataFrame,
    masks: dict[str, str],
    eye_source: str,
    notes: Sequence[str] = (),
) -> Distribution:
    """Join the lists, each with `path`, `subject` and eyes. `query` may be `target` itself.

    A training image without eyes is left out. A test image cannot be: masks are positional.
    """
    tests = {"test": target} if query is target else {"gallery": target, "probe": query}
    eyeless = pd.concat(tests.values()).loc[lambda rows: rows[EYES[0]].isna(), "path"]
    if len(eyeless):
        raise DistlbpError(
            f"{eye_source} gives no eyes for {some_of(eyeless.unique())}. The protocol of "
            f"{tree.title} needs every test image, so add their eyes there."
        )
    notes = list(notes)
    if left_out := train.loc[train[EYES[0]].isna(), "path"].tolist():
        notes.append(f"Training leaves out the images that have no eyes: {some_of(left_out)}.")
    train = train.dropna(subset=EYES[0])
    if train.empty:
        raise DistlbpError(f"{eye_source} gives eyes for no training image of {tree.title}.")

    parts = {"train": train, **tests}
    table = pd.concat([rows.assign(split=s) for s, rows in parts.items()], ignore_index=True)
    for flag in query.select_dtypes(bool):
        table[flag] = table[flag].eq(True).astype(np.int64)
    table["location"] = locate(tree.root, table["path"].tolist())
    order_landmarks(table)
    first = ["path", "location", "subject", "split"]
    table = table[first + [name for name in table if name not in first]]

    tested = table[table["split"] != "train"]
    subjects = len(set(train["subject"]) & set(tested["subject"]))
    if subjects:
        images = len(set(train["path"]) & set(tested["path"]))
        notes.append(
            f"In this protocol, {subjects:,} subjects and {images:,} images "
            "are in both the training set and the test lists."
        )
    rows = {split: np.flatnonzero(table["split"] == split) for split in parts}
    return Distribution(
        table,
        train=rows["train"],
        query=rows["test" if query is target else "probe"],
        target=rows["test" if query is target else "gallery"],
        masks=masks,
        overlap_is_defined=True,
        notes=tuple(notes),
    )


def read_frgc(root: PathLike, experiment: int) -> Distribution:
    """Read one experiment from the folder that holds ``BEE_DIST`` and ``nd1``.

    The table has `recording`, and in Experiment 2 `template`.
    """
    if experiment not in _FRGC_EXPERIMENTS:
        raise DistlbpError(f"FRGC's still-image experiments are 1, 2 and 4, not {experiment}.")
    tree = Tree(root, "FRGC")
    if not any(path.lower().startswith("bee_dist/") for path in tree.files):
        raise DistlbpError(f"{tree.root} has no BEE_DIST. Give the folder that holds it and nd1.")
    prefix = f"FRGC2.0/signature_sets/experiments/FRGC_Exp_2.0.{experiment}"
    target_list = tree.require(f"{prefix}_Target.xml")
    query_list = (tree.require if experiment == 4 else tree.find)(f"{prefix}_Query.xml")
    train_list = tree.require(f"{prefix}_Training.xml", f"{prefix[:-1]}1_Training.xml")
    metadata = tree.require("FRGC2.0/metadata/FRGC_2.0_Metadata.xml")
    eyes = _frgc_eyes(metadata)

    def faces(signature_set: Location) -> pd.DataFrame:
        table = read_signature_set(signature_set)
        table["path"] = table["path"].map(tree.spelling)
        return with_eyes(table, (eyes.get(name, NO_EYES) for name in table["recording"]))

    train, target = faces(train_list), faces(target_list)
    query = faces(query_list) if query_list else target
    if query.equals(target):
        query = target
    shape = (query["template"].nunique(), target["template"].nunique())
    masks = {
        name: _frgc_mask(
            tree.require(f"FRGC2.0/Experiment{experiment}/output/mask{name}.mtx"), shape
        )
        for name in _FRGC_MASKS
    }
    found = assemble(
        tree,
        train=train.assign(template=""),
        query=query,
        target=target,
        masks=masks,
        eye_source=str(metadata),
    )
    if shape == (len(query), len(target)):  # Every signature is one image.
        del found.table["template"]
    return found


def _frgc_mask(location: Location, shape: tuple[int, int]) -> str:
    mask = BeeMatrix.open(location)
    if not mask.is_mask or mask.shape != shape:
        raise DistlbpError(
            f"{location} is a {'mask' if mask.is_mask else 'score matrix'} of {mask.shape[0]:,} × "
            f"{mask.shape[1]:,}, but the signature sets need a mask of {shape[0]:,} queries × "
            f"{shape[1]:,} targets. Use the lists and masks of one distribution, unedited."
        )
    return location.url


def _frgc_eyes(metadata: Location) -> dict[str, Eyes]:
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


def read_cas_peal(root: PathLike) -> Distribution:
    """Read the folder that holds ``FRONTAL`` and ``Evaluation Prototype``.

    The table has `sex` and `age_class`, the two letters that start each name, and a 0/1 column
    for each probe set.
    """
    tree = Tree(root, "CAS-PEAL-R1")
    if not any(path.lower().startswith("frontal/") for path in tree.files):
        raise DistlbpError(f"{tree.root} has no FRONTAL. Give the folder that holds it.")

    @cache
    def folder_eyes(folder: str) -> dict[str, Eyes]:
        return read_eye_file(tree.root / tree.spelling(posixpath.join(folder, _PEAL_EYES)))

    def faces(list_name: str) -> pd.DataFrame:
        table = _peal_list(tree, tree.require(f"{_PEAL_LISTS}/{list_name}.txt"))
        return with_eyes(
            table,
            (
                folder_eyes(posixpath.dirname(path)).get(stem(path).lower(), NO_EYES)
                for path in table["path"]
            ),
        )

    sets = {name.lower(): faces(f"Probe Sets/Probe Set_{name}") for name in _PEAL_PROBES}
    probes, masks = merge_probe_sets(sets)
    return assemble(
        tree,
        train=faces("Training Set/Training Set"),
        query=probes,
        target=faces("Gallery/Gallery"),
        masks=masks,
        eye_source=f"Their folder's {_PEAL_EYES}",
    )


def _peal_list(tree: Tree, location: Location) -> pd.DataFrame:
    rows = []
    for number, words in word_lines(location):
        entry = " ".join(words).replace("\\", "/")
        name = _PEAL_NAME.fullmatch(stem(entry))
        if name is None:
            raise DistlbpError(
                f"{location}, line {number}: {entry[:80]!r} is not a CAS-PEAL image, "
                "such as FRONTAL\\Normal\\FY_000001_IEU+00_PM+00_EN_A0_D0_T0_BB_M0_R0_S0."
            )
        path = tree.spelling(posixpath.join(posixpath.dirname(entry), f"{name[0]}.tif"))
        rows.append((path, name["subject"], name["sex"].upper(), name["age"].upper()))
    if not rows:
        raise DistlbpError(f"{location} lists no images.")
    return pd.DataFrame(rows, columns=["path", "subject", "sex", "age_class"], dtype=str)
