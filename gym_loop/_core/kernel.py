"""What a step means for every estimator: the one place that knows of episodes, gaps and streams.

A subclass sees only unbroken runs of clean steps: `open`, then `advance` for each step, then `cut`
unless the last one terminated. Cython compiles this file, with the types in kernel.pxd.
"""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

from gym_loop._checks import as_number
from gym_loop._core.states import START, State, StateIndex, to_state
from gym_loop._text import plural

FEW_EPISODES = 30


@dataclass(slots=True)
class History:
    """Counts, in constant memory.

    Attributes:
        starts: The start states of the first `FEW_EPISODES` episodes.
        starts_vary: Whether episodes have begun in more than one state.
        aliased: Whether a source made its states with a ``state_fn``.
    """

    first_state: "State | None" = None
    starts: list[State] = field(default_factory=list)
    starts_vary: bool = False
    n_ended: int = 0
    n_terminated: int = 0
    n_gaps: int = 0
    aliased: bool = False

    def merge(self, other: "History") -> None:
        if self.first_state is None:
            self.first_state = other.first_state
        self.starts_vary |= other.starts_vary or len({*self.starts, *other.starts}) > 1
        self.starts = [*self.starts, *other.starts][:FEW_EPISODES]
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

    def starts_are_mixed_up(self) -> bool:
        """With many gaps, the row after an episode's end may be the middle of another."""
        return self.starts_vary and 0 < self.n_ended < 100 * self.n_gaps

    def notes(self) -> list[str]:
        if self.first_state is None:
            return ["No steps have been seen."]
        notes = []
        if self.n_gaps:
            notes.append(
                f"The data has {plural(self.n_gaps, 'gap')}, where a step did not start from the "
                "last step's next state. Each was treated as a cut. If trajectories take turns, "
                "give each its own stream=, or sort the rows by episode."
                + " There is no start value, since it is unclear where episodes begin."
                * self.starts_are_mixed_up()
            )
        if self.n_ended > 1 and not self.starts:
            notes.append(
                "Episodes have ended, but none is known to have begun, so the start value is just "
                "the first state's. Call begin_episode for a stream that starts at a reset."
            )
        return notes


MAX_REWARD = _MAX_REWARD = 1e100  # Squares of returns must stay finite.
NEVER = 2**62


def as_flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    flag = as_number(name, value)
    if flag not in (0, 1):
        raise ValueError(f"{name} must be True, False, 1 or 0, got {value!r}")
    return bool(flag)


def as_reward(value: Any) -> float:
    if type(value) is not float:
        if not isinstance(value, int):
            value = as_number("reward", value)
        elif value.bit_length() > 1000:  # It would not even be a float.
            raise _bad_reward(value)
    reward = float(value)
    if not -_MAX_REWARD <= reward <= _MAX_REWARD:
        raise _bad_reward(value)
    return reward


def _bad_reward(value: float) -> ValueError:
    return ValueError(f"reward must be finite and within ±{MAX_REWARD:g}, got {value}")


class Tally:
    """A row's running value, ``numerator / denominator``, from ``count`` finished segments.

    ``guessed / denominator`` of it rests on ends that have no value.
    """

    __slots__ = ("count", "denominator", "guessed", "numerator", "row")

    def __init__(self, row: int) -> None:
        self.row, self.count = row, 0
        self.numerator = self.denominator = self.guessed = 0.0

    def add(self, end: "Tally | None", reward: float, decay: float) -> None:
        """With loops alone, this makes the paper's estimate ΣG / Σ(1 − Γ)."""
        if end is not self and decay < 1.0:  # A cut: the end's value stands for the rest.
            if end is not None and end.denominator != 0.0:
                weight = (1.0 - decay) / end.denominator
                reward += weight * end.numerator
                self.guessed += weight * end.guessed
                decay = 1.0
            else:
                self.guessed += 1.0 - decay
        self.count += 1
        self.numerator += reward
        self.denominator += decay


class Mark:
    """An open segment: its stream's figures, and the estimator's step, when it began.

    Its G is (stream.total − total)/discount, and its Γ is stream.discount/discount. The step is −1
    while no segment is open. ``listed`` says whether it is in its stream's ``open``.
    """

    __slots__ = ("clock", "discount", "listed", "step", "tally", "total")
    total: float
    discount: float
    clock: int

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.step, self.listed = -1, False


class Stream:
    """Where one trajectory stands.

    Attributes:
        state: The state that the next step should leave; None if nothing is under way.
        at_reset: Whether the next step begins an episode.
        total: The discounted reward since this sum last restarted.
        discount: The discount since then.
        clock: The steps that this stream has taken.
        marks: Marks by state, and under None that of the episode.
        open: Those that have begun.
        mark: The one that the next step begins; None if its state is not tracked.
        tally: For TD, that of the state.
        waiting, rewards: For TD, the tally and the reward of each step that waits for its update.
    """

    def __init__(self) -> None:
        self.state: Any = None
        self.at_reset = False
        self.total, self.discount, self.clock = 0.0, 1.0, 0
        self.marks: dict[Any, Mark] = {}
        self.open: list[Mark] = []
        self.mark: Mark | None = None
        self.tally: Tally | None = None
        self.waiting: list[Tally | None] = []
        self.rewards: list[float] = []


class Kernel:
    """All that an estimator knows.

    Attributes:
        tallies: The running values, by row.
        chosen: How many states the user asked for, in the first rows; 0 if all are wanted.
        schedule: Its ``run`` is called when `due` steps have been seen.
        stale: Whether data has come in bulk, so that the tallies wait for the schedule.
    """

    def __init__(self, gamma: float, max_states: int) -> None:
        self.gamma, self.max_states = gamma, max_states
        self.n_steps = self.chosen = 0
        self.index = StateIndex()
        self.rows = self.index.rows
        self.tallies = [Tally(START)]
        self.streams: dict[State, Stream] = {}
        self.history = History()
        self.schedule: Any = None
        self.due = NEVER
        self.overflowed = self.stale = False

    def step(
        self,
        stream: Stream,
        state: State,
        reward: float,
        next_state: State,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if state is not stream.state and state != stream.state:
            self.join(stream, state)
        self.advance(stream, reward, next_state, terminated)
        stream.state = next_state
        self.n_steps += 1
        if self.n_steps >= self.due:
            self.schedule.run(self)
        if terminated or truncated:
            self.end_episode(stream, terminated)

    def update(
        self, state: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any, name: Any
    ) -> None:
        """`step`, with the arguments as a user gave them."""
        terminated, truncated = as_flag("terminated", terminated), as_flag("truncated", truncated)
        if type(state) is not int:
            state = to_state(state)
        if type(next_state) is not int:
            next_state = None if terminated else to_state(next_state)
        checked = as_reward(reward)
        self.step(self.stream(name), state, checked, next_state, terminated, truncated)

    def run(self, stream: Stream, steps: Any) -> None:
        """`step` for each of some `Steps`."""
        own = self.index.states  # A dict finds the very object that it holds much faster.
        states = [own[self.rows[state]] if state in self.rows else state for state in steps.states]
        rewards = steps.rewards.data
        here, there, begins = steps.here.data, steps.there.data, steps.begins.data
        terminated, truncated = steps.terminated.data, steps.truncated.data
        for t in range(len(rewards)):
            if begins[t]:
                self.begin_episode(stream)
            self.step(
                stream, states[here[t]], rewards[t], states[there[t]], terminated[t], truncated[t]
            )

    def read(self, state: State) -> tuple[float, int]:
        """The running value of a state, and its count."""
        if self.stale:
            self.schedule.refresh(self)
        row = self.rows.get(state)
        if row is None:
            return math.nan, 0
        tally = self.tallies[row]
        if tally.count and tally.guessed < tally.denominator:
            return tally.numerator / tally.denominator, tally.count
        return math.nan, tally.count

    def stream(self, name: Any) -> Stream:
        if type(name) is not int:
            name = to_state(name)
        stream = self.streams.get(name)
        if stream is None:
            stream = self.streams[name] = Stream()
        return stream

    def begin_episode(self, stream: Stream) -> None:
        if stream.state is not None:
            self.end_episode(stream, False)
        stream.at_reset = True

    def join(self, stream: Stream, state: State) -> None:
        """Start a run of steps at ``state``. If one is under way elsewhere, the data has a gap."""
        history = self.history
        if stream.state is not None:
            history.n_gaps += 1
            self.cut(stream)
        if history.first_state is None:
            history.first_state = state
        if stream.at_reset:
            if len(history.starts) < FEW_EPISODES:
                history.starts.append(state)
            history.starts_vary |= state != history.starts[0]
        self.open(stream, state)
        stream.at_reset = False

    def end_episode(self, stream: Stream, terminated: bool) -> None:
        if terminated:
            self.history.n_terminated += 1
        else:
            self.cut(stream)
        self.history.n_ended += 1
        stream.state, stream.at_reset = None, True

    def find(self, state: State) -> Tally | None:
        row = self.rows.get(state)
        return None if row is None else self.tallies[row]

    def admit(self, state: State) -> Tally | None:
        """The tally of ``state``: a new one if there is room, else None."""
        tally = self.find(state)
        if tally is None:
            if len(self.tallies) <= self.max_states:
                tally = Tally(self.index.add(state))
                self.tallies.append(tally)
            elif not self.overflowed:
                self.overflowed = True
                warnings.warn(self.overflow_note(), stacklevel=2)
        return tally

    def overflow_note(self) -> str:
        return (
            f"More than max_states={self.max_states:,} states were seen. Later ones are passed "
            "over: raise max_states, choose some states, or group them with state_fn."
        )

    def open(self, stream: Stream, state: State) -> None:
        """A run begins at ``state``; it is an episode's first state if ``stream.at_reset``."""
        raise NotImplementedError

    def advance(self, stream: Stream, reward: float, next_state: State, terminated: bool) -> None:
        raise NotImplementedError

    def cut(self, stream: Stream) -> None:
        """The run breaks off at ``stream.state``."""
        raise NotImplementedError
