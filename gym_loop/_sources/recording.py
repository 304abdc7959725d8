"""What the two `RecordStateValues` wrappers share, some of it with the training callback."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import gymnasium as gym

from gym_loop._analysis.keeper import Keeper, keeper_for
from gym_loop._analysis.trajectory import Trajectory
from gym_loop._core.results import StateValues
from gym_loop._core.states import to_states
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.choice import make_estimator
from gym_loop._sources.envs import layers, refuse_double_feed
from gym_loop._sources.recorder import Recorder
from gym_loop._sources.spaces import check_observations, single_spaces


class Recording(gym.utils.RecordConstructorArgs):
    """Checks the options, and holds the estimator and a recorder for each environment."""

    estimator: Estimator

    def __init__(self, env: Any, **options: Any) -> None:
        if options["states"] is not None:
            options["states"] = list(to_states(options["states"]))
        state_fn, stats_key = options["state_fn"], options["stats_key"]
        is_vector = isinstance(env, gym.vector.VectorEnv)
        space, action_space = (
            single_spaces(env) if is_vector else (env.observation_space, env.action_space)
        )
        check_observations(space, state_fn)
        if not isinstance(stats_key, str):
            raise TypeError(f"stats_key must be a string, got {stats_key!r}")
        self._stats_key = stats_key
        self._check_key([inner._stats_key for inner in layers(env) if isinstance(inner, Recording)])
        names = ("estimator", "gamma", "states", "window")
        self.estimator = make_estimator(*(options[name] for name in names))
        refuse_double_feed(env, self.estimator)
        n_envs = env.num_envs if is_vector else 1
        self._recorders = [Recorder(state_fn, self.estimator, space) for _ in range(n_envs)]
        self._keeper = keeper_for(self.estimator, options["keep_steps"])
        keep(self._keeper, 0, self._recorders, action_space)
        # An estimator that is given must be the one that is fed, not a copy.
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **options)

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest ``keep_steps`` steps; None if nothing is kept."""
        return kept(self._keeper, self._recorders)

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


def keep(keeper: Keeper | None, run: int, recorders: list[Recorder], action_space: Any) -> None:
    for env, recorder in enumerate(recorders):
        if keeper:
            recorder.hold(action_space, partial(keeper.add, run, env))


def kept(keeper: Keeper | None, recorders: list[Recorder]) -> Trajectory | None:
    for recorder in recorders:
        recorder.flush()
    return keeper.trajectory() if keeper else None
