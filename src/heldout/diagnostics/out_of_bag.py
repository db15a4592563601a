"""Out-of-bag error as a function of the number of trees."""

import numpy as np

from heldout.diagnostics.run import ComparisonRun, cache_diagnostic
from heldout.errors import InputError
from heldout.evaluation.setup import EvaluationSetup
from heldout.metrics.base import ScoredRows
from heldout.models.adapters.out_of_bag import BaggedFit
from heldout.models.wrappers.log_response import SmearedFit
from heldout.numerics import Array

MAX_CURVE_POINT_COUNT = 500


def check_has_bagged_model(setup: EvaluationSetup) -> None:
    """Raise InputError unless a model in `setup` provides out-of-bag predictions."""
    if not any(group.model.tags.bagged for group in setup.candidate_groups):
        raise InputError(
            "Out-of-bag error needs a forest, or a bagging estimator that draws samples and stands outside any "
            "pipeline, whose other steps would see every row. Add one, or use cv 10 or loo."
        )


@cache_diagnostic
def compute_out_of_bag_curves(run: ComparisonRun) -> dict[str, tuple[Array, Array]]:
    """Return (tree counts, errors) for each forest, keyed by the label of its largest candidate.

    The curves use the full-data fit, whatever the split. Each error covers the rows that have been out of bag
    so far, so the first few use fewer rows.
    """
    curves, evaluation = {}, run.evaluation
    for group, fit in zip(evaluation.candidate_groups, evaluation.fits, strict=True):
        forest = fit.inner if isinstance(fit, SmearedFit) else fit
        if not isinstance(forest, BaggedFit):
            continue
        dataset = group.dataset
        block = dataset.gather()
        for ensemble in forest.get_ensembles(block):
            max_tree_count, largest_index = max(
                (ensemble_size, candidate) for candidate, ensemble_size in ensemble.sizes.items()
            )
            tree_counts = {
                *range(1, min(max_tree_count, 50)),
                *np.linspace(1, max_tree_count, MAX_CURVE_POINT_COUNT - 50).round().astype(int),
            }
            errors = {}
            for tree_count, means in ensemble.iter_oob_predictions(dataset, block, tree_counts):
                if isinstance(fit, SmearedFit):
                    means = np.exp(means) * fit.exp_residual_sums[largest_index] / fit.total_weight
                if (scored_mask := ~np.isnan(means.reshape(len(block), -1)[:, 0])).any():
                    rows = ScoredRows(block.y, block.weights, means, means, means).take(scored_mask)
                    errors[tree_count] = (
                        metric.compute_error(rows)
                        if (metric := dataset.schema.metric)
                        else np.average(
                            dataset.schema.loss(rows.y, rows.predictions[None])[0], weights=rows.w
                        )
                    )
            curves[group.labels[largest_index]] = (
                np.array(list(errors)),
                dataset.schema.scale.to_value(np.array(list(errors.values()))),
            )
    return curves
