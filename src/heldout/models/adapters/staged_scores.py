"""Predictions of several stages of one LightGBM fit, from one traversal of each tree.

LightGBM predicts slowly enough that traversing the first trees again for each stage would rival the fit.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from heldout.models.adapters.pipelines import group_by
from heldout.models.adapters.stages import get_class_key
from heldout.numerics import Array


def _get_inverse_link(estimator: Any) -> Callable[[Array], Array] | None:
    from scipy.special import expit, softmax

    if get_class_key(estimator) not in (("lightgbm", "LGBMRegressor"), ("lightgbm", "LGBMClassifier")):
        return None
    inverse_links: dict[str, Callable[[Array], Array]] = {
        "binary": expit,
        "multiclass": lambda scores: softmax(scores, axis=1),
        **dict.fromkeys(("regression", "regression_l1", "huber", "quantile"), np.copy),
        **dict.fromkeys(("poisson", "gamma", "tweedie"), np.exp),
    }
    return inverse_links.get(estimator.objective_) if isinstance(estimator.objective_, str) else None


@dataclass(frozen=True, eq=False)
class _RecordedBooster:
    """Stands in for a `Booster` whose raw scores on one input are known."""

    booster: Any
    raw_scores: Array
    inverse_link: Callable[[Array], Array]

    def predict(self, X: Any, *, raw_score: bool = False, **_: Any) -> Array:
        return self.raw_scores.copy() if raw_score else self.inverse_link(self.raw_scores)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.booster, name)


def bind_stages(estimators: Mapping[int, Any], X: Any) -> dict[int, Any]:
    """Return `estimators`, with the stages of one LightGBM fit replaced by copies that can predict only `X`."""
    bound = dict(estimators)
    boosted = (index for index, estimator in estimators.items() if _get_inverse_link(estimator))
    # Stages are shallow copies of one fit, so they share its record of evaluations.
    for group in group_by(boosted, lambda index: id(estimators[index].evals_result_)):
        sizes = {index: estimators[index].booster_.current_iteration() for index in group}
        previous_size, raw_scores = 0, np.zeros(())
        for index in sorted(group, key=sizes.__getitem__) if len(group) > 1 else ():
            estimator, added_count = estimators[index], sizes[index] - previous_size
            if added_count:
                options = {"start_iteration": previous_size, "num_iteration": added_count}
                raw_scores = raw_scores + estimator.predict(X, raw_score=True, **options)
            inverse_link, previous_size, bound[index] = (
                _get_inverse_link(estimator),
                sizes[index],
                copy(estimator),
            )
            assert inverse_link
            bound[index]._Booster = _RecordedBooster(estimator.booster_, raw_scores, inverse_link)
    return bound
