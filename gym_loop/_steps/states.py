"""Observations as states: hashable, plain, and equal whenever the observations are."""

import hashlib
import math
import reprlib
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import GraphInstance

from gym_loop._base.notes import Note
from gym_loop._base.text import format_label, some
from gym_loop._steps.packed import LEAST_SIZE, Packed, pack, unpack

State: TypeAlias = int | float | str | Packed | tuple["State", ...]
StateFn: TypeAlias = Callable[[Any], Any]

START = 0  # The row of the start value. States have the rows from 1 on.
UNTRACKED = -1  # The row of a state that has none.
TRUNCATIONS = -2  # The row whose cells count where runs of steps were truncated.
AFTER = "\0after"  # Begins the pseudo-states that stand for what follows a censored step.


class StateIndex:
    """Numbers states from 1 on, as they come. Row 0 stands for no state."""

    def __init__(self, states: Iterable[State] = ()) -> None:
        self.states: list[Any] = [None, *states]
        self.rows: dict[State, int] = {state: i for i, state in enumerate(self.states) if i}

    def add(self, state: State) -> int:
        """The row of ``state``, new or old."""
        row = self.rows.setdefault(state, len(self.states))
        if row == len(self.states):
            self.states.append(state)
        return row

    def keep(self, rows: list[int]) -> None:
        """Forget all other states, and number these anew."""
        kept = StateIndex([self.states[row] for row in rows])
        self.states = kept.states
        self.rows.clear()
        self.rows.update(kept.rows)


def to_state(observation: Any) -> State:
    """The plain value that names an observation. A state names itself.

    >>> to_state(np.array([[1, 2], [3, 4]], dtype=np.int8))
    ((1, 2), (3, 4))
    >>> to_state({"y": np.int64(2), "x": 1.0})
    (('x', 1), ('y', 2))
    """
    if type(observation) is int or type(observation) is str or type(observation) is Packed:
        return observation
    if isinstance(observation, tuple | list | bytes):
        if isinstance(observation, GraphInstance):  # It may have no edges.
            observation = [() if part is None else part for part in observation]
        state: State = pack(tuple([x if type(x) is int else to_state(x) for x in observation]))
        return state
    large = type(observation) is np.ndarray and observation.size >= LEAST_SIZE
    if large and np.can_cast(observation.dtype, np.int64):
        return Packed.of(observation)
    if hasattr(observation, "tolist") and not isinstance(observation, np.longdouble):
        return to_state(observation.tolist())
    if isinstance(observation, int):
        return int(observation)
    if isinstance(observation, float):
        if not math.isfinite(observation):
            raise ValueError(f"a state cannot be missing or infinite, got {observation}")
        return int(observation) if observation.is_integer() else observation
    if isinstance(observation, str):
        return str.__str__(observation)
    if isinstance(observation, Mapping):
        pairs = [(to_state(key), to_state(part)) for key, part in observation.items()]
        return to_state(sorted(pairs, key=lambda pair: repr(pair[0])))
    raise TypeError(
        "a state must be a number, a string, or a tuple, list, array or dict of them, "
        f"got {reprlib.repr(observation)}"
    )


def fingerprint(observation: Any) -> int:
    """A small number that tells observations apart, for those that are not kept themselves.

    >>> fingerprint({"a": 1, "b": "x"}) == fingerprint({"b": "x", "a": np.float32([1])})
    True
    """
    if type(observation) is int:
        return zlib.crc32(struct.pack("d", observation))  # As for an array, but sooner.
    if isinstance(observation, Mapping):
        observation = [observation[key] for key in sorted(observation, key=repr)]
    if isinstance(observation, tuple | list):
        observation = np.array([fingerprint(part) for part in observation])
    if not isinstance(observation, np.ndarray | np.number | np.bool_ | int | float):
        return zlib.crc32(ascii(observation).encode())
    block = np.asarray(observation)
    if block.size < LEAST_SIZE and block.dtype.kind in "biuf":
        block = block.astype(float)  # One observation can come as several types.
    return zlib.crc32(block.tobytes())


def to_states(states: Any) -> tuple[State, ...]:
    """The distinct states in a ``states`` argument, in order."""
    if isinstance(states, str | bytes) or not isinstance(states, Iterable):
        raise TypeError(f"states must be a list of states, such as [{states!r}], got {states!r}")
    distinct = tuple(dict.fromkeys(map(to_state, states)))
    if not distinct:
        raise ValueError(f"states must hold at least one state, or be None, got {states!r}")
    return distinct


def sort_order(states: list[State]) -> list[int]:
    """Positions in ascending order of state; by ``repr`` where kinds of state are mixed."""
    try:
        return sorted(range(len(states)), key=states.__getitem__)
    except TypeError:
        return sorted(range(len(states)), key=lambda position: repr(states[position]))


def is_pseudo_state(state: State) -> bool:
    return type(state) is tuple and state[:1] == (AFTER,)


def has_fraction(state: State) -> bool:
    return any(map(has_fraction, state)) if isinstance(state, tuple) else isinstance(state, float)


_LONGEST = 60


def short_name(observation: Any) -> str:
    """A state as Python writes it. A long one gets its beginning, and a hash of the whole."""
    state = to_state(observation)
    whole, outline = repr(state), _outline(state)
    if len(state if isinstance(state, str) else whole) <= _LONGEST:
        return whole
    tag = hashlib.blake2b(whole.encode(), digest_size=3).hexdigest()
    return f"{outline if len(outline) <= _LONGEST - 8 else outline[: _LONGEST - 11] + '...'} #{tag}"


def _outline(state: State) -> str:
    if isinstance(state, Packed):
        shape = state.array().shape
        return f"{'x'.join(map(str, shape))} array" if shape[1:] else f"{shape[0]:,} numbers"
    return f"({', '.join(map(_outline, state))})" if isinstance(state, tuple) else repr(state)


class StateNames:
    """Gives states their names in tables and notes, by ``label_fn`` if there is one.

    It remembers the labels, so that a result holds them as plain text.

    A ``label_fn`` that fails must not cost the run: that state keeps its usual name, with a note.
    """

    def __init__(self, label_fn: Callable[[Any], Any] | None = None) -> None:
        if label_fn is not None and not callable(label_fn):
            raise TypeError(f"label_fn must be a function of the state, got {label_fn!r}")
        self._label_fn = label_fn
        self.labels: dict[State, str] = {}
        self.notes: list[Note] = []

    def __call__(self, observation: Any) -> str:
        """The name of a state, on one line."""
        self.learn([state := to_state(observation)])
        return format_label(self.labels[state]) if state in self.labels else short_name(state)

    def is_readable(self, state: State) -> bool:
        """Whether a state's name shows all of it, or else is the user's own label."""
        return state in self.labels or short_name(state) == repr(state)

    def learn(self, states: Iterable[State]) -> "StateNames":
        """Ask ``label_fn`` for the labels of any new states."""
        if self._label_fn is None:
            return self
        for state in states:
            if state not in self.labels:
                try:
                    self.labels[state] = str(self._label_fn(unpack(state)))
                except Exception as error:
                    self.labels[state] = name = short_name(state)
                    failure = f"label_fn failed for the state {name}, left as it is: {error!r}"
                    self.notes = self.notes or [Note("label_failed", failure)]
        return self

    def some(self, states: Sequence[Any]) -> str:
        """The names of the first few states, and where to see any that is abbreviated."""
        text = some(states, self)
        if all(self.is_readable(to_state(state)) for state in states[:4]):
            return text
        return f"{text}; a result's columns() has the whole state beside each such label"

    def labels_of(self, states: Sequence[State]) -> list[str] | None:
        """The label of each state; None where the states are their own names."""
        if self.labels:
            return [self.labels[state] for state in states]
        return None if all(map(self.is_readable, states)) else list(map(short_name, states))

    def frozen(self, states: Iterable[State]) -> "StateNames":
        """A copy with the labels of ``states``, and no function that could change or fail to
        pickle.
        """
        copy = StateNames()
        copy.labels, copy.notes = dict(self.learn(states).labels), list(self.notes)
        return copy
