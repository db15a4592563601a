"""Simulate or load the lesson's training and test data."""

from collections.abc import Sequence

import numpy as np

from heldout.data.loading import load_table
from heldout.errors import InputError
from heldout.formula.parser import Call, Constant, Name, parse_expression
from heldout.io.options import ReadOptions
from heldout.messages import format_count
from heldout.numerics import Array
from heldout.tutorial.records import LessonData
from heldout.typing import TableLike

NOISE_SD = 0.2
_POINT_COUNT, _MIN_ROW_COUNT = 30, 12
_MAX_INTERPOLATED_POINT_COUNT, _DEFAULT_MAX_DEGREE = 40, 15


def compute_signal(x: Array) -> Array:
    """Compute 1 + 4x·exp(−x) + x/4, which no polynomial matches exactly."""
    return 1 + 4 * x * np.exp(-x) + x / 4


def simulate_lesson_data(rng: np.random.Generator) -> LessonData:
    """Simulate training and test responses at the same x values."""
    x = np.linspace(0, 5, _POINT_COUNT)
    train, test = ({"x": x, "y": compute_signal(x) + rng.normal(0, NOISE_SD, _POINT_COUNT)} for _ in range(2))
    description = (
        f"Each day, y is measured at the same {_POINT_COUNT} values of x. The data are simulated: a smooth signal, "
        f"the same on both days, plus fresh noise with an SD of {NOISE_SD:g}."
    )
    return LessonData("x", "y", train, test, compute_signal(x), description)


def load_lesson_data(
    data: TableLike,
    formula: str,
    test: TableLike | None,
    truth: str | None,
    read: ReadOptions,
    rng: np.random.Generator,
) -> LessonData:
    """Load the lesson's columns from `data`. If `test` is None, hold out a random third of the rows."""
    y, x, _ = _parse_lesson_formula(formula)
    if not isinstance(truth, str | None):
        raise InputError("The lesson's truth is the name of a column. Add the signal to the table.")
    columns, dropped_count, notes = _read_numeric_columns(data, [x, y, *filter(None, [truth])], read)
    if test is None:
        test_mask = rng.permutation(columns.shape[1]) < columns.shape[1] // 3
        columns, test_columns = columns[:, ~test_mask], columns[:, test_mask]
        description = f"A random third of your rows ({test_mask.sum():,}) is set aside as tomorrow's data."
    else:
        test_columns, test_dropped_count, test_notes = _read_numeric_columns(test, [x, y], read)
        dropped_count += test_dropped_count
        notes += [f"Test set: {note}" for note in test_notes]
        description = f"Your test set ({format_count(test_columns.shape[1], 'row')}) is tomorrow's data."
    if columns.shape[1] < _MIN_ROW_COUNT or len(np.unique(columns[0])) < 4 or not np.ptp(columns[1]):
        raise InputError(
            f"The lesson needs {_MIN_ROW_COUNT} rows to fit on (here {columns.shape[1]}), with at least 4 different "
            f"values of {x} and a {y} that varies. Give more data, or no file for simulated ones."
        )
    description += f" Yesterday's are the {'other ' * (test is None)}{columns.shape[1]:,} rows of your table."
    train_data, test_data = ({x: values[0], y: values[1]} for values in (columns, test_columns))
    signal = columns[2] if truth else None
    return LessonData(x, y, train_data, test_data, signal, description, dropped_count, tuple(notes))


def choose_degrees(formula: str | None, lesson_data: LessonData) -> range:
    """Return the degrees in `formula`; by default up to interpolation, unless x has too many distinct values."""
    distinct_count = len(np.unique(lesson_data.train[lesson_data.x_name]))
    formula_degrees = _parse_lesson_formula(formula)[2] if formula else None
    degrees = range(1, distinct_count)
    if formula_degrees:
        return degrees[: formula_degrees[-1]]
    return degrees if distinct_count <= _MAX_INTERPOLATED_POINT_COUNT else degrees[:_DEFAULT_MAX_DEGREE]


def _parse_lesson_formula(formula: str) -> tuple[str, str, range | None]:
    """Return the response name, the predictor name and any degree range in `formula`."""
    match parse_expression(formula):
        case Call("~", (Name(y), Name(x))) if x not in (".", y):
            return y, x, None
        case Call("~", (Name(y), Call("poly", (Name(x), Constant(degree))))) if x != y and not isinstance(
            degree, str
        ):
            max_degree = degree[-1] if isinstance(degree, range) else degree
            if max_degree >= 2 and max_degree % 1 == 0:
                return y, x, range(1, int(max_degree) + 1)
    raise InputError(
        f"The lesson fits polynomials in one column, so it cannot use {formula}. "
        'Write "y ~ x", or "y ~ poly(x, 1..10)" to stop at degree 10.'
    )


def _read_numeric_columns(
    data: TableLike, names: Sequence[str], read: ReadOptions
) -> tuple[Array, int, list[str]]:
    """Return the complete rows of `names` as (columns, rows), the number of dropped rows, and notes."""
    table = load_table(data, read).columns
    column_names = [table.resolve_name(name) for name in names]
    columns, notes = table.read_columns(column_names)
    for name in (name for name in column_names if columns[name].kind == "factor"):
        raise InputError(f"The lesson needs numbers, but {name} holds labels. Choose another column.")
    values = np.array([columns[name].values for name in column_names], dtype=float)
    complete = np.isfinite(values).all(axis=0)
    dropped_count = int((~complete).sum())
    if dropped_count:
        notes = [*notes, f"Left out for a missing or infinite value: {format_count(dropped_count, 'row')}."]
    return values[:, complete], dropped_count, list(notes)
