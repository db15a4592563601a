"""Plain records that hold the lesson's data and results."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heldout import __version__
from heldout.numerics import Array
from heldout.results.comparison import Ranking, to_strict_json
from heldout.results.variability import DecompositionRecord


class LessonData(NamedTuple):
    """The lesson's training and test rows, as columns by name."""

    x_name: str
    y_name: str
    train: dict[str, Array]
    test: dict[str, Array]
    truth: Array | None  # at the training rows
    description: str  # of the data's source
    rows_dropped: int = 0
    notes: tuple[str, ...] = ()


class FoldSimulation(NamedTuple):
    """One degree's cross-validation on many simulated data sets."""

    degree: int
    row_count: int  # per data set
    signal: str  # description of the true signal
    splits: tuple[str, ...]  # from the fewest folds to leave-one-out
    estimates: Array  # (data sets, splits)
    true_errors: Array  # of the full fit to each data set

    @property
    def estimation_errors(self) -> Array:
        return self.estimates - self.true_errors[:, None]

    @property
    def bias(self) -> Array:
        return self.estimation_errors.mean(axis=0)

    @property
    def sd(self) -> Array:
        return self.estimates.std(axis=0, ddof=1)

    @property
    def error_quantiles(self) -> Array:
        """The 10th, 50th and 90th percentiles of `estimation_errors`, which are robust to outlying fits."""
        return np.quantile(self.estimation_errors, [0.1, 0.5, 0.9], axis=0)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LessonRecord:
    """The lesson's results. Each ranking and `trade_off` has one candidate per degree, in ascending order."""

    data: LessonData
    degrees: tuple[int, ...]
    tested: Ranking  # fitted on the training rows and scored on the test rows
    trade_off: DecompositionRecord
    validations: tuple[Ranking, ...]  # repeated 50% holdout of the training rows
    validated: Ranking  # leave-one-out and k-fold on the training rows
    folds: FoldSimulation
    rows: int
    rows_dropped: int
    seed: int

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        simulation = self.folds
        by_split = zip(simulation.splits, simulation.bias, simulation.sd, strict=True)
        return {
            "rows": self.rows,
            "rows_dropped": self.rows_dropped,
            "seed": self.seed,
            "version": __version__,
            "notes": list(self.data.notes),
            "tested": self.tested.to_dict(),
            "trade_off": self.trade_off.to_dict(),
            "validations": [
                [candidate.test_error for candidate in ranking.candidates] for ranking in self.validations
            ],
            "validated": self.validated.to_dict(),
            "folds": to_strict_json({split: {"bias": bias, "sd": sd} for split, bias, sd in by_split}),
        }
