"""Measures the episodes of a rollout, and chooses those that count.

When the budget runs out, the episodes still under way are the long ones, and an environment with
short episodes has finished many. So every environment gives the same number: its first ones.

An SB3 ``Monitor`` may take several of the agent's episodes, such as the lives of an Atari game, for
one. We call what it sees a *game*. Without a Monitor, every episode is a game.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from gym_loop._base.checks import Array
from gym_loop._evaluate.drivers import UNDER_WAY, totals_differ
from gym_loop._evaluate.rollout import Chunk
from gym_loop._intervals.means import Totals, fragment_totals

_UNLIKE = 1e-5  # The probability of taking like environments for unlike ones.


class Episodes(NamedTuple):
    """Episodes as columns: their `Totals`, their ends, their `Report`, and where they came from.

    Attributes:
        outcome: The `Outcome` of the user's metrics, or None.
        rollout, env: Where they were played.
        place: A number for its environment and its turn there.
    """

    reward: Array
    discounted_reward: Array
    length: Array
    terminated: Array
    success: Array
    monitor_reward: Array
    monitor_length: Array
    game: Array
    outcome: Array
    rollout: Array
    env: Array
    place: Array

    def select(self, which: Array | slice) -> "Episodes":
        return Episodes(*[column[which] for column in self])

    def outcomes_of(self, name: str) -> Array:
        """What one of the user's metrics came to in each episode, as a new array."""
        return np.array([outcome[name] for outcome in self.outcome])

    @property
    def n(self) -> int:
        return len(self.length)

    @property
    def totals(self) -> Totals:
        return Totals(self.reward, self.discounted_reward, self.length)


NO_EPISODES = Episodes(*np.zeros((len(Episodes._fields), 0)))


def concatenate_episodes(parts: list[Episodes]) -> Episodes:
    return Episodes(*[np.concatenate(column) for column in zip(NO_EPISODES, *parts, strict=True)])


class Tally(NamedTuple):
    """What became of the agent's episodes that ended: counted, or left out by one of three rules.

    Attributes:
        under_way: Those in a game that began before the rollout.
        unfinished: In one that did not end in it.
        surplus: In one beyond the number that every environment gives.
    """

    counted: int
    under_way: int
    unfinished: int
    surplus: int


class EpisodeLog:
    """The episodes of one rollout. In every table here, they are ordered by environment."""

    def __init__(self, rollout: int, n_envs: int, gamma: float) -> None:
        self._rollout, self._n_envs, self._gamma = rollout, n_envs, gamma
        self._parts = [NO_EPISODES]
        self._open = Totals(np.zeros(n_envs), np.zeros(n_envs), np.zeros(n_envs, dtype=int))
        self._quotas: Array = np.full(n_envs, math.inf)
        self._current_games: Array = np.full(n_envs, UNDER_WAY)

    def add(self, chunk: Chunk) -> None:
        """Add up the episodes in a chunk of steps, going on from those that were under way."""
        steps, self._quotas, self._current_games = chunk.steps, chunk.quotas, chunk.current_games
        if not len(steps):
            return
        envs = chunk.envs
        starts = steps.begins | _changes(envs)
        env, resumes = envs[starts], ~steps.begins[starts]  # A reset drops what did not end.
        before = Totals(*[np.where(resumes, column[env], 0) for column in self._open])
        totals = fragment_totals(steps.reward, starts, self._gamma, before)
        ended, is_latest = steps.ended[np.roll(starts, -1)], np.roll(_changes(env), -1)
        for column, total in zip(self._open, totals, strict=True):
            column[env[is_latest]] = np.where(ended, 0, total)[is_latest]
        if n := len(chunk.reports):
            last = steps[np.flatnonzero(steps.ended)]
            success = np.full(n, np.nan) if last.success is None else last.success
            columns = [*(x[ended] for x in totals), last.terminated, success, *chunk.reports.T]
            columns.append(np.array(chunk.outcomes, dtype=object))
            origin = np.full(n, self._rollout), env[ended], np.zeros(n)
            self._parts.append(Episodes._make([*columns, *origin]))

    def counted_games(self) -> Episodes:
        """The games that the averages are of, with the Monitor's returns and lengths if it gave
        all.
        """
        games = self._first_of_each(self._games()[0], by_quota=True)
        if np.isnan(games.monitor_length).any():
            return games
        return games._replace(reward=games.monitor_reward, length=games.monitor_length)

    def counted_episodes(self) -> Episodes:
        """The episodes that the start value is of, with the rewards and the ends that the agent
        met.
        """
        episodes = self._episodes()
        return self._first_of_each(episodes, by_quota=bool(_begins_game(episodes).all()))

    def tally(self) -> Tally:
        """How many of the episodes that ended were counted, and how many each rule left out."""
        (games, n_lives), episodes = self._games(), self._episodes()
        n_counted = int(n_lives[self._is_counted(games, by_quota=True)].sum())
        n_under_way = int(np.count_nonzero(episodes.game == UNDER_WAY))
        n_whole = int(n_lives.sum())
        return Tally(
            n_counted, n_under_way, episodes.n - n_under_way - n_whole, n_whole - n_counted
        )

    def monitor_differs(self) -> bool:
        """Whether a Monitor's totals are not the agent's."""
        episodes = self._episodes()
        reported = episodes.select(~np.isnan(episodes.monitor_length))
        ours, theirs = (
            (reported.reward, reported.length),
            (reported.monitor_reward, reported.monitor_length),
        )
        return totals_differ(ours, theirs)

    def unlike(self) -> bool:
        """Whether the environments' episodes differ in length, by the Kruskal-Wallis test.

        That of ``scipy.stats`` takes half a second to import, and a Python call for each group.
        """
        episodes = self._episodes()
        sizes = self._count(episodes)
        if self._n_envs < 2 or not sizes.all() or not np.ptp(episodes.length):
            return False
        _, which, ties = np.unique(episodes.length, return_inverse=True, return_counts=True)
        ranks = (np.cumsum(ties) - ties / 2)[which] - episodes.n / 2  # Their mean is 0.
        between = (self._count(episodes, ranks) ** 2 / sizes).sum()
        statistic = (episodes.n - 1) * between / (ranks @ ranks)
        return bool(scipy.special.chdtrc(self._n_envs - 1, statistic) < _UNLIKE)

    def unfinished(self) -> list[int]:
        """The length of the episode that is under way in each environment."""
        return list(self._open.length.tolist())

    def left_a_long_one(self) -> bool:
        """Whether an episode that was wanted is still under way, and has outlasted all others."""
        episodes, running = self._episodes(), self._open.length
        longest = episodes.length.max(initial=0)
        is_waited_for = self._count(self._games()[0]) < self._quotas
        if not (is_waited_for.any() and longest):
            return False
        n_steps = self._count(episodes, episodes.length) + running
        is_long = running > np.maximum(longest, n_steps / 10)
        return bool((is_waited_for & is_long).any()) or not self.counted_games().n

    def _episodes(self) -> Episodes:
        """All episodes that have ended, as the agent met them."""
        if len(self._parts) > 1:
            episodes = concatenate_episodes(self._parts)
            self._parts = [episodes.select(np.argsort(episodes.env, kind="stable"))]
        return self._parts[0]

    def _games(self) -> tuple[Episodes, Array]:
        """The games that both began and ended in the rollout, and the number of lives in each."""
        lives = self._episodes()
        current = self._current_games[lives.env.astype(int)]
        lives = lives.select((lives.game != UNDER_WAY) & (lives.game < current))
        begins = _begins_game(lives)
        game, firsts = np.cumsum(begins) - 1, np.flatnonzero(begins)
        n_lives = np.diff(firsts, append=lives.n)
        if len(firsts) == lives.n:
            return lives, n_lives
        start = np.cumsum(lives.length) - lives.length
        discount = self._gamma ** (start - start[firsts][game])
        games = lives.select(firsts + n_lives - 1)._replace(
            reward=np.bincount(game, lives.reward),
            discounted_reward=np.bincount(game, discount * lives.discounted_reward),
            length=np.bincount(game, lives.length),
        )
        return games, n_lives

    def _count(self, episodes: Episodes, weights: Array | None = None) -> Array:
        """The number of episodes of each environment, or the sum of their ``weights``."""
        return np.bincount(episodes.env.astype(int), weights, self._n_envs)

    def _is_counted(self, episodes: Episodes, by_quota: bool) -> Array:
        """Whether each is among the first ones of its environment, of which all have as many."""
        sizes = self._count(episodes)
        wanted = self._quotas if by_quota and (sizes >= self._quotas).all() else sizes.min()
        turn = np.arange(episodes.n) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return np.asarray(turn < np.repeat(np.broadcast_to(wanted, sizes.shape), sizes))

    def _first_of_each(self, episodes: Episodes, by_quota: bool) -> Episodes:
        """The first episodes of each environment, in the order of their ends."""
        firsts = episodes.select(self._is_counted(episodes, by_quota))
        sizes, steps = self._count(firsts), self._count(firsts, firsts.length)
        turn = np.arange(firsts.n) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        ends = np.cumsum(firsts.length) - np.repeat(np.cumsum(steps) - steps, sizes)
        placed = firsts._replace(place=turn * self._n_envs + firsts.env)
        return placed.select(np.argsort(ends, kind="stable"))


def _changes(column: Array) -> Array:
    """Whether each entry is the first, or differs from the one before."""
    return np.append(True, column[1:] != column[:-1])[: len(column)]


def _begins_game(episodes: Episodes) -> Array:
    return np.asarray(_changes(episodes.env) | _changes(episodes.game))
