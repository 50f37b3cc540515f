"""Other tools' score files and matrices, through `distlbp.evaluate`."""

import csv

import numpy as np
import pandas as pd
import pytest
from evaluation.reference import assert_equals_scikit_learn, draw_scores, same_subject, table

import distlbp
from distlbp.cli.console import print_results
from distlbp.errors import DistlbpError
from distlbp.formats.bee import GENUINE, IMPOSTOR, write_mask, write_matrix
from distlbp.formats.score_files import write_scores
from distlbp.formats.signature_sets import write_signature_set

HEADER = "probe_key,probe_subject_id,bio_ref_subject_id,score\n"
#: Against itself: 180 impostor scores of 90 pairs.
FACES = table(np.arange(15) // 3)


@pytest.fixture
def evaluate_text(tmp_path):
    def evaluate(text):
        (tmp_path / "scores").write_text(text, encoding="utf-8")
        return distlbp.evaluate(tmp_path / "scores")

    return evaluate


def figures(results):
    return tuple(results["masks"]["all"][key] for key in ("genuine", "impostor", "eer"))


def assert_has_ninety_pairs(results):
    found = results["masks"]["all"]
    assert found["vr_at_far"]["0.1"] is not None
    assert found["vr_at_far"]["0.01"] is None
    assert found["reasons"]["0.01"].endswith("there are 90.")


@pytest.mark.parametrize("whole", [True, False])
def test_probabilities_near_one_keep_their_order(rng, tmp_path, whole):
    query, target = table(np.arange(60) // 2, "q"), table(np.arange(30), "t")
    scores = 1 - 1e-9 * np.exp(-draw_scores(rng, query, target, gap=4).astype(float))
    hidden = rng.random(scores.shape) < (0 if whole else 0.1)
    write_scores(tmp_path / "scores", [np.ma.array(scores, mask=hidden)], query, target)
    found = distlbp.evaluate(tmp_path / "scores")["masks"]["all"]
    genuine = same_subject(query, target)
    assert_equals_scikit_learn(found, scores[~hidden], genuine[~hidden])
    if whole:
        hits = genuine[np.arange(60), scores.argmax(axis=1)]
        assert found["identification"]["rank_1"] == hits.mean() > 0.8


@pytest.mark.parametrize("line", ["{} {} {} {}\n", "{0}\t{1}\t{3}\t{2}\r\n"])
@pytest.mark.parametrize("names", ["{}/{}.png", "{}"])
def test_a_flag_is_not_taken_for_the_score(evaluate_text, line, names):
    pairs = [("a", "a", 0.9), ("b", "b", 0.3), ("a", "b", 0.4), ("b", "c", 0.1)]
    lines = [
        line.format(names.format(one, 1), names.format(other, 2), score, int(one == other))
        for one, other, score in pairs
    ]
    assert figures(evaluate_text("".join(lines))) == (2, 2, 0.5)


def test_probes_may_be_labelled_by_number(evaluate_text):
    assert figures(evaluate_text("a a 0 0.9\nb a 0 0.1\na b 1 0.2\nb b 1 0.8\n")) == (2, 2, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a a my 1.jpg 0.9\nb a my 1.jpg 0.1\n", "a space in each probe's label"),
        ("a a 1.jpg 0.9\nb b my 1.jpg 0.1\n", "Names with spaces need a CSV"),
        ("a a 40 1\na b 70 0\n", "only two values"),
        (HEADER + "p,a,a,nan\n", "Every score"),
        (HEADER + "p,a,a,1\np,a,b,nan\nq,b,b,1\n", "probe 'p' and the model 'b' is NaN"),
    ],
)
def test_what_would_be_misread_is_refused(evaluate_text, text, message):
    with pytest.raises(DistlbpError, match=message):
        evaluate_text(text)


@pytest.mark.parametrize("spelling", ["Zoé\u00a0Li", "Zoe\u0301 Li", "Zoé Li \u200b"])
def test_names_that_look_the_same_are_one_subject(evaluate_text, spelling):
    lines = f"p,{spelling},Zoé Li,0.9\np,Zoé Li,Bo,0.1\nq,Bo,{spelling},0.2\nq,Bo,Bo,0.8\n"
    results = evaluate_text(HEADER + lines)
    assert figures(results) == (2, 2, 0)
    assert results["masks"]["all"]["identification"]["rank_1"] == 1


def test_failures_are_counted_beside_the_rates(evaluate_text, capsys):
    scores = {"x,b": ["nan"] * 3, "p,a": [9, 1, "nan"], "y,a": ["nan"] * 3, "q,b": [2, 8, "nan"]}
    lines = [f"{p},{m},{s}\n" for p, row in scores.items() for m, s in zip("abc", row, strict=True)]
    results = evaluate_text(HEADER + "".join(lines))
    assert figures(results) == (2, 2, 0)
    assert (results["failures_to_acquire"], results["failures_to_enrol"]) == (2, 1)
    assert results["masks"]["all"]["identification"]["rank_1"] == 1
    print_results(results)
    for shown in capsys.readouterr().out, repr(results):
        assert "Failures to acquire (probes with no score, which the rates leave out): 2." in shown


def test_written_csv_names_probes_for_every_version_of_bob(tmp_path):
    write_scores(tmp_path / "scores", [np.eye(15)], FACES, FACES)
    row = next(csv.DictReader((tmp_path / "scores").read_text().splitlines()))
    assert row["probe_key"] == row["probe_template_id"] == "0/0.png"


@pytest.mark.parametrize("layout", ["csv", "4col", "5col"])
@pytest.mark.parametrize("diagonal", [True, False])
def test_a_score_file_of_a_set_against_itself_has_each_pair_once(rng, tmp_path, layout, diagonal):
    scores = np.round(4 * draw_scores(rng, FACES, FACES, symmetric=True))
    block = np.ma.array(scores, mask=np.eye(15) * (not diagonal))
    write_scores(tmp_path / "scores", [block], FACES, FACES, layout=layout)
    results = distlbp.evaluate(tmp_path / "scores")
    assert figures(results)[1] == 180
    assert_has_ninety_pairs(results)


@pytest.mark.parametrize("layout", ["csv", "4col"])
def test_other_images_of_the_same_subjects_are_other_pairs(rng, tmp_path, layout):
    scores, probes = draw_scores(rng, FACES, FACES), table(FACES["subject"], "probe")
    write_scores(tmp_path / "scores", [scores], probes, FACES, layout=layout)
    assert distlbp.evaluate(tmp_path / "scores")["masks"]["all"]["vr_at_far"]["0.01"] is not None


def test_repeated_lines_are_one_pair(evaluate_text):
    lines = [f"a m b{k} p{k} {k}\n" for k in range(90)]
    assert_has_ninety_pairs(evaluate_text("a m a p 99\n" + "".join(lines * 3)))


@pytest.mark.parametrize(
    ("target_list", "symmetric", "pairs"), [("q", False, 90), ("t", True, 90), ("t", False, 180)]
)
def test_a_bare_matrix_of_a_set_against_itself(rng, tmp_path, target_list, symmetric, pairs):
    lists = {"query_list": "q", "target_list": target_list}
    write_matrix(tmp_path / "m", [draw_scores(rng, FACES, FACES, symmetric)], (15, 15), **lists)
    codes = np.where(same_subject(FACES, FACES), GENUINE, IMPOSTOR)
    write_mask(tmp_path / "mask", [codes], (15, 15), **lists)
    found = distlbp.evaluate(tmp_path / "m", {"m": tmp_path / "mask"})["masks"]["m"]
    assert found["reasons"]["0.001"].endswith(f"there are {pairs}.")


@pytest.mark.parametrize(("rows", "counts"), [(15, (30, 180)), (5, (0, 60))])
def test_a_row_may_be_a_presentation_or_a_signature(tmp_path, rows, counts):
    write_signature_set(FACES.assign(template="1"), tmp_path / "set.xml")
    query = pd.DataFrame({"subject": FACES["subject"][:: 15 // rows]})
    scores = same_subject(query, FACES)
    write_matrix(tmp_path / "m", [scores], scores.shape, query_list="q", target_list="t")
    lists = dict.fromkeys(["query_list", "target_list"], tmp_path / "set.xml")
    results = distlbp.evaluate(tmp_path / "m", **lists)
    assert figures(results) == (*counts, 0 if counts[0] else None)


GOOD, BAD = [0.9, 0.8, 0.7, 0.3], [0.1, 0.2, 0.25, 0.4]


@pytest.mark.parametrize(
    ("header", "line", "labels", "options"),
    [
        ("label,score", "{label},{score}", "1 0", {}),
        ("", "{score} {label}", "1 -1", {}),
        ("Score;Is Same", "{comma};{label}", "TRUE FALSE", {}),
        ("a,b,decision,cosine", "{n}.png,x.png,{label},{far}", "Yes No", {"distances": True}),
        ("distance genuine", "{far} {label}", "1.0 0.0", {"distances": True}),
        ("label,ours,theirs", "{label},{far},{score}", "1 0", {"score_column": "Theirs"}),
    ],
)
def test_a_label_and_a_score(tmp_path, header, line, labels, options):
    lines = [
        line.format(n=n, label=label, score=s, far=1 - s, comma=str(s).replace(".", ","))
        for label, scores in zip(labels.split(), (GOOD, BAD), strict=True)
        for n, s in enumerate(scores, len(label) * 10)
    ]
    (tmp_path / "scores").write_text("\n".join([header, *lines]))
    assert figures(distlbp.evaluate(tmp_path / "scores", **options)) == (4, 4, 0.25)


@pytest.mark.parametrize(("header", "line"), [("", "{}"), ("", "a b {}"), ("id,score", "7,{}")])
def test_genuine_and_impostor_files(tmp_path, header, line):
    for name, scores in (("good", GOOD), ("bad", BAD)):
        (tmp_path / name).write_text("\n".join([header, *map(line.format, scores)]))
    good, bad = tmp_path / "good", tmp_path / "bad"
    assert figures(distlbp.evaluate(good, impostors=bad)) == (4, 4, 0.25)
    assert figures(distlbp.evaluate(bad, impostors=good, distances=True)) == (4, 4, 0.25)
    with pytest.raises(DistlbpError, match="`distances`"):
        distlbp.evaluate(bad, impostors=good)


def test_a_decimal_comma_is_not_taken_for_a_separator(tmp_path):
    (tmp_path / "scores").write_text("0,9\n0,75\n")
    with pytest.raises(DistlbpError, match="set off decimals"):
        distlbp.evaluate(tmp_path / "scores", impostors=tmp_path / "scores")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.9\n0.8\n", "`impostors`"),
        ("1 1\n0 0\n", "which of its two columns"),
        ("label,a,b\n1,0.9,0.8\n0,0.1,0.2\n", "which of a, b is the score.*`score_column`"),
        ("label,distance\n1,0.1\n0,0.9\n", "Pass `distances`"),
        ("label,cosine\n1,0.1\n0,0.9\n", "the lower values"),
        ("label,score\n1,0.9\n2,0.1\n", "line 3: label is '2'"),
    ],
)
def test_an_unclear_table_names_what_settles_it(evaluate_text, text, message):
    with pytest.raises(DistlbpError, match=message):
        evaluate_text(text)


@pytest.mark.slow
def test_flagged_pairs_get_a_report(tmp_path):
    (tmp_path / "scores").write_text("a b 0.1 1\na c 0.9 0\n")
    distlbp.evaluate(tmp_path / "scores", out=tmp_path / "out", distances=True)
    assert "--distances" in (tmp_path / "out/results.json").read_text()
