"""The finite-sample bounds of Dai and Walter, for rewards from 0 to ``r_max``.

Each holds with probability at least ``1 - delta``. The paper states their rates; docs/theory.md
derives these constants. ``tau`` is a state's maximal expected hitting time τ, from
`MarkovRewardProcess.max_hitting_times`. A bound that says nothing is infinite.
"""

import math as _math
from collections.abc import Iterable as _Iterable

import scipy

from gym_loop._base import checks as _checks

__all__ = [
    "error_after_loops",
    "error_after_steps",
    "max_error_after_steps",
    "return_time_tail",
    "visits_after_steps",
    "waiting_time",
]


def error_after_loops(
    n_loops: int, gamma: float, *, r_max: float = 1.0, delta: float = 0.05
) -> float:
    """Theorem 4.2: the error is at most (1 + γ)·r_max/(1 − γ)² · √(ln(4/δ)/2n) after n loops.

    Args:
        n_loops: The number of finished loops.
        gamma: The discount factor, below 1.
        r_max: The greatest reward.
        delta: The probability that the bound fails.

    >>> round(error_after_loops(10_000, gamma=0.9), 2)
    2.81
    """
    n, gamma = _checks.as_count("n_loops", n_loops), _checks.as_gamma(gamma)
    r_max, delta = _checks.as_positive("r_max", r_max), _checks.as_probability("delta", delta)
    if n == 0 or gamma == 1:
        return _math.inf
    return (1 + gamma) * r_max / (1 - gamma) ** 2 * _math.sqrt(_math.log(4 / delta) / (2 * n))


def return_time_tail(t: float, tau: float) -> float:
    """Lemma 4.3: a return takes t steps or more with probability at most e·exp(−t/(e·τ)).

    Args:
        t: The number of steps.
        tau: The state's maximal expected hitting time.
    """
    t = _checks.as_positive("t", t, or_zero=True)
    return min(_math.exp(1 - t / (_math.e * _as_tau(tau))), 1.0)


def waiting_time(n_visits: int, tau: float, *, delta: float = 0.05) -> float:
    """Corollary 4.4: the n-th visit comes before step e·n·τ·ln(e·n/δ).

    Args:
        n_visits: The number of visits to the state.
        tau: The state's maximal expected hitting time.
        delta: The probability that the bound fails.
    """
    n, delta = _checks.as_count("n_visits", n_visits, 1), _checks.as_probability("delta", delta)
    return _math.e * n * _as_tau(tau) * _math.log(_math.e * n / delta)


def visits_after_steps(n_steps: int, tau: float, *, delta: float = 0.05) -> int:
    """The inverse of `waiting_time`: T steps hold at least ⌊T/(e·τ·W(T/(δ·τ)))⌋ visits.

    Args:
        n_steps: The number of steps.
        tau: The state's maximal expected hitting time.
        delta: The probability that the bound fails.
    """
    steps, tau = _checks.as_count("n_steps", n_steps), _as_tau(tau)
    delta = _checks.as_probability("delta", delta)
    if steps <= _math.e * delta * tau:
        return 0
    return int(steps / (_math.e * tau * scipy.special.lambertw(steps / (delta * tau)).real))


def error_after_steps(
    n_steps: int, tau: float, gamma: float, *, r_max: float = 1.0, delta: float = 0.05
) -> float:
    """Theorem 4.5: the error of one state after T steps, from the loops that they must hold.

    Args:
        n_steps: The number of steps.
        tau: The state's maximal expected hitting time.
        gamma: The discount factor, below 1.
        r_max: The greatest reward.
        delta: The probability that the bound fails.
    """
    half = _checks.as_probability("delta", delta) / 2
    n_loops = max(visits_after_steps(n_steps, tau, delta=half) - 1, 0)
    return error_after_loops(n_loops, gamma, r_max=r_max, delta=half)


def max_error_after_steps(
    n_steps: int, taus: _Iterable[float], gamma: float, *, r_max: float = 1.0, delta: float = 0.05
) -> float:
    """Corollary 4.6: the greatest error over all states, given the τ of each.

    Args:
        n_steps: The number of steps.
        taus: The maximal expected hitting time of each state.
        gamma: The discount factor, below 1.
        r_max: The greatest reward.
        delta: The probability that the bound fails.
    """
    if not isinstance(taus, _Iterable) or not (times := [_as_tau(tau) for tau in taus]):
        raise ValueError(f"taus must hold the maximal hitting time of every state, got {taus!r}")
    share = _checks.as_probability("delta", delta) / len(times)
    return error_after_steps(n_steps, max(times), gamma, r_max=r_max, delta=share)


def _as_tau(value: float) -> float:
    if not (tau := _checks.as_number("tau", value)) >= 1:
        raise ValueError(f"tau is a number of steps and must be 1 or more, got {value!r}")
    return tau
