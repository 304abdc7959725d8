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
from gym_loop._core.arrays import rank
from gym_loop._core.columns import is_missing
from gym_loop._core.kernel import MAX_REWARD
from gym_loop._core.states import to_state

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
        rank(array.astype(np.int64))
        if array.dtype.kind in "bi"
        else np.unique(array, return_inverse=True)
    )


def _tidy(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    return None if is_missing(value) else value
