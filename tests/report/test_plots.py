import copy
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import distlbp
from distlbp import plots
from distlbp.degradation import KINDS
from distlbp.kernels.patterns import cbp_codes, mblbp_codes
from distlbp.plots.selection import LEVEL_AXES
from distlbp.stores.runs import read_results


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def marked_lines(axes):
    return [line for line in axes.lines if line.get_marker() == "o"]


def pictures(figure):
    return [np.asarray(axes.images[0].get_array()) for axes in figure.axes]


@pytest.fixture(scope="module")
def model(split_run):
    return distlbp.open_dataset(split_run / "mblbp-boost/model.zarr")


def test_roc_and_det_pass_through_the_reported_rates(split_run):
    results = read_results(split_run)
    for draw, expected in ((plots.roc, lambda vr: vr), (plots.det, lambda vr: 1 - vr)):
        (axes,) = draw(results, masks="all").axes
        assert legend(axes) == list(results["methods"])
        for line, method in zip(axes.lines, results["methods"].values(), strict=False):
            fars, rates = line.get_data()
            for far in ("0.1", "0.01"):
                reported = method["masks"]["all"]["vr_at_far"][far]
                assert rates[fars <= float(far)][-1] == expected(reported)


def test_rates_are_labelled_in_round_percents(gallery_run):
    (axes,) = plots.roc(gallery_run).axes
    percents = [int(each.get_text()) for each in axes.get_yticklabels()]
    assert percents[0] == 100
    assert percents[-1] <= 100 * axes.lines[0].get_ydata().min() < percents[-2]
    assert [each.get_text() for each in axes.get_xticklabels()] == ["1", "10", "100"]


def test_one_methods_masks_share_a_panel_and_keep_their_names(split_run):
    figure = plots.roc(split_run, methods="lbp-chi2")
    assert legend(figure.axes[0]) == ["all", "<script>", "=1+1", r"$\x$", "_a", r"../顔\x01"]
    picture, size = figure._repr_png_()  # As mathtext, \x would raise here.
    assert picture.startswith(b"\x89PNG")
    assert size["width"] > 300


def test_several_runs_go_on_a_users_axes_in_their_own_styles(gallery_run, swept):
    two = {"methods": {"x": swept["other"], "y": swept["other"]}}
    figure = Figure()
    axes = figure.subplots()
    assert plots.det({"a": two, "b": gallery_run}, masks="all", ax=axes) is figure
    plots.det(gallery_run, masks="all", ax=axes)
    assert legend(axes) == ["a: x", "a: y", "b: lbp-chi2", "lbp-chi2"]
    assert len({line.get_linestyle() for line in axes.lines if line.get_gid()}) == 4


def test_bands_are_the_intervals_and_pdf_has_real_text(split_run):
    figure = plots.roc(split_run, masks="all", methods="lbp-chi2")
    whole = read_results(split_run)["methods"]["lbp-chi2"]["masks"]["all"]
    (outline,) = figure.axes[0].collections[0].get_paths()
    low, high = whole["intervals"]["vr_at_far"]["0.1"]
    rates = low - 0.03, low + 0.03, high - 0.01
    assert [outline.contains_point((0.1, rate)) for rate in rates] == [False, True, True]
    assert b"/CIDFontType2" in figure.to_pdf()
    assert b"/Type3" not in figure.to_pdf()


def test_the_band_does_not_dip_where_there_are_no_errors():
    mask = {
        "genuine": 1000,
        "impostor": 1000,
        "vr_at_far": {"0.1": 1.0, "0.01": 0.99, "0.001": 0.9},
        "intervals": {"vr_at_far": {"0.1": [0.8, 1], "0.01": [0.97, 1], "0.001": [0.85, 0.93]}},
        "roc": {"far": [0, 0.001, 0.01, 0.05, 0.1, 1], "vr": [0.8, 0.9, 0.99, 1, 1, 1]},
    }
    (outline,) = plots.roc({"masks": {"all": mask}}).axes[0].collections[0].get_paths()
    for far in (0.011, 0.06, 0.1, 0.5):
        assert not outline.contains_point((far, 0.965))
    assert outline.contains_point((0.1, 0.975))


@pytest.mark.parametrize("draw", [plots.roc, plots.det])
def test_an_axis_reaches_the_lowest_far_with_ticks_that_stay_apart(deep, draw):
    figure = draw({"methods": deep}, masks="all")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_xlim()[0] == pytest.approx(1e-12, abs=0)
    assert axes.get_xlabel() == "False accept rate"
    assert axes.get_xticklabels()[0].get_text() == "10⁻¹²"
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) >= 5
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_degradation_runs_from_clean_to_the_worst_level(compared_run):
    methods = read_results(compared_run)["methods"]
    figure = plots.degradation(compared_run, rate="eer")
    (axes,) = figure.axes
    assert legend(axes) == list(methods)
    assert axes.xaxis_inverted()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("JPEG quality of the probes", "EER (%)")
    curves = plots.roc(compared_run).axes[0].lines
    for line, curve, method in zip(marked_lines(axes), curves, methods.values(), strict=True):
        masks = method["masks"]["all"], method["degraded"]["jpeg=40"], method["degraded"]["jpeg=5"]
        assert line.get_xdata().tolist() == [100, 40, 5]
        assert line.get_ydata().tolist() == [100 * mask["eer"] for mask in masks]
        assert line.get_color() == curve.get_color()
    assert figure.to_svg()  # As mathtext, a label would raise here.
    assert set(LEVEL_AXES) == set(KINDS)


def test_a_large_legend_hides_no_curve_and_tells_long_labels_apart(swept):
    methods = {f"a long label that goes on and on and on, {n}": swept["other"] for n in range(9)}
    figure = plots.roc({"methods": methods})
    figure.draw_without_rendering()
    (axes,) = figure.axes
    box = axes.get_legend().get_window_extent()
    assert 0 <= box.y0 < box.y1 <= axes.xaxis.label.get_window_extent().y0
    assert len(set(legend(axes))) == len({line.get_color() for line in axes.lines}) == 9


def test_what_evaluate_returns_is_plotted(gallery_run):
    results = distlbp.evaluate(gallery_run / "lbp-chi2/scores.zarr")
    mask = results["masks"]["all"]
    assert plots.cmc(results).axes[0].lines[0].get_ydata().tolist() == mask["identification"]["cmc"]
    assert plots.open_set(results).axes[0].lines[0].get_ydata()[-1] == pytest.approx(
        1 - mask["identification"]["rank_1"]
    )
    (axes,) = plots.score_distributions(results).axes
    assert [patch.get_data().values.sum() for patch in axes.patches] == pytest.approx([100, 100])
    assert axes.lines[0].get_xdata()[0] == mask["operating_point"]["threshold"]


def without_intervals(methods):
    def strip(mask):
        return {key: value for key, value in mask.items() if key != "intervals"}

    return {k: v | {"masks": {"all": strip(v["masks"]["all"])}} for k, v in methods.items()}


def test_a_sweep_runs_along_the_key_with_most_values(swept):
    (axes,) = plots.sweep({"methods": without_intervals(swept)}).axes
    assert legend(axes) == ["mine, grid=4,4", "mine, grid=8,8", "other"]
    assert (axes.get_xlabel(), axes.get_title("left")) == ("radius", "By radius, ± deviation")
    _, line = marked_lines(axes)
    np.testing.assert_allclose(line.get_xydata(), [[1, 20], [2, 30], [4, 50]])
    np.testing.assert_allclose(axes.containers[1].lines[2][0].get_segments()[0], [[1, 15], [1, 25]])
    assert axes.lines[-1].get_ydata()[0] == pytest.approx(60)


def test_a_sweeps_bars_are_the_intervals_where_there_are_any(swept):
    method = copy.deepcopy(swept["other"])
    method["masks"]["all"]["intervals"] = {"eer": None, "vr_at_far": {"0.01": [0.45, 0.63]}}
    (axes,) = plots.sweep({"methods": {"a": method}}).axes
    np.testing.assert_allclose(axes.collections[0].get_segments()[0], [[0, 45], [0, 63]])


def test_a_contender_has_one_colour_in_every_plot(split_run):
    results = read_results(split_run)
    _, second = results["methods"]
    colour = to_hex(plots.roc(results, masks="all").axes[0].lines[1].get_color())
    lines = [
        plots.det(results, masks="all", methods=second).axes[0].lines[0],
        plots.roc(results, masks="all", methods=second, ax=Figure().subplots()).axes[0].lines[0],
        marked_lines(plots.sweep(results).axes[0])[1],
        *plots.roc(results, methods=second).axes[0].lines,
    ]
    assert {to_hex(line.get_color()) for line in lines} == {colour}
    _, genuine = plots.score_distributions(results, methods=second).axes[0].patches
    assert to_hex(genuine.get_edgecolor()) == colour
    page = (split_run / "report.html").read_text(encoding="utf-8")
    assert f'--colour: {colour}">{second}<' in page


def test_a_sweeps_best_variant_keeps_its_colour_without_the_others(swept):
    def colours(methods):
        lines = plots.roc({"methods": methods}).axes[0].lines
        return {line.get_label(): line.get_color() for line in lines}

    best = colours({label: swept[label] for label in ("mine@8,4", "other")})
    assert best.items() <= colours(swept).items()
    assert len(set(colours(swept).values())) == len(swept)
    (axes,) = plots.sweep({"methods": swept}).axes
    assert [marked_lines(axes)[1].get_color(), axes.lines[-1].get_color()] == list(best.values())


def test_every_variant_has_the_colour_of_its_curve_in_the_sweep(swept):
    curves = {line.get_label(): line for line in plots.roc({"methods": swept}).axes[0].lines}
    (axes,) = plots.sweep({"methods": swept}).axes
    points = [each for each in axes.collections if isinstance(each, PathCollection)]
    for grid, line in zip((4, 8), points, strict=True):
        expected = [curves[f"mine@{grid},{radius}"].get_color() for radius in (1, 2, 4)]
        assert list(map(to_hex, line.get_facecolors())) == expected


def test_every_chart_labels_both_axes(split_run, gallery_run, swept, model):
    figures = [
        *(draw(gallery_run) for draw in (plots.roc, plots.det, plots.cmc, plots.open_set)),
        *(draw(split_run) for draw in (plots.sweep, plots.false_matches)),
        *(draw(model) for draw in (plots.chosen_scales, plots.training_curve)),
        plots.score_distributions(gallery_run),
        plots.sweep({"methods": swept}),
    ]
    for figure in figures:
        assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)


def test_a_sweep_of_one_seed_or_of_a_missing_rate_is_drawn(swept):
    single = {k: v | v["seeds"][0] for k, v in swept.items()}
    for rate in ("0.01", "1e-06"):
        assert plots.sweep({"methods": single}, rate=rate).to_svg()


def test_seeds_alone_are_plotted_by_contender(swept):
    methods = {"$\\x$": swept["other"], "b": swept["other"]}
    figure = plots.sweep({"methods": methods}, rate="eer")
    assert [each.get_text() for each in figure.axes[0].get_xticklabels()] == list(methods)
    eer = 100 * swept["other"]["masks"]["all"]["eer"]
    points = [line.get_xydata()[0] for line in marked_lines(figure.axes[0])]
    np.testing.assert_allclose(points, [[0, eer], [1, eer]])
    assert figure.to_svg()


def test_a_missing_curve_is_said_to_be_missing(split_run):
    for figure in (plots.cmc(split_run, masks="all"), plots.det(split_run, masks="empty")):
        assert "no such curve" in figure.axes[0].texts[0].get_text()


def test_histograms_count_the_uniform_codes(model):
    def is_uniform(code):
        bits = f"{code:08b}"
        return sum(bits[at] != bits[at - 1] for at in range(8)) <= 2

    panels = plots.code_histograms(model).axes
    for axes, scale, counts in zip(
        panels, model["scale"].data, model["code_count"].data, strict=True
    ):
        top = sorted(range(256), key=lambda code: -int(counts[code]))[:58]
        assert axes.get_title("left").startswith(f"{scale}×{scale}: {sum(map(is_uniform, top))} of")


def test_scales_windows_and_curve_are_the_models(model):
    bars = [bar.get_height() for bar in plots.chosen_scales(model).axes[0].patches]
    assert bars == [int((model["stump_scale"] == scale).sum()) for scale in model["scale"].data]
    first, whole = plots.chosen_windows(model).axes
    left, top, scale = (int(model[f"stump_{key}"][0]) for key in ("left", "top", "scale"))
    assert first.patches[1].get_xy() == (left + scale // 2, top + scale // 2)
    assert whole.images[0].get_array().sum() == pytest.approx(abs(model["stump_weight"].data).sum())
    line = plots.training_curve(model).axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata(), 100 * model["curve_false_rejects"])


def test_faces_of_a_store_are_cut_to_the_box_and_coded(faces, split_run):
    stored = distlbp.open_dataset(faces)
    boxes = stored["image"][:7, 32:-32, 32:-32].to_numpy()
    face, *coded = pictures(plots.coded_faces(stored.isel(sample=[6]), scales=[9]))
    np.testing.assert_array_equal(face, boxes[6])
    np.testing.assert_array_equal(coded, mblbp_codes(boxes[6:], [9])[0])
    small, coded = pictures(plots.cbp_codes(stored.isel(sample=6), radii=[2], threshold=3))
    assert small.shape == (64, 64)
    np.testing.assert_array_equal(coded, cbp_codes(small[None], 2, threshold=3)[0])
    weighed = distlbp.open_dataset(split_run / "lbp-chi2/model.zarr")
    face, weights = pictures(plots.region_weights(weighed, face=stored.isel(sample=6)))
    np.testing.assert_array_equal(face, boxes[6])
    np.testing.assert_array_equal(weights, weighed["region_weight"])


def test_differences_count_bits(rng):
    face = rng.permutation(256).astype(np.uint8).reshape(16, 16)
    drawn = pictures(plots.difference_images(face, face, 255 - face, scales=[3]))
    assert (drawn[2] == 0).all()
    assert (drawn[5] == 8).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda out: plots.roc(out, masks="al"), "no mask 'al'. Choose from all"),
        (lambda out: plots.sweep(out, rate="far"), "no rate 'far'. Choose from accuracy"),
        (lambda out: plots.discard(out), "Evaluate with `quality`"),
        (lambda out: plots.degradation(out), "Run with `degrade`"),
        (lambda out: plots.roc({}), "what `run` or `evaluate` returned"),
        (lambda out: plots.code_histograms(out / "lbp-chi2/model.zarr"), "lbp-chi2 has none"),
        (lambda out: plots.code_histograms(out / "mblbp-boost/model.zarr", scales=[6]), "not 6"),
        (lambda out: plots.coded_faces(distlbp.open_dataset(out / "faces.zarr")), "Select some"),
        (lambda out: plots.coded_faces(np.zeros((40, 40))), "got float64"),
        (lambda out: plots.coded_faces(np.zeros((40, 40, 3), np.uint8)), "grey uint8"),
    ],
)
def test_slips_are_named(split_run, draw, message):
    with pytest.raises(distlbp.DistlbpError, match=message):
        draw(split_run)
