"""Notices a heavy tail: one sample that carries much of the variance of many."""

import math

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.steps import Steps
from gym_loop._notes import Note

_MUCH = 0.2
_FALSE_ALARMS = 0.01
_MANY_VALUES = 20


def heavy_tail_notes(what: str, sample: Array, groups: Array | None = None) -> list[Note]:
    """One, if a deviation from its group's mean carries more than an exponential tail explains.

    A rare reward that is one of a few amounts is no tail: the intervals allow for its like.
    """
    if (n := len(sample)) < _MANY_VALUES:
        return []
    groups = np.zeros(n, dtype=int) if groups is None else groups
    means = np.bincount(groups, sample) / np.bincount(groups).clip(1)
    squares = np.square(sample - means[groups])
    usual = (math.log(n / _FALSE_ALARMS) - 1) ** 2
    if not squares.max() > squares.sum() * max(_MUCH, usual / (n + usual)):
        return []
    if len(np.unique(sample)) < _MANY_VALUES or squares.max() < 1e-18 * means.max() ** 2:
        return []
    text = (
        f"One {what} of {sample[squares.argmax()]:.4g} carries {squares.max() / squares.sum():.0%} "
        f"of the variance of all {n:,}. With a tail that heavy, greater ones are likely to be "
        "missing, so the intervals may be too narrow. Clip the rewards, or give evaluate or "
        "estimate a return_range=(low, high) that holds every possible discounted return."
    )
    return [Note("heavy_tails", text)]


def heavy_reward_notes(steps: Steps) -> list[Note]:
    return heavy_tail_notes("reward", steps.reward, steps.state)
