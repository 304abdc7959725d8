"""The callbacks' returns and stops, against exact ones. `python -m benchmarks.training [NAME]`"""

import functools
import sys
import tempfile
import time
import warnings
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger

from benchmarks.tables import repeat, table
from gym_loop.sb3 import EvalCallback, StateValueCallback
from testbed.envs import LAKE, TAXI, Rule
from testbed.q_learning import QLearning
from testbed.tabular import AsPairs, TableEnv, exact_return, random_mdp, reservoir, workshop

N_EVALUATIONS, N_ENVS = 20, 8


def toy(name, **options):
    return partial(gym.make, name, disable_env_checker=True, **options)


# Each task's environment and the steps of a run. The workshop is learnt by PPO.
TASKS = {
    "Workshop, PPO": (lambda: AsPairs(workshop()), 80_000),
    "FrozenLake": (toy(LAKE), 40_000),
    "FrozenLake 8x8": (toy("FrozenLake8x8-v1"), 100_000),
    "Slippery CliffWalking": (toy("CliffWalkingSlippery-v1", max_episode_steps=200), 60_000),
    "Rainy Taxi": (toy(TAXI, is_rainy=True), 200_000),
    "Rainy Taxi, from 5,000 steps on": (toy(TAXI, is_rainy=True), 100_000),
    "Noisy random MDP": (partial(random_mdp, noise=3), 20_000),
    "Reservoir": (reservoir, 40_000),
}


class Every(BaseCallback):
    def __init__(self, n_timesteps, function):
        super().__init__()
        self.n_timesteps, self.function = n_timesteps, function

    def _on_step(self):
        if self.num_timesteps % self.n_timesteps == 0:
            self.function()
        return True


class Latest(KVWriter, dict):
    """The logger's latest value under each key."""

    def write(self, key_values, key_excluded, step=0):
        self.update(key_values)


def learner(make, rng):
    """A new model, and a function that gives the exact return of its greedy policy."""
    torch.set_num_threads(1)
    seed, env = int(rng.integers(2**30)), make()
    envs = make_vec_env(make, N_ENVS, seed)
    if not isinstance(env, AsPairs):
        model = QLearning("MlpPolicy", envs, seed=seed)
        return model, lambda: exact_return(env, model.table.argmax(axis=1))
    model = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, seed=seed)
    states = np.array(list(np.ndindex(6, 6)))
    return model, lambda: exact_return(env, model.predict(states, deterministic=True)[0] @ [3, 1])


class Sources(NamedTuple):
    """The errors of the return from each source, and more, at each evaluation of each run."""

    plain: np.ndarray
    plain_holds: np.ndarray
    pooled: np.ndarray
    pooled_holds: np.ndarray
    steps: np.ndarray  # With nothing withheld below 50% unsupported.
    steps_holds: np.ndarray
    unsupported: np.ndarray
    is_given: np.ndarray


def sources_run(task, rng):
    make, n_steps = TASKS[task]
    model, exact = learner(make, rng)
    gap, rows, logged = n_steps // N_EVALUATIONS, [], Latest()
    model.set_logger(Logger(None, [logged]))
    alone = StateValueCallback(eval_freq=0, warn=False)
    pooled = StateValueCallback(eval_env=make(), pool=True, eval_freq=gap // N_ENVS, warn=False)

    def witness():
        truth, row = exact(), []
        found = [
            [logged.pop(key + side, np.nan) for side in ("", "_low", "_high")]
            for key in ("eval/mean_reward", "state_value/episode_return")
        ]
        alone._rollouts.run.flush()
        if steps := alone._rollouts.greedy.estimates():
            episodes = steps.valuation.episodes
            own = episodes.estimate("episode_return", 0.95, fitted=True)
            found.append([own.value, own.low, own.high])
        else:
            found.append([np.nan] * 3)
        for value, low, high in found:  # A value that has no interval must be right as it is.
            low, high = (value, value) if np.isnan(low) else (low, high)
            row += [value - truth, low - 1e-5 <= truth <= high + 1e-5]
        rows.append([*row, *((episodes.unsupported, steps.has_return) if steps else (1, False))])

    model.learn(n_steps, [alone, pooled, Every(gap, witness)], log_interval=None)
    return rows[:N_EVALUATIONS]


@functools.cache
def sources_of(task):
    return Sources(*np.moveaxis(repeat(10, sources_run, task), -1, 0))


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors))) if np.size(errors) else np.nan


def sources():
    row = table(
        *("", "five episodes: RMSE", "coverage", "training steps: given", "RMSE", "coverage"),
        *("pooled: given", "RMSE", "coverage", "pooled / five episodes"),
    )
    for task in TASKS:
        found = sources_of(task)
        given = found.is_given == 1
        row(
            *(task, f"{rmse(found.plain):.2g}", f"{found.plain_holds.mean():.1%}"),
            *(f"{given.mean():.0%}", f"{rmse(found.steps[given]):.2g}"),
            f"{found.steps_holds[given].mean():.1%}",
            *(f"{np.isfinite(found.pooled).mean():.0%}", f"{rmse(found.pooled):.2g}"),
            *(f"{found.pooled_holds.mean():.1%}", f"{rmse(found.pooled) / rmse(found.plain):.2f}"),
        )
    edges = [0, 0.01, 0.02, 0.05, 0.2, 0.5]
    row = table("RMSE (evaluations), by the share unsupported", *(f"to {x:.0%}" for x in edges[1:]))
    for task in TASKS:
        found = sources_of(task)
        bins = np.where(np.isnan(found.steps), -1, np.digitize(found.unsupported, edges[1:]))
        errors = [found.steps[bins == i] for i in range(len(edges) - 1)]
        row(task, *(f"{rmse(own):.2g} ({len(own)})" if len(own) else "" for own in errors))


STOPPERS = {
    "training steps": lambda env, **options: StateValueCallback(**options),
    "pooled": lambda env, **options: StateValueCallback(eval_env=env, pool=True, **options),
    "EvalCallback": lambda env, **options: EvalCallback(env, verbose=0, **options),
}


def stop_run(stopper, make, n_steps, target, rng):
    """The timestep of the stop, or infinity; and whether the policy then falls short."""
    model, exact = learner(make, rng)
    options = {"eval_freq": n_steps // 25 // N_ENVS, "reward_threshold": target, "warn": False}
    eval_env = make()
    eval_env.reset(seed=int(rng.integers(2**31)))
    model.learn(n_steps + N_ENVS, STOPPERS[stopper](eval_env, **options))
    if model.num_timesteps > n_steps:
        return np.inf, False
    return model.num_timesteps, exact() < target


def coin(*outcomes):
    """Episodes of one step. Both actions have these pairs of a probability and a reward."""
    return gym.wrappers.TimeLimit(TableEnv([[[(p, 0, r, True) for p, r in outcomes]] * 2]), 1)


def stopping():
    row = table("25 evaluations", "target", "runs", *(f"{x}: wrong / stops" for x in STOPPERS))
    for name, make, n_steps, target, n_runs in (
        ("FrozenLake, Q-learning", *TASKS["FrozenLake"], 0.65, 20),
        ("1, or −100 one time in 50", partial(coin, (0.98, 1), (0.02, -100)), 1000, 0, 200),
        ("1 with the probability 0.97", partial(coin, (0.97, 1), (0.03, 0)), 1000, 0.975, 100),
        ("1 with the probability 0.6", partial(coin, (0.6, 1), (0.4, 0)), 1000, 0.61, 100),
    ):
        cells = []
        for stopper in STOPPERS:
            when, wrong = repeat(n_runs, stop_run, stopper, make, n_steps, target).T
            median = f", median {np.median(when):,.0f}" if np.median(when) < np.inf else ""
            cells.append(f"{wrong.sum():.0f} / {np.isfinite(when).sum()}{median}")
        row(name, target, n_runs, *cells)


def grid(env_id):
    """The view as a flat vector of small integers, which a small network learns from quickly."""
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gym.make(env_id, disable_env_checker=True))
    space = gym.spaces.Box(0, 10, (49,), np.int64)
    return gym.wrappers.TransformObservation(env, lambda x: x[..., 0].ravel().astype(int), space)


def grid_return(model, env):
    """Exact: the task is deterministic, and each start is as likely as any other."""
    core, total = env.unwrapped, []
    env.reset(seed=0)
    cells = [(x, y) for x in range(1, core.width - 1) for y in range(1, core.height - 1)][:-1]
    starts = [((1, 1), 0)] if core.agent_start_pos else [(x, i) for x in cells for i in range(4)]
    for core.agent_start_pos, core.agent_start_dir in starts:
        observation, seen, reward = env.reset()[0], set(), 0
        while not reward and (place := (*core.agent_pos, core.agent_dir)) not in seen:
            seen.add(place)
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
        total.append(reward)
    core.agent_start_pos = (1, 1) if len(starts) == 1 else None
    return np.mean(total)


def minigrid_run(env_id, n_steps, seed):
    """One run feeds a callback without `eval_env` and one with."""
    make, truths, held = partial(grid, env_id), [], []
    settings = {"n_steps": 64, "batch_size": 128, "n_epochs": 4, "learning_rate": 2e-3}
    model, env = PPO("MlpPolicy", make_vec_env(make, 8, seed), seed=seed, **settings), make()

    model.set_logger(Logger(None, [logged := Latest()]))

    def witness():
        low, high = (logged.get(f"eval/mean_reward_{x}", np.nan) for x in ("low", "high"))
        if not np.isnan(low):
            held.append(low - 1e-6 <= grid_return(model, env) <= high + 1e-6)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watches = [
            StateValueCallback(best_model_save_path=f"{folder}/0"),
            StateValueCallback(
                eval_env=make,
                best_model_save_path=f"{folder}/1",
                log_freq=n_steps // 10,
                callback_after_eval=Every(1, witness),
            ),
        ]
        model.learn(
            n_steps,
            [*watches, Every(n_steps // 10, lambda: truths.append(grid_return(model, env)))],
        )
        saved = [grid_return(PPO.load(f"{folder}/{i}/best_model"), env) for i in range(2)]
    changed = any("chang" in str(x.message) for x in caught)
    spent, covered = logged["state_value/eval_steps"], f"{sum(held)} of {len(held)}"
    return max(*truths, grid_return(model, env)), *saved, spent, covered, changed


def minigrid():
    row = table(
        "PPO",
        "seed",
        "best checkpoint",
        "saved, no eval_env",
        "saved, with one",
        "eval steps",
        "intervals that hold",
        "said to change",
    )
    for env_id, n_steps in (
        ("MiniGrid-Empty-5x5-v0", 15_360),
        ("MiniGrid-Empty-Random-6x6-v0", 25_600),
    ):
        for seed in range(5):
            *returns, spent, covered, changed = minigrid_run(env_id, n_steps, seed)
            row(env_id, seed, *(f"{x:.3f}" for x in returns), spent, covered, changed)


def wandering(n_states, n_successors, limit):
    """Each state and action leads to one of some random others."""
    successors = np.random.default_rng(0).integers(n_states, size=(n_states, 4, n_successors))

    def rule(state, action, rng):
        return (
            int(successors[state, action, int(rng.random() * n_successors)]),
            action == state % 4,
            False,
        )

    return gym.wrappers.TimeLimit(Rule(rule, n_states, 4), limit)


class Timed(StateValueCallback):
    seconds = 0.0

    def update_locals(self, locals_):
        start = time.process_time()
        super().update_locals(locals_)
        self.seconds += time.process_time() - start

    def on_step(self):
        start, go_on = time.process_time(), super().on_step()
        self.seconds += time.process_time() - start
        return go_on


def cost():
    """CPU time inside the callback's steps, over all else of PPO at its default settings."""
    row = table("PPO", "environments", "steps", "evaluations", "callback / the rest")
    for name, env, n_envs, n_steps in (
        ("FrozenLake", LAKE, 1, 16_384),
        ("FrozenLake", LAKE, 16, 65_536),
        ("Taxi", TAXI, 1, 16_384),
        ("Taxi", TAXI, 16, 65_536),
        ("MiniGrid-Empty-5x5", partial(grid, "MiniGrid-Empty-5x5-v0"), 8, 32_768),
        ("900 states", partial(wandering, 900, 20, 200), 8, 65_536),
        ("900 states, a limit of 1,000", partial(wandering, 900, 20, 1000), 8, 65_536),
        ("10,000 states", partial(wandering, 10_000, 3, 200), 8, 16_384),
    ):
        with tempfile.TemporaryDirectory() as folder:
            model = PPO("MlpPolicy", make_vec_env(env, n_envs), seed=0)
            watch, start = Timed(log_path=folder, best_model_save_path=folder), time.process_time()
            share = model.learn(n_steps, watch) and watch.seconds / (
                time.process_time() - start - watch.seconds
            )
        row(name, n_envs, f"{n_steps:,}", len(watch._history), f"{share:.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for make in (sources, stopping, minigrid, cost):
        if make.__name__ in sys.argv or len(sys.argv) == 1:
            make()
