"""Small real models of every algorithm."""

import gymnasium as gym
import numpy as np
from sb3_contrib import QRDQN, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from testbed.envs import Spy

_ROLLOUTS = {"n_steps": 32, "batch_size": 32}
ALGORITHMS = {
    PPO: {**_ROLLOUTS, "n_epochs": 1},
    A2C: {},
    DQN: {"learning_starts": 20, "buffer_size": 1000},
    QRDQN: {"learning_starts": 20, "buffer_size": 1000, "batch_size": 4, "exploration_fraction": 1},
    TRPO: {**_ROLLOUTS, "n_critic_updates": 1, "cg_max_steps": 2},
    MaskablePPO: {**_ROLLOUTS, "n_epochs": 1},
    RecurrentPPO: {**_ROLLOUTS, "n_epochs": 1},
}


class Rows(KVWriter, list):
    """A logger's output, as one dict for each dump."""

    def write(self, key_values, key_excluded, step=0):
        self.append({**key_values, "step": step})

    def having(self, key):
        return [row for row in self if key in row]


def make_model(algorithm, env, policy="MlpPolicy", **options):
    network = {"net_arch": [8]} | options.pop("policy_kwargs", {})
    if algorithm is RecurrentPPO:
        policy, network = "MlpLstmPolicy", network | {"lstm_hidden_size": 4}
    options = {"gamma": 0.9, "seed": 0, **ALGORITHMS.get(algorithm, {}), **options}
    return algorithm(policy, env, policy_kwargs=network, **options)


def watch_logs(model):
    model.set_logger(Logger(None, [rows := Rows()]))
    return rows


def pond():
    """A small FrozenLake, whose episodes end in every way, with a mask that forbids going up."""
    return _masked(Spy(_lake()))


def _lake():
    return gym.make("FrozenLake-v1", desc=["SFH", "FFG"], max_episode_steps=6)


def _masked(env):
    return ActionMasker(env, lambda _: np.array([True, True, True, False]))


def ponds(n=2):
    return DummyVecEnv([pond] * n)


def boxed_pond():
    """The pond with its states as vectors, which VecNormalize can normalise."""
    space = gym.spaces.Box(0, 30, (2,), np.int64)
    env = gym.wrappers.TransformObservation(_lake(), lambda s: np.array(divmod(s, 3)) * 7, space)
    return _masked(Spy(env))


def events_of(env):
    return env.env_method("get_wrapper_attr", "events")
