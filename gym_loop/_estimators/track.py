"""The open segments of one stream, all kept up to date in O(1) a step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gym_loop._estimators.base import Stream

# An open segment: the stream's total, discount and clock, and the estimator's step, when it began.
Mark = tuple[float, float, int, int]
_NEVER = 2**62


class Fading(NamedTuple):
    """When open segments are rebased, and when they are too old to matter.

    Attributes:
        period: The steps in which the discount falls below 1e-3. Dividing by a smaller one would
            cost too many digits.
        lifetime: The steps in which it falls below 2⁻⁶⁰. A segment that old is finished, as though
            by a termination, at the next rebase. So at most ``lifetime + period`` are open.
    """

    period: int
    lifetime: int

    @classmethod
    def at(cls, gamma: float) -> "Fading":
        if gamma in (0, 1):
            return cls(_NEVER, _NEVER) if gamma else cls(1, 1)
        return cls(*(math.floor(math.log(small, gamma)) + 1 for small in (1e-3, 2**-60)))

    def faded_up_to(self, clock: int) -> int:
        """The latest beginning of a segment that has faded by ``clock``."""
        return clock - clock % self.period - self.lifetime


@dataclass(slots=True)
class Track(Stream):
    """One running discounted sum, and a mark on it for each open segment.

    A segment with the mark (C₀, D₀) has G = (total − C₀)/D₀ and Γ = discount/D₀.

    Attributes:
        total: The discounted reward since the last rebase.
        discount: The discount since then.
        clock: The steps that this stream has taken.
        open: The marks, by row.
    """

    total: float = 0.0
    discount: float = 1.0
    clock: int = 0
    open: dict[int, Mark] = field(default_factory=dict)

    def so_far(self) -> Iterator[tuple[int, float, float, int]]:
        """The row, G, U and first step of each open segment."""
        for row, (total, discount, _, step) in self.open.items():
            yield row, (self.total - total) / discount, 1 - self.discount / discount, step

    def rebase(self, faded_up_to: int) -> list[tuple[int, float, int]]:
        """Restart the sum. Returns the row, G and first step of the segments that have faded."""
        now, scale = self.total, self.discount
        faded = [
            (row, (now - total) / discount, step)
            for row, (total, discount, clock, step) in self.open.items()
            if clock <= faded_up_to
        ]
        self.open = {
            row: ((total - now) / scale, discount / scale, clock, step)
            for row, (total, discount, clock, step) in self.open.items()
            if clock > faded_up_to
        }
        self.total, self.discount = 0.0, 1.0
        return faded
