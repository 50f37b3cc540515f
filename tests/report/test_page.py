import base64
import copy
import csv
import io
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp.evaluation import evaluate_pairs
from distlbp.stores.runs import read_results


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def pictures(self, kind):
        start = f"data:image/{kind};base64,"
        return [base64.b64decode(x.removeprefix(start)) for x in self.links if x.startswith(start)]


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def edit_results(folder, change):
    results = read_results(folder)
    change(results)
    (folder / "results.json").write_text(json.dumps(results))


def report_scores(figures, folder):
    results = {
        "methods": {"mine": figures},
        "protocol": {"name": "scores", "folds": []},
        "run": {"command": "distlbp evaluate", "seed": 0, "seconds": {"total": 1}},
        "comparisons": [],
        "skipped": [],
        "audit": {},
    }
    (folder / "results.json").write_text(json.dumps(results))
    distlbp.write_report(folder, show_faces=True)


def test_the_page_is_self_contained(split_run):
    page = Page(split_run)
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert not re.search(r"url\(|@import", page.text)
    plots = {path.read_bytes() for path in (split_run / "plots").glob("*.svg")}
    assert set(page.pictures("svg+xml")) == plots
    assert all(ElementTree.fromstring(plot).tag.endswith("svg") for plot in plots)


def test_the_page_gives_the_results(split_run):
    page, results = Page(split_run), read_results(split_run)
    for method in results["methods"].values():
        mask = method["masks"]["all"]
        low, high = mask["intervals"]["eer"]
        assert f"{100 * mask['eer']:.2f} {100 * low:.2f} to {100 * high:.2f}" in page.text
        assert mask["reasons"]["0.001"] in page.text
        assert method["masks"]["empty"]["reasons"]["eer"] in page.text
        assert mask["worst"]["false_rejects"][0]["query"]["path"] in page.text
    assert " ".join(results["run"]["command"].split()) in page.text
    assert results["skipped"][0]["reason"] in page.text
    first = distlbp.open_dataset(split_run / "mblbp-boost/model.zarr")["stump_scale"].data[:5]
    assert f"the scales {', '.join(map(str, first))}." in page.text


def test_csv_holds_the_exact_figures(split_run):
    results = read_results(split_run)
    rows = [row for row in table(split_run, "verification") if row["Mask"] == "all"]
    assert [row["Method"] for row in rows] == list(results["methods"])
    for row in rows:
        mask = results["methods"][row["Method"]]["masks"]["all"]
        assert float(row["VR at FAR 1%"]) == mask["vr_at_far"]["0.01"]
        assert [float(row["EER low"]), float(row["EER high"])] == mask["intervals"]["eer"]
        assert (int(row["Impostor pairs"]), row["VR at FAR 0.01%"]) == (mask["impostor"], "")
    difference = results["comparisons"][0]["masks"]["all"]["eer"]["difference"]
    assert float(table(split_run, "comparisons")[0]["EER"]) == difference
    group = results["methods"]["mblbp-boost"]["masks"]["all"]["groups"]["kind"][0]
    row = table(split_run, "by-kind")[0]
    assert [float(row[key]) for key in ("FRR", "FAR", "FAR within group", "False rejects")] == [
        group["frr"],
        group["far"],
        group["within"]["far"],
        group["false_rejects"],
    ]


def test_names_stay_text(split_run):
    page = Page(split_run)
    assert "script" not in page.tags
    for name in ("<script>lost.png", "=<i>s00", r"$\x$"):
        assert name in page.text
    assert "'=1+1" in table(split_run, "summary")[0]
    assert table(split_run, "lbp-chi2-false-rejects")[0]["Query subject"].startswith("'=<i>")
    latex = (split_run / "tables/summary.tex").read_text(encoding="utf-8")
    for name in (r"\textless{}script\textgreater{}", "=1+1", r"\$\textbackslash{}x\$", r"\_a"):
        assert name in latex
    assert len(list((split_run / "plots").glob("roc*.svg"))) == 6


def test_each_contender_is_set_against_the_baseline(compared_run):
    results = read_results(compared_run)
    found = results["methods"]["LPQ (ours)"]["against_baseline"]["all"]
    (row,) = table(compared_run, "baseline")
    assert (row["Method"], row["Verdict"]) == ("LPQ (ours)", found["verdict"])
    assert [float(row[f"Difference {end}"]) for end in ("low", "high")] == found["interval"]
    page = Page(compared_run)
    assert r"Against the baseline, _a & $\x$ 50% <i>" in page.text
    assert "Rate: VR at FAR 1%" in page.text
    assert f"{found['verdict']} {100 * found['difference']:+.2f}" in page.text


def test_degraded_probes_are_listed_from_clean_to_worst(compared_run):
    methods = read_results(compared_run)["methods"]
    rows = table(compared_run, "degraded")
    assert [row["Probes"] for row in rows] == ["clean", "jpeg=40", "jpeg=5"] * 2
    for row in rows:
        method = methods[row["Method"]]
        mask = method["degraded"].get(row["Probes"], method["masks"]["all"])
        assert float(row["EER"]) == mask["eer"]
        assert float(row["EER low"]) == mask["intervals"]["eer"][0]
    for row in table(compared_run, "degraded-jpeg"):
        mask = methods[row["Method"]]["degraded"]["jpeg=5"]
        assert float(row["jpeg=5"]) == mask["vr_at_far"]["0.01"]
    plots = {path.stem for path in (compared_run / "plots").glob("degraded*")}
    assert plots == {"degraded-jpeg", "degraded-jpeg-eer"}


def test_every_far_is_shown(deep, copied):
    edit_results(copied, lambda results: results.update(methods=deep))
    distlbp.write_report(copied)
    whole, smaller = table(copied, "verification")
    assert float(whole["VR at FAR 1e-12"]) == pytest.approx(0.35)
    assert smaller["VR at FAR 1e-12"] == ""
    assert "35.00 34.00 to 36.00" in Page(copied).text
    assert "[34.00, 36.00]" in (copied / "tables/verification.tex").read_text()


def test_faces_appear_only_when_asked(copied):
    assert not Page(copied).pictures("jpeg")
    assert distlbp.write_report(copied, show_faces=True).url == str(copied / "report.html")
    worst = read_results(copied)["methods"]["lbp-chi2"]["masks"]["all"]["worst"]
    faces = distlbp.open_dataset(copied / "faces.zarr")
    boxes = faces["image"].to_numpy()[:, 32:-32, 32:-32].astype(int)
    shown = np.array(Image.open(io.BytesIO(Page(copied).pictures("jpeg")[1])))
    nearest = np.abs(boxes - shown).mean(axis=(1, 2)).argmin()
    assert faces["path"].data[nearest] == worst["false_accepts"][0]["target"]["path"]
    distlbp.write_report(copied)
    assert not Page(copied).pictures("jpeg")


def test_faces_move_with_the_folder_or_are_said_to_be_lost(copied, tmp_path):
    edit_results(copied, lambda r: r["run"].update(faces=str(tmp_path / "old/faces.zarr")))
    distlbp.write_report(copied, show_faces=True)
    assert Page(copied).pictures("jpeg")
    shutil.rmtree(copied / "faces.zarr")
    distlbp.write_report(copied, show_faces=True)
    assert "The faces cannot be shown" in Page(copied).text


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda out: shutil.rmtree(out / "lbp-chi2"), "does not exist"),
        (lambda out: (out / "lbp-chi2/model.zarr/zarr.json").write_text("{"), "checksum"),
        (
            lambda out: distlbp.train(
                out / "faces.zarr", out / "lbp-chi2/model.zarr", "lbp-chi2", {"radius": 1}
            ),
            "is of another run",
        ),
        (
            lambda out: edit_results(out, lambda r: r["methods"]["lbp-chi2"].update(models=[])),
            "computed elsewhere",
        ),
    ],
)
def test_a_model_that_cannot_be_shown_is_named_and_its_plots_go(copied, harm, said):
    assert (copied / "plots/lbp-chi2-region-weights.svg").exists()
    harm(copied)
    distlbp.write_report(copied)
    assert said in Page(copied).text
    assert not list((copied / "plots").glob("*region-weights*"))
    assert (copied / "plots/roc.svg").exists()


def test_a_gallery_gives_ranks_and_open_set_rates(gallery_run):
    searches = read_results(gallery_run)["methods"]["lbp-chi2"]["masks"]["all"]["identification"]
    row = table(gallery_run, "identification")[0]
    assert float(row["Rank 5"]) == searches["cmc"][4]
    assert float(row["FNIR at FPIR 10%"]) == searches["fnir_at_fpir"]["0.1"]
    assert {"cmc.svg", "open-set.svg"} <= {path.name for path in (gallery_run / "plots").iterdir()}


def test_notes_are_shown_and_long_lists_are_capped(copied):
    skipped = [{"path": f"lost-{n}.png", "reason": "no face"} for n in range(500)]
    blank = [{"paths": [f"blank-{n}.png"], "reason": "grey"} for n in range(30)]

    def change(results):
        results.update(skipped=skipped)
        results["audit"].update(blank=blank)
        results["protocol"].update(notes=["Mind <this>."])

    edit_results(copied, change)
    distlbp.write_report(copied)
    text = Page(copied).text
    assert "Mind <this>." in text
    assert (text.count("lost-"), text.count("blank-")) == (20, 20)
    assert "These are 20 of 500 rows. The rest are in tables/skipped.csv and results.json" in text
    assert len(table(copied, "skipped")) == 500


def test_kfold_adds_up_its_folds(faces, tmp_path):
    results = distlbp.run(
        faces, tmp_path, methods="lbp-chi2", protocol="kfold", folds=2, by="lighting"
    )
    method = results["methods"]["lbp-chi2"]
    assert float(table(tmp_path, "accuracy")[0]["Accuracy"]) == method["accuracy"]
    genuine = sum(int(row["Genuine pairs"]) for row in table(tmp_path, "by-lighting"))
    assert genuine == method["masks"]["all"]["genuine"]
    errors = table(tmp_path, "lbp-chi2-false-rejects")
    assert len({frozenset([row["Query"], row["Target"]]) for row in errors}) == len(errors) > 0


def test_listed_pairs(drawn, tmp_path):
    people, lines = sorted(set(read_manifest(drawn)["subject"])), ["3 4"]
    for fold in (people[:4], people[4:8], people[8:]):
        lines += [f"{name} 1 2" for name in fold]
        lines += [f"{name} 1 {fold[at - 1]} 2" for at, name in enumerate(fold)]
    (tmp_path / "pairs.txt").write_text("\n".join(lines).replace(" ", "\t"))
    out = tmp_path / "out"
    methods = ["lbp-chi2", "coarse=lbp-chi2"]
    options = {"settings": {"coarse.grid": (1, 1)}, "baseline": "coarse"}
    results = distlbp.run(drawn, out, methods=methods, pairs=tmp_path / "pairs.txt", **options)
    difference = results["comparisons"][0]["accuracy"]["difference"]
    (row,) = table(out, "baseline")
    assert (row["Rate"], float(row["Difference"])) == ("Accuracy", difference)
    assert float(table(out, "comparisons")[0]["Accuracy"]) == difference
    assert f"{100 * results['methods']['lbp-chi2']['accuracy']:.2f}" in Page(out).text
    assert "There is no CMC" in Page(out).text


def test_results_without_any_figure(drawn, tmp_path):
    alone = read_manifest(drawn).drop_duplicates("subject")
    out = tmp_path / "out"
    distlbp.run(save_manifest(alone, tmp_path), out, methods="lbp-chi2", show_faces=True)
    assert "The mask keeps no genuine scores." in Page(out).text


@pytest.mark.parametrize("content", [None, "", "[]", '{"methods": {}}'])
def test_other_folders_are_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(distlbp.DistlbpError, match="distlbp run"):
        distlbp.write_report(tmp_path)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("harm", [{"eer": "low"}, {"vr_at_far": None}, {"roc": 3}])
def test_results_with_a_damaged_figure_are_refused(copied, harm):
    edit_results(copied, lambda r: r["methods"]["lbp-chi2"]["masks"]["all"].update(harm))
    with pytest.raises(distlbp.DistlbpError, match="is damaged"):
        distlbp.write_report(copied)


def test_scores_alone_give_a_page_without_models_or_audit(tmp_path):
    scores, same = [0.9, 0.3, 0.2, 0.8, 0.7, 0.1], [True] * 3 + [False] * 3
    report_scores(evaluate_pairs(scores, same).to_json() | {"failures_to_acquire": 2}, tmp_path)
    text = Page(tmp_path).text
    assert "Failures to acquire (probes with no score, which the rates leave out): 2." in text
    assert not re.search("[Aa]udit|[Mm]odels|Time per stage|Training", text)
    assert len(table(tmp_path, "mine-false-accepts")) == 2


def test_a_mean_shows_its_interval_and_no_deviation_of_zero(swept, copied):
    methods = {"random": copy.deepcopy(swept["other"]), "fixed": copy.deepcopy(swept["other"])}
    for method, deviation in zip(methods.values(), (0.012, 1e-17), strict=True):
        method |= {"accuracy": 0.5, "accuracy_error": 0.1, "fold_accuracies": [0.4, 0.6]}
        method["accuracy_interval"] = [0.31, 0.69]
        mask = method["masks"]["all"]
        mask["deviations"]["vr_at_far"]["0.01"] = deviation
        mask["intervals"] = {"eer": None, "vr_at_far": {"0.01": [0.456, 0.63]}}
    edit_results(copied, lambda results: results.update(methods=methods))
    distlbp.write_report(copied)
    text = Page(copied).text
    assert "60.00 ± 1.20 45.60 to 63.00" in text
    assert "60.00 45.60 to 63.00" in text
    assert "50.00 31.00 to 69.00" in text
    assert "± 0.00" not in text
    row = table(copied, "sweep")[0]
    ends = [float(row[f"VR at FAR 1% {suffix}"]) for suffix in ("low", "high", "deviation")]
    assert ends == [0.456, 0.63, 0.012]
    assert r"$\pm$ 1.20}}{[45.60, 63.00]}" in (copied / "tables/sweep.tex").read_text()


def test_attacks_are_counted_apart(tmp_path):
    figures = evaluate_pairs([0.9, 0.8, 0.2, 0.1], [True, True, False, False]).to_json()
    figures["masks"]["all"]["attacks"] = {"count": 1200, "accepted": 0.25}
    report_scores(figures, tmp_path)
    (row,) = table(tmp_path, "attacks")
    assert (row["Attacks"], row["Accepted"]) == ("1200", "0.25")
    assert "1,200 25.00" in Page(tmp_path).text


@pytest.mark.parametrize("is_inverted", [True, False], ids=["distances", "no-genuine-pair"])
def test_figures_that_cannot_be_right_come_with_a_warning(tmp_path, is_inverted):
    scores = np.arange(200.0)
    same = scores < 100 if is_inverted else np.zeros(200, bool)
    report_scores(evaluate_pairs(scores, same).to_json(), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index('role="alert"') < page.index("<table")
    warning = read_results(tmp_path).warnings()[0]
    assert Page(tmp_path).text.count(warning) == 1
    assert warning[:30] in (tmp_path / "tables/verification.tex").read_text()


def test_a_sweep_gives_one_table_and_its_best_variant_the_plots(swept, copied):
    edit_results(copied, lambda results: results.update(methods=swept))
    distlbp.write_report(copied)
    rows = table(copied, "sweep")
    assert [row["Method"] for row in rows] == ["mine"] * 6 + ["other"]
    assert (rows[1]["grid"], rows[1]["radius"], rows[6]["radius"]) == ("4,4", "1", "")
    assert float(rows[1]["VR at FAR 1%"]) == pytest.approx(0.15)
    assert float(rows[1]["VR at FAR 1% deviation"]) == pytest.approx(0.05)
    assert "15.00 ± 5.00" in Page(copied).text
    assert r"15.00 {\scriptsize $\pm$ 5.00" in (copied / "tables/sweep.tex").read_text()
    plots = {path.stem for path in (copied / "plots").glob("*-scores.svg")}
    assert plots == {"mine-8-4-scores", "other-scores"}


@pytest.mark.slow
def test_pyplot_and_its_settings_are_left_alone(copied):
    script = (
        "import sys, matplotlib, distlbp;"
        # Reading rcParams in the usual way would choose a backend.
        "settings = lambda: list(dict.items(matplotlib.rcParams)); before = settings();"
        "distlbp.write_report(sys.argv[1]);"
        "print(settings() == before, 'matplotlib.pyplot' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, copied], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False"], done.stderr


@pytest.mark.slow
def test_a_model_since_trained_on_other_faces_is_not_shown(faces, tmp_path):
    distlbp.run(faces, tmp_path, methods="cbp-lpp")
    assert "trained on 36 images" in Page(tmp_path).text
    distlbp.train(faces, tmp_path / "cbp-lpp/model.zarr", "cbp-lpp", where="split == 'test'")
    distlbp.write_report(tmp_path)
    assert "is of another run" in Page(tmp_path).text
