"""What estimates allow for outcomes that a policy has not met yet. See docs/method.md.

Each episode is a *trial*: one chance for such an outcome to show. If it is like one that other
policies have met, the intervals allow for it. If not, only enough trials can rule it out.
"""

import math
from dataclasses import replace

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._intervals.interval import z_score
from gym_loop._intervals.results import Estimate

STEPS_PER_TRIAL = 100  # Where episodes do not end.
RARE = 0.05  # A race rules out any outcome, however large, that has this share of the trials.


def unseen_share(n_trials: float, risk: float) -> float:
    """The greatest share of an outcome that so many trials miss with the probability ``risk``.

    >>> round(unseen_share(59, 0.05), 3)
    0.05
    """
    return 1 - risk ** (1 / n_trials) if n_trials else 1.0


def trials_needed(risk: float) -> int:
    """The number of trials that miss a `RARE` outcome with at most the probability ``risk``.

    >>> trials_needed(0.05), trials_needed(0.025)
    (59, 72)
    """
    return math.ceil(math.log(risk) / math.log1p(-RARE))


def trials_worth(visits: Array, counts: Array, untried: float, risk: float) -> float:
    """The episodes of a policy that would rule out as much as the steps of all have.

    An outcome with the probability ε in each pair comes Σ visits·ε times an episode, and has been
    missed with the probability Π(1 − ε)^counts. If that is ``risk``, the sum is greatest where
    1 − ε is in proportion to counts/visits.

    Args:
        visits: By pair of state and action, the policy's in an episode.
        counts: The steps that have tried each.
        untried: The share of its episodes that come to a pair which none has.
        risk: Of having missed the outcome.

    >>> round(trials_worth(np.array([1.0, 2.0]), np.array([500, 1000]), 0, 0.05))
    500
    """
    visits, counts = visits[visits > 0], counts[visits > 0]
    order = np.argsort(counts / visits)
    logs = np.cumsum((counts * np.log(visits / counts))[order])
    factor = np.exp((logs + math.log(risk)) / np.cumsum(counts[order])).max()
    return float(-math.log(risk) / ((visits - factor * counts).clip(0).sum() + untried))


def reach(
    estimate: Estimate, extremes: Array, possible: tuple[float, float], of_all: Array
) -> tuple[float, float]:
    """How far below and above an estimate an unseen outcome may lie.

    It may be that of any policy that sometimes does as this one does. And as far as any policy has
    gone, this one may earn nothing, or get stuck on one of its own rewards. So how bad a hopeless
    arm is costs the others nothing.

    Args:
        estimate: From the policy's own run.
        extremes: The least and greatest of its outcomes.
        possible: What its own rewards could add up to.
        of_all: A row of extremes for each policy, with NaN where it has none.
    """
    least, greatest = extremes
    alike = of_all[(of_all[:, 0] <= greatest) & (of_all[:, 1] >= least)]
    stuck = np.clip([0, *possible], np.nanmin(of_all), np.nanmax(of_all))
    outcomes = np.concatenate([[estimate.value], alike.ravel(), stuck])
    down, up = estimate.value - outcomes.min(), outcomes.max() - estimate.value
    rounding = 1e-9 * abs(estimate.value)
    if estimate.half_width > 0 or down + up > rounding:
        return down, up
    # Nothing like it has varied, so the data gives no scale but these.
    sizes = abs(estimate.value), np.nanmax(of_all) - np.nanmin(of_all)
    size = min((size for size in sizes if size > rounding), default=1.0)
    return size, size


def allowing_for(
    estimate: Estimate, reach: tuple[float, float], n_trials: float, confidence: float
) -> Estimate:
    """The estimate, with an interval that holds if the trials have missed an outcome within
    ``reach``.

    Each side is at least √((z·stderr)² + (q·reach)²), where q is the `unseen_share`.
    """
    stderr, share = (
        float(np.nan_to_num(estimate.stderr)),
        unseen_share(n_trials, (1 - confidence) / 2),
    )
    # No mean lies beyond the outcomes.
    down, up = np.minimum(np.hypot(z_score(confidence) * stderr, share * np.array(reach)), reach)
    low, high = (
        np.fmin(estimate.low, estimate.value - down),
        np.fmax(estimate.high, estimate.value + up),
    )
    return replace(estimate, stderr=stderr, low=float(low), high=float(high))
