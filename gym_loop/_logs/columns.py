"""One column of a log, as flags or numbers. Python sees only its distinct values."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import MAX_REWARD, Array
from gym_loop._steps.columns import as_column, is_missing
from gym_loop._steps.states import to_state

_FLAGS: dict[Any, bool] = {
    **dict.fromkeys([1, "1", "1.0", "true", "t", "yes", "y"], True),
    **dict.fromkeys([0, "0", "0.0", "false", "f", "no", "n"], False),
}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'\s])\d{3}(\1\d{3})*(\.\d*)?")
_DECIMALS_OR_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")
_SWAP_MARKS = str.maketrans(".,", ",.")


class Column:
    """The cells of one column: an Arrow array, a NumPy array or a list.

    Attributes:
        untyped: Whether its text may stand for numbers.
        where: From a cell's position to its file, line and column, for messages.
    """

    def __init__(self, cells: Any, name: Any = None, untyped: bool = False) -> None:
        if not is_arrow(cells):
            cells = as_column(f"the column {name!r}", cells)
        elif re.match("dictionary<values=(large_)?string|string_view", str(cells.type)):
            cells = cells.cast("large_string")
        self.cells, self.untyped = cells, untyped
        self.is_arrow_text = is_arrow(cells) and str(cells.type) in ("string", "large_string")
        self.where: Callable[[int], str] = str

    def take(self, rows: Any) -> "Column":
        """The column with only these ``rows``."""
        if len(rows) == len(self.cells):
            return self
        if isinstance(self.cells, list | tuple):
            return Column([self.cells[row] for row in rows], untyped=self.untyped)
        cells = self.cells.take(rows) if is_arrow(self.cells) else self.cells[rows]
        return Column(cells, untyped=self.untyped)

    @cached_property
    def array(self) -> Array | None:
        """The cells, if they are typed as numbers, flags or times."""
        if is_arrow(self.cells):
            kind = str(self.cells.type)
            whole = re.match("u?int|bool", kind) and not self.cells.null_count
            typed = whole or re.match("float|double|timestamp|date|duration", kind)
            return np.asarray(self.cells) if typed else None
        flat = isinstance(self.cells, np.ndarray) and self.cells.ndim == 1
        return self.cells if flat and self.cells.dtype.kind in "biufMm" else None

    def cast(self, kind: Any) -> Array | None:
        """Arrow's text as this type, if that fits every cell."""
        with suppress(ValueError):
            self.cells[:100].cast(kind)  # Arrow is slow to fail on many cells.
            return np.asarray(self.cells.cast(kind))
        return None

    @cached_property
    def distinct(self) -> tuple[list[Any], Array]:
        """The values that occur, tidied and with None for a missing one, and each cell's index."""
        if self.array is not None:
            array, codes = unique(self.array)
            if array.dtype == "datetime64[ns]":  # NumPy would make integers of these.
                coarse = array.astype("datetime64[us]")
                array = array.astype(str) if (coarse < array).any() else coarse
            if array.dtype.kind in "biu":
                return array.tolist(), codes
            values = [None if value == "NaT" else value for value in array.tolist()]
        elif self.is_arrow_text:
            coded = self.cells.dictionary_encode(null_encoding="encode")
            coded = coded.combine_chunks() if hasattr(coded, "chunks") else coded
            values, codes = coded.dictionary.to_pylist(), np.asarray(coded.indices)
        else:
            cells = self.cells.to_pylist() if is_arrow(self.cells) else self.cells
            values, codes = _encode(cells.tolist() if isinstance(cells, np.ndarray) else cells)
        return list(map(_tidy, values)), codes

    def each(self, read: Callable[[Any], Any], kind: Any) -> Array:
        """Apply ``read`` to each distinct value, and give the result for every cell."""
        values, codes = self.distinct
        return np.array(list(map(read, values)), dtype=kind)[codes]

    def missing(self) -> Array:
        if self.array is not None:
            return np.asarray(self.array != self.array)
        return self.each(lambda value: value is None, bool)

    def refuse(self, bad: Array, wanted: str = "") -> NoReturn:
        """Raise for the first cell of the mask."""
        values, codes = self.distinct
        value = values[codes[first := int(bad.argmax())]]
        got = "the value is missing" if value is None else f"{wanted}, got {value!r}"
        raise ValueError(f"{self.where(first)}: {got}")

    def flags(self) -> Array:
        """The cells as flags, from any of the usual spellings."""
        flags = self.each(lambda x: _FLAGS.get(x.lower() if isinstance(x, str) else x, -1), np.int8)
        if (flags < 0).any():
            self.refuse(flags < 0, "a flag must be true or false, yes or no, or 1 or 0")
        return flags > 0

    def plain_numbers(self) -> Array | None:
        """`array`, or text that can be converted at once since its first cells leave no doubt."""
        if not self.is_arrow_text:
            return self.array
        has_decimals = "." in _sure_marks(self.cells[:1000].drop_null().to_pylist())
        return self.cast("float64" if has_decimals else "int64")

    def numbers(self) -> Array:
        """The cells as finite floats, with a decimal point or a decimal comma."""
        if (numbers := self.plain_numbers()) is None or numbers.dtype.kind in "Mm":
            numbers = self.distinct_floats()[self.distinct[1]]
        numbers = numbers.astype(float, copy=False)
        if (bad := ~(np.abs(numbers) <= MAX_REWARD)).any():
            self.refuse(bad, "expected a finite number with no unit, written as the others are")
        return numbers

    def distinct_floats(self) -> Array:
        """The distinct values as floats, by the one decimal mark that fits; NaN for what is no
        number.
        """
        values = self.distinct[0]
        texts = [value for value in values if isinstance(value, str)]
        commas, sure = any("," in text for text in texts), _sure_marks(texts)
        doubtful = [x for x in texts if _DECIMALS_OR_THOUSANDS.fullmatch(x) and x[-4] not in sure]
        # No program writes 1.250 beside 12, unless the point divides thousands.
        padded = any(x.endswith("0") for x in doubtful) and set(texts) - {"0", *doubtful}
        if doubtful and (commas or padded):
            wanted = "this may have decimals or thousands: write it with no thousands separator"
            self.refuse(self.each(lambda value: value == doubtful[0], bool), wanted)
        floats = np.array(list(map(_as_float, values)))
        if not np.isnan(floats).any():
            return floats
        values = [x.translate(_SWAP_MARKS) if isinstance(x, str) else x for x in values]
        swapped = np.array(list(map(_as_float, values)))
        return swapped if np.isnan(swapped).sum() < np.isnan(floats).sum() else floats


def _sure_marks(texts: list[str]) -> set[str]:
    """The marks (point or comma) whose meaning some cell shows, as 9,5 and 1,200.50 do."""
    clear = "".join(text for text in texts if not _DECIMALS_OR_THOUSANDS.fullmatch(text.strip()))
    return {mark for mark in ".," if mark in clear}


def _as_float(value: Any) -> float:
    if isinstance(value, str):
        value = value.replace("−", "-")
        if grouped := _GROUPED.fullmatch(value):
            value = value.replace(grouped[1], "")
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return np.nan


def is_arrow(cells: Any) -> bool:
    return hasattr(cells, "dictionary_encode")


def unique(array: Array) -> tuple[Array, Array]:
    if array.dtype.kind in "biu" and int(array.max(initial=0)) < 2**63:
        return factorize(array.astype(np.int64, copy=False))
    return np.unique(array, return_inverse=True)


def _encode(cells: Any) -> tuple[list[Any], Array]:
    try:
        codes = {value: i for i, value in enumerate(dict.fromkeys(cells))}
    except TypeError:  # Some are lists or dicts.
        return _encode(list(map(as_name, cells)))
    return list(codes), np.fromiter(map(codes.__getitem__, cells), np.intc, len(cells))


def _tidy(value: object) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    return None if is_missing(value) else value


def as_name(value: object) -> Any:
    """A value as a state, an action or an id; None if any part of it is missing."""
    if isinstance(value, Decimal):
        whole = value.is_finite() and value == value.to_integral_value()
        value = int(value) if whole else float(value)
    try:
        return to_state(value)
    except (TypeError, ValueError):
        if isinstance(value, Mapping):
            value = sorted(value.items(), key=lambda pair: repr(pair[0]))
        if isinstance(value, list | tuple | np.ndarray):
            parts = list(map(as_name, value))
            return None if None in parts else to_state(parts)
        # Dates and UUIDs serve as names too.
        return None if is_missing(value) or isinstance(value, float) else str(value)
