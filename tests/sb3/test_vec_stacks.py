"""SB3's environments as people stack them, beside what `evaluate_policy` does with them."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from gym_loop import compare, evaluate
from gym_loop.sb3 import StateValueCallback
from tests.evaluation.test_stacks import POLE, Pool
from tests.sb3.support import make_model
from tests.sb3.test_drop_in import Lives
from tests.support import SURE, Rule, assert_covers, codes

HOLDERS = {
    "one": lambda make: make(),
    "VecEnv": lambda make: DummyVecEnv([make] * 3),
    **{
        x.name: lambda make, x=x: SyncVectorEnv([make] * 3, autoreset_mode=x) for x in AutoresetMode
    },
}


def digging():
    def dig(state, action, rng):
        return 0, (won := rng.random() < 0.05), won

    return wrappers.TimeLimit(Monitor(Rule(dig, 1, info=lambda won: {"is_success": won})), 10)


@pytest.mark.parametrize("holder", HOLDERS)
def test_episodes_that_time_out_beyond_the_monitors_sight_count(holder):
    result = evaluate([0], HOLDERS[holder](digging), n_episodes=300, confidence=SURE, seed=0)
    assert result.success_rate.count == 300
    assert_covers(result.success_rate, 1 - 0.95**10)


def test_such_episodes_are_paired_too():
    options = {"by": "episode_return", "paired": True, "n_episodes": 50, "seed": 0}
    a, b = compare({"a": [0], "b": [1]}, digging(), **options).results.values()
    assert a.episodes["length"].tolist() == b.episodes["length"].tolist()


def test_returns_are_all_the_agents_unless_the_monitor_saw_every_end():
    env = wrappers.TransformReward(digging(), lambda reward: 2 * reward)
    result = evaluate([0], env, n_episodes=50, seed=0)
    assert set(result.episodes["return"]) == {0, 2} and "did not see" in result.notes[0]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_game_that_was_under_way_does_not_count(holder):
    """It pays the action at each of its 12 steps."""
    game = wrappers.TimeLimit
    env = HOLDERS[holder](lambda: Lives(Monitor(game(Rule(lambda x, a, r: (0, a, False), 1), 12))))
    evaluate([1], env, n_steps=18 if holder != "one" else 6)
    result = evaluate([0], env, n_episodes=6)
    assert result.episodes["return"].tolist() == [0] * 6
    assert any("under way" in note for note in result.notes)
    found = compare({"paid": [1], "idle": [0]}, env, by="episode_return", n_steps=200, seed=0)
    assert [estimate.value for estimate in found.estimates.values()] == [12, 0]


class Adapter(VecEnvWrapper):
    """As SuperSuit's, it has only what `evaluate_policy` asks for, and merges the two flags."""

    def __init__(self):
        self.venv, self.num_envs, self.render_mode, self.reset_infos = Pool(), 2, None, []
        self.observation_space, self.action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __getattr__(self, name):
        raise AttributeError(name)

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, ended, _, infos = self.venv.step(self.actions)
        return observations, rewards, ended.astype(bool), infos

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False, False]


def test_an_adapter_is_asked_no_more_than_sb3_asks():
    model = make_model(PPO, Adapter(), seed=None)
    result = evaluate(model, Adapter(), n_episodes=6, seed=0)
    assert result.episode_return.value == evaluate_policy(model, Adapter(), 6, warn=False)[0] == 3
    assert {"ends_unclear", "unseeded"} <= set(codes(result))
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(64, watch := StateValueCallback(keep_steps=99))
    assert "ends_unclear" in codes(watch.estimate()) + codes(watch.trajectory.estimate(0.9))


def test_a_stack_outside_vec_normalize_needs_no_raw_observations():
    def as_dict(env):
        space = spaces.Dict(a=env.observation_space)
        return wrappers.TransformObservation(env, lambda x: {"a": x}, space)

    def make():
        inner = make_vec_env(POLE, 2, seed=0, wrapper_class=as_dict)
        return VecFrameStack(VecNormalize(inner, training=False), 2)

    model = make_model(PPO, make(), "MultiInputPolicy")
    theirs, _ = evaluate_policy(model, make(), 4, return_episode_rewards=True)
    assert evaluate(model, make(), n_episodes=4).episodes["return"].tolist() == theirs
    with pytest.raises(ValueError, match="cannot be recovered"):
        evaluate(model, make(), state_fn=len)


def test_observations_are_not_normalized_twice_without_a_note():
    model = make_model(PPO, normalizer := VecNormalize(make_vec_env(POLE)))
    scaled = wrappers.TransformObservation(gym.make(POLE), normalizer.normalize_obs, None)
    assert "normalized_twice" in codes(evaluate(model, scaled, n_steps=9))
    assert "normalized_twice" not in codes(evaluate(model, POLE, n_steps=9))
    inside = make_model(PPO, VecNormalize(DummyVecEnv([lambda: scaled])))
    assert "normalized_twice" not in codes(evaluate(inside, scaled, n_steps=9))


def test_the_wrappers_of_training_are_known_in_worker_processes_while_those_run():
    class Halved(gym.ObservationWrapper):  # Being local, it cannot be sent to a worker.
        def observation(self, observation):
            return observation / 2

    def noted(env):
        return "normalized_twice" in codes(evaluate(model, env, n_steps=9))

    with closing(SubprocVecEnv([lambda: Halved(gym.make(POLE))], "fork")) as workers:
        model = make_model(PPO, VecNormalize(workers))
        assert not noted(Halved(gym.make(POLE)))
        assert noted(wrappers.TransformObservation(gym.make(POLE), np.tanh, None))
    assert noted(Halved(gym.make(POLE)))


def test_a_stochastic_policy_takes_sb3s_own_episodes():
    def seeded():
        set_random_seed(0)
        return make_vec_env(POLE, 2, seed=0)

    model = make_model(PPO, POLE)
    theirs, _ = evaluate_policy(model, seeded(), 6, False, return_episode_rewards=True)
    ours = evaluate(model, seeded(), n_episodes=6, deterministic=False)
    assert ours.episodes["return"].tolist() == theirs


@pytest.mark.parametrize(("train_freq", "sde_sample_freq"), [(1, 64), (8, -1), (10, 4)])
def test_gsde_noise_is_drawn_as_often_as_in_training(train_freq, sde_sample_freq):
    options = {"train_freq": train_freq, "sde_sample_freq": sde_sample_freq, "use_sde": True}
    model = make_model(SAC, "Pendulum-v1", learning_starts=0, gradient_steps=0, **options)
    actor, seen = model.policy.actor, []
    actor.register_forward_hook(
        lambda *_: seen.append(actor.action_dist.exploration_mat.sum().item())
    )
    model.learn(40)
    evaluate(model, "Pendulum-v1", n_steps=40, deterministic=False, seed=0)
    assert (np.diff(seen[:40]) != 0).tolist() == (np.diff(seen[40:]) != 0).tolist()
