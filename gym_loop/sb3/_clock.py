"""Which run a model belongs to, and how many timesteps that has taken over all calls of ``learn``.

Both are plain attributes of the model, so SB3's ``save`` and ``load`` carry them along, and the
file opens without gym_loop.
"""

import hashlib
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

_stepped: weakref.WeakSet[Any] = weakref.WeakSet()


def start(model: Any) -> str:
    """Return the name of the model's run. Its clock goes on, even if SB3 counts from 0 again."""
    if not hasattr(model, "_gym_loop_run"):
        model._gym_loop_run = _new_name(model)
        model._gym_loop_offset = model._gym_loop_last_step = 0
    advance(model, model._gym_loop_last_step)
    return str(model._gym_loop_run)


def advance(model: Any, timestep: int) -> None:
    """Move the run's clock forward to ``timestep``, unless it is there already."""
    model._gym_loop_offset += max(timestep - now(model), 0)


def tick(model: Any) -> None:
    """Note a step: by the time that callbacks hear of a reset, SB3 has forgotten its count."""
    if (timestep := now(model)) != model._gym_loop_last_step:
        model._gym_loop_last_step = timestep
        _stepped.add(model)


def now(model: Any) -> int:
    """The timesteps of the whole run so far."""
    return int(model._gym_loop_offset + model.num_timesteps)


def timestep_in(attributes: Mapping[str, Any]) -> int:
    return int(attributes.get("_gym_loop_offset", 0) + attributes["num_timesteps"])


def has_trained(model: BaseAlgorithm) -> bool:
    return bool(model.num_timesteps or model._n_updates)


def is_fresh_from_file(model: Any) -> bool:
    """Whether a model was saved in a run, and has taken no step since it was loaded."""
    return model not in _stepped and model._gym_loop_last_step == now(model)


def _new_name(model: BaseAlgorithm) -> str:
    """A name for a run. A checkpoint from elsewhere gets the same one whenever it is loaded."""
    weights = [x.detach().cpu().double().numpy().tobytes() for x in model.policy.parameters()]
    if not (weights and has_trained(model)):  # SBX keeps its weights outside torch.
        return uuid.uuid4().hex
    return hashlib.blake2b(b"".join(weights), digest_size=16).hexdigest()
