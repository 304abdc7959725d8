"""Races among twelve policies, against exact values and against equal shares."""

import functools
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks.actions import truth
from benchmarks.learners import TASKS, q_learning
from benchmarks.problems import repeat, sharpness, table
from gym_loop import compare, evaluate
from gym_loop._compare import race as racing
from tests.support import Bandit

N_POLICIES, BUDGET = 12, 10**6
TOLERANCES = {"FrozenLake 8x8": 0.03, "Slippery CliffWalking": 3, "Rainy Taxi": 1.5}
POLE = "CartPole-v1"
# A controller that leans further drifts off sooner: the returns fall from 500 to 110.
BIASES = 0.001 * np.array([8, 19, 21, 23, 25, 28, 32, 38, 48, 62, 85, 120])


def equal_shares():
    """The yardstick: the same rounds and the same stopping rule, but nobody sits a round out."""
    contenders = racing.contenders

    def all_or_one(judge, rule):
        left = contenders(judge, rule)
        return left if len(left) == 1 else list(judge.results)

    return mock.patch.multiple(racing, contenders=all_or_one, most_telling=lambda *_: [])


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
        *((x, functools.partial(checkpoints, x), both, 32) for x in TOLERANCES),
        ("CartPole", functools.partial(cartpoles, poles()), ("raced",), 32),
        ("Eleven just outside the tolerance", functools.partial(near_misses, 11), both, 300),
        ("One just outside it", functools.partial(near_misses, 1), both, 300),
    ):
        *runs, equal = repeat(n_runs, race, make, ways).transpose(1, 2, 0)
        for way, (steps, wrong, undecided, missed, *errors) in zip(ways, runs, strict=True):
            cells = len(steps), f"{np.median(steps):,.0f}", f"{np.median(equal[0] / steps):.1f}"
            counts = int(wrong.sum()), int(undecided.sum()), f"{1 - missed.mean():.0%}"
            row(f"{name}, {way}", *cells, *counts, sharpness(*errors))
