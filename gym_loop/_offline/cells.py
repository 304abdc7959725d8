"""Steps summed up by state, action and next state, in memory that does not grow with them."""

from typing import NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._steps.steps import Steps

TERMINATED, CENSORED = -1, 0  # In place of a next state's row.


class Cells(NamedTuple):
    """The rewards of the steps that agree in the first three columns.

    Attributes:
        scatter: The sum of their squared deviations from the mean, ``reward``.
    """

    state: Array
    action: Array
    next_state: Array
    size: Array
    reward: Array
    scatter: Array
    least: Array
    greatest: Array

    @classmethod
    def of(cls, steps: Steps) -> "Cells":
        next_state = np.where(steps.terminated, TERMINATED, steps.next_state)
        ones, zeros = (np.broadcast_to(x, len(steps)) for x in (1.0, 0.0))
        reward = steps.reward
        single = cls(steps.state, steps.action, next_state, ones, reward, zeros, reward, reward)
        return single.pooled()

    @property
    def terminated(self) -> Array:
        return np.asarray(self.next_state == TERMINATED)

    @property
    def known(self) -> Array:
        """Whether the steps went on, to a state that is known."""
        return np.asarray(self.next_state > 0)

    def joined(self, other: "Cells") -> "Cells":
        return Cells(*map(np.concatenate, zip(self, other, strict=True))).pooled()

    def pooled(self) -> "Cells":
        """With each cell once, in order of state and action (Chan, Golub and LeVeque, 1983)."""
        if not len(self.size):
            return self
        pair = factorize(self.state.astype(np.int64) * (self.action.max() + 1) + self.action)[1]
        keys, cell = factorize(pair * (int(self.next_state.max()) + 2) + self.next_state + 1)
        example = np.empty(len(keys), dtype=np.intp)
        example[cell] = np.arange(len(cell))
        size = np.bincount(cell, self.size)
        least, greatest = self.least[example], self.greatest[example]
        np.minimum.at(least, cell, self.least)
        np.maximum.at(greatest, cell, self.greatest)
        reward = (np.bincount(cell, self.size * self.reward) / size).clip(least, greatest)
        scatter = np.bincount(cell, self.scatter + self.size * (self.reward - reward[cell]) ** 2)
        state, action, next_state = (column[example] for column in self[:3])
        return Cells(state, action, next_state, size, reward, scatter, least, greatest)
