"""Runs of a policy in joblib's workers, merged into one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import joblib
from numpy.random import SeedSequence

from gym_loop._estimators.base import Estimator
from gym_loop._evaluation.episodes import EpisodeLog, Moments
from gym_loop._evaluation.rollout import OPENING, Job, Rollout
from gym_loop._evaluation.seeding import pack, unpack
from gym_loop._interrupts import uninterrupted
from gym_loop._sources.envs import is_env, is_from_sb3

# A worker keeps nothing between tasks, so each round starts new trajectories. Rounds must be long
# for the sake of long episodes, and several for the sake of the progress bar and of Ctrl-C.
_SHORTEST_ROUND, _LONGEST_ROUND = 100_000, 1_000_000
_USUAL_ROUNDS = 8
_IN_PROCESS = ("SyncVectorEnv", "DummyVecEnv")
# Threads of one process share the global random generators, so their runs take turns.
_ONE_AT_A_TIME = threading.Lock()
_REPEATED_NOTE = (
    f"Two workers took the same first {OPENING:,} steps. If the policy or the environment seeds a "
    "generator of its own, they repeat each other and the intervals are too narrow."
)


class ParallelRollout:
    """The counterpart of `Rollout`."""

    def __init__(self, job: Job, seeds: SeedSequence, parallel: Any, n_jobs: int) -> None:
        job.choice.refuse_instance(f"n_jobs={n_jobs}")
        self.estimator = job.new_estimator()
        try:
            self.estimator.merge(job.new_estimator())
        except (TypeError, ValueError) as error:
            raise ValueError(f"n_jobs={n_jobs} must merge the workers' data, but {error}") from None
        copyable = isinstance(job.env, gym.Env) or type(job.env).__name__ in _IN_PROCESS
        if is_env(job.env) and not copyable:
            raise ValueError(
                f"n_jobs={n_jobs} cannot copy env={job.env!r} to its workers: pass a function "
                "that makes it"
            )
        if isinstance(job.env, str) and job.env in gym.registry:  # Workers have their own registry.
            job = replace(job, env=partial(gym.make, gym.spec(job.env), disable_env_checker=True))
        if is_from_sb3(job.policy):
            from gym_loop.sb3._actor import portable

            job = replace(job, policy=portable(job.policy))
        self._packed = pack(job)  # In one piece, since the policy may refer to the environment.
        self._seeds, self._parallel, self._n_jobs = seeds, parallel, n_jobs
        self._notes: dict[str, None] = {}
        self._openings: list[int] = []
        self._budget_spent = self.n_steps = 0
        self.episodes = EpisodeLog(1, self.estimator.gamma)

    @classmethod
    @contextmanager
    def open(cls, job: Job, seeds: SeedSequence, n_jobs: int) -> Iterator["ParallelRollout"]:
        with joblib.Parallel(n_jobs) as parallel:
            yield cls(job, seeds, parallel, n_jobs)

    def run_to(self, n_steps: int, progress: Callable[[int], object]) -> None:
        total, self._budget_spent = n_steps - self._budget_spent, n_steps
        each = total // self._n_jobs
        n_rounds = max(min(each // _SHORTEST_ROUND, _USUAL_ROUNDS), each // _LONGEST_ROUND, 1)
        n_tasks = n_rounds * self._n_jobs
        for first in range(0, n_tasks, self._n_jobs):
            harvest = self._parallel(
                joblib.delayed(_work)(self._packed, seeds, (total + task) // n_tasks)
                for task, seeds in enumerate(self._seeds.spawn(self._n_jobs), first)
            )
            with uninterrupted():
                for estimator, totals, notes, opening in harvest:
                    self._openings += [hash(opening)] * (len(opening) == OPENING)
                    self.estimator.merge(estimator)
                    self.episodes.merge(totals)
                    self._notes |= dict.fromkeys(notes)
                    self.n_steps += estimator.n_steps
                    progress(estimator.n_steps)

    def notes(self) -> list[str]:
        repeated = len(set(self._openings)) < len(self._openings)
        return [*[_REPEATED_NOTE] * repeated, *self._notes]


def _work(
    job: bytes, seeds: SeedSequence, n_steps: int
) -> tuple[Estimator[Any], list[Moments], list[str], tuple[Any, ...]]:
    with _ONE_AT_A_TIME, Rollout.open(unpack(job, seeds), seeds, seed_env=True) as rollout:
        rollout.run_to(n_steps, progress=lambda _: None)
    return rollout.estimator, rollout.episodes.totals, rollout.notes(), rollout.opening
