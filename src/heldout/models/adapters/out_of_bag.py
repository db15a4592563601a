"""Out-of-bag predictions: predict each row from the ensemble members that were not trained on it."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.messages import format_count
from heldout.models.adapters.features import OffsetTransform, make_nan_predictions
from heldout.models.base import CrossFit, Fit
from heldout.models.refit import PrecomputedFit
from heldout.numerics import Array
from heldout.parallel import map_tasks


class Ensemble(NamedTuple):
    """The members of a bagged ensemble, and the candidates that average them."""

    sizes: Mapping[int, int]  # member count by candidate; a candidate averages the first members
    predict_member: Callable[[int], tuple[Array, Array]]  # its out-of-bag row indices and predictions
    is_weighted: bool = False  # rows may be drawn in proportion to their weights

    def iter_oob_predictions(
        self, dataset: Dataset, block: Block, sizes: Collection[int]
    ) -> Iterator[tuple[int, Array]]:
        """Yield each of `sizes` with the out-of-bag predictions of that many members (NaN if a row has none)."""
        total = np.zeros_like(make_nan_predictions(1, len(block), len(dataset.schema.classes))[0])
        vote_counts, members = np.zeros(len(block)), range(max(sizes))
        member_results = (
            map_tasks(self.predict_member, members)
            if len(block) > 5_000
            else map(self.predict_member, members)
        )
        for size, (oob_indices, predictions) in enumerate(member_results, 1):
            total[oob_indices] += predictions
            vote_counts[oob_indices] += 1
            if size in sizes:
                means = (total.T / np.where(vote_counts, vote_counts, np.nan)).T
                yield size, OffsetTransform.from_dataset(dataset).restore_offset(means, block)


class BaggedFit(Fit):
    """A fit that can give out-of-bag predictions."""

    @abstractmethod
    def get_ensembles(self, block: Block) -> list[Ensemble]:
        """Return the ensembles, given the training `block`. Candidates without bagging are omitted."""


def cross_validate_oob(fit: BaggedFit, dataset: Dataset, candidate_count: int) -> CrossFit:
    """A row is scored if every candidate has a member that did not see it.

    Skipping the other rows is unbiased only if all rows are equally likely to be drawn.
    """
    block = dataset.gather()
    values = make_nan_predictions(candidate_count, len(block), len(dataset.schema.classes))
    scored = np.ones(len(block), bool)
    for ensemble in fit.get_ensembles(block):
        for size, means in ensemble.iter_oob_predictions(dataset, block, set(ensemble.sizes.values())):
            values[
                [candidate for candidate, member_count in ensemble.sizes.items() if member_count == size]
            ] = means
            is_in_every_bag = np.isnan(means.reshape(len(block), -1)[:, 0])
            if ensemble.is_weighted and is_in_every_bag.any():
                raise InputError(
                    f"The estimator draws its bags by class weight or sample weight, and has "
                    f"{format_count(int(is_in_every_bag.sum()), 'row')} in every bag. Skipping those rows would bias "
                    "every candidate's out-of-bag error. Use cv 10, or more trees."
                )
            scored &= ~is_in_every_bag
    recorded, mask = PrecomputedFit(block.position, values), PrecomputedFit(block.position, scored[None])
    return CrossFit(
        recorded.predict,
        "exact",
        fit.failures,
        fit.warnings,
        fit,
        scored_mask=lambda block: mask.predict(block)[0],
    )
