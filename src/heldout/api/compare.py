"""Estimate the test error of each candidate and select the best."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from heldout.api.call_record import record_call
from heldout.api.comparison import Comparison
from heldout.data.loading import LoadedTable, load_table
from heldout.data.options import DataOptions
from heldout.data.validation.column_spec import RowCounts, describe_dropped_rows
from heldout.diagnostics.out_of_bag import check_has_bagged_model
from heldout.errors import InputError
from heldout.evaluation.evaluate import assign_folds, cross_validate, evaluate_split, score_predictions
from heldout.evaluation.racing import race_candidates
from heldout.evaluation.setup import EvaluationSetup, validate_data
from heldout.formula.parser import Name, parse_expression, walk
from heldout.io.options import ReadOptions
from heldout.messages import format_list
from heldout.models.base import check_flag
from heldout.parallel.limits import one_blas_thread
from heldout.results.comparison import SelectionRule
from heldout.selection.nested import check_nestable
from heldout.selection.ranking import RankingOptions, rank_candidates
from heldout.splits import OutOfBag, Split, resolve_split
from heldout.typing import (
    ClassLabel,
    ColumnLike,
    ExecutorLike,
    LossLike,
    MissingRule,
    ModelsLike,
    SplitLike,
    TableLike,
    ThresholdLike,
)


@record_call
def compare(
    models: ModelsLike,
    data: TableLike,
    *,
    cv: SplitLike | None = None,
    test: TableLike | None = None,
    also: SplitLike | Sequence[SplitLike] = (),
    nested: bool = False,
    race: bool = False,
    select_by: SelectionRule = "cv",
    reference: str | None = None,
    threshold: ThresholdLike | None = None,
    family: str | None = None,
    loss: LossLike | None = None,
    weights: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    positive: ClassLabel | None = None,
    missing: MissingRule = "drop",
    level: float = 0.95,
    seed: int = 0,
    executor: ExecutorLike | None = None,
    read: ReadOptions | None = None,
) -> Comparison:
    """Estimate each candidate's test error with a confidence interval, and select the best.

    All candidates use the same rows and folds. The result is that of refitting on every fold, although most
    models reach it by a faster route.

    Parameters
    ----------
    models : str, model, estimator, or a list or dict of them
        A formula such as ``"y ~ x + region"``, optionally after a kind, as in ``"tree(depth=1..5): y ~ ."``;
        a model such as ``Ridge("y ~ .")``; or, with ``(X, y)``, a scikit-learn estimator. A dict's keys are
        the labels. A range in a formula, or a list for a tuning argument, makes several candidates.
    data : path, data frame, dict of columns, or (X, y)
        A file, or a pandas, polars, Arrow or Dask table. Large files are streamed. The columns of an array X
        are named ``x0``, ``x1``, ..., and a model without a formula uses them all.
    cv : int, str, split or array, default 10
        A fold count; ``"10x5"`` (repeated), ``"loo"``, ``"holdout:0.3"``, ``"oob"``, ``"time:COLUMN"`` or
        ``"column:COLUMN"``; a split such as `KFold`; each row's fold label; a scikit-learn splitter; or a
        list of (train, test) index pairs.
    test : path, data frame, dict of columns, or (X, y), optional
        A test set to score on. Any `cv` is then reported beside it.
    also : split or list of splits, optional
        Further splits, in any form that `cv` takes, whose test errors are reported beside the first.
    nested : bool, default False
        Also estimate the test error of selecting the best, by nested cross-validation.
    race : bool, default False
        Stop refitting a candidate once it is clearly worse than the leader, on three or more folds. Its status
        is then ``"dropped"``, and it has no test error.
    select_by : {"cv", "aic", "aicc", "bic"}, default "cv"
        The criterion that selects `best`.
    reference : str, optional
        The label of the candidate that differences and verdicts are against. It defaults to the best.
    threshold : float or "tune", optional
        The probability above which the positive class is predicted. By default an estimator's own `predict`
        decides, and other models use 0.5. ``"tune"`` learns it within each training fold, as the one that is best by
        `loss`, or by balanced accuracy if `loss` does not depend on it.
    family : str, optional
        ``"gaussian"``, ``"binomial"``, ``"multinomial"``, ``"poisson"``, ``"gamma"``, ``"inverse-gaussian"``
        or ``"tweedie:1.5"``. It defaults to the one that the models agree on, or else follows the response.
    loss : str, Loss, scorer or cost matrix, optional
        ``"mse"``, ``"rmse"``, ``"mae"``, ``"mape"``, ``"pinball:0.9"``, ``"deviance"``, ``"gini"``,
        ``"error-rate"``, ``"log-loss"``, ``"brier"``, ``"auc"``, ``"average-precision"``, ``"f1"`` or
        ``"balanced-accuracy"``; a `Loss`; a scikit-learn scorer or its name; or costs by actual and predicted
        class, such as ``[[0, 1], [5, 0]]``. The default is the error rate for classes, and otherwise the
        family's deviance.
    weights : str or array, optional
        A column's name or one value per row, which weights both fitting and scoring.
    exposure : str or array, optional
        As `weights`. The response is then a total, and errors are per unit of exposure.
    groups : str or array, optional
        As `weights`. The rows of one group are never in both a training set and its test set.
    positive : str, number or bool, optional
        The positive class of two. It defaults to the last in sorted order.
    missing : {"drop", "keep", "impute"}, default "drop"
        Whether rows with a missing predictor are dropped for all models, kept for models that accept them, or
        filled with each training fold's median or most frequent level.
    level : float, default 0.95
        The confidence level of intervals and verdicts.
    seed : int, default 0
        The seed of the folds, and of every random model.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Where the work runs. By default it runs on local threads.
    read : ReadOptions, optional
        Overrides for reading a file, such as its separator.

    Returns
    -------
    Comparison
        Print it for the ranking and the notes. Its `best` is the selected `Candidate`.

    Raises
    ------
    InputError
        If the data, a model or an option is invalid. The message names the cause and the remedy.

    Examples
    --------
    >>> import numpy as np
    >>> import heldout as ho
    >>> x = np.linspace(-2, 2, 50)
    >>> table = {"x": x, "y": x**2 + np.random.default_rng(0).normal(0, 0.1, 50)}
    >>> result = ho.compare({"line": "y ~ x", "curve": "y ~ poly(x, 2)"}, table, cv="loo")
    >>> result.best.label, result["line"].verdict
    ('curve', 'worse')
    >>> result.best.predict({"x": [1.0]}).round(1)
    array([1.])
    """
    read = read or ReadOptions()
    options = DataOptions(
        family, loss, weights, exposure, groups, positive, threshold, missing, level, seed, executor, read
    )
    split = resolve_split(10 if cv is None else cv)
    extra_splits = list(map(resolve_split, also if isinstance(also, list | tuple) else [also]))
    if test is not None and cv is not None:
        extra_splits.insert(0, split)
    splits = [split, *extra_splits] if test is None else extra_splits
    ranking_options = RankingOptions(select_by, reference, split if nested else None)
    check_flag(race, "race")
    if race and nested:
        raise InputError(
            "race=True drops candidates on the rows that nested=True holds out. Use one of them."
        )

    def compare_table(table: LoadedTable) -> Comparison:
        setup = validate_data(table, models, options, splits, test=test)
        _check_options(setup, splits, ranking_options)
        candidate_groups = [*setup.candidate_groups, setup.build_baseline()]
        with _explain_dropped_rows(setup.prepared.row_counts):
            folds = assign_folds(setup.dataset, setup.test.dataset if setup.test else split)
            cross_validation = (
                race_candidates(candidate_groups, folds, level, reference)
                if race
                else cross_validate(candidate_groups, folds)
            )
            evaluation = score_predictions(cross_validation)
            extra_evaluations = {
                name: evaluate_split(candidate_groups, setup.dataset, extra_split, with_details=False)
                for name, extra_split in _name_splits(extra_splits).items()
            }
            notes = [*(setup.test.notes if setup.test else ()), *_check_dot_exclusions(setup, extra_splits)]
            ranking = rank_candidates(setup, evaluation, ranking_options, extra_evaluations, notes)
        return Comparison(
            **vars(ranking), _setup=setup, _evaluation=evaluation, _test_data=setup.test or setup.prepared
        )

    with one_blas_thread(), np.errstate(all="ignore"):
        table = load_table(data, read, lazy=True)
        # A Parquet footer saves a pass, but does not count NaN. One may cause any error, or drop the row that
        # causes it, so an error needs the full scan. A test set may be a stream, which cannot be read twice.
        if table.has_null_counts and test is None:
            with suppress(InputError):
                return compare_table(replace(table, trusts_null_counts=True))
        return compare_table(table)


def _check_options(setup: EvaluationSetup, splits: Sequence[Split], ranking_options: RankingOptions) -> None:
    """Refuse, before any fitting, the options that these models or data cannot support."""
    ranking_options.check_labels(setup)
    if any(isinstance(split, OutOfBag) for split in splits):
        check_has_bagged_model(setup)
    if ranking_options.nested_split:
        check_nestable(setup.dataset, ranking_options.nested_split, setup.test is not None)


@contextmanager
def _explain_dropped_rows(row_counts: RowCounts) -> Iterator[None]:
    """If most rows were dropped, begin any `InputError` with why, since that is its likely cause."""
    try:
        yield
    except InputError as error:
        if 2 * row_counts.usable >= row_counts.total:
            raise
        raise InputError(" ".join([*describe_dropped_rows(row_counts, "response"), str(error)])) from error


def _name_splits(splits: Sequence[Split]) -> dict[str, Split]:
    """Map a unique name to each distinct split, numbering those that share a name."""
    names = [str(split) for split in splits]
    return {
        f"{name} {names[:index].count(name) + 1}" if name in names[:index] else name: split
        for index, (name, split) in enumerate(zip(names, splits, strict=True))
        if split not in splits[:index]
    }


def _check_dot_exclusions(setup: EvaluationSetup, extra_splits: Sequence[Split]) -> list[str]:
    """Return a note if one of `extra_splits` uses a column that `.` in a formula would otherwise include."""
    names = [
        name
        for split in extra_splits
        for name in split.get_required_columns().values()
        if isinstance(name, str)
    ]
    formulas = (group.model.formula or "y ~ ." for group in setup.candidate_groups)
    if not names or not any(Name(".") in walk(parse_expression(formula)) for formula in formulas):
        return []
    return [
        f"The dot leaves out {format_list(names)} under every split, because a split uses it. Name it to keep it."
    ]
