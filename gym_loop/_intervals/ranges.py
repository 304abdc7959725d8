"""What the rewards that have been seen could add up to. See docs/method.md."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gym_loop._base.checks import Array
from gym_loop._solve.moments import Extremes

_ENOUGH_FOR_EXTREMES = 8


class RewardRange(NamedTuple):
    """The extremes of some rewards. One that has only come with a termination comes once.

    Attributes:
        least, greatest: Of all steps.
        least_onward, greatest_onward: Of the steps that did not terminate.
        terminates: Whether an episode can.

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

    @classmethod
    def of(cls, rewards: Array, terminated: Array) -> "RewardRange":
        return cls(*extremes(rewards), *extremes(rewards[~terminated]), bool(terminated.any()))

    @classmethod
    def of_segments(cls, seen: Extremes) -> "RewardRange":
        onward = seen.least_onward, seen.greatest_onward
        return cls(seen.least_reward, seen.greatest_reward, *onward, seen.terminated)

    @classmethod
    def union(cls, ranges: Iterable["RewardRange"]) -> "RewardRange":
        least, greatest, least_onward, greatest_onward, ends = zip(cls(), *ranges, strict=True)
        return cls(min(least), max(greatest), min(least_onward), max(greatest_onward), any(ends))

    def means(self, n_episodes: int, gamma: float, horizon: float) -> tuple[float, float]:
        """What a mean over episodes could be, by the rewards of these.

        A few may not have shown an extreme that is no round number, and so likely a draw.
        """
        least, greatest = self.or_ending().returns(gamma, horizon)
        if n_episodes < _ENOUGH_FOR_EXTREMES:
            least = least if _is_round(self.least) else -math.inf
            greatest = greatest if _is_round(self.greatest) else math.inf
        return least, greatest

    def or_ending(self) -> "RewardRange":
        """As if a termination could come, though none may have."""
        return self._replace(terminates=True)

    def returns(self, gamma: float, horizon: float = math.inf) -> tuple[float, float]:
        """The least and greatest discounted return of up to ``horizon`` steps.

        That of k onward rewards and a last one is monotone in k. So the shortest episode and the
        longest have the extremes.
        """
        if self.least > self.greatest:
            return -math.inf, math.inf
        onward = self.least_onward, self.greatest_onward
        last = self._last_rewards() if self.terminates else onward
        totals = list(last) if self.terminates else []
        if self.least_onward <= self.greatest_onward:
            discount = gamma ** (horizon - 1)
            n_steps = horizon - 1 if gamma == 1 else (1 - discount) / (1 - gamma)
            for each, final in zip(onward, last, strict=True):
                totals.append((each * n_steps if each else 0.0) + discount * final)
        return min(totals), max(totals)

    def _last_rewards(self) -> tuple[float, float]:
        """Where they look drawn, one that has not come yet may lie as far beyond again."""
        width = self.greatest - self.least
        below, above = (0.0 if _is_round(x) else width for x in (self.least, self.greatest))
        return self.least - below, self.greatest + above


NO_REWARDS = RewardRange()


def extremes(rewards: Array) -> tuple[float, float]:
    return float(rewards.min(initial=math.inf)), float(rewards.max(initial=-math.inf))


def _is_round(reward: float) -> bool:
    """Whether it has two decimals at most, but for the rounding of a float32."""
    return math.isclose(reward, round(reward, 2), rel_tol=1e-7)
