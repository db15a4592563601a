"""Check that plots are labeled, fit their figures and show names verbatim."""

from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import heldout as ho
from heldout.report.plots.canvas import render_figure, serialize_figure
from heldout.report.plots.fonts import find_missing_glyphs, fit_labels

CURVE, MOTOR = "examples/curve.csv", pd.read_csv("examples/motor.csv", nrows=1500)
LONG = "claims ~ age + region + I(age^2) + log(age) + sqrt(age) + I(age > 30) + I(age > 60) + I(age > 70)"
RESULTS = {
    "wild path": lambda: ho.compare("y ~ poly(x, 1..30)", CURVE, cv=3),
    "long labels": lambda: ho.compare(
        [LONG, f"{LONG} + age:region"], MOTOR, family="poisson", exposure="years", cv=3
    ),
    "two classes": lambda: ho.compare("claimed ~ age", MOTOR, cv=3),
    "many classes": lambda: ho.compare("vehicle ~ power", MOTOR, cv=3),
    "folds": lambda: ho.compare_folds({"A": [1, 2, 3], "B": [2e6, 2e6, 4e6], "C": [1, 2, 3]}),
    "parts": lambda: ho.decompose(["y ~ poly(x, 1..9)", "knn(k=3): y ~ x"], CURVE, truth="f", noise_sd=0.3),
    "bootstrap": lambda: ho.bootstrap(
        lambda table: {"fixed": 1.0, "mean": table.y.mean()}, CURVE, resamples=100
    ),
    "lesson": lambda: ho.lesson(simulations=20),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_plots_are_labeled_and_unclipped(name):
    for kind, make_plot in RESULTS[name]()._get_plot_catalog().list_factories().items():
        figure = render_figure(make_plot(), on_page=True)
        figure.draw_without_rendering()
        (ax,), bounds = figure.axes, figure.bbox.padded(1)
        assert ax.get_xlabel() and (ax.get_ylabel() or kind in ("differences", "errors", "importance")), kind
        for artist in filter(None, [ax.get_legend(), ax.xaxis, ax.yaxis]):
            assert all(bounds.contains(*corner) for corner in artist.get_tightbbox().corners()), kind
        for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
            boxes = [
                label.get_window_extent() for label in labels if label.get_text() and not label.get_rotation()
            ]
            assert not any(a.overlaps(b) for a, b in pairwise(boxes)), kind


def test_outlying_error_is_off_scale():
    result = RESULTS["wild path"]()
    ax = result.plot().axes[0]
    assert max(candidate.test_error for candidate in result.candidates) > 1e6 * result.best.test_error
    assert ax.get_ylim()[1] < 10 * result.best.test_error
    assert "off the scale" in ax.get_legend().get_texts()[-1].get_text()


def test_out_of_bag_curve_ends_at_test_error():
    result = ho.compare("forest(trees=20): y ~ x", CURVE, cv="oob")
    line = result.plot("out-of-bag").axes[0].lines[0]
    assert line.get_xydata()[-1] == pytest.approx([20, result.best.test_error])


def test_confusion_rows_are_actual_classes():
    result = ho.compare("claimed ~ age", MOTOR, threshold=0.15)
    cells = {text.get_position(): text.get_text() for text in result.plot("confusion").axes[0].texts}
    assert cells[1, 0].startswith(f"{result.best.confusion['no']['yes']:,}\n")


def test_histogram_counts_all_resamples():
    result = ho.bootstrap("y ~ x", CURVE, resamples=200)
    ax = result.plot("distribution:x").axes[0]
    assert ax.patches[0].get_data().values.sum() == 200
    assert [line.get_xdata()[0] for line in ax.lines] == [result["x"].estimate, *result["x"].interval]


def test_special_characters_render_verbatim():
    levels = ["$5-$10", "_東京", "<i>Москва</i>", r"\$ & $^$"]
    data = {"<b>$a$</b>": np.repeat(levels, 9), "_y $_$": np.arange(36.0)}
    result = ho.compare({"_m $x$": "`_y $_$` ~ `<b>$a$</b>`"}, data, cv=3)
    svg = ElementTree.fromstring(serialize_figure(result.plot("factor"), "svg"))
    assert {label.text for label in svg.findall(".//{*}text")} >= {*levels, *data, "_m $x$"}


def test_missing_glyphs_warn_once():
    figure, private = Figure(), "\U0010fff0"
    figure.text(0.5, 0.5, f"é{private}{private}")
    assert find_missing_glyphs(f"é{private}") == [private]
    with pytest.warns(UserWarning, match="No installed font has") as caught:
        serialize_figure(figure, "png")
    assert len(caught) == 1


def test_duplicate_truncated_labels_are_numbered():
    truncated = fit_labels([f"{'a' * 30} {middle} {'z' * 30}" for middle in "xy"], 20)
    assert [label[:2] for label in truncated] == ["1.", "2."] and max(map(len, truncated)) <= 20
