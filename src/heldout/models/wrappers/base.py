"""Base classes for fitting any model to transformed rows, and predicting from the original ones."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from heldout.data.dataset import Dataset
from heldout.models.base import Estimates, Failure, Fit, FitWarning, Model, ModelTags, Setting
from heldout.models.forms.composite import Form
from heldout.models.term_selection import TermSelection


@dataclass(frozen=True, eq=False)
class WrappedFit(Fit):
    """The fit of a `ModelWrapper`. A subclass adapts the rows that `inner` receives, or its predictions."""

    inner: Fit

    @property
    def failures(self) -> Mapping[int, Failure]:
        return self.inner.failures

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.inner.warnings


@dataclass(frozen=True, eq=False)
class DelegatingFit(WrappedFit):
    """A fit whose estimates, selection and stored form are those of `inner`."""

    @property
    def selection(self) -> TermSelection | None:
        return self.inner.selection

    def get_estimates(self, candidate: int) -> Estimates:
        return self.inner.get_estimates(candidate)

    def export(self, candidate: int) -> Form | None:
        return self.inner.export(candidate)


@dataclass(frozen=True)
class ModelWrapper(Model):
    """Fits `inner` to `transform_dataset(dataset)`. A subclass's `fit` returns a `WrappedFit`."""

    inner: Model = field(kw_only=True)

    @abstractmethod
    def transform_dataset(self, dataset: Dataset) -> Dataset:
        """Return the same rows as `inner` receives them."""

    @property
    def tags(self) -> ModelTags:
        return self.inner.tags

    def settle(self, dataset: Dataset) -> Self:
        return replace(self, inner=self.inner.settle(self.transform_dataset(dataset)))

    def settings(self, dataset: Dataset) -> list[Setting]:
        return self.inner.settings(dataset)
