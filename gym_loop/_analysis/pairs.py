"""The model of states and actions that steps give, solved for a policy. See docs/method.md."""

from functools import cached_property

import numpy as np
from scipy import sparse

from gym_loop._checks import Array
from gym_loop._core.arrays import rank
from gym_loop._core.equations import Equations
from gym_loop._core.states import START, UNTRACKED
from gym_loop._core.steps import Steps
from gym_loop._core.sums import Sums, concatenate


class Pairs:
    """The pairs of state and action that were tried, in the order of their states' rows.

    Attributes:
        state, action: Their rows.
        of_step: The pair of each step.
        onward: By pair and row, the chance of going on to there. A step that went on to no known
            state is taken to go where the pair's others went, or else to row 0.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps, n_actions = steps, len(steps.actions)
        keys, self.of_step = rank(steps.here.astype(np.int64) * n_actions + steps.taken)
        self.state, self.action = np.divmod(keys, n_actions)
        self.count = self.total(None)
        self.reward = self.total(steps.rewards) / self.count
        self.ending = self.total(steps.terminated) / self.count
        self._known = ~steps.terminated & (steps.there > 0)
        n_known = self.total(self._known)
        self._stands_for = (1 - self.ending) * self.count / n_known.clip(1)
        stops = np.flatnonzero((n_known == 0) & (self.ending < 1))
        pairs = np.append(self.of_step[self._known], stops)
        rows = np.append(steps.there[self._known], 0 * stops)
        shape = len(keys), len(steps.states)
        self.onward = sparse.csr_matrix((np.ones(len(pairs)), (pairs, rows)), shape)
        own = np.repeat(np.arange(len(keys)), np.diff(self.onward.indptr))
        self.onward.data *= (1 - self.ending[own]) / n_known.clip(1)[own]

    def total(self, per_step: Array | None) -> Array:
        return np.bincount(self.of_step, per_step, len(self.state)).astype(float)

    def variances(self, worth: Array) -> Array:
        """Of each pair's mean of reward plus ``worth``, which each step's next state adds."""
        pair, known = self.of_step, self._known
        mean = (self.total(worth * known) / self.total(known).clip(1))[pair]
        outcome = self.steps.rewards + ~self.steps.terminated * mean
        outcome += known * self._stands_for[pair] * (worth - mean)
        outcome -= (self.total(outcome) / self.count)[pair]
        variances: Array = self.total(outcome**2) / self.count / (self.count - 1).clip(1)
        return variances


class PolicyModel:
    """A policy's equations. Arrays of states go by position in them, and the first is the start.

    Args:
        pairs: The data.
        chances: The policy's chance of each pair's action.
        n_asked: By row, the number of choices that ``chances`` rest on; infinite if they are exact.
        gamma: The discount factor.

    Attributes:
        own: The position of each pair's state.
        onward: By pair and position, gamma times the chance of going on to a state with a value.
        q, q_unresolved: Each pair's value, and how much of it rests on what has none.
    """

    def __init__(self, pairs: Pairs, chances: Array, n_asked: Array, gamma: float) -> None:
        self.pairs, self.chances, self._gamma = pairs, chances, gamma
        steps, visits = pairs.steps, np.bincount(pairs.state, pairs.count, len(pairs.steps.states))
        began = steps.here[steps.begins] if steps.begins.any() else steps.here[:1]
        self.starts, self._n_starts = np.unique(began, return_counts=True)
        self.equations = equations = Equations(self._sums(visits))
        self.own, self._n_asked = equations.positions(pairs.state), n_asked[equations.rows]

        known, values = equations.known, equations.values
        self.onward = gamma * pairs.onward[:, equations.rows].multiply(known & (equations.rows > 0))
        self.onward = self.onward.tocsr()
        lost = (gamma * (1 - pairs.ending) - self.onward @ np.ones(len(known))).round(12).clip(0)
        self.q = pairs.reward + self.onward @ values + lost * values[self.own]
        self.q_unresolved = self.onward @ equations.unresolved + lost
        self.q_unresolved[(lost > 0) & ~known[self.own]] = 1

    def _sums(self, visits: Array) -> Sums:
        """Each state's visits, shared out as if the policy had made them."""
        pairs, links = self.pairs, self.pairs.onward.tocoo()
        weights, left = self.chances * visits[pairs.state], np.flatnonzero(visits)
        untried = (1 - np.bincount(pairs.state, self.chances, len(visits))[left]).round(12)
        ends = np.where(links.col, links.col, UNTRACKED)

        def cells(row: Array, end: Array, size: Array, reward: Array, decay: float) -> Sums:
            made = Sums.alike(row, end, size, np.full(len(row), decay))
            return made._replace(reward=reward, final=size * (decay == 1)).select(size > 0)

        return concatenate(
            [
                cells(
                    0 * self.starts + START, self.starts, 1.0 * self._n_starts, 0.0 * self.starts, 0
                ),
                cells(
                    pairs.state[links.row],
                    ends,
                    weights[links.row] * links.data,
                    pairs.reward[links.row],
                    1 - self._gamma,
                ),
                cells(pairs.state, pairs.state, weights * pairs.ending, pairs.reward, 1),
                cells(left, 0 * left + UNTRACKED, untried * visits[left], 0.0 * left, 0),
            ]
        )

    @cached_property
    def variances(self) -> Array:
        """Of each pair's own noise."""
        steps, equations = self.pairs.steps, self.equations
        by_row = np.full(len(steps.states), np.nan)
        by_row[equations.rows] = np.where(equations.known, equations.values, np.nan)
        worth = by_row[steps.there]
        worth = np.nan_to_num(np.where(np.isnan(worth), by_row[steps.here], worth))
        return self.pairs.variances(self._gamma * worth)

    @cached_property
    def choice_variances(self) -> Array:
        """Of each state's noise from the choices seen, and the start's from the first states."""
        equations = self.equations
        gaps = np.where(self.q_unresolved < 1, self.q - equations.values[self.own], 0)
        variances = self.by_state(self.chances * gaps**2) / self._n_asked
        starts = equations.positions(self.starts)
        gaps = (equations.values[starts] - equations.values[START]) * equations.known[starts]
        n = self._n_starts.sum()
        variances[START] = self._n_starts @ gaps**2 / n / max(n - 1, 1)
        return variances

    @cached_property
    def weights(self) -> Array:
        """The most that one step weighs in each state's equation."""
        weights = np.zeros(len(self.equations.rows))
        np.maximum.at(weights, self.own, self.chances / self.pairs.count)
        weights[START] = (len(self.starts) > 1) / self._n_starts.sum()
        return weights

    def by_state(self, per_pair: Array) -> Array:
        return np.bincount(self.own, per_pair, len(self.equations.rows)).astype(float)

    def visits_to(self, position: int) -> Array:
        """A column of N: from each state, the discounted visits to one."""
        count = self.equations.count
        return self.equations.solve(count * (np.arange(len(count)) == position))

    @cached_property
    def occupancy(self) -> Array:
        """The start's row of N: the discounted visits to each state."""
        visits: Array = self.equations.inverse_rows(np.array([START]))[0] * self.equations.count
        return visits
