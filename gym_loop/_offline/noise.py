"""The noise of each state and action, and how it reaches a policy's figures. See docs/method.md."""

from typing import NamedTuple

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._offline.model import Cells, Model
from gym_loop._policies.base import PolicyTable

_SETTLED = 20


class Noise(NamedTuple):
    """Of each pair's TD target: its reward, and the value of where it leads.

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
    def of(cls, model: Model, cells: Cells, ahead: Array) -> "Noise":
        """``cells`` are the model's, with any rewards. ``ahead`` is the value that follows each."""
        pair, known, total = model.pair, cells.known, model.total
        mean_ahead = (total(ahead * known) / total(known).clip(1))[pair]
        gap = known * (ahead - mean_ahead)
        target = cells.reward + ~cells.terminated * mean_ahead
        means = total(target) / model.count
        target -= means[pair]

        # A known step stands for those that were censored too: in the mean its gap counts more
        # than once, and in the spread its square does.
        stands_for, rewards = model.stands_for, cells.scatter / cells.size
        td_errors = target + stands_for * gap
        of_mean = total(td_errors**2 + rewards) / model.count
        squares = total(target**2 + stands_for * gap * (gap + 2 * target) + rewards)
        extremes = target + gap + np.array([cells.least, cells.greatest]) - cells.reward
        lowest, highest = np.full((2, len(model.state_names)), [[np.inf], [-np.inf]])
        np.minimum.at(lowest, cells.state, extremes[0] + means[pair])
        np.maximum.at(highest, cells.state, extremes[1] + means[pair])
        freedom = (model.count - 1).clip(1)
        return cls(
            means,
            of_mean / freedom,
            squares.clip(0) / freedom,
            float(np.abs(extremes).max(initial=0)),
            td_errors,
            np.array([means - lowest[model.state], highest[model.state] - means]),
        )

    def pooled(self, model: Model) -> Array:
        """`of_mean`, where a pair that was seen once gets its state's noise, or else everyone's."""
        freedom = model.count - 1
        scatter = self.of_mean * model.count * freedom
        overall = scatter.sum() / max(freedom.sum(), 1)
        of_states = model.by_row(freedom)
        pooled = np.where(of_states > 0, model.by_row(scatter) / of_states.clip(1), overall)
        return np.where(freedom > 0, self.of_mean, pooled[model.state])

    def reach(self, model: Model) -> Array:
        """The TD error, down and up, of an outcome that a pair has not shown.

        It may be any that its state has shown, or the greatest anywhere. That is as likely as the
        share of well-tried pairs with an outcome that came only once (Good, 1953).
        """
        settled = model.count >= _SETTLED
        rare = model.total(model.cells.size == 1)[settled] > 0
        novelty = np.where(settled, (1 + rare.sum()) / (1 + len(rare)), 1)
        reach: Array = np.maximum(self.local, self.greatest * novelty)
        return reach


class Influence(NamedTuple):
    """One figure of a policy. To first order, its error is Σ visits·noise, over the pairs.

    Attributes:
        value: The figure: the mean of ``values`` over where episodes began.
        values: By row; NaN where there is none.
        visits: By pair.
        cells: The model's, with the rewards that the figure adds up.
        other_variance: What comes from neither the pairs nor the starts.
        span: The greatest TD error that an unseen outcome could have; 0 if nothing has varied.
        unresolved: How far down and up it could move by what the steps do not show.
    """

    value: float
    values: Array
    visits: Array
    cells: Cells
    noise: Noise
    other_variance: float
    span: float
    unresolved: Array


def start_variance(model: Model, at_starts: Array) -> float:
    """Of the mean of some values over where episodes began."""
    n = model.n_starts.sum()
    gaps = at_starts - model.n_starts @ at_starts / n
    return float(model.n_starts @ gaps**2 / n / max(n - 1, 1))


def choice_variances(model: Model, table: PolicyTable, probabilities: Array, q: Array) -> Array:
    """By row, that of a state's value, where the policy is known from a sample of its actions."""
    if not table.n_samples:
        return np.zeros(len(model.state_names))
    advantages = q - model.by_row(probabilities * q)[model.state]
    n_samples = [table.n_samples.get(state, np.inf) for state in model.state_names]
    variances: Array = model.by_row(probabilities * advantages**2) / n_samples
    return variances
