"""What an interrupted evaluation has counted so far: whole passes, and parts of a pass."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from distlbp.evaluation.collectors import Collected, Collectors
from distlbp.evaluation.masks import Masks
from distlbp.evaluation.tiles import ScoreMatrix
from distlbp.fingerprints import fingerprint
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.files import reading
from distlbp.stores.scratch import Scratch

#: Raise this when a collector's result changes its meaning.
REVISION = 4


@dataclass(frozen=True)
class Checkpoints:
    """A place for counts, which its owner removes when they are no longer needed.

    Attributes
    ----------
    key
        Starts the name of every file. Callers give a fingerprint of the scores.
    seconds_worth_saving
        A quicker task gets no checkpoint of its own.
    """

    scratch: Scratch
    key: str
    seconds_worth_saving: float = 1.0

    def for_evaluation(
        self, matrix: ScoreMatrix, texts: Mapping[str, str], masks: Masks, *options: Any
    ) -> "Checkpoints":
        """The same place, keyed by everything else that the counts depend on."""
        contents = [
            [name, file_digest(mask) if isinstance(mask, BeeMatrix) else texts[name]]
            for name, mask in masks.named.items()
        ]
        samples = matrix.query, matrix.target, matrix.identification
        code = REVISION, version("distlbp")
        return replace(self, key=fingerprint(code, self.key, samples, contents, options))

    def within(self, name: str) -> "Checkpoints":
        return replace(self, key=f"{self.key}-{name}")

    def save(self, results: Collected) -> None:
        arrays = {
            f"{number}.{position}": array
            for number, result in enumerate(results.values())
            for position, array in enumerate(result)
        }
        self.scratch.save(self.key, arrays)

    def load(self, collectors: Collectors) -> Collected | None:
        """What was saved, or None if it is missing or damaged."""
        if (saved := self.scratch.load(self.key)) is None:
            return None
        return {
            key: [array for name, array in saved.items() if name.startswith(f"{number}.")]
            for number, key in enumerate(collectors)
        }

    def part(self, tiles: range) -> "Checkpoints":
        return self.within(f"{tiles.start}-{tiles.stop}")

    def saved_parts(self) -> list[range]:
        """In order of their first tiles. Runs on different clusters may leave overlapping ones."""
        bounds = sorted(tuple(map(int, name.split("-"))) for name in self._names_within())
        return [range(*pair) for pair in bounds]

    def remove_parts(self) -> None:
        for name in self._names_within():
            (self.scratch.location / self.within(name).key).remove()

    def _names_within(self) -> list[str]:
        prefix, names = f"{self.key}-", self.scratch.location.names()
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def file_digest(matrix: BeeMatrix) -> str:
    with reading(matrix.location) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
