"""Plain means of discounted returns, which need no Markov state. See docs/method.md.

An observation that is not Markov still has a value: the mean return after a visit to it (Singh,
Jaakkola and Jordan, 1994).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._estimators.kinds import LoopEstimator
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import Interval, t_score, z_score
from gym_loop._intervals.means import mean_estimate, returns_to_go, varies
from gym_loop._intervals.ranges import extremes
from gym_loop._intervals.results import Estimate, Estimates
from gym_loop._solve.equations import MOSTLY_UNKNOWN
from gym_loop._steps.steps import Steps

_BATCHES = 20
_HORIZONS_LEFT_OUT = 7


class Rests(NamedTuple):
    """What follows some cuts is worth ``value``, or else NaN, and lies from ``low`` to ``high``."""

    value: Array
    low: Array
    high: Array

    @classmethod
    def unknown(cls, n: int, possible: tuple[float, float]) -> "Rests":
        return cls(np.full(n, np.nan), *(np.full(n, bound) for bound in possible))


@dataclass(frozen=True)
class Returns:
    """Those of whole episodes, as far as the steps go. Past a cut they can only be bounded.

    Attributes:
        reward: The discounted reward up to there.
        discount: On what follows; 0 after a termination.
        group: The mean that each counts towards.
    """

    reward: Array
    discount: Array
    group: Array

    def estimates(
        self, rests: Rests, interval: Interval, possible: tuple[float, float]
    ) -> Estimates:
        """Each group's mean. Its interval holds whatever the ``rests`` are, within their bounds."""
        middle, low, high = (
            self._means(self._totals(rest), interval)
            for rest in (self._likely(rests), rests.low, rests.high)
        )
        # A constant sample has no interval of its own, but the rests may give it one.
        by_rests = high.value > low.value + 1e-9 * np.abs(middle.value)
        least = np.where(by_rests, np.fmin(low.low, low.value), middle.low)
        greatest = np.where(by_rests, np.fmax(high.high, high.value), middle.high)
        least[by_rests & (middle.count < 2)], greatest[by_rests & (middle.count < 2)] = possible
        known = self.unknown_share(rests) < MOSTLY_UNKNOWN
        return replace(
            middle,
            value=np.where(known, middle.value, np.nan),
            stderr=np.where(known, middle.stderr, np.nan),
            low=np.minimum(np.maximum(least, possible[0]), middle.value),
            high=np.maximum(np.minimum(greatest, possible[1]), middle.value),
        )

    def unknown_share(self, rests: Rests) -> Array:
        """How much of each group's mean lies past cuts where only bounds are known."""
        return self._average(self.discount * (np.isnan(rests.value) & (rests.low < rests.high)))

    def stds(self, rests: Rests) -> Array:
        totals = self._totals(self._likely(rests))
        return np.sqrt(self._average(np.square(totals - self._average(totals)[self.group])))

    def _likely(self, rests: Rests) -> Array:
        """Where a rest is unknown, the group's own value stands in for it."""
        known_part = self._average(self._totals(np.nan_to_num(rests.value)))
        decay = 1 - self._average(self.discount * np.isnan(rests.value))
        own = known_part / np.where(decay > 0, decay, 1)
        stand_in = np.clip(own[self.group], rests.low, rests.high)
        return np.where(
            np.isnan(rests.value), np.nan_to_num(stand_in, posinf=0, neginf=0), rests.value
        )

    def _totals(self, rests: Array) -> Array:
        return np.asarray(self.reward + self.discount * np.where(self.discount > 0, rests, 0))

    def _average(self, sample: Array) -> Array:
        return np.asarray(np.bincount(self.group, sample) / np.bincount(self.group).clip(1))

    def _means(self, sample: Array, interval: Interval) -> Estimates:
        if not np.isfinite(sample).all():
            return Estimates.bare([sample.sum()], [len(sample)])
        found: Estimate = mean_estimate(sample, interval.confidence)
        if interval.return_range:  # As episodes of one step, they get what a declared range allows.
            estimator, zeros = LoopEstimator(0), np.zeros(len(sample), dtype=int)
            estimator.update_batch(zeros, sample, zeros, zeros + 1)
            found = estimator._estimate(interval)[0]
        return Estimates.of(found)


@dataclass(frozen=True)
class Visits(Returns):
    """The returns after every visit to each state, grouped by its row. They overlap.

    Attributes:
        end: The step at which each stops.
        batch: Those of different batches are independent: whole episodes, or long stretches of a
            run that never ends.
        stretch: Those of one stretch, which is an effective horizon long, share their outcomes.
    """

    end: Array
    batch: Array
    stretch: Array

    @classmethod
    def of(cls, steps: Steps, gamma: float) -> "Visits":
        starts, age = steps.starts_run, steps.age
        run = np.cumsum(starts) - 1
        end = np.flatnonzero(steps.ends_run)[run]
        length = age[end] + 1
        horizon = min(1 / (1 - gamma) if gamma < 1 else math.inf, len(steps))
        pieces = 1 if steps.ended.any() else max(_BATCHES // int(starts.sum()), 1)
        visits = (
            returns_to_go(steps.reward, starts, gamma),
            np.where(steps.terminated[end], 0, gamma ** (length - age)),
            steps.state,
            end,
            run * pieces + age * pieces // length,
            np.cumsum(age % math.ceil(horizon) == 0),
        )
        counted = far_from_the_end(steps, min(_HORIZONS_LEFT_OUT * horizon, length.max()))
        return cls(*[column[counted] for column in visits])

    def _means(self, sample: Array, interval: Interval) -> Estimates:
        """Student's interval over the batches, widened for an unseen outcome in one stretch."""
        count, mean = np.bincount(self.group), self._average(sample)
        with np.errstate(divide="ignore", invalid="ignore"):
            n_batches = count**2 / self._squared_sums(self.batch, np.ones(len(sample)))
            n_stretches = count**2 / self._squared_sums(self.stretch, np.ones(len(sample)))
            squares = self._squared_sums(self.batch, sample - mean[self.group])
            stderr = np.sqrt(squares * n_batches / (n_batches - 1)) / count
            finite = sample[np.isfinite(sample)]
            seen = interval.return_range or extremes(finite)
            reach = np.abs(mean - np.reshape(seen, (2, 1)))
            z, t = z_score(interval.confidence), t_score(interval.confidence, n_batches)
            halves = widened(z, stderr, reach / n_stretches, t)
            halves[:, ~(n_batches >= 1.5) | interval.guaranteed] = np.inf
            if not varies(seen):
                halves[:] = np.nan
            return Estimates(mean, stderr, mean - halves[0], mean + halves[1], count)

    def _squared_sums(self, part: Array, numbers: Array) -> Array:
        """By group, the sum of the squares of its total in each part."""
        n_parts = int(part.max(initial=0)) + 1
        cells, cell = factorize(self.group.astype(np.int64) * n_parts + part)
        return np.bincount(cells // n_parts, np.square(np.bincount(cell, numbers)))


def far_from_the_end(steps: Steps, margin: float) -> Array:
    """Leaves out the last steps of a stream that breaks off in mid-episode, but not over half.

    Where episodes end, all that began before those steps count whole. To leave out just the
    unfinished one would favour short episodes, and to stop within one would favour early visits.
    """
    counted, episodic = [], steps.ended.any()
    for stream in steps.streams():
        n_left_out = 0 if stream.ended[-1] else min(margin, len(stream) // 2)
        time = np.arange(len(stream)) - stream.age * episodic
        counted.append(time < len(stream) - n_left_out)
    return np.concatenate(counted)
