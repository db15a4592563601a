import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import heldout as ho

CURVE_PATH = "examples/curve.csv"


@pytest.fixture(scope="module")
def result():
    return ho.compare("y ~ poly(x, 1..4)", CURVE_PATH, cv="loo")


def test_default_plot_draws_errors_on_supplied_axes(result):
    figure = Figure()
    ax = figure.subplots(1, 2)[1]
    assert result.plot(ax=ax) is figure
    test, train, best = (line.get_xydata().tolist() for line in ax.lines[:3])
    assert test == [[candidate.setting["degree"], candidate.test_error] for candidate in result.candidates]
    assert train == [[candidate.setting["degree"], candidate.train_error] for candidate in result.candidates]
    assert best == [[result.best.setting["degree"], result.best.test_error]]


def test_difference_interval_excludes_zero_for_worse_verdict(result):
    tied, worse = result.plot("differences").axes[0].collections[1:]
    assert all(low < 0 for (low, _), _ in tied.get_segments())
    assert all(low > 0 for (low, _), _ in worse.get_segments())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "magic_bytes"), [("png", b"\x89PNG"), ("SVG", b"<?xml"), ("pdf", b"%PDF")]
)
def test_write_plot_is_deterministic_in_each_format(result, tmp_path, suffix, magic_bytes):
    for name in "ab":
        result.write_plot(tmp_path / f"{name}.{suffix}")
    first, second = (path.read_bytes() for path in tmp_path.iterdir())
    assert first.startswith(magic_bytes) and first == second


def test_unknown_plot_kind_raises_and_writes_nothing(result, tmp_path):
    with pytest.raises(ho.InputError, match="Did you mean residuals"):
        result.report(tmp_path / "a.html", also="residual")
    with pytest.raises(ho.InputError, match="no plot roc"):
        result.write_plot(tmp_path / "a.png", "roc")
    with pytest.raises(ho.InputError, match=r"\.html"):
        result.report(tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


def test_report_never_overwrites_input(tmp_path):
    data = shutil.copy(CURVE_PATH, tmp_path / "data.csv")
    (link := tmp_path / "link.html").symlink_to(data)
    original_bytes = data.read_bytes()
    with pytest.raises(ho.InputError, match="is an input"):
        ho.compare("y ~ x", data).report(link)
    assert data.read_bytes() == original_bytes


@pytest.mark.slow
def test_report_sections_are_in_order(tmp_path):
    data = ho.read_table(CURVE_PATH).assign(x=lambda table: table.x.mask(table.index < 2))
    ho.compare("y ~ poly(x, 1..4)", data, seed=5).report(page := tmp_path / "a.html", also="learning")
    text = page.read_text("utf-8")
    markers = ["Use y ~", "<table", "<h2>Notes", "<svg", "Would more data help?", "Rows left out</dt><dd>2<"]
    offsets = [text.index(marker) for marker in [*markers, f"numpy {np.__version__}", "seed=5"]]
    assert offsets == sorted(offsets)


def test_result_without_test_error_has_report_but_no_plot(tmp_path):
    result = ho.compare("y ~ poly(x, 3)", {"x": [1, 2, 3, 4], "y": [3, 7, 6, 10]}, cv="loo")
    result.report(page := tmp_path / "a.html")
    assert "none to recommend" in page.read_text("utf-8")
    with pytest.raises(ho.InputError, match="nothing to draw"):
        result.plot()


def test_notebook_repr_escapes_html_and_renders_png():
    results = [
        ho.compare({"<b>": "y ~ x"}, CURVE_PATH),
        ho.compare_folds({"<b>": [1, 2, 3], "B": [2, 2, 4]}),
        ho.decompose({"<b>": "y ~ x"}, CURVE_PATH, truth="f", noise_sd=0.3),
        ho.bootstrap(lambda table: {"<b>": table.y.mean()}, CURVE_PATH, resamples=100),
    ]
    for rendered_result in results:
        assert (
            '<th scope="row">&lt;b&gt;</th>' in rendered_result._repr_html_()
            and "<b>" not in rendered_result._repr_html_()
        )
    assert results[0].plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_rendering_libraries_are_imported_lazily():
    code = f"import heldout, sys; heldout.compare('y ~ x', {CURVE_PATH!r}); "
    code += "print({'matplotlib', 'jinja2'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_unavailable_plot_error_states_requirement():
    result = ho.compare(["y ~ x", "y ~ poly(x, 3)"], {"x": [1, 2, 3, 4], "y": [3, 7, 6, 10]}, cv="loo")
    with pytest.raises(ho.InputError, match="needs two candidates with a finite test error"):
        result.plot("double-lift")


@pytest.mark.slow
def test_report_lists_labeled_model_definitions(tmp_path):
    models = ["y ~ x", "bent = y ~ ns(x, 2..3)", "deep = tree(depth=2): log(y) ~ x"]
    table = ho.read_table(CURVE_PATH).assign(y=lambda table: table.y + 9)
    ho.compare(models, table).report(page := tmp_path / "a.html")
    section = page.read_text("utf-8").split("<h2>Models</h2>")[1].split("</section>")[0]
    assert re.findall("<li>(.*)</li>", section) == [
        "bent = linear: y ~ ns(x, 2..3)",
        "deep = tree: log(y) ~ x",
    ]


def test_sentence_ending_in_formula_dot_has_one_period():
    result = ho.compare_folds({"A": [1, 2, 3], "y ~ .": [1, 3, 2.5]})
    for text in (str(result), str(result.steps()), result._repr_html_()):
        assert "from y ~ ." in " ".join(text.split()) and ".." not in text


def test_bootstrap_plots_list_intercept_last():
    assert ho.bootstrap("y ~ x", CURVE_PATH, resamples=20).pictures() == [
        "distribution:x",
        "distribution:Intercept",
    ]


def test_report_never_overwrites_prediction_input(tmp_path):
    new_data_path = shutil.copy(CURVE_PATH, tmp_path / "at.html")
    with pytest.raises(ho.InputError, match="is an input"):
        ho.bootstrap("y ~ x", CURVE_PATH, at=new_data_path, resamples=20).report(new_data_path)
