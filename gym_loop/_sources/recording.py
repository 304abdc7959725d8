"""What the two `RecordStateValues` wrappers share."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym

from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import Choice, EstimatorLike
from gym_loop._results import StateValues
from gym_loop._sources.envs import layers, refuse_double_feed
from gym_loop._sources.feed import Feed
from gym_loop._states import StateFn, check_observations


class Recording(gym.utils.RecordConstructorArgs):
    """Checks the options, and holds the estimator and a feed for each environment."""

    estimator: Estimator[Any]

    def __init__(
        self,
        env: Any,
        gamma: float | None = None,
        *,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        window: int | None = None,
        stats_key: str = "state_value",
    ) -> None:
        is_vector = isinstance(env, gym.vector.VectorEnv)
        space = env.single_observation_space if is_vector else env.observation_space
        check_observations(space, state_fn)
        if not isinstance(stats_key, str):
            raise TypeError(f"stats_key must be a string, got {stats_key!r}")
        self._stats_key = stats_key
        self._check_key([inner._stats_key for inner in layers(env) if isinstance(inner, Recording)])
        choice = Choice.parse(estimator, gamma, states, window)
        self.estimator = choice.make()
        refuse_double_feed(env, self.estimator)
        self._feeds = [
            Feed(self.estimator, state_fn) for _ in range(env.num_envs if is_vector else 1)
        ]
        gym.utils.RecordConstructorArgs.__init__(
            self,
            _disable_deepcopy=True,  # An estimator that is given must be the one that is fed.
            gamma=gamma,
            estimator=estimator,
            states=None if choice.states is None else list(choice.states),
            state_fn=state_fn,
            window=window,
            stats_key=stats_key,
        )

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval: the estimator's own ``estimate``."""
        return self.estimator.estimate(
            confidence=confidence, interval=interval, return_range=return_range
        )

    def _check_key(self, taken: Iterable[str]) -> None:
        if self._stats_key in taken:
            raise ValueError(
                f"info already has the key {self._stats_key!r}: give this wrapper another stats_key"
            )
