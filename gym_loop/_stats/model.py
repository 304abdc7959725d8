"""The model of states and actions that steps give, solved for a policy. See docs/method.md."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gym_loop._checks import Array
from gym_loop._core.arrays import rank
from gym_loop._core.equations import EXACT_ERRORS_UP_TO, Equations
from gym_loop._core.moments import Sums, concatenate
from gym_loop._core.states import START, UNTRACKED
from gym_loop._core.steps import Steps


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


_PAIRS_AT_ONCE = 2048
_PROBES = 100


class Errors(NamedTuple):
    """Three pairs of lines: standard errors, and the most that one step weighs in each figure.

    Attributes:
        via_policy: For each advantage, the most that a step of the policy's own actions weighs.
    """

    values: Array
    q: Array
    advantages: Array
    via_policy: Array


def errors_of(model: PolicyModel) -> Errors:
    variances = model.by_state(model.chances**2 * model.variances) + model.choice_variances
    small = len(variances) <= EXACT_ERRORS_UP_TO
    errors = _exactly(model, variances) if small else _by_probes(model)
    errors.values[:, START] = _of_rows(model.occupancy[None], variances, model.weights)[:, 0]
    return errors


def _of_rows(rows: Array, variances: Array, weights: Array) -> Array:
    return np.array([np.sqrt(rows**2 @ variances), (np.abs(rows) * weights).max(axis=1)])


def _exactly(model: PolicyModel, variances: Array) -> Errors:
    """A figure's error is its own pair's noise, plus c times that of the policy in each state."""
    equations, n = model.equations, len(model.q)
    visits = equations.inverse_rows(np.arange(len(variances))) * equations.count
    errors = Errors(
        _of_rows(visits, variances, model.weights), np.empty((2, n)), np.empty((2, n)), np.empty(n)
    )
    for first in range(0, n, _PAIRS_AT_ONCE):
        some = slice(first, first + _PAIRS_AT_ONCE)
        own, chances, ahead = model.own[some], model.chances[some], model.onward[some] @ visits
        for found, c in ((errors.q, ahead), (errors.advantages, ahead - visits[own])):
            stderr, weight = _of_rows(c, variances, model.weights)
            via_policy = c[np.arange(len(own)), own] * chances  # Its noise comes that way too.
            squares = stderr**2 + (1 + 2 * via_policy) * model.variances[some]
            found[0, some] = np.sqrt(squares.clip(0))
            found[1, some] = np.maximum(weight, np.abs(1 + via_policy) / model.pairs.count[some])
        errors.via_policy[some] = weight
    return errors


def _by_probes(model: PolicyModel) -> Errors:
    """In a large system, draws of the noise go through the equations instead of a dense inverse."""
    equations, rng, n = model.equations, np.random.default_rng(0), len(model.q)
    policy = sparse.csr_matrix((model.chances, (model.own, np.arange(n))), (len(model.weights), n))
    squares = [np.zeros(size) for size in (len(model.weights), n, n)]
    for _ in range(_PROBES):
        noise = np.sqrt(model.variances) * rng.standard_normal(n)
        choices = np.sqrt(model.choice_variances) * rng.standard_normal(len(model.weights))
        values = equations.solve((policy @ noise + choices) * equations.count)
        q = noise + model.onward @ values
        for total, error in zip(squares, (values, q, q - values[model.own]), strict=True):
            total += error**2
    # Two standard errors of the probes' own sampling are added.
    stderrs = [np.sqrt(total / _PROBES * (1 + 2 * np.sqrt(2 / _PROBES))) for total in squares]
    of_values = equations.rough_leverage(model.weights * equations.count)
    own = 1 / model.pairs.count
    weights = (
        of_values,
        np.maximum(own, model.onward @ of_values),
        np.maximum(own, model.weights[model.own]),
    )
    values, q, advantages = map(np.array, zip(stderrs, weights, strict=True))
    return Errors(values, q, advantages, model.weights[model.own])
