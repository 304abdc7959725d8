"""Stable-Baselines3: two callbacks, a check of the critic, and a loader of saved models."""

from gym_loop._base import extras as _extras

try:
    import stable_baselines3 as _  # noqa: F401
except ImportError as error:
    raise _extras.missing_extra("gym_loop.sb3", "stable-baselines3", "sb3") from error

from gym_loop._critic.check import CriticCheck, check_critic
from gym_loop._saved.sb3 import load_policy
from gym_loop.sb3._eval_callback import StateValueEvalCallback
from gym_loop.sb3._training_callback import StateValueCallback

__all__ = [
    "CriticCheck",
    "StateValueCallback",
    "StateValueEvalCallback",
    "check_critic",
    "load_policy",
]
