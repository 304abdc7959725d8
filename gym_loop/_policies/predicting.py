"""Policies that have SB3's ``predict``."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._policies.base import Batch, Policy, Setting


class PredictPolicy(Policy):
    """Calls ``predict`` at every step, with its hidden state and the action masks.

    Args:
        model: Anything with ``predict``.
        setting: Its environment.
        prepare: Turns an observation into what the model takes.
        noise: A context for each call that sets the model's noise, if it has any.
    """

    def __init__(
        self, model: Any, setting: Setting, prepare: Callable[[Any], Any] | None, noise: Any
    ) -> None:
        super().__init__(setting)
        for name in ("observation_space", "action_space"):
            trained, given = getattr(model, name, None), getattr(setting, name)
            if isinstance(trained, spaces.Space) and not _fits(trained, given):
                raise ValueError(
                    f"the policy was made for the {name} {trained}, but env has {given}"
                )
        self.model, self.prepare, self._noise = model, prepare, noise
        self.has_memory = noise is not None and noise.period > 1
        parameters = inspect.signature(model.predict).parameters
        self.wants_masks = self.needs_masks = "action_masks" in parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._options = {*parameters, *["state", "episode_start", "deterministic"] * takes_any}
        self._memory: Any = None

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return self.setting.clean_action(self._predict(observation, mask, [fresh]))

    def act_all(self, batch: Batch) -> list[Any]:
        actions = self._predict(batch.stacked, batch.masks, batch.fresh)
        if np.shape(actions)[:1] != (len(batch.fresh),):
            raise ValueError(
                f"predict must give an action for each of {len(batch.fresh)} environments, got "
                f"{actions!r}"
            )
        return list(actions)

    def _predict(self, observation: Any, mask: Any, fresh: Any) -> Any:
        options = {
            "state": self._memory,
            "episode_start": np.array(fresh),
            "deterministic": self.setting.deterministic,
            "action_masks": mask,
        }
        with self._noise(fresh) if self._noise else nullcontext():
            answer = self.model.predict(
                self.prepare(observation) if self.prepare else observation,
                **{name: option for name, option in options.items() if name in self._options},
            )
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise TypeError(f"predict must return (action, hidden state), got {answer!r}")
        action, self._memory = answer
        self.has_memory |= self._memory is not None
        return action


def _fits(trained: Any, given: Any) -> bool:
    """Whether a model can tell the spaces apart by size. SB3 transposes images by itself."""
    if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box):
        return sorted(trained.shape) == sorted(given.shape)
    if isinstance(trained, spaces.Dict) and isinstance(given, spaces.Dict):
        return trained.keys() == given.keys() and all(_fits(trained[k], given[k]) for k in given)
    return bool(trained == given)
