"""Checks the columns that users give, and reads them as `Steps`."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gym_loop._base.checks import MAX_REWARD, Array, as_flag, as_reward
from gym_loop._steps.states import StateIndex, to_state
from gym_loop._steps.steps import Origin, Steps

_CHUNK = 2**15
_INTEGERS = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4"]))
_NAMES = ("states", "next_states", "actions")
_NOTHING = object()
_NO_ORIGIN = Origin()
_EXACT_IN_A_FLOAT = 2**53
_TOO_LONG_TO_STAND_STILL = 32  # Rows.


def read_columns(*, may_stop: bool = False, **given: Any) -> Iterator[Steps]:
    """The steps, in chunks so that memory stays small. A bad row raises before the first.

    A step that terminates needs no next state, nor does a truncated one if the data ``may_stop``.
    """
    columns = {
        name: as_column(name, column)
        for name, column in given.items()
        if column is not None or name in ("states", "rewards", "next_states")
    }
    n = len(columns["states"])
    if any(len(column) != n for column in columns.values()):
        lengths = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"the columns must have one length, got {lengths}")
    all_integers = all(_is_integers(columns[name]) for name in _NAMES if name in columns)
    for first in range(_CHUNK, n, _CHUNK):  # A dry run of all chunks but the first.
        chunk = _Chunk(columns, first, may_stop)
        if all_integers:
            chunk.numbers()
        else:
            chunk.steps()
    for first in range(0, n, _CHUNK):
        yield _Chunk(columns, first, may_stop).steps()


class _Chunk:
    """Some rows of the user's columns, which are checked and converted together."""

    def __init__(self, columns: dict[str, Any], first: int, may_stop: bool) -> None:
        self._columns = {name: column[first : first + _CHUNK] for name, column in columns.items()}
        self._first, self._may_stop = first, may_stop

    def steps(self) -> Steps:
        """The rows as `Steps`. A row that ends its episode may lack its next state."""
        rewards, terminated, truncated = self.numbers()
        if not _is_integers(self._columns["next_states"]):
            for name in ("states", "next_states"):
                self._refuse_one_buffer(name, terminated | truncated)
            self._columns["next_states"] = after = list(_as_list(self._columns["next_states"]))
            for row in np.flatnonzero(terminated | (truncated & self._may_stop)).tolist():
                after[row] = _NOTHING if is_missing(after[row]) else after[row]
        states, rows = self._states("states", "next_states")
        n = len(rewards)
        actions, action = [None], np.zeros(n, np.intc)
        if "actions" in self._columns:
            actions, action = self._states("actions")
        return Steps(
            origin=_NO_ORIGIN,
            state_names=states,
            action_names=actions,
            state=rows[:n],
            action=action,
            reward=rewards,
            next_state=rows[n:],
            terminated=terminated,
            truncated=truncated,
            begins=np.zeros(n, bool),
            paused=np.zeros(n, bool),
        )

    def numbers(self) -> list[Array]:
        """The checked rewards, terminations and truncations."""
        rewards = self._numeric("rewards")
        if rewards is not None:
            rewards = rewards.astype(float, copy=False)
        if rewards is None or not -MAX_REWARD <= rewards.min() <= rewards.max() <= MAX_REWARD:
            rewards = np.array(self._by_row("rewards", as_reward))
        numbers = [rewards]
        for name in ("terminated", "truncated"):
            flags = self._numeric(name) if name in self._columns else np.zeros(len(rewards), bool)
            if flags is None or (flags.dtype != bool and (flags != (flags != 0)).any()):
                flags = np.array(self._by_row(name, partial(as_flag, name)))
            numbers.append(flags.astype(bool, copy=False))
        return numbers

    def _refuse_one_buffer(self, name: str, ended: Array) -> None:
        """Raise if each episode's rows are one object, as when observations were not copied."""
        column = self._columns[name]
        if not isinstance(column[0], np.ndarray | list | dict):
            return
        rows = np.flatnonzero(~ended[:-1])
        if len(rows) >= _TOO_LONG_TO_STAND_STILL and all(column[t] is column[t + 1] for t in rows):
            raise reused_buffer(f"{name} holds one object for all the steps of each episode")

    def _numeric(self, name: str) -> Array | None:
        """The rows as a flat array, if they are plain numbers."""
        try:
            array = np.asarray(self._columns[name])
        except ValueError:  # The rows differ in shape.
            return None
        return array.ravel() if array.dtype.kind in "biuf" and array.size == len(array) else None

    def _states(self, *names: str) -> tuple[list[Any], Array]:
        """The states of an index, and the rows in it of some columns, end to end."""
        columns = [self._columns[name] for name in names]
        if all(map(_is_integers, columns)):
            both = np.concatenate(columns, dtype=np.int64)
            least, greatest = int(both.min()), int(both.max())
            if greatest - least < len(both):
                both -= least
                both += 1
                return [None, *range(least, greatest + 1)], both.astype(np.intc)
            distinct, rows = np.unique(both, return_inverse=True)
            return [None, *distinct.tolist()], rows.astype(np.intc) + 1
        index, entries = StateIndex(), [entry for column in columns for entry in _as_list(column)]

        def row(entry: object) -> int:
            return 0 if entry is _NOTHING else index.add(to_state(entry))

        try:
            found = list(
                map({raw: row(raw) for raw in dict.fromkeys(entries)}.__getitem__, entries)
            )
        except (TypeError, ValueError):  # One is unhashable, or is no state.
            found = [found for name in names for found in self._by_row(name, row)]
        return index.states, np.array(found, dtype=np.intc)

    def _by_row(self, name: str, clean: Callable[[Any], Any]) -> list[Any]:
        """Clean a column one entry at a time, so that an error can name its row."""
        cleaned: list[Any] = []
        try:
            for entry in _as_list(self._columns[name]):
                cleaned.append(clean(entry))
        except (TypeError, ValueError) as error:
            row = f"{name}, row {self._first + len(cleaned)}"
            if is_missing(entry):
                raise ValueError(f"{row}: the value is missing, got {entry!r}") from None
            raise type(error)(f"{row}: {error}") from None
        return cleaned


def reused_buffer(symptom: str) -> ValueError:
    return ValueError(
        f"{symptom}. If the environment reuses its observation's buffer, each step has overwritten "
        "the one before: copy each observation as it comes"
    )


def is_missing(entry: object) -> bool:
    if type(entry) is tuple:
        return any(map(is_missing, entry))
    not_a_number = isinstance(entry, float | np.floating) and entry != entry
    return bool(not_a_number or entry is None or type(entry).__name__ in ("NAType", "NaTType"))


def as_column(name: str, column: Any) -> Any:
    """One column as an array or a list, from any of the types that table libraries have."""
    if type(column) is np.ndarray and column.ndim:
        return column
    if hasattr(column, "to_pylist") and getattr(column, "null_count", False):
        return column.to_pylist()  # An array would fill in the nulls of an Arrow dictionary.
    if np.ma.is_masked(column):
        return column.tolist()  # Masked entries become None.
    if hasattr(column, "__array__") and (array := np.asarray(column)).ndim:
        rounded = array.dtype.kind == "f" and (np.abs(array) >= _EXACT_IN_A_FLOAT).any()
        return _exactly(column) if rounded else array
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Sequence):
        raise TypeError(f"{name} must have one entry per step, got {reprlib.repr(column)}")
    return column if isinstance(column, list | tuple) else list(column)


def _exactly(column: Any) -> list[Any]:
    """A column as a list, since an array would round large integers beside a float."""
    if hasattr(column, "columns"):
        names = getattr(column, "column_names", column.columns)
        return list(zip(*(_exactly(column[name]) for name in names), strict=True))
    method = next(name for name in ("to_pylist", "to_list", "tolist") if hasattr(column, name))
    return list(getattr(column, method)())


def _is_integers(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype in _INTEGERS


def _as_list(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    return list(map(tuple, column.tolist())) if column.ndim == 2 else column.tolist()
