"""The costs of vector environments and of large observations. Each is seconds per step."""

import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import gym_loop
from benchmarks.costs import process_megabytes, timed
from testbed.envs import LAKE, TAXI
from testbed.walkers import Walkers

WRAPPERS = {
    "bare": lambda envs: envs,
    "ours": lambda envs: gym_loop.vector.RecordStateValues(envs),
    "state_fn": lambda envs: gym_loop.vector.RecordStateValues(envs, state_fn=lambda x: x // 2),
    "window": lambda envs: gym_loop.vector.RecordStateValues(envs, window=50_000),
    "theirs": gym.wrappers.vector.RecordEpisodeStatistics,
}


def stepped(envs, n_calls):
    actions = np.random.default_rng(0).integers(
        envs.single_action_space.n, size=(n_calls, envs.num_envs)
    )

    def work():
        for batch in actions:
            envs.step(batch)

    envs.reset(seed=0)
    return timed(work) / actions.size


def wrapped(wrapper, n_envs, n_steps, options):
    return stepped(WRAPPERS[wrapper](Walkers(n_envs, **options)), n_steps // n_envs)


def table_on_walkers(n_steps):
    table = np.random.default_rng(0).choice([0, 2], 400)  # Down or right.
    table = 0.5 * np.eye(4)[table] + 0.5 / 4
    return timed(lambda: gym_loop.evaluate(table, Walkers(1024), n_steps=n_steps, seed=0)) / n_steps


def many_envs(keep_steps):
    options = {"n_steps": 20_000, "keep_steps": keep_steps, "seed": 0}
    return timed(lambda: gym_loop.evaluate("random", Walkers(4096), **options))


def cartpoles(evaluates, n_steps):
    envs = gym.make_vec("CartPole-v1", 1024, vectorization_mode="vector_entry_point")
    if not evaluates:
        return stepped(envs, n_steps // 1024)
    return timed(lambda: gym_loop.evaluate("random", envs, n_steps=n_steps, seed=0)) / n_steps


def one_hot_taxi():
    rows, space = np.identity(500, np.int64), spaces.Box(0, 1, (500,), np.int64)
    return gym.wrappers.TransformObservation(gym.make(TAXI), lambda x: rows[x].copy(), space)


SINGLES = {
    "MiniGrid": lambda: gym.make("minigrid:MiniGrid-Empty-8x8-v0"),
    "one-hot Taxi": one_hot_taxi,
    "FrozenLake": lambda: gym.make(LAKE),
}


def single(name, n_rounds):
    """Wrapped and bare. They take turns, so noise hits both alike."""
    envs, seconds = [gym_loop.RecordStateValues(SINGLES[name]()), SINGLES[name]()], [0.0, 0.0]
    for env in envs:
        env.reset(seed=0)
    for seed in range(n_rounds):
        actions = np.random.default_rng(seed).integers(envs[0].action_space.n, size=500).tolist()
        for i, env in enumerate(envs):
            start = time.perf_counter()
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            seconds[i] += (time.perf_counter() - start) / (500 * n_rounds)
    return seconds


def ppo(watched, n_steps=65_536):
    """With few, large updates, so that the callback's share is as great as it gets."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    from benchmarks.training import wandering
    from gym_loop.sb3 import StateValueCallback

    torch.set_num_threads(1)
    envs = make_vec_env(lambda: wandering(900, 20, 200), 32, seed=0)
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=4096, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        callback = StateValueCallback(log_path=folder, best_model_save_path=folder)
        return timed(lambda: model.learn(n_steps, callback if watched else None)) / n_steps


def importing(statement):
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    with_bytecode = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # As an installed package has.
    return float(subprocess.check_output([sys.executable, "-c", code], env=with_bytecode))


def megabytes(n_envs, side, n_calls, **options):
    """Of this process, after walks that begin all over the grid."""
    walkers = Walkers(n_envs, side=side)
    rng, begin = np.random.default_rng(0), walkers._begin

    def anywhere(which):
        begin(which)
        walkers._at[which] = rng.integers(side, size=walkers._at[which].shape)

    walkers._begin = anywhere
    envs = gym_loop.vector.RecordStateValues(walkers, **options)
    envs.reset()
    for _ in range(n_calls):
        envs.step(rng.integers(4, size=n_envs))
    return process_megabytes()
