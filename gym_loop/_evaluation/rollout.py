"""One run of a policy, in this process."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random import SeedSequence

from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import Choice
from gym_loop._evaluation.drivers import Driver, EnvDriver, VectorEnvDriver
from gym_loop._evaluation.episodes import EpisodeLog
from gym_loop._evaluation.seeding import borrowed_generators, next_seed
from gym_loop._interrupts import uninterrupted
from gym_loop._policies.base import Setting
from gym_loop._policies.choice import make_policy
from gym_loop._sources.envs import opened, refuse_double_feed
from gym_loop._sources.feed import Feed, Tape
from gym_loop._states import StateFn, check_observations

MEMORY_NOTE = (
    "The policy has memory, so a state's value depends on the way there. Only the episode "
    "averages hold."
)
_NO_MASKS_NOTE = "The policy takes action masks, but the environment gives none."
OPENING = 1000
_STEPS_PER_TICK = 1000
_STEPS_PER_BATCH = 16_000


@dataclass(frozen=True)
class Job:
    """What to run."""

    policy: Any
    env: Any
    choice: Choice
    model_gamma: float | None
    state_fn: StateFn | None
    deterministic: bool
    cache_policy: bool | None

    def new_estimator(self) -> Estimator[Any]:
        return self.choice.make(self.model_gamma)


class Rollout:
    """Use `Rollout.open`.

    Attributes:
        n_steps: The steps that the estimator has had from this run.
        opening: The first `OPENING` of them, by which to tell runs apart.
    """

    def __init__(self, job: Job, driver: Driver, seeds: SeedSequence, seed_env: bool) -> None:
        check_observations(driver.raw_space, job.state_fn)
        setting = Setting(
            driver.observation_space,
            driver.action_space,
            job.deterministic,
            job.cache_policy,
            own_states=job.state_fn is not None,
            normalized=driver.normalized,
            rng=random.Random(next_seed(seeds)),
        )
        self._driver, self._policy = driver, make_policy(job.policy, setting)
        self.estimator = job.new_estimator()
        refuse_double_feed(driver.env, self.estimator)
        self.episodes = EpisodeLog(driver.n_envs, self.estimator.gamma)
        self.n_steps = 0
        self.opening: tuple[Any, ...] = ()
        self._feeds = [Feed(self.estimator, job.state_fn) for _ in range(driver.n_envs)]
        self._tapes = [Tape() for _ in self._feeds]
        for feed, tape in zip(self._feeds, self._tapes, strict=True):
            feed.sink = tape.record
        driver.start(self._feeds, self._policy, next_seed(seeds) if seed_env else None)

    @classmethod
    @contextmanager
    def open(cls, job: Job, seeds: SeedSequence, seed_env: bool) -> Iterator["Rollout"]:
        """A run that has been reset. On leaving, all that it borrowed is as it was."""
        with (
            borrowed_generators(seeds, [getattr(job.policy, "action_space", None)]),
            opened(job.env) as env,
        ):
            driver = _driver(env)
            with borrowed_generators(seeds, [driver.action_space]), driver.in_use():
                yield cls(job, driver, seeds, seed_env)

    def run_to(self, n_steps: int, progress: Callable[[int], object]) -> None:
        """Go on up to ``n_steps`` in all, or as near as a vector environment can come."""
        n_envs, held = self._driver.n_envs, 0
        try:
            while n_calls := (n_steps - self.n_steps - held) // n_envs:
                self._driver.run(min(n_calls, -(-_STEPS_PER_TICK // n_envs)))
                before, held = held, sum(map(len, self._tapes))
                progress(held - before)
                if held >= max(_STEPS_PER_BATCH, _STEPS_PER_TICK * n_envs):
                    self._flush()
                    held = 0
        finally:
            self._flush()

    def notes(self) -> list[str]:
        unmasked = self._policy.wants_masks and not self._driver.has_masks
        notes = [MEMORY_NOTE] * self._policy.has_memory + [_NO_MASKS_NOTE] * unmasked
        return [*notes, *self._policy.notes, *self.episodes.notes()]

    def _flush(self) -> None:
        with uninterrupted():
            for i, (feed, tape) in enumerate(zip(self._feeds, self._tapes, strict=True)):
                if not tape:
                    continue
                _, here, rewards, there, *flags = tape.take()
                steps = zip(here, rewards, there, *flags, strict=True)
                self.opening += tuple(islice(steps, OPENING - len(self.opening)))
                paid, terminated, truncated = np.array(rewards, dtype=float), *map(np.array, flags)
                self.estimator.update_batch(
                    here, paid, there, terminated, truncated, stream=feed.stream
                )
                self.n_steps += len(paid)
                ended, successes = np.logical_or(terminated, truncated), self._driver.successes[i]
                # Ctrl-C can fall between an episode's last step and the note of its success.
                successes += [math.nan] * (np.count_nonzero(ended) - len(successes))
                self.episodes.add(i, paid, ended, successes)
                successes.clear()
            self.episodes.settle()


def _driver(env: Any) -> Driver:
    if isinstance(env, gym.Env):
        return EnvDriver(env)
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvDriver(env)
    from gym_loop.sb3._vec_env import VecEnvDriver

    return VecEnvDriver(env)
