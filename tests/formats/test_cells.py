import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.formats.cells import Cells

MARKS = [".,", ". ", ".'", ",.", ",\u202f"]


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.sampled_from(["", ",", "+,.4f", ".17e"]),
    st.sampled_from(MARKS),
    st.sampled_from("-\u2212"),
)
def test_numbers_in_any_spelling_are_those_that_python_reads(values, form, marks, minus):
    plain = [format(value, form) for value in values]
    spelling = str.maketrans(".,", marks)
    cells = [
        (minus if text[0] == "-" else text[0]) + text[1:].translate(spelling) for text in plain
    ]
    found = Cells("size", cells, str).numbers(marks[0])
    assert found.tolist() == [float(text.replace(",", "")) for text in plain]


@pytest.mark.parametrize("slip", ["1.2.3", "4\n5", "6,5", "inf"])
def test_a_slip_far_down_a_column_is_named(slip):
    cells = Cells("size", [*(f"{n}.5" for n in range(300)), slip, "1"], str)
    with pytest.raises(DistlbpError, match=r"^300: size is .* not a number written like"):
        cells.numbers(".")
