"""The interface of every estimator, and the one place that decides what an episode's end means."""

import abc
import os
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from gym_loop._archive import Snapshot, write_archive
from gym_loop._checks import MAX_REWARD, as_count, as_flag, as_gamma, as_reward
from gym_loop._estimators.columns import Columns, Steps
from gym_loop._inference.history import History
from gym_loop._inference.intervals import Request
from gym_loop._inference.sums import UNTRACKED
from gym_loop._interrupts import uninterrupted
from gym_loop._results import StateValues
from gym_loop._states import State, to_state

_CHUNK = 2**15


@dataclass(slots=True)
class Stream:
    """Where one trajectory stands.

    Attributes:
        state: The state that the next step should leave; None if nothing is under way.
        row: That state's row.
        at_reset: Whether the next step begins an episode.
    """

    state: "State | None" = None
    row: int = UNTRACKED
    at_reset: bool = False


S = TypeVar("S", bound=Stream)


def same_setting(one: Any, other: Any) -> bool:
    """Whether two settings agree; ``states`` does in any order."""
    both_states = isinstance(one, tuple) and isinstance(other, tuple)
    return bool(set(one) == set(other) if both_states else one == other)


class Estimator(abc.ABC, Generic[S]):
    """Estimates discounted state values from transitions.

    A subclass sees only unbroken runs of steps: `_open`, then `_advance` for each step, then
    `_close`.
    """

    _KIND: ClassVar[str]

    def __init__(self, gamma: float, max_states: int) -> None:
        self._gamma = as_gamma(gamma)
        self._max_states = as_count("max_states", max_states, 1)
        self._n_steps = 0
        self._streams: dict[State, S] = {}
        self._history = History()
        self._rows: dict[State, int] = {}
        self._overflowed = False

    @property
    def gamma(self) -> float:
        """The discount factor."""
        return self._gamma

    @property
    def n_steps(self) -> int:
        """All the steps ever seen."""
        return self._n_steps

    def update(
        self,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        stream: Any = 0,
    ) -> None:
        """Learn from one transition of the trajectory ``stream``.

        ``terminated`` wins over ``truncated``, and an episode begins after either. If ``state`` is
        otherwise not the stream's last ``next_state``, that is a gap in the data.
        """
        if type(state) is not int:
            state = to_state(state)
        if type(next_state) is not int:
            next_state = to_state(next_state)
        if type(reward) is not float or not -MAX_REWARD <= reward <= MAX_REWARD:
            reward = as_reward(reward)
        if terminated is not False or truncated is not False:
            terminated = as_flag("terminated", terminated)
            truncated = as_flag("truncated", truncated)
        track = (type(stream) is int and self._streams.get(stream)) or self._stream(stream)
        self._take(track, state, reward, next_state, terminated, truncated)

    def update_batch(
        self,
        states: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        stream: Any = 0,
    ) -> None:
        """`update` for each row of some columns: lists, arrays or pandas columns.

        A bad row raises an error that names it, and then nothing has changed.
        """
        if not isinstance(stream, tuple) and np.ndim(stream):
            raise TypeError(
                f"stream must be one id, got {reprlib.repr(stream)}: call update_batch once for "
                "each stream, with its own rows"
            )
        stream = to_state(stream)
        columns = Columns(states, rewards, next_states, terminated, truncated)
        for first in range(_CHUNK, len(columns), _CHUNK):
            columns.check(first, first + _CHUNK)
        first = 0
        while first < len(columns):
            steps = columns.read(first, first + max(_CHUNK, self._backlog(stream)))
            with uninterrupted():
                self._update_chunk(stream, steps)
            first += len(steps.rewards)

    def begin_episode(self, stream: Any = 0) -> None:
        """The environment was reset: cut what is open. The next transition starts an episode."""
        track = self._stream(stream)
        if track.state is not None:
            self._end_episode(track, terminated=False)
        track.at_reset = True

    def new_stream(self) -> int:
        """An id that no other source of this estimator has. It is negative, unlike most ids."""
        stream = -len(self._streams) - 1
        while stream in self._streams:
            stream -= 1
        self._stream(stream)
        return stream

    def value(self, state: Any) -> float:
        """The running value of ``state``, from finished segments; NaN if there is none."""
        return self._read(to_state(state))[0]

    def count(self, state: Any) -> int:
        """The number of finished segments behind `value`."""
        return self._read(to_state(state))[1]

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval. Reading changes nothing.

        Args:
            confidence: The level of the intervals.
            interval: ``"normal"``, or ``"guaranteed"``, which holds for all states and at all
                times at once, and needs ``return_range``.
            return_range: A range ``(low, high)`` that holds every possible discounted return.
        """
        return self._estimate(Request.parse(confidence, interval, return_range))

    @abc.abstractmethod
    def merge(self, other: "Estimator[Any]") -> None:
        """Add the data of ``other``, an estimator with the same settings, to this one."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, atomically. `gym_loop.load` reads it."""
        write_archive(path, self._snapshot())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"<{type(self).__name__}({settings}) after {self._n_steps:,} steps>"

    def _stream(self, stream: Any) -> S:
        name = to_state(stream)
        if name not in self._streams:
            self._streams[name] = self._new_track()
        return self._streams[name]

    def _take(
        self, track: S, state: State, reward: float, onto: State, terminated: bool, truncated: bool
    ) -> None:
        """`update` with clean arguments."""
        if state != track.state:
            self._join(track, state)
        self._advance(track, reward, onto, terminated)
        track.state = onto
        if terminated or truncated:
            self._end_episode(track, terminated)

    def _join(self, track: S, state: State) -> None:
        """Start a run of steps at ``state``. If one is under way elsewhere, the data has a gap."""
        if track.state is not None:
            self._history.n_gaps += 1
            self._close(track, terminated=False)
        if self._history.first_state is None:
            self._history.first_state = state
        if track.at_reset:
            self._history.begin([state])
        self._open(track, state)
        track.state, track.at_reset = state, False

    def _end_episode(self, track: S, terminated: bool) -> None:
        self._close(track, terminated)
        self._history.n_ended += 1
        self._history.n_terminated += terminated
        track.state, track.at_reset = None, True

    def _lose_track(self, stream: int, episode_ended: bool) -> None:
        """The source missed a step, so the next begins an episode only if that one ended one."""
        if episode_ended:
            self.begin_episode(stream)
        else:
            self._stream(stream).at_reset = False

    def _admit(self, state: State) -> int:
        """The row of ``state``: a new one if there is room, else `UNTRACKED`."""
        if row := self._rows.get(state):
            return row
        if len(self._rows) < self._max_states:
            row = self._rows[state] = len(self._rows) + 1
            return row
        if not self._overflowed:
            self._overflowed = True
            warnings.warn(self._overflow_note(), stacklevel=2)
        return UNTRACKED

    def _overflow_note(self) -> str:
        return (
            f"More than max_states={self._max_states:,} states were seen. Later ones are passed "
            "over: raise max_states, choose some states, or group them with state_fn."
        )

    def _notes(self) -> list[str]:
        return self._history.notes() + [self._overflow_note()] * self._overflowed

    def _update_chunk(self, stream: Any, steps: Steps) -> None:
        track, take = self._stream(stream), self._take
        for state, reward, onto, terminated, truncated in steps.transitions():
            take(track, state, reward, onto, terminated, truncated)

    def _backlog(self, stream: Any) -> int:
        """How much work it takes to start on a chunk; chunks are made no smaller than that."""
        return 0

    def _snapshot(self) -> Snapshot:
        history = self._history
        return {
            "kind": self._KIND,
            "settings": self._settings(),
            "n_steps": self._n_steps,
            "states": list(self._rows),
            "overflowed": self._overflowed,
            "history": {name: getattr(history, name) for name in History.__dataclass_fields__},
            "streams": [
                {"id": name, "state": track.state, "row": track.row, "at_reset": track.at_reset}
                for name, track in self._streams.items()
            ],
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        def state_or_none(name: Any) -> "State | None":
            return None if name is None else to_state(name)

        self._n_steps = as_count("n_steps", saved["n_steps"])
        self._rows = {to_state(name): row for row, name in enumerate(saved["states"], 1)}
        self._overflowed = saved["overflowed"]
        history = self._history = History(**saved["history"])
        history.first_state = state_or_none(history.first_state)
        history.starts = list(map(to_state, history.starts))
        for stream in saved["streams"]:
            track = self._stream(stream["id"])
            track.state = state_or_none(stream["state"])
            track.row, track.at_reset = stream["row"], stream["at_reset"]

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments."""

    @abc.abstractmethod
    def _new_track(self) -> S:
        """A stream that has seen nothing."""

    @abc.abstractmethod
    def _open(self, track: S, state: State) -> None:
        """A run begins at ``state``; it is an episode's first state if ``track.at_reset``."""

    @abc.abstractmethod
    def _advance(self, track: S, reward: float, next_state: State, terminated: bool) -> None:
        """Take one step, and count it."""

    @abc.abstractmethod
    def _close(self, track: S, terminated: bool) -> None:
        """The run is over: nothing follows if ``terminated``, else it is cut at ``track.state``."""

    @abc.abstractmethod
    def _read(self, state: State) -> tuple[float, int]:
        """`value` and `count`."""

    @abc.abstractmethod
    def _check_request(self, request: Request) -> None:
        """Raise if this estimator cannot give the interval."""

    @abc.abstractmethod
    def _estimate(self, request: Request) -> StateValues:
        """`estimate`."""
