"""The wrapper for one environment."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.core import ActType, ObsType

from gym_loop._core.states import StateFn
from gym_loop._estimators.choice import EstimatorLike
from gym_loop._sources.envs import resets_itself
from gym_loop._sources.recording import Recording


class RecordStateValues(gym.Wrapper[ObsType, ActType, ObsType, ActType], Recording):
    """Estimates the state values of whatever policy acts, and puts them in ``info``.

    Each reset and step has ``info["state_value"] == {"value": float, "count": int}`` for the
    observation returned with it: NaN and 0 while there is no data, 0.0 and 0 on termination.

    Args:
        env: The environment.
        gamma: The discount factor; by default the estimator's, else 0.99.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        states: Estimate only these states.
        state_fn: Gives the state of an observation: a feature, or the cell of a grid.
        window: Rest on about this many of the latest steps, for a policy that is changing.
        stats_key: The key in ``info``.
        keep_steps: Keep this many of the latest steps, as ``trajectory``.

    Attributes:
        estimator: The estimator. From an outer wrapper, use ``env.get_wrapper_attr("estimator")``.

    Example:
        >>> env = RecordStateValues(gym.make("gym_loop/RiverSwim-v0"), gamma=0.9)
        >>> _ = env.reset(seed=0)
        >>> env.step(0)[-1]["state_value"]  # Staying at the river's mouth pays 1/600 a step.
        {'value': 0.0166..., 'count': 1}
    """

    def __init__(
        self,
        env: gym.Env[ObsType, ActType],
        gamma: float | None = None,
        *,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        window: int | None = None,
        stats_key: str = "state_value",
        keep_steps: int = 0,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"env must be one environment, as gym.make returns, got {env!r}. For a vector "
                "environment, use gym_loop.vector.RecordStateValues, or gym_loop.sb3 for SB3's"
            )
        Recording.__init__(
            self,
            env,
            gamma=gamma,
            estimator=estimator,
            states=states,
            state_fn=state_fn,
            window=window,
            stats_key=stats_key,
            keep_steps=keep_steps,
        )
        gym.Wrapper.__init__(self, env)
        (self._recorder,) = self._recorders
        self._resets_itself = resets_itself(env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsType, dict[str, Any]]:
        """Reset the environment. What was learnt is kept."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.reset(observation)
        if self._stats_key in info:
            self._check_key(info)
        return observation, {**info, self._stats_key: self._recorder.reading()}

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and learn from the transition."""
        try:
            outcome = self.env.step(action)
        except BaseException:
            self._recorder.state = None  # It may have moved.
            raise
        return self._recorder.watch(action, outcome, self._stats_key, self._resets_itself)
