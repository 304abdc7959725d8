"""Opens a saved SB3 model, with the statistics that normalised its observations."""

import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from gym_loop._base.notes import Note
from gym_loop._policies.models import _fits
from gym_loop._policies.sb3 import lost_observation_normalizer
from gym_loop._recording.sb3 import normalizers
from gym_loop.sb3._algorithms import load_model
from gym_loop.sb3._loaded import as_loaded
from gym_loop.sb3._model_file import statistics_in, unpickle_all
from gym_loop.sb3._zoo import ZooRun, find_run

_SHARED_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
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
            own, as ``CheckpointCallback`` or our callbacks saved it. Failing that it is the
            run's, with a warning and a note if that was saved at another time.

    Raises:
        ValueError: If the model's RL Zoo run had wrappers or a frame stack.
    """
    file = model_file(path)
    if run := find_run(file):
        refuse_wrappers(file, run)
    model = open_policy(file, run, algo, vec_normalize)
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


def model_file(path: str | os.PathLike[str]) -> Path:
    """As for SB3's ``load``, the ending may be left out."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be that of a saved model, got {path!r}")
    given = Path(path).expanduser()
    for file in (given, Path(f"{given}.zip")):
        if file.is_file():
            return file
    if given.is_dir():
        raise IsADirectoryError(f"{path} is a folder: give the .zip of one model")
    raise FileNotFoundError(f"no such file: {path}")


def refuse_wrappers(file: Path, run: ZooRun) -> None:
    if run.wrappers:
        raise ValueError(
            f"{file} was trained with {', '.join(run.wrappers)} (see {run.folder / 'config.yml'}), "
            "which gym_loop does not apply: build that environment yourself, and evaluate in it "
            "the model that SB3's own load gives"
        )


def open_policy(file: Path, run: ZooRun | None, algo: str | type | None, vec_normalize: Any) -> Any:
    model = load_model(file, algo)
    if vec_normalize is False or statistics_in(file) == b"":
        model._saw_raw = True
    source, own = (vec_normalize, True)
    if vec_normalize is None:
        source, own = _find_statistics(file, run, model)
    statistics = [] if source is False else _read_statistics(source)
    scalers = [normalizer for normalizer in statistics if normalizer.norm_obs]
    if scalers and not _fits(model.observation_space, scalers[0].observation_space):
        raise ValueError(
            f"{file} takes {model.observation_space}, but {source} normalises "
            f"{scalers[0].observation_space}: they are from different runs, or a wrapper such as "
            "VecFrameStack stood between them, which gym_loop does not apply"
        )
    borrowed = scalers and not own and not _saved_together(model, scalers[0])
    return as_loaded(model, statistics, (_BORROWED_NOTE,) if borrowed else ())


def _find_statistics(file: Path, run: ZooRun | None, model: Any) -> tuple[Path | bool, bool]:
    """Their file or False, and whether its name says that it is this model's own."""
    if (inside := statistics_in(file)) is not None:
        return (file if inside else False), True
    if _trained_without_normalizer(model) or (run and not run.normalize):
        return False, True  # Any statistics nearby are another run's.
    own = [file.with_name(f"{file.stem}_vecnormalize.pkl")]
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", file.stem):
        own.append(file.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"))
    folder = run.folder if run else file.parent
    for candidate in (*own, *(folder / name for name in _SHARED_NAMES)):
        if candidate.is_file():
            is_final = run is not None and file.stem == run.name
            return candidate, candidate in own or is_final
    if run:
        raise FileNotFoundError(
            f"{file} was trained under VecNormalize, but {folder / _SHARED_NAMES[0]} is missing: "
            "give the statistics as vec_normalize (--vec-normalize)"
        )
    return False, True


def _trained_without_normalizer(model: Any) -> bool:
    """An on-policy model keeps an original observation only under ``VecNormalize``."""
    if isinstance(model, OffPolicyAlgorithm):
        return False
    return model._last_obs is not None and model._last_original_obs is None


def _saved_together(model: Any, normalizer: Any) -> bool:
    """The statistics count an observation for each step, and for each environment's first reset."""
    moments = normalizer.obs_rms
    if isinstance(moments, dict):
        moments = next(iter(moments.values()))
    return bool(round(moments.count) == model.num_timesteps + model.n_envs)


def _read_statistics(source: Any) -> list[Any]:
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
