"""Runs of a policy in joblib's workers."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import joblib
from numpy.random import SeedSequence
from tqdm import tqdm

from gym_loop._checks import as_count, as_number, as_seeds, is_from_sb3
from gym_loop._core.steps import Steps
from gym_loop._interrupts import uninterrupted
from gym_loop._policies.altered import ImprovedPolicy
from gym_loop._rollout.rollout import Consumer, Plan, Rollout, shares
from gym_loop._rollout.seeding import PairedSeeds, pack, unpack
from gym_loop._sources.envs import is_env

# A worker keeps nothing between tasks, so each round starts new trajectories. Rounds must be long
# for the sake of long episodes, and several for the sake of the progress bar and of Ctrl-C.
_SHORTEST_ROUND, _LONGEST_ROUND = 100_000, 1_000_000
_USUAL_ROUNDS = 8
_IN_PROCESS = ("SyncVectorEnv", "DummyVecEnv")
# Threads of one process share the global random generators, so their runs take turns.
_ONE_AT_A_TIME = threading.Lock()
_OPENING = 1000
_REPEATED_NOTE = (
    f"Two workers took the same first {_OPENING:,} steps. If the policy or the environment seeds a "
    "generator of its own, they repeat each other and the intervals are too narrow."
)


class ParallelRollout:
    """The counterpart of `Rollout`."""

    def __init__(self, plan: Plan, seeds: SeedSequence, parallel: Any, n_jobs: int) -> None:
        copyable = isinstance(plan.env, gym.Env) or type(plan.env).__name__ in _IN_PROCESS
        if is_env(plan.env) and not copyable:
            raise ValueError(
                f"n_jobs={n_jobs} cannot copy env={plan.env!r} to its workers: pass a function "
                "that makes it"
            )
        if (
            isinstance(plan.env, str) and plan.env in gym.registry
        ):  # Workers have their own registry.
            plan = replace(
                plan, env=partial(gym.make, gym.spec(plan.env), disable_env_checker=True)
            )
        plan = replace(plan, policy=_portable(plan.policy))
        self.detours: Counter[Any] = Counter()
        self._packed = pack(plan)  # In one piece, since the policy may refer to the environment.
        self._seeds, self._parallel, self._n_jobs = seeds, parallel, n_jobs
        self._notes: dict[str, None] = {}
        self._openings: list[int] = []
        self._budget_spent = self._n_runs = self.n_steps = 0
        self.env, self._n_episodes, self.finished = plan.env, plan.n_episodes, False

    @classmethod
    @contextmanager
    def open(cls, plan: Plan, seeds: SeedSequence, n_jobs: int) -> Iterator["ParallelRollout"]:
        with joblib.Parallel(n_jobs) as parallel:
            yield cls(plan, seeds, parallel, n_jobs)

    def run_to(self, n_steps: int, consume: Consumer, progress: Callable[[int], object]) -> None:
        total, self._budget_spent = n_steps - self._budget_spent, n_steps
        each = total // self._n_jobs
        n_rounds = max(min(each // _SHORTEST_ROUND, _USUAL_ROUNDS), each // _LONGEST_ROUND, 1)
        quotas: list[Any] = [None] * self._n_jobs
        if self._n_episodes is not None:  # No episode may be lost between rounds.
            n_rounds, quotas = 1, shares(self._n_episodes, self._n_jobs)
        budgets = iter(shares(total, n_rounds * self._n_jobs))
        for _ in range(n_rounds):
            tasks = zip(self._seeds.spawn(self._n_jobs), budgets, quotas, strict=False)
            harvest = self._parallel(
                joblib.delayed(_work)(self._packed, number, *task)
                for number, task in enumerate(tasks, self._n_runs)
            )
            with uninterrupted():
                self.finished = all(finished for *_, finished in harvest)
                for bunches, notes, n_taken, detours, _ in harvest:
                    self.detours.update(detours)
                    self._openings += _opening(bunches[0][0].steps)
                    self._n_runs += 1
                    for bunch in bunches:
                        consume(self._n_runs, bunch)
                    self._notes |= dict.fromkeys(notes)
                    self.n_steps += n_taken
                    progress(n_taken)

    def notes(self) -> list[str]:
        repeated = len(set(self._openings)) < len(self._openings)
        return [*[_REPEATED_NOTE] * repeated, *self._notes]


def _portable(policy: Any) -> Any:
    if isinstance(policy, ImprovedPolicy):
        return replace(policy, policy=_portable(policy.policy))
    if not is_from_sb3(policy):
        return policy
    from gym_loop.sb3._models import portable

    return portable(policy)


def _opening(steps: Steps) -> list[int]:
    """A fingerprint of a run's first steps, if it has enough."""
    first = steps[:_OPENING]
    states = tuple(first.states[row] for row in first.there.tolist())
    return [hash((states, first.rewards.tobytes()))] * bool(
        len(first) == _OPENING and first.here.all()
    )


def _work(
    packed: bytes, number: int, seeds: SeedSequence, n_steps: int, n_episodes: int | None
) -> tuple[list[Any], list[str], int, Any, bool]:
    plan, bunches = unpack(packed, seeds), []
    episode_seed = plan.episode_seed and (*plan.episode_seed, number)
    plan = replace(plan, n_steps=n_steps, n_episodes=n_episodes, episode_seed=episode_seed)
    with _ONE_AT_A_TIME, Rollout.open(plan, seeds, seed_env=True) as rollout:
        rollout.run_to(n_steps, lambda _, bunch: bunches.append(bunch), lambda _: None)
    return bunches, rollout.notes(), rollout.n_steps, rollout.detours, rollout.finished


@contextmanager
def running(plan: Plan, seed: Any, n_jobs: int, progress_bar: bool) -> Iterator[tuple[Any, Any]]:
    """A run of ``plan`` in this process or in workers, and what moves its progress bar."""
    if isinstance(seed, PairedSeeds):
        plan, seed = replace(plan, episode_seed=seed.shared), seed.own
    seeds = as_seeds(seed)
    opening: Any = (
        Rollout.open(plan, seeds, seed_env=seed is not None)
        if n_jobs == 1
        else ParallelRollout.open(plan, seeds, n_jobs)
    )
    with opening as run, tqdm(total=plan.n_steps, unit="step", disable=not progress_bar) as bar:
        yield run, bar.update


def as_workers(n_jobs: int) -> int:
    negative = as_number("n_jobs", n_jobs) < 0
    return as_count("n_jobs", joblib.effective_n_jobs(n_jobs) if negative else n_jobs, 1)
