"""R's .rds and .rda files."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd

from heldout.errors import InputError
from heldout.io.formats.frames import read_frame
from heldout.io.options import ReadOptions
from heldout.io.source import ColumnSource
from heldout.messages import format_list, format_suggestion

_SECONDS_BY_UNIT = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def read_r_data(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Read the only data frame in the file, or the one that `options.sheet` names."""
    import rdata

    constructors: Any = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "factor": _convert_factor,
        "ordered": _convert_factor,
        "Date": lambda values, _: _convert_seconds(values, _SECONDS_BY_UNIT["days"], "datetime64[ms]"),
        "POSIXct": lambda values, _: _convert_seconds(values, 1, "datetime64[ms]"),
        "difftime": lambda values, attributes: _convert_seconds(
            values, _SECONDS_BY_UNIT[attributes["units"][0]], "timedelta64[ms]"
        ),
        "integer64": _convert_integer64,
    }
    with warnings.catch_warnings(action="ignore"):  # rdata warns of each subclass, such as a tibble
        parsed = rdata.parser.parse_file(BytesIO(data), extension=".rda" if data[:2] == b"RD" else ".rds")
        content = rdata.conversion.convert(parsed, constructors, default_encoding=options.encoding or "utf-8")
    objects = content if isinstance(content, Mapping) else {name: content}
    frames = {str(key): value for key, value in objects.items() if isinstance(value, pd.DataFrame)}
    if not frames:
        raise InputError(f"{name} is an R data file without a data frame. Convert it with as.data.frame.")
    if len(frames) > 1 and options.sheet not in frames:
        hint = (
            format_suggestion(options.sheet, list(frames))
            if options.sheet
            else "Name one in the option sheet."
        )
        raise InputError(f"{name} holds several data frames: {format_list(frames)}. {hint}")
    frame = frames.get(options.sheet or "", next(iter(frames.values())))
    return replace(read_frame(frame.reset_index(drop=True)), index=None)


def _convert_factor(codes: Any, attributes: Mapping[str, Any]) -> pd.Categorical:
    """Convert all codes at once. A level that is itself NA becomes missing."""
    level_codes, levels = pd.factorize(np.asarray(attributes["levels"], object))
    return pd.Categorical.from_codes(np.append(-1, level_codes)[np.ma.filled(codes, 0)], levels)


def _convert_seconds(values: Any, seconds_per_unit: int, dtype: str) -> Any:
    milliseconds = np.ma.filled(values.astype(float), np.nan) * seconds_per_unit * 1000
    return pd.array(np.round(milliseconds).astype(dtype))


def _convert_integer64(values: Any, _: Mapping[str, Any]) -> Any:
    """bit64 stores each integer in the bits of a double, with the minimum for NA."""
    integers = np.asarray(values, np.float64).view(np.int64)
    return pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min)
