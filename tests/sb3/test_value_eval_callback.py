import math

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import (
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gym_loop import LoopEstimator
from gym_loop.plotting import plot_history
from gym_loop.sb3 import StateValueEvalCallback
from testbed.envs import RIVER
from tests.sb3.support import boxed_pond, make_model, watch_logs
from tests.support import ESTIMATORS, Chain, assert_same


class Scripted(Chain):
    """Each evaluation, told by its seeded reset, pays the next triple of rewards."""

    def __init__(self, *script):
        super().__init__()
        self.script = iter(script)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rewards = next(self.script)
        return super().reset(seed=seed)

    def step(self, action):
        self.reward = self.rewards[self.at]
        return super().step(action)


def judge(env, **options):
    return StateValueEvalCallback(env, **{"eval_freq": 10, "n_steps": 30, "verbose": 0} | options)


@pytest.mark.parametrize(("best_by", "timestep"), [("value", 20), ("episode_return", 40)])
def test_it_keeps_the_best_model_and_a_history(tmp_path, best_by, timestep):
    folder = tmp_path / "new" / "folder"
    env = Scripted((2, 0, 0), (0, 0, 4), (1, 0, 0))
    callback = judge(env, log_path=folder, best_model_save_path=str(folder), best_by=best_by)
    rows = watch_logs(model := make_model(A2C, DummyVecEnv([Chain] * 2), gamma=0.5))
    model.learn(60, callback)

    assert (callback.best_value, callback.best_mean_reward) == (2 if best_by == "value" else 1, 4)
    assert callback.last_result.start.value == callback.last_mean_reward == 1
    assert A2C.load(folder / "best_model.zip").num_timesteps == timestep
    assert [row["eval_value/episode_return"] for row in rows] == [2, 4, 1]
    assert [row["eval/mean_reward"] for row in rows] == [2, 4, 1]
    history = np.load(folder / "evaluations.npz")
    assert " ".join(history) == (
        "timesteps start start_low start_high n_states critic_bias critic_rmse episode_return "
        "episode_return_low episode_return_high episode_length episode_length_low "
        "episode_length_high success_rate success_rate_low success_rate_high results ep_lengths"
    )
    assert plot_history(folder).lines[0].get_xydata().tolist() == [[20, 2], [40, 1], [60, 1]]


def test_it_stops_at_a_reward_threshold():
    env = Scripted((1, 0, 0), (1, 1, 1), (9, 9, 9))
    callback = judge(env, callback_on_new_best=StopTrainingOnRewardThreshold(3))
    assert make_model(A2C, Chain()).learn(99, callback).num_timesteps == 20


def test_it_stops_without_improvement():
    callback = judge(Chain(), callback_after_eval=StopTrainingOnNoModelImprovement(2))
    assert make_model(A2C, Chain()).learn(99, callback).num_timesteps == 40


def test_without_episodes_there_is_a_best_value_but_no_best_reward():
    make_model(A2C, RIVER).learn(10, callback := judge(RIVER))
    assert callback.best_value >= 0 and callback.best_mean_reward == -math.inf
    with pytest.warns(UserWarning, match="No episode ended"):
        make_model(A2C, RIVER).learn(10, judge(RIVER, best_by="episode_return"))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_evaluations_are_fresh_independent_and_repeatable(estimator):
    def starts():
        rows = watch_logs(model := make_model(A2C, RIVER, learning_rate=0))
        model.learn(20, callback := judge(RIVER, deterministic=False, estimator=estimator))
        assert callback.last_result.n_steps == 30
        return [row["eval_value/start"] for row in rows]

    first, second = starts()
    assert first != second and [first, second] == starts()


def test_vec_normalize_is_kept_in_step_and_not_updated():
    training, own = (VecNormalize(DummyVecEnv([boxed_pond])) for _ in range(2))
    envs = (own, boxed_pond(), lambda: VecNormalize(DummyVecEnv([boxed_pond])))
    callbacks = [judge(env, eval_freq=32, n_steps=300) for env in envs]
    make_model(PPO, training).learn(32, callbacks)
    assert own.obs_rms.count == training.obs_rms.count and own.training
    np.testing.assert_array_equal(own.obs_rms.mean, training.obs_rms.mean)
    for callback in callbacks[1:]:
        assert_same(callback.last_result, callbacks[0].last_result)


def test_mistakes_show_before_training():
    model = make_model(A2C, Chain())
    with pytest.raises(ValueError, match=r"Discrete\(4\).*Discrete\(16\)"):
        model.learn(99, judge(gym.make("FrozenLake-v1")))
    assert model.num_timesteps == 0
    with pytest.warns(UserWarning, match="is the training environment"):
        model.learn(1, judge(model.get_env()))
    with pytest.raises(ValueError, match="not an instance"):
        judge(RIVER, estimator=LoopEstimator(0.9))
    with pytest.raises(ValueError, match=r"best_by.*'reward'"):
        judge(RIVER, best_by="reward")


@pytest.mark.parametrize("plot", [False, True])
def test_making_the_env_leaves_trainings_random_numbers_alone(plot):
    def next_draw(*callbacks):
        make_model(A2C, "FrozenLake-v1").learn(10, list(callbacks))
        return np.random.random()

    # Without a seed, make_vec_env draws one from NumPy's global generator.
    assert next_draw(judge(lambda: make_vec_env("FrozenLake-v1"), plot=plot)) == next_draw()
