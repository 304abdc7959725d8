"""Inputs at the edges, where a number could go wrong silently."""

import itertools
import math
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest

from gym_loop import LoopEstimator, MarkovRewardProcess, ModelBasedEstimator
from testbed.envs import RIGHT, RIVER
from tests.support import SURE, assert_covers, assert_same, codes

pytestmark = pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
RIVER_PROCESS = MarkovRewardProcess.from_env(RIVER, RIGHT)


def fed(estimator, columns, stepwise=False):
    if stepwise:
        for step in zip(*(np.asarray(column).tolist() for column in columns), strict=True):
            estimator.update(*step)
    else:
        estimator.update_batch(*columns)
    return estimator


def river_with_cuts(n_steps):
    states, rewards, next_states, terminated, _ = RIVER_PROCESS.sample(n_steps, 0)
    return states, rewards, next_states, terminated, np.arange(n_steps) % 50 == 49


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("gamma", [0, 1e-9, 0.999999, 1])
def test_extreme_gammas(kind, gamma, stepwise):
    process = MarkovRewardProcess([[0.5, 0.4], [0.3, 0.6]], [1, -2])
    result = fed(kind(gamma), process.sample(20_000, 0), stepwise).estimate(confidence=SURE)
    for state, truth in enumerate(process.values(gamma)):
        assert_covers(result[state], truth)
        assert result[state].half_width < 2


@pytest.mark.parametrize("gamma", [0.999999, 1 - 1e-9])
def test_a_task_that_never_ends_with_gamma_near_1(kind, gamma):
    start = fed(kind(gamma), river_with_cuts(50_000)).estimate(confidence=SURE).start
    assert_covers(start, RIVER_PROCESS.values(gamma)[0])


def test_gamma_1_without_a_termination_has_no_value(kind):
    estimator = fed(kind(1), river_with_cuts(2000), stepwise=True)
    result = estimator.estimate()
    assert np.isnan([*result.to_array(6), result.start.value, estimator.value(3)]).all()
    assert "gamma is 1" in str(result)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (-1, 0), (1, 1e6)])
def test_values_and_errors_follow_the_rewards_scale_and_offset(kind, scale, offset, stepwise):
    states, rewards, *rest = river_with_cuts(5000)
    plain = fed(kind(0.9), (states, rewards, *rest)).estimate()
    moved = fed(kind(0.9), (states, rewards * scale + offset, *rest), stepwise).estimate()
    # Rounding costs about 1e-16 × 1e3 (between rebases) of values near 1e7.
    values = (moved.to_array(6) - offset * 10) / scale
    np.testing.assert_allclose(values, plain.to_array(6), atol=1e-5)
    errors = moved.to_array(6, "stderr") / abs(scale)
    np.testing.assert_allclose(errors, plain.to_array(6, "stderr"), atol=1e-5)


def test_one_state(kind):
    rewards = np.random.default_rng(0).normal(size=1000)
    start = fed(kind(0.9), ([0] * 1000, rewards, [0] * 1000)).estimate().start
    assert start.value == pytest.approx(rewards.mean() * 10)
    assert start.stderr == pytest.approx(rewards.std() / math.sqrt(1000) * 10)


def test_one_step_episodes_from_several_starts(kind):
    rng = np.random.default_rng(0)
    states = rng.integers(3, size=1000)
    rewards = states + rng.normal(size=1000)
    estimator = kind(0.9)
    estimator.begin_episode()
    result = fed(estimator, (states, rewards, states, [True] * 1000)).estimate()
    assert result.start.value == pytest.approx(rewards.mean())
    assert result.start.stderr == pytest.approx(rewards.std() / math.sqrt(1000))
    assert result[1].value == pytest.approx(rewards[states == 1].mean())


def test_runs_of_one_and_two_steps(kind):
    estimator = kind(0.9)
    estimator.update(0, 1, 1)
    assert math.isnan(estimator.estimate().start.value)
    assert "unresolved" in codes(estimator.estimate())
    estimator.update(1, 0, 0)
    start = estimator.estimate().start
    assert start.value == pytest.approx(1 / (1 - 0.81))
    assert start.half_width > start.value / 2


@pytest.mark.parametrize("reward", [0, -1, 0.1])
def test_constant_rewards_are_not_reported_as_certain(kind, reward):
    states, _, *rest = river_with_cuts(3000)
    estimator = fed(kind(0.99), (states, [reward] * 3000, *rest), stepwise=True)
    result = estimator.estimate()
    assert result.start.value == pytest.approx(reward * 100)
    assert math.isnan(result.start.low) and "do not vary" in str(result)
    assert estimator.estimate(return_range=(-100, 100)).start.half_width > 0


def test_a_million_states_and_more(kind):
    path = np.arange(1_000_201)
    with pytest.warns(UserWarning, match="max_states=1,000,000"):
        estimator = fed(kind(0.5), (path[:-1], path[:-1] % 2, path[1:]))
    result = estimator.estimate()
    assert len(result) == 1_000_000
    np.testing.assert_allclose(result.to_array(10**6), np.tile([2 / 3, 4 / 3], 500_000))


@pytest.mark.parametrize("window", [None, 200_000])
def test_ten_million_steps_neither_drift_nor_grow(kind, window):
    path = np.arange(100_003) % 3  # A cycle, which a whole number of batches keeps unbroken.
    columns, estimator = (path[:-1], 0.1 * path[:-1], path[1:]), kind(0.999, window=window)
    sizes = [len(pickle.dumps(fed(estimator, columns))) for _ in range(100)]
    assert estimator.n_steps > 10**7
    truth = (0.999 * 0.1 + 0.999**2 * 0.2) / (1 - 0.999**3)
    assert estimator.estimate()[0].value == pytest.approx(truth, rel=1e-10)
    assert max(sizes[50:]) <= 1.1 * max(sizes[:50])


def test_one_chosen_state_takes_constant_memory(kind):
    estimator = kind(0.99, states=[0])
    tracemalloc.start()
    for state in range(30_000):
        estimator.update(state, 1.0, state + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert estimator.value(0) == pytest.approx(100)


def test_a_window_forgets_everything_about_the_past(kind):
    states, rewards, *rest = river_with_cuts(8000)
    after_wild, after_calm = (
        fed(kind(0.9, window=2000), (states, np.where(np.arange(8000) < 5000, r, rewards), *rest))
        for r in (1e6, 0)
    )
    assert_same(after_wild.estimate(), after_calm.estimate())
    assert after_wild.n_steps == 8000
    assert 2000 <= after_wild.estimate().to_array(6, "count").sum() <= 2250


@pytest.mark.parametrize("n", [1, 300])
@pytest.mark.parametrize("huge", [1e12, -1e18, 1e100])
def test_a_huge_reward_spoils_nothing_that_comes_after_it(kind, huge, n):
    path = np.random.default_rng(0).integers(n, size=3001) + 1
    columns = (path[:-1], 1 + path[:-1] % 2, path[1:], [False] * 3000, np.arange(3000) % 50 == 49)
    spoilt = kind(0.99)
    spoilt.update(0, huge, path[0])
    found, clean = (fed(x, columns).estimate().to_array(n + 1)[1:] for x in (spoilt, kind(0.99)))
    np.testing.assert_allclose(found, clean, rtol=1e-7)


@pytest.mark.parametrize("stepwise", [False, True])
def test_a_window_forgets_old_states(kind, stepwise):
    path = np.repeat(np.arange(300), 11)
    columns = (path[:-1], path[:-1], path[1:])
    estimator = fed(kind(0.9, window=80, max_states=100), columns, stepwise)
    assert estimator.value(299) == pytest.approx(2990)
    assert_same(estimator.estimate(), fed(kind(0.9, window=80), columns).estimate())


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_large_ids_stay_apart_beside_a_float_column(kind, library):
    frame = pytest.importorskip(library).DataFrame
    here, there = (frame({"id": [2**60 + i, 2**60 + 1 - i], "x": [0.5] * 2}) for i in (0, 1))
    result = fed(kind(0.5), (here, [1, 0], there)).estimate()
    assert list(result) == [(2**60, 0.5), (2**60 + 1, 0.5)]


def test_ctrl_c_in_a_long_batch_leaves_whole_steps(kind):
    class Alarm(list):
        def __getitem__(self, rows):
            if rows.start and next(reads):  # The first reading is the check.
                threading.Timer(0.001, signal.raise_signal, [signal.SIGINT]).start()
            return super().__getitem__(rows)

    states, *rest = river_with_cuts(400_000)
    reads, estimator = (i == 13 for i in itertools.count()), kind(0.9)
    with pytest.raises(KeyboardInterrupt):
        estimator.update_batch(Alarm(states.tolist()), *rest)
    n = estimator.n_steps
    assert 0 < n < 400_000
    assert_same(estimator.estimate(), fed(kind(0.9), [x[:n] for x in (states, *rest)]).estimate())
