"""The text of the lesson. Every claim about the data is computed from the data."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from heldout.messages import format_list
from heldout.numerics import Array
from heldout.report.formatting import format_interval, make_number_formatter
from heldout.report.page import Page, PageTable, Section, TableRow
from heldout.report.variability_pages import summarize_trade_off
from heldout.results.comparison import Candidate
from heldout.results.variability import CandidateDecomposition
from heldout.tutorial.records import LessonRecord

_MAX_DEGREES = 12
_Columns = dict[str, Array]  # heading to one value per degree


def build_lesson_page(lesson: LessonRecord) -> Page:
    """Build the page of the lesson."""
    builders = (
        _build_line_section,
        _build_degrees_section,
        _build_test_error_section,
        _build_trade_off_section,
        _build_validation_section,
        _build_estimates_section,
        _build_folds_section,
    )
    opening = [
        "A model that fits yesterday's data better may predict tomorrow's worse.",
        "This lesson shows why, and how to estimate tomorrow's error when you only have yesterday's data.",
    ]
    subtitle = (
        f"A lesson on test error: {lesson.data.y_name} against {lesson.data.x_name}, seed {lesson.seed}"
    )
    return Page(
        "Yesterday's and tomorrow's data", subtitle, opening, sections=[build(lesson) for build in builders]
    )


def format_split_name(split: str) -> str:
    return "leave-one-out" if split == "loo" else f"{split}-fold"


def _build_line_section(lesson: LessonRecord) -> Section:
    line, lesson_data = lesson.tested.candidates[0], lesson.data
    intercept, slope = (value or 0.0 for value in (line.coefficients or {}).values())
    slope_text = f"{'−' if slope < 0 else '+'} {abs(slope):.4g}"
    equation = f"{lesson_data.y_name} = {intercept:.4g} {slope_text} × {lesson_data.x_name}"
    text = (
        f"Least squares fits the line {equation} to yesterday's data. Its mean squared error (MSE) on those "
        f"same rows is {_make_error_formatter(lesson)(line.train_error)}. That is its training error."
    )
    return Section(
        "1. A straight line", [lesson_data.description, text], notes=lesson_data.notes, plots=["line"]
    )


def _build_degrees_section(lesson: LessonRecord) -> Section:
    fitted = [candidate for candidate in lesson.tested.candidates if candidate.train_error is not None]
    first, last = fitted[0], fitted[-1]
    end = f"the training error is down to {_make_error_formatter(lesson)(last.train_error)}."
    if (last.train_error or 0) <= 1e-12 * (first.train_error or 0):
        end = "the curve passes through every point, and the training error is zero. This is interpolation."
    text = (
        "A polynomial of higher degree can bend more. Each degree contains the one before, so training error "
        f"can only fall. At degree {last.setting['degree']} {end}"
    )
    return Section("2. More flexible curves", [text], plots=["degrees", "highest"])


def _build_test_error_section(lesson: LessonRecord) -> Section:
    format_error = _make_error_formatter(lesson)
    scored = [candidate for candidate in lesson.tested.candidates if candidate.test_error is not None]
    best, last = lesson.tested.best or scored[-1], scored[-1]
    conclusion = (
        f"By degree {last.setting['degree']} it has risen to {format_error(last.test_error)}: the extra bends follow "
        "yesterday's noise, which tomorrow does not repeat. This is overfitting."
    )
    baseline_error = lesson.tested.baseline.test_error if lesson.tested.baseline else None
    if baseline_error and (last.test_error or 0) < 1e-20 * baseline_error:
        conclusion = "These data have no noise for a curve to follow, so nothing overfits."
    elif best is last:
        conclusion = "It has not turned up yet: these rows can support at least this much flexibility."
    text = (
        "Now keep each curve as it is, and score it on tomorrow's data. That is its test error. It is lowest at "
        f"degree {best.setting['degree']}, where it is {format_error(best.test_error)}. {conclusion}"
    )
    yesterday = _extract_columns(lesson.tested.candidates, {"yesterday (training)": "train_error"})
    tomorrow = _extract_columns(lesson.tested.candidates, {"tomorrow (test)": "test_error"})
    table = _build_degree_table(lesson, "Mean squared error", yesterday, tomorrow)
    return Section("3. Tomorrow", [text], [table], plots=["tomorrow", "path"])


def _build_trade_off_section(lesson: LessonRecord) -> Section:
    result = lesson.trade_off
    text = [
        "Expected test error has three parts. Bias² is what the average fit gets wrong, because the curve is too "
        "stiff. Variance is how much the fit changes from one day's data to the next. Noise is what no model "
        "can predict. Flexibility trades the first for the second.",
        " ".join(summarize_trade_off(result)),
    ]
    if any((candidate.bias2 or 0) < 0 for candidate in result.candidates):
        text[-1] += " A bias² below zero is too small to tell from the error in that estimate of the noise."
    components = _extract_columns(
        result.candidates, {"bias²": "bias2", "variance": "variance", "noise": "noise"}
    )
    total = _extract_columns(result.candidates, {"test error": "test_error"})
    table = _build_degree_table(lesson, "Expected mean squared error", components, total)
    return Section("4. Bias against variance", text, [table], plots=["trade-off"] * bool(result.best))


def _build_validation_section(lesson: LessonRecord) -> Section:
    winners = [(number, run.best) for number, run in enumerate(lesson.validations, 1) if run.best]
    degrees = sorted({best.setting["degree"] for _, best in winners})
    errors, format_error = [best.test_error or 0.0 for _, best in winners], _make_error_formatter(lesson)
    text = (
        "Usually tomorrow's data have not come yet. The simplest stand-in is a validation set: fit on a random "
        "half of yesterday's rows, and score on the other half. But the answer depends on the split. "
        f"Here {len(winners)} splits chose {'degrees' if degrees[1:] else 'only degree'} "
        f"{format_list(degrees, max_items=8)}, "
        f"and put the error anywhere from {format_error(min(errors))} to {format_error(max(errors))}."
    )
    rows = [
        TableRow([str(n), str(best.setting["degree"]), format_error(best.test_error)]) for n, best in winners
    ]
    table = PageTable(
        ["split", "degree chosen", "its error"], rows, "The same rows, halved in different ways"
    )
    return Section("5. A validation set", [text], [table], plots=["validation"])


def _build_estimates_section(lesson: LessonRecord) -> Section:
    candidates = lesson.validated.candidates
    best = lesson.validated.best
    format_error = _make_error_formatter(lesson)
    columns = {
        format_split_name(k): np.array([candidate.also[k] for candidate in candidates], float)
        for k in candidates[0].also
    }
    columns |= _extract_columns(candidates, {"leave-one-out": "test_error", "AIC": "aic", "BIC": "bic"})
    selected_degrees = {name: lesson.degrees[index] for name, index in _find_minima(columns).items()}
    choices = format_list(f"{degree} by {name}" for name, degree in selected_degrees.items())
    text = [
        "K-fold cross-validation cuts the rows into K parts, and predicts each part from a fit to the others, so "
        "every row is scored once. Leave-one-out makes each row a part. AIC and BIC hold nothing out: they "
        "charge the training fit for each parameter, and BIC charges more.",
        f"From yesterday alone, the chosen degree is {choices}.",
    ]
    if 2 * selected_degrees.get("AIC", 0) > (lesson.validated.rows or 0):
        text[1] += (
            " AIC and BIC assume far more rows than parameters. Near interpolation they reward the vanishing "
            "training error, and cannot be trusted."
        )
    if best:
        text.append(
            f"These are estimates, from one day's luck. For degree {best.setting['degree']}, leave-one-out gives "
            f"{format_error(best.test_error)}, with a 95% interval of {format_interval(best.interval, format_error)}; "
            f"tomorrow gives "
            f"{format_error(lesson.tested[best.label].test_error)}."
        )
    table = _build_degree_table(lesson, "Estimates from yesterday's data", {}, columns)
    return Section("6. Cross-validation, AIC and BIC", text, [table], plots=["cross-validation", "criteria"])


def _build_folds_section(lesson: LessonRecord) -> Section:
    simulation, format_error = lesson.folds, _make_error_formatter(lesson)
    names, (low, median, high) = (
        [format_split_name(split) for split in simulation.splits],
        simulation.error_quantiles,
    )
    max_sd_split, max_span_split = names[int(simulation.sd.argmax())], names[int((high - low).argmax())]
    agrees = "as the textbooks say" if max_sd_split == names[-1] else "not for leave-one-out"
    text = [
        "Textbooks say that a small K overstates the error, because each fit sees fewer rows; and that "
        "leave-one-out has the least bias but varies most, because its fits are nearly the same.",
        f"To check, {len(simulation.true_errors):,} data sets of {simulation.row_count} rows were simulated "
        f"around {simulation.signal}, "
        f"each with its own x and noise, and degree {simulation.degree} was fitted to each. "
        f"The true error of those fits "
        f"averages {format_error(float(simulation.true_errors.mean()))}.",
        f"Here the bias is {format_error(simulation.bias[0])} with 2 folds and "
        f"{format_error(simulation.bias[-1])} with leave-one-out. "
        f"The SD is largest for {max_sd_split}, {agrees}. A few wild fits can swell a mean or an SD, so the table also "
        f"gives the median gap from the true error, and the span of the middle 80% of gaps, which is widest for "
        f"{max_span_split}. Another model or other data may rank them differently.",
    ]
    statistics = zip(simulation.bias, simulation.sd, median, high - low, strict=True)
    rows = [
        TableRow([name, *map(format_error, values)]) for name, values in zip(names, statistics, strict=True)
    ]
    table = PageTable(
        ["split", "bias", "SD", "median gap", "80% span"], rows, "The estimate, over the simulations"
    )
    return Section("7. How many folds?", text, [table], plots=["folds"])


def _make_error_formatter(lesson: LessonRecord) -> Callable[[float | None], str]:
    """Return a formatter whose decimals follow the noise level, so that an exact fit prints as zero."""
    noise = float(lesson.folds.true_errors.min())
    line = lesson.tested.candidates[0].train_error or 0.0
    return make_number_formatter(max(noise, 1e-6 * line), 5)


def _extract_columns(
    candidates: Sequence[Candidate | CandidateDecomposition], fields: Mapping[str, str]
) -> _Columns:
    return {
        name: np.array([getattr(candidate, field) for candidate in candidates], float)
        for name, field in fields.items()
    }


def _find_minima(columns: _Columns) -> dict[str, int]:
    return {name: int(np.nanargmin(values)) for name, values in columns.items() if not np.isnan(values).all()}


def _build_degree_table(
    lesson: LessonRecord, caption: str, plain_columns: _Columns, criterion_columns: _Columns
) -> PageTable:
    """Tabulate by degree. Of many degrees, keep the first few, every fifth, the last and each criterion's minimum."""
    columns = plain_columns | criterion_columns
    minima = _find_minima(criterion_columns)
    count = len(lesson.degrees)
    indices = range(count) if count <= _MAX_DEGREES else {*range(7), *range(9, count, 5), count - 1}

    def format_cell(name: str, index: int) -> str:
        format_error = "{:.1f}".format if name in ("AIC", "BIC") else _make_error_formatter(lesson)
        value = float(columns[name][index])
        return "-" if np.isnan(value) else "*" * (minima.get(name) == index) + format_error(value)

    rows = [
        TableRow([str(lesson.degrees[index]), *(format_cell(name, index) for name in columns)])
        for index in sorted({*indices, *minima.values()})
    ]
    return PageTable(["degree", *columns], rows, f"{caption} (* marks the lowest)")
