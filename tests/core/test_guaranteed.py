import copy
import math

import numpy as np
import pytest

from gym_loop import LoopEstimator, MarkovRewardProcess, ModelBasedEstimator, bounds, evaluate
from testbed.envs import RIGHT, RIVER, optimal
from tests.support import assert_covers, assert_rate_at_most


@pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
@pytest.mark.parametrize(
    ("env_id", "gamma", "return_range"), [(RIVER, 0.9, (0, 10)), ("FrozenLake-v1", 0.99, (0, 1))]
)
def test_it_holds_at_every_look_with_cuts_streams_and_workers(kind, env_id, gamma, return_range):
    process = MarkovRewardProcess.from_env(env_id, optimal(env_id))
    truth, runs, failures = process.values(gamma), 20, 0
    for run in range(runs):
        workers, missed = [kind(gamma), kind(gamma)], False
        paths = [process.sample(3000, [run, i]) for i in range(4)]
        for path in paths:
            path[4][36::37] = True
        first = 0
        for last in (1, 2, 5, 20, 100, 300, 1000, 2000, 3000):
            for i, path in enumerate(paths):
                workers[i % 2].update_batch(*(column[first:last] for column in path), stream=i)
            first, merged = last, copy.deepcopy(workers[0])
            merged.merge(workers[1])
            result = merged.estimate(interval="guaranteed", return_range=return_range)
            given = {s: x for s, x in result.items() if not math.isnan(x.value)}
            missed |= any(not x.low <= truth[s] <= x.high for s, x in given.items())
        assert len(given) == len(result) > 0  # Only the first few steps may leave a state no value.
        failures += missed
        if kind is LoopEstimator and env_id == RIVER:
            assert result[4].half_width < return_range[1] / 4  # It says something.
    assert_rate_at_most(failures, runs, 0.05)


def test_it_holds_where_the_default_interval_cannot_see_a_rare_reward():
    estimator = LoopEstimator(0)
    estimator.update_batch([0] * 200, [0, 0.001] * 100, [0] * 200)
    truth = 0.0005 + 0.01  # A reward of 1 with a chance of 1% is missed in 13% of such runs.
    assert estimator.estimate().start.high < truth
    assert_covers(estimator.estimate(interval="guaranteed", return_range=(0, 1)).start, truth)


def test_it_is_40_times_tighter_than_theorem_4_2():
    result = evaluate(RIGHT, RIVER, interval="guaranteed", return_range=(0, 100), seed=0)
    for estimate in result.values():
        half = max(estimate.high - estimate.value, estimate.value - estimate.low)
        assert bounds.error_after_loops(estimate.count, 0.99) >= 40 * half


@pytest.mark.parametrize("interval", ["normal", "guaranteed"])
@pytest.mark.parametrize("return_range", [(0, 1), (0, 25), (10, 100), (-50, 0)])
def test_data_that_contradicts_the_range_is_an_error(interval, return_range):
    with pytest.raises(ValueError, match="contradicts return_range"):
        evaluate(RIGHT, RIVER, n_steps=5000, interval=interval, return_range=return_range, seed=0)


@pytest.mark.parametrize("option", [{"window": 100}, {"smoothing": 1.0}])
def test_it_is_refused_where_it_has_no_proof(option):
    with pytest.raises(ValueError, match="{}={}".format(*next(iter(option.items())))):
        ModelBasedEstimator(0.9, **option).estimate(interval="guaranteed", return_range=(0, 1))


def test_a_declared_range_widens_the_default_interval():
    estimator = evaluate("random", RIVER, n_steps=2000, seed=0).estimator
    widths = [estimator.estimate(return_range=r).start.half_width for r in (None, (0, 100))]
    assert np.diff(widths) > 0
