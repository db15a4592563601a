"""The result of `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from heldout.api.report_mixin import ReportMixin
from heldout.data.block import Block
from heldout.data.validation.prepare import PreparedData
from heldout.delivery.predictions import align_to_input, convert_predictions
from heldout.diagnostics.run import ComparisonRun, RankingRun
from heldout.errors import InputError
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.setup import EvaluationSetup
from heldout.messages import format_suggestion
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread
from heldout.results.comparison import Candidate, Ranking
from heldout.typing import FilePath, PredictionKind

if TYPE_CHECKING:
    import pandas as pd

    from heldout.diagnostics.exhibits import Exhibits
    from heldout.report.worked.steps import Steps

MAX_PERMUTATION_COUNT = 100


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RankingResult(Ranking, ReportMixin):
    """A `Ranking` with methods for tables, plots, reports and worked steps."""

    def _get_subject(self) -> RankingRun:
        return RankingRun(self)

    def steps(self) -> "Steps":
        """Work through the calculation of this result, step by step.

        Returns
        -------
        Steps
            It prints as numbered steps, with the result's own numbers in each formula.

        Examples
        --------
        >>> import heldout as ho
        >>> ho.compare_folds({"A": [1, 2, 3], "B": [2, 2, 4]}).steps().steps[0].title
        'The average over folds: A'
        """
        from heldout.report.worked.result_steps import build_steps

        self._check_inputs_unchanged()
        return build_steps(self._get_subject())

    def table(self) -> "pd.DataFrame":
        """Tabulate the candidates' scalar results.

        Returns
        -------
        DataFrame
            One row for each candidate. Optional columns that are entirely missing are omitted.

        Examples
        --------
        >>> import heldout as ho
        >>> ho.compare_folds({"A": [1, 2, 3], "B": [2, 3, 4]}).table()["test_error"].tolist()
        [2.0, 3.0]
        """
        import pandas as pd

        non_scalar_fields = (
            "interval",
            "fold_errors",
            "repeat_errors",
            "also",
            "coefficients",
            "confusion",
            "edf",
            "selection_frequency",
            "setting",
        )
        names = [
            field.name
            for field in fields(Candidate)
            if not field.metadata and field.name not in non_scalar_fields
        ]
        rows = [
            {name: getattr(candidate, name) for name in names}
            | dict(zip(("lower", "upper"), candidate.interval or (None, None), strict=True))
            | {f"test_error[{split}]": error for split, error in candidate.also.items()}
            | {name: value for name, value in candidate.setting.items() if name not in names}
            for candidate in self.candidates
        ]
        leading_columns = [
            "label",
            "train_error",
            "test_error",
            "lower",
            "upper",
            "difference",
            "difference_se",
            "verdict",
        ]
        table = pd.DataFrame(rows)
        return table[
            leading_columns
            + [name for name in table if name not in leading_columns and table[name].notna().any()]
        ]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Comparison(RankingResult):
    """The result of `compare`. Print it for the ranking and the notes; ``result[label]`` is one candidate.

    Attributes
    ----------
    candidates : tuple of Candidate
        One for each model and setting, in the order given.
    best : Candidate or None
        The selected candidate, or None if none has a test error.
    simplest : Candidate or None
        The least flexible candidate on the best's path that is within one standard error of it.
    baseline : Candidate
        The model without predictors.
    reference : Candidate or None
        The candidate that differences and verdicts are against, if it is not `best`.
    selection_bias : float or None
        The expected optimism of the best's test error, from having been selected.
    nested : NestedResult or None
        With ``nested=True``, the test error of the selection itself.
    notes : tuple of str
        What was inferred or dropped, and any reason to doubt the result.
    rows, rows_dropped : int
        The number of rows that were used, and that were not.
    greater_is_better : bool
        Whether `loss` is a score, such as the AUC, so that the best has the highest `test_error`.
    loss, cv, family, level, seed, select_by, positive, threshold
        The options, as they were resolved.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [1, 2, 3, 4, 5, 6], "y": [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]}
    >>> result = ho.compare({"line": "y ~ x"}, table, cv="loo")
    >>> result.table()[["label", "verdict"]].values.tolist()
    [['line', 'best']]
    >>> result.predictions().shape
    (6, 1)
    """

    _setup: EvaluationSetup
    _evaluation: Evaluation
    _test_data: PreparedData  # the table that was scored: the input data or the test set

    def _get_subject(self) -> ComparisonRun:
        return ComparisonRun(self, self._setup, self._evaluation, self._test_data)

    def _check_inputs_unchanged(self) -> None:
        """Raise `InputError` if the caller modified an input that was too large to copy."""
        self._setup.prepared.shared_arrays.check_unchanged()
        if self._test_data is not self._setup.prepared:
            self._test_data.shared_arrays.check_unchanged()

    def exhibits(self) -> "Exhibits":
        """Compute the numbers behind the diagnostic plots, for the best candidate and its rival.

        Returns
        -------
        Exhibits
            Lift, Gini, calibration, ROC, and actual against expected by column, from the held-out predictions.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"zone": ["a", "b"] * 10, "y": [1.0, 3.0, 2.0, 6.0] * 5}
        >>> ho.compare("y ~ zone", table).exhibits().factors["zone"].actual.tolist()
        [1.5, 4.5]
        """
        from heldout.diagnostics.exhibits import compute_exhibits

        self._check_inputs_unchanged()
        return compute_exhibits(self._get_subject())

    def compute_importance(self, label: str | None = None, *, permutations: int = 5) -> "pd.DataFrame":
        """Compute the permutation importance of each original column, on held-out rows.

        The candidate is refitted on each fold, and scored with one column permuted among the fold's held-out
        rows. Leave-one-out and out-of-bag have no rows to permute among, so they give way to 10-fold.

        Parameters
        ----------
        label : str, optional
            The candidate. It defaults to the best.
        permutations : int, default 5
            The number of permutations that are averaged.

        Returns
        -------
        DataFrame
            The columns column, importance, lower and upper, from the most important down. The importance is the
            rise in the test error, or the fall in a score.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"noise": [0, 1, 1, 0] * 10, "x": range(40), "y": range(0, 80, 2)}
        >>> ho.compare("y ~ noise + x", table).compute_importance().column.tolist()
        ['x', 'noise']
        """
        import pandas as pd

        from heldout.diagnostics.importance import compute_importance

        self._check_inputs_unchanged()
        if not isinstance(permutations, Integral) or not 1 <= permutations <= MAX_PERMUTATION_COUNT:
            raise InputError(
                f"permutations must be an integer from 1 to {MAX_PERMUTATION_COUNT}, not {permutations!r}."
            )
        run = self._get_subject()
        scored = {c.label: c for c in self.candidates if c.test_error is not None}
        if label is not None and label not in scored:
            raise InputError(
                f"label={label!r} is not a candidate with a test error. {format_suggestion(str(label), list(scored))}"
            )
        importance = compute_importance(run, run.leaders[0] if label is None else scored[label], permutations)
        lower, upper = importance.bounds.T
        return pd.DataFrame(
            {"column": importance.columns, "importance": importance.values, "lower": lower, "upper": upper}
        )

    def compute_learning_curve(self) -> "pd.DataFrame":
        """Refit the best candidate and its rival on fractions of the training rows, as the plot ``"learning"`` does.

        Returns
        -------
        DataFrame
            The columns label, train_rows (the mean over the folds), test_error, lower and upper. The interval is
            that of the paired difference from the largest size, placed around `test_error`.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"x": range(100), "y": [index + index % 3 for index in range(100)]}
        >>> ho.compare("y ~ x", table).compute_learning_curve().train_rows.tolist()[-1]
        90.0
        """
        import pandas as pd

        from heldout.diagnostics.learning_curve import compute_learning_curve

        self._check_inputs_unchanged()
        curve = compute_learning_curve(self._get_subject())
        return pd.DataFrame(
            {
                "label": np.repeat(curve.labels, len(curve.train_sizes)),
                "train_rows": np.tile(curve.train_sizes, len(curve.labels)),
                "test_error": curve.errors.ravel(),
                "lower": (curve.errors - curve.margins).ravel(),
                "upper": (curve.errors + curve.margins).ravel(),
            }
        )

    def write_predictions(self, path: FilePath, *, keep_columns: str | Sequence[str] = ()) -> None:
        """Write the held-out predictions block by block, with one row for each row of the input or test set.

        Parameters
        ----------
        path : str or path
            A .csv, .tsv or .parquet file, which is replaced atomically.
        keep_columns : str or list of str, optional
            Columns of the input file to copy unchanged, such as identifiers.

        Examples
        --------
        >>> import heldout as ho
        >>> result = ho.compare("cost ~ age", "policies.csv")  # doctest: +SKIP
        >>> result.write_predictions("predictions.csv", keep_columns="policy")  # doctest: +SKIP
        """
        from heldout.api.export import write_predictions

        self._check_inputs_unchanged()
        labels = [candidate.label for candidate in self.candidates]
        names = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
        write_predictions(self._evaluation, labels, self._test_data, path, self._call.inputs, names)

    def predictions(self, kind: PredictionKind = "response") -> "pd.DataFrame":
        """Return the held-out predictions, averaged over repeats.

        Parameters
        ----------
        kind : {"response", "rate", "probability"}, default "response"
            ``"response"`` gives totals in the response's units, or classes.

        Returns
        -------
        DataFrame
            One column for each candidate, and one row for each row of the input or test set. Rows that were
            dropped or never scored are missing.

        Examples
        --------
        >>> import heldout as ho
        >>> ho.compare({"mean": "y ~ 1"}, {"y": [1, 2, 6]}, cv="loo").predictions()["mean"].round(6).tolist()
        [4.0, 3.5, 1.5]
        """
        import pandas as pd

        self._check_inputs_unchanged()
        evaluation = self._evaluation
        row_count = self._test_data.row_counts.total
        schema = self._evaluation.dataset.schema
        candidate_indices = range(len(self.candidates))

        def predict_block(block: Block) -> tuple[Array, Array, Array]:
            exposures = np.ones(len(block)) if block.exposure is None else block.exposure
            predictions = evaluation.predict_held_out(block, candidate_indices, as_classes=kind == "response")
            return block.input_index, exposures, np.moveaxis(predictions, 0, -1)

        with one_blas_thread():
            blocks = list(
                evaluation.dataset.map(
                    predict_block, len(candidate_indices) + evaluation.dataset.layout.numeric_column_count
                )
            )
        input_indices, exposures, values = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
        columns: dict[str, Any] = {}
        for index, candidate in enumerate(self.candidates):
            converted = convert_predictions(
                align_to_input(values[..., index], input_indices, row_count),
                kind,
                schema,
                align_to_input(exposures, input_indices, row_count),
            )
            if converted.ndim == 1:
                columns[candidate.label] = converted
            else:
                columns |= {
                    f"{candidate.label} [{name}]": converted[:, class_index]
                    for class_index, name in enumerate(schema.classes)
                }
        return pd.DataFrame(columns, index=self._test_data.index).infer_objects()
