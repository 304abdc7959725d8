"""Reads an SB3 model's critic, in reward units."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.states import State
from gym_loop._policies.asking import observation_of
from gym_loop._results import StateValues, details
from gym_loop.sb3._models import (
    action_values,
    inference,
    is_recurrent,
    lost_normalizer,
    network_of,
    normalizers_of,
    observation_normalizer,
)

_STATES_PER_PASS = 4096


def obstacle(model: Any, result: StateValues) -> str | None:
    """Why the critic and ``result`` do not speak of the same thing, if they do not."""
    network = network_of(model)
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


def beliefs_of(model: Any, states: Sequence[State]) -> dict[State, Any]:
    """By state, the critic's value, or a dict of its Q-values."""
    passes = (states[i : i + _STATES_PER_PASS] for i in range(0, len(states), _STATES_PER_PASS))
    found = [x for some in passes for x in _critic(model, some).tolist()]
    beliefs = (dict(enumerate(x)) if isinstance(x, list) else x for x in found)
    return dict(zip(states, beliefs, strict=True))


def _critic(model: Any, states: Sequence[State]) -> Array:
    network, normalize = network_of(model), observation_normalizer(model)
    parts = [observation_of(model.observation_space, state) for state in states]
    is_dict = isinstance(parts[0], dict)
    batch = (
        {key: np.array([x[key] for x in parts]) for key in parts[0]} if is_dict else np.array(parts)
    )
    with inference(network):
        tensor, _ = network.obs_to_tensor(normalize(batch) if normalize else batch)
        if (output := action_values(network, tensor)) is None:
            output = network.predict_values(tensor).flatten()
    values: Array = output.cpu().numpy().astype(float)
    for normalizer in normalizers_of(model):
        values = normalizer.unnormalize_reward(values)
    return values
