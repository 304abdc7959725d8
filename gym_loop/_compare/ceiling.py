"""An upper bound on a start value from a few episodes, however skewed. See docs/method.md.

A normal interval reaches as far up as down. So one disastrous episode would keep a hopeless policy
in a race, by raising its standard error.
"""

import math
from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.means import run_totals
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import StateValues
from gym_loop._steps.steps import Steps

_SLACKS = np.geomspace(1e-9, 1e3, 50)


def mean_at_most(sample: Array, greatest: float, risk: float) -> float:
    """The empirical-likelihood bound on the mean of a variable that is at most ``greatest``.

    It is in the dual form of Honda and Takemura (2010). For a constant sample it is Clopper and
    Pearson's bound on the share of ``greatest``.
    """
    greatest = max(greatest, float(sample.max()))
    if not (gaps := greatest - sample).any():
        return greatest
    slacks = gaps.max() * _SLACKS
    geometric_means = np.exp(np.log(gaps + slacks[:, None]).mean(axis=1))
    least_gaps = geometric_means * risk ** (1 / len(sample)) - slacks
    return greatest - float(least_gaps.max(initial=0))


class BegunEpisodes(NamedTuple):
    """Every episode from its reset on, finished or not: to drop the others would favour short ones.

    Attributes:
        discounted_reward: As far as its steps go.
        discount: On what follows them; 0 if it terminated.
        ends: The states where they stop.
        least_return, greatest_return: What the rewards could add up to.
    """

    discounted_reward: Array
    discount: Array
    ends: Array
    least_return: float
    greatest_return: float

    @classmethod
    def of(cls, steps: Steps, gamma: float) -> "BegunEpisodes":
        starts = steps.starts_run
        totals, last = run_totals(steps.reward, starts, gamma), steps[steps.ends_run]
        discount = np.where(last.terminated, 0, gamma**totals.length)
        ends = np.fromiter(steps.state_names, dtype=object)[last.next_state]
        begun = steps.begins[starts]
        possible = RewardRange.of(steps.reward, steps.terminated).or_ending().returns(gamma)
        return cls(totals.discounted_reward[begun], discount[begun], ends[begun], *possible)

    def ceiling(self, values: StateValues, greatest: float) -> float:
        """Each goes on from its last state's upper bound, or from ``greatest`` if that has none.

        Args:
            values: The policy's own, at the confidence that is wanted.
            greatest: The return that an unseen episode may have.
        """
        if not len(self.ends) or greatest == math.inf:
            return math.inf
        positions = [values._positions.get(state, -1) for state in self.ends]
        rests = np.nan_to_num(np.append(values._estimates.high, np.nan)[positions], nan=greatest)
        returns = self.discounted_reward + self.discount * rests
        return mean_at_most(returns, greatest, (1 - values.confidence) / 2)
