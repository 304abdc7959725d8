"""Runs a policy in this process, and produces its steps. Who consumes them is not its concern."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.random import SeedSequence

from gym_loop._checks import Array
from gym_loop._core.states import StateFn, check_observations
from gym_loop._core.steps import Steps
from gym_loop._evaluation.drivers import Driver, EnvDriver, VectorEnvDriver
from gym_loop._evaluation.seeding import borrowed_generators, next_seed
from gym_loop._interrupts import uninterrupted
from gym_loop._policies.base import Setting
from gym_loop._policies.choice import make_policy
from gym_loop._sources.envs import opened
from gym_loop._sources.recorder import Recorder

MEMORY_NOTE = (
    "The policy has memory, so a state's value depends on the way there. Only the episode "
    "averages hold."
)
_NO_MASKS_NOTE = "The policy takes action masks, but the environment gives none."
_STEPS_PER_TICK = 1000
_STEPS_PER_BUNCH = 8000

# Takes the number of a run, and for each of its environments the next steps, with what was
# reported of each episode that they end.
Consumer: TypeAlias = Callable[[int, list[tuple[Steps, Array]]], None]


@dataclass(frozen=True)
class Plan:
    """What to run."""

    policy: Any
    env: Any
    state_fn: StateFn | None
    deterministic: bool
    cache_policy: bool | None


class Rollout:
    """Use `Rollout.open`.

    Attributes:
        n_steps: The steps that it has passed on.
    """

    def __init__(self, plan: Plan, driver: Driver, seeds: SeedSequence, seed_env: bool) -> None:
        check_observations(driver.raw_space, plan.state_fn)
        setting = Setting(
            driver.observation_space,
            driver.action_space,
            plan.deterministic,
            plan.cache_policy,
            own_states=plan.state_fn is not None,
            normalized=driver.normalized,
            rng=random.Random(next_seed(seeds)),
        )
        self.env, self.n_steps = driver.env, 0
        self._driver, self._policy = driver, make_policy(plan.policy, setting)
        self._recorders = [Recorder(plan.state_fn, None) for _ in range(driver.n_envs)]
        for recorder in self._recorders:
            recorder.hold(driver.action_space)
        driver.start(self._recorders, self._policy, next_seed(seeds) if seed_env else None)

    @classmethod
    @contextmanager
    def open(cls, plan: Plan, seeds: SeedSequence, seed_env: bool) -> Iterator["Rollout"]:
        """A run that has been reset. On leaving, all that it borrowed is as it was."""
        with (
            borrowed_generators(seeds, [getattr(plan.policy, "action_space", None)]),
            opened(plan.env) as env,
        ):
            driver = _driver(env)
            with borrowed_generators(seeds, [driver.action_space]), driver.in_use():
                yield cls(plan, driver, seeds, seed_env)

    def run_to(self, n_steps: int, consume: Consumer, progress: Callable[[int], object]) -> None:
        """Go on up to ``n_steps`` in all, or as near as a vector environment can come."""
        n_envs, held = self._driver.n_envs, 0
        try:
            while n_calls := (n_steps - self.n_steps - held) // n_envs:
                self._driver.run(min(n_calls, -(-_STEPS_PER_TICK // n_envs)))
                before, held = held, sum(recorder.n_held for recorder in self._recorders)
                progress(held - before)
                if held >= max(_STEPS_PER_BUNCH, _STEPS_PER_TICK * n_envs):
                    self._pass_on(consume)
                    held = 0
        finally:
            self._pass_on(consume)

    def notes(self) -> list[str]:
        unmasked = self._policy.wants_masks and not self._driver.has_masks
        notes = [MEMORY_NOTE] * self._policy.has_memory + [_NO_MASKS_NOTE] * unmasked
        return [*notes, *self._policy.notes]

    def _pass_on(self, consume: Consumer) -> None:
        with uninterrupted():
            bunch = []
            for recorder, successes in zip(self._recorders, self._driver.successes, strict=True):
                self.n_steps += len(steps := recorder.take())
                # Ctrl-C can fall between an episode's last step and the note of its success.
                n_ended = np.count_nonzero(steps.terminated | steps.truncated)
                bunch.append((steps, np.array(successes + [math.nan] * (n_ended - len(successes)))))
                successes.clear()
            consume(0, bunch)


def _driver(env: Any) -> Driver:
    if isinstance(env, gym.Env):
        return EnvDriver(env)
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvDriver(env)
    from gym_loop.sb3._vec_env import VecEnvDriver

    return VecEnvDriver(env)
