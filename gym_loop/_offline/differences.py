"""The difference between two policies' start values on one model. See docs/method.md."""

import numpy as np

from gym_loop._intervals.allowance import widened
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._offline.policy_model import PolicyModel
from gym_loop._offline.valuation import Valuation
from gym_loop._steps.states import START


def difference(one: Valuation, other: Valuation, confidence: float) -> Estimate:
    """Their errors come from the same steps, and cancel where they act alike."""
    if not (one.summary.known[START] and other.summary.known[START]):
        return NO_ESTIMATE
    a, b, model = one.solved, other.solved, one.solved.model
    span, z = max(x.summary.allowance.span for x in (one, other)), z_score(confidence)
    n_starts = int(model.n_starts.sum())
    visits_a, visits_b = (x.occupancy[x.own] * x.probabilities for x in (a, b))
    if _agree(a, b):
        # They can still differ in a state that nobody has met, which is as likely as one met once.
        novelty = np.count_nonzero(a.by_state(model.count) == 1) / model.n_steps
        half = float(span * min(novelty * visits_a.sum(), 1))
        return Estimate(0.0, 0.0, -half, half, n_starts)

    value = float(a.equations.values[START] - b.equations.values[START])
    both_known = a.equations.known & b.equations.known
    gaps = np.where(both_known, a.equations.values - b.equations.values, value)
    at_starts = gaps[a.equations.positions(model.starts)]
    variance = model.variance_of_difference(visits_a, a.noise, visits_b, b.noise)
    variance += float(model.n_starts @ (at_starts - value) ** 2) / n_starts / max(n_starts - 1, 1)
    variance += sum(float(x.occupancy[1:] ** 2 @ x.choice_variances[1:]) for x in (a, b))

    # An unseen outcome moves it where they act apart, or by leading to where they do.
    apart, shared = np.abs(visits_a - visits_b), np.minimum(visits_a, visits_b)
    gap, greatest = float(np.ptp(gaps)), max(a.noise.greatest, b.noise.greatest)
    reach = np.maximum(np.maximum(a.noise.local, b.noise.local), greatest * model.novelty)
    unseen = max(
        (np.maximum(apart * reach, shared * np.minimum(gap, reach)) / model.count).max(),
        span * apart.sum() / model.n_repeats,
        gap / n_starts if len(model.starts) > 1 else 0,
    )
    stderr = float(np.sqrt(variance))
    if not span:
        return Estimate(value, np.nan, np.nan, np.nan, n_starts)
    unresolved = sum(
        x.solved.equations.unresolved[START] * max(x.summary.allowance.unresolved or [0])
        for x in (one, other)
    )
    half = float(widened(z, stderr, unseen) + unresolved)
    return Estimate(value, stderr, value - half, value + half, n_starts)


def _agree(a: PolicyModel, b: PolicyModel) -> bool:
    """Whether they act alike in every state that they come to."""
    ours, theirs = a.table.probabilities, b.table.probabilities
    differs = np.array([ours.get(state) != theirs.get(state) for state in a.states()])
    return not a.equations.leading_to(differs)[START]
