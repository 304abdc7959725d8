"""Runs a policy in this process, and produces its steps. Who consumes them is not its concern."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.random import SeedSequence

from gym_loop._base.checks import Array
from gym_loop._base.interrupts import uninterrupted
from gym_loop._base.notes import Note
from gym_loop._evaluate.drivers import UNDER_WAY, Driver, EnvDriver, Report, VectorEnvDriver
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.seeding import (
    SeedEachEpisode,
    borrowed_generators,
    episode_seeds,
    next_seed,
)
from gym_loop._evaluate.user_metrics import SUCCESS, Outcome
from gym_loop._policies import make_policy
from gym_loop._policies.altered import Exploring
from gym_loop._policies.base import Policy, Setting
from gym_loop._recording.ends import UNCLEAR_NOTE, unclear_ends
from gym_loop._recording.envs import check_state_fn, has_floats, leaves, opened
from gym_loop._recording.recorder import recorders_of
from gym_loop._recording.views import EnvView, VectorView
from gym_loop._steps.buffer import StepBuffer
from gym_loop._steps.packed import n_packed_bytes
from gym_loop._steps.states import State
from gym_loop._steps.steps import NO_FACTS, Facts, Steps

_NO_MASKS_NOTE = Note(
    "no_masks",
    "The policy takes action masks, but the environment gives none, so every action was allowed. "
    "Give it an action_masks() method, or an info['action_mask'].",
)
_STEPS_PER_TICK = 1000
_STEPS_PER_PASS = 16_000


class Chunk(NamedTuple):
    """The next steps of all environments of a rollout, those of each after those of the last.

    Attributes:
        steps: Where there are no states, their rows are 0.
        sizes: How many of them each environment took.
        reports: The numbers of a `Report` for each episode that they end.
        outcomes: For each of those episodes, what the user's metrics came to, or None.
        current_games: The game that is under way in each environment after them.
        quotas: The games that each environment was asked for, if any number was.
        overruled: For each environment, those of `Exploring`; empty if the run does not explore.
    """

    steps: Steps
    sizes: Array
    reports: Array
    outcomes: list[Outcome | None]
    current_games: Array
    quotas: Array
    overruled: list[list[Any]]

    @property
    def envs(self) -> Array:
        """The environment of each step."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def by_env(self) -> Iterator[tuple[int, Steps]]:
        bounds = itertools.pairwise([0, *np.cumsum(self.sizes).tolist()])
        return ((env, self.steps[first:last]) for env, (first, last) in enumerate(bounds))


class RunFindings(NamedTuple):
    """What a run has noticed: the facts, and the notes on its steps and on its policy."""

    facts: Facts = NO_FACTS
    of_steps: tuple[Note, ...] = ()
    of_policy: tuple[Note, ...] = ()

    def joined(self, other: "RunFindings") -> "RunFindings":
        return RunFindings(
            self.facts.joined(other.facts),
            tuple(dict.fromkeys(self.of_steps + other.of_steps)),
            tuple(dict.fromkeys(self.of_policy + other.of_policy)),
        )


# Takes the number of a rollout, and a chunk of it.
Consumer: TypeAlias = Callable[[int, Chunk], None]


class Listener:
    """Is told of the steps of a run. Of a run in workers, it hears only through `add`."""

    def attach(self, policy: Policy, driver: Driver) -> Policy:
        """The environment is open. Returns the policy that is to act in it."""
        return policy

    def add(self, rollout: int, chunk: Chunk) -> None:
        """Take the next steps of each of a rollout's environments."""
        raise NotImplementedError

    def pause(self, observations: dict[int, Any]) -> None:
        """The run stops for now, with these environments in mid-episode."""


def shares(total: int, n: int) -> list[int]:
    """``total`` in ``n`` nearly equal parts, the way SB3 shares out episodes."""
    return [(total + i) // n for i in range(n)]


class Rollout:
    """A policy in an open environment, from one reset on. Make one with `Rollout.open`.

    Attributes:
        n_steps: The steps that it has passed on.
    """

    def __init__(
        self,
        policy: Any,
        options: Options,
        driver: Driver,
        seeds: SeedSequence | None,
        listeners: list[Listener],
    ) -> None:
        view, self._listeners = driver.view, listeners
        space = view.raw_space
        has_images = any(len(getattr(x, "shape", None) or ()) == 3 for x in leaves(space))
        setting = Setting(
            view.observation_space,
            view.action_space,
            options.deterministic,
            options.cache_policy,
            state_fn=options.state_fn,
            view=view,
            # A network's output depends on the size of its batch, in the last digits.
            repeats=not has_floats(space)
            and not (options.blind and has_images)
            and not (options.n_episodes and isinstance(view.action_space, gym.spaces.Box)),
            rng=random.Random(next_seed(seeds)) if seeds else random,
        )
        self.n_steps, self._needs_states = 0, options.needs_states
        self._driver, self._policy = driver, make_policy(policy, setting)
        self._overruled: dict[int, list[Any]] = {}
        self._needs_masks = self._policy.wants_masks
        reads_observations = self._policy.reads_observations
        if options.explore is not None:
            self._policy = Exploring(self._policy, options.explore)
            self._overruled = self._policy.overruled
        optional = not (options.needs_states or self._policy.reads_states)
        if options.state_fn is not None or not optional:
            if view.no_raw:
                raise ValueError(view.no_raw)
            check_state_fn(options.state_fn)
        self._novelty = NoveltyDetector(options.n_steps) if optional else None
        origin = view.origin(options.state_fn, by_state=not reads_observations)
        self._recorders = recorders_of(view.n_envs, origin, None, optional)
        self._why_no_states = "the observations are continuous"
        self._held = StepBuffer()
        for env, recorder in enumerate(self._recorders):
            recorder.hold(self._held, self._held.stream_of(0, env))
        if options.blind and optional:
            self._recorders[0].go_blind()
        self._quotas = [math.inf] * view.n_envs
        seed = next_seed(seeds) if seeds else None
        if options.episode_seed is not None and options.n_envs == 1:
            if view.n_envs > 1:
                raise ValueError(
                    "paired=True must seed each episode, which a vector environment does not "
                    f"allow: pass one environment, or use n_envs. Got {view.n_envs} in env"
                )
            driver.seeds = episode_seeds(options.episode_seed)
            seed = next(driver.seeds)
        driver.metrics, acting = options.user_metrics, self._policy
        for listener in listeners:
            acting = listener.attach(acting, driver)
        driver.start(self._recorders, acting, seed)

    @classmethod
    @contextmanager
    def open(
        cls,
        policy: Any,
        env: Any,
        options: Options,
        seeds: SeedSequence | None,
        listeners: list[Listener],
    ) -> Iterator["Rollout"]:
        """A run that has been reset. On leaving, all that it borrowed is as it was.

        Without ``seeds`` it draws from the shared generators as they stand, as SB3 does.
        """
        with ExitStack() as stack:
            if seeds:
                own_space = getattr(policy, "action_space", None)
                stack.enter_context(borrowed_generators(seeds, [own_space]))
            env = stack.enter_context(opened(env, options.n_envs, _pairing(options)))
            driver = _driver(env)
            if seeds:
                stack.enter_context(borrowed_generators(seeds, [driver.view.action_space]))
            driver.view.hold_still(stack)
            yield cls(policy, options, driver, seeds, listeners)

    @property
    def finished(self) -> bool:
        """Whether it has all the episodes that were wanted."""
        return max(self._driver.wanted) <= 0

    @property
    def has_masks(self) -> bool:
        return self._driver.has_masks

    def run_to(
        self,
        n_steps: int,
        n_episodes: int | None,
        consume: Consumer,
        progress: Callable[[int], object],
    ) -> None:
        """Go on up to these totals, or as near as a vector environment can come."""
        self._want(n_episodes)
        n_envs, held = self._driver.view.n_envs, 0
        try:
            while (n_calls := (n_steps - self.n_steps - held) // n_envs) and not self.finished:
                self._driver.run(min(n_calls, -(-_STEPS_PER_TICK // n_envs)))
                before, held = held, self._held.n_steps
                progress(held - before)
                self._watch_states(self.n_steps + held)
                if held >= max(_STEPS_PER_PASS, _STEPS_PER_TICK * n_envs):
                    self._pass_on(consume)
                    held = 0
            if self._needs_states and self._driver.ends_are_unclear():
                raise unclear_ends()
            self._pause()
        finally:
            self._pass_on(consume)

    def draw_starts(self, n_starts: int) -> list[State]:
        """Some further start states, at the end of the rollout."""
        return self._driver.draw_starts(n_starts)

    def noticed(self) -> RunFindings:
        driver, policy = self._driver, self._policy
        is_blind = self._recorders[0].blind
        facts = Facts(
            why_no_states=self._why_no_states if is_blind else "",
            ends_are_unclear=driver.ends_are_unclear(),
            rewards_are_scaled=driver.view.keeps_reward_scale,
            has_memory=policy.has_memory,
            masks_vary=policy.masks_vary,
        )
        of_steps, of_policy = list(dict.fromkeys(driver.notes)), list(policy.notes)
        if facts.ends_are_unclear:
            of_steps.append(UNCLEAR_NOTE)
        if self._needs_masks and not driver.has_masks:
            of_policy.append(_NO_MASKS_NOTE)
        return RunFindings(facts, tuple(of_steps), tuple(of_policy))

    def _want(self, n_episodes: int | None) -> None:
        """Share ``n_episodes`` out among the environments, less those that each has finished."""
        driver, n_envs = self._driver, self._driver.view.n_envs
        self._quotas = [math.inf] * n_envs
        if n_episodes is not None:
            self._quotas = [*shares(n_episodes, n_envs)]
        finished = [max(game - UNDER_WAY - 1, 0) for game in driver.games]
        driver.wanted = [quota - n for quota, n in zip(self._quotas, finished, strict=True)]

    def _pause(self) -> None:
        """Tell the listeners what the environments in mid-episode now show."""
        pairs = enumerate(zip(self._recorders, self._driver.observations(), strict=True))
        midway = {
            env: seen for env, (recorder, seen) in pairs if not (recorder.over or recorder.fresh)
        }
        for listener in self._listeners:
            listener.pause(midway)

    def _watch_states(self, n_steps: int) -> None:
        """Give up on states if nearly every observation has been new."""
        if self._novelty and self._novelty.is_endless(self._held.states.rows, n_steps):
            self._why_no_states = "nearly every observation was new"
            self._recorders[0].go_blind()
        if self._recorders[0].blind:
            self._novelty = None

    def _pass_on(self, consume: Consumer) -> None:
        """Hand the held steps to ``consume`` as one `Chunk`, with the reports of their episodes."""
        with uninterrupted():
            driver, sizes, steps = self._driver, self._held.sizes(), self._held.take()
            self.n_steps += len(steps)
            envs = np.searchsorted(np.cumsum(sizes), np.flatnonzero(steps.ended), side="right")
            reports, outcomes, overruled = [], [], []
            for env, n_ended in enumerate(np.bincount(envs, minlength=len(sizes)).tolist()):
                reported = driver.reports[env]
                # Ctrl-C can fall between an episode's last step and its report.
                reports += reported + [(math.nan, math.nan, driver.games[env])] * (
                    n_ended - len(reported)
                )
                outcomes += driver.outcomes[env] + [None] * (n_ended - len(driver.outcomes[env]))
                driver.reports[env], driver.outcomes[env] = [], []
                overruled.append(self._overruled.pop(env, [])[: sizes[env]])
            if SUCCESS in driver.metrics:
                success = np.full(len(steps), np.nan)
                success[steps.ended] = [x[SUCCESS] if x else np.nan for x in outcomes]
                steps = replace(steps, success=success)
            table = np.reshape(reports, (-1, len(Report._fields)))
            games, quotas = np.array(driver.games), np.array(self._quotas)
            consume(0, Chunk(steps, sizes, table, outcomes, games, quotas, overruled))


def _pairing(options: Options) -> Callable[[Any], Any] | None:
    """What gives each copy of the environment its own series of episode seeds."""
    if (shared := options.episode_seed) is None:
        return None
    numbers = itertools.count()
    return lambda env: SeedEachEpisode(env, episode_seeds((*shared, next(numbers))))


def _driver(env: Any) -> Driver:
    if isinstance(env, gym.vector.VectorEnv):  # EnvPool's are both.
        return VectorEnvDriver(VectorView(env))
    if isinstance(env, gym.Env):
        return EnvDriver(EnvView(env))
    from gym_loop._evaluate.sb3 import VecEnvDriver

    return VecEnvDriver(env)


_NEARLY_ALL = 0.9
_LEAST_STEPS, _MOST_STEPS = 1000, 50_000
_MOST_BYTES = 2**25


class NoveltyDetector:
    """Notices when nearly every observation is new, so that collecting states is of no use.

    A large world is all new at first too, so it gets half the budget, memory allowing.
    """

    def __init__(self, budget: int) -> None:
        self._patience = min(max(budget // 2, _LEAST_STEPS), _MOST_STEPS)
        self._seen: set[int] | None = set()
        self._bytes = 0

    def is_endless(self, states: Iterable[State], n_steps: int) -> bool:
        """``states`` must have all that have come since the last call."""
        if self._seen is None or n_steps < _LEAST_STEPS:
            return False
        for state in states:
            if (key := hash(state)) not in self._seen:
                self._seen.add(key)
                self._bytes += n_packed_bytes(state)
        new = len(self._seen) > _NEARLY_ALL * n_steps
        if not (new or self._bytes > _LEAST_STEPS * n_steps):
            self._seen = None
        return new and (n_steps >= self._patience or self._bytes > _MOST_BYTES)
