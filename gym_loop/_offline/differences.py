"""The difference between two policies on one model. See docs/method.md."""

import numpy as np

from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._offline.model import Model
from gym_loop._offline.noise import Influence, start_variance
from gym_loop._offline.valuation import Valuation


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
