"""The empirical MDP of an environment, from any steps that were taken in it. See docs/method.md.

`Valuation` values a policy on it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from gym_loop._base.arrays import can_reach, factorize
from gym_loop._base.checks import Array
from gym_loop._intervals.ranges import ENOUGH_DRAWS, RewardRange
from gym_loop._offline.diagnosis import Diagnosis
from gym_loop._policies.base import PolicyTable
from gym_loop._recording.episodes import EpisodeLengths
from gym_loop._steps.states import State
from gym_loop._steps.steps import Origin, Steps

TERMINATED, CENSORED = -1, 0  # In place of a next state's row.
UNDECIDED_SUCCESS = (
    "Episodes that end in the same way differ in their success, so earlier steps must decide it."
)


class Cells(NamedTuple):
    """The reward statistics of each distinct transition: a state, an action and a next state.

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
        """The cells with each transition once, in order of state and action.

        Their variances are pooled as by Chan, Golub and LeVeque (1983).
        """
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
class EmpiricalMDP:
    """Transition counts and reward moments, to which those of later steps can be added.

    A *pair* is a state and an action that was tried there. They go in the order of their rows.

    Attributes:
        start_counts: By row, how many episodes are known to have begun there.
        first_state: The row of the very first state, which stands in if none is; 0 without steps.
        ends: The steps that ended an episode, with their success in place of their reward.
        tells_success: Whether any of those had one. The others count as 0.
        diagnosis: What the order of the steps has shown, which their sums cannot.
    """

    origin: Origin
    state_names: list[Any]
    action_names: list[Any]
    cells: Cells
    start_counts: Array
    first_state: int
    n_episodes: int
    episode_lengths: EpisodeLengths
    ends: Cells
    tells_success: bool
    diagnosis: Diagnosis = field(default_factory=Diagnosis)

    @classmethod
    def of(cls, steps: Steps, episode_lengths: EpisodeLengths | None = None) -> "EmpiricalMDP":
        """Sum up some steps. Pass ``episode_lengths`` if the steps do not begin at their resets."""
        ends = steps[steps.ended]
        success = np.full(len(ends), np.nan) if ends.success is None else ends.success
        return cls(
            steps.origin,
            steps.state_names,
            steps.action_names,
            Cells.of(steps),
            np.bincount(steps.state[steps.begins], minlength=len(steps.state_names)),
            int(steps.state[:1].sum()),
            len(ends),
            episode_lengths or EpisodeLengths.of(steps)[0],
            Cells.of(replace(ends, reward=np.nan_to_num(success).astype(float))),
            not np.isnan(success).all(),
        )

    @property
    def n_steps(self) -> int:
        return int(self.cells.size.sum())

    def __add__(self, later: "EmpiricalMDP") -> "EmpiricalMDP":
        """Pool two sums. ``later`` must number states and actions alike, and may have more."""
        start_counts = later.start_counts.copy()
        start_counts[: len(self.start_counts)] += self.start_counts
        return EmpiricalMDP(
            later.origin,
            later.state_names,
            later.action_names,
            self.cells.joined(later.cells),
            start_counts,
            self.first_state or later.first_state,
            self.n_episodes + later.n_episodes,
            self.episode_lengths.joined(later.episode_lengths),
            self.ends.joined(later.ends),
            self.tells_success or later.tells_success,
        )

    @cached_property
    def starts(self) -> Array:
        """The rows where episodes began."""
        began = np.flatnonzero(self.start_counts)
        return began if len(began) else np.array([self.first_state])

    @cached_property
    def n_starts(self) -> Array:
        """How many episodes began in each of `starts`."""
        return self.start_counts[self.starts].clip(1)

    @cached_property
    def rewards(self) -> RewardRange:
        """The range of all rewards."""
        cells = self.cells
        seen = RewardRange.of(np.append(cells.least, cells.greatest), np.tile(cells.terminated, 2))
        # A cell keeps its extremes and its mean, and the mean stands in for the rewards between.
        ends = np.flatnonzero(cells.terminated)[:ENOUGH_DRAWS]
        last: list[float] = []
        for i in ends.tolist():
            size = int(min(cells.size[i], ENOUGH_DRAWS))
            last += [cells.least[i], cells.greatest[i], *[cells.reward[i]] * size][:size]
        return seen._replace(last_rewards=tuple(last[:ENOUGH_DRAWS]))

    @cached_property
    def decides_success(self) -> bool:
        """Whether an episode's last step has always told its success.

        After a truncation the state must tell it. After a termination the pair must, or else the
        reward: one of two amounts, as for a hole and the goal, must have come as often as success.
        """
        cells, ends = self.cells, self.ends
        lasts = Cells(*(column[cells.terminated] for column in cells))
        above, below = lasts.reward - lasts.least, lasts.greatest - lasts.reward
        has_two_amounts = np.isclose(lasts.scatter, lasts.size * above * below, atol=0)
        n_successes = lasts.size * ends.reward[ends.terminated]
        with np.errstate(invalid="ignore"):
            n_of_each = lasts.size * np.array([above, below]) / (above + below)
        by_reward = np.zeros(len(ends.size), dtype=bool)
        by_reward[ends.terminated] = has_two_amounts & (abs(n_of_each - n_successes) < 0.01).any(0)
        ends = Cells(*(column[~by_reward] for column in ends))
        truncated = ~ends.terminated
        outcomes = set(zip(ends.next_state[truncated], ends.least[truncated], strict=True))
        return all(ends.least == ends.greatest) and len(outcomes) == len(
            set(ends.next_state[truncated])
        )

    @cached_property
    def pair(self) -> Array:
        """The pair of each cell."""
        cells = self.cells
        return factorize(cells.state.astype(np.int64) * len(self.action_names) + cells.action)[1]

    @cached_property
    def state(self) -> Array:
        """The row of each pair's state."""
        return self._by_pair(self.cells.state)

    @cached_property
    def keys(self) -> list[tuple[State, State]]:
        """Each pair's state and action."""
        rows = zip(self.state.tolist(), self._by_pair(self.cells.action).tolist(), strict=True)
        return [(self.state_names[state], self.action_names[action]) for state, action in rows]

    @cached_property
    def count(self) -> Array:
        """The number of steps of each pair."""
        return self.total(1)

    @property
    def n_repeats(self) -> int:
        """The steps that were not their pair's first, and so could show it to vary."""
        return max(self.n_steps - len(self.state), 1)

    @cached_property
    def reward(self) -> Array:
        """The mean reward of each pair."""
        return self.total(self.cells.reward) / self.count

    @cached_property
    def ending(self) -> Array:
        """Each pair's probability of terminating."""
        return self.total(self.cells.terminated) / self.count

    @cached_property
    def stands_for(self) -> Array:
        """By cell, the steps that one of its own stands for: censored ones go where others went."""
        known = self.cells.known
        per_known_step = (1 - self.ending) * self.count / self.total(known).clip(1)
        return np.where(known, per_known_step[self.pair], 1)

    @cached_property
    def onward(self) -> Any:
        """By pair and row, the probability of going on to there; to row 0 if no step shows it."""
        cells, pair = self.cells, self.pair
        only_censored = (cells.next_state == CENSORED) & (self.total(cells.known) == 0)[pair]
        goes_on = cells.known | only_censored
        shares = cells.size * self.stands_for / self.count[pair]
        return scipy.sparse.csr_matrix(
            (shares[goes_on], (pair[goes_on], cells.next_state[goes_on])),
            shape=(len(self.state), len(self.state_names)),
        )

    @cached_property
    def non_markov(self) -> Array:
        """The mask of the rows that have failed the Markov check, or nearly."""
        suspects = set(self.diagnosis.suspects)
        return np.array([state in suspects for state in self.state_names])

    def left_states(self) -> list[State]:
        """The states that some step has left."""
        return [self.state_names[row] for row in np.unique(self.state).tolist()]

    def tried(self) -> dict[State, dict[State, float]]:
        """By state, how often each action was taken."""
        counts: dict[State, dict[State, float]] = {}
        for (state, action), count in zip(self.keys, self.count.tolist(), strict=True):
            counts.setdefault(state, {})[action] = count
        return counts

    def probabilities(self, table: PolicyTable) -> Array:
        """For each pair, the probability that a policy takes its action in its state."""
        by_state = table.probabilities
        return np.array([by_state[state].get(action, 0.0) for state, action in self.keys])

    def reached(self, probabilities: Array) -> Array:
        """The rows that a policy with these `probabilities` comes to."""
        links = self.onward[probabilities > 0].tocoo()
        is_start = np.isin(np.arange(len(self.state_names)), self.starts)
        # With the links turned round, what can reach a start is what a start leads to.
        sources = self.state[probabilities > 0][links.row]
        return np.flatnonzero(can_reach(is_start, links.col, sources))

    def by_row(self, per_pair: Array) -> Array:
        """For each row, the sum of a number that is given for each of its pairs."""
        return np.bincount(self.state, per_pair, len(self.state_names)).astype(float)

    def total(self, per_step: Array | float) -> Array:
        """For each pair, the sum of a number that is given for the steps of each cell."""
        return np.bincount(self.pair, self.cells.size * per_step, len(self.state)).astype(float)

    def _by_pair(self, column: Array) -> Array:
        """One entry for each pair, from a column in which all cells of a pair agree."""
        return column[np.flatnonzero(np.diff(self.pair, prepend=-1))].astype(np.intp)
