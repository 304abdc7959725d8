"""Diagnoses an estimator's steps, and gives the values that `choose` calls for."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._base.notes import STATE_VALUES, VALUES, Note
from gym_loop._base.text import plural
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import LoopEstimator, SegmentEstimator
from gym_loop._estimators.values import Solution
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.means import mean_over_starts
from gym_loop._intervals.results import NO_ESTIMATE, StateValues
from gym_loop._intervals.tails import heavy_rewards, heavy_tail
from gym_loop._offline.diagnosis import Diagnosis, Method, choose, memory_note
from gym_loop._offline.jackknife import debiased
from gym_loop._offline.markov import MarkovCheck, check_markov, progress, thinned
from gym_loop._offline.monte_carlo import Continuations, MonteCarlo, WholeEpisodes
from gym_loop._offline.survival import extrapolation_notes
from gym_loop._recording.envs import STATE_FN_ADVICE
from gym_loop._steps.states import State, StateNames
from gym_loop._steps.steps import Facts, Origin, Steps

_CLEARLY_NARROWER = 0.8
_STEPS_TO_TELL = 100  # Fewer kept steps, of more that were taken, may show no merged state.


class DiagnosedEstimator:
    """An estimator and its latest steps, diagnosed once and read with any interval.

    Args:
        estimator: It may have seen more than the ``steps``.
        steps: Those that were kept, if any were. Their origin tells what is known of them all.
        check: A Markov check that has been made already. No steps are then dropped for drift.
        episodes: The whole episodes of the run, where `evaluate` has counted them.
        drawn_starts: The states of some further resets, where no episode has ended.

    Attributes:
        diagnosis: The findings on the steps that the values rest on.
        choice: The estimator that it calls for.
    """

    def __init__(
        self,
        estimator: Estimator,
        steps: Steps,
        check: MarkovCheck | None = None,
        episodes: WholeEpisodes | None = None,
        drawn_starts: tuple[State, ...] = (),
    ) -> None:
        self._drawn_starts = drawn_starts
        self._given = self._estimator = estimator
        self._steps, self._episodes, self._dropped_for = steps, episodes, ""
        self._has_enough = len(steps) >= max(min(estimator.n_steps, _STEPS_TO_TELL), 1)
        if (window := estimator._settings.get("window")) and window < len(steps):
            self._steps = _latest(steps, window / len(steps))
        has_intervals = isinstance(estimator, SegmentEstimator)
        self.diagnosis = self._diagnose(check or self._check_now())
        may_drop_steps = check is None and not steps.origin.is_valued_whole
        self.choice = choose(self.diagnosis, has_intervals, may_drop_steps)
        if self.choice.states is Method.LATEST_STEPS:
            self._dropped_for = self.diagnosis.drift
            self.diagnosis = self._diagnose(self._drop_the_past())
            self.choice = choose(self.diagnosis, has_intervals, may_drop_steps=False)

    def values(self, interval: Interval, names: StateNames) -> StateValues:
        """The values by the method that was chosen, with the notes on the diagnosis."""
        method, origin = self.choice.states, self._steps.origin
        if method is Method.NONE:
            values = self._without_states(interval, names)
        elif method is Method.AS_ASKED:
            values = self._as_asked(interval, names)
        elif method is Method.MONTE_CARLO_WHERE_MERGED:
            values = self._with_monte_carlo(frozenset(self.diagnosis.merged), interval, names)
        else:
            values = self._with_monte_carlo(frozenset(self._loops._kernel.rows), interval, names)
        if self.choice.start_from_episodes:
            assert self._episodes is not None
            values = self._episodes.as_start_of(values, interval)
        elif len({*self._drawn_starts, *values._start_states}) > 1 and self._drawn_starts:
            values = _over_starts(values, self._drawn_starts, interval, names)
        if origin.is_log and self._steps.censored.any():  # Where it stops is no time limit.
            values = replace(values, _is_truncated=False)
            values = values._with_notes(*extrapolation_notes(self._steps, values))
        if not interval.return_range:
            values = values._with_tail(self.diagnosis.tail)
        return replace(values, _facts=origin.facts)._with_notes(*self._notes(names))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_solution"}

    # The diagnosis.

    def _check_now(self) -> MarkovCheck:
        return check_markov(thinned(self._steps), self._estimator.gamma)

    def _diagnose(self, check: MarkovCheck) -> Diagnosis:
        """Gather all findings on the steps: the Markov check's, merged states and heavy tails."""
        steps = self._steps
        found = check._diagnosis(steps.origin.names)
        self._merged = _merged_states(steps)
        found = replace(
            found,
            facts=steps.origin.facts,
            has_steps=len(steps) > 0,
            drift=found.drift or check._any_drift,
            merged=self._merged,
        )
        if not isinstance(self._estimator, SegmentEstimator) and found.has_steps:
            return found
        if not found.has_steps:
            returns = np.zeros(0) if self._episodes is None else self._episodes.returns
            return replace(found, tail=heavy_tail("return", returns))
        if not found.no_state_is_markov:
            found = replace(found, start_disagrees=self._solution.disagreement())
        return replace(found, tail=heavy_rewards(steps))

    def _drop_the_past(self) -> MarkovCheck:
        """Keep the later half of the longest stretch that shows no drift. Returns its check.

        The stretch itself may still begin with too little of the past for the check to see.
        """
        steps, share = self._steps, 1.0
        while True:
            share /= 2
            self._steps = _latest(steps, share)
            check = self._check_now()
            if not check._any_drift or share * len(steps) <= 1:
                break
        self._steps = _latest(steps, share / 2)
        self._estimator = self._like(self._steps)
        return check

    # The estimates.

    @cached_property
    def _solution(self) -> Solution:
        """The solution that the diagnosis needs, and that the values mostly come from too."""
        estimator: Any = self._loops if self._merged else self._estimator
        solution: Solution = estimator._solve()
        return solution

    @cached_property
    def _loops(self) -> Any:
        """A loop estimator of the steps.

        Unlike a model, a state's loops need no other state to be Markov.
        """
        if isinstance(self._estimator, LoopEstimator):
            return self._estimator
        return self._like(self._steps, LoopEstimator)

    def _like(self, steps: Steps, kind: Any = None) -> Estimator:
        """A new estimator of ``steps``. If no episode begins in them, it knows where others did."""
        settings = {name: self._given._settings[name] for name in ("gamma", "states", "max_states")}
        estimator: Estimator = (kind or type(self._given))(**settings)
        estimator._kernel.feed_trajectory(steps)
        if not (history := estimator._kernel.history).starts:
            known = self._given._kernel.history
            history.starts, history.starts_vary = list(known.starts), known.starts_vary
        return estimator

    def _without_states(self, interval: Interval, names: StateNames) -> StateValues:
        """A result with no per-state values, to which whole episodes give a start value."""
        assert self._episodes is not None
        facts = self.diagnosis.facts
        if facts.why_no_states or facts.ends_are_unclear:
            return self._episodes.empty_values(interval)
        return self._given._estimate(interval, names)._without_states()

    def _as_asked(self, interval: Interval, names: StateNames) -> StateValues:
        """The values of the user's own estimator, less the bias of a censored log."""
        estimator, steps = self._estimator, self._steps
        if not (isinstance(estimator, SegmentEstimator) and self._has_enough):
            return self._counting_all(estimator._estimate(interval, names))
        values = estimator._values_of(self._solution, (), interval, names)
        if len(steps) == estimator.n_steps and not estimator._settings.get("smoothing"):
            values = debiased(values, steps, lambda some: self._like(some).estimate())
        return self._counting_all(values)

    def _with_monte_carlo(
        self, non_markov: frozenset[State], interval: Interval, names: StateNames
    ) -> StateValues:
        """The loops' values, with Monte Carlo ones for ``non_markov`` and wherever narrower.

        A truncation at a non-Markov state bootstraps from the observation, if a ``state_fn`` has
        merged observations that repeat. Else the intervals span all that could follow it.
        """
        steps, loops = self._steps, self._loops
        solution = self._solution if self._merged or loops is self._estimator else loops._solve()
        values: StateValues = loops._values_of(solution, non_markov, interval, names)
        possible = interval.return_range or values._reward_range.returns(values.gamma)
        visits, ends = MonteCarlo.of_visits(steps, values.gamma)
        continuations = _continuations(values, non_markov, steps[ends], possible)
        if self._finer and len(self._finer._steps) == len(steps):
            fine = self._finer.values(interval, StateNames())
            continuations = _continuations(
                fine, fine._monte_carlo, self._finer._steps[ends], possible
            )
            if steps.begins.any() and not fine.start.half_width >= values.start.half_width:
                values = values._with_start(
                    fine.start, fine.start_is_monte_carlo, fine._beyond_truncations
                )

        found, stds = visits.estimates(continuations, interval, possible)
        rows = {steps.state_names[row]: row for row in np.flatnonzero(found.count).tolist()}
        positions = np.array([rows.get(state, -1) for state in values._states], dtype=int)
        plain_means, usual = found.take(positions), values._estimates
        replaced = np.array([state in non_markov for state in values._states], dtype=bool)
        replaced |= plain_means.width < _CLEARLY_NARROWER * usual.width
        stds = np.append(stds, np.nan)[positions]
        values = replace(
            values,
            _estimates=usual.replaced(replaced, plain_means),
            _return_stds=np.where(replaced, stds, np.asarray(values._return_stds)),
            _monte_carlo=frozenset(values._states[i] for i in np.flatnonzero(replaced).tolist()),
        )
        if len(starts := values._start_states) == 1 and not steps.ended.any():
            # One return says little. A start state that shows nothing hidden stands for itself.
            of_start = values.get(starts[0], NO_ESTIMATE)
            is_suspect = starts[0] in (*self.diagnosis.suspects, *self.diagnosis.merged)
            if not is_suspect and of_start.half_width < np.fmin(values.start.half_width, np.inf):
                values = values._with_start(of_start, starts[0] in values._monte_carlo, None)
        return self._counting_all(values)

    def _counting_all(self, values: StateValues) -> StateValues:
        """The values with the counts of all steps and episodes, also of those that were dropped."""
        given = self._given
        return replace(values, n_steps=given.n_steps, n_episodes=given._kernel.history.n_ended)

    @cached_property
    def _finer(self) -> "DiagnosedEstimator | None":
        """The same steps with each observation as a state of its own, if most of them repeat."""
        steps = self._steps
        if not self.diagnosis.merged or steps.observed is None:
            return None
        both = np.column_stack([steps.state, steps.next_state])
        pairs, rows = factorize(_pairs(both, steps.observed).ravel())
        if 2 * len(pairs) > len(steps):
            return None
        state, next_state = ((rows.reshape(-1, 2) + 1) * (both > 0)).T.astype(np.intc, order="C")
        facts = Facts(has_memory=steps.origin.facts.has_memory)
        fine = replace(
            steps,
            origin=Origin(facts=facts, is_valued_whole=steps.origin.is_valued_whole),
            state_names=[None, *range(1, len(pairs) + 1)],
            state=state,
            next_state=next_state,
            observed=None,
        )
        kind: Any = type(self._given)
        estimator = kind(self._given.gamma)
        estimator._kernel.feed_trajectory(fine)
        return DiagnosedEstimator(estimator, fine)

    # The notes.

    def _notes(self, names: StateNames) -> list[Note]:
        """A note for each finding of the diagnosis, which says what was done about it."""
        found, origin, method = self.diagnosis, self._steps.origin, self.choice.states
        notes = [*origin.notes_at(self._given.gamma), *origin.policy_notes]
        if found.facts.why_no_states:
            text = (
                f"There are no per-state values, because {found.facts.why_no_states}. For those, "
                f"{STATE_FN_ADVICE}."
            )
            notes.append(Note("no_states", text))
        if found.facts.has_memory:
            doubts = {Method.NONE: (STATE_VALUES,), Method.AS_ASKED: VALUES}.get(method, ())
            notes.append(memory_note(doubts))
        if self._dropped_for:
            n_kept = plural(len(self._steps), "step")
            text = (
                f"{self._dropped_for}. So the earlier steps were left out, and these are the "
                f"values of the latest {n_kept}. To follow a changing policy in info too, give "
                "the wrapper a window."
            )
            notes.append(Note("drift", text, ()))
        marked = (
            "A hidden state may affect any state, so all were given Monte Carlo values, marked *: "
            "the mean return after a visit. Their intervals are valid, but may be wide. To narrow "
            "them, add what is missing to the observation."
        )
        consequence = (
            "Each value is therefore a blend over what its state hides."
            if method is Method.AS_ASKED
            else marked
        )
        if found.hidden_state:
            notes.append(Note("not_markov", f"{found.hidden_state}. {consequence}", ()))
        if found.drift:
            text = (
                f"{found.drift}. The values are means over all steps, and not those at the end. "
                "For the values of late, pass only the later episodes."
            )
            notes.append(Note("drift", text if found.hidden_state else f"{text} {consequence}", ()))
        if found.start_disagrees:
            notes.append(Note("start_disagrees", f"{found.start_disagrees}. {marked}", ()))
        if (
            found.merged
            and method is not Method.AS_ASKED
            and not (found.hidden_state or found.drift)
        ):
            text = (
                f"The state_fn merges observations in {plural(len(found.merged), 'state')} "
                f"({names.some(found.merged)}), which may then not be Markov. Those, and any whose "
                "interval is narrower that way, were given Monte Carlo values, marked *: the mean "
                "return after a visit. The intervals are valid, and there is nothing to do."
            )
            notes.append(Note("merged_states", text))
        return notes


def _over_starts(
    values: StateValues, starts: tuple[State, ...], interval: Interval, names: StateNames
) -> StateValues:
    """The values, with the mean over a sample of start states as their start value."""
    of_starts = values._estimates.take([values._positions.get(state, -1) for state in starts])
    values = replace(values, _start_states=starts, _names=names.frozen([*values._states, *starts]))
    if missing := [x for x, value in zip(starts, of_starts.value, strict=True) if np.isnan(value)]:
        text = (
            "No episode ended, and further resets also began in states that have no value "
            f"({names.some(list(dict.fromkeys(missing)))}). So the start value is NaN, while the "
            "states' values hold. Add a time limit, so that the run goes through all starts."
        )
        why = Note("no_start_value", text)
        return values._with_start(NO_ESTIMATE, False, None)._without_start(why)
    possible = interval.return_range or values._reward_range.returns(values.gamma)
    span = float(np.nanmax(values._estimates.value) - np.nanmin(values._estimates.value))
    start = mean_over_starts(of_starts, interval.confidence, span, possible)
    text = (
        f"No episode ended, so the start value is the mean over the states of {len(starts)} "
        "further resets. Its interval allows for that sample. A time limit would narrow it."
    )
    count = sum(values[state].count for state in set(starts))
    is_monte_carlo = not values._monte_carlo.isdisjoint(starts)
    return values._with_start(
        replace(start, count=count), is_monte_carlo, None, Note("few_starts", text)
    )


def _merged_states(steps: Steps) -> tuple[State, ...]:
    """The states that a ``state_fn`` gave for several observations."""
    if steps.observed is None:
        return ()
    rows = np.unique(_pairs(steps.state, steps.observed[:, 0])) >> 32
    return tuple(steps.state_names[row] for row in np.flatnonzero(np.bincount(rows) > 1).tolist())


def _continuations(
    values: StateValues, non_markov: frozenset[State], last: Steps, possible: tuple[float, float]
) -> Continuations:
    """What follows each of the ``last`` steps of some fragments: a Markov state's value, or else
    anything in the ``possible`` range.
    """
    positions = [-1 if x in non_markov else values._positions.get(x, -1) for x in last.state_names]
    ends = values._estimates.take(positions).take(last.next_state)
    bounded = ~np.isnan(ends.width)
    low, high = np.where(bounded, [ends.low, ends.high], np.reshape(possible, (2, 1)))
    return Continuations(np.where(bounded, ends.value, np.nan), low, high)


def _pairs(rows: Array, fingerprints: Array) -> Array:
    """One integer for each pair of a state's row and an observation's fingerprint."""
    return np.asarray(rows.astype(np.int64) << 32 | fingerprints)


def _latest(steps: Steps, share: float) -> Steps:
    """The latest steps. A fragment that has lost its beginning is not taken for an episode."""
    latest = steps[progress(steps) >= 1 - share]
    resumes = latest.starts_fragment & ~latest.begins
    return replace(latest, paused=latest.paused | np.append(resumes[1:], False))
