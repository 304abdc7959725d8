"""Values a model's greedy policy from its training steps."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_loop._base.notes import START_VALUE, Note, doubting
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.actions import action_values
from gym_loop._offline.experience import Experience
from gym_loop._offline.model import Model
from gym_loop._offline.valuation import Valuation
from gym_loop._policies.base import PolicyTable, observation_of
from gym_loop._policies.sb3 import (
    inference,
    is_recurrent,
    observation_normalizer,
    why_not_by_state,
)
from gym_loop._recording.envs import batch, is_discrete
from gym_loop._steps.states import START, State, short_name, to_state
from gym_loop._steps.steps import Origin, Steps

_STATES_PER_PASS = 256
_MOST_STATES = 200_000


def greedy_obstacle(model: Any) -> str:
    """Why a model's greedy policy cannot be valued from its steps, if that is plain already."""
    if not is_discrete(model.action_space) or isinstance(model.action_space, spaces.Box):
        return f"its actions are not discrete, but in {model.action_space}"
    if is_recurrent(model):
        return f"{type(model).__name__} has memory"
    return why_not_by_state(model) or ""


class Look(NamedTuple):
    """The greedy policy of one moment, where nothing puts its start value in doubt."""

    actions: dict[State, State]
    valuation: Valuation


class Greedy:
    """The greedy policy of one model.

    Attributes:
        observations, masks: By state, what the network must be asked with.
        obstacle: Why it cannot be valued at all, once that has shown.
        stopped: Whether it has no more looks to give.
        lacks: Why the latest look gave no value, unless a warning has said so.
    """

    def __init__(self, model: Any, gamma: float, keeps_best: bool) -> None:
        self._model, self.gamma, self._keeps_best = model, gamma, keeps_best
        self.experience = Experience(gamma)
        self.observations: dict[State, State] = {}
        self.masks: dict[State, bytes] = {}
        self._warned: set[str] = set()
        self.obstacle, self.stopped, self.lacks = "", False, ""

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        if not self.obstacle:
            self.experience.add(rollout, env, steps)

    def see_observations(self, states: Sequence[Any], observations: Sequence[Any]) -> None:
        """Under a ``state_fn``: the network must be asked with what each state stands for."""
        for state, observation in zip(states, map(to_state, observations), strict=True):
            if (
                state is not None
                and self.observations.setdefault(state, observation) != observation
            ):
                self.obstacle = (
                    f"state_fn hides what the policy sees: the state {short_name(state)} stands "
                    "for several observations"
                )

    def see_masks(self, states: Sequence[Any], masks: Any) -> None:
        for state, mask in zip(states, map(bytes, np.asarray(masks, dtype=bool)), strict=True):
            if state is not None and self.masks.setdefault(state, mask) != mask:
                self.obstacle = f"the state {short_name(state)} has more than one action mask"

    def stop(self, reason: str) -> None:
        self.stopped = True
        kept = " The best model stays as it is." if self._keeps_best else ""
        warnings.warn(
            f"state_value/greedy is no longer logged. {reason}{kept} StateValueEvalCallback can "
            "measure the greedy policy instead.",
            stacklevel=2,
        )

    def look(self, known_notes: list[Note]) -> Look | None:
        model, self.lacks = self.experience.model(), ""
        if self.experience.n_states > _MOST_STATES:
            self.obstacle = f"it has met more than {_MOST_STATES:,} states"
        if not model.n_steps or self.obstacle:
            return None
        actions = self.actions(self._model, model.left_states(), model.origin)
        value = value_of(model, actions, self.gamma)
        for note in doubting([*known_notes, *value.doubts()], START_VALUE):
            if note.code != "heavy_tails":  # That alone may pass, as more steps come.
                self.stop(note)
            elif note.code not in self._warned:
                self._warned.add(note.code)
                warnings.warn(f"state_value/greedy is left out for now. {note}", stacklevel=2)
            return None
        if value.summary.is_short or not value.summary.known[START]:
            self.lacks = " ".join(value.notes())
            return None
        return Look(actions, value)

    def action_values(self, known_notes: list[Note]) -> ActionValues:
        model = self.experience.model()
        actions = self.actions(self._model, model.left_states(), model.origin)
        model = replace(model, notes=(*known_notes, *model.notes))
        return action_values(value_of(model, actions, self.gamma), self._model, fitted=True)

    def actions(self, agent: Any, states: list[State], origin: Origin) -> dict[State, State]:
        """What the model, or a `frozen` copy of it, does in each state."""
        space, normalize, actions = origin.observation_space, observation_normalizer(agent), []
        for first in range(0, len(states), _STATES_PER_PASS):
            some = states[first : first + _STATES_PER_PASS]
            shown = batch(space, [observation_of(space, self.observations.get(x, x)) for x in some])
            shown = normalize(shown) if normalize else shown
            options = {}
            if all(state in self.masks for state in some):
                masks = [np.frombuffer(self.masks[state], bool) for state in some]
                options["action_masks"] = np.array(masks)
            with inference(agent.policy):
                actions += agent.predict(shown, deterministic=True, **options)[0].tolist()
        return dict(zip(states, map(to_state, actions), strict=True))


def value_of(model: Model, actions: Mapping[State, State], gamma: float) -> Valuation:
    table = PolicyTable({state: {action: 1.0} for state, action in actions.items()}, {})
    return Valuation(model, table, gamma)
