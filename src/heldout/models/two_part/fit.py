"""The product of a frequency fit and a severity fit. Each pair of their candidates is a candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.models.base import ROUTES, CrossFit, Estimates, Failure, Fit, FitWarning
from heldout.models.forms.composite import Form, multiply_forms
from heldout.models.two_part.datasets import ClaimCounts
from heldout.numerics import Array

Value = TypeVar("Value")

PART_NAMES = ("frequency", "severity")


@dataclass(frozen=True, eq=False)
class FrequencySeverityFit(Fit):
    """Predicts claims per unit of exposure times cost per claim. The severity's candidates vary fastest."""

    frequency: Fit
    severity: Fit
    shape: tuple[int, int]  # the candidate count of each part

    def predict(self, block: Block) -> Array:
        return _multiply_pairs(self.frequency.predict(block), self.severity.predict(block))

    @cached_property
    def failures(self) -> Mapping[int, Failure]:
        return _join_failures([self.frequency, self.severity], self.shape)

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return _join_warnings([self.frequency, self.severity])

    def export(self, candidate: int) -> Form | None:
        frequency_index, severity_index = divmod(candidate, self.shape[1])
        return multiply_forms(self.frequency.export(frequency_index), self.severity.export(severity_index))

    def get_estimates(self, candidate: int) -> Estimates:
        frequency_index, severity_index = divmod(candidate, self.shape[1])
        parts = self.frequency.get_estimates(frequency_index), self.severity.get_estimates(severity_index)
        counts = [part.parameter_count for part in parts if part.parameter_count is not None]
        has_coefficients = all(part.coefficients for part in parts)
        return Estimates(
            sum(counts) if len(counts) == len(parts) else None,
            join_by_part([part.coefficients for part in parts]) if has_coefficients else None,
            smearing_factor=parts[1].smearing_factor,
            excess_factor=parts[1].excess_factor,
            edf=join_by_part([part.edf for part in parts]) or None,
        )


def multiply_cross_fits(
    frequency: CrossFit, severity: CrossFit, shape: tuple[int, int], get_counts: ClaimCounts
) -> CrossFit:
    """Return the held-out products. The frequency's shortcut needs its own response in each block."""

    def predict(block: Block) -> Array:
        return _multiply_pairs(frequency.predict(get_counts.to_frequency(block)), severity.predict(block))

    return CrossFit(
        predict,
        max(frequency.route, severity.route, key=ROUTES.index),
        _join_failures([frequency, severity], shape),
        _join_warnings([frequency, severity]),
        frequency.fit and severity.fit and FrequencySeverityFit(frequency.fit, severity.fit, shape),
        {
            fold: FrequencySeverityFit(fit, severity.fold_fits[fold], shape)
            for fold, fit in frequency.fold_fits.items()
            if fold in severity.fold_fits
        },
    )


def join_by_part(mappings: Sequence[Mapping[str, Value] | None]) -> dict[str, Value]:
    """Merge the frequency's and the severity's mappings, with the part's name before each key."""
    return {
        f"{part_name}: {key}": value
        for part_name, mapping in zip(PART_NAMES, mappings, strict=True)
        for key, value in (mapping or {}).items()
    }


def _multiply_pairs(frequencies: Array, severities: Array) -> Array:
    return (frequencies[:, None] * severities).reshape(len(frequencies) * len(severities), -1)


def _join_failures(parts: Sequence[Fit | CrossFit], shape: tuple[int, int]) -> dict[int, Failure]:
    return {
        candidate: failure._replace(reason=f"in the {part_name} model, {failure.reason}")
        for candidate, indices in enumerate(product(*map(range, shape)))
        for part_name, part, index in zip(PART_NAMES, parts, indices, strict=True)
        if (failure := part.failures.get(index))
    }


def _join_warnings(parts: Sequence[Fit | CrossFit]) -> list[FitWarning]:
    return [
        warning._replace(template=f"{part_name.capitalize()} model: {warning.template}")
        for part_name, part in zip(PART_NAMES, parts, strict=True)
        for warning in part.warnings
    ]
