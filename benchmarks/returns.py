"""A learner's greedy return within the time limit, from its training steps, against exact ones."""

import functools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.tables import repeat, table
from gym_loop import Trajectory
from gym_loop._offline.episode_averages import EPISODE_METRICS
from gym_loop._offline.episodes import EpisodeValuation
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._policies.base import PolicyTable
from testbed import inventory
from testbed.actions import tables
from testbed.envs import LAKE
from testbed.learners import BIG_LAKE, TASKS, q_learning

N_LOOKS, DAYS, STOCKS = 10, 30, inventory.CAPACITY + 1
MONTH = "Inventory, 30 days"
STEPS = {
    "FrozenLake": 50_000,
    "FrozenLake 8x8": 200_000,
    "Slippery CliffWalking": 100_000,
    "Rainy Taxi": 300_000,
    "Noisy random MDP": 50_000,
    MONTH: 300_000,
}
GOALS = {LAKE: 1, BIG_LAKE: 1}  # The reward of a success, where not every termination is one.


class Month(inventory.Inventory):
    """Thirty days of the shop. It shows the day and the stock."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.MultiDiscrete([DAYS + 1, STOCKS])

    def reset(self, **options):
        self.day = 0
        return np.array([0, super().reset(**options)[0]]), {}

    def step(self, action):
        stock, profit, *_ = super().step(action)
        self.day += 1
        return np.array([self.day, stock]), profit, self.day == DAYS, False, {}


@functools.cache
def month_table():
    """By stock, order and demand: the stock left, and the profit. And the demands' odds."""
    days = [inventory.day(*x) for x in np.ndindex(STOCKS, STOCKS, 40)]
    left, profit = np.reshape(np.transpose(days), (2, STOCKS, STOCKS, 40))
    return left.astype(int), profit, stats.poisson.pmf(np.arange(40), inventory.MEAN_DEMAND)


def exact_month(policy):
    """The mean return, length and success, and the mean square of the return."""
    left, profit, odds = month_table()
    mean = square = np.zeros(STOCKS)
    for orders in np.reshape(policy, (-1, STOCKS))[:DAYS][::-1]:
        after, reward = left[np.arange(STOCKS), orders], profit[np.arange(STOCKS), orders]
        square = (reward**2 + 2 * reward * mean[after] + square[after]) @ odds
        mean = (reward + mean[after]) @ odds
    return mean[0], DAYS, np.nan, square[0]


def month_learner(n_steps, rng, epsilon=0.2):
    """Q-learning, as `q_learning` yields it. An order that the room does not allow is not tried."""
    left, profit, _ = (x.tolist() for x in month_table())
    q = [[0.0] * (STOCKS - state % STOCKS) for state in range((DAYS + 1) * STOCKS)]
    counts, state, rows = [[0] * len(own) for own in q], 0, []
    demands = rng.poisson(inventory.MEAN_DEMAND, n_steps).tolist()
    for t, (demand, draw) in enumerate(zip(demands, rng.random(n_steps).tolist(), strict=True), 1):
        (day, stock), own = divmod(state, STOCKS), q[state]
        order = int(draw / epsilon * len(own)) if draw < epsilon else own.index(max(own))
        after, reward = (
            (day + 1) * STOCKS + left[stock][order][demand],
            profit[stock][order][demand],
        )
        counts[state][order] += 1
        own[order] += (reward + max(q[after]) - own[order]) / counts[state][order] ** 0.6
        rows.append((state, reward, after, day + 1 == DAYS, order))
        state = after if day + 1 < DAYS else 0
        if t % (n_steps // N_LOOKS) == 0:
            *columns, orders = map(np.array, zip(*rows, strict=True))
            yield [own.index(max(own)) for own in q], Trajectory(*columns, actions=orders)


def month_ppo(seed, n_steps=192_000, n_envs=32):
    """The same of PPO. Each environment's steps are whole episodes at every look."""
    torch.set_num_threads(1)
    env, rows, looks = VecNormalize(make_vec_env(Month, n_envs, seed), norm_obs=False), [], []
    settings = {"n_steps": 60, "batch_size": 480, "n_epochs": 5, "gae_lambda": 0.8}
    model = PPO("MlpPolicy", env, learning_rate=2e-3, seed=seed, **settings)

    def see(step, _):
        before, after = (x @ [STOCKS, 1] for x in (model._last_obs, step["new_obs"]))
        rows.append([before, env.get_original_reward(), after, step["dones"], step["actions"]])
        if model.num_timesteps % (n_steps // N_LOOKS) == 0:
            columns = np.reshape(rows, (-1, DAYS, 5, n_envs)).transpose(2, 0, 3, 1).reshape(5, -1)
            whole = columns.astype(int)
            run = Trajectory(whole[0], columns[1], *whole[2:4], actions=whole[4])
            every = np.array(list(np.ndindex(DAYS + 1, STOCKS)))
            looks.append((model.predict(every, deterministic=True)[0].tolist(), run))
        return True

    model.learn(n_steps, see)
    return looks


def exact(env_id, policy):
    """As `exact_month`."""
    outcomes, start, limit, *_ = tables(env_id)
    odds, after, reward, ends = np.moveaxis(outcomes[np.arange(len(start)), policy], -1, 0)
    totals = np.zeros((4, len(start)))
    for _ in range(limit):
        total, length, success, square = totals[:, after.astype(int)] * (1 - ends)
        square += reward**2 + 2 * reward * total
        success += ends * (reward >= GOALS.get(env_id, -np.inf))
        totals = (odds * [reward + total, 1 + length, success, square]).sum(axis=-1)
    return totals @ start


def returns_run(task, rng):
    if task == MONTH:
        return scored(month_learner(STEPS[task], rng), exact_month)
    env_id, noise, _ = TASKS[task]
    learner = q_learning(task, N_LOOKS, rng, n_steps=STEPS[task])
    truth, limit = functools.partial(exact, env_id), tables(env_id)[2]
    return scored(learner, truth, noise, limit, GOALS.get(env_id, -np.inf))


def scored(learner, truth, noise=0, limit=None, goal=0):
    """By look and figure: the error, its room below and above, and the variance of one episode."""
    transitions, seen, looks = TransitionStatistics(1), 0, []
    for policy, run in learner:
        steps, seen = run._steps[seen:].with_origin(time_limit=limit), len(run)
        if limit:
            steps = replace(steps, success=1.0 * (steps.terminated & (steps.reward >= goal)))
        transitions.add(0, 0, steps)
        greedy = PolicyTable({state: {action: 1.0} for state, action in enumerate(policy)}, {})
        found = EpisodeValuation(transitions.mdp(), greedy).averages(0.95, fitted=True)
        *means, square = truth(policy)
        variance = square - means[0] ** 2 + noise**2 * means[1]
        figures = zip((getattr(found, name) for name in EPISODE_METRICS), means, strict=True)
        looks.append(
            [(x.value - true, x.value - x.low, x.high - x.value, variance) for x, true in figures]
        )
    return looks


def summary(runs):
    error, below, above, variance = np.moveaxis(runs, -1, 0)
    given, missed = ~np.isnan(below), (error > below + 1e-6) | (-error > above + 1e-6)
    coverages = [
        f"{1 - missed[..., i][given[..., i]].mean():.1%}" if given[..., i].any() else "none"
        for i in range(len(EPISODE_METRICS))
    ]
    late = np.s_[:, N_LOOKS // 2 :, 0]
    ours, theirs = np.sqrt([np.nanmean(error[late] ** 2), variance[late].mean() / 5])
    return (
        *(f"{given[..., 0].mean():.0%}", " / ".join(coverages)),
        *(f"{ours:.2g}", f"{theirs:.2g}", f"{ours / theirs:.2f}"),
        " / ".join(f"{np.nanmedian(side[late]) / ours:.1f}" for side in (below, above)),
    )


def returns():
    row = table(
        *(
            "Q-learning",
            "steps",
            "evaluations with an interval",
            "coverage: return / length / success",
        ),
        *("RMSE", "of five episodes", "ratio", "interval below / above, in RMSE"),
    )
    for task, n_steps in STEPS.items():
        row(task, f"{n_steps:,}", *summary(repeat(40, returns_run, task)))
    runs = [scored(month_ppo(seed), exact_month) for seed in range(3)]
    row("The same by PPO, 3 runs", "192,000", *summary(np.array(runs)))
