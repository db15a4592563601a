"""A table whose columns are typed lazily, and `read_table`, which types them all."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import Any, TypeVar, Unpack

import pandas as pd
import pyarrow as pa

from heldout.caching import cached_property
from heldout.errors import InputError
from heldout.io.columns.arrays import is_text
from heldout.io.columns.cells import ParseContext, normalize_text, quote_cell
from heldout.io.columns.column import Column, parse_column
from heldout.io.columns.numbers import infer_decimal_mark
from heldout.io.columns.series import to_series
from heldout.io.conventions import ReadConventions
from heldout.io.files import read_path
from heldout.io.formats.frames import read_frame
from heldout.io.options import DEFAULT_READ_OPTIONS, ReadKwargs, ReadOptions
from heldout.io.source import ColumnSource
from heldout.messages import format_list, format_suggestion
from heldout.parallel import map_tasks
from heldout.typing import FilePath

T = TypeVar("T")

_ATTRS_KEY = "heldout"
_MIN_PARALLEL_ROW_COUNT = 50_000
_JOINED_VALUES_PATTERN = re.compile(r"[,;]|\d\s+-?\d")
_MULTIPLE_VALUES_HINT = "For several, repeat the flag, or give a list in Python."


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns that are typed, and so can raise an error, only when they are read.

    `read_metadata` is what `read_table` stored on a frame: its notes on the typed columns, and the options for
    those that it left as text. `defaults` resolve ambiguous cells, and `detected` accumulates the conventions
    of the columns that have been read.
    """

    source: ColumnSource = field(repr=False)
    options: ReadOptions = DEFAULT_READ_OPTIONS
    read_metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    defaults: ReadConventions = field(default_factory=ReadConventions, repr=False)
    detected: ReadConventions = field(default_factory=ReadConventions, repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.source.names)

    @property
    def row_count(self) -> int:
        return self.source.row_count

    @property
    def index(self) -> Any:
        """The index of a pandas frame, or None."""
        return self.source.index

    def resolve_name(self, name: str) -> str:
        """Return the column name that matches `name`. Whitespace and case matter only if they distinguish columns."""
        if name in self._column_indices:
            return name
        for key in (normalize_text, _casefold_name):
            matches = [column for column in self.source.names if key(column) == key(name)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise InputError(
                    f"{name} could be the column {' or '.join(map(repr, matches))}. Spell it exactly."
                )
        if _casefold_name(name) in map(_casefold_name, self.source.empty_names):
            raise InputError(f"The column {name} is empty. Fill it in, or leave it out.")
        advice = format_suggestion(name, self.names)
        # A formula parses CO(GT) as a function call, and PT08.S1-raw as a difference.
        if truncated_matches := [column for column in self.names if name in re.split(r"[-+*/^():]", column)]:
            advice = f"Did you mean `{truncated_matches[0]}`, which needs its backticks in a formula?"
        if self.source.is_untyped and not advice.endswith("?"):
            advice += " If the names are in another line, set the option header."
        raise InputError(f"There is no column named {name}. {advice}")

    def resolve_options(self) -> "Table":
        """Return a copy with `factors` resolved and extended by the source's, and notes on ambiguous `na` markers."""
        source, options = self.source, self.options
        if not (options.factors or options.na or source.factors):
            return self
        factors = (*map(self._resolve_factor_name, options.factors), *source.factors)
        # Such a marker cannot be split, since -200,0 is one number with a decimal comma.
        joined_markers = filter(_JOINED_VALUES_PATTERN.search, options.na)
        notes = [
            *source.notes,
            *(
                f"The option na took {quote_cell(marker)} as one mark. {_MULTIPLE_VALUES_HINT}"
                for marker in joined_markers
            ),
        ]
        return replace(self, source=replace(source, notes=notes), options=replace(options, factors=factors))

    def _resolve_factor_name(self, name: str) -> str:
        try:
            return self.resolve_name(name)
        except InputError as error:
            if not _JOINED_VALUES_PATTERN.search(name):
                raise
            raise InputError(
                f"The option factors took {quote_cell(name)} as one name, which no column has. {_MULTIPLE_VALUES_HINT}"
            ) from error

    def get_conventions(self) -> ReadConventions:
        """Return the conventions of the columns read so far, including those that `read_table` typed."""
        inherited = ReadConventions(**self.read_metadata.get("conventions", {}))
        return ReadConventions(
            inherited.decimal_marks | self.detected.decimal_marks,
            inherited.date_orders | self.detected.date_orders,
        )

    def apply_conventions(self, conventions: ReadConventions) -> "Table":
        """Return a table that resolves ambiguous cells by `conventions`.

        A decimal mark that one column contradicts is dropped for all, since the file has another locale.
        """
        if conventions == ReadConventions():
            return self
        names = {_casefold_name(name): name for name in self.names} | {name: name for name in self.names}

        def match_names(values: Mapping[str, str]) -> dict[str, str]:
            pairs = (
                (names.get(name) or names.get(_casefold_name(name)), value) for name, value in values.items()
            )
            return {name: value for name, value in pairs if name}

        marks = match_names(conventions.decimal_marks)
        contradicted = {mark for name, mark in marks.items() if self._detect_mark(name) not in (None, mark)}
        marks = {name: mark for name, mark in marks.items() if mark not in contradicted}
        return replace(self, defaults=ReadConventions(marks, match_names(conventions.date_orders)))

    def _detect_mark(self, name: str) -> str | None:
        column = self._fetch_column(name) if self.source.is_untyped else None
        return (
            infer_decimal_mark(column[:200])
            if isinstance(column, pa.ChunkedArray) and is_text(column)
            else None
        )

    def get_labels(self, name: str) -> Sequence[str]:
        (column,) = self.read_columns([name], [name])[0].values()
        return column.levels

    def read_columns(
        self, names: Iterable[str], factor_names: Iterable[str] = ()
    ) -> tuple[dict[str, Column], list[str]]:
        """Return the typed columns, keyed by `names`, and the notes. Those in `factor_names` become factors."""
        resolved_names = {name: self.resolve_name(name) for name in names}
        factor_set = {self.resolve_name(name) for name in factor_names}
        contexts = {column: self._make_context(column) for column in resolved_names.values()}
        columns = self._map_columns(
            lambda context: self._parse_column(context, context.name in factor_set), contexts
        )
        notes = self._collect_notes(contexts)
        return {name: columns[column] for name, column in resolved_names.items()}, notes

    def to_frame(self) -> pd.DataFrame:
        """Type every column, and store in `attrs` the metadata that `open_table` restores."""
        contexts = {name: self._make_context(name) for name in self.names}

        def convert_column(context: ParseContext) -> tuple[Any, bool]:
            return to_series(self._fetch_column(context.name), context, context.name in self.options.factors)

        columns = self._map_columns(convert_column, contexts)
        frame = pd.DataFrame({name: values for name, (values, _) in columns.items()}, copy=False)
        text_names = [name for name, (_, is_typed) in columns.items() if not is_typed]
        column_notes = {name: context.notes for name, context in contexts.items() if context.notes}
        frame.attrs[_ATTRS_KEY] = {  # JSON values only, since pandas saves them in Parquet files
            "notes": list(self.source.notes),
            "columns": {name: notes for name, notes in column_notes.items() if name not in text_names},
            "text": text_names,
            "options": asdict(self.options),
            "default_decimal": self.source.default_decimal,
            "conventions": asdict(self.get_conventions()),
        }
        return frame

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.source.names)}

    def _make_context(self, name: str) -> ParseContext:
        if name in self.read_metadata.get("text", ()) and self.options == DEFAULT_READ_OPTIONS:
            context = ParseContext(
                name, ReadOptions(**self.read_metadata["options"]), self.read_metadata.get("default_decimal")
            )
        else:
            notes = list(self.read_metadata.get("columns", {}).get(name, ()))
            context = ParseContext(
                name, self.options, self.source.default_decimal, self.source.format_location, notes
            )
        return replace(
            context,
            default_decimal=self.defaults.decimal_marks.get(name, context.default_decimal),
            date_order=self.defaults.date_orders.get(name),
            detected=self.detected,
        )

    def _fetch_column(self, name: str) -> Any:
        return self.source.fetch_column(self._column_indices[name])

    def _parse_column(self, context: ParseContext, as_factor: bool = False) -> Column:
        verbatim = context.name in self.options.factors
        declared_text = not self.source.is_untyped and context.name not in self.read_metadata.get("text", ())
        return parse_column(
            self._fetch_column(context.name),
            context,
            as_factor=as_factor,
            verbatim=verbatim,
            declared_text=declared_text,
        )

    def _map_columns(
        self, function: Callable[[ParseContext], T], contexts: Mapping[str, ParseContext]
    ) -> dict[str, T]:
        map_function = map if self.row_count < _MIN_PARALLEL_ROW_COUNT else map_tasks
        return dict(zip(contexts, map_function(function, list(contexts.values())), strict=True))

    def _collect_notes(self, contexts: Mapping[str, ParseContext]) -> list[str]:
        names_by_clause = defaultdict(list)
        for name, context in contexts.items():
            for clause in dict.fromkeys(context.notes):
                names_by_clause[clause].append(name)
        column_notes = [f"In {format_list(names)}, {clause}" for clause, names in names_by_clause.items()]
        return [*self.read_metadata.get("notes", ()), *self.source.notes, *column_notes]


def open_table(data: Any, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Table:
    """Open a path ("-" for standard input), a frame of any library or a dict of columns as a `Table`."""
    if isinstance(data, Table):
        return data
    source = read_path(data, options) if isinstance(data, str | PathLike) else read_frame(data)
    if not source.names:
        raise InputError("The table is empty: it has no columns.")
    if not source.row_count:
        raise InputError("The table has column names, but no rows.")
    if len(set(source.names)) < len(source.names):
        source = _deduplicate_names(source)
    read_metadata = data.attrs.get(_ATTRS_KEY, {}) if isinstance(data, pd.DataFrame) else {}
    return Table(source, options, read_metadata).resolve_options()


def read_table(path: FilePath, **overrides: Unpack[ReadKwargs]) -> pd.DataFrame:
    """Read a table: text, Excel, Parquet, Arrow, R, SPSS, Stata or SAS, compressed or not.

    Parameters
    ----------
    path : str or path-like
        A file, a directory of Parquet files, or "-" for standard input.
    **overrides
        Any of `sep`, `decimal`, `encoding`, `sheet`, `header`, `footer`, `row_names`, `na`, `dates`,
        `factors` and `years_from`, as `ReadOptions` describes them.

    Returns
    -------
    pandas.DataFrame
        Columns of numbers, dates, booleans or categoricals. A column that is ambiguous, or would lose digits,
        stays text. ``attrs["heldout"]`` holds notes on what was inferred, which later results repeat.

    Raises
    ------
    InputError
        If the file is missing, damaged or not a table.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     path = Path(directory) / "sales.csv"
    ...     _ = path.write_text("region;paid\\nNorth;1.234,50\\nSouth;-200\\n")
    ...     read_table(path, na=-200)["paid"].tolist()
    [1234.5, nan]
    """
    option_names = list(ReadKwargs.__annotations__)
    if unknown_names := [name for name in overrides if name not in option_names]:
        raise InputError(
            f"read_table has no option {unknown_names[0]}. {format_suggestion(unknown_names[0], option_names)}"
        )
    read_kwargs: dict[str, Any] = dict(overrides)
    return open_table(path, ReadOptions(**read_kwargs)).to_frame()


def _casefold_name(name: str) -> str:
    return normalize_text(name).casefold()


def _deduplicate_names(source: ColumnSource) -> ColumnSource:
    """Rename repeated columns as R and pandas do: the second x becomes x.1."""
    used_names, next_suffixes = set(source.names), defaultdict[str, int](int)
    names, renamed = [], []
    for name in source.names:
        unique_name = name
        if name in next_suffixes:
            while unique_name in used_names:
                unique_name = f"{name}.{next_suffixes[name]}"
                next_suffixes[name] += 1
            used_names.add(unique_name)
            renamed.append(unique_name)
        next_suffixes[name] = next_suffixes[name] or 1
        names.append(unique_name)
    note = f"Some column names repeat, so the later columns are called {format_list(renamed)}."
    return replace(source, names=names, notes=[*source.notes, note])
