import operator
import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.rules import MAX_RULE_LENGTH, Rule

ALL = slice(None)
FACES = pd.DataFrame(
    {
        "subject": ["007", "NA", "b", "b"],
        "light": ["left", "", "right", "left"],
        "age": [20, 35, 60, 200],
        "light_angle": [-1.5, np.nan, 0.0, 30.0],
        "date": pd.to_datetime(["2003-12-31", "2004-01-01", None, "2004-07-01"]),
    }
)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("subject == '007'", [0]),
        ('subject == "NA" OR Age > 100', [1, 3]),
        ("30 <= age < 200", [1, 2]),
        ("light != 'left'", [2]),
        ("not light == 'left'", [1, 2]),
        ("not light == light", [1]),
        ("light not in ('left')", [2]),
        ("light in ['left', 'up',]", [0, 3]),
        ("`Light Angle` in (-1.5, +30)", [0, 3]),
        ("abs(light_angle) < 2", [0, 2]),
        ("-light_angle > 1", [0]),
        ("age - 10 - 5 == 20", [1]),
        ("age == 20 or age == 35 and subject == 'b'", [0]),
        ("(age == 20 or age == 60) and subject == 'b'", [2]),
        ("date >= 2004-01-01", [1, 3]),
        ("'2004-01-01' > date", [0]),
        ("date - '2003-12-31' == 1", [1]),
        ("date - 1 in (2003-12-31, '2004-06-30')", [1, 3]),
        ("1 < 2", [0, 1, 2, 3]),
    ],
)
def test_select(text, rows):
    chosen = Rule.parse(text).select(FACES)
    assert chosen.dtype == bool
    assert np.flatnonzero(chosen).tolist() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("query.age >", "found > at character 11"),
        ("(query.age > 1", r"found \( at character 1"),
        ("query.age in (target.age, 1)", "expected a list of values"),
        ("query.light in 'left'", "expected a list of values"),
        ("query.age in ()", "expected a list of values"),
        ("query.age(1) > 1", "expected one column or value"),
        ("query.age[1] > 1", "expected one column or value"),
        ("query.light = 'a'", "write == to compare"),
        ("query.age > 1 && query.age < 5", "write and"),
        ("query.light == 'a", "never closed"),
        ("query.light == \u2018a\u2019", "straight quotes"),
        ("query.age", "expected a comparison"),
        ("query.age and query.age > 1", "expected a comparison"),
        ("(query.age > 1) == 1", "not a condition"),
        ("light == 'a'", "write query.light or target.light"),
        ("probe.light == 'a'", "write query.light or target.light"),
        ("query.lite == 'a'", "no column query.lite. The columns are subject, light"),
        ("query.subject == 7", "query.subject is text and 7 is a number"),
        ("query.age in (1, 'a')", "cannot be compared"),
        ("query.date > 5", "is a date and 5 is a number"),
        ("query.date > '01/02/2004'", "not a date such as"),
        ("query.date > 2004-02-30", "not a date such as"),
        ("query.light - target.light > 1", "cannot subtract"),
        ("abs(query.date) > 1", "abs needs a number"),
        ("query.light == ''", "a blank satisfies no comparison"),
        ("__import__('os').getcwd() == 1", "found . at character 17"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(DistlbpError, match=message):
        Rule.parse(text).bind(FACES, FACES)


def test_pythons_words_are_columns_and_its_escapes_are_text():
    table = pd.DataFrame({"class": ["a\\n#", "b"], "is": [1, 2], "in": [7, 8], "2d": [0, 1]})
    rule = Rule.parse("class == 'a\\n#'\n AND is == 1 and `in` == 007 and 2d == 0")
    assert rule.select(table).tolist() == [True, False]


@pytest.mark.parametrize("part", ["(", "not (", "(1 > 2 or 1 < 2 and not "])
def test_rules_nest_deeply(part):
    bound = Rule.parse(part * 32 + "query.age < target.age" + ")" * 32).bind(FACES, FACES)
    assert np.array_equal(pickle.loads(pickle.dumps(bound)).tile(ALL, ALL), ~np.tri(4, dtype=bool))


def test_select_refuses_a_side():
    with pytest.raises(DistlbpError, match=r"write age, not query\.age"):
        Rule.parse("query.age > 1").select(FACES)


@pytest.mark.parametrize("part", ["(", "not ", "-", "1 - ", "abs("])
def test_deep_rules_are_refused(part):
    with pytest.raises(DistlbpError, match="nests more than"):
        Rule.parse(part * 5000 + "1 < 2")


def test_long_rules_work_up_to_the_limit():
    rule = Rule.parse(" or ".join(f"query.age - target.age == {n}" for n in range(1500)))
    bound = pickle.loads(pickle.dumps(rule.bind(FACES, FACES)))
    assert np.array_equal(bound.tile(ALL, ALL), np.tri(4, dtype=bool))
    with pytest.raises(DistlbpError, match="the limit is"):
        Rule.parse(" " * MAX_RULE_LENGTH + "1 < 2")


def test_tiles_of_a_large_table_need_few_bytes_per_row(rng):
    table = pd.DataFrame({"name": rng.integers(0, 300, 3000).astype(str)})
    bound = Rule.parse("query.name < target.name").bind(table, table)
    names = table["name"].to_numpy(str)
    tile = bound.tile(slice(100, 900), slice(2000, 4048))
    assert np.array_equal(tile, names[100:900, None] < names[2000:])
    assert len(pickle.dumps(bound)) < 5 * len(table)


def test_other_dtypes_and_long_integers():
    table = pd.DataFrame(
        {
            "id": [2**60, 2**60 + 1],
            "kind": pd.Categorical(["x", None]),
            "flag": [True, False],
            "count": pd.array([None, 3], "Int64"),
        }
    )
    assert Rule.parse("query.id == target.id").bind(table, table).tile(ALL, ALL).sum() == 2
    assert Rule.parse("kind != 'y' and flag == 1").select(table).tolist() == [True, False]
    assert Rule.parse("count < 5").select(table).tolist() == [False, True]


# A random rule is its text with a plain function of two rows. A blank is None.
OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
INTEGERS = st.sampled_from([0, 1, -1, 64, 127, -128, 128, 32767, -32768, 2**31, 2**40])
WORDS = st.sampled_from(["a", "B", "10", "9", "é"])


def unless_blank(function, blank, *parts):
    def evaluate(pair):
        values = [part[1](pair) for part in parts]
        return blank if None in values else function(*values)

    return evaluate


def columns(*names):
    return st.builds(
        lambda side, name: (f"{side}.{name}", lambda pair: pair[side][name]),
        st.sampled_from(["query", "target"]),
        st.sampled_from(names),
    )


def constants(values):
    return values.map(lambda value: (repr(value), lambda pair: value))


def comparisons(terms, values):
    def member(a, items, word):
        test = unless_blank(lambda value: (value in items) == (word == "in"), False, a)
        return f"{a[0]} {word} {items}", test

    return st.builds(
        lambda a, sign, b: (f"{a[0]} {sign} {b[0]}", unless_blank(OPERATORS[sign], False, a, b)),
        terms,
        st.sampled_from(list(OPERATORS)),
        terms,
    ) | st.builds(member, terms, st.lists(values, min_size=1), st.sampled_from(["in", "not in"]))


def joined(parts, word, function):
    return st.builds(
        lambda a, b: (f"({a[0]} {word} {b[0]})", unless_blank(function, None, a, b)), parts, parts
    )


def called(parts, word, function):
    return parts.map(lambda a: (f"{word}({a[0]})", unless_blank(function, None, a)))


NUMBERS = st.recursive(
    columns("whole", "real") | constants(INTEGERS),
    lambda parts: joined(parts, "-", operator.sub) | called(parts, "abs", abs),
    max_leaves=4,
)
RULES = st.recursive(
    comparisons(NUMBERS, INTEGERS) | comparisons(columns("word") | constants(WORDS), WORDS),
    lambda parts: (
        joined(parts, "and", operator.and_)
        | joined(parts, "or", operator.or_)
        | called(parts, "not ", operator.not_)
    ),
    max_leaves=4,
)
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "whole": INTEGERS,
            "real": st.sampled_from([None, 0.5, 1.0, -127.0]),
            "word": st.none() | WORDS,
        }
    ),
    max_size=5,
)


def as_table(rows):
    table = pd.DataFrame(rows, columns=["whole", "real", "word"])
    return table.astype({"whole": np.int64, "real": float, "word": str}).fillna({"word": ""})


@settings(max_examples=120)
@given(RULES, ROWS, ROWS, st.slices(5), st.slices(5))
def test_tiles_equal_a_pair_by_pair_reference(rule, query, target, rows, columns):
    text, reference = rule
    bound = pickle.loads(pickle.dumps(Rule.parse(text))).bind(as_table(query), as_table(target))
    expected = [[reference({"query": q, "target": t}) for t in target] for q in query]
    assert bound.tile(ALL, ALL).tolist() == expected
    assert bound.tile(rows, columns).tolist() == [row[columns] for row in expected[rows]]
    listed = np.indices(bound.shape).reshape(2, -1)[:, ::-1]
    assert bound.pairs(*listed).tolist() == [expected[q][t] for q, t in listed.T]


TOKENS = "age date light query.age ( ) [ ] , - == < in not and or abs 1 1e999 'a' 0001-01-01 ` ."


@settings(max_examples=100)
@given(st.text() | st.lists(st.sampled_from(TOKENS.split()), max_size=7).map(" ".join))
def test_any_text_selects_or_is_refused(text):
    with suppress(DistlbpError):
        assert Rule.parse(text).select(FACES).shape == (4,)
