"""Reads typed columns: a table in memory, or a Parquet file."""

import os
import reprlib
import struct
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from gym_loop._logs.cells import missing
from gym_loop._logs.files import import_arrow
from gym_loop._logs.parts import Coded, Column, Part, Wanted, encode, length
from gym_loop._steps.columns import as_column

_PANDAS_INDEX = "__index_level_0__"
_HIVE_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def read_table(table: Any, wanted: Wanted) -> Part:
    if hasattr(table, "collect_schema") and hasattr(table, "collect"):  # A lazy Polars frame.
        table = table.collect()
    if any(getattr(getattr(table, "index", None), "names", ())):  # pandas has columns there too.
        table = table.reset_index([x for x in table.index.names if x and x not in table])
    if isinstance(table, Mapping):
        names = list(table)
    elif hasattr(table, "columns"):
        names = list(getattr(table, "column_names", table.columns))
    else:
        raise TypeError(
            f"source must be a path, a table or a dict of columns, got {reprlib.repr(table)}"
        )
    found = {key: names[i] for key, i in wanted.positions(names, None).items()}
    columns = {name: _column(name, table[name]) for name in found.values()}
    lengths = {name: length(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns must have one length, got {lengths}")
    part = Part(None, {key: columns[name] for key, name in found.items()}, max(lengths.values()))
    others = [name for name in names if name not in columns]
    return _without_blank_rows(part, others, lambda name: _column(name, table[name]))


def read_parquet(path: str, wanted: Wanted, encoding: str) -> Part:
    """A folder called ``name=value`` gives a column, unless the file has one of that name."""
    arrow = import_arrow("Reading a Parquet file")
    try:
        with arrow.OSFile(path) as stream:
            return _read_parquet(path, arrow.parquet.ParquetFile(stream), wanted)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from None
    finally:
        arrow.default_memory_pool().release_unused()


def _read_parquet(path: str, file: Any, wanted: Wanted) -> Part:
    def fetch(name: str) -> Column:
        column = file.read([name], use_threads=False).column(name)
        if name in intervals:
            return encode([raw and _interval(raw) for raw in column.to_pylist()])
        return _arrow_column(column)

    intervals = {leaf.path for leaf in file.schema if leaf.converted_type == "INTERVAL"}
    own, n = file.schema_arrow.names, file.metadata.num_rows
    taken = {name.casefold() for name in own}
    pairs = [x.split("=", 1) for x in Path(os.path.abspath(path)).parent.parts if "=" in x]
    folders = {name: unquote(value) for name, value in pairs if name.casefold() not in taken}
    names = [*own, *folders]
    found = {key: names[i] for key, i in wanted.positions(names, path).items()}
    part = Part(path, {key: fetch(name) for key, name in found.items() if name in own}, n)
    others = [name for name in own if name not in found.values()]
    part = _without_blank_rows(part, others, fetch)
    for key, name in found.items():
        if name in folders:
            value = None if folders[name] in _HIVE_NULLS else folders[name]
            part.columns[key] = Coded([value], np.zeros(len(part), np.intc))
            part.untyped.add(key)
    return part


def _interval(raw: bytes) -> timedelta:
    """Arrow leaves this type of Parquet's as bytes."""
    months, days, milliseconds = struct.unpack("<III", raw)
    return timedelta(days=30 * months + days, milliseconds=milliseconds)


def _without_blank_rows(part: Part, others: list[Any], fetch: Callable[[Any], Column]) -> Part:
    """A row is blank only if the ``others``, which are not otherwise read, are empty too."""
    blank = np.full(part.n_records, bool(part.columns))
    for column in part.columns.values():
        blank &= missing(column)
        if not blank.any():
            return part
    for name in others:
        if name != _PANDAS_INDEX:
            blank &= missing(fetch(name))
    part.rows, part.n_blank = np.flatnonzero(~blank), int(blank.sum())
    for key, column in part.columns.items():
        if isinstance(column, Coded):
            part.columns[key] = Coded(column.values, column.codes[part.rows])
        else:
            part.columns[key] = column[part.rows]
    return part


def _column(name: Any, given: Any) -> Column:
    if hasattr(given, "dictionary_encode"):
        return _arrow_column(given)
    column = as_column(f"the column {name!r}", given)
    if not isinstance(column, np.ndarray):
        return encode(column)
    if column.ndim == 1 and column.dtype.kind in "biufMm":
        return column
    return encode(column.tolist())


def _arrow_column(column: Any) -> Column:
    import pyarrow as arrow

    kind, types = column.type, arrow.types
    if types.is_dictionary(kind):
        return _arrow_column(column.cast(kind.value_type))
    whole = (types.is_integer(kind) or types.is_boolean(kind)) and not column.null_count
    timed = types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind)
    if whole or timed or types.is_floating(kind):
        return np.asarray(column)
    try:
        coded = column.dictionary_encode(null_encoding="encode")
    except arrow.ArrowNotImplementedError:  # It has lists or structs.
        return encode(column.to_pylist())
    if isinstance(coded, arrow.ChunkedArray):
        coded = coded.combine_chunks()
    return Coded(coded.dictionary.to_pylist(), np.asarray(coded.indices))
