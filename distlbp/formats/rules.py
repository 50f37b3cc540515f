"""Rules: small expressions over metadata that choose rows (``--where``) or pairs (masks).

Binding computes once whatever depends on one table alone. What depends on both is left as a
tree of NumPy calls on narrow vectors, which `BoundRule.tile` broadcasts.
"""

import datetime
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import metadata_name
from distlbp.formats.rule_syntax import Column, Literal, Node, Operation, parse_rule, rule_error

#: Tiles are computed in bands of this many cells, so that temporaries stay in the cache.
_BAND_CELLS = 1 << 17
_COMPARE = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


@dataclass(frozen=True)
class _Deferred:
    """A call whose result would be queries × targets."""

    function: Callable[..., Array]
    operands: tuple["_Term", ...]


#: An array is (queries, 1), (1, targets) or (1, 1).
_Term: TypeAlias = Array | _Deferred


@dataclass(frozen=True)
class Rule:
    """A parsed rule.

    Examples
    --------
    >>> faces = pd.DataFrame({"age": [20, 35, 60]})
    >>> Rule.parse("30 <= age < 60").select(faces).tolist()
    [False, True, False]
    >>> rule = Rule.parse("abs(query.age - target.age) > 20")
    >>> rule.bind(faces, faces).tile(slice(0, 1), slice(0, 3)).tolist()
    [[False, False, True]]
    """

    text: str
    _tree: Node = field(repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Check the syntax. Columns and types are checked by `select` and `bind`."""
        return cls(text, parse_rule(text))

    def select(self, table: pd.DataFrame) -> Array:
        """Which rows satisfy the rule: bool, (rows,)."""
        term = _Binder(self.text, {"": table}).condition(self._tree)
        return BoundRule((len(table), 1), term).tile(slice(None), slice(None))[:, 0]

    def bind(self, query: pd.DataFrame, target: pd.DataFrame) -> "BoundRule":
        """Prepare the rule for the pairs of two tables."""
        term = _Binder(self.text, {"query": query, "target": target}).condition(self._tree)
        return BoundRule((len(query), len(target)), term)


@dataclass(frozen=True, eq=False)
class BoundRule:
    """A rule over (queries, targets), holding a few bytes per row and no table."""

    shape: tuple[int, int]
    _term: _Term = field(repr=False)

    def tile(self, rows: slice, columns: slice) -> Array:
        """Which pairs satisfy the rule: bool, (rows, columns)."""
        height, width = len(range(self.shape[0])[rows]), len(range(self.shape[1])[columns])
        term = _map_arrays(self._term, partial(_cut, rows=rows, columns=columns))
        tile = np.empty((height, width), bool)
        step = max(1, _BAND_CELLS // max(1, width))
        for start in range(0, height, step):
            band = slice(start, start + step)
            tile[band] = _evaluate(term, band)
        return tile


def _cut(array: Array, rows: slice, columns: slice = slice(None)) -> Array:
    if array.shape[0] != 1:
        return array[rows]
    return array[:, columns] if array.shape[1] != 1 else array


def _evaluate(term: _Term, rows: slice) -> Array:
    if isinstance(term, _Deferred):
        return term.function(*(_evaluate(operand, rows) for operand in term.operands))
    return _cut(term, rows)


def _arrays(term: _Term) -> Iterator[Array]:
    if isinstance(term, _Deferred):
        for operand in term.operands:
            yield from _arrays(operand)
    else:
        yield term


def _map_arrays(term: _Term, change: Callable[[Array], Array]) -> _Term:
    if isinstance(term, _Deferred):
        return _Deferred(term.function, tuple(_map_arrays(t, change) for t in term.operands))
    return change(term)


def _apply(function: Callable[..., Array], *operands: _Term) -> _Term:
    """Call `function` now, unless its operands span both tables."""
    arrays = [operand for operand in operands if not isinstance(operand, _Deferred)]
    if len(arrays) == len(operands) and 1 in np.broadcast_shapes(*(a.shape for a in arrays)):
        return function(*arrays)
    return _Deferred(function, operands)


def _bytewise(function: np.ufunc, left: Array, right: Array) -> Array:
    """NumPy vectorises a broadcast ``&`` or ``|`` on bytes, but not on booleans."""
    result: Array = function(left.view(np.uint8), right.view(np.uint8)).view(bool)
    return result


def _join(function: np.ufunc, terms: list[_Term]) -> _Term:
    """``and`` or ``or`` of many terms: those of one table first, then a balanced tree."""
    combine = partial(_bytewise, function)
    vectors: dict[tuple[int, ...], list[Array]] = {}
    for term in terms:
        if not isinstance(term, _Deferred):
            vectors.setdefault(term.shape, []).append(term)
    level: list[_Term] = [term for term in terms if isinstance(term, _Deferred)]
    level += [reduce(combine, group) for group in vectors.values()]
    while len(level) > 1:
        paired = [_apply(combine, a, b) for a, b in zip(level[::2], level[1::2], strict=False)]
        level = paired + level[2 * len(paired) :]
    return level[0]


def _narrow(left: _Term, right: _Term) -> tuple[_Term, _Term]:
    """Two terms that compare as `left` and `right` do, in the narrowest dtype."""
    if not isinstance(left, _Deferred) and not isinstance(right, _Deferred):
        ranks, distinct = pd.factorize(np.concatenate([left.ravel(), right.ravel()]), sort=True)
        ranks = ranks.astype(np.min_scalar_type(len(distinct)))
        return ranks[: left.size].reshape(left.shape), ranks[left.size :].reshape(right.shape)
    arrays = [*_arrays(left), *_arrays(right)]
    # No chain of differences can exceed the sum of its operands' magnitudes.
    bound = sum(float(np.abs(array).max(initial=0)) for array in arrays)
    whole = bound < 2**31 - 1 and all((array == np.round(array)).all() for array in arrays)
    dtype = np.min_scalar_type(-int(bound) - 1) if whole else np.dtype(np.float64)
    convert = partial(np.asarray, dtype=dtype)
    return _map_arrays(left, convert), _map_arrays(right, convert)


def _among(values: Array, choices: Array, invert: bool) -> Array:
    found = pd.Series(values.ravel(), dtype=values.dtype).isin(choices).to_numpy() != invert
    return np.reshape(found, values.shape)


def _days(dates: "pd.Series[pd.Timestamp]") -> Array:
    microseconds = dates.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
    days: Array = microseconds / np.timedelta64(1, "D")
    return days


class _Value(NamedTuple):
    kind: str  # "text", "a number" or "a date"
    label: str
    term: _Term
    #: Where the columns involved are not blank; columns without blanks add nothing.
    known: tuple[Array, ...] = ()
    quoted: str | None = None


@dataclass(frozen=True)
class _Binder:
    text: str
    tables: Mapping[str, pd.DataFrame]

    def error(self, cause: str) -> DistlbpError:
        return rule_error(self.text, cause)

    def condition(self, node: Node) -> _Term:
        assert isinstance(node, Operation)
        if node.operator == "not":
            return _apply(np.logical_not, self.condition(node.operands[0]))
        if node.operator in ("and", "or"):
            function = np.bitwise_and if node.operator == "and" else np.bitwise_or
            return _join(function, [self.condition(operand) for operand in node.operands])
        left, *others = (self.value(operand) for operand in node.operands)
        if node.operator in _COMPARE:
            left, right = self.comparable(left, others[0])
            term = _apply(_COMPARE[node.operator], *_narrow(left.term, right.term))
            return _join(np.bitwise_and, [term, *left.known, *right.known])
        items = [self.comparable(left, item)[1].term for item in others]
        choices = np.concatenate([array.ravel() for item in items for array in _arrays(item)])
        among = partial(_among, choices=choices, invert=node.operator == "not in")
        return _join(np.bitwise_and, [_apply(among, left.term), *left.known])

    def comparable(self, left: _Value, right: _Value) -> tuple[_Value, _Value]:
        left, right = self.beside(left, right), self.beside(right, left)
        if left.kind == right.kind:
            return left, right
        advice = ""
        if {left.kind, right.kind} == {"text", "a number"}:
            advice = ". Write text in quotes and numbers without"
        raise self.error(
            f"{left.label} is {left.kind} and {right.label} is {right.kind}, "
            f"so they cannot be compared{advice}"
        )

    def beside(self, value: _Value, other: _Value) -> _Value:
        """Quoted text next to a date is a date."""
        if value.quoted is None or other.kind != "a date":
            return value
        try:
            return self.date(datetime.datetime.fromisoformat(value.quoted))
        except ValueError:
            raise self.error(f"{value.label} is not a date such as '2004-01-31'") from None

    def date(self, date: datetime.date) -> _Value:
        return _Value("a date", str(date), _days(pd.Series([pd.Timestamp(date)]))[:, None])

    def value(self, node: Node) -> _Value:
        if isinstance(node, Column):
            return self.column(node)
        if isinstance(node, Literal):
            return self.literal(node.value)
        operands = [self.value(operand) for operand in node.operands]
        if node.operator == "-":
            return self.difference(*operands)
        (inner,) = operands
        if inner.kind != "a number":
            raise self.error(f"abs needs a number, and {inner.label} is {inner.kind}")
        return _Value(inner.kind, f"abs({inner.label})", _apply(np.abs, inner.term), inner.known)

    def difference(self, left: _Value, right: _Value) -> _Value:
        left, right = self.beside(left, right), self.beside(right, left)
        if left.kind == right.kind != "text":
            kind = "a number"
        elif (left.kind, right.kind) == ("a date", "a number"):
            kind = "a date"
        else:
            raise self.error(
                f"cannot subtract {right.label} ({right.kind}) from {left.label} ({left.kind})"
            )
        term = _apply(np.subtract, left.term, right.term)
        return _Value(kind, f"{left.label} - {right.label}", term, left.known + right.known)

    def literal(self, value: str | int | float | datetime.date) -> _Value:
        if isinstance(value, datetime.date):
            return self.date(value)
        if not isinstance(value, str):
            return _Value("a number", str(value), np.array([[value]]))
        if not value:
            raise self.error("a blank satisfies no comparison. To find blanks, write not x == x")
        return _Value("text", repr(value), np.array([[value]], object), quoted=value)

    def column(self, node: Column) -> _Value:
        if node.side not in self.tables:
            raise self.error(
                f"it chooses rows, not pairs, so write {node.name}, not {node.side}.{node.name}"
                if node.side
                else f"a mask compares two samples, so write query.{node.name} or "
                f"target.{node.name}; or, if it is text, '{node.name}' in quotes"
            )
        table = self.tables[node.side]
        label = f"{node.side}.{node.name}".removeprefix(".")
        name = next((n for n in (metadata_name(node.name), node.name) if n in table), None)
        if name is None:
            advice = "" if node.side else f". If it is text, write '{node.name}' in quotes"
            columns = some_of(table.columns, 30)
            raise self.error(f"there is no column {label}. The columns are {columns}{advice}")
        kind, values, known = _column_values(table[name])
        shape = (1, -1) if node.side == "target" else (-1, 1)
        blanks = () if known.all() else (known.reshape(shape),)
        return _Value(kind, label, values.reshape(shape), blanks)


def _column_values(column: pd.Series) -> tuple[str, Array, Array]:
    """A column's kind, its values with blanks filled in, and where it is not blank."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    known = column.notna().to_numpy()
    if column.dtype.kind == "M":
        return "a date", np.where(known, _days(column), 0), known
    if column.dtype.kind in "biuf":
        dtype = np.float64 if column.dtype.kind == "f" else np.int64
        return "a number", column.to_numpy(dtype, na_value=0), known
    text = column.astype(str).to_numpy(object, na_value="")
    return "text", text, text != ""
