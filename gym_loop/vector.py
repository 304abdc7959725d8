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

    Args:
        envs: A Gymnasium vector environment.
        gamma: The discount factor. By default it is the estimator's, or else 0.99.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        states: Estimate only these states, in constant memory.
        state_fn: A function from an observation to a discrete state, such as the cell of a grid.
        window: Rest on about this many of the latest steps, over all sub-environments. A policy
            that is learning needs it.
        stats_key: The key in ``infos``.
        keep_steps: How many of the latest steps to keep, as ``trajectory``. By default it is
            100,000, or fewer where their distinct states take over 4 MB.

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
        self._recorder = VectorRecorder(self._recorders, VectorView(envs).autoreset_mode)
        self._everywhere = np.ones(len(self._recorders), dtype=bool)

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
                infos = self._with_values(infos, self._everywhere)
        except BaseException:
            for recorder in self._recorders:  # Some have moved, and we cannot tell which.
                recorder.state, recorder.over = None, False
            raise
        return observations, rewards, terminated, truncated, infos

    def _with_values(self, infos: Any, mask: Any) -> Any:
        values, counts = self._recorder.readings()
        if not isinstance(infos, dict):
            each = zip(infos, values.tolist(), counts.tolist(), mask, strict=True)
            return [
                {**info, self._stats_key: {"value": value, "count": count}} if is_new else info
                for info, value, count, is_new in each
            ]
        stats = {"value": values, "_value": mask.copy(), "count": counts, "_count": mask.copy()}
        return {**infos, self._stats_key: stats, "_" + self._stats_key: mask.copy()}
