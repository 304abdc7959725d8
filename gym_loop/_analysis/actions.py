"""Action values, advantages and mistakes of a policy, from steps that anyone took."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from gym_loop._analysis import markov
from gym_loop._analysis.action_values import ActionValues, Mistake
from gym_loop._analysis.findings import Findings
from gym_loop._analysis.pairs import Pairs, PolicyModel
from gym_loop._core.names import Names
from gym_loop._core.packed import plain
from gym_loop._core.results import NO_ESTIMATE, Details, StateValues, row_estimate
from gym_loop._core.states import State, StateFn, sort_order
from gym_loop._core.steps import Steps
from gym_loop._policies.asking import Choices, ask
from gym_loop._policies.exploring import ImprovedPolicy
from gym_loop._text import some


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
