# cython: boundscheck=False
"""Keeps the latest steps, as typed columns that a step can be written to at almost no cost.

Cython compiles this file, with the types in buffer.pxd. Bounds go unchecked: `write` makes room
first.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.interrupts import uninterrupted
from gym_loop._steps.states import StateIndex
from gym_loop._steps.steps import STEP_COLUMNS, Origin, Steps

ALL_STEPS = 2**60
_COLUMNS = {
    "stream": np.intc,
    **STEP_COLUMNS,
    "success": np.float32,
    "tells_success": bool,
    "observed": np.dtype((np.uint32, 2)),
}
_BYTES_IN_AN_INDEX = 100  # Of a state's entries in a `StateIndex`.
_SPARE_STEPS, _STEPS_PER_HEARING = 1024, 16_384
_NO_COLUMNS = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
_NO_ORIGIN = Origin()

# Takes the rollout, the environment, and some of its steps.
Listener = Callable[[int, int, Steps], None]


class Cursor:
    """The state that a stream's last step led to, which saves its next step a look-up.

    That ``state`` has the ``row`` for as long as the buffer keeps to the same ``index``.
    """

    def __init__(self, stream: int) -> None:
        self.stream, self.row = stream, 0
        self.state: Any = None
        self.index: StateIndex | None = None

    def __reduce__(self) -> Any:
        return Cursor, (self.stream,)


class StepBuffer:
    """The latest ``capacity`` steps of any number of streams, in the order in which they came.

    To keep as many of each stream would not do. Where resets take a call of ``step``, that reaches
    further back in those whose episodes were short, and so favours terminations.

    The columns grow to a quarter more than ``capacity``, and then the oldest steps go together.

    Args:
        capacity: How many steps to keep.
        most_bytes: Keep fewer, if the distinct states and actions would take more than this.
        listener: It is given every step once, at a `flush` and before the step is dropped.

    Attributes:
        n_steps: The rows of the columns that are in use. ``n_heard`` have been to the listener.
        streams: The number of each stream, by its rollout and environment.
    """

    def __init__(
        self,
        capacity: int = ALL_STEPS,
        most_bytes: float = math.inf,
        listener: Listener | None = None,
    ) -> None:
        self.capacity, self.most_bytes = min(capacity, ALL_STEPS), most_bytes
        self.listener, self.origin = listener, _NO_ORIGIN
        self.streams: dict[tuple[int, int], int] = {}
        self.n_steps = self.n_heard = self.n_bytes = 0
        self.columns, self.room = _NO_COLUMNS, 0
        self.use_indices(StateIndex(), StateIndex())

    def stream_of(self, rollout: int, env: int) -> int:
        return self.streams.setdefault((rollout, env), len(self.streams))

    def write(
        self,
        cursor: Cursor,
        state: Any,
        action: Any,
        reward: float,
        next_state: Any,
        terminated: bool,
        truncated: bool,
        begins: bool,
    ) -> None:
        """Append one step. None stands for a state or an action that is not known."""
        if self.n_steps == self.room or self.n_bytes > self.most_bytes:
            self.make_room(1)
        at = self.n_steps
        if state is not cursor.state or cursor.index is not self.states:
            cursor.row = self.state_rows.get(state) or self.new_row(self.states, state)
            cursor.index = self.states
        self.stream[at], self.state[at], self.reward[at] = cursor.stream, cursor.row, reward
        self.action[at] = self.action_rows.get(action) or self.new_row(self.actions, action)
        cursor.row = self.state_rows.get(next_state) or self.new_row(self.states, next_state)
        self.next_state[at], cursor.state = cursor.row, next_state
        if terminated or truncated or begins:  # Rows that are not in use hold zeros.
            self.terminated[at], self.truncated[at], self.begins[at] = terminated, truncated, begins
        self.n_steps = at + 1

    def tell_success(self, success: float) -> None:
        """Record the success of the step just written. NaN means that it has none."""
        if not math.isnan(success):
            self.columns["success"][self.n_steps - 1] = success
            self.columns["tells_success"][self.n_steps - 1] = True

    def observe(self, before: int, after: int) -> None:
        """The fingerprints of the observations that the last step's states were made from."""
        self.observed[2 * self.n_steps - 2], self.observed[2 * self.n_steps - 1] = before, after

    def new_row(self, index: StateIndex, name: Any) -> int:
        if name is None:
            return 0
        if self.most_bytes < math.inf:
            self.n_bytes += _bytes_in_index(name)
        return index.add(name)

    def add(self, rollout: int, envs: Array, steps: Steps) -> None:
        """Append steps that were recorded elsewhere, each by the environment in ``envs``.

        ``most_bytes`` does not apply to them.
        """
        if not len(steps):
            return
        if self.n_steps + len(steps) > self.room:
            self.make_room(len(steps))
        steps = steps.renumbered(self.states, self.actions)
        streams = np.array([self.stream_of(rollout, env) for env in range(envs.max() + 1)], np.intc)
        rows = slice(self.n_steps, self.n_steps + len(steps))
        self.columns["stream"][rows] = streams.take(envs)
        for name in STEP_COLUMNS:
            self.columns[name][rows] = getattr(steps, name)
        if steps.success is not None:
            self.columns["success"][rows] = steps.success
            self.columns["tells_success"][rows] = ~np.isnan(steps.success)
        if steps.observed is not None:
            self.columns["observed"][rows] = steps.observed
        self.origin, self.n_steps = steps.origin, rows.stop

    def steps(self) -> Steps:
        """The kept steps: the streams end to end, with indices of their own."""
        rows, ends_stream = self.by_stream(max(self.n_steps - self.capacity, 0))
        steps = self.select(rows).renumbered(StateIndex(), StateIndex())
        reset_follows = np.append(steps.begins[1:], False)[: len(steps)]
        # After an end with no known reset, steps were lost: what follows begins no episode.
        paused = ends_stream | (steps.ended & ~reset_follows)
        paused[len(steps) - 1 :] = False
        truncated_by_reset = reset_follows & ~steps.ended & ~paused
        return replace(steps, truncated=steps.truncated | truncated_by_reset, paused=paused)

    def sizes(self) -> Array:
        """How many steps each stream has."""
        return np.bincount(self.columns["stream"][: self.n_steps], minlength=len(self.streams))

    def take(self) -> Steps:
        """All steps as they were written, by stream. They are then kept no longer."""
        steps = self.select(self.by_stream(0)[0] if len(self.streams) > 1 else slice(self.n_steps))
        self.columns, self.room, self.n_steps, self.n_heard = _NO_COLUMNS, 0, 0, 0
        self.use_indices(StateIndex(), StateIndex())
        return steps

    def listen(self, listener: Listener) -> None:
        self.listener, self.n_heard = listener, 0

    def flush(self) -> None:
        """Hand the listener the steps that it has not had yet, stream by stream."""
        if self.listener is None or self.n_heard == self.n_steps:
            return
        with uninterrupted():
            rows, ends_stream = self.by_stream(self.n_heard)
            self.n_heard, names = self.n_steps, list(self.streams)
            for stream_rows in np.split(rows, np.flatnonzero(ends_stream) + 1):
                rollout, env = names[self.columns["stream"][stream_rows[0]]]
                self.listener(rollout, env, self.select(stream_rows))

    def forget_states(self) -> None:
        """Make the states of all steps so far unknown."""
        if self.state_rows:
            self.columns["state"][:] = self.columns["next_state"][:] = 0
            self.use_indices(StateIndex(), self.actions)

    def by_stream(self, first: int) -> tuple[Array, Array]:
        """The rows from ``first`` on, by stream; and whether another stream follows each."""
        ranks = np.argsort([self.streams[name] for name in sorted(self.streams)])
        ranks = ranks.astype(np.min_scalar_type(len(ranks)))  # Small types get a radix sort.
        rank = ranks[self.columns["stream"][first : self.n_steps]]
        order = np.argsort(rank, kind="stable")
        rank = rank[order]
        return first + order, np.diff(rank, append=rank[len(rank) - 1 :]) != 0

    def select(self, rows: Array | slice) -> Steps:
        told = self.columns["tells_success"][rows]
        return Steps(
            origin=self.origin,
            state_names=self.states.states,
            action_names=self.actions.states,
            paused=np.zeros(len(told), dtype=bool),
            success=np.where(told, self.columns["success"][rows], np.nan) if told.any() else None,
            observed=self.columns["observed"][rows] if self.origin.state_fn else None,
            **{name: self.columns[name][rows] for name in STEP_COLUMNS},
        )

    def make_room(self, n_more: int) -> None:
        """Make room for ``n_more`` steps, by dropping the oldest or by growing the columns."""
        least_spare = _SPARE_STEPS if self.listener is None else _STEPS_PER_HEARING
        most_room = self.capacity + max(self.capacity // 4, least_spare)
        if self.n_steps + n_more > most_room or self.n_bytes > self.most_bytes:
            with uninterrupted():
                self.flush()
                self.drop_oldest()
        if self.n_steps + n_more > self.room:
            room = max(min(4 * self.room + 16, most_room), self.n_steps + n_more)
            columns = {name: np.zeros(room, kind) for name, kind in _COLUMNS.items()}
            for name, column in columns.items():  # The system gives memory only to what is used.
                column[: self.n_steps] = self.columns[name][: self.n_steps]
            self.use_columns(columns)

    def drop_oldest(self) -> None:
        """Drop the steps beyond the capacity, and the states that only they referred to."""
        first, heavy = max(self.n_steps - self.capacity, 0), self.n_bytes > self.most_bytes
        if heavy:  # Half the bytes go, so that this work is spread over many steps.
            first = max(first, int(np.count_nonzero(self.bytes_from_each() > self.most_bytes / 2)))
        n_kept = self.n_steps - first
        for column in self.columns.values():
            column[:n_kept] = column[first : self.n_steps]
            column[n_kept : self.n_steps] = 0
        self.n_steps = self.n_heard = n_kept
        if heavy or max(len(self.state_rows), len(self.action_rows)) > 2 * n_kept + _SPARE_STEPS:
            states, actions = StateIndex(), StateIndex()
            steps = self.select(np.arange(n_kept)).renumbered(states, actions)
            for name in ("state", "action", "next_state"):
                self.columns[name][:n_kept] = getattr(steps, name)
            self.use_indices(states, actions)

    def bytes_from_each(self) -> Array:
        """For each step, the bytes of the states and actions that it and the later ones need."""
        n = self.n_steps
        last_needed = np.zeros(n + 1)
        for index, names in ((self.states, ("state", "next_state")), (self.actions, ("action",))):
            last_use = np.zeros(len(index.states), dtype=int)  # From 1; 0 for no use.
            for name in names:
                np.maximum.at(last_use, self.columns[name][:n], np.arange(1, n + 1))
            last_needed += np.bincount(last_use, list(map(_bytes_in_index, index.states)), n + 1)
        return np.asarray(last_needed.sum() - np.cumsum(last_needed)[:n])

    def use_columns(self, columns: dict[str, Any]) -> None:
        """Adopt new columns. Steps are written through memory views, which are quicker."""
        views = [column.data for column in columns.values()]
        self.stream, self.state, self.action, self.next_state, self.reward = views[:5]
        self.terminated, self.truncated, self.begins = views[5:8]
        self.observed = columns["observed"].reshape(-1).data
        self.columns, self.room = columns, len(columns["reward"])

    def use_indices(self, states: StateIndex, actions: StateIndex) -> None:
        self.states, self.state_rows = states, states.rows
        self.actions, self.action_rows = actions, actions.rows
        counted = [*states.rows, *actions.rows] if self.most_bytes < math.inf else []
        self.n_bytes = sum(map(_bytes_in_index, counted))

    def __reduce__(self) -> Any:
        columns = {name: column[: self.n_steps] for name, column in self.columns.items()}
        state = columns, self.states, self.actions, self.streams, self.origin, self.n_heard
        return StepBuffer, (self.capacity, self.most_bytes, self.listener), state

    def __setstate__(self, state: Any) -> None:
        columns, states, actions, self.streams, self.origin, self.n_heard = state
        self.use_columns({name: np.array(column) for name, column in columns.items()})
        self.use_indices(states, actions)
        self.n_steps = self.room


def _bytes_in_index(name: Any) -> int:
    return _BYTES_IN_AN_INDEX + _bytes_of(name)


def _bytes_of(name: Any) -> int:
    """An upper bound on a state's memory. A part that several states share counts in each."""
    return sys.getsizeof(name) + (sum(map(_bytes_of, name)) if type(name) is tuple else 0)
