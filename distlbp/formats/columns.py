"""The names of a face table's columns, and the spelling of its text."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from distlbp.variables import RESERVED_NAMES

EYES = ("eye1_x", "eye1_y", "eye2_x", "eye2_y")
NOSE = ("nose_x", "nose_y")
MOUTH = ("mouth1_x", "mouth1_y", "mouth2_x", "mouth2_y")
LANDMARKS = (*EYES, *NOSE, *MOUTH)
BOX = ("face_x", "face_y", "face_width", "face_height")
SPLITS = ("train", "dev", "test", "gallery", "probe")
#: The name of a column that gives the splits of one of several folds.
FOLD_COLUMN = re.compile(r"split_[0-9]+")

#: A file with one of these is an image even if it cannot be decoded, so it is never skipped.
IMAGE_EXTENSION = re.compile(
    r"\.(?:jpe?g|jpe|jfif|png|p[bgpn]m|gif|bmp|tiff?|webp|jp2|j2k|avif|hei[cf]|jxl)\Z",
    re.IGNORECASE,
)

#: The `column_key`s of a column that says whether a pair is genuine.
LABEL_NAMES = (
    *("label", "labels", "genuine", "isgenuine", "same", "issame", "sameperson", "match"),
    *("ismatch", "mated", "decision", "target", "truth", "groundtruth", "actual", "ytrue"),
)

#: The `column_key` of a column or an array that holds embeddings.
VECTOR_NAME = re.compile(
    r"(?:embedding|emb|feature|feat|vector|descriptor|encoding|representation)s?"
)
_NUMBERED = re.compile(r"([^\W\d]*[-_ .]?)([0-9]{1,5})")

_WIDE_DIGITS = {0xFF10 + digit: str(digit) for digit in range(10)}
_MAY_BE_WHOLE = re.compile(
    r"-?(?:(?:0|[1-9]\d{0,30})[.,](?:00?|0{4,30})|\d[.,]\d{1,30}[eE]\+\d\d)", re.ASCII
)

#: Names that the stores use for themselves.
_RESERVED = re.compile("|".join(RESERVED_NAMES))

#: Other tools' names for the landmarks.
_OTHER_POINTS = {
    "eye1": ("reye", "righteye"),
    "eye2": ("leye", "lefteye"),
    "nose": (),
    "mouth1": ("rightmouth", "mouthright"),
    "mouth2": ("leftmouth", "mouthleft"),
}
#: Other tools' names for our columns, without underscores and in order of preference.
_OTHER_NAMES = {
    "path": ("filepath", "imagepath", "filename", "file"),
    "subject": ("subjectid",),
    "template": ("templateid",),
    "media": ("mediaid",),
    **{
        f"{point}_{axis}": tuple(other + axis for other in others)
        for point, others in _OTHER_POINTS.items()
        for axis in "xy"
    },
}
#: These may mean other things too, so one counts only where it is the only candidate.
_VAGUE_NAMES = {
    "path": ("image", "img", "imgpath", "imagename", "imagefile", "photo"),
    "subject": (
        "label",
        "identity",
        "identityid",
        "person",
        "personid",
        "name",
        "class",
        "classid",
    ),
}
#: p1x, p1y to p5x, p5y stand for the landmarks in their order.
_FIVE_POINTS = {f"p{n // 2 + 1}{name[-1]}": name for n, name in enumerate(LANDMARKS)}


def plain_text(text: str) -> str:
    """One spelling for text that looks the same: composed accents and ordinary spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").replace("\u200b", "")


def plain_digits(text: str) -> str:
    """With ordinary digits for the full-width ones of East Asian keyboards."""
    return text.translate(_WIDE_DIGITS)


def plain_label(text: str) -> str:
    """`plain_text`, with one spelling for a whole number. 007 stays, and so does the unclear 7.000.

    >>> [plain_label(text) for text in ("7.0", "7,00", "\\uff17", "7.10", "007")]
    ['7', '7', '7', '7.10', '007']
    """
    text = text if text.isascii() else plain_digits(plain_text(text))
    if not _MAY_BE_WHOLE.fullmatch(text):
        return text
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else text


def plain_name(name: str) -> str:
    """Lower-case letters and digits joined by single underscores: a safe name for an array."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower()))


def column_key(name: str) -> str:
    """A column's name in lower-case letters and digits alone, by which spellings are compared."""
    return plain_name(name).replace("_", "")


def metadata_name(name: str) -> str:
    """The name under which a user's column is kept."""
    plain = plain_name(name)
    return f"user_{plain}" if _RESERVED.fullmatch(plain) else plain


def standard_names(names: Sequence[str]) -> list[str]:
    """The table's name for each of a user's columns.

    Another tool's name for one of our columns counts only where ours is absent.
    """
    result = [metadata_name(name) for name in names]
    result = [re.sub(r"^split([0-9]+)$", r"split_\1", name) for name in result]
    keys = [column_key(name) for name in names]
    renames = {}
    for standard, others in _OTHER_NAMES.items():
        present = [key for key in (standard.replace("_", ""), *others) if key in keys]
        if present:
            renames[present[0]] = standard
    # The points of a longer or shorter scheme are other parts of the face.
    numbered_points = {key for key in keys if re.fullmatch(r"p\d+[xy]", key)}
    has_landmarks = any(name in LANDMARKS for name in renames.values())
    if numbered_points == set(_FIVE_POINTS) and not has_landmarks:
        renames |= _FIVE_POINTS
    return [renames.get(key, name) for key, name in zip(keys, result, strict=True)]


def manifest_names(names: Sequence[str]) -> list[str]:
    """`standard_names` for a whole table, which may have vaguer names for path and subject."""
    result = standard_names(names)
    keys = [column_key(name) for name in names]
    for standard, others in _VAGUE_NAMES.items():
        found = [index for index, key in enumerate(keys) if key in others]
        if standard not in result and len(found) == 1:
            result[found[0]] = standard
    return result


def numbered_columns(titles: list[str]) -> list[int]:
    """The positions of the longest run of titles such as f0, f1, f2 or 0, 1, 2."""
    # For each prefix, the number in the title at each position.
    by_prefix: dict[str, dict[int, int]] = defaultdict(dict)
    for position, title in enumerate(titles):
        if match := _NUMBERED.fullmatch(title):
            by_prefix[match[1]][position] = int(match[2])
    numbers = max(by_prefix.values(), key=len, default={})
    if len(numbers) < 2:
        return []
    first = min(numbers.values())
    if first > 1 or sorted(numbers.values()) != list(range(first, first + len(numbers))):
        return []
    return sorted(numbers, key=lambda position: numbers[position])
