"""The empirical model of states and actions, solved for a policy. See docs/method.md."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gym_loop._checks import Array
from gym_loop._core.arrays import factorize
from gym_loop._core.equations import EXACT_ERRORS_UP_TO, Equations, Errors
from gym_loop._core.moments import Extremes, Moments, concatenate_moments
from gym_loop._core.states import START, UNTRACKED, State
from gym_loop._core.steps import Steps
from gym_loop._policies.base import PolicyTable

_PAIRS_AT_ONCE = 2048
_PROBES = 100


class Model:
    """The pairs of state and action that were tried, in the order of their states' rows.

    Attributes:
        state, action: Their rows.
        keys: Their states and actions.
        count, reward, ending: Their steps, mean reward and probability of terminating.
        onward: By pair and row, the probability of going on to there. A censored step is taken to
            go where the pair's others went, or else to row 0.
        starts, start_counts: The rows where episodes began, and how many did in each.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps, self.origin, self.state_names = steps, steps.origin, steps.state_names
        self.n_steps, self.n_episodes = len(steps), int(steps.ended.sum())
        self.extremes = Extremes(
            float(steps.reward.min(initial=math.inf)),
            float(steps.reward.max(initial=-math.inf)),
            terminated=bool(steps.terminated.any()),
        )
        began = steps.state[steps.begins] if steps.begins.any() else steps.state[:1]
        self.starts, self.start_counts = np.unique(began, return_counts=True)

        n_actions = len(steps.action_names)
        ids, self._pair = factorize(steps.state.astype(np.int64) * n_actions + steps.action)
        self.state, self.action = np.divmod(ids, n_actions)
        self.keys: list[tuple[State, State]] = [
            (steps.state_names[state], steps.action_names[action])
            for state, action in zip(self.state.tolist(), self.action.tolist(), strict=True)
        ]
        self.count = self._total(None)
        self.reward = self._total(steps.reward) / self.count
        self.ending = self._total(steps.terminated) / self.count

        self._known = ~steps.terminated & ~steps.censored
        n_known = self._total(self._known)
        self._stands_for = (1 - self.ending) * self.count / n_known.clip(1)
        only_censored = np.flatnonzero((n_known == 0) & (self.ending < 1))
        pairs = np.append(self._pair[self._known], only_censored)
        rows = np.append(steps.next_state[self._known], np.zeros_like(only_censored))
        shape = len(ids), len(steps.state_names)
        self.onward = sparse.csr_matrix((np.ones(len(pairs)), (pairs, rows)), shape)
        own = np.repeat(np.arange(len(ids)), np.diff(self.onward.indptr))
        self.onward.data *= (1 - self.ending[own]) / n_known.clip(1)[own]

    def tried(self) -> dict[State, dict[State, float]]:
        """By state, how often each action was taken."""
        counts: dict[State, dict[State, float]] = {}
        for (state, action), count in zip(self.keys, self.count.tolist(), strict=True):
            counts.setdefault(state, {})[action] = count
        return counts

    def variances(self, values: Array, gamma: float) -> Array:
        """Of each pair's mean TD target. ``values`` go by row, with NaN where there is none."""
        steps, pair, known = self._steps, self._pair, self._known
        ahead = values[steps.next_state]
        ahead = gamma * np.nan_to_num(np.where(np.isnan(ahead), values[steps.state], ahead))
        mean = (self._total(ahead * known) / self._total(known).clip(1))[pair]
        target = steps.reward + ~steps.terminated * mean
        target += known * self._stands_for[pair] * (ahead - mean)
        target -= (self._total(target) / self.count)[pair]
        variances: Array = self._total(target**2) / self.count / (self.count - 1).clip(1)
        return variances

    def _total(self, per_step: Array | None) -> Array:
        return np.bincount(self._pair, per_step, len(self.state)).astype(float)


class PolicyModel:
    """A policy's equations. Arrays of states go by position in them, and the first is the start.

    N is (I − γ·P_π)⁻¹, the successor representation: the discounted visits from state to state.

    Attributes:
        probabilities: The policy's, of each pair's action.
        own: The position of each pair's state.
        onward: By pair and position, γ times the probability of going on to a state with a value.
        q, q_unresolved: Each pair's value, and how much of it rests on what has none.
    """

    def __init__(self, model: Model, table: PolicyTable, gamma: float) -> None:
        self.model, self.gamma, self._table = model, gamma, table
        self.probabilities = np.array(
            [table.probabilities[state].get(action, 0.0) for state, action in model.keys]
        )
        self.equations = equations = Equations(self._moments())
        self.own = equations.positions(model.state)

        known, values = equations.known, equations.values
        self.onward = gamma * model.onward[:, equations.rows].multiply(known & (equations.rows > 0))
        self.onward = self.onward.tocsr()
        lost = (gamma * (1 - model.ending) - self.onward @ np.ones(len(known))).round(12).clip(0)
        self.q = model.reward + self.onward @ values + lost * values[self.own]
        self.q_unresolved = self.onward @ equations.unresolved + lost
        self.q_unresolved[(lost > 0) & ~known[self.own]] = 1

    def _moments(self) -> Moments:
        """Each state's visits as one-step segments, shared out as if the policy had made them."""
        model, links = self.model, self.model.onward.tocoo()
        visits = np.bincount(model.state, model.count, len(model.state_names))
        weights, left = self.probabilities * visits[model.state], np.flatnonzero(visits)
        untried = (1 - np.bincount(model.state, self.probabilities, len(visits))[left]).round(12)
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
    def variances(self) -> Array:
        """Of each pair's own noise."""
        equations, by_row = self.equations, np.full(len(self.model.state_names), np.nan)
        by_row[equations.rows] = np.where(equations.known, equations.values, np.nan)
        return self.model.variances(by_row, self.gamma)

    @cached_property
    def choice_variances(self) -> Array:
        """Of each state's noise from sampled actions, and the start's from the first states."""
        model, equations = self.model, self.equations
        advantages = np.where(self.q_unresolved < 1, self.q - equations.values[self.own], 0)
        advantages -= self.by_state(self.probabilities * advantages)[self.own]
        n_samples = [
            self._table.n_samples.get(model.state_names[row], math.inf)
            for row in equations.rows.tolist()
        ]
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

    def by_state(self, per_pair: Array) -> Array:
        return np.bincount(self.own, per_pair, len(self.equations.rows)).astype(float)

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


class ModelErrors(NamedTuple):
    """How each pair's own noise reaches values, action values and advantages.

    Attributes:
        via_policy: For each advantage, the most that a step of the policy's own actions weighs.
    """

    values: Errors
    q: Errors
    advantages: Errors
    via_policy: Array


def errors_of(solved: PolicyModel) -> ModelErrors:
    """By the delta method: to first order, every estimate is linear in the pairs' noise."""
    variances = (
        solved.by_state(solved.probabilities**2 * solved.variances) + solved.choice_variances
    )
    small = len(variances) <= EXACT_ERRORS_UP_TO
    errors = _exactly(solved, variances) if small else _by_probes(solved)
    of_start = _through(solved.occupancy[None], variances, solved.weights)
    errors.values.stderr[START], errors.values.leverage[START] = np.ravel(of_start)
    return errors


def _through(rows: Array, variances: Array, weights: Array) -> Errors:
    """The errors of estimates that take in each state's noise with the factors in ``rows``."""
    return Errors(np.sqrt(rows**2 @ variances), (np.abs(rows) * weights).max(axis=1))


def _exactly(solved: PolicyModel, variances: Array) -> ModelErrors:
    """An estimate's error is its own pair's noise, plus c times the policy's in each state."""
    equations, n = solved.equations, len(solved.q)
    visits = equations.inverse_rows(np.arange(len(variances))) * equations.count
    q, advantages, via_policy = Errors(*np.empty((2, n))), Errors(*np.empty((2, n))), np.empty(n)
    for first in range(0, n, _PAIRS_AT_ONCE):
        some = slice(first, first + _PAIRS_AT_ONCE)
        own, ahead = solved.own[some], solved.onward[some] @ visits
        for found, c in ((q, ahead), (advantages, ahead - visits[own])):
            indirect = _through(c, variances, solved.weights)
            # If the policy takes this action, the pair's own noise comes that way too.
            echo = c[np.arange(len(own)), own] * solved.probabilities[some]
            variance = indirect.stderr**2 + (1 + 2 * echo) * solved.variances[some]
            direct = np.abs(1 + echo) / solved.model.count[some]
            found.stderr[some] = np.sqrt(variance.clip(0))
            found.leverage[some] = np.maximum(indirect.leverage, direct)
        via_policy[some] = indirect.leverage
    return ModelErrors(_through(visits, variances, solved.weights), q, advantages, via_policy)


def _by_probes(solved: PolicyModel) -> ModelErrors:
    """In a large system, draws of the noise go through the equations instead of a dense inverse."""
    equations, rng = solved.equations, np.random.default_rng(0)
    n_pairs, n_states = len(solved.q), len(equations.rows)
    squares = [np.zeros(size) for size in (n_states, n_pairs, n_pairs)]
    for _ in range(_PROBES):
        noise = np.sqrt(solved.variances) * rng.standard_normal(n_pairs)
        choices = np.sqrt(solved.choice_variances) * rng.standard_normal(n_states)
        of_policy = solved.by_state(solved.probabilities * noise) + choices
        values = equations.solve(of_policy * equations.count)
        q = noise + solved.onward @ values
        for total, error in zip(squares, (values, q, q - values[solved.own]), strict=True):
            total += error**2
    # Two standard errors of the probes' own sampling are added.
    values, q, advantages = (
        np.sqrt(total / _PROBES * (1 + 2 * np.sqrt(2 / _PROBES))) for total in squares
    )
    leverage = equations.rough_leverage(solved.weights * equations.count)
    direct, via_policy = 1 / solved.model.count, solved.weights[solved.own]
    return ModelErrors(
        Errors(values, leverage),
        Errors(q, np.maximum(direct, solved.onward @ leverage)),
        Errors(advantages, np.maximum(direct, via_policy)),
        via_policy,
    )
