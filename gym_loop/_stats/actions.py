"""Action values, advantages and mistakes of a policy, from steps that anyone took."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._checks import Array
from gym_loop._core.equations import find_traps
from gym_loop._core.moments import Seen
from gym_loop._core.packed import plain
from gym_loop._core.states import START, Names, State, StateFn, sort_order, to_state
from gym_loop._core.steps import Steps
from gym_loop._policies.altered import ImprovedPolicy
from gym_loop._policies.asking import Choices, ask
from gym_loop._results import NO_ESTIMATE, Details, StateValues, row_estimate
from gym_loop._stats import markov
from gym_loop._stats.action_values import ActionValues, Mistake
from gym_loop._stats.intervals import Interval, Reach, normal_half_width, z_score
from gym_loop._stats.model import Errors, Pairs, PolicyModel, errors_of
from gym_loop._stats.values import short_run
from gym_loop._text import plural, some


def action_values(
    steps: Steps,
    gamma: float,
    confidence: float,
    names: Names,
    policy: Any,
    *,
    detours: Mapping[tuple[State, State], int] | None = None,
    state_fn: StateFn | None = None,
    notes: tuple[str, ...] = (),
) -> ActionValues:
    """With ``detours``, or no policy, the policy is read from what was taken; else it is asked."""
    if not len(steps):
        nothing, notes = np.zeros((0, 5)), (*notes, "No steps have been seen.")
        values = StateValues(Details((), nothing), NO_ESTIMATE, gamma, confidence, 0, 0, notes)
        return ActionValues(
            (), nothing, nothing, {}, "", values, (), ImprovedPolicy(policy, {}), notes
        )
    pairs = Pairs(steps)
    rows = zip(pairs.state.tolist(), pairs.action.tolist(), strict=True)
    keys = [(steps.states[state], steps.actions[action]) for state, action in rows]
    if policy is None or detours is not None:
        taken = Counter(dict(zip(keys, pairs.count.astype(int).tolist(), strict=True)))
        taken.update(detours or {})
        choices = Choices(+taken, sampled=True)
    else:
        tried: dict[State, list[State]] = {}
        for state, action in keys:
            tried.setdefault(state, []).append(action)
        choices = ask(policy, tried)
    if detours is None and not {action for _, action in choices.weights} & set(steps.actions):
        raise ValueError(
            f"none of the policy's actions, such as {next(iter(choices.weights))[1]!r}, is among "
            f"those of the steps: {some(steps.actions[1:], repr)}"
        )
    totals: Counter[State] = Counter()
    for (state, _), weight in choices.weights.items():
        totals[state] += weight  # type: ignore[assignment]
    chances = np.array([choices.weights.get(key, 0) / (totals[key[0]] or 1) for key in keys])
    n_asked = np.array([(choices.sampled and totals[x]) or math.inf for x in steps.states])

    findings = Findings(PolicyModel(pairs, chances, n_asked, gamma), gamma, confidence)
    names = names.frozen(state for state, _ in keys)
    check = markov.check_markov(markov.thinned(steps), gamma, names, by_action=True)
    notes += (*choices.notes, *names.notes, *findings.notes(names))
    if not check.passed:
        notes += (
            f"{markov.markov_note(check, names)} What rests on them may be wrong: add what is "
            "missing to the state.",
        )
    ranked = sorted(choices.weights, key=choices.weights.__getitem__)
    likeliest: dict[State, list[State]] = {}
    for state, action in reversed(ranked):
        likeliest.setdefault(state, []).append(action)
    mistakes = []
    for pair, gain in findings.mistakes():
        state, better = keys[pair]
        action = next((x for x in likeliest[state] if x != better), better)
        advantage = row_estimate(findings.advantages[pair])
        mistakes.append(Mistake(plain(state), plain(action), plain(better), advantage, gain))
    usual = dict(ranked)
    order = sort_order(list(keys))
    return ActionValues(
        tuple(keys[position] for position in order),
        findings.q[order],
        findings.advantages[order],
        usual,
        findings.missed(),
        findings.state_values(names, notes, check.states),
        tuple(mistakes),
        ImprovedPolicy(
            _as_policy(choices, usual) if policy is None else policy,
            {mistake.state: mistake.better for mistake in mistakes},
            state_fn,
        ),
        notes,
    )


def _as_policy(choices: Choices, usual: dict[State, State]) -> Any:
    """The policy that acted, as a dict; it has chances where it took several actions."""
    table: dict[State, Any] = {}
    for (state, action), weight in choices.weights.items():
        table.setdefault(state, {})[action] = weight
    return {
        state: usual[state] if len(own) == 1 else {a: n / sum(own.values()) for a, n in own.items()}
        for state, own in table.items()
    }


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
