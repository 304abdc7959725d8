"""Runs of a policy in joblib's workers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from numpy.random import SeedSequence

from gym_loop._base.interrupts import uninterrupted
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.rollout import Chunk, Consumer, Rollout, RunFindings, shares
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


class _WorkerResult(NamedTuple):
    """What a worker brings back."""

    chunks: list[Chunk]
    noticed: RunFindings
    n_steps: int
    finished: bool


class Workers:
    """The counterpart of `Rollout`, for a `Runner` in several processes."""

    def __init__(
        self, policy: Any, env: Any, options: Options, seeds: SeedSequence, parallel: Any
    ) -> None:
        is_one = isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv)
        if is_env(env) and not (is_one or type(env).__name__ in _IN_PROCESS):
            raise ValueError(
                f"n_jobs={options.n_jobs} cannot copy env={env!r} to its workers: pass a "
                "function that makes it"
            )
        if isinstance(env, str) and env in gym.registry:  # Workers have their own registry.
            env = partial(gym.make, gym.spec(env), disable_env_checker=True)
        # Workers only take steps. The job is one piece, since the policy may refer to the env.
        options = replace(options, estimator="loop", label_fn=None)
        self._job = serialize((snapshot(policy), env, options))
        self._seeds, self._parallel, self._n_jobs = seeds, parallel, options.n_jobs
        self._noticed, self._state_fn = RunFindings(), options.state_fn
        self._budget_spent = self._n_rollouts = 0
        self.finished = False

    @classmethod
    @contextmanager
    def open(
        cls, policy: Any, env: Any, options: Options, seeds: SeedSequence
    ) -> Iterator["Workers"]:
        import joblib

        with joblib.Parallel(options.n_jobs) as parallel:
            yield cls(policy, env, options, seeds, parallel)

    def run_to(
        self,
        n_steps: int,
        n_episodes: int | None,
        consume: Consumer,
        progress: Callable[[int], object],
    ) -> None:
        """Go on up to these totals, in rounds that each give every worker a new trajectory."""
        import joblib

        total, self._budget_spent = n_steps - self._budget_spent, n_steps
        each = total // self._n_jobs
        n_rounds = max(min(each // _SHORTEST_ROUND, _USUAL_ROUNDS), each // _LONGEST_ROUND, 1)
        quotas: list[Any] = [None] * self._n_jobs
        if n_episodes is not None:  # No episode may be lost between rounds.
            n_rounds, quotas = 1, shares(n_episodes, self._n_jobs)
        budgets = iter(shares(total, n_rounds * self._n_jobs))
        for _ in range(n_rounds):
            tasks = zip(self._seeds.spawn(self._n_jobs), budgets, quotas, strict=False)
            all_returned = self._parallel(
                joblib.delayed(_work)(self._job, number, *task)
                for number, task in enumerate(tasks, self._n_rollouts)
            )
            with uninterrupted():
                self.finished = all(returned.finished for returned in all_returned)
                for returned in all_returned:
                    self._take_in(returned, consume)
                    progress(returned.n_steps)

    def _take_in(self, returned: _WorkerResult, consume: Consumer) -> None:
        self._noticed = self._noticed.joined(returned.noticed)
        for chunk in returned.chunks:
            steps = chunk.steps.with_origin(state_fn=self._state_fn)
            consume(self._n_rollouts, chunk._replace(steps=steps))
        self._n_rollouts += 1

    def noticed(self) -> RunFindings:
        return self._noticed


def _work(
    job: bytes, number: int, seeds: SeedSequence, n_steps: int, n_episodes: int | None
) -> _WorkerResult:
    """Run one rollout in a worker, and return its steps."""
    (policy, env, options), chunks = deserialize(job, seeds), []
    episode_seed = options.episode_seed and (*options.episode_seed, number)
    options = replace(options, n_steps=n_steps, episode_seed=episode_seed)
    with _ONE_AT_A_TIME, Rollout.open(policy, env, options, seeds, []) as rollout:
        rollout.run_to(n_steps, n_episodes, lambda _, chunk: chunks.append(chunk), lambda _: None)
    return _WorkerResult(chunks, rollout.noticed(), rollout.n_steps, rollout.finished)
