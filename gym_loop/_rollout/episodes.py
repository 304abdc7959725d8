"""Measures the episodes of a run, and chooses those that count.

When the budget runs out, the episodes still under way are the long ones, and an environment with
short episodes has finished many. So every environment gives the same number: its first ones.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from gym_loop._checks import Array
from gym_loop._core.moments import Seen
from gym_loop._estimators.base import estimate_with
from gym_loop._estimators.segment import LoopEstimator
from gym_loop._results import NO_ESTIMATE, Estimate
from gym_loop._rollout.rollout import Stretch
from gym_loop._stats.episodes import mean_estimate, run_sums
from gym_loop._stats.intervals import Interval, possible_returns
from gym_loop._stats.values import SMALL_SHARE

_UNLIKE = 1e-5  # The chance of taking like environments for unlike ones.


class Episodes(NamedTuple):
    """Episodes as columns.

    Attributes:
        sums: The return, the discounted return and the length.
        success: 1, 0, or NaN where it was not told.
        run, place: Which run's, and the how-manyth of its environment.
    """

    sums: Array
    terminated: Array
    success: Array
    run: Array
    place: Array

    def select(self, which: Array) -> "Episodes":
        return Episodes(*[column[which] for column in self])


def together(parts: list[Episodes]) -> Episodes:
    empty = [np.zeros((0, 3)), *np.zeros((4, 0))]
    return Episodes(*[np.concatenate(column) for column in zip(empty, *parts, strict=True)])


class EpisodeLog:
    """Those of one run."""

    def __init__(self, run: int, n_envs: int, gamma: float) -> None:
        self._run, self._gamma, self._monitored = run, gamma, False
        self._quotas = np.full(n_envs, math.inf)
        self._open = np.zeros((n_envs, 3))
        # By environment: the three sums, whether it terminated, and the three figures reported.
        self._ended = [[np.zeros((0, 7))] for _ in range(n_envs)]

    def add(self, env: int, stretch: Stretch) -> None:
        steps, self._monitored, self._quotas[env] = stretch.steps, stretch.monitored, stretch.quota
        if len(steps):
            carry = self._open[env] * (not steps.begins[0])  # A reset drops what did not end.
            sums = run_sums(steps.rewards, steps.begins, self._gamma, carry)
            ended = steps.ended[np.append(steps.begins[1:], True)]
            self._open[env] = sums[-1] * (not ended[-1])
            terminated = steps.terminated[steps.ended]
            self._ended[env].append(np.column_stack([sums[ended], terminated, stretch.reports]))

    def counted(self, *, as_reported: bool) -> Episodes:
        """In the order of their ends: as a Monitor reports them, or as the agent met them."""
        tables = [np.vstack(parts) for parts in self._ended]
        by_monitor = as_reported and self._monitored
        ends = [np.cumsum(x[:, 2])[~np.isnan(x[:, 6]) | (not by_monitor)] for x in tables]
        tables = [self._games(table) if by_monitor else table for table in tables]
        counts = [min(map(len, tables))] * len(tables)
        same_episodes = as_reported or not self.monitor_differs()
        if same_episodes and (self._quotas <= list(map(len, tables))).all():
            counts = self._quotas.astype(int).tolist()
        table = np.vstack([table[:n] for table, n in zip(tables, counts, strict=True)])
        place = np.concatenate([np.arange(n) for n in counts])
        episodes = Episodes(
            table[:, :3], table[:, 3], table[:, 4], np.full(len(table), self._run), place
        )
        order = np.concatenate([own[:n] for own, n in zip(ends, counts, strict=True)])
        return episodes.select(np.argsort(order, kind="stable"))

    def _games(self, lives: Array) -> Array:
        """A Monitor's episode may hold several of the agent's."""
        lasts = np.flatnonzero(~np.isnan(lives[:, 6]))
        games = lives[lasts]
        if len(lasts):
            lives = lives[: lasts[-1] + 1]
            game = np.searchsorted(lasts, np.arange(len(lives)))
            began = np.cumsum(lives[:, 2]) - lives[:, 2]
            # A wrapper outside the Monitor may cut a game short, and the Monitor does not say so.
            own = (began + lives[:, 2])[lasts][game] - began <= games[game, 6]
            own[lasts] = True
            first = np.full(len(lasts), math.inf)
            np.minimum.at(first, game[own], began[own])
            weights = self._gamma ** (began - first[game]).clip(0) * own
            games[:, 1] = np.bincount(game, weights * lives[:, 1])
            games[:, [0, 2]] = games[:, 5:]
        return games

    def monitor_differs(self) -> bool:
        """Whether a Monitor's figures are not the agent's. SB3 adds rewards up in float32."""
        table = np.vstack([part for parts in self._ended for part in parts])
        return self._monitored and not np.allclose(table[:, [0, 2]], table[:, 5:], 1e-4, 1e-3)

    def unlike(self) -> bool:
        """Whether the environments' episodes differ in length, by Kruskal and Wallis's test."""
        lengths = [np.vstack(parts)[:, 2] for parts in self._ended]
        pooled = np.sort(np.concatenate(lengths))
        if len(lengths) < 2 or not all(map(len, lengths)) or not np.ptp(pooled):
            return False
        ranks = [np.searchsorted(pooled, x) + np.searchsorted(pooled, x, "right") for x in lengths]
        between = sum(len(own) * (own.mean() - len(pooled)) ** 2 for own in ranks)
        return bool(chdtrc(len(ranks) - 1, between / np.concatenate(ranks).var(ddof=1)) < _UNLIKE)

    def left_a_long_one(self) -> bool:
        lengths = [np.vstack(parts)[:, 2] for parts in self._ended]
        longest = max(own.max(initial=-math.inf) for own in lengths)
        if np.isfinite(self._quotas).all() or longest < 0:
            return False
        spent = np.array([own.sum() for own in lengths]) + self._open[:, 2]
        too_long = self._open[:, 2] > np.maximum(longest, spent / 10)
        return bool(too_long.any() or not len(self.counted(as_reported=True).run))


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
