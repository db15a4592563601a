"""Compare candidates from their per-fold errors alone."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.api.call_record import record_call
from heldout.api.comparison import RankingResult
from heldout.data.options import DataOptions
from heldout.data.validation.column_spec import check_aligned
from heldout.errors import InputError
from heldout.inference.intervals import compute_t_quantile
from heldout.inference.verdicts import ErrorDistribution, find_best_index
from heldout.messages import format_list, format_suggestion
from heldout.numerics import Array
from heldout.report.worked.steps import format_number
from heldout.results.comparison import Candidate
from heldout.typing import ArrayLike, DataFrameLike


@record_call
def compare_folds(
    errors_by_label: Mapping[str, ArrayLike] | DataFrameLike,
    *,
    train: Mapping[str, float | ArrayLike] | DataFrameLike | None = None,
    level: float = 0.95,
) -> RankingResult:
    """Rank candidates from their errors on the same folds, with Nadeau and Bengio's standard errors.

    Parameters
    ----------
    errors_by_label : dict of str to array, or DataFrame
        Each candidate's non-negative fold errors, in the same order of folds. Lower is better.
    train : dict or DataFrame, optional
        Training errors by label: one number, or one for each fold.
    level : float, default 0.95
        The confidence level of the intervals and verdicts.

    Returns
    -------
    RankingResult
        The candidates with their intervals and verdicts, as in `compare`.

    Examples
    --------
    >>> import heldout as ho
    >>> result = ho.compare_folds({"A": [412, 398, 455], "B": [431, 420, 476]})
    >>> result.best.label, result["B"].verdict
    ('A', 'worse')
    """
    DataOptions(level=level)
    errors = _validate_errors(errors_by_label, "fold errors")
    labels, error_matrix = list(errors), _stack_errors(errors)
    train_errors = _average_train_errors(
        {} if train is None else _validate_errors(train, "training errors"), labels, error_matrix
    )
    fold_count, means = error_matrix.shape[1], error_matrix.mean(axis=1)
    best_index, t = find_best_index(means) or 0, float(compute_t_quantile(level, fold_count - 1))
    distribution = ErrorDistribution.from_fold_errors(error_matrix)
    with np.errstate(all="ignore"):
        worse_mask, selection_bias = distribution.flag_worse(best_index, level), distribution.selection_bias
    # Computed from the differences, since the covariance would lose their accuracy to cancellation.
    difference_ses = compute_corrected_se(error_matrix - error_matrix[best_index]).tolist()
    half_widths = (t * compute_corrected_se(error_matrix)).tolist()
    candidates = [
        Candidate(
            label=label,
            model=label,
            train_error=train_errors.get(label),
            test_error=mean,
            interval=(
                max(0.0, mean - half_width),
                mean + half_width + selection_bias * (index == best_index),
            ),
            fold_errors=tuple(errors[label].tolist()),
            fold_mean=mean,
            difference=mean - float(means[best_index]),
            difference_se=difference_ses[index],
            verdict="best" if index == best_index else "worse" if worse_mask[index] else "tied",
        )
        for index, (label, mean, half_width) in enumerate(
            zip(labels, means.tolist(), half_widths, strict=True)
        )
    ]
    return RankingResult(
        candidates=tuple(candidates),
        best=candidates[best_index],
        selection_bias=selection_bias,
        notes=tuple(_describe_generalization_gaps(candidates, candidates[best_index])),
        loss="error",
        cv=str(fold_count),
        measure="Error as given",
        method=f"{fold_count} folds, taken to be of equal size and the same for every model",
        level=level,
    )


def compute_corrected_se(errors: Array) -> Array:
    """Compute Nadeau and Bengio's standard error of a mean over K folds: SD·√(1/K + 1/(K − 1))."""
    fold_count = errors.shape[-1]
    return errors.std(axis=-1, ddof=1) * np.sqrt(1 / fold_count + 1 / (fold_count - 1))


def _validate_errors(errors_by_label: Any, description: str) -> dict[str, Array]:
    """Convert a mapping or DataFrame to finite, non-negative arrays by label."""
    if not hasattr(errors_by_label, "items"):
        raise InputError(
            f"Give the {description} as a dict from label to numbers, not a {type(errors_by_label).__name__}."
        )
    validated, index = {}, None
    for label, values in errors_by_label.items():
        check_aligned(values, index, f"The series {label}")
        index = values.index if index is None and hasattr(values, "iloc") else index
        try:
            errors = np.atleast_1d(np.asarray(values, dtype=float))
        except (TypeError, ValueError) as error:
            raise InputError(f"The {description} of {label} must be numbers, as in 412,398,455.") from error
        if errors.ndim != 1 or not (np.abs(errors) < 1e150).all():
            raise InputError(
                f"The {description} of {label} must be one list of finite numbers, with none missing."
            )
        if (errors < 0).any():
            raise InputError(
                f"The {description} of {label} include a negative number. Lower must be better: change the sign of "
                "scores such as neg_mean_squared_error, or add one constant to every error."
            )
        if (
            re.match(r"(?i)(fold|split|unnamed: 0)s?\b", str(label))
            and errors[0] <= 1
            and (np.diff(errors) == 1).all()
        ):
            raise InputError(f"{label} numbers the folds, and holds no model's errors. Leave it out.")
        if str(label) in validated:
            raise InputError(f"The {description} name {label} twice. Give each model a label of its own.")
        validated[str(label)] = errors
    return validated


def _stack_errors(errors: Mapping[str, Array]) -> Array:
    """Stack the errors as (candidates, folds), requiring the same two or more folds for all."""
    if not errors:
        raise InputError("There are no fold errors. Give them for each model, as in A=412,398,455.")
    fold_counts = {len(fold_errors) for fold_errors in errors.values()}
    if len(fold_counts) > 1:
        lengths = format_list(f"{label} has {len(fold_errors)}" for label, fold_errors in errors.items())
        raise InputError(
            f"The numbers of fold errors differ: {lengths}. Score every model on the same folds."
        )
    if min(fold_counts) < 2:
        raise InputError("Each model needs the errors of at least two folds, as in A=412,398.")
    return np.array(list(errors.values()))


def _average_train_errors(
    train: Mapping[str, Array], labels: Sequence[str], error_matrix: Array
) -> dict[str, float]:
    """Validate `train` and return each label's mean training error."""
    for label, errors in train.items():
        if label not in labels:
            raise InputError(
                f"{label} has a training error but no fold errors. {format_suggestion(label, labels)}"
            )
        if len(errors) not in (1, error_matrix.shape[1]):
            raise InputError(f"{label} has {len(errors)} training errors. Give one, or one for each fold.")
    return {label: float(errors.mean()) for label, errors in train.items()}


def _describe_generalization_gaps(candidates: Sequence[Candidate], best: Candidate) -> list[str]:
    """Return notes on the differences between test and training error, and on overfitting."""
    error_pairs = {
        candidate: (candidate.train_error, candidate.test_error or 0.0)
        for candidate in candidates
        if candidate.train_error is not None
    }
    if not error_pairs:
        return []
    differences_text = format_list(
        (
            f"{format_number(test - train)} for {candidate.label}"
            for candidate, (train, test) in error_pairs.items()
        ),
        max_items=8,
    )
    notes = [f"The gap from training error to test error is {differences_text}."]
    best_on_train = min(error_pairs, key=error_pairs.__getitem__)
    if (
        best in error_pairs
        and error_pairs[best_on_train][0] < error_pairs[best][0]
        and best_on_train.difference
    ):
        notes.append(
            f"{best_on_train.label} fits the training rows better than {best.label} but has the higher test error, "
            "which indicates overfitting. Choose by test error."
        )
    return notes
