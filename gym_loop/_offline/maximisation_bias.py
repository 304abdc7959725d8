"""Maximisation bias: how far the steps that a policy was learnt from overrate it."""

import numpy as np
import scipy

from gym_loop._base.checks import Array
from gym_loop._offline.mdp import EmpiricalMDP

_ANTITHETIC_DRAWS = 100
_PAIRS_AT_ONCE = 2048
_FEW_STARTS = 10


def bias_of_chosen_actions(
    mdp: EmpiricalMDP, probabilities: Array, q: Array, variances: Array
) -> Array:
    """For each pair that a policy takes, how far its ``q`` is too high for having been chosen.

    That is the winner's curse (Smith and Winkler, 2006), by a parametric bootstrap.
    """
    stderr, maximisation_bias, rng = np.sqrt(variances), np.zeros(len(q)), np.random.default_rng(0)
    n_actions = np.bincount(mdp.state)[mdp.state]
    matters = (n_actions > 1) & (mdp.by_row(probabilities * stderr) > 0)[mdp.state]
    for n in np.unique(n_actions[matters]).tolist():
        of_states = np.flatnonzero(matters & (n_actions == n)).reshape(-1, n)
        draws = rng.standard_normal((n, _ANTITHETIC_DRAWS))
        draws = np.concatenate([draws, -draws], axis=1)
        states, taken = np.nonzero(probabilities[of_states] * stderr[of_states])
        # A line for each pair that is taken: that pair, and then its rivals.
        lines = of_states[states[:, None], (taken[:, None] + np.arange(n)) % n]
        for some in np.array_split(lines, -(-lines.size // _PAIRS_AT_ONCE)):
            maximisation_bias[some[:, 0]] = _bias_of_first_action(q[some], stderr[some], draws)
    return maximisation_bias


def _bias_of_first_action(q: Array, stderr: Array, draws: Array) -> Array:
    """The bias of the first action on each line: the lesser of two estimates.

    One is what a wholly greedy learner gains in that state. The other is what this action could
    have gained, were it truly no better than its best rival. Then noise has carried it past all
    rivals, and has had its share in any lead that it shows.
    """
    noise = stderr[:, :, None] * draws
    drawn = q[:, :, None] + noise
    to_beat = drawn[:, 1:].max(axis=1)
    is_best = drawn == np.maximum(drawn[:, 0], to_beat)[:, None]
    # The estimates are already spread by noise, which hides a factor of √2 among equal actions.
    of_any = np.sqrt(2) * (noise * is_best).mean(axis=2).sum(axis=1)

    rival = np.arange(len(q)), 1 + q[:, 1:].argmax(axis=1)
    sigma, spread = stderr[:, 0], np.hypot(stderr[:, 0], to_beat.std(axis=1))
    hurdle = (to_beat.mean(axis=1) - q[rival]) / spread
    # Of a standard normal.
    mean_beyond = np.sqrt(2 / np.pi) / scipy.special.erfcx(hurdle / np.sqrt(2))
    of_lead = (q[:, 0] - q[rival]).clip(0) * (sigma / np.hypot(sigma, stderr[rival])) ** 2
    return np.asarray(np.minimum(of_any, sigma * (sigma / spread) * mean_beyond + of_lead).clip(0))


def practised_starts(mdp: EmpiricalMDP, probabilities: Array, values: Array, least: float) -> float:
    """The bias of the start value from a learner's doing best where it has begun most often.

    Those starts also weigh most in the mean.

    By Robbins's formula, a fresh episode is worth what starts that came k − 1 times are, as often
    as the episodes seen began in a start that came k times. One that never came is taken for the
    worst state, or for the ``least`` possible, as often as the policy takes an untried action.

    ``values`` go by row, with NaN where there is none.
    """
    known = ~np.isnan(values[mdp.starts])
    if known.sum() < 2:
        return 0.0
    counts, at_starts = mdp.n_starts[known], values[mdp.starts][known]
    fewer = float(np.nanmin(values))
    if np.isfinite(least):
        untried = 1 - probabilities.sum() / len(np.unique(mdp.state))
        fewer += untried * min(least - fewer, 0)
    if counts.min() > 1:
        fewer = float(at_starts[counts == counts.min()].mean())
    total = 0.0
    for k in range(1, _FEW_STARTS + 1):
        if len(values_of_k := at_starts[counts == k]):
            total += k * len(values_of_k) * (values_of_k.mean() - fewer)
            fewer = values_of_k.mean()
    return max(total / counts.sum(), 0.0)
