"""The twin of `gym_loop.RecordStateValues` for Gymnasium's vector environments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from gym_loop._estimators.arguments import EstimatorLike
from gym_loop._recording.vector import VectorRecorder
from gym_loop._recording.views import VectorView
from gym_loop._sources.wrapper import Recording
from gym_loop._steps.states import StateFn

__all__ = ["RecordStateValues"]


class RecordStateValues(VectorWrapper, Recording):
    """`gym_loop.RecordStateValues` for a vector environment, with the same arguments.

    One estimator serves all sub-environments, in every autoreset mode. ``infos["state_value"]``
    holds the arrays ``"value"`` and ``"count"``, with Gymnasium's masks. Where ``infos`` is a
    list, each has its own.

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
        keep_steps: int | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"envs must be a Gymnasium vector environment, got {envs!r}. For SB3's, use "
                "gym_loop.sb3.StateValueCallback"
            )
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
        self._recorder = VectorRecorder(VectorView(envs), self._recorders)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all sub-environments, or those in ``options["reset_mask"]``."""
        mask = (options or {}).get("reset_mask")  # The environment removes it.
        observations, infos = self.env.reset(seed=seed, options=options)
        with self.estimator._kernel.lock:
            mask = self._recorder.reset(observations, mask)
        self._check_key(infos if isinstance(infos, dict) else infos[0])
        return observations, self._with_values(infos, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all sub-environments, and learn from their transitions."""
        try:
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            with self.estimator._kernel.lock:
                self._recorder.step(actions, observations, rewards, terminated, truncated, infos)
        except BaseException:
            for recorder in self._recorders:  # Some have moved, and we cannot tell which.
                recorder.state, recorder.over = None, False
            raise
        return observations, rewards, terminated, truncated, self._with_values(infos, None)

    def _with_values(self, infos: Any, mask: Any) -> Any:
        with self.estimator._kernel.lock:
            readings = [recorder.reading() for recorder in self._recorders]
        mask = np.ones(self.num_envs, dtype=bool) if mask is None else mask
        if not isinstance(infos, dict):
            return [
                {**info, self._stats_key: reading} if is_new else info
                for info, reading, is_new in zip(infos, readings, mask, strict=True)
            ]
        stats = {
            "value": np.array([reading["value"] for reading in readings]),
            "_value": mask.copy(),
            "count": np.array([reading["count"] for reading in readings]),
            "_count": mask.copy(),
        }
        return {**infos, self._stats_key: stats, f"_{self._stats_key}": mask.copy()}
