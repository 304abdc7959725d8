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
from gym_loop._saved.files import header_of, models_in
from gym_loop._saved.zoo import ZooRun

INSIDE = "vecnormalize.pkl"
_SHARED_NAMES = (INSIDE, "vec_normalize.pkl")


def statistics_in(path: Path) -> bytes | None:
    """The statistics that our callbacks put in a model's file.

    They are empty if the model has none, and None if the file does not say.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(INSIDE)
    except (FileNotFoundError, zipfile.BadZipFile, KeyError):
        return None


def unpickle_all(statistics: bytes) -> list[Any]:
    """The normalisers in some bytes.

    Each is a pickle of its own, so SB3 reads only the outermost.
    """
    file, found = io.BytesIO(statistics), []
    while file.tell() < len(statistics):
        found.append(pickle.load(file))
    return found


def find_statistics(file: Path, run: ZooRun | None, model: Any) -> tuple[Path | None, bool]:
    """The file that may hold a model's statistics, and whether its name says that it does."""
    if (inside := statistics_in(file)) is not None:
        return (file if inside else None), True
    if (model.num_timesteps and model._last_original_obs is None) or (run and not run.normalize):
        return None, True  # It trained under no VecNormalize.
    name = file.name.removesuffix(".zip")
    named_after = [file.with_name(f"{name}_vecnormalize.pkl")]
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", name):
        named_after.append(file.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"))
    folder = run.folder if run else file.parent
    for candidate in (*named_after, *(folder / shared for shared in _SHARED_NAMES)):
        if candidate.is_file():
            return candidate, candidate in named_after or (run is not None and name == run.name)
    if run:
        raise FileNotFoundError(
            f"{file} was trained under VecNormalize, but {folder / INSIDE} is missing: "
            "give the statistics as vec_normalize (--vec-normalize)"
        )
    return None, True


def are_its_runs(normalizer: Any, file: Path, model: Any) -> bool | None:
    """Whether a folder's statistics are of this model's run. None where the files cannot tell.

    They belong to the call of ``learn`` whose last observation they reproduce.
    """
    if saw_unscaled(model) == normalizer.norm_obs:
        return False
    headers = filter(None, map(header_of, models_in(file.parent)))
    owners = [header for header in headers if _gave_last(normalizer, header.last_observation)]
    if _reproduces(normalizer, model) or any(x.start_time == model.start_time for x in owners):
        return True
    lost = lost_observation_normalizer if normalizer.norm_obs else lost_normalizer
    of_another_kind = owners and all(x.networks != model.policy_class.__module__ for x in owners)
    return False if of_another_kind and not lost(model) else None


def saved_together(normalizer: Any, model: Any) -> bool:
    """Whether statistics were saved at the same step as the model.

    In a callback the model's last observation is a step old, so there only the count can tell.
    """
    return round(normalizer.ret_rms.count) == model.num_timesteps or _reproduces(normalizer, model)


def _reproduces(normalizer: Any, model: Any) -> bool:
    """Whether the statistics reproduce the last observation that the model was shown."""
    if _gave_last(normalizer, model._last_obs):
        return True
    if saw_unscaled(model) is None:
        return False
    return fits(model.observation_space, normalizer.observation_space) and _are_equal(
        normalizer.normalize_obs(model._last_original_obs), model._last_obs
    )


def _gave_last(normalizer: Any, seen: Any) -> bool:
    """Whether the last observation that it gave is the one that a model has ``seen``."""
    last = vars(normalizer).get("old_obs", ())
    return bool(len(last)) and _are_equal(normalizer.normalize_obs(last), seen)


def _are_equal(given: Any, seen: Any) -> bool:
    """Whether two observations are equal, though SB3 may have transposed an image between them."""
    ours, theirs = parts_of(given), parts_of(seen)
    return len(ours) == len(theirs) and all(
        np.array_equal(x, y) or (x.ndim == 4 and np.array_equal(np.moveaxis(x, -1, 1), y))
        for x, y in zip(ours, theirs, strict=True)
    )
