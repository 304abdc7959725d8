"""What `evaluate_policy` and `EvalCallback` do, we do too."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import CrossQ
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import CallbackList, StopTrainingOnNoModelImprovement
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from gym_loop import evaluate
from gym_loop._cli import main
from gym_loop.sb3 import StateValueCallback, StateValueEvalCallback, check_critic
from testbed.envs import LAKE
from tests.sb3.support import boxed_pond, events_of, make_model, watch_logs
from tests.sb3.test_evaluating_models import Actions, opinionated
from tests.sb3.test_value_eval_callback import Scripted, judge
from tests.support import CHAIN_VALUES, Chain, Z, assert_same, replay, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment")


class Lives(gym.Wrapper):
    """As in Atari: rewards are clipped, and every fourth step loses a life, not the game."""

    over = True

    def reset(self, **options):
        if self.over:
            self.last = self.env.reset(**options)
        self.age = 0
        return self.last

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.over, self.age, self.last = terminated or truncated, self.age + 1, (observation, {})
        return observation, reward / 2, terminated or self.age == 4, truncated, info


def plain(env_id, n, **options):
    return DummyVecEnv([lambda: gym.make(env_id, **options)] * n)


ENVS = {
    "monitored": lambda n: make_vec_env(LAKE, n),
    "bare": lambda n: plain("CartPole-v1", n),
    "float rewards": lambda n: plain("Pendulum-v1", n, max_episode_steps=9),
    "VecMonitor": lambda n: VecMonitor(plain("Pendulum-v1", n, max_episode_steps=9)),
    "lives": lambda n: make_vec_env("CartPole-v1", n, wrapper_class=Lives),
}


@pytest.mark.parametrize(("n_envs", "n_episodes"), [(1, 5), (3, 10), (4, 2)])
@pytest.mark.parametrize("name", ENVS)
def test_the_episodes_are_exactly_those_of_evaluate_policy(name, n_envs, n_episodes):
    model = opinionated(make_model(PPO, ENVS[name](1)))
    ours, theirs = ENVS[name](n_envs), ENVS[name](n_envs)
    ours.seed(3), theirs.seed(3)
    expected = evaluate_policy(model, theirs, n_episodes, return_episode_rewards=True)
    result = evaluate(model, ours, n_episodes=n_episodes)
    assert (result.episodes["return"].tolist(), result.episodes["length"].tolist()) == expected
    assert result.episode_return.value == pytest.approx(np.mean(expected[0]))


@pytest.mark.parametrize(
    "wrap", [lambda x: x(), lambda x: DummyVecEnv([x]), lambda x: gym.vector.SyncVectorEnv([x])]
)
def test_episodes_are_the_monitors_and_values_the_agents(wrap):
    def make():
        return gym.wrappers.ClipReward(Monitor(Chain(reward=10.0)), -1, 1)

    result = evaluate("random", wrap(make), gamma=0.5, n_steps=30)
    figures = result.episode_return, result.discounted_return, result.start
    assert [figure.value for figure in figures] == [30, 1.75, 1.75]
    assert "the Monitor's" in result.notes[0] and "Start value" in str(result)


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiBinary(3),
        spaces.Box(0, 5, (2,), np.int64),
        spaces.MultiDiscrete([3, 2], np.uint8),
    ],
)
@pytest.mark.parametrize("kind", [DummyVecEnv, gym.vector.SyncVectorEnv])
def test_every_type_of_action_on_vector_environments(kind, space):
    def make():
        env = Chain()
        env.action_space = space
        return env

    for policy in (make_model(A2C, make()), "random", lambda _: [1] * space.shape[0]):
        assert evaluate(policy, kind([make] * 2), n_steps=12).episode_return.value == 3


@pytest.mark.parametrize(
    ("algorithm", "options", "changes"),
    [(PPO, {}, [1, 0, 0]), (PPO, {"sde_sample_freq": 1}, [1, 1, 1]), (SAC, {}, [1, 1, 1])],
)
def test_state_dependent_noise_is_drawn_as_often_as_in_training(algorithm, options, changes):
    env = Chain(show=lambda _: 1)
    env.action_space = spaces.Box(-99, 99, (1,))
    model = make_model(algorithm, env, use_sde=True, **options)
    noise = getattr(model.policy, "actor", model.policy).action_dist
    before = noise.exploration_mat
    result = evaluate(model, spy := Actions(env), n_steps=30, deterministic=False, seed=0)
    assert (np.diff(np.ravel(spy.taken), prepend=0) != 0).tolist() == changes * 10
    assert noise.exploration_mat is before and ("memory" in str(result)) == (0 in changes)


def test_the_noise_has_the_policys_own_spread():
    env, n = gym.wrappers.TimeLimit(Chain(), 1), 600
    env.action_space = spaces.Box(-99, 99, (1,))
    model = make_model(PPO, env, use_sde=True)
    evaluate(model, spy := Actions(env), n_steps=n, deterministic=False, seed=0)
    spread = model.policy.get_distribution(torch.tensor([0])).distribution.stddev.item()
    assert abs(np.std(spy.taken) / spread - 1) <= Z / math.sqrt(2 * n)


def picture(state):
    return (np.arange(168).reshape(7, 8, 3) + state).astype(np.uint8)


def pictures(in_a_dict=False):
    def make(limit):
        space = spaces.Box(0, 255, (7, 8, 3), np.uint8)
        env = Chain(spaces.Dict(view=space), lambda s: {"view": picture(s)})
        return gym.wrappers.TimeLimit(env if in_a_dict else Chain(space, picture), limit)

    return DummyVecEnv([lambda: make(2), lambda: make(9)])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        VecNormalize,
        lambda env: VecNormalize(VecTransposeImage(env)),
        lambda env: VecNormalize(VecNormalize(env)),
    ],
)
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_states_are_images_as_the_environment_made_them(wrap, in_a_dict):
    options = {"policy_kwargs": {"features_extractor_class": Flat}, "gamma": 0.5}
    policy = "MultiInputPolicy" if in_a_dict else "MlpPolicy"
    model = make_model(A2C, wrap(pictures(in_a_dict)), policy, **options)
    model.learn(60, callback := StateValueCallback())
    shown = [{"view": picture(s)} if in_a_dict else picture(s) for s in range(3)]
    for result in (callback.estimate(), evaluate(model, model.get_env(), n_steps=60)):
        assert len(result) == 3
        assert {s: result[shown[s]].value for s in range(3)} == pytest.approx(CHAIN_VALUES)


class Flat(torch.nn.Module):
    features_dim = 168

    def __init__(self, space):
        super().__init__()

    def forward(self, x):
        return (x["view"] if isinstance(x, dict) else x).flatten(1)


def test_stacked_images_are_the_same_whatever_is_undone():
    results = [
        evaluate("random", wrap(pictures()), n_steps=60).to_dict()
        for wrap in (
            lambda env: VecFrameStack(env, 2),
            lambda env: VecTransposeImage(VecFrameStack(env, 2)),
            lambda env: VecFrameStack(VecTransposeImage(env), 2),
        )
    ]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("inner", [{}, {"norm_obs": False}, {"norm_reward": False}])
def test_one_vec_normalize_inside_another(inner):
    def make():
        return VecNormalize(VecNormalize(DummyVecEnv([boxed_pond] * 2), **inner), clip_obs=99)

    model, own = opinionated(make_model(PPO, env := make())), make()
    model.learn(320, [callback := StateValueCallback(), judge(own, eval_freq=160)])
    assert_same(callback.estimate(), replay(events_of(env), 0.9).estimate())
    assert own.venv.ret_rms.var == env.venv.ret_rms.var
    inside, bare = (evaluate(model, x, n_steps=9).trajectory.columns() for x in (env, boxed_pond))
    assert inside["action"][0] == bare["action"][0]


@pytest.mark.parametrize(
    "kind", [DummyVecEnv, lambda x: gym.vector.SyncVectorEnv(x, autoreset_mode="SameStep")]
)
def test_a_last_observation_of_another_type_is_the_same_state(kind):
    def make(limit):
        space = spaces.Box(0, 1, (1,), np.float32)
        return gym.wrappers.TimeLimit(Chain(space, lambda s: np.array([s / 10])), limit)

    envs = kind([lambda: make(2), lambda: make(9)])
    result = evaluate("random", envs, gamma=0.5, n_steps=24, state_fn=tuple)
    assert list(values_of(result.estimator).values()) == list(CHAIN_VALUES.values())


def test_a_subclass_reads_and_sets_eval_callbacks_attributes(tmp_path):
    class Pruning(StateValueEvalCallback):
        def _on_step(self):
            if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
                super()._on_step()
                self.n_eval_episodes += 1
            return self.last_mean_reward < 0 or len(self.evaluations_results) < 2

    options = {"n_eval_episodes": 1, "eval_freq": 10, "log_path": tmp_path, "verbose": 0}
    make_model(A2C, Chain()).learn(99, callback := Pruning(eval_env=Chain(), **options))
    assert callback.evaluations_results == callback.evaluations_length == [[3], [3, 3]]
    assert np.load(f"{callback.log_path}.npz")["timesteps"].tolist() == [10, 20]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: CallbackList([x])])
def test_improvement_is_that_of_best_by(wrap):
    env = Scripted((0, 0, 3), (0, 3, 0), (3, 0, 0), (0, 0, 4), (0, 0, 5), (0, 0, 6))
    callback = judge(env, callback_after_eval=wrap(StopTrainingOnNoModelImprovement(1)))
    assert make_model(A2C, Chain(), gamma=0.5).learn(99, callback).num_timesteps == 50


def test_the_callback_on_continuous_observations():
    rows = watch_logs(model := make_model(DQN, "CartPole-v1"))
    model.learn(10, callback := judge("CartPole-v1", n_steps=900, plot=True))
    assert 0 < rows[0]["eval_value/start_low"] < rows[0]["eval_value/start_high"] <= 10.1
    with pytest.raises(ValueError, match="no per-state values"):
        check_critic(model, callback.last_result)


def test_the_command_line_takes_crossq(tmp_path, capsys):
    CrossQ("MlpPolicy", "Pendulum-v1", buffer_size=9).save(path := tmp_path / "model.zip")
    assert main(f"evaluate Pendulum-v1 --policy {path} --algo crossq --n-episodes 1".split()) == 0
    assert "over 1 episode" in capsys.readouterr().out


def test_a_game_that_is_cut_outside_its_monitor_counts():
    env = gym.wrappers.TimeLimit(Monitor(gym.make("CartPole-v1")), 18)
    episodes = evaluate("random", env, gamma=1, n_episodes=20, seed=0).episodes
    assert episodes["discounted_return"].tolist() == episodes["return"].tolist()
