"""Runs of a policy in joblib's workers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import joblib
from numpy.random import SeedSequence

from gym_loop._base.checks import as_count, as_number
from gym_loop._base.interrupts import uninterrupted
from gym_loop._evaluate.rollout import Chunk, Consumer, Plan, Rollout, RunNotes, shares
from gym_loop._evaluate.seeding import deserialize, serialize
from gym_loop._policies import snapshot
from gym_loop._recording.envs import is_env

# A worker keeps nothing between tasks, so each round starts new trajectories. Rounds must be long
# for the sake of long episodes, and several for the sake of the progress bar and of Ctrl-C.
_SHORTEST_ROUND, _LONGEST_ROUND = 100_000, 1_000_000
_USUAL_ROUNDS = 8
_IN_PROCESS = ("SyncVectorEnv", "DummyVecEnv")
# Threads of one process share the global random generators, so their runs take turns.
_ONE_AT_A_TIME = threading.Lock()


class _Harvest(NamedTuple):
    """What a worker brings back. ``passes`` has the chunks of each call of a `Consumer`."""

    passes: list[list[Chunk]]
    notes: RunNotes
    n_steps: int
    finished: bool


class Workers:
    """The counterpart of `Rollout`, for a `Run` in several processes."""

    def __init__(self, plan: Plan, seeds: SeedSequence, parallel: Any) -> None:
        is_one = isinstance(plan.env, gym.Env) and not isinstance(plan.env, gym.vector.VectorEnv)
        copyable = is_one or type(plan.env).__name__ in _IN_PROCESS
        if is_env(plan.env) and not copyable:
            raise ValueError(
                f"n_jobs={plan.n_jobs} cannot copy env={plan.env!r} to its workers: pass a "
                "function that makes it"
            )
        if isinstance(plan.env, str) and plan.env in gym.registry:
            # Workers have their own registry.
            plan = replace(
                plan, env=partial(gym.make, gym.spec(plan.env), disable_env_checker=True)
            )
        plan = replace(plan, policy=snapshot(plan.policy))
        self._job = serialize(plan)  # In one piece, since the policy may refer to the environment.
        self._seeds, self._parallel, self._n_jobs = seeds, parallel, plan.n_jobs
        self._notes, self._state_fn = RunNotes(), plan.state_fn
        self._budget_spent = self._n_rollouts = 0
        self.finished = False

    @classmethod
    @contextmanager
    def open(cls, plan: Plan, seeds: SeedSequence) -> Iterator["Workers"]:
        with joblib.Parallel(plan.n_jobs) as parallel:
            yield cls(plan, seeds, parallel)

    def run_to(
        self,
        n_steps: int,
        n_episodes: int | None,
        consume: Consumer,
        progress: Callable[[int], object],
    ) -> None:
        total, self._budget_spent = n_steps - self._budget_spent, n_steps
        each = total // self._n_jobs
        n_rounds = max(min(each // _SHORTEST_ROUND, _USUAL_ROUNDS), each // _LONGEST_ROUND, 1)
        quotas: list[Any] = [None] * self._n_jobs
        if n_episodes is not None:  # No episode may be lost between rounds.
            n_rounds, quotas = 1, shares(n_episodes, self._n_jobs)
        budgets = iter(shares(total, n_rounds * self._n_jobs))
        for _ in range(n_rounds):
            tasks = zip(self._seeds.spawn(self._n_jobs), budgets, quotas, strict=False)
            harvests = self._parallel(
                joblib.delayed(_work)(self._job, number, *task)
                for number, task in enumerate(tasks, self._n_rollouts)
            )
            with uninterrupted():
                self.finished = all(harvest.finished for harvest in harvests)
                for harvest in harvests:
                    self._take_in(harvest, consume)
                    progress(harvest.n_steps)

    def _take_in(self, harvest: _Harvest, consume: Consumer) -> None:
        self._notes = self._notes.joined(harvest.notes)
        for chunks in harvest.passes:
            chunks = [
                x._replace(steps=x.steps.with_origin(state_fn=self._state_fn)) for x in chunks
            ]
            consume(self._n_rollouts, chunks)
        self._n_rollouts += 1

    def notes(self) -> RunNotes:
        return self._notes


def _work(
    job: bytes, number: int, seeds: SeedSequence, n_steps: int, n_episodes: int | None
) -> _Harvest:
    plan, passes = deserialize(job, seeds), []
    episode_seed = plan.episode_seed and (*plan.episode_seed, number)
    plan = replace(plan, n_steps=n_steps, n_episodes=n_episodes, episode_seed=episode_seed)
    with _ONE_AT_A_TIME, Rollout.open(plan, seeds, []) as rollout:
        rollout.run_to(n_steps, n_episodes, lambda _, chunks: passes.append(chunks), lambda _: None)
    return _Harvest(passes, rollout.notes(), rollout.n_steps, rollout.finished)


def as_workers(n_jobs: int) -> int:
    negative = as_number("n_jobs", n_jobs) < 0
    return as_count("n_jobs", joblib.effective_n_jobs(n_jobs) if negative else n_jobs, 1)
