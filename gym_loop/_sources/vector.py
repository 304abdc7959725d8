"""Gymnasium's vector environments, in any autoreset mode: recording them, and their wrapper."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from gym_loop._core.states import StateFn
from gym_loop._estimators import EstimatorLike
from gym_loop._sources.envs import as_batched, single_spaces, unbatch
from gym_loop._sources.recorder import UNKNOWN, Recorder
from gym_loop._sources.wrapper import Recording

_LAST_KEYS = ("final_obs", "final_observation", "terminal_observation")


def actions_for(recorders: list[Recorder], space: Any, actions: Any) -> list[Any]:
    """Each sub-environment's action, if it is to be kept."""
    return unbatch(space, actions) if recorders[0].with_actions else [None] * len(recorders)


def info_of(infos: Any, env: int) -> dict[str, Any]:
    """One sub-environment's part of ``infos``. Native environments may leave out the masks."""
    if isinstance(infos, list | tuple | np.ndarray):
        return infos[env] or {}
    return {
        key: info_of(x, env) if isinstance(x, dict) else x[env]
        for key, x in infos.items()
        if (isinstance(x, dict) or np.ndim(x)) and (f"_{key}" not in infos or infos[f"_{key}"][env])
    }


class VectorRecorder:
    def __init__(self, envs: VectorEnv[Any, Any, Any], recorders: list[Recorder]) -> None:
        self.recorders = recorders
        self._space, self._action_space = single_spaces(envs)
        # Older Gymnasium shares one metadata dict among all vector environments of a kind.
        mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self._mode_is_guessed = mode is None
        self._set_mode(AutoresetMode(mode or AutoresetMode.NEXT_STEP))

    def _set_mode(self, mode: AutoresetMode) -> None:
        self.mode = mode
        for recorder in self.recorders:
            recorder.origin = replace(recorder.origin, slow_resets=mode is AutoresetMode.NEXT_STEP)

    def reset(self, observations: Any, mask: Any = None) -> Any:
        """Returns the mask of what was really reset: a native environment may ignore ``mask``."""
        pairs = list(zip(self.recorders, unbatch(self._space, observations), strict=True))
        if mask is None or any(
            r.has_moved(x) for (r, x), m in zip(pairs, mask, strict=True) if not m
        ):
            mask = np.ones(len(pairs), dtype=bool)
        for i in np.flatnonzero(mask).tolist():
            self.recorders[i].reset(pairs[i][1])
        return mask

    def step(
        self,
        actions: Any,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: Any,
    ) -> None:
        columns = (np.ravel(column).tolist() for column in (rewards, terminated, truncated))
        taken = actions_for(self.recorders, self._action_space, actions)
        steps = zip(
            self.recorders, taken, unbatch(self._space, observations), *columns, strict=True
        )
        for i, (recorder, action, observation, reward, ended, cut) in enumerate(steps):
            if self._mode_is_guessed and (ended or cut):
                self._mode_is_guessed = False
                if self._last(infos, i) is not UNKNOWN:  # So the observation is the next one's.
                    self._set_mode(AutoresetMode.SAME_STEP)
            if recorder.over:  # NEXT_STEP: this call was a reset, not a transition.
                if self.mode is AutoresetMode.NEXT_STEP:
                    recorder.reset(observation)
            elif self.mode is AutoresetMode.SAME_STEP and (ended or cut):
                recorder.roll_over(action, self._last(infos, i), reward, ended, cut, observation)
            else:
                recorder.step(action, observation, reward, ended, cut)

    def _last(self, infos: Any, env: int) -> Any:
        """The last observation of an episode, where ``infos`` has it."""
        listed = not isinstance(infos, dict)
        holder = infos[env] if listed else infos
        lasts = next((holder[key] for key in _LAST_KEYS if key in holder), None)
        if lasts is None:
            return UNKNOWN
        if listed:
            return as_batched(self._space, lasts)
        if isinstance(lasts, dict | tuple):
            return unbatch(self._space, lasts)[env]
        return as_batched(self._space, lasts[env])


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
        keep_steps: int = 0,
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
        self._recorder = VectorRecorder(envs, self._recorders)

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
