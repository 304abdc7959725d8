"""The start value from whole episodes alone, for when there are no states to go on from."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gym_loop._analysis.episodes import mean_estimate
from gym_loop._checks import Array
from gym_loop._core.intervals import Interval, possible_returns
from gym_loop._core.notes import SMALL_SHARE
from gym_loop._core.results import NO_ESTIMATE, Estimate
from gym_loop._core.sums import Seen
from gym_loop._estimators.base import estimate_with
from gym_loop._estimators.segment import LoopEstimator
from gym_loop._evaluation.episodes import Episodes


@dataclass(frozen=True)
class StartFromEpisodes:
    """The interval spans all that the rewards could add up to after a cut."""

    episodes: Episodes
    gamma: float
    reward_range: tuple[float, float]

    @property
    def _discounts(self) -> Array:
        discounts: Array = self.gamma ** self.episodes.sums[:, 2] * (self.episodes.terminated == 0)
        return discounts

    def __call__(self, interval: Interval) -> Estimate:
        returns, discounts = self.episodes.sums[:, 1], self._discounts
        if not (decay := np.sum(1 - discounts)):
            return NO_ESTIMATE
        seen = Seen(*self.reward_range, 0, 0, bool(self.episodes.terminated.any()), 0)
        rests = interval.return_range or possible_returns(seen, self.gamma)
        likely = float(np.clip(returns.sum() / decay, *rests))  # As if it began again there.
        middle, low, high = (
            _mean(returns + np.where(discounts, rest, 0) * discounts, interval)
            for rest in (likely, *rests)
        )
        if not high.value - low.value > 1e-9 * abs(middle.value):
            return middle
        # A constant sample has no interval of its own, but here the rest gives it one.
        least, greatest = np.fmin(low.low, low.value), np.fmax(high.high, high.value)
        return replace(middle, low=float(least), high=float(greatest))

    def notes(self) -> list[str]:
        if not len(discounts := self._discounts):
            return ["No episode has ended, so there is no start value. Raise n_steps."]
        share = discounts.mean()
        return [
            f"{share:.0%} of the start value lies beyond the time limit, with no states to go on "
            "from. The interval spans all that the rewards could add up to there. Lower gamma, or "
            "read discounted_return."
        ] * bool(share > SMALL_SHARE or (share and self.gamma == 1))


def _mean(sample: Array, interval: Interval) -> Estimate:
    if not np.isfinite(sample).all():
        return Estimate(float(sample.sum()), math.nan, math.nan, math.nan, len(sample))
    if not interval.return_range:
        return mean_estimate(sample, interval.confidence, interval.borrowed_span)
    # As episodes of one step, they get the intervals that a declared range allows.
    estimator, zeros = LoopEstimator(0), np.zeros(len(sample), dtype=int)
    estimator.update_batch(zeros, sample, zeros, zeros + 1)
    return estimate_with(estimator, interval)[0]
