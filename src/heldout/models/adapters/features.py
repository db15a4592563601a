"""Encode a formula as a dense feature matrix, for models that are not solved on the design."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import msgspec
import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import get_level_names
from heldout.design.design import Design
from heldout.errors import InputError
from heldout.formula.variables import Term, Variable
from heldout.models.base import FitWarning
from heldout.models.forms.composite import Form, LinkForm, multiply_forms
from heldout.models.forms.export import export_columns, export_factor
from heldout.models.forms.linear import LinearForm
from heldout.models.forms.trees import TreesForm
from heldout.models.forms.variables import Columns, Indicators
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import multiply_columnwise

MAX_CELL_COUNT = 1e9

ABSENT_LEVEL_WARNING = (
    "Levels that some training rows lack are given a mix of their factor's other levels there: {}."
)


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """One-hot encodes factors with no reference level, except that a two-level factor gets one indicator."""

    design: Design
    level_proportions: Mapping[Variable, Array]  # by factor, in the training rows
    incomplete: frozenset[str]
    excluded_terms: frozenset[Term] = frozenset()

    @property
    def _terms(self) -> list[Term]:
        return [term for term in self.design.layout.formula.terms if term not in self.excluded_terms]

    @staticmethod
    def learn(dataset: Dataset, block: Block) -> "FeatureEncoder":
        """Learn the bases and level proportions from the training rows."""
        all_plain = all(variable.is_plain for variable in dataset.formula.variables)
        design = Design(dataset.layout, {}, 0) if all_plain else Design.learn(dataset, raw=True)
        proportions = {}
        for variable, level_count in dataset.layout.factors.items():
            codes = design.encode_factor(variable, block)  # −1 is a missing value
            weights = np.bincount(codes + 1, block.w, level_count + 1)[1:]
            proportions[variable] = weights / (weights.sum() or 1)
        return FeatureEncoder(design, proportions, dataset.schema.incomplete_keys)

    def __call__(self, block: Block) -> Array:
        """Return the (rows, columns) feature matrix. It may be the user's array, so do not modify it."""
        layout = self.design.layout
        if not self.level_proportions and layout.plain_keys is not None:
            return block.stack_columns(layout.plain_keys)

        terms = [
            multiply_columnwise(self._encode_variable(variable, term, block) for variable in term)
            for term in self._terms
        ]
        return np.concatenate(terms).T if terms else np.empty((len(block), 0))

    def _get_encoded_levels(self, factor: Variable, term: tuple[Variable, ...]) -> Array:
        present = np.flatnonzero(self.level_proportions[factor])
        return present[1:] if len(present) == 2 and len(term) == 1 else present

    def _encode_variable(self, variable: Variable, term: tuple[Variable, ...], block: Block) -> Array:
        """Return the (columns, rows) encoding of `variable`. Unseen levels get the training proportions."""
        if variable not in self.level_proportions:
            return self.design.transform_variable(variable, block)
        codes, levels = self.design.encode_factor(variable, block), self._get_encoded_levels(variable, term)
        columns = (codes == levels[:, None]).astype(float)
        proportions = self.level_proportions[variable]
        columns[:, (codes < 0) | (proportions[codes] == 0)] = proportions[levels, None]
        if variable.key in self.incomplete:
            columns[:, codes < 0] = np.nan
        return columns

    def export(self) -> list[list[Columns]]:
        """Return the stored variables of each term."""

        def export_variable(variable: Variable, term: tuple[Variable, ...]) -> Columns:
            if variable not in self.level_proportions:
                return export_columns(self.design, variable)
            levels = self._get_encoded_levels(variable, term).tolist()
            proportions = self.level_proportions[variable]
            return Indicators(
                export_factor(self.design, variable), levels, proportions, variable.key in self.incomplete
            )

        return [[export_variable(variable, term) for variable in term] for term in self._terms]

    @cached_property
    def names(self) -> list[str]:
        """The column names, in scikit-learn's style: x, x^2, region_North, x*region_North."""

        def get_variable_names(variable: Variable, term: tuple[Variable, ...]) -> list[str]:
            if variable in self.level_proportions:
                return [
                    f"{variable.label}_{get_level_names(self.design, variable)[i]}"
                    for i in self._get_encoded_levels(variable, term)
                ]
            return variable.basis.name_columns(variable, "{}_{}")

        return [
            "*".join(cell)
            for term in self._terms
            for cell in product(*(get_variable_names(variable, term) for variable in term))
        ]

    @property
    def warnings(self) -> list[FitWarning]:
        return [
            FitWarning(
                ABSENT_LEVEL_WARNING,
                f"{variable.input.label} = {get_level_names(self.design, variable)[level]}",
            )
            for variable, proportions in self.level_proportions.items()
            for level in np.flatnonzero(proportions == 0).tolist()
        ]


@dataclass(frozen=True)
class OffsetTransform:
    """Removes a formula's offset from the response before fitting, and restores it in predictions."""

    offsets: tuple[str, ...]
    power: float | None  # the family's variance power; nonzero implies the log link

    @staticmethod
    def from_dataset(dataset: Dataset) -> "OffsetTransform":
        return OffsetTransform(
            tuple(offset.key for offset in dataset.formula.offsets), dataset.schema.family.power
        )

    def remove_offset(self, block: Block) -> tuple[Array, Array | None]:
        """Return the response and weights that give the same deviance without the offset."""
        if not self.offsets:
            return block.y, block.w
        offset = sum(block[key] for key in self.offsets)
        if not self.power:
            return block.y - offset, block.w
        w = block.w if self.power == 2 else block.weights * np.exp((2 - self.power) * offset)
        return block.y / np.exp(offset), w

    def export(self, form: TreesForm) -> Form | None:
        """Return `form`, which predicts without the offset, with the offset applied."""
        if self.offsets and self.power:
            return multiply_forms(form, LinkForm("log", LinearForm(np.zeros(1), offsets=self.offsets)))
        return msgspec.structs.replace(form, base=LinearForm(form.base.intercept, offsets=self.offsets))

    def restore_offset(self, predictions: Array, block: Block) -> Array:
        """Apply the offset of `block` to `predictions`."""
        if not self.offsets:
            return predictions
        offset = sum(block[key] for key in self.offsets)
        return predictions * np.exp(offset) if self.power else predictions + offset


def check_feature_matrix(
    dataset: Dataset, name: str, *, encoded: bool = True, scored_factors: Sequence[Variable] = ()
) -> None:
    """Raise `InputError` if `dataset` cannot be given to model `name` as one in-memory feature matrix.

    Each of `scored_factors` counts as one column.
    """
    formula = dataset.formula
    if dataset.layout.column_count == 1:
        raise InputError(f"{name} needs at least one predictor. The baseline is the model with none.")
    if formula.offsets and dataset.schema.family.power is None:
        raise InputError(
            f"{name} cannot honour an offset for classes or proportions. Make it a predictor, or use glm."
        )
    for variable in formula.variables:
        if not variable.is_plain and variable.key in dataset.schema.incomplete_keys:
            raise InputError(
                f"{variable.label} cannot take the missing values of {variable.input.label}. Use it as it is."
            )
    if encoded:
        dataset.layout.check_size(dataset.row_count)
    dataset.gather()
    column_count = dataset.layout.column_count - sum(
        dataset.layout.factors[factor] - 1 for factor in scored_factors
    )
    if encoded and dataset.row_count * column_count > MAX_CELL_COUNT:
        raise InputError(
            f"{name} would hold {dataset.row_count:,} rows of {column_count - 1:,} columns, "
            "one for each level, in memory. "
            "Use fewer rows or levels, or an Estimator that takes categoricals, with encode=False."
        )


def expand_probabilities(probabilities: Array, training_classes: Array, class_count: int) -> Array:
    """Expand the last axis from `training_classes` to all classes; for two, return the positive class only."""
    expanded = np.zeros((*probabilities.shape[:-1], class_count))
    expanded[..., training_classes] = probabilities
    return expanded if class_count > 2 else expanded[..., 1]


def make_nan_predictions(candidate_count: int, row_count: int, class_count: int) -> Array:
    """Return a prediction array filled with NaN."""
    return np.full(
        (candidate_count, row_count, class_count) if class_count > 2 else (candidate_count, row_count), np.nan
    )
