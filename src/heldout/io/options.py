"""Options that override the reader's inference. The CLI imports this module, so it has no slow imports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypedDict

from heldout.errors import InputError

SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " ", "\\s+": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a table. Any that is unset is inferred, and the notes report the inference.

    Parameters
    ----------
    sep : str, optional
        The field separator: one character, "tab", or "space" for any run of whitespace.
    decimal : {".", ","}, optional
        The decimal mark.
    encoding : str, optional
        The encoding of a text file, such as "cp1250".
    sheet : str, optional
        The sheet of a workbook, by name or by number from 1; or the data frame in an R file, by name.
    header : int, optional
        The line or row of the column names, counted from 1; 0 if there is none.
    footer : int, optional
        The number of non-empty rows to drop at the end; 0 keeps them all.
    row_names : bool, optional
        Whether the first column holds row names, which are dropped.
    na : tuple of str
        Additional markers of a missing value, such as "-200".
    dates : {"dmy", "mdy", "ymd"}, optional
        The order of day, month and year in dates.
    factors : tuple of str
        The columns to read as labels, without parsing them.
    years_from : int, optional
        The earliest year that two digits can denote: with 1930, 30 is 1930 and 29 is 2029.

    Examples
    --------
    >>> ReadOptions(sep="semicolon", decimal=",").sep
    ';'
    """

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: int | None = None
    footer: int | None = None
    row_names: bool | None = None
    na: tuple[str, ...] = ()
    dates: str | None = None
    factors: tuple[str, ...] = ()
    years_from: int | None = None

    def __post_init__(self) -> None:
        # Accept scalars such as na=-200, factors="zip" and sheet=2.
        for name in ("na", "factors"):
            value = getattr(self, name)
            is_iterable = hasattr(value, "__iter__") and not isinstance(value, str)
            items = value if is_iterable else [] if value is None else [value]
            object.__setattr__(self, name, tuple(str(item).strip() for item in items))
        if self.sheet is not None:
            object.__setattr__(self, "sheet", str(self.sheet))
        if self.sep is not None:
            sep = SEPARATOR_ALIASES.get(str(self.sep), str(self.sep))
            if len(sep) != 1 or not sep.isascii() or sep in '"\r\n\0':
                raise InputError(f"The option sep takes one ASCII character, tab or space, not {sep!r}.")
            object.__setattr__(self, "sep", sep)
        if self.decimal not in (None, ".", ","):
            raise InputError(f'The option decimal takes "." or ",", not {self.decimal!r}.')
        if self.dates not in (None, "dmy", "mdy", "ymd"):
            raise InputError(f"The option dates takes dmy, mdy or ymd, not {self.dates!r}.")
        if self.years_from is not None and self.years_from not in range(1000, 9900):
            raise InputError(f"The option years_from takes a year such as 1930, not {self.years_from!r}.")
        for name, count in (("header", self.header), ("footer", self.footer)):
            if count is not None and (not isinstance(count, int) or count < 0):
                raise InputError(f"The option {name} takes an integer of at least 0, not {count!r}.")


class ReadKwargs(TypedDict, total=False):
    """The fields of `ReadOptions`, as keyword arguments."""

    sep: str
    decimal: Literal[".", ","]
    encoding: str
    sheet: str | int
    header: int
    footer: int
    row_names: bool
    na: str | float | Iterable[str | float]
    dates: Literal["dmy", "mdy", "ymd"]
    factors: str | Iterable[str]
    years_from: int


DEFAULT_READ_OPTIONS = ReadOptions()
