"""Reads one column of a log as numbers or flags. Python sees distinct values only."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import MAX_REWARD, Array
from gym_loop._logs.parts import Coded, Column, length
from gym_loop._steps.columns import is_missing

_FLAGS: dict[Any, bool] = {
    **dict.fromkeys([1, "1", "1.0", "true", "t", "yes", "y"], True),
    **dict.fromkeys([0, "0", "0.0", "false", "f", "no", "n"], False),
}
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Cells:
    """One column.

    Attributes:
        array: The column, if it is typed as numbers, flags or times.
        where: From an entry's position to its file, line and column, for messages.
        untyped: Whether its text may stand for numbers.
    """

    def __init__(self, column: Column, where: Callable[[int], str], untyped: bool) -> None:
        self._column, self.where, self.untyped = column, where, untyped
        self.array = None if isinstance(column, Coded) else column

    def __len__(self) -> int:
        return length(self._column)

    def __getitem__(self, position: int) -> Any:
        if self.array is not None:
            return _as_list(self.array[position : position + 1])[0]
        return self.distinct.values[self.distinct.codes[position]]

    def refuse(self, bad: Array, wanted: str) -> NoReturn:
        entry = self[first := int(bad.argmax())]
        got = "the value is missing" if is_missing(entry) else f"{wanted}, got {entry!r}"
        raise ValueError(f"{self.where(first)}: {got}")

    @cached_property
    def distinct(self) -> Coded:
        """The values that occur, tidied and with None for a missing one."""
        values, codes = as_coded(self._column)
        if self.array is None:
            used = np.zeros(len(values), dtype=bool)
            used[codes] = True
            if not used.all():
                values = [values[i] for i in np.flatnonzero(used).tolist()]
                codes = (np.cumsum(used) - 1)[codes]
        elif self.array.dtype.kind in "biu":
            return Coded(values, codes)
        return Coded(list(map(tidy, values)), codes)

    def each(self, read: Callable[[Any], Any], kind: Any) -> Array:
        values, codes = self.distinct
        return np.array(list(map(read, values)), dtype=kind)[codes]

    def flags(self) -> Array:
        if self.array is not None and self.array.dtype == bool:
            return self.array
        flags = self.each(lambda x: _FLAGS.get(x.lower() if isinstance(x, str) else x, -1), np.int8)
        if (flags < 0).any():
            self.refuse(flags < 0, "a flag must be true or false, yes or no, or 1 or 0")
        return flags > 0

    def numbers(self) -> Array:
        if self.array is not None and self.array.dtype.kind in "biuf":
            numbers = self.array.astype(float, copy=False)
        else:
            numbers = self.distinct_floats()[self.distinct.codes]
        if (bad := ~(np.abs(numbers) <= MAX_REWARD)).any():
            self.refuse(bad, "expected a finite number with no unit and no thousands separator")
        return numbers

    def distinct_floats(self) -> Array:
        """With NaN for what is no number."""
        texts = [value for value in self.distinct.values if isinstance(value, str)]
        marked = [text for text in texts if "," in text or "." in text]
        commas = any("," in text for text in marked)
        # No program writes 1.250 beside 12, unless the point divides thousands.
        padded = len(marked) < len(set(texts) - {"0"}) and any(x.endswith("0") for x in marked)
        if (commas or padded) and all(map(_THOUSANDS.fullmatch, marked)):
            wanted = "this may have decimals or thousands: write it with no thousands separator"
            self.refuse(self.each(lambda value: value == marked[0], bool), wanted)
        commas = commas and all(map(_WITH_COMMA.fullmatch, marked))

        def read(value: Any) -> float:
            with suppress(TypeError, ValueError, OverflowError):
                return float(
                    value.replace(",", ".") if commas and isinstance(value, str) else value
                )
            return np.nan

        return np.array(list(map(read, self.distinct.values)), dtype=float)


def unique(array: Array) -> tuple[Array, Array]:
    if array.dtype.kind in "bi":
        return factorize(array.astype(np.int64, copy=False))
    return np.unique(array, return_inverse=True)


def as_coded(column: Column) -> Coded:
    if isinstance(column, Coded):
        return column
    values, codes = unique(column)
    return Coded(_as_list(values), codes)


def _as_list(array: Array) -> list[Any]:
    """NumPy makes integers of times in nanoseconds, so those that need them become text."""
    if array.dtype != "datetime64[ns]":
        return list(array.tolist())
    coarse = array.astype("datetime64[us]")
    values = list(coarse.tolist())
    for i in np.flatnonzero((coarse != array) & ~np.isnat(array)).tolist():
        values[i] = str(array[i]).replace("T", " ")
    return values


def missing(column: Column) -> Array:
    if isinstance(column, Coded):
        return np.array([tidy(value) is None for value in column.values], dtype=bool)[column.codes]
    return np.asarray(column != column)


def tidy(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    return None if is_missing(value) else value
