"""Turns the resets and steps of one environment into transitions. Every source does so here.

Cython compiles this file, with the types in recorder.pxd.
"""

import warnings
from typing import Any

import numpy as np

from gym_loop._core.kernel import as_flag, as_reward
from gym_loop._core.states import State, StateFn, StateIndex, to_state
from gym_loop._core.steps import Steps
from gym_loop._estimators.base import Estimator, kernel_of

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
_TOO_MANY_COINCIDENCES = 8
_WIDTH = 6
_PICKLED = (
    "state_fn",
    "estimator",
    "name",
    "state",
    "over",
    "fresh",
    "hold",
    "n_held",
    "index",
    "suspects",
)


class Recorder:
    """Passes each transition to ``estimator`` at once, if there is one, and can ``hold`` them too.

    Attributes:
        state: The state that the environment is in; None if that is not known.
        over: Whether the episode has ended, with no reset since.
        fresh: Whether the episode has begun, with no step since.
        n_held: The steps not yet taken. Each is `_WIDTH` numbers in ``held``.
    """

    def __init__(self, state_fn: StateFn | None, estimator: Estimator | None, hold: bool) -> None:
        self.state_fn, self.estimator = state_fn, estimator
        self.name = None if estimator is None else estimator.new_stream()
        self.state: Any = None
        self.over = self.fresh = False
        self.hold, self.n_held = hold, 0
        self.held: Any = np.zeros(0).data
        self.index = StateIndex()
        self.suspects = 0  # Below 0 once `roll_over` has its answer.
        self.connect()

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

    def step(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        """Report a step. If the last state is not known, this one only tells where we are."""
        state, self.state = self.state, None  # It stays unknown if anything below raises.
        begins, self.fresh = self.fresh, False
        paid = as_reward(reward)
        ended, cut = as_flag("terminated", terminated), as_flag("truncated", truncated)
        onto = state if ended else self.to_state(observation)
        if state is not None:
            if self.kernel is not None:
                self.kernel.step(self.stream, state, paid, onto, ended, cut)
            if self.hold:
                self.write(self.row(state), paid, self.row(onto), ended, cut, begins)
        elif self.kernel is not None:
            self.stream.at_reset = False  # A step was missed, so the next begins no episode.
        self.state = None if ended else onto
        self.over = ended or cut

    def watch(self, outcome: Any, key: str, resets_itself: bool) -> tuple[Any, Any, Any, Any, Any]:
        """Report what ``env.step`` returned, and return it with the reading in its info."""
        observation, reward, terminated, truncated, info = outcome
        if not self.over:
            self.step(observation, reward, terminated, truncated)
        elif resets_itself:
            self.reset(observation)
        else:
            warnings.warn("Steps between an episode's end and a reset are ignored.", stacklevel=2)
            self.state = None if terminated else self.to_state(observation)
        return observation, reward, terminated, truncated, {**info, key: self.reading()}

    def roll_over(
        self, last: Any, reward: Any, terminated: Any, truncated: Any, first: Any
    ) -> None:
        """Report an episode's last step, which came together with the next one's reset."""
        before = self.state
        self.step(last, reward, terminated, truncated)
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
        self, here: int, paid: float, there: int, ended: bool, cut: bool, begins: bool
    ) -> None:
        at = _WIDTH * self.n_held
        if at == len(self.held):
            self.held = np.concatenate([self.held, np.zeros(at + _WIDTH)]).data
        self.held[at], self.held[at + 1], self.held[at + 2] = here, paid, there
        self.held[at + 3], self.held[at + 4], self.held[at + 5] = ended, cut, begins
        self.n_held += 1

    def take(self) -> Steps:
        """The steps held so far, which are then held no longer."""
        table = np.asarray(self.held).reshape(-1, _WIDTH)[: self.n_held].T
        states, self.n_held, self.index = self.index.states, 0, StateIndex()
        here, there = table[[0, 2]].astype(np.intc)
        return Steps(states, here, table[1].copy(), there, *table[3:].astype(bool))

    def row(self, state: State) -> int:
        return self.index.rows.get(state) or self.index.add(state)

    def to_state(self, observation: Any) -> Any:
        if self.state_fn is not None and observation is not UNKNOWN:
            observation = self.state_fn(observation)
        return observation if type(observation) is int else to_state(observation)

    def __reduce__(self) -> Any:
        fields = [getattr(self, name) for name in _PICKLED]
        return Recorder, (None, None, False), (fields, np.array(self.held))

    def __setstate__(self, state: Any) -> None:
        for name, value in zip(_PICKLED, state[0], strict=True):
            setattr(self, name, value)
        self.held = np.array(state[1]).data
        self.connect()
