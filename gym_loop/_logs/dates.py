"""Dates as text. NumPy reads those in ISO form, and dateutil the others."""

import re
import warnings
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._logs.columns import Column

_CLOCK = re.compile(
    r"T?(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[-+]\d\d:?\d\d))?)"
)
_NO_DAY = datetime(1000, 1, 1)


def readings_of(column: Column) -> list[Array]:
    """The times of the distinct values, for each order of day, month and year that fits all."""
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
                times.append(day + (in_utc(clock) - _NO_DAY))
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


def in_utc(time: datetime) -> datetime:
    return time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time
