"""What the run folder costs, and what kills leave of it. `python -m benchmarks.saving [NAME]`"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tables import table
from gym_loop._recording.wrappers import borrow
from gym_loop.sb3 import StateValueCallback
from gym_loop.sb3._best_model import BestModel
from gym_loop.sb3._history import History
from gym_loop.sb3._sums import SumsFile
from testbed.envs import TAXI, Rule
from testbed.runs import HISTORY, kill_and_resume, leaning

WRITES = {"history": (History, "add"), "sums": (SumsFile, "save"), "model": (BestModel, "replace")}


def wide():
    """Hardly any transition comes twice, so its sums are as large as sums can be."""
    return Rule(
        lambda x, a, rng: (int(rng.integers(10_000)), rng.random(), rng.random() < 0.7), 10_000
    )


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def clocked(method, durations):
    def call(*arguments, **options):
        start = clocks()
        method(*arguments, **options)
        durations.append(clocks() - start)

    return call


def cost():
    """Timed from the inside. The wall clock has the waits for the disk."""
    halves = (f"{name}: calls, median CPU ms in each half" for name in WRITES)
    row = table("PPO", "steps", "saving / the rest, wall", "CPU", *halves)
    for name, env, n_envs, n_steps in (
        ("Taxi", TAXI, 1, 32_768),
        ("Taxi, 16 environments", TAXI, 16, 131_072),
        ("10,000 states, 8 environments", wide, 8, 65_536),
    ):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            model = PPO("MlpPolicy", make_vec_env(env, n_envs), seed=0)
            watch = StateValueCallback(log_path=folder, best_model_save_path=folder)
            durations = {write: [] for write in WRITES}
            for write, own in durations.items():
                owner, method = WRITES[write]
                borrow(stack, owner, **{method: clocked(getattr(owner, method), own)})
            start = clocks()
            model.learn(n_steps, watch)
            saving = sum(map(sum, durations.values()))
            shares = (f"{x:.2%}" for x in saving / (clocks() - start - saving))
        cells = []
        for own in durations.values():
            parts = np.array_split([cpu for _, cpu in own], 2 if len(own) > 1 else 1)
            cells.append(f"{len(own)}: " + ", ".join(f"{1e3 * np.median(x):.1f}" for x in parts))
        row(name, n_steps, *shares, *cells)


def kills():
    """It raises if a kill leaves anything wrong."""
    row, rng = table("callback", "kills", "of them in a write"), np.random.default_rng(0)
    leaning(1).learn(20)  # Torch imports more at its first update.
    for kind in HISTORY:
        found = Counter()
        for delay in rng.uniform(0, 0.3, 50):
            with tempfile.TemporaryDirectory() as folder:
                found[kill_and_resume(Path(folder), kind, delay)] += 1
        row(kind, found.total(), found[True])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for make in (cost, kills):
        if make.__name__ in sys.argv or len(sys.argv) == 1:
            make()
