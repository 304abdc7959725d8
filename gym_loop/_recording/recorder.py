"""Turns the resets and steps of one environment into transitions. Every source does so here.

Cython compiles this file, with the types in recorder.pxd.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._base.checks import as_flag, as_reward
from gym_loop._estimators.base import Estimator
from gym_loop._recording.envs import is_discrete, not_discrete, success_of
from gym_loop._recording.overwrites import OverwriteDetector, buffers_of
from gym_loop._steps.buffer import Cursor, StepBuffer
from gym_loop._steps.cache import StateCache
from gym_loop._steps.states import fingerprint, to_state
from gym_loop._steps.steps import Origin, Steps

# Stands for a last observation that could not be recovered. It is never left, so it has no value.
UNKNOWN = "\0unknown"
_INTEGER = np.integer
_IGNORED = (
    "The environment was stepped after an episode had ended. Such steps are left out of the "
    "values: reset it first."
)
_PICKLED = (
    *("origin", "state_fn", "estimator", "name", "state", "over", "fresh"),
    *("judging", "optional", "blind", "seen", "last_seen", "episode_return", "episode_length"),
    *("buffer", "cursor", "with_actions", "overwrites", "cache"),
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
        overwrites: What `doubts` has learnt. Sub-environments share it, and the ``cache``.
        fellows: The recorders of all sub-environments, this one included.
        as_it_is: Whether an observation that is an integer is the state.
        seen, last_seen: Under a ``state_fn``, the fingerprints of the latest two observations.
        episode_return, episode_length: Of the episode that its latest step was part of.
        buffer: Where its steps are written, at its ``cursor``; None if nowhere.
    """

    def __init__(self, origin: Origin, estimator: Estimator | None, optional: bool = False) -> None:
        self.judging = origin.state_fn is None and not is_discrete(origin.observation_space)
        self.blind, self.optional = False, optional
        self.origin, self.state_fn, self.estimator = origin, origin.state_fn, estimator
        self.name = None if estimator is None else estimator.new_stream()
        self.state: Any = None
        self.over = self.fresh = False
        self.overwrites, self.cache = OverwriteDetector(), StateCache()
        self.fellows = [self]
        self.seen = self.last_seen = self.episode_length = 0
        self.episode_return = 0.0
        self.buffer: Any = None
        self.cursor, self.with_actions = Cursor(0), False
        self.connect()

    def hold(self, buffer: StepBuffer | None = None, stream: int = 0) -> None:
        """Write steps from now on, with discrete actions: to ``buffer``, or else for `take`."""
        space = self.origin.action_space
        self.with_actions = is_discrete(space) and not isinstance(space, spaces.Box)
        self.buffer, self.cursor = buffer or StepBuffer(), Cursor(stream)
        self.buffer.origin = self.origin

    def take(self) -> Steps:
        """Return the steps held so far, which are then held no longer."""
        steps: Steps = self.buffer.take()
        return steps

    def connect(self) -> None:
        """Look up the estimator's kernel and stream, after construction or unpickling."""
        self.as_it_is = self.state_fn is None and not self.blind
        self.kernel: Any = None
        if self.estimator is not None:
            self.kernel = self.estimator._kernel
            self.kernel.history.aliased |= self.state_fn is not None
            self.stream = self.kernel.stream(self.name)

    def reset(self, observation: Any) -> None:
        self.begin(observation, None)

    def begin(self, observation: Any, state: Any) -> None:
        """Report a reset. A caller that has found the ``state`` need give no observation."""
        if self.kernel is not None:
            self.kernel.begin_episode(self.stream)
        self.state, self.over, self.fresh = None, False, True
        self.state = self.to_state(observation) if state is None else state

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
        self.record(action, observation, None, reward, terminated, truncated, info)

    def record(
        self,
        action: Any,
        observation: Any,
        next_state: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        """`step`, for a caller that may have found the ``next_state`` already."""
        state, self.state = self.state, None  # It stays unknown if anything below raises.
        begins, self.fresh = self.fresh, False
        checked = as_reward(reward)
        is_terminated = terminated is not False and as_flag("terminated", terminated)
        is_truncated = truncated is not False and as_flag("truncated", truncated)
        self.episode_return = checked if begins else self.episode_return + checked
        self.episode_length = 1 if begins else self.episode_length + 1
        if next_state is None:
            if type(observation) is int and self.as_it_is:
                next_state = observation
            else:
                next_state = (
                    self.final_state(observation) if is_terminated else self.to_state(observation)
                )
        if state is not None:
            if self.kernel is not None:
                self.kernel.step(
                    self.stream, state, checked, next_state, is_terminated, is_truncated
                )
            if self.buffer is not None:
                if type(action) is not int or not self.with_actions:
                    action = self.action_of(action)
                before = None if self.blind else state
                after = None if self.blind else next_state
                self.buffer.write(
                    self.cursor, before, action, checked, after, is_terminated, is_truncated, begins
                )
                if (is_terminated or is_truncated) and info is not None and "is_success" in info:
                    self.buffer.tell_success(success_of(info))
                if self.state_fn is not None:
                    self.buffer.observe(self.last_seen, self.seen)
        elif self.kernel is not None:
            self.stream.at_reset = False  # A step was missed, so the next begins no episode.
        self.state = None if is_terminated else next_state
        self.over = is_terminated or is_truncated

    def watch(
        self, action: Any, outcome: Any, key: str, resets_itself: bool
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Report what ``env.step`` returned, and return it with the reading in its info."""
        observation, reward, terminated, truncated, info = outcome
        acquire, release = self.kernel.acquire, self.kernel.release
        acquire()
        try:
            if not self.over:
                self.record(action, observation, None, reward, terminated, truncated, info)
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

    def needs_last(self, terminated: Any) -> bool:
        """Whether an episode's last observation is needed: after a truncation, or if steps are
        kept.
        """
        return not self.blind and (self.buffer is not None or not terminated)

    def doubts(self, last: Any, first: Any) -> bool:
        """Whether the reset to ``first`` may have overwritten a truncated episode's ``last``."""
        if self.overwrites.ruled_out or self.blind or last is UNKNOWN:
            return False
        states = self.state, self.peek(last), self.peek(first)
        if not isinstance(last, int | str):
            parts = buffers_of(last, states) if self.state_fn is None else []
            return bool(self.overwrites.doubts(parts or [states]))
        if self.state_fn is not None and last != first:
            # The observation is whole, but a state_fn may ask the environment, now reset.
            self.overwrites.doubts([states])
        return False

    def peek(self, observation: Any) -> Any:
        """The state of an observation, with nothing recorded; None if it has none."""
        try:
            return to_state(observation if self.state_fn is None else self.state_fn(observation))
        except (TypeError, ValueError):
            return None

    def reading(self) -> dict[str, Any]:
        """The running value and count of the current state; 0 once terminated."""
        known = self.running_value()
        if known is None:
            return {"value": 0.0, "count": 0}
        return {"value": known.estimate(), "count": known.count}

    def running_value(self) -> Any:
        """The running value of the current state; None once the episode has terminated."""
        state, known = self.state, self.stream.value
        if state is None:
            return None
        if state is self.stream.state and known is not None and not self.kernel.stale:
            return known
        return self.kernel.running_value(state)

    def action_of(self, action: Any) -> Any:
        """An action as it is kept; None if it is not to be kept, or has no name.

        It never raises, since the environment has taken the action already.
        """
        if not self.with_actions:
            return None
        if isinstance(action, _INTEGER):
            return int(action)
        try:
            return to_state(action)
        except (TypeError, ValueError):
            return None

    def final_state(self, observation: Any) -> Any:
        """The state of a terminal observation, or None.

        No value depends on it, and only kept steps show it.
        """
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
        """Stop making states, in all sub-environments: what one shows cannot be a state for the
        others.
        """
        for recorder in self.fellows:
            recorder.blind, recorder.as_it_is = True, False
        if self.buffer is not None:
            self.buffer.forget_states()

    def to_state(self, observation: Any) -> Any:
        """The state of an observation.

        If it has none, this raises, or goes blind if states are optional.
        """
        if self.blind:
            return 0
        if not self.judging:
            return self.state_of(observation)
        state = self.cache.find(observation)
        if state is not None:
            return state
        if not self.optional:
            raise not_discrete(observation)
        self.go_blind()
        return 0

    def state_of(self, observation: Any) -> Any:
        """The state of an observation that is known to have one, after any ``state_fn``."""
        if self.state_fn is not None:
            if self.buffer is not None:
                self.last_seen, self.seen = self.seen, fingerprint(observation)
            if observation is not UNKNOWN:
                observation = self.state_fn(observation)
        if type(observation) is int:
            return observation
        state = None if type(observation) is tuple else self.cache.find(observation)
        return to_state(observation) if state is None else state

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
    """A recorder for each sub-environment of one vector environment. They share what they learn."""
    recorders = [Recorder(origin, estimator, optional) for _ in range(n_envs)]
    for recorder in recorders:
        recorder.overwrites, recorder.cache = recorders[0].overwrites, recorders[0].cache
        recorder.fellows = recorders
    return recorders
