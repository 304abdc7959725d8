"""Steps summed up by state, action and next state, in memory that does not grow with them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._steps.steps import Origin, Steps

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


@dataclass(frozen=True, eq=False)
class Transitions:
    """All that a model needs to know of some steps.

    Attributes:
        start_counts: By row, how many episodes are known to have begun there.
        first_state: The row of the very first state, which stands in if none is; 0 without steps.
    """

    origin: Origin
    state_names: list[Any]
    action_names: list[Any]
    cells: Cells
    start_counts: Array
    first_state: int
    n_episodes: int

    @classmethod
    def of(cls, steps: Steps) -> "Transitions":
        next_state = np.where(steps.terminated, TERMINATED, steps.next_state)
        ones, zeros = (np.broadcast_to(x, len(steps)) for x in (1.0, 0.0))
        reward = steps.reward
        cells = Cells(steps.state, steps.action, next_state, ones, reward, zeros, reward, reward)
        return cls(
            steps.origin,
            steps.state_names,
            steps.action_names,
            cells.pooled(),
            np.bincount(steps.state[steps.begins], minlength=len(steps.state_names)),
            int(steps.state[:1].sum()),
            int(steps.ended.sum()),
        )

    @property
    def n_steps(self) -> int:
        return int(self.cells.size.sum())

    def __add__(self, later: "Transitions") -> "Transitions":
        """``later`` must number states and actions as these do. It may know more of them."""
        columns = zip(self.cells, later.cells, strict=True)
        start_counts = later.start_counts.copy()
        start_counts[: len(self.start_counts)] += self.start_counts
        return Transitions(
            later.origin,
            later.state_names,
            later.action_names,
            Cells(*map(np.concatenate, columns)).pooled(),
            start_counts,
            self.first_state or later.first_state,
            self.n_episodes + later.n_episodes,
        )
