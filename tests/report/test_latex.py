import re
import shutil
import subprocess

import numpy as np
import pytest

import distlbp
from distlbp.report.latex import to_latex
from distlbp.report.tables import Number, ReportTable, percent

PRINTABLE = [chr(code) for code in [*range(1, 0x180), *range(0x391, 0x3CA)]] + [*"顔😀–“−²"]


def latex(header, rows, **options):
    return to_latex(ReportTable("t", "T", header, rows, **options)).decode()


def rate(value):
    return percent(value, interval=(value - 0.1, value + 0.1))


def overfull_boxes(files, folder, size):
    """Compile the files as the manual says, and return TeX's complaints of overfull boxes."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex: .ci/install-servers installs it")
    inputs = "\n".join(rf"\input{{{file}}}" for file in files)
    preamble = rf"\documentclass[{size}pt]{{article}}\usepackage{{booktabs}}"
    (folder / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return re.findall(r"Overfull .*", done.stdout)


def test_percents_intervals_and_every_row_are_given():
    rows = [
        ["a", percent(0.5, interval=(0.25, 0.75), bold=True), percent(None)],
        ["b", percent(0.1, deviation=0.02), percent(None)],
    ]
    text = latex(["Method", "VR", "Empty"], rows, max_shown=1)
    assert r"a & \distlbprate{\textbf{50.00}}{[25.00, 75.00]} \\" in text
    assert r"b & 10.00 {\scriptsize $\pm$ 2.00} \\" in text
    assert "Empty" not in text


@pytest.mark.parametrize(
    ("label", "written"),
    [
        ("LPQ (ours)", "LPQ (ours)"),
        ("a_b & $x$ 50% <i>", r"a\_b \& \$x\$ 50\% \textless{}i\textgreater{}"),
        ("[1] a--b", "{[}1] a-{}-b"),
        ("Jose\u0301 χ²", r"José $\chi$$^2$"),
        ("顔", r"\distlbpchar{顔}{9854}"),
    ],
)
def test_a_label_stays_text(label, written):
    assert f"\n{written} & 1 \\\\\n" in latex(["Method", "N"], [[label, Number(1)]])


def test_a_wide_table_of_few_rows_is_transposed():
    text = latex(["Method", *"ABCDEFGHIJKL"], [["mine", *map(rate, np.linspace(0.2, 0.75, 12))]])
    assert text.count(r"\toprule") == 1
    assert "Method & mine \\\\\n\\midrule\nA & \\distlbprate{20.00}" in text
    assert "\nL & \\distlbprate{75.00}" in text


def test_a_split_table_has_every_figure_once_beside_its_rows_name():
    values = np.arange(2000, 2480).reshape(40, 12)
    rows = [[f"m{number}", *map(rate, row / 10_000)] for number, row in enumerate(values)]
    text = latex(["Method", *"ABCDEFGHIJKL"], rows)
    assert text.count(r"\toprule") > 3
    found = [[] for _ in rows]
    for number, cells in re.findall(r"^m(\d+) & (.*)", text, re.MULTILINE):
        found[int(number)] += map(int, re.findall(r"rate\{(\d+)\}", cells.replace(".", "")))
    assert found == values.tolist()


def test_masks_become_headings_where_that_saves_a_part():
    rows = [[mask, "a method", *[rate(0.5)] * 5] for mask in ("all", "all", "another mask")]
    text = latex(["Mask", "Method", *"ABCDE"], rows)
    assert text.count(r"\toprule") == 1
    found = re.findall(r"Mask: [\w ]+|^a method", text, re.MULTILINE)
    assert found == ["Mask: all", "a method", "a method", "Mask: another mask", "a method"]


def random_table(rng):
    def text(longest):
        letters = [[*"abcdefghimnrstw /_-=@(0159"], [*"MWm%@"], PRINTABLE][rng.integers(3)]
        return "".join(rng.choice(letters, rng.integers(1, longest + 1)))

    def number():
        value = rng.uniform(-1, 1)
        return [
            Number(int(10 ** rng.uniform(0, 13))),
            percent(value, bold=True, deviation=abs(value)),
            percent(value, interval=(-1, 1), deviation=0.1),
            percent(None),
        ][rng.integers(4)]

    longest = rng.choice([4, 12, 40])
    is_text = [True] * rng.integers(8) + list(rng.random(rng.integers(1, 16)) < 0.1)
    rows = [
        [text(longest) if each else number() for each in is_text]
        for _ in range(rng.choice([1, 3, 30]))
    ]
    header = [text(longest) for _ in is_text]
    if rng.random() < 0.3:
        header[0] = "Mask"
    return ReportTable("t", text(99), header, rows, text(99), warnings=[text(200)])


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 11, 12])
def test_any_table_compiles_and_fits_the_page(tmp_path, size):
    rng = np.random.default_rng(size)
    for number in range(40):
        (tmp_path / f"{number}.tex").write_bytes(to_latex(random_table(rng)))
    assert overfull_boxes([f"{number}.tex" for number in range(40)], tmp_path, size) == []


@pytest.mark.slow
def test_the_tables_of_a_run_compile_and_fit_the_page(faces, tmp_path):
    labels = ["lbp-with-a-very-long-label-as-nobody-should-type-it", "second", "third"]
    distlbp.run(
        faces,
        tmp_path / "out",
        methods=[f"{label}=lbp-chi2" for label in labels],
        sweeps={"second.radius": [1, 2], "second.grid": [(4, 4), (5, 5)]},
        masks={f"{n}: 100% of a mask with a long name": f"query.session != {n}" for n in range(6)},
        by=["lighting", "lighting,session"],
        seed=[0, 1],
    )
    files = [f"out/tables/{file.name}" for file in (tmp_path / "out/tables").glob("*.tex")]
    assert len(files) > 12
    assert overfull_boxes(files, tmp_path, 10) == []


@pytest.mark.slow
def test_the_tables_with_odd_names_compile_and_fit_the_page(split_run, compared_run, tmp_path):
    for name, run in {"split": split_run, "compared": compared_run}.items():
        shutil.copytree(run / "tables", tmp_path / name)
    files = [file.relative_to(tmp_path).as_posix() for file in tmp_path.glob("*/*.tex")]
    assert "compared/baseline.tex" in files
    assert overfull_boxes(files, tmp_path, 10) == []
