"""JSON Lines files, or one JSON list of objects."""

import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow
import pyarrow.json

from gym_loop._logs.formats.text import read_text
from gym_loop._logs.tables import Table, Wanted, positions

_OPENING = re.compile(r"\s*\[(?=\s*[{\]])")
_NEXT_OBJECT = re.compile(r"(?!\]\s*\Z)[^\s,]")


def read_json_lines(path: str, wanted: list[Wanted], encoding: str) -> Table:
    """Read a JSON Lines file as a `Table`, by Arrow wherever that changes no value."""
    text = read_text(path, encoding)

    def line(row: int) -> int:
        if text.rstrip().count("\n") + 1 == len(columns[0]):
            return row + 1
        return next(islice(_objects(path, text, wanted), row, None))[0]

    _, first = next(_objects(path, text, wanted), (0, {}))
    if first and "\nnull" not in text:  # A line of null crashes older versions of Arrow.
        # Text that looks like a date must stay text, so Arrow is told of the first object's.
        texts = [(name, pyarrow.string()) for name in first if isinstance(first[name], str)]
        options = pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema(texts))
        with suppress(pyarrow.ArrowException):
            table = pyarrow.json.read_json(pyarrow.BufferReader(text.encode()), None, options)
            names, columns = table.column_names, table.columns
            if all(_is_exact(columns[i]) for x in wanted for i in positions(x.name, names)):
                return Table(names, columns, path, line)
    # Either a line is damaged, which this names, or a field does not fit one type of Arrow's.
    rows = [row for _, row in _objects(path, text, wanted)]
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    columns = [[row.get(name) for row in rows] for name in names]
    return Table(names, columns, path, line)


def _is_exact(column: Any) -> bool:
    """Whether Arrow has read a column as written.

    It rounds large integers among floats, makes dates of text, and fills in absent keys.
    """
    if column.type == pyarrow.float64():
        return not (np.abs(column.to_numpy()) >= 2**53).any()
    return not re.search("double|timestamp|struct", str(column.type))


def _objects(path: str, text: str, wanted: list[Wanted]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects in a file, each with the line on which it begins."""

    def as_row(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            for name, value in pairs:
                if row[name] != value and any(positions(x.name, [name]) for x in wanted):
                    raise ValueError(f"the key {name!r} has two values")
        return row

    decode = json.JSONDecoder(object_pairs_hook=as_row).raw_decode
    line, start, end = 1, 0, opening.end() if (opening := _OPENING.match(text)) else 0
    while found := _NEXT_OBJECT.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            row, end = decode(text, start)
            if not isinstance(row, dict | None):
                raise ValueError(f"got {reprlib.repr(row)}")
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {line}: a step must be a JSON object: {error}"
            ) from None
        yield line, row or {}
