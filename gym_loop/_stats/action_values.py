"""What `evaluate_actions` and `Trajectory.action_values` return."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gym_loop._checks import Array
from gym_loop._core.packed import plain
from gym_loop._core.states import State, short_name, to_state
from gym_loop._policies.altered import ImprovedPolicy
from gym_loop._results import FIELDS, Estimate, StateValues, as_json, details, row_estimate
from gym_loop._text import Page, Printable, format_number, plural

_ROWS_SHOWN = 15


@dataclass(frozen=True)
class Mistake:
    """A state where another action is surely better than what the policy does.

    Attributes:
        state: The state.
        action: What the policy does there; for a random one, the likeliest action but ``better``.
        better: The action that would gain most, among those that are surely better.
        advantage: What taking that once adds to the state's value.
        gain: The rise in the start value if the policy always took it there.
    """

    state: Any
    action: Any
    better: Any
    advantage: Estimate
    gain: float

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        names = {name: as_json(getattr(self, name)) for name in ("state", "action", "better")}
        gain = self.gain if abs(self.gain) < float("inf") else None
        return {**names, "advantage": self.advantage.to_dict(), "gain": gain}


@dataclass(frozen=True, eq=False, repr=False)
class ActionValues(Printable):
    """``result[state, action]`` is the value of taking the action once, then the policy's.

    Attributes:
        values: The state values of the policy itself, whoever took the steps.
        mistakes: At most one for each state, the greatest gain first.
        improved: The policy with its mistakes corrected, which `evaluate` takes. It was chosen from
            these steps, so they would value it too highly: run it afresh.
        notes: What a reader must know; empty when all is well.
    """

    _pairs: tuple[tuple[State, State], ...]
    _q: Array
    _advantages: Array
    _choices: dict[State, State]
    _missed: str
    values: StateValues
    mistakes: tuple[Mistake, ...]
    improved: ImprovedPolicy
    notes: tuple[str, ...]

    def __getitem__(self, pair: tuple[Any, Any]) -> Estimate:
        return row_estimate(self._q[self._position(pair)])

    def advantage(self, state: Any, action: Any) -> Estimate:
        """The action's value minus the state's."""
        return row_estimate(self._advantages[self._position((state, action))])

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((plain(state), plain(action)) for state, action in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def columns(self) -> dict[str, Any]:
        """A row for each pair that was tried, for ``pandas.DataFrame(result.columns())``."""
        pairs, labels = list(self), details(self.values).names.labels
        columns: dict[str, Any] = {"state": [s for s, _ in pairs], "action": [a for _, a in pairs]}
        columns |= dict(zip(FIELDS, self._q.T.copy(), strict=True))
        names = ("advantage", "advantage_stderr", "advantage_low", "advantage_high")
        columns |= dict(zip(names, self._advantages.T.copy(), strict=False))
        columns["count"] = columns["count"].astype(int)
        return columns | ({"label": [labels[state] for state, _ in self._pairs]} if labels else {})

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        return {
            "mistakes": [mistake.to_dict() for mistake in self.mistakes],
            "values": self.values.to_dict(),
            "actions": [
                {"state": as_json(s), "action": as_json(a), **row_estimate(q).to_dict()}
                | {"advantage": row_estimate(advantage).to_dict()}
                for (s, a), q, advantage in zip(self, self._q, self._advantages, strict=True)
            ],
            "notes": list(self.notes),
        }

    @cached_property
    def _positions(self) -> dict[tuple[State, State], int]:
        return {pair: position for position, pair in enumerate(self._pairs)}

    def _position(self, pair: tuple[Any, Any]) -> int:
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise KeyError(f"the key must be a state and an action, got {pair!r}")
        if (key := (to_state(pair[0]), to_state(pair[1]))) not in self._positions:
            raise KeyError(f"the action {key[1]!r} was never tried in state {short_name(key[0])}")
        return self._positions[key]

    def _page(self) -> Page:
        values, name, n = self.values, details(self.values).names, len(self.mistakes)
        table = [["state", "action", "better", "advantage", "gain"]]
        for one in self.mistakes[:_ROWS_SHOWN]:
            gain = format_number(one.gain, abs(self.mistakes[0].gain) / 10)
            actions = map(short_name, (one.action, one.better))
            table.append([name(one.state), *actions, str(one.advantage), gain])
        above = [f"{plural(n, 'mistake')}, by what mending each would add to the start value:"]
        below = [f"And {n - _ROWS_SHOWN:,} more."] * (n > _ROWS_SHOWN)
        below += [
            f"Start value of the policy: {values.start}",
            f"gamma {values.gamma}, {values.confidence * 100:g}% intervals, "
            f"{plural(values.n_steps, 'step')}, {plural(len(values), 'state')}",
        ]
        return Page(above if n else ["No mistakes found.", self._missed], table, below, self.notes)


def choices_of(result: ActionValues) -> dict[State, State]:
    """The policy's likeliest action in each state."""
    return result._choices
