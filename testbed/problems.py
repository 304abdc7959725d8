"""A policy in a task whose exact values are known, and samples of its steps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gym_loop import MarkovRewardProcess
from testbed.envs import optimal


@dataclass
class Problem:
    """An ε-greedy policy in an environment. ``aliased`` shows RiverSwim's middle as one state."""

    env_id: str
    epsilon: float = 0.0
    limit: int | None = None
    gamma: float = 0.99
    aliased: bool = False

    @cached_property
    def process(self):
        return MarkovRewardProcess.from_env(self.env_id, optimal(self.env_id, self.epsilon))

    @cached_property
    def values(self):
        return self.process.values(self.gamma)

    @property
    def start_value(self):
        return self.process.start @ self.values

    @cached_property
    def average_reward(self):
        """By the stationary distribution, with a fresh start after each termination."""
        moves = self.process.transitions.toarray()
        moves += np.outer(1 - moves.sum(axis=1), self.process.start)
        lazy = np.linalg.matrix_power((moves + np.eye(len(moves))) / 2, 2**16)
        return self.process.start @ lazy @ self.process.rewards

    def sample(self, n_steps, seed):
        """The columns of `update_batch`, with a reset at each time limit."""
        if self.limit is None:
            columns = self.process.sample(n_steps, seed)
        else:
            columns = self._with_limit(n_steps, np.random.default_rng(seed))
        if not self.aliased:
            return columns
        states, rewards, next_states, *flags = columns
        shown = np.array([0, 1, 1, 1, 1, 5])
        return shown[states], rewards, shown[next_states], *flags

    def _with_limit(self, n_steps, rng):
        """Whole episodes, each shortened to the limit."""
        pieces, total = [], 0
        while total < n_steps:
            columns = self.process.sample(self.limit * (50 if self._ends else 1), rng)
            steps, ended = np.arange(len(columns[0])), columns[3]
            age = steps - np.maximum.accumulate(np.where(np.append(True, ended[:-1]), steps, 0))
            columns[4][:] = age == self.limit - 1
            keep = age < self.limit
            if self._ends:  # An episode counts if it begins early enough to be seen to its end.
                keep &= steps - age <= len(steps) - self.limit
            pieces.append([column[keep] for column in columns])
            total += keep.sum()
        return [np.concatenate(parts)[:n_steps] for parts in zip(*pieces, strict=True)]

    @cached_property
    def _ends(self):
        return self.process.transitions.sum(axis=1).min() < 1 - 1e-9
