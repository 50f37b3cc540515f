"""IJB-B and IJB-C, as insightface lays them out: lists in ``meta/``, images in ``loose_crop/``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import LANDMARKS
from distlbp.formats.files import parsed_ahead
from distlbp.formats.links import linked_groups
from distlbp.formats.manifest import order_landmarks
from distlbp.locations import Location

_TEMPLATE_LIMIT = 10**7
_BLOCK_BYTES = 2**20
#: A shorter list does not pay for compiling its parser.
_LONG_LIST_BYTES = 2**20
_SEARCH_LISTS = ("1N_probe_mixed.csv", "1N_gallery_G1.csv", "1N_gallery_G2.csv")
_NO_SEARCHES = "There are no 1:N lists, so only 1:1 is run, and the genuine pairs say who is who."
_SEARCHES = "Ranks and FNIR are means over the galleries G1 and G2, and their probes are added."


@dataclass(frozen=True, eq=False)
class TemplateLists:
    """A data set that lists pairs of templates, and has no faces to train on.

    Attributes
    ----------
    table : as `read_source` gives, with `template`, `media` and `weight`
    pairs : `query` and `target`, the first row of each template, and `genuine`
    searches : for each gallery, the rows of the probes and its own
    """

    table: pd.DataFrame
    pairs: pd.DataFrame
    searches: tuple[tuple[Array, Array], ...]
    notes: tuple[str, ...]


def read_ijb(root: Location, name: str) -> TemplateLists:
    """`name` is ijbb or ijbc. No image is looked at."""
    root = next((root / n for n in root.names() if n.lower() == name), root)
    present = {each.lower(): root / "meta" / each for each in (root / "meta").names()}

    def file(ending: str) -> Location:
        if (found := present.get(f"{name}_{ending}".lower())) is None:
            raise DistlbpError(
                f"{root} has no meta/{name}_{ending}. Give the folder that holds insightface's "
                "meta and loose_crop."
            )
        return found

    faces = _read(file("face_tid_mid.txt"), path="string", template="int32", media="int64")
    kinds = dict.fromkeys([*LANDMARKS, "weight"], "float64")
    points = _read(file("name_5pts_score.txt"), path="string", **kinds)
    if not points["path"].equals(faces["path"]):
        raise DistlbpError(
            f"{file('name_5pts_score.txt')} must list the images of {file('face_tid_mid.txt').name}"
            ", in the same order. Copy both again."
        )
    owners, numbers = pd.factorize(faces["template"])
    firsts = np.flatnonzero(~faces["template"].duplicated()).astype(np.int32)

    if not 0 <= numbers.min() <= numbers.max() < _TEMPLATE_LIMIT:
        raise DistlbpError(f"{root}: templates have numbers from 0 to {_TEMPLATE_LIMIT - 1:,}.")
    first_rows = np.full(numbers.max() + 2, -1, np.int32)  # The last is for any higher number.
    first_rows[numbers] = firsts

    def rows(location: Location, listed: "pd.Series[int]") -> Array:
        found = first_rows.take(listed, mode="clip")
        if min(found.min(), listed.min()) < 0:
            raise DistlbpError(
                f"{location} names templates that have no images: "
                f"{some_of(listed[~listed.isin(numbers)].unique())}. Give the lists of one release."
            )
        return found

    listing = file("template_pair_label.txt")
    if (pairs := _plain_pairs(listing, first_rows)) is None:
        pairs = _read(listing, query="int32", target="int32", genuine="bool")
        pairs = pairs.assign(**{side: rows(listing, pairs[side]) for side in ("query", "target")})
    subjects = linked_subjects(pairs, len(faces), firsts)
    roles = []
    if any(f"{name}_{ending}".lower() in present for ending in _SEARCH_LISTS):
        for location in map(file, _SEARCH_LISTS):
            named = _read(location, template="int32", subject="string").drop_duplicates()
            at = owners[rows(location, named["template"])]
            subjects[at] = named["subject"].to_numpy()
            roles.append(np.flatnonzero(np.isin(owners, at)))
    table = points.assign(
        location=(root / "loose_crop").url + "/" + faces["path"],
        subject=pd.array(subjects, dtype="str").take(owners),
        template=numbers.astype(str).take(owners),
        media=faces["media"],
    )
    order_landmarks(table)
    searches = tuple((roles[0], gallery) for gallery in roles[1:])
    return TemplateLists(table, pairs, searches, (_SEARCHES if searches else _NO_SEARCHES,))


def linked_subjects(pairs: pd.DataFrame, rows: int, wanted: Array | slice = slice(None)) -> Array:
    """A name for each wanted row, shared by the rows that genuine pairs link."""
    genuine = pairs.iloc[np.flatnonzero(pairs["genuine"])]
    groups = linked_groups(genuine["query"].to_numpy(), genuine["target"].to_numpy(), rows)[wanted]
    return np.asarray(np.strings.add("group ", groups.astype("T")).astype(object))


def _plain_pairs(location: Location, first_rows: Array) -> pd.DataFrame | None:
    """A long list as insightface wrote it, parsed five times faster; None for any other."""
    if (size := location.size()) < _LONG_LIST_BYTES:
        return None
    from distlbp.kernels.pair_lines import parse_pairs

    def room(size: int) -> list[Array]:
        """For all the lines that so many bytes may hold. Pages that none reaches take no memory."""
        return [np.empty(size // len("1 2 0"), kind) for kind in (np.int32, np.int32, bool)]

    def parse(block: bytes) -> list[Array] | None:
        text = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
        lines = parse_pairs(text, first_rows, *(parts := room(len(text))))
        return None if lines < 0 else [part[:lines] for part in parts]

    columns, count = room(size), 0
    with location.open() as stream:
        blocks = iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(), b"")
        for _, parts in parsed_ahead(parse, blocks):
            if parts is None:
                return None
            for column, part in zip(columns, parts, strict=True):
                column[count : count + len(part)] = part
            count += len(parts[0])
    query, target, genuine = (column[:count] for column in columns)
    return pd.DataFrame({"query": query, "target": target, "genuine": genuine}, copy=False)


def _read(location: Location, **kinds: str) -> pd.DataFrame:
    """The first columns of a list, with these names and types."""
    is_csv = location.name.lower().endswith(".csv")
    types = {f"f{n}": pa.type_for_alias(kind) for n, kind in enumerate(kinds.values())}
    try:
        with location.open() as stream:
            table = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(autogenerate_column_names=True, skip_rows=int(is_csv)),
                pyarrow.csv.ParseOptions(delimiter="," if is_csv else " "),
                pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=[]
                ),
            )
    except (pa.ArrowInvalid, pa.ArrowKeyError) as error:
        raise DistlbpError(
            f"{location} is not insightface's list of {some_of(kinds, 12)} "
            f"({str(error)[:200]}). Copy it again."
        ) from None
    frame: pd.DataFrame = table.rename_columns(list(kinds)).to_pandas()
    return frame
