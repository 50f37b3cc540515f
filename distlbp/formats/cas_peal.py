"""CAS-PEAL-R1's gallery and frontal probe sets."""

import posixpath
import re
from functools import cache

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.distribution import (
    NO_EYES,
    Distribution,
    Eyes,
    Tree,
    assemble,
    merge_probe_sets,
    read_eye_file,
    stem,
    with_eyes,
)
from distlbp.formats.files import word_lines
from distlbp.locations import Location, PathLike

_PEAL_PROBES = ("Accessory", "Aging", "Background", "Distance", "Expression", "Lighting")
_PEAL_LISTS = "Evaluation Prototype"
_PEAL_EYES = "FaceFP_2.txt"
_PEAL_NAME = re.compile(r"(?P<sex>[FM])(?P<age>[A-Z])_(?P<subject>\d{6})_.*", re.IGNORECASE)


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
