"""Reads a kernel as `StateValues`: every state's value, the start value, and their notes."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._estimators.kernel import FEW_EPISODES, Kernel
from gym_loop._estimators.segments import BLOCKS_PER_WINDOW, SegmentKernel
from gym_loop._intervals.interval import Interval, check_return_range, guaranteed_bounds
from gym_loop._intervals.means import mean_over_starts
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, Estimates, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE, Gaps, Summary, beyond_note
from gym_loop._solve.equations import MOSTLY_UNKNOWN, Errors, equations_of
from gym_loop._solve.moments import Extremes, Moments
from gym_loop._steps.states import START, TRUNCATIONS, UNTRACKED, State, StateNames, sort_order

_FEW_SEGMENTS = 50
_BEYOND_CHANCE = 4.0  # Standard errors.


class Solution:
    """The solved equations of a kernel's segments, with those still open counted as truncated.

    Args:
        kernel: Its smoothing is left out, unless ``smoothing`` is given.

    Attributes:
        start_states: The states that the start value speaks of.
        starts: The positions in the equations whose mean value it is.
    """

    def __init__(self, kernel: SegmentKernel, smoothing: float = 0) -> None:
        self.kernel, self._tables = kernel, [*kernel.tables, kernel.open_segments()]
        self.extremes = Extremes.of(self._tables)
        self._rewards = RewardRange.of_segments(self.extremes, kernel.history.last_rewards)
        self.equations = equations_of(self._tables, len(kernel.values), kernel.gamma, smoothing)
        self._suppose(None)

    def around(self, non_markov: Collection[State] | None) -> "Solution":
        """The same solve, with no truncation bootstrapped from a state that may not be Markov.

        None says that the steps could not be checked. Then no state of a ``state_fn`` is trusted.
        """
        other = copy.copy(self)
        other._suppose(non_markov)
        return other

    def _suppose(self, non_markov: Collection[State] | None) -> None:
        """Choose the rows of the start value, and mark the states that may not be Markov."""
        kernel, equations = self.kernel, self.equations
        history = kernel.history
        states = history.start_states()
        rows = [kernel.rows.get(state, UNTRACKED) for state in states]
        shown = range(1, kernel.n_chosen + 1 if kernel.n_chosen else len(kernel.values))
        if not states or (history.starts and not all(row in shown for row in rows)):
            states, rows = (), [START]
        elif kernel.loops and history.starts:
            # Whole episodes need no Markov state, except where they are truncated.
            many = min(history.n_ended, equations.count_of(START)) >= FEW_EPISODES
            if many or any(state in (non_markov or ()) for state in states):
                rows = [START]
        positions = equations.positions(np.array(rows))
        self.start_states, self._by_episodes = states, rows == [START]
        self.starts = positions[np.append(equations.known, False)[positions]]
        self._non_markov = np.full(len(equations.rows), non_markov is None and history.aliased)
        if non_markov:
            self._non_markov = np.isin(
                equations.rows, [kernel.rows.get(x, TRUNCATIONS) for x in non_markov]
            )

    def state_values(self, interval: Interval, names: StateNames) -> StateValues:
        """Every state's estimate with its interval, the start value, and their notes."""
        kernel, equations, extremes = self.kernel, self.equations, self.extremes
        if interval.return_range:
            sure = equations.known & (equations.unsupported < 1e-12)
            check_return_range(
                interval.return_range, kernel.gamma, extremes, equations.values[sure]
            )
        summary, errors = self._summary_and_errors(interval)
        if interval.guaranteed:
            bounds = guaranteed_bounds(equations, interval, len(kernel.values))
        else:
            in_full = errors._replace(stderr=np.hypot(errors.stderr, equations.absorbed_errors()))
            bounds = summary.correction.bounds(equations.values, in_full, equations.unsupported)
        estimates, unknown = self._bounded_past_truncations(
            summary, summary.estimates(errors, bounds)
        )

        chosen = np.arange(1, kernel.n_chosen + 1) if kernel.n_chosen else None
        states, shown = summary.shown(chosen)
        notes, start_notes, beyond_truncations = [], [], None
        if kernel.n_steps:
            notes += summary.notes(shown, names, lambda: self._share_stuck_in(summary.traps))
            notes += self._state_notes(states, shown, names)
            beyond_truncations = self._beyond_truncations_note(unknown)
            start_notes = [*self._start_notes(), *filter(None, [beyond_truncations])]
        return _result(
            kernel,
            interval,
            names,
            notes + start_notes,
            start=self._start(estimates, summary),
            start_is_monte_carlo=bool(
                kernel.loops and self._by_episodes and self._non_markov.any()
            ),
            _states=states,
            _estimates=estimates.take(shown),
            _start_states=self.start_states,
            _return_stds=np.append(equations.return_stds(equations.squared_errors), np.nan)[shown],
            _reward_range=self._rewards,
            _has_traps=bool(summary.traps.any()),
            _start_notes=tuple(start_notes),
            _beyond_truncations=beyond_truncations,
        )

    def _summary_and_errors(self, interval: Interval) -> tuple[Summary, Errors]:
        """The `Summary` of the equations, and each row's standard error and pseudo-count shift."""
        kernel, equations = self.kernel, self.equations
        summary = Summary(
            equations,
            kernel.index.states,
            self._rewards,
            min(kernel.n_steps, BLOCKS_PER_WINDOW * kernel.block_size),
            kernel.gamma,
            interval,
            sparse=self._is_sparse,
        )
        echoes = summary.correction.echoes(equations, summary.known)
        outcomes = summary.correction.outcomes(equations.values, equations.count, echoes)
        most_open = max(self.extremes.most_open, 1)
        return summary, equations.errors(most_open, self.starts[:1], outcomes)

    @property
    def _is_sparse(self) -> bool:
        """Whether ``states=`` tracks so few visits that the extreme values may not have shown.

        Where episodes terminate, the values have a known extreme in 0.
        """
        rows, count = self.equations.rows, self.equations.count
        chosen = (rows != START) & (rows <= self.kernel.n_chosen)
        return not self.extremes.terminated and bool((count[chosen] < _FEW_SEGMENTS).any())

    def _bounded_past_truncations(
        self, summary: Summary, estimates: Estimates
    ) -> tuple[Estimates, Array]:
        """Widen the intervals by all that could follow a truncation at a non-Markov state.

        It also returns the share of each value that lies past such truncations.
        """
        non_markov = self._non_markov
        if not non_markov.any():
            return estimates, np.zeros(len(non_markov))
        history, correction = self.kernel.history, summary.correction
        share, assumed = self.equations.past_truncations_at(non_markov)
        share[share < 1e-12] = 0
        continuations = correction.possible
        if 0 < history.n_terminated == history.n_ended and not history.n_gaps:
            # Only the end of the data has truncated an episode, which is like the others.
            continuations = correction.usual
        down, up = (
            share * np.where(share > 0, continuation, 0) - assumed for continuation in continuations
        )
        known = (share < MOSTLY_UNKNOWN) | (correction.span == 0)
        widened = Estimates(
            np.where(known, estimates.value, np.nan),
            np.where(known, estimates.stderr, np.nan),
            np.minimum(np.maximum(estimates.low + down, correction.possible[0]), estimates.low),
            np.maximum(np.minimum(estimates.high + up, correction.possible[1]), estimates.high),
            estimates.count,
        )
        return widened, share

    def _start(self, estimates: Estimates, summary: Summary) -> Estimate:
        """The start value: the mean over the start rows, widened if those are a sample of the
        starts.
        """
        if not len(self.starts):
            return NO_ESTIMATE
        correction, of_starts = summary.correction, estimates.take(self.starts)
        confidence = summary.interval.confidence
        start = mean_over_starts(of_starts, confidence, correction.span, correction.possible)
        return replace(start, count=int(estimates.count[np.unique(self.starts)].sum()))

    def _share_stuck_in(self, traps: Array) -> float:
        """The share of episodes that were truncated in one of the ``traps``."""
        kernel, moments = self.kernel, Moments.of(self._tables)
        truncations = moments.select(moments.row == TRUNCATIONS)
        stuck = truncations.size[np.isin(truncations.end, self.equations.rows[traps])].sum()
        terminated = kernel.history.n_terminated if kernel.window_start == 0 else 0
        return float(
            stuck / max(self.equations.count_of(START), truncations.size.sum() + terminated, 1)
        )

    def _state_notes(self, states: tuple[Any, ...], shown: Array, names: StateNames) -> list[Note]:
        notes, counts = [], np.append(self.equations.count, 0)
        if unvisited := [states[i] for i in np.flatnonzero(counts[shown] == 0)]:
            text = (
                f"No visit, so no value, for {plural(len(unvisited), 'state')} of those in states= "
                f"({names.some(unvisited)}). Run longer, unless the policy never acts there."
            )
            notes.append(Note("unvisited", text))
        if self._is_sparse:
            text = (
                "Only the states in states= are tracked, and one of them has under "
                f"{_FEW_SEGMENTS} visits, so all intervals are wide. More steps would narrow them."
            )
            notes.append(Note("few_segments", text))
        return notes

    def _start_notes(self) -> list[Note]:
        starts, notes = self.starts, []
        if not len(starts):
            text = (
                "There is no start value, because the states where episodes began have no value "
                "yet. Take more steps."
            )
            return [Note("no_start_value", text)]
        if len(self.start_states) > 1:
            text = (
                f"The start value is the mean over {plural(len(starts), 'episode')}, which began "
                f"in {plural(len(set(starts.tolist())), 'start state')}. Its interval allows for "
                "others: more episodes would narrow it."
            )
            notes.append(Note("few_starts", text))
        return notes

    def _beyond_truncations_note(self, unknown: Array) -> Note | None:
        if not len(self.starts) or (share := unknown[self.starts].mean()) <= SMALL_SHARE:
            return None
        code = "cuts_at_groups" if self.kernel.history.aliased else "beyond_time_limit"
        return beyond_note(
            code,
            share,
            "the states there may not be Markov, so their values cannot stand in for the rest",
        )

    def disagreement(self) -> str:
        """A sentence on how the start state's value and the episodes' mean differ; else empty.

        If the states are Markov, both estimate the same number.
        """
        equations = self.equations
        if len(self.start_states) != 1 or equations.count_of(START) < FEW_EPISODES:
            return ""
        row = self.kernel.rows.get(self.start_states[0], UNTRACKED)
        both = equations.positions(np.array([START, row]))
        if both.min() < 0 or not equations.known[both].all():
            return ""
        gap = np.ptp(equations.values[both])
        # A row's own noise is part of its error, and mostly settles this without the inverse.
        own_noise = np.sqrt(equations.squared_errors[both]) / equations.diagonal[both]
        if gap <= _BEYOND_CHANCE * own_noise.sum():
            return ""
        summary, errors = self._summary_and_errors(Interval(0.95))
        halves = summary.correction.half_widths(errors, equations.unsupported, z=_BEYOND_CHANCE)
        if not summary.correction.span or gap <= halves[:, both].max(axis=0).sum():
            return ""
        return (
            f"Whole episodes give a start value of {equations.values[both[0]]:.4g}, which differs "
            "from the start state's own value by more than chance. So the observations may hide "
            "part of the state, or the policy may have changed"
        )


def smoothed(values: StateValues, kernel: SegmentKernel) -> StateValues:
    """The values with the model's pseudo-counts, which bias them.

    The intervals are those without pseudo-counts, stretched to hold the biased values.
    """
    solution = Solution(kernel, smoothing=kernel.smoothing)
    equations = solution.equations
    positions = equations.positions(np.array([kernel.rows[x] for x in values._states], dtype=int))
    biased = np.append(np.where(equations.known, equations.values, np.nan), np.nan)

    def stretched(plain: Any, value: Any) -> Any:
        low, high = np.minimum(plain.low, value), np.maximum(plain.high, value)
        return replace(plain, value=value, low=low, high=high)

    has_start = len(solution.starts) and values._why_no_start is None
    start = biased[solution.starts].mean() if has_start else math.nan
    text = (
        "Smoothing adds pseudo-counts with reward 0, which bias all values. The intervals have "
        "been stretched to allow for that. For unbiased values, leave smoothing at 0."
    )
    return replace(
        values,
        start=Estimates.of(stretched(values.start, start))[0],
        _estimates=stretched(values._estimates, biased[positions]),
    )._with_notes(Note("smoothing", text))


def running_values(
    kernel: Kernel, interval: Interval, names: StateNames, start_counts: Mapping[int, int], why: str
) -> StateValues:
    """The result of an estimator that has no intervals, for the reason ``why``.

    ``start_counts`` says how many episodes began in each row.
    """
    if interval.return_range:
        raise ValueError(
            f"{why} So it takes neither interval='guaranteed' nor a range, got "
            f"return_range={interval.return_range}"
        )
    states = [kernel.index.states[value.row] for value in kernel.values if value.count]
    states = [states[i] for i in sort_order(states)]
    values, counts = np.reshape([kernel.read(state) for state in states], (-1, 2)).T

    # Without episodes, the first state stands in, and it has row 1.
    weights = {
        row: n for row, n in (start_counts or {1: 1}).items() if 0 < row < len(kernel.values)
    }
    starts = [(*kernel.read(kernel.index.states[row]), n) for row, n in weights.items()]
    start = NO_ESTIMATE
    if starts := [(value, count, n) for value, count, n in starts if count]:
        own_values, own_counts, n_episodes = zip(*starts, strict=True)
        mean = float(np.average(own_values, weights=n_episodes))
        start = replace(start, value=mean, count=sum(own_counts))
    note = Note("no_intervals", why)
    return _result(
        kernel,
        interval,
        names,
        [note],
        _why_no_start=note,
        start=start,
        _states=tuple(states),
        _estimates=Estimates.bare(values, counts),
        _start_states=kernel.history.start_states(),
    )


def _result(
    kernel: Kernel, interval: Interval, names: StateNames, notes: list[Note], **fields: Any
) -> StateValues:
    """A `StateValues` with these fields, and with the notes that the kernel's history calls for."""
    names = names.frozen([*fields["_states"], *fields["_start_states"]])
    values = StateValues(
        gamma=kernel.gamma,
        confidence=interval.confidence,
        n_steps=kernel.n_steps,
        n_episodes=kernel.history.n_ended,
        notes=(*notes, *names.notes),
        _names=names,
        _aliased=kernel.history.aliased,
        _is_truncated=kernel.history.n_ended > kernel.history.n_terminated,
        **fields,
    )
    history = kernel.history
    if history.first_state is None:
        return values._with_notes(NO_STEPS_NOTE)
    if kernel.overflowed:
        values = values._with_notes(kernel.overflow_note())
    if history.n_ended > 1 and not history.starts:
        text = (
            "Episodes have ended, but none is known to have begun, so there is no start value. "
            "Call begin_episode for a stream that starts at a reset."
        )
        values = values._without_start(Note("no_reset_seen", text))
    gaps = Gaps(history.n_gaps, history.n_ended, history.starts_vary)
    if gaps.hide_the_starts:
        return values._without_start(gaps.note())
    return values._with_notes(gaps.note()) if gaps.n_gaps else values
