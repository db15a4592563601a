"""The dataset that models are fitted on, and its schema."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import GROUP, Block
from heldout.data.column_layout import ColumnLayout
from heldout.data.fold_ids import FoldIdCache
from heldout.data.sources import BlockSource, InMemorySource, Summary, ValueCounts
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.terms import Formula
from heldout.losses import Loss, find_floored
from heldout.metrics.base import IDENTITY_SCALE, Metric, MetricScale
from heldout.numerics import Array
from heldout.numerics.blocks import add_summaries
from heldout.numerics.grouping import factorize_integers
from heldout.splits import FoldAssignment, IndexSplit, PredefinedFolds, Split

_MAX_CACHED_FOLD_IDS = 100e6  # usually one byte each


@dataclass(frozen=True, eq=False)
class Schema:
    """The properties of a dataset that are fixed before any split. It is small, so kernels may capture it."""

    family: Family
    loss: Loss
    threshold: float
    classes: tuple[str, ...]  # ordered by y's codes, positive last; empty for regression
    levels: Mapping[str, tuple[str, ...]]  # the levels of each factor, by key
    date_keys: frozenset[str]  # the keys whose numbers are days since 1970
    incomplete_keys: frozenset[str] = frozenset()  # keys with missing values that are kept or imputed
    has_generated_names: bool = False  # the predictors came as an unnamed array
    has_explicit_threshold: bool = False  # it then overrides the classes that an estimator predicts
    floor: float = 0.0  # at which the deviance scores a predicted probability or rate of zero
    metric: Metric | None = None  # if set, it gives the test errors in place of `loss`
    imputed_keys: frozenset[str] = frozenset()  # the predictors whose missing values are filled
    tunes_threshold: bool = False

    @property
    def scale(self) -> MetricScale:
        """The map from errors, for which lower is better, to the values that are reported."""
        return self.metric.scale if self.metric else IDENTITY_SCALE

    def find_floored(self, y: Array, predictions: Array) -> Array | None:
        """Return a (candidates, rows) mask of the predictions that a reported loss scores at `floor`, or None."""
        is_reported = self.family.power is None or (self.loss.built_in and self.loss.name == "deviance")
        return find_floored(y, predictions, self.family, self.floor) if is_reported else None

    @property
    def class_values(self) -> tuple[Any, ...]:
        """The classes as predictions return them: booleans or integers where possible, and otherwise strings."""
        return parse_class_values(self.classes)


def parse_class_values(classes: tuple[str, ...]) -> tuple[Any, ...]:
    if set(classes) == {"False", "True"}:
        return tuple(name == "True" for name in classes)
    return parse_integer_labels(classes)


def parse_integer_labels(labels: tuple[str, ...]) -> tuple[Any, ...]:
    """Return `labels` as integers if every one is an integer in canonical form, and otherwise unchanged."""
    all_integers = all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in labels)
    return tuple(map(int, labels)) if all_integers else labels


@dataclass(frozen=True, eq=False)
class Dataset:
    """The usable rows as a source of blocks, with their schema and the column layout of one formula."""

    source: BlockSource
    schema: Schema
    layout: ColumnLayout  # of the formula that is being fitted
    strata: Array
    grouped: bool
    seed: int
    executor: Any = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False)  # for results that several splits share

    @property
    def formula(self) -> Formula:
        return self.layout.formula

    @property
    def row_count(self) -> int:
        return self.source.row_count

    @property
    def is_wide(self) -> bool:
        """Whether the design has at least as many columns as rows."""
        return self.row_count <= self.layout.column_count

    def map(self, kernel: Callable[[Block], Summary], column_count: int = 1) -> Iterator[Summary]:
        """Yield the result of `kernel` for each block. It may be sent to a worker, so must not capture the dataset."""
        return self.source.map(kernel, column_count)

    def reduce(
        self,
        kernel: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = add_summaries,
        column_count: int = 1,
    ) -> Summary:
        """Apply `kernel` to each block and combine the results with `merge`."""
        return self.source.reduce(kernel, merge, column_count)

    def gather(self) -> Block:
        """Return all rows as one block."""
        return self.source.gather()

    def with_formula(self, formula: Formula) -> "Dataset":
        is_same = formula is self.formula  # reuse the layout's cached properties
        return replace(self, layout=self.layout if is_same else ColumnLayout(formula, self.schema.levels))

    def transform_blocks(self, function: Callable[[Block], Block]) -> "Dataset":
        return replace(self, source=self.source.transform_blocks(function))

    def cache_blocks(self, column_count: int, assign: Callable[[Block], Array] | None = None) -> "Dataset":
        return replace(self, source=self.source.cache_blocks(column_count, assign))

    def select_training_rows(self, folds: FoldAssignment, fold: int) -> "Dataset":
        """Return the training rows of `fold`. They keep their positions."""
        return self.transform_blocks(lambda block: block.take(folds.is_training(folds.assign(block), fold)))

    def with_block(self, block: Block) -> "Dataset":
        """Return an in-memory dataset of `block`, renumbered so that it can be split again."""
        if block.group is not None:
            groups, codes = factorize_integers(block.group)
            block = replace(block, columns={**block.columns, GROUP: codes}).assign_indices(None)
            return replace(self, source=InMemorySource(block), strata=np.array([len(groups)]), grouped=True)
        strata, starts = np.array([len(block)]), None
        if self.schema.classes:
            strata = np.bincount(block.y.astype(np.intp), minlength=len(self.schema.classes))
            starts = np.cumsum(strata) - strata
        return replace(
            self, source=InMemorySource(block.assign_indices(starts)), strata=strata, grouped=False
        )

    def count_distinct(self, key: str, probabilities: Array | None = None) -> tuple[Array, Array]:
        """Return a column's distinct values and their counts, exact at least around the quantiles `probabilities`."""

        if key in self.schema.levels:
            level_count = len(self.schema.levels[key])
            counts = self.reduce(lambda block: np.bincount(block[key], minlength=level_count))
            return np.flatnonzero(counts), counts[counts > 0]

        def locate_quantiles(value_counts: ValueCounts) -> Array:
            return np.cumsum(value_counts.counts).searchsorted(self.row_count * probabilities)  # type: ignore[operator]

        values, _, counts = self.source.count_values(
            key, None, None if probabilities is None else locate_quantiles
        )
        is_first = np.concatenate([[True], values[1:] != values[:-1]])
        if is_first.all():
            return values, counts.astype(np.intp)
        return values[is_first], np.add.reduceat(counts, np.flatnonzero(is_first), dtype=np.intp)

    def assign_folds(self, split: Split) -> list[FoldAssignment]:
        """Return the fold assignments of `split`, with fold IDs cached where memory allows."""
        fold_assignments = split.assign_folds(self)
        if self.grouped and isinstance(split, PredefinedFolds | IndexSplit):
            # Groups may recur in later periods, as renewing policies do.
            for folds in (folds for folds in fold_assignments if not folds.chronological):
                self._check_groups_intact(folds, split)
        position_count = (
            self.source.position_count
            if len(fold_assignments) * self.row_count <= _MAX_CACHED_FOLD_IDS
            else 0
        )
        return [
            folds
            if folds.by_row
            else replace(
                folds, assign=FoldIdCache.from_assigner(folds.assign, folds.fold_count, position_count)
            )
            for folds in fold_assignments
        ]

    def _check_groups_intact(self, folds: FoldAssignment, split: Split) -> None:
        """Raise InputError if `folds` puts rows of one group in different folds."""
        pairs = self.reduce(
            lambda block: np.unique(block.unit_index * folds.fold_count + folds.assign(block)), np.union1d
        )
        groups = pairs // folds.fold_count
        if divided_count := len(np.unique(groups[1:][groups[1:] == groups[:-1]])):
            raise InputError(
                f"The split {split} divides {divided_count:,} of the groups, so rows of one group would both train and "
                "be scored. Use a split that keeps groups whole or, to predict more rows of the same groups, "
                "leave groups out."
            )

    @cached_property
    def total_weight(self) -> float:
        return float(self.select_predictors().reduce(lambda block: block.weights.sum()))

    def select_predictors(self, keys: Iterable[str] = ()) -> "Dataset":
        """Return a dataset that needs only the predictors `keys`, so that less of a streamed table is read."""
        return replace(self, source=self.source.select_predictors(set(keys)))
