"""``best_model.zip``: SB3's own file, with the model's ``VecNormalize`` statistics inside it too.

So one rename changes both. The copy beside it, for ``VecNormalize.load``, is out of the way during
that rename: a kill can leave it missing until the run resumes, but never with another model.
"""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import load_from_zip_file

from gym_loop._base.files import drafted, write_whole
from gym_loop._policies.sb3 import frozen, normalizers_of
from gym_loop._saved.statistics import INSIDE, statistics_in, unpickle_all
from gym_loop.sb3 import _clock

MODEL, STATISTICS = "best_model.zip", "best_model_vecnormalize.pkl"
_RETIRED = ".best_model_vecnormalize.old"


def save(model: Any, path: Path) -> None:
    content, beside = io.BytesIO(), path.with_name(STATISTICS)
    try:
        statistics = b"".join(map(pickle.dumps, normalizers_of(model)))
        model.save(content)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"cannot save the model as {path}: {error}") from error
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(INSIDE, statistics)
    with (
        drafted(path, lambda file: file.write(content.getbuffer())) as new_model,
        drafted(beside, lambda file: file.write(statistics)) as new_statistics,
    ):
        try:
            if beside.exists():
                os.replace(beside, path.with_name(_RETIRED))
            os.replace(new_model, path)
            if statistics:
                os.replace(new_statistics, beside)
        finally:
            mend(path)


def mend(path: Path) -> None:
    """Bring back the copy of the statistics, if a `save` stopped between its renames."""
    beside, retired = path.with_name(STATISTICS), path.with_name(_RETIRED)
    statistics = statistics_in(path)
    if statistics is None and retired.exists():
        os.replace(retired, beside)
    elif statistics and not beside.exists():
        write_whole(beside, lambda file: file.write(statistics))
    retired.unlink(missing_ok=True)


def load(path: Path, like: Any) -> tuple[Any, int]:
    """A `frozen` model with the saved weights and statistics, and when it was saved."""
    statistics, beside = statistics_in(path), path.with_name(STATISTICS)
    if statistics is None:
        statistics = beside.read_bytes() if beside.exists() else b""
    model = frozen(like, unpickle_all(statistics))
    model.policy.load_state_dict(load_from_zip_file(path, False, device=like.device)[1]["policy"])
    with zipfile.ZipFile(path) as archive:
        attributes = json.loads(archive.read("data"))
    model._gym_loop_return = attributes.get("_gym_loop_return", "nan")
    return model, _clock.timestep_in(attributes)
