"""Sums over whole episodes, and the means of such sums."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import blocks_at
from gym_loop._base.checks import Array
from gym_loop._intervals.interval import t_score, z_score
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, Estimates
from gym_loop._steps.steps import Steps


class Totals(NamedTuple):
    """The return, discounted return and length of some fragments, as columns."""

    reward: Array
    discounted_reward: Array
    length: Array

    def columns(self, terminated: Array) -> dict[str, Array]:
        """The columns under the names that users get."""
        return {
            "return": self.reward.copy(),
            "discounted_return": self.discounted_reward.copy(),
            "length": self.length.astype(int),
            "terminated": terminated.astype(bool),
        }


def fragment_totals(
    rewards: Array, starts: Array, gamma: float, before: Totals | None = None
) -> Totals:
    """The totals of the fragments whose first steps the mask ``starts`` marks.

    Rewards are added in order, as SB3 adds them. ``before`` has the totals that each fragment had
    already.
    """
    firsts = np.append(0, np.flatnonzero(starts[1:]) + 1)
    fragments, lengths = np.arange(len(firsts)), np.diff(firsts, append=len(rewards))
    before = before or Totals(*np.zeros((3, len(firsts)), dtype=int))
    fragment, age = (
        np.repeat(fragments, lengths),
        np.arange(len(rewards)) - np.repeat(firsts, lengths),
    )
    discounted = np.bincount(fragment, rewards * (gamma ** np.arange(age.max() + 1.0)).take(age))
    return Totals(
        np.bincount(np.append(fragments, fragment), np.append(before.reward, rewards)),
        before.discounted_reward + float(gamma) ** before.length * discounted,
        before.length + lengths,
    )


def returns_to_go(rewards: Array, begins: Array, gamma: float) -> Array:
    """The discounted reward from each step to its fragment's end.

    Each pass doubles the steps summed.

    >>> returns_to_go(np.ones(5), np.array([1, 0, 0, 1, 0], bool), 0.5).tolist()
    [1.75, 1.5, 1.0, 1.5, 1.0]
    """
    result, lasts = rewards.copy(), np.append(begins[1:], True)
    for block in blocks_at(np.flatnonzero(begins), len(rewards)):
        totals, discounts, n = result[block], gamma * ~lasts[block], 1
        while discounts.any():
            totals[:-n] += discounts[:-n] * totals[n:]
            discounts[:-n] = discounts[:-n] * discounts[n:]
            n *= 2
    return result


def whole_episodes(steps: Steps, gamma: float) -> dict[str, Array]:
    """The totals of the episodes that are there from their reset to their end, with no gap."""
    if not len(steps):
        return Totals(*np.zeros((3, 0))).columns(steps.terminated)
    starts, ends = steps.starts_fragment, steps.ends_fragment
    whole = steps.begins[starts] & steps.ended[ends]
    totals = Totals(*[column[whole] for column in fragment_totals(steps.reward, starts, gamma)])
    return totals.columns(steps.terminated[ends][whole])


def varies(sample: Any) -> bool:
    """Whether the numbers of a sample differ by more than rounding."""
    return bool(np.ptp(sample) > 1e-9 * np.abs(sample).max())


def mean_estimate(sample: Array, confidence: float, borrowed_span: float = 0.0) -> Estimate:
    """The mean of a sample with Student's interval, widened by the pseudo-count correction.

    A constant sample has no interval, unless a ``borrowed_span`` gives it a scale.
    """
    if not (n := len(sample)):
        return NO_ESTIMATE
    mean, span = float(sample.mean()), float(np.ptp(sample))
    if not varies(sample):
        span = borrowed_span
    elif 2 * np.count_nonzero(sample == np.median(sample)) > n:
        span = max(span, borrowed_span)  # The few others say little of how far the next may lie.
    if n < 2 or not span:
        return Estimate(mean, math.nan, math.nan, math.nan, n)
    stderr = float(sample.std(ddof=1)) / math.sqrt(n)
    half = float(widened(z_score(confidence), stderr, span / n, t_score(confidence, n)))
    return Estimate(mean, stderr, mean - half, mean + half, n)


def mean_over_starts(
    starts: Estimates, confidence: float, span: float, possible: tuple[float, float]
) -> Estimate:
    """The mean of the values of some start states, with an interval for two kinds of error.

    The values' own errors may all go one way, so their bounds are averaged. Several starts are only
    a sample of all, and Student's interval for that is added in squares.
    """
    value, stderr, low, high = (
        float(column.mean()) for column in (starts.value, starts.stderr, starts.low, starts.high)
    )
    if len(starts.value) > 1 and not math.isnan(value):
        drawn = mean_estimate(starts.value, confidence, span)
        stderr = math.hypot(stderr, drawn.stderr)
        low = min(low, max(value - math.hypot(value - low, drawn.half_width), possible[0]))
        high = max(high, min(value + math.hypot(high - value, drawn.half_width), possible[1]))
    return Estimate(value, stderr, low, high, len(starts.value))


def within(estimate: Estimate, least: float, greatest: float) -> Estimate:
    """The estimate, with its interval clipped to the range from ``least`` to ``greatest``."""
    if math.isnan(estimate.half_width):
        return estimate
    low, high = max(estimate.low, least), min(estimate.high, greatest)
    return replace(estimate, low=min(low, estimate.value), high=max(high, estimate.value))


def rate_estimate(sample: Array, confidence: float) -> Estimate:
    """A rate with Wilson's interval. A sample that is not all 0s and 1s gets that of a mean."""
    if not (n := len(sample)):
        return NO_ESTIMATE
    if not np.isin(sample, (0, 1)).all():
        mean = mean_estimate(sample, confidence, borrowed_span=1.0)
        return within(mean, 0, 1) if 0 <= sample.min() <= sample.max() <= 1 else mean
    from scipy.stats import binomtest  # scipy.stats takes half a second to import.

    rate = float(sample.mean())
    low, high = binomtest(int(sample.sum()), n).proportion_ci(confidence, method="wilson")
    return Estimate(rate, math.sqrt(rate * (1 - rate) / n), float(low), float(high), n)
