"""The link from a candidate to its fit on all rows, from which its `FittedModel` is built on first use."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import EXPOSURE, RESPONSE
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.data.validation.extrapolation import Ranges, compute_ranges
from heldout.data.validation.prepare import PreparedData
from heldout.delivery.fitted_model import FittedModel, OpaqueFit
from heldout.losses import resolve_loss
from heldout.messages import format_warnings
from heldout.models.base import Fit, Model
from heldout.models.forms.composite import Form
from heldout.models.wrappers.imputation import ImputedFit, fill_missing
from heldout.models.wrappers.tuned_threshold import ThresholdFit
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread

_CHECKED_ROW_COUNT = 64
_EXPORT_TOLERANCE = 1e-6  # relative to the largest prediction


@dataclass(frozen=True, eq=False)
class CandidateFit:
    """The candidate at `setting_index` of `fit`, which is `model` fitted on `dataset`."""

    label: str
    model: Model
    dataset: Dataset
    fit: Fit
    setting_index: int
    prepared: PreparedData
    level: float = 0.95  # of the summary's intervals

    def predict(self, data: Any, kind: Any, exposure: Any) -> Array:
        if isinstance(self._predictor.form, OpaqueFit):
            self.prepared.shared_arrays.check_unchanged()  # it may hold the training rows themselves
        return self._predictor.predict(data, kind, exposure=exposure)

    @cached_property
    def fitted_model(self) -> FittedModel:
        """The model with all that needs a pass over the training rows, detached from them."""
        from heldout.delivery.summary.linear_parts import FitSource
        from heldout.delivery.summary.summarize import summarize_fit

        source = FitSource(self.model, self.dataset, self.fit, self.setting_index)
        predictor, shared_arrays = self._predictor, self.prepared.shared_arrays
        shared_arrays.check_unchanged()
        is_shared = isinstance(predictor.form, OpaqueFit) and shared_arrays.checksummed
        return replace(
            predictor,
            encoder=predictor.encoder.drop_layout_options(),
            form=deepcopy(predictor.form) if is_shared else predictor.form,
            ranges=self._compute_ranges(),
            notes=(*self._select_table_notes(), *format_warnings(self.fit.warnings)),
            summary=summarize_fit(source, self.prepared, self.level),
        )

    def get_estimator(self) -> Any:
        """Return the fitted scikit-learn estimator, or None unless its predictions are the candidate's."""
        from heldout.models.adapters.estimator_fit import EstimatorFit

        if not isinstance(self.fit, EstimatorFit) or self.dataset.formula.offsets:
            return None
        return self.fit.estimators[self.setting_index].estimator

    @cached_property
    def _predictor(self) -> FittedModel:
        """The model with only what it needs to predict, for which a streamed table is not read again."""
        dataset, schema, encoder = self.dataset, self.dataset.schema, self.prepared.encoder
        response = encoder.column_spec.get_label(RESPONSE)
        encoder = encoder.select_keys({*dataset.formula.inputs, EXPOSURE}, self.model.tags.accepts_missing)
        # A user's loss may not be picklable.
        default_loss = resolve_loss(None, schema.family, has_classes=bool(schema.classes))
        fit = self.fit.inner if isinstance(self.fit, ThresholdFit) else self.fit
        fill_values = fit.fill_values if isinstance(fit, ImputedFit) else {}
        if isinstance(self.fit, ThresholdFit) and "scores" not in fit.outputs:
            schema = replace(schema, threshold=float(self.fit.thresholds[self.setting_index]))
        return FittedModel(
            label=self.label,
            response=response,
            row_count=dataset.row_count,
            schema=replace(schema, levels=encoder.levels, loss=default_loss, metric=None),
            encoder=encoder,
            form=self._export_form(fill_values) or OpaqueFit(self.fit, self.setting_index),
            fill_values=fill_values,
            has_exposure=dataset.source.sample().exposure is not None,
            ranges=self._compute_ranges() if isinstance(dataset.source, InMemorySource) else {},
        )

    def _export_form(self, fill_values: Mapping[str, float]) -> Form | None:
        """Return the stored form, unless it disagrees with the fit, as one that a subclass inherits may."""
        sample = fill_missing(fill_values, self.dataset.source.sample())
        sample = sample.take(slice(0, None, 1 + len(sample) // _CHECKED_ROW_COUNT))
        with one_blas_thread(), np.errstate(all="ignore"):
            if (form := getattr(self.fit, "export", lambda _: None)(self.setting_index)) is None:
                return None
            expected = self.fit.predict(sample)[self.setting_index].reshape(len(sample), -1)
            tolerance = _EXPORT_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            return (
                form if np.allclose(form.evaluate(sample).T, expected, 0, tolerance, equal_nan=True) else None
            )

    def _select_table_notes(self) -> list[str]:
        """Return the table's notes, except the reader's on a column that only other models read in that mode."""
        inputs = self.prepared.encoder.column_spec.inputs
        keys = {*self.dataset.formula.inputs, *(key for key in inputs if key.startswith("#"))}
        used_modes = {pair for key in keys & inputs.keys() for pair in inputs[key].read_modes.items()}
        unused_modes = {pair for input_ in inputs.values() for pair in input_.read_modes.items()} - used_modes
        prefixes = tuple(f"In {name}, " for name, _ in unused_modes if (name, False) not in used_modes)
        return [note for note in self.prepared.notes if not note.startswith(prefixes)]

    def _compute_ranges(self) -> Ranges:
        dataset = self.dataset
        if compute_ranges not in dataset.cache:  # the candidates of a path share it
            keys = [key for key in dataset.formula.inputs if key not in dataset.schema.levels]
            dataset.cache[compute_ranges] = compute_ranges(dataset, keys)
        return dataset.cache[compute_ranges]
