"""Reads a kernel as `StateValues`: every state's value, the start value, and their notes."""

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
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE, Summary, beyond_note, gaps_note
from gym_loop._solve.equations import MOSTLY_UNKNOWN, Errors, equations_of
from gym_loop._solve.moments import Extremes, Moments
from gym_loop._steps.states import CUTS, START, UNTRACKED, Names, State, sort_order

_FEW_SEGMENTS = 50
_BEYOND_CHANCE = 4.0  # Standard errors.


class Solution:
    """The segments of a kernel, with those still open counted as cut, solved.

    Args:
        kernel: Its smoothing is left out, unless ``smoothing`` is given.
        unsound: The states that may not be Markov. If the steps could not be checked it is None,
            and no cut is bridged under a ``state_fn``.

    Attributes:
        start_states: The states that the start value speaks of.
        starts: The positions in the equations whose mean value it is.
    """

    def __init__(
        self, kernel: SegmentKernel, unsound: Collection[State] | None = None, smoothing: float = 0
    ) -> None:
        self.kernel, self._tables = kernel, [*kernel.tables, kernel.open_segments()]
        self.extremes = Extremes.of(self._tables)
        self.equations = equations = equations_of(
            self._tables, len(kernel.values), kernel.gamma, smoothing
        )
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
        in_window = min(kernel.n_steps, BLOCKS_PER_WINDOW * kernel.block_size)
        rewards = RewardRange.of_segments(extremes)
        summary = Summary(
            equations,
            kernel.index.states,
            rewards,
            in_window,
            kernel.gamma,
            interval,
            sparse=self._is_sparse,
        )
        echoes = summary.allowance.echoes(equations, summary.known)
        outcomes = summary.allowance.outcomes(equations.values, equations.count, echoes)
        errors = equations.errors(max(extremes.most_open, 1), self.starts[:1], outcomes)
        if interval.guaranteed:
            bounds = guaranteed_bounds(equations, interval, len(kernel.values))
        else:
            in_full = errors._replace(stderr=np.hypot(errors.stderr, equations.absorbed_errors()))
            bounds = summary.allowance.bounds(equations.values, in_full, equations.unresolved)
        disagreement = self._disagreement(summary, errors)
        unsound = self._unsound | bool(disagreement)
        estimates, unknown = self._unbridged(summary, summary.estimates(errors, bounds), unsound)

        chosen = np.arange(1, kernel.n_chosen + 1) if kernel.n_chosen else None
        states, shown = summary.shown(chosen)
        notes = []
        if kernel.n_steps:
            notes += summary.notes(shown, names, lambda: self._share_stuck_in(summary.traps))
            notes += self._state_notes(states, shown, names)
            notes += self._start_notes(unknown)
        return _result(
            kernel,
            interval,
            names,
            notes,
            start=self._start(estimates, summary),
            start_is_monte_carlo=bool(kernel.loops and self._by_episodes and unsound.any()),
            _states=states,
            _estimates=estimates.take(shown),
            _start_states=self.start_states,
            _return_stds=np.append(equations.return_stds(equations.squared_errors), np.nan)[shown],
            _reward_range=rewards,
        )._with_notes(*disagreement)

    @property
    def _is_sparse(self) -> bool:
        """Where episodes terminate, the values have a known extreme in 0."""
        rows, count = self.equations.rows, self.equations.count
        chosen = (rows != START) & (rows <= self.kernel.n_chosen)
        return not self.extremes.terminated and bool((count[chosen] < _FEW_SEGMENTS).any())

    def _unbridged(
        self, summary: Summary, estimates: Estimates, unsound: Array
    ) -> tuple[Estimates, Array]:
        """Widened by all that could follow a cut at an unsound state, and the share that does."""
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

    def _start_notes(self, unknown: Array) -> list[Note]:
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
        if (share := unknown[starts].mean()) > SMALL_SHARE:
            code = "cuts_at_groups" if self.kernel.history.aliased else "beyond_time_limit"
            notes.append(beyond_note(code, share, "the states there may not be Markov"))
        return notes

    def _disagreement(self, summary: Summary, errors: Errors) -> list[Note]:
        """One start state and the start row estimate one number, if our assumptions hold."""
        equations, allowance = self.equations, summary.allowance
        if len(self.start_states) != 1 or equations.count_of(START) < FEW_EPISODES:
            return []
        row = self.kernel.rows.get(self.start_states[0], UNTRACKED)
        both = equations.positions(np.array([START, row]))
        if both.min() < 0 or not equations.known[both].all() or not allowance.span:
            return []
        halves = allowance.half_widths(errors, equations.unresolved, z=_BEYOND_CHANCE)
        slack = halves[:, both].max(axis=0).sum()
        if np.ptp(equations.values[both]) <= slack:
            return []
        text = (
            f"Whole episodes give a start value of {equations.values[both[0]]:.4g}, which differs "
            "from the start state's by more than chance. The state may not be Markov, or the "
            "policy may have changed, so loops cannot value the states."
        )
        return [Note("start_disagrees", text)]


def smoothed(values: StateValues, kernel: SegmentKernel) -> StateValues:
    """Pseudo-counts bias the values. So the intervals are those without, stretched to hold them."""
    solution = Solution(kernel, smoothing=kernel.smoothing)
    equations = solution.equations
    positions = equations.positions(np.array([kernel.rows[x] for x in values._states], dtype=int))
    biased = np.append(np.where(equations.known, equations.values, np.nan), np.nan)

    def stretched(plain: Any, value: Any) -> Any:
        low, high = np.minimum(plain.low, value), np.maximum(plain.high, value)
        return replace(plain, value=value, low=low, high=high)

    start = biased[solution.starts].mean() if len(solution.starts) else math.nan
    text = (
        "Smoothing adds pseudo-counts with reward 0, which bias the values. The intervals are "
        "stretched to allow for that."
    )
    return replace(
        values,
        start=Estimates.of(stretched(values.start, start))[0],
        _estimates=stretched(values._estimates, biased[positions]),
    )._with_notes(*filter(lambda note: note.doubts, values.notes), Note("smoothing", text))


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
    return _result(
        kernel,
        interval,
        names,
        [Note("no_intervals", why)],
        start=start,
        _states=tuple(states),
        _estimates=Estimates.bare(values, counts),
        _start_states=kernel.history.start_states(),
    )


def _result(
    kernel: Kernel, interval: Interval, names: Names, notes: list[Note], **fields: Any
) -> StateValues:
    names = names.frozen([*fields["_states"], *fields["_start_states"]])
    return StateValues(
        gamma=kernel.gamma,
        confidence=interval.confidence,
        n_steps=kernel.n_steps,
        n_episodes=kernel.history.n_ended,
        notes=(*notes, *names.notes),
        _names=names,
        _aliased=kernel.history.aliased,
        _is_cut=kernel.history.n_ended > kernel.history.n_terminated,
        **fields,
    )._with_notes(*_data_notes(kernel))


def _data_notes(kernel: Kernel) -> list[Note]:
    history, notes = kernel.history, []
    if history.first_state is None:
        return [NO_STEPS_NOTE]
    if history.n_gaps:
        notes.append(gaps_note(history.n_gaps, history.n_ended, history.starts_vary))
    if history.n_ended > 1 and not history.starts:
        text = (
            "Episodes have ended, but none is known to have begun, so there is no start value. "
            "Call begin_episode for a stream that starts at a reset."
        )
        notes.append(Note("no_reset_seen", text))
    if kernel.overflowed:
        notes.append(kernel.overflow_note())
    return notes
