"""Races among twelve policies, against exact values and against equal shares."""

import functools
import json
import time
from unittest import mock

import gymnasium as gym
import numpy as np
from scipy import signal

from benchmarks.tables import repeat, sharpness, table
from gym_loop import compare, evaluate
from gym_loop._compare import race as racing
from gym_loop._intervals.means import Totals
from gym_loop._intervals.results import NO_ESTIMATE
from gym_loop._offline.average import reward_per_step
from testbed import zoo
from testbed.actions import truth
from testbed.envs import LAKE, Bandit, optimal
from testbed.learners import TASKS, q_learning
from testbed.races import BUDGET, N_POLICIES, WAYS, balancer, gamble, outcome

TOLERANCES = {"FrozenLake 8x8": 0.03, "Slippery CliffWalking": 3, "Rainy Taxi": 1.5}
POLE = "CartPole-v1"
# A controller that leans further drifts off sooner: the returns fall from 500 to 110.
BIASES = 0.001 * np.array([8, 19, 21, 23, 25, 28, 32, 38, 48, 62, 85, 120])


def equal_shares():
    """The yardstick: the same rounds and the same stopping rule, but nobody sits a round out."""
    due = racing.Race._due

    def everyone(race, bar):
        growth = max(due(race, bar).values(), default=0)
        return {name: growth for name, x in race._arms.items() if growth and not x.is_spent}

    return mock.patch.object(racing.Race, "_due", everyone)


def checkpoints(task, rng):
    env_id = TASKS[task][0]
    policies = dict(enumerate(policy for policy, _ in q_learning(task, N_POLICIES, rng)))
    exact = [truth(env_id, policy)[0] for policy in policies.values()]
    return policies, gym.make(env_id), exact, {"tolerance": TOLERANCES[task]}


@functools.cache
def poles():
    """The truth is the mean of 400 episodes each, whose error is a tenth of the tolerance."""
    policies = dict(enumerate(map(balancer, BIASES)))
    options = {"n_episodes": 400, "n_steps": BUDGET, "seed": 0}
    return policies, [evaluate(x, POLE, **options).episode_return.value for x in policies.values()]


def cartpoles(known, rng):
    return known[0], POLE, known[1], {"tolerance": 40, "by": "episode_return"}


def near_misses(n, rng):
    exact = rng.permutation([0.6] + [0.499] * n).tolist()
    return {i: [i] for i in range(n + 1)}, Bandit(exact), exact, {"tolerance": 0.1, "gamma": 0.5}


def rare_outcomes():
    cases = [(rare, rate) for rare in ("crash", "jackpot") for rate in (0.05, 0.1, 0.3)]
    row = table("wrong picks in 300 races", *(f"{x} {rate:.0%}" for x, rate in cases), "undecided")
    for way in WAYS:
        found = np.array([repeat(300, gamble, *case, way).sum(axis=0) for case in cases], int)
        row(way, *found[:, 1], found[:, 2].sum())


def large_fields():
    row = table("pooled policies", "steps", "CPU seconds", "JSON bytes")
    best = optimal(LAKE).argmax(1)
    for n in (20, 200):
        rng = np.random.default_rng(0)
        tables = np.where(rng.random((n, 16)) < 0.2, rng.integers(4, size=(n, 16)), best)
        began = time.process_time()
        found = compare(dict(enumerate(tables)), LAKE, tolerance=0.05, pool=True, seed=0)
        size = len(json.dumps(found.to_dict()))
        row(n, f"{found.n_steps:,}", f"{time.process_time() - began:.1f}", f"{size:,}")


def average_rewards():
    age, no_episodes = np.arange(1000), Totals(*np.zeros((3, 0)))

    def warming(deficit, rng):
        streams = [rng.normal(0.5, 0.3, len(age)) - deficit for _ in range(16)]
        return reward_per_step(streams, no_episodes, 0.95)[0]

    def drifting(memory, rng):
        noise = signal.lfilter([1], [1, 1 / memory - 1], rng.normal(size=16_000))
        return reward_per_step([0.5 + noise], no_episodes, 0.95)[0]

    def clusters(n_steps, rng):
        try:
            return zoo.two_clusters(n_steps).run(rng).average_reward()
        except ValueError:  # They never met.
            return NO_ESTIMATE

    def bounds(make, setting, rng):
        found = make(setting, rng)
        return found.low, found.high

    row = table("average reward", "answered", "coverage")
    for name, *case in (
        ("16 × 1,000 steps, no warm-up", warming, 0),
        ("nothing for 100 steps", warming, age < 100),
        ("a warm-up that fades in 100 steps", warming, np.exp(-age / 100)),
        ("one that fades in 300", warming, np.exp(-age / 300)),
        *((f"16,000 steps, alike for {n:,}", drifting, n) for n in (10, 100, 200, 1000)),
        *((f"two clusters, {n:,} steps", clusters, n) for n in (1000, 2500, 5000, 20_000)),
    ):
        low, high = repeat(200, bounds, *case).T
        answered, covered = np.sum(low <= high), np.sum((low <= 0.5) & (high >= 0.5))
        row(name, f"{answered / len(low):.0%}", f"{covered / answered:.0%}" if answered else "")


def race(make, ways, rng):
    policies, env, exact, options = make(rng)
    run = functools.partial(outcome, policies, env, exact, rng, **options)
    found = [run(pool=way == "pooled") for way in ways]
    with equal_shares():
        return [*found, run()]


def choosing():
    heads = "runs", "median steps", "times fewer", "wrong picks", "undecided", "winner covered"
    row = table("twelve policies", *heads, "half-width / 1.96 RMSE")
    both = "raced", "pooled"
    for name, make, ways, n_runs in (
        *((x, functools.partial(checkpoints, x), both, 12) for x in TOLERANCES),
        ("CartPole", functools.partial(cartpoles, poles()), ("raced",), 12),
        ("Eleven just outside the tolerance", functools.partial(near_misses, 11), both, 100),
        ("One just outside it", functools.partial(near_misses, 1), both, 100),
    ):
        *runs, equal = repeat(n_runs, race, make, ways).transpose(1, 2, 0)
        for way, (steps, wrong, undecided, missed, *errors) in zip(ways, runs, strict=True):
            cells = len(steps), f"{np.median(steps):,.0f}", f"{np.median(equal[0] / steps):.1f}"
            counts = int(wrong.sum()), int(undecided.sum()), f"{1 - missed.mean():.0%}"
            row(f"{name}, {way}", *cells, *counts, sharpness(*errors))
