"""The discounted equations of one policy on a model of steps. See docs/method.md."""

from functools import cached_property

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._offline.model import Model
from gym_loop._offline.noise import Noise, choice_variances, start_variance
from gym_loop._policies.base import PolicyTable
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Moments, concatenate_moments
from gym_loop._steps.states import START, UNTRACKED, State


class PolicyModel:
    """A policy's equations. Arrays of states go by position in them, and the first is the start.

    N is (I − γ·P_π)⁻¹, the successor representation: the discounted visits from state to state.

    Attributes:
        probabilities: The policy's, of each pair's action.
        own: The position of each pair's state.
        onward: By pair and position, γ times the probability of going on to a state with a value.
        q, q_unresolved: Each pair's value, and how much of it rests on what has none.
        unsound: The mask of states that may not be Markov. They have no value.
        has_untried: Whether the policy ever takes an action that the steps did not take there.
    """

    def __init__(self, model: Model, table: PolicyTable, gamma: float) -> None:
        self.model, self.gamma, self.table = model, gamma, table
        self.probabilities = model.probabilities(table)
        self.equations = equations = Equations(self._moments())
        self.unsound = model.unsound[equations.rows]
        equations.resolve_as_shares(self.unsound)
        self.own = equations.positions(model.state)

        values = equations.values
        has_value = equations.valued & (equations.rows > 0)
        self.onward = gamma * model.onward[:, equations.rows].multiply(has_value)
        self.onward = self.onward.tocsr()
        lost = (gamma * (1 - model.ending) - self.onward @ np.ones(len(values))).round(12).clip(0)
        self.q = model.reward + self.onward @ values + lost * values[self.own]
        self.q_unresolved = self.onward @ equations.unresolved + lost
        self.q_unresolved[(lost > 0) & ~equations.valued[self.own] | self.unsound[self.own]] = 1

    def _moments(self) -> Moments:
        """Each state's visits as one-step segments, shared out as if the policy had made them."""
        model, links = self.model, self.model.onward.tocoo()
        visits = np.bincount(model.state, model.count, len(model.state_names))
        weights, left = self.probabilities * visits[model.state], np.flatnonzero(visits)
        untried = (1 - np.bincount(model.state, self.probabilities, len(visits))[left]).round(12)
        self.has_untried = bool(untried.any())
        parts = [
            Moments.constant(START, model.starts, model.n_starts, reward=0, decay=0),
            Moments.constant(
                model.state[links.row],
                np.where(links.col, links.col, UNTRACKED),
                weights[links.row] * links.data,
                reward=model.reward[links.row],
                decay=1 - self.gamma,
            ),
            Moments.constant(
                model.state, model.state, weights * model.ending, reward=model.reward, decay=1
            ),
            Moments.constant(left, UNTRACKED, untried * visits[left], reward=0, decay=0),
        ]
        return concatenate_moments([part.select(part.size > 0) for part in parts])

    def by_row(self, per_position: Array, where: Array) -> Array:
        """NaN for the rows of other positions than the mask ``where``."""
        numbers = np.full(len(self.model.state_names), np.nan)
        numbers[self.equations.rows[where]] = per_position[where]
        return numbers

    @cached_property
    def noise(self) -> Noise:
        cells, values = self.model.cells, self.by_row(self.equations.values, self.equations.valued)
        ahead = values[cells.next_state]
        ahead = np.nan_to_num(np.where(np.isnan(ahead), values[cells.state], ahead))
        return Noise.of(self.model, cells, self.gamma * ahead)

    @cached_property
    def choice_variances(self) -> Array:
        """Of each state's noise from sampled actions, and the start's from the first states."""
        model, equations, values = self.model, self.equations, self.equations.values
        advantages = np.where(self.q_unresolved < 1, self.q - values[self.own], 0)
        variances = choice_variances(model, self.table, self.probabilities, advantages)
        variances, starts = variances[equations.rows], equations.positions(model.starts)
        at_starts = np.where(equations.known[starts], values[starts], values[START])
        variances[START] = start_variance(model, at_starts)
        return variances

    @cached_property
    def weights(self) -> Array:
        """The most that one step weighs in each state's equation."""
        weights = np.zeros(len(self.equations.rows))
        np.maximum.at(weights, self.own, self.probabilities / self.model.count)
        if len(self.model.starts) > 1:
            weights[START] = 1 / self.model.n_starts.sum()
        return weights

    @cached_property
    def occupancy(self) -> Array:
        """The start's row of N: the discounted visits to each state."""
        visits: Array = self.equations.inverse_rows(np.array([START]))[0] * self.equations.count
        return visits

    def q_known(self, endless: Array) -> Array:
        """Whether each pair has a value, given the mask of states whose episodes may never end."""
        leads_there = self.model.onward[:, self.equations.rows[endless]].getnnz(axis=1) > 0
        return np.asarray((self.q_unresolved < 1 - 1e-9) & ~leads_there)

    def untried_states(self) -> list[State]:
        """Where the policy comes, and may take an action that no step took there."""
        model, tried = self.model, self.model.by_row(self.probabilities).round(12)
        rows = np.intersect1d(
            model.reached(self.probabilities), model.state[tried[model.state] < 1]
        )
        return [model.state_names[row] for row in rows.tolist()]

    def by_state(self, per_pair: Array) -> Array:
        return np.bincount(self.own, per_pair, len(self.equations.rows)).astype(float)

    def accumulated(self, per_state: Array) -> Array:
        """N·x: the values that there would be, if each state paid this much at each visit."""
        return self.equations.solve(per_state * self.equations.count)

    def escape_rates(self, pairs: Array) -> Array:
        """N(s, s) − γ·P(s, a)·N(·, s) for each of some pairs.

        It is the policy's visits to s, over what they would be if it always took a there.
        """
        links, own = self.onward[pairs].tocoo(), self.own[pairs]
        sources, targets = np.append(own, links.col), np.append(own, own[links.row])
        visits = self.equations.inverse_entries(sources, targets) * self.equations.count[targets]
        staying, returning = np.split(visits, [len(pairs)])
        rates: Array = staying - np.bincount(links.row, links.data * returning, len(pairs))
        return np.where(rates > 1e-9 * staying, rates, 0)
