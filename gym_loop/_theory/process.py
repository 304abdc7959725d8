"""Markov reward processes: exact values, hitting times and samples."""

from bisect import bisect_right
from typing import Any

import numpy as np
import scipy

from gym_loop._base.arrays import can_reach
from gym_loop._base.checks import Array, as_count, as_gamma, as_numbers, check_distributions
from gym_loop._solve.solver import Solver
from gym_loop._theory.tables import Outcomes, read_table

# A row this close to summing to 1 never terminates.
_ROUNDING, _FLOAT32_ROUNDING = 1e-9, 1e-6


class MarkovRewardProcess:
    """A Markov chain on the states 0 to S − 1 that pays a reward for leaving each state.

    Args:
        transitions: An (S, S) matrix, dense or sparse. A row may sum to under 1: the rest is the
            probability of termination.
        rewards: The S rewards.
        start: The start state, or the S probabilities of starting in each. By default, state 0.

    Attributes:
        transitions: The transition matrix, in SciPy's CSR format.
        rewards: Each state's expected reward.
        start: Each state's probability of being first.

    Example:
        >>> chain = MarkovRewardProcess([[0, 1, 0], [0, 0, 1], [0, 0, 0]], rewards=[1, 1, 1])
        >>> chain.values(gamma=0.5).tolist()
        [1.75, 1.5, 1.0]
    """

    def __init__(self, transitions: Any, rewards: Any, start: Any = None) -> None:
        coarse = getattr(transitions, "dtype", None) == np.float32
        rounding = _FLOAT32_ROUNDING if coarse else _ROUNDING
        if not scipy.sparse.issparse(transitions):
            transitions = as_numbers("transitions", transitions)
        shape = transitions.shape
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(f"transitions must be a square matrix, got the shape {shape}")
        n = shape[0]
        self.transitions = scipy.sparse.csr_matrix(transitions, dtype=float, copy=True)
        self.transitions.eliminate_zeros()
        if len(bad := self.transitions.data[~(self.transitions.data >= 0)]):
            raise ValueError(f"transitions must be probabilities, got {bad[0]}")
        totals = np.asarray(self.transitions.sum(axis=1)).ravel()
        if totals.max() > 1 + _FLOAT32_ROUNDING:
            row = totals.argmax()
            raise ValueError(f"transitions: row {row} sums to {totals[row]}, which is over 1")
        self._leak = np.where(totals < 1 - rounding, 1 - totals, 0)
        self.transitions.data /= np.repeat(totals + self._leak, np.diff(self.transitions.indptr))

        self.rewards = as_numbers("rewards", rewards)
        if self.rewards.shape != (n,):
            raise ValueError(f"rewards must have the shape ({n},), got {self.rewards.shape}")
        if np.ndim(start) == 0:
            if (first := as_count("start", start or 0)) >= n:
                raise ValueError(f"start must be a state below {n}, got {start!r}")
            start = np.arange(n) == first
        self.start = as_numbers("start", start)
        if self.start.shape != (n,):
            raise ValueError(f"start must have the shape ({n},), got {self.start.shape}")
        check_distributions("start", self.start[None])

        links, ends = self.transitions.tocoo(), np.flatnonzero(self._leak)
        state = np.append(links.row, ends)
        self._outcomes = Outcomes(
            state=state,
            probability=np.append(links.data, self._leak[ends]),
            next_state=np.append(links.col, ends),
            reward=self.rewards[state],
            terminated=np.arange(len(state)) >= links.nnz,
        )

    @classmethod
    def from_env(
        cls, env: Any, policy: Any, *, deterministic: bool = True
    ) -> "MarkovRewardProcess":
        """The process that ``policy`` makes of an environment with a toy-text table ``P``.

        The time limit plays no part.

        Args:
            env: An id, an environment, or a function that makes one.
            policy: Any policy that `evaluate` takes, if its action probabilities can be known.
            deterministic: It is passed to a model's ``predict``.
        """
        outcomes, start = read_table(env, policy, deterministic)
        n, state, onward = len(start), outcomes.state, ~outcomes.terminated
        links = (outcomes.probability[onward], (state[onward], outcomes.next_state[onward]))
        rewards = np.bincount(state, outcomes.probability * outcomes.reward, n)
        process = cls(scipy.sparse.csr_matrix(links, shape=(n, n)), rewards, start)
        process._outcomes = outcomes  # Samples then have the real rewards, not their means.
        return process

    def values(self, gamma: float) -> Array:
        """The solution of v = r + γPv.

        With gamma 1 it is NaN for a state whose rewards may never cease.

        Args:
            gamma: The discount factor, from 0 to 1.
        """
        gamma = as_gamma(gamma)
        if gamma < 1:
            return self._accumulate(np.ones(len(self.rewards), dtype=bool), self.rewards, gamma)
        links = self.transitions.tocoo()
        _, group = scipy.sparse.csgraph.connected_components(self.transitions, connection="strong")
        ways_out = np.append(links.row[group[links.row] != group[links.col]], self._leak.nonzero())
        trapped = ~np.isin(group, group[ways_out])
        endless = can_reach(trapped & (self.rewards != 0), links.row, links.col)
        return np.where(endless, np.nan, self._accumulate(~trapped & ~endless, self.rewards))

    def hitting_times(self) -> Array:
        """Y[s, s']: the expected first time t ≥ 1 at s', from s. Infinite if it may never come."""
        n, links = len(self.rewards), self.transitions.tocoo()
        times = np.empty((n, n))
        for goal in range(n):
            at_goal, onward = np.arange(n) == goal, links.row != goal
            edges = links.row[onward], links.col[onward]
            astray = ~can_reach(at_goal, *edges) | ((self._leak > 0) & ~at_goal)
            astray = can_reach(astray, *edges)
            until = self._accumulate(~astray & ~at_goal, np.ones(n))
            may_miss = (self.transitions @ astray > 0) | (self._leak > 0)
            times[:, goal] = np.where(may_miss, np.inf, 1 + self.transitions @ until)
        return times

    def recurrence_times(self) -> Array:
        """ρ[s] = Y[s, s], the expected length of a loop."""
        return self.hitting_times().diagonal().copy()

    def max_hitting_times(self) -> Array:
        """τ[s], the greatest expected time to reach s from any state."""
        longest: Array = self.hitting_times().max(axis=0)
        return longest

    def sample(self, n_steps: int, seed: Any = None) -> tuple[Array, Array, Array, Array, Array]:
        """One trajectory, which starts afresh after each termination.

        Args:
            n_steps: The number of steps.
            seed: The seed of the random numbers.

        Returns:
            The states, rewards, next states, terminated and truncated that `update_batch` takes.
        """
        n_steps, n = as_count("n_steps", n_steps), len(self.rewards)
        order = np.argsort(self._outcomes.state, kind="stable")
        outcomes = Outcomes(*(column[order] for column in self._outcomes))
        firsts = np.searchsorted(outcomes.state, np.arange(n + 1)).tolist()
        thresholds = [
            np.cumsum(p)[:-1].tolist() for p in np.split(outcomes.probability, firsts[1:])
        ]
        onward = np.where(outcomes.terminated, -1, outcomes.next_state).tolist()

        rng = np.random.default_rng(seed)
        starts = iter(rng.choice(n, n_steps, p=self.start / self.start.sum()).tolist())
        state, taken = -1, []
        for draw in rng.random(n_steps).tolist():
            if state < 0:
                state = next(starts)
            taken.append(outcome := firsts[state] + bisect_right(thresholds[state], draw))
            state = onward[outcome]
        picks = np.array(taken, dtype=np.intp)
        return (
            outcomes.state[picks],
            outcomes.reward[picks],
            outcomes.next_state[picks],
            outcomes.terminated[picks],
            np.zeros(n_steps, dtype=bool),
        )

    def _return_stds(self, values: Array, gamma: float) -> Array:
        """The variance w solves w = E[Z²] + γ²Pw, where Z is a step's TD error."""
        steps, values = self._outcomes, np.nan_to_num(values)
        td_errors = (
            steps.reward
            + gamma * ~steps.terminated * values[steps.next_state]
            - values[steps.state]
        )
        squares = np.bincount(steps.state, steps.probability * td_errors**2, len(values))
        variances = MarkovRewardProcess(self.transitions, squares).values(gamma**2)
        return np.asarray(np.sqrt(variances.clip(0)))

    def _accumulate(self, inside: Array, gains: Array, gamma: float = 1.0) -> Array:
        """The expected discounted sum of ``gains`` until the chain leaves the mask ``inside``."""
        links = self.transitions[inside][:, inside].tocoo()
        sums = np.zeros(len(inside))
        solver = Solver(links.shape[0], links.row, links.col, gamma * links.data)
        sums[inside] = solver.solve(gains[inside])
        return sums
