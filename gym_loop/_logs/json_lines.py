"""Reads JSON objects, one to a line or in one list. Each is blank, a row, or an error."""

import json
import re
import reprlib
from array import array
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import numpy as np

from gym_loop._logs.cells import tidy
from gym_loop._logs.files import open_text
from gym_loop._logs.parts import Encoder, Part, Wanted

_CHUNK = 512
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[]}])')
_BETWEEN_OBJECTS = re.compile(r"[\s,]*")


def read_json(path: str, wanted: Wanted, encoding: str) -> Part:
    with open_text(path, encoding) as file:
        text = "".join(iter(lambda: "".join(islice(file, _CHUNK)), ""))
    objects = _objects(path, text.replace("\r\n", "\n").replace("\r", "\n"), wanted)
    names: dict[str, None] = {}
    encoders: dict[str, Encoder] = {}
    lines, n_records, n_blank = array("q"), 0, 0
    while chunk := list(islice(objects, _CHUNK)):
        rows = {i: row for i, (_, row) in enumerate(chunk) if not _is_blank(row)}
        n_records += len(chunk)
        n_blank += len(chunk) - len(rows)
        for name in dict.fromkeys(chain.from_iterable(rows.values())):
            if name not in names and wanted.may_be(name):
                encoders[name] = Encoder()
                encoders[name].extend([None] * len(lines))
            names[name] = None
        for name, encoder in encoders.items():
            encoder.extend([row.get(name) for row in rows.values()])
        lines.extend(chunk[i][0] for i in rows)
    if not lines:
        return Part(path, {}, n_records, n_blank)
    found = list(names)
    positions = wanted.positions(found, path)
    columns = {key: encoders[found[i]].column() for key, i in positions.items()}
    return Part(path, dict(columns), n_records, n_blank, lines=np.asarray(lines))


def _is_blank(row: dict[str, Any]) -> bool:
    return all(tidy(value) is None for value in row.values())


def _objects(path: str, text: str, wanted: Wanted) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the line on which it begins."""

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        row = dict(pairs)
        if len(row) < len(pairs):
            for name, value in pairs:
                if row[name] != value and wanted.may_be(name):
                    raise ValueError(f"the key {name!r} has two values")
        return row

    decode = json.JSONDecoder(parse_float=_number, object_pairs_hook=as_dict).raw_decode
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text.startswith("[", start) and text.endswith("]", start, end):
        start, end = start + 1, end - 1
    line, counted, mended = 1, 0, False
    while (start := _BETWEEN_OBJECTS.match(text, start).end()) < end:  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            row, start = decode(text, start)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and not mended:
                text, mended = text[:start] + _without_last_commas(text[start:]), True
                continue
            raise ValueError(f"{path}, line {line}: cannot read this as JSON: {error}") from None
        if not isinstance(row, dict | None):
            raise ValueError(
                f"{path}, line {line}: a step must be a JSON object, got {reprlib.repr(row)}"
            )
        yield line, row or {}


def _without_last_commas(text: str) -> str:
    """With a space for each comma that ends a list or an object, as people leave them."""
    return _STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", text)


def _number(text: str) -> float | Decimal:
    """A float, unless that would lose digits."""
    number = float(text)
    return number if len(text) <= 15 or repr(number) == text else Decimal(text)
