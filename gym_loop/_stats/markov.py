"""Tests whether what follows a state depends on the past. docs/method.md has the reasoning."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import xlogy

from gym_loop._checks import Array
from gym_loop._core.arrays import rank
from gym_loop._core.packed import plain
from gym_loop._core.segments import SegmentKernel
from gym_loop._core.states import Names, State, to_state
from gym_loop._core.steps import Steps
from gym_loop._estimators.base import Estimator, feed, kernel_of
from gym_loop._estimators.segment import ModelBasedEstimator
from gym_loop._results import StateValues, as_json, with_notes
from gym_loop._stats.values import SMALL_SHARE, start_weight_on
from gym_loop._text import Page, Printable, plural, some

_FALSE_ALARMS = 0.01
_LEAST_STEPS = 5
_GREATEST_GAMMA = 0.999  # At 1, a state may have no value to test with.
_ROWS_SHOWN = 10
_ENOUGH = 1_000_000
_CHANGED = "changes over the run, as it does when the policy changes"
_CONTEXTS = (
    "depends on the state before it",
    "depends on how long the episode has lasted",
    "depends on what followed it last time in the episode",
    _CHANGED,
)
_VAGUEST = 2  # This reason is given only if there is no other.


@dataclass(frozen=True, repr=False)
class MarkovCheck(Printable):
    """Whether what follows each state is independent of the past. Passing proves nothing.

    Attributes:
        states: Those that fail, the clearest first.
        notes: For each of them, why.
        n_steps: The steps tested.
    """

    states: tuple[Any, ...]
    notes: tuple[str, ...]
    n_steps: int

    @property
    def passed(self) -> bool:
        """Whether no state fails. A Markov problem passes in 99% of runs or more."""
        return not self.states

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with lists for tuples."""
        return {
            "passed": self.passed,
            "states": list(map(as_json, self.states)),
            "notes": list(self.notes),
            "n_steps": self.n_steps,
        }

    def _page(self) -> Page:
        verdict = "passed" if self.passed else f"failed for {plural(len(self.states), 'state')}"
        lines = [f"{note[0].upper()}{note[1:]}." for note in self.notes[:_ROWS_SHOWN]]
        lines += [f"And {len(self.notes) - len(lines):,} more."] * (len(self.notes) > len(lines))
        return Page(
            [f"Markov check {verdict}, on {plural(self.n_steps, 'step')}."], [[]], lines, []
        )


def check_markov(steps: Steps, gamma: float, name: Names, by_action: bool = False) -> MarkovCheck:
    """Test some events of each step against some contexts. ``by_action``: given the action too."""
    found = [(np.zeros(0), np.zeros(0, int), 0, "")]
    if len(steps) >= 2 * _LEAST_STEPS:
        found += _tables(steps, min(gamma, _GREATEST_GAMMA), by_action)
    threshold = math.log(max(sum(len(ratios) for ratios, *_ in found), 1) / _FALSE_ALARMS)
    failures = [
        (context == _VAGUEST, -ratio, row, f"{what} state {{}} {_CONTEXTS[context]}")
        for ratios, rows, context, what in found
        for ratio, row in zip(
            *(x[ratios > threshold].tolist() for x in (ratios, rows)), strict=True
        )
    ]
    reasons: dict[State, str] = {}
    for *_, row, reason in sorted(failures):
        reasons.setdefault(steps.states[row], reason)
    notes = tuple(reason.format(name(state)) for state, reason in reasons.items())
    return MarkovCheck(tuple(map(plain, reasons)), notes, len(steps))


def _tables(steps: Steps, gamma: float, by_action: bool) -> Iterator[tuple[Array, Array, int, str]]:
    """Log likelihood ratios and their states' rows, with the context and the event they test."""
    going_on = ~steps.terminated
    group = _pairs(steps.here, steps.taken * by_action)
    outcome = steps.rewards + gamma * going_on * _values(steps, gamma)[steps.there]
    # Where a log stops without a next state, only what terminates is known in full. So the other
    # events are then tested on steps that go on, lest the place of the stops pass for a context.
    stops = going_on & (steps.there == 0)
    known = going_on & ~stops if stops.any() else np.ones(len(steps), dtype=bool)
    surprise = (outcome - _means(group, outcome, known)) * known
    large = np.square(surprise) > 4 * _means(group, np.square(surprise), known)
    move = _pairs(group, (steps.there + 1) * going_on)
    generous = steps.rewards > _means(move, steps.rewards, known | steps.terminated)

    tests = [
        ("what follows", group, known, [surprise > 0, large]),
        ("what follows", group, known | True, [steps.terminated]),
        ("the reward for leaving", move, ~stops, [generous]),
    ]
    for number, context in enumerate(_contexts(steps, surprise > 0)):
        cells: dict[int, Array] = {}
        for what, groups, counted, events in tests:
            for event in (event & counted for event in events if event.any()):
                if id(groups) not in cells:
                    cells[id(groups)] = _pairs(groups, context)
                ratios, examples = _likelihood_ratios(groups, cells[id(groups)], counted, event)
                yield ratios, steps.here[examples], number, what


def _values(steps: Steps, gamma: float) -> Array:
    """The model's value of each row. Any function would do; this one matters most."""
    model = ModelBasedEstimator(gamma, max_states=len(steps.states))
    by_row = replace(steps, states=list(range(len(steps.states))))
    feed(model, 0, by_row)
    return np.nan_to_num([model.value(row) for row in by_row.states])


def _contexts(steps: Steps, event: Array) -> Iterator[Array]:
    firsts, time = steps.firsts, np.arange(len(steps))
    arrivals = firsts | (steps.here != np.roll(steps.here, 1))
    before = np.where(firsts, 0, np.roll(steps.here, 1))
    yield before[np.maximum.accumulate(time * arrivals)]

    began = np.maximum.accumulate(time * firsts)
    yield np.frexp(time - began)[1]

    # NumPy sorts small integers by radix, in linear time.
    order = np.argsort(steps.here.astype(np.min_scalar_type(len(steps.states))), kind="stable")
    earlier, later = order[:-1], order[1:]
    again = (steps.here[earlier] == steps.here[later]) & (earlier >= began[later])
    last_time = np.zeros(len(steps), dtype=np.intp)
    last_time[later] = again * (1 + event[earlier])
    yield last_time

    yield np.concatenate([4 * np.arange(len(own)) // len(own) for own in steps.streams()])


def _pairs(one: Array, other: Array) -> Array:
    """A small number for each distinct pair."""
    return rank(one.astype(np.int64) * (int(other.max()) + 1) + other)[1]


def _means(group: Array, figures: Array, counted: Array) -> Array:
    means: Array = np.bincount(group, figures * counted) / np.bincount(group, counted).clip(1)
    return means[group]


def _likelihood_ratios(
    group: Array, cell: Array, counted: Array, event: Array
) -> tuple[Array, Array]:
    """Of each cell against the rest of its group, where both could differ; and a step in it."""
    example = np.empty(cell.max() + 1, dtype=np.intp)
    example[cell] = np.arange(len(cell))
    n, k = (np.bincount(cell[mask], minlength=len(example)) for mask in (counted, event))
    owner = group[example]
    all_n, all_k = np.bincount(owner, n)[owner], np.bincount(owner, k)[owner]
    tested = (n >= _LEAST_STEPS) & (n < all_n) & (all_k > 0) & (all_k < all_n)
    n, k, all_n, all_k = n[tested], k[tested], all_n[tested], all_k[tested]
    return _fit(k, n) + _fit(all_k - k, all_n - n) - _fit(all_k, all_n), example[tested]


def _fit(k: Array, n: Array) -> Array:
    """The greatest log likelihood of k events in n steps."""
    fit: Array = xlogy(k, k / n) + xlogy(n - k, 1 - k / n)
    return fit


def thinned(steps: Steps) -> Steps:
    """For a check that nobody asked for: of a very long run, four stretches from first to last."""
    if len(steps) <= _ENOUGH:
        return steps
    firsts = np.linspace(0, len(steps) - _ENOUGH // 4, 4).astype(int)
    return steps[(firsts[:, None] + np.arange(_ENOUGH // 4)).ravel()]


def markov_note(check: MarkovCheck, name: Names) -> str:
    return (
        f"The Markov check fails for {plural(len(check.states), 'state')} "
        f"({some(check.states, name)}): {check.notes[0]}."
    )


def checked(values: StateValues, estimator: Estimator, steps: Steps, name: Names) -> StateValues:
    """``values``, with a note if ``steps`` fail the check."""
    check, kernel = check_markov(thinned(steps), values.gamma, name), kernel_of(estimator)
    if check.passed:
        return values
    share = 1.0
    if isinstance(kernel, SegmentKernel) and not any(x.endswith(_CHANGED) for x in check.notes):
        share = start_weight_on(kernel, list(map(to_state, check.states)))
    note = f"{markov_note(check, name)} Their values are blends, with intervals that may miss."
    if share > SMALL_SHARE:
        note += f" {min(share, 1):.0%} of the start value rests on them: read the episode averages,"
    else:
        note += " The start value does not rest on them. For the others,"
    note += f" {'or ' * (share > SMALL_SHARE)}add what is missing to the state."
    return with_notes(
        values,
        [note],
        doubts=[note] * (share > SMALL_SHARE),
        suspects=tuple(map(to_state, check.states)),
    )
