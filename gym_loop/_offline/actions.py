"""Off-policy evaluation: a policy's action values and mistakes, from steps that anyone took."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import START_VALUE, Note, has_code
from gym_loop._base.text import plural
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.means import heavy_reward_notes
from gym_loop._intervals.results import NO_ESTIMATE, NO_ESTIMATES, Estimate, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE, Summary, gaps_note
from gym_loop._offline.action_values import ActionValues, Mistake
from gym_loop._offline.markov import check_markov, thinned
from gym_loop._offline.model import Model, PolicyModel
from gym_loop._offline.model_errors import ModelErrors
from gym_loop._offline.optimism import optimism
from gym_loop._policies.base import OWN_CHOICE, PolicyTable
from gym_loop._policies.improved import ImprovedPolicy
from gym_loop._solve.equations import Errors
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import START, State, sort_order, to_state
from gym_loop._steps.steps import Steps

_OFTEN = 0.9  # The share of the policy's time that the states it visits often make up.


def steps_notes(steps: Steps, gamma: float) -> tuple[list[Note], tuple[State, ...]]:
    """What the order of some steps shows, which their sums cannot; and the states that fail."""
    notes = heavy_reward_notes(steps)
    if n_gaps := steps.n_gaps:
        consequence = " It is unclear where episodes begin, so the start value may be off."
        notes.append(gaps_note(n_gaps, consequence, (START_VALUE,)))
    check = check_markov(thinned(steps), gamma, by_action=True)
    if not check.passed:
        consequence = "What rests on them may be wrong: add what is missing to the state."
        notes.append(check._note(steps.origin.names, consequence))
    return notes, tuple(map(to_state, check.states))


def action_values(
    model: Model,
    table: PolicyTable,
    policy: Any,
    gamma: float,
    confidence: float,
    checked: tuple[list[Note], tuple[State, ...]],
    fitted: bool = False,
) -> ActionValues:
    """Of ``policy``, whose probabilities are ``table``. ``checked`` is from `steps_notes`."""
    origin, (later_notes, suspects) = model.origin, checked
    notes = [*origin.notes_at(gamma), *table.notes]
    actions = [action for action in model.action_names[1:] if action != OWN_CHOICE]
    if not model.n_steps:
        values = StateValues(
            start=NO_ESTIMATE,
            gamma=gamma,
            confidence=confidence,
            n_steps=0,
            n_episodes=0,
            notes=(*notes, NO_STEPS_NOTE),
        )
        improved = ImprovedPolicy.of(policy, {}, origin, actions)
        return ActionValues(
            values, (), improved, values.notes, (), NO_ESTIMATES, NO_ESTIMATES, table
        )

    findings = Findings(PolicyModel(model, table, gamma), Interval(confidence), fitted)
    values = findings.state_values([*notes, *findings.notes(), *later_notes])
    table = table.in_real_actions()
    mistakes = []
    for pair, gain in findings.mistakes():
        state, better = model.keys[pair]
        action = table.likeliest(state, but=better)
        advantage = findings.advantages[pair]
        mistakes.append(Mistake(unpack(state), unpack(action), unpack(better), advantage, gain))
    corrections = {mistake.state: mistake.better for mistake in mistakes}
    order = [i for i in sort_order(list(model.keys)) if model.keys[i][1] != OWN_CHOICE]
    return ActionValues(
        values=replace(values, _suspects=suspects),
        mistakes=tuple(mistakes),
        improved=ImprovedPolicy.of(policy, corrections, origin, actions),
        notes=values.notes,
        _pairs=tuple(model.keys[position] for position in order),
        _q=findings.q.take(order),
        _advantages=findings.advantages.take(order),
        _table=table,
        _missed=findings.missed(),
    )


class PolicyValue:
    """The start value of a solved model, which costs far less than all its `Findings`.

    If the policy ``has_run`` among those steps, what it does untried is just an unseen outcome.

    Attributes:
        q_known: Whether each pair has a value.
    """

    def __init__(self, solved: PolicyModel, interval: Interval, has_run: bool = False) -> None:
        self.solved, model, equations = solved, solved.model, solved.equations
        self.summary = summary = Summary(
            equations,
            model.state_names,
            model.extremes,
            model.n_steps,
            solved.gamma,
            interval,
            count=solved.by_state(model.count * (solved.probabilities > 0)),
        )
        endless = model.onward[:, equations.rows[summary.endless]].getnnz(axis=1) > 0
        self.q_known = (solved.q_unresolved < 1 - 1e-9) & ~endless
        values = np.append(equations.values[summary.known], solved.q[self.q_known])
        summary.allowance = summary.allowance_for(values)
        if len(values) and (solved.q_unresolved.any() or equations.unresolved.any()):
            stand_ins = np.append(values, equations.values[equations.valued & ~summary.endless])
            sides = np.full(2, max(np.ptp(stand_ins), summary.allowance.span))
            least, greatest = model.possible_returns(solved.gamma)
            if solved.has_untried and not has_run:
                # An action that was never tried may be worse than any that was, and better too.
                far = np.array([stand_ins.max() - least, greatest - stand_ins.min()])
                sides = np.where(np.isfinite(far), np.maximum(far, sides), sides)
            summary.allowance = summary.allowance._replace(
                unresolved=(sides[0], sides[1]), outermost=(least, greatest)
            )
        self.errors = ModelErrors(solved, summary.allowance, summary.known)

    def start(self, fitted: bool) -> Estimate:
        equations, at = self.solved.equations, [START]
        errors, values = self.errors.of_start(), equations.values[at]
        bounds = self._bounds(values, errors, equations.unresolved[at], self._luck(fitted)[at])
        known = self.summary.known[at]
        return self.summary.tabulate(values, errors.stderr, bounds, equations.count[at], known)[0]

    def _luck(self, fitted: bool) -> Array:
        """How much further down each state's interval reaches."""
        return optimism(self.solved) if fitted else np.zeros(len(self.solved.equations.rows))

    def _bounds(
        self, values: Array, errors: Errors, unresolved: Array, luck: Array
    ) -> tuple[Array, Array]:
        allowance = self.summary.allowance
        low, high = allowance.bounds(values, errors, unresolved)
        return np.minimum(low, (low - luck).clip(allowance.possible[0])), high

    def notes(self) -> list[Note]:
        equations, summary = self.solved.equations, self.summary
        notes = summary.notes(summary.shown()[1], self.solved.model.origin.names)
        share = equations.unresolved[START] if equations.known[START] else 1
        explained = not equations.known[START] and has_code(notes, "no_termination")
        if share >= 0.001 and not explained:
            text = (
                f"{min(share, 1):.1%} of the start value is unresolved: it rests on actions that "
                "were never tried, or on what would have come after the steps stop. The intervals "
                "allow for that. More steps, or more varied ones, would help."
            )
            if untried := self.solved.untried_states():
                text += (
                    f" An action of the policy was never tried in {plural(len(untried), 'state')} "
                    f"that it reaches ({self.solved.model.origin.names.some(untried)})."
                )
            notes.insert(0, Note("unresolved", text))
        return notes


class Findings(PolicyValue):
    """All the estimates of a solved model.

    Attributes:
        values: By position in its equations.
        q, advantages: By pair.
    """

    def __init__(self, solved: PolicyModel, interval: Interval, fitted: bool = False) -> None:
        super().__init__(solved, interval)
        luck = self._luck(fitted)
        summary, model, equations = self.summary, solved.model, solved.equations
        of_values, of_q, self._spread = self.errors.of_all()
        bounds = self._bounds(equations.values, of_values, equations.unresolved, luck)
        self.values = summary.estimates(of_values, bounds)
        bounds = self._bounds(solved.q, of_q, solved.q_unresolved, solved.onward @ luck)
        self.q = summary.tabulate(solved.q, of_q.stderr, bounds, model.count, self.q_known)

        # A deterministic policy's own action has no advantage, by definition.
        self._other = other = solved.probabilities < 1
        advantage = np.where(other, solved.q - equations.values[solved.own], 0)
        unseen = self.errors.unseen_in(self._spread, solved.noise.greatest)
        lost = max(summary.allowance.unresolved or [summary.allowance.span])
        self._unresolved = lost * np.maximum(solved.q_unresolved, equations.unresolved[solved.own])
        half = widened(summary.allowance.z, self._spread.stderr, unseen) + self._unresolved
        self.advantages = summary.tabulate(
            advantage,
            np.where(other, self._spread.stderr, 0),
            (advantage - other * half, advantage + other * half),
            model.count,
            self.q_known & summary.known[solved.own],
        )

    def mistakes(self) -> list[tuple[int, float]]:
        """Their pairs and gains, by one-sided tests with Bonferroni's correction."""
        solved, allowance, advantage = self.solved, self.summary.allowance, self.advantages.value
        risk = (1 - self.summary.interval.confidence) / max(int(self._other.sum()), 2)
        # An outcome that n steps never showed has a probability of at most ln(1/risk)/n. That of
        # the pair itself tells against a mistake only by as much as it lies below the pair's value.
        fall = np.minimum(solved.q - allowance.usual[0], solved.noise.greatest)
        unseen = -math.log(risk) * self.errors.unseen_in(self._spread, fall)
        margin = np.hypot(z_score(1 - 2 * risk) * self._spread.stderr, unseen) + self._unresolved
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
        solved, visits = self.solved, np.append(0, self.solved.occupancy[1:])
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

    def state_values(self, notes: list[Note]) -> StateValues:
        solved, model = self.solved, self.solved.model
        states, shown = self.summary.shown()
        starts: tuple[State, ...] = tuple(model.state_names[row] for row in model.starts[:2])
        squares = solved.noise.of_one + np.nan_to_num(self.advantages.value) ** 2
        squares = solved.by_state(solved.probabilities * squares) * solved.equations.count
        return StateValues(
            start=self.values[START],
            gamma=solved.gamma,
            confidence=self.summary.interval.confidence,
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
