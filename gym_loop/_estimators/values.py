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
from gym_loop._intervals.means import mean_estimate
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, Estimates, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE, Gaps, Summary, beyond_note
from gym_loop._solve.equations import MOSTLY_UNKNOWN, Errors, equations_of
from gym_loop._solve.moments import Extremes, Moments
from gym_loop._steps.states import CUTS, START, UNTRACKED, Names, State, sort_order

_FEW_SEGMENTS = 50
_BEYOND_CHANCE = 4.0  # Standard errors.


class Solution:
    """The segments of a kernel, with those still open counted as truncated, solved.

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

    def _suppose(self, unsound: Collection[State] | None) -> None:
        kernel, equations = self.kernel, self.equations
        history = kernel.history
        states = history.start_states()
        rows = [kernel.rows.get(state, UNTRACKED) for state in states]
        shown = range(1, kernel.n_chosen + 1 if kernel.n_chosen else len(kernel.values))
        if not states or (history.starts and not all(row in shown for row in rows)):
            states, rows = (), [START]
        elif kernel.loops and history.starts:
            # Whole episodes need no Markov state, except where they are cut.
            many = min(history.n_ended, equations.count_of(START)) >= FEW_EPISODES
            if many or any(state in (unsound or ()) for state in states):
                rows = [START]
        positions = equations.positions(np.array(rows))
        self.start_states, self._by_episodes = states, rows == [START]
        self.starts = positions[np.append(equations.known, False)[positions]]
        self._unsound = np.full(len(equations.rows), unsound is None and history.aliased)
        if unsound:
            self._unsound = np.isin(equations.rows, [kernel.rows.get(x, CUTS) for x in unsound])

    def state_values(self, interval: Interval, names: Names) -> StateValues:
        kernel, equations, extremes = self.kernel, self.equations, self.extremes
        if interval.return_range:
            sure = equations.known & (equations.unresolved < 1e-12)
            check_return_range(
                interval.return_range, kernel.gamma, extremes, equations.values[sure]
            )
        summary, errors = self._summary_and_errors(interval)
        if interval.guaranteed:
            bounds = guaranteed_bounds(equations, interval, len(kernel.values))
        else:
            in_full = errors._replace(stderr=np.hypot(errors.stderr, equations.absorbed_errors()))
            bounds = summary.allowance.bounds(equations.values, in_full, equations.unresolved)
        estimates, unknown = self._unbridged(summary, summary.estimates(errors, bounds))

        chosen = np.arange(1, kernel.n_chosen + 1) if kernel.n_chosen else None
        states, shown = summary.shown(chosen)
        notes, start_notes, beyond_cuts = [], [], None
        if kernel.n_steps:
            notes += summary.notes(shown, names, lambda: self._share_stuck_in(summary.traps))
            notes += self._state_notes(states, shown, names)
            beyond_cuts = self._beyond_cuts_note(unknown)
            start_notes = [*self._start_notes(), *filter(None, [beyond_cuts])]
        return _result(
            kernel,
            interval,
            names,
            notes + start_notes,
            start=self._start(estimates, summary),
            start_is_monte_carlo=bool(kernel.loops and self._by_episodes and self._unsound.any()),
            _states=states,
            _estimates=estimates.take(shown),
            _start_states=self.start_states,
            _return_stds=np.append(equations.return_stds(equations.squared_errors), np.nan)[shown],
            _reward_range=self._rewards,
            _has_traps=bool(summary.traps.any()),
            _start_notes=tuple(start_notes),
            _beyond_cuts=beyond_cuts,
        )

    def _summary_and_errors(self, interval: Interval) -> tuple[Summary, Errors]:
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
        echoes = summary.allowance.echoes(equations, summary.known)
        outcomes = summary.allowance.outcomes(equations.values, equations.count, echoes)
        most_open = max(self.extremes.most_open, 1)
        return summary, equations.errors(most_open, self.starts[:1], outcomes)

    @property
    def _is_sparse(self) -> bool:
        """Where episodes terminate, the values have a known extreme in 0."""
        rows, count = self.equations.rows, self.equations.count
        chosen = (rows != START) & (rows <= self.kernel.n_chosen)
        return not self.extremes.terminated and bool((count[chosen] < _FEW_SEGMENTS).any())

    def _unbridged(self, summary: Summary, estimates: Estimates) -> tuple[Estimates, Array]:
        """Widened by all that could follow a cut at an unsound state, and the share that does."""
        unsound = self._unsound
        if not unsound.any():
            return estimates, np.zeros(len(unsound))
        history, allowance = self.kernel.history, summary.allowance
        share, assumed = self.equations.past_cuts_at(unsound)
        share[share < 1e-12] = 0
        rests = allowance.possible
        if 0 < history.n_terminated == history.n_ended and not history.n_gaps:
            rests = allowance.usual  # Only the end of the data has cut an episode like the others.
        down, up = (share * np.where(share > 0, rest, 0) - assumed for rest in rests)
        known = (share < MOSTLY_UNKNOWN) | (allowance.span == 0)
        widened = Estimates(
            np.where(known, estimates.value, np.nan),
            np.where(known, estimates.stderr, np.nan),
            np.minimum(np.maximum(estimates.low + down, allowance.possible[0]), estimates.low),
            np.maximum(np.minimum(estimates.high + up, allowance.possible[1]), estimates.high),
            estimates.count,
        )
        return widened, share

    def _start(self, estimates: Estimates, summary: Summary) -> Estimate:
        if not len(self.starts):
            return NO_ESTIMATE
        own = estimates.take(self.starts)
        value, stderr, low, high = (
            float(column.mean()) for column in (own.value, own.stderr, own.low, own.high)
        )
        if len(self.starts) > 1 and not math.isnan(value):  # They are but a sample of the starts.
            drawn = mean_estimate(own.value, summary.interval.confidence, summary.allowance.span)
            stderr = math.hypot(stderr, drawn.stderr)
            lowest, highest = summary.allowance.possible
            low = min(low, max(value - math.hypot(value - low, drawn.half_width), lowest))
            high = max(high, min(value + math.hypot(high - value, drawn.half_width), highest))
        count = int(estimates.count[np.unique(self.starts)].sum())
        return Estimate(value, stderr, low, high, count)

    def _share_stuck_in(self, traps: Array) -> float:
        kernel, moments = self.kernel, Moments.of(self._tables)
        cuts = moments.select(moments.row == CUTS)
        stuck = cuts.size[np.isin(cuts.end, self.equations.rows[traps])].sum()
        terminated = kernel.history.n_terminated if kernel.window_start == 0 else 0
        return float(stuck / max(self.equations.count_of(START), cuts.size.sum() + terminated, 1))

    def _state_notes(self, states: tuple[Any, ...], shown: Array, names: Names) -> list[Note]:
        notes, counts = [], np.append(self.equations.count, 0)
        if unvisited := [states[i] for i in np.flatnonzero(counts[shown] == 0)]:
            text = (
                f"No visit, so no value, for {plural(len(unvisited), 'state')} of those in states= "
                f"({names.some(unvisited)}). Run longer, unless the policy never acts there."
            )
            notes.append(Note("unvisited", text))
        if self._is_sparse:
            text = (
                f"Only some states are tracked, and one has under {_FEW_SEGMENTS} visits, so the "
                "intervals are wide. Run longer."
            )
            notes.append(Note("few_segments", text))
        return notes

    def _start_notes(self) -> list[Note]:
        starts, notes = self.starts, []
        if not len(starts):
            text = "There is no start value: the data gives none for where episodes began."
            return [Note("no_start_value", text)]
        if len(self.start_states) > 1:
            text = (
                f"The start value is the mean over {plural(len(starts), 'episode')}, which began "
                f"in {plural(len(set(starts.tolist())), 'start state')}. Its interval allows for "
                "others: more episodes would narrow it."
            )
            notes.append(Note("few_starts", text))
        return notes

    def _beyond_cuts_note(self, unknown: Array) -> Note | None:
        if not len(self.starts) or (share := unknown[self.starts].mean()) <= SMALL_SHARE:
            return None
        code = "cuts_at_groups" if self.kernel.history.aliased else "beyond_time_limit"
        return beyond_note(code, share, "the states there may not be Markov")

    def disagreement(self) -> str:
        """How the one start state and the start row differ, which estimate one number if Markov."""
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
        halves = summary.allowance.half_widths(errors, equations.unresolved, z=_BEYOND_CHANCE)
        if not summary.allowance.span or gap <= halves[:, both].max(axis=0).sum():
            return ""
        return (
            f"Whole episodes give a start value of {equations.values[both[0]]:.4g}, which differs "
            "from the start state's by more than chance. The state may not be Markov, or the "
            "policy may have changed, so loops cannot value the states"
        )


def smoothed(values: StateValues, kernel: SegmentKernel) -> StateValues:
    """Pseudo-counts bias the values. So the intervals are those without, stretched to hold them."""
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
        "Smoothing adds pseudo-counts with reward 0, which bias the values. The intervals are "
        "stretched to allow for that."
    )
    return replace(
        values,
        start=Estimates.of(stretched(values.start, start))[0],
        _estimates=stretched(values._estimates, biased[positions]),
    )._with_notes(Note("smoothing", text))


def running_values(
    kernel: Kernel, interval: Interval, names: Names, start_counts: Mapping[int, int], why: str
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
    kernel: Kernel, interval: Interval, names: Names, notes: list[Note], **fields: Any
) -> StateValues:
    names = names.frozen([*fields["_states"], *fields["_start_states"]])
    values = StateValues(
        gamma=kernel.gamma,
        confidence=interval.confidence,
        n_steps=kernel.n_steps,
        n_episodes=kernel.history.n_ended,
        notes=(*notes, *names.notes),
        _names=names,
        _aliased=kernel.history.aliased,
        _is_cut=kernel.history.n_ended > kernel.history.n_terminated,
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
