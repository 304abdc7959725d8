"""Gets columns out of a log: a table in memory, or files that DuckDB reads."""

import glob
import json
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.columns import as_column
from gym_loop._extras import missing_extra

# Each takes the paths as its one parameter. Text is typed later, so no date's form is guessed here.
_TEXT = """read_csv($1, header = true, all_varchar = true, quote = '"', comment = '',
    union_by_name = true, hive_partitioning = false)"""
_JSON = """read_json($1, sample_size = -1, union_by_name = true, hive_partitioning = false,
    dateformat = '%Y-%m-%d', timestampformat = '%Y-%m-%d %H:%M:%S')"""
_PARQUET = "read_parquet($1, union_by_name = true)"
_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], _TEXT),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _JSON),
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
}
_OFFLINE: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class Source(NamedTuple):
    """A log that is open.

    Attributes:
        names: Those of its columns.
        fetch: From positions in ``names`` to those columns.
        untyped: Whether everything in it is text, numbers too.
    """

    names: list[Any]
    fetch: Callable[[list[int]], list[Array]]
    untyped: bool = False


def open_source(source: Any) -> Source:
    if isinstance(source, str | os.PathLike):
        return _files(os.path.expanduser(source))
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # A lazy Polars frame.
        source = source.collect()
    if any(getattr(getattr(source, "index", None), "names", ())):  # pandas has columns there too.
        source = source.reset_index([x for x in source.index.names if x and x not in source])
    if isinstance(source, Mapping):
        names = list(source)
    elif hasattr(source, "columns"):
        names = list(getattr(source, "column_names", source.columns))
    else:
        raise TypeError(
            f"source must be a path, a table or a dict of columns, got {reprlib.repr(source)}"
        )
    return Source(names, lambda positions: [_array(names[i], source[names[i]]) for i in positions])


def _array(name: Any, given: Any) -> Array:
    column = as_column(f"the column {name!r}", given)
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return column
    return np.fromiter(column, dtype=object)


def _files(pattern: str) -> Source:
    try:
        import duckdb
    except ImportError as error:
        raise missing_extra("Reading a log file", "duckdb", "logs") from error

    # Only files of this machine get to DuckDB, which would otherwise take a URL for a download.
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    if not (paths := sorted(filter(os.path.isfile, paths), key=_by_numbers)):
        raise FileNotFoundError(f"no such file: {pattern}")
    endings = {Path(re.sub(r"\.(gz|zst)$", "", path.lower())).suffix for path in paths}
    if len(readers := {_READERS.get(ending) for ending in endings}) > 1 or None in readers:
        raise ValueError(
            f"cannot read {pattern}: files must be of one kind among {' '.join(_READERS)}, got "
            f"{' and '.join(map(repr, sorted(endings)))}"
        )
    (reader,), exact = readers, [glob.escape(os.path.abspath(path)) for path in paths]

    def query(sql: str) -> list[Array]:
        try:
            with duckdb.connect(config=_OFFLINE) as connection:
                connection.execute("SET enable_progress_bar = false")
                return list(
                    connection.execute(f"{sql} FROM {reader}", [exact]).fetchnumpy().values()
                )
        except duckdb.Error as error:
            cause = " ".join(str(error).split("Possible ")[0].split())[:400]
            raise ValueError(f"cannot read {pattern} as a table in UTF-8: {cause}") from None

    names, kinds = (column.tolist() for column in query("DESCRIBE")[:2])

    def fetch(positions: list[int]) -> list[Array]:
        columns = query("SELECT " + ", ".join(f"#{i + 1} AS c{i}" for i in positions))
        # Where JSON's values differ in type, DuckDB leaves each as it is written.
        loads = np.frompyfunc(json.loads, 1, 1)
        pairs = zip(positions, columns, strict=True)
        return [loads(np.ma.filled(x, "null")) if kinds[i] == "JSON" else x for i, x in pairs]

    return Source(names, fetch, reader == _TEXT)


def _by_numbers(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
