"""Follows "Adding an estimator" in docs/contributing.md, and reads Algorithm 1 off the kernel."""

import doctest
import threading

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gym_loop
from gym_loop import LoopEstimator, RecordStateValues, evaluate
from gym_loop._estimators import kernel
from gym_loop._estimators.kinds import KINDS
from tests.monte_carlo import MonteCarloEstimator
from tests.support import CHAIN_VALUES, ESTIMATORS, Chain, act_randomly, values_of


def algorithm_1():
    namespace = {}
    exec(doctest.DocTestParser().get_examples(kernel.__doc__)[0].source, namespace)
    return namespace["loop_estimator"]


@given(st.integers(0, 2**32), st.sampled_from([0.1, 0.9, 0.99]))
def test_the_kernel_agrees_with_algorithm_1(seed, gamma):
    rng = np.random.default_rng(seed)
    states, rewards = [*rng.integers(4, size=200).tolist(), *range(4), *range(4)], rng.random(207)
    estimator = LoopEstimator(gamma)
    for step in zip(states, rewards, states[1:], strict=False):
        estimator.update(*step)
    for state in range(4):
        assert estimator.value(state) == pytest.approx(algorithm_1()(states, rewards, gamma, state))


def test_a_new_estimator_works_everywhere(monkeypatch, tmp_path):
    monkeypatch.setitem(KINDS, "monte carlo", MonteCarloEstimator)
    env = act_randomly(RecordStateValues(Chain(), 0.5, estimator="monte carlo"), 9)
    assert values_of(env) == CHAIN_VALUES and env.reset()[1]["state_value"]["value"] == 1.75
    result = evaluate("random", Chain(), gamma=0.5, estimator="monte carlo", n_steps=9)
    assert result.trajectory.estimate(1, estimator="monte carlo").start.value == 3
    result.estimator.save(tmp_path / "saved")
    assert values_of(gym_loop.load(tmp_path / "saved")) == CHAIN_VALUES
    with pytest.raises(ValueError, match="MonteCarloEstimator has no window"):
        RecordStateValues(Chain(), estimator="monte carlo", window=5)


def in_threads(*jobs, meanwhile):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        while any(thread.is_alive() for thread in threads):
            meanwhile()
    finally:
        for thread in threads:
            thread.join()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_threads_feed_their_own_streams_while_another_reads(kind, tmp_path):
    estimator = ESTIMATORS[kind](0.9, **({"window": 1000} if kind in ("loop", "model") else {}))

    def by_hand(stream):
        path = np.random.default_rng(stream).integers(1500, size=4001).tolist()
        for t in range(4000):
            estimator.update(path[t], t % 3, path[t + 1], t % 50 == 49, t % 20 == 0, stream=stream)

    def wrapped():
        act_randomly(RecordStateValues(gym.make("FrozenLake-v1"), estimator=estimator), 2000)

    def read():
        assert "gaps" not in [note.code for note in estimator.estimate().notes]
        estimator.save(tmp_path / "saved")
        gym_loop.load(tmp_path / "saved").value(0)

    in_threads(lambda: by_hand(1), lambda: by_hand(2), wrapped, meanwhile=read)
    assert estimator.n_steps == 10_000
