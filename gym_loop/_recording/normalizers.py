"""Holds Gymnasium's normalisers still during a run. If they moved, so would the policy."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from gym_loop._base.notes import Note
from gym_loop._recording.envs import stacks

_OF_OBSERVATIONS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_OF_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)

EMPTY_NOTE = Note(
    "lost_normalizer",
    "The environment's NormalizeObservation has seen nothing, and learns nothing during a run, so "
    "the policy got unscaled observations. Give it the obs_rms that the policy was trained with.",
)
_SCALED_NOTE = Note(
    "scaled_rewards",
    "The rewards are those of NormalizeReward, so values and returns are in its units, unless a "
    "Monitor inside it reports the returns. For the task's own, leave that wrapper out.",
)


def borrow(stack: ExitStack, owner: Any, **attributes: Any) -> None:
    """Set some attributes until ``stack`` closes."""
    for name, value in attributes.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def freeze(stack: ExitStack, env: Any) -> list[Note]:
    """Those in this process. Rewards come unscaled, unless a wrapper outside needs the scale."""
    notes = []
    for layers in stacks(env):
        for depth, layer in enumerate(layers):
            if isinstance(layer, _OF_OBSERVATIONS):
                borrow(stack, layer, update_running_mean=False)
                if layer.obs_rms.count < 1:
                    notes.append(EMPTY_NOTE)
            elif isinstance(layer, _OF_REWARDS):
                borrow(stack, layer, update_running_mean=False)
                if any(isinstance(outer, _REWARD_WRAPPERS) for outer in layers[:depth]):
                    notes.append(_SCALED_NOTE)
                else:
                    unit = type(layer.return_rms)()
                    borrow(stack, layer, return_rms=unit, epsilon=0.0)
    return list(dict.fromkeys(notes))


def scales_rewards(env: Any) -> bool:
    """Whether a learner in ``env`` gets its rewards from Gymnasium's ``NormalizeReward``."""
    return any(isinstance(layer, _OF_REWARDS) for layers in stacks(env) for layer in layers)


class _Frozen(RunningMeanStd):
    def update(self, x: Any) -> None:
        """It learns nothing."""


def freeze_in_workers(
    stack: ExitStack, get: Callable[[str], Any], put: Callable[[str, list[Any]], None]
) -> list[Note]:
    """Those in other processes, where a name reaches only the outermost wrapper that has it.

    Both kinds have ``update_running_mean``, so their statistics are swapped instead. ``get`` gives
    an attribute of each environment, or None if they lack it, and ``put`` sets it.
    """
    notes = []
    for name in ("obs_rms", "return_rms"):
        found = get(name)
        if found and all(type(statistics) is RunningMeanStd for statistics in found):
            frozen = copy.deepcopy(found)
            for statistics in frozen:
                statistics.__class__ = _Frozen
            stack.callback(put, name, list(found))
            put(name, list(frozen))
            if name == "return_rms":
                notes.append(_SCALED_NOTE)
            elif found[0].count < 1:
                notes.append(EMPTY_NOTE)
    return notes
