"""Turns an SB3 object into what the core works with: a policy, a driver or a critic's values."""

import copy
from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._critic.check import GROUPED_STATES
from gym_loop._critic.critics import stacked
from gym_loop._critic.sb3 import ModelCritic as ModelCritic
from gym_loop._critic.sb3 import learns_stochastic as learns_stochastic
from gym_loop._critic.sb3 import why_unreadable
from gym_loop._evaluate.drivers import Driver
from gym_loop._evaluate.sb3 import VecEnvDriver, workers_of
from gym_loop._intervals.results import StateValues
from gym_loop._policies.base import Policy, Setting, observation_of
from gym_loop._policies.models import Cache, DistributionCache, PredictPolicy
from gym_loop._policies.sb3 import (
    action_distribution,
    action_values,
    depends_on_observation_alone,
    inference,
    lost_normalizer,
    lost_observation_normalizer,
    network_of,
    noise_of,
    normalizers_of,
    observation_normalizer,
)
from gym_loop._recording.envs import observation_wrappers
from gym_loop._steps.states import State
from gym_loop.sb3._loaded import as_stock

_STATES_PER_PASS = 4096
_UNNORMALIZED_NOTE = Note(
    "lost_normalizer",
    "The model was trained under VecNormalize, whose statistics are not in its file. If that "
    "normalised observations, these are the values of another policy: pass the saved VecNormalize "
    "as env, or to load_policy (--vec-normalize).",
)


def driver_of(env: Any) -> Driver:
    return VecEnvDriver(env)


def policy_of(model: Any, setting: Setting) -> Policy:
    model = as_stock(model)
    prepare = None if setting.normalized else observation_normalizer(model)
    noise = None if setting.deterministic else noise_of(model)
    policy: Policy = PredictPolicy(model, setting, prepare, noise)
    stateless = depends_on_observation_alone(model)
    cache = (stateless and setting.repeats) if setting.cache is None else setting.cache
    if cache and setting.deterministic:
        policy = Cache(policy)
    elif cache and stateless and (distribution := action_distribution(model, prepare)):
        policy = DistributionCache(policy, distribution)  # One draw must not stand for them all.
    if not setting.normalized and lost_observation_normalizer(model):
        policy.notes = (_UNNORMALIZED_NOTE,)
    if prepare and (extra := [x for x in setting.wrappers if not _trains_in(model, x)]):
        text = (
            f"The model's VecNormalize was applied to what {extra[0].__name__} gives, a wrapper "
            "that it is not known to have trained in. If that normalises too, these are the values "
            "of another policy: leave it out. If not, pass the VecNormalize around it as env."
        )
        policy.notes = (Note("normalized_twice", text),)
    if prepare:
        policy.notes += getattr(model, "_normalizer_notes", ())
    return policy


def _trains_in(model: Any, wrapper: Any) -> bool:
    if (env := model.get_env()) is None:
        return wrapper.__name__ in getattr(model, "_wrappers", ())
    if wrapper in observation_wrappers(env):
        return True
    if workers := workers_of(env):  # By name: a class that a worker cannot import would kill it.
        return f"<{wrapper.__name__}<" in workers.env_method("__str__", indices=0)[0]
    return False


def portable(model: Any) -> Any:
    """A shallow copy that can predict in another process: no environment, buffers or logger."""
    if not isinstance(model, BaseAlgorithm):
        return model
    light = copy.copy(model)
    vars(light).update(env=None, replay_buffer=None, rollout_buffer=None, _logger=None)
    vars(light)["_normalizers"] = normalizers_of(model)  # A pickled one loses those inside it.
    if model.get_env() is not None:
        vars(light)["_wrappers"] = [x.__name__ for x in observation_wrappers(model.get_env())]
    return light


def critic_obstacle(model: Any, result: StateValues) -> str | None:
    """Why the critic and ``result`` do not speak of the same thing, if they do not."""
    network = network_of(model)
    if reason := why_unreadable(model, result.gamma):
        return reason
    if result._aliased:
        return GROUPED_STATES
    if not any(hasattr(network, name) for name in ("predict_values", "q_net", "quantile_net")):
        return f"{type(model).__name__} has no value function of the state. Use evaluate_critic"
    if lost_normalizer(model):
        return "it was trained under VecNormalize: load the model with env= the saved one"
    scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]
    if scalers and scalers[0].observation_space != model.observation_space:
        return "a wrapper outside VecNormalize changes the observations"
    return None


def critic_values(model: Any, states: Sequence[State]) -> dict[State, Any]:
    """By state, the critic's value or a dict of its Q-values, in reward units."""
    passes = (states[i : i + _STATES_PER_PASS] for i in range(0, len(states), _STATES_PER_PASS))
    found = [x for some in passes for x in _critic(model, some).tolist()]
    beliefs = (dict(enumerate(x)) if isinstance(x, list) else x for x in found)
    return dict(zip(states, beliefs, strict=True))


def _critic(model: Any, states: Sequence[State]) -> Array:
    network, normalize = network_of(model), observation_normalizer(model)
    batch = stacked([observation_of(model.observation_space, state) for state in states])
    with inference(network):
        tensor, _ = network.obs_to_tensor(normalize(batch) if normalize else batch)
        if (output := action_values(network, tensor)) is None:
            output = network.predict_values(tensor).flatten()
    values: Array = output.cpu().numpy().astype(float)
    for normalizer in normalizers_of(model):
        values = normalizer.unnormalize_reward(values)
    return values
