"""Each candidate's difference from the best or from a reference, and its verdict."""

import numpy as np

from heldout.evaluation.evaluation import Evaluation
from heldout.inference.intervals import compute_t_quantile
from heldout.numerics import Array
from heldout.selection.metrics import FieldValues, is_baseline_biased, to_finite_list


def compute_verdicts(
    evaluation: Evaluation, index: int, role: str, bounds: Array, level: float, critical_value: float | None
) -> FieldValues:
    """Judge every candidate against the one at `index`, whose own verdict is `role`.

    If `critical_value` is None, that candidate was selected for its lowest test error, and each of the others
    has its own critical value, which allows for the selection.
    """
    errors, distribution = evaluation.errors, evaluation.distribution
    differences = errors - errors[index]
    se = distribution.compute_difference_se(np.arange(len(errors)), index)
    # Selection favours the best candidate, so the plain t test of the baseline against it is conservative.
    margins = se * (critical_value or compute_t_quantile(level, distribution.degrees_of_freedom))
    margins += 1e-12 * abs(errors[index])
    is_worse = distribution.flag_worse(index, level) if critical_value is None else differences > margins
    is_better = -differences > margins
    if not distribution.signed:
        # Outlying losses inflate the SE as much as the mean, so twice the other's upper limit also decides.
        is_worse |= (differences > 0) & (errors > 2 * bounds[index, 1])
        is_better |= (differences < 0) & (errors[index] > 2 * bounds[:, 1])
    verdicts = np.where(is_better, "better", np.where(is_worse, "worse", "tied")).tolist()
    if not is_better[-1] and is_baseline_biased(evaluation):
        verdicts[-1] = None
    verdicts[index], se[index] = role, 0
    slope = evaluation.dataset.schema.scale.slope
    return {
        "difference": to_finite_list(slope * differences + 0.0),  # adding zero turns −0 into 0
        "difference_se": to_finite_list(abs(slope) * se),
        "verdict": verdicts,
    }
