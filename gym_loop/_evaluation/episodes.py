"""Plain averages over whole episodes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from gym_loop._checks import Array
from gym_loop._core.intervals import normal_half_width, z_score
from gym_loop._core.results import NO_ESTIMATE, Estimate

FIGURES = ("episode_return", "discounted_return", "episode_length", "success_rate")


@dataclass(frozen=True)
class Moments:
    """A sample, in constant memory."""

    count: int = 0
    mean: float = 0.0
    scatter: float = 0.0
    least: float = math.inf
    greatest: float = -math.inf

    @classmethod
    def of(cls, sample: Array) -> "Moments":
        if not len(sample := sample[~np.isnan(sample)]):
            return cls()
        figures = sample.mean(), sample.var() * len(sample), sample.min(), sample.max()
        return cls(len(sample), *map(float, figures))

    def __add__(self, other: "Moments") -> "Moments":
        count, shift = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return Moments(
            count,
            self.mean + shift * share,
            self.scatter + other.scatter + shift**2 * share * self.count,
            min(self.least, other.least),
            max(self.greatest, other.greatest),
        )

    def mean_estimate(self, confidence: float) -> Estimate:
        """Student's interval, widened like that of the values. A constant sample has none."""
        n, span = self.count, self.greatest - self.least
        if not n:
            return NO_ESTIMATE
        if span <= 1e-9 * abs(self.mean):
            return Estimate(self.mean, math.nan, math.nan, math.nan, n)
        stderr = math.sqrt(self.scatter / (n - 1) / n)
        half = float(normal_half_width(stdtrit(n - 1, (1 + confidence) / 2), stderr, span / n))
        return Estimate(self.mean, stderr, self.mean - half, self.mean + half, n)

    def rate_estimate(self, confidence: float) -> Estimate:
        """Wilson's interval, for a sample of 0s and 1s."""
        n, rate, z = self.count, self.mean, z_score(confidence)
        if not n:
            return NO_ESTIMATE
        stderr, pull = math.sqrt(self.scatter) / n, z**2 / n
        centre, half = rate + pull / 2, z * math.hypot(stderr, z / (2 * n))
        low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
        return Estimate(rate, stderr, max(min(low, rate), 0), min(max(high, rate), 1), n)


class EpisodeLog:
    """Measures the episodes of several environments.

    When the budget runs out, the episodes still under way are the long ones, so an average of all
    the finished ones would favour the short. This one takes episodes in the order in which they
    began, up to the first that is unfinished. It takes none until every environment has finished
    one, as the few that it could take by then are sure to be short.

    Attributes:
        totals: The `FIGURES` of the episodes taken.
    """

    def __init__(self, n_envs: int, gamma: float) -> None:
        self.totals = [Moments()] * len(FIGURES)
        self._gamma = gamma
        # By environment: when its open episode began, and its two returns and length so far.
        self._open = np.zeros((n_envs, 4))
        # Finished episodes that wait for an earlier one: their place in the order, and `FIGURES`.
        self._waiting = [np.empty((0, 5))]

    def add(self, env: int, rewards: Array, ended: Array, successes: Array) -> None:
        """The next steps of one environment, and the success of each episode that they end."""
        began, *so_far = self._open[env]
        firsts = np.append(-int(so_far[-1]), np.flatnonzero(ended) + 1)
        episode = np.cumsum(ended) - ended
        weights = self._gamma ** (np.arange(len(ended)) - firsts[episode])
        sums = [np.bincount(episode, x, len(firsts)) for x in (rewards, rewards * weights, None)]
        table = np.column_stack([began + firsts - firsts[0], *sums])
        table[0, 1:] += so_far
        self._open[env] = table[-1]
        order = table[:-1, 0] * len(self._open) + env
        self._waiting.append(np.column_stack([order, table[:-1, 1:], successes]))

    def settle(self) -> None:
        """Take the episodes that began before every open one."""
        n_envs, waiting = len(self._open), np.concatenate(self._waiting)
        ready = waiting[:, 0] < (self._open[:, 0] * n_envs + np.arange(n_envs)).min()
        ready &= self._open[:, 0].all()
        self._waiting = [waiting[~ready]]
        self.totals = [
            a + Moments.of(b) for a, b in zip(self.totals, waiting[ready, 1:].T, strict=True)
        ]

    def notes(self) -> list[str]:
        began, length = self._open[:, 0], self._open[:, -1]
        longest = self.totals[FIGURES.index("episode_length")].greatest
        any_ended = longest > 0 or len(self._waiting[0])
        if any_ended and (length > np.maximum(longest, (began + length) / 10)).any():
            return [
                "A long episode was still running at the end, so the episode averages are missing "
                "or favour short episodes. Raise n_steps, or use fewer environments."
            ]
        return []


def averages(logs: list[EpisodeLog], confidence: float) -> dict[str, Any]:
    *means, successes = (sum((log.totals[i] for log in logs), Moments()) for i in range(4))
    if successes.count:  # Many environments say nothing of success when time runs out.
        successes += Moments(count=means[0].count - successes.count)
    estimates = [*(x.mean_estimate(confidence) for x in means), successes.rate_estimate(confidence)]
    return dict(zip(FIGURES, estimates, strict=True))
