"""Stable-Baselines3: evaluation during training, a check of the critic, and a loader of models."""

from gym_loop._base import extras as _extras

try:
    import stable_baselines3 as _  # noqa: F401
except ImportError as error:
    raise _extras.missing_extra("gym_loop.sb3", "stable-baselines3", "sb3") from error

from gym_loop._critic.check import CriticCheck, check_critic
from gym_loop._saved.sb3 import load_policy
from gym_loop.sb3._episodes import evaluate_policy
from gym_loop.sb3._eval_callback import EvalCallback
from gym_loop.sb3._training_callback import StateValueCallback
from gym_loop.sb3._value_eval_callback import StateValueEvalCallback

__all__ = [
    "CriticCheck",
    "EvalCallback",
    "StateValueCallback",
    "StateValueEvalCallback",
    "check_critic",
    "evaluate_policy",
    "load_policy",
]
