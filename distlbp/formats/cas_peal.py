"""CAS-PEAL-R1's gallery and frontal probe sets."""

import posixpath
import re
from functools import cache

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.distribution import (
    NO_EYES,
    DataSetFolder,
    Distribution,
    Eyes,
    file_stem,
    join_lists,
    merge_probe_sets,
    read_eye_file,
    with_eyes,
)
from distlbp.formats.files import word_lines
from distlbp.locations import Location, PathLike

_PROBE_SETS = ("Accessory", "Aging", "Background", "Distance", "Expression", "Lighting")
_LIST_FOLDER = "Evaluation Prototype"
_EYE_FILE = "FaceFP_2.txt"
_IMAGE_NAME = re.compile(r"(?P<sex>[FM])(?P<age>[A-Z])_(?P<subject>\d{6})_.*", re.IGNORECASE)


def read_cas_peal(root: PathLike) -> Distribution:
    """Read the folder that holds ``FRONTAL`` and ``Evaluation Prototype``.

    The table has `sex` and `age_class`, the two letters that start each name, and a 0/1 column
    for each probe set.
    """
    folder = DataSetFolder(root, "CAS-PEAL-R1")
    if not any(path.lower().startswith("frontal/") for path in folder.files):
        raise DistlbpError(f"{folder.root} has no FRONTAL. Give the folder that holds it.")

    @cache
    def eyes_in(subfolder: str) -> dict[str, Eyes]:
        return read_eye_file(
            folder.root / folder.path_on_disk(posixpath.join(subfolder, _EYE_FILE))
        )

    def read_faces(list_name: str) -> pd.DataFrame:
        table = _read_image_list(folder, folder.require(f"{_LIST_FOLDER}/{list_name}.txt"))
        eyes = []
        for path in table["path"]:
            by_stem = eyes_in(posixpath.dirname(path))
            eyes.append(by_stem.get(file_stem(path).lower(), NO_EYES))
        return with_eyes(table, eyes)

    sets = {name.lower(): read_faces(f"Probe Sets/Probe Set_{name}") for name in _PROBE_SETS}
    probes, masks = merge_probe_sets(sets)
    return join_lists(
        folder,
        train=read_faces("Training Set/Training Set"),
        query=probes,
        target=read_faces("Gallery/Gallery"),
        masks=masks,
        eye_source=f"Their folder's {_EYE_FILE}",
    )


def _read_image_list(folder: DataSetFolder, location: Location) -> pd.DataFrame:
    rows = []
    for number, words in word_lines(location):
        entry = " ".join(words).replace("\\", "/")
        name = _IMAGE_NAME.fullmatch(file_stem(entry))
        if name is None:
            raise DistlbpError(
                f"{location}, line {number}: {entry[:80]!r} is not a CAS-PEAL image, "
                "such as FRONTAL\\Normal\\FY_000001_IEU+00_PM+00_EN_A0_D0_T0_BB_M0_R0_S0."
            )
        path = folder.path_on_disk(posixpath.join(posixpath.dirname(entry), f"{name[0]}.tif"))
        rows.append((path, name["subject"], name["sex"].upper(), name["age"].upper()))
    if not rows:
        raise DistlbpError(f"{location} lists no images.")
    return pd.DataFrame(rows, columns=["path", "subject", "sex", "age_class"], dtype=str)
