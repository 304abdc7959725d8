"""Measures the episodes of a rollout, and chooses those that count.

When the budget runs out, the episodes still under way are the long ones, and an environment with
short episodes has finished many. So every environment gives the same number: its first ones.

An SB3 ``Monitor`` may take several of the agent's episodes, such as the lives of an Atari game, for
one. We call what it sees a *game*. Without a Monitor, every episode is a game.
"""

import math
from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._evaluate.drivers import UNDER_WAY
from gym_loop._evaluate.rollout import Chunk
from gym_loop._intervals.means import Totals, run_totals

_UNLIKE = 1e-5  # The probability of taking like environments for unlike ones.


class Episodes(NamedTuple):
    """Episodes as columns: their `Totals`, their ends, their `Report`, and where they came from.

    Attributes:
        rollout, place: Which rollout's, and a number for its environment and its turn there.
    """

    reward: Array
    discounted_reward: Array
    length: Array
    terminated: Array
    success: Array
    monitor_reward: Array
    monitor_length: Array
    game: Array
    rollout: Array
    place: Array

    def select(self, which: Array | slice) -> "Episodes":
        return Episodes(*[column[which] for column in self])

    @property
    def n(self) -> int:
        return len(self.length)

    @property
    def totals(self) -> Totals:
        return Totals(self.reward, self.discounted_reward, self.length)


NO_EPISODES = Episodes(*np.zeros((len(Episodes._fields), 0)))


def concatenate_episodes(parts: list[Episodes]) -> Episodes:
    return Episodes(*[np.concatenate(column) for column in zip(NO_EPISODES, *parts, strict=True)])


class _EnvLog:
    """The episodes of one environment.

    Attributes:
        open: The totals of the episode that is under way.
    """

    def __init__(self, rollout: int, gamma: float) -> None:
        self._rollout, self._gamma = rollout, gamma
        self._parts = [NO_EPISODES]
        self.open: tuple[float, float, int] = (0.0, 0.0, 0)
        self.quota, self.current_game = math.inf, UNDER_WAY

    def add(self, chunk: Chunk) -> None:
        steps, self.quota, self.current_game = chunk.steps, chunk.quota, chunk.current_game
        if not len(steps):
            return
        before = (0.0, 0.0, 0) if steps.begins[0] else self.open  # A reset drops what did not end.
        totals = run_totals(steps.reward, steps.begins, self._gamma, before)
        ended = steps.ended[np.append(steps.begins[1:], True)]
        self.open = (0.0, 0.0, 0)
        if not ended[-1]:
            self.open = totals.reward[-1], totals.discounted_reward[-1], totals.length[-1]
        if n := len(chunk.reports):
            last = steps[steps.ended]
            success = np.full(n, np.nan) if last.success is None else last.success
            columns = [*(x[ended] for x in totals), last.terminated, success, *chunk.reports.T]
            self._parts.append(Episodes._make([*columns, np.full(n, self._rollout), np.zeros(n)]))

    def episodes(self) -> Episodes:
        """As the agent met them."""
        if len(self._parts) > 1:
            self._parts = [concatenate_episodes(self._parts)]
        return self._parts[0]

    def games(self) -> Episodes:
        """Those that both began and ended in the rollout, with the agent's totals."""
        lives = self.episodes()
        lives = lives.select((lives.game != UNDER_WAY) & (lives.game < self.current_game))
        _, firsts, game = np.unique(lives.game, return_index=True, return_inverse=True)
        if len(firsts) == lives.n:
            return lives
        start = np.cumsum(lives.length) - lives.length
        discount = self._gamma ** (start - start[firsts][game])
        last_lives = lives.select(np.append(firsts[1:], lives.n) - 1)
        return last_lives._replace(
            reward=np.bincount(game, lives.reward),
            discounted_reward=np.bincount(game, discount * lives.discounted_reward),
            length=np.bincount(game, lives.length),
        )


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
    """Those of one rollout."""

    def __init__(self, rollout: int, n_envs: int, gamma: float) -> None:
        self._envs = [_EnvLog(rollout, gamma) for _ in range(n_envs)]

    def add(self, env: int, chunk: Chunk) -> None:
        self._envs[env].add(chunk)

    def counted_games(self) -> Episodes:
        """With the Monitor's returns and lengths, if it has given them for all."""
        games = self._first_of_each([env.games() for env in self._envs], by_quota=True)
        if np.isnan(games.monitor_length).any():
            return games
        return games._replace(reward=games.monitor_reward, length=games.monitor_length)

    def tally(self) -> Tally:
        all_games, total = [env.games() for env in self._envs], np.zeros(4, dtype=int)
        counts = self._counts(all_games, by_quota=True)
        for env, games, n in zip(self._envs, all_games, counts, strict=True):
            game = env.episodes().game
            kinds = Tally(
                counted=np.isin(game, games.game[:n]).sum(),
                under_way=(game == UNDER_WAY).sum(),
                unfinished=((game != UNDER_WAY) & (game >= env.current_game)).sum(),
                surplus=np.isin(game, games.game[n:]).sum(),
            )
            total += kinds
        return Tally(*total.tolist())

    def counted_episodes(self) -> Episodes:
        """As the agent met them."""
        episodes = [env.episodes() for env in self._envs]
        each_is_a_game = all(len(np.unique(own.game)) == own.n for own in episodes)
        return self._first_of_each(episodes, by_quota=each_is_a_game)

    def _counts(self, by_env: list[Episodes], by_quota: bool) -> list[int]:
        pairs = zip(by_env, self._envs, strict=True)
        if by_quota and all(own.n >= env.quota for own, env in pairs):
            return [int(env.quota) for env in self._envs]
        return [min(own.n for own in by_env)] * len(by_env)

    def _first_of_each(self, by_env: list[Episodes], by_quota: bool) -> Episodes:
        """In the order of their ends."""
        counts = self._counts(by_env, by_quota)
        firsts = [
            own.select(slice(n))._replace(place=np.arange(n) * len(by_env) + env)
            for env, (own, n) in enumerate(zip(by_env, counts, strict=True))
        ]
        ends = np.concatenate([np.cumsum(own.length) for own in firsts])
        return concatenate_episodes(firsts).select(np.argsort(ends, kind="stable"))

    def monitor_differs(self) -> bool:
        """Whether a Monitor's totals are not the agent's. SB3 adds rewards up in float32."""
        episodes = concatenate_episodes([env.episodes() for env in self._envs])
        own = episodes.select(~np.isnan(episodes.monitor_length))
        ours, theirs = (own.reward, own.length), (own.monitor_reward, own.monitor_length)
        return not np.allclose(ours, theirs, rtol=1e-4, atol=1e-3)

    def unlike(self) -> bool:
        """Whether the environments' episodes differ in length, by the Kruskal-Wallis test."""
        lengths = [env.episodes().length for env in self._envs]
        if len(lengths) < 2 or not all(map(len, lengths)) or not np.ptp(np.concatenate(lengths)):
            return False
        from scipy.stats import kruskal  # scipy.stats takes half a second to import.

        return bool(kruskal(*lengths).pvalue < _UNLIKE)

    def unfinished(self) -> list[int]:
        """The length of the episode that is under way in each environment."""
        return [length for _, _, length in (env.open for env in self._envs)]

    def left_a_long_one(self) -> bool:
        """Whether an episode that was wanted is still under way, and has outlasted all others."""
        lengths = [env.episodes().length for env in self._envs]
        longest = max(own.max(initial=0) for own in lengths)
        waited_for = [env for env in self._envs if env.games().n < env.quota]
        if not (waited_for and longest):
            return False
        for env in waited_for:
            _, _, running = env.open
            if running > max(longest, (env.episodes().length.sum() + running) / 10):
                return True
        return not self.counted_games().n
