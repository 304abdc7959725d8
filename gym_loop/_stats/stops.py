"""Feeds a kept run to an estimator, also where a log stops with no next state.

Such a step says that the episode went on. To drop it would favour the steps that terminate, and
to take it for an end would lose the future. So it ends in a made-up state, "whatever follows this
state and action when it goes on", which leads where the known steps of that kind led.
"""

from dataclasses import replace

import numpy as np

from gym_loop._core.arrays import rank
from gym_loop._core.moments import Sums
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import AFTER, UNTRACKED
from gym_loop._core.steps import Steps
from gym_loop._estimators.base import Estimator, feed, kernel_of


def feed_run(estimator: Estimator, steps: Steps, home: int | None = None) -> None:
    """``home`` is the row of a state that ends a loop, so that arriving there terminates."""
    stops = ~steps.terminated & (steps.there == 0)
    known, n_states, n_actions = ~steps.terminated & ~stops, len(steps.states), len(steps.actions)
    if stops.any():
        pairs = steps.here.astype(np.int64) * n_actions + steps.taken
        kinds, kind = rank(pairs[stops])
        names = [
            (AFTER, steps.states[x // n_actions], steps.actions[x % n_actions] or 0)
            for x in kinds.tolist()
        ]
        there = steps.there.copy()
        there[stops] = n_states + kind
        steps = replace(steps, states=[*steps.states, *names], there=there)
    if home is not None:
        steps = replace(steps, begins=steps.begins & False, terminated=steps.there == home)
    for own in steps.streams():
        feed(estimator, estimator.new_stream(), own)

    kernel = kernel_of(estimator)
    if stops.any() and isinstance(kernel, SegmentKernel):
        known &= np.isin(pairs, kinds)
        cells, cell = rank(np.searchsorted(kinds, pairs[known]) * n_states + steps.there[known])
        rows = np.array([kernel.rows.get(state, UNTRACKED) for state in steps.states])
        row, ends = rows[n_states + cells // n_states], cells % n_states == home
        sums = Sums.alike(
            row, np.where(ends, row, rows[cells % n_states]), np.bincount(cell), 1.0 * ends
        )
        sums = sums._replace(final=sums.size * ends)
        kernel.table.add_all(sums.select(sums.row != UNTRACKED))
        kernel.table.most_open += 1  # Each known step now counts in one more row.
