"""The empirical model of states and actions, solved for a policy. See docs/method.md."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gym_loop._base.arrays import can_reach, factorize
from gym_loop._base.checks import Array
from gym_loop._intervals.allowance import possible_returns
from gym_loop._offline.transitions import CENSORED, TERMINATED, Transitions
from gym_loop._policies.base import PolicyTable
from gym_loop._solve.equations import Equations
from gym_loop._solve.moments import Extremes, Moments, concatenate_moments
from gym_loop._steps.states import START, UNTRACKED, State

_SETTLED = 20


class Noise(NamedTuple):
    """Each pair's variance: of its mean TD target, and of one. And the greatest TD error of all.

    Attributes:
        td_errors: By cell, the mean error that its steps bring to their pair's mean.
        local: For each pair, its greatest TD error if it met an outcome of any action in its state.
    """

    of_mean: Array
    of_one: Array
    greatest: float
    td_errors: Array
    local: Array


class Model:
    """The pairs of state and action that were tried, in the order of their states' rows.

    Attributes:
        state, action: Their rows.
        count, reward, ending: Their steps, mean reward and probability of terminating.
        onward: By pair and row, the probability of going on to there. A censored step is taken to
            go where the pair's others went, or else to row 0.
        reward_spread: The most that the rewards of one transition have varied.
        n_repeats: The steps that were not their pair's first, and so could show it to vary.
        starts, start_counts: The rows where episodes began, and how many did in each.
    """

    def __init__(self, sums: Transitions) -> None:
        self.origin, self.state_names, self._cells = sums.origin, sums.state_names, sums.cells
        self.action_names, cells = sums.action_names, sums.cells
        self.n_steps, self.n_episodes = sums.n_steps, sums.n_episodes
        self._terminated, self._known = cells.next_state == TERMINATED, cells.next_state > 0
        self.extremes = Extremes(
            float(cells.least.min(initial=math.inf)),
            float(cells.greatest.max(initial=-math.inf)),
            terminated=bool(self._terminated.any()),
        )
        self.reward_spread = float((cells.greatest - cells.least).max(initial=0))
        self.starts = np.flatnonzero(sums.start_counts)
        self.start_counts = sums.start_counts[self.starts]
        if not len(self.starts):
            self.starts, self.start_counts = np.array([sums.first_state]), np.array([1])

        n_actions = len(sums.action_names)
        ids, self._pair = factorize(cells.state.astype(np.int64) * n_actions + cells.action)
        self.state, self.action = np.divmod(ids, n_actions)
        self.count = self._total(1)
        self.n_repeats = max(self.n_steps - len(ids), 1)
        self.reward = self._total(cells.reward) / self.count
        self.ending = self._total(self._terminated) / self.count

        n_known = self._total(self._known)
        self._stands_for = (1 - self.ending) * self.count / n_known.clip(1)
        only_censored = (cells.next_state == CENSORED) & (n_known == 0)[self._pair]
        goes_on = self._known | only_censored
        shares = cells.size * np.where(self._known, self._stands_for[self._pair], 1)
        self.onward = sparse.csr_matrix(
            (
                (shares / self.count[self._pair])[goes_on],
                (self._pair[goes_on], cells.next_state[goes_on]),
            ),
            shape=(len(ids), len(sums.state_names)),
        )

    @cached_property
    def keys(self) -> list[tuple[State, State]]:
        """Each pair's state and action."""
        return [
            (self.state_names[state], self.action_names[action])
            for state, action in zip(self.state.tolist(), self.action.tolist(), strict=True)
        ]

    def left_states(self) -> list[State]:
        """Those that some step left."""
        return [self.state_names[row] for row in np.unique(self.state).tolist()]

    def tried(self) -> dict[State, dict[State, float]]:
        """By state, how often each action was taken."""
        counts: dict[State, dict[State, float]] = {}
        for (state, action), count in zip(self.keys, self.count.tolist(), strict=True):
            counts.setdefault(state, {})[action] = count
        return counts

    def noise(self, values: Array, gamma: float) -> Noise:
        """Of each pair's TD target. ``values`` go by row, with NaN where there is none."""
        cells, pair, known = self._cells, self._pair, self._known
        ahead = values[cells.next_state]
        ahead = gamma * np.nan_to_num(np.where(np.isnan(ahead), values[cells.state], ahead))
        mean_ahead = (self._total(ahead * known) / self._total(known).clip(1))[pair]
        gap = known * (ahead - mean_ahead)
        target = cells.reward + ~self._terminated * mean_ahead
        means = self._total(target) / self.count
        target -= means[pair]

        # A known step stands for those that were censored too: in the mean its gap counts more
        # than once, and in the spread its square does.
        stands_for, rewards = self._stands_for[pair], cells.scatter / cells.size
        td_errors = target + stands_for * gap
        of_mean = self._total(td_errors**2 + rewards) / self.count
        squares = self._total(target**2 + stands_for * gap * (gap + 2 * target) + rewards)
        extremes = target + gap + np.array([cells.least, cells.greatest]) - cells.reward
        lowest, highest = np.full(len(values), np.inf), np.full(len(values), -np.inf)
        np.minimum.at(lowest, cells.state, extremes[0] + means[pair])
        np.maximum.at(highest, cells.state, extremes[1] + means[pair])
        freedom = (self.count - 1).clip(1)
        return Noise(
            of_mean / freedom,
            squares.clip(0) / freedom,
            float(np.abs(extremes).max(initial=0)),
            td_errors,
            np.maximum(means - lowest[self.state], highest[self.state] - means),
        )

    @cached_property
    def novelty(self) -> Array:
        """How likely each pair is to have an outcome that it has not shown, after Good (1953).

        That is 1 if it has few steps. Else it is the share of such pairs that have an outcome
        which came only once.
        """
        settled = self.count >= _SETTLED
        rare = self._total(self._cells.size == 1)[settled] > 0
        return np.where(settled, (1 + rare.sum()) / (1 + len(rare)), 1)

    def variance_of_difference(self, a: Array, of_a: Noise, b: Array, of_b: Noise) -> float:
        """Of two sums of the pairs' noise, with the weights ``a`` and ``b``, under two policies."""
        cells, pair = self._cells, self._pair
        errors = a[pair] * of_a.td_errors - b[pair] * of_b.td_errors
        squares = self._total(errors**2 + (a - b)[pair] ** 2 * cells.scatter / cells.size)
        return float(np.sum(squares / self.count / (self.count - 1).clip(1)))

    def possible_returns(self, gamma: float) -> tuple[float, float]:
        """What these rewards could add up to, given that some come only with a termination."""
        cells = self._cells
        totals: list[float] = []
        for kind, discount in ((self._terminated, 0.0), (~self._terminated, gamma)):
            if kind.any():
                rewards = Extremes(
                    float(cells.least[kind].min()), float(cells.greatest[kind].max())
                )
                totals += possible_returns(rewards, discount)
        return min(totals), max(totals)

    def _total(self, per_step: Array | float) -> Array:
        """For each pair, the sum of a number that is given for the steps of each cell."""
        return np.bincount(self._pair, self._cells.size * per_step, len(self.state)).astype(float)


class PolicyModel:
    """A policy's equations. Arrays of states go by position in them, and the first is the start.

    N is (I − γ·P_π)⁻¹, the successor representation: the discounted visits from state to state.

    Attributes:
        probabilities: The policy's, of each pair's action.
        own: The position of each pair's state.
        onward: By pair and position, γ times the probability of going on to a state with a value.
        q, q_unresolved: Each pair's value, and how much of it rests on what has none.
        has_untried: Whether the policy ever takes an action that the steps did not take there.
    """

    def __init__(self, model: Model, table: PolicyTable, gamma: float) -> None:
        self.model, self.gamma, self.table = model, gamma, table
        self.probabilities = np.array(
            [table.probabilities[state].get(action, 0.0) for state, action in model.keys]
        )
        self.equations = equations = Equations(self._moments())
        equations.resolve_as_shares()
        self.own = equations.positions(model.state)

        values = equations.values
        has_value = equations.valued & (equations.rows > 0)
        self.onward = gamma * model.onward[:, equations.rows].multiply(has_value)
        self.onward = self.onward.tocsr()
        lost = (gamma * (1 - model.ending) - self.onward @ np.ones(len(values))).round(12).clip(0)
        self.q = model.reward + self.onward @ values + lost * values[self.own]
        self.q_unresolved = self.onward @ equations.unresolved + lost
        self.q_unresolved[(lost > 0) & ~equations.valued[self.own]] = 1

    def _moments(self) -> Moments:
        """Each state's visits as one-step segments, shared out as if the policy had made them."""
        model, links = self.model, self.model.onward.tocoo()
        visits = np.bincount(model.state, model.count, len(model.state_names))
        weights, left = self.probabilities * visits[model.state], np.flatnonzero(visits)
        untried = (1 - np.bincount(model.state, self.probabilities, len(visits))[left]).round(12)
        self.has_untried = bool(untried.any())
        parts = [
            Moments.constant(START, model.starts, model.start_counts, reward=0, decay=0),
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

    @cached_property
    def noise(self) -> Noise:
        equations, by_row = self.equations, np.full(len(self.model.state_names), np.nan)
        by_row[equations.rows] = np.where(equations.valued, equations.values, np.nan)
        return self.model.noise(by_row, self.gamma)

    @property
    def variances(self) -> Array:
        """Of each pair's own noise."""
        return self.noise.of_mean

    @cached_property
    def choice_variances(self) -> Array:
        """Of each state's noise from sampled actions, and the start's from the first states."""
        model, equations = self.model, self.equations
        advantages = np.where(self.q_unresolved < 1, self.q - equations.values[self.own], 0)
        advantages -= self.by_state(self.probabilities * advantages)[self.own]
        n_samples = [self.table.n_samples.get(state, math.inf) for state in self.states()]
        variances: Array = self.by_state(self.probabilities * advantages**2) / n_samples
        starts, n = equations.positions(model.starts), model.start_counts.sum()
        gaps = (equations.values[starts] - equations.values[START]) * equations.known[starts]
        variances[START] = model.start_counts @ gaps**2 / n / max(n - 1, 1)
        return variances

    @cached_property
    def weights(self) -> Array:
        """The most that one step weighs in each state's equation."""
        weights = np.zeros(len(self.equations.rows))
        np.maximum.at(weights, self.own, self.probabilities / self.model.count)
        if len(self.model.starts) > 1:
            weights[START] = 1 / self.model.start_counts.sum()
        return weights

    @cached_property
    def occupancy(self) -> Array:
        """The start's row of N: the discounted visits to each state."""
        visits: Array = self.equations.inverse_rows(np.array([START]))[0] * self.equations.count
        return visits

    def states(self) -> list[Any]:
        """By position; None for the start."""
        return [self.model.state_names[row] for row in self.equations.rows.tolist()]

    def untried_states(self) -> list[State]:
        """Where the policy comes, and may take an action that no step took there."""
        model, links = self.model, self.model.onward.tocoo()
        n_rows, taken = len(model.state_names), self.probabilities[links.row] > 0
        is_start = np.isin(np.arange(n_rows), model.starts)
        # With the links turned round, what can reach a start is what a start leads to.
        reached = can_reach(is_start, links.col[taken], model.state[links.row[taken]])
        tried = np.bincount(model.state, self.probabilities, n_rows).round(12)
        rows = np.intersect1d(np.flatnonzero(reached & (tried < 1)), model.state)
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
