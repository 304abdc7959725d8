"""Runs a policy in this process, and produces its steps. Who consumes them is not its concern."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.random import SeedSequence

from gym_loop._checks import Array
from gym_loop._core.packed import n_packed_bytes
from gym_loop._core.states import StateFn
from gym_loop._core.steps import Steps
from gym_loop._interrupts import uninterrupted
from gym_loop._policies.altered import Exploring
from gym_loop._policies.base import Setting
from gym_loop._policies.choice import make_policy
from gym_loop._rollout.drivers import Driver, EnvDriver, VectorEnvDriver
from gym_loop._rollout.seeding import borrowed_generators, next_seed
from gym_loop._sources.envs import check_observations, is_discrete, opened
from gym_loop._sources.recorder import Recorder

MEMORY_NOTE = (
    "The policy has memory, so a state's value depends on the way there. Only the episode "
    "averages hold."
)
NO_STATES_NOTES = tuple(
    f"There are no per-state values, because {cause}. For those, pass a state_fn that groups them."
    for cause in ("the observations are continuous", "nearly every observation was new")
)
_NO_MASKS_NOTE = "The policy takes action masks, but the environment gives none."
_STEPS_PER_TICK = 1000
_STEPS_PER_BUNCH = 16_000


class Stretch(NamedTuple):
    """The next steps of one environment. Where there are no states, their rows are 0.

    Attributes:
        reports: A line of `Driver.reports` for each episode that they end.
        monitored: As `Driver` has it.
        quota: The episodes that this environment was asked for, if any number was.
    """

    steps: Steps
    reports: Array
    monitored: bool
    quota: float


# Takes the number of a run, and a stretch for each of its environments.
Consumer: TypeAlias = Callable[[int, list[Stretch]], None]


@dataclass(frozen=True)
class Plan:
    """What to run.

    Attributes:
        n_steps: The whole budget.
        n_episodes: Stop once this many have ended, spread evenly over the environments.
        needs_states: Whether a run is of no use without them.
        episode_seed: What each episode's own seed is made from, if they are to have one.
        explore: The chance of a random action in place of the policy's, if it is to explore.
    """

    policy: Any
    env: Any
    state_fn: StateFn | None
    deterministic: bool
    cache_policy: bool | None
    n_steps: int
    n_episodes: int | None = None
    needs_states: bool = False
    episode_seed: tuple[int, ...] | None = None
    explore: float | None = None


def shares(total: int, n: int) -> list[int]:
    """``total`` in ``n`` nearly equal parts, the way SB3 shares out episodes."""
    return [(total + i) // n for i in range(n)]


class Rollout:
    """Use `Rollout.open`.

    Attributes:
        n_steps: The steps that it has passed on.
        detours: Those of `Exploring`.
    """

    def __init__(self, plan: Plan, driver: Driver, seeds: SeedSequence, seed_env: bool) -> None:
        space = driver.raw_space
        setting = Setting(
            driver.observation_space,
            driver.action_space,
            plan.deterministic,
            plan.cache_policy,
            own_states=plan.state_fn is not None,
            normalized=driver.normalized,
            # A network's output depends on the size of its batch, in the last digits.
            repeats=is_discrete(space) is not False
            and not (plan.n_episodes and isinstance(driver.action_space, gym.spaces.Box)),
            rng=random.Random(next_seed(seeds)),
        )
        self.env, self.n_steps = driver.env, 0
        self._driver, self._policy = driver, make_policy(plan.policy, setting)
        self.detours: Counter[Any] = Counter()
        if plan.explore is not None:
            self._policy = Exploring(self._policy, plan.explore)
            self.detours = self._policy.detours
        optional = not (plan.needs_states or self._policy.uses_states)
        if plan.state_fn is not None or not optional:
            check_observations(space, plan.state_fn)
        self._novelty = Novelty(plan.n_steps) if optional else None
        self._recorders = [Recorder(plan.state_fn, None, space, optional) for _ in driver.wanted]
        self._no_states = NO_STATES_NOTES[0]
        for recorder in self._recorders:
            recorder.hold(driver.action_space)
        if plan.n_episodes is not None:
            driver.wanted = [*shares(plan.n_episodes, driver.n_envs)]
        self._quotas = list(driver.wanted)
        seed = next_seed(seeds) if seed_env else None
        if plan.episode_seed is not None:
            if driver.n_envs > 1:
                raise ValueError(
                    "paired=True must seed each episode, which a vector environment does not "
                    f"allow: pass one environment, and use n_jobs. Got {driver.n_envs} in env"
                )
            driver.seeds = map(next_seed, itertools.repeat(SeedSequence(plan.episode_seed)))
            seed = next(driver.seeds)
        driver.start(self._recorders, self._policy, seed)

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

    @property
    def finished(self) -> bool:
        """Whether it has all the episodes that were wanted."""
        return max(self._driver.wanted) <= 0

    def run_to(self, n_steps: int, consume: Consumer, progress: Callable[[int], object]) -> None:
        """Go on up to ``n_steps`` in all, or as near as a vector environment can come."""
        n_envs, held = self._driver.n_envs, 0
        try:
            while (n_calls := (n_steps - self.n_steps - held) // n_envs) and not self.finished:
                self._driver.run(min(n_calls, -(-_STEPS_PER_TICK // n_envs)))
                before, held = held, sum(recorder.n_held for recorder in self._recorders)
                progress(held - before)
                self._watch_states(self.n_steps + held)
                if held >= max(_STEPS_PER_BUNCH, _STEPS_PER_TICK * n_envs):
                    self._pass_on(consume)
                    held = 0
        finally:
            self._pass_on(consume)

    def notes(self) -> list[str]:
        unmasked = self._policy.needs_masks and not self._driver.has_masks
        blind = any(recorder.blind for recorder in self._recorders)
        notes = [MEMORY_NOTE] * self._policy.has_memory + [_NO_MASKS_NOTE] * unmasked
        return [*notes, *self._policy.notes, *[self._no_states] * blind]

    def _watch_states(self, n_steps: int) -> None:
        if self._novelty and self._novelty.is_endless(self._recorders, n_steps):
            self._no_states = NO_STATES_NOTES[1]
        elif not any(recorder.blind for recorder in self._recorders):
            return
        self._novelty = None
        for recorder in self._recorders:
            recorder.go_blind()

    def _pass_on(self, consume: Consumer) -> None:
        with uninterrupted():
            bunch = []
            for recorder, told, quota in zip(
                self._recorders, self._driver.reports, self._quotas, strict=True
            ):
                self.n_steps += len(steps := recorder.take())
                # Ctrl-C can fall between an episode's last step and its report.
                told += [math.nan] * (3 * np.count_nonzero(steps.ended) - len(told))
                bunch.append(
                    Stretch(steps, np.reshape(told, (-1, 3)), self._driver.monitored, quota)
                )
                told.clear()
            consume(0, bunch)


def _driver(env: Any) -> Driver:
    if isinstance(env, gym.Env):
        return EnvDriver(env)
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvDriver(env)
    from gym_loop.sb3._vec_env import VecEnvDriver

    return VecEnvDriver(env)


_NEARLY_ALL = 0.9
_LEAST_STEPS, _MOST_STEPS = 1000, 50_000
_MOST_BYTES = 2**25


class Novelty:
    """A large world is all new at first too, so it gets half the budget, memory allowing."""

    def __init__(self, budget: int) -> None:
        self._patience = min(max(budget // 2, _LEAST_STEPS), _MOST_STEPS)
        self._seen: set[int] | None = set()
        self._bytes = 0

    def is_endless(self, recorders: list[Recorder], n_steps: int) -> bool:
        """Call it before the recorders' steps are taken."""
        if self._seen is None or n_steps < _LEAST_STEPS:
            return False
        for state in (state for recorder in recorders for state in recorder.index.rows):
            if (key := hash(state)) not in self._seen:
                self._seen.add(key)
                self._bytes += n_packed_bytes(state)
        new = len(self._seen) > _NEARLY_ALL * n_steps
        if not (new or self._bytes > _LEAST_STEPS * n_steps):
            self._seen = None
        return new and (n_steps >= self._patience or self._bytes > _MOST_BYTES)
