"""Tails too heavy for an interval to have an end on their side. See docs/method.md."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._steps.steps import Steps

Bounded = TypeVar("Bounded", bound=Any)
_MUCH = 0.2
_FALSE_ALARMS = 0.01
_MANY_VALUES = 20
_SAFE_INDEX = 1.6
_REMEDY = (
    "To get that bound, clip the rewards. For state values, evaluate and estimate also take a "
    "return_range that holds every possible discounted return."
)


class Tail(NamedTuple):
    """A heavy tail of a sample: whether it is the upper one, and in words what shows it."""

    upper: bool
    finding: str

    def note(self, remedy: str = _REMEDY) -> Note:
        end = "upper" if self.upper else "lower"
        return Note(
            "heavy_tails", f"{self.finding}, so the intervals have no {end} bound. {remedy}"
        )

    def opened(self, estimates: Bounded) -> Bounded:
        """The estimates, with an infinite bound on the side of this tail."""
        if self.upper:
            return replace(estimates, high=estimates.high + math.inf)
        return replace(estimates, low=estimates.low - math.inf)


def heavy_tail(what: str, sample: Array, groups: Array | None = None) -> Tail | None:
    """Test a sample for a heavy tail, and return it if there is one.

    There is one if a single deviation from its group's mean carries more of the variance than an
    exponential tail explains.

    A rare reward that is one of a few amounts is no tail: the intervals allow for its like. They
    do for a power law too, unless its index, by Hill's estimate, is near 1.
    """
    if (n := len(sample)) < _MANY_VALUES:
        return None
    groups = np.zeros(n, dtype=int) if groups is None else groups
    means = np.bincount(groups, sample) / np.bincount(groups).clip(1)
    deviations = sample - means[groups]
    squares = np.square(deviations)
    usual = (math.log(n / _FALSE_ALARMS) - 1) ** 2
    if not squares.max() > squares.sum() * max(_MUCH, usual / (n + usual)):
        return None
    if len(np.unique(sample)) < _MANY_VALUES or squares.max() < 1e-18 * means.max() ** 2:
        return None
    upper = bool(deviations[squares.argmax()] > 0)
    greatest = np.sort((sample - np.median(sample)) * (1 if upper else -1))[-math.isqrt(n) - 1 :]
    if greatest[0] > 0 and np.log(greatest[1:] / greatest[0]).mean() < 1 / _SAFE_INDEX:
        return None
    finding = (
        f"One {what} of {sample[squares.argmax()]:.4g} carries {squares.max() / squares.sum():.0%} "
        f"of the variance of all {n:,}. More extreme {what}s are likely to be missing"
    )
    return Tail(upper, finding)


def heavy_rewards(steps: Steps) -> Tail | None:
    return heavy_tail("reward", steps.reward, steps.state)
