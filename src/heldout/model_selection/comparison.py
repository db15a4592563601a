"""A search's `comparison_`, which is computed only if it is used."""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import clone, is_classifier
from sklearn.metrics._scorer import _PassthroughScorer

from heldout.caching import cached_property
from heldout.data.snapshot import (
    HAS_COPY_ON_WRITE,
    MAX_COPIED_BYTES,
    SharedArrays,
    are_bounded,
    compute_checksums,
)
from heldout.errors import InputError
from heldout.models.adapters.prototypes import get_estimator_name, get_final_estimator, get_weight_keyword
from heldout.parallel.limits import one_blas_thread

if TYPE_CHECKING:
    from heldout.api.comparison import Comparison

_LOSS_OPTIONS: dict[Any, dict[str, Any]] = {
    metrics.r2_score: {"loss": "mse"},
    metrics.mean_squared_error: {"loss": "mse"},
    metrics.root_mean_squared_error: {"loss": "mse"},
    metrics.mean_absolute_error: {"loss": "mae"},
    metrics.mean_poisson_deviance: {"family": "poisson"},
    metrics.mean_gamma_deviance: {"family": "gamma"},
    metrics.accuracy_score: {"loss": "error-rate"},
    metrics.log_loss: {"loss": "log-loss"},
    metrics.brier_score_loss: {"loss": "brier"},
}
_GLM_FAMILIES = {"PoissonRegressor": "poisson", "GammaRegressor": "gamma"}


@dataclass(frozen=True, eq=False)
class DeferredComparison:
    """The arguments of a search's `fit`, protected from later changes by the caller."""

    estimator: Any
    candidates: list[dict[str, Any]]
    scorer: Any
    X: Any
    y: Any
    groups: Any
    fit_params: dict[str, Any]
    splits: Any
    shared_arrays: SharedArrays

    @staticmethod
    def capture(search: Any, X: Any, y: Any, splits: Any, routed: Any) -> "DeferredComparison":
        scorer = search.scorer_
        if isinstance(scorer, dict):
            scorer = scorer.get(search.refit, next(iter(scorer.values())))
        X, shared_arrays = _snapshot_features(X)
        estimator, candidates = clone(search.estimator), list(search.cv_results_["params"])
        fit_params = {
            name: _snapshot(value) for name, value in routed.estimator.fit.items() if value is not None
        }
        groups = _snapshot(routed.splitter.split.get("groups"))
        return DeferredComparison(
            estimator, candidates, scorer, X, _snapshot(y), groups, fit_params, splits, shared_arrays
        )

    @cached_property
    def result(self) -> "Comparison":
        from heldout.api.compare import compare
        from heldout.models.kinds.estimator import Estimator

        self.shared_arrays.check_unchanged()
        fit_params = dict(self.fit_params)
        weights = fit_params.pop(str(get_weight_keyword(self.estimator)), None)
        if self.y is None or fit_params:
            raise InputError(
                "comparison_ needs y, and takes no fit parameter but the final step's sample_weight. "
                f"This search was fitted with {', '.join(fit_params) or 'y=None'}. Use cv_results_."
            )
        grid = [{name: [value] for name, value in candidate.items()} for candidate in self.candidates]
        return compare(
            {get_estimator_name(self.estimator): Estimator(self.estimator, grid=grid, encode=False)},
            (self.X.toarray() if hasattr(self.X, "toarray") else self.X, self.y),
            cv=self.splits,
            weights=weights,
            groups=self.groups,
            missing="keep",
            **self._choose_loss(),
        )

    def _choose_loss(self) -> dict[str, Any]:
        """Return the options that make `compare` rank by the search's scorer, or by the loss for each row behind it."""
        final_estimator = get_final_estimator(self.estimator)
        options: dict[str, Any] = {} if is_classifier(self.estimator) else {"family": "gaussian"}
        if isinstance(self.scorer, _PassthroughScorer):
            if type(final_estimator).__name__ in _GLM_FAMILIES:
                return {"family": _GLM_FAMILIES[type(final_estimator).__name__]}
            return options or {"loss": "error-rate"}
        metric = None if getattr(self.scorer, "_kwargs", True) else self.scorer._score_func
        return options | _LOSS_OPTIONS.get(metric, {"loss": self.scorer})


def _snapshot(values: Any) -> Any:
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.copy(deep=not HAS_COPY_ON_WRITE)
    if hasattr(values, "clone"):  # polars, which copies no data
        return values.clone()
    return deepcopy(values) if isinstance(values, np.ndarray | list) or hasattr(values, "toarray") else values


def _snapshot_features(X: Any) -> tuple[Any, SharedArrays]:
    """A large matrix is checksummed instead of copied."""
    is_large = (
        isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "fiu" and X.nbytes > MAX_COPIED_BYTES
    )
    with one_blas_thread(), np.errstate(all="ignore"):
        if is_large and are_bounded(checksums := compute_checksums(X)):
            return X, SharedArrays(((X, checksums),))
    return _snapshot(X), SharedArrays()
