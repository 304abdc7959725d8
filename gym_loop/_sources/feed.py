"""Reports the resets and steps of one environment as transitions. Every source does so here."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from gym_loop._checks import MAX_REWARD, as_flag, as_reward
from gym_loop._estimators.base import Estimator
from gym_loop._states import State, StateFn, to_state

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
# Takes a stream and one clean transition.
Sink: TypeAlias = Callable[[Any, State, float, State, bool, bool], None]
_TOO_MANY_COINCIDENCES = 8


class Tape:
    """A sink that holds transitions, for an owner who passes them on in bunches."""

    _WIDTH = 6  # The arguments of a `Sink`.

    def __init__(self) -> None:
        # A tuple per step would set off full garbage collections, which are slow beside torch.
        self._flat: list[Any] = []

    def __len__(self) -> int:
        return len(self._flat) // self._WIDTH

    def record(self, *stream_and_transition: Any) -> None:
        self._flat += stream_and_transition

    def take(self) -> list[list[Any]]:
        """Empty the tape, and return a column for each argument."""
        taken, self._flat = self._flat, []
        return [taken[i :: self._WIDTH] for i in range(self._WIDTH)]


class Feed:
    """One stream of an estimator.

    Attributes:
        state: The state that the environment is in; None if that is not known.
        over: Whether the episode has ended, with no reset since.
        fresh: Whether the episode has begun, with no step since.
    """

    def __init__(self, estimator: Estimator[Any], state_fn: StateFn | None) -> None:
        estimator._history.aliased |= state_fn is not None
        self.estimator = estimator
        self.stream = estimator.new_stream()
        self.sink: Sink = estimator._take
        self.state: State | None = None
        self.over = self.fresh = False
        self._track = estimator._stream(self.stream)
        self._state_fn = state_fn
        self._coincidences: int | None = 0  # None once `roll_over` has its answer.

    def reset(self, observation: Any) -> None:
        if not self.over:  # Otherwise the last step's flags have said so.
            self.estimator.begin_episode(self.stream)
        self.state, self.over, self.fresh = None, False, True
        self.state = self._to_state(observation)

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool) -> None:
        """Report a step. If the last state is not known, this one only tells where we are."""
        state, self.state = self.state, None  # It stays unknown if anything below raises.
        if type(reward) is int and -MAX_REWARD <= reward <= MAX_REWARD:
            reward += 0.0
        elif type(reward) is not float or not -MAX_REWARD <= reward <= MAX_REWARD:
            reward = as_reward(reward)
        if terminated is not False or truncated is not False:
            terminated = as_flag("terminated", terminated)
            truncated = as_flag("truncated", truncated)
        if terminated:
            next_state: Any = state
        elif type(observation) is int and self._state_fn is None:
            next_state = observation
        else:
            next_state = self._to_state(observation)
        if state is not None:
            self.sink(self._track, state, reward, next_state, terminated, truncated)
        else:
            self.estimator._lose_track(self.stream, episode_ended=terminated or truncated)
        self.state = None if terminated else next_state
        self.over, self.fresh = terminated or truncated, False

    def roll_over(
        self, last: Any, reward: Any, terminated: bool, truncated: bool, first: Any
    ) -> None:
        """Report an episode's last step, which came together with the next one's reset."""
        before = self.state
        self.step(last, reward, terminated, truncated)
        cut_at = self.state
        self.reset(first)
        may_be_overwritten = isinstance(cut_at, tuple) or self._state_fn is not None
        if terminated or not may_be_overwritten or self._coincidences is None:
            return
        if cut_at != self.state:
            self._coincidences = None
        elif cut_at != before:
            self._coincidences += 1
        if self._coincidences == _TOO_MANY_COINCIDENCES:
            self._coincidences = None
            warnings.warn(
                "Every episode seems to be cut exactly where the next begins. If the environment "
                "reuses its observation's buffer, its reset overwrites the last observation and "
                "the values are wrong: make it return a copy.",
                stacklevel=2,
            )

    def look(self, observation: Any, terminated: bool) -> None:
        """Note where the environment is, after a step that is no transition."""
        self.state = None if terminated else self._to_state(observation)

    def reading(self) -> tuple[float, int]:
        """The running value and count of the current state; 0 once terminated."""
        return (0.0, 0) if self.state is None else self.estimator._read(self.state)

    def _to_state(self, observation: Any) -> State:
        if self._state_fn is None or observation is UNKNOWN:
            return to_state(observation)
        return to_state(self._state_fn(observation))
