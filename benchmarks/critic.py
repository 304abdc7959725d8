"""How often the intervals of `evaluate_critic` hold a critic's true error."""

from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np

from benchmarks.tables import repeat, sharpness, table
from gym_loop import evaluate_critic, exact_values
from testbed.critics import Linear, OneHot, Visits
from testbed.envs import LAKE, RIGHT, RIVER, optimal

GAMMA, HORIZON, N_STEPS, RUNS = 0.98, 50, 10_000, 100
CRITICS = {
    "exact + 3": lambda v, x: v + 3,
    "half the truth": lambda v, x: v / 2,
    "constant": lambda v, x: 0 * v,
    "hidden error": lambda v, x: v + 3 * np.tanh(x[:, 0]),  # Like values have unlike errors.
}


class LinearTask:
    """It starts off centre, so early states differ from those where it is cut."""

    def __init__(self, rate=0.8):
        self.system = Linear(GAMMA, rate, start=(2.0, 1.0))
        self.policy, self.values = self.system.policy, self.system.values

    def env(self, limit):
        return gym.wrappers.TimeLimit(self.system, limit)


@dataclass
class TabularTask:
    env_id: str
    actions: list

    @cached_property
    def table(self):
        values = exact_values(self.actions, self.env_id, gamma=GAMMA)
        return np.nan_to_num(values.to_array(len(self.actions)))

    def policy(self, observation):
        return self.actions[observation.argmax()]

    def values(self, observations):
        return self.table[observations.argmax(axis=1)]

    def env(self, limit):
        return OneHot(gym.make(self.env_id, max_episode_steps=limit, disable_env_checker=True))


def trial(task, kind, limit, n_steps, rng):
    """Whether the bias, the start's and the bins' held; and the rest of a row of the table."""

    def critic(observations):
        return CRITICS[kind](task.values(observations), observations)

    env, seed = Visits(task.env(limit)), int(rng.integers(2**31))
    found = evaluate_critic(
        task.policy, env, critic=critic, gamma=GAMMA, n_steps=n_steps, seed=seed
    )
    bins, bounded = found.columns(), any("intervals span" in note for note in found.notes)
    bias, start, by_bin = env.truth(critic, task.values, bins["count"])
    true_values = bins["predicted"] - by_bin
    return (
        found.bias.low <= bias <= found.bias.high,
        found.start_bias.low <= start <= found.start_bias.high,
        np.mean((bins["low"] <= true_values) & (true_values <= bins["high"])),
        bounded,
        bias,
        found.bias.half_width,
        found.bias.value - bias,
    )


def critic():
    linear, lake = LinearTask(), TabularTask(LAKE, optimal(LAKE).argmax(1).tolist())
    tasks = {"Linear": linear, "FrozenLake": lake, "RiverSwim": TabularTask(RIVER, RIGHT)}
    cases = [
        (name, kind, horizons, N_STEPS)
        for name in tasks
        for kind in (CRITICS if name == "Linear" else ["half the truth"])
        for horizons in (1, 5)
    ]
    cases += [("Linear", "half the truth", 5, 2_500), ("Linear", "half the truth", None, N_STEPS)]
    tasks["Slow linear"] = LinearTask(rate=0.99)  # It has not settled when it is cut.
    cases += [("Slow linear", kind, 1, N_STEPS) for kind in ("half the truth", "constant")]
    cases += [("RiverSwim", "constant", 1, N_STEPS)]
    row = table(
        *("task", "critic", "limit", "true bias", "mean error", "coverage: bias / start / bins"),
        *("truncations bounded", "half-width / 1.96 RMSE"),
    )
    for name, kind, horizons, n_steps in cases:
        runs = repeat(RUNS, trial, tasks[name], kind, HORIZON * (horizons or n_steps), n_steps)
        bias, start, bins, bounded, truth, _, error = runs.mean(axis=0)
        row(
            name if n_steps == N_STEPS else f"{name}, {n_steps:,} steps",
            kind,
            horizons or "none",
            f"{truth:.2f}",
            f"{error:+.3f}",
            f"{bias:.1%} / {f'{start:.1%}' if horizons else 'none'} / {bins:.1%}",
            f"{bounded:.1%}",
            sharpness(*runs[:, -2:].T),
        )
