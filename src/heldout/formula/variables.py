"""The components of a term: row-wise inputs, and the bases that are learned on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from heldout.caching import cached_property
from heldout.formula import expressions
from heldout.formula.parser import Call, Expression, Name
from heldout.numerics import Array
from heldout.numerics.polynomials import ValueSketch

# A learned basis: a dataclass of arrays that maps values to (columns, rows), or to bin codes.
Transform: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Input:
    """A row-wise expression, evaluated once before any split."""

    expression: Expression
    as_labels: bool = False
    breaks: tuple[float, ...] = ()
    base: str | None = None  # the level to put first

    @cached_property
    def key(self) -> str:
        """The key of this input in a block."""
        text = str(self.expression) if self.base is None else f"{self.expression}, {self.base!r}"
        return f"cut({text}, {self.breaks})" if self.breaks else f"factor({text})" if self.as_labels else text

    @property
    def names(self) -> list[str]:
        """The names of the columns that the expression uses."""
        return expressions.find_column_names(self.expression)

    @cached_property
    def read_modes(self) -> dict[str, bool]:
        """Whether each column is read as labels. One that is compared with text is, even if it holds only digits."""
        if isinstance(self.expression, Name):
            return {self.expression.name: self.as_labels}
        compared_names = {name for name, _ in expressions.find_compared_labels(self.expression)}
        return {name: name in compared_names for name in self.names}

    @property
    def label(self) -> str:
        return self.expression.name if isinstance(self.expression, Name) else str(self.expression)


class TrainingSummary(NamedTuple):
    """What a basis may know of its input in the training rows."""

    quantiles: tuple[float, ...] = ()  # at the basis's `quantile_probabilities`
    sketch: ValueSketch | None = None  # if the basis `needs_distinct_values`
    raw: bool = False  # the columns must be as the formula writes them
    centerable: bool = False  # adding a constant to a column would not change the model


@dataclass(frozen=True)
class Basis:
    """How a formula function turns an input into `size` columns or bins. This class is the identity.

    A new function is a subclass, and an entry in `heldout.formula.bases.TERM_FUNCTIONS`.
    """

    size: int = 1

    size_parameter: ClassVar[str] = "value"  # what a range in the call's positional arguments varies
    is_binned: ClassVar[bool] = False  # its transform returns the codes of a factor
    is_nested: ClassVar[bool] = False  # its leading columns are the basis of each smaller size
    is_penalized: ClassVar[bool] = False  # it has `get_penalty`, and only additive models fit it
    accepts_labels: ClassVar[bool] = False
    needs_distinct_values: ClassVar[bool] = False  # one for each column
    interpolates_quantiles: ClassVar[bool] = True  # otherwise each quantile is a training value

    @classmethod
    def parse(cls, call: Call) -> "Term":
        """Return the variables whose product is the term `call`."""
        raise NotImplementedError

    @property
    def quantile_probabilities(self) -> Array | None:
        """The probabilities of the training quantiles that `learn` needs, if any."""
        return None

    def learn(self, summary: TrainingSummary) -> Transform:
        """Return the transform for these training rows, if the basis asks for quantiles or distinct values."""
        raise NotImplementedError

    def get_penalty(self, transform: Transform | None) -> Array:
        """Return the diagonal of the penalty matrix. A basis must rotate its columns to make it diagonal."""
        raise NotImplementedError

    def get_constraints(self, transform: Transform | None) -> Array | None:
        """Return the matrix A for which the coefficients β must satisfy Aβ ≥ 0, if any."""
        return None

    def name_columns(self, variable: "Variable", template: str = "{}[{}]") -> list[str]:
        """Return the column names. `template` joins the label and the column's number."""
        if variable.is_plain:
            return [variable.label]
        return [template.format(variable.label, index + 1) for index in range(self.size)]


@dataclass(frozen=True)
class Variable:
    """An input with its basis."""

    label: str
    input: Input
    basis: Basis = Basis()
    term_label: str | None = None  # the label of the whole term, if one call makes it

    def __hash__(self) -> int:
        return hash(self.label)

    @property
    def key(self) -> str:
        return self.input.key

    @property
    def is_plain(self) -> bool:
        return type(self.basis) is Basis


Term: TypeAlias = tuple[Variable, ...]


def get_term_label(term: Term) -> str:
    """Return `term` as a formula writes it."""
    return next((variable.term_label for variable in term[:1]), None) or ":".join(
        variable.label for variable in term
    )


def parse_column_variable(expression: Expression) -> Variable:
    """Convert a column, a row-wise expression or `factor()` of one to a variable without a basis."""
    match expression:
        case Name(name):
            return Variable("`Intercept`" if name == "Intercept" else name, Input(expression))
        case Call("factor" | "C", (argument,), ()):
            return Variable(str(expression), Input(argument, as_labels=True))
    return Variable(str(expression), Input(expression))
