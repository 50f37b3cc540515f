"""Rules: small expressions over metadata that choose rows (``--where``) or pairs (masks).

Python's parser gives the tree, and `_Binder` accepts a few kinds of node. Nothing is ever run.
Binding computes once whatever depends on one table alone. What depends on both is left as a
tree of NumPy calls on narrow vectors, which `BoundRule` broadcasts.
"""

import ast
import datetime
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import metadata_name

MAX_RULE_LENGTH = 100_000
MAX_RULE_NESTING = 100

#: A tile is computed in bands of this many cells, so that temporaries stay in the cache.
_BAND_CELLS = 1 << 17
_TOKEN = re.compile(
    r"""(?P<date>\d{4}-\d\d-\d\d(?!\w))
      | (?P<number>\+?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<syntax>(?i:and|or|not|in|abs(?=\s*\())(?![\w.]) | [=!<>]= | <(?!>) | [>()\[\],-])
      | (?P<column>(?:(?P<side>[^\W\d]\w*)\.)?(?P<name>`[^`]+`|\w+))
      | (?P<stray><>|\S)""",
    re.VERBOSE,
)
#: What to say about a sign that rules do not have.
_ADVICE = {
    "=": "write == to compare",
    "<>": "write !=",
    "&": "write and",
    "|": "write or",
    "!": "write not, or !=",
    "+": "rules have subtraction only",
    **dict.fromkeys("'\"`", "this quote is never closed"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "use straight quotes"),
}
_KIND_OF_DIFFERENCE = {
    ("a number", "a number"): "a number",
    ("a date", "a date"): "a number",
    ("a date", "a number"): "a date",
}
_COMPARE: dict[type[ast.cmpop], np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


class _Deferred(NamedTuple):
    """A call that waits for a tile, because its result would be queries × targets.

    With more than two operands, `function` combines them two at a time, from the left.
    """

    function: Callable[..., Array]
    operands: tuple["_Term", ...]


#: A part of a bound rule. An array has the shape (queries, 1), (1, targets) or (1, 1).
_Term: TypeAlias = Array | _Deferred


@dataclass(frozen=True)
class Rule:
    """A parsed rule.

    Examples
    --------
    >>> faces = pd.DataFrame({"age": [20, 35, 60]})
    >>> Rule.parse("30 <= age < 60").select(faces).tolist()
    [False, True, False]
    >>> rule = Rule.parse("abs(query.age - target.age) > 20").bind(faces, faces)
    >>> rule.tile(slice(0, 1), slice(0, 3)).tolist()
    [[False, False, True]]
    >>> rule.pairs(np.array([0, 2]), np.array([1, 1])).tolist()
    [False, True]
    """

    text: str
    _tree: ast.expr = field(repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Check the syntax. What it means is checked by `select` and `bind`."""
        return cls(text, _parse(text))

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
        queries = np.arange(*rows.indices(self.shape[0]))[:, None]
        tile = np.empty((len(queries), len(range(self.shape[1])[columns])), bool)
        step = max(1, _BAND_CELLS // max(1, tile.shape[1]))
        for start in range(0, len(tile), step):
            band = slice(start, start + step)
            tile[band] = _evaluate(self._term, partial(_take, queries[band], columns))
        return tile

    def pairs(self, query_rows: Array, target_rows: Array) -> Array:
        """Whether row `query_rows[i]` with row `target_rows[i]` satisfies it: bool, (pairs,)."""
        return np.full(
            len(query_rows), _evaluate(self._term, partial(_take, query_rows, target_rows))
        )


def _rule_error(text: str, cause: str) -> DistlbpError:
    shown = text if len(text) <= 200 else f"{text[:200]}..."
    return DistlbpError(f'In the rule "{shown}": {cause}.')


def _error_at(token: re.Match[str], advice: str) -> DistlbpError:
    return _rule_error(
        token.string, f"found {token[0][:40]} at character {token.start() + 1}; {advice}"
    )


def _parse(text: str) -> ast.expr:
    """The tree of a rule. Each token has a line to itself, so a node's `lineno` finds its token."""
    if len(text) > MAX_RULE_LENGTH:
        raise _rule_error(
            text,
            f"it has {len(text):,} characters and the limit is {MAX_RULE_LENGTH:,}. "
            "Put the distinction in a column of the manifest",
        )
    tokens = list(_TOKEN.finditer(text))
    if not tokens:
        raise _rule_error(text, "it is empty")
    for token in tokens:
        if token["stray"]:
            raise _error_at(token, _ADVICE.get(token[0], "rules have no such sign"))
    too_deep = _rule_error(text, f"it nests more than {MAX_RULE_NESTING} levels deep")
    # Python would misread dates, backticks and a column named class, so it sees none of them.
    source = " \\\n".join((token["syntax"] or "value").lower() for token in tokens)
    try:
        tree = ast.parse(source, mode="eval").body
    except (RecursionError, MemoryError):
        raise too_deep from None
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise too_deep from None
        token = tokens[min(error.lineno or 0, len(tokens)) - 1]
        raise _error_at(token, "a value, an operator or a bracket is missing near it") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_RULE_NESTING + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _take(queries: Array, targets: Array | slice, array: Array) -> Array:
    """The values of a term's array for some queries and targets."""
    if array.shape[0] != 1:
        return array[:, 0][queries]
    if array.shape[1] != 1:
        return array[0, targets]
    return array[0, :]


def _evaluate(term: _Term, take: Callable[[Array], Array]) -> Array:
    if not isinstance(term, _Deferred):
        return take(term)
    values = (_evaluate(operand, take) for operand in term.operands)
    if len(term.operands) == 1:
        return term.function(*values)
    return reduce(term.function, values)


def _apply(function: Callable[..., Array], *operands: _Term) -> _Term:
    """Call `function` now, unless its operands span both tables."""
    call = _Deferred(function, operands)
    arrays = [operand for operand in operands if not isinstance(operand, _Deferred)]
    if len(arrays) < len(operands):
        return call
    is_vector = 1 in np.broadcast_shapes(*{array.shape for array in arrays})
    return _evaluate(call, np.asarray) if is_vector else call


def _bytewise(function: np.ufunc, left: Array, right: Array) -> Array:
    """NumPy vectorises a broadcast ``&`` or ``|`` on bytes, but not on booleans."""
    result: Array = function(left.view(np.uint8), right.view(np.uint8)).view(bool)
    return result


def _join(function: np.ufunc, terms: list[_Term]) -> _Term:
    """``and`` or ``or`` of many terms. Those of one table are joined at once."""
    groups: dict[tuple[int, ...] | None, list[_Term]] = {}
    for term in terms:
        groups.setdefault(None if isinstance(term, _Deferred) else term.shape, []).append(term)
    if len(groups) > 1:
        terms = [_join(function, group) for group in groups.values()]
    return _apply(partial(_bytewise, function), *terms) if len(terms) > 1 else terms[0]


def _among(values: Array, choices: Array, invert: bool) -> Array:
    """``in``, or with `invert` ``not in``."""
    found = pd.Series(values.ravel(), dtype=values.dtype).isin(choices).to_numpy()
    return np.reshape(~found if invert else found, values.shape)


class _Value(NamedTuple):
    """A column, a literal, or arithmetic on them. Dates are numbers of days."""

    kind: str  # "text", "a number" or "a date"
    #: How messages show it.
    label: str
    term: _Term
    #: No value is larger in magnitude. Infinite unless all are whole numbers.
    bound: float = math.inf
    #: For each column involved that has blanks, where it is not blank.
    known: tuple[Array, ...] = ()
    #: The text of a literal in quotes.
    quoted: str | None = None

    @classmethod
    def of(cls, label: str, column: pd.Series, shape: tuple[int, int] = (1, 1)) -> "_Value":
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = pd.Series(np.asarray(column))
        kind = "a number"
        bound = math.inf
        known = column.notna().to_numpy()
        if column.dtype.kind == "M":
            moments = column.dt.tz_localize(None).to_numpy("datetime64[us]")
            days = (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")
            kind = "a date"
            column = pd.Series(days)
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float if column.dtype.kind == "f" else np.int64, na_value=0)
            if (values == np.round(values)).all():
                bound = np.abs(values, dtype=float).max(initial=0)
        else:
            values = column.astype(str).to_numpy(object, na_value="")
            kind = "text"
            known = values != ""
        blanks = () if known.all() else (known.reshape(shape),)
        return cls(kind, label, values.reshape(shape), bound, blanks)


def _narrowed(bound: float, *terms: _Term) -> tuple[np.dtype, list[_Term]]:
    """The narrowest dtype for numbers up to `bound`, and the terms with their arrays in it."""
    dtype = np.min_scalar_type(-int(bound) - 1) if bound < 2**62 else np.dtype(np.float64)
    return dtype, [term if isinstance(term, _Deferred) else term.astype(dtype) for term in terms]


def _compare(function: np.ufunc, left: _Value, right: _Value) -> _Term:
    a = left.term
    b = right.term
    if isinstance(a, _Deferred) or isinstance(b, _Deferred):
        _, terms = _narrowed(max(left.bound, right.bound), a, b)
        return _apply(function, *terms)
    # Ranks compare as their values do, be they text or long integers, and are narrow.
    ranks, distinct = pd.factorize(np.concatenate([a.ravel(), b.ravel()]), sort=True)
    ranks = ranks.astype(np.min_scalar_type(len(distinct)))
    return _apply(function, ranks[: a.size].reshape(a.shape), ranks[a.size :].reshape(b.shape))


class _Binder:
    """Turns the nodes that rules allow into terms, and refuses all others."""

    def __init__(self, text: str, tables: Mapping[str, pd.DataFrame]) -> None:
        self.error = partial(_rule_error, text)
        self.tables = tables
        self.tokens = list(_TOKEN.finditer(text))

    def token(self, node: ast.expr) -> re.Match[str]:
        return self.tokens[node.lineno - 1]

    def condition(self, node: ast.expr) -> _Term:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return _apply(np.logical_not, self.condition(operand))
            case ast.BoolOp(word, parts):
                function = np.bitwise_and if isinstance(word, ast.And) else np.bitwise_or
                return _join(function, [self.condition(part) for part in parts])
            case ast.Compare(first, operators, others):
                terms = []
                left = first
                for operator, right in zip(operators, others, strict=True):
                    terms += self.comparison(left, operator, right)
                    left = right
                return _join(np.bitwise_and, terms)
        raise _error_at(self.token(node), "expected a comparison such as == or <")

    def comparison(self, first: ast.expr, operator: ast.cmpop, second: ast.expr) -> list[_Term]:
        """The terms that must all hold: the comparison itself, and that no operand is blank."""
        left = self.value(first)
        if function := _COMPARE.get(type(operator)):
            left, right = self.comparable(left, self.value(second))
            return [_compare(function, left, right), *left.known, *right.known]
        items: list[ast.expr] = []
        if isinstance(second, ast.Tuple | ast.List):
            items = second.elts
        elif self.tokens[second.lineno - 2][0] == "(":  # To Python, ('a') is just its one value.
            items = [second]
        tokens = self.tokens[second.lineno - 1 : second.end_lineno]
        if not items or any(token["column"] for token in tokens):
            raise _error_at(self.token(second), "expected a list of values, such as ('a', 'b')")
        choices = np.ravel([self.comparable(left, self.value(item))[1].term for item in items])
        among = partial(_among, choices=choices, invert=isinstance(operator, ast.NotIn))
        return [_apply(among, left.term), *left.known]

    def comparable(self, left: _Value, right: _Value) -> tuple[_Value, _Value]:
        left, right = self.as_date_beside(left, right), self.as_date_beside(right, left)
        if left.kind != right.kind:
            message = (
                f"{left.label} is {left.kind} and {right.label} is {right.kind}, so they cannot be "
                "compared"
            )
            if "a date" not in (left.kind, right.kind):
                message += ". Write text in quotes and numbers without"
            raise self.error(message)
        return left, right

    def as_date_beside(self, value: _Value, other: _Value) -> _Value:
        """Quoted text next to a date is a date."""
        return self.date(value.quoted) if value.quoted and other.kind == "a date" else value

    def date(self, text: str) -> _Value:
        try:
            return _Value.of(text, pd.Series([datetime.datetime.fromisoformat(text)]))
        except ValueError:
            raise self.error(f"{text} is not a date such as 2004-01-31") from None

    def value(self, node: ast.expr) -> _Value:
        token = self.token(node)
        match node:
            case ast.Name("value"):
                return self.column(token) if token["column"] else self.literal(token)
            case ast.BinOp(left, ast.Sub(), right):
                return self.difference(self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self.difference(_Value.of("0", pd.Series([0])), self.value(operand))
            case ast.Call(ast.Name("abs"), [operand]):
                inner = self.value(operand)
                if inner.kind != "a number":
                    raise self.error(f"abs needs a number, and {inner.label} is {inner.kind}")
                return inner._replace(label=f"abs({inner.label})", term=_apply(np.abs, inner.term))
        raise _error_at(token, "expected one column or value, not a condition, a list or a call")

    def difference(self, left: _Value, right: _Value) -> _Value:
        left, right = self.as_date_beside(left, right), self.as_date_beside(right, left)
        kind = _KIND_OF_DIFFERENCE.get((left.kind, right.kind))
        if kind is None:
            raise self.error(
                f"cannot subtract {right.label} ({right.kind}) from {left.label} ({left.kind})"
            )
        bound = left.bound + right.bound
        dtype, terms = _narrowed(bound, left.term, right.term)
        term = _apply(partial(np.subtract, dtype=dtype), *terms)
        return _Value(kind, f"{left.label} - {right.label}", term, bound, left.known + right.known)

    def literal(self, token: re.Match[str]) -> _Value:
        text = token[0]
        if token["date"]:
            return self.date(text)
        if token["number"]:
            number = int(text) if re.fullmatch(r"\+?\d{1,18}", text) else float(text)
            if math.isinf(number):
                raise _error_at(token, "the number is too large")
            return _Value.of(text, pd.Series([number]))
        quoted = text[1:-1]
        if not quoted:
            raise self.error("a blank satisfies no comparison. To find blanks, write not x == x")
        return _Value("text", text, np.array([[quoted]], object), quoted=quoted)

    def column(self, token: re.Match[str]) -> _Value:
        side = (token["side"] or "").lower()
        name = token["name"].strip("`")
        if side and "" in self.tables:
            raise self.error(f"it chooses rows, not pairs, so write {name}, not {token[0]}")
        if side not in self.tables:
            raise self.error(
                f"a mask compares two samples, so write query.{name} or target.{name}; "
                f"or, if it is text, '{token[0]}' in quotes"
            )
        table = self.tables[side]
        stored = next((each for each in (metadata_name(name), name) if each in table), None)
        if stored is None:
            advice = "" if side else f". If it is text, write '{name}' in quotes"
            columns = some_of(table.columns, 30)
            raise self.error(f"there is no column {token[0]}. The columns are {columns}{advice}")
        return _Value.of(token[0], table[stored], (1, -1) if side == "target" else (-1, 1))
