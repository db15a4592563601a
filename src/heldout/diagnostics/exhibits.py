"""Actual-versus-expected, lift and ROC, from one pass over the held-out predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from heldout.data.block import Block
from heldout.diagnostics.binning import Binning, sum_by_code
from heldout.diagnostics.columns import bin_columns
from heldout.diagnostics.cumulative import SortedTotals
from heldout.diagnostics.run import ComparisonRun, cache_diagnostic
from heldout.families import Family
from heldout.losses import predict_class
from heldout.numerics import Array

MIN_ROWS_PER_BIN = 10
MAX_BIN_COUNT = 10
CHANGE_EDGES = (-50, -30, -20, -10, -5, 5, 10, 20, 30, 50)  # of the dislocation's bins, in percent
_CHANGE_NAMES = (
    f"below {CHANGE_EDGES[0]}%",
    *(f"{low:+}% to {high:+}%" for low, high in pairwise(CHANGE_EDGES)),
    f"above {CHANGE_EDGES[-1]:+}%",
    "(undefined)",
)


class BinnedMeans(NamedTuple):
    """Weighted means in bins of rows."""

    names: Sequence[str]
    weight: Array
    actual: Array
    expected: Array  # (models, bins)
    margin: Array  # margin of error of `actual` about the first model's `expected`
    robust_margin: Array  # at least that which the bin's own residuals give, so one huge claim proves nothing
    level: float  # of the margins

    @property
    def lack_of_fit(self) -> float:
        """Pearson's χ² of the bins, as a standard normal score by Wilson and Hilferty's cube root."""
        usable = self.robust_margin > 0
        z = (
            (self.actual - self.expected[0])[usable]
            / self.robust_margin[usable]
            * special.ndtri((1 + self.level) / 2)
        )
        variance = 2 / (9 * max(len(z), 1))
        return float((np.cbrt(z @ z / max(len(z), 1)) - 1 + variance) / np.sqrt(variance))

    @property
    def is_outcome(self) -> bool:
        """Whether the bins isolate the zero responses, as only a consequence of the response could."""
        totals = self.weight * self.expected[0]
        is_zero = (self.actual == 0) & (self.expected[0] > self.margin)
        return bool(totals[is_zero].sum() > 0.25 * totals.sum() > 0)


class Dislocation(NamedTuple):
    """Rows binned by the relative change from the reference's prediction to a challenger's."""

    label: str  # of the challenger
    reference: str
    bins: BinnedMeans  # `expected` holds the challenger's means and then the reference's
    reference_scale: float  # that the reference's predictions were multiplied by

    @property
    def verdicts(self) -> list[str]:
        """For each bin, the model that `actual` is nearer to, if it is outside the other's margin."""
        return classify_changes(self.bins)


def classify_changes(bins: BinnedMeans) -> list[str]:
    """Return whether each bin's `actual` supports the change from its second `expected` to its first."""
    challenger_gap, reference_gap = np.abs(bins.actual - bins.expected)
    is_decided = np.maximum(challenger_gap, reference_gap) > bins.robust_margin
    is_decided &= np.abs(challenger_gap - reference_gap) > bins.robust_margin / 4
    verdicts = np.where(challenger_gap < reference_gap, "supported", "contradicted")
    return np.where(is_decided, verdicts, "inconclusive").tolist()


@dataclass(frozen=True, eq=False)
class Exhibits:
    """Diagnostics for the best candidate and any runner-up. Fields that do not apply are None."""

    labels: tuple[str, ...]
    calibration: BinnedMeans  # equal-width bins of the best's probability for classes; otherwise `lift`
    lift: BinnedMeans  # equal-weight bins, ordered by the best's prediction
    double_lift: BinnedMeans | None  # equal-weight bins, ordered by the ratio of best to runner-up
    factors: Mapping[str, BinnedMeans]  # by predictor, from the worst fit down
    omitted: Mapping[str, BinnedMeans]  # likewise, by the columns that the best does not use; outcomes last
    dislocation: Dislocation | None  # needs a reference, and a response that is never negative
    rebased_dislocation: Dislocation | None  # with the reference scaled to the challenger's total
    lorenz: tuple[Array, ...] | None  # per model: cumulative fractions of weight and response
    gini: tuple[float, ...] | None
    roc: tuple[Array, ...] | None  # for each model: the false and true positive rates
    precision_recall: tuple[Array, ...] | None  # for each model: the recall and the precision


class DiagnosticSums(NamedTuple):
    """Additive sums for `Exhibits`. The totals are of w, w·y, w·V(μ), (w·(y − μ))² and each model's w·μ."""

    row_count: int = 0
    negative_count: int = 0  # responses below zero
    by_prediction: tuple[SortedTotals, ...] | None = None
    by_ratio: SortedTotals | None = None
    by_factor: tuple[Array, ...] | None = None
    by_change: tuple[Array, ...] | None = None


@dataclass(frozen=True, eq=False)
class DiagnosticAccumulator:
    """Reduce blocks of held-out predictions to `DiagnosticSums`."""

    predict: Callable[[Block], Array]  # NaN for rows that were not scored
    family: Family
    binnings: Sequence[Binning]
    reference_index: int  # among the two models
    reference_scales: Sequence[float]  # one for each dislocation

    def __call__(self, block: Block) -> DiagnosticSums:
        block, means = select_scored_rows(block, self.predict(block))
        if not len(block):
            return DiagnosticSums()
        y, w = block.y, block.weights
        if means.ndim == 3:  # for multiclass, the event is that the most probable class occurs
            y, means = predict_class(means[0], None) == y, means[:1].max(axis=-1)
        variance = np.maximum(np.nan_to_num(self.family.variance(means[0])), 0)
        amounts = np.vstack([w, w * y, w * variance, np.square(w * (y - means[0])), w * means])
        ratio_score = np.nan_to_num(means[0] / np.abs(means).sum(axis=0), nan=0.5)  # monotone in the ratio
        return DiagnosticSums(
            len(block),
            int((y < 0).sum()),
            (
                SortedTotals.from_scores(means[0], amounts),
                *(SortedTotals.from_scores(mean, amounts[:2]) for mean in means[1:]),
            ),
            SortedTotals.from_scores(ratio_score, amounts) if len(means) > 1 else None,
            tuple(binning.sum_by_bin(block, amounts) for binning in self.binnings),
            tuple(self._sum_by_change(means, amounts, scale) for scale in self.reference_scales),
        )

    def _sum_by_change(self, means: Array, amounts: Array, scale: float) -> Array:
        challenger, reference = 1 - self.reference_index, self.reference_index
        changes = np.round(100 * (means[challenger] / (scale * means[reference]) - 1), 9)
        codes = np.where(means[reference] > 0, np.searchsorted(CHANGE_EDGES, changes), len(CHANGE_EDGES) + 1)
        totals = sum_by_code(codes, amounts, len(_CHANGE_NAMES))
        return np.vstack([totals[:4], totals[4 + challenger], scale * totals[4 + reference]])


@cache_diagnostic
def compute_exhibits(run: ComparisonRun) -> Exhibits:
    """Compute every exhibit for the best candidate and its rival, in one pass over the held-out predictions.

    Under a correct model a bin's total has variance φ·Σ w·V(μ), where φ is estimated from all rows.
    """
    columns, level, reference = bin_columns(run), run.ranking.level, run.ranking.reference
    dataset, family, indices = columns.dataset, columns.dataset.schema.family, run.get_indices(run.leaders)
    reference_index, scales = int(reference is not run.leaders[0]), []
    if reference in run.leaders and indices[1:] and (totals := run.evaluation.scores.totals) is not None:
        scales = [1.0, float(totals[indices[1 - reference_index]] / totals[indices[reference_index]])]
    predict = partial(run.evaluation.predict_held_out, candidates=indices)
    sums = dataset.reduce(
        DiagnosticAccumulator(predict, family, columns.binnings, reference_index, scales),
        column_count=len(run.ranking.candidates)
        + dataset.layout.choose_dense_column_count(dataset.row_count),
    )
    assert sums.by_prediction and sums.by_factor is not None and sums.by_change is not None
    score_totals, best_totals = sums.by_prediction, sums.by_prediction[0]
    _, response, variance, sum_of_squares = best_totals.totals[:4].sum(axis=1)
    z, dispersion = special.ndtri((1 + level) / 2), sum_of_squares / variance if variance else 0

    def to_means(totals: Array, names: Sequence[str] = ()) -> BinnedMeans:
        nonempty = np.flatnonzero(totals[0]).tolist()
        names, totals = [names[i] if names else str(i + 1) for i in nonempty], totals[:, nonempty]
        w, variances = totals[0], dispersion * totals[2]
        margin, robust_margin = z * np.sqrt([variances, np.maximum(variances, totals[3])]) / w
        return BinnedMeans(names, w, totals[1] / w, totals[4:] / w, margin, robust_margin, level)

    bin_count = int(np.clip(sums.row_count // MIN_ROWS_PER_BIN, 2, MAX_BIN_COUNT))
    lift = to_means(best_totals.bin_by_weight(bin_count))
    equal_width = best_totals.bin_by_width(bin_count, best_totals.totals[4] / best_totals.totals[0])
    by_column = [
        (binning.label, to_means(*binning.label_bins(totals)[::-1]))
        for binning, totals in zip(columns.binnings, sums.by_factor, strict=True)
    ]
    by_column.sort(key=lambda item: (item[1].is_outcome, -item[1].lack_of_fit))
    labels = tuple(candidate.label for candidate in run.leaders[: len(score_totals)])
    is_amount = response > 0 and not sums.negative_count and family.name != "multinomial"
    dislocations = [
        Dislocation(
            labels[1 - reference_index], labels[reference_index], to_means(totals, _CHANGE_NAMES), scale
        )
        for totals, scale in zip(sums.by_change, scales, strict=True)
        if is_amount
    ]
    return Exhibits(
        labels=labels,
        calibration=to_means(equal_width) if family.power is None else lift,
        lift=lift,
        double_lift=to_means(sums.by_ratio.bin_by_weight(bin_count)) if sums.by_ratio else None,
        factors={name: bins for name, bins in by_column if name in columns.predictor_names},
        omitted={name: bins for name, bins in by_column if name not in columns.best_names and bins.names[1:]},
        dislocation=dislocations[0] if dislocations else None,
        rebased_dislocation=dislocations[1] if dislocations else None,
        lorenz=tuple(totals.compute_lorenz() for totals in score_totals) if is_amount else None,
        gini=tuple(totals.compute_gini() for totals in score_totals) if is_amount else None,
        roc=tuple(totals.compute_roc() for totals in score_totals) if family.name == "binomial" else None,
        precision_recall=tuple(totals.compute_precision_recall() for totals in score_totals)
        if family.name == "binomial"
        else None,
    )


def select_scored_rows(block: Block, means: Array) -> tuple[Block, Array]:
    """Return the rows for which all `means` are finite, and their predictions."""
    finite_mask = np.logical_and.reduce(np.isfinite(means if means.ndim == 2 else means[..., 0]))
    return (block, means) if finite_mask.all() else (block.take(finite_mask), means[:, finite_mask])
