"""Fit one model on all rows, without cross-validation."""

from __future__ import annotations

import numpy as np

from heldout.data.options import DataOptions
from heldout.delivery.candidate_fit import CandidateFit
from heldout.delivery.fitted_model import FittedModel
from heldout.errors import InputError
from heldout.evaluation.setup import build_setup
from heldout.io.options import ReadOptions
from heldout.messages import format_list
from heldout.models.refit import fit_or_fail
from heldout.parallel.limits import one_blas_thread
from heldout.typing import (
    ClassLabel,
    ColumnLike,
    ExecutorLike,
    LossLike,
    MissingRule,
    ModelLike,
    TableLike,
    ThresholdLike,
)


def fit_model(
    model: ModelLike,
    data: TableLike,
    *,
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
) -> FittedModel:
    """Fit one model on all usable rows, without cross-validation.

    Parameters
    ----------
    model : str, model or estimator
        As for `compare`, but with one value for each tuning argument.
    data : path, data frame, dict of columns, or (X, y)
        The training table. Large files are streamed.
    threshold, family, loss, weights, exposure, groups, positive, missing, level, seed, executor, read
        As for `compare`.

    Returns
    -------
    FittedModel
        The model that `compare` would give as the candidate's `fitted_model`.

    Raises
    ------
    InputError
        If the input is invalid, `model` makes several candidates, or it cannot be fitted.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"zone": ["a", "a", "b", "b"], "claims": [1, 3, 4, 8]}
    >>> ho.fit_model("claims ~ zone", table, family="poisson").predict({"zone": ["b"]}).round(6)
    array([6.])
    """
    read = read or ReadOptions()
    options = DataOptions(
        family, loss, weights, exposure, groups, positive, threshold, missing, level, seed, executor, read
    )
    with one_blas_thread(), np.errstate(all="ignore"):
        setup = build_setup(model, data, options)
        if len(labels := setup.labels) > 1:
            raise InputError(
                f"The model makes {len(labels):,} candidates ({format_list(labels, max_items=2)}), and only one can "
                "be fitted. Give each tuning argument one value, or let compare select the best and save that."
            )
        (group,) = setup.candidate_groups
        fit = fit_or_fail(group.model, group.dataset)
        if failure := fit.failures.get(0):
            raise InputError(f"{labels[0]} cannot be fitted: {failure.reason}")
        return CandidateFit(labels[0], group.model, group.dataset, fit, 0, setup.prepared, level).fitted_model
