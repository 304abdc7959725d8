"""Makes an estimator's intervals hold, given all that its steps show. See docs/method.md.

1. Where the process has changed, only the latest steps count.
2. A state that merges observations is *unsound*, and so is every state once the Markov check has
   failed. It gets the plain mean of the returns after its visits.
3. A cut at such a state is bridged on the observations, if those repeat. Else the intervals span
   all that could follow it.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note, has_code
from gym_loop._base.text import plural
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import LoopEstimator, SegmentEstimator
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import NO_ESTIMATE, Estimate, StateValues
from gym_loop._intervals.tails import heavy_rewards
from gym_loop._offline.jackknife import debiased
from gym_loop._offline.markov import MarkovCheck, check_markov, progress, thinned
from gym_loop._offline.monte_carlo import Rests, Visits
from gym_loop._steps.states import Names, State
from gym_loop._steps.steps import Origin, Steps

# These notes say that something is hidden in every state.
_HIDDEN_EVERYWHERE = ("policy_memory", "start_disagrees")
ON_THE_START = ("beyond_time_limit", "cuts_at_groups", "few_starts", "no_start_value")
_CLEARLY_NARROWER = 0.8
_STEPS_TO_TELL = 100  # Fewer kept steps, of more that were taken, may show no merged state.


class Checked:
    """An estimator and its latest steps, checked once and read with any interval.

    Args:
        estimator: It may have seen more than the ``steps``.
        steps: With their origin's notes. If there are none, what would rest on them is withheld.
        check: One that has been made already. Its failures are all taken for hidden state.
    """

    def __init__(
        self, estimator: Estimator, steps: Steps, check: MarkovCheck | None = None
    ) -> None:
        self._given = self._estimator = estimator
        self._steps, self._notes = steps, list(steps.origin.notes_at(estimator.gamma))
        self._notes += steps.origin.policy_notes
        self._has_enough = len(steps) >= max(min(estimator.n_steps, _STEPS_TO_TELL), 1)
        if (window := estimator._settings.get("window")) and window < len(steps):
            self._steps = _latest(steps, window / len(steps))
        self._check = check or self._check_now()
        self._mends = isinstance(estimator, SegmentEstimator)
        if self._mends and check is None and has_code(self._check.notes, "drift"):
            self._drop_the_past()

    def values(self, interval: Interval, names: Names) -> StateValues:
        notes, unsound = [*self._notes, *self._explanations(names)], self._unsound
        if not self._mends:  # It has no intervals to make good.
            values = self._given._estimate(interval, names)
            return replace(values, notes=(*notes, *values.notes))
        values = self._around(unsound, interval, names)
        if has_code(values.notes, "start_disagrees"):
            unsound = frozenset(self._estimator._kernel.rows)
            values = self._around(unsound, interval, names)
        if unsound and len(self._steps):
            values = self._with_monte_carlo(values, unsound, interval)
            notes = [_mended(note) for note in notes]
        elif len(self._steps) == self._estimator.n_steps and not has_code(
            values.notes, "smoothing"
        ):
            values = debiased(values, self._steps, lambda steps: self._like(steps).estimate())
        history = self._given._kernel.history
        values = replace(values, n_steps=self._given.n_steps, n_episodes=history.n_ended)
        if self._steps.origin.is_log and self._steps.censored.any():  # It has no time limit.
            values = replace(values, _is_cut=False)
        values = values._with_notes(*notes)
        return values if interval.return_range else values._with_tail(heavy_rewards(self._steps))

    def _check_now(self) -> MarkovCheck:
        return check_markov(thinned(self._steps), self._estimator.gamma)

    def _drop_the_past(self) -> None:
        """Keep the later half of the longest stretch that shows no change.

        The stretch itself may still begin with too little of the past for the check to see.
        """
        steps, finding = self._steps, self._check._finding("drift")
        share = 1.0
        while has_code(self._check.notes, "drift") and share * len(steps) > 1:
            share /= 2
            self._steps = _latest(steps, share)
            self._check = self._check_now()
        self._steps = _latest(steps, share / 2)
        self._estimator = self._like(self._steps)
        text = (
            f"{finding[0].upper()}{finding[1:]}. So these are the values of the latest "
            f"{plural(len(self._steps), 'step')} alone."
        )
        self._notes.append(Note("drift", text, ()))

    def _like(self, steps: Steps, kind: Any = None) -> Estimator:
        """A new estimator of ``steps``. If no episode begins in them, it knows where others did."""
        settings = {name: self._given._settings[name] for name in ("gamma", "states", "max_states")}
        estimator: Estimator = (kind or type(self._given))(**settings)
        estimator._kernel.feed_run(steps)
        if not (history := estimator._kernel.history).starts:
            known = self._given._kernel.history
            history.starts, history.starts_vary = list(known.starts), known.starts_vary
        return estimator

    @cached_property
    def _unsound(self) -> frozenset[State]:
        """What is hidden may pass unseen through many states, and show only in a later one."""
        if self._check.passed and not has_code(self._notes, "policy_memory"):
            return frozenset(self._merging)
        return frozenset(self._estimator._kernel.rows)

    @cached_property
    def _merging(self) -> list[State]:
        """The states that a ``state_fn`` gave for several observations."""
        steps = self._steps
        if steps.observed is None:
            return []
        rows = np.unique(_pairs(steps.state, steps.observed[:, 0])) >> 32
        return [steps.state_names[row] for row in np.flatnonzero(np.bincount(rows) > 1).tolist()]

    @cached_property
    def _loops(self) -> Estimator:
        """A state's loops need no other state to be Markov, where a model needs all."""
        if isinstance(self._estimator, LoopEstimator):
            return self._estimator
        return self._like(self._steps, LoopEstimator)

    @cached_property
    def _finer(self) -> "Checked | None":
        """The same steps with each observation as a state of its own, if most of them repeat."""
        steps = self._steps
        if not self._merging or steps.observed is None:
            return None
        both = np.column_stack([steps.state, steps.next_state])
        pairs, rows = factorize(_pairs(both, steps.observed).ravel())
        if 2 * len(pairs) > len(steps):
            return None
        state, next_state = ((rows.reshape(-1, 2) + 1) * (both > 0)).T.astype(np.intc, order="C")
        fine = replace(
            steps,
            origin=Origin(policy_notes=steps.origin.policy_notes),
            state_names=[None, *range(1, len(pairs) + 1)],
            state=state,
            next_state=next_state,
            observed=None,
        )
        kind: Any = type(self._given)
        estimator = kind(self._given.gamma)
        estimator._kernel.feed_run(fine)
        return Checked(estimator, fine)

    def _around(self, unsound: frozenset[State], interval: Interval, names: Names) -> StateValues:
        estimator: Any = self._loops if unsound and len(self._steps) else self._estimator
        known = unsound if unsound or self._has_enough else None
        values: StateValues = estimator._estimate_around(known, interval, names)
        return values

    def _with_monte_carlo(
        self, values: StateValues, unsound: frozenset[State], interval: Interval
    ) -> StateValues:
        steps, gamma = self._steps, values.gamma
        possible = interval.return_range or values._reward_range.returns(gamma)
        visits = Visits.of(steps, gamma)
        rests = _rests(values, unsound, steps[visits.end], possible)
        if self._finer and len(self._finer._steps) == len(steps):
            fine = self._finer.values(interval, Names())
            rests = _rests(fine, fine._monte_carlo, self._finer._steps[visits.end], possible)
            if steps.begins.any() and not fine.start.half_width >= values.start.half_width:
                notes = [note for note in fine.notes if note.code == "beyond_time_limit"]
                values = _with_start(values, fine.start, fine.start_is_monte_carlo, notes)

        found = visits.estimates(rests, interval, possible)
        rows = {steps.state_names[row]: row for row in np.flatnonzero(found.count).tolist()}
        positions = np.array([rows.get(state, -1) for state in values._states], dtype=int)
        plain_means, usual = found.take(positions), values._estimates
        replaced = np.array([state in unsound for state in values._states], dtype=bool)
        replaced |= plain_means.width < _CLEARLY_NARROWER * usual.width
        stds = np.append(visits.stds(rests), np.nan)[positions]
        values = replace(
            values,
            notes=tuple(map(_mended, values.notes)),
            _estimates=usual.replaced(replaced, plain_means),
            _return_stds=np.where(replaced, stds, np.asarray(values._return_stds)),
            _monte_carlo=frozenset(values._states[i] for i in np.flatnonzero(replaced).tolist()),
        )
        if len(starts := values._start_states) == 1 and not steps.ended.any():
            # One return says little. A start state that shows nothing hidden stands for itself.
            own = values.get(starts[0], NO_ESTIMATE)
            suspect = starts[0] in self._check._suspects or starts[0] in self._merging
            if not suspect and own.half_width < np.fmin(values.start.half_width, np.inf):
                return _with_start(values, own, starts[0] in values._monte_carlo, [])
        return values

    def _explanations(self, names: Names) -> list[Note]:
        plain = "A * marks a Monte Carlo value: the mean return after a visit."
        if not self._check.passed:
            consequence = plain if self._mends else "Their values are blends."
            return [self._check._note(names, consequence, ())]
        if self._merging and self._mends:
            text = (
                f"The state_fn merges observations in {plural(len(self._merging), 'state')} "
                f"({names.some(self._merging)}), which may then not be Markov. {plain}"
            )
            return [Note("merged_states", text)]
        return []


def _with_start(
    values: StateValues, start: Estimate, is_monte_carlo: bool, notes: list[Note]
) -> StateValues:
    """With another start value, and its ``notes`` in place of those on the old one."""
    kept = [note for note in values.notes if note.code not in ON_THE_START]
    return replace(values, start=start, start_is_monte_carlo=is_monte_carlo, notes=(*kept, *notes))


def _mended(note: Note) -> Note:
    return Note(note.code, note, ()) if note.code in _HIDDEN_EVERYWHERE else note


def _rests(
    values: StateValues, unsound: frozenset[State], last: Steps, possible: tuple[float, float]
) -> Rests:
    """What follows each of some ``last`` steps of runs."""
    positions = [-1 if x in unsound else values._positions.get(x, -1) for x in last.state_names]
    ends = values._estimates.take(positions).take(last.next_state)
    bounded = ~np.isnan(ends.width)
    low, high = np.where(bounded, [ends.low, ends.high], np.reshape(possible, (2, 1)))
    return Rests(np.where(bounded, ends.value, np.nan), low, high)


def _pairs(rows: Array, fingerprints: Array) -> Array:
    return np.asarray(rows.astype(np.int64) << 32 | fingerprints)


def _latest(steps: Steps, share: float) -> Steps:
    """A run that has lost its beginning is not taken for an episode."""
    latest = steps[progress(steps) >= 1 - share]
    resumes = latest.starts_run & ~latest.begins
    return replace(latest, paused=latest.paused | np.append(resumes[1:], False))
