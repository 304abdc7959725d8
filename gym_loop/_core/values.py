"""Reads a kernel's sums as a table of estimates, a start value and notes."""

from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core import intervals
from gym_loop._core.equations import Equations, equations_of
from gym_loop._core.history import FEW_EPISODES
from gym_loop._core.intervals import Interval
from gym_loop._core.kernel import Kernel
from gym_loop._core.results import NO_ESTIMATE, Details, Estimate, StateValues, row_estimate
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import START, UNTRACKED, State
from gym_loop._core.sums import Seen, Sums
from gym_loop._text import plural

_FEW_SEGMENTS = 50
_CUT_SHARE = 0.05
_BEYOND_CHANCE = 4.0  # Standard errors.


def state_values(kernel: SegmentKernel, interval: Interval) -> StateValues:
    tables, n_rows = [*kernel.tables, kernel.open_segments()], len(kernel.tallies)
    seen, history = Seen.of(tables), kernel.history
    equations = equations_of(Sums.of(tables), n_rows, kernel.gamma, kernel.schedule.smoothing)
    if interval.return_range:
        sure = equations.known & (equations.unresolved < 1e-12) & (not equations.has_prior)
        intervals.check_return_range(
            interval.return_range, kernel.gamma, seen, equations.values[sure]
        )
    rows = np.arange(1, kernel.chosen + 1)
    if not kernel.chosen:
        rows = equations.rows[(equations.count > 0) & (equations.rows != START)]
    starts = history.start_states()
    start_rows = [kernel.rows.get(state, UNTRACKED) for state in starts]
    shown = range(1, kernel.chosen + 1 if kernel.chosen else n_rows)
    if not starts or (history.starts and not all(row in shown for row in start_rows)):
        starts, start_rows = (), [START]
    table = _Table(
        equations,
        seen,
        interval,
        n_rows=n_rows,
        start_rows=start_rows,
        independent=not kernel.loops,
    )
    note = "Smoothing adds made-up steps with reward 0. The intervals do not show their bias."
    notes = [note] * bool(kernel.schedule.smoothing)
    if kernel.n_steps:
        notes += table.notes(rows, aliased=history.aliased, chosen=bool(kernel.chosen))
    return result_of(
        kernel,
        interval,
        rows.tolist(),
        table.table(rows),
        table.start(),
        starts,
        notes,
        reward_range=(seen.least_reward, seen.greatest_reward) if kernel.n_steps else None,
        span=table.span,
    )


def result_of(
    kernel: Kernel,
    interval: Interval,
    rows: list[int],
    table: Array,
    start: Estimate,
    start_states: tuple[State, ...],
    notes: list[str],
    **others: Any,
) -> StateValues:
    history, states = kernel.history, list(map(kernel.index.states.__getitem__, rows))
    return StateValues(
        Details.of(states, table, start_states=start_states, aliased=history.aliased, **others),
        start,
        kernel.gamma,
        interval.confidence,
        kernel.n_steps,
        history.n_ended,
        (*history.notes(), *[kernel.overflow_note()] * kernel.overflowed, *notes),
    )


class _Table:
    """The estimates of all rows.

    Args:
        equations: The solved system.
        seen: The extremes of the data behind it.
        interval: The interval wanted.
        n_rows: The number of rows given out so far.
        start_rows: The rows whose mean is the start value.
        independent: Whether segments do not overlap in time.
    """

    def __init__(
        self,
        equations: Equations,
        seen: Seen,
        interval: Interval,
        *,
        n_rows: int,
        start_rows: list[int],
        independent: bool,
    ) -> None:
        self._equations, self._independent = equations, independent
        self._start_rows = np.array(start_rows)
        self._starts = self._positions(self._start_rows)
        self._starts = self._starts[np.append(equations.known, False)[self._starts]]
        self.span = intervals.observed_span(equations, seen) or interval.borrowed_span
        if interval.return_range:
            self.span = interval.return_range[1] - interval.return_range[0]

        values = equations.values
        self._stderr = equations.propagate(
            np.sqrt(equations.squared_errors),
            independent=independent,
            start=int(self._starts[0]) if len(self._starts) else 0,
        )
        if interval.guaranteed:
            assert interval.return_range is not None
            half = intervals.guaranteed_half_width(equations, interval, n_rows)
            low, high = np.clip([values - half, values + half], *interval.return_range)
        else:
            half = self._normal_half_width(intervals.z_score(interval.confidence))
            low, high = values - half, values + half

        table = np.column_stack([values, self._stderr, low, high, equations.count])
        table[~equations.known, :4] = np.nan
        if not self.span:
            table[:, 1:4] = np.nan
        self._table = np.vstack([table, [np.nan] * 4 + [0]])

    def _normal_half_width(self, z: float) -> Array:
        equations = self._equations
        half: Array = intervals.normal_half_width(z, self._stderr, self.span / equations.diagonal)
        half += equations.unresolved * self.span
        return half

    def _positions(self, rows: Array) -> Array:
        """Where rows stand in the equations; −1 for a row with no segments."""
        positions = np.searchsorted(self._equations.rows, rows)
        return np.where(np.append(self._equations.rows, -2)[positions] == rows, positions, -1)

    def table(self, rows: Array) -> Array:
        table: Array = self._table[self._positions(rows)]
        return table

    def start(self) -> Estimate:
        if not len(self._starts):
            return NO_ESTIMATE
        mean = self._table[self._starts].mean(axis=0)
        mean[-1] = self._table[np.unique(self._starts), -1].sum()
        return row_estimate(mean)

    def notes(self, rows: Array, *, aliased: bool, chosen: bool) -> list[str]:
        """What a reader of ``rows`` must know. ``chosen``: only some states are tracked."""
        equations, notes = self._equations, []
        positions = self._positions(rows)
        visited = positions[self._table[positions, -1] > 0]
        if chosen and (unvisited := len(rows) - len(visited)):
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
        if not self.span and equations.known.any():
            notes.append(
                "The rewards seen do not vary, so the data says nothing about its own noise and "
                "there are no intervals. Run longer, or declare return_range."
            )
        counts = equations.count[np.append(visited, self._starts)]
        if chosen and (counts < _FEW_SEGMENTS).any():
            notes.append(
                f"Only some states are tracked, and a figure rests on under {_FEW_SEGMENTS} "
                "segments: its interval may be too narrow."
            )
        return notes + self._start_notes(aliased)

    def _start_notes(self, aliased: bool) -> list[str]:
        equations, starts, notes = self._equations, self._starts, []
        if not len(starts):
            return ["There is no start value: the data gives none for where episodes began."]
        if len(self._start_rows) > 1:
            notes.append(
                f"The start value is the mean value of the {plural(len(starts), 'start state')} "
                "seen. Its interval does not allow for other places where an episode may begin."
            )
        if aliased:
            carried = equations.total(equations.carried * equations.cut)
            if (share := np.mean(carried[starts] / equations.diagonal[starts])) > _CUT_SHARE:
                notes.append(
                    f"{min(share, 1):.0%} of the start value rests on cuts, at states made by "
                    "state_fn. Unless those are true Markov states, it is biased, and its interval "
                    "does not show that."
                    + " The model cuts at every step: try estimator='loop'."
                    * self._independent
                )
        if self._episodes_disagree():
            notes.append(
                f"Whole episodes give a start value of {equations.values[START]:.4g}, which "
                "differs from the start state's by more than chance. The state may not be Markov, "
                "or the policy may have changed."
            )
        return notes

    def _episodes_disagree(self) -> bool:
        """The start state's row and the start row estimate one number, if our assumptions hold."""
        equations = self._equations
        if len(self._start_rows) > 1 or equations.rows[0] != START or not self.span:
            return False
        if not equations.known[START] or equations.count[START] < FEW_EPISODES:
            return False
        both = [START, self._starts[0]]
        return bool(
            np.ptp(equations.values[both]) > self._normal_half_width(_BEYOND_CHANCE)[both].sum()
        )
