"""Opens saved policies, for the functions that run them and for the command line."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from gym_loop._base.notes import Note
from gym_loop._base.text import format_label
from gym_loop._saved.files import by_name, is_model, is_path, one_file
from gym_loop._saved.seeds import Seeds
from gym_loop._saved.zoo import ZooRun, find_run, trained_keywords


class Opened(dict[Any, Any]):
    """Policies by name, none of which is a file any longer.

    Attributes:
        env_kwargs: What to make the environment with.
        notes: Which files are left out, and why.
    """

    env_kwargs: dict[str, Any]
    notes: tuple[Note, ...]

    def environment(self, env: Any) -> Any:
        """The user's ``env``, with the arguments that the models were trained with."""
        return partial(gym.make, env, **self.env_kwargs) if self.env_kwargs else env


def open_policy(policy: Any, env: Any) -> tuple[Any, Any]:
    """One policy, loaded if it is given as a path, and the environment to run it in."""
    if not is_path(policy):
        return policy, env
    opened = open_policies({"policy": one_file(policy)}, env, least=1)
    return opened["policy"], opened.environment(env)


def open_policies(
    policies: Any,
    env: Any,
    least: int,
    env_kwargs: Mapping[str, Any] | None = None,
    algos: Sequence[str] = (),
    statistics: Sequence[str | bool] = (),
) -> Opened:
    """Load the policies that are files. One that fails is left out, so long as ``least`` remain.

    Args:
        policies: As for `compare`.
        env: Where they will run. If it is the id of an RL Zoo run, that run's arguments apply.
        least: How many policies are needed.
        env_kwargs: Arguments of the environment, which override the runs'.
        algos: No ``--algo``, one, or one for each model's file.
        statistics: The same of ``--vec-normalize``.
    """
    named, left_out = by_name(policies)
    models = {name: file for name, file in named.items() if is_model(file)}
    algo = _for_each("--algo", algos, list(models))
    vec_normalize = _for_each("--vec-normalize", statistics, list(models))
    of_seeds = [x for entry in named.values() if isinstance(entry, Seeds) for x in entry.policies]
    files = [Path(file) for file in (*models.values(), *of_seeds) if is_model(file)]
    runs = {file: run for file in files if (run := find_run(file))}
    opened = Opened()
    opened.env_kwargs = trained_keywords(runs.values(), env, env_kwargs or {})
    for name, policy in named.items():
        if isinstance(policy, Seeds):  # To leave a seed out could flatter its method.
            opened[name] = Seeds([_open(entry, runs) for entry in policy.policies])
            continue
        try:
            opened[name] = _open(policy, runs, algo.get(name), vec_normalize.get(name))
        except (ValueError, OSError, ImportError) as error:
            left_out.append(str(error))
    why = "; ".join(map(format_label, dict.fromkeys(left_out)))
    if why and len(opened) < least:
        raise ValueError(why)
    opened.notes = (Note("files_left_out", f"Some files were not compared: {why}."),) if why else ()
    return opened


def _open(
    policy: Any,
    runs: Mapping[Path, ZooRun],
    algo: str | None = None,
    vec_normalize: str | bool | None = None,
) -> Any:
    """The policy in a file. Any other form of policy stays as it is."""
    if is_model(policy):
        from gym_loop._saved.sb3 import open_model

        return open_model(policy, runs.get(policy), algo, vec_normalize)
    return _read_array(policy) if isinstance(policy, Path) else policy


def _for_each(option: str, given: Sequence[Any], names: list[Any]) -> dict[Any, Any]:
    """An option of the command line for each model, where it may be given once for all."""
    if given and (not names or len(given) not in (1, len(names))):
        raise ValueError(f"give {option} once, or once for each .zip, got {given} for {names}")
    if len(given) > 1:
        return dict(zip(names, given, strict=True))
    return dict.fromkeys(names, given[0] if given else None)


def _read_array(file: Path) -> Any:
    try:
        with open(file, "rb") as content:
            return np.lib.format.read_array(content, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"{file} is no saved SB3 model, nor an .npy array of numbers") from error
