"""What a `Gallery` keeps in memory between searches, and how that follows the gallery's changes.

Shards never change, so whatever was worked out from one holds for as long as the shard lasts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from distlbp.fingerprints import fingerprint
from distlbp.formats.rules import Rule
from distlbp.gallery.ranking import Part, Ranker
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import State
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.runtime.progress import hide_progress
from distlbp.runtime.tasks import current_client, map_tasks, memory_per_task, thread_count
from distlbp.stages.precision import choose_precision
from distlbp.stores.coordinates import joined
from distlbp.stores.features import stored_comparator

#: Dask starts to spill at this share of a worker's memory.
_MEMORY_SHARE = 0.6
#: What a worker's libraries take of that share.
_LIBRARY_BYTES = 3 * 10**8
#: The entries of so many rules stay in memory, unless they outnumber the gallery's.
_MOST_RULES = 64
#: The smallest shards, up to this share of the entries, have no say in the precision.
_NEGLIGIBLE_SHARE = 0.01


@dataclass
class Selection:
    """The entries that a rule selects, or all of them, and the ranker that searches those.

    Attributes
    ----------
    name : stands for the rule and the precision. While it stays, so do each shard's scores.
    version : that of the gallery which `ranker` searches
    parts : of each shard; one is empty if the rule selects none of its entries
    kinds : of the gallery's columns, as the rule met them
    """

    rule: Rule | None
    ranker: Ranker = field(default_factory=Ranker)
    name: str = ""
    version: str = ""
    parts: dict[Shard, Part] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))


class Index:
    """A version of a gallery, with the selections of its entries that were searched lately."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._client = current_client()
        #: By their rules, the one that was used last at the end.
        self._selections: dict[str | None, Selection] = {}
        #: A value of each column of each shard.
        self._examples: dict[Shard, pd.DataFrame] = {}
        self._stored_comparator: Comparator | None = None
        self._comparator: Comparator | None = None
        self._precision_shards: set[Shard] = set()

    def can_follow(self, state: State) -> bool:
        """Whether what it holds may serve this version, on the current cluster."""
        return state.identity == self.state.identity and current_client() is self._client

    def follow(self, state: State) -> None:
        """Go on to this version, and forget the shards that it lacks. It reads nothing."""
        if state.version == self.state.version:
            return
        state.inherit_model(self.state)
        self.state = state
        shards = set(state.shards)
        self._examples = {s: example for s, example in self._examples.items() if s in shards}
        for selection in self._selections.values():
            selection.parts = {s: part for s, part in selection.parts.items() if s in shards}
            selection.ranker.drop_others(shards)

    def close(self) -> None:
        """Free the workers' memory."""
        for selection in list(self._selections.values()):
            selection.ranker.close()

    @property
    def comparator(self) -> Comparator:
        """The comparator as the shards store it. There must be one."""
        if self._stored_comparator is None:
            # Looked up here, since a plug-in's comparator may exist in this process alone.
            self._stored_comparator = stored_comparator(
                min(self.state.shards, key=len).store().small
            )
        return self._stored_comparator

    def select(self, among: str | None) -> Selection:
        """The entries whose metadata satisfies a rule, or all, ready to be searched."""
        selection = self._selections.pop(among, None)
        if selection is None:
            selection = Selection(None if among is None else Rule.parse(among))
        try:
            if selection.version != self.state.version and self.state.shards:
                self._update(selection)
        finally:
            # Also if a writer has taken a shard away: the next attempt needs the others.
            self._selections[among] = selection
        return selection

    def _update(self, selection: Selection) -> None:
        comparator = self._choose_comparator()
        if selection.rule is None:
            for shard in self.state.shards:
                selection.parts.setdefault(shard, Part(shard))
        else:
            self._apply_rule(selection, selection.rule)
        self._evict(len(selection) if selection.rule else 0)
        room = (_MEMORY_SHARE * memory_per_task() - _LIBRARY_BYTES) * thread_count()
        room -= sum(other.ranker.nbytes for other in self._selections.values())
        selection.ranker.update([p for p in selection.parts.values() if len(p)], comparator, room)
        precision = repr(comparator) if isinstance(comparator, RealRows) else ""
        rule = selection.rule and selection.rule.text
        selection.name = fingerprint(rule, selection.kinds, precision)
        selection.version = self.state.version

    def _choose_comparator(self) -> Comparator:
        """The comparator in the precision that the gallery calls for. Equal ones are one object."""
        shards = _without_smallest(self.state.shards)
        if self._comparator is None or set(shards) != self._precision_shards:
            chosen = choose_precision(self.comparator, shards)
            if chosen is not self._comparator and chosen != self._comparator:
                self._comparator = chosen
            self._precision_shards = set(shards)
        assert self._comparator is not None
        return self._comparator

    def _apply_rule(self, selection: Selection, rule: Rule) -> None:
        """Give the selection a part of each shard, as the rule would select from all in one table.

        Shards may differ in their columns and those columns' types. So each is joined with a value
        of every column of every other.
        """
        shards = self.state.shards
        tables = _read_tables([shard for shard in shards if shard not in selection.parts])
        self._examples |= {shard: _example_row(table) for shard, table in tables.items()}
        examples = joined([self._examples[shard] for shard in shards])
        kinds = {str(name): dtype.kind for name, dtype in examples.dtypes.items()}
        if kinds != selection.kinds:
            tables |= _read_tables(list(selection.parts))
        for shard, table in tables.items():
            is_selected = rule.select(joined([table, examples]))[: len(table)]
            selection.parts[shard] = Part(shard, np.flatnonzero(is_selected))
        selection.kinds = kinds

    def _evict(self, new_entries: int) -> None:
        """Free the selections that were used longest ago, to make room for one of this size."""
        rules = [among for among in self._selections if among is not None]
        entries = new_entries + sum(len(self._selections[among]) for among in rules)
        while rules and (len(rules) >= _MOST_RULES or entries > len(self.state)):
            oldest = self._selections.pop(rules.pop(0))
            entries -= len(oldest)
            oldest.ranker.close()


def _without_smallest(shards: Sequence[Shard]) -> list[Shard]:
    """All but a few small shards, so that a small enrolment leaves the result as it is."""
    ordered = sorted(shards, key=lambda shard: (len(shard), shard.location.name))
    totals = np.cumsum([len(shard) for shard in ordered])
    return ordered[np.count_nonzero(totals <= _NEGLIGIBLE_SHARE * totals[-1]) :]


def _read_tables(shards: list[Shard]) -> dict[Shard, pd.DataFrame]:
    with hide_progress():
        return dict(zip(shards, map_tasks("read entries", Shard.table, shards), strict=True))


def _example_row(table: pd.DataFrame) -> pd.DataFrame:
    """One row with the first value of each column that is not blank."""
    firsts = {name: (column.notna() & (column != "")).argmax() for name, column in table.items()}
    return pd.DataFrame({name: table[name].iloc[[int(row)]].array for name, row in firsts.items()})
