"""Tells which kind of policy the user has passed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._checks import is_from_sb3
from gym_loop._policies.altered import Corrected, ImprovedPolicy
from gym_loop._policies.base import Policy, Setting
from gym_loop._policies.models import Cache, DistributionCache, PredictPolicy
from gym_loop._policies.tables import DictPolicy, FunctionPolicy, RandomPolicy, table_policy

_UNNORMALIZED_NOTE = (
    "The model was trained under VecNormalize, whose statistics are not in its file. If that "
    "normalised observations, these are the values of another policy: pass the saved VecNormalize "
    "as env."
)


def make_policy(policy: Any, setting: Setting) -> Policy:
    if isinstance(policy, ImprovedPolicy):
        return Corrected(make_policy(policy.policy, setting), policy)
    if hasattr(policy, "predict"):
        return _predicting(policy, setting)
    if isinstance(policy, str):
        if policy != "random":
            raise ValueError(
                f"the only policy with a name is 'random', got policy={policy!r}: load a file first"
            )
        return RandomPolicy(setting)
    if isinstance(policy, Mapping):
        return DictPolicy(policy, setting)
    if is_from_sb3(getattr(policy, "__self__", None)) and policy.__name__ == "predict":
        raise TypeError(f"policy must be the model itself, not its predict, got {policy!r}")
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
    if isinstance(policy, ImprovedPolicy):
        return model_gamma(policy.policy)
    return getattr(policy, "gamma", None) if is_from_sb3(policy) else None


def _predicting(model: Any, setting: Setting) -> Policy:
    prepare, noise, distribution, stateless, unnormalized = None, None, None, False, False
    if is_from_sb3(model):
        from gym_loop.sb3 import _models

        if not setting.normalized:
            prepare = _models.observation_normalizer(model)
            unnormalized = _models.lost_observation_normalizer(model)
        noise = None if setting.deterministic else _models.noise_of(model)
        stateless = _models.depends_on_observation_alone(model)
        distribution = _models.action_distribution(model, prepare) if stateless else None
    policy: Policy = PredictPolicy(model, setting, prepare, noise)
    if stateless and setting.repeats if setting.cache is None else setting.cache:
        if setting.deterministic:
            policy = Cache(policy)
        elif distribution:  # Without one nothing is cached: a draw must not stand for them all.
            policy = DistributionCache(policy, distribution)
    policy.notes = (_UNNORMALIZED_NOTE,) * unnormalized
    return policy
