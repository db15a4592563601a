"""Parse R's expression grammar into a syntax tree. No text is ever evaluated as Python."""

import re
from dataclasses import dataclass
from typing import TypeAlias

from heldout.caching import cached_property
from heldout.errors import InputError

MAX_FORMULA_LENGTH = 100_000
MAX_NESTING_DEPTH = 50

_NAME = r"(?:[^\W\d]|\.(?!\d))(?:[\w.]|[^\x00-\x7f\s])*"
_PLAIN_NAME = re.compile(_NAME)
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<range>\d+\s*\.\.\s*\d+)
      | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<name>{_NAME})
      | `(?P<quoted>[^`]+)`
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<sign>\*\*|[<>=!]=|%in%|[-+*/^:~<>&|!=,;()\[\]])
    )""",
    re.VERBOSE,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE = {";": 1, "~": 2, "|": 3, "&": 4, **dict.fromkeys(COMPARISONS, 6), "+": 7, "-": 7}
_PRECEDENCE |= {"*": 8, "/": 8, "%in%": 9, ":": 10, "^": 12}
_PREFIX_PRECEDENCE = {"!": 5, "-": 11, "+": 11}


@dataclass(frozen=True)
class Name:
    name: str

    def __str__(self) -> str:
        return self.name if _PLAIN_NAME.fullmatch(self.name) else f"`{self.name}`"


@dataclass(frozen=True)
class Constant:
    value: float | str | range

    def __str__(self) -> str:
        if isinstance(self.value, range):
            return f"{self.value[0]}..{self.value[-1]}"
        return f'"{self.value}"' if isinstance(self.value, str) else repr(self.value).removesuffix(".0")


@dataclass(frozen=True)
class Call:
    """A function, an operator, or "(" for brackets. A sum is flat: a − b + c is +(a, −(b), c)."""

    function: str
    arguments: tuple["Expression", ...]
    keywords: tuple[tuple[str, "Expression"], ...] = ()

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = [str(argument) for argument in self.arguments]
        if self.function in _PREFIX_PRECEDENCE and len(parts) == 1:
            return self.function + parts[0]
        if self.function == "+":
            return parts[0] + "".join(
                f" - {part[1:]}" if part[0] == "-" else f" + {part}" for part in parts[1:]
            )
        if self.function in _PRECEDENCE:
            return {"^": "^", ":": ":", ";": "; "}.get(self.function, f" {self.function} ").join(parts)
        parts += [f"{key}={value}" for key, value in self.keywords]
        return f"{self.function.strip('(')}({', '.join(parts)})"


Expression: TypeAlias = Name | Constant | Call


def walk(expression: Expression) -> list[Expression]:
    """Return `expression` and all its descendants in preorder."""
    nodes = [expression]
    if isinstance(expression, Call):
        for child in [*expression.arguments, *(value for _, value in expression.keywords)]:
            nodes += walk(child)
    return nodes


def parse_expression(text: str) -> Expression:
    """Parse `text` into an expression tree."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(
            f"A formula may have at most {MAX_FORMULA_LENGTH:,} characters. Use . for all columns."
        )
    parser = _Parser(text.strip())
    expression = parser.parse_binary(0, 0)
    if parser.kind != "end":
        raise parser.make_error("an operator such as +")
    return expression


def split_formulas(text: str) -> list[str]:
    """Split `text` at the semicolons that are outside quotes and backticks."""
    return [part.strip() for part in re.findall(r"""(?:`[^`]*`|"[^"]*"|'[^']*'|[^;])+""", text)]


class _Parser:
    """A precedence-climbing parser."""

    def __init__(self, text: str) -> None:
        self.text, self.end = text, 0
        self.kind = self.token = ""
        self.advance()

    def advance(self) -> str:
        """Read the next token and return the previous one."""
        previous_token, self.start = self.token, self.end
        if match := _TOKEN.match(self.text, self.end):
            self.kind, self.end = str(match.lastgroup), match.end()
            self.token = match[self.kind]
        else:
            self.kind, self.token = "end" if self.end == len(self.text) else "unknown", ""
        self.operator = self.token.replace("**", "^") if self.kind == "sign" else ""
        return previous_token

    def make_error(self, expected: str) -> InputError:
        remaining_text = self.text[self.start :].strip()
        location = f"at {remaining_text[:30]!r}" if remaining_text else "at its end"
        return InputError(
            f"Cannot read {self.text[:200]!r}: it needs {expected} {location}. "
            "Put a name that has spaces or signs in backticks, as in `car age`."
        )

    def parse_binary(self, precedence: int, depth: int) -> Expression:
        left = self.parse_operand(depth + 1)
        while _PRECEDENCE.get(operator := self.operator, 0) > precedence:
            depth += 1
            if operator in ("+", "-"):
                parts = [left]
                while (operator := self.operator) in ("+", "-"):
                    self.advance()
                    part = self.parse_binary(_PRECEDENCE["+"], depth)
                    if operator == "+" and str(part).startswith("-"):  # in R, a + -a keeps the term a
                        part = Call("(", (part,))
                    parts.append(Call("-", (part,)) if operator == "-" else part)
                left = Call("+", tuple(parts))
            else:
                self.advance()
                left = Call(
                    operator, (left, self.parse_binary(_PRECEDENCE[operator] - (operator == "^"), depth))
                )
        return left

    def parse_operand(self, depth: int) -> Expression:
        if depth > MAX_NESTING_DEPTH:
            raise InputError(
                f"A formula may nest at most {MAX_NESTING_DEPTH} deep. Compute the column beforehand."
            )
        kind, operator = self.kind, self.operator
        if kind in ("end", "unknown") or (operator and operator not in (*_PREFIX_PRECEDENCE, "(", "[")):
            raise self.make_error("a column, a number or a bracket")
        token = self.advance()
        if operator in _PREFIX_PRECEDENCE:
            return Call(operator, (self.parse_binary(_PREFIX_PRECEDENCE[operator], depth),))
        if operator:
            return self.parse_call("(" if operator == "(" else "c", ")" if operator == "(" else "]", depth)
        if kind == "name" and self.operator == "(":
            self.advance()
            return self.parse_call("factor" if token == "as.factor" else token, ")", depth)
        if kind == "range":
            first, last = (int(end.strip()[:18]) for end in token.split(".."))
            if first > last:
                raise InputError(f"The range {token} runs backwards. Write {last}..{first}.")
            return Constant(range(first, last + 1))
        if kind in ("number", "text"):
            return Constant(float(token) if kind == "number" else token[1:-1])
        return Name(token)

    def parse_call(self, function: str, closing: str, depth: int) -> Call:
        arguments: list[Expression] = []
        keywords = []
        while self.operator != closing or (function == "(" and not arguments):
            argument = self.parse_binary(_PRECEDENCE["~"], depth)
            if self.operator == "=" and isinstance(argument, Name) and function != "(":
                self.advance()
                keywords.append((argument.name, self.parse_binary(_PRECEDENCE["~"], depth)))
            else:
                arguments.append(argument)
            if self.operator == "," and function != "(":
                self.advance()
            elif self.operator != closing:
                raise self.make_error(f"a closing {closing}")
        self.advance()
        return Call(function, tuple(arguments), tuple(keywords))
