"""Each estimator's start value on the same trajectories, and the guaranteed interval's width."""

import pickle
from functools import partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.tables import repeat, table
from gym_loop import LoopEstimator, ModelBasedEstimator, TDEstimator, bounds
from testbed.envs import RIVER, TAXI
from testbed.problems import Problem

RUNS, STEPS = 200, 50_000
PROBLEMS = {
    "RiverSwim": Problem(RIVER),
    "RiverSwim, limit 20": Problem(RIVER, limit=20),
    "FrozenLake 8x8, limit 100": Problem("FrozenLake8x8-v1", limit=100),
    "Taxi, ε = 0.1": Problem(TAXI, epsilon=0.1, limit=200),
    "RiverSwim aliased": Problem(RIVER, aliased=True),
    "RiverSwim aliased, limit 20": Problem(RIVER, limit=20, aliased=True),
}


def ours(kind, gamma, columns):
    estimator = kind(gamma)
    estimator.begin_episode()
    estimator.update_batch(*columns)
    start = estimator.estimate().start
    return start.value, start.half_width, len(pickle.dumps(estimator))


def monte_carlo(gamma, columns):
    """The mean return from each episode's first state, up to its end. An endless one counts too."""
    _, rewards, _, terminated, truncated = columns
    episodes = np.split(rewards, np.flatnonzero(terminated | truncated) + 1)
    returns = [
        lfilter([1], [1, -gamma], episode[::-1])[-1] for episode in episodes[:-1] or episodes
    ]
    half = 1.96 * np.std(returns, ddof=1) / np.sqrt(len(returns)) if returns[1:] else np.nan
    return np.mean(returns), half, np.nan


METHODS = {
    "loop": partial(ours, LoopEstimator),
    "model": partial(ours, ModelBasedEstimator),
    "TD(0)": partial(ours, TDEstimator),
    "Monte Carlo": monte_carlo,
}


def one_run(problem, rng):
    columns = problem.sample(STEPS, rng)
    return [method(problem.gamma, columns) for method in METHODS.values()]


def guarantee():
    row = table("gamma", "default", "guaranteed", "Theorem 4.2", "least ratio")
    for gamma in (0.9, 0.99):
        estimator = LoopEstimator(gamma)
        estimator.update_batch(*Problem(RIVER).sample(100_000, 0))
        results = [
            estimator.estimate(),
            estimator.estimate(interval="guaranteed", return_range=(0, 1 / (1 - gamma))),
        ]
        halves = [[max(e.high - e.value, e.value - e.low) for e in r.values()] for r in results]
        halves.append([bounds.error_after_loops(e.count, gamma) for e in results[0].values()])
        ranges = [f"{min(half):.3g} to {max(half):.3g}" for half in halves]
        row(gamma, *ranges, f"{np.divide(halves[2], halves[1]).min():.0f}")


if __name__ == "__main__":
    row = table("problem (true value)", "estimator", "bias", "RMSE", "coverage", "kB")
    for name, problem in PROBLEMS.items():
        title = f"{name} ({problem.start_value:.4g})"
        runs = repeat(RUNS, one_run, problem)
        for method, (value, half, size) in zip(METHODS, np.transpose(runs, (1, 2, 0)), strict=True):
            error = value - problem.start_value
            coverage = "" if np.isnan(half).all() else f"{np.mean(np.abs(error) <= half):.0%}"
            memory = "" if np.isnan(size).all() else f"{size.mean() / 1000:.0f}"
            rmse = np.sqrt(np.mean(error**2))
            row(title, method, f"{error.mean():+.2g}", f"{rmse:.3g}", coverage, memory)
            title = ""
    guarantee()
