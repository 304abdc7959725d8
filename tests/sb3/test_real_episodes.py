"""When `StateValueCallback` turns to ``eval_env``, and what it makes of the episodes there."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformAction, TransformReward
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
)

from gym_loop.sb3 import StateValueCallback, StateValueEvalCallback
from tests.sb3.runs import Each, callback_for, envs, leaning, levers, saved_action, turn
from tests.sb3.support import make_model
from tests.support import LAKE, Chain, Rule


class Shaping(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


def doubled():
    return TransformReward(Chain(), lambda reward: 2 * reward)


def two(make):
    return DummyVecEnv([make] * 2)


def in_workers(make):
    return SubprocVecEnv([make] * 2, start_method="fork")


@pytest.mark.parametrize("vector", [two, in_workers])
@pytest.mark.parametrize(
    ("training", "own", "truth"),
    [
        (partial(Chain, reward=5.0), Chain, 3),
        (lambda: Shaping(Chain()), Chain, 3),
        (doubled, Chain, 3),
        (Chain, doubled, 6),
        (doubled, doubled, None),
    ],
)
def test_it_is_idle_only_for_the_task_of_training(training, own, truth, vector):
    model, callback = make_model(A2C, vector(training)), StateValueCallback(eval_env=vector(own))
    try:
        model.learn(400, callback)
    finally:
        model.get_env().close()
        callback.eval_env.close()
    assert (callback._referee.n_steps == 0) == (truth is None)
    assert callback.last_mean_reward == pytest.approx(truth or 6)


def test_it_says_how_the_tasks_differ(capsys):
    for training, own, difference in (
        (gym.make(LAKE, is_slippery=False), LAKE, "is_slippery=False"),
        (levers(), TransformAction(levers(), lambda x: 1 - x, None), "no wrapper TransformAction"),
    ):
        make_model(A2C, training).learn(400, StateValueCallback(eval_env=own, verbose=1))
        assert difference in capsys.readouterr().out


def lasting(n_steps):
    """Continuous observations, and episodes of one length."""
    env = gym.wrappers.TimeLimit(Rule(lambda state, action, rng: (0, action, False)), n_steps)
    space = gym.spaces.Box(0, 1, (1,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda _: np.zeros(1, np.float32), space)


@pytest.mark.parametrize("n_envs", [1, 8, 16])
def test_many_environments_get_their_episodes_too(n_envs):
    make = partial(lasting, 20)
    callback = StateValueCallback(eval_env=DummyVecEnv([make] * n_envs), log_freq=200)
    # The tries that are too short grow threefold, so together they cost less than one more look.
    leaning(1, DummyVecEnv([make] * 50)).learn(2 * 10 * 20 * max(n_envs, 5), callback)
    assert callback.best_mean_reward == 20


def test_a_few_lucky_episodes_do_not_outrank_many(tmp_path):
    script = iter([0, 10, 0, 10, 0, *[10] * 5])  # A look that varies, and then a lucky one.

    def make(training=False):
        env = Rule(lambda s, a, rng: (0, 9 if a or training else next(script, 0), True))
        return gym.wrappers.TransformObservation(env, np.atleast_1d, gym.spaces.Box(0, 9, (1,)))

    callback = callback_for("training", tmp_path, eval_env=make(), n_eval_episodes=5)
    model = leaning(0, two(partial(make, True))).learn(250, callback)
    assert callback.best_mean_reward == 10
    callback.n_eval_episodes = 50
    turn(model, 1).learn(700, callback)
    assert saved_action(tmp_path) == 1 and callback.best_mean_reward == 9


def test_a_target_is_shown_soon_once_episodes_have_become_short():
    def make():  # As in MiniGrid: action 1 wins at once, and action 0 seldom, within 20 steps.
        def rule(state, action, rng):
            won = action or rng.random() < 0.03
            return 0, float(won), won

        env = gym.wrappers.TimeLimit(Rule(rule), 20)
        return gym.wrappers.TransformObservation(env, np.atleast_1d, gym.spaces.Box(0, 9, (1,)))

    learnt = Each(lambda model: turn(model, int(model.num_timesteps > 5000)))
    callback = StateValueCallback(eval_env=make(), reward_threshold=0.9, log_freq=500)
    model = leaning(0, DummyVecEnv([make] * 50)).learn(20_000, [learnt, callback])
    # One look of five long episodes' cost finds it, and a try of under 100 short ones shows it.
    assert 5000 < model.num_timesteps <= 5000 + 10 * (5 * 20 + 100) + 2 * 500


def test_a_last_look_with_no_episodes_erases_nothing(tmp_path):
    make = partial(lasting, 20)
    callback = StateValueCallback(eval_env=make(), log_path=tmp_path)
    leaning(1, DummyVecEnv([make] * 50)).learn(1000, callback)
    assert np.load(tmp_path / "training.npz")["episode_return"].tolist() == [20]


def test_an_old_callback_must_beat_the_saved_model_too(tmp_path):
    old = callback_for("training", tmp_path)
    model = turn(leaning(1).learn(300, old), 0)
    for callback in (callback_for("training", tmp_path), old):
        model.learn(100, callback)
        assert saved_action(tmp_path) == 1


def test_an_idle_normaliser_is_kept_in_step():
    own, training = envs(1), envs(1)
    leaning(1, training).learn(300, StateValueCallback(eval_env=own))
    assert math.isclose(own.obs_rms.count, training.obs_rms.count)


@pytest.mark.parametrize("kind", [StateValueCallback, StateValueEvalCallback])
def test_an_eval_env_that_the_model_cannot_act_in_is_refused_before_training(kind):
    masked = make_model(MaskablePPO, ActionMasker(Chain(), lambda _: np.array([True, False])))
    with pytest.raises(ValueError, match="eval_env gives none"):
        masked.learn(99, kind(eval_env=Chain()))
    stacked = make_model(A2C, VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
    with pytest.raises(ValueError, match="wrapper outside it"):
        stacked.learn(99, kind(eval_env=VecFrameStack(make_vec_env("CartPole-v1"), 2)))
    assert masked.num_timesteps == stacked.num_timesteps == 0
