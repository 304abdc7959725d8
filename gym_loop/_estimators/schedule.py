"""The work that is spread over many steps: solving for the running values, and moving the window.

When it falls due follows from the count of steps alone, so a file need not hold it.

Cython compiles this file only because each step of a subclass in Python would look for overrides.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from gym_loop._base.checks import Bounds, as_table
from gym_loop._base.interrupts import uninterrupted
from gym_loop._estimators.kernel import Snapshot, row_of
from gym_loop._estimators.segments import FINITE, ROUNDING, SegmentKernel
from gym_loop._solve.moments import Extremes, Moments, MomentTable
from gym_loop._steps.states import START, UNTRACKED

_WORTH_FORGETTING = 1000  # States.


class ScheduledKernel(SegmentKernel):
    """Segments whose values can be read at every step.

    A truncation bootstraps from the running value of its end, which later changes. So all are
    solved for whenever the data has grown by a share, the window has moved, or a batch has come.
    """

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.stale = self.in_bulk = False
        self.plan()

    def plan(self) -> None:
        """Work out the step at which the window next moves, or the next solve falls due."""
        now, size = self.n_steps, self.block_size
        due = (now // size + 1) * size
        if not self.in_bulk:
            solve_at, growth = 0 if self.stale else 1, 0.25 if self.loops else 0.05
            while 0 < solve_at <= now:  # Even the smallest solve costs as much as many steps.
                solve_at += max(int(growth * solve_at), min(solve_at // 2, 500), 1)
            due = min(due, solve_at)
        self.due = due

    def upkeep(self) -> None:
        """Move the window, and solve for the running values if they may have gone out of date."""
        if self.in_bulk:
            self.slide()
        else:
            with uninterrupted():
                # Loops alone keep their running values right by themselves.
                if self.slide() or self.stale or self.has_truncations():
                    self.solve()
                self.stale = False
        self.plan()

    def bulk(self) -> AbstractContextManager[None]:
        return _without_solves(self)

    def has_truncations(self) -> bool:
        return any(
            (cells.row != cells.end).any() for cells in map(MomentTable.columns, self.tables)
        )

    def slide(self) -> bool:
        """Move the window on, and say whether a block has left it."""
        start = self.window_start
        self.move_window()
        if self.window_start == start:
            return False
        if len(self.values) > min(self.max_states // 2, _WORTH_FORGETTING):
            self.forget_states()
        return True

    def forget_states(self) -> None:
        """Free the rows that nothing in the window speaks of."""
        cells = [Moments.of([table]) for table in self.tables]
        used = [
            np.arange(START, self.n_chosen + 1),
            *[x.row for x in cells],
            *[x.end for x in cells],
        ]
        for stream in self.streams.values():
            stream.set_open([mark for mark in stream.open if mark.step >= self.window_start])
            used.append(np.array([row_of(stream.value), *[mark.row for mark in stream.open]]))
        kept = np.unique(np.concatenate(used).clip(START))
        if len(kept) == len(self.values):
            return
        rows = np.full(len(self.values), UNTRACKED)
        rows[kept] = np.arange(len(kept))
        self.index.keep(kept[1:].tolist())
        self.values = [self.values[row] for row in kept.tolist()]
        for row, value in enumerate(self.values):
            value.row = row
        for stream in self.streams.values():
            for mark in stream.open:
                mark.row = int(rows[mark.row])
            stream.set_open(stream.open)
        for position, moments in enumerate(cells):
            extremes, table = Extremes.of([self.tables[position]]), MomentTable()
            extremes.write(table)
            table.add_all(moments.renumbered(rows))
            self.table = self.tables[position] = table

    def snapshot(self) -> Snapshot:
        saved = super().snapshot()
        if not self.stale:
            saved["running"] = np.array(
                [(x.row, x.count, x.numerator, x.denominator, x.unsupported) for x in self.values]
            )
        return saved

    def restore(self, saved: Snapshot) -> None:
        super().restore(saved)
        self.stale = "running" not in saved
        row, *columns = as_table(
            "running",
            saved.get("running", ()),
            row=self.rows_from(START),
            count=Bounds(0, 2 * self.n_steps, whole=True),
            numerator=FINITE,
            denominator=Bounds(-ROUNDING, FINITE.high),
            unsupported=FINITE,
        ).T
        self.set_running_values(row.astype(int), *columns)
        self.plan()


@contextmanager
def _without_solves(kernel: ScheduledKernel) -> Iterator[None]:
    """A context for a batch of steps, during which nobody reads the running values."""
    kernel.in_bulk = kernel.stale = True
    kernel.plan()
    try:
        yield
    finally:
        kernel.in_bulk = False
        kernel.plan()
