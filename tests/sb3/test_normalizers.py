"""Whose ``VecNormalize`` it is, and what it scaled, is told, measured or refused."""

import base64
import json
import pickle
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from gym_loop import check_critic, evaluate, evaluate_critic
from gym_loop.sb3 import load_policy
from testbed.envs import Rule
from tests.sb3.test_critic import with_critic
from tests.support import Chain


def noise(middle):
    def draw(rng):
        return rng.normal(middle, size=1).astype(np.float32)

    return Rule(lambda _, action, rng: (draw(rng), action, False), spaces.Box(-99, 99), first=draw)


def trained(algorithm, middle, seed):
    env = VecNormalize(DummyVecEnv([lambda: noise(middle)] * 2))
    options = {"n_steps": 32, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 99}
    return algorithm("MlpPolicy", env, seed=seed, **options).learn(64)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_folders_statistics_are_applied_only_if_shown_to_be_the_models(algorithm, tmp_path):
    model, other = trained(algorithm, 5, 0), trained(algorithm, 5, 1)
    model.save(tmp_path / "model")
    other.env.save(statistics := tmp_path / "vecnormalize.pkl")
    with pytest.raises(ValueError, match=r"another run's.*vec_normalize"):
        load_policy(tmp_path / "model")
    told = load_policy(tmp_path / "model", vec_normalize=statistics)
    assert told._normalizers[0].obs_rms.mean == other.env.obs_rms.mean
    model.env.save(statistics)
    assert load_policy(tmp_path / "model")._normalizers[0].obs_rms.mean == model.env.obs_rms.mean


def test_the_code_of_a_model_that_was_not_asked_for_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    model = trained(PPO, 5, 0)
    model.save(tmp_path / "model")
    model.env.save(tmp_path / "vecnormalize.pkl")
    last = {":serialized:": base64.b64encode(pickle.dumps(Touches())).decode()}
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr(
            "data", json.dumps({"_last_obs": last, "policy_class": {}, "start_time": 0})
        )
    assert load_policy(tmp_path / "model")._normalizers and not (tmp_path / "touched").exists()


@pytest.mark.parametrize("was_scaled", [True, False])
def test_a_critics_units_under_norm_reward_false_are_measured_or_asked_for(was_scaled):
    env = VecNormalize(DummyVecEnv([Chain]), norm_obs=False, norm_reward=False)
    env.ret_rms.var, env.ret_rms.count = np.array(16.0), 99
    model = with_critic(np.array([2.0, 1.75, 1.25, 0]) / (4 if was_scaled else 1), env)
    values = evaluate(model, Chain(), n_steps=9)
    for bias in (
        lambda **told: check_critic(model, values, **told).bias,
        lambda **told: evaluate_critic(model, Chain(), n_steps=9, **told).bias.value,
    ):
        env.training = True
        if was_scaled:
            with pytest.raises(ValueError, match="pass norm_reward=True or False"):
                bias()
        else:
            assert bias() == pytest.approx(0.25)
        for env.training in (True, False):
            assert bias(norm_reward=was_scaled) == pytest.approx(0.25)


@pytest.mark.parametrize("stacks", [False, True])
def test_a_truncated_episodes_last_observation_is_recorded_beneath_the_normalizer(stacks):
    def make():  # No simple fraction is near these, and most are clipped.
        return TimeLimit(Chain(spaces.Box(0, 1e9), lambda s: np.float32([np.pi ** (5 * s)])), 2)

    def last_states(env):
        env = VecFrameStack(env, 2) if stacks else env
        steps = evaluate("random", env, n_steps=8, state_fn=tuple).trajectory.columns()
        return steps["next_state"].tolist()

    env = VecNormalize(DummyVecEnv([make] * 2), clip_obs=1)
    assert last_states(env) == last_states(DummyVecEnv([make] * 2))
    assert "step_wait" not in vars(env.venv)
