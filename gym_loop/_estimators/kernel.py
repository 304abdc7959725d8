"""What a step means for every estimator: the one place that knows of episodes, gaps and streams.

It all begins with Algorithm 1 of Dai and Walter (2021), the loop estimator for one state:

>>> def loop_estimator(states, rewards, gamma, s):
...     sum_g = sum_u = 0.0  # ΣG and Σ(1 − Γ), over the finished loops.
...     first = states.index(s)  # No loop is under way before that.
...     for state, reward, next_state in zip(states[first:], rewards[first:], states[first + 1 :]):
...         if state == s:
...             g, discount = 0.0, 1.0  # G and Γ of the loop that begins.
...         g, discount = g + discount * reward, discount * gamma
...         if next_state == s:
...             sum_g, sum_u = sum_g + g, sum_u + 1 - discount
...     return sum_g / sum_u
>>> loop_estimator("ABABA", [3, 0, 3, 0], gamma=0.5, s="A")
4.0

`SegmentKernel.advance`, in segments.py, does that for all states at once. The `Kernel` here hands
it, and every other estimator, fragments, which are unbroken chains of clean steps:
`start_fragment`, then `advance` for each step, then `truncate` unless the last one terminated.

Cython compiles this file, with the types in kernel.pxd.
"""

import math
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.checks import (
    MAX_REWARD,
    Bounds,
    as_count,
    as_flag,
    as_reward,
    as_table,
)
from gym_loop._base.interrupts import uninterrupted
from gym_loop._base.notes import Note
from gym_loop._intervals.ranges import ENOUGH_DRAWS
from gym_loop._steps.columns import reused_buffer
from gym_loop._steps.states import START, UNTRACKED, State, StateIndex, to_state
from gym_loop._steps.steps import Steps, Successors

ANY_RETURN = Bounds(-MAX_REWARD * 1e40, MAX_REWARD * 1e40)
NEVER = 2**62
FEW_EPISODES = 30
_STEPS_AT_ONCE = 2**16
_COUNTS, _FLAGS = ("n_ended", "n_terminated", "n_gaps"), ("starts_vary", "aliased")

# A kernel's saved state: arrays, and plain data that JSON can hold. See docs/formats.md.
Snapshot = dict[str, Any]


class RunningValue:
    """A row's value as steps come, ``numerator / denominator``, from ``count`` finished segments.

    ``unsupported / denominator`` of it rests on ends that have no value. To save a look-up, it
    remembers the ``cell`` of its loops in the table of moments with that ``serial``.
    """

    __slots__ = ("cell", "count", "denominator", "numerator", "row", "serial", "unsupported")

    def __init__(self, row: int) -> None:
        self.row = row
        self.count = self.cell = self.serial = 0
        self.numerator = self.denominator = self.unsupported = 0.0

    def add(self, end: "RunningValue | None", reward: float, decay: float) -> None:
        """Add a finished segment with the discounted reward G and the decay 1 − Γ.

        With loops alone, this makes the paper's estimate ΣG / Σ(1 − Γ).
        """
        if end is not self and decay < 1.0:  # A truncation: bootstrap from the value of its end.
            if end is not None and end.denominator != 0.0:
                weight = (1.0 - decay) / end.denominator
                reward += weight * end.numerator
                self.unsupported += weight * end.unsupported
                decay = 1.0
            else:
                self.unsupported += 1.0 - decay
        self.count += 1
        self.numerator += reward
        self.denominator += decay

    def estimate(self) -> float:
        """The value; NaN if there is no segment, or if all of it is unsupported."""
        if self.count and self.unsupported < self.denominator:
            return self.numerator / self.denominator
        return math.nan


_UNTRACKED_VALUE = RunningValue(UNTRACKED)


class Stream:
    """Where one trajectory stands. An estimator that needs to know more subclasses it.

    Attributes:
        state: The state that the next step should leave; None if no fragment is under way.
        at_reset: Whether the next step begins an episode.
        given: The object that `Kernel.update` made ``state`` from.
        value: The running value of ``state``, if the estimator notes it here to save a look-up.
    """

    def __init__(self) -> None:
        self.state: Any = None
        self.at_reset = False
        self.given: Any = None
        self.value: RunningValue | None = None


class EpisodeHistory:
    """What a kernel remembers of episodes, in constant memory.

    It decides what the start value means.

    Attributes:
        starts: The start states of the first `FEW_EPISODES` episodes.
        last_rewards: The rewards of the first `ENOUGH_DRAWS` terminations.
        starts_vary: Whether episodes have begun in more than one state.
        aliased: Whether a ``state_fn`` made the states, so that one may stand for several.
    """

    def __init__(self) -> None:
        self.first_state: Any = None
        self.starts: list[Any] = []
        self.last_rewards: list[float] = []
        self.starts_vary = self.aliased = False
        self.n_ended = self.n_terminated = self.n_gaps = 0

    def see_start(self, state: State) -> None:
        if len(self.starts) < FEW_EPISODES:
            self.starts.append(state)
        if not self.starts_vary and state is not self.starts[0]:
            self.starts_vary = state != self.starts[0]

    def merge(self, other: "EpisodeHistory") -> None:
        if self.first_state is None:
            self.first_state = other.first_state
        self.starts_vary |= other.starts_vary or len({*self.starts, *other.starts}) > 1
        self.starts = [*self.starts, *other.starts][:FEW_EPISODES]
        self.last_rewards = [*self.last_rewards, *other.last_rewards][:ENOUGH_DRAWS]
        self.n_ended += other.n_ended
        self.n_terminated += other.n_terminated
        self.n_gaps += other.n_gaps
        self.aliased |= other.aliased

    def start_states(self) -> tuple[State, ...]:
        """The states whose mean value is the start value; none if episodes must speak for it."""
        if not self.starts:
            return () if self.first_state is None else (self.first_state,)
        if not self.starts_vary:
            return (self.starts[0],)
        few = len(self.starts) < FEW_EPISODES and not self.n_terminated
        return tuple(self.starts) if few else ()

    def snapshot(self) -> Snapshot:
        plain = {name: getattr(self, name) for name in ("first_state", *_COUNTS, *_FLAGS)}
        return plain | {"starts": list(self.starts), "last_rewards": list(self.last_rewards)}

    def restore(self, saved: Snapshot) -> None:
        self.first_state = None if saved["first_state"] is None else to_state(saved["first_state"])
        self.starts = list(map(to_state, saved["starts"]))
        self.last_rewards = list(map(as_reward, saved.get("last_rewards", ())))
        for name in _COUNTS:
            setattr(self, name, as_count(name, saved[name]))
        for name in _FLAGS:
            setattr(self, name, as_flag(name, saved[name]))


class Kernel:
    """All the data of an estimator, and the rule that turns steps into fragments.

    Attributes:
        index: Gives each tracked state a row.
        values: The running values, by row.
        n_chosen: How many states the user asked for, in the first rows; 0 if all are wanted.
        due: The count of steps at which `upkeep` is next called.
        stale: Whether the running values are not kept up with each step, and wait for `refresh`.
        lock: Whoever uses the kernel holds this. `update`, `feed` and `feed_trajectory` take it.
    """

    def __init__(self, gamma: float, max_states: int) -> None:
        self.gamma, self.max_states = gamma, max_states
        self.n_steps = self.n_chosen = 0
        self.index = StateIndex()
        self.rows = self.index.rows
        self.values = [RunningValue(START)]
        self.streams: dict[State, Stream] = {}
        self.history = EpisodeHistory()
        self.due = NEVER
        self.overflowed = self.stale = False
        self.lock = threading.RLock()
        self.acquire, self.release = self.lock.acquire, self.lock.release  # Quicker than `with`.

    def step(
        self,
        stream: Stream,
        state: State,
        reward: float,
        next_state: State,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Take one checked transition of a stream.

        Every step of every source comes through here.
        """
        if state is not stream.state and state != stream.state:
            self.jump(stream, state)
        self.advance(stream, reward, next_state, terminated)
        stream.state = next_state
        self.n_steps += 1
        if self.n_steps >= self.due:
            self.upkeep()
        if terminated and self.history.n_terminated < ENOUGH_DRAWS:
            self.history.last_rewards.append(reward)
        if terminated or truncated:
            self.end_episode(stream, terminated)

    def begin_episode(self, stream: Stream) -> None:
        if stream.state is not None:
            self.end_episode(stream, False)
        stream.at_reset = True

    def jump(self, stream: Stream, state: State) -> None:
        """Start a fragment at ``state``. If one is under way elsewhere, the data has a gap."""
        history = self.history
        if stream.state is not None:
            history.n_gaps += 1
            self.truncate(stream)
        if history.first_state is None:
            history.first_state = state
        if stream.at_reset:
            history.see_start(state)
        self.start_fragment(stream, state)
        stream.at_reset = False

    def end_episode(self, stream: Stream, terminated: bool) -> None:
        if terminated:
            self.history.n_terminated += 1
        else:
            self.truncate(stream)
        self.history.n_ended += 1
        stream.state, stream.at_reset = None, True

    # What each estimator defines.

    def start_fragment(self, stream: Any, state: State) -> None:
        """A fragment begins at ``state``, which is an episode's first if ``stream.at_reset``."""
        raise NotImplementedError

    def advance(self, stream: Any, reward: float, next_state: State, terminated: bool) -> None:
        """The fragment takes a step from ``stream.state``, or from where it began."""
        raise NotImplementedError

    def truncate(self, stream: Any) -> None:
        """The fragment breaks off at ``stream.state``, without a termination."""
        raise NotImplementedError

    # What an estimator may define.

    def make_stream(self) -> Stream:
        return Stream()

    def upkeep(self) -> None:
        """Work that is spread over many steps has fallen `due`."""

    def refresh(self) -> None:
        """`stale` running values are about to be read."""
        raise NotImplementedError

    def bulk(self) -> AbstractContextManager[None]:
        """A context in which steps come with no one reading."""
        return nullcontext()

    def add_successors(self, state_names: list[Any], successors: Successors) -> None:
        """Learn where the pseudo-states of `Steps.uncensored` lead."""

    # The ways in and out.

    def update(
        self, state: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any, name: Any
    ) -> None:
        """`step`, with the arguments as a user gave them."""
        terminated, truncated = as_flag("terminated", terminated), as_flag("truncated", truncated)
        given, one_object = next_state, state is next_state
        if type(state) is not int:
            state = to_state(state)
        if type(next_state) is not int:
            next_state = None if terminated else to_state(next_state)
        checked = as_reward(reward)
        self.acquire()
        try:
            stream = self.stream(name)
            if one_object and given is stream.given and stream.state not in (None, state):
                raise reused_buffer("state and next_state are one object, which has changed")
            stream.given = given
            self.step(stream, state, checked, next_state, terminated, truncated)
        finally:
            self.release()

    def feed(self, names: list[Any], steps: Steps) -> None:
        """`step` for each of some steps of the streams ``names``, which lie end to end.

        Ctrl-C waits for the end of a chunk.
        """
        size, n_passed = max(_STEPS_AT_ONCE, 4 * len(steps.state_names)), 0
        for first in range(0, len(steps), size):
            chunk = steps[first : first + size] if len(steps) > size else steps
            with self.lock, uninterrupted(), self.bulk():
                self.history.aliased |= steps.origin.state_fn is not None
                n_passed = self.take_each(names, n_passed, chunk)

    def take_each(self, streams: list[Any], n_passed: int, steps: Any) -> int:
        """Call `step` for each of the steps.

        Returns how many of the ``streams`` have then been passed.
        """
        stream = self.stream(streams[n_passed])
        stream.given = None
        tracked = self.index.states  # A dict finds the very object that it holds much faster.
        names = [tracked[self.rows[x]] if x in self.rows else x for x in steps.state_names]
        state, reward, next_state = steps.state.data, steps.reward.data, steps.next_state.data
        begins, terminated = steps.begins.data, steps.terminated.data
        truncated, paused = steps.truncated.data, steps.paused.data
        for t in range(len(reward)):
            if begins[t]:
                self.begin_episode(stream)
            self.step(
                stream,
                names[state[t]],
                reward[t],
                names[next_state[t]],
                terminated[t],
                truncated[t],
            )
            if paused[t] and n_passed + 1 < len(streams):
                n_passed += 1
                stream = self.stream(streams[n_passed])
        return n_passed

    def feed_trajectory(self, steps: Steps, terminal: int | None = None) -> None:
        """`feed` all streams of a kept run or a log.

        Args:
            steps: They may be right-censored.
            terminal: The row of a state. If given, episodes end on arriving there, and only there.
        """
        steps, successors = steps.uncensored()
        if terminal is not None:
            arrives, never = steps.next_state == terminal, np.zeros_like(steps.begins)
            steps = replace(steps, begins=never, terminated=arrives)
            successors.next_state[successors.next_state == terminal] = 0
        with self.lock:
            n_streams = np.count_nonzero(steps.paused[: len(steps) - 1]) + 1
            self.feed([self.new_stream() for _ in range(n_streams)], steps)
            if len(successors.state):
                self.add_successors(steps.state_names, successors)

    def read(self, state: State) -> tuple[float, int]:
        """The running value of a state, and its count."""
        value = self.running_value(state)
        return value.estimate(), value.count

    def running_value(self, state: State) -> RunningValue:
        """The running value of a state, which is empty if the state is not tracked."""
        if self.stale:
            self.refresh()
        return self.find(state) or _UNTRACKED_VALUE

    def stream(self, name: Any) -> Stream:
        if type(name) is not int:
            name = to_state(name)
        stream = self.streams.get(name)
        if stream is None:
            stream = self.streams[name] = self.make_stream()
        return stream

    def new_stream(self) -> int:
        """The name of a stream that nobody has yet. It is negative, unlike most users' names."""
        with self.lock:
            name = -len(self.streams) - 1
            while name in self.streams:
                name -= 1
            self.stream(name)
        return name

    def find(self, state: State) -> RunningValue | None:
        row = self.rows.get(state)
        return None if row is None else self.values[row]

    def track(self, state: State) -> RunningValue | None:
        """The running value of ``state``: a new one if there is room, else None."""
        value = self.find(state)
        if value is None:
            if len(self.values) <= self.max_states:
                value = RunningValue(self.index.add(state))
                self.values.append(value)
            elif not self.overflowed:
                self.overflowed = True
                warnings.warn(self.overflow_note(), stacklevel=2)
        return value

    def overflow_note(self) -> Note:
        return Note(
            "too_many_states",
            f"More than max_states={self.max_states:,} states were seen, and the later ones have "
            "no values. The others' values are not affected. To have all, raise the estimator's "
            "max_states; or choose some with states=, or group them with state_fn.",
        )

    # Saving. An estimator extends both methods with what it adds.

    def snapshot(self) -> Snapshot:
        """The kernel's whole state, as arrays and plain data."""
        return {
            "n_steps": self.n_steps,
            "states": self.index.states[1:],
            "overflowed": self.overflowed,
            "history": self.history.snapshot(),
            "streams": [
                {"id": name, "state": stream.state, "at_reset": stream.at_reset}
                for name, stream in self.streams.items()
            ],
        }

    def restore(self, saved: Snapshot) -> None:
        """Fill a new kernel from a `snapshot`, trusting no number in it."""
        n_steps = as_table("n_steps", [saved["n_steps"]], count=Bounds(0, NEVER / 2, whole=True))
        self.n_steps = int(n_steps[0, 0])
        self.overflowed = as_flag("overflowed", saved["overflowed"])
        states = [to_state(state) for state in saved["states"]]
        if len(states) > self.max_states:
            raise ValueError(f"states has {len(states)} entries, but max_states={self.max_states}")
        for state in states:
            self.track(state)
        if self.index.states[1:] != states:
            raise ValueError("states has an entry twice, or does not begin with the chosen ones")

        self.history.restore(saved["history"])

        for entry in saved["streams"]:
            stream = self.stream(entry["id"])
            stream.at_reset = as_flag("at_reset", entry["at_reset"])
            stream.state = None if entry["state"] is None else to_state(entry["state"])
        if len(self.streams) != len(saved["streams"]):
            raise ValueError("streams has an id twice")

    def rows_from(self, least: int) -> Bounds:
        return Bounds(least, len(self.values) - 1, whole=True)

    def value_at(self, stream: Stream, saved_row: Any) -> RunningValue | None:
        """The running value of a restored stream's state, if the stream was tracking that."""
        row = int(as_table("streams", [saved_row], row=self.rows_from(UNTRACKED))[0, 0])
        if stream.state is None or row == UNTRACKED:
            return None
        if self.index.states[row] != stream.state:
            raise ValueError(f"streams: the row {row} is not that of {stream.state!r}")
        return self.values[row]


def row_of(value: RunningValue | None) -> int:
    return UNTRACKED if value is None else value.row
