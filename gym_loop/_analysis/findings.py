"""Reads a policy's model as tables with intervals, mistakes and notes."""

import math
from typing import Any

import numpy as np

from gym_loop._analysis.errors import Errors, errors_of
from gym_loop._analysis.pairs import PolicyModel
from gym_loop._checks import Array
from gym_loop._core.intervals import Interval, Reach, normal_half_width, z_score
from gym_loop._core.names import Names
from gym_loop._core.notes import short_run
from gym_loop._core.results import Details, StateValues, row_estimate
from gym_loop._core.states import START, to_state
from gym_loop._core.sums import Seen
from gym_loop._core.traps import find_traps
from gym_loop._text import plural, some

_OFTEN = 0.9  # The share of the policy's time that the states it visits often make up.


class Findings:
    """The tables of a solved model, whose columns are those of an `Estimate`."""

    def __init__(self, model: PolicyModel, gamma: float, confidence: float) -> None:
        self._model, self._gamma, self._confidence = model, gamma, confidence
        equations, steps, z = model.equations, model.pairs.steps, z_score(confidence)
        self._seen = Seen(
            steps.rewards.min(), steps.rewards.max(), 0, 0, bool(steps.terminated.any()), 1
        )
        self._traps = find_traps(
            equations,
            self._seen.terminated,
            model.by_state(model.pairs.count * (model.chances > 0)),
        )
        trapped = equations.leading_to(self._traps) & (gamma == 1)
        known = equations.known & ~trapped
        q_known = (model.q_unresolved < 1 - 1e-9) & (
            model.pairs.onward[:, equations.rows[trapped]].getnnz(axis=1) == 0
        )
        figures = np.append(equations.values[known], model.q[q_known])
        self._reach = Reach.of(figures, self._seen, gamma, Interval(confidence, False, None))
        self._errors: Errors = errors_of(model)

        def table(values: Array, errors: Array, bounds: Any, count: Array, sure: Array) -> Array:
            made = np.column_stack([values, errors[0], *bounds, count])
            made[:, 1:4] = made[:, 1:4] if self._reach.span else np.nan
            made[~sure, :4] = np.nan
            return made

        bounds = self._reach.bounds(z, equations.values, self._errors.values, equations.unresolved)
        self.values = table(
            equations.values, self._errors.values, bounds, equations.count.round(), known
        )
        bounds = self._reach.bounds(z, model.q, self._errors.q, model.q_unresolved)
        self.q = table(model.q, self._errors.q, bounds, model.pairs.count, q_known)
        self._other = model.chances < 1  # The policy's one action has no advantage, by definition.
        span, (stderr, weight) = self._reach.span, self._errors.advantages
        self._unresolved = span * np.maximum(model.q_unresolved, equations.unresolved[model.own])
        gaps = (model.q - equations.values[model.own]) * self._other
        half = (normal_half_width(z, stderr, span * weight) + self._unresolved) * self._other
        errors, sure = self._errors.advantages * self._other, q_known & known[model.own]
        self.advantages = table(gaps, errors, (gaps - half, gaps + half), model.pairs.count, sure)

    def mistakes(self) -> list[tuple[int, float]]:
        """Their pairs and gains. Each pair is tested at its share of the risk."""
        model, gaps = self._model, self.advantages[:, 0]
        risk = (1 - self._confidence) / max(int(self._other.sum()), 2)
        # An outcome that n steps never showed has a chance of at most ln(1/risk)/n. That of the
        # pair itself tells against a mistake only by as much as it lies below the pair's value.
        fall = np.minimum(model.q - self._reach.usual[0], self._reach.span) / model.pairs.count
        unseen = -math.log(risk) * np.maximum(fall, self._reach.span * self._errors.via_policy)
        margins = np.hypot(z_score(1 - 2 * risk) * self._errors.advantages[0], unseen)
        sure = (gaps > margins + self._unresolved) & self._other & (self._reach.span > 0)
        found = []
        for own in np.unique(model.own[sure]).tolist():
            pairs, visits = np.flatnonzero(sure & (model.own == own)), model.visits_to(own)
            # Each visit that is mended also changes how many more there are.
            rises = gaps[pairs] / (visits[own] - model.onward[pairs] @ visits).clip(1e-300)
            gain = max(float(model.occupancy[own]), 0.0) * float(rises.max())
            found.append((int(pairs[rises.argmax()]), gain))
        return sorted(found, key=lambda one: -one[1])

    def missed(self) -> str:
        model, visits = self._model, np.append(0, self._model.occupancy[1:])
        order = np.argsort(-visits)
        often = order[np.cumsum(visits[order]) - visits[order] < _OFTEN * visits.sum()]
        highs = self.advantages[:, 3]
        tested = self._other & ~np.isnan(highs)
        if not (usual := tested & np.isin(model.own, often)).any():
            return (
                "The steps cannot show any: no other action has an interval where the policy goes."
            )
        near, far = (
            f"an advantage of up to {high:.2g}" if high > 0 else "nothing"
            for high in (highs[usual].max(), highs[tested].max())
        )
        return (
            f"It could have missed {near} in the states where the policy spends {_OFTEN:.0%} of "
            f"its time, and {far} elsewhere. It cannot judge an action that was never tried."
        )

    def notes(self, names: Names) -> list[str]:
        model, equations, steps = self._model, self._model.equations, self._model.pairs.steps
        notes = short_run(len(steps), self._gamma, self._seen.terminated)
        share = equations.unresolved[START] if equations.known[START] else 1
        without = int(np.count_nonzero(~equations.known[1:]))
        if share >= 0.001 or without:
            notes.append(
                f"{min(share, 1):.1%} of the start value is unresolved: it rests on actions that "
                "were never tried, or on states that were never left"
                + f", and {plural(without, 'state')} got no value" * bool(without)
                + ". The intervals allow for that. More steps, or more varied ones, would help."
            )
        if self._traps.any():
            often = np.argsort(-model.occupancy[self._traps], kind="stable")
            states = [steps.states[row] for row in equations.rows[self._traps][often].tolist()]
            notes.append(
                "The policy gets stuck in a trap, a loop of states with no way out: "
                f"{some(states, names)}."
                + " At gamma 1, what rests on a trap has no value: lower gamma."
                * (self._gamma == 1)
            )
        if not self._reach.span and equations.known.any():
            notes.append("The rewards seen do not vary, so there are no intervals. Run longer.")
        if any(own.firsts[1:].sum() > own.begins[1:].sum() for own in steps.streams()):
            notes.append(
                "Some rows do not start where the one before ended, so it is unclear where "
                "episodes begin, and the start value may be off. Sort the rows by episode."
            )
        return notes

    def state_values(
        self, names: Names, notes: tuple[str, ...], suspects: tuple[Any, ...]
    ) -> StateValues:
        model, steps = self._model, self._model.pairs.steps
        starts = tuple(steps.states[row] for row in model.starts[:2].tolist())
        gaps = np.nan_to_num(self.advantages[:, 0])
        squares = model.by_state(model.chances * (model.variances * model.pairs.count + gaps**2))
        found = Details.of(
            [steps.states[row] for row in model.equations.rows[1:].tolist()],
            self.values[1:],
            start_states=starts if len(starts) == 1 else (),
            reward_range=(float(self._seen.least_reward), float(self._seen.greatest_reward)),
            suspects=tuple(map(to_state, suspects)),
            spreads=model.equations.spreads(squares * model.equations.count)[1:],
            names=names,
        )
        counts = len(steps), int(steps.ended.sum())
        return StateValues(
            found, row_estimate(self.values[START]), self._gamma, self._confidence, *counts, notes
        )
