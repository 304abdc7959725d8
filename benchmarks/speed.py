"""Speed and memory, as ratios within one run. `make bench` runs it; arguments pick rows by name.

The two sides of a ratio are timed in alternating pairs, and the median ratio is reported.
"""

import gc
import statistics
import sys
import time
import tracemalloc
from functools import partial

import gymnasium as gym
import joblib
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from gym_loop import (
    LoopEstimator,
    MarkovRewardProcess,
    ModelBasedEstimator,
    RecordStateValues,
    evaluate,
)
from gym_loop.sb3 import StateValueCallback

LAKE, TAXI = "FrozenLake-v1", "Taxi-v4"


def timed(work):
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(name, top, bottom, pairs=7, unit="µs"):
    """Each side returns its own cost in seconds."""
    costs = [(top(), bottom()) if i % 2 else (bottom(), top())[::-1] for i in range(pairs)]
    report(name, costs, unit)


def report(name, costs, unit="µs"):
    ratios = sorted(a / b for a, b in costs)
    a, b = (
        statistics.median(side) * {"µs": 1e6, "s": 1}[unit] for side in zip(*costs, strict=True)
    )
    spread = f"({ratios[0]:.3g} to {ratios[-1]:.3g})"
    print(
        f"{name:62} {statistics.median(ratios):7.3f} {spread:17} {a:.3g} / {b:.3g} {unit}",
        flush=True,
    )


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def step_costs(envs, rounds=50, steps=2000):
    """Seconds per random step of each environment. They take turns, so noise hits all alike."""
    seconds = dict.fromkeys(envs, 0.0)
    for env in envs.values():
        env.reset(seed=1)
    for seed in range(rounds):
        for name, env in envs.items():
            actions = np.random.default_rng(seed).integers(env.action_space.n, size=steps).tolist()
            start = time.perf_counter()
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            seconds[name] += (time.perf_counter() - start) / (rounds * steps)
    return seconds


def against_bare(env_id, wraps, repeats=3):
    wraps = {"bare": lambda env: env, **wraps}
    runs = [
        step_costs({name: wrap(gym.make(env_id)) for name, wrap in wraps.items()})
        for _ in range(repeats)
    ]
    for name in list(wraps)[1:]:
        report(f"{env_id}: {name} / bare step", [(run[name], run["bare"]) for run in runs])


def wrappers():
    wraps = {
        "RecordStateValues": RecordStateValues,
        "RecordStateValues, model-based": partial(RecordStateValues, estimator="model"),
        "RecordEpisodeStatistics": gym.wrappers.RecordEpisodeStatistics,
    }
    for env_id in (LAKE, TAXI):
        against_bare(env_id, wraps)


def profile():
    """Where a wrapped step's time goes: its layers are switched off, one more in each row."""

    def without(n_layers, env):
        env = RecordStateValues(env)
        layers = [
            (env._feed, "reading", lambda: (0.0, 0)),
            (env.estimator, "_file", lambda row, end, reward, decay, step: None),
            (env.estimator, "_advance", lambda track, reward, state, terminated: None),
            (env._feed, "sink", lambda track, state, reward, onto, terminated, truncated: None),
        ]
        for layer in layers[:n_layers]:
            setattr(*layer)
        return env

    names = ("whole", "less reading", "less filing", "less segmenting", "less episodes")
    against_bare(LAKE, {name: partial(without, i) for i, name in enumerate(names)})


def sb3_cost(model, env_id, deterministic=True, n_envs=1):
    env, lengths = make_vec_env(env_id, n_envs, seed=0), []
    episodes = {LAKE: 150, TAXI: 16}[env_id] * (4 if n_envs > 1 else 1)
    seconds = timed(
        lambda: evaluate_policy(
            model, env, episodes, deterministic, callback=lambda *_: lengths.append(1)
        )
    )
    return seconds / len(lengths)


def our_cost(model, env_id, deterministic=True, n=100_000):
    return timed(lambda: evaluate(model, env_id, n_steps=n, deterministic=deterministic)) / n


def table_cost(model, env_id, n=100_000):
    """The limit: the environment alone, stepped from a table of the model's actions."""
    env = gym.make(env_id, disable_env_checker=True)
    table = model.predict(np.arange(env.observation_space.n), deterministic=True)[0].tolist()

    def work():
        state, _ = env.reset()
        for _ in range(n):
            state, _, terminated, truncated, _ = env.step(table[state])
            if terminated or truncated:
                state, _ = env.reset()

    return timed(work) / n


def evaluation():
    for env_id in (LAKE, TAXI):
        model = PPO("MlpPolicy", make_vec_env(env_id, 8), n_steps=128, seed=0).learn(30_000)
        theirs, ours = partial(sb3_cost, model, env_id), partial(our_cost, model, env_id)
        ratio(f"{env_id}: evaluate_policy / evaluate", theirs, ours)
        ratio(f"{env_id}: the same, stochastic", partial(theirs, False), partial(ours, False))
        ratio(f"{env_id}: evaluate_policy on 16 envs / evaluate", partial(theirs, n_envs=16), ours)
        ratio(
            f"{env_id}: evaluate / the env from a table", ours, partial(table_cost, model, env_id)
        )


def random_walk(n_steps, n_states, cut_every=None):
    """Every state links to every other."""
    rng = np.random.default_rng(0)
    path, never = rng.integers(n_states, size=n_steps + 1), np.zeros(n_steps, dtype=bool)
    cuts = np.arange(1, n_steps + 1) % cut_every == 0 if cut_every else never
    return path[:-1], rng.random(n_steps), path[1:], never, cuts


def ring(n_steps, n_states, cut_every):
    path = np.arange(n_steps + 1) % n_states
    _, rewards, _, never, cuts = random_walk(n_steps, n_states, cut_every)
    return path[:-1], rewards, path[1:], never, cuts


def loop_cost(data, kind=LoopEstimator, gamma=0.99):
    rows, update = list(zip(*(column.tolist() for column in data), strict=True)), kind(gamma).update

    def work():
        for state, reward, next_state, terminated, truncated in rows:
            update(state, reward, next_state, terminated, truncated)

    return timed(work) / len(rows)


def batch_cost(data, kind=LoopEstimator, gamma=0.99):
    return timed(lambda: kind(gamma).update_batch(*data)) / len(data[0])


def batches():
    for name, data in (
        (LAKE, MarkovRewardProcess.from_env(LAKE, "random").sample(10**6, 0)),
        ("6 states", random_walk(10**6, 6)),
        ("5,000 states", random_walk(10**6, 5000)),
    ):
        ratio(
            f"{name}: update / update_batch", partial(loop_cost, data), partial(batch_cost, data), 5
        )
    many, few = (partial(loop_cost, random_walk(300_000, n)) for n in (5000, 6))
    ratio("update at 5,000 states / at 6", many, few)


def training():
    """Whole runs differ by more than the callback costs, so it is timed from the inside."""

    def cost(kind, n_envs, **options):
        class Timed(kind):
            seconds = 0.0

            def clocked(self, method):
                start = time.perf_counter()
                answer = method()
                self.seconds += time.perf_counter() - start
                return answer

            def on_step(self):
                return self.clocked(super().on_step)

            def on_rollout_end(self):
                self.clocked(super().on_rollout_end)

        model, callback = PPO("MlpPolicy", make_vec_env(LAKE, n_envs), seed=0), Timed(**options)
        seconds = timed(lambda: model.learn(8192, callback=callback))
        return np.array([seconds - callback.seconds, callback.seconds]) / model.num_timesteps

    for n_envs in (1, 16):
        _, idle = cost(ConvertCallback, n_envs, callback=None)  # What SB3 calls if given none.
        runs = [cost(StateValueCallback, n_envs) for _ in range(3)]
        costs = [(rest + ours, rest + idle) for rest, ours in runs]
        report(f"PPO, n_envs={n_envs}: with the callback / without", costs)


def scaling():
    def whole_job(data):
        estimator = LoopEstimator(0.99)
        estimator.update_batch(*data)
        estimator.estimate()

    for name, more, usual in (
        ("100 states, 10 times the steps", (10**7, 100), (10**6, 100)),
        ("5,000 states, 10 times the steps", (10**7, 5000), (10**6, 5000)),
        ("5,000 states, 10 times the states", (10**6, 50_000), (10**6, 5000)),
    ):
        large, small = (partial(whole_job, random_walk(*size, 100)) for size in (more, usual))
        ratio(f"{name}: time", partial(timed, large), partial(timed, small), 3, "s")
        print(f"{name + ': peak memory':62} {peak_bytes(large) / peak_bytes(small):7.3f}")


def solving():
    for name, data, kind, gamma in (
        ("100,000 random states", random_walk(10**6, 10**5, 100), LoopEstimator, 0.99),
        ("100,000-state chain", ring(10**6, 10**5, 97), LoopEstimator, 0.9999),
        ("100,000-state chain, model-based", ring(10**6, 10**5, 97), ModelBasedEstimator, 0.9999),
    ):
        estimator = kind(gamma)
        estimator.update_batch(*data)
        read = partial(timed, estimator.estimate)
        for how, cost, pairs in (("update", loop_cost, 1), ("update_batch", batch_cost, 5)):
            feed = partial(cost, data, kind, gamma)
            ratio(f"{name}: estimate / {how}", read, lambda f=feed: f() * 10**6, pairs, "s")
        print(f"{name + ': peak MB of estimate':62} {peak_bytes(estimator.estimate) / 1e6:7.0f}")


def memory():
    def walk(n):
        estimator = LoopEstimator(0.99, states=[0])
        for state in range(n):
            estimator.update(state, 1.0, state + 1)
        estimator.estimate()

    for n in (10**4, 10**6):
        name = f"states=[0] among {n:,} states: peak kB"
        print(f"{name:62} {peak_bytes(partial(walk, n)) / 1e3:7.1f}")


def parallel():
    def run(n_jobs, n_steps=1_000_000):
        return timed(lambda: evaluate("random", LAKE, n_steps=n_steps, n_jobs=n_jobs))

    print(f"{'starting two workers, once: seconds':62} {run(2, 10):7.2f}")
    ratio("n_jobs=1 / n_jobs=2, 1,000,000 steps", partial(run, 1), partial(run, 2), 5, "s")

    def bare(n_jobs):
        task = joblib.delayed(lambda: step_costs({"bare": gym.make(LAKE)}, rounds=200))
        return timed(lambda: joblib.Parallel(n_jobs)([task(), task()]))

    ratio(
        "the machine's limit: the same for bare steps", partial(bare, 1), partial(bare, 2), 5, "s"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # The fastest setting for networks this small.
    rows = (wrappers, profile, evaluation, batches, training, scaling, solving, memory, parallel)
    for row in rows:
        if row.__name__ in sys.argv or len(sys.argv) == 1:
            row()
