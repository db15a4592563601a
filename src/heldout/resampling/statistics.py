"""Parse statistics such as sum(cost) / sum(years): arithmetic on column aggregates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from heldout.errors import InputError
from heldout.formula.bases import parse_input
from heldout.formula.expressions import evaluate_expression, find_column_names
from heldout.formula.parser import Call, Constant, Expression, Name, parse_expression, walk
from heldout.formula.variables import Input
from heldout.io.columns.column import Column
from heldout.messages import format_list
from heldout.numerics import Array
from heldout.numerics.resampled_statistics import (
    ResampleStatistic,
    make_correlation,
    make_covariance,
    make_mean,
    make_quantile,
    make_std,
    make_sum,
    make_variance,
)

# Each aggregate function and its example arguments.
_AGGREGATES: dict[str, tuple[Callable[..., ResampleStatistic], tuple[str, ...]]] = {
    "mean": (make_mean, ("x",)),
    "median": (make_quantile, ("x",)),
    "sum": (make_sum, ("x",)),
    "sd": (make_std, ("x",)),
    "var": (make_variance, ("x",)),
    "quantile": (make_quantile, ("x", "0.9")),
    "cov": (make_covariance, ("x", "y")),
    "cor": (make_correlation, ("x", "y")),
}
_AGGREGATES |= {"std": _AGGREGATES["sd"], "corr": _AGGREGATES["cor"], "correlation": _AGGREGATES["cor"]}
_AGGREGATE_NAMES = "mean, median, sum, sd, var, quantile, cov or cor"


@dataclass(frozen=True)
class _Aggregate:
    function: str
    inputs: tuple[Input, ...]
    numbers: tuple[float, ...]

    def bind(self, columns: Mapping[str, Array]) -> ResampleStatistic:
        return _AGGREGATES[self.function][0](*(columns[input_.key] for input_ in self.inputs), *self.numbers)


@dataclass(frozen=True, eq=False)
class Statistic:
    """A named expression over column aggregates."""

    name: str
    expression: Expression  # each aggregate is replaced by a name
    aggregates: Mapping[str, _Aggregate]

    @property
    def inputs(self) -> dict[str, Input]:
        return {input_.key: input_ for aggregate in self.aggregates.values() for input_ in aggregate.inputs}

    def bind(self, columns: Mapping[str, Array]) -> ResampleStatistic:
        """Return a function that computes the statistic on `columns` from the row counts of each resample."""
        aggregates = {name: aggregate.bind(columns) for name, aggregate in self.aggregates.items()}

        def compute(counts: Array) -> Array:
            values = {name: Column(aggregate(counts), "number") for name, aggregate in aggregates.items()}
            return evaluate_expression(Call("+", (self.expression,)), values, len(counts)).values

        return compute


def to_numeric(column: Column, label: str) -> Array:
    """Convert `column` to numbers. Booleans become 0 and 1; other labels raise InputError."""
    return evaluate_expression(Call("+", (Name(label),)), {label: column}, len(column.values)).values


def parse_statistic(text: str) -> Statistic:
    """Parse `[label =] expression`."""
    label, _, body = text.partition("=")
    has_label = label.strip().isidentifier() and body and not body.startswith("=")
    tree, aggregates = parse_expression(body if has_label else text), {}

    def extract_aggregates(node: Expression) -> Expression:
        if isinstance(node, Name) or (isinstance(node, Constant) and not isinstance(node.value, float)):
            raise InputError(
                f"In the statistic {tree}, {node} stands outside a summary. Use {_AGGREGATE_NAMES}, as in mean(x); "
                "or, for a model, write a formula with ~."
            )
        if not isinstance(node, Call):
            return node
        if node.function.lower() in _AGGREGATES:
            aggregates[str(node)] = _parse_aggregate(node)
            return Name(str(node))
        return Call(node.function, tuple(map(extract_aggregates, node.arguments)), node.keywords)

    statistic = Statistic(label.strip() if has_label else text.strip(), extract_aggregates(tree), aggregates)
    parse_input(statistic.expression)
    if not aggregates:
        raise InputError(f"The statistic {tree} uses no column. Use {_AGGREGATE_NAMES}, as in mean(x).")
    return statistic


def _parse_aggregate(call: Call) -> _Aggregate:
    function, numbers = call.function.lower(), []
    usage, columns = _AGGREGATES[function][1], list(call.arguments)
    if len(columns) != len(usage) or call.keywords:
        raise InputError(f"Cannot read {call}: write it as {function}({', '.join(usage)}).")
    if function == "quantile":
        probability = columns.pop()
        if not (
            isinstance(probability, Constant)
            and isinstance(probability.value, float)
            and 0 < probability.value < 1
        ):
            raise InputError(f"{call} needs a number between 0 and 1 in place of {probability}.")
        numbers.append(probability.value)
    nodes = [node for column in columns for node in walk(column)]
    if nested := [node for node in nodes if isinstance(node, Call) and node.function.lower() in _AGGREGATES]:
        raise InputError(
            f"{format_list(nested)} cannot stand inside {call}. For this, give a function in Python."
        )
    if not all(map(find_column_names, columns)) or any(
        isinstance(getattr(node, "value", 0), range) for node in nodes
    ):
        raise InputError(f"{call} must summarise a column, or arithmetic on columns. Put names in backticks.")
    return _Aggregate(function, tuple(map(parse_input, columns)), tuple(numbers))
