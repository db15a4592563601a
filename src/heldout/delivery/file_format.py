"""Version 1 of the saved-model file, as docs/saved-models.md specifies it. Later releases must still read it."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import msgspec

from heldout.delivery.summary.records import ModelSummary
from heldout.formula.bases import parse_input
from heldout.formula.parser import MAX_NESTING_DEPTH, Call, Constant, Expression, Name
from heldout.formula.variables import Input
from heldout.models.forms.composite import Form
from heldout.models.forms.variables import Record, require

FORMAT_NAME, FORMAT_VERSION = "heldout-model", 1

Number: TypeAlias = float | Literal["inf", "-inf"]  # JSON has no infinity


class Header(msgspec.Struct):
    """The keys that every version has."""

    format: str = ""
    format_version: int = 0


class ColumnNode(Record, tag="column"):
    name: str


class NumberNode(Record, tag="number"):
    value: Number


class TextNode(Record, tag="text"):
    value: str


class CallNode(Record, tag="call"):
    function: str
    arguments: "list[Node]"
    keywords: "dict[str, Node]" = msgspec.field(default_factory=dict)


Node: TypeAlias = ColumnNode | NumberNode | TextNode | CallNode


class InputRecord(Record):
    """A row-wise expression of the table's columns, and what the training rows held."""

    expression: Node
    as_labels: bool = False
    breaks: Sequence[Number] = ()
    levels: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    is_date: bool = False
    accepts_missing: bool = False
    fill_value: float | None = None  # a number, or an index into `levels`


class ReadingRecord(Record):
    """How cells are read. The dicts and the last two lists are by column name."""

    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    years_from: int | None = None
    na: tuple[str, ...] = ()
    factors: tuple[str, ...] = ()
    decimal_marks: dict[str, Literal[".", ","]] = msgspec.field(default_factory=dict)
    date_orders: dict[str, Literal["dmy", "mdy", "ymd"]] = msgspec.field(default_factory=dict)
    label_columns: tuple[str, ...] = ()
    date_columns: tuple[str, ...] = ()
    array_column_count: int | None = None


class ModelFile(Record, kw_only=True):
    format: str
    format_version: int
    heldout_version: str
    label: str
    response: str
    family: str
    row_count: Annotated[int, msgspec.Meta(ge=1)]
    classes: tuple[str, ...] = ()
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.5
    has_exposure: bool = False
    exposure_column: str | None = None
    notes: tuple[str, ...] = ()
    reading: ReadingRecord
    inputs: dict[str, InputRecord]
    prediction: Form
    summary: ModelSummary | None = None


def encode_number(value: float) -> Number:
    return value if math.isfinite(value) else "inf" if value > 0 else "-inf"


def encode_expression(expression: Expression) -> Node:
    """Return `expression` as a tree. Its text would not do, since a name or a label may hold any quote."""
    if isinstance(expression, Name):
        return ColumnNode(expression.name)
    if isinstance(expression, Constant):
        value = expression.value
        assert not isinstance(value, range)  # ranges are expanded before fitting
        return TextNode(value) if isinstance(value, str) else NumberNode(encode_number(value))
    keywords = {name: encode_expression(value) for name, value in expression.keywords}
    return CallNode(expression.function, list(map(encode_expression, expression.arguments)), keywords)


def decode_input(record: InputRecord) -> Input:
    """Return the input of `record`, whose expression must be one that a formula may hold."""
    expression = parse_input(_decode_expression(record.expression, 0)).expression
    breaks = tuple(map(float, record.breaks))
    require(len(breaks) != 1 and list(breaks) == sorted(set(breaks)), f"{expression} has invalid breaks")
    return Input(expression, record.as_labels, breaks)


def _decode_expression(node: Node, depth: int) -> Expression:
    require(depth <= 2 * MAX_NESTING_DEPTH, "an expression is nested too deeply")
    if isinstance(node, ColumnNode):
        return Name(node.name)
    if not isinstance(node, CallNode):
        return Constant(node.value if isinstance(node, TextNode) else float(node.value))
    require(node.arguments or node.keywords, f"{node.function} has no arguments")
    return Call(
        node.function,
        tuple(_decode_expression(argument, depth + 1) for argument in node.arguments),
        tuple((name, _decode_expression(value, depth + 1)) for name, value in node.keywords.items()),
    )
