"""Off-policy evaluation: a policy's action values and mistakes, from steps that anyone took."""

import math
from typing import Any

import numpy as np

from gym_loop._base.text import plural
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.pseudo_counts import widened
from gym_loop._intervals.ranges import ENOUGH_DRAWS
from gym_loop._intervals.results import NO_ESTIMATE, NO_ESTIMATES, StateValues
from gym_loop._intervals.summary import NO_STEPS_NOTE
from gym_loop._offline.action_values import NO_MISTAKES_SHOWN, ActionValues, Mistake
from gym_loop._offline.delta_method import DeltaMethod
from gym_loop._offline.valuation import Valuation, lowered_bounds
from gym_loop._policies.base import OWN_CHOICE
from gym_loop._policies.improved import ImprovedPolicy
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import START, State, sort_order

_OFTEN = 0.9  # The share of the policy's time that the states it visits often make up.
_LARGE = 0.25  # The share of the span of all values from which an advantage is a large mistake.


def action_values(valuation: Valuation, policy: Any, fitted: bool = False) -> ActionValues:
    """A valuation's action values and mistakes.

    ``policy`` is its policy in the user's form, from which the improved one is made.
    """
    mdp, table, gamma = valuation.mdp, valuation.table, valuation.gamma
    origin, policy = mdp.origin, table.as_dict() if policy is None else policy
    notes = [*origin.notes_at(gamma), *table.notes]
    actions = [action for action in mdp.action_names[1:] if action != OWN_CHOICE]
    if not mdp.n_steps:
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

    findings = ActionEstimates(valuation, fitted)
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
        state, better = mdp.keys[pair]
        action = table.likeliest(state, but=better)
        advantage = advantages[pair]
        mistakes.append(Mistake(unpack(state), unpack(action), unpack(better), advantage, gain))
    corrections = {mistake.state: mistake.better for mistake in mistakes}
    order = [i for i in sort_order(list(mdp.keys)) if mdp.keys[i][1] != OWN_CHOICE]
    return ActionValues(
        values=values,
        mistakes=tuple(mistakes),
        improved=ImprovedPolicy.of(policy, corrections, origin, actions),
        notes=values.notes,
        _pairs=tuple(mdp.keys[position] for position in order),
        _q=q.take(order),
        _advantages=advantages.take(order),
        _table=table,
        _episodes=valuation.episodes,
        _fitted=fitted,
        _missed=missed,
        _too_few=too_few,
    )


class ActionEstimates:
    """The state values, action values and advantages of one policy on an empirical MDP.

    Attributes:
        values: By position in its equations.
        q, advantages: By pair.
    """

    def __init__(self, valuation: Valuation, fitted: bool) -> None:
        self.solved, self.summary = solved, summary = valuation.solved, valuation.summary
        mdp, equations, correction = solved.mdp, solved.equations, summary.correction
        maximisation_bias = valuation.maximisation_bias if fitted else np.zeros(len(equations.rows))
        self.errors = DeltaMethod(solved, correction, summary.known)
        of_values, of_q, self._spread = self.errors.of_all()
        bounds = lowered_bounds(
            correction, equations.values, of_values, equations.unsupported, maximisation_bias
        )
        self.values = summary.estimates(of_values, bounds)
        q_known = solved.q_known(summary.endless)
        bounds = lowered_bounds(
            correction, solved.q, of_q, solved.q_unsupported, solved.onward @ maximisation_bias
        )
        self.q = summary.tabulate(solved.q, of_q.stderr, bounds, mdp.count, q_known)

        # A deterministic policy's own action has no advantage, by definition.
        self._other = other = solved.probabilities < 1
        advantage = np.where(other, solved.q - equations.values[solved.position], 0)
        unseen = self.errors.unseen_in(self._spread, solved.noise.greatest)
        unsupported_range = max(summary.correction.unsupported or [summary.correction.span])
        self._unsupported = unsupported_range * np.maximum(
            solved.q_unsupported, equations.unsupported[solved.position]
        )
        half = widened(summary.correction.z, self._spread.stderr, unseen) + self._unsupported
        least, greatest = correction.possible
        low = np.fmax(advantage - other * half, least - self.values.high[solved.position])
        high = np.fmin(advantage + other * half, greatest - self.values.low[solved.position])
        self.advantages = summary.tabulate(
            advantage,
            np.where(other, self._spread.stderr, 0),
            (np.minimum(low, advantage), np.maximum(high, advantage)),
            mdp.count,
            q_known & summary.known[solved.position],
        )

    def mistakes(self) -> list[tuple[int, float]]:
        """The pair and the gain of each mistake, the greatest gain first.

        A mistake is an advantage above 0 by a one-sided test, with Bonferroni's correction.
        """
        solved, correction, advantage = self.solved, self.summary.correction, self.advantages.value
        risk = (1 - self.summary.interval.confidence) / max(int(self._other.sum()), 2)
        # An outcome that n steps never showed has a probability of at most ln(1/risk)/n. That of
        # the pair itself tells against a mistake only by as much as it lies below the pair's value.
        fall = np.minimum(solved.q - correction.usual[0], solved.noise.greatest)
        unseen = -math.log(risk) * self.errors.unseen_in(self._spread, fall)
        margin = np.hypot(z_score(1 - 2 * risk) * self._spread.stderr, unseen) + self._unsupported
        sure = np.flatnonzero((advantage > margin) & self._other & (correction.span > 0))

        # The policy difference lemma: each visit gains the advantage, and changes how many follow.
        with np.errstate(divide="ignore"):
            rises = advantage[sure] / solved.escape_rates(sure)
        best: dict[int, tuple[int, float]] = {}
        for i in np.argsort(-rises, kind="stable").tolist():
            visits = float(solved.occupancy[solved.position[sure[i]]])
            gain = visits * float(rises[i]) if visits > 0 else 0.0
            best.setdefault(int(solved.position[sure[i]]), (int(sure[i]), gain))
        return sorted(best.values(), key=lambda mistake: (-mistake[1], mistake[0]))

    def too_few_steps(self, mistakes: list[int]) -> str:
        """A sentence on the states where a large mistake is neither shown nor ruled out, if any.

        Only states that the policy reaches count, and none with one of the pairs ``mistakes``.
        """
        solved, span = self.solved, self.summary.correction.span
        is_open = self._other & ~(self.advantages.high <= _LARGE * span)
        # In a state that is seldom seen, a lack of other actions does not show that there are none.
        is_rare = (solved.by_state(self._other) == 0) & (solved.equations.count < ENOUGH_DRAWS)
        reached = np.isin(solved.equations.rows, solved.mdp.reached(solved.probabilities))
        reached[START] = False
        unsure = reached & ((solved.by_state(is_open) > 0) | is_rare)
        unsure[solved.position[mistakes]] = False
        if not solved.occupancy[unsure].any():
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
        if not (usual := tested & np.isin(solved.position, often)).any():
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
        """The policy's state values, as a result for users."""
        solved, mdp = self.solved, self.solved.mdp
        states, shown = self.summary.shown()
        starts: tuple[State, ...] = tuple(mdp.state_names[row] for row in mdp.starts[:2])
        squares = solved.noise.of_one + np.nan_to_num(self.advantages.value) ** 2
        squares = solved.by_state(solved.probabilities * squares) * solved.equations.count
        return StateValues(
            start=self.values[START],
            gamma=solved.gamma,
            confidence=self.summary.interval.confidence,
            n_steps=mdp.n_steps,
            n_episodes=mdp.n_episodes,
            notes=tuple(mdp.origin.names.notes),
            _states=states,
            _estimates=self.values.take(shown),
            _return_stds=solved.equations.return_stds(squares)[shown],
            _names=mdp.origin.names,
            _start_states=starts if len(starts) == 1 else (),
            _reward_range=mdp.rewards,
            _facts=mdp.origin.facts,
            _aliased=mdp.origin.state_fn is not None,
        )
