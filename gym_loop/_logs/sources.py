"""Gets the wanted columns of a log, from a table or from any number of files."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gym_loop._logs.cells import Cells, as_coded
from gym_loop._logs.delimited import read_delimited
from gym_loop._logs.files import find_files
from gym_loop._logs.json_lines import read_json
from gym_loop._logs.parts import Coded, Column, Key, Part, Wanted, encode, length
from gym_loop._logs.tables import read_parquet, read_table

_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
}
_EXACT_IN_A_FLOAT = 2**53


class Log(NamedTuple):
    """The rows of a log that are not blank.

    Attributes:
        columns: By argument of `read_log`, the columns that it names and the log has.
        remarks: What to warn of.
    """

    columns: dict[str, list[Cells]]
    n_rows: int
    remarks: list[str]


def read_source(source: Any, wanted: Wanted, encoding: str) -> Log:
    if isinstance(source, str | os.PathLike):
        parts = _read_files(os.path.expanduser(source), wanted, encoding)
    else:
        parts = [read_table(source, wanted)]
    for part in parts:
        _check_account(part)
    remarks = [remark for part in parts for remark in part.remarks]
    if not (parts := [part for part in parts if len(part)]):
        raise ValueError("the log has no rows")
    columns: dict[str, list[Cells]] = {}
    for key in wanted.keys:
        if any(key in part.columns for part in parts):
            untyped = all(key in part.untyped for part in parts if key in part.columns)
            column = _join([_column_of(part, key) for part in parts])
            cells = Cells(column, partial(_where, parts, key.name), untyped)
            columns.setdefault(key.argument, []).append(cells)
    for part in parts:
        part.columns.clear()  # Only its lines are needed from here on.
    return Log(columns, sum(map(len, parts)), remarks)


def _read_files(pattern: str, wanted: Wanted, encoding: str) -> list[Part]:
    paths = find_files(pattern)
    endings = {Path(re.sub(r"\.(gz|zst)$", "", path.lower())).suffix for path in paths}
    readers = {_READERS.get(ending) for ending in endings}
    if (read := readers.pop()) is None or readers:
        raise ValueError(
            f"cannot read {pattern}: files must be of one kind among {' '.join(_READERS)}, got "
            f"{' and '.join(map(repr, sorted(endings)))}"
        )
    parts = [read(path, wanted, encoding) for path in paths]
    if read is read_parquet:
        _widen_to_text(parts, wanted)
    return parts


def _widen_to_text(parts: list[Part], wanted: Wanted) -> None:
    """Each file has its own schema, so the id 7 may be a number in one and text in the next."""
    for key in wanted.keys:
        columns = [part.columns.get(key) for part in parts]
        if any(isinstance(x, Coded) and str in map(type, x.values) for x in columns):
            for part in parts:
                if key in part.columns:
                    values, codes = as_coded(part.columns[key])
                    texts = [str(x) if type(x) is int else x for x in values]
                    part.columns[key] = Coded(texts, codes)


def _check_account(part: Part) -> None:
    """Each record is blank or is in every column. A reader raises for any other."""
    for key, column in part.columns.items():
        if length(column) + part.n_blank != part.n_records:
            raise RuntimeError(
                f"{part.path or 'the table'} has {part.n_records:,} rows, {part.n_blank:,} of them "
                f"blank, but {length(column):,} were read of the column {key.name!r}"
            )


def _where(parts: list[Part], name: Any, position: int) -> str:
    for part in parts:
        if position < len(part):
            break
        position -= len(part)
    return part.where(position, name)


def _column_of(part: Part, key: Key) -> Column:
    if key in part.columns:
        return part.columns[key]
    return Coded([None], np.zeros(len(part), np.intc))


def _join(columns: list[Column]) -> Column:
    """End to end, with no digit lost where their types differ."""
    if len(columns) == 1:
        return columns[0]
    arrays = [column for column in columns if not isinstance(column, Coded)]
    kinds = {array.dtype.kind for array in arrays}
    if len(arrays) == len(columns) and (len(kinds) == 1 or all(map(_fits_floats, arrays))):
        return np.concatenate(arrays)
    coded = list(map(as_coded, columns))
    values, new = encode([value for column in coded for value in column.values])
    firsts = np.cumsum([0, *(len(column.values) for column in coded[:-1])])
    codes = [new[first + column.codes] for first, column in zip(firsts, coded, strict=True)]
    return Coded(values, np.concatenate(codes))


def _fits_floats(array: Any) -> bool:
    if array.dtype.kind in "iu":
        return max(-int(array.min()), int(array.max())) < _EXACT_IN_A_FLOAT
    return array.dtype.kind in "bf"
