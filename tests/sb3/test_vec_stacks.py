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

from gym_loop import compare, evaluate, evaluate_actions, evaluate_critic
from gym_loop.sb3 import StateValueCallback, load_policy
from testbed.envs import Rule, Spy
from tests.evaluation.test_stacks import LIMITS, POLE, OneSeed, Pool
from tests.sb3.support import make_model
from tests.sb3.test_drop_in import Lives
from tests.support import SURE, assert_covers, codes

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
    with pytest.raises(ValueError, match="whether episodes were truncated"):
        model.learn(64, StateValueCallback())


def test_training_in_copies_of_one_run_is_refused():
    model = make_model(PPO, DummyVecEnv([lambda: OneSeed(fading())] * 4))
    with pytest.raises(ValueError, match="its own seed"):
        model.learn(2000, StateValueCallback())


class Mute(VecEnvWrapper):
    """It does not say which ends are cuts."""

    def __init__(self, make):
        super().__init__(DummyVecEnv([make] * 4))

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *rest, infos = self.venv.step_wait()
        return *rest, [{k: x for k, x in own.items() if "truncated" not in k} for own in infos]


def walk(length):
    return Rule(lambda s, a, rng: (s + 1, 10 + rng.random(), s + 1 == length), 31)


def fading():
    return Rule(lambda s, a, rng: (0, 1, rng.random() < 0.1), 1)


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (lambda: walk(3), 105 * (1 - 0.9**3)),
        (lambda: walk(30), 105 * (1 - 0.9**30)),
        (lambda: wrappers.TimeLimit(walk(None), 30), 105),
        (lambda: wrappers.TimeLimit(fading(), 10), 1 / (1 - 0.81)),
    ],
)
def test_an_end_that_may_be_a_cut_is_bounded_both_ways(make, truth):
    options = {"gamma": 0.9, "n_steps": 2000, "seed": 0}
    result = evaluate("random", Mute(make), confidence=SURE, **options)
    assert_covers(result.start, truth)
    assert "ends_unclear" in codes(result) and not len(result) and result.trajectory is None
    critic = evaluate_critic("random", Mute(make), critic=lambda x: 0 * x, **options)
    assert np.isnan(critic.bias.value) and codes(critic) == ["ends_unclear"]
    with pytest.raises(ValueError, match="whether episodes were truncated"):
        evaluate_actions("random", Mute(make), **options)
    both = {"a": "random", "b": [0] * make().observation_space.n}
    for estimate in compare(
        both, Mute(make), pool=True, confidence=SURE, **options
    ).estimates.values():
        assert_covers(estimate, truth)


def test_an_end_at_an_age_that_was_outlived_is_a_termination():
    result = evaluate("random", Mute(fading), gamma=0.9, n_steps=4000, confidence=SURE, seed=0)
    assert_covers(result[0], 1 / (1 - 0.81))
    assert "ends_unclear" not in codes(result)
    make_model(PPO, Mute(fading)).learn(512, watch := StateValueCallback())
    assert_covers(watch.estimate(confidence=SURE)[0], 1 / (1 - 0.81))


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


def returns(model, env, **options):
    return evaluate(model, env, n_episodes=3, seed=0, **options).episodes["return"].tolist()


def test_observations_are_not_normalized_twice():
    model = make_model(PPO, normalizer := VecNormalize(make_vec_env(POLE))).learn(64)
    scaled = wrappers.TransformObservation(gym.make(POLE), normalizer.normalize_obs, None)
    with pytest.raises(ValueError, match="what TransformObservation gives"):
        returns(model, scaled)
    inside = make_model(PPO, VecNormalize(DummyVecEnv([lambda: scaled]))).learn(64)
    assert returns(inside, scaled) == returns(inside, inside.env)


def test_the_wrappers_of_training_are_known_in_worker_processes_while_those_run():
    class Halved(gym.ObservationWrapper):  # Being local, it cannot be sent to a worker.
        def observation(self, observation):
            return observation / 2

    with closing(SubprocVecEnv([lambda: Halved(gym.make(POLE))], "fork")) as workers:
        model = make_model(PPO, VecNormalize(workers)).learn(64)
        assert returns(model, Halved(gym.make(POLE))) == returns(model, model.env)
        with pytest.raises(ValueError, match="TransformObservation"):
            returns(model, wrappers.TransformObservation(gym.make(POLE), np.tanh, None))
    with pytest.raises(ValueError, match="Halved"):
        returns(model, Halved(gym.make(POLE)))


@pytest.mark.parametrize(
    ("algorithm", "env_id"), [(PPO, POLE), (SAC, "Pendulum-v1"), (SAC, "MountainCarContinuous-v0")]
)
def test_a_model_without_its_normalizer_is_refused_before_any_step(algorithm, env_id, tmp_path):
    env = VecNormalize(make_vec_env(env_id, 16, seed=0))
    model = make_model(algorithm, env, **{"buffer_size": 200} if algorithm is SAC else {})
    model.learn(96).save(tmp_path / "model")
    bare, spy = algorithm.load(tmp_path / "model"), Spy(gym.make(env_id))
    for use in (evaluate, evaluate_critic):
        with pytest.raises(ValueError, match=r"VecNormalize\.load.*vec_normalize=False"):
            use(bare, spy, n_steps=9)
    for trained in (bare, model):
        with pytest.raises(ValueError, match="has seen nothing"):
            evaluate(trained, VecNormalize(DummyVecEnv([lambda: spy])), n_steps=9)
    assert not spy.events
    if algorithm is PPO:
        with pytest.raises(ValueError, match="not in its file"):
            returns(PPO.load(tmp_path / "model", make_vec_env(env_id)), spy)
        assert returns(bare, env) == returns(model, env)


def test_a_model_that_saw_raw_observations_can_say_so(tmp_path):
    model = make_model(PPO, VecNormalize(make_vec_env(POLE), norm_obs=False)).learn(64)
    model.save(path := tmp_path / "model.zip")
    right, said = returns(model, POLE), load_policy(path, vec_normalize=False)
    assert returns(said, POLE) == right
    assert returns(PPO.load(path), VecNormalize(make_vec_env(POLE), norm_obs=False)) == right
    with pytest.raises(ValueError, match="not in the model's file"):
        evaluate_critic(said, POLE)  # Its rewards were scaled all the same.
    retrained = PPO.load(path, make_vec_env(POLE)).learn(32)
    assert returns(retrained, POLE) == returns(retrained.policy, POLE)


def test_a_model_without_gymnasiums_normalizer_is_refused():
    env = wrappers.NormalizeObservation(gym.make(POLE))
    model = make_model(PPO, env).learn(64)
    assert returns(model, env) == returns(model, model.env)
    with pytest.raises(ValueError, match="NormalizeObservation, which env lacks"):
        returns(model, POLE)


@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")])
@pytest.mark.parametrize(("makers", "limit"), LIMITS)
def test_the_time_limit_of_a_vec_env(kind, makers, limit):
    with closing(kind(makers)) as envs:
        make_model(PPO, envs).learn(32, watch := StateValueCallback(keep_steps=99, greedy=False))
        for run in (watch.trajectory, evaluate([0], envs, n_steps=9).trajectory):
            assert run._steps.origin.time_limit == limit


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
