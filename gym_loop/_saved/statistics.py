"""Which ``VecNormalize`` statistics are a model's. SB3 records no link between the two files."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gym_loop._policies.models import fits
from gym_loop._policies.sb3 import (
    lost_normalizer,
    lost_observation_normalizer,
    parts_of,
    saw_unscaled,
)
from gym_loop._saved.files import Header, header_of, models_in
from gym_loop._saved.zoo import ZooRun

INSIDE = "vecnormalize.pkl"
_SHARED_NAMES = (INSIDE, "vec_normalize.pkl")
_DRIFT = 0.1  # In standard deviations: how far a few more steps may have moved the statistics.


def statistics_in(path: Path) -> bytes | None:
    """Those that our callbacks put in a model's file. Empty if it has none; None if unsaid."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(INSIDE)
    except (FileNotFoundError, zipfile.BadZipFile, KeyError):
        return None


def unpickle_all(statistics: bytes) -> list[Any]:
    """Each normaliser is a pickle of its own, so SB3 reads the outermost and no further."""
    file, found = io.BytesIO(statistics), []
    while file.tell() < len(statistics):
        found.append(pickle.load(file))
    return found


def find_statistics(file: Path, run: ZooRun | None, model: Any) -> tuple[Path | None, bool]:
    """The file that may hold them, and whether its name says that they are this model's own."""
    if (inside := statistics_in(file)) is not None:
        return (file if inside else None), True
    if (model.num_timesteps and model._last_original_obs is None) or (run and not run.normalize):
        return None, True  # It trained under no VecNormalize.
    name = file.name.removesuffix(".zip")
    own = [file.with_name(f"{name}_vecnormalize.pkl")]
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", name):
        own.append(file.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"))
    folder = run.folder if run else file.parent
    for candidate in (*own, *(folder / shared for shared in _SHARED_NAMES)):
        if candidate.is_file():
            return candidate, candidate in own or (run is not None and name == run.name)
    if run:
        raise FileNotFoundError(
            f"{file} was trained under VecNormalize, but {folder / INSIDE} is missing: "
            "give the statistics as vec_normalize (--vec-normalize)"
        )
    return None, True


def are_its_runs(normalizer: Any, file: Path, model: Any) -> bool | None:
    """Whether a folder's statistics are of this model's run. None where the files cannot tell.

    They belong to the run of the model that they were saved with, if that is in the folder.
    """
    lost = lost_observation_normalizer if normalizer.norm_obs else lost_normalizer
    headers = filter(None, map(header_of, models_in(file.parent)))
    owners = [header for header in headers if _ended_alike(normalizer, header)]
    if saw_unscaled(model) == normalizer.norm_obs:
        return False
    if any(owner.start_time == model.start_time for owner in owners):
        return True
    if owners and all(owner.networks != model.policy_class.__module__ for owner in owners):
        return None if lost(model) else False
    if owners and all(owner.first_timestep < model.num_timesteps for owner in owners):
        return None  # Their run did not go on from this model, unless it counted from 0 again.
    shows = lost(model) or not model.num_timesteps or _explains(normalizer, model, _DRIFT)
    return True if shows else None


def saved_together(normalizer: Any, file: Path, model: Any) -> bool:
    """In a callback, the model's last observation is a step old, and only the count can tell."""
    same_count = round(normalizer.ret_rms.count) == model.num_timesteps
    return same_count or _ended_alike(normalizer, header_of(file)) or _explains(normalizer, model)


def _ended_alike(normalizer: Any, header: Header | None) -> bool:
    """Whether the last observation that it gave is the last that a model saw."""
    if header is None or not len(last := vars(normalizer).get("old_obs", ())):
        return False
    given = parts_of(normalizer.normalize_obs(last))
    return all(part.tobytes("A") in header.last_observation for part in given)


def _explains(normalizer: Any, model: Any, tolerance: float = 0) -> bool:
    """An off-policy model keeps its last observation both as it was and as it was shown."""
    if saw_unscaled(model) is None or not fits(
        model.observation_space, normalizer.observation_space
    ):
        return False
    given = parts_of(normalizer.normalize_obs(model._last_original_obs))
    pairs = zip(given, parts_of(model._last_obs), strict=True)
    return all(np.allclose(ours, shown, rtol=0, atol=tolerance) for ours, shown in pairs)
