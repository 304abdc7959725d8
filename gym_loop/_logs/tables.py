"""The one path from tables, in memory or from files, to the columns that the user named."""

import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gym_loop._logs.columns import Column, is_arrow

_ROW_NUMBERS = ("", "__index_level_0__")  # What pandas calls its index in a file.


class Wanted(NamedTuple):
    """A column that an argument of `read_log` names."""

    argument: str
    name: Any
    required: bool


class Table(NamedTuple):
    """All the rows of one file, or of a table in memory. Blank ones may be among them.

    Attributes:
        columns: For each of ``names``, an Arrow array, or any sequence of cells.
        line: From a row to the line on which it begins, in a file of text.
        untyped: The names of the columns whose text may stand for numbers.
    """

    names: list[Any]
    columns: list[Any]
    path: str | None = None
    line: Callable[[int], int] | None = None
    untyped: Collection[Any] = ()


def as_table(source: Any) -> Table:
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # A lazy Polars frame.
        source = source.collect()
    if any(getattr(getattr(source, "index", None), "names", ())):  # pandas has columns there too.
        source = source.reset_index([x for x in source.index.names if x and x not in source])
    if not (isinstance(source, Mapping) or hasattr(source, "columns")):
        raise TypeError(
            f"source must be a path, a table or a dict of columns, got {reprlib.repr(source)}"
        )
    if hasattr(source, "column_names"):
        return Table(source.column_names, source.columns)
    if hasattr(source, "items"):
        return Table(list(source.keys()), [cells for _, cells in source.items()])
    return Table(list(source.columns), [source[name] for name in source.columns])


def positions(name: Any, names: Sequence[Any]) -> list[int]:
    """The positions of the columns with exactly this name, or else with it in any letter case."""
    folded = str(name).strip().casefold()
    alike = [i for i, other in enumerate(names) if str(other).strip().casefold() == folded]
    return [i for i in alike if names[i] == name] or alike


def lacking(wanted: list[Wanted], names: Sequence[Any]) -> list[Wanted]:
    return [want for want in wanted if want.required and not positions(want.name, names)]


def require(wanted: list[Wanted], names: list[Any], path: str | None) -> None:
    for argument, name, _ in lacking(wanted, names):
        raise ValueError(
            f"{path or 'the log'} has no column {name!r}: pass {argument}= one of "
            f"{names[:50]!s:.2000}. If those are not its columns, it needs a header"
        )


def select(tables: list[Table], wanted: list[Wanted]) -> dict[str, list[Column]]:
    """By argument, the columns that it names and the log has: end to end, without blank rows."""
    parts, places = [], []
    for table in tables:
        columns = {
            want: _match(table, want) for want in wanted if positions(want.name, table.names)
        }
        lengths = {want.name: len(column.cells) for want, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns must have one length, got {lengths}")
        if len(rows := _filled_rows(table, list(columns.values()))):
            require(wanted, table.names, table.path)
            parts.append({want: column.take(rows) for want, column in columns.items()})
            places.append((table.path, table.line, rows))
    if not parts:
        raise ValueError("the log has no rows")
    selected: dict[str, list[Column]] = {}
    for want in wanted:
        if found := [part[want] for part in parts if want in part]:
            column = found[0] if len(parts) == 1 else _joined(parts, want)
            column.untyped = all(piece.untyped for piece in found)
            column.where = partial(_where, places, want.name)
            selected.setdefault(want.argument, []).append(column)
    return selected


def _match(table: Table, want: Wanted) -> Column:
    """The position of a wanted column.

    A join may repeat one, which does no harm if the copies agree.
    """
    first, *others = found = positions(want.name, table.names)
    cells = table.columns[first]
    if not all(is_arrow(cells) and cells.equals(table.columns[i]) for i in others):
        raise ValueError(
            f"{want.argument}={want.name!r} fits several columns of {table.path or 'the log'}: "
            f"{[table.names[i] for i in found]}"
        )
    return Column(cells, want.name, untyped=table.names[first] in table.untyped)


def _filled_rows(table: Table, wanted: list[Column]) -> Any:
    """The rows that are not blank. The unwanted columns are read only where that is in doubt."""
    if not table.columns:
        return range(0)
    first = wanted[0] if wanted else Column(table.columns[0], table.names[0])
    if not (blank := first.missing()).any():
        return range(len(blank))
    for name, cells in zip(table.names, table.columns, strict=True):
        if blank.any():
            column = Column(cells, name).take(np.flatnonzero(blank))
            numbered = name in _ROW_NUMBERS and column.each(lambda x: str(x).isdigit(), bool)
            blank[blank] = column.missing() | numbered
    return np.flatnonzero(~blank)


def _joined(parts: list[dict[Wanted, Column]], want: Wanted) -> Column:
    """One column from several files, each with its own types: an id may be 7 here and "7" there."""
    import pyarrow

    pieces: list[Any] = [
        x[want].cells if want in x else [None] * len(next(iter(x.values())).cells) for x in parts
    ]
    if all(is_arrow(piece) and piece.type == pieces[0].type for piece in pieces):
        return Column(pyarrow.chunked_array([chunk for piece in pieces for chunk in piece.chunks]))
    cells = [cell for x in pieces for cell in (x.to_pylist() if is_arrow(x) else x)]
    if any(part[want].is_arrow_text for part in parts if want in part):
        cells = [str(cell) if type(cell) is int else cell for cell in cells]
    return Column(cells)


def _where(places: list[tuple[Any, Any, Any]], name: Any, position: int) -> str:
    """A cell's file, line and column, in words.

    ``places`` has each table's path, lines and filled rows.
    """
    (path, line, rows), *later = places
    while position >= len(rows):
        position -= len(rows)
        path, line, rows = later.pop(0)
    if line is not None:
        return f"{path}, line {line(int(rows[position]))}: column {name!r}, row {position}"
    return f"{path + ': ' if path else ''}column {name!r}, row {rows[position]}"
