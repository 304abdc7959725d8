"""What the rewards that have been seen could add up to. See docs/method.md."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gym_loop._base.checks import Array
from gym_loop._solve.moments import Extremes

# The mean lies beyond all of this many draws about once in 2⁸ times, on each side.
ENOUGH_DRAWS = 8


class RewardRange(NamedTuple):
    """The extremes of some rewards, from which follow the extremes of a return.

    A reward that has only ever come with a termination is taken to come once in an episode.

    Attributes:
        least, greatest: Of all steps.
        least_onward, greatest_onward: Of the steps that did not terminate.
        terminates: Whether an episode can.
        last_rewards: Those of the first terminations, up to `ENOUGH_DRAWS` of them.

    >>> lake = RewardRange(0.0, 1.0, least_onward=0.0, greatest_onward=0.0, terminates=True)
    >>> lake.returns(gamma=0.99)
    (0.0, 1.0)
    >>> taxi = RewardRange(-10.0, 20.0, least_onward=-10.0, greatest_onward=-1.0, terminates=True)
    >>> taxi.returns(gamma=1, horizon=200)
    (-2000.0, 20.0)
    """

    least: float = math.inf
    greatest: float = -math.inf
    least_onward: float = math.inf
    greatest_onward: float = -math.inf
    terminates: bool = False
    last_rewards: tuple[float, ...] = ()

    @classmethod
    def of(cls, rewards: Array, terminated: Array) -> "RewardRange":
        last = tuple(rewards[terminated][:ENOUGH_DRAWS].tolist())
        return cls(*extremes(rewards), *extremes(rewards[~terminated]), bool(last), last)

    @classmethod
    def of_segments(cls, seen: Extremes, last_rewards: Iterable[float]) -> "RewardRange":
        both = seen.least_reward, seen.greatest_reward, seen.least_onward, seen.greatest_onward
        return cls(*both, seen.terminated, tuple(last_rewards))

    @classmethod
    def union(cls, ranges: Iterable["RewardRange"]) -> "RewardRange":
        least, greatest, below, above, ends, last = zip(cls(), *ranges, strict=True)
        first_ones = sum(last, ())[:ENOUGH_DRAWS]
        return cls(min(least), max(greatest), min(below), max(above), any(ends), first_ones)

    def means(self, returns: Array, gamma: float, horizon: float) -> tuple[float, float]:
        """What the mean of some episodes' ``returns`` could be, by the rewards that they had."""
        least, greatest = self.or_ending().returns(gamma, horizon)
        draws = _draws_among(returns)
        return (
            -math.inf if returns.min(initial=math.inf) in draws else least,
            math.inf if returns.max(initial=-math.inf) in draws else greatest,
        )

    def or_ending(self) -> "RewardRange":
        """The same range, for episodes that could terminate although none may have."""
        return self._replace(terminates=True)

    def returns(self, gamma: float, horizon: float = math.inf) -> tuple[float, float]:
        """The least and greatest discounted return of up to ``horizon`` steps.

        That of k onward rewards and a last one is monotone in k. So the shortest episode and the
        longest have the extremes.
        """
        if self.least > self.greatest:
            return -math.inf, math.inf
        onward = self.least_onward, self.greatest_onward
        last = self._range_of_last() if self.terminates else onward
        totals = list(last) if self.terminates else []
        if self.least_onward <= self.greatest_onward:
            discount = gamma ** (horizon - 1)
            n_steps = horizon - 1 if gamma == 1 else (1 - discount) / (1 - gamma)
            for each, final in zip(onward, last, strict=True):
                totals.append((each * n_steps if each else 0.0) + discount * final)
        return min(totals), max(totals)

    def _range_of_last(self) -> tuple[float, float]:
        """The range of an episode's last reward.

        Where an extreme is one of a few draws, the next may lie as far beyond it again.
        """
        draws = _draws_among(self.last_rewards) - {self.least_onward, self.greatest_onward}
        width = self.greatest - self.least if len(draws) > 1 else 0.0
        below, above = (width if x in draws else 0.0 for x in (self.least, self.greatest))
        return self.least - below, self.greatest + above


NO_REWARDS = RewardRange()


def extremes(rewards: Array) -> tuple[float, float]:
    return float(rewards.min(initial=math.inf)), float(rewards.max(initial=-math.inf))


def _draws_among(sample: Collection[float]) -> set[float]:
    """The numbers of a small sample that came only once, if several did.

    Those may be draws from a continuum, whose extremes have not shown yet. A number that has come
    twice is one of the task's own.
    """
    if len(sample) >= ENOUGH_DRAWS:
        return set()
    once = {number for number, count in Counter(sample).items() if count == 1}
    return once if len(once) > 1 else set()
