"""Columns of a log as the names of states, actions or episodes."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._logs.columns import Column, as_name
from gym_loop._steps.states import StateIndex, to_state

_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def rows_of(
    groups: list[list[Column]], required: Array | bool = True
) -> tuple[list[Any], list[Array]]:
    """The states of an index, and the rows in it of some groups of columns; 0 where one is missing.

    Args:
        groups: Each has the same columns of one name, such as the state and the next state. The
            first may have no missing value.
        required: The mask of rows in which the others may have none.
    """
    index, keys = StateIndex(), None
    names: list[Any] = []
    for alike in zip(*groups, strict=True):
        values, codes, first = _names(alike), [], 0
        absent = np.array([value is None for value in values])
        for column in alike:
            codes.append(column.distinct[1] + first)
            if absent.any() and (bad := absent[codes[-1]] & (required if first else True)).any():
                raise ValueError(f"{column.where(int(bad.argmax()))}: the value is missing")
            first += len(column.distinct[0])
        if keys is None:
            names, keys = [(value,) for value in values], np.concatenate(codes)
        else:
            pairs, keys = factorize(keys.astype(np.int64) * len(values) + np.concatenate(codes))
            names = [(*names[x // len(values)], values[x % len(values)]) for x in pairs.tolist()]
    rows = [
        0 if None in name else index.add(to_state(name) if len(name) > 1 else name[0])
        for name in names
    ]
    return index.states, np.split(np.array(rows, dtype=np.intc)[keys], len(groups))


def _names(alike: Sequence[Column]) -> list[Any]:
    """The names of the distinct values of each column, end to end."""
    values = written = [value for column in alike for value in column.distinct[0]]
    if all(type(value) is int for value in values):
        return values
    if alike[0].untyped:
        with suppress(TypeError, ValueError):  # A short cut for ids, of which there are many.
            if list(map(str, integers := list(map(int, values)))) == values:
                return integers
        values = _typed(values, set(alike[0].distinct[0]))
    names = list(map(as_name, values))
    if Decimal in map(type, values) and len(set(names)) < len(set(values)):
        names = [None if x is None else str(x) for x in values]  # Floats cannot tell them apart.
    if twins := _twins(alike, written, names):
        if alike[0].untyped:
            raise ValueError(f"{twins}. If they do differ, read the file and pass the table")
        warnings.warn(f"{twins}. They count as two.", stacklevel=5)
    return names


def _typed(texts: list[Any], of_first: set[Any]) -> list[Any]:
    """Numbers or flags, if that is what all of them are. 007 stays text."""
    given = {text for text in texts if text is not None and str(text).lower() not in _MISSING}
    if given and all(_PLAIN_NUMBER.fullmatch(str(x)) and abs(float(x)) < 1e300 for x in given):
        return [Decimal(text) if text in given else None for text in texts]
    # NA may be a name, unless it stands among numbers or is only ever a next state.
    texts = [text if text in given or text in of_first else None for text in texts]
    if all(text is None or text.lower() in ("true", "false") for text in texts):
        return [text and text.lower() == "true" for text in texts]
    return texts


def _twins(alike: Sequence[Column], written: list[Any], names: list[Any]) -> str | None:
    """Two spellings of what may be one name: "a" and "A", 1 and "1", or "1.1" and "1.10"."""
    seen: dict[str, tuple[Any, Any]] = {}
    for spelling, name in zip(written, names, strict=True):
        if type(name) in (str, int, float):
            gist = unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".\0")
            other, its_name = seen.setdefault(gist, (spelling, name))
            if its_name != name or (type(name) is float and alike[0].untyped and other != spelling):
                column = next(x for x in alike if spelling in x.distinct[0])
                first = (column.distinct[1] == column.distinct[0].index(spelling)).argmax()
                return (
                    f"{column.where(int(first))}: the log has both {other!r} and {spelling!r}: "
                    "if they are one, spell them alike"
                )
    return None
