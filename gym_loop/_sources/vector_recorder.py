"""Reports a Gymnasium vector environment, in any autoreset mode, to a recorder for each part."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from gym_loop._sources.recorder import UNKNOWN, Recorder
from gym_loop._sources.spaces import as_batched, single_spaces, unbatch


def actions_for(recorders: list[Recorder], space: Any, actions: Any) -> list[Any]:
    """Each sub-environment's action, if it is to be kept."""
    return unbatch(space, actions) if recorders[0].with_actions else [None] * len(recorders)


def info_of(infos: Any, env: int) -> dict[str, Any]:
    """One sub-environment's part of ``infos``. Native environments may leave out the masks."""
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
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)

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
            if recorder.over:  # NEXT_STEP: this call was a reset, not a transition.
                if self.mode is AutoresetMode.NEXT_STEP:
                    recorder.reset(observation)
            elif self.mode is AutoresetMode.SAME_STEP and (ended or cut):
                recorder.roll_over(action, self._last(infos, i), reward, ended, cut, observation)
            else:
                recorder.step(action, observation, reward, ended, cut)

    def _last(self, infos: Any, env: int) -> Any:
        lasts = infos.get("final_obs", infos.get("final_observation"))
        if lasts is None:
            return UNKNOWN
        if isinstance(lasts, dict | tuple):
            return unbatch(self._space, lasts)[env]
        return as_batched(self._space, lasts[env])
