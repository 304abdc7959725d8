"""How the noise of each state and action reaches a policy's estimates. See docs/method.md."""

from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.pseudo_counts import PseudoCountCorrection
from gym_loop._offline.policy_equations import PolicyEquations
from gym_loop._solve.equations import Errors, greatest_products
from gym_loop._steps.states import START

_PAIRS_AT_ONCE = 2048
_PROBES = 100


class Spread(NamedTuple):
    """How some estimates take in the policy's own noise, each with a factor c for each state.

    Attributes:
        stderr: With that of the estimate's own pair, if it has one.
        unseen: On each side, the most that a pseudo-count in one state moves it.
        leverage: The most that a step of the policy weighs in it.
        direct: What a step of its own pair weighs.
        total: Σ|c|.
    """

    stderr: Array
    unseen: Array
    leverage: Array
    direct: Array
    total: Array


class DeltaMethod:
    """The standard errors of a policy's values, action values and advantages.

    To first order, each estimate is linear in the noise of the pairs, which is independent.
    """

    def __init__(
        self, solved: PolicyEquations, correction: PseudoCountCorrection, known: Array
    ) -> None:
        self._solved, self._correction = solved, correction
        equations, weights = solved.equations, solved.weights
        self._variances = solved.by_state(solved.probabilities**2 * solved.noise.of_mean)
        self._variances += solved.choice_variances
        echoes = correction.echoes(equations, known) * equations.count * weights
        with np.errstate(divide="ignore"):
            count = np.where(weights > 0, 1 / weights, 0)
        self._unseen = weights * self._outcomes(equations.values, count, echoes)

    def of_start(self) -> Errors:
        """The errors of the start value alone, which take one solve."""
        return Errors(*self._through(self._solved.occupancy[None])[:2])

    def of_all(self) -> tuple[Errors, Errors, Spread]:
        """The errors of the state values and of the action values, and the spread of the
        advantages.
        """
        solved, count = self._solved, self._solved.mdp.count
        values, q, advantages = self._exactly() if solved.equations.is_small else self._by_probes()
        start = self.of_start()
        values.stderr[START], values.unseen[:, START] = start.stderr[0], start.unseen[:, 0]
        of_pair = q.direct * self._outcomes(solved.q, count, 1 / count)
        return values, Errors(q.stderr, np.maximum(q.unseen, of_pair)), advantages

    def unseen_in(self, spread: Spread, own_error: Array | float) -> Array:
        """What a pseudo-count moves a difference by, such as an advantage.

        The span of all values is far more than one action's outcome varies. So the pseudo-count is
        as large as the greatest TD error that any pair has shown, ``own_error`` in the estimate's
        own pair; or it has the whole span, but is as rare as all steps together show it to be.
        """
        solved, span = self._solved, self._correction.span
        seen = np.maximum(solved.noise.greatest * spread.leverage, own_error * spread.direct)
        unseen: Array = np.maximum(seen, span * (1 + spread.total) / solved.mdp.n_repeats)
        return unseen

    def _outcomes(self, values: Array, count: Array, echoes: Array) -> Array:
        """The TD error of a pseudo-count in each row.

        Its reward varies as those of one transition have, or fully but at the rate of one in all
        steps.
        """
        mdp, full = self._solved.mdp, self._correction.reward_range
        spread = (mdp.cells.greatest - mdp.cells.least).max(initial=0)
        rewards = np.maximum(spread, full * np.minimum(count / mdp.n_repeats, 1))
        return self._correction.outcomes(values, count, echoes, rewards)

    def _through(self, factors: Array) -> Spread:
        """The spread of estimates that weigh each state's noise by a row of ``factors``."""
        sizes = np.abs(factors)
        *unseen, leverage = greatest_products(
            sizes, np.array([*self._unseen, self._solved.weights])
        )
        stderr = np.sqrt(factors**2 @ self._variances)
        return Spread(stderr, np.array(unseen), leverage, np.zeros(len(stderr)), sizes.sum(axis=1))

    def _exactly(self) -> tuple[Errors, Spread, Spread]:
        """All errors from the dense inverse.

        An estimate's error is its own pair's noise, plus c times the policy's noise in each state.
        """
        solved, equations = self._solved, self._solved.equations
        visits = equations.inverse_rows(np.arange(len(equations.rows))) * equations.count
        q: list[Spread] = []
        advantages: list[Spread] = []
        for first in range(0, len(solved.q), _PAIRS_AT_ONCE):
            some = slice(first, first + _PAIRS_AT_ONCE)
            states, ahead = solved.position[some], solved.onward[some] @ visits
            for found, c in ((q, ahead), (advantages, ahead - visits[states])):
                indirect = self._through(c)
                # If the policy takes this action, the pair's own noise comes that way too.
                echo = c[np.arange(len(states)), states] * solved.probabilities[some]
                variance = indirect.stderr**2 + (1 + 2 * echo) * solved.noise.of_mean[some]
                direct = np.abs(1 + echo) / solved.mdp.count[some]
                found.append(indirect._replace(stderr=np.sqrt(variance.clip(0)), direct=direct))
        return Errors(*self._through(visits)[:2]), _joined(q), _joined(advantages)

    def _by_probes(self) -> tuple[Errors, Spread, Spread]:
        """All errors of a large system, from random draws of the noise through the equations."""
        solved, equations, rng = self._solved, self._solved.equations, np.random.default_rng(0)
        n_pairs, n_states = len(solved.q), len(equations.rows)
        squares = [np.zeros(size) for size in (n_states, n_pairs, n_pairs)]
        for _ in range(_PROBES):
            noise = np.sqrt(solved.noise.of_mean) * rng.standard_normal(n_pairs)
            choices = np.sqrt(solved.choice_variances) * rng.standard_normal(n_states)
            values = solved.accumulated(solved.by_state(solved.probabilities * noise) + choices)
            q = noise + solved.onward @ values
            for total, error in zip(squares, (values, q, q - values[solved.position]), strict=True):
                total += error**2
        # Two standard errors of the probes' own sampling are added.
        values, q, advantages = (
            np.sqrt(total / _PROBES * (1 + 2 * np.sqrt(2 / _PROBES))) for total in squares
        )
        unseen = np.array([equations.rough_leverage(x * equations.count) for x in self._unseen])
        ahead, direct = (solved.onward @ unseen.T).T, 1 / solved.mdp.count
        horizons = solved.accumulated(np.ones(n_states))
        total, leverage = solved.onward @ horizons, solved.weights[solved.position]
        return (
            Errors(values, unseen),
            Spread(q, ahead, leverage, direct, total),
            Spread(advantages, ahead, leverage, direct, total + horizons[solved.position]),
        )


def _joined(parts: list[Spread]) -> Spread:
    return Spread(*[np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)])
