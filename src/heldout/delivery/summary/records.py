"""What a fitted model keeps of its training rows, as records that can be saved: estimates, and totals by level."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from heldout.models.forms.linear import LinearForm
from heldout.models.forms.variables import LevelCounts, Record, require
from heldout.numerics import Array

NEW_LEVEL = "(new level)"
MAX_CELL_COUNT = 100_000  # of one table, unless its factors alone have more
MAX_SAVED_COVARIANCE_SIZE = 1_000_000


class CoefficientRecord(Record):
    name: str
    estimate: float | None
    se: float | None = None
    degrees_of_freedom: float | None = None  # of its t distribution; None for the normal
    is_random_effect: bool = False


class RatingAxis(Record):
    """The levels at which one column is tabulated."""

    name: str  # unique within a model
    column: str  # or the expression, if it is not of one numeric column
    kind: Literal["factor", "band", "number", "date"]
    levels: tuple[str, ...]  # a factor's last is `NEW_LEVEL`
    values: (
        Array  # by level: a factor's code, a band's upper limit (at most the largest float), or the number
    )
    inputs: Mapping[str, Array]  # by key: each level's value of the inputs that depend on this axis
    is_coded: bool = False  # `inputs` hold the codes of a factor
    is_grid: bool = False  # it omits some training values


class TermTotals(Record):
    """The training rows in each cell of one table."""

    term: str
    axis_indices: tuple[int, ...]
    totals: Array  # (3, *levels): Σ w, Σ w·y and Σ w·μ


class MultiplicativePart(Record):
    """A factor exp(η) of the prediction."""

    eta: LinearForm  # outputs: η, and η before aliased coefficients were resolved
    covariance_root: LinearForm | None = None  # the variance of a contrast is the sum of its squared outputs
    level_variances: LinearForm | None = None  # plus these independent ones, for the levels of one `re` term
    zero_cells: LinearForm | None = None  # a term is positive where it makes the prediction zero
    degrees_of_freedom: float | None = None


class RatingStructure(Record):
    """All that the relativities need, under any base levels."""

    parts: Sequence[MultiplicativePart]
    scale: float  # a constant factor of the prediction
    axes: Sequence[RatingAxis]
    terms: Sequence[TermTotals]  # closed under the intersection of their axes
    offsets: Sequence[str] = ()  # as the formulas write them
    max_error: float = 0.0  # the largest relative error of the lookups, over the training rows

    def check(self, level_counts: LevelCounts) -> None:
        """Raise ValueError if the record is inconsistent."""
        axis_counts = {key: level_counts.get(key, -1) for axis in self.axes for key in axis.inputs}
        require(min(axis_counts.values(), default=0) >= 0, "a rating axis has an unknown input")
        for part in self.parts:
            require(part.eta.check(axis_counts) == 2, "a rating part needs two outputs")
            for form in filter(None, [part.covariance_root, part.level_variances, part.zero_cells]):
                require(form.check(axis_counts), "a rating part has no output")
        for axis in self.axes:
            shapes = {values.shape for values in (axis.values, *axis.inputs.values())}
            require(
                axis.levels and shapes == {(len(axis.levels),)},
                f"the rating axis {axis.name} has uneven levels",
            )
            for key, codes in axis.inputs.items():
                is_valid = axis.is_coded == bool(axis_counts[key])
                is_valid &= not axis.is_coded or bool(codes.min() >= -1 and codes.max() < axis_counts[key])
                require(is_valid, f"the rating axis {axis.name} has an unknown level")
        used_indices = {index for term in self.terms for index in term.axis_indices}
        require(used_indices == set(range(len(self.axes))), "the rating tables do not match their axes")
        for term in self.terms:
            shape = (3, *(len(self.axes[index].levels) for index in term.axis_indices))
            require(
                term.totals.shape == shape and shape[1:], f"the totals of {term.term} have the wrong shape"
            )


class ModelSummary(Record):
    """A fitted model's coefficients and rating structure, or the reasons why it has none."""

    coefficients: Sequence[CoefficientRecord] = ()
    se_note: str = ""  # the method of the standard errors, or why there are none
    level: float = 0.95
    rating: RatingStructure | None = None
    rating_note: str = "This model was saved without relativities. Fit it again."  # why `rating` is None

    def drop_large_covariances(self) -> "ModelSummary":
        """Return the summary to save. A very wide model loses the intervals of its relativities."""
        if self.rating is None:
            return self
        roots = filter(None, (part.covariance_root for part in self.rating.parts))
        if sum(term.coefficients.size for root in roots for term in root.terms) <= MAX_SAVED_COVARIANCE_SIZE:
            return self
        parts = [replace(part, covariance_root=None, level_variances=None) for part in self.rating.parts]
        return replace(self, rating=replace(self.rating, parts=parts))
