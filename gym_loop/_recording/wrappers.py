"""What the wrappers round an environment do, and how to hold its normalisers still.

These functions run in the process that has the environment, which may be a worker.
"""

import math
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from gym_loop._recording.envs import layers

_OBSERVATION_SCALERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_REWARD_SCALERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_OF_OBSERVATIONS = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper)
_OF_REWARDS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
# Gymnasium's and SB3's wrappers that take several steps for one, and where each keeps that number.
_SKIPS = {
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipEnv": "_skip",
    "MaxAndSkipObservation": "_skip",
    "RepeatAction": "num_repeats",
}
# Wrappers that step the environment, yet leave what the agent sees, does and earns as it is.
_HARMLESS = {
    *(
        "Autoreset",
        "DictInfoToList",
        "OrderEnforcing",
        "PassiveEnvChecker",
        "TimeLimit",
        "VecCheckNan",
    ),
    *("Monitor", "RecordEpisodeStatistics", "RecordStateValues", "VecMonitor"),
    *("HumanRendering", "RecordVideo", "RenderCollection", "VecVideoRecorder"),
}


class Wrapper(NamedTuple):
    """One wrapper, as plain data that can leave a worker.

    Attributes:
        limit: The steps after which it truncates an episode.
        is_harmless: Whether it is known to change no observation, action or reward.
        skip: The steps that it takes for each one.
        normalizes: Whether it is Gymnasium's ``NormalizeObservation`` or ``NormalizeReward``.
        is_blank: Whether it is one of those, and has no statistics yet.
        reward_scale: What a ``NormalizeReward`` divides by; None for other wrappers.
    """

    name: str
    limit: float
    is_harmless: bool
    skip: int
    changes_observations: bool
    changes_space: bool
    changes_rewards: bool
    normalizes: bool
    is_blank: bool
    reward_scale: float | None


def describe(env: Any) -> list[Wrapper]:
    """The wrappers of an environment as plain data, from the outside in."""
    return [_described(layer, inner) for layer, inner in pairwise(layers(env))]


def _described(layer: Any, inner: Any) -> Wrapper:
    """What one wrapper is known to do, from its class and its attributes."""
    name, statistics, scale = type(layer).__name__, None, None
    if isinstance(layer, _OBSERVATION_SCALERS):
        statistics = layer.obs_rms
    elif isinstance(layer, _REWARD_SCALERS):
        statistics, epsilon = getattr(layer.return_rms, "real", (layer.return_rms, layer.epsilon))
        scale = math.sqrt(np.asarray(statistics.var).item() + epsilon)
    is_own_vec_wrapper = not (
        isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper)
        or type(layer).__module__.startswith("stable_baselines3.")
    )
    of_observations = isinstance(layer, _OF_OBSERVATIONS) or is_own_vec_wrapper
    methods = [getattr(type(layer), x, None) for x in ("step", "reset")]
    return Wrapper(
        name,
        is_harmless=name in _HARMLESS or methods == [gym.Wrapper.step, gym.Wrapper.reset],
        limit=layer._max_episode_steps if isinstance(layer, wrappers.TimeLimit) else math.inf,
        skip=int(getattr(layer, _SKIPS[name], 1)) if name in _SKIPS else 1,
        changes_observations=of_observations,
        changes_space=of_observations
        and layer.observation_space != getattr(inner, "observation_space", None),
        changes_rewards=isinstance(layer, _OF_REWARDS),
        normalizes=statistics is not None,
        is_blank=statistics is not None and is_blank(statistics),
        reward_scale=scale,
    )


def is_blank(statistics: Any) -> bool:
    """Whether a ``RunningMeanStd``, Gymnasium's or SB3's, is as it was made."""
    return bool(
        (np.asarray(statistics.mean) == 0).all() and (np.asarray(statistics.var) == 1).all()
    )


def time_limit(stack: list[Wrapper]) -> int | None:
    """The least limit, in the steps of the outermost wrapper."""
    least = math.inf
    for wrapper in reversed(stack):
        least = min(least / wrapper.skip, wrapper.limit)
    return math.ceil(least) if math.isfinite(least) else None


def needs_scaled_rewards(stack: list[Wrapper]) -> bool:
    """Whether a reward wrapper, such as one that clips, works on what ``NormalizeReward`` gives."""
    return any(
        inner.reward_scale is not None and any(outer.changes_rewards for outer in stack[:depth])
        for depth, inner in enumerate(stack)
    )


def borrow(stack: ExitStack, owner: Any, **attributes: Any) -> None:
    """Set some attributes until ``stack`` closes."""
    for name, value in attributes.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


class _Unscaled(RunningMeanStd):
    """Statistics that divide by 1, in place of the ``real`` ones of a ``NormalizeReward``."""

    def __init__(self, layer: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.real: Any = getattr(layer.return_rms, "real", (layer.return_rms, layer.epsilon))


_borrowed: dict[int, ExitStack] = {}


def hold_still(env: Any, holder: int, unscale: bool) -> None:
    """Stop Gymnasium's normalisers from learning, until ``holder`` calls `release`."""
    stack = _borrowed.setdefault(holder, ExitStack())
    for layer in layers(env):
        if isinstance(layer, _OBSERVATION_SCALERS + _REWARD_SCALERS):
            borrow(stack, layer, update_running_mean=False)
        if unscale and isinstance(layer, _REWARD_SCALERS):
            borrow(stack, layer, return_rms=_Unscaled(layer), epsilon=0.0)


def release(env: Any, holder: int) -> None:
    _borrowed.pop(holder, ExitStack()).close()
