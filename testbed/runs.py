"""A task whose values are plain, models that are told what to prefer, and runs to kill."""

import multiprocessing
import os
import time
import warnings

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from gym_loop._recording.sb3 import normalizers
from gym_loop.sb3 import EvalCallback, StateValueCallback, StateValueEvalCallback, load_policy
from gym_loop.sb3._scores import Score
from testbed.envs import Rule, Spy

HISTORY = {"training": "training.npz", "eval": "evaluations.npz", "swap": "evaluations.npz"}


def levers():
    """Three steps, of which each pays about 1 for action 1 and about 0 for action 0."""
    env = Rule(lambda state, action, rng: (state + 1, rng.normal(action, 0.1), state == 2))
    space = gym.spaces.Box(10, 13, (1,), np.int64)
    return Spy(gym.wrappers.TransformObservation(env, lambda x: np.array([10 + x]), space))


def envs(n_normalizers=0):
    env = DummyVecEnv([levers] * 2)
    for _ in range(n_normalizers):
        env = VecNormalize(env)
    return env


def leaning(action, env=None, seed=0):
    """It explores, never learns, and its greedy policy always takes this action."""
    options = {"n_steps": 10, "learning_rate": 0, "gamma": 1, "policy_kwargs": {"net_arch": []}}
    return turn(A2C("MlpPolicy", env or envs(), seed=seed, **options), action)


def turn(model, action, lean=1.0):
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.zero_()[action] = lean
    return model


class Swap(EvalCallback):
    """With an ``eval_env`` that is wrapped as training's is. At gamma 1, a value is a return."""

    def __init__(self, **options):
        super().__init__(envs(), **options)

    def _init_callback(self):
        self.eval_env = envs(len(normalizers(self.training_env)))
        for normalizer in normalizers(self.eval_env):
            normalizer.norm_reward = False
        super()._init_callback()

    @property
    def best_value(self):
        return self.best_mean_reward


def callback_for(kind, folder, freq=100, **options):
    options = {"log_path": folder, "best_model_save_path": folder} | options
    if kind == "training":
        return StateValueCallback(log_freq=freq, **options)
    if kind == "swap":
        return Swap(eval_freq=freq // 2, n_eval_episodes=20, verbose=0, warn=False, **options)
    return StateValueEvalCallback(levers, eval_freq=freq // 2, n_steps=60, verbose=0, **options)


def saved_action(folder):
    return int(A2C.load(folder / "best_model.zip").predict([10], deterministic=True)[0])


def timesteps(folder, kind):
    with np.load(folder / HISTORY[kind]) as history:
        return history["timesteps"].tolist()


class Each(BaseCallback):
    """Calls a function of the model at each step. Training stops if that gives False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def train_until_killed(folder, kind, ready):
    """Each evaluation is made to save its model, so that most of the time goes on writing."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    model, callback = leaning(1, envs(2)), callback_for(kind, folder, freq=20)

    def dethrone(model):
        callback._best_so_far.exists, callback._best_so_far.score = False, Score()
        callback.best_mean_reward = -np.inf
        if model.num_timesteps % 100 == 0:
            model.save(folder / "draft.zip")
            os.replace(folder / "draft.zip", folder / "checkpoint.zip")
            ready.set()

    model.learn(10**9, [callback, Each(dethrone)])


def kill_and_resume(folder, kind, delay):
    """Check what a kill leaves. Returns whether it came in the middle of a write."""
    fork = multiprocessing.get_context("fork")
    trainer = fork.Process(target=train_until_killed, args=(folder, kind, ready := fork.Event()))
    trainer.start()
    try:
        assert ready.wait(120)
        time.sleep(delay)
        assert trainer.is_alive()
    finally:
        trainer.kill()
        trainer.join()
    in_a_write = any(folder.glob(".*.tmp"))

    rows, saved = timesteps(folder, kind), load_policy(folder / "best_model.zip")
    assert rows == list(range(20, rows[-1] + 1, 20)) and saved.num_timesteps in rows[-2:]
    statistics = list(saved._normalizers)
    assert len(statistics) == 2
    if (beside := folder / "best_model_vecnormalize.pkl").exists():
        statistics.append(VecNormalize.load(beside, envs()))
    assert {round(x.obs_rms.count) for x in statistics} == {saved.num_timesteps + 2}

    model = A2C.load(folder / "checkpoint.zip", envs(2))
    start, callback = model.num_timesteps, callback_for(kind, folder, freq=20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        turn(model, 0).learn(100, callback, reset_num_timesteps=False)
    assert all("its history had reached" in str(x.message) for x in caught), caught[0].message
    assert timesteps(folder, kind) == list(range(20, start + 101, 20))
    assert saved_action(folder) == 1 and beside.exists() and not any(folder.glob(".*.tmp"))
    assert kind != "training" or callback.action_values().values.n_steps >= rows[-1] + 100
    return in_a_write
