"""Worked steps that need the rows: one candidate's fit, residuals and held-out losses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.design.coefficients import get_column_names
from heldout.design.design import Design
from heldout.design.knots import get_knot_variables
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.setup import CandidateGroup
from heldout.losses import predict_class
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.leverage import LeverageComplement
from heldout.models.least_squares.normal_equations import CrossProducts
from heldout.models.least_squares.solver import is_least_squares
from heldout.models.wrappers.log_response import SmearedFit
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread
from heldout.report.worked.steps import (
    MAX_DISPLAYED_TERMS,
    Equations,
    Step,
    StepElement,
    StepTable,
    build_truncated_table,
    format_number,
    format_operand,
    format_sum,
)
from heldout.results.comparison import Candidate
from heldout.splits import LeaveOneOut

_MAX_MATRIX_COLUMN_COUNT = 4
_ZERO_TOLERANCE = 1e-13  # relative to the largest magnitude; smaller values print as zero


@dataclass(frozen=True, eq=False)
class FitStepBuilder:
    """Build the worked steps of one candidate."""

    evaluation: Evaluation
    index: int  # of the candidate in `evaluation`
    record: Candidate
    measure: str

    def build_steps(self) -> list[Step]:
        with one_blas_thread(), np.errstate(all="ignore"):
            return list(self._generate_steps())

    def _generate_steps(self) -> Iterator[Step]:
        if self.head.exposure is not None:
            yield Step(
                "Rates",
                ["Below, y is the response per unit of exposure, and w holds the exposure."],
            )
        if is_least_squares(self.candidate_group.model, self.candidate_group.dataset):
            yield Step(
                "Least squares",
                [
                    *self._explain_simple_regression(),
                    *self._explain_normal_equations(),
                    self._format_equation(),
                ],
            )
        elif coefficients := self.record.coefficients:
            rows = [[name, format_number(value)] for name, value in coefficients.items()]
            yield Step("The fit on all rows", [build_truncated_table(["term", "coefficient"], rows)])
        if isinstance(
            fit := self.evaluation.fits[self.evaluation.candidate_indices[self.index][0]], SmearedFit
        ):
            yield self._explain_smearing(fit)
        if self.record.excess_factor is not None:
            equation = f"Σy / Σmin(y, limit) = {format_number(self.record.excess_factor)}"
            text = "The fit is to the capped response. Each prediction is multiplied by this factor."
            yield Step("The excess above the limit", [text, Equations([equation])])
        if (
            self.record.rss is not None
            and self.candidate_group.dataset.schema.loss.name == "mse"
            and not self.evaluation.by_loss
        ):
            yield self._explain_residuals()
        if self._uses_leverage_formula:
            yield self._explain_leverages()
        elif not self.record.fold_errors or len(self.record.fold_errors) == 1:
            yield self._explain_held_out_losses()

    @property
    def candidate_group(self) -> CandidateGroup:
        return self.evaluation.candidate_groups[self.evaluation.candidate_indices[self.index][0]]

    @cached_property
    def head(self) -> Block:
        """The first training rows."""
        return next(self.candidate_group.dataset.map(_take_head))

    @cached_property
    def fitted_values(self) -> Array:
        group_index, setting_index = self.evaluation.candidate_indices[self.index]
        return self.evaluation.fits[group_index].predict(self.head)[setting_index]

    @property
    def weight_symbol(self) -> str:
        """The symbol for the weight in a sum, or an empty string if unweighted."""
        return "" if self.head.w is None else "w"

    @property
    def count_symbol(self) -> str:
        return "Σw" if self.weight_symbol else "n"

    def _explain_simple_regression(self) -> list[StepElement]:
        """Derive the slope and intercept from Sxx and Sxy, if the model is a simple linear regression."""
        dataset, coefficients = self.candidate_group.dataset, list((self.record.coefficients or {}).values())
        keys, formula = dataset.layout.plain_keys, dataset.formula
        if (
            dataset.layout.column_count != 2
            or not keys
            or not formula.intercept
            or formula.offsets
            or None in coefficients
        ):
            return []

        def stack_xy(block: Block) -> Array:
            return np.array([block[keys[0]], block.y])

        means = dataset.reduce(lambda block: stack_xy(block) @ block.weights) / dataset.total_weight
        sxx, sxy = dataset.reduce(
            lambda block: (d := stack_xy(block) - means[:, None]) @ (d[0] * block.weights)
        )
        (x, y), (intercept, slope), w = means, coefficients, self.weight_symbol
        lines = [
            f"x̄ = Σ{w}x / {self.count_symbol} = {format_number(x)}, "
            f"ȳ = Σ{w}y / {self.count_symbol} = {format_number(y)}",
            f"Sxx = Σ{w}(x − x̄)² = {format_number(sxx)}, Sxy = Σ{w}(x − x̄)(y − ȳ) = {format_number(sxy)}",
            f"slope = Sxy / Sxx = {format_number(sxy)} / {format_number(sxx)} = {format_number(slope)}",
            f"intercept = ȳ − slope × x̄ = {format_number(y)} − {format_operand(slope)} × {format_operand(x)} "
            f"= {format_number(intercept)}",
        ]
        return [Equations(lines)]

    def _explain_normal_equations(self) -> list[StepElement]:
        """Show XᵀX, Xᵀy, the inverse and β, if the system is small and well conditioned."""
        dataset = self.candidate_group.dataset
        coefficients = self.record.coefficients or {}
        w = self.weight_symbol.upper()
        y = "(y − offset)" if dataset.formula.offsets else "y"
        introduction = f"In matrix form, β = (Xᵀ{w}X)⁻¹ Xᵀ{w}{y}, where X has a column for each coefficient."
        if None in coefficients.values():
            return [
                introduction,
                "A column that the others explain has no coefficient, and is left out of X.",
            ]
        if not 0 < len(coefficients) <= _MAX_MATRIX_COLUMN_COUNT:
            return [introduction]
        design = replace(Design.learn(dataset, raw=True), shift=None)
        system, names = CrossProducts.from_dataset(dataset, design).full_system, get_column_names(design)
        column_indices = [names.index(name) for name in coefficients]
        gram = system.gram[np.ix_(column_indices, column_indices)]
        target = (system.target + system.center * system.gram[0])[column_indices]
        scale = np.outer(*[gram.diagonal() ** -0.5] * 2)
        if not np.linalg.cond(gram * scale) < 1e9:
            return [
                introduction,
                "These columns are too nearly collinear for the inverse to be written out usefully.",
            ]

        def build_augmented_grid(
            title: str, matrix: Array, heading: str, vector: list[float | None]
        ) -> StepTable:
            rows = zip(coefficients, matrix.tolist(), vector, strict=True)
            cells = [[name, *map(format_number, row), "|", format_number(value)] for name, row, value in rows]
            return StepTable([[title, *[""] * len(column_indices), "|", heading], *cells])

        return [
            introduction,
            build_augmented_grid(f"Xᵀ{w}X", gram, f"Xᵀ{w}y", target.tolist()),
            build_augmented_grid(
                f"(Xᵀ{w}X)⁻¹",
                _zero_small_values(np.linalg.inv(gram * scale)) * scale,
                "β",
                [*coefficients.values()],
            ),
        ]

    def _format_equation(self) -> StepElement:
        """Format the fitted equation, or a coefficient table if there are too many terms."""
        coefficients = {
            name: value for name, value in (self.record.coefficients or {}).items() if value is not None
        }
        if len(coefficients) > MAX_DISPLAYED_TERMS:
            return build_truncated_table(
                ["term", "β"], [[name, format_number(value)] for name, value in coefficients.items()]
            )
        terms = [
            f"{'−' if value < 0 else '+'} {format_number(abs(value))}"
            + (
                ""
                if name == "Intercept"
                else name
                if len(name) == 1 and "e" not in format_number(value)
                else f" {name}"
            )
            for name, value in coefficients.items()
        ]
        terms += [f"+ {offset.label}" for offset in self.candidate_group.dataset.formula.offsets]
        text = " ".join(terms) or "0"
        return Equations([f"ŷ = {text[2:] if text[0] == '+' else text.replace('− ', '−', 1)}"])

    def _explain_smearing(self, fit: SmearedFit) -> Step:
        """Show the retransformation from the log scale with Duan's smearing factor."""
        head = self.head
        w = self.weight_symbol
        setting_index = self.evaluation.candidate_indices[self.index][1]
        row_count = self.candidate_group.dataset.row_count
        log_y, log_fit = np.log(head.y), fit.inner.predict(head)[setting_index]
        log_residuals = _zero_small_values(log_y - log_fit, log_y)
        terms = head.weights * np.exp(log_residuals)
        smear = format_number(fit.exp_residual_sums[setting_index] / fit.total_weight)
        columns = {
            "log y": log_y,
            "fitted m": log_fit,
            "r = log y − m": log_residuals,
            f"{w} exp(r)".strip(): terms,
        }
        sum_expression = f"({format_sum(terms.tolist(), row_count)}) / {format_number(fit.total_weight)}"
        first_row_text = (
            f"{smear} × exp({format_number(log_fit[0])}) = {smear} × {format_number(np.exp(log_fit[0]))} "
            f"= {format_number(self.fitted_values[0])}"
        )
        lines = [
            f"S = Σ{w} exp(r) / {self.count_symbol} = {sum_expression} = {smear}",
            f"for row {head.input_index[0] + 1}, ŷ = S × exp(m) = {first_row_text}",
        ]
        return Step(
            "Back from the log scale",
            [
                "The fit gives m, an estimate of the mean of log y. As exp(m) falls short of the mean of y, it is "
                "multiplied by Duan's smearing factor S. Each held-out fit has its own S, from its training rows.",
                _build_row_table(head, columns, row_count),
                Equations(lines),
            ],
        )

    def _explain_residuals(self) -> Step:
        """Show the residuals, RSS, TSS, R² and training MSE."""
        head, record, training, w = self.head, self.record, self.evaluation.training, self.weight_symbol
        residuals = _zero_small_values(head.y - self.fitted_values, head.y)
        squares = head.weights * residuals**2
        columns = {
            "y": head.y,
            "fitted ŷ": _zero_small_values(self.fitted_values),
            "e = y − ŷ": residuals,
            f"{w}e²": squares,
        }
        is_exact_fit = (record.rss or 0) <= _ZERO_TOLERANCE**2 * training.tss
        rss, error = (
            ("0", "0") if is_exact_fit else map(format_number, (record.rss, training.errors[self.index]))
        )
        tss, weight, r2 = map(
            format_number, (training.tss, training.weight, record.train_r2 and round(record.train_r2, 12))
        )
        lines = [
            f"RSS = Σ{w}e² = {format_sum(squares.tolist(), self.candidate_group.dataset.row_count)} = {rss}",
            f"TSS = Σ{w}(y − ȳ)² = {tss}",
            f"R² = 1 − RSS / TSS = 1 − {rss} / {tss} = {r2}",
            f"training MSE = RSS / {self.count_symbol} = {rss} / {weight} = {error}",
        ]
        parts: list[StepElement] = [
            _build_row_table(head, columns, self.candidate_group.dataset.row_count),
            Equations(lines),
        ]
        if self.evaluation.uses_validation_sets:
            parts.append(
                "That is the fit on all rows. The training error in the result, "
                f"{format_number(record.train_error)}, is from fitting without the validation set."
            )
        return Step("Fitted values and residuals", parts)

    @property
    def _uses_leverage_formula(self) -> bool:
        """Whether the leave-one-out residual is e / (1 − h), which fails with learned knots or groups."""
        dataset = self.candidate_group.dataset
        is_fixed_linear = (
            is_least_squares(self.candidate_group.model, self.candidate_group.dataset)
            and not dataset.grouped
            and not get_knot_variables(dataset.formula)
        )
        return (
            is_fixed_linear
            and isinstance(self.evaluation.split, LeaveOneOut)
            and (dataset.schema.metric or dataset.schema.loss).name == "mse"
        )

    def _explain_leverages(self) -> Step:
        """Show the leave-one-out error computed from the leverages."""
        dataset, head, w = self.candidate_group.dataset, self.head, self.weight_symbol
        system = CrossProducts.compute_stable(dataset, Design.learn(dataset)).full_system
        leverage_complement = LeverageComplement(LeastSquaresFit.solve(system), system.factor)(head)[
            self.evaluation.candidate_indices[self.index][1]
        ]
        loo_residuals = _zero_small_values(
            head.y - self.evaluation.predict_held_out(head, [self.index])[0], head.y
        )
        columns = {
            "e": _zero_small_values(head.y - self.fitted_values, head.y),
            "leverage h": 1 - leverage_complement,
            "e / (1 − h)": loo_residuals,
        }
        columns[f"{w} × squared" if w else "squared"] = squares = head.weights * loo_residuals**2
        parts: list[StepElement] = [
            f"A row's leverage is h = {w}xᵀ(Xᵀ{w.upper()}X)⁻¹x. Fitted without that row, the model "
            "misses it by e / (1 − h), so one fit gives every held-out error.",
            _build_row_table(head, columns, dataset.row_count),
            Equations([f"LOOCV = Σ{w}(e / (1 − h))² / {self.count_symbol} = {self._format_mean(squares)}"]),
        ]
        if (leverage_complement < 1e-9).any():
            parts.append("Where h is 1 the formula gives 0/0, so the error comes from a fit without the row.")
        return Step("Leaving one out", parts)

    def _explain_held_out_losses(self) -> Step:
        """Show the first held-out predictions and their losses."""
        evaluation, schema, w = self.evaluation, self.evaluation.dataset.schema, self.weight_symbol
        repeat = evaluation.repeats[0]
        blocks = evaluation.dataset.map(
            lambda block: _take_head(
                block if (mask := repeat.get_scored_mask(block)) is None else block.take(mask)
            )
        )
        block = next(block for block in blocks if len(block))
        predictions = evaluation.predict_held_out(block, [self.index])
        classes = evaluation.predict_held_out(block, [self.index], as_classes=True)
        losses = block.weights * schema.loss(block.y, classes if schema.loss.uses_classes else predictions)[0]
        class_names = np.array(schema.classes)
        columns = {"y": class_names[block.y.astype(np.intp)] if schema.classes else block.y}
        if len(class_names) > 2:
            columns["held-out class"] = class_names[predict_class(classes[0], None)]
        else:
            columns[f"held-out P({class_names[1]})" if schema.classes else "held-out ŷ"] = predictions[0]
        if schema.metric:
            text = (
                "Each row is predicted by a fit that did not see it. The metric is not a mean over the rows."
            )
            equation = Equations([f"{self.measure} = {format_number(self.record.test_error)}"])
            table = _build_row_table(block, columns, evaluation.scores.row_count)
            return Step("Held-out predictions", [text, table, equation])
        columns[f"{w} × loss" if w else "loss"] = losses
        return Step(
            "Held-out losses",
            [
                f"Each row is predicted by a fit that did not see it. The measure is: {self.measure}.",
                _build_row_table(block, columns, evaluation.scores.row_count),
                Equations(
                    [f"test error = Σ{w and ' w ×'} loss / {self.count_symbol} = {self._format_mean(losses)}"]
                ),
            ],
        )

    def _format_mean(self, terms: Array) -> str:
        error, weight = self.record.test_error or 0.0, self.evaluation.moments.weight
        sum_expression = (
            f"({format_sum(terms.tolist(), self.evaluation.scores.row_count)}) / {format_number(weight)}"
        )
        return f"{sum_expression} = {format_number(error * weight)} / {format_number(weight)} = {format_number(error)}"


def _take_head(block: Block) -> Block:
    return block.take(np.arange(min(len(block), MAX_DISPLAYED_TERMS)))


def _zero_small_values(values: Array, reference: Array | None = None) -> Array:
    """Zero the `values` that are rounding error relative to `reference` (by default, `values`)."""
    scale = np.abs(values if reference is None else reference).max()
    return np.where(np.abs(values) < _ZERO_TOLERANCE * scale, 0.0, values)


def _build_row_table(block: Block, columns: dict[str, Array], row_count: int) -> StepTable:
    """Tabulate `columns` for `block`, the first of `row_count` rows, with row numbers and weights."""
    columns = ({} if block.w is None else {"w": block.w}) | columns
    cells = zip(
        (block.input_index + 1).tolist(), *(column.tolist() for column in columns.values()), strict=True
    )
    texts = [[cell if isinstance(cell, str) else format_number(cell) for cell in row] for row in cells]
    return build_truncated_table(["row", *columns], texts, row_count)
