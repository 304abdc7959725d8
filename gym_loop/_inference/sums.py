"""Segments, and the six numbers that stand for all segments with one start and one end.

A segment has a discounted reward G and a discount Γ. We keep its *decay* U = 1 − Γ instead of Γ,
and moments about the mean instead of raw ones: either shortcut loses the variance to cancellation,
the first with gamma near 1 and the second with rewards on a large offset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gym_loop._arrays import rank
from gym_loop._checks import Array

START = 0  # The row of the start value. States have the rows from 1 on.
UNTRACKED = -1  # The row of a state that has none.


class Segments(NamedTuple):
    """Segments as columns. A termination ends in its own row, with decay 1."""

    row: Array
    end: Array
    reward: Array
    decay: Array
    step: Array  # When it began, counted over all streams.

    def select(self, which: Array) -> "Segments":
        # Lists here and below: tuples unpacked from generators pile up in CPython's free list.
        return Segments(*[column[which] for column in self])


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

    def select(self, which: Array) -> "Sums":
        return Sums(*[column[which] for column in self])

    def squares(self, per_decay: Array, constant: Array) -> Array:
        """Σ(G − U·per_decay + constant)² in each cell."""
        mean = self.reward - self.decay * per_decay + constant
        total: Array = self.size * mean**2 + self.scatter * (self.slope - per_decay) ** 2
        total += self.residual
        return total


NO_SUMS = Sums(*np.empty((2, 0), dtype=np.int64), *np.empty((6, 0)))


def concatenate(parts: Sequence[Sums]) -> Sums:
    return Sums(*[np.concatenate(column) for column in zip(NO_SUMS, *parts, strict=True)])


def summarise(segments: Segments) -> Sums:
    """The sums of at least one segment."""
    row, end, cell = _cells(segments.row, segments.end)
    size = np.bincount(cell).astype(float)
    reward, decay = (np.bincount(cell, x) / size for x in (segments.reward, segments.decay))
    rise, run = segments.reward - reward.take(cell), segments.decay - decay.take(cell)
    scatter = np.bincount(cell, run * run)
    slope = np.bincount(cell, run * rise) / np.where(scatter, scatter, 1)
    rise -= slope.take(cell) * run
    return Sums(row, end, size, reward, decay, scatter, slope, np.bincount(cell, rise * rise))


def pool(sums: Sums) -> Sums:
    """The same segments with one cell per (row, end): `summarise` for groups of segments."""
    row, end, cell = _cells(sums.row, sums.end)
    size = np.bincount(cell, sums.size)
    reward, decay = (np.bincount(cell, sums.size * x) / size for x in (sums.reward, sums.decay))
    rise, run = sums.reward - reward[cell], sums.decay - decay[cell]
    scatter = np.bincount(cell, sums.scatter + sums.size * run * run)
    products = np.bincount(cell, sums.scatter * sums.slope + sums.size * run * rise)
    slope = products / np.where(scatter, scatter, 1)
    about_line = sums._replace(reward=rise, decay=run).squares(slope[cell], np.zeros(1))
    return Sums(row, end, size, reward, decay, scatter, slope, np.bincount(cell, about_line))


def _cells(row: Array, end: Array) -> tuple[Array, Array, Array]:
    """The distinct (row, end) pairs, and the pair that each entry belongs to."""
    width = row.max() + 1
    # Loops get the smallest keys, so that without cuts the keys are dense.
    keys, cell = rank((end + 2) * (end != row) * width + row)
    ends, rows = np.divmod(keys, width)
    return rows, np.where(ends, ends - 2, rows), cell
