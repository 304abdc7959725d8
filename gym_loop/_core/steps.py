"""The one form that checked transitions take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.states import StateIndex

_COLUMNS = ("here", "rewards", "there", "terminated", "truncated", "begins", "paused", "taken")


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """Transitions in the order taken, in 24 bytes each.

    Attributes:
        states, actions: The ``states`` of a `StateIndex` each. Some may go unused.
        here, there: The row of the state that each step leaves and reaches, as C ints.
        begins: Whether a reset is known to have come just before.
        paused: Whether the next step is another stream's.
        taken: The row of each action; 0 if it was not kept.
    """

    states: list[Any]
    actions: list[Any]
    here: Array
    rewards: Array
    there: Array
    terminated: Array
    truncated: Array
    begins: Array
    paused: Array
    taken: Array

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, which: Any) -> "Steps":
        return replace(self, **{name: getattr(self, name)[which] for name in _COLUMNS})

    @property
    def ended(self) -> Array:
        """Whether each step is the last of an episode."""
        ended: Array = self.terminated | self.truncated
        return ended

    @property
    def firsts(self) -> Array:
        """Whether each step starts an unbroken run."""
        firsts = self.begins.copy()
        firsts[:1] = True
        firsts[1:] |= (self.ended | self.paused)[:-1] | (self.there[:-1] != self.here[1:])
        return firsts

    def streams(self) -> list["Steps"]:
        bounds = [0, *(np.flatnonzero(self.paused[:-1]) + 1).tolist(), len(self)]
        return [self[first:last] for first, last in pairwise(bounds)]

    def renumbered(self, states: StateIndex, actions: StateIndex) -> "Steps":
        """The same steps, with rows of other indices, which grow as needed."""
        here, there = _renumber(self.states, states, self.here, self.there)
        (taken,) = _renumber(self.actions, actions, self.taken)
        return replace(
            self, states=states.states, actions=actions.states, here=here, there=there, taken=taken
        )


def _renumber(old: list[Any], index: StateIndex, *columns: Array) -> list[Array]:
    if old is index.states:
        return list(columns)
    rows = np.zeros(len(old), np.intc)
    for column in columns:
        rows[column] = 1
    rows[0] = 0
    used = np.flatnonzero(rows)
    rows[used] = [index.add(old[row]) for row in used.tolist()]
    return [rows[column] for column in columns]


def join(parts: Sequence[Steps]) -> Steps:
    """Steps end to end, with indices of their own."""
    states, actions = StateIndex(), StateIndex()
    parts = [part.renumbered(states, actions) for part in (NO_STEPS, *parts)]
    columns = (np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS)
    return Steps(states.states, actions.states, *columns)


NO_STEPS = Steps([None], [None], *(np.zeros(0, kind) for kind in "idi????i"))
