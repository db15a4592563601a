"""From the `loss` option to a per-row loss and, if it is not a mean of those, a metric."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from heldout.errors import InputError
from heldout.families import Family
from heldout.losses import CLASS_LOSSES, ROW_LOSSES, Loss, get_loss_name, make_cost_loss, resolve_loss
from heldout.messages import format_list
from heldout.metrics import influence
from heldout.metrics.base import InfluenceMetric, Metric, MetricScale
from heldout.numerics import Array

_CLASS_METRICS = ("auc", "average-precision", "f1", "balanced-accuracy")
METRIC_NAMES = (*_CLASS_METRICS, "gini", "rmse")
_COST_PREFIX = "cost:"


def implies_classes(loss: Any) -> bool:
    """Return whether `loss` makes sense only for classes, so that an integer response holds them."""
    if _is_cost_matrix(loss):
        return True
    if isinstance(loss, str) and get_loss_name(loss) in (*CLASS_LOSSES, *_CLASS_METRICS):
        return True
    module = getattr(getattr(_find_scorer(loss), "_score_func", None), "__module__", None)
    return module in ("sklearn.metrics._classification", "sklearn.metrics._ranking")


def resolve_objective(
    loss: Any, family: Family, classes: Sequence[str], labels: Sequence[Any], threshold: float, floor: float
) -> tuple[Loss, Metric | None]:
    """Return the per-row loss and any metric for `loss`. `labels` are the `classes` as the user's values."""
    metric: Metric | None = None
    if _is_cost_matrix(loss):
        return make_cost_loss(_read_costs(loss, classes), threshold), None
    if isinstance(loss, str) and get_loss_name(loss) in METRIC_NAMES:
        metric = _build_metric(get_loss_name(loss), family, threshold)
    elif scorer := _find_scorer(loss):
        from heldout.metrics.scorer import ScorerMetric

        function = getattr(scorer, "_score_func", scorer)
        name = loss if isinstance(loss, str) else getattr(function, "__name__", "score")
        name = name if isinstance(loss, str) else "neg_" * (getattr(scorer, "_sign", 1) < 0) + name
        metric = ScorerMetric(
            name=name,
            title=f"Scorer {name}",
            loss_name="error-rate" if classes else "mse",
            scale=MetricScale(slope=-1),
            uses_classes=bool(classes),
            scorer=scorer,
            # A scorer given by name has pos_label=1, which is the code of our positive class.
            labels=tuple(range(len(classes)) if isinstance(loss, str) else labels),
            threshold=threshold,
        )
    row_loss = resolve_loss(
        metric.loss_name if metric else loss,
        family,
        has_classes=bool(classes),
        threshold=threshold,
        floor=floor,
        other_names=METRIC_NAMES,
    )
    return row_loss, metric


def _build_metric(name: str, family: Family, threshold: float) -> Metric:
    rate = partial(InfluenceMetric, name=name, scale=MetricScale(1, -1), is_rate=True)
    by_rank = partial(rate, uses_ranks=True, loss_name="brier" if family.power is None else "mse")
    by_class = partial(rate, uses_classes=True, loss_name="error-rate")
    is_binomial, metrics = family.name == "binomial", []
    if is_binomial:
        metrics += [
            by_rank(name="auc", title="AUC", function=influence.compute_auc_error),
            by_rank(
                name="average-precision",
                title="Average precision",
                function=influence.compute_average_precision_error,
            ),
        ]
    if family.power is None:
        f1 = partial(influence.compute_f1_error, threshold=threshold)
        balanced = partial(influence.compute_balanced_error, threshold=threshold)
        metrics += [
            by_class(name="f1", title="F1" if is_binomial else "Macro F1", function=f1),
            by_class(name="balanced-accuracy", title="Balanced accuracy", function=balanced),
        ]
    if family.name != "multinomial":
        gini = influence.compute_auc_error if is_binomial else influence.compute_lorenz_area
        metrics += [
            by_rank(name="gini", title="Gini", function=gini, scale=MetricScale(1, -2)),
            InfluenceMetric(
                name="rmse", title="Root mean squared error", loss_name="mse", function=influence.compute_rmse
            ),
        ]
    for metric in metrics:
        if metric.name == name:
            return metric
    names = format_list(metric.name for metric in metrics)
    raise InputError(
        f"loss={name!r} is not defined for the {family.name} family, whose metrics are {names}. "
        "Use one of those, or a scikit-learn scorer such as roc_auc_ovr."
    )


def _find_scorer(loss: Any) -> Any:
    """Return the scikit-learn scorer that `loss` is or names, or None. Our own names take precedence."""
    if not isinstance(loss, str):
        return loss if callable(loss) and not isinstance(loss, Loss) else None
    if get_loss_name(loss).partition(":")[0] in (*ROW_LOSSES, *METRIC_NAMES):
        return None
    from sklearn.metrics import get_scorer, get_scorer_names

    name = get_loss_name(loss).replace("-", "_")
    return get_scorer(name) if name in get_scorer_names() else None


def _is_cost_matrix(loss: Any) -> bool:
    if isinstance(loss, str):
        return loss.startswith(_COST_PREFIX)
    return isinstance(loss, Mapping | list | tuple) or hasattr(loss, "shape")


def _read_costs(loss: Any, classes: Sequence[str]) -> Array:
    """Return the costs by [actual, predicted] class, from text, nested sequences, nested dicts or a DataFrame."""
    if not classes:
        raise InputError("A cost matrix needs a response with classes. Use another loss.")
    try:
        if isinstance(loss, str):
            loss = [row.split(",") for row in loss.removeprefix(_COST_PREFIX).split(";")]
        elif hasattr(loss, "iloc"):
            loss = loss.to_dict("index")
        if isinstance(loss, Mapping):
            rows = {str(key): {str(name): cost for name, cost in row.items()} for key, row in loss.items()}
            loss = [[rows[actual][predicted] for predicted in classes] for actual in classes]
        costs = np.array(loss, dtype=float)
    except (AttributeError, KeyError, TypeError, ValueError):
        costs = np.zeros(0)
    if costs.shape != (len(classes),) * 2 or not np.isfinite(costs).all():
        raise InputError(
            "A cost matrix needs a finite number for each actual class (rows) and predicted class (columns), "
            f"in the order {format_list(classes)}, as in [[0, 1], [5, 0]] or 'cost:0,1;5,0'."
        )
    return costs
