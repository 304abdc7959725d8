"""Checks on arguments. Each returns the clean value, or names the argument and the bad value.

Cython compiles this file, for the two checks in checks.pxd, which every step goes through.
"""

import copy
import math
import numbers
import reprlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
MAX_REWARD = _MAX_REWARD = 1e100  # Squares of returns must stay finite.
# Numbers that differ by less than this share count as equal. SB3 rounds rewards to float32.
ROUNDING = 1e-6


def as_number(name: str, value: object) -> float:
    """One real number, in any of the types that Python, NumPy or torch hold it in."""
    if isinstance(value, float):
        return float(value)
    plain = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(plain, list | tuple) and len(plain) == 1:
        plain = plain[0]
    if not isinstance(plain, numbers.Real):
        raise TypeError(f"{name} must be one number, got {reprlib.repr(value)}")
    return float(plain)


def as_count(name: str, value: object, minimum: int = 0) -> int:
    """A whole number; ``1e6`` is one."""
    number = as_number(name, value)
    if isinstance(value, bool) or not number.is_integer() or number < minimum:
        raise ValueError(f"{name} must be a whole number, {minimum} or more, got {value!r}")
    return int(number)


def as_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """A finite number above 0, or with ``or_zero`` one that may be 0."""
    number = as_number(name, value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        least = "0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} must be finite and {least}, got {value!r}")
    return number


def as_gamma(value: object) -> float:
    gamma = as_number("gamma", value)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {value!r}")
    return gamma


def as_probability(name: str, value: object) -> float:
    probability = as_number(name, value)
    if not 0 < probability < 1:
        raise ValueError(f"{name} must be strictly between 0 and 1, got {value!r}")
    return probability


def as_range(name: str, value: Any) -> tuple[float, float]:
    if np.shape(value) != (2,):
        raise TypeError(f"{name} must be a pair (low, high), got {value!r}")
    low, high = (as_number(name, bound) for bound in value)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be finite with low < high, got {value!r}")
    return low, high


def as_seeds(seed: object) -> np.random.SeedSequence:
    """A copy of the seed as a ``SeedSequence``, since spawning from one changes it."""
    if isinstance(seed, np.random.SeedSequence):
        return copy.deepcopy(seed)
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise ValueError(f"seed must be None or an integer, 0 or more, got {seed!r}")
    return np.random.SeedSequence(None if seed is None else int(seed))


def as_numbers(name: str, value: Any) -> Array:
    """A new array of finite floats."""
    try:
        array = np.asarray(value).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, got {reprlib.repr(value)}") from None
    if len(bad := array[~np.isfinite(array)]):
        raise ValueError(f"{name} must be finite, got {bad[0]}")
    return array


def check_distributions(name: str, rows: Array) -> None:
    """Each row must be probabilities that sum to 1, within float32's rounding."""
    bad = (rows < 0).any(axis=1) | (np.abs(rows.sum(axis=1) - 1) > 1e-5)
    if bad.any():
        row = bad.argmax()
        raise ValueError(
            f"{name}: row {row} must hold probabilities that sum to 1, got "
            f"{reprlib.repr(rows[row].tolist())}, which sums to {rows[row].sum():.6g}"
        )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


class Bounds(NamedTuple):
    """The range that a column of a saved table must lie in, and whether it holds whole numbers."""

    low: float
    high: float
    whole: bool = False


def as_table(name: str, given: Any, **columns: Bounds) -> Array:
    """Part of a saved file, as a table whose columns are within their bounds."""
    table = np.asarray(given, dtype=float)
    if table.size and table.shape[1:] != (len(columns),) and (table.ndim, len(columns)) != (1, 1):
        raise ValueError(f"{name} must have {len(columns)} columns, got the shape {table.shape}")
    table = table.reshape(-1, len(columns))
    for (title, bounds), column in zip(columns.items(), table.T, strict=True):
        good = (bounds.low <= column) & (column <= bounds.high)
        if bounds.whole:
            good &= column.round() == column
        if not good.all():
            bad = f"{name} has the {title} {column[~good][0]:g}"
            if title in ("row", "end"):
                raise ValueError(f"{bad}, a state that the file does not have")
            raise ValueError(f"{bad}, where {bounds.low:g} to {bounds.high:g} is possible")
    return table


def as_flag(name: str, value: object) -> bool:
    """A bool, from any of the types that environments give ``terminated`` and ``truncated`` in."""
    if value is True or value is False:
        return value
    flag = as_number(name, value)
    if flag not in (0, 1):
        raise ValueError(f"{name} must be True, False, 1 or 0, got {value!r}")
    return bool(flag)


def as_reward(value: Any) -> float:
    """One finite reward, small enough for the squares of returns to stay finite."""
    try:
        if type(value) is not float and type(value) is not int:
            value = as_number("reward", value)
        reward = float(value)
    except OverflowError:  # A whole number that is too large for a float.
        raise _bad_reward(value) from None
    if not abs(reward) <= _MAX_REWARD:
        raise _bad_reward(value)
    return reward


def _bad_reward(value: float) -> ValueError:
    return ValueError(f"reward must be finite and within ±{MAX_REWARD:g}, got {value}")
