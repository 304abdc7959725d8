"""Speed and memory, as ratios within one run. `make bench` runs it; arguments pick rows by name.

The two sides of a ratio are timed in alternating pairs, and the median ratio is reported.
"""

import pickle
import statistics
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import torch
from gymnasium.vector import AutoresetMode
from joblib.externals.loky import ProcessPoolExecutor
from pyarrow.csv import read_csv
from pyarrow.json import read_json
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import costs, vectors
from benchmarks.costs import peak_bytes, river, timed
from gym_loop import (
    LoopEstimator,
    ModelBasedEstimator,
    evaluate,
    evaluate_actions,
    evaluate_critic,
    read_log,
    sb3,
)
from testbed import uncompiled
from testbed.critics import Linear
from testbed.tabular import AsPairs, workshop
from testbed.walks import random_walk, ring

LAKE, TAXI, RELEASE = "FrozenLake-v1", "Taxi-v4", "a46e3b8"


def process(form):
    """A process whose gym_loop is ours, "compiled" or "uncompiled", or the first release."""
    if form != RELEASE:
        return ProcessPoolExecutor(1, initializer=uncompiled.use if form == "uncompiled" else None)
    folder = Path("build", RELEASE).resolve()
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "gym_loop"])
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return ProcessPoolExecutor(1, initializer=lambda: sys.path.insert(0, str(folder)))


standing_process = cache(process)


def run_in(form, function, *arguments):
    return standing_process(form).submit(function, *arguments).result()


def ratio(name, top, bottom, pairs=7, unit="µs"):
    """Each side returns its own cost in seconds."""
    report(
        name, [(top(), bottom()) if i % 2 else (bottom(), top())[::-1] for i in range(pairs)], unit
    )


def report(name, pairs, unit="µs"):
    ratios = sorted(a / b for a, b in pairs)
    a, b = (
        statistics.median(side) * {"µs": 1e6, "s": 1}[unit] for side in zip(*pairs, strict=True)
    )
    spread = f"({ratios[0]:.3g} to {ratios[-1]:.3g})"
    print(f"{name:66} {statistics.median(ratios):7.3f} {spread:17} {a:.3g} / {b:.3g} {unit}")


def figure(name, number):
    print(f"{name:66} {number:7.1f}")


def wrappers():
    for env_id, form in ((LAKE, "compiled"), (LAKE, "uncompiled"), (TAXI, "compiled")):
        runs = [run_in(form, costs.step_costs, env_id) for _ in range(3)]
        for name in list(runs[0])[1:]:
            report(f"{env_id}, {form}: {name} / bare step", [(x[name], x["bare"]) for x in runs])


def vector_wrapper():
    """Over Gymnasium's RecordEpisodeStatistics, on environments that cost next to nothing."""
    cases = [("ours", {"shows": x}) for x in ("cell", "position", "picture", "tuple", "floats")]
    cases += [("ours", {"shows": "dict", "limit": 50}), ("state_fn", {}), ("window", {})]
    cases += [("ours", {"mode": AutoresetMode.SAME_STEP, "limit": 50})]
    for n_envs, n_steps in ((16, 48_000), (1024, 512_000)):
        for wrapper, options in cases:
            sides = (
                partial(run_in, "compiled", vectors.wrapped, x, n_envs, n_steps, options)
                for x in (wrapper, "theirs")
            )
            name = ", ".join(str(x) for x in (wrapper, *options.values()))
            ratio(f"{n_envs} Walkers: {name}", *sides, 5)
    for name, options in (("every state", {}), ("states=[0]", {"states": [0]})):
        for n_calls in (500, 2000):
            with process("compiled") as fresh:
                megabytes = fresh.submit(vectors.megabytes, 4096, 1000, n_calls, **options).result()
            figure(f"4,096 Walkers, 10⁶ states, {name}, {n_calls} calls: MB", megabytes)


def vector_evaluation():
    compiled = partial(partial, run_in, "compiled")
    theirs = compiled(vectors.wrapped, "theirs", 1024, 10**6, {})
    table = compiled(vectors.table_on_walkers, 10**6)
    ratio("1,024 Walkers: evaluate a table / RecordEpisodeStatistics", table, theirs, 5)
    sides = (compiled(vectors.cartpoles, evaluates, 10**6) for evaluates in (True, False))
    ratio('1,024 native CartPoles: evaluate("random") / bare steps', *sides, 5)


def observations():
    for name in vectors.SINGLES:
        pairs = [run_in("compiled", vectors.single, name, 40) for _ in range(5)]
        report(f"{name}: RecordStateValues / bare step", pairs)


def training():
    vectors.ppo(True, 4096)  # This loads what the first run would otherwise wait for.
    sides = (partial(vectors.ppo, watched) for watched in (True, False))
    ratio("PPO on 900 states, with StateValueCallback / alone", *sides, 5)


def importing():
    sides = (partial(vectors.importing, f"import {x}") for x in ("gym_loop", "gymnasium"))
    ratio("import gym_loop / import gymnasium", *sides, 11, "s")


def sb3_cost(model, env_id, deterministic=True, n_envs=1):
    env, steps = make_vec_env(env_id, n_envs, seed=0), []
    episodes = {TAXI: 8}.get(env_id, 60) * (4 if n_envs > 1 else 1)
    run = partial(evaluate_policy, model, env, episodes, deterministic)
    return timed(lambda: run(callback=lambda *_: steps.append(1))) / len(steps)


def our_cost(model, env_id, n=100_000, run=evaluate, **options):
    return timed(lambda: run(model, env_id, n_steps=n, **options)) / n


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


@cache
def trained(env_id):
    return PPO("MlpPolicy", make_vec_env(env_id, 8), n_steps=128, batch_size=256, seed=0).learn(
        30_000
    )


def evaluation():
    for env_id in (LAKE, TAXI):
        ours, bare = (partial(cost, trained(env_id), env_id) for cost in (our_cost, table_cost))
        ratio(f"{env_id}: evaluate / the env from a table", ours, bare, 11)
        ratio(f"{env_id}: the same with keep_steps=0", partial(ours, keep_steps=0), bare, 11)
        ratio(f"{env_id}: evaluate_actions / the same", partial(ours, run=evaluate_actions), bare)


def against_sb3():
    for env_id in (LAKE, TAXI):
        theirs, ours = (partial(cost, trained(env_id), env_id) for cost in (sb3_cost, our_cost))
        ratio(f"{env_id}: evaluate_policy / evaluate", theirs, ours, 3)
        stochastic = (partial(cost, deterministic=False) for cost in (theirs, ours))
        ratio(f"{env_id}: the same, stochastic", *stochastic, 3)
        ratio(
            f"{env_id}: evaluate_policy on 16 envs / evaluate", partial(theirs, n_envs=16), ours, 3
        )


def swap_cost(function, model, make, n_episodes):
    """The whole call, with its set-up. Equal seeds give both functions the same episodes."""
    env = make()
    env.seed(0) if hasattr(env, "num_envs") else env.reset(seed=0)
    return timed(lambda: function(model, env, n_episodes, warn=False))


def swap():
    tasks = {env_id: (partial(gym.make, env_id), trained(env_id)) for env_id in (LAKE, TAXI)}
    for name, make in (
        ("Workshop", lambda: AsPairs(workshop())),
        ("CartPole-v1", partial(gym.make, "CartPole-v1")),
    ):
        tasks[name] = make, PPO("MlpPolicy", make(), seed=0)
    for name, (make, model) in tasks.items():
        for form, make_env in (
            ("plain", make),
            ("a VecEnv of one", partial(make_vec_env, make)),
            ("a VecEnv of eight", partial(make_vec_env, make, 8)),
        ):
            for n in (10, 100):
                theirs, ours = (
                    partial(swap_cost, function, model, make_env, n)
                    for function in (evaluate_policy, sb3.evaluate_policy)
                )
                ratio(f"{name}, {form}, {n} episodes: SB3's / ours", theirs, ours, 3, "s")


def batches():
    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    one, many = (partial(our_cost, model, "CartPole-v1", 8000, n_envs=n) for n in (1, 16))
    ratio("CartPole-v1: evaluate with n_envs=1 / n_envs=16", one, many, 3)
    ratio(
        "CartPole-v1: evaluate_policy / n_envs=16", partial(sb3_cost, model, "CartPole-v1"), many, 3
    )


def critic():
    def both(name, policy, env, n, own, **options):
        ours = partial(our_cost, policy, env, n, evaluate_critic, critic=own, **options)
        plain = partial(our_cost, policy, env, n, **options)
        ratio(f"{name}: evaluate_critic / evaluate", ours, plain)

    for algorithm, env_id in ((PPO, "CartPole-v1"), (TD3, "Pendulum-v1"), (SAC, "Pendulum-v1")):
        model, greedy = algorithm("MlpPolicy", env_id, seed=0), algorithm is TD3
        for n_envs, n in ((1, 2000), (16, 8000)):
            name = f"{algorithm.__name__}, {env_id}, n_envs={n_envs}"
            both(name, model, env_id, n, None, n_envs=n_envs, deterministic=greedy)
    system = Linear(0.99)
    limited = gym.wrappers.TimeLimit(system, 100)
    both("No network, a linear system", system.policy, limited, 20_000, system.values)
    both(
        f"PPO from its cache, {LAKE}",
        PPO("MlpPolicy", LAKE),
        LAKE,
        20_000,
        None,
        deterministic=False,
    )


def estimator():
    """Beside TD(0) as a user would write it, which is biased and has no intervals."""
    for name, job, data, *size in (
        ("update, RiverSwim", costs.update, river(300_000)),
        ("update_batch, RiverSwim", costs.update_batch, river(10**6)),
        (
            "update_batch, 5,000 states, truncations",
            costs.update_batch,
            random_walk(10**6, 5000, 100),
        ),
        ("batches of ten steps", costs.update_batch, river(10_000), 10),
    ):
        compiled, uncompiled = (
            partial(run_in, x, job, data, *size) for x in ("compiled", "uncompiled")
        )
        ratio(f"{name} / TD(0) by hand", compiled, partial(costs.td_by_hand, data), 5)
        ratio(f"{name}: uncompiled / compiled", uncompiled, compiled, 1)


def growth():
    """Work that must not grow with the product of two sizes, over the same job without it."""
    for name, cost, more, usual in (
        ("4,096 sub-environments: evaluate / with keep_steps=0", vectors.many_envs, 10**6, 0),
        ("action_values: 3,000 mistakes / none", costs.with_mistakes, 3000, 0),
        ('3,000 states and actions: "random" / policy=None', costs.wide_actions, "random", None),
    ):
        ratio(name, partial(cost, more), partial(cost, usual), 5, "s")
    job = (costs.whole_job, random_walk(10**6, 5000, 100))
    sides = (partial(run_in, form, *job) for form in (RELEASE, "compiled"))
    ratio(f"update_batch and estimate, 5,000 states: {RELEASE} / compiled", *sides, 11, "s")


def scaling():
    for name, more, usual in (
        ("100 states, 10 times the steps", (10**7, 100), (10**6, 100)),
        ("5,000 states, 10 times the steps", (10**7, 5000), (10**6, 5000)),
        ("5,000 states, 10 times the states", (10**6, 50_000), (10**6, 5000)),
    ):
        jobs = (partial(costs.whole_job, random_walk(*x, 100)) for x in (more, usual))
        ratio(name, *jobs, 3, "s")


def solving():
    for name, data, kind, gamma in (
        ("100,000 random states", random_walk(10**6, 10**5, 100), LoopEstimator, 0.99),
        ("100,000-state chain", ring(10**6, 10**5, 97), LoopEstimator, 0.9999),
        ("100,000-state chain, model-based", ring(10**6, 10**5, 97), ModelBasedEstimator, 0.9999),
    ):
        fed = kind(gamma)
        feeding = timed(partial(fed.update_batch, *data))
        report(f"{name}: estimate / update_batch", [(timed(fed.estimate), feeding)], "s")
        figure(f"{name}: peak MB of estimate", peak_bytes(fed.estimate) / 1e6)


def memory():
    def walk(n):
        chosen = LoopEstimator(0.99, states=[0])
        for state in range(n):
            chosen.update(state, 1.0, state + 1)
        chosen.estimate()

    for n in (10**4, 10**6):
        figure(f"states=[0] among {n:,} states: peak kB", peak_bytes(partial(walk, n)) / 1e3)
    pickled = pickle.dumps(evaluate("random", TAXI, n_steps=200_000).trajectory)
    figure("bytes of a kept step", len(pickled) / 200_000)
    for name, *job in (
        ("10⁷ steps of 100 states, with truncations", random_walk, 10, 10**6, 100, 100),
        ("10⁶ states, with truncations", ring, 2, 10**6, 10**6, 97),
    ):
        with process("compiled") as fresh:
            figure(f"{name}: MB of the process", fresh.submit(costs.job_megabytes, *job).result())


def logs():
    seconds = {}
    for n in (10**6, 10**7):
        path = str(Path("build", f"log-{n}.parquet").resolve())
        run_in("compiled", costs.write_log, path, n)
        with process("compiled") as fresh:
            pairs = [fresh.submit(costs.read_log, path).result() for _ in range(3)]
            report(f"{n:,} unsorted rows to values / DuckDB reads and sorts them", pairs, "s")
        with process("compiled") as fresh:  # One that DuckDB has not used.
            figure("MB of the process", fresh.submit(costs.value_log, path).result())
        seconds[n] = statistics.median(ours for ours, _ in pairs)
        Path(path).unlink()
    figure("ten times the rows", seconds[10**7] / seconds[10**6])


def log_formats():
    def read(source):
        return timed(lambda: read_log(source(), time="time"))

    Path("build").mkdir(exist_ok=True)
    costs.write_log(parquet := "build/log.parquet", 10**6)
    numbers = pd.read_parquet(parquet)
    seconds = pd.to_timedelta(20 * numbers["episode"] + numbers["time"], "s")
    texts = numbers.assign(
        episode="user " + numbers["episode"].astype(str),
        state="plan " + numbers["state"].astype(str),
        time=(pd.Timestamp("2024") + seconds).astype(str),
    )
    for name, rows in (("numbers", numbers), ("names and dates", texts)):
        rows.to_csv("build/log.csv", index=False)
        rows.to_json("build/log.jsonl", orient="records", lines=True)
        for path, arrow in (("build/log.csv", read_csv), ("build/log.jsonl", read_json)):
            sides = partial(read, partial(str, path)), partial(read, partial(arrow, path))
            ratio(f"10⁶ rows of {name}: {path} / as an Arrow table", *sides, unit="s")
            Path(path).unlink()
    Path(parquet).unlink()


def actions():
    with process("compiled") as fresh:
        for name, found in zip(
            ("seconds", "MB"), fresh.submit(costs.many_actions).result(), strict=True
        ):
            figure(f"action values of 10,000 states from 10⁶ steps: {name}", found)


def parallel():
    def run(n_jobs, n_steps=600_000):
        return timed(lambda: evaluate("random", LAKE, n_steps=n_steps, n_jobs=n_jobs))

    figure("starting two workers, once: seconds", run(2, 10))
    ratio("n_jobs=1 / n_jobs=2", partial(run, 1), partial(run, 2), 3, "s")

    def bare(n_jobs):
        task = joblib.delayed(costs.step_costs)
        return timed(lambda: joblib.Parallel(n_jobs)([task(LAKE, 20), task(LAKE, 20)]))

    ratio(
        "the machine's limit: the same for bare steps", partial(bare, 1), partial(bare, 2), 3, "s"
    )


ROWS = [
    importing,
    wrappers,
    observations,
    vector_wrapper,
    vector_evaluation,
    training,
    evaluation,
    against_sb3,
    swap,
    batches,
    critic,
    estimator,
    growth,
    scaling,
    solving,
    memory,
    logs,
    log_formats,
    actions,
    parallel,
]

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)  # The fastest setting for networks this small.
    for row in ROWS:
        if row.__name__ in sys.argv or len(sys.argv) == 1:
            row()
