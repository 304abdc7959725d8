"""Asks a policy once per observation."""

import copy
import pickle
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.states import to_state
from gym_loop._policies.base import Batch, Policy
from gym_loop._policies.plain import thresholds

_BUDGET = 2**24  # In bytes of pickled entries; they take a few times that in memory.
_OVERHEAD = 100

# From an observation and a mask, the probabilities of each independent part of the action.
Distribution = Callable[[Any, Any], list[Array]]


class Cache(Policy):
    """Remembers actions. Once it is full, new observations are put to the policy every time."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.setting)
        self.wants_masks = self.needs_masks = policy.wants_masks
        self._policy = policy
        self._answers: dict[Any, Any] = {}
        self._room = _BUDGET

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        key: Any = observation if type(observation) is int else to_state(observation)
        if mask is not None:
            key = key, np.asarray(mask, dtype=bool).tobytes()
        answer = self._answers.get(key)
        if answer is None:
            answer = self._ask(observation, state, mask, fresh)
            self.has_memory = self._policy.has_memory
            if self._room > 0 and not self.has_memory:
                self._answers[key] = answer = copy.deepcopy(answer)
                self._room -= len(pickle.dumps((key, answer))) + _OVERHEAD
                if type(key) is int and type(answer) is int:
                    self.known[key] = answer
        return answer if type(answer) is int else self._action(answer)

    def act_all(self, batch: Batch) -> list[Any]:
        if not self._answers and self._room > 0 and not self.has_memory:
            # A hidden state is kept for all environments together, so find out with them all.
            actions = self._policy.act_all(batch)
            self.has_memory = self._policy.has_memory
            if self.has_memory:
                return actions
        if self.has_memory or (self._room <= 0 and self.setting.deterministic):
            return self._policy.act_all(batch)
        return super().act_all(batch)

    def _ask(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return self._policy.act(observation, state, mask, fresh)

    def _action(self, answer: Any) -> Any:
        return copy.deepcopy(answer)  # An environment may change its action in place.


class DistributionCache(Cache):
    """Remembers distributions over actions, and draws from them."""

    def __init__(self, policy: Policy, distribution: Distribution) -> None:
        super().__init__(policy)
        self._distribution = distribution
        self._draw = self.setting.rng.random
        self._one_number = self.setting.actions is not None

    def probabilities(self, state: int, mask: Any) -> Array:
        (chances,) = self._distribution(state, mask)
        return chances / float(chances.sum())

    def _ask(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        return [thresholds(part) for part in self._distribution(observation, mask)]

    def _action(self, answer: Any) -> Any:
        if self._one_number:
            return bisect_right(answer[0], self._draw())
        space = self.setting.action_space
        parts = [bisect_right(part, self._draw()) for part in answer]
        return np.array(parts, dtype=space.dtype).reshape(space.shape)
