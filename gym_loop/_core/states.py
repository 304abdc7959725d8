"""Observations as states: hashable, plain, and equal whenever the observations are."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import GraphInstance

from gym_loop._core.packed import LEAST_SIZE, Packed, pack

State: TypeAlias = "int | float | str | Packed | tuple[State, ...]"
StateFn: TypeAlias = Callable[[Any], Any]

START = 0  # The row of the start value. States have the rows from 1 on.
UNTRACKED = -1  # The row of a state that has none.
CUTS = -2  # The row whose cells count where runs of steps were cut.
AFTER = "\0after"  # Begins the made-up states that stand for what follows where a log stops.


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


def has_fraction(state: State) -> bool:
    return any(map(has_fraction, state)) if isinstance(state, tuple) else isinstance(state, float)
