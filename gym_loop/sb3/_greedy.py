"""Values a model's greedy policy from its training steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.notes import START_VALUE, Note, doubting
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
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
from gym_loop._sources.progress import confidence_to_stop
from gym_loop._steps.states import State, short_name, to_state
from gym_loop._steps.steps import Origin, Steps
from gym_loop.sb3._scores import Score

_STATES_PER_PASS = 256
_MOST_STATES, _MOST_NUMBERS = 200_000, 50_000_000


def greedy_obstacle(model: Any) -> str:
    """Why a model's greedy policy cannot be valued from its steps, if that is plain already."""
    if not is_discrete(model.action_space) or isinstance(model.action_space, spaces.Box):
        return f"its actions are not discrete, but in {model.action_space}"
    if is_recurrent(model):
        return f"{type(model).__name__} has memory"
    return why_not_by_state(model) or ""


@dataclass
class StepsScore(Score):
    """From the training steps. Each figure is worked out when it is first asked for."""

    greedy: "Greedy"
    actions: dict[State, State]
    valuation: Valuation

    def __getitem__(self, name: str) -> Estimate:
        if name not in self.figures:
            self.figures[name] = self._estimate(name, 0.95, fitted=True)
        return self.figures[name]

    def merit(self, name: str) -> float:
        """Its lower bound; its value while nothing has varied."""
        estimate = self._estimate(name, 0.95, fitted=False)
        return estimate.value if math.isnan(estimate.low + estimate.value) else estimate.low

    def least_return(self, n_looks: int) -> float:
        return self._estimate("episode_return", confidence_to_stop(n_looks), fitted=True).low

    def of_rival(self, model: Any, latest: Score | None) -> Score:
        """It is valued afresh, so that its own luck wears off as steps come."""
        known = latest.actions if isinstance(latest, StepsScore) else {}
        steps = self.valuation.model
        new = [state for state in self.actions if state not in known]
        actions = known | self.greedy.actions(model, new, steps.origin)
        return self if actions == self.actions else self.greedy.score(steps, actions)

    def _estimate(self, name: str, confidence: float, fitted: bool) -> Estimate:
        if name == "value" and self.valuation.summary.is_short:
            return NO_ESTIMATE
        raised = self.greedy.experience.replays.raised(confidence)
        return self.valuation.estimate(name, raised, fitted)


class Greedy:
    """The greedy policy of one model.

    Attributes:
        observations, masks: By state, what the network must be asked with.
        obstacle: Why it cannot be valued at all, once that has shown.
        fault: What the checks have found that ends its looks, though its steps are still summed.
        lacks: Why the latest look gave no return.
    """

    def __init__(self, model: Any, gamma: float) -> None:
        self._model, self.gamma = model, gamma
        size = (
            spaces.flatdim(space) if isinstance(space := model.observation_space, spaces.Box) else 1
        )
        self._most_states = min(_MOST_STATES, _MOST_NUMBERS // size)
        self.experience = Experience(gamma)
        self.observations: dict[State, State] = {}
        self.masks: dict[State, bytes] = {}
        self._valuations: list[Valuation] = []
        self.obstacle = self.fault = self.lacks = ""

    @property
    def is_full(self) -> bool:
        return self.experience.n_states > self._most_states

    def n_steps(self) -> float:
        """Those that models are judged on; no limit once they are judged otherwise."""
        return math.inf if self.obstacle else self.experience.sums().n_steps

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        if not self.obstacle:
            self.experience.add(rollout, env, steps)
        if self.is_full:
            self.obstacle = f"it has met more than {self._most_states:,} states"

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

    def look(self, known_notes: list[Note]) -> StepsScore | None:
        model = self.experience.model()
        if not model.n_steps or self.obstacle:
            return None
        score = self.score(model, self.actions(self._model, model.left_states(), model.origin))
        valuation, obstacle = score.valuation, score.valuation.episodes.obstacle
        self.lacks = obstacle or ""
        for note in doubting(
            [*known_notes, *valuation.doubts(), *filter(None, [obstacle])], START_VALUE
        ):
            if note.code != "heavy_tails":  # That alone may pass, as more steps come.
                self.fault = note.removesuffix(".")
            return None
        if obstacle and math.isnan(score["value"].value):
            self.lacks = " ".join([*valuation.notes()[:1], obstacle])
            return None
        return score

    def score(self, model: Model, actions: dict[State, State]) -> StepsScore:
        self._valuations.append(value_of(model, actions, self.gamma))
        return StepsScore({}, self, actions, self._valuations[-1])

    def take_work(self) -> int:
        """That of the policies that have been valued since this was last called."""
        valuations, self._valuations = self._valuations, []
        return sum(valuation.work for valuation in valuations)

    def action_values(self, known_notes: list[Note]) -> ActionValues:
        model = self.experience.model()
        actions = self.actions(self._model, model.left_states(), model.origin)
        model = replace(model, notes=(*known_notes, *model.notes))
        valuation = value_of(model, actions, self.gamma, self.experience.replays.raised(0.95))
        found = action_values(valuation, self._model, fitted=True)
        return replace(found, values=replace(found.values, confidence=0.95))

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


def value_of(
    model: Model, actions: Mapping[State, State], gamma: float, confidence: float = 0.95
) -> Valuation:
    table = PolicyTable({state: {action: 1.0} for state, action in actions.items()}, {})
    return Valuation(model, table, gamma, Interval(confidence))
