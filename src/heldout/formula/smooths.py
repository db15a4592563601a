"""The penalized formula functions: `s`, `te` and `re`."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from heldout.errors import InputError
from heldout.formula.arguments import bind_arguments, parse_integer, parse_number_list
from heldout.formula.parser import Call, Constant, Expression, Name
from heldout.formula.variables import (
    Basis,
    Input,
    Term,
    TrainingSummary,
    Transform,
    Variable,
    parse_column_variable,
)
from heldout.numerics import Array
from heldout.numerics.splines import PenalizedSplineTransform, build_penalized_spline, select_knots

DEFAULT_KNOT_COUNT, DEFAULT_MARGIN_KNOT_COUNT = 10, 5
MIN_KNOT_COUNT = 3
_KNOT_PROBABILITIES = np.linspace(0, 1, 721)  # default knots are chosen among these quantiles
_DIRECTIONS = {"increasing": 1, "decreasing": -1}


@dataclass(frozen=True)
class SmoothBasis(Basis):
    """`s(x, k, knots, by, monotone)`: a natural cubic spline with the penalty ∫f″²."""

    knots: tuple[float, ...] | None = None  # with the boundaries
    direction: int = 0  # the sign of a monotone spline's slope
    has_constant: bool = False  # its first column is 1

    size_parameter = "k"
    is_penalized = True
    interpolates_quantiles = False

    @classmethod
    def parse(cls, call: Call) -> Term:
        if len(call.arguments) > 1 and isinstance(call.arguments[1], Name):
            raise InputError(f"{call} has more than one input. Use te() for a smooth of several.")
        arguments = bind_arguments(call, "x", "k", "knots", "by", "monotone")
        knots = _parse_knots(arguments, call) if "knots" in arguments else None
        default = DEFAULT_KNOT_COUNT if knots is None else len(knots)
        knot_count = parse_integer(arguments.get("k"), call, MIN_KNOT_COUNT, default=default)
        if knots is not None and knot_count != len(knots):
            raise InputError(f"{call} has k={knot_count} but {len(knots)} knots. Give one of them.")
        direction = _parse_direction(arguments["monotone"], call) if "monotone" in arguments else 0
        smooth = Variable(str(call), Input(arguments["x"]), cls(knot_count - 1, knots, direction), str(call))
        return (smooth, parse_column_variable(arguments["by"])) if "by" in arguments else (smooth,)

    @property
    def quantile_probabilities(self) -> Array:
        return _KNOT_PROBABILITIES if self.knots is None else np.empty(0)

    def learn(self, summary: TrainingSummary) -> Transform:
        knots = self.knots or select_knots(summary.quantiles, self.size + (not self.has_constant))
        return build_penalized_spline(np.array(knots), self.size, has_constant=self.has_constant)

    def get_penalty(self, transform: Transform | None) -> Array:
        assert isinstance(transform, PenalizedSplineTransform)
        return transform.penalty

    def get_constraints(self, transform: Transform | None) -> Array | None:
        assert transform is None or isinstance(transform, PenalizedSplineTransform)
        return self.direction * transform.compute_control_slopes() if transform and self.direction else None


class TensorBasis(SmoothBasis):
    """One margin of `te(x, z, k)`, whose columns are the products of its margins'."""

    @classmethod
    def parse(cls, call: Call) -> Term:
        keywords, inputs = dict(call.keywords), call.arguments
        if len(set(inputs)) < max(2, len(inputs)) or set(keywords) - {"k"} or Constant in map(type, inputs):
            raise InputError(f"Cannot parse {call}: write it as te(x, z) or te(x, z, k=c(5, 8)).")
        counts = parse_number_list(keywords.get("k", Constant(float(DEFAULT_MARGIN_KNOT_COUNT))), call)
        if len(counts) not in (1, len(inputs)):
            raise InputError(f"{call} needs one k, or one for each of its {len(inputs)} inputs.")
        sizes = [parse_integer(Constant(count), call, MIN_KNOT_COUNT) for count in counts]
        return tuple(
            Variable(f"{call}[{node}]", Input(node), cls(size, has_constant=True), str(call))
            for node, size in zip(inputs, sizes * len(inputs), strict=False)
        )


class RandomEffectBasis(Basis):
    """`re(f)`: an indicator for every level, with an identity penalty."""

    is_penalized = accepts_labels = True

    @classmethod
    def parse(cls, call: Call) -> Term:
        source = parse_column_variable(bind_arguments(call, "f")["f"]).input
        return (Variable(str(call), Input(source.expression, as_labels=True), cls(), str(call)),)

    def get_penalty(self, transform: Transform | None) -> Array:
        return np.ones(1)


def _parse_knots(arguments: dict[str, Expression], call: Call) -> tuple[float, ...]:
    knots = parse_number_list(arguments["knots"], call)
    if len(knots) < MIN_KNOT_COUNT or not np.isfinite(knots).all():
        raise InputError(f"{call} needs at least {MIN_KNOT_COUNT} finite knots, including both boundaries.")
    for left, right in pairwise(knots):
        if left >= right:
            raise InputError(
                f"The knots of {call} must be in increasing order, but {right:g} follows {left:g}."
            )
    return knots


def _parse_direction(expression: Expression, call: Call) -> int:
    if not (isinstance(expression, Constant) and expression.value in _DIRECTIONS):
        raise InputError(f'In {call}, monotone must be "increasing" or "decreasing".')
    return _DIRECTIONS[str(expression.value)]
