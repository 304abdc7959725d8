"""Turns the resets and steps of one environment into transitions. Every source does so here.

Cython compiles this file, with the types in recorder.pxd.
"""

import reprlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._core.kernel import as_flag, as_reward
from gym_loop._core.states import State, StateFn, StateIndex, has_fraction, to_state
from gym_loop._core.steps import Steps
from gym_loop._estimators.base import Estimator, kernel_of
from gym_loop._interrupts import uninterrupted
from gym_loop._sources.envs import is_discrete, not_discrete

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
_TOO_MANY_COINCIDENCES = 8
_WIDTH = 7
_BUNCH = 1024
_PICKLED = (
    *("state_fn", "estimator", "name", "state", "over", "fresh", "suspects"),
    *("judging", "optional", "blind"),
    *("holding", "with_actions", "sink", "n_held", "index", "actions"),
)


class Recorder:
    """Passes each transition to ``estimator`` at once, if there is one, and can `hold` them too.

    Attributes:
        state: The state that the environment is in; None if that is not known.
        over: Whether the episode has ended, with no reset since.
        fresh: Whether the episode has begun, with no step since.
        judging: Whether only the observations can tell if they are states.
        optional: Whether, if they are not, it goes `blind` instead of raising.
        blind: Whether it makes no states. Its `state` is then 0, and its steps have the row 0.
        n_held: The steps not yet taken. Each is `_WIDTH` numbers in ``held``.
    """

    def __init__(
        self,
        state_fn: StateFn | None,
        estimator: Estimator | None,
        space: Any,
        optional: bool = False,
    ) -> None:
        discrete = state_fn is not None or is_discrete(space)
        self.judging, self.blind, self.optional = discrete is None, discrete is False, optional
        self.state_fn, self.estimator = state_fn, estimator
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

    def hold(self, action_space: Any, sink: Callable[[Steps], None] | None = None) -> None:
        """Hold steps from now on, with discrete actions: for `take`, or in bunches for ``sink``."""
        self.holding, self.sink = True, sink
        self.with_actions = bool(is_discrete(action_space)) and not isinstance(
            action_space, spaces.Box
        )

    def connect(self) -> None:
        self.kernel: Any = None
        if self.estimator is not None:
            self.kernel = kernel_of(self.estimator)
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
        paid = as_reward(reward)
        ended, cut = as_flag("terminated", terminated), as_flag("truncated", truncated)
        onto = self.final_state(observation) if ended else self.to_state(observation)
        if state is not None:
            if self.kernel is not None:
                self.kernel.step(self.stream, state, paid, onto, ended, cut)
            if self.holding:
                self.write(state, action, paid, onto, ended, cut, begins)
        elif self.kernel is not None:
            self.stream.at_reset = False  # A step was missed, so the next begins no episode.
        self.state = None if ended else onto
        self.over = ended or cut

    def watch(
        self, action: Any, outcome: Any, key: str, resets_itself: bool
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Report what ``env.step`` returned, and return it with the reading in its info."""
        observation, reward, terminated, truncated, info = outcome
        if not self.over:
            self.step(action, observation, reward, terminated, truncated)
        elif resets_itself:
            self.reset(observation)
        else:
            warnings.warn("Steps between an episode's end and a reset are ignored.", stacklevel=2)
            self.state = None if terminated else self.to_state(observation)
        return observation, reward, terminated, truncated, {**info, key: self.reading()}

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
        paid: float,
        onto: Any,
        ended: bool,
        cut: bool,
        begins: bool,
    ) -> None:
        at, taken = _WIDTH * self.n_held, 0
        if at == len(self.held):
            self.held = np.concatenate([self.held, np.zeros(at + _WIDTH)]).data
        if self.with_actions:
            taken = self.row(self.actions, action if type(action) is int else to_state(action))
        if self.blind:
            state = onto = None
        self.held[at], self.held[at + 1] = self.row(self.index, state), self.row(self.index, onto)
        self.held[at + 2], self.held[at + 3] = taken, paid
        self.held[at + 4], self.held[at + 5], self.held[at + 6] = ended, cut, begins
        self.n_held += 1
        if self.n_held >= _BUNCH:
            self.flush()

    def flush(self) -> None:
        if self.sink is not None:
            with uninterrupted():
                self.sink(self.take())

    def take(self) -> Steps:
        """The steps held so far, which are then held no longer."""
        table = np.asarray(self.held).reshape(-1, _WIDTH)[: self.n_held].T
        here, there, taken = (column.astype(np.intc) for column in table[:3])
        flags = [*table[4:].astype(bool), np.zeros(self.n_held, dtype=bool)]
        names = self.index.states, self.actions.states
        self.n_held, self.index, self.actions = 0, StateIndex(), StateIndex()
        return Steps(
            *names, here, table[3].copy(), there, flags[0], flags[1], flags[2], flags[3], taken
        )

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
        np.asarray(self.held).reshape(-1, _WIDTH)[:, :2] = 0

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
        return Recorder, (None, None, None), (fields, np.array(self.held))

    def __setstate__(self, state: Any) -> None:
        for name, value in zip(_PICKLED, state[0], strict=True):
            setattr(self, name, value)
        self.held = np.array(state[1]).data
        self.connect()
