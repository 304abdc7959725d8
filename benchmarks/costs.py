"""What single jobs cost, in seconds. They use the first release's interface, so it can run them."""

import gc
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np

import gym_loop
from testbed.walks import random_walk

RIVER = "gym_loop/RiverSwim-v0"


def timed(work):
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def process_megabytes():
    """The peak of this process. Unlike getrusage, it leaves out what the parent had."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def step_costs(env_id, rounds=40, steps=2000):
    """Per random step, bare and in each wrapper. They take turns, so noise hits all alike."""
    envs = {
        "bare": gym.make(env_id),
        "RecordStateValues": gym_loop.RecordStateValues(gym.make(env_id)),
        "keep_steps=0": gym_loop.RecordStateValues(gym.make(env_id), keep_steps=0),
        "model-based": gym_loop.RecordStateValues(gym.make(env_id), estimator="model"),
        "RecordEpisodeStatistics": gym.wrappers.RecordEpisodeStatistics(gym.make(env_id)),
    }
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


def river(n_steps):
    return gym_loop.MarkovRewardProcess.from_env(RIVER, [1] * 6).sample(n_steps, 0)


def update(data):
    rows = list(zip(*(column.tolist() for column in data), strict=True))
    update = gym_loop.LoopEstimator(0.99).update

    def work():
        for state, reward, next_state, terminated, truncated in rows:
            update(state, reward, next_state, terminated, truncated)

    return timed(work) / len(rows)


def td_by_hand(data):
    rows, values = list(zip(*(column.tolist() for column in data), strict=True)), defaultdict(float)

    def work():
        for state, reward, next_state, terminated, _ in rows:
            target = reward if terminated else reward + 0.99 * values[next_state]
            values[state] += 0.1 * (target - values[state])

    return timed(work) / len(rows)


def update_batch(data, size=None):
    n, estimator = len(data[0]), gym_loop.LoopEstimator(0.99)
    batches = [[x[i : i + (size or n)] for x in data] for i in range(0, n, size or n)]
    return timed(lambda: [estimator.update_batch(*batch) for batch in batches]) / n


def whole_job(data):
    estimator = gym_loop.LoopEstimator(0.99)
    return timed(lambda: (estimator.update_batch(*data), estimator.estimate()))


def job_megabytes(make, n_batches, *arguments):
    """The peak of a new process that feeds some batches, and estimates."""
    estimator, data = gym_loop.LoopEstimator(0.99), make(*arguments)
    for _ in range(n_batches):
        estimator.update_batch(*data)
    estimator.estimate()
    return process_megabytes()


def many_actions():
    states, rewards, *rest = random_walk(10**6, 10_000, 100)
    actions = np.random.default_rng(1).integers(4, size=10**6)
    run = gym_loop.Trajectory(states, rewards + 0.1 * actions, *rest, actions=actions)
    return timed(lambda: run.action_values(0.99, [0] * 10_000)), process_megabytes()


def with_mistakes(n_mistakes, n_states=3000):
    """Action 1 pays more in every state, and the policy takes 0 in the first ``n_mistakes``."""
    states, rewards, *rest = random_walk(100 * n_states, n_states, 100)
    actions = np.random.default_rng(1).integers(2, size=len(states))
    run = gym_loop.Trajectory(states, 0.1 * rewards + actions, *rest, actions=actions)
    policy, found = [int(state >= n_mistakes) for state in range(n_states)], []
    seconds = timed(lambda: found.extend(run.action_values(0.9, policy).mistakes))
    assert len(found) == n_mistakes, len(found)
    return seconds


def wide_actions(policy):
    data = random_walk(30_000, 3000, 100)
    run = gym_loop.Trajectory(*data, actions=np.random.default_rng(1).integers(3000, size=30_000))
    return timed(lambda: run.action_values(0.99, policy))


def write_log(path, n):
    """Users followed for 20 months in 50 states. Half have left by then."""
    import duckdb

    rows = """SELECT i // 20 AS episode, i % 20 AS time, hash(i) % 50 AS state, random() AS reward,
        i % 40 = 19 AS terminated FROM range($n) t(i) ORDER BY hash(i, 1)"""
    duckdb.sql(rows, params={"n": n}).write_parquet(path)


def read_log(path):
    import duckdb

    sort = "FROM read_parquet(?) ORDER BY episode, time"
    theirs = timed(lambda: duckdb.connect().execute(sort, [path]).fetchnumpy())
    return timed(lambda: value_log(path)), theirs


def value_log(path):
    gym_loop.read_log(path, time="time").estimate(0.99)
    return process_megabytes()
