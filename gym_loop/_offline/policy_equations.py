"""The Bellman equations of one policy on an empirical MDP. See docs/method.md."""

from functools import cached_property

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.noise import Noise, choice_variances, start_variance
from gym_loop._policies.base import PolicyTable
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Moments, concatenate_moments
from gym_loop._steps.states import START, UNTRACKED, State


class PolicyEquations:
    """The solved Bellman equations of one policy, and its action values.

    Arrays of states go by position in the equations, and the first position is the start.

    N is (I − γ·P_π)⁻¹, the successor representation: the discounted visits from state to state.

    Attributes:
        probabilities: The policy's, of each pair's action.
        position: The position of each pair's state.
        onward: By pair and position, γ times the probability of going on to a state with a value.
        q, q_unsupported: Each pair's value, and how much of it rests on what has none.
        non_markov: The mask of states that may not be Markov. They have no value.
        has_untried: Whether the policy ever takes an action that the steps did not take there.
    """

    def __init__(self, mdp: EmpiricalMDP, table: PolicyTable, gamma: float) -> None:
        self.mdp, self.gamma, self.table = mdp, gamma, table
        self.probabilities = mdp.probabilities(table)
        self.equations = equations = Equations(self._moments())
        self.non_markov = mdp.non_markov[equations.rows]
        equations.resolve_as_shares(self.non_markov)
        self.position = equations.positions(mdp.state)

        values = equations.values
        has_value = equations.valued & (equations.rows > 0)
        self.onward = gamma * mdp.onward[:, equations.rows].multiply(has_value)
        self.onward = self.onward.tocsr()
        unvalued = (gamma * (1 - mdp.ending) - self.onward @ np.ones(len(values))).round(12).clip(0)
        self.q = mdp.reward + self.onward @ values + unvalued * values[self.position]
        self.q_unsupported = self.onward @ equations.unsupported + unvalued
        self.q_unsupported[
            (unvalued > 0) & ~equations.valued[self.position] | self.non_markov[self.position]
        ] = 1

    def _moments(self) -> Moments:
        """Each state's visits as one-step segments, shared out as if the policy had made them."""
        mdp, links = self.mdp, self.mdp.onward.tocoo()
        visits = np.bincount(mdp.state, mdp.count, len(mdp.state_names))
        weights, left = self.probabilities * visits[mdp.state], np.flatnonzero(visits)
        untried = (1 - np.bincount(mdp.state, self.probabilities, len(visits))[left]).round(12)
        self.has_untried = bool(untried.any())
        parts = [
            Moments.constant(START, mdp.starts, mdp.n_starts, reward=0, decay=0),
            Moments.constant(
                mdp.state[links.row],
                np.where(links.col, links.col, UNTRACKED),
                weights[links.row] * links.data,
                reward=mdp.reward[links.row],
                decay=1 - self.gamma,
            ),
            Moments.constant(
                mdp.state, mdp.state, weights * mdp.ending, reward=mdp.reward, decay=1
            ),
            Moments.constant(left, UNTRACKED, untried * visits[left], reward=0, decay=0),
        ]
        return concatenate_moments([part.select(part.size > 0) for part in parts])

    def by_row(self, per_position: Array, where: Array) -> Array:
        """The numbers of some positions by row, with NaN for the positions outside the mask
        ``where``.
        """
        numbers = np.full(len(self.mdp.state_names), np.nan)
        numbers[self.equations.rows[where]] = per_position[where]
        return numbers

    @cached_property
    def noise(self) -> Noise:
        """The noise of each pair's discounted TD target."""
        cells, values = self.mdp.cells, self.by_row(self.equations.values, self.equations.valued)
        ahead = values[cells.next_state]
        ahead = np.nan_to_num(np.where(np.isnan(ahead), values[cells.state], ahead))
        return Noise.of(self.mdp, cells, self.gamma * ahead)

    @cached_property
    def choice_variances(self) -> Array:
        """The variance of each state from sampled actions, and the start's from its states."""
        mdp, equations, values = self.mdp, self.equations, self.equations.values
        advantages = np.where(self.q_unsupported < 1, self.q - values[self.position], 0)
        variances = choice_variances(mdp, self.table, self.probabilities, advantages)
        variances, starts = variances[equations.rows], equations.positions(mdp.starts)
        at_starts = np.where(equations.known[starts], values[starts], values[START])
        variances[START] = start_variance(mdp, at_starts)
        return variances

    @cached_property
    def weights(self) -> Array:
        """The most that one step weighs in each state's equation."""
        weights = np.zeros(len(self.equations.rows))
        np.maximum.at(weights, self.position, self.probabilities / self.mdp.count)
        if len(self.mdp.starts) > 1:
            weights[START] = 1 / self.mdp.n_starts.sum()
        return weights

    @cached_property
    def occupancy(self) -> Array:
        """The start's row of N: the discounted visits to each state."""
        visits: Array = self.equations.inverse_rows(np.array([START]))[0] * self.equations.count
        return visits

    def q_known(self, endless: Array) -> Array:
        """Whether each pair has a value, given the mask of states whose episodes may never end."""
        leads_there = self.mdp.onward[:, self.equations.rows[endless]].getnnz(axis=1) > 0
        return np.asarray((self.q_unsupported < 1 - 1e-9) & ~leads_there)

    def untried_states(self) -> list[State]:
        """Where the policy comes, and may take an action that no step took there."""
        mdp, tried = self.mdp, self.mdp.by_row(self.probabilities).round(12)
        rows = np.intersect1d(mdp.reached(self.probabilities), mdp.state[tried[mdp.state] < 1])
        return [mdp.state_names[row] for row in rows.tolist()]

    def by_state(self, per_pair: Array) -> Array:
        return np.bincount(self.position, per_pair, len(self.equations.rows)).astype(float)

    def accumulated(self, per_state: Array) -> Array:
        """N·x: the values that there would be, if each state paid this much at each visit."""
        return self.equations.solve(per_state * self.equations.count)

    def escape_rates(self, pairs: Array) -> Array:
        """N(s, s) − γ·P(s, a)·N(·, s) for each of some pairs.

        It is the policy's visits to s, over what they would be if it always took a there.
        """
        links, states = self.onward[pairs].tocoo(), self.position[pairs]
        sources, targets = np.append(states, links.col), np.append(states, states[links.row])
        visits = self.equations.inverse_entries(sources, targets) * self.equations.count[targets]
        staying, returning = np.split(visits, [len(pairs)])
        rates: Array = staying - np.bincount(links.row, links.data * returning, len(pairs))
        return np.where(rates > 1e-9 * staying, rates, 0)
