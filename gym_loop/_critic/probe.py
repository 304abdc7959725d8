"""Asks a critic about each step of a rollout, in batches, and keeps only its answers."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike

from gym_loop._base.checks import Array
from gym_loop._base.interrupts import uninterrupted
from gym_loop._critic.critics import Critic, Readings, stacked
from gym_loop._critic.errors import CriticSteps
from gym_loop._evaluate.drivers import Driver
from gym_loop._evaluate.rollout import Chunk, Listener
from gym_loop._policies.altered import Altered
from gym_loop._policies.base import Policy
from gym_loop._recording.views import EnvView
from gym_loop._steps.states import State

# The first batch is small, so that a critic's mistake shows at once. It tells the size of the rest.
_FIRST_BATCH, _LARGEST_BATCH, _BYTES_PER_BATCH = 16, 1024, 2**21


class Probe(Listener):
    """Records what a critic says of each step of one rollout in this process.

    Args:
        make_critic: Gives the critic, once the environment is open.
    """

    critic: Critic
    ends_are_unclear: Callable[[], bool]

    def __init__(self, make_critic: Callable[[EnvView], Critic]) -> None:
        self._make_critic = make_critic
        self._batch_size = _FIRST_BATCH
        self._waiting: list[tuple[int, bool, Any, Any]] = []
        self._answers = [(np.zeros(0, int), np.zeros(0, bool), np.zeros(0), np.zeros(0))]
        self._outcomes: defaultdict[int, list[tuple[Array, ...]]] = defaultdict(list)

    def attach(self, policy: Policy, driver: Driver) -> Policy:
        self.critic, driver.on_truncation = self._make_critic(driver.view), self.see_last
        self.ends_are_unclear = driver.ends_are_unclear
        return _Watched(policy, self)

    def see(self, env: int, observation: Any, action: Any, is_last: bool = False) -> None:
        self._waiting.append((env, is_last, _copied(observation), _copied(action)))
        if len(self._waiting) >= self._batch_size:
            self.ask()

    def see_last(self, env: int, observation: Any) -> None:
        """Record where an environment's latest step has led, if no action may follow."""
        self.see(env, observation, None, is_last=True)

    def ask(self) -> None:
        """Put what is waiting to the critic."""
        if not self._waiting:
            return
        envs, is_last, observations, actions = zip(*self._waiting, strict=True)
        n_bytes = len(cloudpickle.dumps(observations[0]))
        self._batch_size = min(1 + _BYTES_PER_BATCH // n_bytes, _LARGEST_BATCH)
        value, bonus = self.critic.read(stacked(observations), actions)
        with uninterrupted():
            self._answers.append((np.array(envs), np.array(is_last), value, bonus))
            self._waiting.clear()

    def add(self, rollout: int, chunk: Chunk) -> None:
        for env, steps in chunk.by_env():
            self._outcomes[env].append((steps.reward, steps.terminated, steps.ended, steps.begins))

    def pause(self, observations: dict[int, Any]) -> None:
        for env, observation in observations.items():
            self.see_last(env, observation)
        self.ask()

    def steps(self) -> CriticSteps:
        """The steps of each environment with their readings, end to end."""
        self.ask()
        envs, is_last, value, bonus = map(np.concatenate, zip(*self._answers, strict=True))
        order = np.argsort(envs, kind="stable")
        by_env = np.split(order, np.cumsum(np.bincount(envs, minlength=len(self._outcomes))))
        parts = [
            _matched(self._outcomes[env], is_last[rows], Readings(value[rows], bonus[rows]))
            for env, rows in zip(self._outcomes, by_env, strict=False)
        ]
        return CriticSteps(*map(np.concatenate, zip(*parts, strict=True)))


def _matched(outcomes: list[tuple[Array, ...]], is_last: Array, readings: Readings) -> CriticSteps:
    """One environment's steps, each with the reading before it and the one after."""
    reward, terminated, ended, begins = map(np.concatenate, zip(*outcomes, strict=True))
    before = np.flatnonzero(~is_last)[: len(reward)]  # Ctrl-C may have left one more.
    goes_on = ~ended & ~np.append(begins[1:], True)
    seen = goes_on | np.append(is_last, False)[before + 1]
    value, bonus = (np.where(terminated, 0, np.append(x, 0)[before + 1]) for x in readings)
    steps = CriticSteps(readings.value[before], reward, value, bonus, terminated, begins)
    # Where the last observation is lost, the episode is truncated one step sooner.
    return CriticSteps(*[column[seen | terminated] for column in steps])


class _Watched(Altered):
    """Acts as another policy does, and shows the probe each observation and action."""

    def __init__(self, inner: Policy, probe: Probe) -> None:
        super().__init__(inner)
        self._see = probe.see

    def alter(
        self, action: Any, observation: Any, state: State | None, mask: ArrayLike | None, env: int
    ) -> Any:
        self._see(env, observation, action)
        return action


def _copied(thing: object) -> Any:
    """A copy, since an environment may write its next observation over the last."""
    if type(thing) is np.ndarray:
        return thing.copy()
    return thing if isinstance(thing, int | np.generic) else copy.deepcopy(thing)
