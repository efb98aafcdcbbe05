"""The users' tables to Arrow, and the results back to the same kind."""

import os
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

# Carried through a run, so that its rows can be put back in their order.
ROW = "undrift_row"
# The types of these columns are those of every run, whatever the table had.
OWN = ("device", "episode", "time", "status", "non_finite")


def _is_of(table: object, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(table, getattr(sys.modules[library], kind))


def as_paths(logs: object) -> list[str] | None:
    items: Any = logs if isinstance(logs, list | tuple) else [logs]
    return [os.fspath(item) for item in items] if all(isinstance(item, str | os.PathLike) for item in items) else None


def _index_names(frame: Any) -> list[str | None]:
    """For each level of the index, the column that it becomes, if any."""
    is_dated = _is_of(frame.index, "pandas", "DatetimeIndex")
    wanted = [name or ("time" if is_dated else None) for name in frame.index.names]
    return [None if name is None or name in frame.columns else str(name) for name in wanted]


def as_arrow(table: Any, what: str) -> pa.Table:
    if _is_of(table, "pandas", "DataFrame"):
        arrow = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
        for level, name in enumerate(_index_names(table)):
            if name is not None:
                arrow = arrow.append_column(name, pa.array(table.index.get_level_values(level)))
        return arrow
    if _is_of(table, "polars", "LazyFrame"):
        table = table.collect()
    if not hasattr(table, "__arrow_c_stream__") or hasattr(table, "dtype"):
        raise TypeError(f"{what} must be a pandas, Polars or pyarrow table, or paths, not {type(table).__name__}.")
    return pa.RecordBatchReader.from_stream(table).read_all()


def numbered(table: pa.Table) -> pa.Table:
    table = table.drop_columns(ROW) if ROW in table.column_names else table
    return table.append_column(ROW, pa.array(np.arange(len(table))))


def _read_file(path: pathlib.Path, types: dict[str, pa.DataType]) -> pa.Table:
    if path.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(path).read()
    if path.suffix == ".csv":
        options = pyarrow.csv.ConvertOptions(
            column_types=types | {"device": pa.string()}, null_values=[""], strings_can_be_null=True
        )
        return pyarrow.csv.read_csv(path, convert_options=options)
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def _is_text(kind: pa.DataType) -> bool:
    return _without_views(kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def text_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _is_text(field.type)]


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars holds text and bytes as views, of which pyarrow cannot pick rows."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_without_views(field.type))

    if pa.types.is_struct(kind):
        return pa.struct([inner(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind):
        return pa.list_(inner(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def read(folder: pathlib.Path, texts: Iterable[str] = ()) -> pa.Table:
    """Device by device, each in the order in which its rows were written. In CSV, the columns `texts` stay text."""
    paths = [*folder.glob("part-*"), *folder.glob("[!.]*/part-*")]
    types = {name: pa.string() for name in texts if name != "time"}
    parts = [_read_file(path, types) for path in sorted(paths, key=lambda path: path.name)]
    table = pa.concat_tables(parts, promote_options="permissive").replace_schema_metadata()
    table = table.cast(pa.schema([field.with_type(_without_views(field.type)) for field in table.schema]))
    order = next((name for name in (ROW, "device") if name in table.column_names), None)
    return table if order is None else table.take(pc.sort_indices(table[order]))


def _as_pandas(table: pa.Table, logs: Any) -> Any:
    """NumPy has no missing integer, so pyarrow alone would turn such columns into floats, and round them."""
    pandas = sys.modules["pandas"]
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        given = logs.dtypes.get(name)
        is_nullable = hasattr(given, "__from_arrow__") and pa.array(logs[name].iloc[:0]).type == column.type
        if is_nullable:
            columns[name] = given.__from_arrow__(column)
        elif isinstance(given, pandas.CategoricalDtype) and name not in OWN and _is_text(column.type):
            columns[name] = column.cast(pa.large_string()).to_pandas().astype(given)
        elif pa.types.is_integer(column.type) and column.null_count > 0:
            kind = str(column.type).replace("int", "Int").replace("uInt", "UInt")
            columns[name] = pandas.api.types.pandas_dtype(kind).__from_arrow__(column)
        else:
            columns[name] = column.to_pandas(integer_object_nulls=True)
    return pandas.DataFrame(columns)


def _as_polars(table: pa.Table, logs: Any) -> Any:
    polars = sys.modules["polars"]
    given = {name: kind for name, kind in logs.collect_schema().items() if kind in (polars.Categorical, polars.Enum)}
    labels = {name: given[name] for name in text_columns(table.schema) if name in given and name not in OWN}
    return polars.from_arrow(table).cast(labels)


def like(table: pa.Table, logs: Any, is_numbered: bool = False) -> Any:
    rows = table[ROW].to_numpy() if is_numbered and ROW in table.column_names else None
    table = table if rows is None else table.drop_columns(ROW)
    if _is_of(logs, "pandas", "DataFrame"):
        # Only `corrected` has the columns of the logs; another table may merely share a name.
        frame = _as_pandas(table, logs if rows is not None else logs.iloc[:, :0])
        if rows is not None:
            frame.index = logs.index[rows]
            # pandas refuses to group or sort by a name that is both a level and a column.
            frame = frame.drop(
                columns=[name for name in _index_names(logs) if name in logs.index.names], errors="ignore"
            )
        return frame
    if _is_of(logs, "polars", "DataFrame") or _is_of(logs, "polars", "LazyFrame"):
        return _as_polars(table, logs) if rows is not None else sys.modules["polars"].from_arrow(table)
    return table


def without_prefix(table: pa.Table, name: str, prefix: str) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, pc.replace_substring(table[name], prefix, ""))
