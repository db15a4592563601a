"""Fit any model after filling missing predictors with the training rows' median or most frequent level."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.base import CrossFit, Fit, ModelTags, Output, Predictor
from heldout.models.wrappers.base import DelegatingFit, ModelWrapper
from heldout.numerics import Array
from heldout.splits import FoldAssignment


def learn_fill_values(dataset: Dataset, keys: Iterable[str]) -> dict[str, float]:
    """Return each column's median or the code of its most frequent level; 0 if it has no observed value."""
    fill_values = {}
    for key in keys:
        values = np.concatenate(list(dataset.select_predictors([key]).map(partial(_get_column, key))))
        if key in dataset.schema.levels:
            fill_values[key] = float(np.bincount(values[values >= 0], minlength=1).argmax())
        else:
            fill_values[key] = (
                float(np.median(observed)) if len(observed := values[~np.isnan(values)]) else 0.0
            )
    return fill_values


def _get_column(key: str, block: Block) -> Array:
    return block[key]


def fill_missing(fill_values: Mapping[str, float], block: Block) -> Block:
    """Return `block` with `fill_values` in place of NaN and of the level code −1."""
    filled = {}
    for key, fill_value in fill_values.items():
        values = block[key]
        if (is_missing := np.isnan(values) if values.dtype.kind == "f" else values < 0).any():
            filled[key] = np.where(is_missing, values.dtype.type(fill_value), values)
    return block.with_predictors(filled) if filled else block


@dataclass(frozen=True, eq=False)
class ImputedFit(DelegatingFit):
    """A fit that fills the missing values of the rows that it predicts."""

    fill_values: Mapping[str, float]

    def predict(self, block: Block) -> Array:
        return self._predict_filled(self.inner.predict, block)

    @property
    def outputs(self) -> Mapping[Output, Predictor]:
        return {name: partial(self._predict_filled, predict) for name, predict in self.inner.outputs.items()}

    def _predict_filled(self, predict: Predictor, block: Block) -> Array:
        return predict(fill_missing(self.fill_values, block))


@dataclass(frozen=True)
class ImputedModel(ModelWrapper):
    """Wraps `inner` to impute from each training set."""

    @property
    def tags(self) -> ModelTags:
        return self.inner.tags._replace(accepts_missing=True)

    def transform_dataset(self, dataset: Dataset) -> Dataset:
        return impute_dataset(dataset)

    def fit(self, dataset: Dataset) -> Fit:
        # A column that is complete here may have missing values in new rows.
        fill_values = learn_fill_values(dataset, _list_predictor_keys(dataset))
        return ImputedFit(self.inner.fit(_fill_dataset(dataset, fill_values)), fill_values)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        """Only a model whose own columns are complete keeps its shortcut."""
        if dataset.schema.incomplete_keys & dataset.formula.inputs.keys():
            return None
        if (cross_fit := self.inner.shortcut(dataset, folds)) is None or cross_fit.fit is None:
            return cross_fit
        fill_values = learn_fill_values(dataset, _list_predictor_keys(dataset))
        return replace(cross_fit, fit=ImputedFit(cross_fit.fit, fill_values))


def impute_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` as a model that is fitted on all of it receives it."""
    keys = dataset.schema.incomplete_keys.intersection(_list_predictor_keys(dataset))
    return (
        _fill_dataset(dataset, learn_fill_values(dataset, keys)) if dataset.schema.imputed_keys else dataset
    )


def _list_predictor_keys(dataset: Dataset) -> list[str]:
    return [key for key in dataset.formula.inputs if key in dataset.schema.imputed_keys]


def _fill_dataset(dataset: Dataset, fill_values: Mapping[str, float]) -> Dataset:
    filled = dataset.transform_blocks(partial(fill_missing, fill_values))
    return replace(filled, schema=replace(dataset.schema, incomplete_keys=frozenset()))
