"""Reads a kernel as `StateValues`: every state's value, the start value, and their notes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import START_VALUE, STATE_VALUES, Note
from gym_loop._base.text import plural
from gym_loop._estimators.kernel import FEW_EPISODES, Kernel
from gym_loop._estimators.segments import BLOCKS_PER_WINDOW, SegmentKernel
from gym_loop._intervals.interval import Interval, check_return_range, guaranteed_bounds
from gym_loop._intervals.ranges import RewardRange
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, Estimates, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE, SMALL_SHARE, Summary, gaps_note
from gym_loop._solve.equations import Errors, equations_of
from gym_loop._solve.moments import Extremes, Moments
from gym_loop._steps.states import CUTS, START, UNTRACKED, Names, State, sort_order

_FEW_SEGMENTS = 50
_BEYOND_CHANCE = 4.0  # Standard errors.


class Solution:
    """The segments of a kernel, with those still open counted as cut, solved.

    Attributes:
        start_states: The states that the start value speaks of.
        starts: The positions in the equations whose mean value it is.
    """

    def __init__(self, kernel: SegmentKernel) -> None:
        self.kernel, self._tables = kernel, [*kernel.tables, kernel.open_segments()]
        self.extremes = Extremes.of(self._tables)
        self.equations = equations = equations_of(
            self._tables, len(kernel.values), kernel.gamma, kernel.smoothing
        )
        history = kernel.history
        states = history.start_states()
        rows = [kernel.rows.get(state, UNTRACKED) for state in states]
        shown = range(1, kernel.n_chosen + 1 if kernel.n_chosen else len(kernel.values))
        if not states or (history.starts and not all(row in shown for row in rows)):
            states, rows = (), [START]
        elif kernel.loops and min(history.n_ended, equations.count_of(START)) >= FEW_EPISODES:
            rows = [START]  # Whole episodes need no Markov state, except where they are cut.
        positions = equations.positions(np.array(rows))
        self.start_states = states
        self.starts = positions[np.append(equations.known, False)[positions]]

    def start_weight_on(self, states: Collection[State]) -> float:
        """The share of the start value that rests on the estimates of ``states``."""
        if not len(self.starts):
            return 0.0
        rows = [self.kernel.rows.get(state, UNTRACKED) for state in states]
        weights = self.equations.weight_on(np.isin(self.equations.rows, rows))
        return float(weights[self.starts].mean())

    def state_values(self, interval: Interval, names: Names) -> StateValues:
        kernel, equations, extremes = self.kernel, self.equations, self.extremes
        if interval.return_range:
            sure = equations.known & (equations.unresolved < 1e-12) & (not equations.has_prior)
            check_return_range(
                interval.return_range, kernel.gamma, extremes, equations.values[sure]
            )
        in_window = min(kernel.n_steps, BLOCKS_PER_WINDOW * kernel.block_size)
        rewards = RewardRange.of_segments(extremes)
        summary = Summary(
            equations, kernel.index.states, rewards, in_window, kernel.gamma, interval
        )
        echoes = summary.allowance.echoes(equations, summary.known)
        outcomes = summary.allowance.outcomes(equations.values, equations.count, echoes)
        errors = equations.errors(max(extremes.most_open, 1), self.starts[:1], outcomes)
        if interval.guaranteed:
            bounds = guaranteed_bounds(equations, interval, len(kernel.values))
        else:
            in_full = errors._replace(stderr=np.hypot(errors.stderr, equations.absorbed_errors()))
            bounds = summary.allowance.bounds(equations.values, in_full, equations.unresolved)
        estimates = summary.estimates(errors, bounds)

        chosen = np.arange(1, kernel.n_chosen + 1) if kernel.n_chosen else None
        states, shown = summary.shown(chosen)
        notes = []
        if kernel.n_steps:
            notes += summary.notes(shown, names, lambda: self._share_stuck_in(summary.traps))
            notes += self._state_notes(states, shown, names)
            notes += self._start_notes()
            notes += self._disagreement(summary, errors)
        return _result(
            kernel,
            interval,
            names,
            notes,
            start=self._start(estimates),
            _states=states,
            _estimates=estimates.take(shown),
            _start_states=self.start_states,
            _return_stds=np.append(equations.return_stds(equations.squared_errors), np.nan)[shown],
            _reward_range=rewards,
            _span=summary.allowance.span,
        )

    def _start(self, estimates: Estimates) -> Estimate:
        if not len(self.starts) or self.kernel.history.starts_are_mixed_up():
            return NO_ESTIMATE
        own = estimates.take(self.starts)
        value, stderr, low, high = (
            float(column.mean()) for column in (own.value, own.stderr, own.low, own.high)
        )
        return Estimate(
            value, stderr, low, high, int(estimates.count[np.unique(self.starts)].sum())
        )

    def _share_stuck_in(self, traps: Array) -> float:
        kernel, moments = self.kernel, Moments.of(self._tables)
        cuts = moments.select(moments.row == CUTS)
        stuck = cuts.size[np.isin(cuts.end, self.equations.rows[traps])].sum()
        terminated = kernel.history.n_terminated if kernel.window_start == 0 else 0
        return float(stuck / max(self.equations.count_of(START), cuts.size.sum() + terminated, 1))

    def _state_notes(self, states: tuple[Any, ...], shown: Array, names: Names) -> list[Note]:
        notes, counts = [], np.append(self.equations.count, 0)
        if self.kernel.smoothing:
            text = (
                "Smoothing adds pseudo-counts with reward 0. The intervals do not show their "
                "bias: for ones that hold, leave smoothing at 0."
            )
            notes.append(Note("smoothing", text))
        if unvisited := [states[i] for i in np.flatnonzero(counts[shown] == 0)]:
            text = (
                f"No visit, so no value, for {plural(len(unvisited), 'state')} of those in states= "
                f"({names.some(unvisited)}). Run longer, unless the policy never acts there."
            )
            notes.append(Note("unvisited", text))
        is_rare = (counts > 0) & (counts < _FEW_SEGMENTS)
        if self.kernel.n_chosen and is_rare[np.append(shown, self.starts)].any():
            rare = [states[i] for i in np.flatnonzero(is_rare[shown])]
            which = f"{plural(len(rare), 'state')} ({names.some(rare)})" if rare else "the start"
            text = (
                f"Only some states are tracked, with under {_FEW_SEGMENTS} visits to {which}, so "
                "the intervals there may be too narrow. Run longer."
            )
            start_is_sound = (self.equations.count[self.starts] >= _FEW_SEGMENTS).all()
            notes.append(Note("few_segments", text, (STATE_VALUES,) if start_is_sound else None))
        return notes

    def _start_notes(self) -> list[Note]:
        equations, starts, notes = self.equations, self.starts, []
        if not len(starts):
            text = (
                "There is no start value: the data gives none for the states where episodes began. "
                "More steps would help."
            )
            return [Note("no_start_value", text)]
        if len(self.start_states) > 1:
            text = (
                f"The start value is the mean over {plural(len(starts), 'episode')}, which began "
                f"in {plural(len(set(starts.tolist())), 'start state')}. Its interval does not "
                "allow for other places where an episode may begin. Run more episodes."
            )
            notes.append(Note("few_starts", text))
        if self.kernel.history.aliased:
            carried = equations.total(equations.carried * equations.cut)
            if (share := np.mean(carried[starts] / equations.diagonal[starts])) > SMALL_SHARE:
                text = (
                    f"{min(share, 1):.0%} of the start value rests on cuts, where the steps stop "
                    "and the value of a state made by state_fn stands in for the rest. Unless that "
                    "is a Markov state, the start value is biased, and its interval does not show "
                    "that. Use a finer state_fn, a longer time limit or a lower gamma."
                )
                if not self.kernel.loops:
                    text += " estimator='model' cuts at every step: try estimator='loop'."
                notes.append(Note("cuts_at_groups", text))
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
            "policy may have changed: trust the start value, not the table."
        )
        return [Note("start_disagrees", text)]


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
        notes=(*_data_notes(kernel), *notes, *names.notes),
        _names=names,
        _aliased=kernel.history.aliased,
        **fields,
    )


def _data_notes(kernel: Kernel) -> list[Note]:
    history, notes = kernel.history, []
    if history.first_state is None:
        return [NO_STEPS_NOTE]
    if history.starts_are_mixed_up():
        consequence = " There is no start value, since it is unclear where episodes begin."
        notes.append(gaps_note(history.n_gaps, consequence, (START_VALUE,)))
    elif history.n_gaps:
        notes.append(gaps_note(history.n_gaps))
    if history.n_ended > 1 and not history.starts:
        text = (
            "Episodes have ended, but none is known to have begun, so the start value is just the "
            "first state's. Call begin_episode for a stream that starts at a reset."
        )
        notes.append(Note("no_reset_seen", text))
    if kernel.overflowed:
        notes.append(kernel.overflow_note())
    return notes
