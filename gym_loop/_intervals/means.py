"""Sums over whole episodes, the means of such sums, and tails too heavy for a mean."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._steps.steps import Steps

_MUCH = 0.2
_FALSE_ALARMS = 0.01
_MANY_VALUES = 20


class Totals(NamedTuple):
    """What some runs of steps add up to, as columns."""

    reward: Array
    discounted_reward: Array
    length: Array

    def columns(self, terminated: Array) -> dict[str, Array]:
        """As users get them."""
        return {
            "return": self.reward.copy(),
            "discounted_return": self.discounted_reward.copy(),
            "length": self.length.astype(int),
            "terminated": terminated.astype(bool),
        }


def run_totals(
    rewards: Array, starts: Array, gamma: float, before: tuple[float, float, int] = (0, 0, 0)
) -> Totals:
    """Of the runs whose first steps the mask ``starts`` marks, adding in order as SB3 does.

    ``before`` has the three totals that the first run had already.
    """
    reward_before, discounted_before, length_before = before
    run = np.cumsum(starts) - starts[0]
    age = np.arange(len(run)) - np.append(0, np.flatnonzero(starts[1:]) + 1)[run]
    discounted = np.bincount(run, rewards * (gamma ** np.arange(age.max() + 1.0))[age])
    discounted[0] = discounted_before + gamma**length_before * discounted[0]
    lengths = np.bincount(run)
    lengths[0] += length_before
    undiscounted = np.bincount(np.append(0, run), np.append(reward_before, rewards))
    return Totals(undiscounted, discounted, lengths)


def whole_episodes(steps: Steps, gamma: float) -> dict[str, Array]:
    """Those that are there from their reset to their end, with no gap."""
    if not len(steps):
        return Totals(*np.zeros((3, 0))).columns(steps.terminated)
    starts, ends = steps.starts_run, steps.ends_run
    whole = steps.begins[starts] & steps.ended[ends]
    totals = Totals(*[column[whole] for column in run_totals(steps.reward, starts, gamma)])
    return totals.columns(steps.terminated[ends][whole])


def mean_estimate(sample: Array, confidence: float, borrowed_span: float = 0.0) -> Estimate:
    """Student's interval, widened like that of the values. A constant sample has none."""
    if not (n := len(sample)):
        return NO_ESTIMATE
    mean, span = float(sample.mean()), float(np.ptp(sample))
    if span <= 1e-9 * abs(mean):
        span = borrowed_span
    elif 2 * np.count_nonzero(sample == np.median(sample)) > n:
        span = max(span, borrowed_span)  # The few others say little of how far the next may lie.
    if n < 2 or not span:
        return Estimate(mean, math.nan, math.nan, math.nan, n)
    stderr = float(sample.std(ddof=1)) / math.sqrt(n)
    half = float(widened(stdtrit(n - 1, (1 + confidence) / 2), stderr, span / n))
    return Estimate(mean, stderr, mean - half, mean + half, n)


def within(estimate: Estimate, least: float, greatest: float) -> Estimate:
    """With its interval kept to what is possible."""
    if math.isnan(estimate.half_width):
        return estimate
    low, high = max(estimate.low, least), min(estimate.high, greatest)
    return replace(estimate, low=min(low, estimate.value), high=max(high, estimate.value))


def rate_estimate(sample: Array, confidence: float) -> Estimate:
    """Wilson's interval for a sample of 0s and 1s. Other shares may yet be either."""
    if not (n := len(sample)):
        return NO_ESTIMATE
    if not np.isin(sample, (0, 1)).all():
        mean = mean_estimate(sample, confidence, borrowed_span=1.0)
        return within(mean, 0, 1) if 0 <= sample.min() <= sample.max() <= 1 else mean
    from scipy.stats import binomtest  # scipy.stats takes half a second to import.

    rate = float(sample.mean())
    low, high = binomtest(int(sample.sum()), n).proportion_ci(confidence, method="wilson")
    return Estimate(rate, math.sqrt(rate * (1 - rate) / n), float(low), float(high), n)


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
