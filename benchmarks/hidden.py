"""Values where the states are not Markov. A miss counts whether or not it has a note."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import gymnasium as gym
import numpy as np

from benchmarks.tables import repeat, table
from gym_loop import Trajectory, evaluate
from testbed import zoo
from testbed.envs import RIVER
from testbed.merged import GAMMA, KINDS, half_of, merged_river
from testbed.problems import Problem


def long_run_truth(run, limit):
    """The mean return after a reset, and after a visit within ``limit`` to a frequent state."""
    columns, returns, starts, total = run.columns(), defaultdict(list), [], 0.0
    ended, ages = run._steps.ended, run._steps.age
    for t in range(np.flatnonzero(ended)[-1], -1, -1):
        total = columns["reward"][t] + GAMMA * total * (not ended[t])
        if ages[t] < limit:
            returns[columns["state"][t]].append(total)
        if t == 0 or ended[t - 1]:
            starts.append(total)
    return np.mean(starts), {s: np.mean(x) for s, x in returns.items() if len(x) > 1000}


def in_pieces(run, n_pieces, limit):
    """Runs of episodes up to ``limit`` from one long one, which also gives the truth."""
    steps, ages = run._steps, run._steps.age
    steps = replace(steps, truncated=ages == limit - 1)[ages < limit]
    ends = np.flatnonzero(steps.ended) + 1
    bounds = [0, *(part[-1] for part in np.array_split(ends, n_pieces))]
    pieces = [Trajectory._of(steps[a:b]) for a, b in pairwise(bounds)]
    return pieces, *long_run_truth(run, limit)


class Unlimited(gym.Wrapper):
    """A MiniGrid that is never cut. It draws the view from each place once, to save time."""

    def __init__(self, env):
        super().__init__(env)
        grid, draw, views = env.unwrapped, env.unwrapped.gen_obs, {}

        def view():
            if (place := (*grid.agent_pos, grid.agent_dir)) not in views:
                views[place] = draw()
            return views[place]

        grid.gen_obs = view

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, False, info


def minigrid(forward):
    """A policy that goes forward with this probability, and else turns either way.

    The truth lifts the time limit. MiniGrid then goes on, and its reward keeps falling.
    """
    rng, turn = np.random.default_rng(0), (1 - forward) / 2
    env = Unlimited(gym.make("minigrid:MiniGrid-Empty-5x5-v0"))
    run = evaluate(lambda _: rng.choice(3, p=[turn, turn, forward]), env, n_steps=300_000, seed=0)
    return in_pieces(run.trajectory, 100, limit=100)


def cartpole():
    options = {"state_fn": lambda x: int(x[0] > 0), "n_steps": 500_000, "seed": 0}
    return in_pieces(
        evaluate(lambda x: int(x[2] > 0), "CartPole-v1", **options).trajectory, 100, 500
    )


def river_under_a_state_fn(limit):
    def run(rng):
        env = gym.make(RIVER, max_episode_steps=limit)
        seed = int(rng.integers(2**31))
        return evaluate([1] * 2, env, state_fn=half_of, n_steps=20_000, seed=seed).trajectory

    return repeat_runs(run), *merged_river(limit)


def river_as_a_log(limit):
    return repeat_runs(zoo.merged(Problem(RIVER, limit=limit), half_of)), *merged_river(limit)


def repeat_runs(make):
    return [x["run"] for x in repeat(100, lambda rng: {"run": make(rng)})]


PROBLEMS = {
    "Merged RiverSwim, by `state_fn`": lambda: river_under_a_state_fn(None),
    "The same, limit 20": lambda: river_under_a_state_fn(20),
    "Merged RiverSwim, as a log": lambda: river_as_a_log(None),
    "The same as a log, limit 20": lambda: river_as_a_log(20),
    "A hidden coin, limit 25": lambda: (
        repeat_runs(zoo.hidden_coin),
        50,
        dict.fromkeys(range(3), 50),
    ),
    "CartPole, by side of the track": cartpole,
    "MiniGrid 5x5, a random walk": lambda: minigrid(0.4),
}


def figures(pairs):
    """Coverage and median width of the intervals given, and the share of values withheld."""
    value, low, high, truth = np.array([(e.value, e.low, e.high, true) for e, true in pairs]).T
    given = high >= low
    covered = (low[given] <= truth[given]) & (truth[given] <= high[given])
    width = np.median(high[given] - low[given])
    return f"{covered.mean():.1%}", f"{width:.3g}", f"{np.isnan(value).mean():.0%}"


def hidden():
    heads = [f"{of}: {x}" for of in ("start", "states") for x in ("coverage", "width", "withheld")]
    row = table("loop / model", "start value", *heads)
    for name, make in PROBLEMS.items():
        runs, start, values = make()
        cells = []
        for kind in KINDS:
            results = [run.estimate(GAMMA, estimator=kind) for run in runs]
            states = [(e, values[s]) for x in results for s, e in x.items() if s in values]
            cells.append([*figures((x.start, start) for x in results), *figures(states)])
        row(name, f"{start:.3g}", *(" / ".join(pair) for pair in zip(*cells, strict=True)))
