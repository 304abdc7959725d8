"""Estimates from steps: pooled with evaluation episodes, or withheld where they are unsupported."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from gym_loop import Trajectory
from gym_loop.sb3 import StateValueCallback
from testbed.envs import LAKE, Rule
from testbed.runs import Each, envs, leaning, levers, turn
from tests.sb3.support import make_model, watch_logs
from tests.support import Chain, Z

RETURN = "state_value/episode_return"


def two(make):
    return DummyVecEnv([make] * 2)


def thirds():
    """Its rewards are not whole in float32. Action 1 earns 1/3 a step, for 5 steps on average."""
    return Rule(lambda state, action, rng: (0, action / 3, rng.random() < 0.2), 1)


@pytest.mark.parametrize("own", [thirds, lambda: two(thirds)])
@pytest.mark.parametrize("vector", [two, lambda make: SubprocVecEnv([make] * 2, "fork")])
def test_pooled_steps_are_one_model_however_rewards_were_rounded(own, vector, capsys):
    rows = watch_logs(model := leaning(1, vector(thirds)))
    callback = StateValueCallback(eval_env=own(), pool=True, log_freq=500, verbose=1)
    model.learn(2000, callback).get_env().close()
    last = rows.having(RETURN)[-1]
    assert callback.action_values().values.n_steps == 2000 + last["state_value/eval_steps"]
    assert capsys.readouterr().out.count(" pooled steps") == len(rows.having(RETURN)) == 5
    # A return has a deviation of 1.5, and action 1 has had the steps of 250 episodes or more.
    assert last[RETURN] == pytest.approx(5 / 3, abs=Z * 1.5 / 250**0.5)
    assert last[f"{RETURN}_high"] - last[f"{RETURN}_low"] < 0.6
    assert last["eval/mean_reward"] != last[RETURN]


def test_rounding_never_fails_the_markov_check():
    rewards = np.append(np.full(500, 1 / 3), np.full(500, np.float32(1 / 3)))
    assert Trajectory([0] * 1000, rewards, [0] * 1000).check_markov().passed
    assert not Trajectory([0] * 1000, rewards.round(8) * 1e9 % 7, [0] * 1000).check_markov().passed


def doors():
    """Action 1 leads to a room that pays 10 for action 1. Training all but never goes there."""
    return Rule(lambda state, action, rng: (1, 10 * state * action, state or not action), 2)


class Shy(A2C):
    """It always takes action 0 as it trains, whatever its greedy action is."""

    def _setup_model(self):
        super()._setup_model()
        forward = self.policy.forward
        self.policy.forward = lambda x: (0 * (found := forward(x))[0], *found[1:])


def shy(make):
    options = {"n_steps": 10, "learning_rate": 0, "policy_kwargs": {"net_arch": []}}
    return turn(Shy("MlpPolicy", two(make), seed=0, **options), 1)


def test_evaluation_episodes_supply_the_actions_that_training_never_tried():
    alone, pooled = StateValueCallback(), StateValueCallback(eval_env=doors, pool=True)
    shy(doors).learn(200, [alone, pooled])
    assert alone.best_mean_reward == -math.inf and pooled.best_mean_reward == 10
    with pytest.warns(UserWarning, match="never tried"):
        assert alone.last_mean_reward == -math.inf


@pytest.mark.parametrize(("share", "is_given"), [(0.005, True), (0.2, False)])
def test_a_return_that_rests_on_untried_actions_reaches_nobody(share, is_given):
    def make():  # Training always takes action 0, as the greedy policy does in state 0.
        return Rule(lambda s, a, rng: (1, 1 - 99 * a, s or rng.random() > share), 2)

    rows = watch_logs(model := shy(make))
    model.policy.action_net.weight.data[0, 0] = 9
    stop = StopTrainingOnRewardThreshold(0)
    model.learn(2000, watch := StateValueCallback(callback_on_new_best=stop, warn=False))
    assert (watch.best_mean_reward > 0) == (model.num_timesteps < 2000) == is_given
    assert bool(rows.having(RETURN)) == bool(rows.having("state_value/greedy")) == is_given


def test_nor_does_one_that_rests_on_fewer_steps_than_one_episode_would_take():
    def make():  # Action 1 pays well until the machine breaks, after 10 steps on average.
        env = Rule(lambda s, a, rng: (int(s or (a and rng.random() < 0.1)), a * (1 - s), False), 2)
        return gym.wrappers.TimeLimit(env, 100)

    model, watch = shy(make), StateValueCallback(log_freq=1000, warn=False)
    tries = iter([1])  # Both environments try it once.
    forward = model.policy.forward
    model.policy.forward = lambda x: ((found := forward(x))[0] + next(tries, 0), *found[1:])
    model.learn(1000, watch)
    assert watch.best_mean_reward == -math.inf


def test_a_false_claim_of_one_task_gives_way_to_the_plain_means():
    rows = watch_logs(model := leaning(1, two(partial(Chain, reward=5.0))))
    with pytest.warns(UserWarning, match="Pooling has stopped"):
        model.learn(600, watch := StateValueCallback(eval_env=Chain, pool=True, log_freq=200))
    assert [row[RETURN] for row in rows.having(RETURN)] == [3] * 4 and watch.best_mean_reward == 3


def test_the_return_stays_the_monitors_where_a_wrapper_changes_the_rewards():
    def halved():
        return gym.wrappers.TransformReward(Monitor(Chain()), lambda reward: reward / 2)

    with pytest.warns(UserWarning, match="Monitor"):
        leaning(1, two(halved)).learn(100, watch := StateValueCallback(eval_env=halved, pool=True))
    assert watch.last_mean_reward == 3


@pytest.mark.parametrize("own", [levers, lambda: envs(1)])
@pytest.mark.parametrize("state_fn", [None, lambda x: int(x[0]) - 10])
def test_it_pools_under_vec_normalize_and_a_state_fn(own, state_fn, capsys):
    options = {"pool": True, "state_fn": state_fn, "verbose": 1, "log_freq": 200}
    leaning(1, envs(1)).learn(400, watch := StateValueCallback(eval_env=own(), **options))
    assert capsys.readouterr().out.count("pooled steps") == 3
    assert watch.last_mean_reward == pytest.approx(3, abs=Z * 0.1 * (3 / 70) ** 0.5)


def test_a_state_that_only_evaluation_meets_keeps_its_mask():
    def make(first):
        env = Rule(lambda s, a, rng: (0, a, True), 2, 3, first=first)
        return ActionMasker(env, lambda env: np.arange(3) == 1 + env.state)

    watch = StateValueCallback(eval_env=make(lambda rng: 1), pool=True, n_eval_episodes=1)
    make_model(MaskablePPO, make(lambda rng: 0)).learn(32, watch)
    assert list(watch.action_values()) == [(0, 1), (1, 2)]


def test_the_best_model_goes_by_the_pooled_estimate():
    def noisy():
        return Rule(lambda state, action, rng: (0, rng.normal(action, 5), True), 1)

    flips = Each(lambda model: turn(model, model.num_timesteps // 1000 % 2, lean=0.01))
    watch = StateValueCallback(eval_env=noisy, pool=True, log_freq=1000, n_eval_episodes=1)
    leaning(0, DummyVecEnv([noisy] * 50)).learn(10_000, [flips, watch])
    assert watch.best_timestep // 1000 % 2 == 1
    assert watch.best_mean_reward == pytest.approx(1, abs=Z * 5 / 5000**0.5)


def test_what_cannot_be_pooled_is_refused_before_training():
    with pytest.raises(ValueError, match="pass eval_env too"):
        StateValueCallback(pool=True)
    for training, own, cause in (
        ("CartPole-v1", "CartPole-v1", "not discrete.*Leave pool out"),
        (LAKE, gym.make(LAKE, max_episode_steps=7), "100 in training and 7 in eval_env"),
        (gym.wrappers.NormalizeReward(gym.make(LAKE)), LAKE, "NormalizeReward"),
    ):
        with pytest.raises(ValueError, match=cause):
            (model := make_model(A2C, training)).learn(
                9, StateValueCallback(eval_env=own, pool=True)
            )
        assert model.num_timesteps == 0


def test_the_last_evaluation_has_episodes_and_a_row_of_its_own(tmp_path):
    watch = StateValueCallback(eval_env=levers, pool=True, log_freq=100, log_path=tmp_path)
    leaning(1).learn(100, watch)
    with np.load(tmp_path / "evaluations.npz") as history:
        assert history["timesteps"].tolist() == [100, 100]
        assert len(set(history["results"].ravel())) == 10
