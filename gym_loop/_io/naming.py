"""Reads columns of a log as the names of states, actions or episodes."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.arrays import rank
from gym_loop._core.states import StateIndex, to_state
from gym_loop._io.cells import Cells

_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def rows_of(parts: list[list[Cells]], untyped: bool) -> tuple[list[Any], list[Array]]:
    """The states of an index, and the rows in it of some groups of columns; 0 where one is missing.

    Args:
        parts: Each group has the same columns of one name, such as the state and the next state.
        untyped: Whether text may stand for numbers.
    """
    index, keys = StateIndex(), np.zeros(sum(len(group[0].data) for group in parts), np.int64)
    names: list[Any] = [()]
    for alike in zip(*parts, strict=True):
        values = [value for cells in alike for value in cells.distinct[0]]
        firsts = np.cumsum([0, *(len(cells.distinct[0]) for cells in alike)])
        codes = np.concatenate([x.distinct[1] + at for x, at in zip(alike, firsts, strict=False)])
        if untyped:
            values = _typed(alike[0], values)
        pairs, keys = rank(keys * len(values) + codes)
        names = [
            (*names[pair // len(values)], values[pair % len(values)]) for pair in pairs.tolist()
        ]
    rows = [0 if None in name else index.add(_state(name)) for name in names]
    return index.states, np.split(np.array(rows, dtype=np.intc)[keys], len(parts))


def _state(name: tuple[Any, ...]) -> Any:
    try:
        return to_state(name if len(name) > 1 else name[0])
    except TypeError:  # Dates, decimals and UUIDs serve as names too.
        return to_state([str(part) for part in name] if len(name) > 1 else str(name[0]))


def _typed(cells: Cells, values: list[Any]) -> list[Any]:
    """Numbers or flags, if that is what all of them are. 007 stays text."""
    given = [x for x in values if x is not None and x.lower() not in _MISSING]
    numeric = bool(given) and all(
        _PLAIN_NUMBER.fullmatch(x) and abs(float(x)) < 1e300 for x in given
    )
    # NA may be a name, unless it stands among numbers or is only ever a next state.
    names = set(given) if numeric else {*given, *cells.distinct[0]}
    values = [value if value in names else None for value in values]
    given = [value for value in values if value is not None]
    if numeric:
        _check_distinct(cells, given, lambda x: x if float(x).is_integer() else float(x))
        return [x and (int(x) if x.lstrip("-").isdigit() else float(x)) for x in values]
    _check_distinct(cells, given, lambda x: x if x.lower() in ("true", "false") else _gist(x))
    if all(value.lower() in ("true", "false") for value in given):
        return [value and int(value.lower() == "true") for value in values]
    return values


def _gist(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _check_distinct(cells: Cells, texts: list[str], meaning: Callable[[str], Any]) -> None:
    seen: dict[Any, str] = {}
    for value in texts:
        other = seen.setdefault(meaning(value), value)
        if other != value:
            raise ValueError(
                f"column {cells.name!r} has both {other!r} and {value!r}: spell them alike. If "
                "they do differ, read the file yourself, and pass the table"
            )
