"""Folders of images: one subfolder per subject, or any layout that a pattern describes."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells
from distlbp.formats.columns import IMAGE_EXTENSION, standard_names
from distlbp.formats.files import counted, log_reading, reading
from distlbp.formats.images import SIGNATURE_BYTES, image_format
from distlbp.formats.manifest import describe_faces, face_table
from distlbp.locations import Location, PathLike

#: What operating systems, archivers and distlbp itself leave in folders.
_HIDDEN = re.compile(
    r"\.|(?:__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|.*\.zarr(?:\.next)?)\Z"
)
#: Files that often lie beside every image, and are not worth opening.
_SIDECAR = re.compile(r"\.(?:txt|csv|json|xml|xmp|md|html?|eye|pts|npy|mat)\Z", re.IGNORECASE)
_DIGITS = re.compile(r"[0-9]+")
_REMOTE_READERS = 16

MAX_PATTERN_LENGTH = 1_000
MAX_WILDCARDS = 16

#: One part of a pattern: a field, a wildcard, the extension, or any other character.
_PART = re.compile(
    r"\{(?P<name>[^{}:/]+)(?::(?P<kind>[dw]|[1-9]\d?))?\}|(?:^|(?<=/))"
    r"\*\*/|\*+|(?P<extension>\.\w+\Z)|.",
    re.DOTALL,
)
_KINDS = {"d": r"\d++", "w": r"[^\W_]++"}
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*"}
#: Common ways to begin a file's name with its subject.
_FILE_NAMES = ("{subject}_*", "{subject}_{shot:d}", "{subject:w}_*", "{subject}-*")


def read_folder(
    path: PathLike, *, pattern: str | None = None, require_subject: bool = True
) -> pd.DataFrame:
    """List a folder's images as the table that `read_source` describes."""
    folder = Location.of(path)
    parsed = None if pattern is None else Pattern.parse(pattern)
    if parsed and require_subject and "subject" not in parsed.names:
        raise DistlbpError(f"The pattern '{pattern}' needs {{subject}}, as in '{{subject}}/*'.")
    paths, other_files = _list_images(folder)
    if parsed:
        fields = _match_all(folder, paths, parsed)
    elif all(path.count("/") == 1 for path in paths):
        fields = {"subject": [path.partition("/")[0] for path in paths]}
    elif require_subject:
        raise _layout_error(folder, paths, other_files)
    else:
        fields = {}
    columns = {
        name: Cells(name, values, lambda row: str(folder / paths[row]))
        for name, values in fields.items()
    }
    relative = pd.Series(paths, dtype=str)
    locations = pd.Series([(folder / path).url for path in paths], dtype=str)
    faces = face_table(folder, relative, locations, columns, require_subject=require_subject)
    left_out = []
    if other_files:
        left_out.append(f"{counted(len(other_files), 'other file')} ({some_of(other_files, 2)})")
    log_reading(folder, describe_faces(faces), left_out=left_out)
    return faces


def top_folder(folder: Location, keeps_subfolders: bool) -> Location:
    """The innermost folder that holds all the images, as an archive often wraps them in one."""
    paths, _ = _list_images(folder)
    parents = {posixpath.dirname(path) for path in paths}
    common = posixpath.commonpath(parents)
    if keeps_subfolders and common in parents:  # It is the only subject's folder.
        common = posixpath.dirname(common)
    return folder / common if common else folder


def is_image(location: Location) -> bool:
    """Whether a file is meant as an image, by its extension or else by its first bytes."""
    if IMAGE_EXTENSION.search(location.name):
        return True
    if _SIDECAR.search(location.name):
        return False
    if location.is_local and not (location.exists() and os.path.isfile(location.url)):
        return False
    with reading(location, read_ahead=False) as stream:
        return bool(image_format(stream.read(SIGNATURE_BYTES)))


def list_files(folder: Location) -> list[str]:
    """Every file under a folder that is not hidden: relative paths, in natural order."""
    try:
        paths = list(_walk(folder.url, "", ()) if folder.is_local else folder.files(_HIDDEN.match))
    except OSError as error:
        name = error.filename or folder
        raise DistlbpError(f"Cannot list {name}: {error.strerror or error}.") from error
    return sorted(paths, key=_natural_key)


def _natural_key(path: str) -> tuple[str, str]:
    """Puts s2 before s10, and a folder's files together."""
    padded = _DIGITS.sub(lambda digits: digits[0].zfill(20), path.casefold())
    return padded.replace("/", "\0"), path


def _walk(folder: str, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[str]:
    status = os.stat(folder)
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:  # A link back to a folder above.
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not _HIDDEN.match(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, identity))
        else:
            yield prefix + entry.name


def _list_images(folder: Location) -> tuple[list[str], list[str]]:
    """The relative paths of a folder's images, and those of its other files."""
    files = list_files(folder)
    doubtful = [path for path in files if not IMAGE_EXTENSION.search(path)]
    locations = [folder / path for path in doubtful]
    if folder.is_local:
        are_images = [is_image(location) for location in locations]
    else:
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            are_images = list(pool.map(is_image, locations))
    other_files = [path for path, found in zip(doubtful, are_images, strict=True) if not found]
    skipped = set(other_files)
    paths = [path for path in files if path not in skipped]
    if not paths:
        found = f"It holds {some_of(files)}" if files else "It is empty"
        raise DistlbpError(f"There are no images in {folder}. {found}.")
    try:
        "".join(paths).encode()
    except UnicodeEncodeError:
        names = (ascii(path) for path in paths if re.search("[\ud800-\udfff]", path))
        raise DistlbpError(
            f"In {folder}, these names are not UTF-8: {some_of(names)}. Rename them."
        ) from None
    return paths, other_files


def _match_all(folder: Location, paths: list[str], pattern: "Pattern") -> dict[str, Sequence[str]]:
    matches = [pattern.match(path) for path in paths]
    unmatched = [path for path, match in zip(paths, matches, strict=True) if match is None]
    if unmatched:
        raise DistlbpError(
            f"The pattern '{pattern.text}' does not fit {len(unmatched):,} of the {len(paths):,} "
            f"images in {folder}: {some_of(unmatched, 3)}. Change the pattern, move those images "
            "away, or list the ones you want in a manifest."
        )
    return {
        name: [values[position] for values in matches if values]
        for position, name in enumerate(pattern.names)
    }


def _layout_error(folder: Location, paths: list[str], other_files: list[str]) -> DistlbpError:
    """Why a folder's subjects are unknown, with the patterns that would fit it."""
    if IMAGE_EXTENSION.sub(".cls", paths[0]) in other_files:
        return DistlbpError(
            f"{folder} is a WebDataset shard, with each image's label in a .cls file beside it. "
            "Unpack it, and list the images in a manifest with the columns path and subject."
        )
    misplaced = [path for path in paths if path.count("/") != 1]
    message = (
        f"{folder} does not have one subfolder of images for each subject: it holds "
        f"{some_of(misplaced, 3)}. Say where the subject's name is with `pattern`"
    )
    if len(misplaced) < len(paths):
        message += ", or move those images"
    manifests = [name for name in folder.names() if name.lower().endswith(".csv")]
    message += ", or give a manifest"
    message += f" such as {folder / manifests[0]}." if manifests else "."
    proposals = fitting_patterns(paths)
    if proposals:
        message += " These fit every image; take one only if it names people:"
    for text, subjects in proposals:
        message += f"\n  `pattern` '{text}' gives {len(subjects):,} subjects: "
        message += some_of(subjects, 3)
    return DistlbpError(message)


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern, such as ``{subject}/{session}/*``, which fills the columns `names`.

    It is compiled twice, with greedy and with lazy wildcards. If the two give different values
    for a path, the pattern is ambiguous there.
    """

    text: str
    names: tuple[str, ...]
    _greedy: re.Pattern[str]
    _lazy: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        if len(text) > MAX_PATTERN_LENGTH:
            raise DistlbpError(f"The pattern is longer than {MAX_PATTERN_LENGTH:,} characters.")
        text = text.replace("\\", "/").removeprefix("./")
        names: list[str] = []
        expression = "".join(_translate_part(text, part, names) for part in _PART.finditer(text))
        if expression.count("{lazy}") > MAX_WILDCARDS:
            raise DistlbpError(f"The pattern '{text}' has more than {MAX_WILDCARDS} wildcards.")
        greedy = re.compile(expression.replace("{lazy}", ""))
        lazy = re.compile(expression.replace("{lazy}", "?"))
        return cls(text, tuple(names), greedy, lazy)

    def match(self, path: str) -> tuple[str, ...] | None:
        """The value of each of `names` in a relative path, or None if it does not fit."""
        has_extension = self.text.endswith(".*") or IMAGE_EXTENSION.search(self.text)
        candidates = [path] if has_extension else [IMAGE_EXTENSION.sub("", path), path]
        for candidate in candidates:
            lazy = self._lazy.fullmatch(candidate)
            if lazy is None:
                continue
            greedy = self._greedy.fullmatch(candidate) or lazy
            for name, short, long in zip(self.names, lazy.groups(), greedy.groups(), strict=True):
                if short != long:
                    raise DistlbpError(
                        f"The pattern '{self.text}' fits {path} in two ways: {name} may be "
                        f"{short!r} or {long!r}. Narrow a field: {{name:d}} takes digits, "
                        "{name:w} letters and digits, and {name:5} five characters."
                    )
            return lazy.groups()
        return None


def fitting_patterns(paths: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Common patterns that fit every path, each with its subjects, the likeliest first."""
    # Of patterns that group the images alike, the first is kept.
    by_grouping: dict[tuple[int, ...], tuple[str, list[str]]] = {}
    for text in _common_patterns({path.count("/") for path in paths}):
        subjects = _subjects_under(text, paths)
        numbers = {subject: number for number, subject in enumerate(dict.fromkeys(subjects))}
        if len(numbers) > 1:
            grouping = tuple(numbers[subject] for subject in subjects)
            by_grouping.setdefault(grouping, (text, list(numbers)))

    def likelihood(proposal: tuple[str, list[str]]) -> int:
        """People outnumber sexes and sessions, but seldom have a single image each."""
        count = len(proposal[1])
        return count if count < len(paths) else 0

    return sorted(by_grouping.values(), key=likelihood, reverse=True)


def _common_patterns(depths: set[int]) -> list[str]:
    """Patterns with the subject in each level of folders, and then in the file's name."""
    texts = []
    for level in range(min(depths)):
        below = "**/" if len(depths) > 1 else "*/" * (min(depths) - level - 1)
        texts.append("*/" * level + "{subject}/" + below + "*")
    if depths == {0}:
        return [*texts, *_FILE_NAMES, "{subject}", "{subject:w}.*"]
    return texts + [f"**/{name}" for name in ("{subject}/*", *_FILE_NAMES)]


def _subjects_under(text: str, paths: Sequence[str]) -> list[str]:
    """The subject of each path, or none unless the pattern fits them all, each in one way."""
    subjects = []
    try:
        pattern = Pattern.parse(text)
        for path in paths:
            values = pattern.match(path)
            if not values:
                return []
            subjects.append(values[0])
    except DistlbpError:
        return []
    return subjects


def _translate_part(text: str, part: re.Match[str], names: list[str]) -> str:
    """The regular expression for one part, with ``{lazy}`` after each open-ended repeat."""
    if part[0] in "{}":
        raise DistlbpError(
            f"The pattern '{text}' has a stray {part[0]}. "
            "A field is {name}, {name:d}, {name:w} or {name:5}."
        )
    if part[0].startswith("*"):
        return _WILDCARDS.get(part[0], _WILDCARDS["*"]) + "{lazy}"
    if part["extension"]:
        return f"(?i:{re.escape(part[0])})"
    if not part["name"]:
        return "[^/]" if part[0] == "?" else re.escape(part[0])
    (name,) = standard_names([part["name"]])
    if name == "path":
        raise DistlbpError(f"The pattern '{text}' cannot set the path. Write * for {part[0]}.")
    if not name:
        raise DistlbpError(f"The field {part[0]} of the pattern '{text}' needs a name.")
    if name in names:
        return f"(?P=field{names.index(name)})"
    names.append(name)
    kind = part["kind"]
    body = _KINDS.get(kind, f"[^/]{{{kind}}}") if kind else "[^/]+{lazy}"
    return f"(?P<field{len(names) - 1}>{body})"
