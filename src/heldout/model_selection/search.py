"""`GridSearchCV` and `RandomizedSearchCV`: scikit-learn's classes, with the candidates evaluated by shortcuts."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection._search import BaseSearchCV
from sklearn.model_selection._validation import (
    _fit_and_score,
    _insert_error_scores,
    _warn_or_raise_about_fit_failures,
)
from sklearn.utils import indexable
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import _check_method_params, check_is_fitted

from heldout.model_selection.argument_types import MatrixLike
from heldout.model_selection.comparison import DeferredComparison
from heldout.model_selection.outcomes import Outcomes
from heldout.model_selection.scoring import build_score_function, reads_only_predictions
from heldout.model_selection.shortcuts import Shortcuts
from heldout.numerics import Array
from heldout.typing import ArrayLike

if TYPE_CHECKING:
    from heldout.api.comparison import Comparison

_Candidates = Sequence[Mapping[str, Any]]
_Splits = Sequence[tuple[Array, Array]]


class _ShortcutSearch(BaseSearchCV):  # type: ignore[misc]
    """Replaces the loop over candidates and splits. Parameters, scorers and results stay scikit-learn's."""

    def _list_candidates(self) -> _Candidates:
        raise NotImplementedError

    def fit(self, X: MatrixLike, y: ArrayLike | None = None, **params: object) -> Self:
        """Evaluate every candidate on every split and, unless `refit` is False, fit the best on all rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,), optional
        **params
            `groups` for the splitter, and arguments for the estimator's `fit`, such as `sample_weight`.

        Returns
        -------
        self
        """
        self._deferred_comparison: DeferredComparison | None = None
        if hasattr(self, "_skl_callbacks") or not type(self)._run_search.__module__.startswith("sklearn."):
            return super().fit(X, y, **params)  # callbacks and a subclass's search need scikit-learn's loop
        self._validate_params()
        scorer, refit_metric = self._get_scorers()
        X, y = indexable(X, y)
        routed = self._get_routed_params_for_fit(_check_method_params(X, params=params))
        cv = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        split_count, candidates = cv.get_n_splits(X, y, **routed.splitter.split), self._list_candidates()
        splits = list(cv.split(X, y, **routed.splitter.split))
        if len(splits) != split_count:
            raise ValueError(
                f"cv.split and cv.get_n_splits return inconsistent results. Expected {split_count} splits, "
                f"got {len(splits)}"
            )
        if not (candidates and splits):
            raise ValueError("No fits were performed. Was the CV iterator empty? Were there no candidates?")
        if self.verbose > 0:
            fit_count = len(splits) * len(candidates)
            print(
                f"Fitting {len(splits)} folds for each of {len(candidates)} candidates, totalling {fit_count} fits"
            )
        records, routes = self._score_candidates(candidates, splits, X, y, scorer, routed)
        results = self._format_results(candidates, split_count, records)
        self.multimetric_ = isinstance(records[0]["test_scores"], dict)
        if callable(self.scoring) and self.multimetric_:
            self._check_refit_for_multimetric(records[0]["test_scores"])
            refit_metric = self.refit
        self._select_best(results, refit_metric, X, y, routed.estimator.fit)
        self.scorer_ = getattr(scorer, "_scorers", scorer)
        self.cv_results_, self.n_splits_, self.routes_ = results, split_count, routes
        self._deferred_comparison = DeferredComparison.capture(self, X, y, splits, routed)
        return self

    def _configure(self, candidate: Mapping[str, Any]) -> Any:
        return clone(self.estimator).set_params(**clone(candidate, safe=False))

    def _apply_shortcuts(
        self, candidates: _Candidates, splits: _Splits, X: Any, y: Any, scorer: Any, routed: Any
    ) -> Outcomes:
        shortcuts = None
        with suppress(Exception):  # the refit reports an invalid candidate
            if self.verbose <= 1 and reads_only_predictions(scorer):
                shortcuts = Shortcuts.find(map(self._configure, candidates), X, y, routed.estimator.fit)
        if shortcuts is None:
            return {}
        return shortcuts.evaluate(
            splits,
            partial(build_score_function, scorer, y, routed.scorer.score.get("sample_weight")),
            include_train=self.return_train_score,
            n_jobs=self.n_jobs,
            pre_dispatch=self.pre_dispatch,
        )

    def _score_candidates(
        self, candidates: _Candidates, splits: _Splits, X: Any, y: Any, scorer: Any, routed: Any
    ) -> tuple[list[dict[str, Any]], Array]:
        """Return a record like `_fit_and_score`'s for each candidate and split, and the routes that gave them."""
        outcomes = self._apply_shortcuts(candidates, splits, X, y, scorer, routed)
        keys = list(product(range(len(candidates)), range(len(splits))))
        refitted_keys = [key for key in keys if key not in outcomes]
        refits = Parallel(n_jobs=self.n_jobs if refitted_keys else 1, pre_dispatch=self.pre_dispatch)(
            delayed(_fit_and_score)(
                clone(self.estimator),
                X,
                y,
                scorer=scorer,
                train=splits[split_index][0],
                test=splits[split_index][1],
                verbose=self.verbose,
                parameters=candidates[index],
                fit_params=routed.estimator.fit,
                score_params=routed.scorer.score,
                return_train_score=self.return_train_score,
                return_times=True,
                split_progress=(split_index, len(splits)),
                candidate_progress=(index, len(candidates)),
                error_score=self.error_score,
            )
            for index, split_index in refitted_keys
        )
        records_by_key = dict(zip(refitted_keys, refits, strict=True))
        routes = np.full((len(candidates), len(splits)), "refit", "U6")
        for key, (route, scores, fit_seconds, score_seconds) in outcomes.items():
            routes[key] = route
            records_by_key[key] = {"fit_time": fit_seconds, "score_time": score_seconds, "fit_error": None}
            records_by_key[key].update(zip(("test_scores", "train_scores"), scores, strict=False))
        records = [records_by_key[key] for key in keys]
        _warn_or_raise_about_fit_failures(records, self.error_score)
        if callable(self.scoring):
            _insert_error_scores(records, self.error_score)
        return records, routes

    def _select_best(
        self, results: Mapping[str, Any], metric: str, X: Any, y: Any, fit_params: Mapping[str, Any]
    ) -> None:
        if self.refit or not self.multimetric_:
            self.best_index_ = self._select_best_index(self.refit, metric, results)
            if not callable(self.refit):
                self.best_score_ = results[f"mean_test_{metric}"][self.best_index_]
            self.best_params_ = results["params"][self.best_index_]
        if self.refit:
            self.best_estimator_, start = self._configure(self.best_params_), time.perf_counter()
            self.best_estimator_.fit(*((X,) if y is None else (X, y)), **fit_params)
            self.refit_time_ = time.perf_counter() - start
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_

    @property
    def comparison_(self) -> "Comparison":
        """The candidates as `heldout.compare` sees them, on the same splits. The first access refits them."""
        check_is_fitted(self)
        if self._deferred_comparison is None:
            raise NotFittedError(
                "comparison_ needs the training data, which a search does not keep if it was pickled or copied, "
                "has callbacks, or overrides _run_search. Fit it again, or call heldout.compare."
            )
        return self._deferred_comparison.result

    def __dir__(self) -> list[str]:
        """Omit `comparison_`, which the notebook display and tab completion would otherwise compute."""
        return [name for name in object.__dir__(self) if name != "comparison_" and hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        """A saved search must not carry its training data."""
        state = dict(super().__getstate__())
        if "_deferred_comparison" in state:
            state["_deferred_comparison"] = None
        return state


class GridSearchCV(_ShortcutSearch, model_selection.GridSearchCV):  # type: ignore[misc]
    """Evaluate every point of a grid, with the results of `sklearn.model_selection.GridSearchCV`.

    Parameters
    ----------
    estimator : estimator or pipeline
    param_grid : dict of lists, or list of such dicts
        The values to try for each parameter.
    scoring : str, callable, list, tuple or dict, optional
        A callable that `make_scorer` did not make requires a refit, since it may inspect the estimator.
    n_jobs, refit, cv, verbose, pre_dispatch, error_score, return_train_score
        As in scikit-learn. A `verbose` above 1 reports each fit, and so requires a refit.

    Attributes
    ----------
    cv_results_, best_estimator_, best_params_, best_score_, best_index_
        As in scikit-learn, like its other attributes. `best_estimator_` is always fitted by scikit-learn.
    routes_ : ndarray of str, of shape (n_candidates, n_splits)
        "solver" where heldout fitted the final step, "shared" where scikit-learn's fits served several
        candidates, and "refit" otherwise.
    comparison_ : heldout.Comparison
        Intervals, verdicts and the report. It is computed on first access, and is not pickled.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> search = GridSearchCV(Ridge(), {"alpha": [0.001, 1, 100]}).fit(*load_diabetes(return_X_y=True))
    >>> search.best_params_
    {'alpha': 0.001}
    >>> [candidate.verdict for candidate in search.comparison_.candidates]
    ['best', 'worse', 'worse']
    """

    def _list_candidates(self) -> _Candidates:
        return list(model_selection.ParameterGrid(self.param_grid))


class RandomizedSearchCV(_ShortcutSearch, model_selection.RandomizedSearchCV):  # type: ignore[misc]
    """Evaluate sampled parameters, with the results of `sklearn.model_selection.RandomizedSearchCV`.

    Parameters
    ----------
    estimator : estimator or pipeline
    param_distributions : dict, or list of dicts
        For each parameter, a list of values or a distribution with an `rvs` method.
    n_iter : int, default 10
        The number of candidates.
    random_state : int or RandomState, optional
        The same value samples the same candidates as in scikit-learn.
    scoring, n_jobs, refit, cv, verbose, pre_dispatch, error_score, return_train_score
        As for `GridSearchCV`.

    Attributes
    ----------
    cv_results_, best_estimator_, best_params_, best_score_, best_index_, routes_, comparison_
        As for `GridSearchCV`.

    Examples
    --------
    >>> from scipy.stats import loguniform
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> search = RandomizedSearchCV(Ridge(), {"alpha": loguniform(1e-4, 10)}, n_iter=20, random_state=0)
    >>> search.fit(*load_diabetes(return_X_y=True)).routes_.shape
    (20, 5)
    """

    def _list_candidates(self) -> _Candidates:
        return list(
            model_selection.ParameterSampler(
                self.param_distributions, self.n_iter, random_state=self.random_state
            )
        )
