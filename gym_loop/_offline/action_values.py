"""What `evaluate_actions` and `Trajectory.action_values` return."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, format_number, plural
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.results import Estimate, Estimates, StateValues
from gym_loop._offline.episodes import EpisodeValuation
from gym_loop._policies.base import PolicyTable
from gym_loop._policies.improved import ImprovedPolicy
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import State, short_name, to_state

NO_MISTAKES_SHOWN = "These steps cannot show any mistakes. The note below says why."
_ROWS_SHOWN = 12
_NOTHING = 0.001  # Of the greatest gain.


@dataclass(frozen=True)
class Mistake:
    """A state where another action is surely better than what the policy does.

    Attributes:
        state: The state.
        action: What the policy does there; for a random one, the likeliest action but ``better``.
        better: The action that would gain most, among those that are surely better.
        advantage: What taking that once adds to the state's value.
        gain: The rise in the start value if the policy always took it there. It is infinite
            if, at gamma 1, episodes would then never end, and NaN if action masks vary in a state.
    """

    state: Any
    action: Any
    better: Any
    advantage: Estimate
    gain: float

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        return fields_as_json(self)


@dataclass(frozen=True, eq=False, repr=False)
class ActionValues(Printable):
    """``result[state, action]`` is the value of taking the action once, then the policy's.

    Attributes:
        values: The state values of the policy itself, whoever took the steps.
        mistakes: At most one for each state, the greatest gain first.
        improved: The policy with its mistakes corrected, to evaluate, to call, or to use as an
            SB3 model. It was chosen from these steps, so they value it too highly: run it afresh,
            or pass ``fitted=True``.
        notes: What a reader must know; empty when all is well.
    """

    values: StateValues
    mistakes: tuple[Mistake, ...]
    improved: ImprovedPolicy = field(repr=False)
    notes: tuple[Note, ...]
    _pairs: tuple[tuple[State, State], ...]
    _q: Estimates
    _advantages: Estimates
    _table: PolicyTable
    _episodes: EpisodeValuation
    _fitted: bool
    _missed: str = NO_MISTAKES_SHOWN  # What it means that none is named.
    _too_few: str = ""  # Where the steps are too few to tell, if anywhere.

    @cached_property
    def episode_return(self) -> Estimate:
        """The policy's undiscounted return within the time limit, as `EpisodeAverages` has it."""
        return self._episodes.estimate("episode_return", self.values.confidence, self._fitted)

    def __getitem__(self, pair: tuple[Any, Any]) -> Estimate:
        return self._q[self._position(pair)]

    def advantage(self, state: Any, action: Any) -> Estimate:
        """The action's value minus the state's.

        Args:
            state: A state, or the observation that stands for it.
            action: An action that was tried in that state.
        """
        return self._advantages[self._position((state, action))]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((unpack(state), unpack(action)) for state, action in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def columns(self) -> dict[str, Any]:
        """A row for each pair that was tried, for ``pandas.DataFrame(result.columns())``."""
        advantages = self._advantages.columns()
        columns = {
            "state": [state for state, _ in self],
            "action": [action for _, action in self],
            **self._q.columns(),
            "advantage": advantages["value"],
            **{f"advantage_{name}": advantages[name] for name in ("stderr", "low", "high")},
        }
        if labels := self.values._names.labels_of([state for state, _ in self._pairs]):
            columns["label"] = labels
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN and lists for tuples."""
        actions = [
            dict(self._q[i].to_dict(), state=state, action=action, advantage=self._advantages[i])
            for i, (state, action) in enumerate(self._pairs)
        ]
        return fields_as_json(self, episode_return=self.episode_return, actions=actions)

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
        """The costliest mistakes; or, if there are none, how large one could have been missed."""
        values = self.values
        greatest = max((x.gain for x in self.mistakes if math.isfinite(x.gain)), default=0)
        costly = [one for one in self.mistakes if not one.gain <= _NOTHING * greatest]
        table = [["state", "action", "better", "advantage", "gain"]]
        for one in costly[:_ROWS_SHOWN]:
            gain = "unbounded" if one.gain == math.inf else format_number(one.gain, greatest / 10)
            actions = map(short_name, (one.action, one.better))
            table.append([values._names(one.state), *actions, str(one.advantage), gain])
        above, below, n = textwrap.wrap(self._missed, 88), [], len(costly)
        if costly:
            above = [
                f"{plural(n, 'mistake')}, by what correcting each would add to the start value:"
            ]
        elif self.mistakes:
            verdict = self._too_few or "No mistakes found that the start value suffers from."
            above = textwrap.wrap(verdict, 88)
        if n > _ROWS_SHOWN:
            below.append(f"And {n - _ROWS_SHOWN:,} more.")
        if n_idle := len(self.mistakes) - n:
            below.append(f"Not shown: {n_idle:,} in states that the policy hardly ever reaches.")
        if costly and self._too_few:
            below += textwrap.wrap(self._too_few, 88)
        below += [
            f"Start value of the policy: {values.start}",
            f"gamma {values.gamma}, {values.confidence * 100:g}% intervals, "
            f"{plural(values.n_steps, 'step')}, {plural(len(values), 'state')}",
        ]
        return Page(above, table, below, self.notes)
