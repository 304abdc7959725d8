"""Off-policy evaluation: a policy's action values and mistakes, from steps that anyone took."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._core.packed import unpack
from gym_loop._core.states import START, State, sort_order, to_state
from gym_loop._core.steps import Steps
from gym_loop._notes import START_VALUE, Note, has_code
from gym_loop._policies.altered import ImprovedPolicy
from gym_loop._policies.base import PolicyTable
from gym_loop._results import NO_ESTIMATE, NO_ESTIMATES, StateValues
from gym_loop._stats.action_values import ActionValues, Mistake
from gym_loop._stats.intervals import Interval, z_score
from gym_loop._stats.markov import check_markov, thinned
from gym_loop._stats.model import Model, PolicyModel, errors_of
from gym_loop._stats.summary import NO_STEPS_NOTE, Summary, gaps_note

_OFTEN = 0.9  # The share of the policy's time that the states it visits often make up.


def action_values(
    steps: Steps, model: Model, table: PolicyTable, policy: Any, gamma: float, confidence: float
) -> ActionValues:
    """Of ``policy``, whose action probabilities are ``table``, on the ``model`` of ``steps``."""
    origin = steps.origin
    notes = [*origin.notes_at(gamma), *table.notes]
    if not len(steps):
        values = StateValues(
            start=NO_ESTIMATE,
            gamma=gamma,
            confidence=confidence,
            n_steps=0,
            n_episodes=0,
            notes=(*notes, NO_STEPS_NOTE),
        )
        improved = ImprovedPolicy.of(policy, {}, origin)
        return ActionValues(
            values, (), improved, values.notes, (), NO_ESTIMATES, NO_ESTIMATES, table
        )

    findings = Findings(PolicyModel(model, table, gamma), Interval(confidence))
    notes += findings.notes()
    if n_gaps := steps.n_gaps:
        consequence = " It is unclear where episodes begin, so the start value may be off."
        notes.append(gaps_note(n_gaps, consequence, (START_VALUE,)))
    check = check_markov(thinned(steps), gamma, by_action=True)
    if not check.passed:
        consequence = "What rests on them may be wrong: add what is missing to the state."
        notes.append(check._note(origin.names, consequence))
    values = replace(findings.state_values(notes), _suspects=tuple(map(to_state, check.states)))

    mistakes = []
    for pair, gain in findings.mistakes():
        state, better = model.keys[pair]
        action = table.likeliest(state, but=better)
        advantage = findings.advantages[pair]
        mistakes.append(Mistake(unpack(state), unpack(action), unpack(better), advantage, gain))
    corrections = {mistake.state: mistake.better for mistake in mistakes}
    order = sort_order(list(model.keys))
    return ActionValues(
        values=values,
        mistakes=tuple(mistakes),
        improved=ImprovedPolicy.of(policy, corrections, origin),
        notes=values.notes,
        _pairs=tuple(model.keys[position] for position in order),
        _q=findings.q.take(order),
        _advantages=findings.advantages.take(order),
        _table=table,
        _missed=findings.missed(),
    )


class Findings:
    """The estimates of a solved model.

    Attributes:
        values: By position in its equations.
        q, advantages: By pair.
    """

    def __init__(self, solved: PolicyModel, interval: Interval) -> None:
        self._solved, model, equations = solved, solved.model, solved.equations
        self._summary = summary = Summary(
            equations,
            model.state_names,
            model.extremes,
            model.n_steps,
            solved.gamma,
            interval,
            count=solved.by_state(model.count * (solved.probabilities > 0)),
        )
        endless = model.onward[:, equations.rows[summary.endless]].getnnz(axis=1) > 0
        q_known = (solved.q_unresolved < 1 - 1e-9) & ~endless
        summary.allowance = allowance = summary.allowance_for(
            np.append(equations.values[summary.known], solved.q[q_known])
        )
        self._errors = errors = errors_of(solved)
        self.values = summary.estimates(errors.values)
        bounds = allowance.bounds(solved.q, errors.q, solved.q_unresolved)
        self.q = summary.tabulate(solved.q, errors.q.stderr, bounds, model.count, q_known)

        # A deterministic policy's own action has no advantage, by definition.
        self._other = other = solved.probabilities < 1
        self._unresolved = np.maximum(solved.q_unresolved, equations.unresolved[solved.own])
        advantage = np.where(other, solved.q - equations.values[solved.own], 0)
        half = np.where(other, allowance.half_width(errors.advantages, self._unresolved), 0)
        self.advantages = summary.tabulate(
            advantage,
            np.where(other, errors.advantages.stderr, 0),
            (advantage - half, advantage + half),
            model.count,
            q_known & summary.known[solved.own],
        )

    def mistakes(self) -> list[tuple[int, float]]:
        """Their pairs and gains, by one-sided tests with Bonferroni's correction."""
        solved, allowance, advantage = self._solved, self._summary.allowance, self.advantages.value
        risk = (1 - self._summary.interval.confidence) / max(int(self._other.sum()), 2)
        # An outcome that n steps never showed has a probability of at most ln(1/risk)/n. That of
        # the pair itself tells against a mistake only by as much as it lies below the pair's value.
        fall = np.minimum(solved.q - allowance.usual[0], allowance.span) / solved.model.count
        unseen = -math.log(risk) * np.maximum(fall, allowance.span * self._errors.via_policy)
        margin = np.hypot(z_score(1 - 2 * risk) * self._errors.advantages.stderr, unseen)
        margin += allowance.span * self._unresolved
        sure = np.flatnonzero((advantage > margin) & self._other & (allowance.span > 0))

        # The policy difference lemma: each visit gains the advantage, and changes how many follow.
        with np.errstate(divide="ignore"):
            rises = advantage[sure] / solved.escape_rates(sure)
        best: dict[int, tuple[int, float]] = {}
        for i in np.argsort(-rises, kind="stable").tolist():
            visits = float(solved.occupancy[solved.own[sure[i]]])
            gain = visits * float(rises[i]) if visits > 0 else 0.0
            best.setdefault(int(solved.own[sure[i]]), (int(sure[i]), gain))
        return sorted(best.values(), key=lambda mistake: (-mistake[1], mistake[0]))

    def missed(self) -> str:
        """How large a mistake could have gone unnamed."""
        solved, visits = self._solved, np.append(0, self._solved.occupancy[1:])
        order = np.argsort(-visits)
        often = order[np.cumsum(visits[order]) - visits[order] < _OFTEN * visits.sum()]
        highs = self.advantages.high
        tested = self._other & ~np.isnan(highs)
        if not (usual := tested & np.isin(solved.own, often)).any():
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

    def notes(self) -> list[Note]:
        equations, summary = self._solved.equations, self._summary
        notes = summary.notes(summary.shown()[1], self._solved.model.origin.names)
        share = equations.unresolved[START] if equations.known[START] else 1
        explained = not equations.known[START] and has_code(notes, "no_termination")
        if share >= 0.001 and not explained:
            text = (
                f"{min(share, 1):.1%} of the start value is unresolved: it rests on actions that "
                "were never tried, or on states that were never left. The intervals allow for "
                "that. More steps, or more varied ones, would help."
            )
            notes.insert(0, Note("unresolved", text))
        return notes

    def state_values(self, notes: list[Note]) -> StateValues:
        solved, model = self._solved, self._solved.model
        states, shown = self._summary.shown()
        starts: tuple[State, ...] = tuple(model.state_names[row] for row in model.starts[:2])
        squares = model.count * solved.variances + np.nan_to_num(self.advantages.value) ** 2
        squares = solved.by_state(solved.probabilities * squares) * solved.equations.count
        return StateValues(
            start=self.values[START],
            gamma=solved.gamma,
            confidence=self._summary.interval.confidence,
            n_steps=model.n_steps,
            n_episodes=model.n_episodes,
            notes=(*notes, *model.origin.names.notes),
            _states=states,
            _estimates=self.values.take(shown),
            _return_stds=solved.equations.return_stds(squares)[shown],
            _names=model.origin.names,
            _start_states=starts if len(starts) == 1 else (),
            _reward_range=model.extremes[:2],
            _aliased=model.origin.state_fn is not None,
        )
