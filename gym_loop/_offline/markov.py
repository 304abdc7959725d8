"""Tests whether what follows a state depends on the past. docs/method.md has the reasoning.

Each test is a G-test of one event of a step against one context, with Bonferroni's correction.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import ROUNDING, Array
from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, plural
from gym_loop._estimators.segments import SegmentKernel
from gym_loop._intervals.plain import fields_as_json
from gym_loop._offline.changes import binomial_fit
from gym_loop._offline.diagnosis import Diagnosis
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import State, StateNames
from gym_loop._steps.steps import Steps

RISK = 0.01  # Of a false alarm.
RISK_IF_REPEATED = 0.001  # For a check that is made again each time that the steps have doubled.
_SUSPECT = 3.32  # A log likelihood ratio that one test in a hundred reaches by chance.
_TREND = 3.29  # Standard errors, which a trend reaches by chance once in a thousand runs.
_FEW_RANKS, _SHUFFLES = 20, 20_000
_LEAST_STEPS = 5
_LEAST_VISITS = 20  # For a state to have a value of its own in the test.
_GREATEST_GAMMA = 0.999  # At 1, a state may have no value to test with.
_ROWS_SHOWN = 10
_ENOUGH = 1_000_000
_SPELLS = 16  # In each quarter of the steps.
_BY_AGE = "depends on how long the episode has lasted"


@dataclass(frozen=True, repr=False)
class MarkovCheck(Printable):
    """Whether what follows each state is independent of the past. Passing proves nothing.

    Attributes:
        states: Those that fail, the clearest first.
        notes: For each of them, why.
        n_steps: The steps tested.
    """

    states: tuple[Any, ...]
    notes: tuple[Note, ...]
    n_steps: int
    # Once one state has failed, something is hidden. Then those that nearly do are suspects too.
    _suspects: frozenset[State] = frozenset()
    _is_drift: tuple[bool, ...] = ()  # For each of the states, whether it fails by drift.

    @property
    def passed(self) -> bool:
        """Whether no state fails. A Markov problem passes in 99% of runs or more."""
        return not self.states

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with lists for tuples."""
        return fields_as_json(self, passed=self.passed)

    @property
    def _any_drift(self) -> str:
        """The clearest finding of drift; empty if there is none."""
        finding = next(itertools.compress(self.notes, self._is_drift), "")
        return finding[:1].upper() + finding[1:]

    def _diagnosis(self, names: StateNames) -> Diagnosis:
        """The clearest failure says whether it is hidden state or drift."""
        if self.passed:
            return Diagnosis()
        finding = (
            f"The Markov check fails for {plural(len(self.states), 'state')} "
            f"({names.some(self.states)}): {self.notes[0]}"
        )
        suspects = tuple(sorted(self._suspects, key=repr))
        if self._is_drift[0]:
            return Diagnosis(drift=finding, suspects=suspects)
        return Diagnosis(hidden_state=finding, suspects=suspects)

    def _page(self) -> Page:
        verdict = "passed" if self.passed else f"failed for {plural(len(self.states), 'state')}"
        lines = [f"{note[0].upper()}{note[1:]}." for note in self.notes[:_ROWS_SHOWN]]
        if len(self.notes) > _ROWS_SHOWN:
            lines.append(f"And {len(self.notes) - _ROWS_SHOWN:,} more.")
        headline = f"Markov check {verdict}, on {plural(self.n_steps, 'step')}."
        return Page([headline], [[]], lines, [])


class _Context(NamedTuple):
    """Something of each step's past, which should make no difference to what follows.

    Attributes:
        vague: Whether it is given as the reason only if there is no other.
        spells: If it is the time, shorter periods.
    """

    of_step: Array
    finding: str
    vague: bool = False
    spells: Array | None = None


class _Outcome(NamedTuple):
    """Some yes-or-no events, whose probability should be the same for all steps of a group."""

    name: str
    group: Array
    counted: Array
    events: list[Array]


def check_markov(
    steps: Steps, gamma: float, by_action: bool = False, risk: float = RISK
) -> MarkovCheck:
    """Test each step's outcome against its contexts. ``by_action``: given the action too."""
    if len(steps) < 2 * _LEAST_STEPS:
        return MarkovCheck((), (), len(steps))
    outcomes = _outcomes(steps, min(gamma, _GREATEST_GAMMA), by_action)
    tests = []
    for context in _contexts(steps, outcomes[0].events[0]):
        for outcome in outcomes:
            events = [event & outcome.counted for event in outcome.events if event.any()]
            cell = _pair_ids(outcome.group, context.of_step) if events else None
            for event in events:
                ratios, examples = _likelihood_ratios(outcome.group, cell, outcome.counted, event)
                tests.append((ratios, examples, outcome, event, context))

    threshold = math.log(max(sum(len(ratios) for ratios, *_ in tests), 1) / risk)
    failures, suspects = [], set()
    for ratios, examples, outcome, event, context in tests:
        suspects.update(steps.state[examples[ratios > _SUSPECT]].tolist())
        failed = ratios > threshold
        ratios, examples = ratios[failed], examples[failed]
        drifts = np.zeros(len(ratios), dtype=bool)
        if context.spells is not None and len(ratios):
            scatter = _scatter(outcome, event, context.spells)
            drifts = ratios > threshold * scatter[outcome.group[examples]]
        for ratio, row, drift in zip(ratios, steps.state[examples], drifts, strict=True):
            vague, finding = context.vague, context.finding
            if context.spells is not None and not drift:
                vague, finding = True, "comes in spells"
            failures.append((vague, -ratio, row, outcome.name, finding, bool(drift)))
    if rows := _paid_by_age(steps, outcomes[-1]):
        failures.append((False, -threshold, rows[0], outcomes[-1].name, _BY_AGE, False))
        suspects.update(rows)
    notes: dict[State, Note] = {}
    is_drift = []
    for _, _, row, name, finding, drift in sorted(failures):
        if (state := steps.state_names[row]) not in notes:
            code = "drift" if drift else "not_markov"
            notes[state] = Note(code, f"{name} state {steps.origin.names(state)} {finding}")
            is_drift.append(drift)
    named = frozenset(steps.state_names[row] for row in suspects if notes)
    states = tuple(map(unpack, notes))
    return MarkovCheck(states, tuple(notes.values()), len(steps), named, tuple(is_drift))


def thinned(steps: Steps) -> Steps:
    """The steps for an automatic check: of a very long run, four evenly spread chunks."""
    if len(steps) <= _ENOUGH:
        return steps
    firsts = np.linspace(0, len(steps) - _ENOUGH // 4, 4).astype(int)
    return steps[(firsts[:, None] + np.arange(_ENOUGH // 4)).ravel()]


def _outcomes(steps: Steps, gamma: float, by_action: bool) -> list[_Outcome]:
    """The events to test: the TD error's sign and size, a termination, and a reward above the
    usual.

    The first event of the first outcome is a TD error above 0.
    """
    goes_on, censored, every = ~steps.terminated, steps.censored, np.ones(len(steps), dtype=bool)
    group = _pair_ids(steps.state, steps.action) if by_action else factorize(steps.state)[1]
    target = steps.reward + gamma * goes_on * _values(steps, gamma)[steps.next_state]
    # Where a log is censored, only what terminates is known in full. So the other events are then
    # tested on steps that go on, lest the place of the censoring pass for a context.
    known = goes_on & ~censored if censored.any() else every
    td_error = (target - _group_means(group, target, known)) * known
    rounding = ROUNDING * np.abs(steps.reward)
    td_error[np.abs(td_error) <= rounding] = 0
    large = np.square(td_error) > 4 * _group_means(group, np.square(td_error), known)
    transition = _pair_ids(group, (steps.next_state + 1) * goes_on)
    usual = _group_means(transition, steps.reward, known | steps.terminated)
    generous = steps.reward > usual + rounding
    return [
        _Outcome("what follows", group, known, [td_error > 0, large]),
        _Outcome("what follows", group, every, [steps.terminated]),
        _Outcome("the reward for leaving", transition, ~censored, [generous]),
    ]


def _values(steps: Steps, gamma: float) -> Array:
    """The model-based value of each row. Any fixed function would do; this one matters most.

    A rare state's own value is no fixed function. It is the future of the very step under test, and
    so tells how near the time limit was. All rare states therefore share one value.
    """
    n = len(steps.state_names)
    arrivals = np.append(steps.state[steps.starts_fragment], steps.next_state[~steps.terminated])
    merged = np.arange(n, dtype=np.intc)
    merged[1:][np.bincount(arrivals, minlength=n)[1:] < _LEAST_VISITS] = n
    rows = list(range(n + 1))
    mdp = SegmentKernel(gamma, len(rows), loops=False)
    state, next_state = merged[steps.state], merged[steps.next_state]
    mdp.feed([0], replace(steps, state_names=rows, state=state, next_state=next_state))
    values: Array = np.nan_to_num([mdp.read(row)[0] for row in rows])[merged]
    return values


def _contexts(steps: Steps, went_well: Array) -> Iterator[_Context]:
    """The parts of the past to test against: the state before, the episode's age, the last visit's
    outcome, the sub-environment, and the time.
    """
    starts_fragment, age, time = steps.starts_fragment, steps.age, np.arange(len(steps))
    previous = np.where(starts_fragment, 0, np.roll(steps.state, 1))
    arrival = np.maximum.accumulate(time * (previous != steps.state))
    yield _Context(previous[arrival], "depends on the state before it")

    yield _Context(np.frexp(age * _has_age(steps))[1], _BY_AGE)

    # NumPy sorts small integers by radix, in linear time.
    order = np.argsort(
        steps.state.astype(np.min_scalar_type(len(steps.state_names))), kind="stable"
    )
    earlier, later = order[:-1], order[1:]
    again = (steps.state[earlier] == steps.state[later]) & (earlier >= (time - age)[later])
    last_time = np.zeros(len(steps), dtype=np.intp)
    last_time[later] = np.where(again, 1 + went_well[earlier], 0)
    yield _Context(last_time, "depends on the outcome of its last visit in the episode", vague=True)

    if steps.paused.any():
        stream = np.cumsum(steps.paused) - steps.paused
        yield _Context(stream, "differs from one sub-environment to another", vague=True)

    yield _quarters(steps)


def _has_age(steps: Steps) -> Array:
    """Whether each step's run began at a reset. In any other, the age is only the time."""
    return np.asarray(steps.begins[np.arange(len(steps)) - steps.age])


def progress(steps: Steps) -> Array:
    """The share of the steps that came before each: by a log's times, or else in its stream."""
    if steps.time is None:
        return np.concatenate([np.arange(len(stream)) / len(stream) for stream in steps.streams()])
    counts = np.bincount(steps.time)
    middles = np.cumsum(counts) - (counts + 1) // 2
    return np.asarray(middles[steps.time] / len(steps))


def _quarters(steps: Steps) -> _Context:
    """Which quarter of the steps, in the order of time, each belongs to."""
    spell = (4 * _SPELLS * progress(steps)).astype(int)
    if steps.time is not None:
        beginnings = steps.time[steps.begins]
        if len(beginnings) > 1 and beginnings.min() == beginnings.max():  # The time is only an age.
            return _Context(spell // _SPELLS, _BY_AGE, vague=True)
    when = "the run" if steps.time is None else "time"
    finding = f"changes over {when}, as it does when the policy or the environment changes"
    return _Context(spell // _SPELLS, finding, spells=spell)


def _scatter(outcome: _Outcome, event: Array, spells: Array) -> Array:
    """By group, how many times more the event varies from a spell to the next than by chance.

    Hidden state makes it come in spells, which would pass for a change.
    """
    fits = []
    for period in (spells, spells // 2):
        cell, counted = _pair_ids(outcome.group, period), outcome.counted
        owner = np.zeros(cell.max() + 1, dtype=np.intp)
        owner[cell] = outcome.group
        n, k = np.bincount(cell, counted), np.bincount(cell, event)
        fits.append((np.bincount(owner, binomial_fit(k, n)), np.bincount(owner, n > 0)))
    (finer, n_spells), (coarser, n_pairs) = fits
    return np.asarray((2 * (finer - coarser) / (n_spells - n_pairs).clip(1)).clip(1))


def _paid_by_age(steps: Steps, rewards: _Outcome) -> list[int]:
    """The rows whose rewards rise or fall with the episode's age, the clearest first.

    This is one rank test over all transitions, so about eight of MiniGrid's rewards are enough.
    """
    usual = _group_means(rewards.group, steps.reward, rewards.counted)
    varies = np.bincount(rewards.group, ~np.isclose(steps.reward, usual) & rewards.counted) > 0
    if not (tested := varies[rewards.group] & rewards.counted & _has_age(steps)).any():
        return []
    group, ranks = factorize(rewards.group[tested])[1], []
    for numbers in (steps.reward[tested], steps.age[tested]):
        _, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        rank = (np.cumsum(counts) - counts / 2)[which]
        ranks.append(rank - _group_means(group, rank, np.ones(len(rank))))
    if not _go_together(group, *ranks):
        return []
    by_row = np.bincount(steps.state[tested], ranks[0] * ranks[1])
    shares = by_row / by_row.sum()
    return [row for row in np.argsort(-shares).tolist() if shares[row] > 0]


def _go_together(group: Array, one: Array, other: Array) -> bool:
    """Whether two ranks, each less its group's mean, agree more than in one shuffle of 1,000."""
    agreement = abs(one @ other)
    if len(group) > _FEW_RANKS:  # With fewer, even a perfect order is not many standard errors.
        squares = np.bincount(group, one**2) * np.bincount(group, other**2)
        variance = np.sum(squares / (np.bincount(group) - 1).clip(1))
        return bool(agreement**2 > _TREND**2 * variance)
    shuffles = np.argsort(group + np.random.default_rng(0).random((_SHUFFLES, len(group))))
    by_chance = np.abs(other[shuffles] @ one[np.argsort(group)])
    return bool(np.mean(by_chance > agreement - 1e-9) < 0.001)


def _pair_ids(one: Array, other: Array) -> Array:
    """A small number for each distinct pair."""
    return factorize(one.astype(np.int64) * (int(other.max()) + 1) + other)[1]


def _group_means(group: Array, numbers: Array, counted: Array) -> Array:
    means: Array = np.bincount(group, numbers * counted) / np.bincount(group, counted).clip(1)
    return means[group]


def _likelihood_ratios(
    group: Array, cell: Any, counted: Array, event: Array
) -> tuple[Array, Array]:
    """The log likelihood ratio of each cell against the rest of its group, and a step in that cell.

    Only cells where the two could differ are tested.
    """
    example = np.empty(cell.max() + 1, dtype=np.intp)
    example[cell] = np.arange(len(cell))
    n, k = (np.bincount(cell[mask], minlength=len(example)) for mask in (counted, event))
    owner = group[example]
    all_n, all_k = np.bincount(owner, n)[owner], np.bincount(owner, k)[owner]
    tested = (n >= _LEAST_STEPS) & (n < all_n) & (all_k > 0) & (all_k < all_n)
    n, k, all_n, all_k = n[tested], k[tested], all_n[tested], all_k[tested]
    return binomial_fit(k, n) + binomial_fit(all_k - k, all_n - n) - binomial_fit(
        all_k, all_n
    ), example[tested]
