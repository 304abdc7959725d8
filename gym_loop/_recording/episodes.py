"""Counts episodes and how they ended, and reads the time limit from that."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gym_loop._intervals.summary import SMALL_SHARE
from gym_loop._steps.steps import Origin, Steps


class EpisodeLengths(NamedTuple):
    """How long episodes have lasted, among those that are known from their reset on.

    Attributes:
        longest: The most steps that one has had, ended or not.
        n_ended, n_truncated: Those that have ended, and those of them that did not terminate.
        n_truncated_at_longest: Those that were truncated after ``longest`` steps.
    """

    longest: int = 0
    n_ended: int = 0
    n_truncated: int = 0
    n_truncated_at_longest: int = 0

    @classmethod
    def of(
        cls, steps: Steps, before: int = 0, resets_truncate: bool = False
    ) -> tuple["EpisodeLengths", int]:
        """The lengths in some steps, and that of the episode which is under way after them.

        ``before`` is the length of the episode that was under way before them.

        With ``resets_truncate``, a reset in mid-episode counts as a truncation.
        """
        age = steps.age
        first = np.arange(len(steps)) - age
        goes_on = (first == 0) & ~steps.begins[first] & (before > 0)
        known = steps.begins[first] | goes_on
        lengths = (age + 1) * known + before * goes_on
        under_way = np.append(before, lengths * ~(steps.ended | steps.paused))
        truncated_at = lengths[steps.truncated & ~steps.terminated]
        if resets_truncate:
            truncated_at = np.append(truncated_at, under_way[:-1][steps.begins])
        longest, n_truncated = int(lengths.max(initial=before)), np.count_nonzero(truncated_at)
        n_ended = n_truncated + np.count_nonzero(steps.terminated & known)
        n_at_longest = np.count_nonzero(truncated_at[truncated_at == longest])
        return cls(longest, int(n_ended), int(n_truncated), int(n_at_longest)), int(under_way[-1])

    def joined(self, other: "EpisodeLengths") -> "EpisodeLengths":
        longest = max(self.longest, other.longest)
        at_longest = sum(x.n_truncated_at_longest for x in (self, other) if x.longest == longest)
        return EpisodeLengths(
            longest, self.n_ended + other.n_ended, self.n_truncated + other.n_truncated, at_longest
        )

    def time_limit(self, origin: Origin) -> int | None:
        """The time limit that the truncations show, or else the declared one; None if there is
        none.

        A few early truncations, as by a reset between two runs, are passed over. Where a log stops
        is no part of its task, so one that was truncated at many lengths has no limit.

        Raises:
            LookupError: If an environment's limit is unknown or varies. It says which.
        """
        declared, n_at_limit = origin.time_limit, self.n_truncated_at_longest
        if n_at_limit < 2 and self.longest != declared:
            n_at_limit = 0
        n_early = self.n_truncated - n_at_limit
        if n_early > SMALL_SHARE * self.n_ended:
            if origin.is_log:
                return None
            raise LookupError(
                f"{n_early:,} of {self.n_ended:,} episodes were truncated at differing lengths"
            )
        if n_at_limit > n_early:
            return self.longest
        if declared and self.longest > declared:
            raise LookupError(
                f"the environment declares {declared:,} steps, but an episode has had "
                f"{self.longest:,}"
            )
        return declared


class EndedEpisode(NamedTuple):
    """An episode that has just ended in the sub-environment ``env``, with its return and length."""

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
