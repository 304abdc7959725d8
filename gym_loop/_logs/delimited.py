"""Reads a CSV or TSV file. Each line after the header is blank, a row, or an error."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from gym_loop._base.text import plural
from gym_loop._logs.files import open_text
from gym_loop._logs.parts import Coded, Column, Encoder, Key, Part, Wanted, ambiguous

_DELIMITERS = ",\t;|"
_LONGEST_TITLE = 2048  # In lines.
_LONGEST_FIELD = 2**24
_CHUNK = 512  # Rows that stay in the processor's cache.


class _Header(NamedTuple):
    """``line`` is the last one that it takes, counting from 1."""

    names: list[str]
    delimiter: str
    line: int


class _BadQuotes(ValueError):
    pass


def read_delimited(path: str, wanted: Wanted, encoding: str) -> Part:
    with _long_fields():
        try:
            return _read(path, wanted, encoding, loose_quotes=False)
        except _BadQuotes:
            with suppress(_BadQuotes):
                return _read(path, wanted, encoding, loose_quotes=True)
            raise


@contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(_LONGEST_FIELD)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _read(path: str, wanted: Wanted, encoding: str, loose_quotes: bool) -> Part:
    with open_text(path, encoding) as file:
        head = list(islice(file, _LONGEST_TITLE))
        if not any(map(str.strip, head)) and not any(map(str.strip, file)):
            return Part(path, {}, 0)
        header = _find_header(head, wanted)
        matches = wanted.matches(header.names, path)
        remarks = _check_title(path, head, header, wanted)
        lines: Iterable[str] = chain(head[header.line :], file)
        if loose_quotes:
            lines = _standard_quotes(lines, header.delimiter)
        body = _Body(path, header, lines)
        encoders = {i: Encoder() for positions in matches.values() for i in positions}
        rows = iter(body)
        while chunk := list(islice(rows, _CHUNK)):
            for i, encoder in encoders.items():
                encoder.extend([fields[i] for fields in chunk])
    coded = {i: encoder.column() for i, encoder in encoders.items()}
    columns: dict[Key, Column] = {}
    for key, positions in matches.items():
        if not all(_same(coded[positions[0]], coded[i]) for i in positions[1:]):
            raise ambiguous(key, [header.names[i] for i in positions], path)
        columns[key] = coded[positions[0]]
    return Part(
        path,
        columns,
        body.n_records,
        body.n_blank,
        lines=np.asarray(body.lines),
        untyped=set(columns),
        remarks=remarks + body.remarks[:1],
    )


def _same(one: Coded, other: Coded) -> bool:
    return one.values == other.values and np.array_equal(one.codes, other.codes)


def _standard_quotes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Without the backslash that Spark puts before a quote, or padding after a closing one."""
    padding = re.compile(f'" +(?=[{delimiter}\r\n]|$)')
    return (padding.sub('"', line.replace('\\"', '""')) for line in lines)


def _records(lines: list[str], delimiter: str) -> Iterator[_Header]:
    """Each line that could be a header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for fields in reader:
            yield _Header([name.strip() for name in fields], delimiter, reader.line_num)


def _find_header(head: list[str], wanted: Wanted) -> _Header:
    """The first line that names the required columns; failing that, the nearest to it."""

    def fit(header: _Header) -> tuple[int, int]:
        return -len(wanted.lacking(header.names)), len(header.names)

    best = _Header([], ",", 0)
    for readings in zip_longest(*(_records(head, delimiter) for delimiter in _DELIMITERS)):
        header = max(filter(None, readings), key=fit)
        if fit(header)[0] > fit(best)[0] or len(best.names) < 2 <= len(header.names):
            best = header
        if not wanted.lacking(header.names):
            return header
    return best if best.names else next(_records(head, ","), best)


def _check_title(path: str, head: list[str], header: _Header, wanted: Wanted) -> list[str]:
    """What stands above the header must not be steps. Gives a warning if that is in doubt."""
    doubtful = []
    for fields, _, line in _records(head[: header.line], header.delimiter):
        if line == header.line or not any(fields):
            continue
        if len(fields) >= len(header.names) or sum(map(wanted.may_be, fields)) > 1:
            raise ValueError(
                f"{path}, line {line}: this looks like a row, but the header is on line "
                f"{header.line}. Remove any title above the header, or put the header first"
            )
        if sum(map(bool, fields)) > 1:
            doubtful.append(line)
    if not doubtful:
        return []
    return [
        f"{path}: what stands above the header on line {header.line} was taken for a title, though "
        f"it has {plural(len(doubtful), 'line')} with several fields, such as line {doubtful[0]}."
    ]


class _Body:
    """The rows after a header that are not blank, with an account of all lines."""

    def __init__(self, path: str, header: _Header, lines: Iterable[str]) -> None:
        self._path, self._header = path, header
        self._reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=True, strict=True
        )
        self.lines = array("q")
        self.n_records = self.n_blank = 0
        self.remarks: list[str] = []

    def __iter__(self) -> Iterator[list[str]]:
        reader, names, above = self._reader, self._header.names, self._header.line
        named = [i for i, name in enumerate(names) if name] or [0]
        first, n_names = named[0], len(names)
        # A delimiter may end the header, or every row, so the first row settles the width.
        width, line = None, above + 1
        try:
            for fields in reader:
                self.n_records += 1
                following = above + reader.line_num + 1
                usual = len(fields) == width and fields[first].strip()
                if not usual and self._is_blank(fields):
                    self.n_blank += 1
                else:
                    if width is None and len(fields) > named[-1]:
                        width = len(fields)
                    if len(fields) != width or (width > n_names and any(fields[n_names:])):
                        raise self._wrong_width(line, len(fields))
                    if following > line + 1:
                        self._check_line_breaks(line, fields)
                    self.lines.append(line)
                    yield fields
                line = following
        except csv.Error as error:
            raise _BadQuotes(
                f"{self._path}, line {line}: cannot read the row that begins here ({error}). Close "
                'each quote, and write one within a value as ""'
            ) from None

    def _is_blank(self, fields: list[str]) -> bool:
        """A row number with no name above it, as pandas writes one, does not count."""
        numbered = not self._header.names[0] and len(fields) > 1 and fields[0].isdigit()
        return not any(map(str.strip, fields[1:] if numbered else fields))

    def _wrong_width(self, line: int, found: int) -> ValueError:
        expected = len(self._header.names)
        if found == expected:
            fault = f"its {found} fields are not as many as those of line {self.lines[0]}"
        else:
            fault = f"too {'many' if found > expected else 'few'} fields, {found} for {expected}"
        return ValueError(
            f"{self._path}, line {line}: {fault}. Each row must fit the header on line "
            f"{self._header.line}, with quotes round any value that holds a "
            f"{self._header.delimiter!r}"
        )

    def _check_line_breaks(self, line: int, fields: list[str]) -> None:
        """Two stray quotes make one value of all the rows between them."""
        delimiter = self._header.delimiter
        pieces = delimiter.join(fields).splitlines()
        if all(piece.count(delimiter) == len(fields) - 1 for piece in pieces if piece):
            self.remarks.append(
                f"{self._path}, line {line}: quotes make one row of {len(pieces)} lines that each "
                "look like a row. If they are rows, remove the quotes."
            )
