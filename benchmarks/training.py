"""The greedy policy's value from training steps, beside five episodes, against exact values."""

import tempfile

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.actions import GAMMA, sample, tables, truth
from benchmarks.learners import BIG_LAKE, TASKS, q_learning
from benchmarks.problems import repeat, sharpness, table
from gym_loop._offline.experience import Experience
from gym_loop.sb3 import StateValueCallback
from gym_loop.sb3._greedy import value_of
from gym_loop.sb3._incumbent import rank
from tests.support import LAKE, TAXI

N_LOOKS, N_EPISODES = 20, 5
_DQN = {"target_update_interval": 500, "exploration_fraction": 0.5, "exploration_final_eps": 0.1}
_LAKE_DQN = {**_DQN, "learning_rate": 1e-3, "batch_size": 64, "train_freq": 2}
_LAKE_PPO = {"n_steps": 125, "learning_rate": 1e-3, "batch_size": 250}
# With the settings for the lakes, neither learns to deliver a passenger.
_TAXI = {"policy_kwargs": {"net_arch": [64]}}
_TAXI_DQN = {**_DQN, **_TAXI, "learning_rate": 2e-3, "batch_size": 128, "train_freq": 1}
_TAXI_PPO = {**_TAXI, "n_steps": 125, "learning_rate": 3e-3, "batch_size": 500}
_TAXI_PPO |= {"ent_coef": 0.05, "gae_lambda": 0.8}
# The algorithm, its settings, the environment, how many of it, and the steps.
SB3_RUNS = {
    "PPO, FrozenLake": (PPO, _LAKE_PPO, LAKE, 8, 40_000),
    "PPO, FrozenLake 8x8": (PPO, _LAKE_PPO, BIG_LAKE, 8, 100_000),
    "PPO, Taxi": (PPO, _TAXI_PPO, TAXI, 16, 240_000),
    "DQN, FrozenLake": (DQN, _LAKE_DQN, LAKE, 4, 40_000),
    "DQN, FrozenLake 8x8": (DQN, _LAKE_DQN, BIG_LAKE, 4, 100_000),
    "DQN, Taxi": (DQN, _TAXI_DQN, TAXI, 8, 160_000),
}


def five_episodes(env_id, policy, rng, noise=0):
    """What `EvalCallback` would see: the mean discounted return, the mean return, and the steps."""
    run = sample(env_id, policy, 0, N_EPISODES * tables(env_id)[2], rng)
    run._steps.reward[:] += noise * rng.normal(size=len(run))
    first = {name: column[:N_EPISODES] for name, column in run.episodes(GAMMA).items()}
    return first["discounted_return"].mean(), first["return"].mean(), first["length"].sum()


def cheap_run(task, rng):
    """For each look: our value and bounds, the exact value, five episodes, and whether we save."""
    env_id, noise, _ = TASKS[task]
    experience, incumbent, seen, looks = Experience(GAMMA), None, 0, []
    for policy, run in q_learning(task, N_LOOKS, rng):
        experience.add(0, 0, run._steps[seen:])
        seen, model, actions = len(run), experience.model(), dict(enumerate(policy))
        value = value_of(model, actions, GAMMA)
        saves = incumbent is None or rank(value.start()) > rank(
            value_of(model, incumbent, GAMMA).start()
        )
        incumbent, ours = actions if saves else incumbent, value.start(fitted=True)
        bounds = [np.nan] * 3 if value.doubts() else [ours.value, ours.low, ours.high]
        looks.append(
            [*bounds, truth(env_id, policy)[0], *five_episodes(env_id, policy, rng, noise), saves]
        )
    return looks


def sb3_run(name, rng):
    algorithm, settings, env_id, n_envs, n_steps = SB3_RUNS[name]
    torch.set_num_threads(1)
    seed, gap, rows = int(rng.integers(2**31)), n_steps // N_LOOKS, []
    model = algorithm("MlpPolicy", make_vec_env(env_id, n_envs, seed), seed=seed, **settings)
    states = np.arange(model.observation_space.n)

    class Witness(BaseCallback):
        def _on_step(self):
            if self.num_timesteps % gap == 0:
                policy = model.predict(states, deterministic=True)[0].tolist()
                history = watch._folder.history
                ours = [history[key][-1] for key in ("greedy", "greedy_low", "greedy_high")]
                saves = watch.best_timestep == self.num_timesteps
                rows.append(
                    [*ours, truth(env_id, policy)[0], *five_episodes(env_id, policy, rng), saves]
                )
            return True

    with tempfile.TemporaryDirectory() as folder:
        watch = StateValueCallback(log_freq=gap, log_path=folder, best_model_save_path=folder)
        model.learn(n_steps, [watch, Witness()])
    return rows[:N_LOOKS]


def summary(runs):
    value, low, high, exact, discounted, undiscounted, steps, saves = np.moveaxis(runs, -1, 0)
    given, late = ~np.isnan(low), np.s_[:, N_LOOKS // 2 :]
    missed = (exact < low - 1e-6) | (exact > high + 1e-6)
    ours, theirs = (np.sqrt(np.nanmean((x - exact)[late] ** 2)) for x in (value, discounted))
    each, best = np.arange(len(runs)), exact.max(axis=1)
    kept = N_LOOKS - 1 - saves[:, ::-1].argmax(axis=1), undiscounted.argmax(axis=1)
    regrets = (f"{np.mean(best - exact[each, look]).round(9):.2g}" for look in kept)
    to_match = steps[late].mean() * (theirs / ours) ** 2 if ours > 1e-9 else np.nan
    return (
        len(runs),
        f"{given.mean():.0%}",
        f"{1 - missed[given].mean():.1%}",
        sharpness(((high - low) / 2)[late], (value - exact)[late]),
        f"{round(ours, 9):.2g} / {theirs:.2g}",
        f"{float(f'{to_match:.2g}'):,.0f}" if to_match > 0 else "ours is exact",
        " / ".join(regrets),
    )


HEADS = (
    *("runs", "looks with an interval", "coverage", "half-width / 1.96 RMSE"),
    *("RMSE, ours / five episodes'", "steps a look to match ours", "regret, ours / theirs"),
)


def cheap_training():
    row = table("Q-learning", *HEADS)
    for task in TASKS:
        row(task, *summary(repeat(40, cheap_run, task)))


def sb3_training():
    row = table("SB3", *HEADS)
    for name in SB3_RUNS:
        row(name, *summary(repeat(4, sb3_run, name)))
