"""Turns the resets and steps of one environment into transitions. Every source does so here.

Cython compiles this file, with the types in recorder.pxd.
"""

import reprlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.checks import as_flag, as_reward
from gym_loop._base.interrupts import uninterrupted
from gym_loop._estimators import Estimator
from gym_loop._recording.envs import is_discrete, not_discrete
from gym_loop._steps.states import State, StateIndex, has_fraction, to_state
from gym_loop._steps.steps import Origin, Steps

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
_TOO_MANY_COINCIDENCES = 8
# A held step is these numbers, side by side.
_STATE, _ACTION, _REWARD, _NEXT_STATE, _TERMINATED, _TRUNCATED, _BEGINS, _WIDTH = range(8)
_CHUNK = 1024
_IGNORED = "Steps between an episode's end and a reset are ignored."
_PICKLED = (
    *("origin", "state_fn", "estimator", "name", "state", "over", "fresh", "suspects"),
    *("judging", "optional", "blind"),
    *("holding", "with_actions", "sink", "n_held", "index", "actions"),
)


class Recorder:
    """Passes each transition to ``estimator`` at once, if there is one, and can `hold` them too.

    Its caller holds the estimator's lock, except for `watch`.

    Attributes:
        state: The state that the environment is in; None if that is not known.
        over: Whether the episode has ended, with no reset since.
        fresh: Whether the episode has begun, with no step since.
        judging: Whether only the observations can tell if they are states.
        optional: Whether, if they are not, it goes `blind` instead of raising.
        blind: Whether it makes no states. Its `state` is then 0, and its steps have the row 0.
        n_held: The steps not yet taken. Each is `_WIDTH` numbers in ``held``.
    """

    def __init__(self, origin: Origin, estimator: Estimator | None, optional: bool = False) -> None:
        discrete = origin.state_fn is not None or is_discrete(origin.observation_space)
        self.judging, self.blind, self.optional = discrete is None, discrete is False, optional
        self.origin, self.state_fn, self.estimator = origin, origin.state_fn, estimator
        self.name = None if estimator is None else estimator.new_stream()
        self.state: Any = None
        self.over = self.fresh = False
        self.holding = self.with_actions = False
        self.sink: Callable[[Steps], None] | None = None
        self.n_held = 0
        self.held: Any = np.zeros(0).data
        self.index, self.actions = StateIndex(), StateIndex()
        self.suspects = 0  # Below 0 once `roll_over` has its answer.
        self.connect()

    def hold(self, sink: Callable[[Steps], None] | None = None) -> None:
        """Hold steps from now on, with discrete actions: for `take`, or in chunks for ``sink``."""
        space = self.origin.action_space
        self.holding, self.sink = True, sink
        self.with_actions = bool(is_discrete(space)) and not isinstance(space, spaces.Box)

    def connect(self) -> None:
        self.kernel: Any = None
        if self.estimator is not None:
            self.kernel = self.estimator._kernel
            self.kernel.history.aliased |= self.state_fn is not None
            self.stream = self.kernel.stream(self.name)

    def reset(self, observation: Any) -> None:
        if self.kernel is not None:
            self.kernel.begin_episode(self.stream)
        self.state, self.over, self.fresh = None, False, True
        self.state = self.to_state(observation)

    def step(
        self, action: Any, observation: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None:
        """Report a step. If the last state is not known, this one only tells where we are."""
        state, self.state = self.state, None  # It stays unknown if anything below raises.
        begins, self.fresh = self.fresh, False
        checked = as_reward(reward)
        ended, cut = as_flag("terminated", terminated), as_flag("truncated", truncated)
        next_state = self.final_state(observation) if ended else self.to_state(observation)
        if state is not None:
            if self.kernel is not None:
                self.kernel.step(self.stream, state, checked, next_state, ended, cut)
            if self.holding:
                self.write(state, action, checked, next_state, ended, cut, begins)
        elif self.kernel is not None:
            self.stream.at_reset = False  # A step was missed, so the next begins no episode.
        self.state = None if ended else next_state
        self.over = ended or cut

    def watch(
        self, action: Any, outcome: Any, key: str, resets_itself: bool
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Report what ``env.step`` returned, and return it with the reading in its info."""
        observation, reward, terminated, truncated, info = outcome
        self.kernel.acquire()
        try:
            if not self.over:
                self.step(action, observation, reward, terminated, truncated)
            elif resets_itself:
                self.reset(observation)
            else:
                warnings.warn(_IGNORED, stacklevel=2)
                self.state = None if terminated else self.to_state(observation)
            return observation, reward, terminated, truncated, {**info, key: self.reading()}
        finally:
            self.kernel.release()

    def roll_over(
        self, action: Any, last: Any, reward: Any, terminated: Any, truncated: Any, first: Any
    ) -> None:
        """Report an episode's last step, which came together with the next one's reset."""
        before = self.state
        self.step(action, last, reward, terminated, truncated)
        cut_at = self.state
        self.reset(first)
        may_be_overwritten = not isinstance(cut_at, int | str) or self.state_fn is not None
        if terminated or not may_be_overwritten or self.suspects < 0:
            return
        if cut_at != self.state:
            self.suspects = -1
        elif cut_at != before:
            self.suspects += 1
        if self.suspects == _TOO_MANY_COINCIDENCES:
            self.suspects = -1
            warnings.warn(
                "Every episode seems to be cut exactly where the next begins. If the environment "
                "reuses its observation's buffer, its reset overwrites the last observation and "
                "the values are wrong: make it return a copy.",
                stacklevel=2,
            )

    def reading(self) -> dict[str, Any]:
        """The running value and count of the current state; 0 once terminated."""
        value, count = (0.0, 0) if self.state is None else self.kernel.read(self.state)
        return {"value": value, "count": count}

    def write(
        self,
        state: Any,
        action: Any,
        reward: float,
        next_state: Any,
        terminated: bool,
        truncated: bool,
        begins: bool,
    ) -> None:
        at, action_row = _WIDTH * self.n_held, 0
        if at == len(self.held):
            self.held = np.concatenate([self.held, np.zeros(at + _WIDTH)]).data
        if self.with_actions:
            action_row = self.row(self.actions, action if type(action) is int else to_state(action))
        if self.blind:
            state = next_state = None
        self.held[at + _STATE] = self.row(self.index, state)
        self.held[at + _ACTION] = action_row
        self.held[at + _REWARD] = reward
        self.held[at + _NEXT_STATE] = self.row(self.index, next_state)
        self.held[at + _TERMINATED] = terminated
        self.held[at + _TRUNCATED] = truncated
        self.held[at + _BEGINS] = begins
        self.n_held += 1
        if self.n_held >= _CHUNK:
            self.flush()

    def flush(self) -> None:
        if self.sink is not None:
            with uninterrupted():
                self.sink(self.take())

    def take(self) -> Steps:
        """The steps held so far, which are then held no longer."""
        columns = np.asarray(self.held).reshape(-1, _WIDTH)[: self.n_held].T
        steps = Steps(
            origin=self.origin,
            state_names=self.index.states,
            action_names=self.actions.states,
            state=columns[_STATE].astype(np.intc),
            action=columns[_ACTION].astype(np.intc),
            reward=columns[_REWARD].copy(),
            next_state=columns[_NEXT_STATE].astype(np.intc),
            terminated=columns[_TERMINATED].astype(bool),
            truncated=columns[_TRUNCATED].astype(bool),
            begins=columns[_BEGINS].astype(bool),
            paused=np.zeros(self.n_held, dtype=bool),
        )
        self.n_held, self.index, self.actions = 0, StateIndex(), StateIndex()
        return steps

    def row(self, index: StateIndex, state: State) -> int:
        return 0 if state is None else index.rows.get(state) or index.add(state)

    def final_state(self, observation: Any) -> Any:
        """Only a kept run has a use for it. It may be anything: no value depends on it."""
        try:
            return self.state_of(observation) if self.holding and not self.blind else None
        except Exception:  # A state_fn need not know what a terminal observation looks like.
            return None

    def has_moved(self, observation: Any) -> bool:
        """Whether an environment that should stand still shows another state."""
        return self.state is not None and bool(self.state != self.to_state(observation))

    def go_blind(self) -> None:
        self.blind, self.index = True, StateIndex()
        np.asarray(self.held).reshape(-1, _WIDTH)[:, [_STATE, _NEXT_STATE]] = 0

    def to_state(self, observation: Any) -> Any:
        if self.blind:
            return 0
        if not self.judging:
            return self.state_of(observation)
        with suppress(TypeError):
            if not has_fraction(state := to_state(observation)):
                return state
        if not self.optional:
            raise not_discrete(f"the observation {reprlib.repr(observation)}")
        self.go_blind()
        return 0

    def state_of(self, observation: Any) -> Any:
        if self.state_fn is not None and observation is not UNKNOWN:
            observation = self.state_fn(observation)
        return observation if type(observation) is int else to_state(observation)

    def __reduce__(self) -> Any:
        fields = [getattr(self, name) for name in _PICKLED]
        return Recorder, (Origin(), None), (fields, np.array(self.held))

    def __setstate__(self, state: Any) -> None:
        for name, value in zip(_PICKLED, state[0], strict=True):
            setattr(self, name, value)
        self.origin = replace(self.origin, state_fn=self.state_fn)
        self.held = np.array(state[1]).data
        self.connect()
