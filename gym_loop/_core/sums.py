"""The few numbers that stand for all segments with one start and one end.

A segment has a discounted reward G and a discount Γ. We keep its *decay* U = 1 − Γ instead of Γ,
and moments about the mean instead of raw ones: either shortcut loses the variance to cancellation,
the first with gamma near 1 and the second with rewards on a large offset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.table import SumTable


class Sums(NamedTuple):
    """One cell per (row, end): a least-squares line of G on U. A pair may appear more than once."""

    row: Array
    end: Array
    size: Array
    reward: Array  # The mean of G.
    decay: Array  # The mean of U.
    scatter: Array  # Σ(U − mean U)².
    slope: Array
    residual: Array  # The sum of squares about the line.
    final: Array  # How many have U = 1: they terminated, or faded. Their end is their own row.

    @classmethod
    def of(cls, tables: Sequence[SumTable]) -> "Sums":
        return concatenate([table.columns() for table in tables])

    @classmethod
    def alike(cls, row: Array, end: Array, size: Array, decay: Array) -> "Sums":
        """Made-up segments that pay nothing."""
        zeros = np.zeros(len(row))
        return cls(row, end, size, zeros, decay, zeros, zeros, zeros, zeros)

    def select(self, which: Array | slice) -> "Sums":
        # A list: tuples unpacked from generators pile up in CPython's free list.
        return Sums(*[column[which] for column in self])

    def renumbered(self, rows: Array) -> "Sums":
        """With ``rows[r]`` for each state's row r. The cells of a row that has none are dropped."""
        rows = np.append(rows, [-2, -1])  # The rows below 0 stay as they are.
        moved = self._replace(row=rows[self.row], end=rows[self.end])
        return moved.select(moved.row != -1)

    def squares(self, per_decay: Array, constant: Array) -> Array:
        """Σ(G − U·per_decay + constant)² in each cell."""
        mean = self.reward - self.decay * per_decay + constant
        total: Array = self.size * mean**2 + self.scatter * (self.slope - per_decay) ** 2
        total += self.residual
        return total


def concatenate(parts: Sequence[Sequence[Array]]) -> Sums:
    columns = enumerate(zip(*parts, strict=True))
    return Sums(*[np.concatenate(x, dtype=np.intp if i < 2 else float) for i, x in columns])


class Seen(NamedTuple):
    """The extremes in some tables, as `SumTable` has them."""

    least_reward: float
    greatest_reward: float
    least_return: float
    greatest_return: float
    terminated: bool
    most_open: int

    @classmethod
    def of(cls, tables: Sequence[SumTable]) -> "Seen":
        picks = ((min if name.startswith("least") else max, name) for name in cls._fields)
        return cls(*[pick(getattr(table, name) for table in tables) for pick, name in picks])

    def write(self, table: SumTable) -> None:
        for name, extreme in zip(self._fields, self, strict=True):
            setattr(table, name, extreme)
