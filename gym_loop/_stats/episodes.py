"""Sums over whole episodes, and the means of such figures."""

import math
from typing import Any

import numpy as np
from scipy.special import stdtrit

from gym_loop._checks import Array
from gym_loop._core.steps import Steps
from gym_loop._results import NO_ESTIMATE, Estimate
from gym_loop._stats.intervals import normal_half_width, z_score


def run_sums(rewards: Array, firsts: Array, gamma: float, carry: Any = (0, 0, 0)) -> Array:
    """The return, discounted return and length of each run of steps; ``firsts`` masks their starts.

    ``carry`` is what the first run had already. Rewards are added in their order, as SB3 does.
    """
    run = np.cumsum(firsts) - firsts[0]
    age = np.arange(len(run)) - np.append(0, np.flatnonzero(firsts[1:]) + 1)[run]
    discounted = np.bincount(run, rewards * (gamma ** np.arange(age.max() + 1.0))[age])
    discounted[0] = carry[1] + gamma ** carry[2] * discounted[0]
    returns = np.bincount(np.append(0, run), np.append(carry[0], rewards))
    lengths = np.bincount(run)
    lengths[0] += int(carry[2])
    return np.column_stack([returns, discounted, lengths])


def as_columns(sums: Array, terminated: Array) -> dict[str, Array]:
    return {
        "return": sums[:, 0].copy(),
        "discounted_return": sums[:, 1].copy(),
        "length": sums[:, 2].astype(int),
        "terminated": terminated.astype(bool),
    }


def whole_episodes(steps: Steps, gamma: float) -> dict[str, Array]:
    """Those that are there from their reset to their end, with no gap."""
    if not len(steps):
        return as_columns(np.zeros((0, 3)), steps.terminated)
    firsts = steps.firsts
    lasts = np.roll(firsts, -1)
    whole = steps.begins[firsts] & steps.ended[lasts]
    return as_columns(run_sums(steps.rewards, firsts, gamma)[whole], steps.terminated[lasts][whole])


def mean_estimate(sample: Array, confidence: float, borrowed_span: float = 0.0) -> Estimate:
    """Student's interval, widened like that of the values. A constant sample has none."""
    if not (n := len(sample)):
        return NO_ESTIMATE
    mean, span = float(sample.mean()), float(np.ptp(sample))
    span = span if span > 1e-9 * abs(mean) else borrowed_span
    if n < 2 or not span:
        return Estimate(mean, math.nan, math.nan, math.nan, n)
    stderr = float(sample.std(ddof=1)) / math.sqrt(n)
    half = float(normal_half_width(stdtrit(n - 1, (1 + confidence) / 2), stderr, span / n))
    return Estimate(mean, stderr, mean - half, mean + half, n)


def rate_estimate(sample: Array, confidence: float) -> Estimate:
    """Wilson's interval, for a sample of 0s and 1s."""
    if not (n := len(sample)):
        return NO_ESTIMATE
    rate, z = float(sample.mean()), z_score(confidence)
    stderr, pull = math.sqrt(rate * (1 - rate) / n), z**2 / n
    centre, half = rate + pull / 2, z * math.hypot(stderr, z / (2 * n))
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return Estimate(rate, stderr, max(min(low, rate), 0), min(max(high, rate), 1), n)
