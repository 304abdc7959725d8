"""The one rule by which training stops at a target return. See docs/method.md.

Training stops when a lower confidence bound on the return has reached the target. Two things keep
the share of wrong stops under 5%, however often the policy is evaluated:

- The n-th try gets the one-sided risk 0.05 / (n·(n + 1)), and these risks add up to 0.05.
- No interval can allow for a failure of a size that has never been seen. So the estimate must rest
  on 150 episodes, which miss a failure of one in fifty with the probability 0.98¹⁵⁰ < 0.05.
"""

import math
from typing import Protocol

from gym_loop._base.checks import as_number
from gym_loop._intervals.results import Estimate

WRONG_STOPS = 0.05
LEAST_EPISODES, MOST_EPISODES = 150, 1000
# An evaluation doubles its episodes as it plays on, so it tests the bound at most this often.
_TESTS_PER_EVALUATION = 1 + math.ceil(math.log2(MOST_EPISODES / LEAST_EPISODES))


class Evidence(Protocol):
    """What the rule needs to know of an evaluation."""

    @property
    def n_episodes(self) -> float:
        """The episodes that the estimate rests on, each of which could have shown a failure."""

    @property
    def shares_errors(self) -> bool:
        """Whether successive evaluations rest on one growing set of steps."""

    def estimate(self, name: str, confidence: float = 0.95) -> Estimate:
        """The metric ``name``, with its interval."""


def has_reached(target: float, evidence: Evidence, n_evaluations: int) -> bool:
    """Whether the return is surely ``target`` or more, at the ``n_evaluations``-th evaluation."""
    if evidence.n_episodes < LEAST_EPISODES:
        return False
    if evidence.shares_errors:  # Only a doubling of the steps brings a new chance to be lucky.
        risk = _risk_of_try(1 + math.log2(n_evaluations))
    else:
        risk = _risk_of_try(n_evaluations) / _TESTS_PER_EVALUATION
    estimate = evidence.estimate("episode_return", 1 - 2 * risk)
    if math.isnan(estimate.low):  # No return has ever differed from this one.
        return estimate.value >= target
    return estimate.low >= target


def _risk_of_try(n: float) -> float:
    return WRONG_STOPS / (n * (n + 1))


def as_threshold(given: float | None) -> float | None:
    if given is not None and math.isnan(given := as_number("reward_threshold", given)):
        raise ValueError("reward_threshold must be a number, got nan")
    return given
