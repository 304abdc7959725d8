"""What every reader of a log is asked for, and what it gives back."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._steps.columns import is_missing
from gym_loop._steps.states import to_state


class Key(NamedTuple):
    """A column that is wanted: the argument of `read_log`, and a name that it gave."""

    argument: str
    name: Any


class Coded(NamedTuple):
    """A dictionary-encoded column, whose entry i is ``values[codes[i]]``."""

    values: list[Any]
    codes: Array


Column: TypeAlias = Array | Coded  # An array is of numbers, flags or times.


@dataclass
class Part:
    """The rows of one file or table, but for those that are blank.

    Attributes:
        path: None for a table.
        n_records: The rows after the header, blank or not, counted apart from the columns.
        lines: The line on which each row begins, in a file of text.
        rows: The number of each row in a table, if some were blank.
        untyped: The columns whose text may stand for numbers.
        remarks: What to warn of.
    """

    path: str | None
    columns: dict[Key, Column]
    n_records: int
    n_blank: int = 0
    lines: Array | None = None
    rows: Array | None = None
    untyped: set[Key] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.n_records - self.n_blank

    def where(self, position: int, name: Any) -> str:
        cell = f"column {name!r}, row {position if self.rows is None else self.rows[position]}"
        if self.lines is not None:
            return f"{self.path}, line {self.lines[position]}: {cell}"
        return cell if self.path is None else f"{self.path}: {cell}"


class Wanted:
    """The columns that `read_log` was given. None stands for an optional one of the same name."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.keys: list[Key] = []
        self.required: list[Key] = []
        for argument, given in arguments.items():
            names = given if isinstance(given, list | tuple) else [given]
            several = argument in ("state", "episode", "time", "next_state")
            if not names or (len(names) > 1 and not several):
                raise ValueError(f"{argument} must name one column, got {given!r}")
            if given is None:
                self.keys.append(Key(argument, argument))
            else:
                keys = [Key(argument, name) for name in names]
                self.keys += keys
                self.required += keys
        self._folded = {_fold(key.name) for key in self.keys}

    def may_be(self, name: Any) -> bool:
        return _fold(name) in self._folded

    def lacking(self, names: Sequence[Any]) -> list[Key]:
        folded = set(map(_fold, names))
        return [key for key in self.required if _fold(key.name) not in folded]

    def matches(self, names: Sequence[Any], path: str | None) -> dict[Key, list[int]]:
        """The positions of each in ``names``: of the exact name, or else in any letter case."""
        for argument, name in self.lacking(names):
            shown = reprlib.Repr()
            shown.maxlist, shown.maxstring = 50, 80
            raise ValueError(
                f"{path or 'the log'} has no column {name!r}: pass {argument}= one of "
                f"{shown.repr(list(names))}. If those are not its columns, it needs a header"
            )
        found = {
            key: [i for i, own in enumerate(names) if own == key.name]
            or [i for i, own in enumerate(names) if _fold(own) == _fold(key.name)]
            for key in self.keys
        }
        return {key: positions for key, positions in found.items() if positions}

    def positions(self, names: Sequence[Any], path: str | None) -> dict[Key, int]:
        """`matches`, where each must have only one."""
        found = self.matches(names, path)
        for key, positions in found.items():
            if len(positions) > 1:
                raise ambiguous(key, [names[i] for i in positions], path)
        return {key: positions[0] for key, positions in found.items()}


def ambiguous(key: Key, names: list[Any], path: str | None) -> ValueError:
    return ValueError(
        f"{key.argument}={key.name!r} fits several columns of {path or 'the log'}: {names}"
    )


def _fold(name: Any) -> str:
    return str(name).strip().casefold()


class Encoder:
    """Builds a `Coded` column, a chunk at a time."""

    def __init__(self) -> None:
        self._codes: defaultdict[Any, int] = defaultdict(count().__next__)
        self._chunks = [np.zeros(0, np.intc)]

    def extend(self, entries: Sequence[Any]) -> None:
        try:
            self._add(entries)
        except TypeError:  # Some are lists or dicts.
            self._add(map(_hashable, entries))

    def _add(self, entries: Iterable[Any]) -> None:
        self._chunks.append(np.fromiter(map(self._codes.__getitem__, entries), np.intc))

    def column(self) -> Coded:
        return Coded(list(self._codes), np.concatenate(self._chunks))


def encode(entries: Sequence[Any]) -> Coded:
    encoder = Encoder()
    encoder.extend(entries)
    return encoder.column()


def _hashable(entry: Any) -> Any:
    if not isinstance(entry, list | tuple | Mapping | np.ndarray):
        return entry
    try:
        return to_state(entry)
    except (TypeError, ValueError):
        return as_name(entry)


def as_name(value: Any) -> Any:
    """A value as a state, an action or an id; None if any part of it is missing."""
    if type(value) is int or type(value) is str:
        return value
    if is_missing(value):
        return None
    if isinstance(value, np.ndarray):
        return as_name(value.tolist())
    if isinstance(value, Mapping):
        named = {key: as_name(part) for key, part in value.items()}
        return None if None in named.values() else to_state(named)
    if isinstance(value, list | tuple):
        parts = list(map(as_name, value))
        return None if None in parts else to_state(parts)
    if isinstance(value, Decimal):
        whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if whole else as_name(float(value))
    try:
        return to_state(value)
    except TypeError:  # Dates and UUIDs serve as names too.
        return str(value)
    except ValueError:  # It is infinite.
        return None


def length(column: Column) -> int:
    return len(column.codes if isinstance(column, Coded) else column)
