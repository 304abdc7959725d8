"""An ``eval_env`` is always what is measured, when and as long as asked."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, TransformReward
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
from testbed.envs import LAKE, Rule
from testbed.runs import Each, callback_for, envs, leaning, saved_action, turn
from tests.sb3.support import make_model, watch_logs
from tests.support import Chain, assert_rate_at_most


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
        (doubled, lambda: TransformReward(Chain(), lambda reward: 3 * reward), 9),
        (lambda: ClipReward(Chain(), 0, 0.5), lambda: ClipReward(Chain(), 0, 2), 3),
        (doubled, doubled, 6),
        (partial(Chain, reward=2), partial(Chain, reward=2.0), 6),
    ],
)
def test_the_return_is_that_of_eval_env_whatever_training_pays(training, own, truth, vector):
    model, callback = make_model(A2C, vector(training)), StateValueCallback(eval_env=vector(own))
    try:
        model.learn(400, callback)
    finally:
        model.get_env().close()
        callback.eval_env.close()
    assert callback.last_mean_reward == pytest.approx(truth)


@pytest.mark.parametrize(
    ("options", "when", "n_episodes"),
    [
        ({}, [10_000, 20_000, 21_000], 5),
        ({"log_freq": 9000}, [9000, 18_000, 21_000], 5),
        ({"eval_freq": 200, "n_eval_episodes": 3}, [10_000, 20_000, 21_000], 3),
    ],
)
def test_evaluations_come_when_they_are_asked_for(options, when, n_episodes, tmp_path):
    make = partial(lasting, 900)  # They take far more than a tenth of training's steps.
    rows = watch_logs(model := leaning(1, DummyVecEnv([make] * 50)))
    model.learn(21_000, StateValueCallback(eval_env=make, log_path=tmp_path, **options))
    assert [row["step"] for row in rows.having("eval/mean_reward")] == when
    with np.load(tmp_path / "evaluations.npz") as file:
        assert file["results"].tolist() == [[900] * n_episodes] * 3
        assert file["timesteps"].tolist() == when


@pytest.mark.parametrize(
    "make", [lambda: LAKE, lambda: gym.make(LAKE), lambda: gym.make_vec(LAKE, 2), lambda: two(lake)]
)
def test_eval_env_may_come_in_any_form(make):
    rows = watch_logs(model := make_model(A2C, LAKE))
    model.learn(10, StateValueCallback(eval_env=make()))
    assert rows[-1]["state_value/episode_length"] == rows[-1]["eval/mean_ep_length"] > 1


def lake():
    return gym.make(LAKE)


def test_an_interval_allows_for_the_failures_that_training_has_met():
    def make(rate):
        return Rule(lambda s, a, rng: (0, rng.normal(100 * (rng.random() > rate)), True), 1)

    rows = watch_logs(model := leaning(0, two(partial(make, 0.2))))
    model.learn(200, StateValueCallback(eval_env=make(0)))
    assert rows[-1]["eval/mean_reward_low"] < 80 < 95 < rows[-1]["eval/mean_reward"]


def continuous(env):
    return gym.wrappers.TransformObservation(env, np.atleast_1d, gym.spaces.Box(0, 9, (1,)))


def lasting(n_steps):
    """Continuous observations, and episodes of one length."""
    env = gym.wrappers.TimeLimit(Rule(lambda state, action, rng: (0, action, False)), n_steps)
    space = gym.spaces.Box(0, 1, (1,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda _: np.zeros(1, np.float32), space)


@pytest.mark.parametrize("n_envs", [1, 8, 16])
def test_many_environments_get_their_episodes_too(n_envs):
    make = partial(lasting, 20)
    callback = StateValueCallback(eval_env=DummyVecEnv([make] * n_envs), log_freq=200)
    leaning(1, DummyVecEnv([make] * 50)).learn(500, callback)
    assert callback.best_mean_reward == 20


def test_a_target_is_shown_at_the_first_evaluation_that_reaches_it():
    def make():  # As in MiniGrid: action 1 wins at once, and action 0 seldom, within 20 steps.
        def rule(state, action, rng):
            won = action or rng.random() < 0.03
            return 0, float(won), won

        env = gym.wrappers.TimeLimit(Rule(rule), 20)
        return continuous(env)

    learnt = Each(lambda model: turn(model, int(model.num_timesteps > 5000)))
    callback = StateValueCallback(eval_env=make(), reward_threshold=0.9, log_freq=500)
    model = leaning(0, DummyVecEnv([make] * 50)).learn(20_000, [learnt, callback])
    assert model.num_timesteps == 5500


def test_an_old_callback_must_beat_the_saved_model_too(tmp_path):
    old = callback_for("training", tmp_path)
    model = turn(leaning(1).learn(300, old), 0)
    for callback in (callback_for("training", tmp_path), old):
        model.learn(100, callback)
        assert saved_action(tmp_path) == 1


def test_a_normaliser_is_kept_in_step():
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


def test_an_episode_that_never_ends_does_not_hang_training():
    def make():
        return Rule(lambda state, action, rng: (0, action, action), 1)

    model, callback = leaning(0, two(make)), StateValueCallback(eval_env=make())
    with pytest.warns(UserWarning, match="No episode ended within 100,000 steps.*time limit"):
        model.learn(20, callback)
    turn(model, 1).learn(20, callback)
    assert callback.best_mean_reward == 1


def test_a_crash_that_has_not_come_yet_does_not_let_a_noisy_return_stop_it():
    def make():  # It is worth 8.
        return Rule(lambda s, a, rng: (0, -100 if rng.random() < 0.1 else rng.normal(20, 0.01), 1))

    options = {"eval_freq": 1, "n_eval_episodes": 5, "reward_threshold": 15, "verbose": 0}
    judges = [StateValueEvalCallback(make, seed=seed, **options) for seed in range(30)]
    n_stops = sum(leaning(0, two(make)).learn(8, judge).num_timesteps < 8 for judge in judges)
    assert_rate_at_most(n_stops, 30, 0.05)


def test_an_evaluation_in_which_no_episode_fails_is_the_best(tmp_path):
    def make():
        return Rule(lambda state, action, rng: (0, 1, not action and rng.random() < 0.05), 1)

    judge = StateValueEvalCallback(
        make, eval_freq=10, n_steps=2000, gamma=0.99, best_model_save_path=tmp_path, verbose=0
    )
    model = leaning(0, two(make)).learn(20, judge)
    turn(model, 1).learn(20, judge)
    assert judge.best_value == pytest.approx(100)


def failing_at_times():
    """Action 0 always fails. Action 1 does so one time in five, and is worth 0.8."""

    def rule(state, action, rng):
        return 0, rng.normal(1, 0.01) if action and rng.random() > 0.2 else 0.0, True

    return continuous(Rule(rule))


def test_an_evaluation_allows_for_the_failures_that_earlier_ones_have_met(tmp_path):
    learnt = Each(lambda model: turn(model, int(model.num_timesteps > 100)))
    options = {"log_freq": 50, "n_eval_episodes": 5, "log_path": tmp_path}
    callback = StateValueCallback(eval_env=failing_at_times(), **options)
    leaning(0, DummyVecEnv([failing_at_times] * 50)).learn(5000, [learnt, callback])
    history = np.load(tmp_path / "training.npz")
    late = (history["timesteps"] > 200) & ~np.isnan(history["episode_return"])
    assert late.sum() > 90 and history["episode_return"][late].max() > 0.99  # A third are lucky.
    for key in ("episode_return", "greedy"):
        holds = (history[f"{key}_low"] <= 0.8) & (history[f"{key}_high"] >= 0.8)
        assert_rate_at_most((~holds[late]).sum(), late.sum(), 0.05)


def test_a_resumed_run_allows_for_the_failures_in_its_history(tmp_path):
    options = {"log_freq": 50, "n_eval_episodes": 5, "log_path": tmp_path}
    model = leaning(0, DummyVecEnv([partial(lasting, 1)] * 50))
    for action in (0, 1):
        turn(model, action).learn(100, StateValueCallback(eval_env=lasting(1), **options))
    history = np.load(tmp_path / "training.npz")
    assert history["episode_return"][-1] == history["episode_return_high"][-1] == 1
    assert history["episode_return_low"][-1] == pytest.approx(0.025 ** (1 / 5))  # Clopper-Pearson.


def test_no_stop_comes_before_the_logged_interval_is_past_the_target(tmp_path):
    learnt = Each(lambda model: turn(model, int(model.num_timesteps > 500)))
    options = {"log_freq": 500, "reward_threshold": 0.95, "log_path": tmp_path}
    callback = StateValueCallback(eval_env=lasting(1), **options)
    model = leaning(0, DummyVecEnv([partial(lasting, 1)] * 50)).learn(20_000, [learnt, callback])
    assert model.num_timesteps < 20_000
    assert 0.95 <= np.load(tmp_path / "training.npz")["episode_return_low"][-1] < 1


def test_training_that_ends_between_two_evaluations_earns_no_warning(recwarn):
    make = partial(lasting, 20)
    callback = StateValueCallback(eval_env=make(), reward_threshold=99, log_freq=50)
    leaning(1, DummyVecEnv([make] * 50)).learn(1100, callback)
    assert callback.best_mean_reward == 20 and not recwarn.list
