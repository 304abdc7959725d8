"""What estimators return."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array, as_count, check_choice
from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, format_number, plural, table_resolution
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.ranges import NO_REWARDS, RewardRange
from gym_loop._intervals.tails import Tail
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import State, StateNames, to_state
from gym_loop._steps.steps import NO_FACTS, Facts

FIELDS = ("value", "stderr", "low", "high", "count")
_ALL_SHOWN_UP_TO, _EXTREMES_SHOWN, _OFTEN_SHOWN = 24, 3, 4


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error, its interval, and the number of samples behind it.

    What the data cannot give is NaN.

    Attributes:
        value: The point estimate.
        stderr: Its standard error. The interval is wider than this alone calls for, since it also
            allows for outcomes that were not seen.
        low: The lower bound of the confidence interval. It may be infinite, and may be known where
            ``value`` is NaN.
        high: The upper bound, likewise.
        count: The number of samples behind it: visits for a state, and episodes for an average.

    >>> print(Estimate(value=0.5421, stderr=0.006, low=0.5301, high=0.5541, count=2300))
    0.542 [0.530, 0.554]
    """

    value: float
    stderr: float
    low: float
    high: float
    count: int

    @property
    def half_width(self) -> float:
        """Half the interval's width."""
        return (self.high - self.low) / 2

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN."""
        return fields_as_json(self)

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        """The value alone under a number's format, such as ``.3f``; else the whole text."""
        return format(self.value if set(spec) & set(".,eEfFgG%") else str(self), spec)

    def __str__(self) -> str:
        resolution = self.half_width
        if resolution == math.inf:  # It is bounded on one side at most.
            resolution = min(self.value - self.low, self.high - self.value, abs(self.value) or 1)
        value, low, high = (format_number(x, resolution) for x in (self.value, self.low, self.high))
        if math.isnan(self.value) and self.half_width > 0:
            return f"unknown [{low}, {high}]"
        if math.isnan(self.half_width) and not math.isnan(self.value):
            return f"{value} [no interval]"
        return f"{value} [{low}, {high}]" if self.half_width > 0 else value


NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan, math.nan, 0)


def with_bounds(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Some estimates as flat entries: each name, and that name with ``_low`` and ``_high``."""
    row: dict[str, float] = {}
    for name, estimate in estimates.items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row


@dataclass(frozen=True, eq=False)
class Estimates:
    """The fields of many an `Estimate`, as one array each."""

    value: Array
    stderr: Array
    low: Array
    high: Array
    count: Array

    @classmethod
    def bare(cls, value: Any, count: Any) -> "Estimates":
        """Estimates that have values and counts, but no intervals."""
        unknown = np.full(len(value), np.nan)
        return cls(np.array(value, dtype=float), unknown, unknown, unknown, np.array(count, int))

    @classmethod
    def of(cls, one: Estimate) -> "Estimates":
        return cls(*[np.array([getattr(one, name)]) for name in FIELDS])

    @property
    def width(self) -> Array:
        return np.asarray(self.high - self.low)

    def __getitem__(self, position: int) -> Estimate:
        value, stderr, low, high, count = (getattr(self, name)[position] for name in FIELDS)
        return Estimate(float(value), float(stderr), float(low), float(high), int(count))

    def take(self, positions: Any) -> "Estimates":
        """The estimates at some positions, where −1 gives `NO_ESTIMATE`."""
        positions = np.asarray(positions, dtype=int)
        columns = (np.append(getattr(self, name), getattr(NO_ESTIMATE, name)) for name in FIELDS)
        return Estimates(*[column[positions] for column in columns])

    def replaced(self, where: Array, others: "Estimates") -> "Estimates":
        """A copy that has the ``others`` in the places of the mask ``where``."""
        pairs = ((getattr(others, name), getattr(self, name)) for name in FIELDS)
        return Estimates(*[np.where(where, theirs, ours) for theirs, ours in pairs])

    def withheld(self) -> "Estimates":
        return Estimates.bare(np.full(len(self.value), np.nan), self.count)

    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name).copy() for name in FIELDS}


NO_ESTIMATES = Estimates.bare([], [])


@dataclass(frozen=True, eq=False, repr=False)
class StateValues(Printable, Mapping[Any, Estimate]):
    """A read-only mapping from state to `Estimate`. A raw observation serves as a key too.

    Attributes:
        start: The start value: the discounted return to expect from a reset, with no time limit.
        gamma: The discount factor.
        confidence: The level of every interval.
        n_steps: All the steps that the estimator has seen.
        n_episodes: The episodes that have ended.
        notes: What a reader must know; empty when all is well.
        start_is_monte_carlo: Whether `start` had to be a plain mean of the episodes' returns.
    """

    _: KW_ONLY
    start: Estimate
    gamma: float
    confidence: float
    n_steps: int
    n_episodes: int
    notes: tuple[Note, ...]
    start_is_monte_carlo: bool = False

    _states: tuple[State, ...] = ()  # In ascending order.
    _estimates: Estimates = NO_ESTIMATES
    _return_stds: Array | None = None
    _names: StateNames = field(default_factory=StateNames)
    _start_states: tuple[State, ...] = ()  # Empty if `start` is of the whole start distribution.
    _monte_carlo: frozenset[State] = frozenset()
    _tail: Tail | None = None
    _reward_range: RewardRange = NO_REWARDS
    _aliased: bool = False  # Whether a state_fn made the states.
    _is_truncated: bool = False  # Whether a time limit has ended an episode.
    _exact: bool = False
    _has_states: bool = True
    _has_traps: bool = False  # Whether the policy can get stuck in a loop of states.
    _facts: Facts = NO_FACTS
    _start_notes: tuple[Note, ...] = ()  # Those of `notes` that speak of this very start value.
    _beyond_truncations: Note | None = None  # Among those, the one on truncations that it rests on.
    _why_no_start: Note | None = None  # Why the start value cannot be relied on, if it cannot.

    def __getitem__(self, observation: Any) -> Estimate:
        return self._estimates[self._position(observation)]

    def __iter__(self) -> Iterator[Any]:
        return map(unpack, self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StateValues):
            return super().__eq__(other)
        ours, theirs = self.to_dict(), other.to_dict()  # In these, NaN equals NaN.
        shared = (ours.keys() & theirs.keys()) - {"notes", "note_codes"}
        return all(ours[key] == theirs[key] for key in shared)

    @property
    def monte_carlo(self) -> tuple[Any, ...]:
        """The states whose value is the mean return after a visit, which needs no Markov state."""
        return tuple([unpack(state) for state in self._states if state in self._monte_carlo])

    def return_std(self, state: Any) -> float:
        """The standard deviation of the discounted return from ``state``: its risk.

        Args:
            state: A state, or the observation that stands for it.
        """
        position = self._position(state)
        if self._return_stds is None or math.isnan(self._estimates.value[position]):
            return math.nan
        return float(self._return_stds[position])

    def to_array(self, n: int | tuple[int, ...], field: str = "value") -> Array:
        """One field of `Estimate` for the states 0 to ``n - 1``, NaN where there is none.

        Args:
            n: The number of states, or a shape. Integer states fill a shape row by row, and a tuple
                of integers is an index into it.
            field: ``"value"``, ``"stderr"``, ``"low"``, ``"high"`` or ``"count"``.
        """
        check_choice("field", field, FIELDS)
        shape = [as_count("n", side) for side in (n if isinstance(n, tuple | list) else [n])]
        array = np.full(shape, np.nan)
        for state, number in zip(self._states, getattr(self._estimates, field), strict=True):
            place: Any = state if isinstance(state, tuple) else (state,)
            target = array if isinstance(state, tuple) else array.reshape(-1)
            if len(place) != target.ndim or not all(type(x) is int for x in place):
                raise TypeError(
                    f"to_array needs integer states, or tuples that fit the shape {n}, got "
                    f"{self._names(state)}: use columns()"
                )
            if all(0 <= x < side for x, side in zip(place, target.shape, strict=True)):
                target[place] = number
        return array

    def columns(self) -> dict[str, Any]:
        """Columns of equal length, for ``pandas.DataFrame(result.columns())``."""
        columns = {"state": list(self), **self._estimates.columns()}
        if labels := self._names.labels_of(self._states):
            columns["label"] = labels
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        states = [
            {"state": state, **self._estimates[position].to_dict()}
            for position, state in enumerate(self._states)
        ]
        if labels := self._names.labels:
            states = [{**entry, "label": labels[entry["state"]]} for entry in states]
        return fields_as_json(self, states=states, monte_carlo=self.monte_carlo)

    def _with_notes(self, *notes: Note) -> "StateValues":
        """A copy with these notes before its own."""
        return replace(self, notes=tuple(dict.fromkeys([*notes, *self.notes])))

    def _without_start(self, why: Note) -> "StateValues":
        """A copy whose start value is withheld, for the reason in the note ``why``."""
        start = replace(NO_ESTIMATE, count=self.start.count)
        return replace(self, start=start, _why_no_start=why)._with_notes(why)

    def _without_states(self) -> "StateValues":
        return replace(self, _estimates=self._estimates.withheld())

    def _with_start(
        self, start: Estimate, is_monte_carlo: bool, beyond_truncations: Note | None, *notes: Note
    ) -> "StateValues":
        """A copy with another start value, whose notes take the place of those on the old one."""
        new = (*notes, *filter(None, [beyond_truncations]))
        return replace(
            self,
            start=start,
            start_is_monte_carlo=is_monte_carlo,
            notes=(*(note for note in self.notes if note not in self._start_notes), *new),
            _start_notes=new,
            _beyond_truncations=beyond_truncations,
        )

    def _with_tail(self, tail: Tail | None) -> "StateValues":
        """A copy whose intervals have no end on the side of a heavy ``tail``."""
        if tail is None:
            return self
        start, estimates = tail.opened(self.start), tail.opened(self._estimates)
        return replace(self, start=start, _estimates=estimates, _tail=tail)._with_notes(tail.note())

    @cached_property
    def _positions(self) -> dict[State, int]:
        return {state: position for position, state in enumerate(self._states)}

    def _position(self, observation: Any) -> int:
        try:
            return self._positions[to_state(observation)]
        except (KeyError, TypeError, ValueError):
            raise KeyError(
                f"no value for {reprlib.repr(observation)}: it was never visited, is terminal, or "
                "is not tracked"
            ) from None

    def _headlines(self) -> list[str]:
        """The lines above the printed table: the start value, and what it rests on."""
        starts = self._start_states
        where = ""
        if len(starts) == 1 and self._names.is_readable(starts[0]):
            where = f" (state {self._names(starts[0])})"
        if self._is_truncated:
            where += ", with the time limit lifted"
        facts = [f"gamma {self.gamma}"]
        if self._exact:
            facts.append("exact")
        else:
            facts.append(f"{self.confidence * 100:g}% intervals")
            facts += [plural(self.n_steps, "step"), plural(self.n_episodes, "episode")]
            if self._has_states:
                facts.append(plural(len(self), "state"))
        if self._reward_range != NO_REWARDS:
            facts.append("rewards seen from {:g} to {:g}".format(*self._reward_range))
        return [f"Start value{where}: {self.start}", ", ".join(facts)]

    def _shown(self) -> dict[int, str]:
        """The positions of the states to print. If not all are printed, each has its reason."""
        if not any(map(self._names.is_readable, self._states[:_ALL_SHOWN_UP_TO])):
            return {}
        if len(self) <= _ALL_SHOWN_UP_TO:
            return dict.fromkeys(range(len(self)), "")
        values, counts = self._estimates.value, self._estimates.count
        ranked = np.argsort(-values, kind="stable")[: np.count_nonzero(~np.isnan(values))].tolist()
        best = dict.fromkeys(ranked[:_EXTREMES_SHOWN], "best")
        worst = dict.fromkeys(ranked[_EXTREMES_SHOWN:][-_EXTREMES_SHOWN:], "worst")
        often = np.argsort(-counts, kind="stable")[:_ALL_SHOWN_UP_TO].tolist()
        often = [position for position in often if position not in best | worst][:_OFTEN_SHOWN]
        return dict.fromkeys(often, "first" if self._exact else "most visited") | best | worst

    def _page(self, exact: "StateValues | None" = None) -> Page:
        """The headlines and a table of states, with a column of ``exact`` values if given."""
        shown = self._shown()
        rows = {self._states[position]: self._estimates[position] for position in shown}
        resolution = table_resolution(
            [np.fmax(row.value, row.low) for row in rows.values()],
            [row.half_width for row in rows.values()],
        )
        table = [["state", "value", "low", "high", "count"]]
        for state, row in rows.items():
            numbers = [format_number(x, resolution) for x in (row.value, row.low, row.high)]
            mark = "*" if state in self._monte_carlo else ""
            table.append([self._names(state) + mark, *numbers, f"{row.count:,}"])
        if self._exact:
            table = [line[:2] for line in table]
        headlines, below = self._headlines(), []
        if exact is not None:
            headlines.insert(-1, f"Exact start value: {exact.start}")
            truths = ["exact", *(format_number(exact[state].value, resolution) for state in rows)]
            table = [[*line, truth] for line, truth in zip(table, truths, strict=True)]
        if len(self) and not rows:
            below = [
                "The states are too long to print. columns() has them, and label_fn can name them."
            ]
        elif len(self) > len(rows):
            reasons = ["why", *shown.values()]
            table = [[*line, why] for line, why in zip(table, reasons, strict=True)]
            below = [f"Those are {len(rows)} of {len(self):,} states: columns() has them all."]
        return Page(headlines, table, below, self.notes)
