"""What a policy is worth on an empirical MDP, whoever took the steps. See docs/method.md."""

from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import plural, some
from gym_loop._intervals.interval import Interval, z_score
from gym_loop._intervals.pseudo_counts import PseudoCountCorrection, widened
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._intervals.summary import SMALL_SHARE, Summary
from gym_loop._offline.delta_method import DeltaMethod
from gym_loop._offline.diagnosis import Support, support_for
from gym_loop._offline.episodes import EpisodeValuation
from gym_loop._offline.maximisation_bias import bias_of_chosen_actions, practised_starts
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.noise import Influence, start_variance
from gym_loop._offline.policy_equations import PolicyEquations
from gym_loop._policies import policy_table
from gym_loop._policies.base import PolicyTable
from gym_loop._solve.equations import Errors
from gym_loop._steps.states import START

_USUAL = Interval(0.95)
_SWEEPS_FOR_ALL_ELSE = 600  # The discounted solve, the noise and the bias cost as much as these.
_CONFOUNDED_NOTE = Note(
    "policy_sees_more",
    "The states come from a state_fn. If the policy that took these steps saw more than the "
    "state, its actions look better than they are, and the mistakes may be false. "
    "evaluate_actions does not have this problem.",
)


class Valuation:
    """One policy on one empirical MDP. Each metric is worked out when it is first asked for.

    Args:
        mdp: The empirical MDP of the steps.
        policy: In any form that users give, or a `PolicyTable`; None for the one that took them.
        gamma: The discount factor.
        interval: The one that is wanted, unless a method is given another confidence.
        has_run: Whether the policy took some of the steps. What it does untried is then just an
            unseen outcome.
    """

    def __init__(
        self,
        mdp: EmpiricalMDP,
        policy: Any,
        gamma: float,
        interval: Interval = _USUAL,
        *,
        has_run: bool = False,
    ) -> None:
        self.mdp, self.gamma, self.interval, self._has_run = mdp, gamma, interval, has_run
        self.table = policy if isinstance(policy, PolicyTable) else table_of(mdp, policy)

    def estimate(self, metric: str, confidence: float, fitted: bool = False) -> Estimate:
        """The start ``"value"``, or an average over episodes.

        A ``fitted`` policy was learnt from these steps, which overrate it.
        """
        if metric != "value":
            return self.episodes.estimate(metric, confidence, fitted)
        solved, summary, at = self.solved, self.summary, [START]
        correction = summary.correction._replace(z=z_score(confidence))
        errors = DeltaMethod(solved, correction, summary.known).of_start()
        values, unsupported = solved.equations.values[at], solved.equations.unsupported[at]
        maximisation_bias = self.maximisation_bias[at] if fitted else 0
        bounds = lowered_bounds(correction, values, errors, unsupported, maximisation_bias)
        count, known = solved.equations.count[at], summary.known[at]
        return summary.tabulate(values, errors.stderr, bounds, count, known)[0]

    @cached_property
    def episodes(self) -> EpisodeValuation:
        """The policy's return, length and success rate within the time limit."""
        return EpisodeValuation(self.mdp, self.table)

    @property
    def work(self) -> int:
        """The work so far, in sweeps over one transition, which take about 4 ns each."""
        return self.episodes.work + _SWEEPS_FOR_ALL_ELSE * len(self.mdp.cells.size)

    def influence(self, metric: str) -> Influence | None:
        """The `Influence` of the start ``"value"`` or of an average over episodes; None if it has
        none.
        """
        if metric != "value":
            return self.episodes.influence(metric)
        solved, equations, correction = self.solved, self.solved.equations, self.summary.correction
        if not self.summary.known[START]:
            return None
        return Influence(
            float(equations.values[START]),
            solved.by_row(equations.values, equations.known),
            solved.occupancy[solved.position] * solved.probabilities,
            self.mdp.cells,
            solved.noise,
            float(solved.occupancy[1:] ** 2 @ solved.choice_variances[1:]),
            correction.span,
            np.full(2, equations.unsupported[START] * max(correction.unsupported or [0])),
        )

    @cached_property
    def support(self) -> Support:
        """Whether the diagnosis of the steps leaves this policy its values."""
        non_markov = self.solved.non_markov
        rests_on_suspects = (
            non_markov.any() and self.solved.equations.weight_on(non_markov)[START] > SMALL_SHARE
        )
        return support_for(self.mdp.diagnosis, self.table.has_memory, bool(rests_on_suspects))

    def notes(self) -> list[Note]:
        """The notes on the parts of the values that the steps do not support."""
        equations, summary = self.solved.equations, self.summary
        if self.solved.non_markov.any():  # The Markov check's note says why values are missing.
            return []
        shown = summary.shown()[1]
        notes = summary.notes(shown, self.mdp.origin.names)
        share = equations.unsupported[START] if equations.known[START] else 1
        explained = not equations.known[START] and len(summary.never_terminating(shown))
        if share >= 0.001 and not explained:
            text = (
                f"{min(share, 1):.1%} of the start value is unsupported: it rests on actions that "
                "were never tried, or on what would have come after the steps stop. The "
                "intervals allow for that. More steps, or more varied ones, would help."
            )
            if untried := self.solved.untried_states():
                text += (
                    f" An action of the policy was never tried in {plural(len(untried), 'state')} "
                    f"that it reaches ({self.mdp.origin.names.some(untried)})."
                )
            notes.insert(0, Note("unresolved", text))
        return notes

    @cached_property
    def solved(self) -> PolicyEquations:
        """The policy's discounted Bellman equations, solved."""
        return PolicyEquations(self.mdp, self.table, self.gamma)

    @cached_property
    def maximisation_bias(self) -> Array:
        """How much further down each state's interval reaches, if the policy is fitted."""
        solved, mdp, equations = self.solved, self.mdp, self.solved.equations
        of_pairs = bias_of_chosen_actions(
            mdp, solved.probabilities, solved.q, solved.noise.pooled(mdp)
        )
        maximisation_bias = solved.accumulated(
            solved.by_state(solved.probabilities * of_pairs)
        ).clip(0)
        values = solved.by_row(equations.values, equations.known)
        least, _ = mdp.rewards.returns(self.gamma)
        maximisation_bias[START] += practised_starts(mdp, solved.probabilities, values, least)
        return maximisation_bias

    @cached_property
    def summary(self) -> Summary:
        """The `Summary`, with a correction that also covers action values and untried actions."""
        solved, mdp, equations = self.solved, self.mdp, self.solved.equations
        summary = Summary(
            equations,
            mdp.state_names,
            mdp.rewards,
            mdp.n_steps,
            self.gamma,
            self.interval,
            count=solved.by_state(mdp.count * (solved.probabilities > 0)),
        )
        q = solved.q[solved.q_known(summary.endless)]
        values = np.append(equations.values[summary.known], q)
        summary.correction = summary.correction_for(values)
        if len(values) and (solved.q_unsupported.any() or equations.unsupported.any()):
            stand_ins = np.append(values, equations.values[equations.valued & ~summary.endless])
            sides = np.full(2, max(np.ptp(stand_ins), summary.correction.span))
            least, greatest = mdp.rewards.returns(solved.gamma)
            if (solved.has_untried and not self._has_run) or solved.non_markov.any():
                # An action that was never tried may be worse than any that was, and better too.
                far = np.array([stand_ins.max() - least, greatest - stand_ins.min()])
                sides = np.where(np.isfinite(far), np.maximum(far, sides), sides)
            summary.correction = summary.correction._replace(
                unsupported=(sides[0], sides[1]), outermost=(least, greatest)
            )
        return summary


def lowered_bounds(
    correction: PseudoCountCorrection,
    values: Array,
    errors: Errors,
    unsupported: Array,
    maximisation_bias: Array | float,
) -> tuple[Array, Array]:
    """The corrected bounds, with the lower one further down by the ``maximisation_bias``."""
    low, high = correction.bounds(values, errors, unsupported)
    return np.minimum(low, (low - maximisation_bias).clip(correction.possible[0])), high


def table_of(mdp: EmpiricalMDP, policy: Any) -> PolicyTable:
    """What a user's policy does in the empirical MDP's states; for None, what the steps did."""
    origin, tried, taken = mdp.origin, mdp.tried(), set(mdp.action_names)
    if policy is None:
        table = PolicyTable.from_counts(tried)._replace(
            notes=origin.policy_notes, has_memory=origin.facts.has_memory
        )
    else:
        table = policy_table(policy, origin, tried)
    if tried and all(map(taken.isdisjoint, table.probabilities.values())):
        raise ValueError(
            f"none of the policy's actions, such as {table.likeliest(mdp.keys[0][0])!r}, is "
            f"among those of the steps: {some(mdp.action_names[1:], repr)}"
        )
    if origin.state_fn and not origin.by_state and len(mdp.keys) > len(tried):
        return table._replace(notes=(*table.notes, _CONFOUNDED_NOTE))
    return table


def difference(one: Valuation, other: Valuation, confidence: float, by: str = "value") -> Estimate:
    """The estimate of one policy's metric minus another's, on the same empirical MDP.

    Their errors come from the same steps, and cancel where they act alike.

    ``by`` is the start ``"value"``, or one of the averages over an episode.
    """
    a, b, mdp = one.influence(by), other.influence(by), one.mdp
    if a is None or b is None:
        return NO_ESTIMATE
    span, n_starts = max(a.span, b.span), int(mdp.n_starts.sum())
    if _agree(one, other):
        # They can still differ in a state that nobody has met, which is as likely as one met once.
        novelty = np.count_nonzero(mdp.by_row(mdp.count) == 1) / mdp.n_steps
        half = float(span * min(novelty * a.visits.sum(), 1))
        return Estimate(0.0, 0.0, -half, half, n_starts)

    value = a.value - b.value
    if not span:
        return Estimate(value, np.nan, np.nan, np.nan, n_starts)
    gaps = np.nan_to_num(a.values - b.values, nan=value)
    variance = _variance_of_pairs(mdp, a, b) + start_variance(mdp, gaps[mdp.starts])
    stderr = float(np.sqrt(variance + a.other_variance + b.other_variance))

    # An unseen outcome moves it where they act apart, or by leading to where they do.
    apart, shared = np.abs(a.visits - b.visits), np.minimum(a.visits, b.visits)
    gap, reach = float(np.ptp(gaps)), np.max([*a.noise.reach(mdp), *b.noise.reach(mdp)], axis=0)
    unseen = max(
        (np.maximum(apart * reach, shared * np.minimum(gap, reach)) / mdp.count).max(),
        span * apart.sum() / mdp.n_repeats,
        gap / n_starts if len(mdp.starts) > 1 else 0,
    )
    down, up = widened(z_score(confidence), stderr, unseen) + a.unsupported + b.unsupported[::-1]
    return Estimate(value, stderr, float(value - down), float(value + up), n_starts)


def _variance_of_pairs(mdp: EmpiricalMDP, a: Influence, b: Influence) -> float:
    """The variance of a − b from the pairs: Σ (wₐ·eₐ − w_b·e_b)², with visits w and noise e."""
    cells, of_a, of_b = a.cells, a.visits[mdp.pair], b.visits[mdp.pair]
    errors = of_a * a.noise.td_errors - of_b * b.noise.td_errors
    squares = mdp.total(errors**2 + (of_a - of_b) ** 2 * cells.scatter / cells.size)
    return float(np.sum(squares / mdp.count / (mdp.count - 1).clip(1)))


def _agree(one: Valuation, other: Valuation) -> bool:
    """Whether two policies act alike in every state that they come to."""
    mdp, ours, theirs = one.mdp, one.table.probabilities, other.table.probabilities
    rows = np.intersect1d(mdp.reached(mdp.probabilities(one.table)), mdp.state)
    states = [mdp.state_names[row] for row in rows.tolist()]
    return all(ours[state] == theirs[state] for state in states)
