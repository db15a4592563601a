"""A fitted model that predicts without the comparison or the training rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from heldout import __version__
from heldout.data.block import EXPOSURE, Block
from heldout.data.dataset import Schema
from heldout.data.encoder import Encoder
from heldout.data.validation.column_spec import ReadResult
from heldout.data.validation.extrapolation import Ranges, describe_distant_rows
from heldout.delivery.predictions import align_to_input, convert_predictions, read_exposure
from heldout.delivery.summary import tables
from heldout.delivery.summary.records import ModelSummary
from heldout.errors import InputError
from heldout.io.plain_text import format_grid, wrap_paragraph
from heldout.io.table import Table
from heldout.messages import escape_controls, format_count, format_list
from heldout.models.base import Fit
from heldout.models.forms.composite import Form
from heldout.models.wrappers.imputation import fill_missing
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks
from heldout.parallel import map_tasks
from heldout.parallel.limits import one_blas_thread
from heldout.typing import ColumnLike, FilePath, PredictionKind, TableLike

_MAX_WORKING_COLUMN_COUNT = 32  # a form evaluates one term at a time, so a wide one needs no shorter blocks


@dataclass(frozen=True, eq=False)
class OpaqueFit:
    """One candidate of a fit that has no stored form, such as an estimator's."""

    fit: Fit
    setting_index: int

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # a fit may hold a user's function

        return _load_opaque_fit, (cloudpickle.dumps(self.fit), self.setting_index)


def _load_opaque_fit(payload: bytes, setting_index: int) -> OpaqueFit:
    import cloudpickle

    return OpaqueFit(cloudpickle.loads(payload), setting_index)


class TablePredictions(NamedTuple):
    """The prediction for each row of a table, and the usable rows as they were read."""

    values: Array
    read_result: ReadResult
    block: Block
    exposure: Array | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedModel:
    """One model, fitted on all rows. It comes from `fit_model`, `Candidate.fitted_model` or `load_model`.

    It can be pickled, and prints a summary. It holds no training rows, unless its method predicts from them,
    as nearest neighbors do.

    Attributes
    ----------
    label : str
        The model's label in the comparison, or its kind and formula.
    response : str
        The column or expression that it predicts.
    row_count : int
        The number of training rows.
    columns : list of str
        The columns that a table needs for its rates or probabilities to be predicted.
    notes : tuple of str
        What was inferred or dropped in the training table, and the warnings of the fit.

    Examples
    --------
    >>> import heldout as ho
    >>> model = ho.fit_model("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]})
    >>> model.columns, model.predict({"x": [4]}).round(6)
    (['x'], array([9.]))
    """

    label: str
    response: str
    row_count: int
    schema: Schema
    encoder: Encoder  # of the formula's inputs, and of the exposure if that was a column
    form: Form | OpaqueFit
    has_exposure: bool
    ranges: Ranges = field(default_factory=dict)  # of the numeric inputs in the training rows
    fill_values: Mapping[str, float] = field(default_factory=dict)  # by key, under missing="impute"
    notes: tuple[str, ...] = ()
    summary: ModelSummary = field(default_factory=ModelSummary)

    @property
    def columns(self) -> list[str]:
        inputs = self.encoder.column_spec.inputs
        return list(dict.fromkeys(name for key in inputs if key != EXPOSURE for name in inputs[key].names))

    @property
    def exposure_column(self) -> str | None:
        column_spec = self.encoder.column_spec
        return column_spec.get_label(EXPOSURE) if EXPOSURE in column_spec.inputs else None

    def predict(
        self,
        data: TableLike,
        kind: PredictionKind = "response",
        *,
        exposure: ColumnLike | float | None = None,
    ) -> Array:
        """Predict new rows, with a warning for unseen levels and for values far outside the training range.

        Parameters
        ----------
        data : path, data frame, dict of columns or array
            The rows to predict. Text is read by the training table's conventions.
        kind : {"response", "rate", "probability"}, default "response"
            ``"response"`` gives totals in the response's units, or classes.
        exposure : str, float or array, optional
            Replaces the exposure column of the training table.

        Returns
        -------
        ndarray
            One prediction for each row; NaN or None where a predictor is missing and not imputed. The
            probabilities of more than two classes have a column for each.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"claims": [1, 3], "years": [1, 1]}
        >>> model = ho.fit_model("claims ~ 1", table, family="poisson", exposure="years")
        >>> model.predict({"years": [0.5, 2]}).round(6)
        array([1., 4.])
        """
        encoder, table = self.encoder, self.encoder.open_table(data)
        if isinstance(data, np.ndarray) and encoder.array_column_count not in (None, len(table.names)):
            raise InputError(
                f"X has {len(table.names)} columns, but the model was fitted on {encoder.array_column_count}."
            )
        values, read_result, block, _ = self.predict_table(table, kind, exposure)
        messages = encoder.describe_unseen_levels(read_result)
        for message in messages + describe_distant_rows(encoder.column_spec, self.schema, self.ranges, block):
            warnings.warn(escape_controls(message), stacklevel=2)
        has_typed_classes = values.dtype == object and not isinstance(self.schema.class_values[0], str)
        return np.array(values.tolist()) if has_typed_classes and len(block) == len(values) else values

    def get_coefficients(self) -> pd.DataFrame:
        """Return the coefficients with their standard errors, as R's ``summary.glm`` gives them.

        The errors are cluster-robust if the model was fitted with `groups`, and Bayesian for ridge, smooths and
        ``re`` terms. A lasso or a model that selects its terms has none: use `bootstrap`.

        Returns
        -------
        DataFrame
            Indexed by name, with the columns estimate, se, lower, upper and p_value. The interval is Wald's, at
            the fit's `level`. ``attrs["note"]`` states the method, or why the errors are missing.

        Examples
        --------
        >>> import heldout as ho
        >>> model = ho.fit_model("claims ~ 1", {"claims": [1, 3]}, family="poisson")
        >>> model.get_coefficients().loc["Intercept", ["estimate", "se"]].round(4).tolist()
        [0.6931, 0.5]
        """
        return tables.build_coefficient_frame(self.summary)

    def get_relativities(self, base_levels: Mapping[str, object] | None = None) -> pd.DataFrame:
        """Return the factor by which each level of each term multiplies the base rate, for a log link.

        Parameters
        ----------
        base_levels : mapping, optional
            The level or value of each column whose relativity is 1. By default it has the most exposure.

        Returns
        -------
        DataFrame
            The columns term, level, relativity, lower and upper, and the level's exposure, actual and expected
            totals in the training rows. ``attrs["base_rate"]`` is the rate at the base levels.

        Examples
        --------
        >>> import heldout as ho
        >>> table = {"zone": ["a", "b", "b"], "claims": [1, 3, 5]}
        >>> model = ho.fit_model("claims ~ zone", table, family="poisson")
        >>> model.get_relativities().relativity.round(6).tolist()
        [0.25, 1.0]
        """
        self._check_rating()
        return tables.build_relativity_frame(self.summary, base_levels)

    def write_rating_table(self, path: FilePath, base_levels: Mapping[str, object] | None = None) -> None:
        """Write the base rate and each term's relativities, whose product is the predicted rate.

        Parameters
        ----------
        path : str or path
            An .xlsx file, which gets a sheet for each term, or a .csv file. It is replaced atomically.
        base_levels : mapping, optional
            As in `get_relativities`.

        Returns
        -------
        None

        Examples
        --------
        >>> import heldout as ho, tempfile
        >>> model = ho.fit_model("claims ~ zone", {"zone": ["a", "b"], "claims": [1, 3]}, family="poisson")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.write_rating_table(f"{directory}/tariff.xlsx")
        """
        from heldout.delivery.summary.rating_table import write_rating_table

        self._check_rating()
        unit = f" per unit of {self.exposure_column or 'exposure'}" * self.has_exposure
        facts = {"Rate of": self.response + unit, "Model": self.label, "Training rows": f"{self.row_count:,}"}
        write_rating_table(path, self.summary, base_levels, facts)

    def _check_rating(self) -> None:
        if self.summary.rating is None:  # the caller may not know which candidate was the best
            raise InputError(f"The model {self.label!r} has no relativities. {self.summary.rating_note}")

    def predict_table(self, table: Table, kind: str, exposure: Any, first_row: int = 0) -> TablePredictions:
        """Predict an opened `table`, whose first row has the input index `first_row`, without warnings."""
        exposure = self.resolve_exposure(table, kind, exposure)
        keys = self.encoder.column_spec.inputs.keys() - {EXPOSURE}
        read_result, block = self.encoder.read(table, keys, first_row)
        class_count = len(self.schema.classes)
        values = np.zeros((0, class_count) if class_count > 2 else 0)
        if len(block):
            slices = split_into_blocks(len(block), min(len(keys), _MAX_WORKING_COLUMN_COUNT))
            with one_blas_thread():
                values = np.concatenate(
                    list(map_tasks(lambda rows: self._predict_block(block.take(rows), kind), slices))
                )
        if len(block) < table.row_count:
            values = align_to_input(values, block.input_index - first_row, table.row_count)
        exposures = None if exposure is None else read_exposure(table, exposure)
        return TablePredictions(
            convert_predictions(values, kind, self.schema, exposures), read_result, block, exposures
        )

    def resolve_exposure(self, table: Table, kind: str, exposure: Any) -> Any:
        """Return the column name or the values by which to multiply the rates, or None if they stay rates."""
        if exposure is not None and not self.has_exposure:
            raise InputError(
                "This model was fitted without an exposure, so it cannot use one. Leave it out: an offset's "
                "columns come from the new rows."
            )
        if not self.has_exposure or kind != "response":
            return None
        advice = 'Totals need each new row\'s exposure. Pass exposure=, or ask for kind="rate".'
        if exposure is not None:
            return table.resolve_name(exposure) if isinstance(exposure, str) else exposure
        if self.exposure_column is None:
            raise InputError(advice)
        try:
            return table.resolve_name(self.exposure_column)
        except InputError as error:
            raise InputError(f"{error} {advice}") from error

    def _predict_block(self, block: Block, kind: str) -> Array:
        block = fill_missing(self.fill_values, block)
        if isinstance(self.form, OpaqueFit):
            fit = self.form.fit
            predict = fit.outputs.get("classes", fit.predict) if kind == "response" else fit.predict
            return predict(block)[self.form.setting_index]
        values = self.form.evaluate(block)
        return values.T if len(values) > 1 else values[0]

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as a JSON-serializable dict. `save_model` writes the model itself."""
        return {
            "label": self.label,
            "response": self.response,
            "family": self.schema.family.name,
            "rows": self.row_count,
            "columns": self.columns,
            "exposure": self.exposure_column,
            "coefficients": tables.serialize_coefficients(self.summary),
            "notes": [*filter(None, [self.summary.se_note]), *self.notes],
            "version": __version__,
        }

    def __repr__(self) -> str:
        wrap_line = partial(wrap_paragraph, indent="  ")
        facts = [f"{self.schema.family.name} family", format_count(self.row_count, "row")]
        if self.has_exposure:
            facts.append(f"exposure {self.exposure_column or 'given as values'}")
        lines = [
            self.label,
            f"Predicts {self.response}: {', '.join(facts)}",
            f"Columns: {format_list(self.columns, max_items=20) or 'none'}",
        ]
        notes = [self.summary.se_note, *(f"Note: {note}" for note in self.notes)]
        blocks = [
            "\n".join(map(wrap_line, lines)),
            format_grid(tables.format_coefficients(self.summary)) if self.summary.coefficients else "",
            "\n".join(map(wrap_line, filter(None, notes))),
        ]
        return "\n\n".join(filter(None, blocks))
