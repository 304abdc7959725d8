"""A policy with its mistakes corrected, as users get it: to evaluate, to deploy and to pickle."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from gym_loop._policies import make_policy, snapshot
from gym_loop._policies.altered import Altered, masks_of_parts
from gym_loop._policies.base import Batch, Derived, Policy, Probabilities, Setting
from gym_loop._recording.envs import unbatch
from gym_loop._steps.states import State, StateFn, to_state
from gym_loop._steps.steps import Origin, lost_state_fn


@dataclass(frozen=True, eq=False)
class ImprovedPolicy(Derived):
    """A policy with some of its actions replaced. Call it on an observation, or use `predict`.

    It takes observations as the environment makes them: an SB3 model keeps its own normaliser.

    Attributes:
        policy: The policy as it was then: of a table or an SB3 model, a copy.
        corrections: The action to take instead, by state.
        state_fn: What made those states, if anything did.
    """

    policy: Any
    corrections: Mapping[Any, Any]
    state_fn: StateFn | None = None
    _observation_space: Any = None  # None for a log, whose states may be anything.
    _action_space: Any = None
    _actions: tuple[Any, ...] = ()  # Those that the steps took.
    _deterministic: bool = True
    _actors: dict[bool, Policy] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls, policy: Any, corrections: Mapping[Any, Any], origin: Origin, actions: list[Any]
    ) -> "ImprovedPolicy":
        both_spaces = origin.observation_space, origin.action_space
        return cls(snapshot(policy), corrections, origin.state_fn, *both_spaces, tuple(actions))

    def __call__(self, observation: Any) -> Any:
        """The action for one observation."""
        return self._actor(None).act(observation, self._state(observation), None, False)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool | None = None,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        """As SB3's, for one observation or a batch. A policy with memory keeps that itself.

        By default ``deterministic`` is as it was when the mistakes were found.
        """
        actor = self._actor(deterministic)
        if not _is_batch(space := actor.setting.observation_space, observation):
            fresh = bool(np.any(episode_start))
            return actor.act(observation, self._state(observation), action_masks, fresh), None
        parts = unbatch(space, observation)
        starts: Any = [False] * len(parts) if episode_start is None else episode_start
        states = list(map(self._state, parts))
        shown = Batch(observation, parts, parts, states, action_masks, starts)
        return np.array(actor.act_all(shown)), None

    def _in_setting(self, setting: Setting) -> Policy:
        return Corrected(self, setting)

    def _state(self, observation: Any) -> Any:
        return to_state(observation if self.state_fn is None else self.state_fn(observation))

    def _actor(self, deterministic: bool | None) -> Policy:
        deterministic = self._deterministic if deterministic is None else deterministic
        if deterministic not in self._actors:
            setting = Setting(
                self._observation_space,
                self._action_space,
                deterministic,
                cache=False,  # A function may go on learning.
                state_fn=self.state_fn,
                seen_actions=self._actions,
            )
            self._actors[deterministic] = self._in_setting(setting)
        return self._actors[deterministic]

    def _parts(self) -> tuple[Any, ...]:
        return tuple(getattr(self, member.name) for member in fields(self) if member.init)

    def __reduce__(self) -> Any:
        # Plain pickle refuses a lambda, which many a policy and state_fn is.
        return _unpickle, (cloudpickle.dumps(self._parts()),)


def _unpickle(parts: bytes) -> ImprovedPolicy:
    return ImprovedPolicy(*cloudpickle.loads(parts))


class Corrected(Altered):
    """An `ImprovedPolicy` in a run.

    It keeps to the states that it was found in, whatever the run's are.
    """

    def __init__(self, improved: ImprovedPolicy, setting: Setting) -> None:
        unknown = improved._observation_space is None or (
            improved.state_fn is lost_state_fn and setting.state_fn
        )
        self._same_states = bool(unknown) or improved.state_fn is setting.state_fn
        self._state_fn = setting.state_fn if self._same_states else improved.state_fn
        super().__init__(make_policy(improved.policy, replace(setting, state_fn=self._state_fn)))
        self.reads_states = self._same_states
        self.reads_observations = self.inner.reads_observations or not self._same_states
        self._same_states |= setting.observation_space is None  # There is nothing else to go by.
        space = self.setting.action_space
        self._corrections = {
            to_state(state): np.array(action, space.dtype)
            if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary)
            else self.setting.clean_action(action)
            for state, action in improved.corrections.items()
        }

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        return super().act(observation, self._own_state(observation, state), mask, fresh)

    def act_all(self, batch: Batch) -> list[Any]:
        states = list(map(self._own_state, batch.raw, batch.states))
        return super().act_all(batch._replace(states=states))

    def alter(
        self, action: Any, observation: Any, state: State | None, mask: ArrayLike | None, env: int
    ) -> Any:
        if state not in self._corrections:
            return action
        better = self._corrections[state]
        if mask is not None and not _allows(mask, self.setting.action_space, better):
            return action
        return copy.copy(better)

    def probabilities(
        self, observation: Any, state: State | None, mask: ArrayLike | None
    ) -> Probabilities | None:
        if (state := self._own_state(observation, state)) in self._corrections:
            return {to_state(self._corrections[state]): 1.0}
        return self.inner.probabilities(observation, state, mask)

    def _own_state(self, observation: Any, state: State | None) -> Any:
        if self._same_states or state is None:
            return state
        return to_state(observation if self._state_fn is None else self._state_fn(observation))


def _allows(mask: ArrayLike | None, space: Space[Any] | None, action: Any) -> bool:
    """Whether an action mask allows every part of an action."""
    places = np.ravel(action - getattr(space, "start", 0)).astype(int)
    return all(allowed[i] for allowed, i in zip(masks_of_parts(mask, space), places, strict=True))


def _is_batch(space: Space[Any] | None, observation: Any) -> bool:
    """Whether ``observation`` is a batch of observations, as SB3's ``predict`` would judge it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        first: Any = next(iter(space)) if isinstance(space, spaces.Dict) else 0
        return _is_batch(space[first], observation[first])
    if space is None:  # In a log, a tuple is one state.
        return isinstance(observation, np.ndarray) and observation.ndim > 0
    return np.ndim(observation) > len(space.shape or ())
