"""Tells which algorithm saved a file, which SB3 does not record, and opens the file with it."""

import importlib
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data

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

# Stand-ins for what only training needs. A schedule may need RL Zoo or another Python to unpickle,
# HER's buffer needs an environment, and a seed would reseed the caller's global generators.
_TRAINING_ONLY: dict[str, Any] = {
    "learning_rate": 0.0,
    "lr_schedule": None,
    "clip_range": 0.0,
    "clip_range_vf": None,
    "delta_std": 0.0,
    "delta_std_schedule": None,
    "exploration_schedule": None,
    "action_noise": None,
    "buffer_size": 1,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "seed": None,
}


def load_model(path: Path, algo: str | type | None) -> Any:
    data = _read_data(path)
    algorithm: Any = algo
    if not (isinstance(algo, type) and issubclass(algo, BaseAlgorithm)):
        algorithm = _import(_choose(path, algo, _recognize(data)))
    try:
        return algorithm.load(path, device="cpu", custom_objects=_TRAINING_ONLY)
    except Exception as error:  # Another algorithm's file fails in any of a dozen ways.
        raise ValueError(f"{path} is not a saved {algorithm.__name__} model ({error!r})") from error


def _read_data(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return json_to_data(archive.read("data").decode(), _TRAINING_ONLY)
    except ImportError as error:
        raise ImportError(f"{path} needs a module that cannot be imported: {error}") from error
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a saved SB3 model ({error!r})") from error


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


def _import(algorithm: _Algorithm) -> Any:
    package, name = algorithm.name.split(".")
    try:
        return getattr(importlib.import_module(package), name)
    except ImportError as error:
        raise ImportError(f"{name} needs {package}: run `pip install {package}`") from error
