"""Tests whether an environment has changed, from the sums of its earlier and its later steps."""

import math

import numpy as np
import scipy

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import ROUNDING, Array
from gym_loop._offline.mdp import EmpiricalMDP

_FALSE_ALARMS = 1e-5  # It is asked at every evaluation.
_LEAST_REWARDS = 20


def changed_rows(earlier: EmpiricalMDP, later: EmpiricalMDP) -> Array:
    """The states whose outcomes differ, given the action; row 0 if where episodes begin does.

    Both must number states and actions alike.
    """
    old, new = earlier.cells, later.cells
    if not (len(old.size) and len(new.size)):
        return np.zeros(0, dtype=int)
    state, action, next_state = (np.append(a, b) for a, b in zip(old[:3], new[:3], strict=True))
    pair = factorize(state.astype(np.int64) * len(later.action_names) + action)[1]
    keys, cell = factorize(pair * (len(later.state_names) + 1) + next_state + 1)
    example = np.empty(len(keys), dtype=np.intp)
    example[cell] = np.arange(len(cell))

    def by_period(old_column: Array, new_column: Array) -> Array:
        table = np.zeros((2, len(keys)))
        table[0, cell[: len(old_column)]] = old_column
        table[1, cell[len(old_column) :]] = new_column
        return table

    sizes, pair_of_cell = by_period(old.size, new.size), pair[example]
    evidence = log_likelihood_ratio(
        sizes, np.array([np.bincount(pair_of_cell, x)[pair_of_cell] for x in sizes])
    )

    # Half the square of a z-score, with the greater of the two variances for both.
    gap = np.diff(by_period(old.reward, new.reward), axis=0)[0]
    variance = (by_period(old.scatter, new.scatter) / sizes.clip(1)).max(axis=0)
    variance += (ROUNDING * np.abs(by_period(old.reward, new.reward)).max(axis=0)) ** 2 + 1e-300
    of_rewards = gap**2 / variance / (1 / sizes.clip(1)).sum(axis=0) / 2
    enough = sizes.min(axis=0) >= _LEAST_REWARDS
    evidence = np.maximum(evidence, np.where(enough, of_rewards / 2, 0))  # Halved, for skew.

    # By chance, all of m rewards lie below all of n others once in C(m + n, m) orders.
    least, greatest = by_period(old.least, new.least), by_period(old.greatest, new.greatest)
    apart = least.max(axis=0) - greatest.min(axis=0) > ROUNDING * np.abs(greatest).max(axis=0)
    log_orders = -np.log1p(sizes.sum(axis=0)) - scipy.special.betaln(sizes[0] + 1, sizes[1] + 1)
    evidence = np.maximum(evidence, np.where(apart, log_orders, 0))

    starts = np.zeros((2, len(later.start_counts)))
    starts[0, : len(earlier.start_counts)] = earlier.start_counts
    starts[1] = later.start_counts
    of_starts = log_likelihood_ratio(starts, starts.sum(axis=1, keepdims=True))
    threshold = math.log((2 * len(keys) + starts.shape[1]) / _FALSE_ALARMS)
    rows = np.unique(state[example][evidence > threshold])
    return np.append(rows, 0) if of_starts.max() > threshold else rows


def has_other_time_limit(earlier: EmpiricalMDP, later: EmpiricalMDP) -> bool:
    """Whether later episodes outlast the earlier time limit, or are truncated at another length."""
    old, new = earlier.episode_lengths, later.episode_lengths
    if old.n_truncated_at_longest > 1 and new.longest > old.longest:
        return True
    return new.n_truncated_at_longest > 1 and new.longest < old.longest


def log_likelihood_ratio(k: Array, n: Array) -> Array:
    """The evidence that k events in n steps had another probability in each of two periods.

    It is half the G statistic.
    """
    ratio: Array = binomial_fit(k, n).sum(axis=0) - binomial_fit(k.sum(axis=0), n.sum(axis=0))
    return ratio


def binomial_fit(k: Array, n: Array) -> Array:
    """The greatest log likelihood of k events in n steps."""
    fit: Array = scipy.special.xlogy(k, k / n.clip(1)) + scipy.special.xlogy(
        n - k, 1 - k / n.clip(1)
    )
    return fit
