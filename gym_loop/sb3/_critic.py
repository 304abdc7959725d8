"""Holds a model's critic against measured values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._checks import Array
from gym_loop._core.packed import Packed, plain
from gym_loop._core.results import StateValues, details
from gym_loop._text import Page, Printable, format_number, format_state
from gym_loop.sb3._actor import (
    action_values,
    inference,
    is_recurrent,
    lost_normalizer,
    network_of,
    normalizers_of,
    observation_normalizer,
)

_STATES_PER_PASS = 4096
_ROWS_SHOWN = 10


class CriticCheck(Printable):
    """A critic beside measured values, in reward units. It prints the worst states first.

    Attributes:
        values: The critic's value of each state that has an estimate.
        errors: Critic minus estimate, by state.
        bias: The mean error, weighted by visits.
        rmse: The root of the mean squared error, likewise, less the estimates' own variance.
        worst: The state where the critic lies furthest outside the interval; None without data.
    """

    def __init__(self, result: StateValues, states: list[Any], critic: Array, table: Array) -> None:
        value, stderr, low, high, count = table.T
        errors = critic - value
        self.values: Mapping[Any, float] = dict(
            zip(map(plain, states), critic.tolist(), strict=True)
        )
        self.errors: Mapping[Any, float] = dict(
            zip(map(plain, states), errors.tolist(), strict=True)
        )
        self.bias = self.rmse = math.nan
        if states:
            weights = count if count.any() else None  # Exact values come with no visits.
            self.bias = float(np.average(errors, weights=weights))
            squares = np.average(errors**2 - np.nan_to_num(stderr) ** 2, weights=weights)
            self.rmse = math.sqrt(max(squares, 0))
        beyond = np.abs(errors) - np.nan_to_num(high - low) / 2
        self._ranking = [plain(states[i]) for i in np.argsort(-beyond)[:_ROWS_SHOWN]]
        self._result = result
        self.worst = self._ranking[0] if states else None

    def _page(self) -> Page:
        resolution = max(map(abs, self.errors.values()), default=0) / 10
        table = [["state", "critic", "measured", "error"]]
        for state in self._ranking:
            critic, error = (
                format_number(x[state], resolution) for x in (self.values, self.errors)
            )
            table.append([format_state(state), critic, str(self._result[state]), error])
        return Page([f"Critic bias {self.bias:.3g}, RMSE {self.rmse:.3g}"], table, [], [])


def check_critic(model: Any, result: StateValues, *, deterministic: bool = True) -> CriticCheck:
    """Compare a model's critic with measured values, state by state.

    A PPO, A2C or TRPO critic describes the stochastic policy, so measure that one.

    Args:
        model: An SB3 model with a feed-forward value function or Q-network.
        result: From `evaluate`, `exact_values` or a callback, at the model's gamma.
        deterministic: For a Q-network: whether ``result`` is of the greedy policy, or else of the
            ε-greedy one.
    """
    if reason := obstacle(model, result):
        raise ValueError(f"the critic cannot be checked: {reason}")
    return compare_with(
        model, result, 0 if deterministic else getattr(model, "exploration_rate", 0)
    )


def obstacle(model: Any, result: StateValues) -> str | None:
    """Why the critic and ``result`` do not speak of the same thing, if they do not."""
    network = network_of(model)
    if not details(result).has_states:
        return "the observations are not discrete, so there are no per-state values"
    if details(result).aliased:
        return "the states come from a state_fn, and the critic takes observations"
    if is_recurrent(model):
        return f"that of {type(model).__name__} is recurrent"
    if not any(hasattr(network, name) for name in ("predict_values", "q_net", "quantile_net")):
        return f"{type(model).__name__} has no value function of the state"
    if result.gamma != getattr(model, "gamma", result.gamma):
        return f"it was trained at gamma={model.gamma}, but the result has gamma={result.gamma}"
    if lost_normalizer(model):
        return "it was trained under VecNormalize: load the model with env= the saved one"
    scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]
    if scalers and scalers[0].observation_space != model.observation_space:
        return "a wrapper outside VecNormalize changes the observations"
    return None


def compare_with(model: Any, result: StateValues, epsilon: float) -> CriticCheck:
    """`check_critic` where nothing is in its way; a Q-network explores with chance ``epsilon``."""
    known = np.flatnonzero(~np.isnan(details(result).table[:, 0]))
    states = [details(result).states[position] for position in known]
    passes = range(0, len(states), _STATES_PER_PASS)
    critic = [_critic(model, states[first : first + _STATES_PER_PASS], epsilon) for first in passes]
    return CriticCheck(result, states, np.concatenate([[], *critic]), details(result).table[known])


def _critic(model: Any, states: list[Any], epsilon: float) -> Array:
    network, normalize = network_of(model), observation_normalizer(model)
    observations = _observations(model.observation_space, states)
    if normalize:
        observations = normalize(observations)
    with inference(network):
        tensor, _ = network.obs_to_tensor(observations)
        if (q := action_values(network, tensor)) is None:
            output = network.predict_values(tensor).flatten()
        else:
            output = (1 - epsilon) * q.max(dim=1).values + epsilon * q.mean(dim=1)
    values: Array = output.cpu().numpy().astype(float)
    for normalizer in normalizers_of(model):
        values = normalizer.unnormalize_reward(values)
    return values


def _observations(space: Any, states: list[Any]) -> Any:
    """The batch of observations that ``states`` name."""
    if isinstance(space, spaces.Dict):
        parts = list(map(dict, states))
        return {key: _observations(space[key], [part[key] for part in parts]) for key in space}
    return np.array([state.array() if type(state) is Packed else state for state in states])
