"""``best_model.zip``: SB3's own file, with the model's ``VecNormalize`` statistics inside it too.

So one rename changes both. The copy beside it, for ``VecNormalize.load``, is out of the way during
that rename: a kill can leave it missing until the run resumes, but never with another model.
"""

import io
import json
import math
import pickle
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from gym_loop._base.files import drafted, is_present, move, write_whole
from gym_loop._policies.sb3 import normalizers_of
from gym_loop._recording.wrappers import borrow
from gym_loop._saved.statistics import INSIDE, statistics_in, unpickle_all
from gym_loop.sb3 import _clock
from gym_loop.sb3._weights import Weights, observation_statistics, uncompiled

MODEL, STATISTICS = "best_model.zip", "best_model_vecnormalize.pkl"
_RETIRED = ".best_model_vecnormalize.old"


class Damaged(ValueError):
    """The file has failed its own check: it is no zip archive, or a checksum is wrong."""


class SavedModel(NamedTuple):
    """What is read of a model's file.

    Attributes:
        weights: None if the live model cannot act with them.
        timestep: When it was saved, in the timesteps of the whole run.
        training_return: The mean return of the training episodes before that, if those chose it.
    """

    weights: Weights | None
    timestep: int | None
    training_return: float


def save(model: Any, path: Path, training_return: float) -> None:
    """Write the model and its statistics, so that no kill leaves either with another's partner."""
    content, beside = io.BytesIO(), path.with_name(STATISTICS)
    model._gym_loop_return = training_return
    try:
        statistics = b"".join(map(pickle.dumps, normalizers_of(model)))
        with ExitStack() as stack:
            borrow(stack, model, policy=uncompiled(model))  # SB3 cannot load a compiled one's.
            model.save(content)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"cannot save the model as {path}: {error}") from error
    finally:
        del model._gym_loop_return
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(INSIDE, statistics)
    with (
        drafted(path, lambda file: file.write(content.getbuffer())) as new_model,
        drafted(beside, lambda file: file.write(statistics)) as new_statistics,
    ):
        try:
            if is_present(beside):
                move(beside, path.with_name(_RETIRED))
            move(new_model, path)
            if statistics:
                move(new_statistics, beside)
        finally:
            mend(path)


def mend(path: Path) -> None:
    """Bring back the copy of the statistics, if a `save` stopped between its renames."""
    beside, retired = path.with_name(STATISTICS), path.with_name(_RETIRED)
    statistics = statistics_in(path)
    if statistics is None and retired.exists():
        move(retired, beside)
    elif statistics and not is_present(beside):
        write_whole(beside, lambda file: file.write(statistics))
    retired.unlink(missing_ok=True)


def load(path: Path, model: BaseAlgorithm) -> SavedModel:
    """Read a saved model, for the live ``model`` to act as.

    Raises:
        Damaged: If the file fails its own check. No other failure shows that it is damaged.
    """
    content = io.BytesIO(path.read_bytes())
    try:
        archive = zipfile.ZipFile(content)
        members = {name: archive.read(name) for name in archive.namelist()}
    except Exception as error:  # In memory, only the bytes can be at fault.
        raise Damaged(error) from error
    beside = path.with_name(STATISTICS)
    if INSIDE not in members and is_present(beside):
        members[INSIDE] = beside.read_bytes()
    try:
        attributes = json.loads(members["data"])
        timestep = _clock.timestep_in(attributes)
        training_return = float(attributes.get("_gym_loop_return", math.nan))
    except (KeyError, TypeError, ValueError):
        return SavedModel(None, None, math.nan)
    return SavedModel(_weights_in(members, model), timestep, training_return)


def _weights_in(members: dict[str, bytes], model: BaseAlgorithm) -> Weights | None:
    """The weights in a saved model's members; None if the live ``model`` cannot act with them."""
    try:
        network = torch.load(io.BytesIO(members["policy.pth"]), "cpu", weights_only=True)
        statistics = observation_statistics(unpickle_all(members.get(INSIDE, b"")))
    except Exception:  # Another library or version wrote them, and unpickling may raise anything.
        return None
    return Weights.fitted_to(model, network, statistics)
