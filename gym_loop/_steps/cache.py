"""Finds the state of an observation by its bytes, one at a time or a whole batch at once.

Cython compiles this file, with the types in cache.pxd.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_loop._steps.states import State, has_fraction, to_state

_MOST_BYTES = 2**22
_BYTES_OF_AN_ENTRY = 150
_ARRAY, _NUMBERS = np.ndarray, (int, float, np.number, np.bool_)
_DICT, _TUPLE = spaces.Dict, spaces.Tuple


class StateCache:
    """Maps the bytes of observations to states, so that each distinct one is converted once.

    Equal observations give the very same object.

    Only states of whole numbers and text are found here: the others mostly never come again. When
    it is full it starts afresh, so its memory does not grow with the states.

    Attributes:
        form: The keys, types and shapes of the latest batch, which give its bytes their meaning.
    """

    def __init__(self) -> None:
        self.states: dict[Any, State] = {}
        self.form: Any = None
        self.n_bytes = 0

    def find(self, observation: Any) -> Any:
        """The state of an observation; None if it has a fraction, or is no state at all."""
        if type(observation) is not _ARRAY and not isinstance(observation, dict):
            return _whole_state(observation)  # A key would cost as much as the state itself.
        key = key_of(observation)
        state = self.states.get(key)
        if state is None:
            state = self.learn(key, observation)
        return state

    def find_all(self, space: Any, batch: Any, n: int) -> list[Any]:
        """`find` for each of a batch of ``n`` in ``space``. All are None unless it is arrays."""
        if type(batch) is _ARRAY and batch.ndim == 1 and batch.dtype.kind in "iu":
            states: list[Any] = batch.tolist()
            return states
        arrays: list[Any] = []
        form = _gather(space, batch, n, arrays)
        if form is None:
            return [None] * n
        if form != self.form:
            self.forget()
            self.form = form
        # A row of this table has the bytes of one observation.
        data = arrays[0].tobytes() if len(arrays) == 1 else _side_by_side(arrays, n)
        width, known, states = len(data) // n, self.states, []
        for i in range(n):
            key = data[i * width : (i + 1) * width]
            state = known.get(key)
            if state is None:
                state = self.learn(key, row_of(space, batch, i))
            states.append(state)
        return states

    def learn(self, key: Any, observation: Any) -> Any:
        state = _whole_state(observation)
        if state is not None and key is not None:
            if self.n_bytes > _MOST_BYTES:
                self.forget()
            self.states[key] = state
            self.n_bytes += _BYTES_OF_AN_ENTRY + 2 * _n_bytes(key)
        return state

    def forget(self) -> None:
        self.states.clear()
        self.n_bytes = 0

    def __reduce__(self) -> Any:
        return StateCache, ()


def key_of(observation: Any) -> Any:
    """A hashable key that is equal only for equal observations; None if there is no quick one."""
    if type(observation) is _ARRAY:
        dtype = observation.dtype
        return None if dtype.hasobject else (observation.tobytes(), dtype, observation.shape)
    if isinstance(observation, dict):
        parts = [tuple(observation)]
        values = list(observation.values())
    elif type(observation) is tuple:
        parts, values = [()], list(observation)
    else:
        is_plain = type(observation) is str or isinstance(observation, _NUMBERS)
        return observation if is_plain else None
    for value in values:
        key = key_of(value)
        if key is None:
            return None
        parts.append(key)
    return tuple(parts)


def _whole_state(observation: Any) -> Any:
    try:
        state = to_state(observation)
    except (TypeError, ValueError):  # The caller knows what to say.
        return None
    return None if has_fraction(state) else state


def _gather(space: Any, batch: Any, n: int, arrays: list[Any]) -> Any:
    """Appends the arrays of a batch, and returns its form; None unless they are all of numbers."""
    if type(batch) is _ARRAY:
        arrays.append(batch)
        dtype, shape = batch.dtype, batch.shape
        return (dtype, shape) if dtype.kind in "biuf" and shape[:1] == (n,) else None
    if isinstance(batch, dict) and isinstance(space, _DICT):
        names: Any = space.spaces
    elif type(batch) is tuple and isinstance(space, _TUPLE):
        names = range(len(space.spaces))
    else:
        return None
    form = []
    for name in names:
        part_form = _gather(space.spaces[name], batch[name], n, arrays)
        if part_form is None:
            return None
        form.append((name, part_form))
    return form or None


def _side_by_side(arrays: list[Any], n: int) -> bytes:
    columns = [np.ascontiguousarray(array).reshape(n, -1).view(np.uint8) for array in arrays]
    return bytes(np.concatenate(columns, axis=1).tobytes())


def row_of(space: Any, batch: Any, i: int) -> Any:
    """One observation of a batch, where ``space`` is that of one."""
    if type(batch) is not _ARRAY:
        if isinstance(space, _DICT) and isinstance(batch, Mapping):
            return {name: row_of(part, batch[name], i) for name, part in space.items()}
        if isinstance(space, _TUPLE):
            return tuple(
                [row_of(part, part_batch, i) for part, part_batch in zip(space, batch, strict=True)]
            )
        if not hasattr(batch, "__array__"):
            return batch[i]
        batch = np.asarray(batch)
    return batch.item(i) if batch.ndim == 1 else batch[i]


def _n_bytes(key: Any) -> int:
    if type(key) is tuple:
        return sum(map(_n_bytes, key))
    return len(key) if isinstance(key, bytes | str) else 8
