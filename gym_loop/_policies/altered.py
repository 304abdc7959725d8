"""Policies made from another: what they share, and the one that explores."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._policies.base import Batch, Policy
from gym_loop._steps.states import State, short_name, to_state

_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Altered(Policy):
    """Asks another policy at every step, so that its memory goes on, and may then act otherwise."""

    def __init__(self, inner: Policy) -> None:
        super().__init__(inner.setting)
        self.inner, self.notes, self.wants_masks = inner, inner.notes, inner.wants_masks

    def alter(
        self, action: Any, observation: Any, state: State | None, mask: ArrayLike | None, env: int
    ) -> Any:
        raise NotImplementedError

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        inner = self.inner
        if type(observation) is not int or (action := inner.known.get(observation)) is None:
            action = inner.act(observation, state, mask if inner.wants_masks else None, fresh)
            self.has_memory = inner.has_memory
        return self.alter(action, observation, state, mask, 0)

    def act_all(self, batch: Batch) -> list[Any]:
        actions = self.inner.act_all(
            batch if self.inner.wants_masks else batch._replace(masks=None)
        )
        self.has_memory = self.inner.has_memory
        masks = [None] * len(actions) if batch.masks is None else batch.masks
        shown = zip(actions, batch.observations, batch.states, masks, strict=True)
        return [
            None if state is None else self.alter(action, observation, state, mask, env)
            for env, (action, observation, state, mask) in enumerate(shown)
        ]


class Exploring(Altered):
    """ε-greedy: takes a random allowed action with the probability ``explore``.

    Attributes:
        overruled: By environment, for each step since this was last emptied: what the policy chose
            if a random action was taken instead, else None.
    """

    def __init__(self, inner: Policy, explore: float) -> None:
        super().__init__(inner)
        if not isinstance(space := self.setting.action_space, _DISCRETE):
            raise ValueError(f"action values need discrete actions, got the action space {space}")
        self.wants_masks, self._explore = True, explore
        self.overruled: defaultdict[int, list[Any]] = defaultdict(list)
        self._masks: dict[Any, bytes] = {}
        self._draw = self.setting.rng.random
        self._space = copy.deepcopy(space)
        self._space.seed(self.setting.rng.getrandbits(31))

    def alter(self, action: Any, observation: Any, state: Any, mask: Any, env: int) -> Any:
        explores = self._draw() < self._explore
        self.overruled[env].append(to_state(action) if explores else None)
        if not explores:
            return action
        if mask is not None:
            self._watch_mask(state, np.asarray(mask, dtype=bool).tobytes())
        if actions := self.setting.actions:
            allowed = actions if mask is None else np.flatnonzero(mask) + actions.start
            return int(allowed[int(self._draw() * len(allowed))]) if len(allowed) else action
        return self._space.sample() if mask is None else self._by_parts(mask)

    def _watch_mask(self, state: State | None, mask: bytes) -> None:
        """Notice, once, that a state has had more than one action mask."""
        if self._masks.setdefault(state, mask) != mask and not self.masks_vary:
            self.masks_vary = True
            text = (
                f"The state {short_name(state)} has more than one action mask, so a better action "
                "is not always allowed there, and gains are unknown. Add what decides the mask "
                "to the state."
            )
            self.notes = (*self.notes, Note("masks_vary", text))

    def _by_parts(self, mask: Array) -> Array:
        """A random action of several parts, each of which its own mask allows."""
        space: Any = self._space
        parts = [np.flatnonzero(allowed) for allowed in masks_of_parts(mask, space)]
        picks = np.reshape([part[int(self._draw() * len(part))] for part in parts], space.shape)
        action: Array = (picks + getattr(space, "start", 0)).astype(space.dtype)
        return action


def masks_of_parts(mask: Any, space: Any) -> list[Array]:
    """The mask of each part of an action. sb3-contrib lays them end to end."""
    if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return [np.ravel(mask)]
    sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
    return np.split(np.ravel(mask), np.cumsum(sizes)[:-1])
