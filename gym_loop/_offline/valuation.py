"""What a policy is worth on a model of steps, whoever took them. See docs/method.md."""

from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural, some
from gym_loop._intervals.allowance import Allowance, widened
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.summary import SMALL_SHARE, Summary
from gym_loop._offline.diagnosis import Support, support_for
from gym_loop._offline.episodes import EpisodeModel
from gym_loop._offline.model import Model
from gym_loop._offline.model_errors import ModelErrors
from gym_loop._offline.noise import Influence, start_variance
from gym_loop._offline.optimism import lucky_actions, practised_starts
from gym_loop._offline.policy_model import PolicyModel
from gym_loop._policies import policy_table
from gym_loop._policies.base import PolicyTable
from gym_loop._solve.equations import Errors
from gym_loop._steps.states import START

_USUAL = Interval(0.95)
_SWEEPS_FOR_ALL_ELSE = 600  # The discounted solve, the noise and the luck cost as much as these.
_CONFOUNDED_NOTE = Note(
    "policy_sees_more",
    "The states are made by a state_fn. If the policy that took these steps went by more than that "
    "shows, its steps flatter each action and mistakes may be false. evaluate_actions can tell.",
)


class Valuation:
    """One policy on one model. Each figure is worked out when it is first asked for.

    Args:
        model: Of the steps.
        policy: In any form that users give, or a `PolicyTable`; None for the one that took them.
        gamma: The discount factor.
        interval: The one that is wanted, unless a method is given another confidence.
        has_run: Whether the policy took some of the steps. What it does untried is then just an
            unseen outcome.
    """

    def __init__(
        self,
        model: Model,
        policy: Any,
        gamma: float,
        interval: Interval = _USUAL,
        *,
        has_run: bool = False,
    ) -> None:
        self.model, self.gamma, self.interval, self._has_run = model, gamma, interval, has_run
        self.table = policy if isinstance(policy, PolicyTable) else table_of(model, policy)

    def estimate(self, figure: str, confidence: float, fitted: bool = False) -> Estimate:
        """The start ``"value"``, or an average over episodes.

        A ``fitted`` policy was learnt from these steps, which flatter it.
        """
        if figure != "value":
            return self.episodes.estimate(figure, confidence, fitted)
        solved, summary, at = self.solved, self.summary, [START]
        allowance = summary.allowance._replace(z=z_score(confidence))
        errors = ModelErrors(solved, allowance, summary.known).of_start()
        values, unresolved = solved.equations.values[at], solved.equations.unresolved[at]
        luck = self.luck[at] if fitted else 0
        bounds = lowered_bounds(allowance, values, errors, unresolved, luck)
        count, known = solved.equations.count[at], summary.known[at]
        return summary.tabulate(values, errors.stderr, bounds, count, known)[0]

    @cached_property
    def episodes(self) -> EpisodeModel:
        """Its return, length and success rate within the time limit."""
        return EpisodeModel(self.model, self.table)

    @property
    def work(self) -> int:
        """That of a look, once it has been taken: in sweeps over one transition, of about 4 ns."""
        return self.episodes.work + _SWEEPS_FOR_ALL_ELSE * len(self.model.cells.size)

    def influence(self, figure: str) -> Influence | None:
        """Of the start ``"value"``, or of an average over episodes; None if it has no estimate."""
        if figure != "value":
            return self.episodes.influence(figure)
        solved, equations, allowance = self.solved, self.solved.equations, self.summary.allowance
        if not self.summary.known[START]:
            return None
        return Influence(
            float(equations.values[START]),
            solved.by_row(equations.values, equations.known),
            solved.occupancy[solved.own] * solved.probabilities,
            self.model.cells,
            solved.noise,
            float(solved.occupancy[1:] ** 2 @ solved.choice_variances[1:]),
            allowance.span,
            np.full(2, equations.unresolved[START] * max(allowance.unresolved or [0])),
        )

    @cached_property
    def support(self) -> Support:
        """Whether the diagnosis of the steps leaves this policy its values."""
        unsound = self.solved.unsound
        rests_on_suspects = (
            unsound.any() and self.solved.equations.weight_on(unsound)[START] > SMALL_SHARE
        )
        return support_for(self.model.diagnosis, self.table.has_memory, bool(rests_on_suspects))

    def notes(self) -> list[Note]:
        """Those on what the steps leave open of the values."""
        equations, summary = self.solved.equations, self.summary
        if self.solved.unsound.any():  # The Markov check's note says why values are missing.
            return []
        shown = summary.shown()[1]
        notes = summary.notes(shown, self.model.origin.names)
        share = equations.unresolved[START] if equations.known[START] else 1
        explained = not equations.known[START] and len(summary.never_terminating(shown))
        if share >= 0.001 and not explained:
            text = (
                f"{min(share, 1):.1%} of the start value is unresolved: it rests on actions that "
                "were never tried, or on what would have come after the steps stop. The intervals "
                "allow for that. More steps, or more varied ones, would help."
            )
            if untried := self.solved.untried_states():
                text += (
                    f" An action of the policy was never tried in {plural(len(untried), 'state')} "
                    f"that it reaches ({self.model.origin.names.some(untried)})."
                )
            notes.insert(0, Note("unresolved", text))
        return notes

    @cached_property
    def solved(self) -> PolicyModel:
        return PolicyModel(self.model, self.table, self.gamma)

    @cached_property
    def luck(self) -> Array:
        """How much further down each state's interval reaches, if the policy is fitted."""
        solved, model, equations = self.solved, self.model, self.solved.equations
        of_pairs = lucky_actions(model, solved.probabilities, solved.q, solved.noise.pooled(model))
        luck = solved.accumulated(solved.by_state(solved.probabilities * of_pairs)).clip(0)
        values = solved.by_row(equations.values, equations.known)
        least, _ = model.rewards.returns(self.gamma)
        luck[START] += practised_starts(model, solved.probabilities, values, least)
        return luck

    @cached_property
    def summary(self) -> Summary:
        """With an allowance that covers the values of actions too, and what was never tried."""
        solved, model, equations = self.solved, self.model, self.solved.equations
        summary = Summary(
            equations,
            model.state_names,
            model.rewards,
            model.n_steps,
            self.gamma,
            self.interval,
            count=solved.by_state(model.count * (solved.probabilities > 0)),
        )
        q = solved.q[solved.q_known(summary.endless)]
        values = np.append(equations.values[summary.known], q)
        summary.allowance = summary.allowance_for(values)
        if len(values) and (solved.q_unresolved.any() or equations.unresolved.any()):
            stand_ins = np.append(values, equations.values[equations.valued & ~summary.endless])
            sides = np.full(2, max(np.ptp(stand_ins), summary.allowance.span))
            least, greatest = model.rewards.returns(solved.gamma)
            if (solved.has_untried and not self._has_run) or solved.unsound.any():
                # An action that was never tried may be worse than any that was, and better too.
                far = np.array([stand_ins.max() - least, greatest - stand_ins.min()])
                sides = np.where(np.isfinite(far), np.maximum(far, sides), sides)
            summary.allowance = summary.allowance._replace(
                unresolved=(sides[0], sides[1]), outermost=(least, greatest)
            )
        return summary


def lowered_bounds(
    allowance: Allowance, values: Array, errors: Errors, unresolved: Array, luck: Array | float
) -> tuple[Array, Array]:
    """The allowance's bounds, with the lower one further down by ``luck``."""
    low, high = allowance.bounds(values, errors, unresolved)
    return np.minimum(low, (low - luck).clip(allowance.possible[0])), high


def table_of(model: Model, policy: Any) -> PolicyTable:
    """What a user's policy does in the model's states; for None, what the steps did."""
    origin, tried, taken = model.origin, model.tried(), set(model.action_names)
    if policy is None:
        table = PolicyTable.from_counts(tried)._replace(
            notes=origin.policy_notes, has_memory=origin.facts.has_memory
        )
    else:
        table = policy_table(policy, origin, tried)
    if tried and all(map(taken.isdisjoint, table.probabilities.values())):
        raise ValueError(
            f"none of the policy's actions, such as {table.likeliest(model.keys[0][0])!r}, is "
            f"among those of the steps: {some(model.action_names[1:], repr)}"
        )
    if origin.state_fn and not origin.by_state and len(model.keys) > len(tried):
        return table._replace(notes=(*table.notes, _CONFOUNDED_NOTE))
    return table


def difference(one: Valuation, other: Valuation, confidence: float, by: str = "value") -> Estimate:
    """Their errors come from the same steps, and cancel where they act alike.

    ``by`` is the start ``"value"``, or one of the averages over an episode.
    """
    a, b, model = one.influence(by), other.influence(by), one.model
    if a is None or b is None:
        return NO_ESTIMATE
    span, n_starts = max(a.span, b.span), int(model.n_starts.sum())
    if _agree(one, other):
        # They can still differ in a state that nobody has met, which is as likely as one met once.
        novelty = np.count_nonzero(model.by_row(model.count) == 1) / model.n_steps
        half = float(span * min(novelty * a.visits.sum(), 1))
        return Estimate(0.0, 0.0, -half, half, n_starts)

    value = a.value - b.value
    if not span:
        return Estimate(value, np.nan, np.nan, np.nan, n_starts)
    gaps = np.nan_to_num(a.values - b.values, nan=value)
    variance = _variance_of_pairs(model, a, b) + start_variance(model, gaps[model.starts])
    stderr = float(np.sqrt(variance + a.other_variance + b.other_variance))

    # An unseen outcome moves it where they act apart, or by leading to where they do.
    apart, shared = np.abs(a.visits - b.visits), np.minimum(a.visits, b.visits)
    gap, reach = float(np.ptp(gaps)), np.max([*a.noise.reach(model), *b.noise.reach(model)], axis=0)
    unseen = max(
        (np.maximum(apart * reach, shared * np.minimum(gap, reach)) / model.count).max(),
        span * apart.sum() / model.n_repeats,
        gap / n_starts if len(model.starts) > 1 else 0,
    )
    down, up = widened(z_score(confidence), stderr, unseen) + a.unresolved + b.unresolved[::-1]
    return Estimate(value, stderr, float(value - down), float(value + up), n_starts)


def _variance_of_pairs(model: Model, a: Influence, b: Influence) -> float:
    cells, of_a, of_b = a.cells, a.visits[model.pair], b.visits[model.pair]
    errors = of_a * a.noise.td_errors - of_b * b.noise.td_errors
    squares = model.total(errors**2 + (of_a - of_b) ** 2 * cells.scatter / cells.size)
    return float(np.sum(squares / model.count / (model.count - 1).clip(1)))


def _agree(one: Valuation, other: Valuation) -> bool:
    """Whether they act alike in every state that they come to."""
    model, ours, theirs = one.model, one.table.probabilities, other.table.probabilities
    rows = np.intersect1d(model.reached(model.probabilities(one.table)), model.state)
    states = [model.state_names[row] for row in rows.tolist()]
    return all(ours[state] == theirs[state] for state in states)
