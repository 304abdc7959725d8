"""Policies made from another: one that explores, and one with its mistakes corrected."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._checks import Array
from gym_loop._core.states import StateFn, to_state
from gym_loop._policies.base import Batch, Policy

_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Altered(Policy):
    """Asks another policy at every step, so that its memory goes on, and may then act otherwise."""

    def __init__(self, inner: Policy) -> None:
        super().__init__(inner.setting)
        self.inner, self.notes = inner, inner.notes
        self.wants_masks, self.needs_masks = inner.wants_masks, inner.needs_masks

    def alter(self, action: Any, observation: Any, state: Any, mask: Any) -> Any:
        raise NotImplementedError

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        inner = self.inner
        if type(observation) is not int or (action := inner.known.get(observation)) is None:
            action = inner.act(observation, state, mask if inner.wants_masks else None, fresh)
            self.has_memory = inner.has_memory
        return self.alter(action, observation, state, mask)

    def act_all(self, batch: Batch) -> list[Any]:
        actions = self.inner.act_all(
            batch if self.inner.wants_masks else batch._replace(masks=None)
        )
        self.has_memory = self.inner.has_memory
        masks = [None] * len(actions) if batch.masks is None else batch.masks
        asked = zip(actions, batch.observations, batch.states, masks, strict=True)
        return [None if one[2] is None else self.alter(*one) for one in asked]


class Exploring(Altered):
    """Takes a random allowed action with the chance ``explore``.

    Attributes:
        detours: By state and action, how much more often the policy chose it than it was taken.
    """

    def __init__(self, inner: Policy, explore: float) -> None:
        super().__init__(inner)
        if not isinstance(space := self.setting.action_space, _DISCRETE):
            raise ValueError(f"action values need discrete actions, got the action space {space}")
        self.wants_masks, self._explore = True, explore
        self.detours: Counter[tuple[Any, Any]] = Counter()
        self._draw = self.setting.rng.random
        self._space = copy.deepcopy(space)
        self._space.seed(self.setting.rng.getrandbits(31))

    def alter(self, action: Any, observation: Any, state: Any, mask: Any) -> Any:
        if self._draw() >= self._explore:
            return action
        if actions := self.setting.actions:
            allowed = actions if mask is None else np.flatnonzero(mask) + actions.start
            taken = int(allowed[int(self._draw() * len(allowed))]) if len(allowed) else action
        else:
            taken = self._space.sample() if mask is None else self._by_parts(np.ravel(mask))
        self.detours[state, to_state(action)] += 1
        self.detours[state, to_state(taken)] -= 1
        return taken

    def _by_parts(self, mask: Array) -> Array:
        """sb3-contrib lays the masks of an action's parts end to end."""
        space: Any = self._space
        sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
        parts = [np.flatnonzero(own) for own in np.split(mask, np.cumsum(sizes)[:-1])]
        picks = np.reshape([part[int(self._draw() * len(part))] for part in parts], space.shape)
        action: Array = (picks + getattr(space, "start", 0)).astype(space.dtype)
        return action


@dataclass(frozen=True, eq=False)
class ImprovedPolicy:
    """A policy with some of its actions replaced, for `evaluate`, `compare` and `exact_values`.

    Attributes:
        policy: The policy as it was given.
        corrections: The action to take instead, by state.
        state_fn: What made those states, if anything did.
    """

    policy: Any
    corrections: Mapping[Any, Any]
    state_fn: StateFn | None = None


class Corrected(Altered):
    def __init__(self, inner: Policy, improved: ImprovedPolicy) -> None:
        super().__init__(inner)
        space = self.setting.action_space
        self._state_fn = None if self.setting.own_states else improved.state_fn
        self.uses_states = inner.uses_states or self._state_fn is None
        self._corrections = {
            to_state(state): np.array(action, space.dtype)
            if isinstance(space, _DISCRETE[1:])
            else self.setting.clean_action(action)
            for state, action in improved.corrections.items()
        }

    def alter(self, action: Any, observation: Any, state: Any, mask: Any) -> Any:
        state = to_state(self._state_fn(observation)) if self._state_fn else state
        return copy.copy(self._corrections.get(state, action))

    def probabilities(self, state: int, mask: Any) -> Array:
        if (action := self.alter(None, state, state, mask)) is None:
            return self.inner.probabilities(state, mask)
        return np.array([float(x == action) for x in self.setting.actions or ()])
