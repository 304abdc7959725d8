"""Policies that read observations: functions and models, and a cache of their answers."""

import copy
import inspect
import pickle
from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gym_loop._base.checks import Array
from gym_loop._policies.base import Batch, Policy, Probabilities, Setting
from gym_loop._policies.tables import thresholds
from gym_loop._steps.cache import StateCache
from gym_loop._steps.states import State, to_state


class Observing(Policy):
    """A policy that reads observations, which must be scaled as those that it was made for."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if setting.view and any(x.is_blank for x in setting.view.observation_wrappers):
            raise ValueError(
                "env's NormalizeObservation has seen nothing, and learns nothing during a run, so "
                "the policy would get unscaled observations: give it the obs_rms that the policy "
                "was trained with, or leave it out"
            )


class FunctionPolicy(Observing):
    """A user's function from an observation to an action."""

    def __init__(self, function: Callable[[Any], Any], setting: Setting) -> None:
        super().__init__(setting)
        self._function = function

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return self.setting.clean_action(self._function(observation))


class PredictPolicy(Observing):
    """Calls ``predict`` at every step, with its hidden state and the action masks.

    Args:
        model: Anything with ``predict``.
        setting: Its environment.
        prepare: Turns an observation into what the model takes.
        noise: A context for each call that sets the model's noise, if it has any.
    """

    def __init__(
        self,
        model: Any,
        setting: Setting,
        prepare: Callable[[Any], Any] | None = None,
        noise: Any = None,
    ) -> None:
        super().__init__(setting)
        for name in ("observation_space", "action_space"):
            trained, given = getattr(model, name, None), getattr(setting, name)
            if isinstance(trained, spaces.Space) and not fits(trained, given):
                raise ValueError(
                    f"the policy was made for the {name} {trained}, but env has {given}"
                )
        self.model, self.prepare, self._noise = model, prepare, noise
        self.has_memory = noise is not None and noise.period > 1
        parameters = inspect.signature(model.predict).parameters
        self.wants_masks = takes_masks(model)
        self._options = set(parameters)
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            self._options |= {"state", "episode_start", "deterministic"}
        self._memory: Any = None

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return self.setting.clean_action(self._predict(observation, mask, [fresh]))

    def act_all(self, batch: Batch) -> list[Any]:
        actions = self._predict(batch.stacked, batch.masks, batch.fresh)
        if np.shape(actions)[:1] != (len(batch.fresh),):
            raise ValueError(
                f"predict must give an action for each of {len(batch.fresh)} environments, got "
                f"{actions!r}"
            )
        return list(actions)

    def _predict(self, observation: Any, mask: ArrayLike | None, fresh: Any) -> Any:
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


def takes_masks(model: Any) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def fits(trained: Any, given: object) -> bool:
    """Whether a model can tell the spaces apart by size. SB3 transposes images by itself."""
    if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box):
        return sorted(trained.shape) == sorted(given.shape)
    if isinstance(trained, spaces.Dict) and isinstance(given, spaces.Dict):
        return trained.keys() == given.keys() and all(fits(trained[k], given[k]) for k in given)
    return bool(trained == given)


_BUDGET = 2**24  # In bytes of pickled entries; they take a few times that in memory.
_OVERHEAD = 100

# From an observation and a mask, the probabilities of each independent part of the action.
Distribution = Callable[[Any, Any], list[Array]]


class Cache(Policy):
    """Remembers a deterministic policy's action for each observation and mask.

    Once it is full, new observations are put to the policy every time.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.setting)
        self.wants_masks = policy.wants_masks
        self._policy = policy
        self._answers: dict[Any, Any] = {}
        self._room, self._states = _BUDGET, StateCache()

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        key = self._key_of(observation, mask)
        answer = self._answers.get(key)
        if answer is None:
            answer = self._ask(observation, state, mask, fresh)
            self._remember(key, answer)
        return answer if type(answer) is int else self._action(answer)

    def act_all(self, batch: Batch) -> list[Any]:
        if not (isinstance(self._policy, PredictPolicy) and self.setting.deterministic):
            return super().act_all(batch)
        if self.has_memory:
            return self._policy.act_all(batch)
        masks = [None] * len(batch.states) if batch.masks is None else batch.masks
        keys = list(map(self._key_of, batch.observations, masks))
        if all(key in self._answers for key in keys):
            return [self._action(self._answers[key]) for key in keys]
        # A network answers for the whole batch in about the time that it takes for one observation.
        actions = list(map(self.setting.clean_action, self._policy.act_all(batch)))
        for key, action in zip(keys, actions, strict=True):
            self._remember(key, action)
        return actions

    def _remember(self, key: Any, answer: Any) -> None:
        self.has_memory = self._policy.has_memory
        if self._room <= 0 or self.has_memory or key in self._answers:
            return
        self._room -= _OVERHEAD
        if type(key) is int and type(answer) is int:
            self._answers[key] = self.known[key] = answer
        else:
            self._answers[key] = copy.deepcopy(answer)
            self._room -= len(pickle.dumps((key, answer)))

    def _ask(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return self._policy.act(observation, state, mask, fresh)

    def _action(self, answer: Any) -> Any:
        """A copy, since an environment may change its action in place."""
        return answer if type(answer) is int else copy.deepcopy(answer)

    def _key_of(self, observation: Any, mask: ArrayLike | None) -> Any:
        key = observation if type(observation) is int else self._states.find(observation)
        if key is None:
            key = to_state(observation)
        return key if mask is None else (key, np.asarray(mask, dtype=bool).tobytes())


class DistributionCache(Cache):
    """Remembers distributions over actions, and draws from them."""

    def __init__(self, policy: Policy, distribution: Distribution) -> None:
        super().__init__(policy)
        self._distribution = distribution
        self._draw = self.setting.rng.random
        self._one_number = self.setting.actions is not None

    def probabilities(
        self, observation: Any, state: State | None, mask: ArrayLike | None
    ) -> Probabilities | None:
        if not self._one_number:
            return None
        (row,) = self._distribution(observation, mask)
        return dict(enumerate((row / float(row.sum())).tolist()))

    def _ask(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return [thresholds(part) for part in self._distribution(observation, mask)]

    def _action(self, answer: Any) -> Any:
        if self._one_number:
            return bisect_right(answer[0], self._draw())
        space = self.setting.action_space
        parts = [bisect_right(part, self._draw()) for part in answer]
        return np.array(parts, dtype=space.dtype).reshape(space.shape)
