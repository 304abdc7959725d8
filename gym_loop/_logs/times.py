"""Reads columns of a log as times: numbers, dates, or text in a format."""

import re
import warnings
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._logs.cells import Cells, unique
from gym_loop._logs.parts import Coded, as_name

_DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y"),
    *("%b %Y", "%m %Y", "%Y %m"),
)
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_YEAR_FIRST = re.compile(r"\d{4}-")
_MONTH_AND_YEAR = re.compile(r"\d\d?\.(19|20)\d\d|(19|20)\d\d\.\d\d?")
_DIGITS_OF_A_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?")
_PAST_MICROSECONDS = re.compile(r"\.\d{6}(\d+)")
_REMEDY = "pass time_format=, or time=False to keep the order of the rows"
_GAPS_SAMPLED = 100_000
_WIDE = 4  # A weekend makes a gap of 3 working days, which is not.


class Times(NamedTuple):
    """Row i has the time ``distinct[ranks[i]]``, and those ascend.

    Attributes:
        distinct: Numbers or NumPy times. None where only the order is known.
    """

    distinct: Array | None
    ranks: Array


def read_times(columns: list[Cells], form: str | None) -> Times:
    """Later columns break ties. ``form`` is of all together, or else of each that it fits."""
    for cells in columns:
        if cells.array is not None and (absent := cells.array != cells.array).any():
            cells.refuse(absent, "")
        if cells.array is None and None in cells.distinct.values:
            cells.refuse(cells.each(lambda value: value is None, bool), "")
    if form is None:
        each = list(map(_as_written, columns))
    elif len(columns) > 1 and _parse(" ".join(_text(cells[0]) for cells in columns), form):
        each = [_in_format(_side_by_side(columns), form)]
    else:
        fitting = [x for x in columns if isinstance(x[0], date) or _parse(_text(x[0]), form)]
        fitting = fitting or columns[:1]
        each = [_in_format(x, form) if x in fitting else _as_written(x) for x in columns]
    times = each[0]
    for finer in each[1:]:
        times = Times(None, _refined(times.ranks, finer.ranks))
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


def _refined(ranks: Array, finer: Array) -> Array:
    return factorize(ranks.astype(np.int64) * (int(finer.max()) + 1) + finer)[1]


def _as_written(cells: Cells) -> Times:
    if cells.array is not None:
        return Times(*unique(cells.array))
    distinct, ranks = _of_distinct(cells)
    return Times(distinct, ranks[cells.distinct.codes])


def _of_distinct(cells: Cells) -> Times:
    values = cells.distinct.values
    texts = [value for value in values if isinstance(value, str)]
    if texts and all(map(_MONTH_AND_YEAR.fullmatch, texts)):
        return _dates(cells, unique(np.array(values, dtype=float))[1])
    if all(isinstance(value, str | int) for value in values):
        with suppress(ValueError, OverflowError):
            return Times(*unique(np.array(values, dtype=object).astype(np.int64)))
    if (numbers := _cast(values, float)) is not None:
        return _exactly(numbers, values)
    if all(map(_YEAR_FIRST.match, texts)):  # NumPy would take the 31 of 31-01-24 for a year.
        kind = "timedelta64[us]" if isinstance(values[0], timedelta) else "datetime64[us]"
        if (times := _cast(values, kind)) is not None:
            return _exactly(times, list(map(_past_microseconds, values)))
    if not np.isnan(numbers := cells.distinct_floats()).any():
        return _exactly(numbers, [str(value).replace(",", ".") for value in values])
    return _dates(cells)


def _cast(values: list[Any], kind: Any) -> Array | None:
    with suppress(TypeError, ValueError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy says that it turns time zones into UTC.
        array = np.fromiter(values, dtype=object).astype(kind)
        if (array == array).all():
            return array
    return None


def _exactly(rounded: Array, digits: list[Any]) -> Times:
    """Where rounding has made two times alike, the numbers in ``digits`` tell them apart."""
    distinct, ranks = unique(rounded)
    if len(distinct) == len(rounded):
        return Times(distinct, ranks)
    ranks = _refined(ranks, unique(np.array(list(map(Decimal, map(_text, digits)))))[1])
    distinct = np.empty(ranks.max() + 1, rounded.dtype)
    distinct[ranks] = rounded
    return Times(distinct, ranks)


def _past_microseconds(value: Any) -> str:
    found = _PAST_MICROSECONDS.search(str(value))
    return f"0.{found[1]}" if found else "0"


def _dates(cells: Cells, *rivals: Array) -> Times:
    """Any form will do that all the values have, if no other would order them differently."""
    values, codes = cells.distinct
    texts = [re.sub(r"[-/.,\s]+", " ", str(value)) for value in values]
    readings, furthest = [], 0
    forms = ("%y %m %d", *_DAYS) if "-" in str(values[0]) else _DAYS
    for form in ((day + hour).strip() for day in (*forms, "") for hour in _HOURS):
        times = []
        with suppress(ValueError):
            for text in texts:
                times.append(datetime.strptime(text, form))
            readings.append(Times(*unique(np.array(times, dtype="datetime64[us]"))))
        furthest = max(furthest, len(times))
    readings += [Times(None, ranks) for ranks in rivals]
    if not readings:
        wanted = f"times must be numbers, or dates of one form such as 2024-01-31 (or {_REMEDY})"
        cells.refuse(codes == furthest, wanted)
    if (differ := np.ptp([times.ranks for times in readings], axis=0) > 0).any():
        wanted = "the order depends on which part is the day or the month: pass time_format="
        cells.refuse(differ[codes], wanted)
    # Readings that agree on the order may still differ in the gaps.
    return readings[0] if len(readings) == 1 else Times(None, readings[0].ranks)


def _in_format(cells: Cells, form: str) -> Times:
    if isinstance(cells[0], date):
        return _as_written(cells)
    values, codes = cells.distinct
    times = [_parse(_text(value), form) for value in values]
    if None in times:
        bad = np.array([time is None for time in times])[codes]
        cells.refuse(bad, f"expected a time in the format {form!r}")
    distinct, ranks = unique(np.array(times, dtype="datetime64[us]"))
    return Times(distinct, ranks[codes])


def _text(value: Any) -> str:
    return str(as_name(value) if isinstance(value, float | bool) else value)


def _parse(text: str, form: str) -> datetime | None:
    if text.isdigit():  # As a number, 01022024 has lost its first digit.
        text = text.zfill(len(datetime(2000, 10, 10, 10, 10, 10).strftime(form)))
    try:
        time = datetime.strptime(text, form)
    except (ValueError, re.error):
        return None
    return time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time


def _side_by_side(columns: list[Cells]) -> Cells:
    """One column, with spaces between the values of these."""
    codes = columns[0].distinct.codes
    for cells in columns[1:]:
        codes = _refined(codes, cells.distinct.codes)
    examples = np.empty(codes.max() + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    texts = [" ".join(_text(cells[i]) for cells in columns) for i in examples.tolist()]
    return Cells(Coded(texts, codes), columns[0].where, untyped=True)
