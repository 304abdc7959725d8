"""What rewards could add up to, and that no bound passes it."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import LoopEstimator, ModelBasedEstimator, Trajectory, evaluate, load
from gym_loop._intervals.ranges import RewardRange
from testbed.envs import LAKE, optimal
from tests.support import assert_rate_at_most


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
@pytest.mark.parametrize("horizon", [1, 2, 4])
def test_the_range_is_that_of_every_episode_that_the_rewards_allow(gamma, horizon):
    for rng in map(np.random.default_rng, range(40)):
        rewards, terminated = rng.integers(-3, 4, 3).astype(float), rng.random(3) < 0.4
        lengths = range(1, horizon + 1) if terminated.any() else [horizon]
        returns = [
            np.dot(episode, gamma ** np.arange(n))
            for n in lengths
            for episode in product(*[rewards[~terminated]] * (n - 1), rewards)
        ]
        found = RewardRange.of(rewards.repeat(2), terminated.repeat(2)).returns(gamma, horizon)
        assert found == pytest.approx((min(returns), max(returns)))


@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("estimator", ["loop", "model"])
@pytest.mark.parametrize("prize", [1, -0.3])
def test_no_bound_passes_a_reward_that_has_always_ended_the_episode(estimator, gamma, prize):
    env = gym.wrappers.TransformReward(gym.make(LAKE), lambda reward: prize * reward)
    for seed in range(5):
        run = evaluate(optimal(LAKE), env, gamma=gamma, n_steps=300, estimator=estimator, seed=seed)
        bounds = [run.episode_return.low, run.episode_return.high]
        for found in (run, run.estimator.estimate(), run.trajectory.action_values(gamma)):
            bounds += [*found.columns()["low"], *found.columns()["high"]]
        assert np.nanmin(bounds) > min(prize, 0) - 1e-12
        assert np.nanmax(bounds) < max(prize, 0) + 1e-12


@pytest.mark.parametrize("kind", [LoopEstimator, ModelBasedEstimator])
def test_a_saved_or_merged_estimator_knows_which_rewards_come_once(kind, tmp_path):
    first, second = kind(0.99), kind(0.99)
    first.update_batch([0, 1, 0, 1], [0, 1, 0, 1], [1, 2, 1, 2], [0, 1, 0, 1])
    first.save(tmp_path / "first.npz")
    second.merge(load(tmp_path / "first.npz"))
    assert second.estimate()._reward_range.returns(0.99) == (0, 1)
    second.update(0, 1, 1)
    assert second.estimate()._reward_range.returns(0.99) == pytest.approx((0, 100))


def test_a_few_draws_of_a_last_reward_do_not_bound_its_mean():
    """It is beyond two normal draws half the time, but beyond 1.96 standard errors in 30%."""
    misses = 0
    for rng in map(np.random.default_rng, range(400)):
        start = Trajectory([0, 0], rng.normal(5, 1, 2), [None] * 2, [1, 1]).estimate(0.99).start
        misses += not start.low <= 5 <= start.high
    assert_rate_at_most(misses, 400, 0.3)
