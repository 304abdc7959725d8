"""Reads a kernel's sums as a table of estimates and a start value."""

from collections.abc import Collection
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.equations import Equations, equations_of, find_traps
from gym_loop._core.kernel import FEW_EPISODES, Kernel
from gym_loop._core.moments import Seen, Sums
from gym_loop._core.schedule import BLOCKS_PER_WINDOW
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import AFTER, CUTS, START, UNTRACKED, Names, State
from gym_loop._results import NO_ESTIMATE, Details, Estimate, StateValues, row_estimate
from gym_loop._stats import intervals
from gym_loop._stats.intervals import Interval, normal_half_width
from gym_loop._text import plural, some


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
    said, doubts = [], short_run(in_window, kernel.gamma, seen.terminated)
    if kernel.n_steps:
        said += on_traps(kernel, equations, traps, name)
        said += on_states(kernel, equations, shown, starts, reach.span)
        said += on_start(kernel, equations, starts, start_states)
        said += on_episodes(kernel, equations, start_states, reach.span, stderr, leverage)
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


SMALL_SHARE = 0.05
_FEW_SEGMENTS = 50
_FEW_HORIZONS = 5
_BEYOND_CHANCE = 4.0  # Standard errors.


def short_run(n_steps: int, gamma: float, terminated: bool) -> list[str]:
    if terminated or not 0 < n_steps * (1 - gamma) < _FEW_HORIZONS:
        return []
    horizon = 1 / (1 - gamma)
    return [
        f"The data has {plural(n_steps, 'step')} and no termination, but gamma looks about "
        f"{horizon:,.0f} steps ahead, so the intervals may be too narrow. Use at least "
        f"{_FEW_HORIZONS * horizon:,.0f} steps, or a lower gamma."
    ]


def on_traps(kernel: SegmentKernel, equations: Equations, traps: Array, name: Names) -> list[str]:
    if not traps.any():
        return []
    sums, rows = Sums.of([*kernel.tables, kernel.open_segments()]), equations.rows[traps]
    cuts = sums.select(sums.row == CUTS)
    stuck = cuts.size[np.isin(cuts.end, rows)].sum()
    terminated = kernel.history.n_terminated if kernel.horizon == 0 else 0
    n_episodes = max(equations.count_of(START), cuts.size.sum() + terminated, 1)
    often = rows[np.argsort(-equations.count[traps], kind="stable")].tolist()
    states = some([kernel.index.states[row] for row in often], name)
    return [
        f"{100 * stuck / n_episodes:.3g}% of episodes end stuck in a trap, a loop of states that "
        f"the data never shows a way out of: {states}. Look at what the policy does there."
        + " At gamma 1, what rests on a trap has no value: lower gamma, or declare return_range."
        * (kernel.gamma == 1)
    ]


def on_states(
    kernel: SegmentKernel, equations: Equations, shown: Array, starts: Array, span: float
) -> list[str]:
    """``shown`` and ``starts`` are positions in the equations."""
    notes = []
    if kernel.schedule.smoothing:
        notes.append(
            "Smoothing adds made-up steps with reward 0. The intervals do not show their bias."
        )
    visited = shown[np.append(equations.count, 0)[shown] > 0]
    if unvisited := len(shown) - len(visited):
        notes.append(f"No visit, so no value: {plural(unvisited, 'state')} of those asked for.")
    if endless := np.count_nonzero(~equations.valued[visited]):
        notes.append(
            f"No value for {plural(int(endless), 'state')}: gamma is 1, and the data shows no "
            "way from there to a termination."
        )
    if guessed := np.count_nonzero((equations.valued & ~equations.known)[visited]):
        notes.append(
            f"No value for {plural(int(guessed), 'state')}: too much of it would rest on "
            "states that the data stops at and never leaves."
        )
    if not span and equations.known.any():
        notes.append(
            "The rewards seen do not vary, so the data says nothing about its own noise and "
            "there are no intervals. Run longer, or declare return_range."
        )
    if kernel.chosen and (equations.count[np.append(visited, starts)] < _FEW_SEGMENTS).any():
        notes.append(
            f"Only some states are tracked, and a figure rests on under {_FEW_SEGMENTS} "
            "segments: its interval may be too narrow."
        )
    return notes


def on_start(
    kernel: SegmentKernel, equations: Equations, starts: Array, states: tuple[State, ...]
) -> list[str]:
    if not len(starts):
        return ["There is no start value: the data gives none for where episodes began."]
    notes = []
    if len(states) > 1:
        notes.append(
            f"The start value is the mean value of the {plural(len(starts), 'start state')} "
            "seen. Its interval does not allow for other places where an episode may begin."
        )
    if kernel.history.aliased:
        carried = equations.total(equations.carried * equations.cut)
        if (share := np.mean(carried[starts] / equations.diagonal[starts])) > SMALL_SHARE:
            notes.append(
                f"{min(share, 1):.0%} of the start value rests on cuts, at states made by "
                "state_fn. Unless those are true Markov states, it is biased, and its interval "
                "does not show that."
                + " The model cuts at every step: try estimator='loop'."
                * (not kernel.loops)
            )
    return notes


def on_episodes(
    kernel: SegmentKernel,
    equations: Equations,
    states: tuple[State, ...],
    span: float,
    stderr: Array,
    leverage: Array,
) -> list[str]:
    """One start state and the start row estimate one number, if our assumptions hold."""
    if len(states) != 1 or not span or equations.count_of(START) < FEW_EPISODES:
        return []
    both = equations.positions(np.array([START, kernel.rows.get(states[0], UNTRACKED)]))
    half = normal_half_width(_BEYOND_CHANCE, stderr[both], span * leverage[both])
    slack = (half + equations.unresolved[both] * span).sum()
    if both.min() < 0 or not equations.known[both].all() or np.ptp(equations.values[both]) <= slack:
        return []
    return [
        f"Whole episodes give a start value of {equations.values[both[0]]:.4g}, which differs from "
        "the start state's by more than chance. The state may not be Markov, or the policy may "
        "have changed: trust the start value, not the table."
    ]
