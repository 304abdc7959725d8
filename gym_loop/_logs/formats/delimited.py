"""CSV and TSV files. Arrow reads the rows; we find the header, and the line of each row."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import pyarrow
import pyarrow.csv

from gym_loop._logs.formats.text import read_text
from gym_loop._logs.tables import Table, Wanted, lacking, positions, require

_DELIMITERS = ",\t;|"
_LONGEST_TITLE = 2048  # In lines.
_LONGEST_ROW = 2**24


class _Row(NamedTuple):
    """One row of a file. ``line`` is the last line that it takes, counting from 1."""

    fields: list[str]
    delimiter: str
    line: int


def read_delimited(path: str, wanted: list[Wanted], encoding: str) -> Table:
    """Read a CSV or TSV file as a `Table` of text."""
    if not (text := read_text(path, encoding)) or text.isspace():
        return Table([], [], path)
    head = list(islice(io.StringIO(text[: 2**20]), _LONGEST_TITLE))
    header = _find_header(head, wanted)
    require(wanted, header.fields, path)
    _check_title(path, head, header, wanted)
    body = _standard_quotes(text[sum(map(len, head[: header.line])) :], header.delimiter)
    body += "\n" if body.endswith("\n") else "\n\n"  # Even the last row's open quote swallows this.
    width = _width(head, header)

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(header.delimiter + ' \t"') else "skip"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_LONGEST_ROW, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )
    except pyarrow.ArrowInvalid:
        _checked_lines(path, body, header, width)
        raise
    n_named = len(header.fields)
    spills = any(x.strip() for cells in table.columns[n_named:] for x in cells.unique().to_pylist())
    lines: Sequence[int] = range(header.line + 1, header.line + 1 + body.count("\n"))
    if spills or len(lines) != len(table):  # Arrow lets an open quote swallow lines in silence.
        lines = _checked_lines(path, body, header, width)
    names, columns = header.fields[:width], table[: len(table) - 1].columns[:n_named]
    return Table(names, columns, path, lines.__getitem__, untyped=names)


def _rows(head: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for fields in reader:
            yield _Row([field.strip() for field in fields], delimiter, reader.line_num)


def _find_header(head: list[str], wanted: list[Wanted]) -> _Row:
    """The first line that names the required columns; failing that, the nearest to it."""

    def misfit(row: _Row) -> tuple[int, bool]:
        return len(lacking(wanted, row.fields)), _filled(row) < 2

    seen = []
    for readings in zip_longest(*(_rows(head, delimiter) for delimiter in _DELIMITERS)):
        seen.append(min(filter(None, readings), key=lambda row: (misfit(row), -_filled(row))))
        if not lacking(wanted, seen[-1].fields):
            break
    return min(seen, key=misfit, default=_Row([], ",", 1))


def _filled(row: _Row) -> int:
    return sum(map(bool, row.fields))


def _check_title(path: str, head: list[str], header: _Row, wanted: list[Wanted]) -> None:
    """Raise or warn if what stands above the header may be steps."""
    above = [row for row in _rows(head[: header.line], header.delimiter) if _filled(row) > 1][:-1]
    for row in above:
        n_names = len({i for x in wanted for i in positions(x.name, row.fields)})
        if _filled(row) >= _filled(header) or n_names > 1:
            raise ValueError(
                f"{path}, line {row.line}: this looks like a row, but the header is on line "
                f"{header.line}. Remove any title above the header, or put the header first"
            )
    if above:
        warnings.warn(
            f"{path}: what stands above the header on line {header.line} was taken for a title, "
            f"though line {above[0].line} has several fields.",
            stacklevel=6,
        )


def _standard_quotes(body: str, delimiter: str) -> str:
    """The text without the backslash that Spark puts before a quote, or spaces round a quoted
    value.
    """
    if '"' not in body:
        return body
    if re.search(rf'\\"[^"\n {delimiter}]', body):
        body = body.replace('\\"', '""')
    if ' "' in body or '" ' in body:
        body = re.sub(rf'(?<![^\n{delimiter}]) *("[^"]*(?:""[^"]*)*") *', r"\1", body)
    return body


def _width(head: list[str], header: _Row) -> int:
    """The number of fields in a row.

    A delimiter may end the header or every row, so the first row settles it.
    """
    names = header.fields
    first = next((x.fields for x in _rows(head[header.line :], header.delimiter) if _filled(x)), [])
    return len(names) if any(names[len(first) :] + first[len(names) :]) else len(first)


def _checked_lines(path: str, body: str, header: _Row, width: int) -> list[int]:
    """The line on which each of Arrow's rows begins. Raises at the first that is damaged."""
    pieces = (found[0] for found in re.finditer(".*\n", body))
    reader = csv.reader(pieces, delimiter=header.delimiter, strict=True)
    lines, line, limit = [], header.line + 1, csv.field_size_limit(_LONGEST_ROW)
    try:
        for fields in reader:
            fits = len(fields) == width and not "".join(fields[len(header.fields) :]).strip()
            if fits or not fields:
                lines.append(line)
            elif "".join(fields).strip():
                raise csv.Error(f"too {'few' if len(fields) < width else 'many'} fields")
            following = header.line + reader.line_num + 1
            if following > line + 1:
                _check_line_breaks(f"{path}, line {line}", fields, header.delimiter)
            line = following
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: cannot read the row that begins here ({error}). It must have "
            f"{width} fields, for the header on line {header.line}. Put quotes round a value that "
            f'holds a {header.delimiter!r}, close each quote, and write one within a value as ""'
        ) from None
    finally:
        csv.field_size_limit(limit)
    return lines


def _check_line_breaks(place: str, fields: list[str], delimiter: str) -> None:
    """Warn if two stray quotes seem to have made one value of all the rows between them."""
    pieces = delimiter.join(fields).split("\n")
    if all(piece.count(delimiter) == len(fields) - 1 for piece in pieces if piece):
        warnings.warn(
            f"{place}: quotes make one row of {len(pieces)} lines that each look like a row. If "
            "they are rows, remove the quotes.",
            stacklevel=7,
        )
