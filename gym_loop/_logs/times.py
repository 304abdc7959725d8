"""Columns of a log as the order of its rows in time."""

import re
import warnings
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._logs.columns import Column, as_name, unique

_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d|(19|20)\d\d\.(0?[1-9]|1[0-2])")
_DIGITS_OF_A_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?(\.0)?")
_GAPS_SAMPLED = 100_000
_WIDE = 4  # A weekend makes a gap of 3 working days, which is not.
_CLOCK = re.compile(
    r"T?(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[-+]\d\d:?\d\d))?)"
)
_NO_DAY = datetime(1000, 1, 1)


class Times(NamedTuple):
    """Row i has the time ``distinct[ranks[i]]``, and those ascend.

    Attributes:
        distinct: Numbers or NumPy times. None where only the order is known.
    """

    distinct: Array | None
    ranks: Array


def read_times(columns: list[Column], form: str | None) -> Times:
    """The times of the rows, where later columns break ties.

    ``form`` is the format of all columns together, or else of each that it fits.
    """
    if form is None:
        each = list(map(_as_written, columns))
    elif len(columns) > 1 and _parse(" ".join(str(_first(x)) for x in columns), form):
        each = [_in_format(_side_by_side(columns), form)]
    else:
        fitting = [x for x in columns if isinstance(_first(x), date) or _parse(_first(x), form)]
        each = [
            _in_format(x, form) if x in (fitting or columns[:1]) else _as_written(x)
            for x in columns
        ]
    times = each[0]
    for finer in each[1:]:
        times = Times(
            None, factorize(times.ranks.astype(np.int64) * len(finer.ranks) + finer.ranks)[1]
        )
    return times


def uneven_times(times: Times, order: Array, lasts: Array) -> tuple[Note, ...]:
    """A note if the gaps between an episode's times vary widely.

    Args:
        order: Of the rows, by episode and time.
        lasts: The mask of each episode's last row in that order.
    """
    if times.distinct is None:
        return ()
    sample = np.random.default_rng(0).integers(len(order), size=_GAPS_SAMPLED)
    sample = np.arange(len(order)) if len(order) <= _GAPS_SAMPLED else sample
    sample = sample[~lasts[sample]]
    earlier, later = (times.distinct[times.ranks[order[at]]] for at in (sample, sample + 1))
    gaps = (later - earlier)[later > earlier].astype(float)
    if len(gaps) < 2:
        return ()
    short, long = np.quantile(gaps, [0.1, 0.9], method="nearest")
    # From 202412 to 202501 is no long gap.
    leaps = all(_DIGITS_OF_A_DATE.fullmatch(str(time)) for time in times.distinct[[0, -1]])
    if long <= _WIDE * short and (leaps or gaps.std() <= gaps.mean()):
        return ()
    text = (
        "The gaps between the log's times vary widely: the longest is "
        f"{gaps.max() / gaps.min():,.0f} times the shortest. Gamma discounts by row, however much "
        "time has passed. To discount by time, give the log one row for each period."
    )
    return (Note("uneven_times", text),)


def _as_written(column: Column) -> Times:
    """The times of a column with no format given: numbers, or dates in the one order that fits."""
    if (times := _at_once(column)) is not None:
        return times
    if (absent := column.missing()).any():
        column.refuse(absent)
    values, codes = column.distinct
    if isinstance(values[0], timedelta):
        readings = [np.array(values, dtype="timedelta64[us]")]
    elif all(isinstance(x, str) and _MONTH_AND_YEAR.fullmatch(x) for x in values):
        readings = [np.array(values, dtype=float), *_as_dates(column)]
    else:
        readings = _as_numbers(column) or _as_dates(column)
    first, *others = (Times(*unique(reading)) for reading in readings)
    for other in others:
        if (differ := first.ranks != other.ranks).any():
            wanted = "the order depends on which part is the day or the month: pass time_format="
            column.refuse(differ[codes], wanted)
    # Readings that agree on the order may still differ in the gaps.
    alike = all(x.dtype == readings[0].dtype and (x == readings[0]).all() for x in readings)
    return Times(first.distinct if alike else None, first.ranks[codes])


def _at_once(column: Column) -> Times | None:
    """The times of a typed column, or of text that Arrow converts with no loss."""
    if column.is_arrow_text and _MONTH_AND_YEAR.fullmatch(str(column.cells[0])):
        return None
    if (array := column.plain_numbers()) is None and column.is_arrow_text:
        import pyarrow

        array = column.cast("timestamp[ns]")
        array = column.cast(pyarrow.timestamp("ns", "UTC")) if array is None else array
    if array is None or (array != array).any():
        return None
    distinct, ranks = unique(array)
    may_be_rounded = column.is_arrow_text and array.dtype == float and len(distinct) < len(array)
    if may_be_rounded and len(distinct) < len(column.cells.unique()):
        return None
    return Times(distinct, ranks)


def _as_numbers(column: Column) -> list[Array]:
    """The one reading of the distinct values, or none. Decimals keep what floats would round."""
    if np.isnan(floats := column.distinct_floats()).any():
        return []
    if len(np.unique(floats)) < len(floats):
        with suppress(ArithmeticError):
            return [np.array([Decimal(str(value)) for value in column.distinct[0]])]
    return [floats]


def _in_format(column: Column, form: str) -> Times:
    if isinstance(_first(column), date):
        return _as_written(column)
    values, codes = column.distinct
    times = np.array([_parse(value, form) for value in values], dtype="datetime64[us]")
    if np.isnat(times).any():
        column.refuse(np.isnat(times)[codes], f"expected a time in the format {form!r}")
    distinct, ranks = unique(times)
    return Times(distinct, ranks[codes])


def _first(column: Column) -> Any:
    value = column.distinct[0][column.distinct[1][0]]
    return value if isinstance(value, date) else as_name(value)


def _parse(value: object, form: str) -> datetime | None:
    if (text := str(as_name(value))).isdigit():  # As a number, 01022024 has lost its first digit.
        text = text.zfill(len(datetime(2000, 10, 10, 10, 10, 10).strftime(form)))
    with suppress(ValueError, re.error):
        return _in_utc(datetime.strptime(text, form))
    return None


def _side_by_side(columns: list[Column]) -> Column:
    """One column, with spaces between the values of these."""
    texts = [column.each(lambda value: str(as_name(value)), object) for column in columns]
    joined = Column(list(map(" ".join, zip(*texts, strict=True))))
    joined.where = columns[0].where
    return joined


def _as_dates(column: Column) -> list[Array]:
    """The times of the distinct values, for each order of day, month and year that fits all.

    NumPy reads those in ISO form, and dateutil the others.
    """
    from dateutil.parser import parse

    texts = list(map(str, column.distinct[0]))
    if all(re.match(r"\d{4}-", text) for text in texts):
        unit = "ns" if re.search(r"\.\d{7}", " ".join(texts)) else "us"
        with suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy says that it turns time zones into UTC.
            return [np.array(texts, dtype=f"datetime64[{unit}]")]
    # dateutil is slow, so it sees each day and each time of day once.
    read = cache(lambda text, **order: parse(text, default=_NO_DAY, **order) if text else _NO_DAY)
    orders: list[dict[str, bool]] = [{}]
    if not re.match(r"\d{4}", texts[0]):
        orders.append({"dayfirst": True})
    if re.match(r"\d\d-\d\d?-", texts[0]):
        orders.append({"yearfirst": True})
    days = [re.sub(r"[-/.,\s]+", " ", _CLOCK.sub("", text, 1)).strip() for text in texts]
    readings, furthest = [], 0
    for order in orders:
        times, roles = [], None
        with suppress(ValueError, OverflowError):
            for text, day_text in zip(texts, days, strict=True):
                day = read(day_text, **order)
                roles = _shared_roles(day_text, day, roles)
                clock = read(found[1] if (found := _CLOCK.search(text)) else "")
                times.append(day + (_in_utc(clock) - _NO_DAY))
            readings.append(np.array(times, dtype="datetime64[us]"))
        furthest = max(furthest, len(times))
    if not readings:
        column.refuse(
            column.distinct[1] == furthest,
            "times must be numbers, or dates of one form such as 2024-01-31 (or pass "
            "time_format=, or time=False to keep the order of the rows)",
        )
    return readings


def _shared_roles(text: str, day: datetime, before: list[set[str]] | None) -> list[set[str]]:
    """What each number in the text may be, here and in all earlier ones.

    dateutil judges each date alone: it would read 01/13/2024 beside 13/01/2024, and Jan 31.
    """
    parts = [("year", day.year), ("year", day.year % 100), ("month", day.month), ("day", day.day)]
    numbers = map(int, re.findall(r"\d+", text))
    roles = [{role for role, value in parts if value == number} for number in numbers]
    if before is not None:
        roles = [old & new for old, new in zip(before, roles, strict=True)]
    if not all(roles) or (text and day.year == _NO_DAY.year):
        raise ValueError(text)
    return roles


def _in_utc(time: datetime) -> datetime:
    return time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time
