"""Turns the resets and steps of one environment into transitions. Every source does so here.

Cython compiles this file, with the types in recorder.pxd.
"""

import reprlib
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.checks import as_flag, as_reward
from gym_loop._estimators.base import Estimator
from gym_loop._recording.envs import is_discrete, not_discrete, success_of
from gym_loop._recording.overwrites import Overwrites, buffers_of
from gym_loop._steps.buffer import StepBuffer
from gym_loop._steps.states import fingerprint, has_fraction, to_state
from gym_loop._steps.steps import Origin, Steps

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
_INTEGER = np.integer
_IGNORED = "Steps between an episode's end and a reset are ignored."
_PICKLED = (
    *("origin", "state_fn", "estimator", "name", "state", "over", "fresh"),
    *("judging", "optional", "blind", "seen", "last_seen"),
    *("buffer", "buffer_stream", "with_actions", "overwrites"),
)


class Recorder:
    """Passes each transition to ``estimator`` at once, if there is one, and can `hold` them too.

    Its caller holds the estimator's lock, except for `watch` and `watch_reset`.

    Attributes:
        state: The state that the environment is in; None if that is not known.
        over: Whether the episode has ended, with no reset since.
        fresh: Whether the episode has begun, with no step since.
        judging: Whether only the observations can tell if they are states.
        optional: Whether, if they are not, it goes `blind` instead of raising.
        blind: Whether it makes no states. Its `state` is then 0, and its steps have the row 0.
        overwrites: What `roll_over` has learnt. Sub-environments share it.
        as_it_is: Whether an observation that is an integer is the state.
        seen, last_seen: Under a ``state_fn``, the fingerprints of the latest two observations.
        buffer: Where its steps are written, as the stream ``buffer_stream``; None if nowhere.
    """

    def __init__(self, origin: Origin, estimator: Estimator | None, optional: bool = False) -> None:
        discrete = origin.state_fn is not None or is_discrete(origin.observation_space)
        self.judging, self.blind, self.optional = discrete is None, discrete is False, optional
        self.origin, self.state_fn, self.estimator = origin, origin.state_fn, estimator
        self.name = None if estimator is None else estimator.new_stream()
        self.state: Any = None
        self.over = self.fresh = False
        self.overwrites = Overwrites()
        self.seen = self.last_seen = 0
        self.buffer: Any = None
        self.buffer_stream, self.with_actions = 0, False
        self.connect()

    def hold(self, buffer: StepBuffer | None = None, stream: int = 0) -> None:
        """Write steps from now on, with discrete actions: to ``buffer``, or else for `take`."""
        space = self.origin.action_space
        self.with_actions = bool(is_discrete(space)) and not isinstance(space, spaces.Box)
        self.buffer, self.buffer_stream = buffer or StepBuffer(), stream
        self.buffer.origin = self.origin

    @property
    def holding(self) -> bool:
        return self.buffer is not None

    @property
    def n_held(self) -> int:
        return int(self.buffer.n_steps)

    @property
    def index(self) -> Any:
        """The `StateIndex` of the held steps."""
        return self.buffer.states

    def take(self) -> Steps:
        """The steps held so far, which are then held no longer."""
        steps: Steps = self.buffer.take()
        return steps

    def connect(self) -> None:
        self.as_it_is = self.state_fn is None and not self.blind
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
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
    ) -> None:
        """Report a step. If the last state is not known, this one only tells where we are.

        Only an episode's last step needs its ``info``.
        """
        state, self.state = self.state, None  # It stays unknown if anything below raises.
        begins, self.fresh = self.fresh, False
        checked = as_reward(reward)
        ended = terminated is not False and as_flag("terminated", terminated)
        cut = truncated is not False and as_flag("truncated", truncated)
        if ended:
            next_state = self.final_state(observation)
        elif type(observation) is int and self.as_it_is:
            next_state = observation
        else:
            next_state = self.to_state(observation)
        if state is not None:
            if self.kernel is not None:
                self.kernel.step(self.stream, state, checked, next_state, ended, cut)
            if self.buffer is not None:
                if type(action) is not int or not self.with_actions:
                    action = self.action_of(action)
                before, after = (None, None) if self.blind else (state, next_state)
                self.buffer.write(
                    self.buffer_stream, before, action, checked, after, ended, cut, begins
                )
                if (ended or cut) and info is not None and "is_success" in info:
                    self.buffer.tell_success(success_of(info))
                if self.state_fn is not None:
                    self.buffer.observe(self.last_seen, self.seen)
        elif self.kernel is not None:
            self.stream.at_reset = False  # A step was missed, so the next begins no episode.
        self.state = None if ended else next_state
        self.over = ended or cut

    def watch(
        self, action: Any, outcome: Any, key: str, resets_itself: bool
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Report what ``env.step`` returned, and return it with the reading in its info."""
        observation, reward, terminated, truncated, info = outcome
        acquire, release = self.kernel.acquire, self.kernel.release
        acquire()
        try:
            if not self.over:
                self.step(action, observation, reward, terminated, truncated, info)
            elif resets_itself:
                self.reset(observation)
            else:
                warnings.warn(_IGNORED, stacklevel=2)
                self.state = None if terminated else self.to_state(observation)
            return observation, reward, terminated, truncated, {**info, key: self.reading()}
        finally:
            release()

    def watch_reset(self, observation: Any, info: Any, key: str) -> dict[str, Any]:
        """Report what ``env.reset`` returned, and return its info with the reading."""
        self.kernel.acquire()
        try:
            self.reset(observation)
            return {**info, key: self.reading()}
        finally:
            self.kernel.release()

    def roll_over(
        self,
        action: Any,
        last: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        first: Any,
        info: Any = None,
    ) -> None:
        """Report an episode's last step, which came together with the next one's reset."""
        if not (terminated or self.overwrites.ruled_out or self.blind or last is UNKNOWN):
            states = self.state, self.peek(last), self.peek(first)
            if not isinstance(last, int | str):
                parts = buffers_of(last, states) if self.state_fn is None else []
                if self.overwrites.doubts(parts or [states]):
                    last = UNKNOWN
            elif self.state_fn is not None and last != first:
                # The observation is whole, but a state_fn may ask the environment, now reset.
                self.overwrites.doubts([states])
        self.step(action, last, reward, terminated, truncated, info)
        self.reset(first)

    def peek(self, observation: Any) -> Any:
        """Its state, with nothing recorded; None if it has none, which `step` then deals with."""
        try:
            return to_state(observation if self.state_fn is None else self.state_fn(observation))
        except (TypeError, ValueError):
            return None

    def reading(self) -> dict[str, Any]:
        """The running value and count of the current state; 0 once terminated."""
        state, known = self.state, self.stream.value
        if state is None:
            return {"value": 0.0, "count": 0}
        if state is self.stream.state and known is not None and not self.kernel.stale:
            return {"value": known.estimate(), "count": known.count}
        value, count = self.kernel.read(state)
        return {"value": value, "count": count}

    def action_of(self, action: Any) -> Any:
        """None if it is not to be kept, or has no name: the environment has taken it already."""
        if not self.with_actions:
            return None
        if isinstance(action, _INTEGER):
            return int(action)
        try:
            return to_state(action)
        except (TypeError, ValueError):
            return None

    def final_state(self, observation: Any) -> Any:
        """Only a kept run has a use for it. It may be anything: no value depends on it."""
        try:
            return (
                self.state_of(observation) if self.buffer is not None and not self.blind else None
            )
        except Exception:  # A state_fn need not know what a terminal observation looks like.
            return None

    def has_moved(self, observation: Any) -> bool:
        """Whether an environment that should stand still shows another state."""
        return self.state is not None and bool(self.state != self.to_state(observation))

    def go_blind(self) -> None:
        self.blind, self.as_it_is = True, False
        if self.buffer is not None:
            self.buffer.forget_states()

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
        if self.state_fn is not None:
            if self.buffer is not None:
                self.last_seen, self.seen = self.seen, fingerprint(observation)
            if observation is not UNKNOWN:
                observation = self.state_fn(observation)
        return observation if type(observation) is int else to_state(observation)

    def __reduce__(self) -> Any:
        return Recorder, (Origin(), None), [getattr(self, name) for name in _PICKLED]

    def __setstate__(self, state: Any) -> None:
        for name, value in zip(_PICKLED, state, strict=True):
            setattr(self, name, value)
        self.origin = replace(self.origin, state_fn=self.state_fn)
        if self.buffer is not None:
            self.buffer.origin = self.origin
        self.connect()


def recorders_of(
    n_envs: int, origin: Origin, estimator: Estimator | None, optional: bool = False
) -> list[Recorder]:
    """For the sub-environments of one vector environment, which are taken to be of a kind."""
    recorders = [Recorder(origin, estimator, optional) for _ in range(n_envs)]
    for recorder in recorders:
        recorder.overwrites = recorders[0].overwrites
    return recorders
