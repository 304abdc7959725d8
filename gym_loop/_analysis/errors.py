"""How each pair's own noise reaches values, action values and advantages."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from gym_loop._analysis.pairs import PolicyModel
from gym_loop._checks import Array
from gym_loop._core.equations import EXACT_ERRORS_UP_TO
from gym_loop._core.states import START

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
