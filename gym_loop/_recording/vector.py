"""Records Gymnasium's vector environments, in any autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from gym_loop._recording.envs import as_batched, unbatch
from gym_loop._recording.recorder import UNKNOWN, Recorder
from gym_loop._recording.views import VectorView

_LAST_KEYS = ("final_obs", "final_observation", "terminal_observation")
_READ_AT_AN_END = [
    mask + key for key in ("final_info", "is_success", "episode") for mask in ("", "_")
]


def actions_for(recorders: list[Recorder], space: Any, actions: Any) -> list[Any]:
    """Each sub-environment's action, if it is to be kept and can be told from the others."""
    if recorders[0].with_actions:
        try:
            if len(taken := unbatch(space, actions)) == len(recorders):
                return taken
        except (TypeError, ValueError):  # A native environment may take them in any form.
            pass
    return [None] * len(recorders)


def info_of(infos: Any, env: int) -> dict[str, Any]:
    """One sub-environment's part of ``infos``. Native environments may leave out the masks."""
    if isinstance(infos, list | tuple | np.ndarray):
        return infos[env] or {}
    return {
        key: info_of(x, env) if isinstance(x, dict) else x[env]
        for key, x in infos.items()
        if (isinstance(x, dict) or np.ndim(x)) and (f"_{key}" not in infos or infos[f"_{key}"][env])
    }


def last_info(infos: Any, env: int) -> dict[str, Any]:
    """What is read of the info of an episode's last step, in any autoreset mode."""
    if isinstance(infos, dict):
        infos = {key: infos[key] for key in _READ_AT_AN_END if key in infos}
    info = info_of(infos, env)
    return info.get("final_info") or info


class VectorRecorder:
    def __init__(self, view: VectorView, recorders: list[Recorder]) -> None:
        self.recorders = recorders
        self._space, self._action_space = view.observation_space, view.action_space
        mode = view.autoreset_mode
        self._mode_is_guessed = mode is None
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
            if self._mode_is_guessed and (ended or cut):
                self._mode_is_guessed = False
                if self._last(infos, i) is not UNKNOWN:  # So the observation is the next one's.
                    self.mode = AutoresetMode.SAME_STEP
            if recorder.over:  # NEXT_STEP: this call was a reset, not a transition.
                if self.mode is AutoresetMode.NEXT_STEP:
                    recorder.reset(observation)
            elif not (ended or cut):
                recorder.step(action, observation, reward, ended, cut)
            elif self.mode is AutoresetMode.SAME_STEP:
                last, info = self._last(infos, i), last_info(infos, i)
                recorder.roll_over(action, last, reward, ended, cut, observation, info)
            else:
                recorder.step(action, observation, reward, ended, cut, last_info(infos, i))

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
