"""Tells which algorithm saved a file, which SB3 does not record."""

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from gym_loop._base.checks import check_choice


class _Algorithm(NamedTuple):
    """Its class's name, the module of its networks, and an attribute that marks its files."""

    name: str
    networks: str
    mark: str


# Of those that share their networks, the first whose mark is in a file is taken.
_ALGORITHMS = {
    "trpo": _Algorithm("sb3_contrib.TRPO", "stable_baselines3.common", "cg_max_steps"),
    "ppo": _Algorithm("stable_baselines3.PPO", "stable_baselines3.common", "clip_range"),
    "a2c": _Algorithm("stable_baselines3.A2C", "stable_baselines3.common", "gae_lambda"),
    "dqn": _Algorithm("stable_baselines3.DQN", "stable_baselines3.dqn", "exploration_rate"),
    "sac": _Algorithm("stable_baselines3.SAC", "stable_baselines3.sac", "target_entropy"),
    "td3": _Algorithm("stable_baselines3.TD3", "stable_baselines3.td3", "policy_delay"),
    "ddpg": _Algorithm("stable_baselines3.DDPG", "stable_baselines3.td3", "policy_delay"),
    "ars": _Algorithm("sb3_contrib.ARS", "sb3_contrib.ars", "n_delta"),
    "crossq": _Algorithm("sb3_contrib.CrossQ", "sb3_contrib.crossq", "target_entropy"),
    "qrdqn": _Algorithm("sb3_contrib.QRDQN", "sb3_contrib.qrdqn", "exploration_rate"),
    "tqc": _Algorithm("sb3_contrib.TQC", "sb3_contrib.tqc", "target_entropy"),
    "maskableppo": _Algorithm(
        "sb3_contrib.MaskablePPO", "sb3_contrib.common.maskable", "clip_range"
    ),
    "recurrentppo": _Algorithm(
        "sb3_contrib.RecurrentPPO", "sb3_contrib.common.recurrent", "clip_range"
    ),
}


def stand_ins() -> dict[str, Any]:
    """For what only training needs. They are new each time, since SB3 changes them in place.

    A schedule may need RL Zoo or another Python to unpickle, HER's buffer needs an environment,
    and a seed would reseed the caller's global generators.
    """
    return {
        **dict.fromkeys(["learning_rate", "clip_range", "delta_std"], 0.0),
        **dict.fromkeys(["lr_schedule", "delta_std_schedule", "exploration_schedule"]),
        **dict.fromkeys(["clip_range_vf", "action_noise", "replay_buffer_class", "seed"]),
        "buffer_size": 1,
        "optimize_memory_usage": False,
        "replay_buffer_kwargs": {},
    }


def algorithm_of(file: Path, data: dict[str, Any], algo: Any) -> Any:
    """The class that saved this ``data``, or the one that the user calls ``algo``."""
    package, name = _choose(file, algo, _recognize(data)).name.split(".")
    try:
        return getattr(importlib.import_module(package), name)
    except ImportError as error:
        raise ImportError(f"{name} needs {package}: run `pip install {package}`") from error


def _recognize(data: dict[str, Any]) -> _Algorithm | None:
    """A custom network goes by the stock one that it extends."""
    for kind in getattr(data.get("policy_class"), "__mro__", ()):
        for name, algorithm in _ALGORITHMS.items():
            if kind.__module__ != f"{algorithm.networks}.policies" or algorithm.mark not in data:
                continue
            if kind.__name__ in ("BasePolicy", "BaseModel"):
                return None  # Every algorithm's networks extend these.
            # DDPG is TD3 with these two settings.
            if name == "td3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0):
                return _ALGORITHMS["ddpg"]
            return algorithm
    return None


def _choose(path: Path, algo: Any, found: _Algorithm | None) -> _Algorithm:
    if algo is None:
        if found is None:
            raise ValueError(f"cannot tell which algorithm saved {path}: give algo (--algo)")
        return found
    name = str(algo).lower().replace("-", "").replace("_", "")
    name = "recurrentppo" if name == "ppolstm" else name  # RL Zoo's name for it.
    check_choice("algo", name, tuple(sorted(_ALGORITHMS)))
    given = _ALGORITHMS[name]
    if found and found.networks != given.networks:  # PPO would open MaskablePPO's, without masks.
        wanted, actual = (algorithm.name.split(".")[1] for algorithm in (given, found))
        raise ValueError(f"{path} is not a saved {wanted} model: {actual} saved it")
    return given
