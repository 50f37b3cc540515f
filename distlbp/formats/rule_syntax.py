"""The grammar of rules. Text becomes a tree; nothing is ever passed to `eval`.

::

    either     = both ("or" both)*
    both       = negation ("and" negation)*
    negation   = "not" negation | comparison
    comparison = difference (OPERATOR difference)* | difference ["not"] "in" list
    difference = term ("-" term)*
    term       = "-" term | "abs" "(" difference ")" | "(" either ")" | literal | column
    column     = [("query" | "target") "."] (NAME | "`" ANY NAME "`")
"""

import datetime
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from distlbp.errors import DistlbpError

MAX_RULE_LENGTH = 100_000
MAX_RULE_NESTING = 32

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_TOKEN = re.compile(
    r"""(?P<date>\d{4}-\d\d-\d\d(?!\w))
      | (?P<number>\+?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<word>(?i:and|or|not|in|abs(?=\s*\())(?![\w.]))
      | (?P<column>(?:[^\W\d]\w*\.)?(?:`[^`]+`|\w+))
      | (?P<sign>[=!<>]=|<(?!>)|[>()\[\],-])
      | (?P<stray><>|\S)""",
    re.VERBOSE,
)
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


@dataclass(frozen=True)
class Literal:
    value: str | int | float | datetime.date


@dataclass(frozen=True)
class Column:
    side: str  # "query", "target" or ""
    name: str


@dataclass(frozen=True)
class Operation:
    """``-``, ``abs``, a comparison, ``in``, ``not in``, ``not``, ``and`` or ``or``."""

    operator: str
    operands: tuple["Node", ...]


Node: TypeAlias = Literal | Column | Operation


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def rule_error(text: str, cause: str) -> DistlbpError:
    shown = text if len(text) <= 200 else f"{text[:200]}..."
    return DistlbpError(f'In the rule "{shown}": {cause}.')


def parse_rule(text: str) -> Node:
    """The tree of a rule, whose root is a condition."""
    if len(text) > MAX_RULE_LENGTH:
        raise rule_error(
            text,
            f"it has {len(text):,} characters and the limit is {MAX_RULE_LENGTH:,}. "
            "Put the distinction in a column of the manifest",
        )
    return _Parser(text).rule()


def _is_condition(node: Node) -> bool:
    return isinstance(node, Operation) and node.operator not in ("-", "abs")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [
            _Token(str(m.lastgroup), m[0].lower() if m["word"] else m[0], m.start())
            for m in _TOKEN.finditer(text)
        ]
        self.tokens.append(_Token("end", "", len(text)))
        self.position = 0
        self.depth = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self, *texts: str) -> str:
        """Consume and return the next token if it is one of `texts`."""
        text = self.next.text
        if text not in texts:
            return ""
        self.position += 1
        return text

    def expected(self, what: str) -> NoReturn:
        kind, text, start = self.next
        found = "the end" if kind == "end" else f"{text[:40]} at character {start + 1}"
        raise rule_error(self.text, f"found {found}; {_ADVICE.get(text, f'expected {what}')}")

    def close(self, bracket: str) -> None:
        if not self.take(bracket):
            self.expected(bracket)

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.depth
        self.deepen()
        yield
        self.depth = outer

    def deepen(self) -> None:
        self.depth += 1
        if self.depth > MAX_RULE_NESTING:
            raise rule_error(self.text, f"it nests more than {MAX_RULE_NESTING} levels deep")

    def condition(self, node: Node) -> Node:
        if not _is_condition(node):
            self.expected("a comparison such as == or <")
        return node

    def value(self, node: Node) -> Node:
        if _is_condition(node):
            raise rule_error(self.text, "a condition stands where a column or value is needed")
        return node

    def rule(self) -> Node:
        node = self.condition(self.either())
        if self.next.kind != "end":
            self.expected("and, or, or the end of the rule")
        return node

    def either(self) -> Node:
        return self.joined("or", lambda: self.joined("and", self.negation))

    def joined(self, word: str, part: Callable[[], Node]) -> Node:
        node = part()
        if self.next.text != word:
            return node
        parts = [self.condition(node)]
        while self.take(word):
            parts.append(self.condition(part()))
        return Operation(word, tuple(parts))

    def negation(self) -> Node:
        if not self.take("not"):
            return self.comparison()
        with self.nested():
            return Operation("not", (self.condition(self.negation()),))

    def comparison(self) -> Node:
        left = self.difference()
        if self.take("not"):
            self.close("in")
            return Operation("not in", (self.value(left), *self.literals()))
        if self.take("in"):
            return Operation("in", (self.value(left), *self.literals()))
        links = []
        while operator := self.take(*_COMPARISONS):
            right = self.difference()
            links.append(Operation(operator, (self.value(left), self.value(right))))
            left = right
        return Operation("and", tuple(links)) if links else left

    def difference(self) -> Node:
        outer = self.depth
        node = self.term()
        while self.take("-"):
            self.deepen()
            node = Operation("-", (self.value(node), self.value(self.term())))
        self.depth = outer
        return node

    def term(self) -> Node:
        if self.next.kind == "column":
            return self.column()
        opening = self.take("-", "abs", "(")
        if not opening:
            return self.literal("a column or a value")
        with self.nested():
            if opening == "-":
                return Operation("-", (Literal(0), self.value(self.term())))
            if opening == "abs":
                self.close("(")
            node = self.either()
            self.close(")")
            return Operation("abs", (self.value(node),)) if opening == "abs" else node

    def column(self) -> Column:
        text = self.next.text
        side, _, name = ("", "", text) if text[0] == "`" or "." not in text else text.partition(".")
        if side.lower() not in ("", "query", "target"):
            self.expected("a column that starts with query. or target.")
        self.position += 1
        return Column(side.lower(), name.strip("`"))

    def literals(self) -> list[Literal]:
        opening = self.take("(", "[") or self.expected("a list such as ('a', 'b')")
        closing = ")" if opening == "(" else "]"
        items = [self.item()]
        while self.take(",") and self.next.text != closing:
            items.append(self.item())
        self.close(closing)
        return items

    def item(self) -> Literal:
        if not self.take("-"):
            return self.literal("a number, a date, or text in quotes")
        if self.next.kind != "number":
            self.expected("a number")
        return Literal(-self.number())

    def number(self) -> int | float:
        text = self.next.text
        self.position += 1
        return int(text) if re.fullmatch(r"\+?\d{1,18}", text) else float(text)

    def literal(self, what: str) -> Literal:
        kind, text, _ = self.next
        if kind == "number":
            return Literal(self.number())
        if kind == "text":
            self.position += 1
            return Literal(text[1:-1])
        if kind != "date":
            self.expected(what)
        try:
            date = datetime.date.fromisoformat(text)
        except ValueError:
            self.expected("a real date, as year-month-day")
        self.position += 1
        return Literal(date)
