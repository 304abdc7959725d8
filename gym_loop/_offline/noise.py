"""The noise of each state and action, and how it reaches a policy's metrics. See docs/method.md."""

from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._offline.mdp import Cells, EmpiricalMDP
from gym_loop._policies.base import PolicyTable

_SETTLED = 20


class Noise(NamedTuple):
    """The sampling noise of each pair's TD target: its reward, plus the value of where it leads.

    Attributes:
        mean: The target's.
        of_mean, of_one: The variance of that mean, and of one target.
        greatest: The greatest TD error of all.
        td_errors: By cell, the mean error that its steps bring to their pair's mean.
        local: In two rows, each pair's greatest TD error down and up, if it met an outcome of any
            action in its state.
    """

    mean: Array
    of_mean: Array
    of_one: Array
    greatest: float
    td_errors: Array
    local: Array

    @classmethod
    def of(cls, mdp: EmpiricalMDP, cells: Cells, ahead: Array) -> "Noise":
        """The noise of the MDP's ``cells``, with any rewards.

        ``ahead`` is the value that follows each cell.
        """
        pair, known, total = mdp.pair, cells.known, mdp.total
        mean_ahead = (total(ahead * known) / total(known).clip(1))[pair]
        gap = known * (ahead - mean_ahead)
        target = cells.reward + ~cells.terminated * mean_ahead
        means = total(target) / mdp.count
        target -= means[pair]

        # A known step stands for those that were censored too: in the mean its gap counts more
        # than once, and in the spread its square does.
        stands_for, rewards = mdp.stands_for, cells.scatter / cells.size
        td_errors = target + stands_for * gap
        of_mean = total(td_errors**2 + rewards) / mdp.count
        squares = total(target**2 + stands_for * gap * (gap + 2 * target) + rewards)
        extremes = target + gap + np.array([cells.least, cells.greatest]) - cells.reward
        lowest, highest = np.full((2, len(mdp.state_names)), [[np.inf], [-np.inf]])
        np.minimum.at(lowest, cells.state, extremes[0] + means[pair])
        np.maximum.at(highest, cells.state, extremes[1] + means[pair])
        freedom = (mdp.count - 1).clip(1)
        return cls(
            means,
            of_mean / freedom,
            squares.clip(0) / freedom,
            float(np.abs(extremes).max(initial=0)),
            td_errors,
            np.array([means - lowest[mdp.state], highest[mdp.state] - means]),
        )

    def pooled(self, mdp: EmpiricalMDP) -> Array:
        """`of_mean`, where a pair that was seen once gets its state's noise, or else everyone's."""
        freedom = mdp.count - 1
        scatter = self.of_mean * mdp.count * freedom
        overall = scatter.sum() / max(freedom.sum(), 1)
        of_states = mdp.by_row(freedom)
        pooled = np.where(of_states > 0, mdp.by_row(scatter) / of_states.clip(1), overall)
        return np.where(freedom > 0, self.of_mean, pooled[mdp.state])

    def reach(self, mdp: EmpiricalMDP) -> Array:
        """The TD error, down and up, of an outcome that a pair has not shown.

        It may be any that its state has shown, or the greatest anywhere. That is as likely as the
        share of well-tried pairs with an outcome that came only once (Good, 1953).
        """
        settled = mdp.count >= _SETTLED
        rare = mdp.total(mdp.cells.size == 1)[settled] > 0
        novelty = np.where(settled, (1 + rare.sum()) / (1 + len(rare)), 1)
        reach: Array = np.maximum(self.local, self.greatest * novelty)
        return reach


class Influence(NamedTuple):
    """One metric of a policy. To first order, its error is Σ visits·noise over the pairs.

    Attributes:
        value: The metric: the mean of ``values`` over where episodes began.
        values: By row; NaN where there is none.
        visits: By pair.
        cells: The MDP's, with the rewards that the metric adds up.
        other_variance: What comes from neither the pairs nor the starts.
        span: The greatest TD error that an unseen outcome could have; 0 if nothing has varied.
        unsupported: How far down and up it could move by what the steps do not show.
    """

    value: float
    values: Array
    visits: Array
    cells: Cells
    noise: Noise
    other_variance: float
    span: float
    unsupported: Array


def start_variance(mdp: EmpiricalMDP, at_starts: Array) -> float:
    """The variance that a mean over the start states has from the sampling of those states."""
    n = mdp.n_starts.sum()
    gaps = at_starts - mdp.n_starts @ at_starts / n
    return float(mdp.n_starts @ gaps**2 / n / max(n - 1, 1))


def choice_variances(
    mdp: EmpiricalMDP, table: PolicyTable, probabilities: Array, q: Array
) -> Array:
    """By row, the variance that a value has because the policy is known from sampled actions."""
    if not table.n_samples:
        return np.zeros(len(mdp.state_names))
    advantages = q - mdp.by_row(probabilities * q)[mdp.state]
    n_samples = [table.n_samples.get(state, np.inf) for state in mdp.state_names]
    variances: Array = mdp.by_row(probabilities * advantages**2) / n_samples
    return variances
