"""Reads columns of a log as the names of states, actions or episodes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._logs.cells import Cells
from gym_loop._logs.parts import as_name
from gym_loop._steps.states import StateIndex, to_state

_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def rows_of(
    groups: list[list[Cells]], remarks: list[str], required: Array | None = None
) -> tuple[list[Any], list[Array]]:
    """The states of an index, and the rows in it of some groups of columns; 0 where one is missing.

    Args:
        groups: Each has the same columns of one name, such as the state and the next state. The
            first may have no missing value.
        remarks: Gains what to warn of.
        required: The mask of rows in which the others may have none.
    """
    index, keys = StateIndex(), None
    names: list[Any] = [()]
    for alike in zip(*groups, strict=True):
        values = _names(alike)
        remarks += _near_twins(alike, values)
        firsts = np.cumsum([0, *(len(cells.distinct.values) for cells in alike)])
        codes = np.concatenate(
            [x.distinct.codes + at for x, at in zip(alike, firsts, strict=False)]
        )
        if None in values:
            _refuse_missing(alike, np.array([x is None for x in values])[codes], required)
        if keys is None:
            names, keys = [(value,) for value in values], codes
        else:
            pairs, keys = factorize(keys.astype(np.int64) * len(values) + codes)
            names = [(*names[x // len(values)], values[x % len(values)]) for x in pairs.tolist()]
    rows = [
        0 if None in name else index.add(to_state(name) if len(name) > 1 else name[0])
        for name in names
    ]
    return index.states, np.split(np.array(rows, dtype=np.intc)[keys], len(groups))


def _refuse_missing(alike: Sequence[Cells], absent: Array, required: Array | None) -> None:
    for cells, bad in zip(alike, np.split(absent, len(alike)), strict=True):
        if cells is not alike[0] and required is not None:
            bad = bad & required
        if bad.any():
            raise ValueError(f"{cells.where(int(bad.argmax()))}: the value is missing")


def _names(alike: Sequence[Cells]) -> list[Any]:
    """For the distinct values of each column, end to end."""
    values = [value for cells in alike for value in cells.distinct.values]
    if alike[0].untyped and all(isinstance(value, str | None) for value in values):
        values = _typed(alike, values)
    kinds = set(map(type, values))
    if kinds <= {int} or kinds <= {str, type(None)}:
        return values
    names = list(map(as_name, values))
    if Decimal in kinds and len(set(names)) < len(set(values)):  # Floats cannot tell them apart.
        return [None if value is None else str(value) for value in values]
    return names


def _near_twins(alike: Sequence[Cells], names: list[Any]) -> list[str]:
    """A warning if typed names may be two spellings of one, as 1 and "1" or "a" and "A" may."""
    if alike[0].untyped or str not in map(type, names):
        return []
    seen: dict[str, Any] = {str(name): name for name in names if type(name) in (int, float)}
    for text in names:
        if type(text) is str and (other := seen.setdefault(_gist(text), text)) != text:
            return [
                f"{_where(alike, text)}: the log has both {other!r} and {text!r}, which count as "
                "two. If they are one, spell them alike."
            ]
    return []


def _where(alike: Sequence[Cells], text: str) -> str:
    """The first entry that reads so."""
    cells = next(x for x in alike if text in map(str, x.distinct.values))
    return cells.where(int(cells.each(lambda value: value == text, bool).argmax()))


def _typed(alike: Sequence[Cells], values: list[Any]) -> list[Any]:
    """Numbers or flags, if that is what all of them are. 007 stays text."""
    given = [x for x in values if x is not None and x.lower() not in _MISSING]
    numeric = bool(given) and all(
        _PLAIN_NUMBER.fullmatch(x) and abs(float(x)) < 1e300 for x in given
    )
    # NA may be a name, unless it stands among numbers or is only ever a next state.
    names = set(given) if numeric else {*given, *alike[0].distinct.values}
    values = [value if value in names else None for value in values]
    given = [value for value in values if value is not None]
    if numeric:
        _check_spelling(alike, given, lambda x: x if float(x).is_integer() else Decimal(x))
        return [value and _number(value) for value in values]
    _check_spelling(alike, given, lambda x: x if x.lower() in ("true", "false") else _gist(x))
    if all(value.lower() in ("true", "false") for value in given):
        return [value and int(value.lower() == "true") for value in values]
    return values


def _number(text: str) -> int | float | Decimal:
    if text.lstrip("-").isdigit():
        return int(text)
    return float(text) if repr(float(text)) == text else Decimal(text)


def _gist(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".\0")


def _check_spelling(
    alike: Sequence[Cells], texts: list[str], meaning: Callable[[str], Any]
) -> None:
    seen: dict[Any, str] = {}
    for text in texts:
        if (other := seen.setdefault(meaning(text), text)) != text:
            raise ValueError(
                f"{_where(alike, text)}: the log has both {other!r} and {text!r}: spell "
                "them alike. If they do differ, read the file yourself, and pass the table"
            )
