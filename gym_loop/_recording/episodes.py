"""Counts episodes and how they ended, and reads the time limit from that."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._steps.steps import Origin, Steps


class Ages(NamedTuple):
    """How long episodes have lasted, among those that are known from their reset on.

    Attributes:
        longest: The most steps that one has had, ended or not.
        n_ended, n_cut: Those that have ended, and those of them that did not terminate.
        n_cut_at_longest: Those that were cut after ``longest`` steps.
    """

    longest: int = 0
    n_ended: int = 0
    n_cut: int = 0
    n_cut_at_longest: int = 0

    @classmethod
    def of(cls, steps: Steps, before: int = 0, resets_cut: bool = False) -> tuple["Ages", int]:
        """Also the length of the episode that is under way after them, as it was ``before``.

        With ``resets_cut``, a reset in mid-episode counts as a cut.
        """
        age = steps.age
        first = np.arange(len(steps)) - age
        goes_on = (first == 0) & ~steps.begins[first] & (before > 0)
        known = steps.begins[first] | goes_on
        lengths = (age + 1) * known + before * goes_on
        under_way = np.append(before, lengths * ~(steps.ended | steps.paused))
        cut_at = lengths[steps.truncated & ~steps.terminated]
        if resets_cut:
            cut_at = np.append(cut_at, under_way[:-1][steps.begins])
        longest, n_cut = int(lengths.max(initial=before)), np.count_nonzero(cut_at)
        n_ended = n_cut + np.count_nonzero(steps.terminated & known)
        n_at_longest = np.count_nonzero(cut_at[cut_at == longest])
        return cls(longest, int(n_ended), int(n_cut), int(n_at_longest)), int(under_way[-1])

    def joined(self, other: "Ages") -> "Ages":
        longest = max(self.longest, other.longest)
        at_longest = sum(x.n_cut_at_longest for x in (self, other) if x.longest == longest)
        return Ages(longest, self.n_ended + other.n_ended, self.n_cut + other.n_cut, at_longest)

    def time_limit(self, origin: Origin) -> int | None:
        """What the cuts show, else what the environment declares; None if there is none.

        A few early cuts, as by a reset between two runs, are passed over. Where a log stops is no
        part of its task, so one that was cut at many ages has no limit.

        Raises:
            LookupError: If an environment's limit is unknown or varies. It says which.
        """
        declared, n_at_limit = origin.time_limit, self.n_cut_at_longest
        if n_at_limit < 2 and self.longest != declared:
            n_at_limit = 0
        n_early = self.n_cut - n_at_limit
        if n_early > SMALL_SHARE * self.n_ended:
            if origin.is_log:
                return None
            raise LookupError(f"{n_early:,} of {self.n_ended:,} episodes were cut at no one age")
        if n_at_limit > n_early:
            return self.longest
        if declared and self.longest > declared:
            raise LookupError(
                f"the environment declares {declared:,} steps, but an episode has had "
                f"{self.longest:,}"
            )
        return declared


class EndedEpisode(NamedTuple):
    """One that has just ended in the sub-environment ``env``."""

    env: int
    total: float
    length: int


class EpisodeCounter:
    """Adds up the episodes of a vector environment as its steps come, from a reset on."""

    def __init__(self, n_envs: int) -> None:
        self._totals, self._firsts, self._n_calls = [0.0] * n_envs, [0] * n_envs, 0

    @property
    def oldest(self) -> int:
        """The most steps that an episode under way has had."""
        return self._n_calls - min(self._firsts)

    def step(self, rewards: Sequence[float], dones: Sequence[bool]) -> list[EndedEpisode]:
        """The episodes that this step ends."""
        # For the few environments of an SB3 ``VecEnv``, lists are quicker than arrays.
        self._totals = list(map(operator.add, self._totals, rewards))
        self._n_calls += 1
        ended = []
        for env in itertools.compress(itertools.count(), dones):
            ended.append(EndedEpisode(env, self._totals[env], self._n_calls - self._firsts[env]))
            self._totals[env], self._firsts[env] = 0.0, self._n_calls
        return ended
