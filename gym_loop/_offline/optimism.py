"""How far the steps that a policy was learnt from flatter it. See docs/method.md."""

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._offline.policy_model import PolicyModel
from gym_loop._steps.states import START

_ANTITHETIC_DRAWS = 100
_PAIRS_AT_ONCE = 2048
_FEW_STARTS = 10


def optimism(solved: PolicyModel) -> Array:
    """By position in its equations."""
    luck = _lucky_actions(solved)
    luck[START] += _practised_starts(solved)
    return luck


def _lucky_actions(solved: PolicyModel) -> Array:
    """What each value would gain by luck, if the policy were wholly greedy on these steps.

    That is the winner's curse (Smith and Winkler, 2006), by a parametric bootstrap: Σₛ d(s)·E[e(s,
    a*)], where e is each pair's noise, and a* is the best action once that is added.
    """
    model, own, rng = solved.model, solved.own, np.random.default_rng(0)
    # A pair that was seen once shows no noise of its own. It gets its state's, or else everyone's.
    freedom = model.count - 1
    scatter = solved.variances * model.count * freedom
    overall = scatter.sum() / max(freedom.sum(), 1)
    of_states = solved.by_state(freedom)
    pooled = np.where(of_states > 0, solved.by_state(scatter) / of_states.clip(1), overall)
    stderr = np.sqrt(np.where(freedom > 0, solved.variances, pooled[own]))

    n_states, n_actions = len(of_states), np.bincount(own, minlength=len(of_states))
    matters = (n_actions > 1) & (solved.by_state(stderr) > 0)
    luck = np.zeros(n_states)
    for n in np.unique(n_actions[matters]).tolist():
        pairs = np.flatnonzero((matters & (n_actions == n))[own]).reshape(-1, n)
        draws = rng.standard_normal((n, _ANTITHETIC_DRAWS))
        draws = np.concatenate([draws, -draws], axis=1)
        for some in np.array_split(pairs, -(-pairs.size // _PAIRS_AT_ONCE)):
            noise = stderr[some, None] * draws
            best = (solved.q[some, None] + noise).argmax(axis=1, keepdims=True)
            luck[own[some[:, :1]].ravel()] = np.take_along_axis(noise, best, 1).mean(axis=(1, 2))
    return solved.accumulated(luck.clip(0)).clip(0)


def _practised_starts(solved: PolicyModel) -> float:
    """A learner does best from where it has begun most often, and those starts also weigh most.

    By Robbins's formula, a fresh episode is worth what starts that came k − 1 times are, as often
    as the episodes seen began in a start that came k times. One that never came is taken for the
    worst state, or for worse still, as often as the policy takes an action that was never tried.
    """
    model, equations = solved.model, solved.equations
    positions = equations.positions(model.starts)
    known = equations.known[positions]
    if known.sum() < 2:
        return 0.0
    counts, values = model.n_starts[known], equations.values[positions[known]]
    fewer = float(equations.values[equations.known].min())
    if np.isfinite(least := model.rewards.returns(solved.gamma)[0]):
        untried = 1 - solved.probabilities.sum() / (len(equations.rows) - 1)
        fewer += untried * min(least - fewer, 0)
    if counts.min() > 1:
        fewer = float(values[counts == counts.min()].mean())
    total = 0.0
    for k in range(1, _FEW_STARTS + 1):
        if len(own := values[counts == k]):
            total += k * len(own) * (own.mean() - fewer)
            fewer = own.mean()
    return max(total / counts.sum(), 0.0)
