"""The wrapper for vector environments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from gym_loop._core.states import StateFn
from gym_loop._estimators.choice import EstimatorLike
from gym_loop._sources.envs import layers
from gym_loop._sources.recording import Recording
from gym_loop._sources.vector_recorder import VectorRecorder


class RecordStateValues(VectorWrapper, Recording):
    """`gym_loop.RecordStateValues` for a vector environment, with the same arguments.

    One estimator serves all sub-environments, in every autoreset mode. ``infos["state_value"]``
    holds the arrays ``"value"`` and ``"count"``, with Gymnasium's masks.

    Example:
        >>> import gymnasium as gym
        >>> envs = RecordStateValues(gym.make_vec("gym_loop/RiverSwim-v0", 2), gamma=0.9)
        >>> _ = envs.reset(seed=0)
        >>> envs.step(np.array([0, 0]))[-1]["state_value"]["value"]
        array([0.01666667, 0.01666667])
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        gamma: float | None = None,
        *,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        window: int | None = None,
        stats_key: str = "state_value",
        keep_steps: int = 0,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"envs must be a Gymnasium vector environment, got {envs!r}. For SB3's, use "
                "gym_loop.sb3.StateValueCallback"
            )
        if any(isinstance(layer, DictInfoToList) for layer in layers(envs)):
            raise ValueError(f"DictInfoToList must go outside this wrapper, got envs={envs!r}")
        Recording.__init__(
            self,
            envs,
            gamma=gamma,
            estimator=estimator,
            states=states,
            state_fn=state_fn,
            window=window,
            stats_key=stats_key,
            keep_steps=keep_steps,
        )
        VectorWrapper.__init__(self, envs)
        self._recorder = VectorRecorder(envs, self._recorders)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all sub-environments, or those in ``options["reset_mask"]``."""
        mask = (options or {}).get("reset_mask")  # The environment removes it.
        observations, infos = self.env.reset(seed=seed, options=options)
        mask = self._recorder.reset(observations, mask)
        self._check_key(infos)
        return observations, self._with_values(infos, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all sub-environments, and learn from their transitions."""
        try:
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            self._recorder.step(actions, observations, rewards, terminated, truncated, infos)
        except BaseException:
            for recorder in self._recorders:
                recorder.state, recorder.over = (
                    None,
                    False,
                )  # Some have moved, and we cannot tell which.
            raise
        return observations, rewards, terminated, truncated, self._with_values(infos, None)

    def _with_values(self, infos: dict[str, Any], mask: Any) -> dict[str, Any]:
        values, counts = zip(*(each.reading().values() for each in self._recorders), strict=True)
        mask = np.ones(self.num_envs, dtype=bool) if mask is None else mask
        stats = {
            "value": np.array(values),
            "_value": mask.copy(),
            "count": np.array(counts),
            "_count": mask.copy(),
        }
        return {**infos, self._stats_key: stats, f"_{self._stats_key}": mask.copy()}
