"""The one form that checked transitions take."""

from dataclasses import dataclass, replace
from typing import Any

from gym_loop._checks import Array

_COLUMNS = ("here", "rewards", "there", "terminated", "truncated", "begins")


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """Transitions in the order taken.

    Attributes:
        states: The states of a `StateIndex`.
        here, there: The row in it that each step leaves and reaches, as C ints.
        begins: Whether a reset is known to have come just before.
    """

    states: list[Any]
    here: Array
    rewards: Array
    there: Array
    terminated: Array
    truncated: Array
    begins: Array

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, which: Any) -> "Steps":
        return replace(self, **{name: getattr(self, name)[which] for name in _COLUMNS})
