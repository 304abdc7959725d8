"""Races among twelve policies, against exact values and against equal shares."""

import functools
import json
import time
from unittest import mock

import gymnasium as gym
import numpy as np
from scipy import signal

from benchmarks import zoo
from benchmarks.actions import truth
from benchmarks.learners import TASKS, q_learning
from benchmarks.problems import repeat, sharpness, table
from gym_loop import compare, evaluate
from gym_loop._compare import race as racing
from gym_loop._intervals.means import Totals
from gym_loop._intervals.results import NO_ESTIMATE
from gym_loop._offline.average import reward_per_step
from tests.support import LAKE, Bandit, Rule, optimal

N_POLICIES, BUDGET = 12, 10**6
TOLERANCES = {"FrozenLake 8x8": 0.03, "Slippery CliffWalking": 3, "Rainy Taxi": 1.5}
POLE = "CartPole-v1"
# A controller that leans further drifts off sooner: the returns fall from 500 to 110.
BIASES = 0.001 * np.array([8, 19, 21, 23, 25, 28, 32, 38, 48, 62, 85, 120])


def equal_shares():
    """The yardstick: the same rounds and the same stopping rule, but nobody sits a round out."""
    due = racing.Race._due

    def everyone(race, bar):
        growth = max(due(race, bar).values(), default=0)
        return {name: growth for name, x in race._entrants.items() if growth and not x.is_spent}

    return mock.patch.object(racing.Race, "_due", everyone)


def outcome(policies, env, exact, rng, **options):
    """The steps, whether the pick is wrong or missing, and how the winner's interval did."""
    found = compare(policies, env, n_steps=BUDGET, seed=int(rng.integers(2**31)), **options)
    leader = found.contenders[0]
    estimate, named = found.estimates[leader], found.best is not None
    wrong = named and exact[leader] < max(exact) - options["tolerance"]
    missed = estimate.low > exact[leader] or estimate.high < exact[leader]
    return (
        found.n_steps,
        wrong,
        not named,
        missed,
        estimate.half_width,
        estimate.value - exact[leader],
    )


def checkpoints(task, rng):
    env_id = TASKS[task][0]
    policies = dict(enumerate(policy for policy, _ in q_learning(task, N_POLICIES, rng)))
    exact = [truth(env_id, policy)[0] for policy in policies.values()]
    return policies, gym.make(env_id), exact, {"tolerance": TOLERANCES[task]}


def balancer(bias):
    return lambda x: int(x[2] + 0.2 * x[3] > bias)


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


WAYS = {
    "value": {},
    "value, pooled": {"pool": True},
    "episode_return": {"by": "episode_return"},
    "episode_return, pooled": {"by": "episode_return", "pool": True},
    "discounted_return": {"by": "discounted_return"},
    "success_rate": {"by": "success_rate"},
    "average_reward": {"by": "average_reward"},
}
LENGTH, SHORT_SIGHT = 2, 0.5


def gamble(rare, rate, way, rng):
    """A race of a steady policy and one that mostly looks 5 better, or worse, than it is.

    The second of two steps pays. A crash or a jackpot puts the gambler 5 on the other side.
    """
    sign, by = 1 if rare == "jackpot" else -1, WAYS[way].get("by", "value")
    means, success = [0, 5 * sign], [1 - rate / 2, 1 - rate] if sign < 0 else [rate / 2, rate]

    def rule(state, action, draws):
        if state < LENGTH - 1:
            return state + 1, 0, False
        draw = draws.random()
        env.won = draw > 1 - success[action]
        lucky = draw > 1 - rate if sign > 0 else draw < rate
        return 0, action * sign * (10 / rate * lucky - 5) + draws.uniform(-1, 1), True

    env = Rule(rule, LENGTH, info=lambda _: {"is_success": env.won})
    env.won = False
    unit = {"episode_return": 1, "average_reward": 1 / LENGTH}.get(by, SHORT_SIGHT ** (LENGTH - 1))
    exact, tolerance = [unit * mean for mean in means], 4.5 * unit
    if by == "success_rate":
        exact, tolerance = success, 0.45 * rate
    options = {"tolerance": tolerance, "gamma": SHORT_SIGHT, **WAYS[way]}
    if by not in ("value", "average_reward"):
        options["keep_steps"] = 0  # It only saves time.
    return outcome({x: [x] * LENGTH for x in (0, 1)}, env, exact, rng, **options)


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
