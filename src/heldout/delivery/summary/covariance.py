"""The sampling covariance of a linear predictor's coefficients: model-based, Bayesian or cluster-robust."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse import csr_array

from heldout.data.block import Block
from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.delivery.summary.linear_parts import LinearPart, LinearPredictor
from heldout.design.coefficients import get_column_names
from heldout.families import LINKS
from heldout.models.additive.fit import AdditiveFit
from heldout.models.irls.fit import GLMFit
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.normal_equations import CrossProducts
from heldout.models.least_squares.standardization import ColumnScaling
from heldout.models.penalized import PenalizedModel
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import factorize_gram
from heldout.numerics.linalg.matrix import GramBlocks

_MAX_SCORE_CELL_COUNT = 25_000_000  # groups × coefficients in one pass
_MAX_ROBUST_PENALIZED_COUNT = 3_000  # coefficients
_BOOTSTRAP_HINT = "Use bootstrap."


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance rootᵀ·root + diag(`diagonal`) of coefficients on a design."""

    root: Array  # (rank, linear predictors, columns)
    diagonal: Array  # (columns,); nonzero only for the levels of one `re` term
    degrees_of_freedom: float | None  # of the t distribution; None for the normal


def compute_covariance(part: LinearPart) -> tuple[Covariance | None, str]:
    """Return the covariance of the coefficients and a sentence on its method, or None and the reason.

    With H = XᵀWX plus any penalty it is φ·H⁻¹. With groups it is the sandwich H⁻¹·M·H⁻¹, where M is the
    scatter of the groups' scores, plus a penalty's allowance for bias, φ·(H⁻¹ − H⁻¹·XᵀWX·H⁻¹).
    """
    model, dataset, setting_index = part.model, part.dataset, part.setting_index
    fit, fit_index, coefficients, family = part.predictor
    shape = coefficients.values.shape
    estimates = fit.get_estimates(fit_index)
    path = model.path if isinstance(model, PenalizedModel) and model.path.penalties[setting_index] else None
    is_additive, size = isinstance(fit, AdditiveFit), shape[0] * shape[1]
    if estimates.terms is not None or (path and path.l1_ratio):
        return (
            None,
            f"Standard errors would ignore that the terms were selected on these rows. {_BOOTSTRAP_HINT}",
        )
    if (not is_additive and (size > MAX_GRAM_COLUMNS or (dataset.is_wide and path))) or (
        path and shape[0] > 1
    ):
        return None, f"There are no standard errors for a penalized model of this shape. {_BOOTSTRAP_HINT}"
    parameter_count, group_count = estimates.parameter_count or 0, int(dataset.strata.sum()) * dataset.grouped
    residual_count = dataset.row_count * shape[0] - parameter_count
    if residual_count <= 0 and (family.has_dispersion or group_count):
        return None, "There are no standard errors, because the model has as many coefficients as rows."
    is_robust = group_count > 1 and (not is_additive or size <= _MAX_ROBUST_PENALIZED_COUNT)
    diagonal = np.zeros(shape[1])
    if isinstance(fit, AdditiveFit):
        assert fit.inverse_hessian and fit.covariance
        panel, dense_count = fit.inverse_hessian.panel, fit.inverse_hessian.dense_count
        root = factorize_gram(panel[:dense_count], np.arange(dense_count)).directions @ panel.T
        diagonal[dense_count:] = (
            fit.inverse_hessian.diagonal - np.square(root[:, dense_count:]).sum(axis=0)
        ).clip(0)
        dispersion = float(fit.covariance.panel.trace() / panel.trace())
        gram = _compute_information(part)[0] if is_robust else np.zeros(0)
    else:
        gram, pearson_sum = _compute_information(part)
        dispersion, hessian = pearson_sum / residual_count if family.has_dispersion else 1.0, gram
        if path:
            system = CrossProducts.from_dataset(dataset, coefficients.design).full_system
            scaling, scales = ColumnScaling.from_system(system, path.standardize), np.zeros(size)
            scales[scaling.columns] = scaling.scales
            hessian = gram + np.diag(
                path.build_penalty(setting_index, scales, scaling.total_weight).l2_weights
            )
            columns = np.append(np.arange(int(dataset.formula.intercept)), scaling.columns)
        elif isinstance(fit, LeastSquaresFit):
            columns = np.setdiff1d(fit.columns[: fit.column_counts[fit_index]], fit.dropped_columns)
        else:
            assert isinstance(fit, GLMFit)
            columns = np.sort(fit.estimated_indices)
        root = factorize_gram(hessian, columns).directions
    is_penalized = is_additive or path is not None
    if not is_robust:
        method = "Bayesian, given the penalty" if is_penalized else "from the model"
        method += ", with Pearson's dispersion" * family.has_dispersion
        method += ", and ignore the groups, as the model is too wide" * (group_count > 1)
        degrees_of_freedom = float(residual_count) if family.has_dispersion else None
        covariance = Covariance(
            dispersion**0.5 * root.reshape(-1, *shape), dispersion * diagonal, degrees_of_freedom
        )
        return covariance, f"Standard errors are {method}."
    root = np.vstack([root, np.diag(np.sqrt(diagonal))[diagonal > 0]]) if diagonal.any() else root
    scatter, group_count = _compute_score_scatter(part, root)
    if group_count < 2:
        return None, "There are no standard errors, because all rows are in one group."
    scatter *= group_count / (group_count - 1) * (dataset.row_count * shape[0] - 1) / residual_count
    if is_penalized:
        scatter += dispersion * (np.eye(len(root)) - root @ gram @ root.T)
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    root = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T @ root
    covariance = Covariance(root.reshape(-1, *shape), 0 * diagonal, group_count - 1.0)
    return covariance, f"Standard errors are cluster-robust, over {group_count:,} groups."


def compute_standard_errors(part: LinearPart, covariance: Covariance) -> dict[str, float]:
    """Return the standard error of each coefficient in the data's units, by its reported name."""
    root = replace(
        part.predictor.coefficients, values=covariance.root, dealiased_values=None
    ).original_scale_values
    errors = np.sqrt(np.square(root).sum(axis=0) + covariance.diagonal)
    class_names = [f"{name}: " for name in part.dataset.schema.classes[1:]] if len(errors) > 1 else [""]
    return {
        f"{part.prefix}{class_name}{name}": error
        for class_name, class_errors in zip(class_names, errors.tolist(), strict=True)
        for name, error in zip(
            get_column_names(part.predictor.coefficients.design), class_errors, strict=True
        )
    }


def _compute_row_terms(
    predictor: LinearPredictor, block: Block
) -> tuple[Array, dict[tuple[int, int], Array], float]:
    """Return the rows' scores by linear predictor, their Fisher weights by pair of predictors, and Pearson's χ²."""
    family, mu, w = predictor.family, predictor.fit.predict(block)[predictor.index_in_fit], block.weights
    if mu.ndim == 2:
        p, classes = mu.T[1:], np.arange(1, mu.shape[1])
        pairs = combinations_with_replacement(range(len(p)), 2)
        return (
            w * ((block.y == classes[:, None]) - p),
            {(a, b): w * p[a] * ((a == b) - p[b]) for a, b in pairs},
            0.0,
        )
    link, variance = LINKS[family.link], family.variance(mu)
    if family.theta:
        variance = variance * (1 + mu * (1 if block.exposure is None else block.exposure) / family.theta)
    precision = np.where(variance > 0, w / variance, 0)  # a row that is predicted at a limit is uninformative
    slope, residuals = np.where(variance > 0, link.mean_derivative(link.link(mu), mu), 0), block.y - mu
    return (
        (precision * slope * residuals)[None],
        {(0, 0): precision * slope**2},
        float(precision @ residuals**2),
    )


def _compute_information(part: LinearPart) -> tuple[Array, float]:
    """Return XᵀWX over all linear predictors, and Pearson's χ²."""
    dataset = part.dataset
    design = part.predictor.coefficients.design
    eta_count = len(part.predictor.coefficients.values)
    predictor = part.predictor

    def sum_block(block: Block) -> tuple[dict[tuple[int, int], GramBlocks], float]:
        (scores, weights, pearson_sum), x = _compute_row_terms(predictor, block), design.get_matrix(block)
        return {pair: x.compute_cross_products(w, scores[0]) for pair, w in weights.items()}, pearson_sum

    blocks, pearson_sum = dataset.reduce(sum_block, column_count=design.dense_column_count)
    grams = {pair: products.assemble_gram() for pair, products in blocks.items()}
    return np.block(
        [[grams[min(a, b), max(a, b)] for b in range(eta_count)] for a in range(eta_count)]
    ), pearson_sum


def _compute_score_scatter(part: LinearPart, root: Array) -> tuple[Array, int]:
    """Return root·M·rootᵀ for the scatter M of the groups' total scores, and the number of groups with rows."""
    dataset, size = part.dataset, root.shape[1]
    scatter, group_count, step = np.zeros((size, size)), 0, max(_MAX_SCORE_CELL_COUNT // size, 1)
    for start in range(0, total_count := int(dataset.strata.sum()), step):
        totals = np.zeros((min(step, total_count - start), size))
        has_rows = np.zeros(len(totals), bool)
        for groups, sums in dataset.map(
            partial(_sum_scores, part.predictor, range(start, start + step)), size
        ):
            totals[groups - start] += sums
            has_rows[groups - start] = True
        scatter += totals.T @ totals
        group_count += int(has_rows.sum())
    return root @ scatter @ root.T, group_count


def _sum_scores(predictor: LinearPredictor, group_range: range, block: Block) -> tuple[Array, Array]:
    """Return the groups of `block` that lie in `group_range`, and the total score of each."""
    block = block.take((block.unit_index >= group_range.start) & (block.unit_index < group_range.stop))
    groups, codes = np.unique(block.unit_index, return_inverse=True)
    if not len(block):
        return groups, np.zeros((0, predictor.coefficients.values.size))
    x, row_indices = predictor.coefficients.design.get_matrix(block).to_array(), np.arange(len(block))
    with np.errstate(all="ignore"):
        scores = _compute_row_terms(predictor, block)[0]
    return groups, np.hstack([csr_array((score, (codes, row_indices))) @ x for score in scores])
