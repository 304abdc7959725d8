# cython: boundscheck=False
"""Where segments are summed: a flat hash table, with one cell for each pair of row and end.

An object for each cell would cost more than the step that fills it. Cython compiles this file, with
the types in table.pxd. Bounds go unchecked: every index is one that the table itself gave out.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gym_loop._checks import Array

_GOLDEN, _MASK = 2654435769, 2**32 - 1


class SumTable:
    """The cells of `Sums` for one block of steps, and the extremes seen in it.

    Attributes:
        size: The number of cells. They count from 1, and 0 is none.
        keys: For each cell its row, its end, and the next cell in its slot.
        figures: For each cell the other seven columns of `Sums`.
        slots: The first cell in each slot.
        least_return, greatest_return: Returns known to be possible: up to a termination, or round
            one loop for ever.
        most_open: The most segments that one stream has had open at once.
    """

    def __init__(self) -> None:
        self.least_reward = self.least_return = math.inf
        self.greatest_reward = self.greatest_return = -math.inf
        self.terminated = False
        self.size = self.most_open = self.room = 0
        self.keys: Any = np.zeros(0, np.intc).data
        self.figures: Any = np.zeros(0).data
        self.grow()

    def add(self, cell: int, size: float, reward: float, decay: float) -> None:
        """Update a cell's means and its least-squares line with ``size`` equal segments."""
        at = 7 * cell
        had = self.figures[at]
        share = size / (had + size)
        rise, run = reward - self.figures[at + 1], decay - self.figures[at + 2]
        self.figures[at] = had + size
        self.figures[at + 1] += share * rise
        self.figures[at + 2] += share * run
        self.tilt(at, had * share, run, rise)

    def tilt(self, at: int, weight: float, run: float, rise: float) -> None:
        """Take a difference from the means into the line."""
        had, slope = self.figures[at + 3], self.figures[at + 4]
        miss, scatter = rise - slope * run, had + weight * run * run
        if scatter > 0.0:
            self.figures[at + 3] = scatter
            self.figures[at + 4] = (had * slope + weight * run * rise) / scatter
            weight *= had / scatter
        self.figures[at + 5] += weight * miss * miss

    def add_loop(self, cell: int, reward: float, decay: float) -> None:
        """`add` one segment whose end is its own row, or does not count."""
        self.add(cell, 1.0, reward, decay)
        if decay == 1.0:
            self.figures[7 * cell + 6] += 1.0
        if decay > 0.0:
            if reward < self.least_return * decay:
                self.least_return = reward / decay
            if reward > self.greatest_return * decay:
                self.greatest_return = reward / decay

    def add_all(self, sums: Any) -> None:
        """Pool some `Sums` with ours."""
        x = np.column_stack(sums).astype(float).ravel().data
        for i in range(0, len(x), 9):
            cell = self.cell(int(x[i]), int(x[i + 1]))
            at = 7 * cell
            if self.figures[at]:
                self.tilt(at, x[i + 5], 1.0, x[i + 6])
                self.add(cell, x[i + 2], x[i + 3], x[i + 4])
                self.figures[at + 5] += x[i + 7]
                self.figures[at + 6] += x[i + 8]
            else:  # Bit for bit, so that a resumed run equals an uninterrupted one.
                self.figures[at : at + 7] = x[i + 2 : i + 9]

    def columns(self) -> list[Any]:
        """The columns of `Sums`, as views that the next step may change."""
        keys = np.asarray(self.keys).reshape(-1, 3)[1 : self.size + 1, :2]
        return [*keys.T, *np.asarray(self.figures).reshape(-1, 7)[1 : self.size + 1].T]

    def cell(self, row: int, end: int) -> int:
        cell: int = self.slots[self.slot(row, end)]
        while cell:
            if self.keys[3 * cell] == row and self.keys[3 * cell + 1] == end:
                return cell
            cell = self.keys[3 * cell + 2]
        if self.size + 1 == self.room:
            self.grow()
        cell = self.size = self.size + 1
        self.keys[3 * cell], self.keys[3 * cell + 1] = row, end
        self.link(cell)
        return cell

    def prefetch(self, row: int, end: int) -> None:
        """Touch what `cell` will read, so that the waits for memory of many cells overlap."""
        self.touched = self.keys[3 * self.slots[self.slot(row, end)]]

    def slot(self, row: int, end: int) -> int:
        # The segments of one cut share their end, and so stay near each other in memory.
        return (row + ((end * _GOLDEN & _MASK) >> self.shift)) & (2 * self.room - 1)

    def link(self, cell: int) -> None:
        slot = self.slot(self.keys[3 * cell], self.keys[3 * cell + 1])
        self.keys[3 * cell + 2] = self.slots[slot]
        self.slots[slot] = cell

    def grow(self) -> None:
        room = max(4 * self.room, 4)  # The system gives memory only to the part that is used.
        keys, figures = np.zeros(3 * room, np.intc), np.zeros(7 * room)
        keys[: len(self.keys)], figures[: len(self.figures)] = self.keys, self.figures
        self.slots: Any = np.zeros(2 * room, np.intc).data
        self.keys, self.figures = keys.data, figures.data
        self.room, self.shift = room, 32 - room.bit_length()
        for cell in range(1, self.size + 1):
            self.link(cell)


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
