"""Formats that store their columns' types: Parquet, Arrow, Stata, SAS and SPSS."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from threading import Lock

import pandas as pd
import pyarrow as pa

from heldout.errors import InputError
from heldout.io.formats.frames import read_frame
from heldout.io.options import ReadOptions
from heldout.io.provenance import check_file_version, get_file_version
from heldout.io.source import ColumnSource
from heldout.messages import format_list

PARQUET_MAGIC = b"PAR1\x15"  # includes a page header byte, since a CSV column could be named PAR1
INT96_UNIT = "us"  # nanoseconds, the default, overflow after the year 2262
_XPORT_RECORD_BYTES = 80
_IGNORED_PATH_PATTERN = re.compile(r"(^|/)(\.|_[^=/]*(/|$)|readme[^/]*$)|\.crc$", re.I)  # not _id=7


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def read_parquet(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    return read_parquet_file(pa.py_buffer(data))


def read_parquet_file(file: Path | pa.Buffer) -> ColumnSource:
    import pyarrow.parquet as pq

    version = get_file_version(file) if isinstance(file, Path) else ()
    parquet_file = pq.ParquetFile(file, coerce_int96_timestamp_unit=INT96_UNIT)
    schema, lock = parquet_file.schema_arrow, Lock()
    names = schema.names

    def read_column(index: int) -> pa.ChunkedArray:
        name = names[index]
        with lock:
            table = parquet_file.read([name])
        if version:
            check_file_version(file, version)
        return table.column(table.schema.get_all_field_indices(name)[names[:index].count(name)])

    return _build_column_source(schema, parquet_file.metadata.num_rows, read_column)


def read_parquet_directory(directory: Path) -> ColumnSource:
    import pyarrow.dataset as ds

    dataset, skipped_names = open_parquet_dataset(directory)
    names = dataset.schema.names
    source = _build_column_source(
        dataset.schema, dataset.count_rows(), lambda index: dataset.to_table({"_": ds.field(names[index])})[0]
    )
    note = (
        f"Only the directory's Parquet files were read, not {format_list(skipped_names)}. If those hold rows too, save "
        "them there as Parquet."
    )
    return replace(source, notes=[note] if skipped_names else [])


def open_parquet_dataset(directory: Path) -> tuple["pa.dataset.Dataset", list[str]]:
    """Return the ordered Parquet files of `directory` under a unified schema, and the names of other files."""
    files, skipped_names = [], []
    for file in directory.rglob("*"):
        name = file.relative_to(directory).as_posix()
        if _IGNORED_PATH_PATTERN.search(name) or (file.is_dir() and not file.is_symlink()):
            continue
        # Hive files have no suffix. A corrupt file with a Parquet suffix must raise an error.
        if file.is_file() and (file.suffix.lower() in (".parquet", ".parq", ".pq") or is_parquet(file)):
            files.append(str(file))
        else:
            skipped_names.append(name)
    if not files:
        raise InputError(f"{directory} is a directory without Parquet files. Name the file to read.")
    # Natural sort: part.10 follows part.9.
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file))
    return open_parquet_files(files, directory), sorted(skipped_names)


def open_parquet_files(files: list[str], base_directory: Path) -> "pa.dataset.Dataset":
    """Return one dataset, with the columns of all `files` and the Hive keys below `base_directory`."""
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    file_format = ds.ParquetFileFormat(coerce_int96_timestamp_unit=INT96_UNIT)
    discovery = ds.FileSystemFactoryOptions(str(base_directory), ds.HivePartitioning.discover())
    factory = ds.FileSystemDatasetFactory(LocalFileSystem(), files, file_format, discovery)
    # By default, Arrow takes the first file's columns and types for those of all.
    file_schemas = [
        fragment.physical_schema for fragment in ds.dataset(files, format=file_format).get_fragments()
    ]
    key_schema = factory.inspect_schemas()[-1]
    # polars also stores each key in the files, where it has its true type.
    keys = pa.schema(
        key for key in key_schema if not all(key.name in schema.names for schema in file_schemas)
    )
    schema = pa.unify_schemas([*file_schemas, keys], promote_options="permissive")
    fields = (field.with_type(pa.large_string()) if _is_unordered(field) else field for field in schema)
    return ds.dataset(
        files,
        schema=pa.schema(fields, schema.metadata),
        format=file_format,
        partitioning=ds.partitioning(keys, flavor="hive"),
        partition_base_dir=str(base_directory),
    )


def _is_unordered(field: pa.Field) -> bool:
    """Return whether `field` is a polars Categorical, whose dictionary order is arbitrary."""
    return any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())


def read_arrow(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    table = (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()
    table.validate(full=True)
    return _build_column_source(table.schema, table.num_rows, table.column)


def _build_column_source(
    schema: pa.Schema, row_count: int, read_column: Callable[[int], pa.ChunkedArray]
) -> ColumnSource:
    """Build a source without the columns that store an unnamed pandas index, which `y ~ .` must not use."""
    columns = [
        (index, field)
        for index, field in enumerate(schema)
        if not re.fullmatch(r"__(index_level_\d+|null_dask_index)__", field.name)
    ]

    def fetch_column(position: int) -> pa.ChunkedArray:
        index, field = columns[position]
        try:
            return read_column(index).cast(pa.large_string()) if _is_unordered(field) else read_column(index)
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"Cannot read the column {field.name}: {error}. Export the file again."
            ) from error

    # Parquet restores a categorical only if its labels are text.
    metadata = (schema.pandas_metadata or {}).get("columns", ())
    categoricals = {column.get("name") for column in metadata if column.get("pandas_type") == "categorical"}
    factors = [field.name for _, field in columns if field.name in categoricals or _is_unordered(field)]
    return ColumnSource([field.name for _, field in columns], row_count, fetch_column, factors=factors)


def read_stata(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Read a Stata file. A column is a factor only if all its values have labels."""
    frame = pd.read_stata(BytesIO(data), convert_categoricals=False)
    try:
        labeled_frame = pd.read_stata(BytesIO(data)).select_dtypes("category")
    except ValueError:
        note = "The value labels were left off, because some repeat. The option factors makes codes levels."
        return replace(_wrap_frame(frame), notes=[note])
    partly_labeled = []
    for column_name, column in labeled_frame.items():
        if all(isinstance(level, str) for level in column.cat.categories):
            frame[column_name] = column
        else:
            partly_labeled.append(column_name)
    return _wrap_frame(frame, partly_labeled)


def read_sas(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    return _wrap_frame(pd.read_sas(BytesIO(data), format="sas7bdat", encoding=options.encoding or "infer"))


def read_sas_transport(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Read an .xpt file with pyreadstat, since pandas drops the last rows of some."""
    import pyreadstat

    if len(data) % _XPORT_RECORD_BYTES:  # pyreadstat would return the rows before the truncation
        raise EOFError("the last record is incomplete")
    encoding = options.encoding or "cp1252"
    frame, _ = pyreadstat.read_xport(BytesIO(data), encoding=encoding, dates_as_pandas_datetime=True)
    return _wrap_frame(frame)


def read_spss(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Read a .sav or .zsav file. User-missing values are missing, and labels follow `read_stata`'s rule."""
    import pyreadstat

    frame, metadata = pyreadstat.read_sav(
        BytesIO(data), encoding=options.encoding, dates_as_pandas_datetime=True
    )
    partly_labeled = []
    for column_name, labels in metadata.variable_value_labels.items():
        codes = frame[column_name]
        if codes.dropna().isin([*labels, ""]).all():
            levels = dict.fromkeys(labels[code] for code in sorted(labels))
            frame[column_name] = pd.Categorical(codes.map(labels), list(levels))
        else:
            partly_labeled.append(column_name)
    return _wrap_frame(frame, partly_labeled)


def _wrap_frame(frame: pd.DataFrame, partly_labeled: Sequence[object] = ()) -> ColumnSource:
    note = f"Only some values of {format_list(partly_labeled)} have labels, so the numbers were read."
    return replace(read_frame(frame), index=None, notes=[note] if partly_labeled else [])
