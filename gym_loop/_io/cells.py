"""Reads one column of a log as numbers, flags or times. Python sees distinct values only."""

import re
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.arrays import factorize
from gym_loop._core.columns import is_missing
from gym_loop._core.kernel import MAX_REWARD
from gym_loop._core.states import StateIndex, to_state

_FLAGS: dict[Any, bool] = {
    **dict.fromkeys([1, "1", "1.0", "true", "t", "yes", "y"], True),
    **dict.fromkeys([0, "0", "0.0", "false", "f", "no", "n"], False),
}
_DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y"),
    *("%b %Y", "%m %Y", "%Y %m"),
)
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_YEAR_FIRST = re.compile(r"\d{4}-")
_MONTH_AND_YEAR = re.compile(r"\d\d?\.(19|20)\d\d|(19|20)\d\d\.\d\d?")
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Cells:
    """One column. ``rows`` has the number that each of its entries has in the log, for messages."""

    def __init__(self, name: Any, data: Array, rows: Array | None = None) -> None:
        if np.ma.is_masked(data):
            absent, data = np.ma.getmaskarray(data), np.ma.getdata(data).astype(object)
            data[absent] = None
        self.name, self.data, self._rows = name, np.asarray(data), rows

    def __getitem__(self, kept: Array) -> "Cells":
        return Cells(self.name, self.data[kept], np.flatnonzero(kept))

    def where(self, position: Any) -> str:
        row = position if self._rows is None else self._rows[position]
        return f"column {self.name!r}, row {row}"

    def refuse(self, bad: Array, wanted: str) -> NoReturn:
        first = int(bad.argmax())
        (entry,) = self.data[first : first + 1].tolist()
        got = "the value is missing" if self.missing[first] else f"{wanted}, got {entry!r}"
        raise ValueError(f"{self.where(first)}: {got}")

    @cached_property
    def distinct(self) -> tuple[list[Any], Array]:
        """The values, tidied and with None for a missing one; and each entry's place among them."""
        if self.data.dtype != object:
            values, codes = _unique(self.data)
            return list(map(_tidy, values.tolist())), codes
        entries = self.data.tolist()
        try:
            places = dict.fromkeys(entries, 0)
        except TypeError:  # They are lists or dicts.
            entries = [None if is_missing(entry) else to_state(entry) for entry in entries]
            places = dict.fromkeys(entries, 0)
        places = dict(zip(places, range(len(places)), strict=True))
        return list(map(_tidy, places)), np.fromiter(map(places.__getitem__, entries), np.intp)

    @cached_property
    def missing(self) -> Array:
        if self.data.dtype.kind in "biufMm":
            return np.asarray(self.data != self.data)
        return self._each(lambda value: value is None, bool)

    def _each(self, read: Callable[[Any], Any], kind: Any) -> Array:
        values, codes = self.distinct
        return np.array(list(map(read, values)), dtype=kind)[codes]

    def flags(self) -> Array:
        if self.data.dtype == bool:
            return self.data
        flags = self._each(
            lambda x: _FLAGS.get(x.lower() if isinstance(x, str) else x, -1), np.int8
        )
        if (flags < 0).any():
            self.refuse(flags < 0, "a flag must be true or false, yes or no, or 1 or 0")
        return flags > 0

    def numbers(self) -> Array:
        numbers = self._floats()
        if (bad := ~(np.abs(numbers) <= MAX_REWARD)).any():
            self.refuse(bad, "expected a finite number with no unit and no thousands separator")
        return numbers

    def _floats(self) -> Array:
        """With NaN for what is no number."""
        if self.data.dtype.kind in "biuf":
            return self.data.astype(float, copy=False)
        texts = [value for value in self.distinct[0] if isinstance(value, str)]
        marked = [text for text in texts if "," in text or "." in text]
        commas = any("," in text for text in marked)
        # No program writes 1.250 beside 12, unless the point divides thousands.
        padded = len(marked) < len(set(texts) - {"0"}) and any(x.endswith("0") for x in marked)
        if (commas or padded) and all(map(_THOUSANDS.fullmatch, marked)):
            wanted = "this may have decimals or thousands: write it with no thousands separator"
            self.refuse(self._each(lambda value: value == marked[0], bool), wanted)
        commas = commas and all(map(_WITH_COMMA.fullmatch, marked))

        def read(value: Any) -> float:
            with suppress(TypeError, ValueError, OverflowError):
                return float(
                    value.replace(",", ".") if commas and isinstance(value, str) else value
                )
            return np.nan

        return self._each(read, float)

    def order(self) -> Array:
        """Small whole numbers that rise as the times do."""
        if self.missing.any():
            self.refuse(self.missing, "")
        if self.data.dtype.kind in "biufMm":
            return _unique(self.data)[1]
        values, codes = self.distinct
        texts = [value for value in values if isinstance(value, str)]
        if texts and all(map(_MONTH_AND_YEAR.fullmatch, texts)):
            return self._dates(_unique(np.array(values, dtype=float))[1])[codes]
        # NumPy would take the 31 of 31-01-24 for a year.
        dates = ["datetime64[us]", "timedelta64[us]"] * all(map(_YEAR_FIRST.match, texts))
        kinds: list[Any] = [np.int64, float, *dates]
        for kind in kinds:
            exact = kind is not np.int64 or all(isinstance(x, str | int) for x in values)
            with suppress(TypeError, ValueError, OverflowError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # NumPy says that it turns time zones into UTC.
                times = np.array(values, dtype=object).astype(kind)
                if exact and (times == times).all():
                    return _unique(times)[1][codes]
        if not np.isnan(numbers := self._floats()).any():
            return _unique(numbers)[1]
        return self._dates()[codes]

    def _dates(self, *rivals: Array) -> Array:
        """Any form will do that all the values have, if no other would order them differently."""
        texts = [re.sub(r"[-/.,\s]+", " ", str(value)) for value in self.distinct[0]]
        orders, furthest = list(rivals), 0
        forms = ("%y %m %d", *_DAYS) if "-" in str(self.distinct[0][0]) else _DAYS
        for form in ((day + hour).strip() for day in (*forms, "") for hour in _HOURS):
            times = []
            with suppress(ValueError):
                for text in texts:
                    times.append(datetime.strptime(text, form))
                orders.append(_unique(np.array(times, dtype="datetime64[us]"))[1])
            furthest = max(furthest, len(times))
        if not orders:
            wanted = "times must be numbers, or dates of one form such as 2024-01-31"
            self.refuse(self.distinct[1] == furthest, wanted)
        if (differ := np.ptp(orders, axis=0) > 0).any():
            wanted = (
                "the order depends on which part is the day or the month: write dates as 2024-01-31"
            )
            self.refuse(differ[self.distinct[1]], wanted)
        return orders[0]


def _unique(array: Array) -> tuple[Array, Array]:
    return (
        factorize(array.astype(np.int64))
        if array.dtype.kind in "bi"
        else np.unique(array, return_inverse=True)
    )


def _tidy(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    return None if is_missing(value) else value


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
        pairs, keys = factorize(keys * len(values) + codes)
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
