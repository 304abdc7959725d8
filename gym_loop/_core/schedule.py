"""The work that is spread over many steps: solving for the running values, and moving the window.

When it falls due follows from the count of steps alone, so a file need not hold it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.equations import Equations, equations_of
from gym_loop._core.kernel import NEVER
from gym_loop._core.moments import Seen, Sums, SumTable
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import START, UNTRACKED
from gym_loop._interrupts import uninterrupted

BLOCKS_PER_WINDOW = 8
_WORTH_FORGETTING = 1000  # States.


def block_size(window: int | None) -> int:
    return NEVER if window is None else min(-(-window // BLOCKS_PER_WINDOW), NEVER)


class Schedule:
    """Solves whenever the data has grown by a share, the window has moved, or a batch has come."""

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing
        self._in_bulk = False
        self._refreshed: object = None

    def run(self, kernel: SegmentKernel) -> None:
        """The step that was due has been taken."""
        horizon = kernel.horizon
        if self._in_bulk:
            move_window(kernel)
        else:
            with uninterrupted():
                move_window(kernel)
                sums = Sums.of(kernel.tables)
                # Loops alone keep their tallies right by themselves.
                if kernel.stale or kernel.horizon != horizon or (sums.row != sums.end).any():
                    self._solve(kernel, sums)
                kernel.stale = False
        self.plan(kernel)

    def plan(self, kernel: SegmentKernel) -> None:
        now, size = kernel.n_steps, kernel.block_size
        due = (now // size + 1) * size
        if not self._in_bulk:
            solve_at, growth = 0 if kernel.stale else 1, 0.25 if kernel.loops else 0.05
            while 0 < solve_at <= now:  # Even the smallest solve costs as much as many steps.
                solve_at += max(int(growth * solve_at), min(solve_at // 2, 500), 1)
            due = min(due, solve_at)
        kernel.due = due

    @contextmanager
    def bulk(self, kernel: SegmentKernel) -> Iterator[None]:
        """Data comes with no one reading, so the solves can wait."""
        self._in_bulk = kernel.stale = True
        self.plan(kernel)
        try:
            yield
        finally:
            self._in_bulk = False
            self.plan(kernel)

    def refresh(self, kernel: SegmentKernel) -> None:
        """Stale tallies are read. They stay stale, so that reading changes no later value."""
        if self._refreshed != (data := (kernel.n_steps, kernel.history.n_ended)):
            self._solve(kernel, Sums.of(kernel.tables))
            self._refreshed = data

    def _solve(self, kernel: SegmentKernel, sums: Sums) -> None:
        n_rows = len(kernel.tallies)
        equations = equations_of(sums, n_rows, kernel.gamma, self.smoothing)
        real = equations.rows < n_rows
        figures = np.zeros((n_rows, 4))
        figures[equations.rows[real]] = _tallies(equations)[real]
        set_tallies(kernel, figures)


def _tallies(equations: Equations) -> Array:
    sums, valued = equations.sums, equations.valued
    denominator = equations.diagonal * valued
    numerator, guessed = (
        np.where(valued, solved * denominator, equations.total(unsolved))
        for solved, unsolved in (
            (equations.values, sums.size * sums.reward),
            (equations.unresolved, equations.carried * equations.cut),
        )
    )
    return np.column_stack([equations.count, numerator, denominator, guessed])


def set_tallies(kernel: SegmentKernel, figures: Array) -> None:
    columns = figures[:, 0].astype(int).tolist(), *figures[:, 1:].T.tolist()
    for tally, *entry in zip(kernel.tallies, *columns, strict=True):
        tally.count, tally.numerator, tally.denominator, tally.guessed = entry


def move_window(kernel: SegmentKernel, forget: bool = True) -> None:
    """Keep the block of the next step, and the eight before it."""
    size = kernel.block_size
    had, latest = kernel.horizon // size, kernel.n_steps // size
    first = max(latest - BLOCKS_PER_WINDOW, 0)
    tables = kernel.tables[first - had :]
    tables += [SumTable() for _ in range(latest + 1 - first - len(tables))]
    kernel.tables, kernel.horizon = tables, first * size
    kernel.table, kernel.block_began = tables[-1], latest * size
    crowded = len(kernel.tallies) > min(kernel.max_states // 2, _WORTH_FORGETTING)
    if forget and first > had and crowded:
        _forget_states(kernel)


def _forget_states(kernel: SegmentKernel) -> None:
    """Free the rows that nothing in the window speaks of."""
    cells = [Sums.of([table]) for table in kernel.tables]
    used = [np.arange(START, kernel.chosen + 1), *(x for sums in cells for x in sums[:2])]
    for stream in kernel.streams.values():
        for mark in stream.open:
            mark.listed = mark.step >= kernel.horizon
        stream.open = [mark for mark in stream.open if mark.listed]
        kernel.drop_spare_marks(stream)
        used.append(np.array([x.tally.row for x in (*stream.open, stream.mark) if x], dtype=int))
    kept = np.unique(np.concatenate(used).clip(START))
    if len(kept) == len(kernel.tallies):
        return
    rows = np.full(len(kernel.tallies), UNTRACKED)
    rows[kept] = np.arange(len(kept))
    kernel.index.keep(kept[1:].tolist())
    kernel.tallies = [kernel.tallies[row] for row in kept.tolist()]
    for row, tally in enumerate(kernel.tallies):
        tally.row = row
    for position, sums in enumerate(cells):
        seen, table = Seen.of([kernel.tables[position]]), SumTable()
        seen.write(table)
        table.add_all(sums.renumbered(rows))
        kernel.table = kernel.tables[position] = table
