"""Reads a kernel's sums as a table of estimates and a start value."""

from collections.abc import Collection
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core import intervals, notes
from gym_loop._core.equations import Equations, equations_of
from gym_loop._core.history import FEW_EPISODES
from gym_loop._core.intervals import Interval
from gym_loop._core.kernel import Kernel
from gym_loop._core.names import Names
from gym_loop._core.results import NO_ESTIMATE, Details, Estimate, StateValues, row_estimate
from gym_loop._core.schedule import BLOCKS_PER_WINDOW
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import AFTER, START, UNTRACKED, State
from gym_loop._core.sums import Seen, Sums
from gym_loop._core.traps import find_traps


def state_values(kernel: SegmentKernel, interval: Interval, name: Names) -> StateValues:
    equations, seen = _solve(kernel)
    if interval.return_range:
        sure = equations.known & (equations.unresolved < 1e-12) & (not equations.has_prior)
        intervals.check_return_range(
            interval.return_range, kernel.gamma, seen, equations.values[sure]
        )
    start_states, starts = _starts(kernel, equations)
    overlap = max(seen.most_open, 1)
    stderr, leverage = equations.errors(overlap, starts[:1])
    reach = intervals.Reach.of(equations.values[equations.known], seen, kernel.gamma, interval)
    if interval.guaranteed:
        low, high = intervals.guaranteed_bounds(equations, interval, len(kernel.tallies))
    else:
        figures = equations.values, (stderr, leverage), equations.unresolved
        low, high = reach.bounds(intervals.z_score(interval.confidence), *figures)

    table = np.column_stack([equations.values, stderr, low, high, equations.count])
    table[~equations.known, :4] = np.nan
    if not reach.span:
        table[:, 1:4] = np.nan
    traps = find_traps(equations, seen.terminated, equations.count)
    if kernel.gamma == 1 and not interval.return_range:
        table[equations.leading_to(traps), :4] = np.nan
    table = np.vstack([table, [np.nan] * 4 + [0]])  # For the position −1.

    start = NO_ESTIMATE
    if len(starts) and not kernel.history.starts_are_mixed_up():
        start = row_estimate(
            np.append(table[starts, :4].mean(0), table[np.unique(starts), 4].sum())
        )
    rows = np.arange(1, kernel.chosen + 1)
    if not kernel.chosen:
        rows = equations.rows[(equations.count > 0) & (equations.rows != START)]
        names = kernel.index.states
        rows = rows[
            [type(x := names[row]) is not tuple or x[:1] != (AFTER,) for row in rows.tolist()]
        ]
    shown = equations.positions(rows)

    in_window = min(kernel.n_steps, BLOCKS_PER_WINDOW * kernel.block_size)
    said, doubts = [], notes.short_run(in_window, kernel.gamma, seen.terminated)
    if kernel.n_steps:
        said += notes.on_traps(kernel, equations, traps, name)
        said += notes.on_states(kernel, equations, shown, starts, reach.span)
        said += notes.on_start(kernel, equations, starts, start_states)
        said += notes.on_episodes(kernel, equations, start_states, reach.span, stderr, leverage)
    return result_of(
        kernel,
        interval,
        name,
        rows.tolist(),
        table[shown],
        start,
        start_states,
        [*said, *doubts],
        reward_range=(seen.least_reward, seen.greatest_reward) if kernel.n_steps else None,
        span=reach.span,
        doubts=tuple(doubts),
        trapped=bool(traps.any()),
        spreads=np.append(equations.spreads(equations.squared_errors), np.nan)[shown],
    )


def start_weight_on(kernel: SegmentKernel, states: Collection[State]) -> float:
    """The share of the start value that rests on the estimates of ``states``."""
    equations, _ = _solve(kernel)
    if not len(starts := _starts(kernel, equations)[1]):
        return 0.0
    rows = [kernel.rows.get(state, UNTRACKED) for state in states]
    return float(equations.weight_on(np.isin(equations.rows, rows))[starts].mean())


def _solve(kernel: SegmentKernel) -> tuple[Equations, Seen]:
    tables, smoothing = [*kernel.tables, kernel.open_segments()], kernel.schedule.smoothing
    return equations_of(Sums.of(tables), len(kernel.tallies), kernel.gamma, smoothing), Seen.of(
        tables
    )


def _starts(kernel: SegmentKernel, equations: Equations) -> tuple[tuple[State, ...], Array]:
    """The states that the start value speaks of, and the positions whose mean it is."""
    history = kernel.history
    states = history.start_states()
    rows = [kernel.rows.get(state, UNTRACKED) for state in states]
    shown = range(1, kernel.chosen + 1 if kernel.chosen else len(kernel.tallies))
    if not states or (history.starts and not all(row in shown for row in rows)):
        states, rows = (), [START]
    elif kernel.loops and min(history.n_ended, equations.count_of(START)) >= FEW_EPISODES:
        rows = [START]  # Whole episodes need no Markov state, except where they are cut.
    positions = equations.positions(np.array(rows))
    return states, positions[np.append(equations.known, False)[positions]]


def result_of(
    kernel: Kernel,
    interval: Interval,
    name: Names,
    rows: list[int],
    table: Array,
    start: Estimate,
    start_states: tuple[State, ...],
    said: list[str],
    **others: Any,
) -> StateValues:
    history, states = kernel.history, list(map(kernel.index.states.__getitem__, rows))
    others["names"] = name = name.frozen([*states, *start_states])
    return StateValues(
        Details.of(states, table, start_states=start_states, aliased=history.aliased, **others),
        start,
        kernel.gamma,
        interval.confidence,
        kernel.n_steps,
        history.n_ended,
        (*history.notes(), *[kernel.overflow_note()] * kernel.overflowed, *said, *name.notes),
    )
