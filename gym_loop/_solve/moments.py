# cython: boundscheck=False
"""The few numbers that stand for all segments with one start and one end.

A segment has a discounted reward G and a discount Γ. We keep its *decay* U = 1 − Γ instead of Γ,
and moments about the mean (Welford, 1962) instead of raw ones: either shortcut loses the variance
to cancellation, the first with gamma near 1 and the second with rewards on a large offset.

Cython compiles this file, with the types in moments.pxd. Bounds go unchecked: every index is one
that the table itself gave out.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import pieces
from gym_loop._base.checks import Array
from gym_loop._steps.states import TRUNCATIONS, UNTRACKED

_GOLDEN, _MASK = 2654435769, 2**32 - 1
_AT_ONCE = 128
_serials = itertools.count(1)


class Moments(NamedTuple):
    """One cell per (row, end): a least-squares line of G on U. A pair may appear more than once."""

    row: Array
    end: Array
    size: Array  # The number of segments.
    reward: Array  # The mean of G.
    decay: Array  # The mean of U.
    scatter: Array  # Σ(U − mean U)².
    slope: Array
    residual: Array  # The sum of squares about the line.
    final: Array  # How many have U = 1: they terminated, or faded. Their end is their own row.

    @classmethod
    def of(cls, tables: Sequence["MomentTable"], with_truncation_counts: bool = True) -> "Moments":
        """A copy of the tables' cells; without the row `TRUNCATIONS`, unless
        ``with_truncation_counts``.
        """
        room, n = sum([table.n_cells for table in tables]), 0
        keys, numbers = np.empty((2, room), np.intp), np.empty((7, room))
        for table in tables:
            own_keys, own_numbers = table.cells()
            for piece in pieces(table.n_cells):
                kept = np.flatnonzero((own_keys[piece, 0] != TRUNCATIONS) | with_truncation_counts)
                keys[:, n : n + len(kept)] = own_keys[piece].T.take(kept, axis=1)
                numbers[:, n : n + len(kept)] = own_numbers[piece].take(kept, axis=0).T
                n += len(kept)
        return cls(*keys[:, :n], *numbers[:, :n])

    @classmethod
    def constant(cls, row: Any, end: Any, size: Array, *, reward: Any, decay: Any) -> "Moments":
        """Cells whose segments are all alike. One number may stand for a column."""
        zeros = np.zeros(len(size))
        row, end = (np.broadcast_to(x, len(size)) for x in (row, end))
        final = np.where(np.equal(decay, 1), size, zeros)
        return cls(row, end, size, reward + zeros, decay + zeros, zeros, zeros, zeros, final)

    def select(self, which: Array | slice) -> "Moments":
        # A list: tuples unpacked from generators pile up in CPython's free list.
        return Moments(*[column[which] for column in self])

    def renumbered(self, rows: Array) -> "Moments":
        """A copy with ``rows[r]`` for each row r. The cells of a row that has none are dropped."""
        # These two are below 0, and stay as they are.
        rows = np.append(rows, [TRUNCATIONS, UNTRACKED])
        moved = self._replace(row=rows[self.row], end=rows[self.end])
        return moved.select(moved.row != UNTRACKED)

    def squares(self, per_decay: Array, constant: Array) -> Array:
        """Σ(G − U·per_decay + constant)² in each cell."""
        mean = self.reward - self.decay * per_decay + constant
        total: Array = self.size * mean**2 + self.scatter * (self.slope - per_decay) ** 2
        total += self.residual
        return total


def concatenate_moments(parts: Sequence[Moments]) -> Moments:
    row, end, *others = zip(*parts, strict=True)
    return Moments(
        np.concatenate(row, dtype=np.intp),
        np.concatenate(end, dtype=np.intp),
        *[np.concatenate(column, dtype=float) for column in others],
    )


class Extremes(NamedTuple):
    """The extremes in some steps.

    Attributes:
        least_return, greatest_return: Returns known to be possible: up to a termination, or round
            one loop for ever.
        terminated: Whether any step did.
        most_open: The most segments that one stream has had open at once.
        least_onward, greatest_onward: The rewards of the steps that did not terminate.
    """

    least_reward: float
    greatest_reward: float
    least_return: float = math.inf
    greatest_return: float = -math.inf
    terminated: bool = False
    most_open: int = 1
    least_onward: float = math.inf
    greatest_onward: float = -math.inf

    @classmethod
    def of(cls, tables: Sequence["MomentTable"]) -> "Extremes":
        return cls(
            least_reward=min([table.least_reward for table in tables]),
            greatest_reward=max([table.greatest_reward for table in tables]),
            least_return=min([table.least_return for table in tables]),
            greatest_return=max([table.greatest_return for table in tables]),
            terminated=any([table.terminated for table in tables]),  # noqa: C419
            most_open=max([table.most_open for table in tables]),
            least_onward=min([table.least_onward for table in tables]),
            greatest_onward=max([table.greatest_onward for table in tables]),
        )

    def write(self, table: "MomentTable") -> None:
        for name, extreme in zip(self._fields, self, strict=True):
            setattr(table, name, extreme)


class MomentTable:
    """The `Moments` and `Extremes` of one block of steps, field for field, as they grow.

    It is a flat hash table, since an object for each cell would cost more than the step that fills
    it. The columns are views of two arrays, so that a cell's numbers lie side by side in memory.

    Attributes:
        serial: Tells it from other tables, for what remembers a cell but not the table.
        n_cells: Cells count from 1, and 0 is none.
        slots: The first cell in each slot.
        next_in_slot: For each cell.
    """

    def __init__(self) -> None:
        self.least_reward = self.least_return = self.least_onward = math.inf
        self.greatest_reward = self.greatest_return = self.greatest_onward = -math.inf
        self.terminated, self.serial = False, next(_serials)
        self.n_cells = self.most_open = self.room = 0
        self.keys, self.numbers = np.zeros((0, 3), np.intc), np.zeros((0, 7))
        self.expected: Any = np.zeros(_AT_ONCE, np.intc).data
        self.n_expected = 0
        self.grow()

    def see_reward(self, reward: float, terminated: bool) -> None:
        if reward < self.least_reward:
            self.least_reward = reward
        if reward > self.greatest_reward:
            self.greatest_reward = reward
        if not terminated:
            self.least_onward = min(self.least_onward, reward)
            self.greatest_onward = max(self.greatest_onward, reward)

    def add(self, cell: int, size: float, reward: float, decay: float) -> None:
        """Update a cell's means and its least-squares line with ``size`` equal segments."""
        old_size, old_reward, old_decay = self.size[cell], self.reward[cell], self.decay[cell]
        self.size[cell] = new_size = old_size + size
        share = size / new_size
        reward_gap, decay_gap = reward - old_reward, decay - old_decay
        self.reward[cell] = old_reward + share * reward_gap
        self.decay[cell] = old_decay + share * decay_gap

        weight = old_size * share  # The rest is recursive least squares.
        old_scatter = self.scatter[cell]
        old_slope = self.slope[cell]
        error = reward_gap - old_slope * decay_gap
        pull = weight * decay_gap
        scatter = old_scatter + pull * decay_gap
        if scatter > 0.0:
            self.scatter[cell] = scatter
            self.slope[cell] = (old_scatter * old_slope + pull * reward_gap) / scatter
            weight *= old_scatter / scatter
        self.residual[cell] += weight * error * error

    def pool_line(self, cell: int, scatter: float, slope: float) -> None:
        """Pool another line with the cell's, as if the two had the same means."""
        old_scatter, slope_gap = self.scatter[cell], slope - self.slope[cell]
        if scatter > 0.0:
            share = scatter / (old_scatter + scatter)
            self.scatter[cell] += scatter
            self.slope[cell] = (1.0 - share) * self.slope[cell] + share * slope
            self.residual[cell] += old_scatter * share * slope_gap * slope_gap

    def add_loop(self, cell: int, reward: float, decay: float) -> None:
        """`add` one segment whose end is its own row, or does not count."""
        self.add(cell, 1.0, reward, decay)
        if decay == 1.0:
            self.final[cell] += 1.0
        if decay > 0.0:
            if reward < self.least_return * decay:
                self.least_return = reward / decay
            if reward > self.greatest_return * decay:
                self.greatest_return = reward / decay

    def add_all(self, moments: Any) -> None:
        """Pool some `Moments` with ours."""
        row, end, size, reward, decay, scatter, slope, residual, final = [
            np.array(column, dtype=float).data for column in moments
        ]
        for i in range(len(row)):
            cell = self.cell(int(row[i]), int(end[i]))
            if self.size[cell]:
                self.pool_line(cell, scatter[i], slope[i])
                self.add(cell, size[i], reward[i], decay[i])
            else:  # Bit for bit, so that a resumed run equals an uninterrupted one.
                self.size[cell], self.reward[cell], self.decay[cell] = size[i], reward[i], decay[i]
                self.scatter[cell], self.slope[cell] = scatter[i], slope[i]
            self.residual[cell] += residual[i]
            self.final[cell] += final[i]

    def columns(self) -> Moments:
        """The cells as views, which the next step may change."""
        keys, numbers = self.cells()
        return Moments(*keys.T, *numbers.T)

    def cells(self) -> tuple[Array, Array]:
        """Views of the cells' keys and of their numbers, with a line for each cell."""
        used = slice(1, self.n_cells + 1)
        return self.keys[used, :2], self.numbers[used]

    def cell(self, row: int, end: int) -> int:
        """The cell of a row and an end, which is made if it is new."""
        cell: int = self.slots[self.slot(row, end)]
        while cell:
            if self.row[cell] == row and self.end[cell] == end:
                return cell
            cell = self.next_in_slot[cell]
        if self.n_cells + 1 == self.room:
            self.grow()
        cell = self.n_cells = self.n_cells + 1
        self.row[cell], self.end[cell] = row, end
        self.link(cell)
        return cell

    def expect(self, row: int, end: int) -> None:
        """Note a cell that will soon be wanted, for `prefetch`."""
        if self.n_expected < _AT_ONCE:
            self.expected[self.n_expected] = self.slot(row, end)
            self.n_expected += 1

    def prefetch(self) -> None:
        """Touch what `cell` will read. In loops this tight, the waits for memory overlap."""
        for i in range(self.n_expected):
            self.expected[i] = self.slots[self.expected[i]]
        for i in range(self.n_expected):
            self.expected[i] = self.row[self.expected[i]]
        self.n_expected = 0

    def slot(self, row: int, end: int) -> int:
        # The segments of one truncation share their end, and so stay near each other in memory.
        return (row + ((end * _GOLDEN & _MASK) >> self.shift)) & (2 * self.room - 1)

    def link(self, cell: int) -> None:
        slot = self.slot(self.row[cell], self.end[cell])
        self.next_in_slot[cell] = self.slots[slot]
        self.slots[slot] = cell

    def grow(self) -> None:
        """Make four times the room, and hash the cells anew."""
        room = max(4 * self.room, 4)  # The system gives memory only to the part that is used.
        keys, numbers = np.zeros((room, 3), np.intc), np.zeros((room, 7))
        keys[: self.room], numbers[: self.room] = self.keys, self.numbers
        self.keys, self.numbers = keys, numbers
        self.row, self.end, self.next_in_slot = _views(keys)
        self.size, self.reward, self.decay, self.scatter, self.slope, self.residual, self.final = (
            _views(numbers)
        )
        self.slots: Any = np.zeros(2 * room, np.intc).data
        self.room, self.shift = room, 32 - room.bit_length()
        for cell in range(1, self.n_cells + 1):
            self.link(cell)


def _views(table: Array) -> list[Any]:
    """Memory views of a table's columns.

    Their items are Python's numbers, which are quicker to read.
    """
    return [column.data for column in table.T]
