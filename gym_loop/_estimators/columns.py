"""Reads the columns given to `update_batch`, a chunk at a time."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gym_loop._arrays import rank
from gym_loop._checks import MAX_REWARD, Array, as_flag, as_reward
from gym_loop._states import State, to_state


class Steps(NamedTuple):
    """Clean transitions. ``here`` and ``there`` are positions in ``names``."""

    names: list[State]
    here: Array
    rewards: Array
    there: Array
    terminated: Array
    truncated: Array

    def transitions(self) -> Iterator[tuple[State, float, State, bool, bool]]:
        here, rewards, there, *flags = (column.tolist() for column in self[1:])
        name = self.names.__getitem__
        return zip(map(name, here), rewards, map(name, there), *flags, strict=True)


class Columns:
    """The five columns, as the user gave them."""

    def __init__(
        self, states: Any, rewards: Any, next_states: Any, terminated: Any, truncated: Any
    ) -> None:
        given = {"states": states, "rewards": rewards, "next_states": next_states}
        flags = {"terminated": terminated, "truncated": truncated}
        given |= {name: column for name, column in flags.items() if column is not None}
        self._columns = {name: _as_column(name, column) for name, column in given.items()}
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns must have one length, got {lengths}")

    def __len__(self) -> int:
        return len(self._columns["states"])

    def check(self, first: int, last: int) -> None:
        """Raise what `read` would."""
        self._numbers(first, last)
        if not all(_is_integers(self._columns[name]) for name in ("states", "next_states")):
            self._states(first, last)

    def read(self, first: int, last: int) -> Steps:
        rewards, terminated, truncated = self._numbers(first, last)
        names, codes = self._states(first, last)
        n = len(rewards)
        return Steps(names, codes[:n], rewards, codes[n:], terminated, truncated)

    def _numbers(self, first: int, last: int) -> list[Array]:
        rewards = self._numeric("rewards", first, last)
        if rewards is None or not float(np.abs(rewards).max()) <= MAX_REWARD:
            rewards = np.array(self._by_row("rewards", first, last, as_reward))
        numbers = [rewards.astype(float, copy=False)]
        for name in ("terminated", "truncated"):
            flags = np.zeros(len(rewards), dtype=bool)
            if name in self._columns:
                given = self._numeric(name, first, last)
                if given is None or (given.dtype != bool and not np.isin(given, (0, 1)).all()):
                    given = np.array(self._by_row(name, first, last, partial(as_flag, name)))
                flags = given.astype(bool, copy=False)
            numbers.append(flags)
        return numbers

    def _numeric(self, name: str, first: int, last: int) -> Array | None:
        """The rows as a flat array, if they are plain numbers."""
        try:
            array = np.asarray(self._columns[name][first:last])
        except ValueError:  # The rows differ in shape.
            return None
        return array.ravel() if array.dtype.kind in "biuf" and array.size == len(array) else None

    def _states(self, first: int, last: int) -> tuple[list[State], Array]:
        """The distinct states, and the position among them of each state, then each next state."""
        both = [self._columns[name][first:last] for name in ("states", "next_states")]
        if all(map(_is_integers, both)):
            distinct, codes = rank(np.concatenate(both, dtype=np.int64))
            return distinct.tolist(), codes
        observations = [*_as_list(both[0]), *_as_list(both[1])]
        try:
            states = {raw: to_state(raw) for raw in dict.fromkeys(observations)}
        except (TypeError, ValueError):  # One is unhashable, or is no state.
            observations = self._by_row("states", first, last, to_state)
            observations += self._by_row("next_states", first, last, to_state)
            states = {state: state for state in observations}
        positions: dict[State, int] = {}
        code = {raw: positions.setdefault(state, len(positions)) for raw, state in states.items()}
        return list(positions), np.fromiter(map(code.__getitem__, observations), np.intp)

    def _by_row(self, name: str, first: int, last: int, clean: Callable[[Any], Any]) -> list[Any]:
        cleaned: list[Any] = []
        try:
            for entry in _as_list(self._columns[name][first:last]):
                cleaned.append(clean(entry))
        except (TypeError, ValueError) as error:
            missing = entry is None or type(entry).__name__ in ("NAType", "NaTType")
            row = f"{name}, row {first + len(cleaned)}"
            if missing:
                raise ValueError(f"{row}: the value is missing, got {entry!r}") from None
            raise type(error)(f"{row}: {error}") from None
        return cleaned


def _as_column(name: str, column: Any) -> Any:
    if np.ma.is_masked(column):
        return column.tolist()  # Masked entries become None.
    if hasattr(column, "__array__") and np.ndim(column):
        return np.asarray(column)
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Sequence):
        raise TypeError(f"{name} must have one entry per step, got {reprlib.repr(column)}")
    return column if isinstance(column, list | tuple) else list(column)


def _is_integers(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and np.can_cast(column.dtype, "i8")


def _as_list(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    return list(map(tuple, column.tolist())) if column.ndim == 2 else column.tolist()
