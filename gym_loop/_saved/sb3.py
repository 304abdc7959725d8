"""Opens a saved SB3 model, with the statistics that normalised its observations."""

import importlib
import os
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from gym_loop._base.checks import check_choice
from gym_loop._base.extras import missing_extra

try:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.save_util import json_to_data
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize
except ImportError as error:
    raise missing_extra("Loading a saved model", "stable-baselines3", "sb3") from error

from gym_loop._base.notes import Note
from gym_loop._policies.models import fits
from gym_loop._policies.sb3 import lost_observation_normalizer
from gym_loop._recording.sb3 import normalizers
from gym_loop._saved.files import as_file
from gym_loop._saved.loaded import as_loaded
from gym_loop._saved.statistics import (
    are_its_runs,
    find_statistics,
    saved_together,
    statistics_in,
    unpickle_all,
)
from gym_loop._saved.zoo import ZooRun, find_run

_BORROWED_NOTE = Note(
    "borrowed_normalizer",
    "The model has no VecNormalize statistics of its own, so it acts with those that its run saved "
    "at another time. The numbers hold for that pair of files, and may differ from what the model "
    "earned in training. CheckpointCallback(save_vecnormalize=True) saves each checkpoint's own.",
)


def load_policy(
    path: str | os.PathLike[str], *, algo: str | type | None = None, vec_normalize: Any = None
) -> Any:
    """Load a saved model to evaluate it. Its ``predict`` takes raw observations.

    Loading runs the pickled code of the model and its statistics: load only files that you trust.

    Args:
        path: The model's ``.zip``.
        algo: A name such as ``"ppo"``, or a class of your own. By default the file tells.
        vec_normalize: A ``VecNormalize``, its file, or False for none. By default it is the model's
            own, as ``CheckpointCallback`` or our callbacks saved it. Failing that it is one
            beside it that can be shown to be its run's, with a warning and a note if that was saved
            at another time.

    Raises:
        ValueError: If the model's RL Zoo run had wrappers or a frame stack, or if the statistics
            beside it may be another run's.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be that of a saved model, got {path!r}")
    if run := find_run(file := as_file(path)):
        run.refuse_wrappers()
    model = open_model(file, run, algo, vec_normalize)
    cautions = list(model._normalizer_notes)
    if vec_normalize is None and lost_observation_normalizer(model):
        cautions.append(
            "It was trained under VecNormalize: pass those statistics as vec_normalize."
        )
    if run and run.env_kwargs:
        cautions.append(f"It was trained on {run.env_id} with {run.env_kwargs}: make env likewise.")
    for caution in cautions:
        warnings.warn(f"{file}: {caution}", stacklevel=2)
    return model


def open_model(file: Path, run: ZooRun | None, algo: str | type | None, vec_normalize: Any) -> Any:
    """Load a model, with the ``VecNormalize`` statistics that were given or can be shown to be its
    own.
    """
    model, source, is_own = _load(file, algo), vec_normalize, True
    model._saw_raw = vec_normalize is False or statistics_in(file) == b""
    if vec_normalize is None:
        source, is_own = find_statistics(file, run, model)
    if source is None or source is False:
        return as_loaded(model, [], ())
    statistics = _read_statistics(source)
    scaler = next((x for x in statistics if x.norm_obs), statistics[0])
    belong = True if is_own or run else are_its_runs(scaler, file, model)
    if belong is False:
        return as_loaded(model, [], ())
    if scaler.norm_obs and not fits(model.observation_space, scaler.observation_space):
        raise ValueError(
            f"{file} takes {model.observation_space}, but {source} normalises "
            f"{scaler.observation_space}: they are from different runs, or a wrapper such as "
            "VecFrameStack stood between them, which gym_loop does not apply"
        )
    if belong is None:
        raise ValueError(
            f"{source} may be another run's than that of {file}, whose last observation it does "
            "not reproduce: give that model's statistics to load_policy as vec_normalize "
            "(--vec-normalize), or False if it had none"
        )
    borrowed = scaler.norm_obs and not (is_own or saved_together(scaler, model))
    return as_loaded(model, statistics, (_BORROWED_NOTE,) if borrowed else ())


def _load(file: Path, algo: Any) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            data = json_to_data(archive.read("data").decode(), _stand_ins())
    except ImportError as error:
        raise ImportError(f"{file} needs a module that cannot be imported: {error}") from error
    except Exception as error:  # Damage surfaces as nearly any type.
        raise ValueError(f"{file} is not a saved SB3 model ({error!r})") from error
    if not (isinstance(algo, type) and issubclass(algo, BaseAlgorithm)):
        algo = _algorithm_of(file, data, algo)
    try:
        return algo.load(file, device="cpu", custom_objects=_stand_ins())
    except Exception as error:  # Another algorithm's file fails in any of a dozen ways.
        raise ValueError(f"{file} is not a saved {algo.__name__} model ({error!r})") from error


def _read_statistics(source: Any) -> list[Any]:
    """Each ``VecNormalize`` in an environment or in a file, as a copy that learns no more."""
    if isinstance(source, VecEnv) and (found := normalizers(source)):
        return list(pickle.loads(pickle.dumps(found)))  # Copies, which learn no more.
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"vec_normalize must be a VecNormalize, its file or False, got {source!r}")
    file = Path(source).expanduser()
    content = statistics_in(file) or file.read_bytes()
    try:
        found = unpickle_all(content)
    except Exception as error:  # Unpickling may raise anything.
        raise ValueError(f"{source} is not a saved VecNormalize ({error!r})") from error
    if not (found and all(isinstance(normalizer, VecNormalize) for normalizer in found)):
        kind = type(found[0]).__name__ if found else "file with nothing in it"
        raise ValueError(f"{source} is not a saved VecNormalize, but a {kind}")
    return found


class _Algorithm(NamedTuple):
    """An SB3 algorithm: its class's name, the module of its networks, and an attribute of its
    files.
    """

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


def _stand_ins() -> dict[str, Any]:
    """Stand-ins for what only training needs. They are new each time, since SB3 changes them.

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


def _algorithm_of(file: Path, data: dict[str, Any], algo: Any) -> Any:
    """The class that saved this ``data``, which SB3 does not record; or the user's ``algo``."""
    package, name = _choose(file, algo, _recognize(data)).name.split(".")
    try:
        return getattr(importlib.import_module(package), name)
    except ImportError as error:
        raise ImportError(f"{name} needs {package}: run `pip install {package}`") from error


def _recognize(data: dict[str, Any]) -> _Algorithm | None:
    """The algorithm that saved ``data``. A custom network goes by the stock one that it extends."""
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
    """The algorithm that the user named, which must fit the file, or else the one that was
    ``found``.
    """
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
