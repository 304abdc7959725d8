"""Off-policy evaluation: a policy's action values and mistakes, from steps that anyone took."""

import math
from typing import Any

import numpy as np

from gym_loop._base.text import plural
from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.ranges import ENOUGH_DRAWS
from gym_loop._intervals.results import NO_ESTIMATE, NO_ESTIMATES, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE
from gym_loop._offline.action_values import NO_MISTAKES_SHOWN, ActionValues, Mistake
from gym_loop._offline.model_errors import ModelErrors
from gym_loop._offline.valuation import Valuation, lowered_bounds
from gym_loop._policies.base import OWN_CHOICE
from gym_loop._policies.improved import ImprovedPolicy
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import START, State, sort_order

_OFTEN = 0.9  # The share of the policy's time that the states it visits often make up.
_LARGE = 0.25  # The share of the span of all values from which an advantage is a large mistake.


def action_values(valuation: Valuation, policy: Any, fitted: bool = False) -> ActionValues:
    """All that a valuation says. ``policy`` is its policy as the user gave it, to be improved."""
    model, table, gamma = valuation.model, valuation.table, valuation.gamma
    origin, policy = model.origin, table.as_dict() if policy is None else policy
    notes = [*origin.notes_at(gamma), *table.notes]
    actions = [action for action in model.action_names[1:] if action != OWN_CHOICE]
    if not model.n_steps:
        values = StateValues(
            start=NO_ESTIMATE,
            gamma=gamma,
            confidence=valuation.interval.confidence,
            n_steps=0,
            n_episodes=0,
            notes=(*notes, NO_STEPS_NOTE),
        )
        improved = ImprovedPolicy.of(policy, {}, origin, actions)
        no_pairs = (), NO_ESTIMATES, NO_ESTIMATES
        return ActionValues(
            values, (), improved, values.notes, *no_pairs, table, valuation.episodes, fitted
        )

    findings = Findings(valuation, fitted)
    support = valuation.support
    values = findings.state_values()._with_notes(*notes, *valuation.notes(), *support.notes)
    if support.why_no_start:
        values = values._without_start(support.why_no_start)
    q, advantages, found = findings.q, findings.advantages, findings.mistakes()
    too_few = findings.too_few_steps([pair for pair, _ in found])
    missed = findings.missed(too_few or "No mistakes found.")
    if support.why_no_values:
        values = values._without_states()
        q, advantages, found = q.withheld(), advantages.withheld(), []
        missed, too_few = NO_MISTAKES_SHOWN, ""
    if origin.facts.masks_vary:  # A better action is not allowed at every visit.
        found = [(pair, math.nan) for pair, _ in found]
    table = table.in_real_actions()
    mistakes = []
    for pair, gain in found:
        state, better = model.keys[pair]
        action = table.likeliest(state, but=better)
        advantage = advantages[pair]
        mistakes.append(Mistake(unpack(state), unpack(action), unpack(better), advantage, gain))
    corrections = {mistake.state: mistake.better for mistake in mistakes}
    order = [i for i in sort_order(list(model.keys)) if model.keys[i][1] != OWN_CHOICE]
    return ActionValues(
        values=values,
        mistakes=tuple(mistakes),
        improved=ImprovedPolicy.of(policy, corrections, origin, actions),
        notes=values.notes,
        _pairs=tuple(model.keys[position] for position in order),
        _q=q.take(order),
        _advantages=advantages.take(order),
        _table=table,
        _episodes=valuation.episodes,
        _fitted=fitted,
        _missed=missed,
        _too_few=too_few,
    )


class Findings:
    """All the estimates of a solved model.

    Attributes:
        values: By position in its equations.
        q, advantages: By pair.
    """

    def __init__(self, valuation: Valuation, fitted: bool) -> None:
        self.solved, self.summary = solved, summary = valuation.solved, valuation.summary
        model, equations, allowance = solved.model, solved.equations, summary.allowance
        luck = valuation.luck if fitted else np.zeros(len(equations.rows))
        self.errors = ModelErrors(solved, allowance, summary.known)
        of_values, of_q, self._spread = self.errors.of_all()
        bounds = lowered_bounds(allowance, equations.values, of_values, equations.unresolved, luck)
        self.values = summary.estimates(of_values, bounds)
        q_known = solved.q_known(summary.endless)
        bounds = lowered_bounds(
            allowance, solved.q, of_q, solved.q_unresolved, solved.onward @ luck
        )
        self.q = summary.tabulate(solved.q, of_q.stderr, bounds, model.count, q_known)

        # A deterministic policy's own action has no advantage, by definition.
        self._other = other = solved.probabilities < 1
        advantage = np.where(other, solved.q - equations.values[solved.own], 0)
        unseen = self.errors.unseen_in(self._spread, solved.noise.greatest)
        lost = max(summary.allowance.unresolved or [summary.allowance.span])
        self._unresolved = lost * np.maximum(solved.q_unresolved, equations.unresolved[solved.own])
        half = widened(summary.allowance.z, self._spread.stderr, unseen) + self._unresolved
        least, greatest = allowance.possible
        low = np.fmax(advantage - other * half, least - self.values.high[solved.own])
        high = np.fmin(advantage + other * half, greatest - self.values.low[solved.own])
        self.advantages = summary.tabulate(
            advantage,
            np.where(other, self._spread.stderr, 0),
            (np.minimum(low, advantage), np.maximum(high, advantage)),
            model.count,
            q_known & summary.known[solved.own],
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

    def too_few_steps(self, mistakes: list[int]) -> str:
        """A sentence on the states where a large mistake is neither shown nor ruled out, if any.

        Only states that the policy reaches count, and none with one of the pairs ``mistakes``.
        """
        solved, span = self.solved, self.summary.allowance.span
        is_open = self._other & ~(self.advantages.high <= _LARGE * span)
        # In a state that is seldom seen, a lack of other actions does not show that there are none.
        is_rare = (solved.by_state(self._other) == 0) & (solved.equations.count < ENOUGH_DRAWS)
        reached = solved.occupancy > 0
        reached[START] = False
        unsure = reached & ((solved.by_state(is_open) > 0) | is_rare)
        unsure[solved.own[mistakes]] = False
        if not unsure.any():
            return ""
        share = solved.occupancy[unsure].sum() / solved.occupancy[reached].sum()
        time = f"{share:.0%}" if share >= 0.01 else "under 1%"
        n_reached = plural(int(reached.sum()), "state")
        return (
            f"Too few steps to tell in {unsure.sum():,} of the {n_reached} "
            f"that the policy reaches, where it spends {time} of its time: a large mistake is "
            "neither shown nor ruled out there. More steps, or more exploration, would tell."
        )

    def missed(self, verdict: str) -> str:
        """The ``verdict`` of a run that names no mistake, and what it could have missed."""
        solved, visits = self.solved, np.append(0, self.solved.occupancy[1:])
        order = np.argsort(-visits)
        often = order[np.cumsum(visits[order]) - visits[order] < _OFTEN * visits.sum()]
        highs = self.advantages.high
        tested = self._other & ~np.isnan(highs)
        if not (usual := tested & np.isin(solved.own, often)).any():
            return (
                "These steps cannot show any mistakes: no other action has an interval where the "
                "policy goes."
            )
        near, far = (
            f"an advantage of up to {high:.2g}" if high > 0 else "nothing"
            for high in (highs[usual].max(), highs[tested].max())
        )
        return (
            f"{verdict} The steps could have missed {near} in the states where the policy spends "
            f"{_OFTEN:.0%} of its time, and {far} elsewhere. They cannot judge an action that was "
            "never tried."
        )

    def state_values(self) -> StateValues:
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
            notes=tuple(model.origin.names.notes),
            _states=states,
            _estimates=self.values.take(shown),
            _return_stds=solved.equations.return_stds(squares)[shown],
            _names=model.origin.names,
            _start_states=starts if len(starts) == 1 else (),
            _reward_range=model.rewards,
            _facts=model.origin.facts,
            _aliased=model.origin.state_fn is not None,
        )
