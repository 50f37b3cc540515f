"""IJB-B and IJB-C, as insightface lays them out: lists in ``meta/``, images in ``loose_crop/``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import LANDMARKS
from distlbp.formats.files import counted, log_reading, parsed_ahead
from distlbp.formats.manifest import order_landmarks
from distlbp.formats.pairs import PairList, connected_groups, group_names
from distlbp.locations import Location

_TEMPLATE_LIMIT = 10**7
_BLOCK_BYTES = 2**20
#: A shorter list does not pay for compiling its parser.
_LONG_LIST_BYTES = 2**20
_SHORTEST_LINE = len("1 2 0")
#: IJB-C calls its galleries G1 and G2, and IJB-B S1 and S2.
_GALLERY_NAMES = (("G1", "G2"), ("S1", "S2"))
_PROBE_LIST = "1N_probe_mixed.csv"


@dataclass(frozen=True, eq=False)
class TemplateLists:
    """A data set that lists pairs of templates, and has no faces to train on.

    Attributes
    ----------
    table : as `read_source` gives, with `template`, `media` and `weight`
    pair_list : the pairs of 1:1 verification
    searches : for each gallery of 1:N identification, the rows of the probes and its own rows
    notes : sentences that belong beside any result
    """

    table: pd.DataFrame
    pair_list: PairList
    searches: tuple[tuple[Array, Array], ...]
    notes: tuple[str, ...]


class _MetaFolder:
    """The lists in ``meta/``, by the end of their names and in any letter case."""

    def __init__(self, root: Location, prefix: str) -> None:
        self._root = root
        self._prefix = prefix
        self._files = {name.lower(): root / "meta" / name for name in (root / "meta").names()}

    def has(self, ending: str) -> bool:
        return f"{self._prefix}_{ending}".lower() in self._files

    def require(self, ending: str) -> Location:
        if not self.has(ending):
            raise DistlbpError(
                f"{self._root} has no meta/{self._prefix}_{ending}. Give the folder that holds "
                "insightface's meta and loose_crop."
            )
        return self._files[f"{self._prefix}_{ending}".lower()]


def read_ijb(root: Location, name: str) -> TemplateLists:
    """Read the lists of `name`, which is ijbb or ijbc. No image is opened."""
    root = next((root / each for each in root.names() if each.lower() == name), root)
    meta = _MetaFolder(root, name)
    faces, points = _read_faces(meta)
    template_of_row, templates = pd.factorize(faces["template"].to_numpy())
    if not 0 <= templates.min() <= templates.max() < _TEMPLATE_LIMIT:
        raise DistlbpError(f"{root}: templates have numbers from 0 to {_TEMPLATE_LIMIT - 1:,}.")
    # From a template's number to its position in `templates`. The last is for any higher number.
    positions = np.full(templates.max() + 2, -1, np.int32)
    positions[templates] = np.arange(len(templates))

    pair_file = meta.require("template_pair_label.txt")
    first, second, genuine = _read_pairs(pair_file, positions)
    names = templates.astype(str)
    fold = np.zeros(len(first), np.int32)
    pairs = PairList(
        pair_file, names.tolist(), first, second, genuine, fold, "template", is_official=True
    )

    # The 1:N lists name the subjects of their templates. Genuine pairs link the others.
    subjects = group_names(connected_groups(first[genuine], second[genuine], len(templates)))
    galleries, search_files = _search_lists(meta)
    search_rows = []
    for location in search_files:
        listed = _read_columns(location, template="int32", subject="string").drop_duplicates()
        found = _template_positions(location, listed["template"].to_numpy(), positions)
        subjects[found] = listed["subject"].to_numpy()
        search_rows.append(np.flatnonzero(np.isin(template_of_row, found)))
    searches = tuple((search_rows[0], gallery) for gallery in search_rows[1:])

    table = points.assign(
        location=(root / "loose_crop").url + "/" + faces["path"],
        subject=pd.array(subjects, dtype="str").take(template_of_row),
        template=names.take(template_of_row),
        media=faces["media"],
    )
    order_landmarks(table)
    note = "There are no 1:N lists, so only 1:1 is run, and the genuine pairs say who is who."
    details = [pairs.describe()]
    if galleries:
        both = "the galleries " + " and ".join(galleries)
        note = f"Ranks and FNIR are means over {both}, and their probes are added."
        details.append(both)
    log_reading(root, counted(len(table), "image"), details)
    return TemplateLists(table, pairs, searches, (note,))


def _read_faces(meta: _MetaFolder) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each image's template and media, and its landmarks and weight."""
    face_file = meta.require("face_tid_mid.txt")
    faces = _read_columns(face_file, path="string", template="int32", media="int64")
    point_file = meta.require("name_5pts_score.txt")
    numbers = dict.fromkeys([*LANDMARKS, "weight"], "float64")
    points = _read_columns(point_file, path="string", **numbers)
    if not points["path"].equals(faces["path"]):
        raise DistlbpError(
            f"{point_file} must list the images of {face_file.name}, in the same order. "
            "Copy both again."
        )
    return faces, points


def _search_lists(meta: _MetaFolder) -> tuple[tuple[str, ...], list[Location]]:
    """The galleries' names, and the lists of the probes and of each gallery; or none at all."""
    for galleries in _GALLERY_NAMES:
        endings = [f"1N_gallery_{gallery}.csv" for gallery in galleries]
        if any(meta.has(ending) for ending in endings):
            return galleries, [meta.require(ending) for ending in (_PROBE_LIST, *endings)]
    if meta.has(_PROBE_LIST):
        raise DistlbpError(
            f"{meta.require(_PROBE_LIST)} has no galleries beside it. Add the lists that end in "
            "1N_gallery_G1.csv and G2.csv (in IJB-B, S1 and S2), or remove it to run 1:1 alone."
        )
    return (), []


def _template_positions(location: Location, numbers: Array, positions: Array) -> Array:
    found: Array = positions.take(numbers, mode="clip")
    is_unknown = (found < 0) | (numbers < 0)
    if is_unknown.any():
        raise DistlbpError(
            f"{location} names templates that have no images: "
            f"{some_of(pd.unique(numbers[is_unknown]))}. Give the lists of one release."
        )
    return found


def _read_pairs(location: Location, positions: Array) -> list[Array]:
    """For each pair, the positions of its two templates and whether it is genuine."""
    if location.size() >= _LONG_LIST_BYTES:
        columns = _parse_plain_pairs(location, positions)
        if columns is not None:
            return columns
    listed = _read_columns(location, query="int32", target="int32", genuine="bool")
    first = _template_positions(location, listed["query"].to_numpy(), positions)
    second = _template_positions(location, listed["target"].to_numpy(), positions)
    return [first, second, listed["genuine"].to_numpy()]


def _parse_plain_pairs(location: Location, positions: Array) -> list[Array] | None:
    """Parse a list just as insightface wrote it, five times faster than Arrow; else None."""
    from distlbp.kernels.pair_lines import parse_pairs

    def allocate(size: int) -> list[Array]:
        """Room for all the lines that `size` bytes may hold. Unused pages take no memory."""
        return [np.empty(size // _SHORTEST_LINE, dtype) for dtype in (np.int32, np.int32, bool)]

    def parse(block: bytes) -> list[Array] | None:
        text = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
        parts = allocate(len(text))
        lines = parse_pairs(text, positions, *parts)
        return None if lines < 0 else [part[:lines] for part in parts]

    columns = allocate(location.size())
    count = 0
    with location.open() as stream:
        blocks = iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(), b"")
        for _, parts in parsed_ahead(parse, blocks):
            if parts is None:
                return None
            for column, part in zip(columns, parts, strict=True):
                column[count : count + len(part)] = part
            count += len(parts[0])
    return [column[:count] for column in columns]


def _read_columns(location: Location, **types: str) -> pd.DataFrame:
    """The first columns of a list, with these names and Arrow types. Only CSV has a header."""
    is_csv = location.name.lower().endswith(".csv")
    by_position = {f"f{n}": pa.type_for_alias(alias) for n, alias in enumerate(types.values())}
    try:
        with location.open() as stream:
            table = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    autogenerate_column_names=True, skip_rows=1 if is_csv else 0
                ),
                pyarrow.csv.ParseOptions(delimiter="," if is_csv else " "),
                pyarrow.csv.ConvertOptions(
                    column_types=by_position, include_columns=list(by_position), null_values=[]
                ),
            )
    except (pa.ArrowInvalid, pa.ArrowKeyError) as error:
        raise DistlbpError(
            f"{location} is not insightface's list of {some_of(types, 12)} "
            f"({str(error)[:200]}). Copy it again."
        ) from None
    frame: pd.DataFrame = table.rename_columns(list(types)).to_pandas()
    return frame
