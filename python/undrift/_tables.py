"""The users' tables to Arrow, and the results back to the same kind."""

import os
import pathlib
import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

# Carried through a run, so that its rows can be put back in their order.
ROW = "undrift_row"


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


def _read_file(path: pathlib.Path) -> pa.Table:
    if path.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(path).read()
    if path.suffix == ".csv":
        return pyarrow.csv.read_csv(path, convert_options=pyarrow.csv.ConvertOptions(column_types={"device": "string"}))
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def read(folder: pathlib.Path) -> pa.Table:
    """Device by device, each in the order in which its rows were written."""
    parts = [_read_file(path) for path in sorted(folder.rglob("part-*"), key=lambda path: path.name)]
    table = pa.concat_tables(parts, promote_options="permissive").replace_schema_metadata()
    order = next((name for name in (ROW, "device") if name in table.column_names), None)
    return table if order is None else table.take(pc.sort_indices(table[order]))


def like(table: pa.Table, logs: Any, is_numbered: bool = False) -> Any:
    rows = table[ROW].to_numpy() if is_numbered and ROW in table.column_names else None
    table = table if rows is None else table.drop_columns(ROW)
    if _is_of(logs, "pandas", "DataFrame"):
        frame = table.to_pandas()
        if rows is not None:
            frame.index = logs.index[rows]
            # pandas refuses to group or sort by a name that is both a level and a column.
            frame = frame.drop(
                columns=[name for name in _index_names(logs) if name in logs.index.names], errors="ignore"
            )
        return frame
    if _is_of(logs, "polars", "DataFrame") or _is_of(logs, "polars", "LazyFrame"):
        return sys.modules["polars"].from_arrow(table)
    return table


def without_prefix(table: pa.Table, name: str, prefix: str) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, pc.replace_substring(table[name], prefix, ""))
