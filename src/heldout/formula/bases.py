"""The unpenalized formula functions, and the registry of all functions that make a term."""

from dataclasses import dataclass, replace

import numpy as np

from heldout.errors import InputError
from heldout.formula.arguments import bind_arguments, parse_integer, parse_number_list
from heldout.formula.expressions import check_expression, format_intervals
from heldout.formula.parser import Call, Constant, Expression
from heldout.formula.smooths import RandomEffectBasis, SmoothBasis, TensorBasis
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
from heldout.numerics.polynomials import PolynomialTransform
from heldout.numerics.splines import build_spline_basis, shift_boundary_knots

MAX_DEGREE = 100


class PolynomialBasis(Basis):
    """`poly(x, degree)`. Its `raw` is ignored, because raw and orthogonal polynomials span the same models."""

    size_parameter = "degree"
    is_nested = needs_distinct_values = True

    @classmethod
    def parse(cls, call: Call) -> Term:
        arguments = bind_arguments(call, "x", "degree", "raw")
        degree = parse_integer(arguments.get("degree"), call, 0, MAX_DEGREE, default=1)
        return (Variable(str(call), Input(arguments["x"]), cls(degree)),)

    def learn(self, summary: TrainingSummary) -> Transform:
        if summary.raw or summary.sketch is None:
            return PolynomialTransform.build_monomial(self.size)
        return PolynomialTransform.build_orthogonal(summary.sketch, self.size, centered=summary.centerable)

    def name_columns(self, variable: Variable, template: str = "") -> list[str]:
        key, label = variable.key, variable.input.label
        base = f"({key})" if " " in key and not key.endswith(("`", ")")) else label
        return [label, *(f"{base}^{power}" for power in range(2, self.size + 1))]


@dataclass(frozen=True)
class SplineBasis(Basis):
    """`ns(x, df, knots)` if `natural`, else `bs(x, df, knots, degree)`."""

    knots: tuple[float, ...] | None = None
    degree: int = 3
    natural: bool = False

    size_parameter = "df"
    needs_distinct_values = True

    @classmethod
    def parse(cls, call: Call) -> Term:
        natural = call.function == "ns"
        arguments = bind_arguments(call, "x", "df", "knots", *(() if natural else ("degree",)))
        if "knots" in arguments and "df" in arguments:
            raise InputError(f"{call} has both df and knots. Give one of them.")
        degree = parse_integer(arguments.get("degree"), call, 1, 5, default=3)
        knots = tuple(sorted(parse_number_list(arguments["knots"], call))) if "knots" in arguments else None
        minimum = 1 if natural else degree
        size = parse_integer(arguments.get("df"), call, minimum, default=minimum + len(knots or ()))
        return (Variable(str(call), Input(arguments["x"]), cls(size, knots, degree, natural)),)

    @property
    def quantile_probabilities(self) -> Array:
        interior_count = self.size - (1 if self.natural else self.degree) if self.knots is None else 0
        return np.linspace(0, 1, interior_count + 2)

    def learn(self, summary: TrainingSummary) -> Transform:
        low, *interior, high = summary.quantiles
        interior = shift_boundary_knots(low, interior, high) if self.knots is None else list(self.knots)
        return build_spline_basis(low, interior, high, degree=self.degree, natural=self.natural)


@dataclass(frozen=True, eq=False)
class BinTransform:
    """Maps values to bin codes. Values beyond the training range fall in the end bins."""

    breaks: Array

    def __call__(self, x: Array) -> Array:
        return self.breaks[1:-1].searchsorted(x)


class BinBasis(Basis):
    """`cut(x, breaks)`. Only a number of equal bins is learned; explicit breaks are part of the input."""

    size_parameter = "bins"
    is_binned = True

    @classmethod
    def parse(cls, call: Call) -> Term:
        arguments = bind_arguments(call, "x", "breaks")
        breaks = arguments.get("breaks")
        if not (isinstance(breaks, Call) and breaks.function == "c"):
            return (Variable(str(call), Input(arguments["x"]), cls(parse_integer(breaks, call, 2))),)
        bounds = tuple(sorted(parse_number_list(breaks, call)))
        if len(set(bounds)) < max(2, len(bounds)):
            raise InputError(f"{call} needs at least two breaks, all different.")
        return (Variable(str(call), Input(arguments["x"], breaks=bounds)),)

    @property
    def quantile_probabilities(self) -> Array:
        return np.array([0.0, 1.0])

    def learn(self, summary: TrainingSummary) -> Transform:
        low, high = summary.quantiles
        return BinTransform(np.linspace(low, high, self.size + 1))


class FactorBasis(Basis):
    """`factor(x)` or `C(x)`."""

    @classmethod
    def parse(cls, call: Call) -> Term:
        return (Variable(str(call), Input(bind_arguments(call, "x")["x"], as_labels=True)),)


class RelevelBasis(Basis):
    """`relevel(x, ref)`."""

    @classmethod
    def parse(cls, call: Call) -> Term:
        arguments = bind_arguments(call, "x", "ref")
        factor, base = parse_term(arguments["x"])[0], arguments.get("ref")
        if factor.basis.is_binned:
            raise InputError(
                f"{call} cannot name a bin, because each fold learns its own bins of {factor.label}. Give "
                f'the breaks, as in relevel(cut({factor.input.expression}, c(0, 25, 60, Inf)), ref="(25, 60]").'
            )
        if not factor.is_plain or not isinstance(base, Constant):
            raise InputError(
                f'{call} needs a factor and one of its levels, as in relevel(region, ref="North").'
            )
        level = base.value if isinstance(base.value, str) else str(base)
        if breaks := factor.input.breaks:  # R writes (0,25] for the bin [0, 25]
            names = {name[1:].replace(" ", ""): name for name in format_intervals(breaks)}
            level = names.get(level[1:].replace(" ", "").lower(), level)
        return (Variable(str(call), replace(factor.input, as_labels=not breaks, base=level)),)


class OffsetBasis(Basis):
    """`offset(x)` is taken out of a formula before its terms are parsed, unless it is misplaced."""

    @classmethod
    def parse(cls, call: Call) -> Term:
        raise InputError(f"{call} must be a term of its own, outside any interaction.")


TERM_FUNCTIONS: dict[str, type[Basis]] = {
    "poly": PolynomialBasis,
    "ns": SplineBasis,
    "bs": SplineBasis,
    "cut": BinBasis,
    "s": SmoothBasis,
    "te": TensorBasis,
    "re": RandomEffectBasis,
    "C": FactorBasis,
    "factor": FactorBasis,
    "relevel": RelevelBasis,
    "offset": OffsetBasis,
}


def parse_term(expression: Expression) -> Term:
    """Convert one operand of a formula, such as `x` or `ns(x, 4)`, to its variables."""
    if isinstance(expression, Call) and expression.function in TERM_FUNCTIONS:
        term = TERM_FUNCTIONS[expression.function].parse(expression)
    else:
        term = (parse_column_variable(expression),)
    for variable in term:
        check_expression(variable.input.expression, TERM_FUNCTIONS)
    return term


def parse_input(expression: Expression, *, as_labels: bool = False) -> Input:
    check_expression(expression, TERM_FUNCTIONS)
    return Input(expression, as_labels)
