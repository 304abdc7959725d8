"""Opens a saved SB3 model by the name of its algorithm."""

import importlib
from pathlib import Path
from typing import Any

from gym_loop._checks import check_choice

_ALGORITHMS = {
    **{
        name: f"stable_baselines3.{name.upper()}"
        for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")
    },
    **{name: f"sb3_contrib.{name.upper()}" for name in ("ars", "qrdqn", "tqc", "trpo")},
    "crossq": "sb3_contrib.CrossQ",
    "maskableppo": "sb3_contrib.MaskablePPO",
    "recurrentppo": "sb3_contrib.RecurrentPPO",
}


def load_model(path: Path, algo: str) -> Any:
    name = algo.lower().replace("-", "").replace("_", "")
    check_choice("--algo", name, tuple(_ALGORITHMS))
    package, kind = _ALGORITHMS[name].split(".")
    try:
        algorithm = getattr(importlib.import_module(package), kind)
    except ImportError as error:
        raise ImportError(f"--algo {algo} needs {package}: run `pip install {package}`") from error
    try:
        return algorithm.load(path, device="cpu")
    except Exception as error:  # Another algorithm's file fails in any of a dozen ways.
        raise ValueError(f"{path} is not a saved {kind} model ({error!r})") from error
