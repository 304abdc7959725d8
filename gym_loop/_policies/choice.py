"""Tells which kind of policy the user has passed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._policies.base import Policy, Setting
from gym_loop._policies.cache import Cache, DistributionCache
from gym_loop._policies.plain import DictPolicy, FunctionPolicy, RandomPolicy, table_policy
from gym_loop._policies.predicting import PredictPolicy
from gym_loop._sources.envs import is_from_sb3


def make_policy(policy: Any, setting: Setting) -> Policy:
    if hasattr(policy, "predict"):
        return _predicting(policy, setting)
    if isinstance(policy, str):
        if policy != "random":
            raise ValueError(f"the only policy with a name is 'random', got policy={policy!r}")
        return RandomPolicy(setting)
    if isinstance(policy, Mapping):
        return DictPolicy(policy, setting)
    if callable(policy):
        function = FunctionPolicy(policy, setting)
        return Cache(function) if setting.cache else function
    if isinstance(policy, list | tuple) or np.ndim(policy):
        return table_policy(policy, setting)
    raise TypeError(
        "policy must be a model with predict, a function, an array, a dict or 'random', got "
        f"{policy!r}"
    )


def model_gamma(policy: Any) -> float | None:
    """The discount factor that an SB3 model was trained with."""
    return getattr(policy, "gamma", None) if is_from_sb3(policy) else None


def _predicting(model: Any, setting: Setting) -> Policy:
    prepare, distribution, stateless = None, None, False
    if is_from_sb3(model):
        from gym_loop.sb3 import _actor

        prepare = None if setting.normalized else _actor.observation_normalizer(model)
        stateless = _actor.depends_on_observation_alone(model)
        distribution = _actor.action_distribution(model, prepare) if stateless else None
    policy = PredictPolicy(model, setting, prepare)
    if not (stateless if setting.cache is None else setting.cache):
        return policy
    if setting.deterministic:
        return Cache(policy)
    # One draw must not stand for a distribution, so without one nothing is cached.
    return DistributionCache(policy, distribution) if distribution else policy
