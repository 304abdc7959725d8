"""Values a model's greedy policy on the empirical MDP of its steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm

from gym_loop._evaluate.drivers import Driver
from gym_loop._evaluate.rollout import Chunk, Listener
from gym_loop._intervals.interval import Interval
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.actions import action_values
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import Valuation
from gym_loop._policies.altered import Altered
from gym_loop._policies.base import Batch, Policy, PolicyTable, observation_of
from gym_loop._policies.sb3 import (
    inference,
    is_recurrent,
    observation_normalizer,
    why_not_by_state,
)
from gym_loop._recording.envs import batch, is_discrete
from gym_loop._sources.training_steps import StepEstimates
from gym_loop._steps.states import State, short_name, to_state
from gym_loop._steps.steps import Origin, Steps
from gym_loop.sb3._weights import Weights

_STATES_PER_PASS = 256
_MOST_STATES, _MOST_NUMBERS = 200_000, 50_000_000
_EVALUATION = -1  # The steps of all evaluations count as one source, with this number.


def why_no_greedy_estimate(model: BaseAlgorithm) -> str:
    """Why a model's greedy policy cannot be valued from its steps, if that is plain already."""
    if not is_discrete(model.action_space) or isinstance(model.action_space, spaces.Box):
        return f"its actions are not discrete, but in {model.action_space}"
    if is_recurrent(model):
        return f"{type(model).__name__} has memory"
    return why_not_by_state(model) or ""


class GreedyEvaluator:
    """Sums the steps of one model, and values its greedy policy on their empirical MDP.

    Args:
        model: The model that learns.
        gamma: The discount factor.
        pools: Whether the steps of each policy's evaluation episodes are added too.

    Attributes:
        observations, masks: By state, what the network must be asked with.
        why_impossible: Why the policy cannot be valued at all, once that has shown.
        failure: The finding of a check that has ended the estimates. The steps are still summed.
    """

    def __init__(self, model: BaseAlgorithm, gamma: float, pools: bool) -> None:
        self._pools = pools
        self._model, space = model, model.observation_space
        size = spaces.flatdim(space) if isinstance(space, spaces.Box) else 1
        self._most_states = min(_MOST_STATES, _MOST_NUMBERS // size)
        self.transitions = TransitionStatistics(gamma)
        self.observations: dict[State, State] = {}
        self.masks: dict[State, bytes] = {}
        self._valuations: list[Valuation] = []
        self.why_impossible = self.failure = ""

    @property
    def is_full(self) -> bool:
        return self.transitions.n_states > self._most_states

    def add(self, rollout: int, env: int, steps: Steps) -> None:
        """Add the next steps of one environment to the transition statistics."""
        if not self.why_impossible:
            self.transitions.add(rollout, env, steps)
        if self.is_full:
            self.why_impossible = f"it has met more than {self._most_states:,} states"

    def see_observations(self, states: Sequence[Any], observations: Sequence[Any]) -> None:
        """Under a ``state_fn``, note the observation that each state stands for."""
        for state, observation in zip(states, map(to_state, observations), strict=True):
            if state is None:
                continue
            if self.observations.setdefault(state, observation) != observation:
                self.why_impossible = (
                    f"state_fn hides what the policy sees: the state {short_name(state)} stands "
                    "for several observations"
                )

    def see_masks(self, states: Sequence[Any], masks: Any) -> None:
        """Note the action mask of each state, which must be the same at every visit."""
        for state, mask in zip(states, map(bytes, np.asarray(masks, dtype=bool)), strict=True):
            if state is not None and self.masks.setdefault(state, mask) != mask:
                self.why_impossible = f"the state {short_name(state)} has more than one action mask"

    def estimates(self) -> StepEstimates | None:
        """The metrics of the live policy; None once the steps can no longer tell."""
        if self.why_impossible or self.failure:
            return None
        mdp = self.transitions.mdp()
        found = self._value(mdp, self._table(mdp.left_states(), mdp.origin))
        self.failure = found.failure.removesuffix(".")
        return None if self.failure else found

    def estimates_of(
        self, weights: Weights, earlier: StepEstimates | None, live: StepEstimates
    ) -> StepEstimates:
        """The metrics of an earlier model, on the same steps as those of the ``live`` one.

        Its actions are known in the states of its ``earlier`` estimates, if it has any.
        """
        mdp, table = live.valuation.mdp, live.valuation.table
        known = dict(earlier.valuation.table.probabilities) if earlier else {}
        if new_states := [state for state in table.probabilities if state not in known]:
            with weights.lent_to(self._model):
                known |= self._table(new_states, mdp.origin).probabilities
        if known == table.probabilities:
            return live
        return self._value(mdp, PolicyTable(known, {}))

    def _value(self, mdp: EmpiricalMDP, table: PolicyTable) -> StepEstimates:
        found = StepEstimates(self.transitions, mdp, table, has_run=self._pools)
        self._valuations.append(found.valuation)
        return found

    def take_work(self) -> int:
        """The work of valuing policies since this was last called."""
        valuations, self._valuations = self._valuations, []
        return sum(valuation.work for valuation in valuations)

    def action_values(self) -> ActionValues:
        """The action values and mistakes of the live greedy policy."""
        mdp = self.transitions.mdp()
        table = self._table(mdp.left_states(), mdp.origin)
        interval = Interval(self.transitions.replays.raised(0.95))
        valuation = Valuation(mdp, table, self.transitions.gamma, interval)
        found = action_values(valuation, self._model, fitted=True)
        return replace(found, values=replace(found.values, confidence=0.95))

    def _table(self, states: list[State], origin: Origin) -> PolicyTable:
        """What the model does in each state, with the weights that it now has."""
        model, space, actions = self._model, origin.observation_space, []
        normalize = observation_normalizer(model)
        for first in range(0, len(states), _STATES_PER_PASS):
            some = states[first : first + _STATES_PER_PASS]
            shown = batch(space, [observation_of(space, self.observations.get(x, x)) for x in some])
            shown = normalize(shown) if normalize else shown
            options: dict[str, Any] = {}
            if all(state in self.masks for state in some):
                masks = [np.frombuffer(self.masks[state], bool) for state in some]
                options["action_masks"] = np.array(masks)
            with inference(model.policy):
                actions += model.predict(shown, deterministic=True, **options)[0].tolist()
        pairs = zip(states, map(to_state, actions), strict=True)
        return PolicyTable({state: {action: 1.0} for state, action in pairs}, {})


class Pooling(Listener):
    """Adds the steps of evaluation episodes to those of training, whose ``origin`` they get."""

    def __init__(self, greedy: GreedyEvaluator, origin: Origin) -> None:
        self._greedy, self._origin = greedy, origin

    def attach(self, policy: Policy, driver: Driver) -> Policy:
        if self._origin.state_fn is None and not policy.wants_masks:
            return policy
        return _Shown(policy, self._greedy, self._origin)

    def add(self, rollout: int, chunk: Chunk) -> None:
        for env, steps in chunk.by_env():
            if steps.state.all():
                self._greedy.add(_EVALUATION, env, replace(steps, origin=self._origin))
            else:  # Row 0 means that the run has given up on states.
                self._greedy.why_impossible = "the observations of eval_env are no discrete states"


class _Shown(Altered):
    """Acts as another policy does, and tells the greedy evaluator what that was shown."""

    def __init__(self, inner: Policy, greedy: GreedyEvaluator, origin: Origin) -> None:
        super().__init__(inner)
        self._greedy, self._has_state_fn = greedy, origin.state_fn is not None

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        self._see([state], [observation], None if mask is None else [mask])
        return super().act(observation, state, mask, fresh)

    def act_all(self, batch: Batch) -> list[Any]:
        self._see(batch.states, batch.raw, batch.masks)
        return super().act_all(batch)

    def alter(
        self, action: Any, observation: Any, state: State | None, mask: ArrayLike | None, env: int
    ) -> Any:
        return action

    def _see(self, states: Sequence[Any], observations: Sequence[Any], masks: Any) -> None:
        if self._has_state_fn:
            self._greedy.see_observations(states, observations)
        if masks is not None:
            self._greedy.see_masks(states, masks)
