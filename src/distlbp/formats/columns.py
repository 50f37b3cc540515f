"""The names of a face table's columns."""

import re
import unicodedata

EYES = ("eye1_x", "eye1_y", "eye2_x", "eye2_y")
NOSE = ("nose_x", "nose_y")
MOUTH = ("mouth1_x", "mouth1_y", "mouth2_x", "mouth2_y")
LANDMARKS = (*EYES, *NOSE, *MOUTH)
SPLITS = ("train", "test", "gallery", "probe")

#: Names that the stores use for themselves.
RESERVED = frozenset({"location", "digest", "row", "sample", "image", "feature", "failure"})


def plain_name(name: str) -> str:
    """Lower-case letters and digits joined by single underscores: a safe name for an array."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower()))


def metadata_name(name: str) -> str:
    """The name under which a user's column is kept."""
    plain = plain_name(name)
    return f"user_{plain}" if plain in RESERVED else plain
