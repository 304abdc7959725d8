"""The interface of a policy, and what it is told of its environment."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_loop._checks import Array, as_number

_QUESTIONS = 5000  # Over all states, to find out whether a policy is random.


@dataclass(frozen=True)
class Setting:
    """Where and how a policy is to act.

    Attributes:
        own_states: Whether a ``state_fn`` makes the states.
        normalized: Whether the environment normalises its observations.
        repeats: Whether answers may be used again, unless ``cache`` says otherwise.
    """

    observation_space: Any
    action_space: Any
    deterministic: bool = True
    cache: bool | None = None
    own_states: bool = False
    normalized: bool = False
    repeats: bool = True
    rng: random.Random = field(default_factory=random.Random)

    @cached_property
    def actions(self) -> range | None:
        """The actions of a Discrete space."""
        space = self.action_space
        is_discrete = isinstance(space, spaces.Discrete)
        return range(int(space.start), int(space.start) + int(space.n)) if is_discrete else None

    def clean_action(self, action: Any) -> Any:
        """An int for a Discrete space, since the toy-text environments take no arrays."""
        if self.actions is None or (type(action) is int and action in self.actions):
            return action
        number = as_number("the policy's action", action)
        if not (number.is_integer() and int(number) in self.actions):
            raise ValueError(f"the policy's action must be in {self.action_space}, got {action!r}")
        return int(number)


class Batch(NamedTuple):
    """What the sub-environments of a vector environment show, each as a sequence over them."""

    stacked: Any  # The observations as the environment returned them.
    observations: Sequence[Any]
    states: Sequence[Any]  # None where the episode is over, and the action will be ignored.
    masks: Any
    fresh: Sequence[bool]


class Policy:
    """Chooses actions.

    Attributes:
        wants_masks: Whether it takes action masks.
        needs_masks: Whether it is another policy without them.
        uses_states: Whether it goes by states, and not by observations.
        has_memory: Whether it has been seen to carry a hidden state.
        known: For some int observations, the one action that `act` would give without a mask.
        notes: What a reader of its values must know.
    """

    wants_masks = needs_masks = has_memory = uses_states = False
    notes: tuple[str, ...] = ()

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.known: dict[int, int] = {}

    def act(self, observation: Any, state: Any, mask: Any, fresh: bool) -> Any:
        """The action for one observation, which is the first of an episode if ``fresh``."""
        raise NotImplementedError

    def act_all(self, batch: Batch) -> list[Any]:
        masks = [None] * len(batch.states) if batch.masks is None else batch.masks
        asked = zip(batch.observations, batch.states, masks, batch.fresh, strict=True)
        return [None if one[1] is None else self.act(*one) for one in asked]

    def probabilities(self, state: int, mask: Any) -> Array:
        """The chance of each action, where both spaces are Discrete."""
        space = self.setting.action_space
        times = max(_QUESTIONS // int(self.setting.observation_space.n), 10)
        actions = {self.act(state, state, mask, True) for _ in range(times)}
        if self.has_memory:
            raise ValueError("a policy with memory has no exact state values")
        if len(actions) > 1:
            raise ValueError(
                f"the policy gave the actions {sorted(actions)} in state {state}: for exact "
                "values, pass a random policy as an (S, A) array of probabilities"
            )
        chances: Array = (np.arange(space.n) + space.start == actions.pop()).astype(float)
        return chances
