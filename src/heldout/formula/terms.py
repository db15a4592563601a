"""Expand formulas: R's term algebra, and ranges of candidates."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product
from math import prod
from typing import NamedTuple, TypeAlias

from heldout.caching import cached_property
from heldout.errors import InputError
from heldout.formula.bases import TERM_FUNCTIONS, parse_input, parse_term
from heldout.formula.expressions import find_column_names
from heldout.formula.parser import Call, Constant, Expression, Name, parse_expression, walk
from heldout.formula.response import expand_limits, parse_response
from heldout.formula.variables import Basis, Input, Term, Variable

MAX_CANDIDATES = 2_000
MAX_TERMS = 50_000

_Terms: TypeAlias = dict[frozenset[Expression], None]  # an ordered set

_DOT = Name(".")
_OPERATORS = ("+", "-", "(", "^", ":", "*", "/", "%in%")
_NAMED_CONSTANTS = {"TRUE": 1.0, "True": 1.0, "FALSE": 0.0, "False": 0.0, "Inf": float("inf")}


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula: the response, intercept, terms and offsets."""

    response: Input  # on the scale that is scored
    log_response: bool  # the model is fitted to its logarithm
    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Input, ...] = ()
    degrees: tuple[int, ...] = ()  # one candidate per degree, truncating the last term (a poly)
    limit: float | None = None  # the model is fitted to the response capped at it

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(dict.fromkeys(variable for term in self.terms for variable in term))

    @property
    def has_penalized_terms(self) -> bool:
        return any(variable.basis.is_penalized for variable in self.variables)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """The inputs of the right-hand side, by key."""
        sources = [*(variable.input for variable in self.variables), *self.offsets]
        return {source.key: source for source in sources}


class FormulaCandidate(NamedTuple):
    """One combination of values from the ranges in a formula."""

    text: str
    values: tuple[tuple[str, float], ...]


def parse_formula(
    text: str,
    columns: Sequence[str],
    find_column: Callable[[str], str],
    roles: Collection[str],
    *,
    nest: bool,
) -> list[tuple[Formula, list[FormulaCandidate]]]:
    """Return the formulas that `text` expands to, each with its candidates.

    With `nest`, a range of polynomial degrees stays one formula, because its candidates can share a fit.
    """
    tree = parse_expression(text)
    if not (isinstance(tree, Call) and tree.function == "~"):
        raise InputError(f"{text!r} is not a formula. Write the response, ~ and the terms, as in y ~ x + z.")
    ranges = _find_ranges(tree)
    if trees_by_limit := expand_limits(tree):
        check_candidate_count(len(trees_by_limit) * prod(len(values) for _, values in ranges), text)
        return [
            (formula, [FormulaCandidate(label, (("limit", limit), *values)) for label, values in candidates])
            for limit, variant in trees_by_limit.items()
            for formula, candidates in parse_formula(str(variant), columns, find_column, roles, nest=nest)
        ]
    check_candidate_count(prod(len(values) for _, values in ranges), text)
    names = [name for name, _ in ranges]
    names = [name if names.count(name) == 1 else f"{name}{i + 1}" for i, name in enumerate(names)]
    variants, candidates = [], []
    for values in product(*(values for _, values in ranges)):
        variants.append(_substitute_ranges(tree, iter(values)))
        label = str(variants[-1]) if values else text.strip()
        candidates.append(FormulaCandidate(label, tuple(zip(names, values, strict=True))))

    def build_formula(tree: Expression) -> Formula:
        return _build_formula(_resolve_names(tree, columns, find_column), columns, roles)

    if nest and len(ranges) == 1 and len(candidates) > 1:
        largest = build_formula(variants[-1])
        term = _find_path_term(_resolve_names(tree, columns, find_column), largest)
        if (
            term is not None and not largest.has_penalized_terms
        ):  # each degree has its own smoothing parameters
            terms = (*(other for other in largest.terms if other != term), term)
            return [(replace(largest, terms=terms, degrees=tuple(ranges[0][1])), candidates)]
    return [
        (build_formula(variant), [candidate]) for variant, candidate in zip(variants, candidates, strict=True)
    ]


def _find_ranges(expression: Expression, name: str = "value") -> list[tuple[str, range]]:
    """Return each range from left to right, with the name of the parameter that it varies."""
    if not isinstance(expression, Call):
        return [(name, expression.value)] if _is_range(expression) else []  # type: ignore[union-attr,list-item]
    basis = TERM_FUNCTIONS.get(expression.function, Basis)
    default_name = "power" if expression.function == "^" else basis.size_parameter
    children = [*((default_name, argument) for argument in expression.arguments), *expression.keywords]
    return [named_range for key, node in children for named_range in _find_ranges(node, key)]


def check_candidate_count(count: int, description: str) -> None:
    if count > MAX_CANDIDATES:
        raise InputError(
            f"{description} makes {count:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
            "Narrow the ranges."
        )


def _is_range(expression: Expression) -> bool:
    return isinstance(expression, Constant) and isinstance(expression.value, range)


def _map_leaves(expression: Expression, function: Callable[[Name | Constant], Expression]) -> Expression:
    if not isinstance(expression, Call):
        return function(expression)
    arguments = tuple(_map_leaves(argument, function) for argument in expression.arguments)
    keywords = tuple((key, _map_leaves(value, function)) for key, value in expression.keywords)
    return Call(expression.function, arguments, keywords)


def _substitute_ranges(tree: Expression, values: Iterator[int]) -> Expression:
    return _map_leaves(tree, lambda leaf: Constant(float(next(values))) if _is_range(leaf) else leaf)


def _resolve_names(tree: Expression, columns: Sequence[str], find_column: Callable[[str], str]) -> Expression:
    def resolve(leaf: Name | Constant) -> Expression:
        if not isinstance(leaf, Name) or leaf == _DOT:
            return leaf
        if leaf.name in _NAMED_CONSTANTS and leaf.name not in columns:
            return Constant(_NAMED_CONSTANTS[leaf.name])
        return Name(find_column(leaf.name))

    return _map_leaves(tree, resolve)


def _find_path_term(tree: Expression, largest: Formula) -> Term | None:
    """Return the term whose nested basis has the range as its size, if its input occurs nowhere else."""
    for call in (node for node in walk(tree) if isinstance(node, Call)):
        basis = TERM_FUNCTIONS.get(call.function, Basis)
        sizes = [
            *call.arguments[1:2],
            *(value for name, value in call.keywords if name == basis.size_parameter),
        ]
        if basis.is_nested and any(map(_is_range, sizes)):
            source = call.arguments[0]
            uses = [
                term for term in largest.terms for variable in term if variable.input.expression == source
            ]
            is_main_effect = len(uses) == 1 and len(uses[0]) == 1 and uses[0][0].basis.is_nested
            return uses[0] if is_main_effect and walk(tree).count(source) == 1 else None
    return None


def _build_formula(tree: Expression, columns: Sequence[str], roles: Collection[str]) -> Formula:
    """Expand the terms of `tree` and return the validated `Formula`."""
    assert isinstance(tree, Call)
    left, right = tree.arguments
    response, log_response, limit = parse_response(left)
    responses = find_column_names(left)
    offsets = {
        node: parse_input(node.arguments[0])
        for node in walk(right)
        if isinstance(node, Call) and node.function == "offset" and len(node.arguments) == 1
    }
    reserved = {*roles, *responses, *(name for node in offsets for name in find_column_names(node))}
    dot_terms: _Terms = {frozenset([Name(name)]): None for name in columns if name not in reserved}
    expansion = _Expansion(dot_terms)
    terms = expansion.expand(right)
    # Within a term, variables stand in order of first appearance. The dot counts as its columns.
    appearances = (
        appearance
        for node in _list_operands(right)
        for appearance in (chain(*dot_terms) if node == _DOT else [node])
    )
    ranks = {node: rank for rank, node in enumerate(dict.fromkeys(appearances))}
    parse_operand = cache(parse_term)
    model_terms: dict[Term, None] = {}
    for term in sorted(terms, key=len):
        if len(term) != 1 or term.isdisjoint(offsets):
            nodes = sorted(term, key=ranks.__getitem__)
            variables = list(chain(*map(parse_operand, nodes)))
            if any(variable.basis.is_penalized for variable in variables):
                if len(nodes) > 1:
                    raise InputError(
                        f"{':'.join(map(str, nodes))} crosses a penalized term with another. Use s(x, by=f) "
                        "for a smooth in each level of a factor, or te(x, z) for a smooth of two numbers."
                    )
                # A centered smooth leaves the main effect of its `by` variable to that variable's own term.
                model_terms |= {(variable,): None for variable in variables if variable.is_plain}
            model_terms[tuple(variable for variable in variables if variable.basis.size)] = None  # x⁰ is 1
    used_offsets = tuple(source for node, source in offsets.items() if frozenset([node]) in terms)
    has_intercept = expansion.has_intercept or () in model_terms
    used_terms = tuple(filter(None, model_terms))
    formula = Formula(response, log_response, has_intercept, used_terms, used_offsets, limit=limit)
    predictor_names = {name for source in formula.inputs.values() for name in source.names}
    if "." in predictor_names or "." in responses:
        raise InputError(f"In {tree}, the dot can only stand as a term. Name the column.")
    if predictor_names.issuperset(responses):
        raise InputError(
            f"In {tree}, the response is missing or is also a predictor. Put it on the left only."
        )
    return formula


def _list_operands(expression: Expression) -> list[Expression]:
    """Return the operands of the formula operators in `expression`, from left to right."""
    if isinstance(expression, Call) and expression.function in _OPERATORS:
        return [operand for argument in expression.arguments for operand in _list_operands(argument)]
    return [expression]


@dataclass
class _Expansion:
    """Expands a right-hand side as R's `terms` does: the last 0 or 1 sets the intercept."""

    dot: _Terms
    has_intercept: bool = True

    def expand(self, expression: Expression, *, negated: bool = False) -> _Terms:
        """Return the terms of `expression`. `negated` is whether it stands under an odd number of minus signs."""
        if expression == _DOT:
            return self.dot
        if isinstance(expression, Constant):
            if expression.value not in (0, 1):
                raise InputError(
                    f"{expression} is not a term. Put arithmetic inside I(), and a column's name in backticks."
                )
            self.has_intercept = bool(expression.value) != negated
            return {}
        if isinstance(expression, Name):
            return {frozenset([expression]): None}
        operator, arguments = expression.function, expression.arguments
        if operator in ("+", "("):
            return self._expand_sum(arguments, negated)
        if operator == "-":
            return self._expand_sum([expression], negated)
        if operator == "|":
            raise InputError(f"{expression} looks like a random effect. Use re(f), or I() for a logical or.")
        if operator == "^":
            return _expand_power(expression, self.expand(arguments[0], negated=negated))
        if operator not in _OPERATORS:
            return {frozenset([expression]): None}
        left, right = (self.expand(argument, negated=negated) for argument in arguments)
        if operator == "%in%":
            return _cross_terms(left, {frozenset().union(*right): None})
        if operator == ":" or not left:
            return _cross_terms(left, right)
        if operator == "/":
            return left | _cross_terms({frozenset().union(*left): None}, right)
        return left | right | _cross_terms(left, right)

    def _expand_sum(self, operands: Sequence[Expression], negated: bool) -> _Terms:
        """Add or remove each of `operands` in turn. A removal within parentheses affects only their own terms."""
        terms: _Terms = {}
        for operand in operands:
            if isinstance(operand, Call) and operand.function == "-":
                for term in self.expand(operand.arguments[0], negated=not negated):
                    terms.pop(term, None)
            else:
                terms |= self.expand(operand, negated=negated)
            _check_term_count(len(terms))
        return terms


def _expand_power(call: Call, base: _Terms) -> _Terms:
    order = call.arguments[1].value if isinstance(call.arguments[1], Constant) else None
    if not isinstance(order, float) or order % 1 or order < 1:
        raise InputError(f"In {call}, ^ crosses terms and needs an integer. For a power, write I({call}).")
    has_sum = any(isinstance(node, Call) and node.function == "+" for node in walk(call.arguments[0]))
    is_bracketed_sum = has_sum and isinstance(call.arguments[0], Call) and call.arguments[0].function == "("
    if len(base) == 1 and order > 1 and not is_bracketed_sum:  # R would silently give the plain term
        raise InputError(f"{call} crosses a term with itself. For a power, write I({call}) or use poly.")
    terms = base
    for _ in range(int(min(order, len(base))) - 1):
        terms = _cross_terms(base, terms)
    return terms


def _cross_terms(left: _Terms, right: _Terms) -> _Terms:
    _check_term_count(len(left) * len(right))
    return {a | b: None for a in left for b in right}


def _check_term_count(count: int) -> None:
    if count > MAX_TERMS:
        raise InputError(f"The formula expands past {MAX_TERMS:,} terms. Use fewer interactions or columns.")
