"""Patterns that take columns from the names of folders and files: ``{subject}/{session}/*``."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from distlbp.errors import DistlbpError
from distlbp.formats.columns import standard_names

MAX_PATTERN_LENGTH = 1_000
MAX_WILDCARDS = 16

#: A file with one of these is an image even if it cannot be decoded, so it is never skipped.
IMAGE_EXTENSION = re.compile(
    r"\.(?:jpe?g|jpe|jfif|png|p[bgpn]m|gif|bmp|tiff?|webp|jp2|j2k|avif|hei[cf]|jxl)\Z",
    re.IGNORECASE,
)

_PART = re.compile(
    r"\{(?P<name>[^{}:/]+)(?::(?P<kind>[dw]|[1-9]\d?))?\}|(?:^|(?<=/))"
    r"\*\*/|\*+|(?P<extension>\.\w+\Z)|.",
    re.DOTALL,
)
_KINDS = {"d": r"\d++", "w": r"[^\W_]++"}
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*"}
#: Common ways to begin a file's name with its subject.
_FILE_NAMES = ("{subject}_*", "{subject}_{shot:d}", "{subject:w}_*", "{subject}-*")


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern. `names` are the columns that it fills."""

    text: str
    names: tuple[str, ...]
    _longest: re.Pattern[str]
    _shortest: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        if len(text) > MAX_PATTERN_LENGTH:
            raise DistlbpError(f"The pattern is longer than {MAX_PATTERN_LENGTH:,} characters.")
        text = text.replace("\\", "/").removeprefix("./")
        names: list[str] = []
        expression = "".join(_piece(text, part, names) for part in _PART.finditer(text))
        if expression.count("{lazy}") > MAX_WILDCARDS:
            raise DistlbpError(f"The pattern '{text}' has more than {MAX_WILDCARDS} wildcards.")
        longest, shortest = (re.compile(expression.replace("{lazy}", lazy)) for lazy in ("", "?"))
        return cls(text, tuple(names), longest, shortest)

    def match(self, path: str) -> tuple[str, ...] | None:
        """The value of each of `names` in a relative path, or None if it does not fit."""
        names_extension = self.text.endswith(".*") or IMAGE_EXTENSION.search(self.text)
        for candidate in (path,) if names_extension else (IMAGE_EXTENSION.sub("", path), path):
            if shortest := self._shortest.fullmatch(candidate):
                longest = self._longest.fullmatch(candidate) or shortest
                for name, a, b in zip(self.names, shortest.groups(), longest.groups(), strict=True):
                    if a != b:
                        raise DistlbpError(
                            f"The pattern '{self.text}' fits {path} in two ways: {name} may be "
                            f"{a!r} or {b!r}. Narrow a field: {{name:d}} takes digits, {{name:w}} "
                            "letters and digits, and {name:5} five characters."
                        )
                return shortest.groups()
        return None


def fitting_patterns(paths: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Common patterns that fit every path, each with its subjects, the likeliest first."""
    depths = {path.count("/") for path in paths}
    least = min(depths)
    texts = [
        "*/" * level
        + "{subject}/"
        + ("**/" if len(depths) > 1 else "*/" * (least - level - 1))
        + "*"
        for level in range(least)
    ]
    if depths == {0}:
        texts += [*_FILE_NAMES, "{subject}", "{subject:w}.*"]
    else:
        texts += [f"**/{name}" for name in ("{subject}/*", *_FILE_NAMES)]
    by_grouping: dict[tuple[int, ...], tuple[str, list[str]]] = {}
    for text in texts:
        subjects = _subjects(text, paths)
        numbers = {subject: number for number, subject in enumerate(dict.fromkeys(subjects))}
        if len(numbers) > 1:
            by_grouping.setdefault(tuple(map(numbers.__getitem__, subjects)), (text, [*numbers]))
    # People outnumber sexes and sessions, but seldom have a single image each.
    return sorted(by_grouping.values(), key=lambda fit: -(len(fit[1]) % len(paths)))


def _subjects(text: str, paths: Sequence[str]) -> list[str]:
    """The subject of each path, or none unless the pattern fits them all, each in one way."""
    try:
        matches = list(takewhile(bool, map(Pattern.parse(text).match, paths)))
    except DistlbpError:
        return []
    return [match[0] for match in matches if match] if len(matches) == len(paths) else []


def _piece(text: str, part: re.Match[str], names: list[str]) -> str:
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
