"""The work that is spread over many steps: solving for the running values, and moving the window.

When it falls due follows from the count of steps alone, so a file need not hold it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.interrupts import uninterrupted
from gym_loop._estimators.kernel import NEVER
from gym_loop._solve.equations import equations_of
from gym_loop._solve.moments import Extremes, Moments, MomentTable
from gym_loop._steps.states import START, UNTRACKED

if TYPE_CHECKING:
    from gym_loop._estimators.segments import SegmentKernel

BLOCKS_PER_WINDOW = 8
_WORTH_FORGETTING = 1000  # States.


def block_size(window: int | None) -> int:
    return NEVER if window is None else min(-(-window // BLOCKS_PER_WINDOW), NEVER)


class Schedule:
    """Solves whenever the data has grown by a share, the window has moved, or a batch has come."""

    def __init__(self) -> None:
        self._in_bulk = False
        self._refreshed: object = None

    def run(self, kernel: "SegmentKernel") -> None:
        """The step that was due has been taken."""
        window_start = kernel.window_start
        if self._in_bulk:
            move_window(kernel)
        else:
            with uninterrupted():
                move_window(kernel)
                has_cuts = any(
                    (x.row != x.end).any() for x in map(MomentTable.columns, kernel.tables)
                )
                # Loops alone keep their running values right by themselves.
                if kernel.stale or kernel.window_start != window_start or has_cuts:
                    _solve(kernel)
                kernel.stale = False
        self.plan(kernel)

    def plan(self, kernel: "SegmentKernel") -> None:
        now, size = kernel.n_steps, kernel.block_size
        due = (now // size + 1) * size
        if not self._in_bulk:
            solve_at, growth = 0 if kernel.stale else 1, 0.25 if kernel.loops else 0.05
            while 0 < solve_at <= now:  # Even the smallest solve costs as much as many steps.
                solve_at += max(int(growth * solve_at), min(solve_at // 2, 500), 1)
            due = min(due, solve_at)
        kernel.due = due

    @contextmanager
    def bulk(self, kernel: "SegmentKernel") -> Iterator[None]:
        """Data comes with no one reading, so the solves can wait."""
        self._in_bulk = kernel.stale = True
        self.plan(kernel)
        try:
            yield
        finally:
            self._in_bulk = False
            self.plan(kernel)

    def refresh(self, kernel: "SegmentKernel") -> None:
        """Stale values are read. They stay stale, so that reading changes no later value."""
        if self._refreshed != (data := (kernel.n_steps, kernel.history.n_ended)):
            _solve(kernel)
            self._refreshed = data


def _solve(kernel: "SegmentKernel") -> None:
    equations = equations_of(kernel.tables, len(kernel.values), kernel.gamma, kernel.smoothing)
    cells, valued = equations.moments, equations.valued
    denominator = equations.diagonal * valued
    rewards = equations.total(cells.size * cells.reward)
    cuts = equations.total(equations.carried * equations.cut)
    numerator = np.where(valued, equations.values * denominator, rewards)
    unresolved = np.where(valued, equations.unresolved * denominator, cuts)
    real = equations.rows < len(kernel.values)  # Smoothing adds a row.
    columns = (equations.rows, equations.count, numerator, denominator, unresolved)
    set_running_values(kernel, *[column[real] for column in columns])


def set_running_values(kernel: "SegmentKernel", rows: Array, *columns: Array) -> None:
    """From the count, numerator, denominator and unresolved weight of ``rows``; 0 for the rest."""
    table = np.zeros((len(columns), len(kernel.values)))
    table[:, rows] = columns
    counts, others = table[0].astype(int).tolist(), table[1:].tolist()
    for value, *entry in zip(kernel.values, counts, *others, strict=True):
        value.count, value.numerator, value.denominator, value.unresolved = entry


def move_window(kernel: "SegmentKernel", forget: bool = True) -> None:
    """Keep the block of the next step, and the eight before it."""
    size = kernel.block_size
    had, latest = kernel.window_start // size, kernel.n_steps // size
    first = max(latest - BLOCKS_PER_WINDOW, 0)
    tables = kernel.tables[first - had :]
    tables += [MomentTable() for _ in range(latest + 1 - first - len(tables))]
    kernel.tables, kernel.window_start = tables, first * size
    kernel.table, kernel.block_start = tables[-1], latest * size
    crowded = len(kernel.values) > min(kernel.max_states // 2, _WORTH_FORGETTING)
    if forget and first > had and crowded:
        _forget_states(kernel)


def _forget_states(kernel: "SegmentKernel") -> None:
    """Free the rows that nothing in the window speaks of."""
    cells = [Moments.of([table]) for table in kernel.tables]
    used = [np.arange(START, kernel.n_chosen + 1), *(x.row for x in cells), *(x.end for x in cells)]
    for stream in kernel.streams.values():
        for mark in stream.open:
            mark.listed = mark.step >= kernel.window_start
        stream.open = [mark for mark in stream.open if mark.listed]
        kernel.drop_spare_marks(stream)
        used.append(np.array([x.value.row for x in (*stream.open, stream.mark) if x], dtype=int))
    kept = np.unique(np.concatenate(used).clip(START))
    if len(kept) == len(kernel.values):
        return
    rows = np.full(len(kernel.values), UNTRACKED)
    rows[kept] = np.arange(len(kept))
    kernel.index.keep(kept[1:].tolist())
    kernel.values = [kernel.values[row] for row in kept.tolist()]
    for row, value in enumerate(kernel.values):
        value.row = row
    for position, moments in enumerate(cells):
        extremes, table = Extremes.of([kernel.tables[position]]), MomentTable()
        extremes.write(table)
        table.add_all(moments.renumbered(rows))
        kernel.table = kernel.tables[position] = table
