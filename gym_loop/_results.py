"""What estimators return."""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._checks import Array, as_count, check_choice
from gym_loop._core.packed import plain
from gym_loop._core.states import Names, State, sort_order, to_state
from gym_loop._text import Page, Printable, format_number, plural

FIELDS = ("value", "stderr", "low", "high", "count")
_ALL_SHOWN_UP_TO = 30


@dataclass(frozen=True)
class Estimate:
    """A figure with its standard error, its interval, and the number of samples behind it.

    What the data cannot give is NaN.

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
        return {key: x if math.isfinite(x) else None for key, x in asdict(self).items()}

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        """The value alone under a number's format, such as ``.3f``; else the whole text."""
        return format(self.value if set(spec) & set(".,eEfFgG%") else str(self), spec)

    def __str__(self) -> str:
        value, low, high = (
            format_number(x, self.half_width) for x in (self.value, self.low, self.high)
        )
        if math.isnan(self.half_width) and not math.isnan(self.value):
            return f"{value} [no interval]"
        return f"{value} [{low}, {high}]" if self.half_width > 0 else value


NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan, math.nan, 0)


def row_estimate(row: Array) -> Estimate:
    """The estimate in one row of a table whose columns are `FIELDS`."""
    value, stderr, low, high, count = row.tolist()
    return Estimate(value, stderr, low, high, int(count))


@dataclass(frozen=True, eq=False)
class Details:
    """What the package knows of a result, beyond what users see.

    Attributes:
        states: In ascending order.
        table: A row of `FIELDS` for each.
        start_states: The states that the start value speaks of; none if it speaks of the whole
            start distribution.
        span: The size of an unseen outcome that the intervals allow for.
        aliased: Whether a ``state_fn`` made the states.
        doubts: The notes that say why the start value's interval cannot be relied on.
        suspects: The states that fail the Markov check.
        trapped: Whether the data has a trap.
        spreads: The standard deviation of each state's return.
    """

    states: tuple[State, ...]
    table: Array
    start_states: tuple[State, ...] = ()
    reward_range: tuple[float, float] | None = None
    span: float = 0.0
    aliased: bool = False
    exact: bool = False
    has_states: bool = True
    doubts: tuple[str, ...] = ()
    suspects: tuple[State, ...] = ()
    trapped: bool = False
    spreads: Array | None = None
    names: Names = field(default_factory=Names)

    @classmethod
    def of(cls, states: list[State], table: Array, **others: Any) -> "Details":
        order = sort_order(states)
        table = table[order]
        if "spreads" in others:
            others["spreads"] = np.where(np.isnan(table[:, 0]), np.nan, others["spreads"][order])
        table.flags.writeable = False
        return cls(tuple([states[position] for position in order]), table, **others)

    @cached_property
    def positions(self) -> dict[State, int]:
        return {state: position for position, state in enumerate(self.states)}


@dataclass(frozen=True, eq=False, repr=False)
class StateValues(Printable, Mapping[Any, Estimate]):
    """A read-only mapping from state to `Estimate`. A raw observation serves as a key too.

    Attributes:
        start: The value of where episodes began.
        gamma: The discount factor.
        confidence: The level of every interval.
        n_steps: All the steps that the estimator has seen.
        n_episodes: The episodes that have ended.
        notes: What a reader must know; empty when all is well.
    """

    _details: Details
    start: Estimate
    gamma: float
    confidence: float
    n_steps: int
    n_episodes: int
    notes: tuple[str, ...]

    def __getitem__(self, observation: Any) -> Estimate:
        try:
            return row_estimate(self._details.table[self._details.positions[to_state(observation)]])
        except (KeyError, TypeError, ValueError):
            raise KeyError(
                f"no value for {reprlib.repr(observation)}: it was never visited, is terminal, or "
                "is not tracked"
            ) from None

    def __iter__(self) -> Iterator[Any]:
        return map(plain, self._details.states)

    def __len__(self) -> int:
        return len(self._details.states)

    def return_std(self, state: Any) -> float:
        """The standard deviation of the discounted return from ``state``: its risk."""
        self[state]  # Raises if there is no such state.
        spreads = self._details.spreads
        return (
            math.nan
            if spreads is None
            else float(spreads[self._details.positions[to_state(state)]])
        )

    def to_array(self, n: int | tuple[int, ...], field: str = "value") -> Array:
        """One field of `Estimate` for the states 0 to ``n - 1``, NaN where there is none.

        For states that are tuples of integers, ``n`` is a shape. Integers fill a shape row by row.
        """
        check_choice("field", field, FIELDS)
        shape = [as_count("n", side) for side in (n if isinstance(n, tuple | list) else [n])]
        array, own = np.full(shape, np.nan), self._details
        for state, figure in zip(own.states, own.table[:, FIELDS.index(field)], strict=True):
            place: Any = state if isinstance(state, tuple) else (state,)
            target = array if isinstance(state, tuple) else array.reshape(-1)
            if len(place) != target.ndim or not all(type(x) is int for x in place):
                raise TypeError(
                    f"to_array needs integer states, or tuples that fit the shape {n}, got "
                    f"{own.names(state)}: use columns()"
                )
            if all(0 <= x < side for x, side in zip(place, target.shape, strict=True)):
                target[place] = figure
        return array

    def columns(self) -> dict[str, Any]:
        """Columns of equal length, for ``pandas.DataFrame(result.columns())``."""
        columns = dict(zip(FIELDS, self._details.table.T.copy(), strict=True))
        columns |= {"count": columns["count"].astype(int), **self._labels()}
        return {"state": list(self), **columns}

    def _labels(self) -> dict[str, Any]:
        labels = self._details.names.labels
        return {"label": [labels[state] for state in self._details.states]} if labels else {}

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        labels = self._details.names.labels
        return {
            "start": self.start.to_dict(),
            "states": [
                {"state": as_json(plain(state)), **row_estimate(row).to_dict()}
                | ({"label": labels[state]} if labels else {})
                for state, row in zip(self._details.states, self._details.table, strict=True)
            ],
            "gamma": self.gamma,
            "confidence": self.confidence,
            "n_steps": self.n_steps,
            "n_episodes": self.n_episodes,
            "notes": list(self.notes),
        }

    def _headlines(self) -> list[str]:
        starts = self._details.start_states
        where = f" (state {self._details.names(starts[0])})" if len(starts) == 1 else ""
        facts = [f"gamma {self.gamma}"]
        if self._details.exact:
            facts.append("exact")
        else:
            facts += [f"{self.confidence * 100:g}% intervals", plural(self.n_steps, "step")]
            facts += [plural(self.n_episodes, "episode")]
            facts += [plural(len(self), "state")] * self._details.has_states
        if self._details.reward_range:
            facts.append("rewards seen from {:g} to {:g}".format(*self._details.reward_range))
        return [f"Start value{where}: {self.start}", ", ".join(facts)]

    def _shown(self) -> dict[int, str]:
        """The positions to print, each with the reason if not all are."""
        if len(self) <= _ALL_SHOWN_UP_TO:
            return dict.fromkeys(range(len(self)), "")
        values, counts = self._details.table[:, [0, -1]].T
        ranked = np.argsort(-values, kind="stable")[: np.count_nonzero(~np.isnan(values))].tolist()
        best, worst = dict.fromkeys(ranked[:5], "best"), dict.fromkeys(ranked[5:][-5:], "worst")
        often = np.argsort(-counts, kind="stable")[:20].tolist()
        often = [position for position in often if position not in best | worst][:10]
        return (
            dict.fromkeys(often, "first" if self._details.exact else "most visited") | best | worst
        )

    def _page(self, exact: "StateValues | None" = None) -> Page:
        own, shown = self._details, self._shown()
        rows = {own.states[position]: row_estimate(own.table[position]) for position in shown}
        widths = sorted(row.half_width for row in rows.values() if row.half_width > 0)
        sizes = [abs(row.value) for row in rows.values() if math.isfinite(row.value)]
        resolution = widths[len(widths) // 4] if widths else max(sizes, default=0) / 1000
        table = [["state", "value", "low", "high", "count"]]
        for state, row in rows.items():
            figures = [format_number(x, resolution) for x in (row.value, row.low, row.high)]
            table.append([own.names(state), *figures, f"{row.count:,}"])
        if own.exact:
            table = [line[:2] for line in table]
        headlines, below = self._headlines(), []
        if exact is not None:
            headlines.insert(1, f"Exact start value: {exact.start}")
            truths = ["exact", *(format_number(exact[state].value, resolution) for state in rows)]
            table = [[*line, truth] for line, truth in zip(table, truths, strict=True)]
        if len(self) > len(rows):
            table = [
                [*line, why] for line, why in zip(table, ["why", *shown.values()], strict=True)
            ]
            below = [f"Those are {len(rows)} of {len(self):,} states: columns() has them all."]
        return Page(headlines, table, below, self.notes)


def details(result: StateValues) -> Details:
    return result._details


def fields_of(result: StateValues) -> dict[str, Any]:
    """The arguments that make ``result`` again, for a result that has more."""
    return {one.name: getattr(result, one.name) for one in fields(StateValues)}


def with_notes(
    result: StateValues, notes: Sequence[str], doubts: Sequence[str] = (), **changes: Any
) -> StateValues:
    more = replace(result._details, doubts=(*result._details.doubts, *doubts), **changes)
    return replace(result, _details=more, notes=(*result.notes, *notes))


def text_beside(result: StateValues, exact: StateValues | None) -> str:
    return result._page(exact).text()


def as_json(state: State) -> Any:
    return [as_json(part) for part in state] if isinstance(state, tuple) else state
