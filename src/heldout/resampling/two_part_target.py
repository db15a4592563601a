"""The bootstrap target for the coefficients of a frequency-severity model."""

from dataclasses import dataclass

import numpy as np

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.models.base import Fit
from heldout.models.kinds.frequency_severity import FrequencySeverity
from heldout.models.two_part.fit import FrequencySeverityFit, join_by_part
from heldout.numerics import Array
from heldout.resampling.model_targets import CoefficientTarget
from heldout.resampling.targets import BootstrapTarget, NamedStatistics


@dataclass(frozen=True, eq=False)
class TwoPartTarget(BootstrapTarget):
    """Resamples all rows, and refits the severity on the rows with claims among them."""

    frequency: CoefficientTarget
    severity: CoefficientTarget
    severity_indices: Array  # each row's index in the severity dataset, or -1

    @staticmethod
    def from_fit(model: FrequencySeverity, dataset: Dataset, fit: Fit) -> "TwoPartTarget":
        assert isinstance(fit, FrequencySeverityFit)
        frequency, severity = model.get_part_models(dataset)
        formula = severity.two_part_formula
        has_claims = formula.counts(dataset.gather()) > 0
        return TwoPartTarget(
            CoefficientTarget(frequency, formula.build_frequency_dataset(dataset), fit.frequency, None),
            CoefficientTarget(severity.inner, formula.build_severity_dataset(dataset), fit.severity, None),
            np.where(has_claims, has_claims.cumsum() - 1, -1),
        )

    def evaluate(self, row_indices: Array) -> NamedStatistics:
        claim_indices = self.severity_indices[row_indices]
        if not (claim_indices >= 0).any():
            raise InputError("no row has a claim.")
        severity = self.severity.evaluate(claim_indices[claim_indices >= 0])
        return join_by_part([self.frequency.evaluate(row_indices), severity])
