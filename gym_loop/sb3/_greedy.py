"""Values a model's greedy policy from its training steps, and keeps the best one."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.notes import START_VALUE, Note, doubting
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.actions import action_values
from gym_loop._offline.experience import Experience
from gym_loop._offline.model import Model
from gym_loop._offline.valuation import Valuation
from gym_loop._policies.base import PolicyTable, observation_of
from gym_loop._policies.sb3 import inference, is_recurrent, normalizers_of, save_model
from gym_loop._recording.envs import batch, is_discrete
from gym_loop._recording.sb3 import normalize_raw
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
    scalers = [normalizer for normalizer in normalizers_of(model) if normalizer.norm_obs]
    if scalers and scalers[0].observation_space != model.observation_space:
        return "a wrapper outside VecNormalize changes the observations"
    return ""


@dataclass(frozen=True)
class _Incumbent:
    """The saved model: its actions in the states known so far, and what gives those of others."""

    actions: dict[State, State]
    weights: dict[str, Any]
    normalizers: list[Any]


class Greedy:
    """The greedy policy of one model.

    Attributes:
        obstacle: Why it cannot be valued at all, once that has shown.
        stopped: Whether it has no more looks to give.
        lacks: Why the latest look gave no value, unless a warning has said so.
    """

    def __init__(self, model: Any, gamma: float, save_path: Any) -> None:
        self._model, self._gamma, self._save_path = model, gamma, save_path
        self.experience = Experience(gamma)
        self._observations: dict[State, State] = {}
        self._masks: dict[State, bytes] = {}
        self._incumbent: _Incumbent | None = None
        self._warned: set[str] = set()
        self.obstacle, self.stopped, self.lacks = "", False, ""
        self.best_value, self.best_timestep = -math.inf, None

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        if not self.obstacle:
            self.experience.add(rollout, env, steps)

    def see_observations(self, states: Sequence[Any], observations: Sequence[Any]) -> None:
        """Under a ``state_fn``: the network must be asked with what each state stands for."""
        for state, observation in zip(states, map(to_state, observations), strict=True):
            if (
                state is not None
                and self._observations.setdefault(state, observation) != observation
            ):
                self.obstacle = (
                    f"state_fn hides what the policy sees: the state {short_name(state)} stands "
                    "for several observations"
                )

    def see_masks(self, states: Sequence[Any], masks: Any) -> None:
        for state, mask in zip(states, map(bytes, np.asarray(masks, dtype=bool)), strict=True):
            if state is not None and self._masks.setdefault(state, mask) != mask:
                self.obstacle = f"the state {short_name(state)} has more than one action mask"

    def stop(self, reason: str) -> None:
        self.stopped = True
        kept = " The best model stays as it is." if self._save_path else ""
        warnings.warn(
            f"state_value/greedy is no longer logged. {reason}{kept} StateValueEvalCallback can "
            "measure the greedy policy instead.",
            stacklevel=2,
        )

    def look(self, known_notes: list[Note]) -> Estimate:
        """The start value, if nothing puts it in doubt. The best model is kept on the way."""
        model, self.lacks = self.experience.model(), ""
        if self.experience.n_states > _MOST_STATES:
            self.obstacle = f"it has met more than {_MOST_STATES:,} states"
        if not model.n_steps or self.obstacle:
            return NO_ESTIMATE
        actions = self._actions(model.left_states(), model.origin, normalizers_of(self._model))
        value = value_of(model, actions, self._gamma)
        notes = [*known_notes, *value.doubts()]
        for note in doubting(notes, START_VALUE):
            if note.code != "heavy_tails":  # That alone may pass, as more steps come.
                self.stop(note)
            elif note.code not in self._warned:
                self._warned.add(note.code)
                warnings.warn(f"state_value/greedy is left out for now. {note}", stacklevel=2)
            return NO_ESTIMATE
        if value.summary.is_short or not value.summary.known[START]:
            self.lacks = " ".join(value.notes())
            return NO_ESTIMATE
        if self._save_path is not None:
            self._keep_best(model, actions, value.start())
        return value.start(fitted=True)

    def action_values(self, known_notes: list[Note]) -> ActionValues:
        model = self.experience.model()
        actions = self._actions(model.left_states(), model.origin, normalizers_of(self._model))
        model = replace(model, notes=(*known_notes, *model.notes))
        return action_values(value_of(model, actions, self._gamma), self._model, fitted=True)

    def _keep_best(self, model: Model, actions: dict[State, State], present: Estimate) -> None:
        """The incumbent is valued afresh, so that its own luck wears off as steps come."""
        if incumbent := self._incumbent:
            if new := [state for state in actions if state not in incumbent.actions]:
                with self._weights(incumbent.weights):
                    incumbent.actions.update(
                        self._actions(new, model.origin, incumbent.normalizers)
                    )
            if incumbent.actions == actions:
                self.best_value = present.value
                return
            theirs = value_of(model, incumbent.actions, self._gamma).start()
            if rank(theirs) >= rank(present):
                self.best_value = theirs.value
                return
        weights = copy.deepcopy(self._model.policy.state_dict())
        self._incumbent = _Incumbent(actions, weights, copy.deepcopy(normalizers_of(self._model)))
        self.best_value, self.best_timestep = present.value, self._model.num_timesteps
        save_model(self._model, self._save_path)

    @contextmanager
    def _weights(self, weights: dict[str, Any]) -> Iterator[None]:
        network = self._model.policy
        own = copy.deepcopy(network.state_dict())
        network.load_state_dict(weights)
        try:
            yield
        finally:
            network.load_state_dict(own)

    def _actions(
        self, states: list[State], origin: Origin, normalizers: list[Any]
    ) -> dict[State, State]:
        space, actions = origin.observation_space, []
        for first in range(0, len(states), _STATES_PER_PASS):
            some = states[first : first + _STATES_PER_PASS]
            shown = batch(
                space, [observation_of(space, self._observations.get(x, x)) for x in some]
            )
            for normalizer in reversed(normalizers):
                if normalizer.norm_obs:
                    shown = normalize_raw(normalizer, shown)
            options = {}
            if all(state in self._masks for state in some):
                options["action_masks"] = np.array(
                    [np.frombuffer(self._masks[x], bool) for x in some]
                )
            with inference(self._model.policy):
                actions += self._model.predict(shown, deterministic=True, **options)[0].tolist()
        return dict(zip(states, map(to_state, actions), strict=True))


def value_of(model: Model, actions: Mapping[State, State], gamma: float) -> Valuation:
    table = PolicyTable({state: {action: 1.0} for state, action in actions.items()}, {})
    return Valuation(model, table, gamma)


def rank(estimate: Estimate) -> float:
    """Its lower bound; its value while nothing has varied; the least if it has neither."""
    return next((x for x in (estimate.low, estimate.value) if not math.isnan(x)), -math.inf)
