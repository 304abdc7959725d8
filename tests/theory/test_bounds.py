"""Each bound holds in simulation at its stated rate."""

import math

import numpy as np
import pytest

from gym_loop import LoopEstimator, MarkovRewardProcess, bounds
from tests.support import assert_rate_at_most

# Fast mixing and a small gamma make the bounds as nearly tight as they get.
PROCESS = MarkovRewardProcess([[0.3, 0.7], [0.6, 0.4]], [0, 1])
TAUS, GAMMA, STEPS, RUNS = PROCESS.max_hitting_times(), 0.3, 3000, 200


@pytest.fixture(scope="module")
def paths():
    return [PROCESS.sample(STEPS, seed) for seed in range(RUNS)]


def errors(path, n_steps=STEPS):
    estimator = LoopEstimator(GAMMA)
    estimator.update_batch(*(column[:n_steps] for column in path))
    return np.abs([estimator.value(0), estimator.value(1)] - PROCESS.values(GAMMA))


def test_error_after_loops(paths):
    bound = bounds.error_after_loops(100, GAMMA)
    misses = sum(errors(path, np.flatnonzero(path[0] == 0)[100])[0] > bound for path in paths)
    assert_rate_at_most(misses, RUNS, 0.05)
    assert bound == pytest.approx(1.3 / 0.49 * math.sqrt(math.log(80) / 200))


@pytest.mark.parametrize("t", [1, 8, 20])
def test_return_time_tail(paths, t):
    times = np.concatenate([np.diff(np.flatnonzero(path[0] == 0)) for path in paths])
    assert_rate_at_most((times >= t).sum(), len(times), bounds.return_time_tail(t, TAUS[0]))
    assert bounds.return_time_tail(2 * math.e * 5, 5) == pytest.approx(1 / math.e)


def test_waiting_time_and_its_inverse(paths):
    wait, visits = bounds.waiting_time(10, TAUS[1]), bounds.visits_after_steps(STEPS, TAUS[1])
    assert_rate_at_most(sum(np.flatnonzero(p[0])[9] >= wait for p in paths), RUNS, 0.05)
    assert_rate_at_most(sum(p[0].sum() < visits for p in paths), RUNS, 0.05)
    assert bounds.waiting_time(visits, TAUS[1]) <= STEPS < bounds.waiting_time(visits + 1, TAUS[1])


def test_errors_after_steps(paths):
    found = np.array([errors(path) for path in paths])
    one = bounds.error_after_steps(STEPS, TAUS[0], GAMMA)
    every = bounds.max_error_after_steps(STEPS, TAUS, GAMMA)
    assert one < every < 1 / (1 - GAMMA)  # Both say something.
    assert_rate_at_most((found[:, 0] > one).sum(), RUNS, 0.05)
    assert_rate_at_most((found.max(axis=1) > every).sum(), RUNS, 0.05)


def test_a_bound_that_says_nothing_is_infinite():
    assert bounds.error_after_loops(0, 0.9) == bounds.error_after_loops(9, 1) == math.inf
    assert bounds.error_after_steps(10**6, math.inf, 0.9) == math.inf


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"delta.*95"):
        bounds.waiting_time(1, 2, delta=95)
    with pytest.raises(ValueError, match=r"tau.*0\.5"):
        bounds.visits_after_steps(10, 0.5)
